/* Bulk copies, by the hardware and by the team. */
#include <stdlib.h>

#include "base/seeded.h"
#include "pipe/bulk.h"
#include "pipe/ends.h"

/* Rank 0 relays SOURCE to rank 1's INBOX, and rank 1 relays that to its RESULT. */
enum {
    ZONE_BYTES = 48 << 10,
    SOURCE = 0,
    INBOX = ZONE_BYTES,
    RESULT = 2 * ZONE_BYTES,
    SCRATCH = 3 * ZONE_BYTES,
    REGION_BYTES = 4 * ZONE_BYTES,
};

typedef struct fixture {
    rank_t *rank;
    ccomm_memory_t *memory;
    ccomm_channel_t channel;
    ccomm_ref_t local;
    ccomm_ref_t remote;
} fixture_t;

static fixture_t fixture_open(rank_t *rank)
{
    fixture_t fixture = {.rank = rank};
    ccomm_memory_kind_t kind = rank->mixed ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE;
    check_ok(ccomm_memory_alloc(rank->context, REGION_BYTES, kind, &fixture.memory));

    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *set;
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, fixture.memory);
    ccomm_setup_import(setup, rank->peer, &theirs);
    ccomm_setup_channels(setup, rank->peer, &config, &set);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_channel_set_handle(set, 0, &fixture.channel));
    check_ok(ccomm_memory_ref(fixture.memory, &fixture.local));
    check_ok(ccomm_memory_ref(theirs, &fixture.remote));
    if (!fixture.remote.address)
        rank_skip(rank, "a bulk copy cannot reach another node");
    ranks_meet(rank);
    return fixture;
}

static void run_kernel(const fixture_t *fixture, const kernel_t *kernel, uint32_t blocks,
                       relay_t relay, bool in_shared_memory)
{
    relay.channel = fixture->channel;
    if (!in_shared_memory || !fixture->rank->on_gpu)
        relay.scratch = ccomm_ref_at(fixture->local, SCRATCH).address;
    shape_t shape = {blocks, {200}, 2};
    ranks_meet(fixture->rank);
    launch_finish(launch_start(fixture->rank, kernel, shape, &relay, sizeof relay));
    ranks_meet(fixture->rank);
}

static void run(const fixture_t *fixture, relay_t relay, bool in_shared_memory)
{
    run_kernel(fixture, &relay_kernel, 1, relay, in_shared_memory);
}

/* The zone holds `bytes` of `source` plus `added` from `skew` on, and zeros around them. */
static void check_zone(const fixture_t *fixture, size_t zone, const unsigned char *source,
                       uint32_t skew, uint32_t bytes, uint32_t added)
{
    unsigned char *seen = malloc(ZONE_BYTES);
    check(seen);
    check_ok(ccomm_memory_read(fixture->memory, zone, seen, ZONE_BYTES));
    for (uint32_t i = 0; i < ZONE_BYTES; i++)
        check_equal(seen[i], i - skew < bytes ? (unsigned char)(source[i - skew] + added) : 0);
    free(seen);
}

static unsigned char *fill_region(const fixture_t *fixture, uint64_t *seed)
{
    unsigned char *contents = calloc(1, SCRATCH);
    check(contents);
    for (size_t i = 0; i < ZONE_BYTES; i++)
        contents[i] = (unsigned char)seeded_next(seed);
    check_ok(ccomm_memory_write(fixture->memory, 0, contents, SCRATCH));
    return contents;
}

static void relay_twice(const fixture_t *fixture, uint64_t *seed, uint32_t bytes, bool skewed)
{
    uint32_t skews[4];
    for (size_t i = 0; i < COUNT(skews); i++)
        skews[i] = skewed && seeded_next(seed) % 2 ? (uint32_t)(seeded_next(seed) % 16) : 0;
    uint64_t dice = seeded_next(seed);
    bool pulls = dice % 2;
    check_note("%u bytes, skews %u %u %u %u", bytes, skews[0], skews[1], skews[2], skews[3]);
    unsigned char *contents = fill_region(fixture, seed);

    /* The inbox is rank 1's if rank 0 pushes, and rank 0's if rank 1 pulls. */
    bool first = fixture->rank->index == 0;
    ccomm_ref_t inbox =
        ccomm_ref_at(pulls == first ? fixture->local : fixture->remote, INBOX + (uint64_t)skews[1]);
    ccomm_ref_t own = ccomm_ref_at(fixture->local, first ? SOURCE + skews[0] : RESULT + skews[2]);
    if (dice & 2)
        own = ccomm_local(own.address);
    relay_t relay = {.source = first ? own : inbox,
                     .target = first ? inbox : own,
                     .bytes = bytes,
                     .stage_skew = skews[3],
                     .by_one_thread = dice / 4 % 4 == 0,
                     .waits_first = !first};
    run(fixture, relay, !skewed || dice / 16 % 4 != 0);
    if (!first)
        check_zone(fixture, RESULT, contents + skews[0], skews[2], bytes, 2);
    free(contents);
}

static void relay_sizes(rank_t *rank, bool skewed)
{
    static const uint32_t sizes[] = {0, 1, 16, 19, 4096, 4099, 40960};
    fixture_t fixture = fixture_open(rank);
    uint64_t seed = rank->seed;
    for (size_t i = 0; i < COUNT(sizes); i++)
        relay_twice(&fixture, &seed, sizes[i], skewed);
    for (unsigned i = rank_rounds(rank, 30); i > 0; i--)
        relay_twice(&fixture, &seed, (uint32_t)(seeded_next(&seed) % (ZONE_BYTES - 16)), skewed);
}

static void bulk_copies_of_any_size_arrive_before_their_signal(rank_t *rank)
{
    relay_sizes(rank, false);
}

static void bulk_copies_that_the_hardware_cannot_make_arrive_too(rank_t *rank)
{
    relay_sizes(rank, true);
}

static void refused_bulk_copy_writes_nothing_and_poisons(rank_t *rank)
{
    static const char *const mentions[] = {"the local ref has 10",
                                           "the remote ref has 10",
                                           "not from the channel's peer",
                                           "not mapped",
                                           "null",
                                           "null"};
    for (size_t i = 0; i < COUNT(mentions); i++) {
        check_note("row %zu", i);
        ranks_connect(rank);
        fixture_t fixture = fixture_open(rank);
        relay_t relay = {.source = fixture.local,
                         .target = ccomm_ref_at(fixture.remote, INBOX),
                         .bytes = 64,
                         .null_stage = i == 5,
                         .expect = i < 2 ? CCOMM_ERR_RANGE : CCOMM_ERR_INVALID};
        if (i < 2)
            (i == 0 ? &relay.source : &relay.target)->bytes = 10;
        else if (i == 2)
            relay.target.owner = ~(fixture.local.owner | fixture.remote.owner);
        else if (i < 5)
            (i == 3 ? &relay.target : &relay.source)->address = NULL;
        run(&fixture, relay, true);
        check_fails(ccomm_comm_error(rank->comm, NULL), relay.expect, mentions[i]);
        check_zone(&fixture, INBOX, NULL, 0, 0, 0);
    }
}

/* Each row takes another number of tiles, or is one that the hardware cannot move. */
static void bulk_put_moves_any_range_through_any_room(rank_t *rank)
{
    static const struct {
        uint32_t bytes, room, blocks, skew, stage_skew;
    } rows[] = {
        {0, 4224, 1, 0, 0},     {15, 4224, 1, 0, 0},     {16, 4224, 1, 0, 0},
        {2048, 4352, 1, 0, 0},  {4099, 4352, 1, 16, 1},  {40960, 12288, 1, 0, 0},
        {40000, 768, 3, 0, 16}, {40001, 12288, 2, 3, 0}, {5000, 639, 1, 0, 0},
        {5000, 0, 1, 0, 0},
    };
    fixture_t fixture = fixture_open(rank);
    uint64_t seed = rank->seed;
    for (size_t i = 0; i < COUNT(rows); i++) {
        check_note("row %zu", i);
        unsigned char *contents = fill_region(&fixture, &seed);
        relay_t put = {.source = fixture.local,
                       .target = ccomm_ref_at(fixture.remote, INBOX + (uint64_t)rows[i].skew),
                       .bytes = rows[i].bytes,
                       .stage_skew = rows[i].stage_skew,
                       .room = rows[i].room,
                       .by_one_thread = i % 3 == 0,
                       .null_stage = rows[i].room == 0};
        run_kernel(&fixture, &put_kernel, rows[i].blocks, put, rank->index == 0 || i % 2);
        check_zone(&fixture, INBOX, contents, rows[i].skew, rows[i].bytes, 0);
        free(contents);
    }
}

static void bulk_put_out_of_range_writes_nothing(rank_t *rank)
{
    fixture_t fixture = fixture_open(rank);
    uint64_t seed = rank->seed;
    free(fill_region(&fixture, &seed));
    relay_t put = {.source = fixture.local,
                   .target = ccomm_ref_at(fixture.remote, INBOX),
                   .bytes = 4096,
                   .room = STAGE_BYTES,
                   .expect = CCOMM_ERR_RANGE};
    put.target.bytes = put.bytes - 1;
    run_kernel(&fixture, &put_kernel, 1, put, true);
    check_fails(ccomm_comm_error(rank->comm, NULL), put.expect, "the remote ref has 4095");
    check_zone(&fixture, INBOX, NULL, 0, 0, 0);
}

const rank_test_t bulk_tests[] = {
    {RANK_TEST(bulk_put_moves_any_range_through_any_room)},
    {RANK_TEST(bulk_put_out_of_range_writes_nothing)},
    {RANK_TEST(bulk_copies_of_any_size_arrive_before_their_signal)},
    {RANK_TEST(bulk_copies_that_the_hardware_cannot_make_arrive_too)},
    {RANK_TEST(refused_bulk_copy_writes_nothing_and_poisons)},
    {0},
};
