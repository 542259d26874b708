/*
 * To the layers above, a peer's region has no address, as behind a real NIC. The link maps it
 * privately, and gives that mapping to a dma link of its own. Each rank keeps its NIC in shared
 * memory, where its peers book the time of their transfers with it.
 */
#include "links/model/model.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "links/dma/dma.h"
#include "links/model/descriptors.h"

enum {
    QUEUE_DEPTH = 256,
    NIC_DESCRIPTOR = 0, /* The number of the first descriptor that each end sends. */
};

/*
 * A queue books the NICs only this far ahead. That keeps them busy between the proxy's visits, and
 * still lets other queues have their turns within a long transfer.
 */
#define BOOKING_HORIZON (100 * CC_MICROSECOND)

typedef struct model_link {
    cc_link_t base;
    cc_link_t *dma;
    cc_device_t *device;
    const cc_logger_t *logger;
    cc_network_model_t model;
    int nic_fd;
    cc_model_nic_t *nic;
    cc_list_t queues;
    cc_usage_t usage; /* Of every mapping, once a queue has closed with copies still running. */
} model_link_t;

typedef struct model_endpoint {
    cc_endpoint_t base;
    cc_endpoint_t *dma;
    int peer;
    cc_distance_t distance;
    cc_descriptor_socket_t socket;
    cc_model_nic_t *peer_nic;
} model_endpoint_t;

typedef struct entry {
    cc_transfer_t transfer; /* One segment, which names the regions as the caller knows them. */
    cc_schedule_t schedule;
    uint64_t dma_posted; /* Once it is delivered: the dma queue's count that covers it. */
} entry_t;

/* It counts segments. Those from `completed` to `posted` are in `entries`. */
typedef struct model_queue {
    cc_link_queue_t base;
    cc_list_t node;
    cc_link_queue_t *dma;
    uint64_t delivered; /* How many the dma queue has taken. */
    uint64_t booked_until;
    bool has_failed;
    bool has_dead_stream; /* The dma queue itself has failed, and will confirm nothing more. */
    entry_t entries[QUEUE_DEPTH];
} model_queue_t;

static model_link_t *link_of(const cc_endpoint_t *endpoint)
{
    return (model_link_t *)endpoint->link;
}

static entry_t *entry_at(model_queue_t *queue, uint64_t position)
{
    return &queue->entries[position % QUEUE_DEPTH];
}

static ccomm_status_t model_check_settings(const cc_settings_t *settings, const cc_logger_t *logger)
{
    (void)logger;
    return cc_network_model_parse(settings->network_model, &(cc_network_model_t){0});
}

static ccomm_status_t map_nic(int fd, cc_model_nic_t **nic)
{
    void *address = mmap(NULL, sizeof **nic, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (address == MAP_FAILED)
        return cc_fail_errno("cannot map a modelled NIC");
    *nic = address;
    return CCOMM_OK;
}

static void model_close(cc_link_t *base)
{
    model_link_t *link = (model_link_t *)base;
    if (link->dma)
        cc_dma_link.close(link->dma);
    if (link->nic)
        munmap(link->nic, sizeof *link->nic);
    if (link->nic_fd >= 0)
        close(link->nic_fd);
    free(link);
}

static ccomm_status_t model_open(const cc_link_params_t *params, cc_link_t **opened)
{
    model_link_t *link = malloc(sizeof *link);
    if (!link)
        return cc_fail_no_memory("the modelled link");
    *link = (model_link_t){.base = {&cc_model_link, -1},
                           .device = params->device,
                           .logger = params->logger,
                           .nic_fd = memfd_create("ccomm-nic", MFD_CLOEXEC)};
    cc_list_init(&link->queues);
    ccomm_status_t status = link->nic_fd >= 0 && ftruncate(link->nic_fd, sizeof *link->nic) == 0
                                ? map_nic(link->nic_fd, &link->nic)
                                : cc_fail_errno("cannot create a modelled NIC");
    if (status == CCOMM_OK)
        status = cc_network_model_parse(params->settings->network_model, &link->model);
    if (status == CCOMM_OK)
        status = cc_dma_link.open(params, &link->dma);
    if (status == CCOMM_OK)
        *opened = &link->base;
    else
        model_close(&link->base);
    return status;
}

static cc_nic_direction_t read_counts(const cc_nic_direction_t *direction)
{
    return (cc_nic_direction_t){.bytes = __atomic_load_n(&direction->bytes, __ATOMIC_RELAXED),
                                .messages =
                                    __atomic_load_n(&direction->messages, __ATOMIC_RELAXED)};
}

cc_model_nic_t cc_model_traffic(const cc_link_t *link)
{
    const cc_model_nic_t *nic = ((const model_link_t *)link)->nic;
    return (cc_model_nic_t){read_counts(&nic->sent), read_counts(&nic->received)};
}

/* Endpoints. */

static void model_endpoint_close(cc_endpoint_t *base)
{
    model_endpoint_t *endpoint = (model_endpoint_t *)base;
    if (endpoint->dma)
        cc_dma_link.endpoint_close(endpoint->dma);
    if (endpoint->peer_nic)
        munmap(endpoint->peer_nic, sizeof *endpoint->peer_nic);
    cc_descriptors_close(&endpoint->socket);
    free(endpoint);
}

static ccomm_status_t model_endpoint_open(cc_link_t *link, const cc_endpoint_params_t *params,
                                          cc_writer_t *offer, cc_endpoint_t **opened)
{
    model_endpoint_t *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return cc_fail_no_memory("a modelled endpoint");
    *endpoint = (model_endpoint_t){.base = {link}, .peer = params->peer};
    cc_write_u64(offer, cc_process_id());
    ccomm_status_t status = cc_descriptors_open(&endpoint->socket, offer);
    if (status == CCOMM_OK)
        status =
            cc_dma_link.endpoint_open(((model_link_t *)link)->dma, params, offer, &endpoint->dma);
    if (status == CCOMM_OK)
        *opened = &endpoint->base;
    else
        model_endpoint_close(&endpoint->base);
    return status;
}

static ccomm_status_t model_endpoint_connect(cc_endpoint_t *base, cc_reader_t *offer)
{
    model_endpoint_t *endpoint = (model_endpoint_t *)base;
    endpoint->distance = cc_read_u64(offer) == cc_process_id() ? CC_SAME_PROCESS : CC_SAME_HOST;
    if (!cc_descriptors_connect(&endpoint->socket, offer))
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "rank %d is on another host, and CCOMM_NETWORK_MODEL joins only the pretend "
                       "nodes of one: unset it, or run all ranks on one host",
                       endpoint->peer);
    return CCOMM_OK;
}

/* Both ends have connected by now, so they can exchange their NICs. */
static ccomm_status_t model_endpoint_test(cc_endpoint_t *base)
{
    model_endpoint_t *endpoint = (model_endpoint_t *)base;
    ccomm_status_t status = CCOMM_OK;
    if (endpoint->socket.sent == NIC_DESCRIPTOR)
        status = cc_descriptors_send(&endpoint->socket, link_of(base)->nic_fd);
    if (status != CCOMM_OK || endpoint->peer_nic)
        return status;
    int fd;
    status = cc_descriptors_take(&endpoint->socket, NIC_DESCRIPTOR, &fd);
    if (status != CCOMM_OK)
        return status;
    status = map_nic(fd, &endpoint->peer_nic);
    close(fd);
    return status;
}

/* Regions. */

/* What the link refuses goes by tcp, so without a warning its figures would pass for modelled. */
static ccomm_status_t warn_if_refused(const model_link_t *link, const cc_region_t *region,
                                      ccomm_status_t status)
{
    if (status != CCOMM_OK)
        cc_warn_once(link->logger,
                     region->on_gpu ? CC_FALLBACK_UNREGISTERED_GPU_MEMORY
                                    : CC_FALLBACK_UNREGISTERED_HOST_MEMORY,
                     "%s memory goes by tcp, where it is neither modelled nor counted: %s",
                     region->on_gpu ? "GPU" : "host", ccomm_last_error());
    return status;
}

static ccomm_status_t model_register_mr(cc_link_t *base, cc_region_t *region)
{
    model_link_t *link = (model_link_t *)base;
    return warn_if_refused(link, region,
                           region->on_gpu && link->model.lacks_gpudirect
                               ? cc_fail(CCOMM_ERR_UNSUPPORTED, "the modelled NIC has no GPUDirect")
                               : cc_buffer_check_for_proxy(region->buffer));
}

static ccomm_status_t model_export_mr(cc_endpoint_t *base, cc_region_t *region, cc_writer_t *writer)
{
    model_endpoint_t *endpoint = (model_endpoint_t *)base;
    cc_writer_t export = {0};
    ccomm_status_t status = cc_buffer_export(region->buffer, endpoint->distance, &export);
    cc_write_u64(writer, (uint64_t)(region->address - region->buffer->address));
    cc_write_u64(writer, endpoint->socket.sent);
    cc_write_u32(writer, (uint32_t)export.fd_count);
    cc_write_bytes(writer, export.data, export.bytes);
    for (size_t i = 0; i < export.fd_count && status == CCOMM_OK; i++)
        status = cc_descriptors_send(&endpoint->socket, export.fds[i]);
    cc_writer_free(&export);
    return warn_if_refused(link_of(base), region, status);
}

static ccomm_status_t fail_malformed(const model_endpoint_t *endpoint)
{
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "rank %d described a region wrongly: run one version of ccomm on all ranks",
                   endpoint->peer);
}

/* Joins an export to its descriptors again, and maps it. */
static ccomm_status_t import_buffer(model_endpoint_t *endpoint, cc_reader_t *reader,
                                    cc_buffer_t **buffer)
{
    uint64_t first = cc_read_u64(reader);
    uint32_t count = cc_read_u32(reader);
    cc_writer_t export = {0};
    cc_write_bytes(&export, reader->data, reader->bytes);
    ccomm_status_t status = CCOMM_OK;
    for (uint32_t i = 0; i < count && status == CCOMM_OK; i++) {
        int fd;
        status = cc_descriptors_take(&endpoint->socket, first + i, &fd);
        if (status != CCOMM_OK)
            break;
        cc_write_fd(&export, fd);
        close(fd);
    }
    cc_reader_t joined = cc_reader_of(&export);
    if (status == CCOMM_OK && export.failed)
        status = cc_fail(CCOMM_ERR_NO_MEMORY, "out of memory or descriptors (raise `ulimit -n`)");
    if (status == CCOMM_OK)
        status = cc_buffer_import(link_of(&endpoint->base)->device, &joined, buffer);
    cc_writer_free(&export);
    return status == CCOMM_PENDING ? fail_malformed(endpoint) : status;
}

static ccomm_status_t map_region(model_endpoint_t *endpoint, cc_reader_t *reader,
                                 cc_region_t *mapped)
{
    uint64_t offset = cc_read_u64(reader);
    cc_buffer_t *buffer = NULL;
    ccomm_status_t status = import_buffer(endpoint, reader, &buffer);
    if (status != CCOMM_OK)
        return status;
    status = offset > buffer->bytes || mapped->bytes > buffer->bytes - offset
                 ? fail_malformed(endpoint)
                 : cc_buffer_check_for_proxy(buffer);
    if (status != CCOMM_OK) {
        cc_buffer_release(buffer);
        return status;
    }
    mapped->buffer = buffer;
    mapped->address = buffer->address + offset;
    mapped->host = buffer->host ? buffer->host + offset : NULL;
    mapped->on_gpu = !buffer->host;
    return CCOMM_OK;
}

static ccomm_status_t model_import_mr(cc_endpoint_t *base, cc_region_t *region, cc_reader_t *reader)
{
    cc_region_t *mapped = malloc(sizeof *mapped);
    if (!mapped)
        return cc_fail_no_memory("a memory region");
    *mapped = (cc_region_t){.bytes = region->bytes, .key = region->key};
    ccomm_status_t status = map_region((model_endpoint_t *)base, reader, mapped);
    if (status == CCOMM_OK)
        region->link_data[CCOMM_LINK_MODELLED] = mapped;
    else
        free(mapped);
    return status == CCOMM_ERR_UNSUPPORTED ? warn_if_refused(link_of(base), region, status)
                                           : status;
}

static bool names_region(model_queue_t *queue, const cc_region_t *region)
{
    for (uint64_t at = queue->base.completed; at < queue->base.posted; at++) {
        const cc_transfer_t *transfer = &entry_at(queue, at)->transfer;
        if (transfer->remote == region || transfer->local == region)
            return true;
    }
    return false;
}

/*
 * The proxy never polls a failed queue again, so this asks once for all that it has begun. A stream
 * that refuses will confirm nothing.
 */
static void fail_queue(model_queue_t *queue)
{
    queue->has_failed = true;
    queue->dma->wanted = queue->dma->posted;
    queue->has_dead_stream = cc_dma_link.poll(queue->dma) != CCOMM_OK;
}

/* With nothing wanted, a poll only reads the stream's answer, and so suits any thread. */
static bool is_copying(model_queue_t *failed)
{
    uint64_t wanted = failed->dma->wanted;
    failed->dma->wanted = 0;
    cc_dma_link.poll(failed->dma);
    failed->dma->wanted = wanted;
    return !failed->has_dead_stream && failed->dma->completed != failed->dma->posted;
}

/* A queue that has failed delivers nothing more, so only the copies that it began can matter. */
static cc_usage_t model_deregister_mr(cc_link_t *base, cc_region_t *region, bool force)
{
    model_link_t *link = (model_link_t *)base;
    cc_usage_t usage = CC_IDLE;
    CC_LIST_EACH (node, &link->queues) {
        model_queue_t *queue = CC_CONTAINER(node, model_queue_t, node);
        if ((queue->has_failed && !is_copying(queue)) || !names_region(queue, region))
            continue;
        usage = CC_TRANSFERS_PENDING;
        queue->base.wanted = queue->base.posted;
        queue->has_failed |= force;
    }
    cc_region_t *mapped = region->link_data[CCOMM_LINK_MODELLED];
    if (mapped && (usage == CC_IDLE || force)) {
        cc_buffer_end(mapped->buffer, usage | link->usage);
        free(mapped);
        region->link_data[CCOMM_LINK_MODELLED] = NULL;
    }
    return usage;
}

/* Queues. */

static ccomm_status_t model_queue_open(cc_endpoint_t *base, const cc_link_queue_params_t *params,
                                       cc_writer_t *offer, cc_link_queue_t **opened)
{
    model_queue_t *queue = calloc(1, sizeof *queue);
    if (!queue)
        return cc_fail_no_memory("a modelled queue");
    cc_link_queue_params_t for_dma = *params;
    if (params->first_of_set)
        for_dma.first_of_set = ((model_queue_t *)params->first_of_set)->dma;
    ccomm_status_t status =
        cc_dma_link.queue_open(((model_endpoint_t *)base)->dma, &for_dma, offer, &queue->dma);
    if (status != CCOMM_OK) {
        free(queue);
        return status;
    }
    queue->base.endpoint = base;
    cc_list_append(&link_of(base)->queues, &queue->node);
    *opened = &queue->base;
    return CCOMM_OK;
}

static cc_usage_t model_queue_close(cc_link_queue_t *base)
{
    model_queue_t *queue = (model_queue_t *)base;
    cc_usage_t usage = cc_dma_link.queue_close(queue->dma);
    link_of(base->endpoint)->usage |= usage;
    cc_list_remove(&queue->node);
    free(queue);
    return usage;
}

static void skip_bytes(cc_transfer_t *transfer, uint64_t bytes)
{
    transfer->remote_offset += bytes;
    transfer->local_offset += bytes;
    transfer->bytes -= bytes;
}

static ccomm_status_t model_post(cc_link_queue_t *base, const cc_transfer_t *transfers,
                                 size_t count, cc_accepted_t *accepted)
{
    model_queue_t *queue = (model_queue_t *)base;
    model_endpoint_t *endpoint = (model_endpoint_t *)base->endpoint;
    model_link_t *link = link_of(base->endpoint);
    uint64_t longest = cc_network_segment_bytes(link->model);
    uint64_t now = cc_now();
    while (accepted->transfers < count && base->posted - base->completed < QUEUE_DEPTH &&
           queue->booked_until <= now + BOOKING_HORIZON) {
        entry_t *entry = entry_at(queue, base->posted++);
        cc_transfer_t *transfer = &entry->transfer;
        *transfer = transfers[accepted->transfers];
        skip_bytes(transfer, accepted->bytes_of_next);
        bool is_last = transfer->bytes <= longest;
        transfer->bytes = is_last ? transfer->bytes : longest;
        accepted->transfers += is_last;
        accepted->bytes_of_next = is_last ? 0 : accepted->bytes_of_next + longest;

        cc_segment_t segment = {transfer->bytes, transfer->operation == CC_GET, is_last};
        entry->schedule =
            cc_network_schedule(link->model, link->nic, endpoint->peer_nic, segment, now);
        queue->booked_until = entry->schedule.transmitted;
    }
    /* A queue's room comes back only as its segments complete. */
    if (base->posted - base->completed > QUEUE_DEPTH / 2 && base->wanted <= base->completed)
        base->wanted = base->posted;
    return CCOMM_OK;
}

/* Gives the dma queue the segments that have arrived, strictly in their order. */
static ccomm_status_t deliver(model_queue_t *queue, uint64_t now)
{
    cc_transfer_t due[QUEUE_DEPTH];
    size_t count = 0;
    for (uint64_t at = queue->delivered;
         at < queue->base.posted && entry_at(queue, at)->schedule.arrives <= now; at++) {
        cc_transfer_t transfer = entry_at(queue, at)->transfer;
        ccomm_status_t revoked =
            (ccomm_status_t)__atomic_load_n(&transfer.remote->revoked, __ATOMIC_RELAXED);
        if (revoked != CCOMM_OK && count > 0)
            break;
        if (revoked != CCOMM_OK)
            return cc_fail(revoked,
                           "rank %d closed its region or left while a transfer was on its way: "
                           "keep a region open until its importers have flushed",
                           ((model_endpoint_t *)queue->base.endpoint)->peer);
        transfer.remote = transfer.remote->link_data[CCOMM_LINK_MODELLED];
        due[count++] = transfer;
    }
    if (count == 0)
        return CCOMM_OK;
    cc_accepted_t accepted = {0};
    ccomm_status_t status = cc_dma_link.post(queue->dma, due, count, &accepted);
    for (size_t i = 0; i < accepted.transfers; i++)
        entry_at(queue, queue->delivered++)->dma_posted = queue->dma->posted;
    if (accepted.bytes_of_next > 0)
        skip_bytes(&entry_at(queue, queue->delivered)->transfer, accepted.bytes_of_next);
    return status;
}

static ccomm_status_t model_poll(cc_link_queue_t *base)
{
    model_queue_t *queue = (model_queue_t *)base;
    cc_link_queue_t *dma = queue->dma;
    uint64_t now = cc_now();
    ccomm_status_t status =
        queue->has_failed
            ? cc_fail(CCOMM_ERR_INVALID, "a region was closed while a transfer on it was on its "
                                         "way: flush before you close")
            : deliver(queue, now);
    /* Asking costs a GPU's stream a store, so there is one question at a time. */
    if (base->wanted > base->completed && dma->wanted <= dma->completed)
        dma->wanted = dma->posted;
    if (status == CCOMM_OK && dma->completed != dma->posted)
        status = cc_dma_link.poll(dma);
    while (base->completed < queue->delivered) {
        const entry_t *entry = entry_at(queue, base->completed);
        if (entry->schedule.completes > now || entry->dma_posted > dma->completed)
            break;
        base->completed++;
    }
    if (status != CCOMM_OK)
        fail_queue(queue);
    return status;
}

const cc_link_ops_t cc_model_link = {
    .id = CCOMM_LINK_MODELLED,
    .capabilities = CC_LINK_CALLS_DRIVER,
    .check_settings = model_check_settings,
    .open = model_open,
    .close = model_close,
    .register_mr = model_register_mr,
    .deregister_mr = model_deregister_mr,
    .endpoint_open = model_endpoint_open,
    .endpoint_connect = model_endpoint_connect,
    .endpoint_test = model_endpoint_test,
    .endpoint_close = model_endpoint_close,
    .export_mr = model_export_mr,
    .import_mr = model_import_mr,
    .queue_open = model_queue_open,
    .queue_close = model_queue_close,
    .post = model_post,
    .poll = model_poll,
};
