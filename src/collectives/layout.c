#include "layout.h"

#include <ccomm/collectives/cells.h>
#include <stdlib.h>

#include "batch.h"

enum {
    PIPE_SHARE = 8,   /* Pipes take this fraction of the scratch, */
    PACKET_SHARE = 6, /* packets this one of the rest, */
    CELL_SHARE = 2,   /* and cells at most this one. */
    TABLE_SHARE =
        256, /* The table of a long group of transfers takes this fraction of the whole. */
    LEAST_PIPE_BYTES = 512,
    MOST_PIPE_BYTES = 256 << 10,
    MOST_STREAMS = 8,
    MOST_PACKET_WORDS = 8 << 10,
    MOST_TILES = CC_COLL_THREADS / CCOLL_TILE_CELLS, /* More would only crowd the cache. */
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
    size_t most = coll->size <= 16 ? MOST_STREAMS : 2;
    return (int)smaller(most, ((size_t)coll->config.max_blocks + 1) / 2);
}

/* A stream takes a little over twice its capacity, and twice that over a port. */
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
               coll->config.scratch_bytes / PIPE_SHARE)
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

/* The most ranks of one node that have the same delegate on another. */
static uint32_t fan_in(const cc_coll_t *coll)
{
    return (uint32_t)((coll->largest_node + coll->smallest_node - 1) / coll->smallest_node);
}

/* One for each lane, and then one for each block that sends and receives. */
static size_t count_states(const cc_coll_t *coll)
{
    return 2 * (size_t)coll->lanes;
}

/* What the scratch is divided into. The layout's size grows at most linearly with each. */
typedef struct shares {
    size_t packet_words;
    size_t tiles; /* Within one node. Across nodes they follow from the slots. */
    size_t slot_bytes;
} shares_t;

/*
 * The states and the tables come first. A replay of a destroyed object reads them before it stops,
 * and the quarantine keeps only the start of a region readable.
 */
static cc_coll_layout_t lay_out(const cc_coll_t *coll, shares_t shares)
{
    size_t size = (size_t)coll->size;
    size_t slots = 2 * (size_t)coll->lanes;
    size_t nearby = coll->nodes_are_mapped ? (size_t)coll->largest_node : 1;
    size_t rail_bytes = cc_coll_has_two_levels(coll) ? 2 * shares.slot_bytes : 0;
    cc_coll_layout_t layout = {.packet_words = shares.packet_words,
                               .positions = (uint32_t)coll->node_count * fan_in(coll)};
    layout.tiles = shares.tiles + rail_bytes / CCOLL_TILE_BYTES * layout.positions;
    layout.slot_bytes[CCOLL_ALL] = shares.slot_bytes;
    layout.slot_bytes[CCOLL_NODE] =
        aligned(layout.tiles * CCOLL_TILE_CELLS * (CCOLL_CELL_BYTES + CCOLL_TAIL_BYTES));
    layout.slot_bytes[CCOLL_RAIL] = rail_bytes;

    const size_t near_members[] = {nearby, nearby, 1};
    const size_t far_members[] = {cc_coll_all_near(coll) ? 0 : size, 0, layout.positions};
    size_t *end = &layout.scratch_bytes;
    layout.states = take(end, count_states(coll) * CCOLL_STATE_WORDS * sizeof(uint64_t));
    layout.controls = take(end, size * sizeof(ccoll_control_t));
    layout.links = take(end, CCOLL_SCOPES * size * sizeof(ccoll_link_t));
    layout.routes = take(end, nearby * layout.positions * sizeof(ccoll_route_t));
    layout.pipes = take(end, size * sizeof(ccomm_pipe_t));
    layout.cursors =
        take(end, 2 * size * (size_t)cc_coll_pipe_streams(coll) * sizeof(cc_coll_cursor_t));
    layout.table_entries = coll->config.scratch_bytes / TABLE_SHARE / sizeof(cc_coll_entry_t);
    layout.table = take(end, layout.table_entries * sizeof(cc_coll_entry_t));
    layout.extents = take(end, coll->lanes * size * sizeof(uint32_t));
    layout.targets = take(end, coll->lanes * nearby * sizeof(char *));
    layout.regions =
        take(end, (CCOLL_REGION_ADDRESSES + CCOMM_COLL_MAX_REGIONS * nearby) * sizeof(uint64_t));
    /* A warp's access to data that starts on a page falls on the fewest lines and slices of the
     * cache. */
    *end = (*end + DATA_ALIGNMENT - 1) / DATA_ALIGNMENT * DATA_ALIGNMENT;
    layout.packets = take(end, slots * size * shares.packet_words * 2 * sizeof(uint64_t));
    for (int scope = 0; scope < CCOLL_SCOPES; scope++) {
        size_t member_bytes = slots * layout.slot_bytes[scope];
        layout.near_areas[scope] = take(end, near_members[scope] * member_bytes);
        layout.far_areas[scope] = take(&layout.far_half, far_members[scope] * member_bytes);
    }
    return layout;
}

static size_t total_bytes(const cc_coll_t *coll, shares_t shares)
{
    cc_coll_layout_t layout = lay_out(coll, shares);
    return layout.scratch_bytes + 2 * layout.far_half;
}

/* How many times `grain` fits in `bytes`. */
static size_t grains_in(const cc_coll_t *coll, size_t bytes, shares_t grain)
{
    return bytes / (total_bytes(coll, grain) - total_bytes(coll, (shares_t){0}));
}

/* Lays out the scratch if it fits `budget`, and gives what it would take with the least slots. */
static size_t fit_layout(cc_coll_t *coll, size_t budget)
{
    shares_t shares = {0};
    if (cc_coll_all_near(coll) && coll->size <= CCOLL_MAX_PACKET_RANKS) {
        const shares_t line = {.packet_words = CCOLL_ALIGNMENT / sizeof(uint64_t)};
        shares.packet_words = smaller(
            grains_in(coll, budget / PACKET_SHARE, line) * line.packet_words, MOST_PACKET_WORDS);
    }
    if (cc_coll_all_near(coll))
        shares.tiles =
            smaller(grains_in(coll, budget / CELL_SHARE, (shares_t){.tiles = 1}), MOST_TILES);
    size_t fixed = total_bytes(coll, shares);
    shares.slot_bytes = SLOT_GRAIN;
    size_t least = total_bytes(coll, shares);
    if (least <= budget) {
        shares.slot_bytes =
            smaller((budget - fixed) / (least - fixed) * SLOT_GRAIN, MOST_SLOT_BYTES);
        coll->layout = lay_out(coll, shares);
    }
    return least;
}

ccomm_status_t cc_coll_lay_out(cc_coll_t *coll)
{
    size_t given = coll->config.scratch_bytes;
    size_t least_pipes = pipe_footprint(coll, LEAST_PIPE_BYTES, cc_coll_all_near(coll));
    size_t pipes = least_pipes > given / PIPE_SHARE ? least_pipes : given / PIPE_SHARE;
    size_t budget = given - smaller(pipes, given);
    for (;; coll->lanes /= 2) {
        size_t least = fit_layout(coll, budget);
        if (least <= budget)
            return CCOMM_OK;
        if (coll->lanes == 1)
            return cc_coll_fail(CCOMM_ERR_INVALID,
                                "%zu bytes of scratch are too few for %d ranks: raise "
                                "scratch_bytes or CCOMM_COLL_SCRATCH to %zu",
                                given, coll->size, least_pipes + 4 * least);
    }
}

static bool is_delegate(const cc_coll_t *coll, int delegate, int of)
{
    const cc_coll_peer_t *place = &coll->peers[delegate];
    return coll->peers[of].local_rank % place->local_size == place->local_rank;
}

/* Distinct for all the ranks that `owner` meets on its rail. */
static uint32_t position_at(const cc_coll_t *coll, int owner, int rank)
{
    const cc_coll_peer_t *place = &coll->peers[rank];
    return (uint32_t)place->node * fan_in(coll) +
           (uint32_t)(place->local_rank / coll->peers[owner].local_size);
}

/* Where the slots that `writer` fills for `owner` start, in scratch if they are near. */
static size_t slots_at(const cc_coll_t *coll, int scope, bool is_near, int owner, int writer)
{
    const cc_coll_layout_t *layout = &coll->layout;
    size_t member = (size_t)coll->peers[writer].local_rank;
    if (is_near && (scope == CCOLL_RAIL || !coll->nodes_are_mapped))
        member = 0;
    else if (!is_near)
        member = scope == CCOLL_ALL ? (size_t)writer : position_at(coll, owner, writer);
    return (is_near ? layout->near_areas : layout->far_areas)[scope] +
           member * 2 * coll->lanes * layout->slot_bytes[scope];
}

static char *scratch_of(const cc_coll_t *coll, int rank)
{
    return rank == coll->rank ? coll->scratch_address : cc_coll_address(coll->peers[rank].scratch);
}

/* Null unless the peer is mapped. */
static char *far_region_of(const cc_coll_t *coll, int peer)
{
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    bool is_mapped = coll->peers[peer].is_mapped &&
                     ccomm_mesh_peer_info(coll->far_mesh, peer, &info) == CCOMM_OK;
    return is_mapped ? cc_coll_address(info.memory) : NULL;
}

static ccoll_link_t link_to(const cc_coll_t *coll, int scope, int peer)
{
    bool is_near = cc_coll_is_near(coll, peer);
    size_t inbound = slots_at(coll, scope, is_near, coll->rank, peer);
    size_t outbound = slots_at(coll, scope, is_near, peer, coll->rank);
    if (is_near)
        return (ccoll_link_t){coll->scratch_address + inbound, scratch_of(coll, peer) + outbound, 0,
                              (uint32_t)peer, false};

    char *in = cc_coll_address(coll->far_region) + inbound;
    char *theirs = far_region_of(coll, peer);
    if (theirs)
        return (ccoll_link_t){in, theirs + outbound, 0, (uint32_t)peer, false};
    return (ccoll_link_t){in, in + coll->layout.far_half, outbound, (uint32_t)peer, true};
}

static ccomm_status_t find_mailboxes(const cc_coll_t *coll, int peer, ccoll_control_t *control)
{
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    ccomm_channel_t channel;
    ccomm_status_t status = ccomm_mesh_peer_info(coll->channels, peer, &info);
    if (status == CCOMM_OK)
        status = ccomm_channel_set_handle(info.channels, 0, &channel);
    if (status == CCOMM_OK)
        *control = (ccoll_control_t){ccomm_mailbox(channel), ccomm_peer_mailbox(channel)};
    return status;
}

/* The host's copy of the tables that start the scratch, up to the cursors. */
typedef struct tables {
    uint64_t *states;
    ccoll_control_t *controls;
    ccoll_link_t *links;
    ccoll_route_t *routes;
    ccomm_pipe_t *pipes;
} tables_t;

static uint32_t add_link(cc_coll_t *coll, tables_t tables, int scope, uint32_t index, int peer)
{
    ccoll_group_t *group = &coll->blank_plan.groups[scope];
    ccoll_link_t link = link_to(coll, scope, peer);
    tables.links[(size_t)scope * (size_t)coll->size + index] = link;
    group->size++;
    group->has_far |= link.is_far;
    if (peer == coll->rank)
        group->self = index;
    return index;
}

static void connect_scopes(cc_coll_t *coll, tables_t tables)
{
    const cc_coll_peer_t *own = &coll->peers[coll->rank];
    uint32_t next_on_rail = (uint32_t)coll->node_count;
    size_t positions = coll->layout.positions;
    for (int peer = 0; peer < coll->size; peer++)
        add_link(coll, tables, CCOLL_ALL, (uint32_t)peer, peer);
    if (!coll->nodes_are_mapped)
        return;
    for (size_t i = 0; i < (size_t)own->local_size * positions; i++)
        tables.routes[i].is_vacant = true;
    for (int peer = 0; peer < coll->size; peer++) {
        const cc_coll_peer_t *place = &coll->peers[peer];
        size_t delegate = (size_t)(place->local_rank % own->local_size);
        ccoll_route_t *route =
            &tables.routes[delegate * positions + position_at(coll, coll->rank, peer)];
        *route = (ccoll_route_t){.rank = (uint32_t)peer};
        if (place->node == own->node)
            add_link(coll, tables, CCOLL_NODE, (uint32_t)place->local_rank, peer);
        if (is_delegate(coll, peer, coll->rank))
            route->link = add_link(coll, tables, CCOLL_RAIL, (uint32_t)place->node, peer);
        else if (is_delegate(coll, coll->rank, peer))
            route->link = add_link(coll, tables, CCOLL_RAIL, next_on_rail++, peer);
    }
}

static void point_plan_at_scratch(cc_coll_t *coll)
{
    const cc_coll_layout_t *layout = &coll->layout;
    ccomm_plan_t *plan = &coll->blank_plan;
    char *scratch = coll->scratch_address;
    plan->states = (void *)(scratch + layout->states);
    plan->controls = (void *)(scratch + layout->controls);
    plan->routes = (void *)(scratch + layout->routes);
    plan->extents = (void *)(scratch + layout->extents);
    plan->targets = (void *)(scratch + layout->targets);
    plan->regions = (void *)(scratch + layout->regions);
    plan->positions = layout->positions;
    plan->cells = (uint32_t)layout->tiles * CCOLL_TILE_CELLS;
    plan->cell_counts = (void *)link_to(coll, CCOLL_NODE, coll->rank).in;
    plan->packet_words = (uint32_t)layout->packet_words;
    for (int rank = 0; layout->packet_words != 0 && rank < coll->size; rank++)
        plan->packets[rank] = (void *)(scratch_of(coll, rank) + layout->packets);
    const ccoll_link_t *links = (void *)(scratch + layout->links);
    for (int scope = 0; scope < CCOLL_SCOPES; scope++, links += coll->size) {
        plan->groups[scope].links = links;
        plan->groups[scope].slot_bytes = (uint32_t)layout->slot_bytes[scope];
    }
}

static ccomm_status_t fill_tables(cc_coll_t *coll, tables_t tables)
{
    for (int peer = 0; peer < coll->size; peer++) {
        if (peer == coll->rank)
            continue;
        if (cc_coll_is_near(coll, peer) && !scratch_of(coll, peer))
            return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                                "rank %d has memory channels to rank %d, but cannot map its "
                                "scratch: see the warning in the log",
                                coll->rank, peer);
        ccomm_status_t status = ccomm_pipe_set_handle(coll->peers[peer].pipe, &tables.pipes[peer]);
        if (status == CCOMM_OK)
            status = find_mailboxes(coll, peer, &tables.controls[peer]);
        if (status != CCOMM_OK)
            return status;
    }
    for (size_t i = 0; i < count_states(coll); i++)
        tables.states[i * CCOLL_STATE_WORDS] = (uint64_t)coll->blank_plan.serial << 32;
    connect_scopes(coll, tables);
    point_plan_at_scratch(coll);
    ccomm_status_t status = ccomm_mesh_handle(coll->far_mesh ? coll->far_mesh : coll->channels,
                                              &coll->blank_plan.peers);
    coll->blank_plan.peers.plan_version = CCOLL_PLAN_VERSION;
    return status;
}

ccomm_status_t cc_coll_publish(cc_coll_t *coll)
{
    const cc_coll_layout_t *layout = &coll->layout;
    size_t bytes = layout->cursors;
    char *image = calloc(1, bytes);
    if (!image)
        return cc_coll_fail_no_memory();
    tables_t tables = {(void *)(image + layout->states), (void *)(image + layout->controls),
                       (void *)(image + layout->links), (void *)(image + layout->routes),
                       (void *)(image + layout->pipes)};
    ccomm_status_t status = fill_tables(coll, tables);
    if (status == CCOMM_OK)
        status = ccomm_memory_write(coll->scratch, 0, image, bytes);
    free(image);
    return status;
}
