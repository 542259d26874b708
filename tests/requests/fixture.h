/* The suite's fixture: ports to the peer, a region at each end, and a handler that can be held. */
#ifndef TESTS_REQUESTS_FIXTURE_H
#define TESTS_REQUESTS_FIXTURE_H

#include <stdatomic.h>

#include "requests/kernel.h"
#include "support/launch.h"

#define MILLISECONDS(count) ((count) * (uint64_t)1000000)
#define DO(...) {.action = __VA_ARGS__}
#define STEPS(...) ((const step_t[]){__VA_ARGS__, DO(END)})

/* A whole array of the region, copied to another. */
#define PAGE(remote, local)                                                 \
    (&(ccomm_page_t){offsetof(region_t, remote), offsetof(region_t, local), \
                     WORDS * sizeof(uint64_t)})

enum {
    PORTS = 8
};

extern const rank_test_t order_tests[], failure_tests[], ending_tests[];

typedef struct end {
    rank_t *rank;
    ccomm_channel_set_t *set;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    ccomm_memory_t *memory;
    ccomm_memory_t *import;
    region_t *region;
    atomic_uint entered; /* How many calls of hold() have begun. */
    atomic_uint left;    /* And how many have ended. */
    atomic_bool is_released;
} end_t;

/* Opens PORTS. The end lasts until the rank opens another, so a handler may outlive the body. */
end_t *end_open(rank_t *rank, int ring_depth);

launch_t *end_start(const end_t *end, int index, uint32_t blocks, uint32_t rounds,
                    const step_t *steps);

/* Takes the steps once, with one block, and waits for the kernel. */
void end_run(const end_t *end, int index, const step_t *steps);

ccomm_channel_info_t end_info(const end_t *end, int index);

/* A handler, whose argument is an end. It blocks until `is_released` is set. */
ccomm_status_t hold(void *argument, const ccomm_request_t *request);

/* Sets a handler that calls hold(), posts it a request with no flush, and waits until it is there.
 */
void end_enter(end_t *end, int index, ccomm_request_fn handler);

/* Lets hold() return, and waits until it has. */
void end_release(end_t *end);

#endif
