/* What a port adds to its context's trace. Only for a proxy that has one. */
#ifndef CC_CHANNELS_PORT_TRACE_H
#define CC_CHANNELS_PORT_TRACE_H

#include "channels/port.h"

#define CC_TRACING(set) __builtin_expect((set)->trace != NULL, 0)

/* Gives each port its track. */
void cc_port_trace_open(cc_port_set_t *set);

/* The link has accepted these of the scratch's transfers, in a call that began at `since`. */
void cc_port_trace_post(cc_port_set_t *set, cc_port_t *port, uint64_t since,
                        cc_accepted_t accepted);

/* The request at the tail is a flush. */
void cc_port_trace_flush(cc_port_set_t *set, cc_port_t *port);

/* The link has reported progress. */
void cc_port_trace_completion(cc_port_set_t *set, cc_port_t *port);

void cc_port_trace_failure(cc_port_set_t *set, cc_port_t *port, ccomm_status_t status);

#endif
