/* Counters that kernels of any rank of a mesh add to. <ccomm/device/counter.h> has their calls. */
#ifndef CCOMM_COUNTERS_H
#define CCOMM_COUNTERS_H

#include <ccomm/mesh.h>

CCOMM_BEGIN_DECLS

typedef struct ccomm_counter_array ccomm_counter_array_t;

/** The most counters that an array has on each rank. */
#define CCOMM_MAX_COUNTERS 65536

/** All ranks must give the same `count` and `memory`. */
typedef struct ccomm_counter_config {
    size_t struct_size;
    int count; /**< On each rank. 0 means 1. */
    ccomm_memory_kind_t memory;
    /**
     * Gives each source rank a slot of its own, and keeps this rank from using atomics on a peer's
     * memory, even where they would work. A wait that times out can then name a rank.
     */
    int use_slots;
    int reserved;
} ccomm_counter_config_t;

#define CCOMM_COUNTER_CONFIG_INIT {sizeof(ccomm_counter_config_t), 0, CCOMM_MEMORY_DEVICE, 0, 0}

/**
 * Gives every rank counters that start at 0, and that use the channels of `mesh`. Those last until
 * both are closed. All ranks call it, in order with their calls of ccomm_mesh_share() and
 * ccomm_comm_all_gather(), and it blocks and fails as those do.
 */
CCOMM_API ccomm_status_t ccomm_counter_array_create(ccomm_mesh_t *mesh,
                                                    const ccomm_counter_config_t *config,
                                                    ccomm_counter_array_t **array);

CCOMM_API ccomm_status_t ccomm_counter_array_handle_versioned(ccomm_counter_array_t *array,
                                                              int layout_version,
                                                              ccomm_counters_t *counters);

/** Gives a kernel's handle. */
static inline ccomm_status_t ccomm_counter_array_handle(ccomm_counter_array_t *array,
                                                        ccomm_counters_t *counters)
{
    return ccomm_counter_array_handle_versioned(array, CCOMM_LAYOUT_VERSION, counters);
}

/**
 * Closes this rank's counters, on the terms of ccomm_memory_close(). So this rank must have flushed
 * its adds, and have waited for those that peers send it.
 */
CCOMM_API ccomm_status_t ccomm_counter_array_close(ccomm_counter_array_t *array);

CCOMM_END_DECLS

#endif
