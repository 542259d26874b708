/*
 * A mapping is some memory as this process has mapped it: allocated, imported from another process,
 * or borrowed from the application. All the buffers of a process that name the same memory share
 * one mapping, which counts its references. A mapping belongs to no device, so it can outlive the
 * one that made it.
 */
#ifndef CC_DEVICE_MAPPING_H
#define CC_DEVICE_MAPPING_H

#include "base/list.h"
#include "base/status.h"
#include "base/wire.h"

typedef struct cc_mapping cc_mapping_t;

/* Names memory across processes. Serials are never reused, unlike addresses. */
typedef struct cc_mapping_id {
    uint64_t process;
    uint64_t serial;
    uint64_t scope; /* 0, unless a back end numbers the memory in a way of its own. */
} cc_mapping_id_t;

struct cc_device;

/* A range of addresses that a device keeps from reuse, after their mapping has ended. */
typedef struct cc_reservation {
    char *base;
    size_t bytes;
    size_t mapped_bytes; /* How many of them, from the start, have spare pages behind them. */
    void (*end)(struct cc_device *device, const struct cc_reservation *reservation);
} cc_reservation_t;

typedef struct cc_mapping_type {
    bool on_gpu;
    bool borrowed; /* It is the application's memory, which ending it leaves alone. */

    /* Writes what another process needs to map it. */
    ccomm_status_t (*share)(cc_mapping_t *mapping, cc_writer_t *writer);
    void (*destroy)(cc_mapping_t *mapping);

    /* Optional. Fails if the application has freed the borrowed memory. The device is entered. */
    ccomm_status_t (*check_alive)(cc_mapping_t *mapping);

    /*
     * Optional. Destroys the mapping but keeps its addresses reserved, or gives zeros if it could
     * not keep them.
     */
    cc_reservation_t (*destroy_keeping_addresses)(cc_mapping_t *mapping, struct cc_device *device);
} cc_mapping_type_t;

struct cc_mapping {
    const cc_mapping_type_t *type;
    cc_mapping_id_t id;
    char *base;
    size_t bytes;
    bool ends_at_once; /* Destroying it never waits for a GPU's kernels. */
    bool holds_state;  /* See cc_buffer_mark_as_state(). */
    size_t references;
    cc_list_t node;
};

#define cc_fail_malformed_export()                                                    \
    cc_fail(CCOMM_ERR_MISMATCH, "the peer's description of its memory is malformed; " \
                                "run the same version of ccomm on every rank")

/* Gives a new id, for memory that originates in this process. */
cc_mapping_id_t cc_mapping_new_id(void);

/* Adds a filled-in mapping to the process's table, and gives the caller its first reference. */
void cc_mapping_publish(cc_mapping_t *mapping, cc_mapping_id_t id);

/* Finds a mapping in the process's table. Gives a new reference to it, or null. */
cc_mapping_t *cc_mapping_find(cc_mapping_id_t id);

/* The same for host memory that this process allocated through ccomm, and that holds the range. */
cc_mapping_t *cc_mapping_find_host_allocation(const char *address, size_t bytes);

/* Drops a reference. The last one destroys the mapping, which can wait for a GPU's kernels. */
void cc_mapping_release(cc_mapping_t *mapping);

/*
 * Drops a reference. If that was the last, it returns true, and the caller must destroy the
 * mapping.
 */
bool cc_mapping_unref(cc_mapping_t *mapping);

static inline size_t cc_round_up(size_t value, size_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* Mappings of host memory, which every back end uses. */

/* Allocates zeroed pages behind a descriptor, which other processes can map. */
ccomm_status_t cc_host_memory_alloc(size_t bytes, cc_mapping_t **mapping);

ccomm_status_t cc_host_memory_import(cc_mapping_id_t id, size_t bytes, cc_reader_t *reader,
                                     cc_mapping_t **mapping);

/* Makes a mapping of the application's own memory, which only this process can reach. */
ccomm_status_t cc_host_memory_borrow(char *address, size_t bytes, cc_mapping_t **mapping);

#endif
