/* Randomness and what rests on it: secrets, the id of a process, and a keyed hash. */
#ifndef CC_BASE_RANDOM_H
#define CC_BASE_RANDOM_H

#include <ccomm/types.h>

/* Fills `data` from the kernel's generator, which is fit for secrets. */
ccomm_status_t cc_random(void *data, size_t bytes);

/* Gives an id that differs between any two processes, across hosts, PID namespaces and fork(). */
uint64_t cc_process_id(void);

/* Whether this process was forked, directly or not, from the one that gave out this id. */
bool cc_process_is_ancestor(uint64_t id);

enum {
    CC_KEY_BYTES = 16
};

/*
 * SipHash-2-4, as a message authentication code: it shows that the sender knows `key`, without
 * revealing it.
 */
uint64_t cc_siphash(const unsigned char key[CC_KEY_BYTES], const void *data, size_t bytes);

#endif
