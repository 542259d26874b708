#include "links/verbs/memory.h"

#include <stdio.h>
#include <unistd.h>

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
    /* The descriptor covers whole pages, but the keys open the region alone. */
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

ccomm_status_t cc_verbs_register(const cc_nic_t *nic, const cc_region_t *region,
                                 cc_verbs_mr_t *memory)
{
    register_fn *register_with = region->on_gpu ? register_gpu : register_host;
    struct ibv_mr *ordered;
    ccomm_status_t status = register_with(nic, region, ACCESS, &ordered);
    if (status != CCOMM_OK)
        return status;

    /* Any word of a user's region can be a flag, so relaxed ordering takes a second key. */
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

void cc_verbs_deregister(cc_verbs_mr_t *memory)
{
    if (memory->relaxed)
        cc_verbs.dereg_mr(memory->relaxed);
    if (memory->ordered)
        cc_verbs.dereg_mr(memory->ordered);
    *memory = (cc_verbs_mr_t){0};
}

void write_mr(cc_writer_t *writer, const cc_verbs_mr_t *memory)
{
    cc_write_u64(writer, memory->address);
    cc_write_u32(writer, memory->ordered->rkey);
    cc_write_u32(writer, (memory->relaxed ? memory->relaxed : memory->ordered)->rkey);
    cc_write_u32(writer, memory->holds_signals);
}

cc_verbs_mr_t read_mr(cc_reader_t *reader)
{
    cc_verbs_mr_t memory = {.address = cc_read_u64(reader)};
    memory.ordered_key = cc_read_u32(reader);
    memory.bulk_key = cc_read_u32(reader);
    memory.holds_signals = cc_read_u32(reader) != 0;
    return memory;
}
