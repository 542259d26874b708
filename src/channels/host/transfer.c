/*
 * The public functions of host-issued operations. An immediate one (ccomm_host_) goes to the
 * engine's queue for its channel. One on a stream (ccomm_stream_) is launched on that stream at
 * once.
 */
#include <ccomm/device.h>
#include <ccomm/transfer.h>

#include "channels/host/engine.h"

static cc_call_t flush_before(const cc_call_t *call)
{
    return (cc_call_t){call->function, CC_OP_FLUSH, call->set, .index = call->index};
}

/* Takes over the operation. */
static ccomm_status_t submit(const cc_host_op_t *operation, uint64_t *number)
{
    const cc_set_t *set = operation->set;
    if (cc_host_op_bypasses_port(operation) &&
        !cc_port_is_idle(set->ports, (uint32_t)operation->call.index)) {
        cc_call_t call = flush_before(&operation->call);
        cc_host_op_t flush;
        ccomm_status_t status = cc_host_op_open(&call, &flush);
        if (status == CCOMM_OK)
            status = cc_engine_submit(&flush, number);
        if (status != CCOMM_OK) {
            cc_host_op_close(operation);
            return status;
        }
    }
    return cc_engine_submit(operation, number);
}

static ccomm_status_t issue(const cc_call_t *call, ccomm_ticket_t *ticket)
{
    cc_call_t immediate = *call;
    immediate.is_immediate = true;
    cc_host_op_t operation;
    uint64_t number = 0;
    ccomm_status_t status = cc_host_op_open(&immediate, &operation);
    if (status == CCOMM_OK)
        status = submit(&operation, &number);
    if (status != CCOMM_OK)
        return status;
    if (ticket)
        *ticket = (ccomm_ticket_t){call->set, number, call->index, 0};
    /* The operation may have ended by now, and its set have been closed. */
    cc_set_t *set = cc_handle_use(call->set, CC_KIND_CHANNEL_SET);
    if (set) {
        cc_engine_await_start(set, call->index, number);
        cc_handle_unuse(call->set);
    }
    return CCOMM_OK;
}

static ccomm_status_t await_result(cc_set_t *set, int index, uint64_t number)
{
    uint64_t since = cc_now();
    ccomm_status_t status;
    while ((status = cc_engine_result(set, index, number)) == CCOMM_PENDING)
        ccomm_impl_cpu_idle(cc_now() - since);
    return status;
}

ccomm_status_t ccomm_ticket_test(ccomm_ticket_t ticket)
{
    cc_set_t *set = cc_handle_use(ticket.set, CC_KIND_CHANNEL_SET);
    if (!set)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_engine_result(set, ticket.index, ticket.number);
    cc_handle_unuse(ticket.set);
    return status;
}

ccomm_status_t ccomm_ticket_wait(ccomm_ticket_t ticket)
{
    cc_set_t *set = cc_handle_use(ticket.set, CC_KIND_CHANNEL_SET);
    if (!set)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = await_result(set, ticket.index, ticket.number);
    cc_handle_unuse(ticket.set);
    return status;
}

static ccomm_status_t launch_jobs(const cc_launcher_t *launcher, const cc_host_op_t *operation,
                                  void *stream)
{
    const cc_call_t *call = &operation->call;
    cc_job_t job = {0};
    ccomm_status_t status = CCOMM_OK;
    if (cc_host_op_bypasses_port(operation)) {
        cc_host_op_job(&(cc_host_op_t){flush_before(call), .set = operation->set}, &job);
        status = cc_launch_step(launcher, &job, stream);
        if (status != CCOMM_OK)
            return status;
    }
    cc_host_op_job(operation, &job);
    if (!operation->local)
        return cc_launch_step(launcher, &job, stream);
    if (cc_host_op_is_mapped_copy(operation))
        return cc_launch_copies(launcher, &job, call->pages, call->count, stream);
    for (size_t done = 0; done < call->count && status == CCOMM_OK; done += job.count) {
        cc_job_take_pages(&job, call->pages + done, call->count - done);
        status = cc_launch_step(launcher, &job, stream);
    }
    return status;
}

static ccomm_status_t queue_on_gpu(const cc_launcher_t *launcher, const cc_host_op_t *operation,
                                   void *stream)
{
    int saved;
    ccomm_status_t status = cc_device_enter(launcher->device, &saved);
    if (status != CCOMM_OK)
        return status;
    /*
     * The usage is never taken back, since nothing tells when the last replay of a graph has run.
     */
    cc_host_op_add_usage(operation, CC_KERNELS_PENDING);
    status = launch_jobs(launcher, operation, stream);
    cc_device_leave(launcher->device, saved);
    return status;
}

static ccomm_status_t run_on_cpu(const cc_host_op_t *operation, const void *stream)
{
    const cc_call_t *call = &operation->call;
    if (stream)
        return cc_fail(CCOMM_ERR_INVALID, "%s: a CPU context has no streams: pass null",
                       call->function);
    ccomm_ticket_t ticket;
    ccomm_status_t status = issue(call, &ticket);
    return status == CCOMM_OK ? await_result(operation->set, call->index, ticket.number) : status;
}

static ccomm_status_t issue_on_stream(const cc_call_t *call, void *stream)
{
    cc_host_op_t operation;
    ccomm_status_t status = cc_host_op_open(call, &operation);
    if (status != CCOMM_OK)
        return status;
    const cc_launcher_t *launcher;
    status = cc_engine_launcher(operation.set->comm->context, &launcher);
    if (status == CCOMM_OK)
        status = launcher->on_gpu ? queue_on_gpu(launcher, &operation, stream)
                                  : run_on_cpu(&operation, stream);
    cc_host_op_close(&operation);
    return status;
}

/* These gather the parameters of the functions below. */
#define BARE(opcode) (&(cc_call_t){__func__, opcode, set, .index = index})
#define PAGES(opcode) \
    (&(cc_call_t){__func__, opcode, set, index, remote, local, pages, .count = count})
#define WORD() \
    (&(cc_call_t){__func__, CC_OP_VALUE, set, index, remote, .offset = offset, .value = value})

ccomm_status_t ccomm_host_put(ccomm_channel_set_t *set, int index, ccomm_memory_t *remote,
                              ccomm_memory_t *local, const ccomm_page_t *pages, size_t count,
                              ccomm_ticket_t *ticket)
{
    return issue(PAGES(CC_OP_PUT), ticket);
}

ccomm_status_t ccomm_host_get(ccomm_channel_set_t *set, int index, ccomm_memory_t *local,
                              ccomm_memory_t *remote, const ccomm_page_t *pages, size_t count,
                              ccomm_ticket_t *ticket)
{
    return issue(PAGES(CC_OP_GET), ticket);
}

ccomm_status_t ccomm_host_put_value(ccomm_channel_set_t *set, int index, ccomm_memory_t *remote,
                                    uint64_t offset, uint64_t value, ccomm_ticket_t *ticket)
{
    return issue(WORD(), ticket);
}

ccomm_status_t ccomm_host_signal(ccomm_channel_set_t *set, int index, ccomm_ticket_t *ticket)
{
    return issue(BARE(CC_OP_SIGNAL), ticket);
}

ccomm_status_t ccomm_host_wait(ccomm_channel_set_t *set, int index, ccomm_ticket_t *ticket)
{
    return issue(BARE(CC_OP_WAIT), ticket);
}

ccomm_status_t ccomm_host_flush(ccomm_channel_set_t *set, int index, ccomm_ticket_t *ticket)
{
    return issue(BARE(CC_OP_FLUSH), ticket);
}

ccomm_status_t ccomm_stream_put(ccomm_channel_set_t *set, int index, ccomm_memory_t *remote,
                                ccomm_memory_t *local, const ccomm_page_t *pages, size_t count,
                                void *stream)
{
    return issue_on_stream(PAGES(CC_OP_PUT), stream);
}

ccomm_status_t ccomm_stream_get(ccomm_channel_set_t *set, int index, ccomm_memory_t *local,
                                ccomm_memory_t *remote, const ccomm_page_t *pages, size_t count,
                                void *stream)
{
    return issue_on_stream(PAGES(CC_OP_GET), stream);
}

ccomm_status_t ccomm_stream_put_value(ccomm_channel_set_t *set, int index, ccomm_memory_t *remote,
                                      uint64_t offset, uint64_t value, void *stream)
{
    return issue_on_stream(WORD(), stream);
}

ccomm_status_t ccomm_stream_signal(ccomm_channel_set_t *set, int index, void *stream)
{
    return issue_on_stream(BARE(CC_OP_SIGNAL), stream);
}

ccomm_status_t ccomm_stream_wait(ccomm_channel_set_t *set, int index, void *stream)
{
    return issue_on_stream(BARE(CC_OP_WAIT), stream);
}

ccomm_status_t ccomm_stream_flush(ccomm_channel_set_t *set, int index, void *stream)
{
    return issue_on_stream(BARE(CC_OP_FLUSH), stream);
}
