/*
 * The bytes that ranks move to and from each other's memory. On one GPU those cost no more than
 * local ones, so no benchmark there would notice an algorithm that wastes a link.
 *
 * The library's CPU executor is compiled into this program with a call before each load and store,
 * and memcpy() is wrapped, so these are counts of real accesses.
 */
#include <ccomm/collectives/scratch_layout.h>

#include "collectives/player.h"

enum {
    BLOCKS = 2,
    /* Every number of ranks here divides it into multiples of 16. */
    BUFFER_BYTES = 3 << 18,
};

typedef struct span {
    uintptr_t start;
    size_t bytes;
} span_t;

/* What one rank sees of a peer, and what it has done to that peer's memory. */
typedef struct peer {
    span_t scratch;
    span_t mailboxes;
    span_t region;
    uint64_t stored;
    uint64_t loaded;
    uint64_t loaded_from_protocol;
} peer_t;

static peer_t peers[MAX_TEST_RANKS][MAX_TEST_RANKS];
static _Thread_local peer_t *counted;
static _Thread_local int counted_peers;

static bool holds(span_t span, uintptr_t address)
{
    return address - span.start < span.bytes;
}

static void count(uintptr_t address, size_t bytes, bool is_store)
{
    for (peer_t *peer = counted; peer && peer < counted + counted_peers; peer++) {
        bool is_protocol = holds(peer->scratch, address) || holds(peer->mailboxes, address);
        if (!is_protocol && !holds(peer->region, address))
            continue;
        *(is_store ? &peer->stored : &peer->loaded) += bytes;
        peer->loaded_from_protocol += is_protocol && !is_store;
    }
}

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler and the linker choose these names.
#define HOOK(name, parameters, bytes, is_store) \
    void name parameters;                       \
    void name parameters                        \
    {                                           \
        count(address, bytes, is_store);        \
    }
#define HOOKS(suffix, parameters, bytes)                          \
    HOOK(__asan_load##suffix##_noabort, parameters, bytes, false) \
    HOOK(__asan_store##suffix##_noabort, parameters, bytes, true)

HOOKS(1, (uintptr_t address), 1)
HOOKS(2, (uintptr_t address), 2)
HOOKS(4, (uintptr_t address), 4)
HOOKS(8, (uintptr_t address), 8)
HOOKS(16, (uintptr_t address), 16)
HOOKS(N, (uintptr_t address, size_t bytes), bytes)

void *__real_memcpy(void *to, const void *from, size_t bytes);
void *__wrap_memcpy(void *to, const void *from, size_t bytes);
void *__wrap_memcpy(void *to, const void *from, size_t bytes)
{
    count((uintptr_t)from, bytes, false);
    count((uintptr_t)to, bytes, true);
    return __real_memcpy(to, from, bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

/* A plan has this rank's address of all that it can reach of each peer. */
static void find_peers(const player_t *player)
{
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player->coll, &(ccomm_coll_call_t)CCOMM_COLL_CALL_INIT, &plan));
    const ccoll_scope_t *last = &plan.scopes[CCOLL_NODE];
    uintptr_t start = (uintptr_t)plan.states;
    uintptr_t end =
        (uintptr_t)last->peer_slots[last->size - 1].in + (size_t)2 * BLOCKS * last->slot_bytes;
    for (int rank = 0; rank < player->size; rank++) {
        ccoll_mailboxes_t theirs = plan.mailboxes[rank];
        peer_t *peer = &peers[player->rank][rank];
        *peer = (peer_t){0};
        if (rank == player->rank)
            continue;
        peer->scratch =
            (span_t){(uintptr_t)theirs.offers - ((uintptr_t)plan.offers - start), end - start};
        /* A mailbox is the second half of a line that starts with the channel's semaphore. */
        const size_t line = CCOMM_MAILBOX_PITCH * sizeof(uint64_t);
        peer->mailboxes = (span_t){(uintptr_t)theirs.out / line * line, (BLOCKS + 1) * line};
        uint64_t region = plan.regions[CCOLL_REGION_ADDRESSES + rank];
        peer->region = (span_t){region, region ? REGION_BYTES : 0};
    }
}

/* The most bytes that any rank's link has carried in one direction. */
static uint64_t busiest_direction(int size)
{
    uint64_t most = 0;
    for (int rank = 0; rank < size; rank++) {
        uint64_t out = 0;
        uint64_t in = 0;
        for (int peer = 0; peer < size; peer++) {
            out += peers[rank][peer].stored + peers[peer][rank].loaded;
            in += peers[peer][rank].stored + peers[rank][peer].loaded;
            check_equal(peers[rank][peer].loaded_from_protocol, 0);
        }
        most = out > most ? out : most;
        most = in > most ? in : most;
    }
    return most;
}

static bool has_parts(ccomm_collective_t collective)
{
    return collective != CCOMM_ALL_REDUCE && collective != CCOMM_REDUCE &&
           collective != CCOMM_BROADCAST;
}

/* What any algorithm must move through its busiest link, without a switch that reduces or copies.
 */
static double optimum(ccomm_collective_t collective, int size)
{
    double of_others = (double)BUFFER_BYTES * (size - 1) / size;
    return has_parts(collective)            ? of_others
           : collective == CCOMM_ALL_REDUCE ? 2 * of_others
                                            : BUFFER_BYTES;
}

/* Gives the algorithm that ran. */
static ccomm_algorithm_t hold_to_the_optimum(rank_t *rank, const player_t *player,
                                             ccomm_coll_call_t call, bool reads_inputs)
{
    call.struct_size = sizeof call;
    call.send = call.send ? call.send : player->base;
    call.receive = player->base + REGION_BYTES / 2;
    call.count =
        BUFFER_BYTES / sizeof(float) / (has_parts(call.collective) ? (size_t)rank->size : 1);
    call.root = 1;
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player->coll, &call, &plan));
    find_peers(player);
    counted_peers = rank->size;
    counted = peers[rank->index];
    check_ok(ccomm_coll_run(player->coll, &call, NULL));
    counted = NULL;
    ranks_meet(rank);
    double ratio = (double)busiest_direction(rank->size) / optimum(call.collective, rank->size);
    if (ratio < 1 || ratio > 1.05)
        check_failed(__FILE__, __LINE__, "collective %d moves %.3f times the optimum with %s",
                     call.collective, ratio, ccomm_algorithm_name(plan.algorithm));
    check_equal(peers[0][1].loaded + peers[1][0].loaded != 0, reads_inputs);
    ranks_meet(rank);
    return plan.algorithm;
}

static player_t open_counted(rank_t *rank)
{
    if (!COUNTS_ACCESSES)
        rank_skip(rank, "it needs GCC, and no sanitizer");
    player_t player = player_open(rank->comm, 0);
    ranks_meet(rank);
    check_ok(ccomm_coll_destroy(player.coll));
    ccomm_coll_config_t config = {sizeof config, 8 << 20, .max_blocks = BLOCKS};
    check_ok(ccomm_coll_create(rank->comm, &config, &player.coll));
    return player;
}

/* A maximum has no dense packets, so these calls cover every algorithm that long calls get. */
static void long_calls_move_little_more_than_they_must(rank_t *rank)
{
    player_t player = open_counted(rank);
    unsigned seen = 0;
    for (int is_registered = 0; is_registered < 2; is_registered++) {
        if (is_registered)
            check_ok(ccomm_coll_register(player.coll, player.memory));
        for (ccomm_collective_t collective = CCOMM_ALL_REDUCE; collective <= CCOMM_SCATTER;
             collective++) {
            bool reduces = collective <= CCOMM_REDUCE;
            bool reads = reduces || (collective == CCOMM_BROADCAST && rank->size > 2);
            for (int is_sum = !reduces; is_sum < 2; is_sum++) {
                ccomm_coll_call_t call = {.collective = collective,
                                          .type = CCOMM_FLOAT32,
                                          .op = is_sum ? CCOMM_OP_SUM : CCOMM_OP_MAX};
                seen |= 1u << hold_to_the_optimum(rank, &player, call, is_registered && reads);
            }
        }
    }
    /* Only the outputs can be reached if the inputs are not aligned. */
    ccomm_coll_call_t call = {.collective = CCOMM_ALL_REDUCE,
                              .algorithm = CCOMM_ALGORITHM_ZERO_COPY,
                              .send = player.base + 4,
                              .type = CCOMM_FLOAT32};
    hold_to_the_optimum(rank, &player, call, false);
    check_equal(seen, 1u << CCOMM_ALGORITHM_DENSE_PACKETS | 1u << CCOMM_ALGORITHM_DIRECT |
                          1u << CCOMM_ALGORITHM_TWO_PHASE | 1u << CCOMM_ALGORITHM_ZERO_COPY);
    player_close(&player);
}

/* Packets double the data, which is why they are for short calls. */
static void packets_move_twice_the_data_and_poll_locally(rank_t *rank)
{
    const size_t bytes = 4096;
    player_t player = open_counted(rank);
    find_peers(&player);
    counted_peers = rank->size;
    counted = peers[rank->index];
    check_ok(ccomm_broadcast(player.coll, player.base, player.base, bytes, 0, NULL));
    check_ok(ccomm_all_gather(player.coll, player.base, player.base + bytes, bytes, NULL));
    counted = NULL;
    ranks_meet(rank);
    uint64_t data = (uint64_t)2 * 2 * bytes * (uint64_t)(rank->size - 1);
    uint64_t moved = busiest_direction(rank->size);
    check(moved >= data && moved <= data + data / 20);
    ranks_meet(rank);
    player_close(&player);
}

#define AMONG(function, count) \
    {#function "_among_" #count, function, count, .flags = RANKS_ONLY_CPU | RANKS_ONLY_THREADS}

int main(int argc, char **argv)
{
    static const rank_test_t tests[] = {
        AMONG(long_calls_move_little_more_than_they_must, 2),
        AMONG(long_calls_move_little_more_than_they_must, 3),
        AMONG(long_calls_move_little_more_than_they_must, 6),
        AMONG(packets_move_twice_the_data_and_poll_locally, 3),
        {0},
    };
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
