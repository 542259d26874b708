/* The thread is not the proxy, which must go on serving ports while a launch blocks. */
#include "channels/host/engine.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include <ccomm/device.h>

#include "base/thread.h"
#include "channels/host/queue.h"

/* The thread yields for this long after it last achieved something, and then sleeps. */
#define YIELD_FOR CC_MILLISECOND
#define LONGEST_SLEEP (250 * CC_MICROSECOND)

enum {
    SLEEP_DIVISOR = 32
};

typedef struct engine {
    cc_service_t service;
    cc_context_t *context;
    cc_launcher_t launcher;

    pthread_mutex_t lock;
    pthread_cond_t woken;
    cc_list_t submitted;
    bool stopping;
    cc_buffer_t *reports; /* Null until the thread has started. */
    pthread_t thread;
    uint64_t working_since; /* When the thread left the lock to call the driver, or 0. */

    /* The thread's own. */
    cc_list_t queues; /* Those with entries, the longest without a flight first. */
    cc_launch_pool_t pool;
} engine_t;

static engine_t *engine_of(const cc_context_t *context)
{
    return CC_CONTAINER(context->service, engine_t, service);
}

static void take_submitted(engine_t *engine)
{
    for (cc_list_t *node; (node = cc_list_take(&engine->submitted));) {
        cc_entry_t *entry = CC_CONTAINER(node, cc_entry_t, node);
        if (cc_list_empty(&entry->queue->entries))
            cc_list_append(&engine->queues, &entry->queue->node);
        cc_op_queue_append(entry->queue, entry);
    }
}

static void move_all(cc_list_t *to, cc_list_t *from)
{
    for (cc_list_t *node; (node = cc_list_take(from));)
        cc_list_append(to, node);
}

static bool sweep(engine_t *engine)
{
    cc_list_t served;
    cc_list_t ended;
    cc_list_init(&served);
    cc_list_init(&ended);
    bool worked = false;
    CC_LIST_EACH (node, &engine->queues) {
        cc_op_queue_t *queue = CC_CONTAINER(node, cc_op_queue_t, node);
        uint64_t serial = engine->pool.serial;
        worked |= cc_op_queue_advance(queue, &engine->pool, &ended);
        if (cc_list_empty(&queue->entries)) {
            cc_list_remove(node);
        } else if (engine->pool.serial != serial) {
            cc_list_remove(node);
            cc_list_append(&served, node);
        }
    }
    move_all(&engine->queues, &served);

    for (cc_list_t *node; (node = cc_list_take(&ended));) {
        cc_entry_t *entry = CC_CONTAINER(node, cc_entry_t, node);
        cc_host_op_close(&entry->operation);
        free(entry);
    }
    return worked;
}

/* With the lock. */
static void idle_sleep(engine_t *engine, uint64_t quiet)
{
    uint64_t length = quiet / SLEEP_DIVISOR < LONGEST_SLEEP ? quiet / SLEEP_DIVISOR : LONGEST_SLEEP;
    cc_cond_wait_until(&engine->woken, &engine->lock,
                       cc_list_empty(&engine->queues) ? CCOMM_NEVER : cc_now() + length);
}

static void *run(void *argument)
{
    engine_t *engine = argument;
    cc_failure_keep(&engine->pool.unbound, cc_device_bind_thread(engine->context->device));
    uint64_t quiet_since = cc_now();
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping) {
        engine->working_since = 0;
        if (!cc_list_empty(&engine->submitted))
            quiet_since = cc_now();
        else if (cc_now() - quiet_since > YIELD_FOR)
            idle_sleep(engine, cc_now() - quiet_since);
        take_submitted(engine);
        engine->working_since = cc_now();
        pthread_mutex_unlock(&engine->lock);
        if (sweep(engine))
            quiet_since = cc_now();
        else
            sched_yield();
        pthread_mutex_lock(&engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

static ccomm_status_t start_thread(engine_t *engine)
{
    cc_buffer_t *reports;
    ccomm_status_t status =
        cc_buffer_alloc(engine->context->device, CC_MAX_INFLIGHT * sizeof(cc_report_t),
                        CCOMM_MEMORY_HOST, &reports);
    if (status != CCOMM_OK)
        return status;
    engine->pool.reports = (void *)reports->host;
    engine->pool.device_reports = (void *)reports->address;
    engine->working_since = cc_now();
    status = cc_thread_start("ccomm-host-ops", run, engine, &engine->thread);
    if (status == CCOMM_OK)
        engine->reports = reports;
    else
        cc_buffer_release(reports);
    return status;
}

/* Operations use the context's handle, so none is left by now. */
static void engine_close(cc_service_t *service)
{
    engine_t *engine = CC_CONTAINER(service, engine_t, service);
    if (engine->reports) {
        pthread_mutex_lock(&engine->lock);
        engine->stopping = true;
        pthread_cond_signal(&engine->woken);
        pthread_mutex_unlock(&engine->lock);
        pthread_join(engine->thread, NULL);
        cc_buffer_retire(engine->reports);
    }
    pthread_cond_destroy(&engine->woken);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static ccomm_status_t engine_open(cc_context_t *context, cc_service_t **service)
{
    engine_t *engine = calloc(1, sizeof *engine);
    if (!engine)
        return cc_fail_no_memory("host-issued operations");
    ccomm_status_t status = cc_launcher_init(&engine->launcher, context->device);
    if (status != CCOMM_OK) {
        free(engine);
        return status;
    }
    engine->service.close = engine_close;
    engine->context = context;
    engine->pool.launcher = &engine->launcher;
    engine->pool.stream = context->stream;
    pthread_mutex_init(&engine->lock, NULL);
    cc_cond_init(&engine->woken);
    cc_list_init(&engine->submitted);
    cc_list_init(&engine->queues);
    *service = &engine->service;
    return CCOMM_OK;
}

ccomm_status_t cc_engine_prepare(cc_context_t *context)
{
    pthread_mutex_lock(&context->service_lock);
    ccomm_status_t status = context->service ? CCOMM_OK : engine_open(context, &context->service);
    pthread_mutex_unlock(&context->service_lock);
    return status;
}

ccomm_status_t cc_engine_launcher(const cc_context_t *context, const cc_launcher_t **launcher)
{
    *launcher = &engine_of(context)->launcher;
    return cc_failure_raise(&(*launcher)->unavailable);
}

static cc_op_queue_t *find_queue(const cc_set_t *set, int index)
{
    return set->queues ? set->queues[index] : NULL;
}

static ccomm_status_t open_queue(cc_set_t *set, int index)
{
    if (!set->queues)
        set->queues = calloc((size_t)set->config.count, sizeof(cc_op_queue_t *));
    cc_op_queue_t *queue = set->queues ? calloc(1, sizeof *queue) : NULL;
    if (!queue)
        return cc_fail_no_memory("a channel's queue");
    queue->set = set;
    queue->index = index;
    cc_list_init(&queue->entries);
    set->queues[index] = queue;
    return CCOMM_OK;
}

/* With the lock. The failure that operation `number` shares with those before it, or CCOMM_OK. */
static ccomm_status_t failure_of(cc_op_queue_t *queue, uint64_t number)
{
    uint64_t first_overdue = atomic_load(&queue->first_overdue);
    if (first_overdue && number >= first_overdue)
        return cc_failure_raise(&queue->overdue);
    uint64_t first_failed = atomic_load(&queue->first_failed);
    return first_failed && number >= first_failed ? cc_failure_raise(&queue->failure) : CCOMM_OK;
}

/* With the lock. */
static ccomm_status_t enqueue(engine_t *engine, cc_entry_t *entry, uint64_t *number)
{
    cc_set_t *set = entry->operation.set;
    int index = entry->operation.call.index;
    ccomm_status_t status = engine->reports ? CCOMM_OK : start_thread(engine);
    if (status == CCOMM_OK && !find_queue(set, index))
        status = open_queue(set, index);
    if (status != CCOMM_OK)
        return status;
    entry->queue = set->queues[index];
    status = failure_of(entry->queue, entry->queue->issued + 1);
    if (status != CCOMM_OK)
        return status;
    if (atomic_load(&entry->queue->finished) == entry->queue->issued)
        entry->queue->busy_since = cc_now();
    *number = entry->number = ++entry->queue->issued;
    cc_list_append(&engine->submitted, &entry->node);
    pthread_cond_signal(&engine->woken);
    return CCOMM_OK;
}

static ccomm_status_t submit(const cc_host_op_t *operation, uint64_t *number)
{
    engine_t *engine = engine_of(operation->set->comm->context);
    ccomm_status_t status = cc_failure_raise(&engine->launcher.unavailable);
    if (status != CCOMM_OK)
        return status;
    size_t bytes = operation->call.count * sizeof(ccomm_page_t);
    cc_entry_t *entry = malloc(sizeof *entry + bytes);
    if (!entry)
        return cc_fail_no_memory("an operation and its pages");
    *entry = (cc_entry_t){.operation = *operation, .status = CCOMM_PENDING};
    if (bytes != 0)
        memcpy(entry->pages, operation->call.pages, bytes);
    entry->operation.call.pages = entry->pages;

    pthread_mutex_lock(&engine->lock);
    status = enqueue(engine, entry, number);
    pthread_mutex_unlock(&engine->lock);
    if (status != CCOMM_OK)
        free(entry);
    return status;
}

ccomm_status_t cc_engine_submit(const cc_host_op_t *operation, uint64_t *number)
{
    ccomm_status_t status = submit(operation, number);
    if (status != CCOMM_OK)
        cc_host_op_close(operation);
    return status;
}

/*
 * With the lock. The thread enforces every deadline, which it cannot do while a driver call blocks
 * it. This gives the reason to stop waiting for it then, or CCOMM_OK. On a CPU, a long turn of the
 * thread is only a long copy, so just an abort counts.
 */
static ccomm_status_t check_thread(const engine_t *engine, const cc_op_queue_t *queue)
{
    if (!engine->working_since)
        return CCOMM_OK;
    uint64_t since =
        engine->working_since > queue->busy_since ? engine->working_since : queue->busy_since;
    uint64_t blocked = cc_now() - since;
    if (blocked < 2 * CC_CLOSE_GRACE)
        return CCOMM_OK;
    const ccomm_impl_host_state_t *host_state = &queue->set->states.host[queue->index];
    int rank = queue->set->comm->rank;
    if (ccomm_impl_load_relaxed(&host_state->stop) == CCOMM_ERR_ABORTED)
        return cc_fail(CCOMM_ERR_ABORTED, "rank %d aborted its communicator during the operation",
                       rank);
    if (!engine->launcher.on_gpu || blocked < ccomm_impl_load_relaxed(&host_state->timeout_ns))
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "the GPU's driver has blocked the launch of rank %d's operation for %s: free no "
                   "memory and load no kernel while a kernel waits for an operation of the host's",
                   rank, cc_duration_text(blocked).text);
}

/* With the lock, so that no reader sees an operation succeed that another has seen overdue. */
static ccomm_status_t find_result(const engine_t *engine, cc_op_queue_t *queue, uint64_t number)
{
    uint64_t finished = atomic_load(&queue->finished);
    if (number <= finished || atomic_load(&queue->first_overdue))
        return failure_of(queue, number);
    ccomm_status_t status = check_thread(engine, queue);
    if (status == CCOMM_OK)
        return CCOMM_PENDING;
    cc_failure_keep(&queue->overdue, status);
    atomic_store(&queue->first_overdue, finished + 1);
    return status;
}

ccomm_status_t cc_engine_result(cc_set_t *set, int index, uint64_t number)
{
    engine_t *engine = engine_of(set->comm->context);
    pthread_mutex_lock(&engine->lock);
    cc_op_queue_t *queue = index >= 0 && index < set->config.count ? find_queue(set, index) : NULL;
    ccomm_status_t status =
        queue && number != 0 && number <= queue->issued
            ? find_result(engine, queue, number)
            : cc_fail(CCOMM_ERR_INVALID, "the ticket is not one that a ccomm_host_ call gave");
    pthread_mutex_unlock(&engine->lock);
    return status;
}

void cc_engine_free_queues(cc_set_t *set)
{
    for (int i = 0; set->queues && i < set->config.count; i++)
        free(set->queues[i]);
    free(set->queues);
}
