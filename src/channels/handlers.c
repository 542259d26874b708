/*
 * The handlers of the user's own requests. Each port that has one has a thread, so a handler that
 * blocks holds up neither the proxy nor another port. handler_queue.h says how that thread and the
 * proxy take turns.
 *
 * The user's code runs with no lock held and no handle in use, so it can make any call, and nothing
 * has to wait for it. A handler can therefore outlive its set, and its struct counts references.
 *
 * The first part of this file posts a handler's transfers, the second is its thread, and the third
 * sets and closes handlers.
 */
#include "channels/handlers.h"

#include <ccomm/device.h>
#include <ccomm/requests.h>

#include <inttypes.h>
#include <stdlib.h>

#include "base/atfork.h"
#include "base/thread.h"
#include "channels/host/operation.h"

/* After a request the thread polls for this long, which saves the next one a wake-up. */
#define POLL_FOR (100 * CC_MICROSECOND)

typedef struct cc_handler {
    cc_handler_queue_t *queue;
    uint32_t depth;
    int index;
    uint32_t local_owner;
    uint32_t remote_owner;
    pthread_t thread;
    atomic_int references; /* The set's, the thread's, and those of calls that wait for it. */

    /* The thread owns these. */
    uint64_t head;
    uint64_t calls;
    ccomm_request_t request;
    cc_failure_t failure; /* The first failure of this request. */

    /* Guards the rest. Only the communicator's own lock is taken under it. */
    pthread_mutex_t lock;
    pthread_cond_t returned;
    cc_set_t *set; /* Null once it is closed. */
    ccomm_request_fn run;
    void *argument;
    uint64_t running; /* The number, from 1, of the call that the user's code is in, or 0. */
} handler_t;

/* The handler whose user's code this thread is in, or null. */
static _Thread_local handler_t *current;

/* The child of a handler that forks has no proxy, and the request stays the parent's. */
CC_IN_FORKED_CHILD(disown_request)
{
    current = NULL;
}

static uint64_t timeout_of(const cc_set_t *set, int index)
{
    return ccomm_impl_load_relaxed(&set->states.host[index].timeout_ns);
}

/* Gives the reason why the handler must stop posting, or waiting after `waited`, or CCOMM_OK. */
static ccomm_status_t check_port(handler_t *handler, uint64_t waited)
{
    pthread_mutex_lock(&handler->lock);
    cc_set_t *set = handler->set;
    ccomm_status_t status =
        set ? (ccomm_status_t)ccomm_impl_load_acquire(&set->states.host[handler->index].port_stop)
            : cc_fail(CCOMM_ERR_ABORTED, "the port's set was closed while its handler ran");
    if (set && status != CCOMM_OK)
        cc_fail_on_channel(set, handler->index, status);
    else if (set && waited >= timeout_of(set, handler->index))
        status =
            cc_fail(CCOMM_ERR_TIMEOUT,
                    "waited %s for transfers with rank %d: check that it still runs, or raise "
                    "CCOMM_TIMEOUT",
                    cc_duration_text(timeout_of(set, handler->index)).text, handler->request.peer);
    pthread_mutex_unlock(&handler->lock);
    return status;
}

static ccomm_status_t await_position(handler_t *handler, const uint64_t *word, uint64_t position)
{
    for (uint64_t since = 0; !ccomm_impl_has_reached(word, position, true);) {
        uint64_t now = cc_now();
        since = since ? since : now;
        ccomm_status_t status = check_port(handler, now - since);
        if (status != CCOMM_OK)
            return status;
        ccomm_impl_cpu_idle(now - since);
    }
    return CCOMM_OK;
}

static void write_request(handler_t *handler, ccomm_impl_request_t request)
{
    uint64_t position = handler->head++;
    uint64_t slot = position & (handler->depth - 1);
    ccomm_impl_fifo_write(handler->queue->fifo + slot * CCOMM_IMPL_REQUEST_WORDS,
                          CCOMM_IMPL_LAP(position, handler->depth), request);
}

/* It leaves one slot free, so that the end of the request never has to wait for room. */
static ccomm_status_t post(handler_t *handler, ccomm_impl_request_t request)
{
    ccomm_status_t status =
        await_position(handler, &handler->queue->tail, handler->head + 2 - handler->depth);
    if (status == CCOMM_OK)
        write_request(handler, request);
    return status;
}

/* Starts a public call. Whatever its result, pass that to end_call(). */
static ccomm_status_t begin_call(const ccomm_request_t *request)
{
    if (!current || request != &current->request)
        return cc_fail(CCOMM_ERR_INVALID,
                       "this thread is not handling that request: give the pointer that the "
                       "handler got, on the handler's thread, before it returns");
    ccomm_status_t status = cc_failure_raise(&current->failure);
    return status == CCOMM_OK ? check_port(current, 0) : status;
}

/* A failure is kept, so that no later signal can vouch for a transfer that was refused. */
static ccomm_status_t end_call(const char *function, ccomm_status_t status)
{
    if (status == CCOMM_OK || (current && current->failure.status == status))
        return status;
    cc_describe("%s: %s", function, ccomm_last_error());
    if (current)
        cc_failure_keep(&current->failure, status);
    return status;
}

static ccomm_status_t check_remote(const handler_t *handler, ccomm_ref_t remote)
{
    if (remote.owner == handler->remote_owner)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_INVALID,
                   "the remote ref is not from the port's peer: import it from rank %d on this "
                   "communicator, and check the order of the arguments",
                   handler->request.peer);
}

static ccomm_status_t check_range(const char *side, ccomm_ref_t ref, uint64_t offset,
                                  uint64_t bytes)
{
    if (offset <= ref.bytes && bytes <= ref.bytes - offset)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_RANGE,
                   "%" PRIu64 " bytes at offset %" PRIu64
                   " are out of range: the %s ref has %" PRIu64 " to its end",
                   bytes, offset, side, ref.bytes);
}

static ccomm_status_t check_pages(const handler_t *handler, ccomm_ref_t remote, ccomm_ref_t local,
                                  const ccomm_page_t *pages, size_t count)
{
    if (!pages && count != 0)
        return cc_fail(CCOMM_ERR_INVALID, "`pages` is null, for a count of %zu", count);
    ccomm_status_t status = check_remote(handler, remote);
    if (status == CCOMM_OK && local.owner != handler->local_owner)
        return cc_fail(CCOMM_ERR_INVALID, "the local ref is not one that ccomm_memory_ref() gave "
                                          "for a region of this context's own");
    for (size_t i = 0; i < count && status == CCOMM_OK; i++) {
        status = check_range("remote", remote, pages[i].remote_offset, pages[i].bytes);
        if (status == CCOMM_OK)
            status = check_range("local", local, pages[i].local_offset, pages[i].bytes);
        if (status != CCOMM_OK)
            cc_describe("page %zu: %s", i, ccomm_last_error());
    }
    return status;
}

static ccomm_status_t copy_pages(const ccomm_request_t *request, uint32_t operation,
                                 ccomm_ref_t remote, ccomm_ref_t local, const ccomm_page_t *pages,
                                 size_t count)
{
    ccomm_status_t status = begin_call(request);
    if (status == CCOMM_OK)
        status = check_pages(current, remote, local, pages, count);
    for (size_t i = 0; i < count && status == CCOMM_OK; i++) {
        ccomm_impl_request_t copy =
            ccomm_impl_copy_request(operation, remote, local, pages[i].bytes);
        copy.remote += pages[i].remote_offset;
        copy.local += pages[i].local_offset;
        status = post(current, copy);
    }
    return status;
}

ccomm_status_t ccomm_request_put(const ccomm_request_t *request, ccomm_ref_t remote,
                                 ccomm_ref_t local, const ccomm_page_t *pages, size_t count)
{
    return end_call(__func__, copy_pages(request, CCOMM_IMPL_PUT, remote, local, pages, count));
}

ccomm_status_t ccomm_request_get(const ccomm_request_t *request, ccomm_ref_t local,
                                 ccomm_ref_t remote, const ccomm_page_t *pages, size_t count)
{
    return end_call(__func__, copy_pages(request, CCOMM_IMPL_GET, remote, local, pages, count));
}

/* The proxy checks the word's alignment, which a ref to an unmapped region does not show. */
ccomm_status_t ccomm_request_put_value(const ccomm_request_t *request, ccomm_ref_t remote,
                                       uint64_t offset, uint64_t value)
{
    ccomm_status_t status = begin_call(request);
    if (status == CCOMM_OK)
        status = check_remote(current, remote);
    if (status == CCOMM_OK)
        status = check_range("remote", remote, offset, sizeof value);
    remote.offset += offset;
    if (status == CCOMM_OK)
        status = post(current, ccomm_impl_value_request(remote, value));
    return end_call(__func__, status);
}

ccomm_status_t ccomm_request_signal(const ccomm_request_t *request)
{
    ccomm_status_t status = begin_call(request);
    if (status == CCOMM_OK)
        status = post(current, ccomm_impl_bare_request(CCOMM_IMPL_THEN_SIGNAL));
    return end_call(__func__, status);
}

ccomm_status_t ccomm_request_flush(const ccomm_request_t *request)
{
    ccomm_status_t status = begin_call(request);
    if (status == CCOMM_OK)
        status = post(current, ccomm_impl_bare_request(CCOMM_IMPL_FLUSH));
    if (status == CCOMM_OK)
        status = await_position(current, &current->queue->completed, current->head);
    return end_call(__func__, status);
}

static void release(handler_t *handler)
{
    if (atomic_fetch_sub(&handler->references, 1) != 1)
        return;
    pthread_cond_destroy(&handler->returned);
    pthread_mutex_destroy(&handler->lock);
    free(handler->queue);
    free(handler);
}

static bool is_open(handler_t *handler)
{
    pthread_mutex_lock(&handler->lock);
    bool open = handler->set != NULL;
    pthread_mutex_unlock(&handler->lock);
    return open;
}

/* Waits for the proxy to hand a request over. Returns false once the set is closed. */
static bool await_request(handler_t *handler)
{
    cc_handler_queue_t *queue = handler->queue;
    for (uint64_t since = cc_now();;) {
        uint32_t bell = __atomic_load_n(&queue->bell, __ATOMIC_ACQUIRE);
        /* Acquire: the handler sees what the kernel released, and what earlier gets fetched. */
        if (ccomm_impl_load_acquire(&queue->calls) != handler->calls)
            return true;
        if (!is_open(handler))
            return false;
        uint64_t waited = cc_now() - since;
        if (waited < POLL_FOR)
            ccomm_impl_cpu_idle(waited);
        else
            cc_handler_queue_sleep(queue, bell);
    }
}

static void decode(const ccomm_impl_request_t *from, ccomm_request_t *request)
{
    uint64_t top_bits = from->command >> CCOMM_IMPL_TOP_BITS_SHIFT;
    request->tag = cc_user_request_tag(from);
    request->values[0] = from->remote | top_bits << 63;
    request->values[1] = from->local | top_bits >> 1 << 63;
    request->values[2] = from->keys | top_bits >> 2 << 63;
}

static ccomm_status_t describe_result(ccomm_status_t result)
{
    if (result == CCOMM_OK)
        return CCOMM_OK;
    if (result < CCOMM_ERR_INVALID || result > CCOMM_ERR_LINK)
        return cc_fail(CCOMM_ERR_INVALID, "its handler returned %d: return CCOMM_OK or an error",
                       (int)result);
    const char *text = ccomm_last_error();
    return cc_fail(result, "its handler returned %s%s%s", ccomm_status_name(result),
                   *text ? ": " : "", text);
}

/* Runs the user's code. Returns false in a child that it has forked. */
static bool call_user(handler_t *handler, ccomm_request_fn run, void *argument)
{
    ccomm_set_last_error("%s", "");
    current = handler;
    ccomm_status_t result = run(argument, &handler->request);
    if (!current)
        return false;
    current = NULL;
    cc_failure_keep(&handler->failure, describe_result(result));

    pthread_mutex_lock(&handler->lock);
    handler->running = 0;
    pthread_cond_broadcast(&handler->returned);
    pthread_mutex_unlock(&handler->lock);
    return true;
}

/* Returns false in a child that the handler has forked. */
static bool handle_request(handler_t *handler)
{
    decode(&handler->queue->request, &handler->request);
    handler->calls++;
    pthread_mutex_lock(&handler->lock);
    ccomm_request_fn run = handler->set ? handler->run : NULL;
    void *argument = handler->argument;
    handler->running = run ? handler->calls : 0;
    pthread_mutex_unlock(&handler->lock);

    if (!run)
        cc_failure_keep(&handler->failure,
                        cc_fail(CCOMM_ERR_INVALID,
                                "the port's handler was removed before the "
                                "request's turn came: flush before you remove it"));
    else if (!call_user(handler, run, argument))
        return false;
    /* A failure stops the port for good, so neither copy of it is ever cleared. */
    if (handler->failure.status != CCOMM_OK)
        handler->queue->result = handler->failure;
    write_request(handler, ccomm_impl_bare_request(CCOMM_IMPL_USER));
    return true;
}

/* The lock keeps the set, and so its context, from being closed during the driver's call. */
static void bind_to_device(handler_t *handler)
{
    pthread_mutex_lock(&handler->lock);
    const cc_context_t *context = handler->set ? handler->set->comm->context : NULL;
    ccomm_status_t status = context ? cc_device_bind_thread(context->device) : CCOMM_OK;
    pthread_mutex_unlock(&handler->lock);
    cc_failure_keep(&handler->failure, status);
}

static void *serve(void *argument)
{
    handler_t *handler = argument;
    bind_to_device(handler);
    while (await_request(handler))
        if (!handle_request(handler))
            return NULL;
    release(handler);
    return NULL;
}

/* Needs the lock. Waits until the deadline for the call that is running, and says if it ended. */
static bool await_return(handler_t *handler, uint64_t deadline)
{
    uint64_t call = handler->running;
    while (call != 0 && handler->running == call)
        if (current == handler || !cc_cond_wait_until(&handler->returned, &handler->lock, deadline))
            return handler->running != call;
    return true;
}

/* Lets go of a handler that the proxy does not know. Returns false if it is still running. */
static bool end_thread(handler_t *handler, uint64_t deadline)
{
    pthread_mutex_lock(&handler->lock);
    handler->set = NULL;
    bool has_returned = await_return(handler, deadline);
    pthread_mutex_unlock(&handler->lock);
    cc_handler_queue_ring(handler->queue);
    if (has_returned)
        pthread_join(handler->thread, NULL);
    else
        pthread_detach(handler->thread);
    release(handler);
    return has_returned;
}

static handler_t *new_handler(cc_set_t *set, int index)
{
    const cc_port_set_params_t *params = &set->ports->params;
    handler_t *handler = malloc(sizeof *handler);
    cc_handler_queue_t *queue = calloc(1, sizeof *queue + cc_fifo_bytes(params->ring_depth));
    if (!handler || !queue) {
        free(queue);
        free(handler);
        return NULL;
    }
    cc_fifo_init(queue->fifo, params->ring_depth, params->start);
    queue->tail = queue->completed = params->start;
    *handler = (handler_t){
        .queue = queue,
        .depth = params->ring_depth,
        .index = index,
        .local_owner = set->comm->context->owner,
        .remote_owner = set->remote_owner,
        .references = 1,
        .head = params->start,
        .request = {.set = set->handle, .index = index, .peer = set->states.identity.peer},
        .set = set,
    };
    pthread_mutex_init(&handler->lock, NULL);
    cc_cond_init(&handler->returned);
    return handler;
}

/* Needs the set's lock of handlers. */
static ccomm_status_t open_handler(cc_set_t *set, int index, ccomm_request_fn run, void *argument)
{
    if (!set->handlers)
        set->handlers = calloc((size_t)set->config.count, sizeof(handler_t *));
    handler_t *handler = set->handlers ? new_handler(set, index) : NULL;
    if (!handler)
        return cc_fail_no_memory("a handler");
    handler->run = run;
    handler->argument = argument;
    handler->references++;
    ccomm_status_t status = cc_thread_start("ccomm-requests", serve, handler, &handler->thread);
    if (status != CCOMM_OK) {
        handler->references--;
        release(handler);
        return status;
    }
    status = cc_port_set_attach(set->ports, (uint32_t)index, handler->queue);
    if (status == CCOMM_OK)
        set->handlers[index] = handler;
    else
        end_thread(handler, 0);
    return status;
}

/* If the port has a thread already, this gives a reference to its handler, and sets nothing. */
static ccomm_status_t open_or_find(cc_set_t *set, int index, ccomm_request_fn run, void *argument,
                                   handler_t **found)
{
    ccomm_status_t status = cc_set_check_index(set, index);
    if (status != CCOMM_OK)
        return status;
    if (!cc_set_is_port(set))
        return cc_fail(CCOMM_ERR_INVALID, "the set has memory channels, which take no requests: "
                                          "open it with CCOMM_CHANNEL_PORT");
    pthread_mutex_lock(&set->handlers_lock);
    *found = set->handlers ? set->handlers[index] : NULL;
    if (*found)
        (*found)->references++;
    else if (run)
        status = open_handler(set, index, run, argument);
    pthread_mutex_unlock(&set->handlers_lock);
    return status;
}

static ccomm_status_t replace(handler_t *handler, ccomm_request_fn run, void *argument,
                              uint64_t timeout)
{
    pthread_mutex_lock(&handler->lock);
    handler->run = run;
    handler->argument = argument;
    bool has_returned = current == handler || await_return(handler, cc_deadline_after(timeout));
    pthread_mutex_unlock(&handler->lock);
    if (has_returned)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "the port's earlier handler is still running after %s: keep its argument valid, "
                   "and call this again to wait for it",
                   cc_duration_text(timeout).text);
}

ccomm_status_t ccomm_port_set_handler(ccomm_channel_set_t *handle, int index, ccomm_request_fn run,
                                      void *argument)
{
    cc_set_t *set = cc_handle_use(handle, CC_KIND_CHANNEL_SET);
    if (!set)
        return CCOMM_ERR_INVALID;
    handler_t *handler = NULL;
    ccomm_status_t status = open_or_find(set, index, run, argument, &handler);
    uint64_t timeout = handler ? timeout_of(set, index) : 0;
    /* The wait must not keep the set from closing, which may be what the old handler is doing. */
    cc_handle_unuse(handle);
    if (handler) {
        status = replace(handler, run, argument, timeout);
        release(handler);
    }
    return status;
}

ccomm_status_t cc_handlers_close(cc_set_t *set, uint64_t deadline)
{
    if (!set->handlers)
        return CCOMM_OK;
    cc_port_set_detach(set->ports, deadline);
    deadline = cc_deadline_after(CC_CLOSE_GRACE);
    int stuck = -1;
    for (int i = 0; i < set->config.count; i++)
        if (set->handlers[i] && !end_thread(set->handlers[i], deadline) && stuck < 0)
            stuck = i;
    free(set->handlers);
    set->handlers = NULL;
    if (stuck < 0)
        return CCOMM_OK;
    cc_identity_t identity = set->states.identity;
    identity.number += (uint32_t)stuck;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank %d has closed %s, but its handler is still running, and its argument must "
                   "stay valid: flush, or remove the handler, before you close or destroy",
                   set->comm->rank, cc_identity_text(identity).text);
}
