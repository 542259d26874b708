/* A communicator's first error, whether a kernel or the host met it. */
#ifndef CC_CORE_ERRORS_H
#define CC_CORE_ERRORS_H

#include "core/watch.h"

typedef struct cc_identity_text {
    char text[64];
} cc_identity_text_t;

/* Such as "port channel 7 (tcp)". */
cc_identity_text_t cc_identity_text(cc_identity_t identity);

/* Keeps the error with this thread's error text, unless an earlier one is known. */
void cc_comm_record(cc_comm_t *comm, ccomm_error_t error);

/*
 * Makes the sink, into which a mesh's look-ups point when they find nothing. It needs the set-up
 * lock and an open channel, and can be repeated.
 */
ccomm_status_t cc_comm_open_sink(cc_comm_t *comm);

/* Where kernels reach its middle. */
char *cc_comm_sink(const cc_comm_t *comm);

/* With the communicator's lock: takes up a kernel's fault, if that came first. */
void cc_comm_collect_fault(cc_comm_t *comm);

/* Notes that the program knows the communicator to be finished. It needs the lock. */
void cc_comm_acknowledge(cc_comm_t *comm);

#endif
