/* Checks whole regions against a host model, so that every byte not written is a guard byte. */
#ifndef TESTS_CHANNELS_MODEL_H
#define TESTS_CHANNELS_MODEL_H

#include "channels/pair.h"

/* Gives the region this rank's pattern, and waits until the other ranks have done so. */
void region_reset(const pair_t *pair);

/* The region is as region_reset() left it. */
void check_region_untouched(const pair_t *pair);

/*
 * Resets the regions, runs the script, takes its signals, and compares every byte with what the
 * steps should have done. Both ends must pass the same steps, and none may write to SOURCE.
 */
void run_against_model(const pair_t *pair, const layout_t *layout, script_t *script);

/* A put, a get and a value, against the model. */
void pair_check_copies(const pair_t *pair);

#endif
