/*
 * Registration can succeed where an IOMMU or PCIe ACS then refuses or drops the NIC's accesses. So
 * a queue pair that is connected to itself writes a pattern to the GPU, and reads it back. A write
 * to host memory comes first, which tells a NIC without loopback from one that cannot reach the
 * GPU.
 */
#include "links/verbs/gpudirect.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "links/verbs/qp.h"

#define REQUEST_TIMEOUT (2 * CC_SECOND)
#define POLL_INTERVAL (50 * CC_MICROSECOND)

typedef struct host_pages {
    unsigned char pattern[CC_GPUDIRECT_TEST_BYTES];
    unsigned char read_back[CC_GPUDIRECT_TEST_BYTES];
} host_pages_t;

typedef struct loopback {
    host_pages_t *pages;
    struct ibv_mr *mr;
    cc_qp_t *qp;
} loopback_t;

/* Writes the pattern or reads it back, and waits for the completion. */
static ccomm_status_t transfer(const loopback_t *loopback, enum ibv_wr_opcode opcode,
                               uint64_t address, uint32_t rkey)
{
    host_pages_t *pages = loopback->pages;
    bool writes = opcode == IBV_WR_RDMA_WRITE;
    struct ibv_sge local = {(uintptr_t)(writes ? pages->pattern : pages->read_back),
                            CC_GPUDIRECT_TEST_BYTES, loopback->mr->lkey};
    struct ibv_send_wr request = {
        .sg_list = &local, .num_sge = 1, .opcode = opcode, .wr.rdma = {address, rkey}};
    cc_qp_t *qp = loopback->qp;
    ccomm_status_t status = cc_qp_post(qp, &request, 1, NULL);
    if (status != CCOMM_OK)
        return status;
    for (uint64_t deadline = cc_deadline_after(REQUEST_TIMEOUT);; cc_sleep(POLL_INTERVAL)) {
        /* The clock is read first, so that a thread that was descheduled still polls once more. */
        bool is_late = cc_now() >= deadline;
        cc_qp_poll(qp);
        if (qp->room == qp->depth)
            return CCOMM_OK;
        if (qp->failure || is_late)
            return cc_fail(CCOMM_ERR_UNSUPPORTED, "a test %s ended with \"%s\"",
                           writes ? "write" : "read",
                           qp->failure ? cc_verbs.wc_status_str(qp->failure) : "no answer");
    }
}

/* The caller closes `loopback` even if this fails. */
static ccomm_status_t loopback_open(cc_nic_t *nic, loopback_t *loopback)
{
    host_pages_t *pages = loopback->pages = aligned_alloc(CC_GPUDIRECT_TEST_BYTES, sizeof *pages);
    if (!pages)
        return cc_fail_no_memory("a test of GPUDirect");
    for (size_t i = 0; i < sizeof pages->pattern; i++)
        pages->pattern[i] = (unsigned char)(1 + i % 251);
    loopback->mr = cc_verbs.reg_mr(nic->pd, pages, sizeof *pages, (uintptr_t)pages,
                                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!loopback->mr)
        return cc_verbs_fail_pinning(nic->address.name, "register host memory", sizeof *pages);
    ccomm_status_t status = cc_qp_create(nic, 1, &loopback->qp);
    if (status == CCOMM_OK)
        status = cc_qp_connect(loopback->qp, &nic->address, loopback->qp->address);
    if (status == CCOMM_OK)
        status =
            transfer(loopback, IBV_WR_RDMA_WRITE, (uintptr_t)pages->read_back, loopback->mr->rkey);
    return status;
}

static void loopback_close(loopback_t *loopback)
{
    cc_qp_destroy(loopback->qp);
    if (loopback->mr)
        cc_verbs.dereg_mr(loopback->mr);
    free(loopback->pages);
}

static ccomm_status_t write_and_read_back(const loopback_t *loopback, uint64_t address,
                                          uint32_t rkey)
{
    host_pages_t *pages = loopback->pages;
    memset(pages->read_back, 0, sizeof pages->read_back);
    ccomm_status_t status = transfer(loopback, IBV_WR_RDMA_WRITE, address, rkey);
    if (status == CCOMM_OK)
        status = transfer(loopback, IBV_WR_RDMA_READ, address, rkey);
    if (status == CCOMM_OK && memcmp(pages->pattern, pages->read_back, sizeof pages->pattern) != 0)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "a test write did not arrive");
    return status;
}

ccomm_status_t cc_gpudirect_test(cc_nic_t *nic, uint64_t address, uint32_t rkey)
{
    const char *name = nic->context->device->name;
    loopback_t loopback = {0};
    ccomm_status_t status = CCOMM_OK;
    if (loopback_open(nic, &loopback) != CCOMM_OK)
        cc_log(nic->logger, CCOMM_LOG_INFO,
               "GPUDirect goes untested on %s, since loopback fails: %s", name, ccomm_last_error());
    else if (write_and_read_back(&loopback, address, rkey) == CCOMM_OK)
        cc_log(nic->logger, CCOMM_LOG_INFO, "GPUDirect passed its test on %s", name);
    else
        status = cc_fail(
            CCOMM_ERR_UNSUPPORTED,
            "%s registers GPU memory but cannot reach it (%s): check the IOMMU and PCIe ACS", name,
            ccomm_last_error());
    loopback_close(&loopback);
    return status;
}
