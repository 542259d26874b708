/* A wire is a channel to one peer, with a region at each end: enough to prove that set-up worked.
 */
#ifndef TESTS_CORE_WIRE_H
#define TESTS_CORE_WIRE_H

#include <pthread.h>

#include "core/wire_kernel.h"
#include "support/ranks.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MILLISECOND UINT64_C(1000000)

typedef struct wire {
    int peer;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *set;
} wire_t;

ccomm_setup_t *begin_batch(const rank_t *rank, uint32_t tag);
ccomm_memory_t *alloc_region(const rank_t *rank, size_t bytes, ccomm_memory_kind_t kind);
ccomm_memory_info_t region_info(ccomm_memory_t *memory);
ccomm_ref_t region_ref(ccomm_memory_t *memory);
ccomm_channel_t first_channel(ccomm_channel_set_t *set);
ccomm_channel_info_t channel_info(ccomm_channel_set_t *set);

/* Gives the rank a communicator of this config, in place of any that it has. All must call it. */
void reconnect(rank_t *rank, const ccomm_comm_config_t *config);

/* Posts the requests of a wire of the rank's `kind`. */
void wire_post(const rank_t *rank, ccomm_setup_t *setup, int peer, wire_t *wire);

/* Opens one in a batch of its own, with tag 0. */
wire_t wire_open(const rank_t *rank, int peer);

/* Sends bytes both ways on each, and checks them. Every rank must call it, even with no wire. */
void wires_check(rank_t *rank, const wire_t *wires, uint32_t count);

void wire_close(const wire_t *wire);

pthread_t thread_start(void *(*run)(void *), void *argument);

/*
 * Lives a lone rank's whole life again and again, with `countdown` set to 1, 2, 3 and so on, until
 * a life ends before it reaches 0. Each must succeed or report a cause. Returns how many failed.
 */
int live_through_each_failure(ccomm_device_kind_t kind, _Atomic int *countdown);

#endif
