#include "channels/proxy.h"

#include <stdlib.h>

#include "channels/port_trace.h"
#include "channels/ring.h"

static cc_progress_t *progress_of(const cc_proxy_t *proxy)
{
    return &proxy->params.connection->comm->context->progress;
}

static ccomm_status_t open_queues(cc_proxy_t *proxy, cc_port_t *port, cc_writer_t *offer)
{
    const cc_connection_t *connection = proxy->params.connection;
    for (int route = 0; route < connection->endpoint_count; route++) {
        cc_endpoint_t *endpoint = connection->endpoints[route];
        uint64_t *marker = &port->monitor->markers[route];
        cc_link_queue_params_t params = {proxy->params.own_queues, marker,
                                         cc_watch_device_address(proxy->params.watch, marker),
                                         proxy->ports[0].queues[route]};
        cc_writer_t section = {0};
        ccomm_status_t status =
            endpoint->link->ops->queue_open(endpoint, &params, &section, &port->queues[route]);
        cc_write_section(offer, &section);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

ccomm_status_t cc_proxy_open(const cc_proxy_params_t *params, cc_writer_t *offer,
                             cc_proxy_t **opened)
{
    uint32_t count = params->watch->count;
    cc_proxy_t *proxy = calloc(1, sizeof *proxy + count * sizeof *proxy->ports);
    *opened = proxy;
    if (!proxy)
        return cc_fail_no_memory("port channels");
    proxy->task = (cc_task_t){.ops = &cc_proxy_task_ops, .group = params->connection->comm};
    cc_list_init(&proxy->task.node);
    proxy->params = *params;
    proxy->count = count;
    proxy->trace = params->connection->comm->context->trace;
    for (int route = 0; route < params->connection->endpoint_count; route++)
        proxy->link_bits[route] =
            cc_link_bit(cc_endpoint_link(params->connection->endpoints[route]));

    ccomm_status_t status = CCOMM_OK;
    cc_progress_pause(progress_of(proxy));
    for (uint32_t i = 0; i < count && status == CCOMM_OK; i++) {
        uint64_t *ring = params->rings + (size_t)i * params->ring_depth * CCOMM_IMPL_REQUEST_WORDS;
        cc_ring_init(ring, params->ring_depth, params->start);
        proxy->ports[i] = (cc_port_t){.ring = ring,
                                      .tail = params->start,
                                      .window = CC_MAX_POSTED,
                                      .signals = params->start,
                                      .monitor = &params->watch->monitors[i]};
        status = open_queues(proxy, &proxy->ports[i], offer);
    }
    cc_progress_resume(progress_of(proxy));
    return status;
}

static ccomm_status_t connect_queues(cc_proxy_t *proxy, cc_reader_t *offer)
{
    for (cc_port_t *port = proxy->ports; port < proxy->ports + proxy->count; port++) {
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

ccomm_status_t cc_proxy_start(cc_proxy_t *proxy, cc_reader_t *offer, cc_region_t *inboxes)
{
    cc_progress_t *progress = progress_of(proxy);
    if (CC_TRACING(proxy))
        cc_port_trace_open(proxy);
    cc_progress_pause(progress);
    if (!progress->scratch)
        progress->scratch = malloc(sizeof(cc_port_scratch_t));
    proxy->scratch = progress->scratch;
    proxy->inboxes = inboxes;
    ccomm_status_t status =
        proxy->scratch ? connect_queues(proxy, offer) : cc_fail_no_memory("the proxy");
    if (status == CCOMM_OK) {
        cc_list_append(&progress->tasks, &proxy->task.node);
        cc_progress_wake(progress);
    }
    cc_progress_resume(progress);
    return status;
}

/* Whether a kernel has had a failure on the port, or waits for room in its ring and will have one.
 */
static bool kernel_will_hear(const cc_proxy_t *proxy, const cc_port_t *port)
{
    uint32_t depth = proxy->params.ring_depth;
    uint64_t awaited = __atomic_load_n(&port->monitor->awaited, __ATOMIC_RELAXED);
    ccomm_impl_request_t last;
    return __atomic_load_n(&port->monitor->poison, __ATOMIC_RELAXED) != CCOMM_OK ||
           ((int64_t)(awaited - port->tail) > 0 &&
            cc_ring_read(port->ring, depth, port->tail + depth - 1, &last));
}

/*
 * Whether closing loses requests that no flush follows. Those behind a slot that a batch reserved
 * and never filled are always lost. Others count only if the drain `is_late`, because kernels that
 * are still queued when their communicator is destroyed may post more.
 */
static bool drops_requests(const cc_proxy_t *proxy, const cc_port_t *port, bool is_late)
{
    if (!proxy->inboxes || kernel_will_hear(proxy, port))
        return false;
    const cc_link_queue_t *queue = port->queues[port->route];
    /* Copies that the dma link has queued on the device still land. */
    bool unflushed =
        queue->completed != queue->posted && cc_endpoint_link(queue->endpoint) != CCOMM_LINK_DMA &&
        (port->flush_count == 0 || port->flushes[port->flush_count - 1].position != port->tail);
    bool has_gap = false;
    bool is_blocked = false;
    for (uint32_t i = 0; i < proxy->params.ring_depth; i++) {
        ccomm_impl_request_t request;
        if (!cc_ring_read(port->ring, proxy->params.ring_depth, port->tail + i, &request)) {
            has_gap = true;
        } else if (request.command != CCOMM_IMPL_NOTHING) {
            unflushed = (request.command & CCOMM_IMPL_OPERATION_MASK) != CCOMM_IMPL_FLUSH;
            is_blocked = has_gap;
        }
    }
    return unflushed && (is_late || is_blocked);
}

cc_usage_t cc_proxy_close(cc_proxy_t *proxy, uint64_t deadline, bool *dropped)
{
    if (!proxy)
        return CC_IDLE;
    cc_progress_t *progress = progress_of(proxy);
    bool is_late = deadline == 0 ? atomic_load(&proxy->params.connection->comm->is_undrained)
                                 : !cc_progress_drain(progress, &proxy->task, deadline);

    cc_usage_t usage = CC_IDLE;
    cc_progress_pause(progress);
    cc_list_remove(&proxy->task.node);
    for (cc_port_t *port = proxy->ports; port < proxy->ports + proxy->count; port++)
        *dropped |= drops_requests(proxy, port, is_late);
    for (cc_port_t *port = proxy->ports; port < proxy->ports + proxy->count; port++)
        for (int route = 0; route < CC_ROUTES && port->queues[route]; route++)
            usage |= port->queues[route]->endpoint->link->ops->queue_close(port->queues[route]);
    atomic_fetch_or(&proxy->params.connection->comm->context->usage, usage);
    cc_progress_resume(progress);
    free(proxy);
    return usage;
}
