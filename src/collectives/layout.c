/*
 * Divides an object's memory among pipes, packets and slots, and writes the tables that tell
 * kernels where each of them lies.
 *
 * Two ranks that share scratch, which they do if they are on one node and every node's ranks map
 * each other, write to each other's slots there. All other pairs use slots in the host region,
 * which is pinned memory.
 */
#include "coll.h"

#include <ccomm/collectives/dense_protocol.h>
#include <stdlib.h>

#include "p2p_kernel.h"

enum {
    PIPE_DIVISOR = 8,    /* The pipes take this fraction of the scratch. */
    PACKET_DIVISOR = 6,  /* Packets take at most this fraction of the rest. */
    DENSE_DIVISOR = 2,   /* Dense packets take at most this fraction of the rest. */
    TABLE_DIVISOR = 256, /* The list of a long group takes this fraction of the scratch. */
    LEAST_PIPE_BYTES = 512,
    MOST_PIPE_BYTES = 256 << 10,
    MOST_PACKET_WORDS = 8 << 10,
    MOST_TILES = CC_COLL_THREADS / CCOLL_TILE_PACKETS, /* More would only crowd the cache. */
    SLOT_GRAIN = 2 * CCOLL_ALIGNMENT,
    MOST_SLOT_BYTES = 512 << 10,
    DATA_ALIGNMENT = 4 << 10,
};

static size_t smaller(size_t one, size_t other)
{
    return one < other ? one : other;
}

int cc_coll_pipe_streams(const cc_coll_t *coll)
{
    size_t most = coll->size <= 16 ? CC_COLL_MAX_STREAMS : 2;
    return (int)smaller(most, ((size_t)coll->config.max_blocks + 1) / 2);
}

/*
 * The memory of all pipes. A stream takes a little over twice its capacity, and double that
 * through a port.
 */
static size_t pipe_footprint(const cc_coll_t *coll, size_t capacity, bool is_mapped)
{
    return (size_t)(coll->size - 1) * (size_t)cc_coll_pipe_streams(coll) * (capacity / 64) *
           (is_mapped ? 140 : 280);
}

size_t cc_coll_pipe_capacity(const cc_coll_t *coll, int peer)
{
    size_t capacity = MOST_PIPE_BYTES;
    while (capacity > LEAST_PIPE_BYTES &&
           pipe_footprint(coll, capacity, coll->peers[peer].is_mapped) >
               coll->config.scratch_bytes / PIPE_DIVISOR)
        capacity /= 2;
    return capacity;
}

static size_t aligned(size_t bytes)
{
    return (bytes + CCOLL_ALIGNMENT - 1) / CCOLL_ALIGNMENT * CCOLL_ALIGNMENT;
}

static size_t take(size_t *end, size_t bytes)
{
    size_t start = *end;
    *end += aligned(bytes);
    return start;
}

/* The largest number of ranks on one node that can have the same rail peer on another. */
static uint32_t fan_in(const cc_coll_t *coll)
{
    return (uint32_t)((coll->largest_node + coll->smallest_node - 1) / coll->smallest_node);
}

/*
 * There is one state for each block of a collective, and then one for each that sends and receives.
 */
static size_t count_states(const cc_coll_t *coll)
{
    return 2 * (size_t)coll->blocks;
}

/* The sizes that determine a layout. Its total size grows at most linearly with each. */
typedef struct sizes {
    size_t packet_words;
    size_t tiles; /* Only for a single node. With several, the tiles follow from `slot_bytes`. */
    size_t slot_bytes;
} sizes_t;

/*
 * The states and the tables come first. A replay of a destroyed object reads them before it stops,
 * and the quarantine keeps only the start of a freed region readable.
 */
static cc_coll_layout_t lay_out(const cc_coll_t *coll, sizes_t sizes)
{
    size_t size = (size_t)coll->size;
    size_t slots = 2 * (size_t)coll->blocks;
    size_t local_ranks = coll->nodes_are_mapped ? (size_t)coll->largest_node : 1;
    size_t rail_bytes = cc_coll_has_two_levels(coll) ? 2 * sizes.slot_bytes : 0;
    cc_coll_layout_t layout = {.packet_words = sizes.packet_words,
                               .positions = (uint32_t)coll->node_count * fan_in(coll)};
    layout.tiles = sizes.tiles + rail_bytes / CCOLL_TILE_BYTES * layout.positions;
    layout.slot_bytes[CCOLL_ALL] = sizes.slot_bytes;
    layout.slot_bytes[CCOLL_NODE] =
        aligned(layout.tiles * CCOLL_TILE_PACKETS * (CCOLL_DENSE_BYTES + CCOLL_TRAILER_BYTES));
    layout.slot_bytes[CCOLL_RAIL] = rail_bytes;

    const size_t scratch_members[] = {local_ranks, local_ranks, 1};
    const size_t host_members[] = {cc_coll_all_share_scratch(coll) ? 0 : size, 0, layout.positions};
    size_t *end = &layout.scratch_bytes;
    layout.states = take(end, count_states(coll) * CCOLL_STATE_WORDS * sizeof(uint64_t));
    layout.mailboxes = take(end, size * sizeof(ccoll_mailboxes_t));
    layout.peer_slots = take(end, CCOLL_SCOPES * size * sizeof(ccoll_peer_slots_t));
    layout.assignments = take(end, local_ranks * layout.positions * sizeof(ccoll_assignment_t));
    layout.pipes = take(end, size * sizeof(ccomm_pipe_t));
    layout.cursors =
        take(end, 2 * size * (size_t)cc_coll_pipe_streams(coll) * sizeof(cc_coll_cursor_t));
    layout.table_entries = coll->config.scratch_bytes / TABLE_DIVISOR / sizeof(cc_coll_entry_t);
    layout.table = take(end, layout.table_entries * sizeof(cc_coll_entry_t));
    layout.round_states = take(end, coll->blocks * size * sizeof(ccoll_round_state_t));
    size_t zero_copy_ranks = cc_coll_all_share_scratch(coll) ? size : 0;
    layout.peer_buffers = take(end, coll->blocks * zero_copy_ranks * sizeof(ccoll_peer_buffers_t));
    layout.offers =
        take(end, coll->blocks * zero_copy_ranks * CCOLL_OFFER_LINE_WORDS * sizeof(uint64_t));
    layout.regions =
        take(end, (CCOLL_REGION_ADDRESSES + CCOLL_REGIONS * zero_copy_ranks) * sizeof(uint64_t));
    /*
     * The data starts on a page, so that a warp's access touches the fewest lines and slices of the
     * cache.
     */
    *end = (*end + DATA_ALIGNMENT - 1) / DATA_ALIGNMENT * DATA_ALIGNMENT;
    layout.packets = take(end, slots * size * sizes.packet_words * 2 * sizeof(uint64_t));
    for (int scope_id = 0; scope_id < CCOLL_SCOPES; scope_id++) {
        size_t member_bytes = slots * layout.slot_bytes[scope_id];
        layout.scratch_areas[scope_id] = take(end, scratch_members[scope_id] * member_bytes);
        layout.host_areas[scope_id] =
            take(&layout.host_half, host_members[scope_id] * member_bytes);
    }
    return layout;
}

static size_t total_bytes(const cc_coll_t *coll, sizes_t sizes)
{
    cc_coll_layout_t layout = lay_out(coll, sizes);
    return layout.scratch_bytes + 2 * layout.host_half;
}

/* How many times the memory that `grain` adds to a layout fits in `bytes`. */
static size_t grains_in(const cc_coll_t *coll, size_t bytes, sizes_t grain)
{
    return bytes / (total_bytes(coll, grain) - total_bytes(coll, (sizes_t){0}));
}

/*
 * Sets the layout if one fits in `budget`. Returns the size of the layout with the smallest slots.
 */
static size_t fit_layout(cc_coll_t *coll, size_t budget)
{
    sizes_t sizes = {0};
    if (cc_coll_all_share_scratch(coll) && coll->size <= CCOLL_MAX_PACKET_RANKS) {
        const sizes_t run = {.packet_words = CCOLL_RUN_PACKETS};
        sizes.packet_words = smaller(
            grains_in(coll, budget / PACKET_DIVISOR, run) * run.packet_words, MOST_PACKET_WORDS);
    }
    if (cc_coll_all_share_scratch(coll))
        sizes.tiles =
            smaller(grains_in(coll, budget / DENSE_DIVISOR, (sizes_t){.tiles = 1}), MOST_TILES);
    size_t fixed = total_bytes(coll, sizes);
    sizes.slot_bytes = SLOT_GRAIN;
    size_t least = total_bytes(coll, sizes);
    if (least <= budget) {
        sizes.slot_bytes =
            smaller((budget - fixed) / (least - fixed) * SLOT_GRAIN, MOST_SLOT_BYTES);
        coll->layout = lay_out(coll, sizes);
    }
    return least;
}

ccomm_status_t cc_coll_lay_out(cc_coll_t *coll)
{
    size_t given = coll->config.scratch_bytes;
    size_t least_pipes = pipe_footprint(coll, LEAST_PIPE_BYTES, cc_coll_all_share_scratch(coll));
    size_t pipes = least_pipes > given / PIPE_DIVISOR ? least_pipes : given / PIPE_DIVISOR;
    size_t budget = given - smaller(pipes, given);
    for (;; coll->blocks /= 2) {
        size_t least = fit_layout(coll, budget);
        if (least <= budget)
            return CCOMM_OK;
        if (coll->blocks == 1)
            return cc_coll_fail(CCOMM_ERR_INVALID,
                                "%zu bytes of scratch are too few for %d ranks: raise "
                                "scratch_bytes or CCOMM_COLL_SCRATCH to %zu",
                                given, coll->size, least_pipes + 4 * least);
    }
}

static bool is_rail_peer(const cc_coll_t *coll, int rail_peer, int of)
{
    const cc_coll_peer_t *other = &coll->peers[rail_peer];
    return coll->peers[of].local_rank % other->local_size == other->local_rank;
}

/*
 * The position of `rank`'s chunk at its rail peer on the node of `owner`. It differs for all the
 * ranks on `owner`'s rail.
 */
static uint32_t position_at(const cc_coll_t *coll, int owner, int rank)
{
    const cc_coll_peer_t *other = &coll->peers[rank];
    return (uint32_t)other->node * fan_in(coll) +
           (uint32_t)(other->local_rank / coll->peers[owner].local_size);
}

/*
 * The offset of the slots that `writer` fills for `owner`: in the scratch if they share that, and
 * otherwise in the host region.
 */
static size_t slots_at(const cc_coll_t *coll, int scope_id, bool shares_scratch, int owner,
                       int writer)
{
    const cc_coll_layout_t *layout = &coll->layout;
    size_t member = (size_t)coll->peers[writer].local_rank;
    if (shares_scratch && (scope_id == CCOLL_RAIL || !coll->nodes_are_mapped))
        member = 0;
    else if (!shares_scratch)
        member = scope_id == CCOLL_ALL ? (size_t)writer : position_at(coll, owner, writer);
    return (shares_scratch ? layout->scratch_areas : layout->host_areas)[scope_id] +
           member * 2 * coll->blocks * layout->slot_bytes[scope_id];
}

static char *scratch_of(const cc_coll_t *coll, int rank)
{
    return rank == coll->rank ? coll->scratch_address : cc_coll_address(coll->peers[rank].scratch);
}

/* This rank's address of a peer's host region, or null unless the peer is mapped. */
static char *host_region_of(const cc_coll_t *coll, int peer)
{
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    bool is_mapped = coll->peers[peer].is_mapped &&
                     ccomm_mesh_peer_info(coll->host_mesh, peer, &info) == CCOMM_OK;
    return is_mapped ? cc_coll_address(info.memory) : NULL;
}

static ccoll_peer_slots_t peer_slots_for(const cc_coll_t *coll, int scope_id, int peer)
{
    bool shares_scratch = cc_coll_shares_scratch(coll, peer);
    size_t inbound = slots_at(coll, scope_id, shares_scratch, coll->rank, peer);
    size_t outbound = slots_at(coll, scope_id, shares_scratch, peer, coll->rank);
    if (shares_scratch)
        return (ccoll_peer_slots_t){coll->scratch_address + inbound,
                                    scratch_of(coll, peer) + outbound, 0, (uint32_t)peer, false};

    char *in = cc_coll_address(coll->host_region) + inbound;
    char *theirs = host_region_of(coll, peer);
    if (theirs)
        return (ccoll_peer_slots_t){in, theirs + outbound, 0, (uint32_t)peer, false};
    return (ccoll_peer_slots_t){in, in + coll->layout.host_half, outbound, (uint32_t)peer, true};
}

static ccomm_status_t find_mailboxes(const cc_coll_t *coll, int peer, ccoll_mailboxes_t *mailboxes)
{
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    ccomm_channel_t channel;
    ccomm_status_t status = ccomm_mesh_peer_info(coll->channels, peer, &info);
    if (status == CCOMM_OK)
        status = ccomm_channel_set_handle(info.channels, 0, &channel);
    if (status == CCOMM_OK)
        *mailboxes = (ccoll_mailboxes_t){ccomm_mailbox(channel), ccomm_peer_mailbox(channel), NULL};
    return status;
}

/* The host's copy of the tables that start the scratch, up to the cursors. */
typedef struct tables {
    uint64_t *states;
    ccoll_mailboxes_t *mailboxes;
    ccoll_peer_slots_t *peer_slots;
    ccoll_assignment_t *assignments;
    ccomm_pipe_t *pipes;
} tables_t;

static uint32_t add_member(cc_coll_t *coll, tables_t tables, int scope_id, uint32_t index, int peer)
{
    ccoll_scope_t *scope = &coll->plan_template.scopes[scope_id];
    ccoll_peer_slots_t slots = peer_slots_for(coll, scope_id, peer);
    tables.peer_slots[(size_t)scope_id * (size_t)coll->size + index] = slots;
    scope->size++;
    scope->has_ports |= slots.uses_port;
    if (peer == coll->rank)
        scope->self = index;
    return index;
}

/* Lists the members of the three scopes, and the assignments of the hierarchical algorithm. */
static void connect_scopes(cc_coll_t *coll, tables_t tables)
{
    const cc_coll_peer_t *own = &coll->peers[coll->rank];
    uint32_t next_on_rail = (uint32_t)coll->node_count;
    size_t positions = coll->layout.positions;
    for (int peer = 0; peer < coll->size; peer++)
        add_member(coll, tables, CCOLL_ALL, (uint32_t)peer, peer);
    if (!coll->nodes_are_mapped)
        return;
    for (size_t i = 0; i < (size_t)own->local_size * positions; i++)
        tables.assignments[i].is_empty = true;
    for (int peer = 0; peer < coll->size; peer++) {
        const cc_coll_peer_t *other = &coll->peers[peer];
        size_t rail_peer = (size_t)(other->local_rank % own->local_size);
        ccoll_assignment_t *assignment =
            &tables.assignments[rail_peer * positions + position_at(coll, coll->rank, peer)];
        *assignment = (ccoll_assignment_t){.rank = (uint32_t)peer};
        if (other->node == own->node)
            add_member(coll, tables, CCOLL_NODE, (uint32_t)other->local_rank, peer);
        if (is_rail_peer(coll, peer, coll->rank))
            assignment->rail_member =
                add_member(coll, tables, CCOLL_RAIL, (uint32_t)other->node, peer);
        else if (is_rail_peer(coll, coll->rank, peer))
            assignment->rail_member = add_member(coll, tables, CCOLL_RAIL, next_on_rail++, peer);
    }
}

static void point_plan_at_scratch(cc_coll_t *coll)
{
    const cc_coll_layout_t *layout = &coll->layout;
    ccomm_plan_t *plan = &coll->plan_template;
    char *scratch = coll->scratch_address;
    plan->states = (void *)(scratch + layout->states);
    plan->mailboxes = (void *)(scratch + layout->mailboxes);
    plan->assignments = (void *)(scratch + layout->assignments);
    plan->round_states = (void *)(scratch + layout->round_states);
    plan->peer_buffers = (void *)(scratch + layout->peer_buffers);
    plan->offers = (void *)(scratch + layout->offers);
    plan->regions = (void *)(scratch + layout->regions);
    plan->positions = layout->positions;
    plan->dense_packets = (uint32_t)layout->tiles * CCOLL_TILE_PACKETS;
    plan->dense_rounds = (void *)peer_slots_for(coll, CCOLL_NODE, coll->rank).in;
    plan->packet_words = (uint32_t)layout->packet_words;
    for (int rank = 0; layout->packet_words != 0 && rank < coll->size; rank++)
        plan->packets[rank] = (void *)(scratch_of(coll, rank) + layout->packets);
    const ccoll_peer_slots_t *peer_slots = (void *)(scratch + layout->peer_slots);
    for (int scope_id = 0; scope_id < CCOLL_SCOPES; scope_id++, peer_slots += coll->size) {
        plan->scopes[scope_id].peer_slots = peer_slots;
        plan->scopes[scope_id].slot_bytes = (uint32_t)layout->slot_bytes[scope_id];
    }
}

static ccomm_status_t fill_tables(cc_coll_t *coll, tables_t tables)
{
    for (int peer = 0; peer < coll->size; peer++) {
        if (peer == coll->rank)
            continue;
        if (cc_coll_shares_scratch(coll, peer) && !scratch_of(coll, peer))
            return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                                "rank %d has memory channels to rank %d, but cannot map its "
                                "scratch: see the warning in the log",
                                coll->rank, peer);
        ccomm_status_t status = ccomm_pipe_set_handle(coll->peers[peer].pipe, &tables.pipes[peer]);
        if (status == CCOMM_OK)
            status = find_mailboxes(coll, peer, &tables.mailboxes[peer]);
        if (status != CCOMM_OK)
            return status;
    }
    for (int rank = 0; cc_coll_all_share_scratch(coll) && rank < coll->size; rank++)
        tables.mailboxes[rank].offers = (void *)(scratch_of(coll, rank) + coll->layout.offers);
    for (size_t i = 0; i < count_states(coll); i++)
        tables.states[i * CCOLL_STATE_WORDS] = (uint64_t)coll->plan_template.serial << 32;
    connect_scopes(coll, tables);
    point_plan_at_scratch(coll);
    ccomm_status_t status = ccomm_mesh_handle(coll->host_mesh ? coll->host_mesh : coll->channels,
                                              &coll->plan_template.peers);
    coll->plan_template.peers.plan_version = CCOLL_PLAN_VERSION;
    return status;
}

ccomm_status_t cc_coll_write_tables(cc_coll_t *coll)
{
    const cc_coll_layout_t *layout = &coll->layout;
    size_t bytes = layout->cursors;
    char *image = calloc(1, bytes);
    if (!image)
        return cc_coll_fail_no_memory();
    tables_t tables = {(void *)(image + layout->states), (void *)(image + layout->mailboxes),
                       (void *)(image + layout->peer_slots), (void *)(image + layout->assignments),
                       (void *)(image + layout->pipes)};
    ccomm_status_t status = fill_tables(coll, tables);
    if (status == CCOMM_OK)
        status = ccomm_memory_write(coll->scratch, 0, image, bytes);
    free(image);
    return status;
}
