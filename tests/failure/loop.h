/* Runs loop_kernel on a wire. */
#ifndef TESTS_FAILURE_LOOP_H
#define TESTS_FAILURE_LOOP_H

#include "core/wire.h"
#include "failure/loop_kernel.h"
#include "support/launch.h"

typedef struct loop {
    loop_args_t args;
    launch_t *launch;
} loop_t;

/* Makes every driver call that could wait for a kernel. The gate is shut. */
static inline loop_t loop_prepare(const rank_t *rank, const wire_t *wire, uint64_t bytes)
{
    gate_t *gate = region_info(alloc_region(rank, sizeof *gate, CCOMM_MEMORY_HOST)).host_address;
    gate->result = CCOMM_PENDING;
    return (loop_t){.args = {first_channel(wire->set), region_ref(wire->mine),
                             region_ref(wire->theirs), bytes, gate}};
}

static inline void loop_open_gate(const loop_t *loop)
{
    __atomic_store_n(&loop->args.gate->open, 1, __ATOMIC_RELEASE);
}

static inline void loop_start(const rank_t *rank, loop_t *loop)
{
    loop->launch = launch_start(rank, &loop_kernel, (shape_t){0}, &loop->args, sizeof loop->args);
}

static inline ccomm_status_t loop_finish(const loop_t *loop)
{
    launch_finish(loop->launch);
    return (ccomm_status_t)__atomic_load_n(&loop->args.gate->result, __ATOMIC_ACQUIRE);
}

#endif
