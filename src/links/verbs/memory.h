/* Memory as a NIC names it. */
#ifndef CC_LINKS_VERBS_MEMORY_H
#define CC_LINKS_VERBS_MEMORY_H

#include "links/verbs/nic.h"

/* The keys are local ones for this context's memory, and remote ones for a peer's. */
typedef struct cc_verbs_mr {
    uint64_t address;
    uint32_t ordered_key; /* Never has relaxed PCIe ordering. */
    uint32_t bulk_key;    /* May have it. */
    bool holds_signals;
    struct ibv_mr *ordered; /* Null for a peer's memory. */
    struct ibv_mr *relaxed; /* Usually null. */
} cc_verbs_mr_t;

/* CCOMM_ERR_UNSUPPORTED says what is missing. */
ccomm_status_t cc_verbs_register(const cc_nic_t *nic, const cc_region_t *region,
                                 cc_verbs_mr_t *memory);

/* Once it returns, the NIC no longer touches the memory. */
void cc_verbs_deregister(cc_verbs_mr_t *memory);

void write_mr(cc_writer_t *writer, const cc_verbs_mr_t *memory);
cc_verbs_mr_t read_mr(cc_reader_t *reader);

#endif
