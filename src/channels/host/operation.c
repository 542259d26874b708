#include "channels/host/operation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include <ccomm/device.h>

#include "core/errors.h"

static bool has_pages(const cc_call_t *call)
{
    return call->opcode == CC_OP_PUT || call->opcode == CC_OP_GET;
}

static bool fits(const cc_memory_t *memory, uint64_t offset, uint64_t bytes)
{
    return offset <= memory->region.bytes && bytes <= memory->region.bytes - offset;
}

static ccomm_status_t check_remote(const cc_host_op_t *operation)
{
    const cc_region_t *region = &operation->remote->region;
    int peer = operation->set->states.identity.peer;
    if (region->owner != operation->set->remote_owner)
        return cc_fail(CCOMM_ERR_INVALID,
                       "`remote` is not from the channel's peer: import it from rank %d on this "
                       "communicator, and check the order of the arguments",
                       peer);
    if (!region->address && !cc_set_is_port(operation->set))
        return cc_fail(CCOMM_ERR_INVALID,
                       "`remote` is not mapped: use a port channel, or have rank %d take it from "
                       "ccomm_memory_alloc()",
                       peer);
    return cc_memory_check_alive(operation->remote);
}

static ccomm_status_t check_word(const cc_host_op_t *operation)
{
    const cc_region_t *region = &operation->remote->region;
    uint64_t offset = operation->call.offset;
    if (!fits(operation->remote, offset, sizeof(uint64_t)))
        return cc_fail(CCOMM_ERR_RANGE,
                       "the word at offset %" PRIu64 " is out of range: `remote` has %" PRIu64
                       " bytes",
                       offset, (uint64_t)region->bytes);
    if ((region->misalignment + offset) % sizeof(uint64_t) != 0)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the word at offset %" PRIu64
                       " is misaligned: its address must be a multiple of 8",
                       offset);
    return CCOMM_OK;
}

static ccomm_status_t refuse_page(size_t index, uint64_t offset, uint64_t bytes, const char *name,
                                  const cc_memory_t *memory)
{
    return cc_fail(CCOMM_ERR_RANGE,
                   "page %zu is out of range: it has %" PRIu64 " bytes at offset %" PRIu64
                   " of `%s`, which has %" PRIu64,
                   index, bytes, offset, name, (uint64_t)memory->region.bytes);
}

/* Whether neither the operation nor its link has to call the GPU's driver in this process. */
static bool needs_no_driver(const cc_host_op_t *operation)
{
    const cc_set_t *set = operation->set;
    return operation->call.is_immediate && cc_host_op_is_batched(operation) &&
           (!cc_link_has(set->states.identity.link, CC_LINK_CALLS_DRIVER) ||
            cc_device_info(set->comm->context->device)->proxy_pid != 0);
}

static ccomm_status_t check_pages(const cc_host_op_t *operation)
{
    const cc_call_t *call = &operation->call;
    if (operation->local->region.owner != operation->set->comm->context->owner)
        return cc_fail(CCOMM_ERR_INVALID, "`local` is a peer's or another context's memory: give "
                                          "this rank's, and check the order of the arguments");
    if (!call->pages && call->count != 0)
        return cc_fail(CCOMM_ERR_INVALID, "`pages` is null");
    if (call->count > PTRDIFF_MAX / sizeof *call->pages)
        return cc_fail(CCOMM_ERR_INVALID, "no list can have %zu pages: check `count`", call->count);
    for (size_t i = 0; i < call->count; i++) {
        ccomm_page_t page = call->pages[i];
        if (!fits(operation->remote, page.remote_offset, page.bytes))
            return refuse_page(i, page.remote_offset, page.bytes, "remote", operation->remote);
        if (!fits(operation->local, page.local_offset, page.bytes))
            return refuse_page(i, page.local_offset, page.bytes, "local", operation->local);
    }
    /* This check asks the driver, in which another thread's cudaFree() could hold it up. */
    return needs_no_driver(operation) ? CCOMM_OK : cc_memory_check_alive(operation->local);
}

/* Reports at once a failure that the host can already see. */
static ccomm_status_t check_health(cc_set_t *set, int index)
{
    const ccomm_impl_host_state_t *host_state = &set->states.host[index];
    uint64_t status = ccomm_impl_load_relaxed(&host_state->poison);
    if (status == CCOMM_OK && ccomm_impl_load_relaxed(&host_state->stop) == CCOMM_ERR_ABORTED)
        status = CCOMM_ERR_ABORTED;
    return status == CCOMM_OK ? CCOMM_OK : cc_fail_on_channel(set, index, (ccomm_status_t)status);
}

static ccomm_status_t check(const cc_host_op_t *operation)
{
    const cc_call_t *call = &operation->call;
    ccomm_status_t status = cc_set_check_index(operation->set, call->index);
    if (status == CCOMM_OK && operation->remote)
        status = check_remote(operation);
    if (status == CCOMM_OK && operation->remote)
        status = operation->local ? check_pages(operation) : check_word(operation);
    if (status == CCOMM_OK)
        status = check_health(operation->set, call->index);
    return status == CCOMM_OK ? CCOMM_OK
                              : cc_fail(status, "%s: %s", call->function, ccomm_last_error());
}

static bool use_handles(cc_host_op_t *operation)
{
    const cc_call_t *call = &operation->call;
    operation->set = cc_handle_use_in(call->function, call->set, CC_KIND_CHANNEL_SET);
    if (!operation->set || (!has_pages(call) && call->opcode != CC_OP_VALUE))
        return operation->set != NULL;
    operation->remote = cc_handle_use_in(call->function, call->remote, CC_KIND_MEMORY);
    if (!operation->remote || !has_pages(call))
        return operation->remote != NULL;
    operation->local = cc_handle_use_in(call->function, call->local, CC_KIND_MEMORY);
    return operation->local != NULL;
}

ccomm_status_t cc_host_op_open(const cc_call_t *call, cc_host_op_t *operation)
{
    *operation = (cc_host_op_t){.call = *call};
    ccomm_status_t status = use_handles(operation) ? check(operation) : CCOMM_ERR_INVALID;
    if (status != CCOMM_OK)
        cc_host_op_close(operation);
    return status;
}

void cc_host_op_close(const cc_host_op_t *operation)
{
    if (operation->local)
        cc_handle_unuse(operation->call.local);
    if (operation->remote)
        cc_handle_unuse(operation->call.remote);
    if (operation->set)
        cc_handle_unuse(operation->call.set);
}

bool cc_host_op_blocks_close(const cc_host_op_t *operation)
{
    return cc_handle_is_closing(operation->call.set) ||
           (operation->remote && cc_handle_is_closing(operation->call.remote)) ||
           (operation->local && cc_handle_is_closing(operation->call.local));
}

void cc_host_op_add_usage(const cc_host_op_t *operation, cc_usage_t usage)
{
    operation->set->usage |= usage;
    if (operation->remote)
        operation->remote->usage |= usage;
    if (operation->local)
        operation->local->usage |= usage;
}

/* A link that uses no mappings was either forced, or chosen because stores do not reach the peer.
 */
static bool kernels_reach_peer(const cc_set_t *set)
{
    return !cc_set_is_port(set) || cc_link_has(set->states.identity.link, CC_LINK_USES_MAPPINGS);
}

static bool is_mapped(const cc_host_op_t *operation)
{
    return operation->remote && operation->remote->region.address &&
           kernels_reach_peer(operation->set);
}

bool cc_host_op_is_mapped_copy(const cc_host_op_t *operation)
{
    return operation->local && is_mapped(operation);
}

bool cc_host_op_bypasses_port(const cc_host_op_t *operation)
{
    return cc_set_is_port(operation->set) && is_mapped(operation);
}

/* Where kernels reach the peer they also signal it, which they could not do beside a batch. */
bool cc_host_op_is_batched(const cc_host_op_t *operation)
{
    return operation->call.opcode != CC_OP_WAIT && !kernels_reach_peer(operation->set);
}

static ccomm_impl_request_t request_at(const cc_job_t *job, const ccomm_page_t *pages, size_t index)
{
    if (job->opcode == CC_OP_SIGNAL)
        return ccomm_impl_bare_request(CCOMM_IMPL_THEN_SIGNAL);
    if (job->opcode == CC_OP_VALUE)
        return ccomm_impl_value_request(job->remote, job->value);
    return ccomm_impl_copy_request(job->opcode == CC_OP_PUT ? CCOMM_IMPL_PUT : CCOMM_IMPL_GET,
                                   ccomm_ref_at(job->remote, pages[index].remote_offset),
                                   ccomm_ref_at(job->local, pages[index].local_offset),
                                   pages[index].bytes);
}

cc_host_batch_t *cc_host_op_make_batch(const cc_host_op_t *operation)
{
    cc_job_t job;
    cc_host_op_job(operation, &job);
    size_t count = operation->local ? operation->call.count : job.count;
    cc_host_batch_t *batch = calloc(1, sizeof *batch + count * sizeof *batch->requests);
    if (!batch)
        return NULL;
    batch->count = count;
    for (size_t i = 0; i < count; i++)
        batch->requests[i] = request_at(&job, operation->call.pages, i);
    return batch;
}

void cc_host_op_job(const cc_host_op_t *operation, cc_job_t *job)
{
    const cc_call_t *call = &operation->call;
    const cc_set_t *set = operation->set;
    memset(job, 0, offsetof(cc_job_t, pages));
    job->channel = ccomm_channel_at(cc_set_channel(set), (uint32_t)call->index);
    if (is_mapped(operation))
        job->channel.kind = CCOMM_CHANNEL_MEMORY;
    if (call->opcode == CC_OP_SIGNAL && cc_set_is_port(set) && kernels_reach_peer(set) &&
        set->peer_inboxes.address) {
        job->peer_inbox = (uint64_t *)(void *)set->peer_inboxes.address +
                          (size_t)call->index * CCOMM_IMPL_INBOX_WORDS;
        atomic_store(&set->ports->has_direct_signals, true);
    }
    if (operation->remote)
        job->remote = ccomm_ref_at(cc_memory_ref(operation->remote), call->offset);
    if (operation->local)
        job->local = cc_memory_ref(operation->local);
    job->value = call->value;
    job->opcode = call->opcode;
    job->count = call->opcode == CC_OP_VALUE || call->opcode == CC_OP_SIGNAL;
}

ccomm_status_t cc_fail_on_channel(cc_set_t *set, int index, ccomm_status_t status)
{
    cc_comm_t *comm = set->comm;
    cc_identity_t identity = set->states.identity;
    identity.number += (uint32_t)index;
    cc_describe("rank %d's %s to rank %d has failed with %s", comm->rank,
                cc_identity_text(identity).text, identity.peer, ccomm_status_name(status));

    pthread_mutex_lock(&comm->lock);
    cc_comm_collect_fault(comm);
    if (comm->failure.status == status && comm->error.channel == (int)identity.number)
        cc_describe("%s", comm->failure.message);
    else if (comm->failure.status != CCOMM_OK)
        cc_describe("%s; the communicator's first error: %s", ccomm_last_error(),
                    comm->failure.message);
    else
        cc_describe("%s, because something that its operations used was closed: open a new one",
                    ccomm_last_error());
    pthread_mutex_unlock(&comm->lock);
    return status;
}
