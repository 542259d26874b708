/* What the device tests share: patterned data, imports within this process, and leak counts. */
#ifndef TESTS_DEVICE_FIXTURE_H
#define TESTS_DEVICE_FIXTURE_H

#include "device/device.h"
#include "support/holdings.h"
#include "support/test.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* Exits with EXIT_SKIPPED, saying why, unless there is a GPU. */
void require_gpu(void);

uint64_t soon(void);

cc_device_t *open_device(ccomm_device_kind_t kind, int index);
cc_buffer_t *alloc_buffer(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind);
cc_buffer_t *register_buffer(cc_device_t *device, void *address, size_t bytes);

ccomm_status_t try_import_here(cc_device_t *device, cc_buffer_t *buffer, cc_buffer_t **imported);
cc_buffer_t *import_here(cc_device_t *device, cc_buffer_t *buffer);

/* Seed 0 gives zeros. */
void fill(cc_buffer_t *buffer, unsigned seed);
bool holds(cc_buffer_t *buffer, unsigned seed);

/* The device must be entered. */
void finish_stream(cc_stream_t *stream);

/* Copies on a stream of the target's device, and waits. */
void copy_by_stream(cc_buffer_t *to, cc_buffer_t *from);

/* Counts the mappings of the library's own host memory. */
int count_shared_mappings(void);

#endif
