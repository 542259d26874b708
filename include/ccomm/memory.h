/* Regions of memory that channels can name: this rank's own, and those imported from peers. */
#ifndef CCOMM_MEMORY_H
#define CCOMM_MEMORY_H

#include <ccomm/context.h>

CCOMM_BEGIN_DECLS

typedef struct ccomm_memory ccomm_memory_t;

/** How many regions, its own and imported, a context can have open. */
#define CCOMM_MAX_REGIONS 65535

/**
 * A context keeps the addresses of its most recently closed regions from reuse, up to this many
 * regions and bytes.
 */
#define CCOMM_QUARANTINED_REGIONS 1024
#define CCOMM_QUARANTINED_BYTES ((size_t)64 << 30)

typedef enum ccomm_memory_kind {
    CCOMM_MEMORY_DEVICE = 0, /**< GPU memory. A CPU context takes host memory for it. */
    CCOMM_MEMORY_HOST = 1,   /**< Host memory, which a GPU context pins. */
} ccomm_memory_kind_t;

typedef struct ccomm_memory_info_s {
    size_t struct_size;
    void *address;      /**< For this rank's kernels. Null for an import that cannot be mapped. */
    void *host_address; /**< For this process's CPU code. Null for GPU memory. */
    size_t bytes;
    ccomm_memory_kind_t kind;
    int peer; /**< The rank that it was imported from, or -1 for the context's own. */
} ccomm_memory_info_t;

#define CCOMM_MEMORY_INFO_INIT {sizeof(ccomm_memory_info_t), NULL, NULL, 0, CCOMM_MEMORY_DEVICE, -1}

/** Allocates zeroed memory that peers can map. Their imports outlive this rank's close or death. */
CCOMM_API ccomm_status_t ccomm_memory_alloc(ccomm_context_t *context, size_t bytes,
                                            ccomm_memory_kind_t kind, ccomm_memory_t **memory);

/**
 * Registers the caller's memory: any part of a cudaMalloc() allocation, virtual memory over one or
 * more chunks, or host memory, pinned or not. No other rank takes part. The memory must outlive
 * this handle and every import of it. Host memory can be mapped only within this process, unless
 * a CPU context registers a part of what ccomm_memory_alloc() gave.
 *
 * Host calls that name the region give CCOMM_ERR_INVALID if its allocation has had a cudaFree().
 * Peers' ports and host calls fail once they hear that it is closed, or that this rank has left.
 * Kernels on memory channels are not checked for either.
 */
CCOMM_API ccomm_status_t ccomm_memory_register(ccomm_context_t *context, void *address,
                                               size_t bytes, ccomm_memory_t **memory);

/** Describes a region or an import. A null `address` means that only ports reach it. */
CCOMM_API ccomm_status_t ccomm_memory_info(ccomm_memory_t *memory, ccomm_memory_info_t *info);

CCOMM_API ccomm_status_t ccomm_memory_ref_versioned(ccomm_memory_t *memory, int layout_version,
                                                    ccomm_ref_t *ref);

/** Gives a ref to the region's first byte. */
static inline ccomm_status_t ccomm_memory_ref(ccomm_memory_t *memory, ccomm_ref_t *ref)
{
    return ccomm_memory_ref_versioned(memory, CCOMM_LAYOUT_VERSION, ref);
}

/**
 * Copies host bytes into a mapped region, and blocks until they are there. It is not ordered with
 * any stream or channel. With ccomm_memory_read(), it lets one program serve GPU and CPU ranks.
 * In host memory, a copy of one aligned word of 8 bytes is atomic.
 */
CCOMM_API ccomm_status_t ccomm_memory_write(ccomm_memory_t *memory, size_t offset, const void *data,
                                            size_t bytes);

/** Copies out of a mapped region into host bytes, on the terms of ccomm_memory_write(). */
CCOMM_API ccomm_status_t ccomm_memory_read(ccomm_memory_t *memory, size_t offset, void *data,
                                           size_t bytes);

/**
 * Frees, unregisters or unmaps the region. Kernels must have finished with it. Port transfers that
 * have started finish first, and later requests that name it fail. Closing plain host memory that a
 * GPU context registered waits for the GPU's queued kernels, as the driver demands. A stale ref
 * reaches no later region while the addresses are in quarantine, unless you registered the memory.
 * A mesh that was given the region finds it empty from then on.
 *
 * If a transfer outlasts CCOMM_SETUP_TIMEOUT, it returns CCOMM_ERR_TIMEOUT, but the region is
 * closed all the same.
 */
CCOMM_API ccomm_status_t ccomm_memory_close(ccomm_memory_t *memory);

CCOMM_END_DECLS

#endif
