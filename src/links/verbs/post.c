/*
 * Turns transfers into work requests. A queue pair keeps writes in order as far as the peer's NIC,
 * which leaves two things to do before a value: wait for earlier reads, and flush earlier writes
 * that the peer's PCIe or GPU could let it overtake. Under adaptive routing even the NIC places
 * writes as they come, so there a value is not posted until all before it has completed.
 */
#include "links/verbs/state.h"

enum {
    LONGEST_CHAIN = 32,
    MOST_FLUSHES = CC_PATHS + 1, /* That can follow a chain's last transfer, or lead to it. */
};

#define MANY_WORDS UINT64_MAX

typedef struct chain_builder {
    cc_verbs_queue_t *queue;
    const cc_verbs_endpoint_t *endpoint;
    uint32_t length;
    struct ibv_sge last_gpu_get; /* Where it lands. Empty if the chain has none. */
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
 * A completion goes to host memory, so it could overtake what gets bring to the GPU. To send one of
 * their bytes back, the NIC has to read the GPU, which pushes all of them home.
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
    /* Inline data is copied now, which would be too early if a read has yet to bring it. */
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

/* Drafts `length` requests if there is that much to do, and any flushes that they need. */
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

/* A queue that shares its queue holds no more of it than it leaves free, so none starves another.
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

ccomm_status_t cc_verbs_post(cc_link_queue_t *base, const cc_transfer_t *transfers, size_t count,
                             cc_accepted_t *accepted)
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

ccomm_status_t cc_verbs_poll(cc_link_queue_t *base)
{
    cc_verbs_queue_t *queue = (cc_verbs_queue_t *)base;
    cc_qp_poll(queue->qp);
    /* What finished before a failure is told first, so that a flush of it succeeds. */
    bool advanced = queue->reported != base->completed;
    queue->reported = base->completed;
    return queue->qp->failure && !advanced ? cc_qp_explain(queue->qp) : CCOMM_OK;
}
