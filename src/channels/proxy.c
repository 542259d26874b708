/*
 * The proxy's loop, which the progress thread runs for each set of ports. On each visit to a port,
 * it:
 *
 *   1. reads requests from the tail of the FIFO, and decodes them into transfers;
 *   2. posts the transfers to the queue of a link, which accepts as many as it has room for;
 *   3. moves the tail past the requests that were accepted;
 *   4. polls the link, and publishes how far the requests have completed, which answers flushes.
 *
 * A kernel can write anything into a FIFO, so every key and range is checked. The loop neither
 * allocates nor locks, unless a port or an operation fails. A request stays in the FIFO until a
 * link has accepted it, so back-pressure needs no queue here, and holds up only that port's
 * producers.
 *
 * A new request that becomes a transfer is a case of decode_request(). One that the proxy handles
 * by itself is handled like a flush, in take_requests() and at the end of decode_requests().
 *
 * A request of the user's own turns the port to its handler's FIFO, which the same loop serves. See
 * handler_queue.h. The host's own requests come in batches, beside the FIFO. See host_batch.h.
 */
#include "channels/proxy.h"

#include <inttypes.h>

#include "base/clock.h"
#include "core/errors.h"
#include "core/region.h"

enum {
    SMALLEST_WINDOW = 16,
    LONG_COPY_RUN = 64,
    POSTED_IN_A_BACKOFF = 256, /* What the fastest producers post during one BACKOFF. */
};

#define BACKOFF (2 * CC_MICROSECOND)
/* As a port's `bytes_taken`, this says that only the request's signal is left. */
#define ALL_BYTES UINT64_MAX

#define TRACING(set) __builtin_expect((set)->trace != NULL, 0)

/* What one visit has decoded from the tail of a FIFO. All its transfers take one route. */
typedef struct decoded {
    size_t transfers;
    uint32_t requests;
    int route;
    uint64_t key_mask; /* See key_bit(). */
    bool is_urgent;    /* It holds a signal, a value or packets, which a peer may be waiting for. */
    const cc_host_batch_t *batch; /* Where its requests are from, if not the FIFO. */
} decoded_t;

/* The FIFO's lap displaces the top bit of a request's value, so that bit travels in the command. */
static inline uint64_t request_value(const ccomm_impl_request_t *request)
{
    return request->local | (request->command & CCOMM_IMPL_VALUE_TOP_BIT ? CCOMM_IMPL_LAP_BIT : 0);
}

__attribute__((cold)) static ccomm_status_t refuse_range(const cc_region_t *region, uint32_t owner,
                                                         const char *side, uint64_t offset,
                                                         uint64_t bytes)
{
    if (!region)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the %s ref's key was released: its region was closed before the proxy took "
                       "the request, so flush before you close",
                       side);
    if (region->owner != owner)
        return cc_fail(CCOMM_ERR_INVALID, "the %s ref names memory of the wrong peer", side);
    return cc_fail(CCOMM_ERR_RANGE,
                   "%" PRIu64 " bytes at offset %" PRIu64
                   " are out of range: the %s region has %" PRIu64,
                   bytes, offset, side, region->bytes);
}

static inline ccomm_status_t find_range(const cc_connection_t *connection, bool remote,
                                        uint32_t key, uint64_t offset, uint64_t bytes,
                                        cc_region_t **found)
{
    const cc_context_t *context = connection->comm->context;
    uint32_t owner = remote ? connection->owner : context->owner;
    cc_region_t *region = cc_keys_find(&context->progress.keys, key);
    if (!region || region->owner != owner ||
        (bytes != 0 && (offset > region->bytes || bytes > region->bytes - offset))) {
        ccomm_status_t status =
            refuse_range(region, owner, remote ? "remote" : "local", offset, bytes);
        /* This tells an analyser that the call has failed. */
        return status == CCOMM_OK ? CCOMM_ERR_INVALID : status;
    }
    *found = region;
    return remote ? cc_region_check_revoked(region, connection->peer) : CCOMM_OK;
}

static bool is_aligned(const cc_region_t *region, uint64_t offset, uint64_t bytes)
{
    return ((region->misalignment + offset) | bytes) % sizeof(uint64_t) == 0;
}

/* Checks a request and turns it into a transfer, which has 0 bytes if the request moves nothing. */
static ccomm_status_t decode_request(const cc_connection_t *connection,
                                     const ccomm_impl_request_t *request, cc_transfer_t *transfer)
{
    *transfer = (cc_transfer_t){.remote_offset = request->remote,
                                .local_offset = request->local,
                                .bytes = request->command >> CCOMM_IMPL_BYTES_SHIFT};
    switch (request->command & CCOMM_IMPL_OPERATION_MASK) {
    case CCOMM_IMPL_NOTHING:
        transfer->bytes = 0;
        return CCOMM_OK;
    case CCOMM_IMPL_PUT:
        transfer->operation = CC_PUT;
        break;
    case CCOMM_IMPL_GET:
        transfer->operation = CC_GET;
        break;
    case CCOMM_IMPL_PACKETS:
        transfer->operation = CC_PACKETS;
        break;
    case CCOMM_IMPL_VALUE:
        transfer->operation = CC_VALUE;
        transfer->bytes = sizeof(uint64_t);
        transfer->value = request_value(request);
        break;
    case CCOMM_IMPL_USER:
        /* It ends the run, and is taken once it is at the tail. */
        return CCOMM_PENDING;
    default:
        return cc_fail(CCOMM_ERR_INVALID, "its ring holds an unknown request: check the kernel for "
                                          "stray stores");
    }

    ccomm_status_t status = find_range(connection, true, (uint32_t)request->keys,
                                       transfer->remote_offset, transfer->bytes, &transfer->remote);
    if (status == CCOMM_OK && transfer->operation != CC_VALUE)
        status = find_range(connection, false, (uint32_t)(request->keys >> 32),
                            transfer->local_offset, transfer->bytes, &transfer->local);
    if (status != CCOMM_OK || transfer->operation == CC_PUT || transfer->operation == CC_GET)
        return status;
    if (!is_aligned(transfer->remote, transfer->remote_offset, transfer->bytes) ||
        (transfer->local && !is_aligned(transfer->local, transfer->local_offset, 0)))
        return cc_fail(CCOMM_ERR_INVALID,
                       "the word is misaligned: its address must be a multiple of 8");
    return CCOMM_OK;
}

/*
 * A link that pins memory is never asked to register a region here, because that would stall every
 * port. Set-up has already registered all that it could.
 */
static ccomm_status_t check_local(const cc_connection_t *connection, cc_link_t *link,
                                  cc_region_t *local, bool is_last_route)
{
    if (!(link->ops->capabilities & CC_LINK_PINS_MEMORY))
        return cc_link_register_mr(link, local, is_last_route);
    if (local->carried_by & cc_link_bit(link->ops->id))
        return CCOMM_OK;
    const char *reason =
        local->why_unregistered ? local->why_unregistered : "the NIC has not registered it";
    if (is_last_route)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s", reason);
    cc_region_warn_unregistered(connection, local, reason);
    return CCOMM_ERR_UNSUPPORTED;
}

static ccomm_status_t check_route(const cc_connection_t *connection, int route,
                                  const cc_transfer_t *transfer)
{
    cc_endpoint_t *endpoint = connection->endpoints[route];
    bool explain = route == connection->endpoint_count - 1;
    ccomm_link_t link = cc_endpoint_link(endpoint);
    cc_region_t *remote = transfer->remote;
    bool maps = cc_endpoint_has(endpoint, CC_LINK_USES_MAPPINGS);
    /* On a channel to oneself, the remote region may be one that was never shared. */
    if (!remote->imported && maps)
        cc_link_register_mr(endpoint->link, remote, false);
    if (!(remote->carried_by & cc_link_bit(link)) || (!remote->imported && !maps))
        return !explain ? CCOMM_ERR_UNSUPPORTED
                        : cc_fail(CCOMM_ERR_UNSUPPORTED,
                                  "the %s link cannot reach the remote region, which is %s: leave "
                                  "CCOMM_LINK unset, or see the warning in the log",
                                  cc_link_names[link],
                                  !remote->imported ? "not an import"
                                  : remote->address ? "refused by it"
                                                    : "not mapped");
    return transfer->local ? check_local(connection, endpoint->link, transfer->local, explain)
                           : CCOMM_OK;
}

/* Finds the best of the connection's routes that can carry both of the transfer's regions. */
__attribute__((noinline)) static ccomm_status_t
choose_route(const cc_connection_t *connection, const cc_transfer_t *transfer, int *route)
{
    ccomm_status_t status = CCOMM_ERR_UNSUPPORTED;
    for (int i = 0; i < CC_ROUTES && connection->endpoints[i] && status != CCOMM_OK; i++) {
        status = check_route(connection, i, transfer);
        *route = i;
    }
    return status;
}

static const char *const operation_names[] = {
    [CC_PUT] = "put", [CC_GET] = "get", [CC_PACKETS] = "packets", [CC_VALUE] = "value"};

/*
 * The functions from here to trace_failure() run only if the context is traced, and stay out of
 * line to keep the loop small. They set events of one moment a nanosecond apart, because Perfetto
 * reorders and nests events that have the same time.
 */
static cc_event_t event_of(const cc_port_t *port, const char *name, cc_phase_t phase, uint64_t time)
{
    return (cc_event_t){.name = name, .phase = phase, .track = port->track, .time = time};
}

static void set_arg(cc_event_t *event, int index, const char *name, uint64_t value)
{
    event->args[index].name = name;
    event->args[index].value = value;
}

/* A handler's transfers have the number of the request that it is handling. */
static uint64_t request_number(const cc_port_set_t *set, const cc_port_t *port, uint32_t from_tail)
{
    const cc_handover_t *handover = port->handover;
    uint64_t position =
        handover && handover->is_active ? handover->other_tail : port->tail + from_tail;
    return position - set->params.start;
}

/* A span's beginnings and ends must alternate, even if the trace loses one of them. */
static void set_in_flight(cc_port_set_t *set, cc_port_t *port, bool in_flight, uint64_t time)
{
    cc_event_t event = event_of(port, "in flight", in_flight ? CC_PHASE_BEGIN : CC_PHASE_END, time);
    if (port->traced_in_flight != in_flight && cc_trace_record(set->trace, &event))
        port->traced_in_flight = in_flight;
}

/* Records the transfers that a link has accepted, in a call that began at `since`. */
__attribute__((noinline)) static void trace_post(cc_port_set_t *set, cc_port_t *port,
                                                 const cc_host_batch_t *batch, uint64_t since,
                                                 cc_accepted_t accepted)
{
    size_t count = accepted.transfers + (accepted.bytes_of_next > 0);
    if (count == 0)
        return;
    cc_event_t post = event_of(port, "post", CC_PHASE_SPAN, since + 1);
    post.duration = cc_now() - since;
    post.duration = post.duration > count ? post.duration : count + 1;
    set_arg(&post, 0, "transfers", count);
    set_in_flight(set, port, true, since);
    cc_trace_record(set->trace, &post);

    uint64_t signals = port->signals - set->params.start;
    for (size_t i = 0; i < count; i++) {
        const cc_transfer_t *transfer = &set->scratch->transfers[i];
        cc_event_t event = event_of(port, operation_names[transfer->operation], CC_PHASE_INSTANT,
                                    post.time + 1 + i);
        uint32_t origin = set->scratch->origins[i].request;
        if (batch)
            set_arg(&event, 0, "page", atomic_load(&batch->taken) + origin);
        else
            set_arg(&event, 0, "request", request_number(set, port, origin));
        if (set->scratch->origins[i].is_signal) {
            event.name = "signal";
            set_arg(&event, 1, "number", ++signals);
        } else {
            set_arg(&event, 1, "bytes",
                    i < accepted.transfers ? transfer->bytes : accepted.bytes_of_next);
        }
        cc_trace_record(set->trace, &event);
    }
}

__attribute__((noinline)) static void trace_flush(cc_port_set_t *set, cc_port_t *port)
{
    cc_event_t event = event_of(port, "flush", CC_PHASE_INSTANT, cc_now());
    set_arg(&event, 0, "request", request_number(set, port, 0));
    cc_trace_record(set->trace, &event);
}

__attribute__((noinline)) static void trace_completion(cc_port_set_t *set, cc_port_t *port)
{
    const cc_link_queue_t *queue = port->queues[port->route];
    cc_event_t event = event_of(port, "completion", CC_PHASE_INSTANT, cc_now());
    cc_trace_record(set->trace, &event);
    set_in_flight(set, port, queue->completed != queue->posted, event.time + 1);
}

/* Records the start of a user's request on the port's track, and its span on the handler's. */
__attribute__((noinline)) static void trace_handler(cc_port_set_t *set, cc_port_t *port,
                                                    bool has_returned)
{
    cc_handover_t *handover = port->handover;
    cc_event_t event = event_of(port, "user request", CC_PHASE_INSTANT, cc_now());
    if (has_returned)
        event = (cc_event_t){.name = "handler",
                             .phase = CC_PHASE_SPAN,
                             .track = handover->track,
                             .time = handover->since,
                             .duration = event.time - handover->since};
    handover->since = event.time;
    set_arg(&event, 0, "request", request_number(set, port, 0));
    set_arg(&event, 1, "tag", cc_user_request_tag(&handover->queue->request));
    cc_trace_record(set->trace, &event);
}

__attribute__((noinline)) static void trace_failure(cc_port_set_t *set, cc_port_t *port,
                                                    ccomm_status_t status)
{
    cc_event_t event = event_of(port, ccomm_status_name(status), CC_PHASE_INSTANT, cc_now());
    set_arg(&event, 0, "request", request_number(set, port, 0));
    cc_trace_record(set->trace, &event);
}

static uint64_t key_bit(uint32_t key)
{
    return UINT64_C(1) << key % 64;
}

static uint64_t count_posted(const cc_port_t *port)
{
    return port->queues[0]->posted + (port->queues[1] ? port->queues[1]->posted : 0);
}

static uint64_t count_completed(const cc_port_t *port)
{
    return port->queues[0]->completed + (port->queues[1] ? port->queues[1]->completed : 0);
}

static bool has_stopped(const cc_port_t *port)
{
    return __atomic_load_n(&port->host_state->port_stop, __ATOMIC_RELAXED) != CCOMM_OK;
}

/* Asks the link to report when all that has been posted so far has completed. */
static void want_completion(cc_port_t *port)
{
    port->queues[port->route]->wanted = port->queues[port->route]->posted;
}

/* Takes no more requests from the port, but still tracks the transfers that it has posted. */
static void fail_port(cc_port_set_t *set, cc_port_t *port, ccomm_status_t status)
{
    if (TRACING(set))
        trace_failure(set, port, status);
    if (!port->stopped)
        cc_comm_fail_port(set->params.states, (uint32_t)(port - set->ports), status);
    port->stopped = true;
}

/* Like fail_port(), for a failure of the link, after which its queue may not be polled again. */
static void break_port(cc_port_set_t *set, cc_port_t *port, ccomm_status_t status)
{
    fail_port(set, port, status);
    port->in_flight = false;
}

/* Release: a producer may then reuse the slots, or the memory that its flushed requests named. */
static void publish(uint64_t *word, uint64_t position)
{
    __atomic_store_n(word, position, __ATOMIC_RELEASE);
}

static void track_completion(cc_port_set_t *set, cc_port_t *port)
{
    cc_link_queue_t *queue = port->queues[port->route];
    if (queue->completed != queue->posted) {
        ccomm_status_t status = queue->endpoint->link->ops->poll(queue);
        if (status != CCOMM_OK) {
            break_port(set, port, status);
            return;
        }
    }
    if (queue->completed == queue->posted) {
        port->in_flight = false;
        port->flush_count = 0;
        port->key_mask = 0;
        publish(port->published_completed, port->tail);
    } else if (port->flush_count > 0 && count_completed(port) >= port->flushes[0].posted) {
        publish(port->published_completed, port->flushes[0].position);
        port->flushes[0] = port->flushes[1];
        port->flush_count--;
    }
}

/*
 * A new flush replaces the newest pending one but never the oldest, so that a stream of later
 * flushes cannot starve it.
 */
static void take_flush(cc_port_set_t *set, cc_port_t *port)
{
    if (TRACING(set))
        trace_flush(set, port);
    port->tail++;
    port->copy_run = 0;
    port->flush_count += port->flush_count < 2;
    port->flushes[port->flush_count - 1] = (cc_pending_flush_t){port->tail, count_posted(port)};
    want_completion(port);
}

/*
 * Adds the transfer that lies next in the scratch, or returns CCOMM_PENDING if it needs another
 * route than those before it. A value stays on the current route if it can, because a change of
 * route has to wait for completion.
 */
static inline ccomm_status_t add_transfer(cc_port_set_t *set, decoded_t *decoded, bool is_signal)
{
    const cc_connection_t *connection = set->params.connection;
    const cc_transfer_t *transfer = &set->scratch->transfers[decoded->transfers];
    const cc_region_t *remote = transfer->remote;
    const cc_region_t *local = transfer->local;
    int route = local ? 0 : decoded->route;
    uint8_t carriers =
        remote->imported ? remote->carried_by & (local ? local->carried_by : 0xff) : 0;
    if (!(carriers & set->link_bits[route])) {
        ccomm_status_t status = choose_route(connection, transfer, &route);
        if (status != CCOMM_OK)
            return status;
    }
    if (route != decoded->route && decoded->transfers > 0)
        return CCOMM_PENDING;
    decoded->route = route;
    decoded->key_mask |= key_bit(remote->key) | (local ? key_bit(local->key) : 0);
    set->scratch->origins[decoded->transfers++] = (cc_origin_t){decoded->requests, is_signal};
    return CCOMM_OK;
}

/* Adds a write to the peer's inbox. Word 0 is the count of signals, and others are the mailbox. */
static ccomm_status_t add_inbox_word(cc_port_set_t *set, const cc_port_t *port, decoded_t *decoded,
                                     uint64_t word, uint64_t value)
{
    uint64_t inbox = (uint64_t)(port - set->ports) * CCOMM_IMPL_INBOX_WORDS;
    set->scratch->transfers[decoded->transfers] = (cc_transfer_t){
        .remote = set->inboxes,
        .remote_offset = (inbox + word) * sizeof value,
        .value = value,
        .bytes = sizeof value,
        .operation = CC_VALUE,
    };
    return add_transfer(set, decoded, word == 0);
}

/*
 * Applies a counter's request to its total, and turns the request into a value of that total. It is
 * changed in the FIFO too, because whatever a full link leaves is decoded again.
 */
__attribute__((noinline)) static ccomm_status_t update_total(const cc_port_set_t *set,
                                                             const cc_port_t *port,
                                                             uint64_t position,
                                                             ccomm_impl_request_t *request)
{
    uint64_t offset = (request->command >> CCOMM_IMPL_BYTES_SHIFT) * sizeof(uint64_t);
    cc_region_t *totals = NULL;
    ccomm_status_t status =
        find_range(set->params.connection, false, (uint32_t)(request->keys >> 32), offset,
                   sizeof(uint64_t), &totals);
    if (status != CCOMM_OK)
        return status;
    if (!totals->host || !is_aligned(totals, offset, 0))
        return cc_fail(CCOMM_ERR_INVALID,
                       "its ring holds an add to no counter: check the kernel for "
                       "stray stores");
    uint64_t *total = (uint64_t *)(void *)(totals->host + offset);
    bool adds = (request->command & CCOMM_IMPL_OPERATION_MASK) == CCOMM_IMPL_COUNTER_ADD;
    *total = request_value(request) + (adds ? *total : 0);
    request->command =
        CCOMM_IMPL_VALUE | (*total & CCOMM_IMPL_LAP_BIT ? CCOMM_IMPL_VALUE_TOP_BIT : 0);
    request->local = *total & ~CCOMM_IMPL_LAP_BIT;
    cc_fifo_rewrite(port->fifo, set->params.ring_depth, position, request);
    return CCOMM_OK;
}

/* Adds what is left of a request that names its regions, after the bytes that a link has taken. */
static inline ccomm_status_t add_rest(cc_port_set_t *set, decoded_t *decoded,
                                      const ccomm_impl_request_t *request, uint64_t bytes_taken)
{
    cc_transfer_t *transfer = &set->scratch->transfers[decoded->transfers];
    ccomm_status_t status = decode_request(set->params.connection, request, transfer);
    if (status != CCOMM_OK || transfer->bytes <= bytes_taken)
        return status;
    transfer->remote_offset += bytes_taken;
    transfer->local_offset += bytes_taken;
    transfer->bytes -= bytes_taken;
    return add_transfer(set, decoded, false);
}

static ccomm_status_t add_data(cc_port_set_t *set, const cc_port_t *port, decoded_t *decoded,
                               ccomm_impl_request_t *request, uint64_t bytes_taken)
{
    uint64_t operation = request->command & CCOMM_IMPL_OPERATION_MASK;
    if (operation == CCOMM_IMPL_COUNTER_ADD || operation == CCOMM_IMPL_COUNTER_SET) {
        ccomm_status_t status = update_total(set, port, port->tail + decoded->requests, request);
        if (status != CCOMM_OK)
            return status;
    }
    if (operation == CCOMM_IMPL_MAILBOX_VALUE)
        return add_inbox_word(set, port, decoded,
                              CCOMM_IMPL_MAILBOX_WORD + request->remote % CCOMM_MAILBOX_WORDS,
                              request_value(request));
    return add_rest(set, decoded, request, bytes_taken);
}

static bool is_plain_copy(uint64_t command)
{
    return (uint8_t)command == CCOMM_IMPL_PUT || (uint8_t)command == CCOMM_IMPL_GET;
}

/*
 * The fast path for a run of copies. It adds the requests that differ only in their ranges from
 * `model`, which gave the last transfer. They share its regions and its route, so nothing has to be
 * looked up. It leaves any other request, a bad one too, to its caller.
 */
static void add_similar(cc_port_set_t *set, const cc_port_t *port, ccomm_impl_request_t model,
                        decoded_t *decoded)
{
    /*
     * These are local copies, which the compiler can keep in registers across the acquiring loads.
     */
    cc_port_scratch_t *scratch = set->scratch;
    const uint64_t *fifo = port->fifo;
    const uint64_t tail = port->tail;
    const uint32_t depth = set->params.ring_depth;
    const size_t window = port->window;
    size_t count = decoded->transfers;
    uint32_t requests = decoded->requests;
    cc_region_t *remote = scratch->transfers[count - 1].remote;
    cc_region_t *local = scratch->transfers[count - 1].local;
    const cc_operation_t operation = scratch->transfers[count - 1].operation;
    const uint64_t remote_bytes = remote->bytes, local_bytes = local->bytes;

    ccomm_impl_request_t next;
    for (; requests < depth && count < window && cc_fifo_read(fifo, depth, tail + requests, &next);
         requests++, count++) {
        uint64_t bytes = next.command >> CCOMM_IMPL_BYTES_SHIFT;
        /* No word of a request has its top bit, so the sums cannot wrap. */
        if (next.keys != model.keys || (uint8_t)next.command != (uint8_t)model.command ||
            bytes == 0 || next.remote + bytes > remote_bytes || next.local + bytes > local_bytes)
            break;
        scratch->transfers[count] =
            (cc_transfer_t){remote, local, next.remote, {next.local}, bytes, operation};
        scratch->origins[count] = (cc_origin_t){requests, false};
    }
    decoded->transfers = count;
    decoded->requests = requests;
}

/*
 * Decodes requests up to a flush, a change of route or a bad request. If it stops between the data
 * and the signal of one request, the data is among the transfers, but the request is not counted.
 */
static ccomm_status_t decode_requests(cc_port_set_t *set, const cc_port_t *port,
                                      ccomm_impl_request_t request, decoded_t *decoded)
{
    uint32_t depth = set->params.ring_depth;
    uint64_t bytes_taken = port->bytes_taken;
    uint64_t signals = port->signals;
    do {
        size_t before = decoded->transfers;
        ccomm_status_t status = bytes_taken == ALL_BYTES
                                    ? CCOMM_OK
                                    : add_data(set, port, decoded, &request, bytes_taken);
        if (status == CCOMM_OK && (request.command & CCOMM_IMPL_THEN_SIGNAL))
            status = add_inbox_word(set, port, decoded, 0, ++signals);
        if (status != CCOMM_OK)
            return status;
        bytes_taken = 0;
        decoded->requests++;
        if (!is_plain_copy(request.command))
            decoded->is_urgent = true;
        else if (decoded->transfers > before)
            add_similar(set, port, request, decoded);
    } while (decoded->requests < depth && decoded->transfers + 2 <= port->window &&
             cc_fifo_read(port->fifo, depth, port->tail + decoded->requests, &request) &&
             (request.command & CCOMM_IMPL_OPERATION_MASK) != CCOMM_IMPL_FLUSH);
    return CCOMM_OK;
}

/* Counts the signals that a link has accepted, and gives how many requests it has taken whole. */
static inline uint32_t note_accepted(const cc_port_scratch_t *scratch, cc_port_t *port,
                                     const decoded_t *decoded, cc_accepted_t accepted)
{
    size_t next = accepted.transfers;
    uint64_t signals = 0;
    for (size_t i = 0; i < next; i++)
        signals += scratch->origins[i].is_signal;
    port->signals += signals;

    /* Whatever a full link leaves must be decoded again, so decode little more than it takes. */
    size_t window = next == decoded->transfers ? 2 * port->window : next + next / 8;
    window = window < SMALLEST_WINDOW ? SMALLEST_WINDOW : window;
    port->window = (uint32_t)(window < CC_MAX_POSTED ? window : CC_MAX_POSTED);
    return next < decoded->transfers ? scratch->origins[next].request : decoded->requests;
}

static void advance_tail(const cc_port_scratch_t *scratch, cc_port_t *port,
                         const decoded_t *decoded, cc_accepted_t accepted)
{
    size_t next = accepted.transfers;
    uint32_t requests = note_accepted(scratch, port, decoded, accepted);
    if (next > 0 && scratch->origins[next - 1].request == requests)
        port->bytes_taken = ALL_BYTES;
    else
        port->bytes_taken = (requests == 0 ? port->bytes_taken : 0) + accepted.bytes_of_next;
    port->tail += requests;
}

/*
 * Reading the cache line that a producer is filling makes each of the producer's stores wait for
 * this core's cache. So when the proxy has caught up with a long run of copies, it backs off to let
 * more gather, provided that the FIFO has room for them.
 */
static void consider_backoff(cc_port_t *port, const decoded_t *decoded, uint32_t depth)
{
    port->copy_run = decoded->is_urgent ? 0 : port->copy_run + decoded->requests;
    bool has_caught_up = decoded->transfers + 2 <= port->window;
    if (port->copy_run >= LONG_COPY_RUN && has_caught_up &&
        decoded->requests + POSTED_IN_A_BACKOFF <= depth)
        port->backoff_until = cc_now() + BACKOFF;
}

static bool is_backing_off(cc_port_t *port)
{
    if (port->backoff_until != 0 && cc_now() >= port->backoff_until)
        port->backoff_until = 0;
    return port->backoff_until != 0;
}

/* Offers the transfers to their link. Returns false if they must wait, or the port has broken. */
__attribute__((always_inline)) static inline bool
post_decoded(cc_port_set_t *set, cc_port_t *port, const decoded_t *decoded, cc_accepted_t *accepted)
{
    if (decoded->transfers == 0)
        return true;
    cc_link_queue_t *queue = port->queues[port->route];
    /* Two links keep no order between them, so the old route must finish first. */
    if (decoded->route != port->route && queue->completed != queue->posted) {
        want_completion(port);
        return false;
    }
    port->route = (uint8_t)decoded->route;
    port->key_mask |= decoded->key_mask;
    queue = port->queues[port->route];
    uint64_t since = TRACING(set) ? cc_now() : 0;
    ccomm_status_t status = queue->endpoint->link->ops->post(queue, set->scratch->transfers,
                                                             decoded->transfers, accepted);
    if (status != CCOMM_OK) {
        break_port(set, port, status);
        return false;
    }
    if (TRACING(set)) {
        trace_post(set, port, decoded->batch, since, *accepted);
        /* Otherwise the link would report completion only when the proxy is about to sleep. */
        want_completion(port);
    }
    return true;
}

/*
 * The library's kernels signal past the proxy only while the port is idle, so the count cannot
 * change while there is a request to take. host/job.h has the other side.
 */
static void count_direct_signals(const cc_port_set_t *set, cc_port_t *port)
{
    if (!atomic_load_explicit(&set->has_direct_signals, memory_order_relaxed))
        return;
    uint64_t count = __atomic_load_n(&port->host_state->direct_signals, __ATOMIC_RELAXED);
    port->signals += count - port->direct_signals;
    port->direct_signals = count;
}

static bool take_transfers(cc_port_set_t *set, cc_port_t *port, ccomm_impl_request_t first)
{
    count_direct_signals(set, port);
    decoded_t decoded = {.route = port->route};
    ccomm_status_t status = decode_requests(set, port, first, &decoded);
    /*
     * A bad request fails the port only once it is at the tail, so that all requests before it are
     * carried out.
     */
    if (status != CCOMM_OK && decoded.transfers == 0 && decoded.requests == 0) {
        fail_port(set, port, status);
        return true;
    }

    cc_accepted_t accepted = {0};
    if (!post_decoded(set, port, &decoded, &accepted))
        return false;
    if (accepted.transfers == decoded.transfers)
        consider_backoff(port, &decoded, set->params.ring_depth);
    advance_tail(set->scratch, port, &decoded, accepted);
    return decoded.transfers == 0 || accepted.transfers > 0 || accepted.bytes_of_next > 0;
}

/* Unlike a link's, a handler's CCOMM_ERR_PEER_LOST is an error at once. */
static void fail_user_request(cc_port_set_t *set, cc_port_t *port,
                              const ccomm_impl_request_t *request, ccomm_status_t status,
                              const char *reason)
{
    cc_channel_states_t *states = set->params.states;
    uint32_t index = (uint32_t)(port - set->ports);
    cc_identity_t identity = states->identity;
    identity.number += index;
    cc_describe("rank %d's request with tag %" PRIu32 " on %s failed: %.*s", states->comm->rank,
                cc_user_request_tag(request), cc_identity_text(identity).text, CC_MESSAGE_BYTES,
                reason);
    cc_comm_record(
        states->comm,
        (ccomm_error_t){.status = status, .peer = identity.peer, .channel = (int)identity.number});
    cc_states_stop_port(states, index, status);
    port->stopped = true;
    if (TRACING(set))
        trace_failure(set, port, status);
}

/* Gives the request to the handler, or returns false while earlier requests are unfinished. */
static bool hand_over(cc_port_set_t *set, cc_port_t *port, const ccomm_impl_request_t *request)
{
    if (port->queues[port->route]->completed != port->queues[port->route]->posted) {
        want_completion(port);
        return false;
    }
    publish(port->published_completed, port->tail);
    publish(&port->host_state->handed_over, port->tail + 1);
    cc_port_switch_fifo(port);
    cc_handler_queue_t *queue = port->handover->queue;
    queue->request = *request;
    if (TRACING(set))
        trace_handler(set, port, false);
    publish(&queue->calls, queue->calls + 1);
    cc_handler_queue_ring(queue);
    return true;
}

/*
 * The handler's transfers need not have finished, because the port's later ones follow them through
 * the same queues. The tail never passes a request that has failed, so no later flush succeeds.
 */
static void take_back(cc_port_set_t *set, cc_port_t *port)
{
    const cc_handler_queue_t *queue = port->handover->queue;
    if (TRACING(set))
        trace_handler(set, port, true);
    publish(port->published_tail, ++port->tail);
    cc_port_switch_fifo(port);
    if (queue->result.status == CCOMM_OK)
        port->tail++;
    else
        fail_user_request(set, port, &queue->request, queue->result.status, queue->result.message);
}

__attribute__((noinline)) static bool take_user_request(cc_port_set_t *set, cc_port_t *port,
                                                        ccomm_impl_request_t request)
{
    if (!port->handover)
        fail_user_request(set, port, &request, CCOMM_ERR_INVALID,
                          "the port has no handler: call ccomm_port_set_handler() before the "
                          "kernel posts a request");
    else if (port->handover->is_active)
        take_back(set, port);
    else
        return hand_over(set, port, &request);
    return true;
}

static bool take_requests(cc_port_set_t *set, cc_port_t *port, ccomm_impl_request_t first)
{
    if (has_stopped(port)) {
        port->stopped = true;
        return false;
    }
    port->in_flight = true;
    uint64_t operation = first.command & CCOMM_IMPL_OPERATION_MASK;
    if (operation == CCOMM_IMPL_FLUSH)
        take_flush(set, port);
    else if (!(operation == CCOMM_IMPL_USER ? take_user_request(set, port, first)
                                            : take_transfers(set, port, first)))
        return false;
    publish(port->published_tail, port->tail);
    return true;
}

/* The host's batches. */

static void adopt_batches(const cc_port_set_t *set, cc_port_t *port)
{
    cc_batch_queue_t *queue = &port->batches;
    if (!atomic_load_explicit(&queue->submitted, memory_order_relaxed))
        return;
    cc_host_batch_t *batch = cc_batch_queue_take(queue);
    uint64_t after = cc_fifo_end(port->fifo, set->params.ring_depth, port->tail);
    *(queue->first ? &queue->last->next : &queue->first) = batch;
    queue->unposted = queue->unposted ? queue->unposted : batch;
    for (; batch; batch = batch->next) {
        batch->after = after;
        queue->last = batch;
    }
}

static ccomm_status_t decode_batch(cc_port_set_t *set, const cc_port_t *port, decoded_t *decoded)
{
    const cc_host_batch_t *batch = decoded->batch;
    uint64_t bytes_taken = batch->bytes_taken;
    for (size_t i = atomic_load(&batch->taken);
         i < batch->count && decoded->transfers < port->window; i++, decoded->requests++) {
        const ccomm_impl_request_t *request = &batch->requests[i];
        ccomm_status_t status = request->command & CCOMM_IMPL_THEN_SIGNAL
                                    ? add_inbox_word(set, port, decoded, 0, port->signals + 1)
                                    : add_rest(set, decoded, request, bytes_taken);
        if (status != CCOMM_OK)
            return status;
        bytes_taken = 0;
    }
    return CCOMM_OK;
}

/* Posts as much of a batch as the link takes, and returns whether it took any. */
static bool take_batch(cc_port_set_t *set, cc_port_t *port, cc_host_batch_t *batch)
{
    decoded_t decoded = {.route = port->route, .batch = batch};
    ccomm_status_t status = decode_batch(set, port, &decoded);
    if (status != CCOMM_OK && decoded.requests == 0) {
        fail_port(set, port, status);
        return true;
    }
    cc_accepted_t accepted = {0};
    port->in_flight = true;
    if (!post_decoded(set, port, &decoded, &accepted))
        return false;
    uint32_t requests = note_accepted(set->scratch, port, &decoded, accepted);
    batch->bytes_taken = (requests == 0 ? batch->bytes_taken : 0) + accepted.bytes_of_next;
    if (atomic_fetch_add(&batch->taken, requests) + requests < batch->count)
        return requests > 0 || accepted.bytes_of_next > 0;
    batch->posted = count_posted(port);
    port->batches.unposted = batch->next;
    want_completion(port);
    return true;
}

static bool may_post_batch(const cc_port_t *port, const cc_host_batch_t *batch)
{
    return !port->stopped && !has_stopped(port) && (int64_t)(port->tail - batch->after) >= 0 &&
           atomic_load(&batch->state) == CC_BATCH_PENDING &&
           __atomic_load_n(&port->host_state->poison, __ATOMIC_RELAXED) == CCOMM_OK;
}

__attribute__((noinline)) static bool serve_batches(cc_port_set_t *set, cc_port_t *port)
{
    cc_batch_queue_t *queue = &port->batches;
    bool worked = false;
    while (queue->first != queue->unposted && count_completed(port) >= queue->first->posted) {
        cc_host_batch_t *finished = queue->first;
        queue->first = finished->next;
        cc_batch_release(finished, CC_BATCH_FINISHED);
        worked = true;
    }
    /* The tail is the handler's for now, and the batches may have to follow its request. */
    if (cc_port_is_handed_over(port))
        return worked;
    adopt_batches(set, port);
    cc_host_batch_t *batch = queue->unposted;
    return (batch && may_post_batch(port, batch) && take_batch(set, port, batch)) || worked;
}

static bool poll_ports(cc_task_t *task, bool about_to_sleep)
{
    cc_port_set_t *set = CC_CONTAINER(task, cc_port_set_t, task);
    bool worked = false;
    if (about_to_sleep)
        cc_states_note_health(set->params.states);
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++) {
        ccomm_impl_request_t request;
        if (is_backing_off(port))
            worked = true;
        else if (!port->stopped &&
                 cc_fifo_read(port->fifo, set->params.ring_depth, port->tail, &request))
            worked |= take_requests(set, port, request);
        if (!cc_batch_queue_is_empty(&port->batches))
            worked |= serve_batches(set, port);
        if (!port->in_flight)
            continue;
        /*
         * With time to spare, ask for completion although no flush has: that shows errors early,
         * and makes closing faster.
         */
        if (about_to_sleep && !port->stopped)
            want_completion(port);
        uint64_t before = port->queues[port->route]->completed;
        track_completion(set, port);
        bool advanced = port->queues[port->route]->completed != before;
        worked |= !about_to_sleep && advanced;
        if (TRACING(set) && (advanced || (port->traced_in_flight && !port->in_flight)))
            trace_completion(set, port);
    }
    return worked;
}

/* A stopped port's peer may never answer, so its work is awaited only if it needs no peer. */
static bool can_finish(const cc_port_t *port)
{
    return !has_stopped(port) ||
           cc_endpoint_has(port->queues[port->route]->endpoint, CC_LINK_COMPLETES_ALONE);
}

static bool has_batch_to_post(const cc_port_t *port)
{
    const cc_host_batch_t *next = port->batches.unposted;
    return next ? atomic_load(&next->state) == CC_BATCH_PENDING
                : atomic_load(&port->batches.submitted) != NULL;
}

static bool ports_drained(cc_task_t *task)
{
    cc_port_set_t *set = CC_CONTAINER(task, cc_port_set_t, task);
    bool drained = true;
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++) {
        ccomm_impl_request_t request;
        if (!has_stopped(port) &&
            (cc_port_is_handed_over(port) || has_batch_to_post(port) ||
             cc_fifo_read(port->fifo, set->params.ring_depth, port->tail, &request))) {
            drained = false;
        } else if (port->in_flight && can_finish(port)) {
            want_completion(port);
            drained = false;
        }
    }
    return drained;
}

static bool ports_quiesced(cc_task_t *task, uint32_t key, uint64_t revocation)
{
    cc_port_set_t *set = CC_CONTAINER(task, cc_port_set_t, task);
    bool quiesced = true;
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++) {
        if (!port->in_flight || !(port->key_mask & key_bit(key)) || !can_finish(port))
            continue;
        if (port->revocation < revocation) {
            port->revocation = revocation;
            port->revocation_posted = count_posted(port);
            want_completion(port);
        }
        quiesced &= count_completed(port) >= port->revocation_posted;
    }
    return quiesced;
}

static void lose_process(cc_task_t *task, const cc_failure_t *loss)
{
    cc_port_set_t *set = CC_CONTAINER(task, cc_port_set_t, task);
    for (cc_port_t *port = set->ports; port < set->ports + set->count; port++)
        if (!port->stopped && cc_endpoint_has(port->queues[0]->endpoint, CC_LINK_CALLS_DRIVER))
            fail_port(set, port, cc_failure_raise(loss));
}

const cc_task_ops_t cc_proxy_task_ops = {poll_ports, ports_drained, ports_quiesced, lose_process};
