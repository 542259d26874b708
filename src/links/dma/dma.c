#include "links/dma/dma.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "links/merge.h"

enum {
    /*
     * These are enough to use several copy engines. More streams would share the GPU's work queues
     * with the application's.
     */
    SHARED_STREAMS = 4,
    /* How much the CPU copies for one queue before the others get a turn. */
    CPU_BYTES_PER_TURN = 4 << 20,
};

#define STREAM_CHECK_INTERVAL (10 * CC_MILLISECOND)

typedef struct dma_link {
    cc_link_t base;
    cc_device_t *device;
    const cc_logger_t *logger;
    cc_stream_t *streams[SHARED_STREAMS];
    cc_copy_t copies[CC_MAX_POSTED];
} dma_link_t;

typedef struct dma_endpoint {
    cc_endpoint_t base;
    int peer;
} dma_endpoint_t;

/*
 * When completion is wanted, the stream is given a store of `posted` into the marker. The marker
 * thus tells how far the stream has come, with no call to the driver.
 */
typedef struct dma_queue {
    cc_link_queue_t base;
    cc_stream_t *stream; /* Null on the CPU. */
    bool owns_stream;
    uint64_t *marker;
    uint64_t *device_marker;
    uint64_t marked; /* The last value that the stream was told to store. */
    uint64_t next_check;
} dma_queue_t;

static ccomm_status_t dma_open(const cc_link_params_t *params, cc_link_t **opened)
{
    dma_link_t *link = calloc(1, sizeof *link);
    if (!link)
        return cc_fail_no_memory("the dma link");
    link->base = (cc_link_t){&cc_dma_link, -1};
    link->device = params->device;
    link->logger = params->logger;
    *opened = &link->base;
    return CCOMM_OK;
}

static void dma_close(cc_link_t *base)
{
    dma_link_t *link = (dma_link_t *)base;
    for (int i = 0; i < SHARED_STREAMS; i++)
        cc_stream_destroy(link->streams[i]);
    free(link);
}

static ccomm_status_t dma_register_mr(cc_link_t *link, cc_region_t *region)
{
    if (!region->address)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "it is not mapped");
    ccomm_status_t status = cc_buffer_check_for_proxy(region->buffer);
    /* No link can carry the context's own GPU memory then, so a transfer of it gets an error. */
    if (status != CCOMM_OK && (!region->on_gpu || region->imported))
        cc_warn_once(((dma_link_t *)link)->logger, CC_FALLBACK_UNMAPPED_IN_PROXY,
                     "a region goes through a socket, not by dma: %s", ccomm_last_error());
    return status;
}

static ccomm_status_t dma_import_mr(cc_endpoint_t *endpoint, cc_region_t *region,
                                    cc_reader_t *reader)
{
    (void)reader;
    return dma_register_mr(endpoint->link, region);
}

static ccomm_status_t dma_endpoint_open(cc_link_t *link, const cc_endpoint_params_t *params,
                                        cc_writer_t *offer, cc_endpoint_t **opened)
{
    (void)offer;
    dma_endpoint_t *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return cc_fail_no_memory("a dma endpoint");
    *endpoint = (dma_endpoint_t){{link}, params->peer};
    *opened = &endpoint->base;
    return CCOMM_OK;
}

static void dma_endpoint_close(cc_endpoint_t *endpoint)
{
    free(endpoint);
}

static ccomm_status_t choose_stream(dma_queue_t *queue)
{
    dma_endpoint_t *endpoint = (dma_endpoint_t *)queue->base.endpoint;
    dma_link_t *link = (dma_link_t *)endpoint->base.link;
    if (cc_device_info(link->device)->kind == CCOMM_DEVICE_CPU)
        return CCOMM_OK;
    if (queue->owns_stream)
        return cc_stream_create_for_proxy(link->device, &queue->stream);

    cc_stream_t **shared = &link->streams[endpoint->peer % SHARED_STREAMS];
    ccomm_status_t status = *shared ? CCOMM_OK : cc_stream_create_for_proxy(link->device, shared);
    queue->stream = *shared;
    return status;
}

static ccomm_status_t dma_queue_open(cc_endpoint_t *endpoint, const cc_link_queue_params_t *params,
                                     cc_writer_t *offer, cc_link_queue_t **opened)
{
    (void)offer;
    dma_queue_t *queue = calloc(1, sizeof *queue);
    if (!queue)
        return cc_fail_no_memory("a dma queue");
    queue->base.endpoint = endpoint;
    queue->owns_stream = params->own_queue;
    queue->marker = params->marker;
    queue->device_marker = params->device_marker;
    ccomm_status_t status = choose_stream(queue);
    if (status != CCOMM_OK) {
        free(queue);
        return status;
    }
    *opened = &queue->base;
    return CCOMM_OK;
}

static cc_usage_t dma_queue_close(cc_link_queue_t *base)
{
    dma_queue_t *queue = (dma_queue_t *)base;
    bool finished = base->completed == base->posted ||
                    __atomic_load_n(queue->marker, __ATOMIC_ACQUIRE) == base->posted;
    if (queue->owns_stream)
        cc_stream_destroy(queue->stream);
    free(queue);
    return finished ? CC_IDLE : CC_TRANSFERS_PENDING;
}

static ccomm_status_t dma_poll(cc_link_queue_t *base)
{
    dma_queue_t *queue = (dma_queue_t *)base;
    if (queue->marked > base->completed) {
        uint64_t reached = __atomic_load_n(queue->marker, __ATOMIC_ACQUIRE);
        if (reached > base->completed)
            base->completed = reached;
    }
    if (base->wanted <= base->completed)
        return CCOMM_OK;

    uint64_t now = cc_now();
    if (base->wanted > queue->marked) {
        queue->marked = base->posted;
        queue->next_check = now + STREAM_CHECK_INTERVAL;
        return cc_stream_store(queue->stream, queue->device_marker, queue->marked);
    }
    if (now < queue->next_check)
        return CCOMM_OK;
    /* A stream that has failed would never store the marker. */
    queue->next_check = now + STREAM_CHECK_INTERVAL;
    ccomm_status_t status = cc_stream_test(queue->stream);
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

static bool needs_gpu(const cc_transfer_t *transfer)
{
    return transfer->remote->on_gpu || (transfer->local && transfer->local->on_gpu);
}

static cc_copy_t copy_of(const cc_transfer_t *transfer)
{
    char *remote = transfer->remote->address + transfer->remote_offset;
    char *local = transfer->local->address + transfer->local_offset;
    bool inward = transfer->operation == CC_GET;
    return (cc_copy_t){
        .to = inward ? local : remote,
        .from = inward ? remote : local,
        .bytes = transfer->bytes,
        .regions = (uint64_t)transfer->remote->key << 32 | transfer->local->key,
    };
}

/*
 * Gives the stream the first transfer, and those like it that follow, and counts them in `queued`.
 */
static ccomm_status_t queue_run(dma_queue_t *queue, const cc_transfer_t *transfers, size_t count,
                                size_t *queued)
{
    queue->base.posted++;
    if (transfers->operation == CC_VALUE) {
        ++*queued;
        return cc_stream_store(queue->stream, transfers->remote->address + transfers->remote_offset,
                               transfers->value);
    }

    cc_copy_t *copies = ((dma_link_t *)queue->base.endpoint->link)->copies;
    size_t run = 0;
    for (; run < count && transfers[run].operation == transfers->operation &&
           needs_gpu(&transfers[run]);
         run++)
        copies[run] = copy_of(&transfers[run]);
    *queued += run;

    ccomm_status_t status = CCOMM_OK;
    size_t merged = cc_merge_copies(copies, run);
    for (size_t i = 0; i < merged && status == CCOMM_OK; i++)
        status = cc_queue_copy(queue->stream, &copies[i]);
    return status;
}

static inline void run_on_cpu(const cc_transfer_t *transfer, uint64_t bytes)
{
    char *remote = transfer->remote->host + transfer->remote_offset;
    if (transfer->operation == CC_VALUE) {
        __atomic_store_n((uint64_t *)(void *)remote, transfer->value, __ATOMIC_RELEASE);
        return;
    }
    char *local = transfer->local->host + transfer->local_offset;
    if (transfer->operation == CC_PACKETS)
        cc_copy_words(remote, local, bytes);
    else if (transfer->operation == CC_GET)
        memmove(local, remote, bytes);
    else
        memmove(remote, local, bytes);
}

/* Copies with the CPU up to the first transfer that needs a GPU. Returns what is left of `turn`. */
static uint64_t copy_run(cc_link_queue_t *queue, const cc_transfer_t *transfers, size_t count,
                         uint64_t turn, cc_accepted_t *accepted)
{
    size_t at = accepted->transfers;
    for (; at < count && turn > 0 && !needs_gpu(&transfers[at]); at++) {
        uint64_t bytes = transfers[at].bytes;
        if (bytes > CPU_BYTES_PER_TURN) {
            run_on_cpu(&transfers[at], CPU_BYTES_PER_TURN);
            accepted->bytes_of_next = CPU_BYTES_PER_TURN;
            turn = 0;
            break;
        }
        run_on_cpu(&transfers[at], bytes);
        turn -= bytes < turn ? bytes : turn;
    }
    accepted->transfers = at;
    queue->completed = ++queue->posted;
    return turn;
}

static ccomm_status_t dma_post(cc_link_queue_t *base, const cc_transfer_t *transfers, size_t count,
                               cc_accepted_t *accepted)
{
    ccomm_status_t status = CCOMM_OK;
    uint64_t turn = CPU_BYTES_PER_TURN;
    while (accepted->transfers < count && turn > 0 && status == CCOMM_OK) {
        const cc_transfer_t *next = &transfers[accepted->transfers];
        if (needs_gpu(next)) {
            status = queue_run((dma_queue_t *)base, next, count - accepted->transfers,
                               &accepted->transfers);
        } else if (base->completed == base->posted) {
            turn = copy_run(base, transfers, count, turn, accepted);
        } else {
            /* The CPU must not overtake the stream. */
            base->wanted = base->posted;
            break;
        }
    }
    return status;
}

const cc_link_ops_t cc_dma_link = {
    .id = CCOMM_LINK_DMA,
    .capabilities = CC_LINK_USES_MAPPINGS | CC_LINK_COMPLETES_ALONE | CC_LINK_CALLS_DRIVER,
    .open = dma_open,
    .close = dma_close,
    .register_mr = dma_register_mr,
    .endpoint_open = dma_endpoint_open,
    .endpoint_close = dma_endpoint_close,
    .import_mr = dma_import_mr,
    .queue_open = dma_queue_open,
    .queue_close = dma_queue_close,
    .post = dma_post,
    .poll = dma_poll,
};
