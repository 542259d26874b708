/*
 * A connection is what two ranks have agreed on: whether they can map each other's memory, and
 * which links carry their ports. The first set-up batch that names the peer makes it. Every
 * function here needs the set-up lock.
 */
#ifndef CC_CORE_CONNECTION_H
#define CC_CORE_CONNECTION_H

#include "base/status.h"
#include "base/wire.h"
#include "core/comm.h"

/* A test write between two GPUs. It starts zeroed. */
typedef struct cc_probe {
    cc_arena_chunk_t mine;
    cc_buffer_t *theirs;
} cc_probe_t;

enum {
    /*
     * A route is an index into a connection's endpoints. Route 0 is the best link, and route 1
     * carries the regions which that link cannot.
     */
    CC_ROUTES = 2
};

typedef struct cc_connection {
    cc_comm_t *comm;
    int peer;
    uint32_t owner; /* The number that refs to the peer's memory carry. */
    bool same_node;
    cc_distance_t distance;
    /* The ranks have different kinds of device, so they share only host memory. */
    bool mixed;
    /* The ranks can map each other's memory, so memory channels work. */
    bool mappable;
    char *why_unmappable;
    cc_endpoint_t *endpoints[CC_ROUTES]; /* Indexed by route. */
    int endpoint_count;
    char *why_no_link;

    int step; /* This and the rest are the state of the handshake. */
    cc_probe_t probe;
    /* The first candidate, or CCOMM_LINK_AUTO if a link is forced. */
    ccomm_link_t preferred;
    ccomm_link_t candidates[CC_ROUTES]; /* CCOMM_LINK_AUTO marks one that is ruled out. */
    ccomm_status_t link_status;         /* Why the last link was ruled out. */
    ccomm_status_t failure;             /* Set if the handshake itself broke. */
} cc_connection_t;

/*
 * Advances the handshake with the peer, and returns CCOMM_PENDING until it is over. It sets
 * `*polling` if it waits for a link, in which case no message will wake the caller.
 */
ccomm_status_t cc_connection_get(cc_comm_t *comm, int peer, bool *polling,
                                 cc_connection_t **connected);

/* Gives the connection if the handshake is over, and never starts or advances one. */
ccomm_status_t cc_connection_find(const cc_comm_t *comm, int peer, cc_connection_t **connected);

/* These fail, with the reason, if the pair cannot have memory channels or ports respectively. */
ccomm_status_t cc_connection_check_mappable(const cc_connection_t *connection);
ccomm_status_t cc_connection_check_linked(const cc_connection_t *connection);

void cc_connections_close(cc_comm_t *comm);

/* Writes the result of a step, with `text` if it failed, so that both ends can fail alike. */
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

/* Returns the status that the peer wrote, and makes the peer's text this thread's error text. */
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
