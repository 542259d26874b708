/* Strided puts, puts that reduce, and pointers into a peer's region. */
#include <ccomm/collectives/floats.h>

#include <stdlib.h>
#include <string.h>

#include "primitives/fixture.h"

enum {
    /* A region has a source, and then a target, each of this size. */
    HALF = 2 * REDUCE_BYTES,
};

static uint64_t random_word(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state >> 32 | *state << 32;
}

static void fill_randomly(uint8_t *bytes, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(random_word(&seed) >> 24);
}

static void check_target(const fixture_t *fixture, const uint8_t *wanted)
{
    uint8_t target[HALF];
    check_ok(ccomm_memory_read(fixture->memory, HALF, target, HALF));
    for (size_t i = 0; i < HALF; i++)
        if (target[i] != wanted[i])
            check_failed(__FILE__, __LINE__, "byte %zu is %#x, not %#x", i, target[i], wanted[i]);
}

static void check_strided(rank_t *rank, const fixture_t *fixture, strided_args_t args,
                          uint64_t seed)
{
    uint8_t region[2 * HALF];
    uint8_t theirs[HALF];
    fill_randomly(region, sizeof region, seed + (uint64_t)rank->index);
    fill_randomly(theirs, sizeof theirs, seed + (uint64_t)rank->peer);
    check_ok(ccomm_memory_write(fixture->memory, 0, region, sizeof region));
    args.common.peers = fixture->peers;
    ranks_meet(rank);
    run_blocks(rank, &strided_kernel, BLOCKS, &args, sizeof args);
    ranks_meet(rank);
    for (uint64_t row = 0; args.status == CCOMM_OK && row < args.count; row++)
        memcpy(region + args.to + row * args.to_pitch, theirs + args.from + row * args.from_pitch,
               args.bytes);
    check_target(fixture, region + HALF);
}

static void strided_put_moves_its_rows_and_nothing_else(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, (size_t)2 * HALF);
    uint64_t state = rank->seed;
    for (uint32_t i = 0; i < 12 + rank_rounds(rank, 60); i++) {
        const uint64_t units[] = {16, 4, 1};
        uint64_t unit = units[i % 3];
        strided_args_t args = {.common.teams = i / 3 % TEAM_KINDS};
        args.bytes = random_word(&state) % (i % 2 ? 12 : 200) * unit;
        args.to_pitch = args.bytes + random_word(&state) % 5 * unit;
        args.from_pitch = random_word(&state) % 20 * unit;
        args.from = random_word(&state) % 4 * unit;
        args.to = HALF + random_word(&state) % 4 * unit;
        uint64_t widest = args.to_pitch > args.from_pitch ? args.to_pitch : args.from_pitch;
        args.count = (uint32_t)(random_word(&state) % ((HALF - 4096) / (widest + 32) + 2));
        check_note("case %u: %u rows of %zu bytes", i, args.count, (size_t)args.bytes);
        check_strided(rank, &fixture, args, random_word(&state));
    }
    /* The last row ends with the region, although a whole pitch would not fit. */
    check_strided(rank, &fixture,
                  (strided_args_t){.to = 2 * HALF - 210, .to_pitch = 100, .bytes = 10, .count = 3},
                  1);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void bad_strided_put_moves_nothing(rank_t *rank)
{
    static const struct {
        strided_args_t args;
        const char *mention;
    } cases[] = {
        {{.to = 2 * HALF - 209, .to_pitch = 100, .bytes = 10, .count = 3}, "remote ref has 9"},
        {{.to = HALF, .from_pitch = HALF, .bytes = 1, .count = 3}, "local ref has 0"},
        {{.to = HALF, .to_pitch = (uint64_t)1 << 63, .bytes = 1, .count = 3}, "remote ref has 0"},
        {{.to = HALF, .to_pitch = 31, .bytes = 32, .count = 2, .status = CCOMM_ERR_INVALID},
         "rows of 32 bytes overlap at a remote pitch of 31"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        fixture_t fixture = open_mesh(rank, (size_t)2 * HALF);
        strided_args_t args = cases[i].args;
        args.status = args.status ? args.status : CCOMM_ERR_RANGE;
        check_strided(rank, &fixture, args, i);
        check_fails(ccomm_comm_error(rank->comm, NULL), args.status, cases[i].mention);
    }
}

static size_t element_bytes(ccomm_reduction_t reduction)
{
    const size_t sizes[] = {4, 8, 2, 2, 4};
    return sizes[reduction - CCOMM_SUM_INT32];
}

/* The collectives' conversions share no code with those under test. */
static float to_float(uint64_t bits, ccomm_reduction_t reduction)
{
    uint32_t code = (uint32_t)bits;
    return ccoll_float(reduction == CCOMM_SUM_FLOAT16    ? ccoll_from_half(code)
                       : reduction == CCOMM_SUM_BFLOAT16 ? code << 16
                                                         : code);
}

static uint64_t from_float(float value, ccomm_reduction_t reduction)
{
    uint32_t bits = ccoll_float_bits(value);
    return reduction == CCOMM_SUM_FLOAT16    ? ccoll_to_half(bits)
           : reduction == CCOMM_SUM_BFLOAT16 ? ccoll_to_bfloat(bits)
                                             : bits;
}

static void add_element(uint8_t *to, const uint8_t *from, ccomm_reduction_t reduction)
{
    uint64_t one = 0;
    uint64_t other = 0;
    memcpy(&one, to, element_bytes(reduction));
    memcpy(&other, from, element_bytes(reduction));
    uint64_t sum =
        reduction <= CCOMM_SUM_INT64
            ? one + other
            : from_float(to_float(one, reduction) + to_float(other, reduction), reduction);
    memcpy(to, &sum, element_bytes(reduction));
}

/* All ranks add the same source, so the order of their adds changes no bit. */
static void check_reduce(rank_t *rank, const fixture_t *fixture, reduce_args_t args, uint64_t seed)
{
    uint8_t region[2 * HALF];
    fill_randomly(region, sizeof region, seed);
    /* The short floats take all their codes. An fp32 keeps away from NaNs and subnormals. */
    for (size_t i = 3; args.reduction == CCOMM_SUM_FLOAT32 && i < sizeof region; i += 4)
        region[i] = (region[i] & 0x83) | 0x3c;
    check_ok(ccomm_memory_write(fixture->memory, 0, region, sizeof region));
    args.common.peers = fixture->peers;
    ranks_meet(rank);
    run_blocks(rank, &reduce_kernel, BLOCKS, &args, sizeof args);
    ranks_meet(rank);
    uint32_t sums = args.status == CCOMM_OK ? args.common.rounds * (uint32_t)rank->size : 0;
    for (uint32_t i = 0; rank->index == 0 && i < sums; i++)
        for (size_t at = 0; at < args.bytes; at += element_bytes(args.reduction))
            add_element(region + args.to + at, region + args.from + at, args.reduction);
    check_target(fixture, region + HALF);
}

static void reducing_put_adds_every_element_atomically(rank_t *rank)
{
    fixture_t fixture = open_mesh(rank, (size_t)2 * HALF);
    uint64_t state = rank->seed;
    for (uint32_t i = 0; i < 5 * 2 * TEAM_KINDS; i++) {
        ccomm_reduction_t reduction = (ccomm_reduction_t)(CCOMM_SUM_INT32 + i % 5);
        uint64_t size = element_bytes(reduction);
        uint64_t skew = i / 5 % TEAM_KINDS == BY_WARPS ? size : 0;
        reduce_args_t args = {{.teams = i / 5 % TEAM_KINDS, .rounds = i % 3 == 0 ? 1 : 4},
                              .to = HALF + 32 + skew,
                              .from = 16,
                              .bytes = REDUCE_BYTES - random_word(&state) % 40 * size,
                              .reduction = reduction,
                              .from_shared = i >= 5 * TEAM_KINDS};
        check_note("case %u", i);
        check_reduce(rank, &fixture, args, random_word(&state));
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void bad_reducing_put_adds_nothing(rank_t *rank)
{
    static const struct {
        reduce_args_t args;
        ccomm_channel_kind_t kind;
        const char *mention;
    } cases[] = {
        {{.to = HALF, .bytes = 6, .reduction = CCOMM_SUM_INT32},
         CCOMM_CHANNEL_MEMORY,
         "multiples of 4"},
        {{.to = HALF + 4, .bytes = 8, .reduction = CCOMM_SUM_INT64},
         CCOMM_CHANNEL_MEMORY,
         "multiples of 8"},
        {{.to = HALF, .from = 1, .bytes = 2, .reduction = CCOMM_SUM_FLOAT16},
         CCOMM_CHANNEL_MEMORY,
         "multiples of 2"},
        {{.to = HALF, .bytes = 8, .reduction = (ccomm_reduction_t)CCOMM_INT32},
         CCOMM_CHANNEL_MEMORY,
         "reduction 3"},
        {{.to = HALF, .bytes = 8, .reduction = (ccomm_reduction_t)(CCOMM_SUM_FLOAT32 + 1)},
         CCOMM_CHANNEL_MEMORY,
         "reduction 37"},
        {{.to = 2 * HALF - 4, .bytes = 8, .reduction = CCOMM_SUM_INT32, .status = CCOMM_ERR_RANGE},
         CCOMM_CHANNEL_MEMORY,
         "out of range"},
        {{.to = HALF, .bytes = 8, .reduction = CCOMM_SUM_INT32},
         CCOMM_CHANNEL_PORT,
         "other kind of channel"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        rank->kind = cases[i].kind;
        fixture_t fixture = open_mesh(rank, (size_t)2 * HALF);
        reduce_args_t args = cases[i].args;
        args.common.rounds = 1;
        args.status = args.status ? args.status : CCOMM_ERR_INVALID;
        check_reduce(rank, &fixture, args, i);
        check_fails(ccomm_comm_error(rank->comm, NULL), args.status, cases[i].mention);
    }
}

static void pointer_reaches_only_what_the_region_has(rank_t *rank)
{
    static const struct {
        pointer_args_t args;
        const char *mention; /* Null if there is no error. */
    } cases[] = {
        {{.rank = 1, .offset = 8, .bytes = 8}, NULL},
        {{.rank = 1, .offset = 16, .bytes = 0}, NULL},
        {{.rank = 1, .offset = 8, .bytes = 9}, "9 bytes are out of range: rank 1's region has 8"},
        {{.rank = 1, .offset = 17, .bytes = 8}, "offset 17 is out of range"},
        {{.rank = 2, .bytes = 8}, "no rank 2"},
        {{.rank = 1, .offset = 8, .bytes = ~(uint64_t)0, .is_null = true}, "out of range"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        fixture_t fixture = open_mesh(rank, 16);
        pointer_args_t args = cases[i].args;
        args.peers = fixture.peers;
        if (rank->index == 0)
            run_blocks(rank, &pointer_kernel, 1, &args, sizeof args);
        ranks_meet(rank);
        bool fails = rank->index == 0 && cases[i].mention;
        check_fails(ccomm_comm_error(rank->comm, NULL), fails ? CCOMM_ERR_RANGE : CCOMM_OK,
                    fails ? cases[i].mention : "");
        check_equal(read_word(&fixture, 0), 0);
        check_equal(read_word(&fixture, 8), rank->index == 1 && i == 0 ? ~(uint64_t)0 : 0);
    }
}

static void pointer_to_another_node_is_null(rank_t *rank)
{
    pointer_args_t args = {open_mesh(rank, 16).peers, (uint32_t)rank->peer, 0, 16, .is_null = true};
    run_blocks(rank, &pointer_kernel, 1, &args, sizeof args);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

const rank_test_t put_tests[] = {
    {RANK_TEST(strided_put_moves_its_rows_and_nothing_else), .kinds = BOTH_KINDS},
    {RANK_TEST(bad_strided_put_moves_nothing), .kinds = BOTH_KINDS, .flags = RANKS_NO_COMM},
    {RANK_TEST(reducing_put_adds_every_element_atomically)},
    {RANK_TEST(bad_reducing_put_adds_nothing), .flags = RANKS_NO_COMM},
    {RANK_TEST(pointer_reaches_only_what_the_region_has), .flags = RANKS_NO_COMM},
    {RANK_TEST(pointer_to_another_node_is_null), .environment = "CCOMM_RANKS_PER_NODE=1"},
    {0},
};
