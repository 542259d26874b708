/*
 * Active messages travel as notices. The control thread must not call the GPU's driver or wait for
 * a handler, so it only queues them, for a thread that imports each one's region and runs its
 * handler.
 */
#include "core/active_messages.h"

#include <ccomm/active_messages.h>

#include <stdlib.h>

#include "base/handle.h"
#include "base/thread.h"
#include "core/memory.h"

typedef struct handler {
    cc_list_t node;
    uint64_t tag;
    ccomm_handler_fn run;
    void *argument;
} handler_t;

typedef struct message {
    cc_list_t node;
    int peer;
    uint64_t tag;
    uint32_t key;   /* The sender's key for the region, or 0 if there is none. */
    bool is_closed; /* The sender has closed the region, or has left. */
    cc_writer_t notice;
    cc_reader_t data;
    cc_reader_t offer;
} message_t;

void cc_active_init(cc_comm_t *comm)
{
    pthread_mutex_init(&comm->active.lock, NULL);
    pthread_cond_init(&comm->active.changed, NULL);
    cc_list_init(&comm->active.handlers);
    cc_list_init(&comm->active.messages);
}

static void free_message(message_t *message)
{
    cc_writer_free(&message->notice);
    free(message);
}

void cc_active_stop(cc_comm_t *comm)
{
    cc_active_t *active = &comm->active;
    pthread_mutex_lock(&active->lock);
    active->is_stopped = true;
    pthread_cond_broadcast(&active->changed);
    pthread_mutex_unlock(&active->lock);
    if (active->has_thread)
        pthread_join(active->thread, NULL);
}

void cc_active_finish(cc_comm_t *comm)
{
    cc_active_t *active = &comm->active;
    for (cc_list_t *node; (node = cc_list_take(&active->messages));)
        free_message(CC_CONTAINER(node, message_t, node));
    for (cc_list_t *node; (node = cc_list_take(&active->handlers));)
        free(CC_CONTAINER(node, handler_t, node));
    pthread_cond_destroy(&active->changed);
    pthread_mutex_destroy(&active->lock);
}

/* Needs the lock. */
static handler_t *find_handler(const cc_active_t *active, uint64_t tag)
{
    CC_LIST_EACH (node, &active->handlers)
        if (CC_CONTAINER(node, handler_t, node)->tag == tag)
            return CC_CONTAINER(node, handler_t, node);
    return NULL;
}

static ccomm_status_t check_open(cc_comm_t *comm, const message_t *message)
{
    pthread_mutex_lock(&comm->active.lock);
    bool is_closed = message->is_closed;
    pthread_mutex_unlock(&comm->active.lock);
    if (!is_closed)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_INVALID, "rank %d closed the region or left before rank %d mapped it",
                   message->peer, comm->rank);
}

static ccomm_status_t import_region(cc_comm_t *comm, message_t *message, ccomm_memory_t **imported)
{
    cc_connection_t *connection;
    cc_memory_t *memory = NULL;
    pthread_mutex_lock(&comm->setup_lock);
    ccomm_status_t status = check_open(comm, message);
    if (status == CCOMM_OK)
        status = cc_connection_find(comm, message->peer, &connection);
    if (status == CCOMM_OK)
        status = cc_memory_import(connection, &message->offer, true, &memory);
    if (status == CCOMM_OK)
        status = check_open(comm, message);
    if (status == CCOMM_OK) {
        cc_list_append(&comm->resources, &memory->resource.node);
        *imported = memory->handle;
    } else if (memory) {
        cc_memory_free(memory, CC_IDLE);
    }
    pthread_mutex_unlock(&comm->setup_lock);
    return status;
}

/* The use of the communicator's handle makes its destruction wait for the handler. */
static void deliver(cc_comm_t *comm, message_t *message, handler_t handler)
{
    if (!cc_handle_try_use(comm->handle, CC_KIND_COMM))
        return;
    _Alignas(max_align_t) unsigned char data[CCOMM_MAX_ACTIVE_BYTES];
    ccomm_active_message_t given = {message->peer, CCOMM_OK, data, message->data.bytes, NULL};
    cc_read_bytes(&message->data, data, given.bytes);
    if (message->key != 0)
        given.status = import_region(comm, message, &given.memory);
    handler.run(handler.argument, &given);
    cc_handle_unuse(comm->handle);
}

static void *run_handlers(void *argument)
{
    cc_comm_t *comm = argument;
    cc_active_t *active = &comm->active;
    pthread_mutex_lock(&active->lock);
    while (!active->is_stopped) {
        cc_list_t *node = cc_list_take(&active->messages);
        if (!node) {
            pthread_cond_wait(&active->changed, &active->lock);
            continue;
        }
        message_t *message = CC_CONTAINER(node, message_t, node);
        const handler_t *found = find_handler(active, message->tag);
        if (found) {
            handler_t handler = *found;
            active->running = found;
            active->current = message;
            pthread_mutex_unlock(&active->lock);
            deliver(comm, message, handler);
            pthread_mutex_lock(&active->lock);
            active->running = active->current = NULL;
            pthread_cond_broadcast(&active->changed);
        }
        free_message(message);
    }
    pthread_mutex_unlock(&active->lock);
    return NULL;
}

/* Needs the lock. If the thread cannot start, the message waits for the next one to try again. */
static ccomm_status_t queue_message(cc_comm_t *comm, message_t *message)
{
    cc_active_t *active = &comm->active;
    if (active->is_stopped || !find_handler(active, message->tag)) {
        free_message(message);
        return CCOMM_OK;
    }
    cc_list_append(&active->messages, &message->node);
    pthread_cond_broadcast(&active->changed);
    if (active->has_thread)
        return CCOMM_OK;
    ccomm_status_t status = cc_thread_start("ccomm-handlers", run_handlers, comm, &active->thread);
    active->has_thread = status == CCOMM_OK;
    return status;
}

static ccomm_status_t receive(cc_comm_t *comm, int peer, uint32_t key, cc_writer_t *notice)
{
    cc_reader_t reader = cc_reader_of(notice);
    cc_read_u32(&reader);
    message_t read = {.peer = peer, .tag = cc_read_u64(&reader), .key = key, .notice = *notice};
    read.data = cc_read_section(&reader);
    read.offer = cc_read_section(&reader);
    if (reader.failed || read.data.bytes > CCOMM_MAX_ACTIVE_BYTES)
        return cc_fail_malformed(peer);
    message_t *message = malloc(sizeof *message);
    if (!message)
        return cc_fail_no_memory("an active message");
    *message = read;
    *notice = (cc_writer_t){0};
    pthread_mutex_lock(&comm->active.lock);
    ccomm_status_t status = queue_message(comm, message);
    pthread_mutex_unlock(&comm->active.lock);
    return status;
}

void cc_active_receive(cc_comm_t *comm, int peer, uint32_t key, cc_writer_t *notice)
{
    if (receive(comm, peer, key, notice) != CCOMM_OK)
        cc_log(&comm->context->logger, CCOMM_LOG_WARN,
               "an active message from rank %d is not handled: %s", peer, ccomm_last_error());
}

static void note_closed(message_t *message, int peer, uint32_t key)
{
    message->is_closed |= message->peer == peer && (key == 0 || message->key == key);
}

void cc_active_note_closed(cc_comm_t *comm, int peer, uint32_t key)
{
    pthread_mutex_lock(&comm->active.lock);
    if (comm->active.current)
        note_closed(comm->active.current, peer, key);
    CC_LIST_EACH (node, &comm->active.messages)
        note_closed(CC_CONTAINER(node, message_t, node), peer, key);
    pthread_mutex_unlock(&comm->active.lock);
}

/* Takes over `added`, which may be null. */
static void replace_handler(cc_active_t *active, uint64_t tag, handler_t *added)
{
    pthread_mutex_lock(&active->lock);
    handler_t *old = find_handler(active, tag);
    if (old)
        cc_list_remove(&old->node);
    if (added)
        cc_list_append(&active->handlers, &added->node);
    while (old && active->running == old) {
        if (pthread_equal(pthread_self(), active->thread))
            active->running = NULL;
        else
            pthread_cond_wait(&active->changed, &active->lock);
    }
    pthread_mutex_unlock(&active->lock);
    free(old);
}

ccomm_status_t ccomm_comm_set_handler(ccomm_comm_t *handle, uint64_t tag, ccomm_handler_fn handler,
                                      void *argument)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    handler_t *added = handler ? malloc(sizeof *added) : NULL;
    if (added)
        *added = (handler_t){.tag = tag, .run = handler, .argument = argument};
    if (added || !handler)
        replace_handler(&comm->active, tag, added);
    else
        status = cc_fail_no_memory("a handler");
    cc_handle_unuse(handle);
    return status;
}

static ccomm_status_t offer_region(cc_comm_t *comm, int peer, const ccomm_memory_t *memory,
                                   cc_writer_t *offer, ccomm_ref_t *ref)
{
    cc_connection_t *connection;
    pthread_mutex_lock(&comm->setup_lock);
    ccomm_status_t status = cc_memory_check_shareable(comm, memory, ref);
    if (status == CCOMM_OK)
        status = cc_connection_find(comm, peer, &connection);
    if (status == CCOMM_OK)
        status = cc_memory_offer("ccomm_comm_send_active", memory, connection, offer);
    pthread_mutex_unlock(&comm->setup_lock);
    return status;
}

static ccomm_status_t send_active(cc_comm_t *comm, int peer, uint64_t tag, const void *data,
                                  size_t bytes, const ccomm_memory_t *memory)
{
    if (!data && bytes != 0)
        return cc_fail(CCOMM_ERR_INVALID, "`data` is null, for a message of %zu bytes", bytes);
    if (bytes > CCOMM_MAX_ACTIVE_BYTES)
        return cc_fail(CCOMM_ERR_LIMIT,
                       "an active message of %zu bytes exceeds the limit of %d: split it", bytes,
                       CCOMM_MAX_ACTIVE_BYTES);
    /* The region is held until the message is posted, so that the notice of its close follows. */
    if (memory && !cc_handle_use_in("ccomm_comm_send_active", memory, CC_KIND_MEMORY))
        return CCOMM_ERR_INVALID;
    cc_writer_t notice = {0};
    cc_writer_t section = {0};
    ccomm_ref_t ref = {0};
    cc_write_u32(&notice, CC_NOTICE_ACTIVE_MESSAGE);
    cc_write_u64(&notice, tag);
    cc_write_bytes(&section, data, bytes);
    cc_write_section(&notice, &section);
    ccomm_status_t status = memory ? offer_region(comm, peer, memory, &section, &ref) : CCOMM_OK;
    cc_write_section(&notice, &section);
    if (status == CCOMM_OK)
        status = cc_bootstrap_post(comm->bootstrap, peer, CC_SPACE_NOTICE, ref.key, &notice);
    cc_writer_free(&notice);
    if (memory)
        cc_handle_unuse(memory);
    return status;
}

ccomm_status_t ccomm_comm_send_active(ccomm_comm_t *handle, int peer, uint64_t tag,
                                      const void *data, size_t bytes, ccomm_memory_t *memory)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = cc_comm_check_rank(comm, peer);
    if (status == CCOMM_OK)
        status = send_active(comm, peer, tag, data, bytes, memory);
    cc_handle_unuse(handle);
    return status;
}
