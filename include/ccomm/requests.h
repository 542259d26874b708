/*
 * The host's side of requests of your own, which a kernel posts with ccomm_port_request().
 *
 * A request takes its turn among the port's puts. Its handler runs once all earlier requests have
 * finished, as after a flush, and the port takes no later one until the handler has returned.
 *
 * Each port's handler has a thread of its own, which holds no lock of the library's, and on which
 * the context's GPU is current. So a handler may block, and may call any function of ccomm. It must
 * not wait for what comes behind its request: for a ccomm_host_ call on its own port, or for the
 * end of a kernel that flushes, as cudaFree() does. That lasts until the communicator's timeout.
 */
#ifndef CCOMM_REQUESTS_H
#define CCOMM_REQUESTS_H

#include <ccomm/transfer.h>

CCOMM_BEGIN_DECLS

/** What a handler gets. It is valid until the handler returns, and only on the handler's thread. */
typedef struct ccomm_request {
    ccomm_channel_set_t *set;
    int index; /**< The port's, in `set`. */
    int peer;  /**< The rank at the port's other end. */
    uint32_t tag;
    uint64_t values[3];
} ccomm_request_t;

/**
 * A handler. `argument` is what ccomm_port_set_handler() was given. Any result but CCOMM_OK fails
 * the port, and becomes the communicator's error, with the text of ccomm_last_error().
 */
typedef ccomm_status_t (*ccomm_request_fn)(void *argument, const ccomm_request_t *request);

/**
 * Sets the handler of port `index`, or with a null `handler` removes it. A request that finds none
 * when its turn comes fails the port, so flush before you remove one. The port's first handler
 * starts its thread, which ends when the set is closed.
 *
 * If the earlier handler is running on another thread, this waits for it to return, even after an
 * abort. At the communicator's timeout it returns CCOMM_ERR_TIMEOUT, with the handler replaced all
 * the same.
 *
 * Closing the set or destroying the communicator gives requests their usual 250 ms, and a handler
 * that is then running another 250 ms. If it has still not returned, that call gives
 * CCOMM_ERR_TIMEOUT, and leaves it running: its `argument` must then stay valid.
 */
CCOMM_API ccomm_status_t ccomm_port_set_handler(ccomm_channel_set_t *set, int index,
                                                ccomm_request_fn handler, void *argument);

/*
 * A handler's transfers on its own port. They take the request's place in the port's order, and
 * launch no kernel. Offsets count from the refs, which come from ccomm_memory_ref().
 *
 * They block while the port is full, but no longer than the communicator's timeout, its abort, or
 * the set's close. Once one has failed, so do the later ones, and so does the request, whatever the
 * handler returns.
 */

/** Starts to copy `count` pages to the peer. If it refuses a page, it posts none. */
CCOMM_API ccomm_status_t ccomm_request_put(const ccomm_request_t *request, ccomm_ref_t remote,
                                           ccomm_ref_t local, const ccomm_page_t *pages,
                                           size_t count);

/** Starts to copy `count` pages from the peer. If it refuses a page, it posts none. */
CCOMM_API ccomm_status_t ccomm_request_get(const ccomm_request_t *request, ccomm_ref_t local,
                                           ccomm_ref_t remote, const ccomm_page_t *pages,
                                           size_t count);

/** Stores an aligned word at the peer, after all earlier puts. */
CCOMM_API ccomm_status_t ccomm_request_put_value(const ccomm_request_t *request, ccomm_ref_t remote,
                                                 uint64_t offset, uint64_t value);

/** Signals the peer, after all earlier puts and gets. It counts with the kernels' signals. */
CCOMM_API ccomm_status_t ccomm_request_signal(const ccomm_request_t *request);

/**
 * Blocks until the handler's transfers so far have finished: sources can be reused, and gets have
 * landed. A handler that needs neither can return without it.
 */
CCOMM_API ccomm_status_t ccomm_request_flush(const ccomm_request_t *request);

CCOMM_END_DECLS

#endif
