/* Events of one moment are set a nanosecond apart, because Perfetto reorders and nests ties. */
#include "channels/port_trace.h"

#include <stdio.h>

#include "core/errors.h"

static const char *const operation_names[] = {
    [CC_PUT] = "put", [CC_GET] = "get", [CC_PACKETS] = "packets", [CC_VALUE] = "value"};

static cc_event_t event_of(const cc_port_t *port, const char *name, cc_phase_t phase, uint64_t time)
{
    return (cc_event_t){.name = name, .phase = phase, .track = port->track, .time = time};
}

static void set_arg(cc_event_t *event, int index, const char *name, uint64_t value)
{
    event->args[index].name = name;
    event->args[index].value = value;
}

static uint64_t request_number(const cc_port_set_t *set, const cc_port_t *port, uint32_t from_tail)
{
    return port->tail + from_tail - set->params.start;
}

/* The span's two ends must alternate, even where one is lost. */
static void set_in_flight(cc_port_set_t *set, cc_port_t *port, bool in_flight, uint64_t time)
{
    cc_event_t event = event_of(port, "in flight", in_flight ? CC_PHASE_BEGIN : CC_PHASE_END, time);
    if (port->traced_in_flight != in_flight && cc_trace_record(set->trace, &event))
        port->traced_in_flight = in_flight;
}

void cc_port_trace_open(cc_port_set_t *set)
{
    cc_identity_t identity = set->params.states->identity;
    for (uint32_t i = 0; i < set->count; i++, identity.number++) {
        char name[sizeof(cc_identity_text_t) + 16];
        snprintf(name, sizeof name, "%s to rank %d", cc_identity_text(identity).text,
                 identity.peer);
        set->ports[i].track = cc_trace_add_track(set->trace, name);
    }
}

void cc_port_trace_post(cc_port_set_t *set, cc_port_t *port, uint64_t since, cc_accepted_t accepted)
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
        set_arg(&event, 0, "request", request_number(set, port, set->scratch->origins[i].request));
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

void cc_port_trace_flush(cc_port_set_t *set, cc_port_t *port)
{
    cc_event_t event = event_of(port, "flush", CC_PHASE_INSTANT, cc_now());
    set_arg(&event, 0, "request", request_number(set, port, 0));
    cc_trace_record(set->trace, &event);
}

void cc_port_trace_completion(cc_port_set_t *set, cc_port_t *port)
{
    const cc_link_queue_t *queue = port->queues[port->route];
    cc_event_t event = event_of(port, "completion", CC_PHASE_INSTANT, cc_now());
    cc_trace_record(set->trace, &event);
    set_in_flight(set, port, queue->completed != queue->posted, event.time + 1);
}

void cc_port_trace_failure(cc_port_set_t *set, cc_port_t *port, ccomm_status_t status)
{
    cc_event_t event = event_of(port, ccomm_status_name(status), CC_PHASE_INSTANT, cc_now());
    set_arg(&event, 0, "request", request_number(set, port, 0));
    cc_trace_record(set->trace, &event);
}
