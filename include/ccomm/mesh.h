/* A mesh gives a kernel every rank's region, and channels to each rank, itself included. */
#ifndef CCOMM_MESH_H
#define CCOMM_MESH_H

#include <ccomm/setup.h>

CCOMM_BEGIN_DECLS

typedef struct ccomm_mesh ccomm_mesh_t;

/** All ranks must give the same `kind` and `channels`. The rest is each rank's own choice. */
typedef struct ccomm_mesh_config {
    size_t struct_size;
    /**
     * By default, a pair of ranks gets memory channels if each can map the other's region, and
     * ports otherwise. A rank's channels to itself are ports only if this says so and the
     * communicator forces no link other than dma.
     */
    ccomm_channel_kind_t kind;
    int channels; /**< To each rank. 1 by default. */
    /** By default CCOMM_RING_DEPTH, halved down to 64 for each doubling of `channels` past 8. */
    int ring_depth;
    int own_queue;                          /**< As in ccomm_channel_config_t. */
    ccomm_memory_kind_t mem_signal_memory;  /**< The `signal_memory` of its memory channels. */
    ccomm_memory_kind_t port_signal_memory; /**< The `signal_memory` of its ports. */
} ccomm_mesh_config_t;

#define CCOMM_MESH_CONFIG_INIT                                 \
    {sizeof(ccomm_mesh_config_t), CCOMM_CHANNEL_AUTO, 0, 0, 0, \
     CCOMM_MEMORY_DEVICE,         CCOMM_MEMORY_DEVICE}

/** What a mesh holds for one rank. Closing its channels or an import gives CCOMM_ERR_INVALID. */
typedef struct ccomm_peer_info {
    size_t struct_size;
    ccomm_channel_set_t *channels;
    ccomm_memory_t
        *memory;  /**< Null if that rank gave no region, or for this rank's once closed. */
    size_t bytes; /**< The size of that rank's region. */
    ccomm_channel_kind_t kind;
    int reserved;
} ccomm_peer_info_t;

#define CCOMM_PEER_INFO_INIT {sizeof(ccomm_peer_info_t), NULL, NULL, 0, CCOMM_CHANNEL_AUTO, 0}

/**
 * Shares `memory` with every rank and opens the channels. Regions may differ in size, and any rank
 * may give null. The region stays the caller's. Once it is closed, this rank's kernels find it
 * empty.
 *
 * It blocks and fails as ccomm_setup_finish() does, and uses none of the caller's tags. All ranks
 * make their calls of this and ccomm_mesh_share() in the same order, one at a time.
 */
CCOMM_API ccomm_status_t ccomm_mesh_create(ccomm_comm_t *comm, ccomm_memory_t *memory,
                                           const ccomm_mesh_config_t *config, ccomm_mesh_t **mesh);

/**
 * Gives a mesh over another region that uses the same channels as `mesh`, and so opens none. The
 * channels last until both meshes are closed, in either order. Where two ranks have memory channels
 * and cannot map the new region, both fail with CCOMM_ERR_UNSUPPORTED; other ranks may succeed.
 */
CCOMM_API ccomm_status_t ccomm_mesh_share(ccomm_mesh_t *mesh, ccomm_memory_t *memory,
                                          ccomm_mesh_t **shared);

/*
 * The same two calls as requests in a batch, which then involves every rank. A batch's n-th such
 * request is matched with the n-th in each other rank's batch.
 */
CCOMM_API ccomm_status_t ccomm_setup_mesh(ccomm_setup_t *setup, ccomm_memory_t *memory,
                                          const ccomm_mesh_config_t *config, ccomm_mesh_t **mesh);
CCOMM_API ccomm_status_t ccomm_setup_mesh_share(ccomm_setup_t *setup, ccomm_mesh_t *mesh,
                                                ccomm_memory_t *memory, ccomm_mesh_t **shared);

CCOMM_API ccomm_status_t ccomm_mesh_handle_versioned(ccomm_mesh_t *mesh, int layout_version,
                                                     ccomm_peers_t *peers);

/** Gives a kernel's handle, for the functions of <ccomm/device/mesh.h>. */
static inline ccomm_status_t ccomm_mesh_handle(ccomm_mesh_t *mesh, ccomm_peers_t *peers)
{
    return ccomm_mesh_handle_versioned(mesh, CCOMM_LAYOUT_VERSION, peers);
}

/** Gives one rank's channels and region, for the calls of <ccomm/transfer.h>. */
CCOMM_API ccomm_status_t ccomm_mesh_peer_info(ccomm_mesh_t *mesh, int rank,
                                              ccomm_peer_info_t *info);

/** Closes this rank's end, on the terms of ccomm_channel_set_close(). It waits for no other. */
CCOMM_API ccomm_status_t ccomm_mesh_close(ccomm_mesh_t *mesh);

CCOMM_END_DECLS

#endif
