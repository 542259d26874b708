/*
 * An object forms in three batches: channels, which show who can be mapped; pipes, beside which the
 * ranks trade their facts; and the scratch that those facts lay out. A request that fails fails its
 * batch, so only the batches are checked.
 */
#include <stdio.h>
#include <stdlib.h>

#include "config.h"
#include "layout.h"
#include "regions.h"

enum {
    BLOCKS_IN_A_NODE = 32,
    BLOCKS_ACROSS_NODES = 16,
};

typedef struct facts {
    uint64_t version;
    uint64_t scratch_bytes;
    uint64_t algorithm;
    uint32_t lanes;
    uint32_t maps_its_node;
} facts_t;

static facts_t own_facts(const cc_coll_t *coll)
{
    facts_t facts = {CCOMM_COLL_LAYOUT_VERSION, coll->config.scratch_bytes, coll->config.algorithm,
                     coll->lanes, coll->gpu_ranks == 0 || coll->gpu_ranks == coll->size};
    for (int peer = 0; peer < coll->size; peer++)
        if (coll->peers[peer].node == coll->peers[coll->rank].node)
            facts.maps_its_node &= coll->peers[peer].is_mapped;
    return facts;
}

/* Each rank sent them before it joined the batch that has just ended, so none is long in coming. */
static ccomm_status_t agree_on_facts(cc_coll_t *coll)
{
    facts_t own = own_facts(coll);
    int dissenter = -1;
    coll->nodes_are_mapped = true;
    for (int peer = 0; peer < coll->size; peer++) {
        facts_t facts;
        ccomm_status_t status =
            ccomm_comm_receive(coll->comm, peer, CCOMM_COLL_TAG, &facts, sizeof facts);
        if (status != CCOMM_OK)
            return status;
        if (facts.version != own.version || facts.scratch_bytes != own.scratch_bytes ||
            facts.algorithm != own.algorithm)
            dissenter = peer;
        coll->lanes = facts.lanes < coll->lanes ? facts.lanes : coll->lanes;
        coll->nodes_are_mapped &= facts.maps_its_node != 0;
    }
    if (dissenter >= 0)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "ranks %d and %d differ in their scratch, algorithm or library",
                            coll->rank, dissenter);
    return CCOMM_OK;
}

static ccomm_status_t become_ready(cc_coll_t *coll)
{
    ccomm_status_t status = cc_coll_publish(coll);
    coll->is_ready = status == CCOMM_OK;
    return status;
}

static ccomm_status_t allocate_scratch(cc_coll_t *coll)
{
    ccomm_status_t status = cc_coll_lay_out(coll);
    if (status == CCOMM_OK)
        status = ccomm_memory_alloc(coll->context, coll->layout.scratch_bytes, CCOMM_MEMORY_DEVICE,
                                    &coll->scratch);
    if (status != CCOMM_OK)
        return status;
    coll->scratch_address = cc_coll_address(coll->scratch);
    if (coll->layout.far_half == 0)
        return CCOMM_OK;
    return ccomm_memory_alloc(coll->context, 2 * coll->layout.far_half, CCOMM_MEMORY_HOST,
                              &coll->far_region);
}

static ccomm_status_t share_scratch(cc_coll_t *coll)
{
    ccomm_status_t status = agree_on_facts(coll);
    if (status == CCOMM_OK)
        status = allocate_scratch(coll);
    if (status == CCOMM_OK)
        status = cc_coll_begin_setup(coll, become_ready);
    if (status != CCOMM_OK)
        return status;
    for (int peer = 0; peer < coll->size; peer++)
        if (peer != coll->rank && cc_coll_is_near(coll, peer)) {
            ccomm_setup_share(coll->setup, peer, coll->scratch);
            ccomm_setup_import(coll->setup, peer, &coll->peers[peer].scratch);
        }
    if (coll->far_region)
        ccomm_setup_mesh_share(coll->setup, coll->channels, coll->far_region, &coll->far_mesh);
    return CCOMM_OK;
}

static void request_pipe(cc_coll_t *coll, int peer)
{
    bool is_mapped = coll->peers[peer].is_mapped;
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = is_mapped ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT;
    config.count = cc_coll_pipe_streams(coll);
    config.signal_memory = is_mapped ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST;
    config.buffer_memory = config.signal_memory;
    ccomm_setup_pipe(coll->setup, peer, cc_coll_pipe_capacity(coll, peer), &config,
                     &coll->peers[peer].pipe);
}

static ccomm_status_t open_pipes(cc_coll_t *coll)
{
    ccomm_status_t status = CCOMM_OK;
    for (int peer = 0; peer < coll->size && status == CCOMM_OK; peer++) {
        ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
        status = ccomm_mesh_peer_info(coll->channels, peer, &info);
        coll->peers[peer].is_mapped = info.kind == CCOMM_CHANNEL_MEMORY;
    }
    facts_t facts = own_facts(coll);
    for (int peer = 0; peer < coll->size && status == CCOMM_OK; peer++)
        status = ccomm_comm_send(coll->comm, peer, CCOMM_COLL_TAG, &facts, sizeof facts);
    if (status == CCOMM_OK)
        status = cc_coll_begin_setup(coll, share_scratch);
    for (int peer = 0; peer < coll->size && status == CCOMM_OK; peer++)
        if (peer != coll->rank)
            request_pipe(coll, peer);
    return status;
}

static ccomm_status_t open_channels(cc_coll_t *coll)
{
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.channels = coll->config.max_blocks;
    config.port_signal_memory = CCOMM_MEMORY_HOST;
    /* A lane never has more than two rounds and a flush under way. */
    config.ring_depth = 8;
    ccomm_status_t status = cc_coll_begin_setup(coll, open_pipes);
    if (status != CCOMM_OK)
        return status;
    ccomm_setup_mesh(coll->setup, NULL, &config, &coll->channels);
    return ccomm_setup_start(coll->setup);
}

static ccomm_status_t locate_ranks(cc_coll_t *coll)
{
    coll->smallest_node = coll->size;
    for (int peer = 0; peer < coll->size; peer++) {
        ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
        ccomm_status_t status = ccomm_comm_rank_info(coll->comm, peer, &info);
        if (status != CCOMM_OK)
            return status;
        if (info.device_kind == CCOMM_DEVICE_HIP)
            return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                                "libccomm_collectives has no kernels for AMD GPUs, and rank %d is "
                                "on one: use channels or a mesh from your own kernel",
                                peer);
        coll->peers[peer] =
            (cc_coll_peer_t){info.node, info.local_rank, .local_size = info.local_size};
        coll->node_count = info.node_count;
        coll->gpu_ranks += info.device_kind != CCOMM_DEVICE_CPU;
        if (info.local_size < coll->smallest_node)
            coll->smallest_node = info.local_size;
        if (info.local_size > coll->largest_node)
            coll->largest_node = info.local_size;
    }
    return CCOMM_OK;
}

static ccomm_status_t open_runner(cc_coll_t *coll)
{
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    ccomm_status_t status = ccomm_comm_context(coll->comm, &coll->context);
    if (status == CCOMM_OK)
        status = ccomm_context_info(coll->context, &info);
    if (status != CCOMM_OK)
        return status;
    if (info.device_kind != CCOMM_DEVICE_CPU)
        return cc_coll_open_gpu_runner(info.device_index, &coll->runner);
    coll->runner = cc_coll_cpu_runner();
    return CCOMM_OK;
}

/* Blocks wait for other ranks' blocks, so all ranks on a GPU must fit it together. */
static ccomm_status_t count_lanes(cc_coll_t *coll)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_status_t status = ccomm_comm_rank_info(coll->comm, coll->rank, &info);
    if (status != CCOMM_OK)
        return status;
    int *most = &coll->config.max_blocks;
    if (*most == 0 && coll->gpu_ranks == 0)
        *most = 1;
    else if (*most == 0)
        *most = coll->node_count > 1 ? BLOCKS_ACROSS_NODES : BLOCKS_IN_A_NODE;
    uint32_t fit = coll->runner->resident_blocks / (uint32_t)info.ranks_on_device;
    if (fit < 2)
        return cc_coll_fail(
            CCOMM_ERR_LIMIT, "%d ranks share a GPU that runs %u blocks at once: start at most %u",
            info.ranks_on_device, coll->runner->resident_blocks, coll->runner->resident_blocks / 2);
    coll->lanes = fit < (uint32_t)*most ? fit : (uint32_t)*most;
    return CCOMM_OK;
}

/* Closing fails harmlessly for what the communicator or the context has already closed. */
static void free_object(cc_coll_t *coll)
{
    char callers_text[1024];
    snprintf(callers_text, sizeof callers_text, "%s", ccomm_last_error());
    ccomm_setup_cancel(coll->setup);
    if (coll->runner) {
        coll->runner->drain(coll->runner);
        coll->runner->close(coll->runner);
    }
    for (int i = 0; i < CCOMM_COLL_MAX_REGIONS; i++)
        cc_coll_forget_region(coll, i);
    for (int peer = 0; peer < coll->size; peer++) {
        ccomm_pipe_set_close(coll->peers[peer].pipe);
        ccomm_memory_close(coll->peers[peer].scratch);
    }
    ccomm_mesh_close(coll->channels);
    ccomm_mesh_close(coll->far_mesh);
    ccomm_memory_close(coll->far_region);
    ccomm_memory_close(coll->scratch);
    pthread_mutex_destroy(&coll->lock);
    free(coll);
    ccomm_set_last_error("%s", callers_text);
}

static ccomm_status_t begin(cc_coll_t *coll, const ccomm_coll_config_t *config)
{
    ccomm_status_t status = cc_coll_read_config(config, &coll->config);
    if (status == CCOMM_OK)
        status = ccomm_comm_rank(coll->comm, &coll->rank);
    if (status == CCOMM_OK)
        status = locate_ranks(coll);
    if (status == CCOMM_OK)
        status = open_runner(coll);
    if (status == CCOMM_OK)
        status = count_lanes(coll);
    return status == CCOMM_OK ? open_channels(coll) : status;
}

static ccomm_status_t create(ccomm_comm_t *comm, const ccomm_coll_config_t *config, bool wait,
                             ccomm_coll_t **handle)
{
    if (!handle)
        return cc_coll_fail(CCOMM_ERR_INVALID, "the pointer to the new ccomm_coll_t is null");
    int size;
    ccomm_status_t status = ccomm_comm_size(comm, &size);
    if (status != CCOMM_OK)
        return status;
    cc_coll_t *coll = calloc(1, sizeof *coll + (size_t)size * sizeof *coll->peers);
    if (!coll)
        return cc_coll_fail_no_memory();
    pthread_mutex_init(&coll->lock, NULL);
    coll->comm = comm;
    coll->size = size;
    coll->registering = -1;
    status = begin(coll, config);
    if (status == CCOMM_OK && wait)
        status = cc_coll_advance(coll, true);
    if (status != CCOMM_OK) {
        free_object(coll);
        return status;
    }
    cc_coll_open(coll);
    *handle = coll->handle;
    return CCOMM_OK;
}

ccomm_status_t ccomm_coll_create(ccomm_comm_t *comm, const ccomm_coll_config_t *config,
                                 ccomm_coll_t **coll)
{
    return create(comm, config, true, coll);
}

ccomm_status_t ccomm_coll_start(ccomm_comm_t *comm, const ccomm_coll_config_t *config,
                                ccomm_coll_t **coll)
{
    return create(comm, config, false, coll);
}

ccomm_status_t ccomm_coll_test(ccomm_coll_t *handle)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    if (!coll->is_ready && !coll->setup)
        status = cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_coll_t's creation failed: destroy it");
    else
        status = cc_coll_settle_region(coll, cc_coll_advance(coll, false));
    return cc_coll_unuse(coll, status);
}

ccomm_status_t ccomm_coll_destroy(ccomm_coll_t *handle)
{
    if (!handle)
        return CCOMM_OK;
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    cc_coll_close(coll);
    free_object(coll);
    return CCOMM_OK;
}
