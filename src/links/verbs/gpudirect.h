/* Tests whether a NIC really reaches the GPU memory that it has registered. */
#ifndef CC_LINKS_VERBS_GPUDIRECT_H
#define CC_LINKS_VERBS_GPUDIRECT_H

#include "links/verbs/nic.h"

enum {
    CC_GPUDIRECT_TEST_BYTES = 4096
};

/*
 * Overwrites that many bytes of registered GPU memory, and reads them back. It needs no peer, never
 * calls the GPU's driver, and ends within seconds. It fails only if the GPU's memory is at fault: a
 * test that cannot be run is logged, and passes.
 */
ccomm_status_t cc_gpudirect_test(cc_nic_t *nic, uint64_t address, uint32_t rkey);

#endif
