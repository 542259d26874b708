#include "core/probe.h"

#define PROOF UINT64_C(0x70726f6f66210a5a)
#define WRITE_TIMEOUT (10 * CC_SECOND)

ccomm_status_t cc_probe_offer(cc_comm_t *comm, cc_distance_t distance, cc_probe_t *probe,
                              cc_writer_t *offer)
{
    ccomm_status_t status =
        cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_DEVICE], sizeof(uint64_t), NULL,
                       cc_deadline_after(comm->setup_timeout), &probe->mine);
    if (status != CCOMM_OK)
        return status;
    cc_write_u64(offer, (uint64_t)(probe->mine.address - probe->mine.buffer->address));
    return cc_buffer_export(probe->mine.buffer, distance, offer);
}

static ccomm_status_t store_and_wait(cc_device_t *device, void *word, uint64_t deadline)
{
    cc_stream_t *stream;
    ccomm_status_t status = cc_stream_create(device, &stream);
    if (status != CCOMM_OK)
        return status;
    status = cc_stream_store(stream, word, PROOF);
    while (status == CCOMM_OK && (status = cc_stream_test(stream)) == CCOMM_PENDING) {
        cc_sleep(20 * CC_MICROSECOND);
        status = cc_now() < deadline
                     ? CCOMM_OK
                     : cc_fail(CCOMM_ERR_TIMEOUT, "a test write to the peer's GPU never finished");
    }
    cc_stream_destroy(stream);
    return status;
}

ccomm_status_t cc_probe_write(cc_comm_t *comm, cc_probe_t *probe, cc_reader_t *offer)
{
    cc_device_t *device = comm->context->device;
    uint64_t offset = cc_read_u64(offer);
    ccomm_status_t status = cc_buffer_import(device, offer, &probe->theirs);
    if (status != CCOMM_OK)
        return status;
    if (offset >= probe->theirs->bytes / sizeof(uint64_t) * sizeof(uint64_t) ||
        offset % sizeof(uint64_t) != 0)
        return cc_fail(CCOMM_ERR_MISMATCH, "the peer's test word lies outside its memory");

    int saved;
    status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    uint64_t timeout = comm->setup_timeout < WRITE_TIMEOUT ? comm->setup_timeout : WRITE_TIMEOUT;
    status = store_and_wait(device, probe->theirs->address + offset, cc_deadline_after(timeout));
    cc_device_leave(device, saved);
    return status;
}

ccomm_status_t cc_probe_check(cc_comm_t *comm, cc_probe_t *probe)
{
    uint64_t word;
    ccomm_status_t status = cc_buffer_read(
        probe->mine.buffer, (size_t)(probe->mine.address - probe->mine.buffer->address), &word,
        sizeof word, cc_deadline_after(comm->setup_timeout));
    if (status == CCOMM_OK && word != PROOF)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "the driver claims peer access between the GPUs, but a test write vanished "
                       "(check the IOMMU's mode, and ACS on the PCIe switches)");
    return status;
}

void cc_probe_close(cc_comm_t *comm, cc_probe_t *probe, cc_usage_t usage)
{
    cc_context_release(comm->context, probe->theirs, usage);
    probe->theirs = NULL;
    cc_arena_free(&probe->mine, usage);
}
