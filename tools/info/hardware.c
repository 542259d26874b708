/*
 * Describes the rank's device and the NICs beside it. Where possible it tries a feature, and does
 * not just ask the driver about it.
 */
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/handle.h"
#include "core/comm.h"
#include "info.h"
#include "links/verbs/verbs.h"

enum {
    PROBE_BYTES = 64 << 10 /* Whole pages on any host. */
};

static void list_port(void *report, const cc_nic_port_t *port)
{
    info_row_t *row = info_add_row(report, INFO_NICS);
    info_set(row, NIC_DEVICE, "%s", port->device);
    if (port->port != 0)
        info_set(row, NIC_PORT, "%d", port->port);
    if (port->problem) {
        info_set(row, NIC_PROBLEM, "%s", port->problem);
        return;
    }
    info_set(row, NIC_TYPE, "%s", port->type);
    info_set(row, NIC_GIGABITS, "%g", port->gigabits);
    info_set(row, NIC_GID_INDEX, "%d", port->gid_index);
    info_set(row, NIC_GID, "%s", port->gid);
}

/* Says what the GPU offers for GPUDirect, which is all that can be known without a NIC. */
static void describe_offer(cc_buffer_t *buffer, info_row_t *row)
{
    int fd;
    bool dmabuf = cc_buffer_export_dmabuf(buffer, buffer->address, PROBE_BYTES, &fd) == CCOMM_OK;
    if (dmabuf)
        close(fd);
    bool peermem = cc_buffer_prepare_peermem(buffer) == CCOMM_OK;
    info_append(row, DEVICE_NOTE, "for GPUDirect, the GPU offers %s",
                dmabuf && peermem ? "dma-buf and peermem"
                : dmabuf          ? "dma-buf"
                : peermem         ? "peermem"
                                  : "neither dma-buf nor peermem");
}

static void try_nics(info_rank_t *rank, cc_context_t *context, cc_buffer_t *buffer,
                     bool lists_ports, info_row_t *row)
{
    cc_region_t region = {.buffer = buffer,
                          .address = buffer->address,
                          .host = buffer->host,
                          .bytes = PROBE_BYTES,
                          .on_gpu = rank->on_gpu};
    cc_verbs_preview_t preview;
    rank->has_nic =
        cc_verbs_preview(&context->progress.params, rank->number, &region,
                         lists_ports ? list_port : NULL, &rank->report, &preview) == CCOMM_OK;
    if (!rank->has_nic) {
        info_append(row, DEVICE_NOTE, "no RDMA to other hosts: %s", ccomm_last_error());
        if (rank->on_gpu)
            describe_offer(buffer, row);
        return;
    }
    info_set(row, DEVICE_NIC, "%s", preview.nic);
    bool registered = preview.registration.status == CCOMM_OK;
    if (rank->on_gpu)
        info_set_flag(row, DEVICE_GPUDIRECT, registered);
    if (!registered && rank->on_gpu)
        info_warn(&rank->report, "no_gpudirect",
                  "provide what dma-buf or peermem lacks, or keep ports' data in host memory",
                  "GPU memory will go to other hosts by tcp: %s", preview.registration.message);
    else if (!registered)
        info_append(row, DEVICE_NOTE, "%s", preview.registration.message);
}

static void check_sharing(info_rank_t *rank, const cc_device_info_t *device)
{
    cc_comm_t *comm;
    if (!device->time_sliced || cc_comm_use(rank->comm, &comm) != CCOMM_OK)
        return;
    cc_peer_info_t mine = cc_comm_peer_info(comm, rank->number);
    bool shared = false;
    for (int peer = 0; peer < rank->size; peer++) {
        cc_peer_info_t theirs = cc_comm_peer_info(comm, peer);
        shared |= theirs.process != mine.process &&
                  memcmp(theirs.device_uuid, mine.device_uuid, sizeof mine.device_uuid) == 0;
    }
    cc_handle_unuse(rank->comm);
    if (shared)
        info_warn(&rank->report, "shared_gpu",
                  "give each process its own GPU, start MPS with `nvidia-cuda-mps-control -d`, or "
                  "run the ranks as threads",
                  "processes share a GPU without MPS: they take turns, at about 2 ms a message");
}

static void describe_device(info_rank_t *rank, const cc_device_info_t *device, info_row_t *row)
{
    info_set(row, DEVICE_NAME, "%s", device->name);
    if (rank->on_gpu) {
        info_set(row, DEVICE_GPU, "%d", device->index);
        info_set(row, DEVICE_PCI, "%s", device->pci_address);
        return;
    }
    if (rank->options->device == CCOMM_DEVICE_CPU)
        return;
    /* A count of zero leaves the reason in the error text. */
    ccomm_device_count(CCOMM_DEVICE_CUDA, &(int){0});
    info_append(row, DEVICE_NOTE, "no GPU: %s", ccomm_last_error());
    if (rank->options->needs_gpu)
        info_error(&rank->report, "no usable GPU: %s; --device cpu needs none", ccomm_last_error());
}

void info_inspect_hardware(info_rank_t *rank)
{
    cc_context_t *context = cc_handle_use(rank->context, CC_KIND_CONTEXT);
    const cc_device_info_t *device = cc_device_info(context->device);
    info_row_t *row = info_add_row(&rank->report, INFO_DEVICES);
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    info_set(row, DEVICE_HOST, "%s", host);
    describe_device(rank, device, row);

    ccomm_rank_info_t place = CCOMM_RANK_INFO_INIT;
    if (rank->comm && ccomm_comm_rank_info(rank->comm, rank->number, &place) == CCOMM_OK) {
        info_set(row, DEVICE_NODE, "%d", place.node);
        check_sharing(rank, device);
    }
    cc_buffer_t *buffer;
    if (info_ok(&rank->report,
                cc_context_alloc(context, PROBE_BYTES, CCOMM_MEMORY_DEVICE, &buffer))) {
        try_nics(rank, context, buffer, place.local_rank == 0, row);
        cc_context_release(context, buffer, false);
    }
    cc_handle_unuse(rank->context);
}
