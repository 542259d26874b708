/*
 * A reliably connected queue pair (QP), with a completion queue of its own. Work requests are
 * posted as chains, in each of which only the last request asks for a completion.
 */
#ifndef CC_LINKS_VERBS_QP_H
#define CC_LINKS_VERBS_QP_H

#include "base/list.h"
#include "links/verbs/nic.h"

/* A work request's wr_id says whose memory it names, and so what the peer's refusal would mean. */
enum {
    CC_NAMES_USER_MEMORY,
    CC_NAMES_CHANNEL_MEMORY, /* The peer keeps such memory until its communicator ends. */
};

typedef struct cc_qp_address {
    uint32_t qpn; /* Never 0, which is the number of a management queue pair. */
    uint32_t psn;
} cc_qp_address_t;

typedef struct cc_chain {
    uint64_t *completed; /* Rises by `length` when the chain has finished. May be null. */
    uint32_t length;
} cc_chain_t;

typedef struct cc_qp {
    struct ibv_qp *handle;
    struct ibv_cq *cq;
    uint32_t room; /* How many more work requests it can take. */
    uint32_t inline_bytes;
    uint32_t users;             /* How many queues share it. */
    enum ibv_wc_status failure; /* The first failure, which stops the queue pair for good. */
    bool failed_on_channel_memory;
    cc_nic_t *nic;
    const cc_nic_address_t *peer;
    cc_qp_address_t address;
    cc_list_t node;
    uint32_t depth; /* A power of two. */
    uint32_t chains_posted;
    uint32_t chains_finished;
    cc_chain_t chains[];
} cc_qp_t;

ccomm_status_t cc_qp_create(cc_nic_t *nic, uint32_t depth, cc_qp_t **created);

/* Abandons any unfinished work. Ignores null. */
void cc_qp_destroy(cc_qp_t *qp);

/*
 * `peer` must outlive the queue pair. Work may be posted once both ends have connected. If the
 * kernel times out, this retries for some seconds.
 */
ccomm_status_t cc_qp_connect(cc_qp_t *qp, const cc_nic_address_t *peer, cc_qp_address_t name);

/* Links an array of `length` requests into a chain, and posts it. There must be room for them. */
ccomm_status_t cc_qp_post(cc_qp_t *qp, struct ibv_send_wr *requests, uint32_t length,
                          uint64_t *completed);

/* Counts finished chains, or sets `failure`. */
void cc_qp_poll(cc_qp_t *qp);

/* Turns `failure`, which must be set, into a status and an error text. */
ccomm_status_t cc_qp_explain(const cc_qp_t *qp);

/* Keeps unfinished chains from adding to the count `completed`, which is about to be freed. */
void cc_qp_disown(cc_qp_t *qp, const uint64_t *completed);

void cc_write_qp_address(cc_writer_t *writer, cc_qp_address_t name);
cc_qp_address_t cc_read_qp_address(cc_reader_t *reader);

#endif
