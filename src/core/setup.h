/*
 * Set-up batches, as the objects that they open see them. setup.c describes the protocol.
 *
 * A request is one end of one object, such as a channel set to one peer. A new kind of object needs
 * only a cc_request_kind_t, the cc_request_ops_t of its ends, and a public function that calls
 * cc_setup_post(). Every callback here runs with the communicator's set-up lock held.
 */
#ifndef CC_CORE_SETUP_H
#define CC_CORE_SETUP_H

#include "core/connection.h"

typedef struct cc_batch cc_batch_t;
typedef struct cc_request cc_request_t;

/*
 * Within a kind, the n-th request that offers meets the peer's n-th request that accepts. A channel
 * set does both, while a share only offers and an import only accepts.
 */
typedef struct cc_request_kind {
    const char *objects;     /* Such as "regions". It identifies the kind to the peer. */
    const char *offer_verb;  /* Such as "shares", for the message about a mismatch. */
    const char *accept_verb; /* Such as "imports". */
    /*
     * A batch opens its kinds in rising order, and breaks ties by `objects`. That decides who gets
     * scarce pinned memory first, and how channels are numbered.
     */
    uint32_t order;
} cc_request_kind_t;

/* Each request ends with either commit() or discard(), and the latter may come at any stage. */
typedef struct cc_request_ops {
    const cc_request_kind_t *kind;

    /* Builds this end, and writes what the peer's accept() needs. It may be null. */
    ccomm_status_t (*offer)(cc_request_t *request, cc_connection_t *connection, cc_writer_t *offer);

    /* Completes this end from the peer's offer. It may be null. */
    ccomm_status_t (*accept)(cc_request_t *request, cc_connection_t *connection,
                             cc_reader_t *offer);

    /* Hands the result to the user. It cannot fail, since the peer may have committed already. */
    void (*commit)(cc_request_t *request);

    /* With `peer_may_use`, the peer's batch may have succeeded although this one did not. */
    void (*discard)(cc_request_t *request, bool peer_may_use);
} cc_request_ops_t;

struct cc_request {
    cc_list_t node;
    const cc_request_ops_t *ops;
    size_t payload_bytes; /* The user's bytes, which count towards CCOMM_MAX_SETUP_BYTES. */
    /*
     * If accept() sets this at either end, both ends offer and accept once more, with it set. The
     * peer has then finished with the first offer.
     */
    bool retry;
};

/* The commit() and discard() of a request that is one block from malloc(), and holds nothing. */
void cc_request_free(cc_request_t *request);
void cc_request_discard(cc_request_t *request, bool peer_may_use);

/* Checks a public function's arguments, and makes its request. */
typedef ccomm_status_t (*cc_request_maker_t)(cc_comm_t *comm, const void *arguments,
                                             cc_request_t **request);

/* The body of each ccomm_setup_ function that names one peer. A failure fails the batch too. */
ccomm_status_t cc_setup_post(const char *function, const void *handle, int peer,
                             cc_request_maker_t make, const void *arguments);

/* Checks a public function's arguments, and adds its requests with cc_batch_add(). */
typedef ccomm_status_t (*cc_batch_filler_t)(cc_batch_t *batch, const void *arguments);

/* Like cc_setup_post(), for a function that names several peers. */
ccomm_status_t cc_setup_fill(const char *function, const void *handle, cc_batch_filler_t fill,
                             const void *arguments);

/* Begins, fills and finishes a batch of the library's own, which no tag of the user's can match. */
ccomm_status_t cc_setup_run(const char *function, const void *comm_handle, cc_batch_filler_t fill,
                            const void *arguments);

cc_comm_t *cc_batch_comm(const cc_batch_t *batch);

/* Takes over the request, also when it fails. */
ccomm_status_t cc_batch_add(cc_batch_t *batch, int peer, cc_request_t *request);

#endif
