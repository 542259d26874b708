/* What the communicator's life cycle needs of active messages. */
#ifndef CC_CORE_ACTIVE_MESSAGES_H
#define CC_CORE_ACTIVE_MESSAGES_H

#include "core/comm.h"

void cc_active_init(cc_comm_t *comm);

/* Ends the handlers' thread, and drops all messages from now on. No handler may be running. */
void cc_active_stop(cc_comm_t *comm);

/* Call it after cc_active_stop(), once the control thread has ended. */
void cc_active_finish(cc_comm_t *comm);

/*
 * The control thread calls these two. The first takes over the contents of a notice, whose tag is
 * the key of the region that it brings.
 */
void cc_active_receive(cc_comm_t *comm, int peer, uint32_t key, cc_writer_t *notice);

/*
 * Keeps queued messages from importing a region that the peer has closed, or with a key of 0 any of
 * its regions. Call it before revoking the imports, so that an import in progress cannot miss both.
 */
void cc_active_note_closed(cc_comm_t *comm, int peer, uint32_t key);

#endif
