/* The objects behind a ccomm_mesh_t. Every function needs the set-up lock. */
#ifndef CC_CHANNELS_MESH_H
#define CC_CHANNELS_MESH_H

#include <ccomm/mesh.h>

#include "core/setup.h"

/* The channels to every rank, which several meshes can use. The sets are the communicator's. */
typedef struct cc_mesh_channels {
    cc_resource_t resource;
    size_t users;
    uint32_t number; /* Tells it from the communicator's others. */
    ccomm_mesh_config_t config;
    ccomm_peers_t peers; /* But for the refs. */
    cc_arena_chunk_t table;
    ccomm_impl_peer_row_t *rows; /* The host's copy. */
    struct cc_mesh_peer {
        ccomm_channel_set_t *set;
        uint32_t their_number; /* What that rank calls the wiring. */
    } by_rank[];
} cc_mesh_channels_t;

typedef struct cc_mesh {
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    cc_mesh_channels_t *channels;
    cc_arena_chunk_t table;
    ccomm_ref_t *refs; /* The host's copy. */

    /* While its batch runs. */
    bool borrows_channels;
    int unaccepted;
    int unconcluded;
    ccomm_mesh_t **output;

    ccomm_memory_t *regions[]; /* The imports are the communicator's. */
} cc_mesh_t;

/* Gives a mesh with no regions and in no list. Without `wiring`, it has a new one with no sets. */
ccomm_status_t cc_mesh_new(cc_comm_t *comm, cc_mesh_channels_t *channels, cc_mesh_t **made);

/* Frees a mesh that never reached its user. */
void cc_mesh_discard(cc_mesh_t *mesh);

/* These leave the handle, the imports and the sets to the caller. */
void cc_mesh_free(cc_mesh_t *mesh, cc_usage_t usage);
void cc_mesh_channels_close(cc_mesh_channels_t *channels);

/* Leaves every region empty for a kernel that still has the mesh's handle. */
void cc_mesh_quarantine_refs(cc_mesh_t *mesh);

/* Copies the refs to the device, and the rows too unless they are borrowed. It can be repeated. */
ccomm_status_t cc_mesh_publish(cc_mesh_t *mesh);

/* Takes over a new mesh, also when it fails, and adds a request for each rank to the batch. */
ccomm_status_t cc_mesh_post(cc_mesh_t *mesh, cc_batch_t *batch);

#endif
