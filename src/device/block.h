/*
 * A block is one mapping of some memory, which all the buffers of a process that name that memory
 * share. It belongs to no device, so it outlives the one that made it.
 */
#ifndef CC_DEVICE_BLOCK_H
#define CC_DEVICE_BLOCK_H

#include "base/list.h"
#include "base/status.h"
#include "base/wire.h"

typedef struct cc_block cc_block_t;

/* Names memory across processes. Serials are never reused, unlike addresses. */
typedef struct cc_block_id {
    uint64_t process;
    uint64_t serial;
    uint64_t scope; /* 0, unless a back end numbers the memory in a way of its own. */
} cc_block_id_t;

struct cc_device;

/* Addresses that a device keeps from other uses. */
typedef struct cc_reservation {
    char *base;
    size_t bytes;
    size_t mapped_bytes; /* How many of them, from the start, have spare pages behind them. */
    void (*end)(struct cc_device *device, const struct cc_reservation *reservation);
} cc_reservation_t;

typedef struct cc_block_type {
    bool on_gpu;
    bool borrowed; /* The application's memory, which ending the block leaves alone. */

    /* Writes what another process needs to map it. */
    ccomm_status_t (*share)(cc_block_t *block, cc_writer_t *writer);
    void (*destroy)(cc_block_t *block);

    /* Optional. Fails if the application has freed the borrowed memory. The device is entered. */
    ccomm_status_t (*check_alive)(cc_block_t *block);

    /* Optional. Destroys the block but keeps its addresses, or gives zeros if it could not. */
    cc_reservation_t (*vacate)(cc_block_t *block, struct cc_device *device);
} cc_block_type_t;

struct cc_block {
    const cc_block_type_t *type;
    cc_block_id_t id;
    char *base;
    size_t bytes;
    bool ends_at_once; /* Destroying it never waits for a GPU's kernels. */
    bool holds_state;  /* See cc_buffer_mark_as_state(). */
    size_t references;
    cc_list_t node;
};

#define cc_fail_malformed_offer()                                                     \
    cc_fail(CCOMM_ERR_MISMATCH, "the peer's description of its memory is malformed; " \
                                "run the same version of ccomm on every rank")

/* For memory that originates in this process. */
cc_block_id_t cc_block_new_id(void);

/* Lets cc_block_find() see a filled-in block, and gives the caller its first reference. */
void cc_block_publish(cc_block_t *block, cc_block_id_t id);

/* Gives a new reference, or null. */
cc_block_t *cc_block_find(cc_block_id_t id);

/* The same for host memory that this process allocated through ccomm, and that holds the range. */
cc_block_t *cc_block_find_host_allocation(const char *address, size_t bytes);

/* Dropping the last reference destroys the block, which can wait for a GPU's kernels. */
void cc_block_drop(cc_block_t *block);

/* Drops a reference. After the last it returns true, and the caller must end the block. */
bool cc_block_let_go(cc_block_t *block);

#endif
