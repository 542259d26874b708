/*
 * The verbs link. In order, this file registers memory, gives queues their queue pairs, turns
 * transfers into work requests, and opens the link and its endpoints.
 *
 * Any failed request ends a queue pair, and only destroying one abandons its work. So queues share
 * a queue pair only within their set of ports, which closes as one.
 *
 * A queue pair keeps writes in order as far as the peer's NIC. That leaves two things to do before
 * a value, such as a signal: wait for earlier reads, and flush earlier writes that the peer's PCIe
 * or GPU could let the value overtake. Under adaptive routing even the NIC places writes as they
 * come, so there a value is not posted until all before it has completed.
 */
#include "links/verbs/verbs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "links/verbs/gpudirect.h"
#include "links/verbs/qp.h"

enum {
    FLUSH_BUFFER_BYTES = 4096, /* A packet of the largest MTU. */
    PROBE_DEPTH = 1,
};

_Static_assert((int)CC_GPUDIRECT_TEST_BYTES <= FLUSH_BUFFER_BYTES,
               "the test writes a flush buffer");

/*
 * Each endpoint is probed with one write. The NIC's retries end a probe sooner than this, unless
 * CCOMM_VERBS_ACK_TIMEOUT is high.
 */
#define PROBE_TIMEOUT (10 * CC_SECOND)

/*
 * A memory region as a NIC names it. The keys are lkeys for this context's memory, and rkeys for a
 * peer's.
 */
typedef struct cc_verbs_mr {
    uint64_t address;
    uint32_t ordered_key; /* This key never has relaxed PCIe ordering. */
    uint32_t bulk_key;    /* This one may, and serves plain puts. */
    bool holds_signals;
    struct ibv_mr *ordered; /* Null for a peer's memory. */
    struct ibv_mr *relaxed; /* Null without CCOMM_VERBS_RELAXED_ORDERING. */
} cc_verbs_mr_t;

/*
 * PCIe keeps a NIC's writes in order only if they take the same path. The value of
 * cc_region_t.on_gpu gives a region's path.
 */
typedef enum cc_path {
    CC_PATH_HOST,
    CC_PATH_GPU,
    CC_PATHS,
} cc_path_t;

/*
 * Memory at the end of a path, whose contents never matter. An RDMA read of it pushes earlier
 * writes down that path. A read of the written region itself would not do, as its owner may have
 * closed it by then.
 */
typedef struct cc_flush_buffer {
    cc_buffer_t *buffer;
    cc_verbs_mr_t memory;
} cc_flush_buffer_t;

typedef struct cc_verbs_link {
    cc_link_t base;
    const cc_link_params_t *params;
    cc_nic_t nic; /* Opened with the first endpoint, when the rank is known. */
    cc_flush_buffer_t flush_buffers[CC_PATHS];
    /* Any thread may register a region, so this guards the test, and its making of a flush buffer.
     */
    pthread_mutex_t gpudirect_lock;
    bool gpudirect_tested;
    cc_failure_t gpudirect_failure;
} cc_verbs_link_t;

typedef struct cc_verbs_endpoint {
    cc_endpoint_t base;
    int peer;
    uint32_t largest_message;              /* A multiple of 8. */
    bool fabric_reorders;                  /* A write can overtake another on the way. */
    bool peer_orders[CC_PATHS];            /* Writes on the path become visible in order. */
    cc_verbs_mr_t flush_buffers[CC_PATHS]; /* The peer's, for each path. */
    cc_nic_address_t address;              /* The address of the peer's NIC. */
    cc_qp_t *probe;
    uint64_t probe_deadline; /* 0 until the probe is posted. */
    uint64_t probes_completed;
    cc_list_t closed_qps; /* The queue pairs of closed queues, oldest first. */
    size_t closed_qp_count;
} cc_verbs_endpoint_t;

/* This queue's counts are of work requests. */
typedef struct cc_verbs_queue {
    cc_link_queue_t base;
    cc_qp_t *qp;
    struct cc_verbs_queue *first_of_set; /* Valid only until the queue has connected. */
    uint64_t last_read;                  /* The value of `posted` just after the last RDMA read. */
    uint64_t last_fence;                 /* The value of `last_read` at the last fence. */
    uint64_t reported;                   /* The value of `completed` at the last poll. */
    /*
     * What was written on each path since its last flush: 0 for nothing, the address of the only
     * word, or MANY_WORDS.
     */
    uint64_t unflushed[CC_PATHS];
} cc_verbs_queue_t;

static inline cc_verbs_link_t *cc_verbs_link_of(const cc_verbs_endpoint_t *endpoint)
{
    return (cc_verbs_link_t *)endpoint->base.link;
}

#define cc_verbs_fail_malformed(endpoint)                                                     \
    cc_fail(CCOMM_ERR_MISMATCH,                                                               \
            "rank %d's RDMA offer is malformed: run the same version of ccomm on every rank", \
            (endpoint)->peer)

enum {
    ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ
};

typedef ccomm_status_t register_fn(const cc_nic_t *nic, const cc_region_t *region, int access,
                                   struct ibv_mr **mr);

static ccomm_status_t register_host(const cc_nic_t *nic, const cc_region_t *region, int access,
                                    struct ibv_mr **mr)
{
    *mr = cc_verbs.reg_mr(nic->pd, region->host, region->bytes, (uintptr_t)region->host,
                          (unsigned)access);
    return *mr ? CCOMM_OK
               : cc_verbs_fail_pinning(nic->address.name, "register host memory", region->bytes);
}

static ccomm_status_t register_dmabuf(const cc_nic_t *nic, const cc_region_t *region, int access,
                                      struct ibv_mr **mr)
{
    if (!cc_verbs.reg_dmabuf_mr)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "it needs rdma-core 34 or later");
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t offset = (uintptr_t)region->address % page;
    size_t bytes = (offset + region->bytes + page - 1) / page * page;
    int fd;
    ccomm_status_t status =
        cc_buffer_export_dmabuf(region->buffer, region->address - offset, bytes, &fd);
    if (status != CCOMM_OK)
        return status;
    /* The descriptor covers whole pages, but the keys give access to the region alone. */
    *mr = cc_verbs.reg_dmabuf_mr(nic->pd, offset, region->bytes, (uintptr_t)region->address, fd,
                                 access);
    if (!*mr)
        status = cc_fail_errno("the NIC's driver refuses it, as all do before Linux 5.12");
    close(fd);
    return status;
}

static ccomm_status_t register_peermem(const cc_nic_t *nic, const cc_region_t *region, int access,
                                       struct ibv_mr **mr)
{
    ccomm_status_t status = cc_buffer_prepare_peermem(region->buffer);
    if (status != CCOMM_OK)
        return status;
    *mr = cc_verbs.reg_mr(nic->pd, region->address, region->bytes, (uintptr_t)region->address,
                          (unsigned)access);
    return *mr ? CCOMM_OK
               : cc_fail_errno("registering fails, as without `modprobe nvidia-peermem`");
}

static ccomm_status_t register_gpu(const cc_nic_t *nic, const cc_region_t *region, int access,
                                   struct ibv_mr **mr)
{
    if (!nic->settings->verbs_gpudirect)
        return cc_fail(
            CCOMM_ERR_UNSUPPORTED,
            "CCOMM_VERBS_GPUDIRECT keeps the NIC from GPU memory: unset it, or use host memory");
    if (register_dmabuf(nic, region, access, mr) == CCOMM_OK)
        return CCOMM_OK;
    char why_no_dmabuf[CC_MESSAGE_BYTES];
    snprintf(why_no_dmabuf, sizeof why_no_dmabuf, "%s", ccomm_last_error());
    if (register_peermem(nic, region, access, mr) == CCOMM_OK)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_UNSUPPORTED,
                   "%s cannot reach this GPU memory by dma-buf (%s) or by peermem (%s); host "
                   "memory needs neither",
                   nic->context->device->name, why_no_dmabuf, ccomm_last_error());
}

static ccomm_status_t mr_register(const cc_nic_t *nic, const cc_region_t *region,
                                  cc_verbs_mr_t *memory)
{
    register_fn *register_with = region->on_gpu ? register_gpu : register_host;
    struct ibv_mr *ordered;
    ccomm_status_t status = register_with(nic, region, ACCESS, &ordered);
    if (status != CCOMM_OK)
        return status;

    /*
     * Any word of a user's region can be a flag, so relaxed ordering needs a second registration.
     */
    struct ibv_mr *relaxed = NULL;
    if (nic->settings->verbs_relaxed_ordering && !region->holds_signals &&
        register_with(nic, region, ACCESS | IBV_ACCESS_RELAXED_ORDERING, &relaxed) != CCOMM_OK)
        cc_warn_once(
            nic->logger, CC_FALLBACK_STRICT_ORDERING,
            "puts do without CCOMM_VERBS_RELAXED_ORDERING, which registers a region twice: "
            "%s",
            ccomm_last_error());
    *memory = (cc_verbs_mr_t){
        .address = (uintptr_t)(region->on_gpu ? region->address : region->host),
        .ordered_key = ordered->lkey,
        .bulk_key = (relaxed ? relaxed : ordered)->lkey,
        .holds_signals = region->holds_signals,
        .ordered = ordered,
        .relaxed = relaxed,
    };
    return CCOMM_OK;
}

/* Once this returns, the NIC no longer touches the memory. */
static void mr_deregister(cc_verbs_mr_t *memory)
{
    if (memory->relaxed)
        cc_verbs.dereg_mr(memory->relaxed);
    if (memory->ordered)
        cc_verbs.dereg_mr(memory->ordered);
    *memory = (cc_verbs_mr_t){0};
}

static void write_mr(cc_writer_t *writer, const cc_verbs_mr_t *memory)
{
    cc_write_u64(writer, memory->address);
    cc_write_u32(writer, memory->ordered->rkey);
    cc_write_u32(writer, (memory->relaxed ? memory->relaxed : memory->ordered)->rkey);
    cc_write_u32(writer, memory->holds_signals);
}

static cc_verbs_mr_t read_mr(cc_reader_t *reader)
{
    cc_verbs_mr_t memory = {.address = cc_read_u64(reader)};
    memory.ordered_key = cc_read_u32(reader);
    memory.bulk_key = cc_read_u32(reader);
    memory.holds_signals = cc_read_u32(reader) != 0;
    return memory;
}

enum {
    MOST_CLOSED_QPS = 8
};

static void use_qp(cc_verbs_queue_t *queue, cc_qp_t *qp)
{
    queue->qp = qp;
    qp->users++;
}

static ccomm_status_t verbs_queue_open(cc_endpoint_t *base, const cc_link_queue_params_t *params,
                                       cc_writer_t *offer, cc_link_queue_t **opened)
{
    cc_nic_t *nic = &((cc_verbs_link_t *)base->link)->nic;
    cc_verbs_queue_t *queue = calloc(1, sizeof *queue);
    if (!queue)
        return cc_fail_no_memory("a verbs queue");
    queue->base.endpoint = base;
    queue->first_of_set = (cc_verbs_queue_t *)params->first_of_set;

    bool shares = queue->first_of_set && !params->own_queue;
    cc_qp_t *qp = shares ? queue->first_of_set->qp : NULL;
    ccomm_status_t status =
        shares ? CCOMM_OK : cc_qp_create(nic, (uint32_t)nic->settings->verbs_queue_depth, &qp);
    if (status != CCOMM_OK) {
        free(queue);
        return status;
    }
    use_qp(queue, qp);
    cc_write_qp_address(offer, shares ? (cc_qp_address_t){0} : qp->address);
    *opened = &queue->base;
    return CCOMM_OK;
}

static ccomm_status_t verbs_queue_connect(cc_link_queue_t *base, cc_reader_t *offer)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base->endpoint;
    cc_qp_t *common = queue->first_of_set ? queue->first_of_set->qp : NULL;
    cc_qp_address_t theirs = cc_read_qp_address(offer);
    if (offer->failed || (theirs.qpn == 0 && !common))
        return cc_verbs_fail_malformed(endpoint);
    if (queue->qp == common)
        return CCOMM_OK;
    if (theirs.qpn != 0)
        return cc_qp_connect(queue->qp, &endpoint->address, theirs);

    cc_warn_once(cc_verbs_link_of(endpoint)->params->logger, CC_FALLBACK_SHARED_QUEUE,
                 "ports to rank %d share a queue pair, since that rank does not ask for own_queue: "
                 "set it at both ends",
                 endpoint->peer);
    cc_qp_destroy(queue->qp);
    use_qp(queue, common);
    return CCOMM_OK;
}

static void limit_closed_qps(cc_verbs_endpoint_t *endpoint, size_t most)
{
    for (; endpoint->closed_qp_count > most; endpoint->closed_qp_count--)
        cc_qp_destroy(CC_CONTAINER(cc_list_take(&endpoint->closed_qps), cc_qp_t, node));
}

/*
 * An idle queue pair is kept for a while, so that the peer's last credits can still land, and do
 * not run out of retries.
 */
static void defer_destroy_qp(cc_verbs_endpoint_t *endpoint, cc_qp_t *qp)
{
    if (!qp->peer || qp->failure || qp->room != qp->depth) {
        cc_qp_destroy(qp);
        return;
    }
    cc_list_append(&endpoint->closed_qps, &qp->node);
    endpoint->closed_qp_count++;
    limit_closed_qps(endpoint, MOST_CLOSED_QPS);
}

static cc_usage_t verbs_queue_close(cc_link_queue_t *base)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    cc_qp_disown(queue->qp, &base->completed);
    if (--queue->qp->users == 0)
        defer_destroy_qp((cc_verbs_endpoint_t *)base->endpoint, queue->qp);
    free(queue);
    return CC_IDLE;
}

enum {
    LONGEST_CHAIN = 32,
    /* The most flushes that a chain's last transfer can bring with it. */
    MOST_FLUSHES = CC_PATHS + 1,
};

#define MANY_WORDS UINT64_MAX

/* A chain of work requests that is being built. */
typedef struct chain_builder {
    cc_verbs_queue_t *queue;
    const cc_verbs_endpoint_t *endpoint;
    uint32_t length;
    struct ibv_sge last_gpu_get; /* The target of its last get into GPU memory, or empty. */
    struct ibv_send_wr requests[LONGEST_CHAIN + MOST_FLUSHES];
    struct ibv_sge sges[LONGEST_CHAIN + MOST_FLUSHES];
} chain_builder_t;

static const cc_verbs_mr_t *mr_of(const cc_region_t *region)
{
    return region->link_data[CCOMM_LINK_VERBS];
}

/* Sets only the fields that a read or write on a reliable connection uses. */
static inline struct ibv_send_wr *add_request(chain_builder_t *chain, enum ibv_wr_opcode opcode,
                                              struct ibv_sge local, uint64_t address, uint32_t key)
{
    struct ibv_send_wr *request = &chain->requests[chain->length];
    chain->sges[chain->length] = local;
    request->wr_id = CC_NAMES_USER_MEMORY;
    request->sg_list = &chain->sges[chain->length++];
    request->num_sge = 1;
    request->opcode = opcode;
    request->send_flags = 0;
    request->imm_data = 0;
    request->wr.rdma.remote_addr = address;
    request->wr.rdma.rkey = key;
    if (opcode == IBV_WR_RDMA_READ)
        chain->queue->last_read = chain->queue->base.posted + chain->length;
    return request;
}

static void add_flushing_read(chain_builder_t *chain, cc_path_t path)
{
    const cc_verbs_mr_t *sink =
        &cc_verbs_link_of(chain->endpoint)->flush_buffers[CC_PATH_HOST].memory;
    const cc_verbs_mr_t *source = &chain->endpoint->flush_buffers[path];
    struct ibv_sge local = {sink->address, sizeof(uint64_t), sink->ordered_key};
    add_request(chain, IBV_WR_RDMA_READ, local, source->address, source->ordered_key)->wr_id =
        CC_NAMES_CHANNEL_MEMORY;
    chain->queue->unflushed[path] = 0;
}

/*
 * A completion is written to host memory, so it could overtake the data that gets bring to the GPU.
 * This sends one byte of that data back. For that the NIC has to read the GPU, which pushes all its
 * earlier writes there.
 */
static void add_flushing_write(chain_builder_t *chain)
{
    const cc_verbs_mr_t *sink = &chain->endpoint->flush_buffers[CC_PATH_HOST];
    struct ibv_sge local = {chain->last_gpu_get.addr, 1, chain->last_gpu_get.lkey};
    struct ibv_send_wr *request =
        add_request(chain, IBV_WR_RDMA_WRITE, local, sink->address, sink->ordered_key);
    request->wr_id = CC_NAMES_CHANNEL_MEMORY;
    request->send_flags = IBV_SEND_FENCE;
}

static void add_value(chain_builder_t *chain, const cc_transfer_t *transfer)
{
    cc_verbs_queue_t *queue = chain->queue;
    const cc_verbs_mr_t *remote = mr_of(transfer->remote);
    uint64_t address = remote->address + transfer->remote_offset;
    cc_path_t path = transfer->remote->on_gpu ? CC_PATH_GPU : CC_PATH_HOST;
    cc_path_t other = transfer->remote->on_gpu ? CC_PATH_HOST : CC_PATH_GPU;
    if (queue->unflushed[other])
        add_flushing_read(chain, other);
    if (!chain->endpoint->peer_orders[path] && queue->unflushed[path] &&
        queue->unflushed[path] != address)
        add_flushing_read(chain, path);
    bool alone = !queue->unflushed[path] || queue->unflushed[path] == address;
    queue->unflushed[path] = alone ? address : MANY_WORDS;

    struct ibv_sge local = {(uintptr_t)&transfer->value, sizeof transfer->value, 0};
    struct ibv_send_wr *request =
        add_request(chain, IBV_WR_RDMA_WRITE, local, address, remote->ordered_key);
    request->wr_id = remote->holds_signals ? CC_NAMES_CHANNEL_MEMORY : CC_NAMES_USER_MEMORY;
    request->send_flags = IBV_SEND_INLINE;
    if (queue->last_read > queue->last_fence) {
        request->send_flags |= IBV_SEND_FENCE;
        queue->last_fence = queue->last_read;
    }
}

static void add_copy(chain_builder_t *chain, const cc_transfer_t *transfer, uint64_t from,
                     uint32_t bytes)
{
    cc_verbs_queue_t *queue = chain->queue;
    const cc_verbs_mr_t *remote = mr_of(transfer->remote);
    const cc_verbs_mr_t *own = mr_of(transfer->local);
    uint64_t address = remote->address + transfer->remote_offset + from;
    struct ibv_sge local = {own->address + transfer->local_offset + from, bytes, own->bulk_key};
    if (transfer->operation == CC_GET) {
        local.lkey = own->ordered_key;
        if (transfer->local->on_gpu)
            chain->last_gpu_get = local;
        add_request(chain, IBV_WR_RDMA_READ, local, address, remote->ordered_key);
        return;
    }

    bool packets = transfer->operation == CC_PACKETS;
    struct ibv_send_wr *request = add_request(chain, IBV_WR_RDMA_WRITE, local, address,
                                              packets ? remote->ordered_key : remote->bulk_key);
    request->wr_id = packets ? CC_NAMES_CHANNEL_MEMORY : CC_NAMES_USER_MEMORY;
    /* Inline data is copied at posting, which would be too early if a read has yet to bring it. */
    if (bytes <= queue->qp->inline_bytes && !transfer->local->on_gpu &&
        queue->last_read <= queue->base.completed)
        request->send_flags = IBV_SEND_INLINE;
    queue->unflushed[transfer->remote->on_gpu] = MANY_WORDS;
}

static bool must_hold_value(const chain_builder_t *chain)
{
    const cc_link_queue_t *queue = &chain->queue->base;
    return chain->endpoint->fabric_reorders &&
           (chain->length > 0 || queue->completed != queue->posted);
}

/* Adds up to `length` requests to the chain, and any flushes that they need on top of those. */
static void fill(chain_builder_t *chain, uint32_t length, const cc_transfer_t *transfers,
                 size_t count, cc_accepted_t *accepted)
{
    uint32_t largest = chain->endpoint->largest_message;
    size_t next = accepted->transfers;
    uint64_t taken = accepted->bytes_of_next;
    while (next < count && chain->length < length) {
        const cc_transfer_t *transfer = &transfers[next];
        if (transfer->operation == CC_VALUE) {
            if (must_hold_value(chain))
                break;
            add_value(chain, transfer);
            next++;
            continue;
        }
        uint64_t left = transfer->bytes - taken;
        add_copy(chain, transfer, taken, left < largest ? (uint32_t)left : largest);
        next += left <= largest;
        taken = left <= largest ? 0 : taken + largest;
    }
    if (chain->last_gpu_get.length)
        add_flushing_write(chain);
    *accepted = (cc_accepted_t){next, taken};
}

/*
 * A queue that shares its queue pair holds no more of it than it leaves free, so that no queue
 * starves another.
 */
static uint32_t available_requests(const cc_verbs_queue_t *queue)
{
    const cc_qp_t *qp = queue->qp;
    if (qp->room <= MOST_FLUSHES)
        return 0;
    uint32_t room = qp->room - MOST_FLUSHES;
    uint64_t held = queue->base.posted - queue->base.completed;
    if (qp->users > 1)
        room = room > held ? (room - (uint32_t)held + 1) / 2 : 0;
    return room < LONGEST_CHAIN ? room : LONGEST_CHAIN;
}

static ccomm_status_t verbs_post(cc_link_queue_t *base, const cc_transfer_t *transfers,
                                 size_t count, cc_accepted_t *accepted)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    if (queue->qp->failure)
        return cc_qp_explain(queue->qp);
    chain_builder_t chain;
    chain.queue = queue;
    chain.endpoint = (const cc_verbs_endpoint_t *)base->endpoint;
    for (uint32_t length;
         accepted->transfers < count && (length = available_requests(queue)) > 0;) {
        chain.length = chain.last_gpu_get.length = 0;
        fill(&chain, length, transfers, count, accepted);
        if (chain.length == 0)
            break;
        ccomm_status_t status =
            cc_qp_post(queue->qp, chain.requests, chain.length, &base->completed);
        if (status != CCOMM_OK)
            return status;
        base->posted += chain.length;
    }
    return CCOMM_OK;
}

static ccomm_status_t verbs_poll(cc_link_queue_t *base)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    cc_qp_poll(queue->qp);
    /* Work that finished before a failure is reported first, so that a flush of it succeeds. */
    bool advanced = queue->reported != base->completed;
    queue->reported = base->completed;
    return queue->qp->failure && !advanced ? cc_qp_explain(queue->qp) : CCOMM_OK;
}

static ccomm_status_t verbs_open(const cc_link_params_t *params, cc_link_t **opened)
{
    ccomm_status_t status = cc_verbs_load();
    if (status != CCOMM_OK)
        return status;
    cc_verbs_link_t *link = calloc(1, sizeof *link);
    if (!link)
        return cc_fail_no_memory("the verbs link");
    link->base = (cc_link_t){.ops = &cc_verbs_link, .wake_fd = -1};
    link->params = params;
    pthread_mutex_init(&link->gpudirect_lock, NULL);
    *opened = &link->base;
    return CCOMM_OK;
}

static void verbs_close(cc_link_t *base)
{
    cc_verbs_link_t *link = (cc_verbs_link_t *)base;
    for (int path = 0; path < CC_PATHS; path++) {
        mr_deregister(&link->flush_buffers[path].memory);
        cc_buffer_release(link->flush_buffers[path].buffer);
    }
    cc_nic_close(&link->nic);
    pthread_mutex_destroy(&link->gpudirect_lock);
    free(link);
}

static ccomm_status_t need_flush_buffer(cc_verbs_link_t *link, cc_path_t path)
{
    cc_flush_buffer_t *flush = &link->flush_buffers[path];
    ccomm_memory_kind_t kind = path == CC_PATH_GPU ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST;
    ccomm_status_t status = CCOMM_OK;
    if (!flush->buffer)
        status = cc_buffer_alloc_unzeroed(link->params->device, FLUSH_BUFFER_BYTES, kind,
                                          &flush->buffer);
    if (status != CCOMM_OK || flush->memory.ordered)
        return status;
    cc_region_t region = {
        .buffer = flush->buffer,
        .address = flush->buffer->address,
        .host = flush->buffer->host,
        .bytes = FLUSH_BUFFER_BYTES,
        .on_gpu = path == CC_PATH_GPU,
        .holds_signals = true,
    };
    return mr_register(&link->nic, &region, &flush->memory);
}

/*
 * Runs the test once, on the GPU's flush buffer, and then repeats its verdict. A failure to make
 * that buffer is no verdict, since memory may be free later.
 */
static ccomm_status_t check_gpudirect(cc_verbs_link_t *link)
{
    const cc_verbs_mr_t *target = &link->flush_buffers[CC_PATH_GPU].memory;
    cc_failure_t *failure = &link->gpudirect_failure;
    pthread_mutex_lock(&link->gpudirect_lock);
    ccomm_status_t status = need_flush_buffer(link, CC_PATH_GPU);
    if (status == CCOMM_OK && !link->gpudirect_tested) {
        link->gpudirect_tested = true;
        cc_failure_keep(failure,
                        cc_gpudirect_test(&link->nic, target->address, target->ordered->rkey));
    }
    if (failure->status != CCOMM_OK)
        status = cc_failure_raise(failure);
    pthread_mutex_unlock(&link->gpudirect_lock);
    return status;
}

/* Registration comes first, so that a machine without GPUDirect spends no GPU memory on the test.
 */
static ccomm_status_t register_and_check(cc_verbs_link_t *link, const cc_region_t *region,
                                         cc_verbs_mr_t *memory)
{
    ccomm_status_t status = mr_register(&link->nic, region, memory);
    if (status != CCOMM_OK || !region->on_gpu)
        return status;
    status = check_gpudirect(link);
    if (status != CCOMM_OK)
        mr_deregister(memory);
    return status;
}

/* Takes over the memory, also when it fails. */
static ccomm_status_t attach(cc_region_t *region, cc_verbs_mr_t *memory)
{
    cc_verbs_mr_t *kept = malloc(sizeof *kept);
    if (!kept) {
        mr_deregister(memory);
        return cc_fail_no_memory("a region's RDMA keys");
    }
    *kept = *memory;
    region->link_data[CCOMM_LINK_VERBS] = kept;
    return CCOMM_OK;
}

static ccomm_status_t verbs_register_mr(cc_link_t *base, cc_region_t *region)
{
    cc_verbs_mr_t memory;
    ccomm_status_t status = register_and_check((cc_verbs_link_t *)base, region, &memory);
    return status == CCOMM_OK ? attach(region, &memory) : status;
}

static cc_usage_t verbs_deregister_mr(cc_link_t *link, cc_region_t *region, bool force)
{
    (void)link;
    (void)force;
    cc_verbs_mr_t *memory = region->link_data[CCOMM_LINK_VERBS];
    if (memory)
        mr_deregister(memory);
    free(memory);
    region->link_data[CCOMM_LINK_VERBS] = NULL;
    return CC_IDLE;
}

static ccomm_status_t verbs_export_mr(cc_endpoint_t *endpoint, cc_region_t *region,
                                      cc_writer_t *writer)
{
    cc_verbs_link_t *link = (cc_verbs_link_t *)endpoint->link;
    write_mr(writer, region->link_data[CCOMM_LINK_VERBS]);
    if (!region->on_gpu)
        return CCOMM_OK;
    /* Registering the region has made this buffer. */
    write_mr(writer, &link->flush_buffers[CC_PATH_GPU].memory);
    cc_write_u32(writer, cc_device_info(link->params->device)->orders_rdma_writes);
    return CCOMM_OK;
}

static ccomm_status_t verbs_import_mr(cc_endpoint_t *base, cc_region_t *region, cc_reader_t *reader)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    cc_verbs_mr_t memory = read_mr(reader);
    if (region->on_gpu) {
        endpoint->flush_buffers[CC_PATH_GPU] = read_mr(reader);
        endpoint->peer_orders[CC_PATH_GPU] = cc_read_u32(reader) != 0;
    }
    return reader->failed ? cc_verbs_fail_malformed(endpoint) : attach(region, &memory);
}

static ccomm_status_t need_nic(cc_verbs_link_t *link, int rank)
{
    if (link->nic.context)
        return CCOMM_OK;
    const cc_link_params_t *params = link->params;
    ccomm_status_t status = cc_nic_open(params, rank, NULL, NULL, &link->nic);
    if (status == CCOMM_OK)
        cc_log(params->logger, CCOMM_LOG_INFO, "rank %d uses %s", rank, link->nic.address.name);
    return status;
}

static ccomm_status_t verbs_endpoint_open(cc_link_t *base, const cc_endpoint_params_t *params,
                                          cc_writer_t *offer, cc_endpoint_t **opened)
{
    cc_verbs_link_t *link = (cc_verbs_link_t *)base;
    cc_qp_t *probe;
    ccomm_status_t status = need_nic(link, params->rank);
    if (status == CCOMM_OK)
        status = need_flush_buffer(link, CC_PATH_HOST);
    if (status == CCOMM_OK)
        status = cc_qp_create(&link->nic, PROBE_DEPTH, &probe);
    if (status != CCOMM_OK)
        return status;
    cc_verbs_endpoint_t *endpoint = malloc(sizeof *endpoint);
    if (!endpoint) {
        cc_qp_destroy(probe);
        return cc_fail_no_memory("a verbs endpoint");
    }
    *endpoint = (cc_verbs_endpoint_t){
        .base.link = base, .peer = params->peer, .peer_orders[CC_PATH_HOST] = true, .probe = probe};
    cc_list_init(&endpoint->closed_qps);

    cc_write_nic_address(offer, &link->nic.address);
    write_mr(offer, &link->flush_buffers[CC_PATH_HOST].memory);
    cc_write_qp_address(offer, probe->address);
    *opened = &endpoint->base;
    return CCOMM_OK;
}

/*
 * The verbs API does not say whether a fabric routes adaptively. An InfiniBand subnet manager can
 * turn that on for every host, so it is assumed there.
 */
static bool may_route_adaptively(const cc_nic_t *nic)
{
    int64_t setting = nic->settings->verbs_adaptive_routing;
    return setting < 0 ? nic->address.gid_type == IBV_GID_TYPE_IB : setting != 0;
}

static ccomm_status_t verbs_endpoint_connect(cc_endpoint_t *base, cc_reader_t *offer)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    const cc_nic_address_t *mine = &cc_verbs_link_of(endpoint)->nic.address;
    const cc_nic_address_t *theirs = &endpoint->address;
    endpoint->address = cc_read_nic_address(offer);
    endpoint->flush_buffers[CC_PATH_HOST] = read_mr(offer);
    cc_qp_address_t probe = cc_read_qp_address(offer);
    if (offer->failed)
        return cc_verbs_fail_malformed(endpoint);
    if (mine->gid_type != theirs->gid_type)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "%s and %s speak different protocols: choose like ports with "
                       "CCOMM_VERBS_DEVICE and CCOMM_VERBS_GID_INDEX",
                       mine->name, theirs->name);
    uint32_t largest = mine->largest_message < theirs->largest_message ? mine->largest_message
                                                                       : theirs->largest_message;
    endpoint->largest_message = largest - largest % sizeof(uint64_t);
    endpoint->fabric_reorders = may_route_adaptively(&cc_verbs_link_of(endpoint)->nic);
    return cc_qp_connect(endpoint->probe, theirs, probe);
}

/*
 * The probe fills a packet, so that a switch with too small an MTU shows now, and not in a kernel.
 */
static ccomm_status_t post_probe(cc_verbs_endpoint_t *endpoint)
{
    const cc_verbs_mr_t *source = &cc_verbs_link_of(endpoint)->flush_buffers[CC_PATH_HOST].memory;
    const cc_verbs_mr_t *target = &endpoint->flush_buffers[CC_PATH_HOST];
    uint32_t bytes = endpoint->largest_message < FLUSH_BUFFER_BYTES ? endpoint->largest_message
                                                                    : FLUSH_BUFFER_BYTES;
    struct ibv_sge local = {source->address, bytes, source->ordered_key};
    struct ibv_send_wr request = {
        .sg_list = &local,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .wr.rdma = {target->address, target->ordered_key},
    };
    endpoint->probe_deadline = cc_deadline_after(PROBE_TIMEOUT);
    return cc_qp_post(endpoint->probe, &request, 1, &endpoint->probes_completed);
}

static ccomm_status_t verbs_endpoint_test(cc_endpoint_t *base)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    ccomm_status_t status = endpoint->probe_deadline ? CCOMM_OK : post_probe(endpoint);
    if (status != CCOMM_OK)
        return status;
    cc_qp_poll(endpoint->probe);
    if (endpoint->probes_completed)
        return CCOMM_OK;
    enum ibv_wc_status failure = endpoint->probe->failure;
    if (!failure && cc_now() < endpoint->probe_deadline)
        return CCOMM_PENDING;
    return cc_fail(CCOMM_ERR_UNSUPPORTED,
                   "%s cannot reach %s (%s): check the switches' MTU, CCOMM_VERBS_DEVICE and "
                   "CCOMM_VERBS_GID_INDEX",
                   endpoint->probe->nic->address.name, endpoint->address.name,
                   failure ? cc_verbs.wc_status_str(failure) : "no answer");
}

static void verbs_endpoint_close(cc_endpoint_t *base)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    limit_closed_qps(endpoint, 0);
    cc_qp_destroy(endpoint->probe);
    free(endpoint);
}

const cc_link_ops_t cc_verbs_link = {
    .id = CCOMM_LINK_VERBS,
    .capabilities = CC_LINK_PINS_MEMORY,
    .check_settings = cc_nic_check_settings,
    .has_hardware = cc_nic_is_present,
    .open = verbs_open,
    .close = verbs_close,
    .register_mr = verbs_register_mr,
    .deregister_mr = verbs_deregister_mr,
    .endpoint_open = verbs_endpoint_open,
    .endpoint_connect = verbs_endpoint_connect,
    .endpoint_test = verbs_endpoint_test,
    .endpoint_close = verbs_endpoint_close,
    .export_mr = verbs_export_mr,
    .import_mr = verbs_import_mr,
    .queue_open = verbs_queue_open,
    .queue_connect = verbs_queue_connect,
    .queue_close = verbs_queue_close,
    .post = verbs_post,
    .poll = verbs_poll,
};

ccomm_status_t cc_verbs_preview(const cc_link_params_t *params, int rank, const cc_region_t *region,
                                cc_nic_port_fn *visit, void *data, cc_verbs_preview_t *preview)
{
    cc_link_t *base;
    ccomm_status_t status = verbs_open(params, &base);
    if (status != CCOMM_OK)
        return status;
    cc_verbs_link_t *link = (cc_verbs_link_t *)base;
    status = cc_nic_open(params, rank, visit, data, &link->nic);
    if (status == CCOMM_OK) {
        *preview = (cc_verbs_preview_t){0};
        memcpy(preview->nic, link->nic.address.name, sizeof preview->nic);
        cc_verbs_mr_t memory = {0};
        cc_failure_keep(&preview->registration, register_and_check(link, region, &memory));
        mr_deregister(&memory);
    }
    verbs_close(base);
    return status;
}
