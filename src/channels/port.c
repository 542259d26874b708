#include "channels/port.h"

#include <stdio.h>
#include <stdlib.h>

static cc_progress_t *progress_of(const cc_port_set_t *set)
{
    return &set->params.connection->comm->context->progress;
}

static uint64_t *fifo_of(const cc_port_set_params_t *params, uint32_t index)
{
    return params->fifos + (size_t)index * params->ring_depth * CCOMM_IMPL_REQUEST_WORDS;
}

static uint32_t add_trace_track(const cc_port_set_t *set, uint32_t index, const char *prefix)
{
    cc_identity_t identity = set->params.states->identity;
    identity.number += index;
    char name[sizeof(cc_identity_text_t) + 32];
    snprintf(name, sizeof name, "%s%s to rank %d", prefix, cc_identity_text(identity).text,
             identity.peer);
    return cc_trace_add_track(set->trace, name);
}

static ccomm_status_t open_queues(cc_port_set_t *set, cc_port_t *port, cc_writer_t *offer)
{
    const cc_connection_t *connection = set->params.connection;
    for (int route = 0; route < connection->endpoint_count; route++) {
        cc_endpoint_t *endpoint = connection->endpoints[route];
        uint64_t *marker = &port->host_state->markers[route];
        cc_link_queue_params_t params = {set->params.own_queues, marker,
                                         cc_states_device_address(set->params.states, marker),
                                         set->ports[0].queues[route]};
        cc_writer_t section = {0};
        ccomm_status_t status =
            endpoint->link->ops->queue_open(endpoint, &params, &section, &port->queues[route]);
        cc_write_section(offer, &section);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

ccomm_status_t cc_port_set_open(const cc_port_set_params_t *params, cc_writer_t *offer,
                                cc_port_set_t **opened)
{
    uint32_t count = params->states->count;
    cc_port_set_t *set = calloc(1, sizeof *set + count * sizeof *set->ports);
    *opened = set;
    if (!set)
        return cc_fail_no_memory("port channels");
    set->task = (cc_task_t){.ops = &cc_proxy_task_ops, .group = params->connection->comm};
    cc_list_init(&set->task.node);
    set->params = *params;
    set->count = count;
    set->trace = params->connection->comm->context->trace;
    for (int route = 0; route < params->connection->endpoint_count; route++)
        set->link_bits[route] = cc_link_bit(cc_endpoint_link(params->connection->endpoints[route]));

    ccomm_status_t status = CCOMM_OK;
    cc_progress_pause(progress_of(set));
    for (uint32_t i = 0; i < count && status == CCOMM_OK; i++) {
        uint64_t *fifo = fifo_of(params, i);
        cc_fifo_init(fifo, params->ring_depth, params->start);
        set->ports[i] = (cc_port_t){.fifo = fifo,
                                    .tail = params->start,
                                    .window = CC_MAX_POSTED,
                                    .signals = params->start,
                                    .host_state = &params->states->host[i],
                                    .published_tail = &params->states->host[i].tail,
                                    .published_completed = &params->states->host[i].completed};
        status = open_queues(set, &set->ports[i], offer);
    }
    cc_progress_resume(progress_of(set));
    return status;
}

static ccomm_status_t connect_queues(cc_port_set_t *set, cc_reader_t *offer)
{
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++) {
        for (int route = 0; route < CC_ROUTES && port->queues[route]; route++) {
            cc_link_queue_t *queue = port->queues[route];
            const cc_link_ops_t *ops = queue->endpoint->link->ops;
            cc_reader_t section = cc_read_section(offer);
            ccomm_status_t status =
                ops->queue_connect ? ops->queue_connect(queue, &section) : CCOMM_OK;
            if (status != CCOMM_OK)
                return status;
        }
    }
    return CCOMM_OK;
}

ccomm_status_t cc_port_set_start(cc_port_set_t *set, cc_reader_t *offer, cc_region_t *inboxes)
{
    cc_progress_t *progress = progress_of(set);
    for (uint32_t i = 0; set->trace && i < set->count; i++)
        set->ports[i].track = add_trace_track(set, i, "");
    cc_progress_pause(progress);
    if (!progress->scratch)
        progress->scratch = malloc(sizeof(cc_port_scratch_t));
    set->scratch = progress->scratch;
    set->inboxes = inboxes;
    ccomm_status_t status =
        set->scratch ? connect_queues(set, offer) : cc_fail_no_memory("the proxy");
    if (status == CCOMM_OK) {
        cc_list_append(&progress->tasks, &set->task.node);
        cc_progress_wake(progress);
    }
    cc_progress_resume(progress);
    return status;
}

/* The tail is read last, because the proxy may take a request while this looks for it. */
bool cc_port_is_idle(const cc_port_set_t *set, uint32_t index)
{
    const ccomm_impl_host_state_t *host_state = &set->params.states->host[index];
    uint64_t completed = __atomic_load_n(&host_state->completed, __ATOMIC_ACQUIRE);
    return cc_fifo_end(fifo_of(&set->params, index), set->params.ring_depth, completed) ==
               completed &&
           __atomic_load_n(&host_state->tail, __ATOMIC_ACQUIRE) == completed;
}

ccomm_status_t cc_port_set_attach(cc_port_set_t *set, uint32_t index, cc_handler_queue_t *queue)
{
    cc_handover_t *handover = malloc(sizeof *handover);
    if (!handover)
        return cc_fail_no_memory("a handler");
    *handover =
        (cc_handover_t){.queue = queue,
                        .other_fifo = queue->fifo,
                        .other_tail = set->params.start,
                        .track = set->trace ? add_trace_track(set, index, "handler of ") : 0};
    cc_progress_pause(progress_of(set));
    set->ports[index].handover = handover;
    cc_progress_resume(progress_of(set));
    return CCOMM_OK;
}

void cc_port_set_detach(cc_port_set_t *set, uint64_t deadline)
{
    cc_progress_t *progress = progress_of(set);
    set->is_undrained = deadline != 0 && !cc_progress_drain(progress, &set->task, deadline);
    cc_progress_pause(progress);
    bool is_unfinished = set->is_undrained;
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++) {
        if (cc_port_is_handed_over(port)) {
            cc_port_switch_fifo(port);
            is_unfinished = true;
        }
        free(port->handover);
        port->handover = NULL;
    }
    if (is_unfinished)
        cc_states_stop(set->params.states, true);
    cc_progress_resume(progress);
}

/*
 * Whether a kernel has had a failure on the port, or will have one because it is waiting for room
 * in the FIFO.
 */
static bool kernel_sees_failure(const cc_port_set_t *set, const cc_port_t *port)
{
    uint32_t depth = set->params.ring_depth;
    uint64_t awaited = __atomic_load_n(&port->host_state->awaited, __ATOMIC_RELAXED);
    ccomm_impl_request_t last;
    return __atomic_load_n(&port->host_state->poison, __ATOMIC_RELAXED) != CCOMM_OK ||
           ((int64_t)(awaited - port->tail) > 0 &&
            cc_fifo_read(port->fifo, depth, port->tail + depth - 1, &last));
}

/*
 * Whether closing loses requests that no flush follows. Those behind a slot that a kernel reserved
 * and never filled are always lost. Others count only if the drain `is_late`, because kernels that
 * are still queued when their communicator is destroyed may post more.
 */
static bool drops_requests(const cc_port_set_t *set, const cc_port_t *port, bool is_late)
{
    if (!set->inboxes || kernel_sees_failure(set, port))
        return false;
    const cc_link_queue_t *queue = port->queues[port->route];
    bool unflushed =
        queue->completed != queue->posted &&
        !cc_endpoint_has(queue->endpoint, CC_LINK_COMPLETES_ALONE) &&
        (port->flush_count == 0 || port->flushes[port->flush_count - 1].position != port->tail);
    bool has_gap = false;
    bool is_blocked = false;
    for (uint32_t i = 0; i < set->params.ring_depth; i++) {
        ccomm_impl_request_t request;
        if (!cc_fifo_read(port->fifo, set->params.ring_depth, port->tail + i, &request)) {
            has_gap = true;
        } else if (request.command != CCOMM_IMPL_NOTHING) {
            unflushed = (request.command & CCOMM_IMPL_OPERATION_MASK) != CCOMM_IMPL_FLUSH;
            is_blocked = has_gap;
        }
    }
    return unflushed && (is_late || is_blocked);
}

static void release_batches(cc_host_batch_t *list)
{
    while (list) {
        cc_host_batch_t *batch = list;
        list = batch->next;
        cc_batch_release(batch, CC_BATCH_ABANDONED);
    }
}

cc_usage_t cc_port_set_close(cc_port_set_t *set, uint64_t deadline, bool *dropped)
{
    if (!set)
        return CC_IDLE;
    cc_progress_t *progress = progress_of(set);
    bool is_late = deadline == 0 ? atomic_load(&set->params.connection->comm->is_undrained)
                                 : !cc_progress_drain(progress, &set->task, deadline);

    cc_usage_t usage = CC_IDLE;
    cc_progress_pause(progress);
    cc_list_remove(&set->task.node);
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++)
        *dropped |= drops_requests(set, port, is_late || set->is_undrained);
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++)
        for (int route = 0; route < CC_ROUTES && port->queues[route]; route++)
            usage |= port->queues[route]->endpoint->link->ops->queue_close(port->queues[route]);
    atomic_fetch_or(&set->params.connection->comm->context->usage, usage);
    cc_progress_resume(progress);
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++) {
        release_batches(port->batches.first);
        release_batches(cc_batch_queue_take(&port->batches));
    }
    free(set);
    return usage;
}
