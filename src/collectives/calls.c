/*
 * The public collective calls. Each fills in a ccomm_coll_call_t for ccomm_coll_run(), which makes
 * a plan and hands it to the executor.
 */
#include "coll.h"
#include "config.h"

#include <ccomm/collectives/failure.h>

static ccomm_status_t read_call(const ccomm_coll_call_t *given, ccomm_coll_call_t *call)
{
    return given ? cc_coll_read_sized("ccomm_coll_call_t", given, call, sizeof *call)
                 : cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_coll_call_t is null");
}

/* Runs `call`, or if `is_fused` is set, `fused`. */
static ccomm_status_t run_either(ccomm_coll_t *handle, bool is_fused, const ccomm_coll_call_t *call,
                                 const ccomm_rms_norm_t *fused, void *stream)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use_set_up(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    ccomm_coll_call_t full;
    cc_coll_launch_t launch;
    launch.launches_next_early = false;
    launch.norm = (cc_coll_norm_t){0};
    status = cc_coll_check(coll, &launch.generation);
    if (status == CCOMM_OK)
        status = is_fused ? cc_coll_read_norm(fused, &full, &launch.norm) : read_call(call, &full);
    if (status == CCOMM_OK)
        status = cc_coll_make_plan(coll, &full, &launch.plan, &launch.norm);
    if (status != CCOMM_OK) {
        cc_coll_skip_refused(coll, 1, NULL, 0, stream);
        return cc_coll_unuse(coll, status);
    }
    status = coll->executor->perform(coll->executor, &launch, stream);
    /*
     * CUDA has refused the stream, so tell the peers that this call is skipped. A failed capture
     * needs no skip, because the call would have counted only when its graph was launched.
     */
    if (status == CCOMM_ERR_DEVICE && launch.generation != CCOLL_GENERATION_OF_GRAPH)
        cc_coll_skip_refused(coll, 1, NULL, 0, coll->executor->own_stream);
    return cc_coll_unuse(coll, cc_coll_explain(coll, status));
}

ccomm_status_t ccomm_coll_run(ccomm_coll_t *coll, const ccomm_coll_call_t *call, void *stream)
{
    return run_either(coll, false, call, NULL, stream);
}

ccomm_status_t ccomm_all_reduce_rms_norm(ccomm_coll_t *coll, const ccomm_rms_norm_t *call,
                                         void *stream)
{
    return run_either(coll, true, NULL, call, stream);
}

ccomm_status_t ccomm_coll_synchronize(ccomm_coll_t *handle)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use_set_up(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    status = coll->executor->drain(coll->executor);
    uint64_t generation;
    return cc_coll_unuse(coll, status == CCOMM_OK ? cc_coll_check(coll, &generation) : status);
}

static ccomm_status_t run(ccomm_coll_t *coll, ccomm_coll_call_t call, void *stream)
{
    call.struct_size = sizeof call;
    return ccomm_coll_run(coll, &call, stream);
}

ccomm_status_t ccomm_coll_plan_versioned(ccomm_coll_t *handle, const ccomm_coll_call_t *call,
                                         int layout_version, ccomm_plan_t *plan)
{
    if (!plan)
        return cc_coll_fail(CCOMM_ERR_INVALID, "ccomm_coll_plan: `plan` is null");
    if (layout_version % 1000 != CCOLL_PLAN_VERSION || layout_version > CCOMM_COLL_LAYOUT_VERSION)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "the program's plans have layout version %d, and the library's have "
                            "%d: rebuild the program and its kernels against this library",
                            layout_version, CCOMM_COLL_LAYOUT_VERSION);
    ccomm_coll_call_t full;
    cc_coll_t *coll;
    ccomm_status_t status = read_call(call, &full);
    if (status == CCOMM_OK)
        status = cc_coll_use_ready(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    ccomm_plan_t made;
    status = cc_coll_make_plan(coll, &full, &made, &(cc_coll_norm_t){0});
    if (status == CCOMM_OK) {
        /*
         * A later library may run a call in a way that a program's inlined code does not know. So a
         * call from a plan has its own signature, and does not match the library's own call.
         */
        made.description |= 1u << CCOMM_CALL_PLANNED_SHIFT;
        *plan = made;
    }
    return cc_coll_unuse(coll, status);
}

/* The further arguments initialise the fields from `send` on, in their order. */
#define CALL(kind, ...) ((ccomm_coll_call_t){.collective = (kind), .send = __VA_ARGS__})

ccomm_status_t ccomm_all_reduce(ccomm_coll_t *coll, const void *send, void *receive, size_t count,
                                ccomm_type_t type, ccomm_op_t op, void *stream)
{
    return run(coll, CALL(CCOMM_ALL_REDUCE, send, receive, count, type, op), stream);
}

ccomm_status_t ccomm_reduce_scatter(ccomm_coll_t *coll, const void *send, void *receive,
                                    size_t count, ccomm_type_t type, ccomm_op_t op, void *stream)
{
    return run(coll, CALL(CCOMM_REDUCE_SCATTER, send, receive, count, type, op), stream);
}

ccomm_status_t ccomm_reduce(ccomm_coll_t *coll, const void *send, void *receive, size_t count,
                            ccomm_type_t type, ccomm_op_t op, int root, void *stream)
{
    return run(coll, CALL(CCOMM_REDUCE, send, receive, count, type, op, root), stream);
}

ccomm_status_t ccomm_all_gather(ccomm_coll_t *coll, const void *send, void *receive, size_t bytes,
                                void *stream)
{
    return run(coll, CALL(CCOMM_ALL_GATHER, send, receive, bytes), stream);
}

ccomm_status_t ccomm_all_to_all(ccomm_coll_t *coll, const void *send, void *receive, size_t bytes,
                                void *stream)
{
    return run(coll, CALL(CCOMM_ALL_TO_ALL, send, receive, bytes), stream);
}

ccomm_status_t ccomm_broadcast(ccomm_coll_t *coll, const void *send, void *receive, size_t bytes,
                               int root, void *stream)
{
    return run(coll, CALL(CCOMM_BROADCAST, send, receive, bytes, .root = root), stream);
}

ccomm_status_t ccomm_gather(ccomm_coll_t *coll, const void *send, void *receive, size_t bytes,
                            int root, void *stream)
{
    return run(coll, CALL(CCOMM_GATHER, send, receive, bytes, .root = root), stream);
}

ccomm_status_t ccomm_scatter(ccomm_coll_t *coll, const void *send, void *receive, size_t bytes,
                             int root, void *stream)
{
    return run(coll, CALL(CCOMM_SCATTER, send, receive, bytes, .root = root), stream);
}

ccomm_status_t ccomm_barrier(ccomm_coll_t *coll, void *stream)
{
    return run(coll, CALL(CCOMM_BARRIER, NULL), stream);
}

ccomm_status_t ccomm_all_to_all_v(ccomm_coll_t *coll, const void *send, const uint32_t *send_counts,
                                  void *receive, uint32_t *receive_counts, size_t capacity,
                                  size_t row_bytes, void *stream)
{
    return run(coll,
               CALL(CCOMM_ALL_TO_ALL_V, send, receive, row_bytes, .send_counts = send_counts,
                    .receive_counts = receive_counts, .capacity = capacity),
               stream);
}
