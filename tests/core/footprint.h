/* What a process holds, to show that a test has left nothing behind. */
#ifndef TESTS_CORE_FOOTPRINT_H
#define TESTS_CORE_FOOTPRINT_H

#include "support/ranks.h"

typedef struct footprint {
    size_t heap;
    size_t gpu_free;
    int shared_mappings;
    int descriptors;
    int threads;
} footprint_t;

footprint_t footprint(const rank_t *rank);
void check_returns_to(const rank_t *rank, const footprint_t *before);

#endif
