/*
 * Creating and destroying an object. Creation has four stages (see staged_setup.h):
 *
 *   1. The ranks compare their configs, and open channels.
 *   2. They tell each other whether they can map all ranks of their node.
 *   3. They lay out and allocate the scratch accordingly, share it, and open pipes.
 *   4. Each writes the tables that its kernels read, and they compare their tuning files' rules.
 */
#include <stdatomic.h>
#include <stdlib.h>

#include "coll.h"
#include "config.h"
#include "staged_setup.h"

enum {
    BLOCKS_IN_A_NODE = 32,
    BLOCKS_ACROSS_NODES = 16,
};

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

static ccomm_status_t open_executor(cc_coll_t *coll)
{
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    ccomm_status_t status = ccomm_comm_context(coll->comm, &coll->context);
    if (status == CCOMM_OK)
        status = ccomm_context_info(coll->context, &info);
    if (status != CCOMM_OK)
        return status;
    if (info.device_kind != CCOMM_DEVICE_CPU)
        return cc_coll_open_gpu_executor(info.device_index, &coll->config, &coll->executor);
    return cc_coll_open_cpu_executor(&coll->executor);
}

/* Blocks wait for other ranks' blocks, so those of all ranks on a GPU must be resident together. */
static ccomm_status_t count_blocks(cc_coll_t *coll)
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
    uint32_t fit = coll->executor->resident_blocks / (uint32_t)info.ranks_on_device;
    if (fit < 2)
        return cc_coll_fail(CCOMM_ERR_LIMIT,
                            "%d ranks share a GPU that runs %u blocks at once: start at most %u",
                            info.ranks_on_device, coll->executor->resident_blocks,
                            coll->executor->resident_blocks / 2);
    coll->room = coll->executor->room = fit;
    return CCOMM_OK;
}

static ccomm_status_t report_config(cc_coll_t *coll, cc_coll_facts_t *facts)
{
    static atomic_uint_least64_t latest_id;
    ccomm_status_t status = open_executor(coll);
    if (status == CCOMM_OK)
        status = count_blocks(coll);
    if (status == CCOMM_OK)
        status = cc_coll_add_to_failure_table(coll);
    *facts = (cc_coll_facts_t){.layout_version = CCOMM_COLL_LAYOUT_VERSION,
                               .object_id = ++latest_id,
                               .scratch_bytes = coll->config.scratch_bytes,
                               .algorithm = coll->config.algorithm,
                               .max_blocks = (uint32_t)coll->config.max_blocks,
                               .room = coll->room,
                               .has_clusters = coll->executor && coll->executor->has_clusters};
    return status;
}

static ccomm_status_t post_channels(cc_coll_t *coll, ccomm_setup_t *setup)
{
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.channels = coll->config.max_blocks + 1; /* The last is for control words. */
    config.port_signal_memory = CCOMM_MEMORY_HOST;
    /* A block never has more than a signature, two rounds and a flush in a port's FIFO. */
    config.ring_depth = 8;
    return ccomm_setup_mesh(setup, NULL, &config, &coll->channels);
}

static ccomm_status_t compare_with_first(const cc_coll_facts_t *facts, int rank)
{
    const cc_coll_facts_t *first = facts;
    const cc_coll_facts_t *other = &facts[rank];
    if (other->layout_version != first->layout_version)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "ranks 0 and %d have different versions of libccomm_collectives: load "
                            "the same on all ranks",
                            rank);
    if (other->scratch_bytes != first->scratch_bytes)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "rank 0 asks for %zu bytes of scratch, and rank %d for %zu: give all "
                            "ranks the same scratch_bytes and CCOMM_COLL_SCRATCH",
                            (size_t)first->scratch_bytes, rank, (size_t)other->scratch_bytes);
    if (other->max_blocks != first->max_blocks)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "rank 0 asks for %u blocks, and rank %d for %u: give all ranks the "
                            "same max_blocks and CCOMM_COLL_BLOCKS",
                            first->max_blocks, rank, other->max_blocks);
    if (other->algorithm != first->algorithm)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "rank 0 asks for the algorithm %s, and rank %d for %s: give all ranks "
                            "the same algorithm and CCOMM_COLL_ALGORITHM",
                            ccomm_algorithm_name((ccomm_algorithm_t)first->algorithm), rank,
                            ccomm_algorithm_name((ccomm_algorithm_t)other->algorithm));
    return CCOMM_OK;
}

static ccomm_status_t agree_on_config(cc_coll_t *coll, const cc_coll_facts_t *facts)
{
    ccomm_status_t status = CCOMM_OK;
    coll->id = facts[0].object_id;
    coll->has_clusters = true;
    for (int rank = 0; rank < coll->size && status == CCOMM_OK; rank++) {
        status = compare_with_first(facts, rank);
        coll->has_clusters &= facts[rank].has_clusters != 0;
        coll->room = facts[rank].room < coll->room ? facts[rank].room : coll->room;
    }
    uint32_t most = (uint32_t)coll->config.max_blocks;
    coll->blocks = coll->room < most ? coll->room : most;
    return status;
}

static ccomm_status_t report_mappings(cc_coll_t *coll, cc_coll_facts_t *facts)
{
    facts->maps_its_node = coll->gpu_ranks == 0 || coll->gpu_ranks == coll->size;
    for (int peer = 0; peer < coll->size; peer++) {
        ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
        ccomm_status_t status = ccomm_mesh_peer_info(coll->channels, peer, &info);
        if (status != CCOMM_OK)
            return status;
        coll->peers[peer].is_mapped = info.kind == CCOMM_CHANNEL_MEMORY;
        if (coll->peers[peer].node == coll->peers[coll->rank].node)
            facts->maps_its_node &= coll->peers[peer].is_mapped;
    }
    return CCOMM_OK;
}

static ccomm_status_t agree_on_mappings(cc_coll_t *coll, const cc_coll_facts_t *facts)
{
    coll->nodes_are_mapped = true;
    for (int rank = 0; rank < coll->size; rank++)
        coll->nodes_are_mapped &= facts[rank].maps_its_node != 0;
    return CCOMM_OK;
}

static ccomm_status_t allocate_scratch(cc_coll_t *coll, cc_coll_facts_t *facts)
{
    (void)facts;
    ccomm_status_t status = cc_coll_lay_out(coll);
    if (status == CCOMM_OK)
        status = ccomm_memory_alloc(coll->context, coll->layout.scratch_bytes, CCOMM_MEMORY_DEVICE,
                                    &coll->scratch);
    if (status != CCOMM_OK)
        return status;
    coll->scratch_address = cc_coll_address(coll->scratch);
    if (coll->layout.host_half == 0)
        return CCOMM_OK;
    return ccomm_memory_alloc(coll->context, 2 * coll->layout.host_half, CCOMM_MEMORY_HOST,
                              &coll->host_region);
}

static ccomm_status_t post_pipe(cc_coll_t *coll, ccomm_setup_t *setup, int peer)
{
    bool is_mapped = coll->peers[peer].is_mapped;
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = is_mapped ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT;
    config.count = cc_coll_pipe_streams(coll);
    config.signal_memory = is_mapped ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST;
    config.buffer_memory = config.signal_memory;
    return ccomm_setup_pipe(setup, peer, cc_coll_pipe_capacity(coll, peer), &config,
                            &coll->peers[peer].pipe);
}

static ccomm_status_t post_pipes_and_scratch(cc_coll_t *coll, ccomm_setup_t *setup)
{
    ccomm_status_t status = CCOMM_OK;
    for (int peer = 0; peer < coll->size && status == CCOMM_OK; peer++) {
        if (peer == coll->rank)
            continue;
        status = post_pipe(coll, setup, peer);
        if (status == CCOMM_OK && cc_coll_shares_scratch(coll, peer))
            status = cc_coll_post_share_and_import(setup, peer, coll->scratch,
                                                   &coll->peers[peer].scratch);
    }
    if (status != CCOMM_OK || !coll->host_region)
        return status;
    return ccomm_setup_mesh_share(setup, coll->channels, coll->host_region, &coll->host_mesh);
}

static ccomm_status_t write_tables(cc_coll_t *coll, cc_coll_facts_t *facts)
{
    ccomm_status_t status = cc_coll_write_tables(coll);
    bool warns = coll->rank == 0 && coll->size > 1;
    if (status == CCOMM_OK && coll->tuning_path[0])
        status = cc_coll_load_tuning(coll->tuning_path, cc_coll_job_of(coll), warns, &coll->tuning);
    facts->tuning_digest = cc_coll_digest_tuning(&coll->tuning);
    /* A peer may register a local region as soon as it has this stage's vote. */
    return status == CCOMM_OK ? cc_coll_open_local(coll) : status;
}

static ccomm_status_t agree_on_tuning(cc_coll_t *coll, const cc_coll_facts_t *facts)
{
    for (int rank = 1; rank < coll->size; rank++)
        if (facts[rank].tuning_digest != facts[0].tuning_digest)
            return cc_coll_fail(CCOMM_ERR_MISMATCH,
                                "ranks 0 and %d have different rules for \"%s\": give all ranks "
                                "copies of one file, in tuning_file or CCOMM_COLL_TUNING",
                                rank, cc_coll_spell_job(cc_coll_job_of(coll)).text);
    return CCOMM_OK;
}

static void finish_creation(cc_coll_t *coll, ccomm_status_t status)
{
    coll->is_ready = status == CCOMM_OK;
}

static const cc_coll_stage_t stages[] = {
    {report_config, post_channels, agree_on_config},
    {report_mappings, NULL, agree_on_mappings},
    {allocate_scratch, post_pipes_and_scratch, NULL},
    {write_tables, NULL, agree_on_tuning},
};

static const cc_coll_staged_setup_t creation = {CC_COLL_CREATION, stages,
                                                sizeof stages / sizeof *stages, finish_creation};

/* Closing something that the communicator or the context has already closed fails harmlessly. */
static void free_object(cc_coll_t *coll)
{
    cc_coll_error_t error = cc_coll_save_error();
    cc_coll_setup_cancel(coll);
    if (coll->executor)
        coll->executor->drain(coll->executor);
    cc_coll_close_local(coll);
    cc_coll_remove_from_failure_table(coll);
    if (coll->executor)
        coll->executor->close(coll->executor);
    for (int i = 0; i < CCOMM_COLL_MAX_REGIONS; i++)
        cc_coll_close_region(coll, &coll->regions[i]);
    for (int peer = 0; peer < coll->size; peer++) {
        ccomm_pipe_set_close(coll->peers[peer].pipe);
        ccomm_memory_close(coll->peers[peer].scratch);
    }
    ccomm_mesh_close(coll->channels);
    ccomm_mesh_close(coll->host_mesh);
    ccomm_memory_close(coll->host_region);
    ccomm_memory_close(coll->scratch);
    pthread_mutex_destroy(&coll->lock);
    free(coll->tuning.rules);
    free(coll);
    cc_coll_restore_error(&error);
}

static ccomm_status_t begin(cc_coll_t *coll, const ccomm_coll_config_t *config)
{
    ccomm_status_t status = cc_coll_read_config(config, &coll->config);
    if (status == CCOMM_OK)
        status = cc_coll_read_tuning_path(coll->config.tuning_file, coll->tuning_path);
    if (status == CCOMM_OK)
        status = ccomm_comm_rank(coll->comm, &coll->rank);
    if (status == CCOMM_OK)
        status = locate_ranks(coll);
    return status == CCOMM_OK ? cc_coll_setup_start(coll, &creation) : status;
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
    status = cc_coll_open(coll);
    if (status != CCOMM_OK) {
        free_object(coll);
        return status;
    }
    status = begin(coll, config);
    if (status == CCOMM_OK && wait)
        status = cc_coll_setup_advance(coll, true);
    if (status == CCOMM_OK)
        *handle = coll->handle;
    else
        ccomm_coll_destroy(coll->handle);
    return status;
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
        status = cc_coll_setup_advance(coll, false);
    return cc_coll_unuse(coll, status);
}

ccomm_status_t ccomm_coll_destroy(ccomm_coll_t *handle)
{
    if (!handle || cc_coll_is_inherited(handle))
        return CCOMM_OK;
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    cc_coll_close(coll);
    free_object(coll);
    return CCOMM_OK;
}
