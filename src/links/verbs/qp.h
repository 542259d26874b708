/*
 * A reliable queue pair with a completion queue of its own. Work goes in as chains, of which only
 * the last request asks for a completion.
 */
#ifndef CC_LINKS_VERBS_QP_H
#define CC_LINKS_VERBS_QP_H

#include "base/list.h"
#include "links/verbs/nic.h"

/* A request's wr_id says what its refusal by the peer would mean. */
enum {
    CC_NAMES_USER_MEMORY,
    CC_NAMES_CHANNEL_MEMORY, /* Which the peer keeps until its communicator ends. */
};

typedef struct cc_qp_address {
    uint32_t qpn; /* Never 0, which is a management queue pair's. */
    uint32_t psn;
} cc_qp_address_t;

typedef struct cc_chain {
    uint64_t *completed; /* Rises by `length` when the chain has finished. May be null. */
    uint32_t length;
} cc_chain_t;

typedef struct cc_qp {
    struct ibv_qp *handle;
    struct ibv_cq *cq;
    uint32_t room; /* For requests. */
    uint32_t inline_bytes;
    uint32_t users;
    enum ibv_wc_status failure; /* The first. It stops the queue for good. */
    bool failed_on_channel_memory;
    const cc_nic_t *nic;
    const cc_nic_address_t *peer;
    cc_qp_address_t address;
    cc_list_t node;
    uint32_t depth; /* A power of two. */
    uint32_t chains_posted;
    uint32_t chains_finished;
    cc_chain_t chains[];
} cc_qp_t;

ccomm_status_t cc_qp_create(const cc_nic_t *nic, uint32_t depth, cc_qp_t **created);

/* Abandons what is unfinished. Takes null. */
void cc_qp_destroy(cc_qp_t *qp);

/* `peer` outlives the queue. Work may be posted once both ends have connected. */
ccomm_status_t cc_qp_connect(cc_qp_t *qp, const cc_nic_address_t *peer, cc_qp_address_t name);

/* `requests` is an array of `length`, for which there is room. This links them. */
ccomm_status_t cc_qp_post(cc_qp_t *qp, struct ibv_send_wr *requests, uint32_t length,
                          uint64_t *completed);

/* Counts finished chains, or sets `failure`. */
void cc_qp_poll(cc_qp_t *qp);

/* Describes `failure`, which is set. */
ccomm_status_t cc_qp_explain(const cc_qp_t *qp);

/* Unfinished chains no longer touch that count. */
void cc_qp_disown(cc_qp_t *qp, const uint64_t *completed);

void cc_write_qp_address(cc_writer_t *writer, cc_qp_address_t name);
cc_qp_address_t cc_read_qp_address(cc_reader_t *reader);

#endif
