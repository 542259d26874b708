/* What a batch asks of the things that it opens. Every call holds the set-up lock. */
#ifndef CC_CORE_SETUP_H
#define CC_CORE_SETUP_H

#include "core/connection.h"

/* The n-th request of a class meets the peer's n-th of the class that mates with it. */
typedef enum cc_request_class {
    CC_REQUEST_SHARE,
    CC_REQUEST_IMPORT,
    CC_REQUEST_CHANNELS,
    CC_REQUEST_PACKETS,
    CC_REQUEST_MESH,
    CC_REQUEST_PIPE,
    CC_REQUEST_SEND,
    CC_REQUEST_RECEIVE,
    CC_REQUEST_CLASSES,
} cc_request_class_t;

typedef struct cc_request cc_request_t;

/* A request ends by commit() or by discard(), which may come after any step or none. */
typedef struct cc_request_ops {
    cc_request_class_t request_class;
    /* Builds this end, and describes it. Optional, as is accept(). */
    ccomm_status_t (*offer)(cc_request_t *request, cc_connection_t *connection, cc_writer_t *offer);
    ccomm_status_t (*accept)(cc_request_t *request, cc_connection_t *connection,
                             cc_reader_t *offer);
    /* Hands the result to the user. */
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

/* Checks a public function's arguments, and makes its request. */
typedef ccomm_status_t (*cc_request_maker_t)(cc_comm_t *comm, const void *arguments,
                                             cc_request_t **request);

/* The body of each ccomm_setup_ function that posts. A failure fails the batch too. */
ccomm_status_t cc_setup_post(const char *function, const void *handle, int peer,
                             cc_request_maker_t make, const void *arguments);

struct cc_batch;

/* Checks a public function's arguments, and adds its requests with cc_batch_add(). */
typedef ccomm_status_t (*cc_batch_filler_t)(struct cc_batch *batch, const void *arguments);

/* cc_setup_post() for a function that names several peers. */
ccomm_status_t cc_setup_fill(const char *function, const void *handle, cc_batch_filler_t fill,
                             const void *arguments);

/* Begins, fills and finishes a batch that no tag of the user's can match. It takes the lock. */
ccomm_status_t cc_setup_run(const char *function, const void *comm_handle, cc_batch_filler_t fill,
                            const void *arguments);

#endif
