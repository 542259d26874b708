/*
 * Proof that two GPUs can write to each other. A driver can claim peer access where an IOMMU or a
 * PCIe switch then drops the writes, which would otherwise show as a kernel that waits for ever.
 */
#ifndef CC_CORE_PROBE_H
#define CC_CORE_PROBE_H

#include "core/comm.h"

/* Starts zeroed. */
typedef struct cc_probe {
    cc_arena_chunk_t mine;
    cc_buffer_t *theirs;
} cc_probe_t;

/* Offers a word of this GPU's memory. */
ccomm_status_t cc_probe_offer(cc_comm_t *comm, cc_distance_t distance, cc_probe_t *probe,
                              cc_writer_t *offer);

/* Maps the peer's word, and has this GPU write to it. */
ccomm_status_t cc_probe_write(cc_comm_t *comm, cc_probe_t *probe, cc_reader_t *offer);

/* Looks for the peer's write in this GPU's word. */
ccomm_status_t cc_probe_check(cc_comm_t *comm, cc_probe_t *probe);

/* `usage` says that the peer's write may still come. */
void cc_probe_close(cc_comm_t *comm, cc_probe_t *probe, cc_usage_t usage);

#endif
