/* Averages whose sums do not fit the accumulator. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "collectives/player.h"
#include "collectives/reference.h"

enum {
    SCRATCH = 1 << 20,
    COUNT = 1301,
    PATTERNS = 7,
};

static double largest(ccomm_type_t type)
{
    return type == CCOMM_FLOAT64 ? DBL_MAX : type == CCOMM_FLOAT32 ? FLT_MAX : 0x1.fep127;
}

/* Most words are ordinary, so that the loops for them and for the others take turns. */
static double value(ccomm_type_t type, int rank, size_t index)
{
    const double most = largest(type);
    const double patterns[PATTERNS] = {
        most,
        -most,
        rank < 2 ? most : -most / 4,
        rank == 3 ? -INFINITY : most,
        rank == 1 ? NAN : most,
        float_value(type, 1 + (uint64_t)rank), /* Scaling would round these away. */
        1 + rank};
    return patterns[index % 200 < 20 ? index % PATTERNS : PATTERNS - 1];
}

static void check_means(const player_t *player, ccomm_type_t type, const char *output)
{
    size_t size = element_bytes(type);
    for (size_t i = 0; i < COUNT; i++) {
        uint64_t got = 0;
        player_read(player, &got, output + i * size, size);
        term_t terms[MOST_PLAYERS];
        for (int rank = 0; rank < player->size; rank++)
            terms[rank] = (term_t){.bits = nearest_float(type, value(type, rank, i))};
        uint64_t wanted = reduce_terms(type, CCOMM_OP_AVERAGE, terms, player->size);
        double mean = float_value(type, wanted);
        /* A node's overflowed sum crosses the network with a few bits less. */
        double tolerance = type == CCOMM_FLOAT64 ? 16 * DBL_EPSILON : 16 * FLT_EPSILON;
        if (isfinite(mean) && fabs(mean) > 1e30)
            check(fabs(float_value(type, got) / mean - 1) <= tolerance);
        else
            check(same_element(type, got, wanted));
    }
}

static void a_mean_is_finite_where_its_sum_is_not(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    char *output = player.base + REGION_BYTES / 2;
    for (ccomm_type_t type = CCOMM_BFLOAT16; type <= CCOMM_FLOAT64; type++) {
        size_t size = element_bytes(type);
        char input[COUNT * sizeof(uint64_t)];
        for (size_t i = 0; i < COUNT; i++)
            memcpy(input + i * size, &(uint64_t){nearest_float(type, value(type, rank->index, i))},
                   size);
        for (int algorithm = 1; algorithm <= CCOMM_ALGORITHM_HIERARCHICAL; algorithm++) {
            check_note("type %d, %s", type, ccomm_algorithm_name((ccomm_algorithm_t)algorithm));
            ccomm_coll_call_t call = {sizeof call,
                                      CCOMM_ALL_REDUCE,
                                      (ccomm_algorithm_t)algorithm,
                                      output,
                                      output,
                                      COUNT,
                                      type,
                                      .op = CCOMM_OP_AVERAGE};
            if (ccomm_coll_plan(player.coll, &call, &(ccomm_plan_t){0}) == CCOMM_ERR_UNSUPPORTED)
                continue;
            player_write(&player, output, input, COUNT * size);
            check_ok(
                player_outcome(&player, ccomm_coll_run(player.coll, &call, player.streams[0])));
            check_means(&player, type, output);
        }
    }
    player_close(&player);
}

const rank_test_t average_tests[] = {
    {RANK_TEST(a_mean_is_finite_where_its_sum_is_not), .ranks = 4},
    {"a_mean_is_finite_across_uneven_nodes", a_mean_is_finite_where_its_sum_is_not, 5,
     .environment = "CCOMM_RANKS_PER_NODE=3"},
    {0},
};
