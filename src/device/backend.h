/*
 * The interface between this layer's common code and its back ends: cpu.c, cuda/ and hip/. A new
 * kind of GPU fills in a cc_backend_t, and is added to the list in open.c. The common code checks
 * all arguments before they reach a back end.
 *
 * A device is "entered" while it is the calling thread's current one: see cc_device_enter().
 */
#ifndef CC_DEVICE_BACKEND_H
#define CC_DEVICE_BACKEND_H

#include <pthread.h>
#include <stdatomic.h>

#include "device/device.h"
#include "device/mapping.h"
#include "device/usage.h"

/* What lies behind a cc_buffer_t: one device's reference to a part of a mapping. */
typedef struct cc_view {
    cc_buffer_t buffer;
    cc_mapping_t *mapping;
    size_t offset;
    bool imported;
    bool pinned;              /* The back end has something to undo in detach(). */
    _Atomic cc_usage_t usage; /* Not idle once a copy has missed its deadline. */
    cc_list_t retired_node;
    bool is_in_process;       /* The proxy process has mapped it. */
    char *why_not_in_process; /* Or why it could not. */
} cc_view_t;

typedef struct cc_stream_ops {
    ccomm_status_t (*create)(cc_device_t *device, cc_stream_t **stream);
    void (*destroy)(cc_stream_t *stream);
    ccomm_status_t (*copy)(cc_stream_t *stream, void *to, const void *from, size_t bytes);
    ccomm_status_t (*copy_rows)(cc_stream_t *stream, void *to, size_t to_pitch, const void *from,
                                size_t from_pitch, size_t row_bytes, size_t rows);
    ccomm_status_t (*store)(cc_stream_t *stream, void *word, uint64_t value);
    ccomm_status_t (*test)(cc_stream_t *stream);
    void *(*handle)(cc_stream_t *stream);
} cc_stream_ops_t;

/*
 * The operations that only a GPU has. Those that take a device or a view need that device entered.
 */
typedef struct cc_gpu_ops {
    ccomm_status_t (*alloc)(cc_device_t *device, size_t bytes, cc_mapping_t **mapping);

    /* Maps what cc_mapping_type_t.share() wrote in another process. */
    ccomm_status_t (*import)(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                             cc_reader_t *reader, cc_mapping_t **mapping);

    /* These serve the bounce buffer of blocking copies. Freeing needs no device entered. */
    ccomm_status_t (*alloc_pinned)(cc_device_t *device, size_t bytes, void **memory);
    void (*free_pinned)(cc_device_t *device, void *memory);

    /* What to tell a user whose copies are stuck behind a kernel. */
    const char *stall_remedy;

    ccomm_status_t (*load)(cc_device_t *device, cc_image_t *image, const char *name,
                           cc_kernel_t **loaded);
    ccomm_status_t (*launch)(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                             unsigned threads, const void *parameter, void *stream);

    /* Waits for the kernels and copies that are queued on the GPU. */
    ccomm_status_t (*drain)(cc_device_t *device, ccomm_spare_t spare);

    /* Asks about another GPU, and needs no device entered. It is null if there is no such query. */
    bool (*has_peer_atomics)(cc_device_t *device, const unsigned char *uuid);

    /* Each is null if the back end has no such way to a NIC. */
    ccomm_status_t (*export_dmabuf)(cc_view_t *view, char *address, size_t bytes, int *fd);
    ccomm_status_t (*prepare_peermem)(cc_view_t *view);
} cc_gpu_ops_t;

typedef struct cc_backend {
    ccomm_device_kind_t kind;
    ccomm_status_t (*count)(int *count);

    /* Null, or a cheap way for CCOMM_DEVICE_AUTO to pass over the back end without loading it. */
    bool (*is_absent)(void);

    /* Allocates a struct that starts with a cc_device_t, and fills in its info. */
    ccomm_status_t (*open)(int index, cc_device_t **device);
    void (*close)(cc_device_t *device);

    ccomm_status_t (*bind_thread)(cc_device_t *device);
    ccomm_status_t (*enter)(cc_device_t *device, int *saved);
    void (*leave)(cc_device_t *device, int saved);

    /*
     * Gives a mapping that contains a range of the application's memory, usually a new and borrowed
     * one. The device must be entered.
     */
    ccomm_status_t (*borrow)(cc_device_t *device, char *address, size_t bytes,
                             cc_mapping_t **mapping);

    /*
     * Lets the entered device reach the view. It replaces the view's address if the device sees the
     * memory at another one than the mapping's.
     */
    ccomm_status_t (*attach)(cc_view_t *view);

    /*
     * Undoes attach(), which can wait for a GPU's kernels. The device is not entered, because its
     * driver may have shut down.
     */
    void (*detach)(cc_view_t *view);

    const cc_gpu_ops_t *gpu;        /* Null for the CPU. */
    const cc_stream_ops_t *streams; /* Null for the CPU. */
} cc_backend_t;

/* The addresses of ended mappings, oldest first. retire.c explains why they are kept. */
typedef struct cc_quarantine {
    bool is_open;
    pthread_mutex_t lock;
    cc_reservation_t ring[CCOMM_QUARANTINED_REGIONS];
    size_t oldest;
    size_t count;
    size_t bytes;
} cc_quarantine_t;

void cc_quarantine_open(cc_device_t *device);

/* Gives all the quarantined addresses back. Mappings that end afterwards are not quarantined. */
void cc_quarantine_close(cc_device_t *device);

/*
 * The pinned bounce buffer and the stream of a GPU's blocking copies. One thread uses them at a
 * time. All the functions below but cc_staging_close() need the device entered.
 */
typedef struct cc_staging {
    pthread_mutex_t lock;
    pthread_cond_t freed;
    bool busy;
    cc_stream_t *stream;
    void *bounce;
} cc_staging_t;

ccomm_status_t cc_staging_open(cc_device_t *device);
void cc_staging_close(cc_device_t *device);

ccomm_status_t cc_staging_zero(cc_device_t *device, char *address, size_t bytes);
ccomm_status_t cc_staging_write(cc_device_t *device, char *address, const void *data, size_t bytes,
                                uint64_t deadline);
ccomm_status_t cc_staging_read(cc_device_t *device, const char *address, void *data, size_t bytes,
                               uint64_t deadline);

/* Measures how long the driver holds up one stream. One thread at a time may call on the stream. */
typedef struct cc_stall_meter {
    cc_list_t node;
    atomic_uint_least64_t entered; /* When the running call began, or 0. */
    uint64_t from;                 /* The latest stall, which may still grow. */
    uint64_t until;
    atomic_uint_least64_t worst_length; /* The longest of the recent stalls. */
    atomic_uint_least64_t worst_until;
} cc_stall_meter_t;

typedef struct cc_process cc_process_t;

struct cc_device {
    const cc_backend_t *backend;
    cc_device_info_t info;
    cc_logger_t logger;
    int numa_node; /* Where its host memory and its proxy belong, or -1. */
    pthread_mutex_t retired_lock;
    cc_list_t retired;
    size_t retired_bytes;

    cc_quarantine_t quarantine;
    cc_staging_t staging;  /* Only on a GPU. */
    cc_process_t *process; /* The proxy process, or null. */
};

struct cc_stream {
    const cc_stream_ops_t *ops;
    cc_device_t *device;
    cc_stall_meter_t meter;
};

extern const cc_backend_t cc_host_backend;
extern const cc_backend_t cc_cuda_backend;
extern const cc_backend_t cc_hip_backend;

/* Call it right after a back end's count(), whose error text says why if it counted no GPU. */
ccomm_status_t cc_check_gpu_index(int index, int count, const char *visibility_variable);

#define cc_fail_other_gpu(address, theirs, ours)                                         \
    cc_fail(CCOMM_ERR_INVALID,                                                           \
            "%p is memory of GPU %d, and this context is on GPU %d; register it with a " \
            "context on its own GPU",                                                    \
            (void *)(address), theirs, ours)

#define cc_fail_past_allocation(address, bytes, room)                                              \
    cc_fail(CCOMM_ERR_RANGE, "%zu bytes at %p pass the end of their allocation, after %zu", bytes, \
            (void *)(address), room)

#define cc_fail_pitches(from_pitch, to_pitch)                                               \
    cc_fail(CCOMM_ERR_UNSUPPORTED,                                                          \
            "the driver refuses pitches of %zu and %zu bytes; copy row by row", from_pitch, \
            to_pitch)

static inline cc_view_t *cc_view_of(cc_buffer_t *buffer)
{
    return CC_CONTAINER(buffer, cc_view_t, buffer);
}

#endif
