/* What the parts of the verbs link share. */
#ifndef CC_LINKS_VERBS_STATE_H
#define CC_LINKS_VERBS_STATE_H

#include "links/verbs/memory.h"
#include "links/verbs/queue.h"

/* PCIe orders a NIC's writes only if they go the same way. Indexed by cc_region_t.on_gpu. */
typedef enum cc_path {
    CC_PATH_HOST,
    CC_PATH_GPU,
    CC_PATHS,
} cc_path_t;

/*
 * Memory at the end of a path, whose contents never matter. Reading it pushes earlier writes down
 * that path. The written region would not do for that, as its owner may have closed it by then.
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
} cc_verbs_link_t;

typedef struct cc_verbs_endpoint {
    cc_endpoint_t base;
    int peer;
    uint32_t largest_message;              /* A multiple of 8. */
    bool fabric_reorders;                  /* A write can overtake another on the way. */
    bool peer_orders[CC_PATHS];            /* Writes on the path become visible in order. */
    cc_verbs_mr_t flush_buffers[CC_PATHS]; /* The peer's. */
    cc_nic_address_t address;              /* The peer's. */
    cc_qp_t *probe;
    uint64_t probe_deadline; /* 0 until the probe is posted. */
    uint64_t probes_completed;
    cc_list_t closed_qps; /* Queues of closed queues, oldest first. */
    size_t closed_qp_count;
} cc_verbs_endpoint_t;

/* Its counts are of work requests. */
typedef struct cc_verbs_queue {
    cc_link_queue_t base;
    cc_qp_t *qp;
    struct cc_verbs_queue *first_of_set; /* Only until it has connected. */
    uint64_t last_read;                  /* `posted` just after it. */
    uint64_t last_fence;
    uint64_t reported;            /* `completed` at the last poll. */
    uint64_t unflushed[CC_PATHS]; /* 0, the address of the only word written, or all ones. */
} cc_verbs_queue_t;

static inline cc_verbs_link_t *cc_verbs_link_of(const cc_verbs_endpoint_t *endpoint)
{
    return (cc_verbs_link_t *)endpoint->base.link;
}

#define cc_verbs_fail_malformed(endpoint)                                                     \
    cc_fail(CCOMM_ERR_MISMATCH,                                                               \
            "rank %d's RDMA offer is malformed: run the same version of ccomm on every rank", \
            (endpoint)->peer)

/* queue.c */
ccomm_status_t cc_verbs_queue_open(cc_endpoint_t *base, const cc_link_queue_params_t *params,
                                   cc_writer_t *offer, cc_link_queue_t **opened);
ccomm_status_t cc_verbs_queue_connect(cc_link_queue_t *base, cc_reader_t *offer);
cc_usage_t cc_verbs_queue_close(cc_link_queue_t *base);
void limit_closed_qps(cc_verbs_endpoint_t *endpoint, size_t most);

/* post.c */
ccomm_status_t cc_verbs_post(cc_link_queue_t *base, const cc_transfer_t *transfers, size_t count,
                             cc_accepted_t *accepted);
ccomm_status_t cc_verbs_poll(cc_link_queue_t *base);

#endif
