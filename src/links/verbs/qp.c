#include "links/verbs/qp.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/random.h"

enum {
    USUAL_INLINE_BYTES = 64,
    PSN_MASK = 0xffffff,
    HOP_LIMIT = 255,
    COMPLETIONS_PER_POLL = 16,
    REQUEST_BYTES = 128, /* A rough size, which only error messages use. */
    MODIFY_RETRIES = 5,
    SETUP_TIMEOUT_DIVISOR = 4, /* Retries leave the rest of a batch's time for a fall-back. */
};

#define RETRY_PAUSE_STEP (100 * CC_MILLISECOND)

/* After retries were in vain, a job would otherwise wait as long for each unreachable peer. */
#define TIME_WITHOUT_RETRIES (120 * CC_SECOND)

/*
 * Returns 0 or an errno. On RoCE the kernel resolves the peer's MAC address within this call, which
 * can time out while a large job starts.
 */
static int modify_qp(cc_qp_t *qp, struct ibv_qp_attr *attributes, int mask)
{
    cc_nic_t *nic = qp->nic;
    uint64_t deadline = cc_deadline_after(nic->settings->setup_timeout / SETUP_TIMEOUT_DIVISOR);
    for (int retry = 1;; retry++) {
        /* Some providers negate the number. */
        int error = abs(cc_verbs.modify_qp(qp->handle, attributes, mask));
        if (error != ETIMEDOUT || cc_now() < nic->no_retries_until)
            return error;
        uint64_t pause = (uint64_t)retry * RETRY_PAUSE_STEP;
        if (retry > MODIFY_RETRIES || cc_deadline_after(pause) > deadline) {
            nic->no_retries_until = cc_deadline_after(TIME_WITHOUT_RETRIES);
            return error;
        }
        cc_log(nic->logger, CCOMM_LOG_INFO, "%s timed out in ibv_modify_qp: retry %d of %d",
               nic->address.name, retry, MODIFY_RETRIES);
        cc_sleep(pause);
    }
}

/* No attribute tells how much a device can inline. It only refuses a request for too much. */
static bool create_qp_handle(cc_qp_t *qp, uint32_t inline_bytes)
{
    struct ibv_qp_init_attr wanted = {
        .send_cq = qp->cq,
        .recv_cq = qp->cq,
        .cap = {.max_send_wr = qp->depth,
                .max_recv_wr = 1,
                .max_send_sge = 1,
                .max_recv_sge = 1,
                .max_inline_data = inline_bytes},
        .qp_type = IBV_QPT_RC,
    };
    qp->handle = cc_verbs.create_qp(qp->nic->pd, &wanted);
    qp->inline_bytes = inline_bytes;
    return qp->handle;
}

static ccomm_status_t init_qp(cc_qp_t *qp)
{
    const cc_nic_t *nic = qp->nic;
    /*
     * The queue has room for every request, because after a failure all of them complete, signalled
     * or not.
     */
    qp->cq = cc_verbs.create_cq(nic->context, (int)qp->depth, NULL, NULL, 0);
    if (!qp->cq ||
        !(create_qp_handle(qp, USUAL_INLINE_BYTES) || create_qp_handle(qp, sizeof(uint64_t))))
        return cc_verbs_fail_pinning(nic->address.name, "create a queue pair",
                                     (size_t)qp->depth * REQUEST_BYTES);

    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = (uint16_t)nic->settings->verbs_pkey_index,
        .port_num = nic->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
    };
    errno =
        modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (errno)
        return cc_fail_errno("%s cannot start a queue pair", nic->address.name);

    /* The PSN is random, so that packets for an earlier QP with this number are out of sequence. */
    ccomm_status_t status = cc_random(&qp->address.psn, sizeof qp->address.psn);
    qp->address.psn &= PSN_MASK;
    qp->address.qpn = qp->handle->qp_num;
    return status;
}

ccomm_status_t cc_qp_create(cc_nic_t *nic, uint32_t depth, cc_qp_t **created)
{
    if (depth > nic->deepest_queue)
        cc_warn_once(
            nic->logger, CC_FALLBACK_SHALLOW_QUEUE,
            "a queue of %s holds at most %u requests: lower CCOMM_VERBS_QUEUE_DEPTH from %u",
            nic->address.name, nic->deepest_queue, depth);
    while (depth > nic->deepest_queue)
        depth /= 2;
    cc_qp_t *qp = calloc(1, sizeof *qp + depth * sizeof *qp->chains);
    if (!qp)
        return cc_fail_no_memory("a queue pair");
    qp->nic = nic;
    qp->depth = qp->room = depth;
    cc_list_init(&qp->node);
    ccomm_status_t status = init_qp(qp);
    if (status == CCOMM_OK)
        *created = qp;
    else
        cc_qp_destroy(qp);
    return status;
}

void cc_qp_destroy(cc_qp_t *qp)
{
    if (!qp)
        return;
    if (qp->handle)
        cc_verbs.destroy_qp(qp->handle);
    if (qp->cq)
        cc_verbs.destroy_cq(qp->cq);
    free(qp);
}

static struct ibv_ah_attr route_to(const cc_nic_t *nic, const cc_nic_address_t *peer)
{
    struct ibv_ah_attr route = {
        .dlid = (uint16_t)peer->lid,
        .sl = (uint8_t)nic->settings->verbs_service_level,
        .port_num = nic->port,
        .is_global = nic->address.needs_global_route || peer->needs_global_route ||
                     nic->address.gid.global.subnet_prefix != peer->gid.global.subnet_prefix,
    };
    if (route.is_global)
        route.grh = (struct ibv_global_route){
            .dgid = peer->gid,
            .sgid_index = nic->gid_index,
            .hop_limit = HOP_LIMIT,
            .traffic_class = (uint8_t)nic->settings->verbs_traffic_class,
        };
    return route;
}

ccomm_status_t cc_qp_connect(cc_qp_t *qp, const cc_nic_address_t *peer, cc_qp_address_t name)
{
    const cc_nic_t *nic = qp->nic;
    qp->peer = peer;
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = nic->address.mtu < peer->mtu ? nic->address.mtu : peer->mtu,
        .dest_qp_num = name.qpn,
        .rq_psn = name.psn,
        .max_dest_rd_atomic = (uint8_t)nic->address.reads_served,
        .ah_attr = route_to(nic, peer),
    };
    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = qp->address.psn,
        .timeout = (uint8_t)nic->settings->verbs_ack_timeout,
        .retry_cnt = (uint8_t)nic->settings->verbs_retries,
        .max_rd_atomic = (uint8_t)(nic->reads_issued < peer->reads_served ? nic->reads_issued
                                                                          : peer->reads_served),
    };
    errno = modify_qp(qp, &receiving,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (!errno)
        errno = modify_qp(qp, &sending,
                          IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                              IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    if (errno)
        return cc_fail_errno("%s has no route to %s (check CCOMM_VERBS_DEVICE and "
                             "CCOMM_VERBS_GID_INDEX)",
                             nic->address.name, peer->name);
    return CCOMM_OK;
}

ccomm_status_t cc_qp_post(cc_qp_t *qp, struct ibv_send_wr *requests, uint32_t length,
                          uint64_t *completed)
{
    for (uint32_t i = 0; i + 1 < length; i++)
        requests[i].next = &requests[i + 1];
    requests[length - 1].next = NULL;
    requests[length - 1].send_flags |= IBV_SEND_SIGNALED;

    struct ibv_send_wr *refused;
    int error = ibv_post_send(qp->handle, requests, &refused);
    if (error) {
        /* Some drivers take no work once the pair has failed, and the completion says why. */
        cc_qp_poll(qp);
        if (qp->failure)
            return cc_qp_explain(qp);
        qp->failure = IBV_WC_GENERAL_ERR;
        errno = error;
        cc_describe_errno("%s refuses work for %s", qp->nic->address.name, qp->peer->name);
        return CCOMM_ERR_LINK;
    }
    qp->chains[qp->chains_posted++ & (qp->depth - 1)] = (cc_chain_t){completed, length};
    qp->room -= length;
    return CCOMM_OK;
}

void cc_qp_poll(cc_qp_t *qp)
{
    if (qp->failure)
        return;
    struct ibv_wc completions[COMPLETIONS_PER_POLL];
    int count = ibv_poll_cq(qp->cq, COMPLETIONS_PER_POLL, completions);
    if (count < 0)
        qp->failure = IBV_WC_FATAL_ERR;
    for (int i = 0; i < count; i++) {
        if (completions[i].status != IBV_WC_SUCCESS) {
            qp->failure = completions[i].status;
            qp->failed_on_channel_memory = completions[i].wr_id == CC_NAMES_CHANNEL_MEMORY;
            return;
        }
        cc_chain_t chain = qp->chains[qp->chains_finished++ & (qp->depth - 1)];
        qp->room += chain.length;
        if (chain.completed)
            *chain.completed += chain.length;
    }
}

static ccomm_status_t report(const cc_qp_t *qp, ccomm_status_t status, const char *cause)
{
    return cc_fail(status, "work from %s to %s ended with \"%s\" (status %d): %s",
                   qp->nic->address.name, qp->peer->name, cc_verbs.wc_status_str(qp->failure),
                   (int)qp->failure, cause);
}

ccomm_status_t cc_qp_explain(const cc_qp_t *qp)
{
    switch (qp->failure) {
    case IBV_WC_RETRY_EXC_ERR:
        return report(qp, CCOMM_ERR_PEER_LOST,
                      "the peer has closed or died, or the fabric loses its packets (for "
                      "congestion, raise CCOMM_VERBS_ACK_TIMEOUT)");
    case IBV_WC_REM_ACCESS_ERR:
        if (qp->failed_on_channel_memory)
            return report(qp, CCOMM_ERR_PEER_LOST, "the peer has closed its end");
        return report(qp, CCOMM_ERR_LINK,
                      "the peer closed a region that was in use: flush before it closes");
    case IBV_WC_WR_FLUSH_ERR:
        return report(qp, CCOMM_ERR_LINK,
                      "the NIC stopped the queue pair, as it does when the peer names a region "
                      "that this rank has closed");
    default:
        return report(qp, CCOMM_ERR_LINK,
                      "see `dmesg` on both hosts; for GPU memory, check the IOMMU and PCIe ACS");
    }
}

void cc_qp_disown(cc_qp_t *qp, const uint64_t *completed)
{
    for (uint32_t i = qp->chains_finished; i != qp->chains_posted; i++) {
        cc_chain_t *chain = &qp->chains[i & (qp->depth - 1)];
        if (chain->completed == completed)
            chain->completed = NULL;
    }
}

void cc_write_qp_address(cc_writer_t *writer, cc_qp_address_t name)
{
    cc_write_u32(writer, name.qpn);
    cc_write_u32(writer, name.psn);
}

cc_qp_address_t cc_read_qp_address(cc_reader_t *reader)
{
    cc_qp_address_t name = {.qpn = cc_read_u32(reader)};
    name.psn = cc_read_u32(reader);
    return name;
}
