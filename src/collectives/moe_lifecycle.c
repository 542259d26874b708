/*
 * Creating and destroying a ccomm_moe_t. The ranks compare their statuses after each stage, so that
 * all go on or all stop.
 */
#include <stdlib.h>

#include "../base/handle.h"
#include "coll.h"
#include "config.h"
#include "moe.h"

enum {
    DEFAULT_GPU_BLOCKS = 64,
    LINE_BYTES = 128,
};

static ccomm_status_t check_range(const char *name, int value, int least, int most)
{
    if (value >= least && value <= most)
        return CCOMM_OK;
    return cc_coll_fail(value > most ? CCOMM_ERR_LIMIT : CCOMM_ERR_INVALID,
                        "`%s` is %d: give a number from %d to %d", name, value, least, most);
}

static ccomm_status_t check_sizes(const ccomm_moe_config_t *config, int ranks)
{
    if (ranks > CCOMM_MOE_MAX_RANKS)
        return cc_coll_fail(CCOMM_ERR_LIMIT, "there are %d ranks: split off at most %d", ranks,
                            CCOMM_MOE_MAX_RANKS);
    ccomm_status_t status = check_range("experts", config->experts, ranks, CCOMM_MOE_MAX_EXPERTS);
    if (status == CCOMM_OK)
        status = check_range("top_k", config->top_k, 1, CCOMM_MOE_MAX_TOP_K);
    if (status == CCOMM_OK)
        status = check_range("hidden", config->hidden, 8, CCOMM_MOE_MAX_HIDDEN);
    if (status == CCOMM_OK && config->max_tokens > CCOMM_MOE_MAX_CHOICES / config->top_k)
        return cc_coll_fail(
            CCOMM_ERR_LIMIT,
            "`max_tokens` is %d, but a `top_k` of %d allows at most %d: send a longer "
            "batch in several dispatches",
            config->max_tokens, config->top_k, CCOMM_MOE_MAX_CHOICES / config->top_k);
    if (status == CCOMM_OK)
        status =
            check_range("max_tokens", config->max_tokens, 1, CCOMM_MOE_MAX_CHOICES / config->top_k);
    if (status == CCOMM_OK)
        status =
            check_range("capacity", config->capacity, 0, INT32_MAX / (config->experts / ranks));
    return status == CCOMM_OK ? check_range("max_blocks", config->max_blocks, 0, INT32_MAX)
                              : status;
}

static ccomm_status_t read_config(cc_moe_t *moe, const ccomm_moe_config_t *given)
{
    ccomm_moe_config_t *config = &moe->config;
    if (!given)
        return cc_coll_fail(CCOMM_ERR_INVALID, "the config is null: give the layer's sizes in one");
    ccomm_status_t status = cc_coll_read_sized("ccomm_moe_config_t", given, config, sizeof *config);
    if (status == CCOMM_OK)
        status = check_sizes(config, moe->size);
    if (status != CCOMM_OK)
        return status;
    if (config->experts % moe->size != 0)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "%d ranks cannot share %d experts equally: round `experts` up, and "
                            "choose none of the added ones",
                            moe->size, config->experts);
    int unit = config->fp8 ? CCOMM_MOE_SCALE_CHANNELS : 8;
    if (config->hidden % unit != 0)
        return cc_coll_fail(CCOMM_ERR_INVALID, "`hidden` is %d: %sgive a multiple of %d",
                            config->hidden, config->fp8 ? "with `fp8`, " : "", unit);
    if (config->type != CCOMM_BFLOAT16 && config->type != CCOMM_FLOAT16)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "`type` is %d: give CCOMM_BFLOAT16 or CCOMM_FLOAT16, and set `fp8` if "
                            "the experts take that",
                            (int)config->type);
    if ((unsigned)config->kind > CCOMM_CHANNEL_PORT)
        return cc_coll_fail(CCOMM_ERR_INVALID, "`kind` is %d: give a ccomm_channel_kind_t",
                            (int)config->kind);
    config->fp8 = config->fp8 != 0;
    config->capacity = config->capacity ? config->capacity : moe->size * config->max_tokens;
    return CCOMM_OK;
}

static uint64_t whole_lines(uint64_t bytes)
{
    return cc_parts_of(bytes, LINE_BYTES) * LINE_BYTES;
}

/* The most assignments from one rank to another. A token's experts all differ. */
static uint64_t most_assignments(const cc_moe_launch_t *launch)
{
    uint32_t in_a_token =
        launch->top_k < launch->local_experts ? launch->top_k : launch->local_experts;
    return (uint64_t)launch->max_tokens * in_a_token;
}

static uint64_t inbox_bytes(const cc_moe_launch_t *launch)
{
    return 2 * launch->token_area_bytes + whole_lines(most_assignments(launch) * launch->row_bytes);
}

static void lay_out(cc_moe_t *moe)
{
    const ccomm_moe_config_t *config = &moe->config;
    cc_moe_launch_t *launch = &moe->launch;
    uint32_t hidden = (uint32_t)config->hidden;
    *launch = (cc_moe_launch_t){.experts = (uint32_t)config->experts,
                                .local_experts = (uint32_t)(config->experts / moe->size),
                                .top_k = (uint32_t)config->top_k,
                                .max_tokens = (uint32_t)config->max_tokens,
                                .capacity = (uint32_t)config->capacity,
                                .type = config->type,
                                .row_bytes = 2 * hidden,
                                .scale_count = config->fp8 ? hidden / CCOMM_MOE_SCALE_CHANNELS : 0};
    launch->message_bytes = (uint32_t)whole_lines(
        config->fp8 ? hidden + launch->scale_count * sizeof(float) : launch->row_bytes);
    launch->assignments_offset =
        (uint32_t)whole_lines((launch->local_experts + 2) * sizeof(uint32_t));
    launch->messages_offset =
        launch->assignments_offset +
        (uint32_t)whole_lines(most_assignments(launch) * sizeof(cc_moe_assignment_t));
    launch->token_area_bytes =
        launch->messages_offset + (uint64_t)launch->max_tokens * launch->message_bytes;
}

/* A GPU and a CPU cannot map each other's inboxes, so such a job uses ports throughout. */
static ccomm_status_t check_devices(cc_moe_t *moe, ccomm_channel_kind_t *kind)
{
    int gpu_ranks = 0;
    for (int peer = 0; peer < moe->size; peer++) {
        ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
        ccomm_status_t status = ccomm_comm_rank_info(moe->comm, peer, &info);
        if (status != CCOMM_OK)
            return status;
        if (info.device_kind == CCOMM_DEVICE_HIP)
            return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                                "libccomm_collectives has no kernels for AMD GPUs, and rank %d is "
                                "on one: use a mesh from your own kernel",
                                peer);
        gpu_ranks += info.device_kind != CCOMM_DEVICE_CPU;
    }
    bool is_mixed = gpu_ranks != 0 && gpu_ranks != moe->size;
    *kind =
        is_mixed && moe->config.kind == CCOMM_CHANNEL_AUTO ? CCOMM_CHANNEL_PORT : moe->config.kind;
    return CCOMM_OK;
}

/*
 * A receiving half fills its multiprocessors while it waits. So it must leave room for the sending
 * halves of the GPU's other ranks, and by default for the other kernels of its own too.
 */
static ccomm_status_t open_executor(cc_moe_t *moe)
{
    ccomm_context_info_t context = CCOMM_CONTEXT_INFO_INIT;
    ccomm_rank_info_t rank = CCOMM_RANK_INFO_INIT;
    ccomm_status_t status = ccomm_context_info(moe->context, &context);
    if (status == CCOMM_OK)
        status = ccomm_comm_rank_info(moe->comm, moe->rank, &rank);
    if (status != CCOMM_OK)
        return status;
    bool is_cpu = context.device_kind == CCOMM_DEVICE_CPU;
    const ccomm_coll_config_t ordered = {sizeof ordered, .graph_mixing = CCOMM_GRAPH_MIXING_ON};
    status = is_cpu ? cc_coll_open_cpu_executor(&moe->executor)
                    : cc_coll_open_gpu_executor(context.device_index, &ordered, &moe->executor);
    if (status != CCOMM_OK)
        return status;
    uint32_t room = moe->executor->resident_blocks / (uint32_t)rank.ranks_on_device;
    if (room == 0)
        return cc_coll_fail(CCOMM_ERR_LIMIT,
                            "%d ranks share a GPU that runs %u blocks at once: start fewer",
                            rank.ranks_on_device, moe->executor->resident_blocks);
    uint32_t half = (room + 1) / 2;
    uint32_t wanted = moe->config.max_blocks      ? (uint32_t)moe->config.max_blocks
                      : is_cpu                    ? 1
                      : half < DEFAULT_GPU_BLOCKS ? half
                                                  : DEFAULT_GPU_BLOCKS;
    moe->launch.blocks = wanted < room ? wanted : room;
    return CCOMM_OK;
}

typedef struct vote {
    ccomm_status_t status;
    int version;
    int experts;
    int top_k;
    int hidden;
    int max_tokens;
    int type;
    int fp8;
    int kind;
    cc_coll_error_t error;
} vote_t;

/* What a creation needs until it ends. It is allocated first, so that no vote can be left out. */
typedef struct creation {
    cc_moe_t *moe;
    ccomm_channel_kind_t kind;
    vote_t *votes;
    /* A row for each rank, and a spare one: the number of each source's inbox in its region. */
    uint16_t *inboxes;
    cc_moe_peer_t *table;
} creation_t;

static ccomm_status_t compare_configs(const vote_t *first, const vote_t *other, int rank)
{
    const struct {
        const char *name;
        int values[2];
    } fields[] = {
        {"version of libccomm_collectives' protocol", {first->version, other->version}},
        {"`experts`", {first->experts, other->experts}},
        {"`top_k`", {first->top_k, other->top_k}},
        {"`hidden`", {first->hidden, other->hidden}},
        {"`max_tokens`", {first->max_tokens, other->max_tokens}},
        {"`type`", {first->type, other->type}},
        {"`fp8`", {first->fp8, other->fp8}},
        {"`kind`", {first->kind, other->kind}},
    };
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (fields[i].values[0] != fields[i].values[1])
            return cc_coll_fail(
                CCOMM_ERR_MISMATCH,
                "the %s is %d on rank 0, and %d on rank %d: give all ranks the same",
                fields[i].name, fields[i].values[0], fields[i].values[1], rank);
    return CCOMM_OK;
}

/* Gives this rank's failure, or else that of the first rank which has one. */
static ccomm_status_t agree(const creation_t *creation, ccomm_status_t own)
{
    const cc_moe_t *moe = creation->moe;
    const ccomm_moe_config_t *config = &moe->config;
    vote_t vote = {own,
                   CC_MOE_PROTOCOL_VERSION,
                   config->experts,
                   config->top_k,
                   config->hidden,
                   config->max_tokens,
                   config->type,
                   config->fp8,
                   config->kind,
                   {""}};
    if (own != CCOMM_OK)
        snprintf(vote.error.text, sizeof vote.error.text, "%s", ccomm_last_error());
    ccomm_status_t status = ccomm_comm_all_gather(moe->comm, &vote, creation->votes, sizeof vote);
    if (own != CCOMM_OK)
        return cc_coll_fail(own, "%s", vote.error.text);
    for (int rank = 0; rank < moe->size && status == CCOMM_OK; rank++) {
        const vote_t *theirs = &creation->votes[rank];
        status = theirs->status != CCOMM_OK
                     ? cc_coll_fail(theirs->status, "rank %d failed: %s", rank, theirs->error.text)
                     : compare_configs(creation->votes, theirs, rank);
    }
    return status;
}

static ccomm_status_t start_executor(creation_t *creation)
{
    ccomm_status_t status = check_devices(creation->moe, &creation->kind);
    return status == CCOMM_OK ? open_executor(creation->moe) : status;
}

static ccomm_status_t open_channels(creation_t *creation)
{
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.kind = creation->kind;
    /* The proxy can then deliver a flag without the GPU's driver. */
    config.port_signal_memory =
        creation->moe->config.ports_on_device ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST;
    ccomm_status_t status =
        ccomm_mesh_create(creation->moe->comm, NULL, &config, &creation->moe->channels);
    if (status == CCOMM_ERR_UNSUPPORTED && config.kind == CCOMM_CHANNEL_MEMORY)
        return cc_coll_fail(status, "%s (leave `kind` at CCOMM_CHANNEL_AUTO)", ccomm_last_error());
    return status;
}

static cc_moe_region_t region_for(const cc_moe_t *moe, int peer)
{
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    ccomm_mesh_peer_info(moe->channels, peer, &info);
    return info.kind == CCOMM_CHANNEL_MEMORY ? CC_MOE_MAPPED : CC_MOE_PORTED;
}

/* A port's outbox follows its inbox. */
static ccomm_status_t allocate_inboxes(creation_t *creation)
{
    cc_moe_t *moe = creation->moe;
    size_t ranks = (size_t)moe->size;
    uint16_t *own = creation->inboxes + ranks * ranks;
    uint16_t counts[CC_MOE_REGIONS] = {0, 0};
    for (int peer = 0; peer < moe->size; peer++) {
        cc_moe_region_t region = region_for(moe, peer);
        own[peer] = counts[region];
        counts[region] += region == CC_MOE_PORTED ? 2 : 1;
    }
    ccomm_status_t status =
        ccomm_comm_all_gather(moe->comm, own, creation->inboxes, ranks * sizeof *own);
    for (cc_moe_region_t region = 0; region < CC_MOE_REGIONS && status == CCOMM_OK; region++) {
        bool is_pinned = region == CC_MOE_PORTED && !moe->config.ports_on_device;
        if (counts[region] != 0)
            status = ccomm_memory_alloc(moe->context, counts[region] * inbox_bytes(&moe->launch),
                                        is_pinned ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE,
                                        &moe->regions[region]);
    }
    return status;
}

static ccomm_status_t share_mapped(creation_t *creation)
{
    cc_moe_t *moe = creation->moe;
    return ccomm_mesh_share(moe->channels, moe->regions[CC_MOE_MAPPED],
                            &moe->meshes[CC_MOE_MAPPED]);
}

static ccomm_status_t share_ported(creation_t *creation)
{
    cc_moe_t *moe = creation->moe;
    return ccomm_mesh_share(moe->channels, moe->regions[CC_MOE_PORTED],
                            &moe->meshes[CC_MOE_PORTED]);
}

static ccomm_status_t allocate_tables(creation_t *creation)
{
    cc_moe_t *moe = creation->moe;
    cc_moe_launch_t *launch = &moe->launch;
    size_t ranks = (size_t)moe->size;
    size_t state = whole_lines(ranks * sizeof *launch->table);
    size_t replies = state + whole_lines(sizeof *launch->state);
    size_t routes = replies + ranks * most_assignments(launch) * sizeof *launch->replies;
    size_t end = routes + (size_t)launch->max_tokens * launch->top_k * sizeof *launch->routes;
    ccomm_memory_info_t errors = CCOMM_MEMORY_INFO_INIT;
    ccomm_status_t status =
        ccomm_memory_alloc(moe->context, end, CCOMM_MEMORY_DEVICE, &moe->tables);
    if (status == CCOMM_OK)
        status = ccomm_memory_alloc(moe->context, (CC_MOE_CAUSES + ranks) * sizeof *moe->errors,
                                    CCOMM_MEMORY_HOST, &moe->error_memory);
    if (status == CCOMM_OK)
        status = ccomm_memory_info(moe->error_memory, &errors);
    if (status != CCOMM_OK)
        return status;
    char *tables = cc_coll_address(moe->tables);
    launch->table = (void *)tables;
    launch->state = (void *)(tables + state);
    launch->replies = (void *)(tables + replies);
    launch->routes = (void *)(tables + routes);
    launch->errors = errors.address;
    moe->errors = errors.host_address;
    return ccomm_mesh_handle(moe->meshes[CC_MOE_PORTED], &launch->peers);
}

static ccomm_status_t write_tables(creation_t *creation)
{
    cc_moe_t *moe = creation->moe;
    uint64_t bytes = inbox_bytes(&moe->launch);
    ccomm_status_t status = allocate_tables(creation);
    for (int peer = 0; peer < moe->size && status == CCOMM_OK; peer++) {
        cc_moe_region_t region = region_for(moe, peer);
        char *inbox = cc_coll_address(moe->regions[region]) +
                      creation->inboxes[moe->rank * moe->size + peer] * bytes;
        uint64_t offset = creation->inboxes[peer * moe->size + moe->rank] * bytes;
        ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
        status = ccomm_mesh_peer_info(moe->meshes[region], peer, &info);
        char *outbox =
            region == CC_MOE_PORTED ? inbox + bytes : cc_coll_address(info.memory) + offset;
        creation->table[peer] = (cc_moe_peer_t){inbox, outbox, .inbox_offset = offset};
    }
    if (status != CCOMM_OK)
        return status;
    return ccomm_memory_write(moe->tables, 0, creation->table,
                              (size_t)moe->size * sizeof *creation->table);
}

static ccomm_status_t set_up(cc_moe_t *moe)
{
    static ccomm_status_t (*const stages[])(creation_t *) = {
        start_executor, open_channels, allocate_inboxes, share_mapped, share_ported, write_tables};
    size_t ranks = (size_t)moe->size;
    creation_t creation = {moe, CCOMM_CHANNEL_AUTO, calloc(ranks, sizeof *creation.votes),
                           calloc((ranks + 1) * ranks, sizeof *creation.inboxes),
                           calloc(ranks, sizeof *creation.table)};
    ccomm_status_t status =
        creation.votes && creation.inboxes && creation.table ? CCOMM_OK : cc_coll_fail_no_memory();
    lay_out(moe);
    for (size_t i = 0; i < sizeof stages / sizeof *stages && status == CCOMM_OK; i++)
        status = agree(&creation, stages[i](&creation));
    free(creation.votes);
    free(creation.inboxes);
    free(creation.table);
    return status;
}

/* Closing something that the communicator or the context has already closed fails harmlessly. */
static void free_object(cc_moe_t *moe)
{
    cc_coll_error_t error = cc_coll_save_error();
    if (moe->executor) {
        moe->executor->drain(moe->executor);
        moe->executor->close(moe->executor);
    }
    ccomm_mesh_close(moe->channels);
    for (cc_moe_region_t region = 0; region < CC_MOE_REGIONS; region++)
        ccomm_mesh_close(moe->meshes[region]);
    for (cc_moe_region_t region = 0; region < CC_MOE_REGIONS; region++)
        ccomm_memory_close(moe->regions[region]);
    ccomm_memory_close(moe->tables);
    ccomm_memory_close(moe->error_memory);
    cc_handle_close(moe->handle);
    pthread_mutex_destroy(&moe->lock);
    free(moe);
    cc_coll_restore_error(&error);
}

ccomm_status_t ccomm_moe_create(ccomm_comm_t *comm, const ccomm_moe_config_t *config,
                                ccomm_moe_t **handle)
{
    if (!handle)
        return cc_coll_fail(CCOMM_ERR_INVALID, "the pointer to the new ccomm_moe_t is null");
    cc_moe_t *moe = calloc(1, sizeof *moe);
    if (!moe)
        return cc_coll_fail_no_memory();
    pthread_mutex_init(&moe->lock, NULL);
    moe->comm = comm;
    void *opened = NULL;
    ccomm_status_t status = ccomm_comm_size(comm, &moe->size);
    if (status == CCOMM_OK)
        status = ccomm_comm_rank(comm, &moe->rank);
    if (status == CCOMM_OK)
        status = ccomm_comm_context(comm, &moe->context);
    if (status == CCOMM_OK)
        status = read_config(moe, config);
    if (status == CCOMM_OK)
        status = cc_handle_open(CC_KIND_MOE, NULL, moe, &opened);
    moe->handle = opened;
    if (status == CCOMM_OK)
        status = set_up(moe);
    if (status != CCOMM_OK) {
        free_object(moe);
        return cc_coll_fail(status, "cannot create a ccomm_moe_t: %s", ccomm_last_error());
    }
    *handle = moe->handle;
    return CCOMM_OK;
}

ccomm_status_t cc_moe_fail_unknown(const ccomm_moe_t *handle)
{
    if (cc_handle_is_inherited(handle, CC_KIND_MOE))
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the ccomm_moe_t belongs to the process that forked this one: use it "
                            "there, or create a new context in this process");
    return cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_moe_t is null or was destroyed");
}

ccomm_status_t ccomm_moe_destroy(ccomm_moe_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_MOE))
        return CCOMM_OK;
    cc_moe_t *moe = cc_handle_take(handle, CC_KIND_MOE);
    if (!moe)
        return cc_moe_fail_unknown(handle);
    cc_handle_await_sole(handle);
    free_object(moe);
    return CCOMM_OK;
}
