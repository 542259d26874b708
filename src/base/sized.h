/*
 * Structs that start with their size, so that programs and the library can differ in age.
 * libccomm_collectives compiles in a hidden copy, so this uses the public API alone.
 */
#ifndef CC_BASE_SIZED_H
#define CC_BASE_SIZED_H

#include <ccomm/types.h>

/*
 * Copies the caller's config into `full`, with zeros for what it lacks; null gives all zeros.
 * Fields newer than this library must be zero.
 */
ccomm_status_t cc_sized_read(const char *type, const void *given, void *full, size_t full_bytes);

/* A config's `reserved` must be zero too, so that a later release can give it a meaning. */
ccomm_status_t cc_check_reserved(const char *type, int reserved);

/* Fills as much of the caller's struct as it has room for, and keeps its size field. */
ccomm_status_t cc_sized_write(const char *type, const void *full, size_t full_bytes, void *given);

ccomm_status_t cc_check_layout_version(int layout_version);

#endif
