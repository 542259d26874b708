/* Blocks of host memory, which every back end uses. */
#ifndef CC_DEVICE_HOST_HOST_MEMORY_H
#define CC_DEVICE_HOST_HOST_MEMORY_H

#include "device/block.h"

/* Zeroed pages behind a descriptor that other processes can map. */
ccomm_status_t cc_host_memory_alloc(size_t bytes, cc_mapping_t **mapping);

ccomm_status_t cc_host_memory_import(cc_mapping_id_t id, size_t bytes, cc_reader_t *reader,
                                     cc_mapping_t **mapping);

/* The application's own memory, which only this process can reach. */
ccomm_status_t cc_host_memory_borrow(char *address, size_t bytes, cc_mapping_t **mapping);

#endif
