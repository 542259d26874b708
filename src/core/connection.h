#ifndef CC_CORE_CONNECTION_H
#define CC_CORE_CONNECTION_H

#include "base/status.h"
#include "base/wire.h"
#include "core/comm.h"

/* Starts zeroed. */
typedef struct cc_probe {
    cc_arena_chunk_t mine;
    cc_buffer_t *theirs;
} cc_probe_t;

enum {
    /* The link of choice, and one for the regions that it cannot carry. */
    CC_ROUTES = 2
};

typedef struct cc_connection {
    cc_comm_t *comm;
    int peer;
    uint32_t owner;
    bool same_node;
    cc_distance_t distance;
    bool mixed;    /* One rank has a GPU and the other has none, so they meet in host memory. */
    bool mappable; /* Memory channels work. */
    char *why_unmappable;
    cc_endpoint_t *endpoints[CC_ROUTES]; /* Best first. */
    int endpoint_count;
    char *why_no_link;

    int step;
    cc_probe_t probe;
    ccomm_link_t preferred; /* The first candidate, unless a link is forced. */
    ccomm_link_t candidates[CC_ROUTES];
    ccomm_status_t link_status;
    ccomm_status_t failure;
} cc_connection_t;

/*
 * Advances the handshake, and returns CCOMM_PENDING until it is over. `polling` is set if it awaits
 * something other than a message.
 */
ccomm_status_t cc_connection_get(cc_comm_t *comm, int peer, bool *polling,
                                 cc_connection_t **connected);

/* Each says why the pair cannot have that kind of channel, if it cannot. */
ccomm_status_t cc_connection_check_mappable(const cc_connection_t *connection);
ccomm_status_t cc_connection_check_linked(const cc_connection_t *connection);

void cc_connections_close(cc_comm_t *comm);

/* A failure travels with `text`. */
static inline void cc_write_outcome(cc_writer_t *writer, ccomm_status_t status, const char *text)
{
    cc_write_u32(writer, status);
    if (status != CCOMM_OK)
        cc_write_text(writer, text);
}

static inline ccomm_status_t cc_fail_malformed(int peer)
{
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "rank %d sent a malformed set-up message: run one version of ccomm on all ranks",
                   peer);
}

/* Returns the peer's status, and makes its text this thread's. */
static inline ccomm_status_t cc_read_outcome(cc_reader_t *reader, int peer)
{
    char text[CC_MESSAGE_BYTES] = "";
    uint32_t status = cc_read_u32(reader);
    if (status != CCOMM_OK)
        cc_read_text(reader, text, sizeof text);
    if (reader->failed || status == CCOMM_PENDING || status > CCOMM_ERR_LINK)
        return cc_fail_malformed(peer);
    return status == CCOMM_OK ? CCOMM_OK : cc_fail(status, "rank %d reports: %s", peer, text);
}

#endif
