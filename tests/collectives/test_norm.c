/* The all-reduce with a norm, and the guarantee of batch invariance for it and for reductions. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "collectives/player.h"
#include "collectives/reference.h"

enum {
    SCRATCH = 2 << 20,
    /* The region is cut into equal pieces, each with a guard at its end. */
    SEND = 0,
    RESIDUAL,
    WEIGHT,
    RECEIVE,
    RESIDUAL_OUT,
    FP8_OUTPUT,
    SCALE,
    PIECE_BYTES = REGION_BYTES / 8,
    GUARD_BYTES = 1024,
    FILLER = 0xa5,
};

static char *piece(const player_t *player, int index)
{
    check(player->base);
    return player->base + (size_t)index * PIECE_BYTES;
}

/* A token's numbers depend on its id alone, so that it can stand anywhere in any batch. */
static uint64_t element(ccomm_type_t type, int source, size_t token, size_t column)
{
    uint64_t bits = scramble(((uint64_t)source << 56) + (token << 24) + column);
    return nearest_float(type, ldexp((double)(int64_t)bits / 0x1p63, (int)(token % 7) - 3));
}

/* Ranks are sources too, from 0 on. */
enum {
    RESIDUAL_SOURCE = 100,
    WEIGHT_SOURCE,
};

static void write_rows(const player_t *player, const void *to, const ccomm_rms_norm_t *call,
                       int source, size_t first_token, size_t tokens)
{
    size_t size = element_bytes(call->type);
    char *image = malloc(tokens * call->hidden * size + 1);
    check(image);
    for (size_t i = 0; i < tokens * call->hidden; i++)
        memcpy(image + i * size,
               &(uint64_t){
                   element(call->type, source, first_token + i / call->hidden, i % call->hidden)},
               size);
    player_write(player, to, image, tokens * call->hidden * size);
    free(image);
}

static ccomm_rms_norm_t norm_of(const player_t *player, ccomm_type_t type, size_t tokens,
                                size_t hidden)
{
    ccomm_rms_norm_t call = CCOMM_RMS_NORM_INIT;
    call.send = piece(player, SEND);
    call.residual = piece(player, RESIDUAL);
    call.weight = piece(player, WEIGHT);
    call.receive = piece(player, RECEIVE);
    call.residual_out = piece(player, RESIDUAL_OUT);
    call.tokens = tokens;
    call.hidden = hidden;
    call.type = type;
    return call;
}

typedef struct output {
    const void *address;
    ccomm_type_t type;
    char *bytes; /* As read back, with the guard. */
} output_t;

typedef struct outputs {
    output_t result;
    output_t residual;
} outputs_t;

static size_t output_bytes(const ccomm_rms_norm_t *call, const output_t *output)
{
    return call->tokens * call->hidden * element_bytes(output->type);
}

/* Gives false if the algorithm cannot serve the call. The caller frees the outputs. */
static bool run_norm(const player_t *player, const ccomm_rms_norm_t *call, size_t first_token,
                     outputs_t *outputs)
{
    ccomm_coll_call_t alone = {sizeof alone,  CCOMM_ALL_REDUCE, call->algorithm,   call->send,
                               call->receive, .count = 1,       .type = call->type};
    ccomm_plan_t plan;
    if (ccomm_coll_plan(player->coll, &alone, &plan) == CCOMM_ERR_UNSUPPORTED)
        return false;
    check_note("%zu tokens of %zu, type %d, %s", call->tokens, call->hidden, call->type,
               ccomm_algorithm_name(call->algorithm));
    *outputs = (outputs_t){{call->fp8_output ? call->fp8_output : call->receive,
                            call->fp8_output ? call->fp8_type : call->type, NULL},
                           {call->residual_out, call->type, NULL}};
    output_t *both[] = {&outputs->result, &outputs->residual};
    for (int i = 0; i < 2 && both[i]->address; i++) {
        size_t bytes = output_bytes(call, both[i]) + GUARD_BYTES;
        check((both[i]->bytes = malloc(bytes)));
        player_write(player, both[i]->address, memset(both[i]->bytes, FILLER, bytes), bytes);
    }
    write_rows(player, call->send, call, player->rank, first_token, call->tokens);
    write_rows(player, call->weight, call, WEIGHT_SOURCE, 3, 1);
    if (call->residual)
        write_rows(player, call->residual, call, RESIDUAL_SOURCE, first_token, call->tokens);
    check_ok(
        player_outcome(player, ccomm_all_reduce_rms_norm(player->coll, call, player->streams[0])));
    for (int i = 0; i < 2 && both[i]->address; i++) {
        size_t bytes = output_bytes(call, both[i]);
        player_read(player, both[i]->bytes, both[i]->address, bytes + GUARD_BYTES);
        for (size_t at = bytes; at < bytes + GUARD_BYTES; at++)
            check_equal((uint8_t)both[i]->bytes[at], FILLER);
    }
    return true;
}

static void free_outputs(const outputs_t *outputs)
{
    free(outputs->result.bytes);
    free(outputs->residual.bytes);
}

static uint64_t bits_at(const output_t *output, size_t index)
{
    uint64_t bits = 0;
    check(output->bytes);
    memcpy(&bits, output->bytes + index * element_bytes(output->type), element_bytes(output->type));
    return bits;
}

static double with_residual(const player_t *player, const ccomm_rms_norm_t *call, size_t token,
                            size_t column, bool by_nodes)
{
    term_t terms[MOST_PLAYERS];
    for (int rank = 0; rank < player->size; rank++)
        terms[rank] = (term_t){element(call->type, rank, token, column), 0,
                               by_nodes ? player->nodes[rank] : 0};
    terms[0].bits = reduce_terms(call->type, CCOMM_OP_SUM, terms, player->size);
    terms[1] = (term_t){element(call->type, RESIDUAL_SOURCE, token, column), 0, 0};
    return float_value(call->type,
                       reduce_terms(call->type, CCOMM_OP_SUM, terms, call->residual ? 2 : 1));
}

/* A result must be what some number within fp32's errors of the exact one rounds to. */
static void check_against_doubles(const player_t *player, const ccomm_rms_norm_t *call,
                                  const outputs_t *outputs, float scale)
{
    const double slack = 0x1p-20;
    double *row = malloc(call->hidden * sizeof *row);
    check(row);
    ccomm_type_t type = outputs->result.type;
    for (size_t token = 0; token < call->tokens; token++) {
        double squares = 0;
        for (size_t i = 0; i < call->hidden; i++) {
            row[i] = with_residual(player, call, token, i,
                                   call->algorithm == CCOMM_ALGORITHM_HIERARCHICAL);
            squares += row[i] * row[i];
        }
        for (size_t i = 0; i < call->hidden; i++) {
            size_t index = token * call->hidden + i;
            if (call->residual_out)
                check_equal(bits_at(&outputs->residual, index), nearest_float(call->type, row[i]));
            double weight = float_value(call->type, element(call->type, WEIGHT_SOURCE, 3, i));
            double exact = row[i] / sqrt(squares / (double)call->hidden + call->epsilon) *
                           (weight + call->weight_offset) / scale;
            double got = float_value(type, bits_at(&outputs->result, index));
            double low = float_value(type, nearest_float(type, exact - fabs(exact) * slack));
            double high = float_value(type, nearest_float(type, exact + fabs(exact) * slack));
            if (!(got >= low && got <= high))
                check_failed(__FILE__, __LINE__, "token %zu has %g at %zu, not %g", token, got, i,
                             exact);
        }
    }
    free(row);
}

/* This holds between a GPU and a CPU too. */
static void check_that_ranks_agree(rank_t *rank, const ccomm_rms_norm_t *call,
                                   const output_t *output)
{
    uint64_t own = 0;
    for (size_t i = 0; i < call->tokens * call->hidden; i++)
        own = scramble(own ^ bits_at(output, i));
    uint64_t first = own;
    ranks_broadcast(rank, 0, &first, sizeof first);
    check_equal(own, first);
}

static size_t below(uint64_t *state, size_t limit)
{
    *state = scramble(*state);
    return *state % limit;
}

static const ccomm_type_t types[] = {CCOMM_BFLOAT16, CCOMM_FLOAT16, CCOMM_FLOAT32};

/* Rows that clusters can share, rows with padding, and more rows than fit between two barriers. */
static void random_norms(rank_t *rank)
{
    static const size_t shapes[][2] = {{1, 2048}, {2, 1024}, {1, 8},  {5, 264},
                                       {1, 3584}, {1100, 8}, {0, 64}, {9, 1032}};
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    bool has_nodes = player.nodes[player.size - 1] != 0;
    uint64_t state = rank->seed;
    for (unsigned done = 0; done < 8 + rank_rounds(rank, 24);) {
        const size_t *shape = shapes[done % 8];
        ccomm_rms_norm_t call = norm_of(&player, types[below(&state, 3)], shape[0], shape[1]);
        if (done >= 8 || has_nodes)
            call.algorithm = (ccomm_algorithm_t)(1 + below(&state, CCOMM_ALGORITHM_HIERARCHICAL));
        call.epsilon = below(&state, 2) ? 0.25F : 1e-6F;
        call.weight_offset = (float)below(&state, 2);
        size_t aliasing = below(&state, 6);
        call.receive = aliasing < 2 ? piece(&player, SEND) : call.receive;
        call.residual_out = aliasing % 2 ? piece(&player, RESIDUAL) : call.residual_out;
        call.residual_out = aliasing == 2 ? piece(&player, SEND) : call.residual_out;
        call.residual = below(&state, 4) ? call.residual : NULL;
        call.residual_out = below(&state, 4) ? call.residual_out : NULL;
        float scale = 1;
        if (below(&state, 3) == 0) {
            call.fp8_output = piece(&player, FP8_OUTPUT);
            call.fp8_type = below(&state, 2) ? CCOMM_FLOAT8_E4M3 : CCOMM_FLOAT8_E5M2;
            call.fp8_scale = below(&state, 3) ? (void *)piece(&player, SCALE) : NULL;
            /* The largest results then saturate in e4m3. */
            scale = call.fp8_scale ? 0.003F : 1;
            player_write(&player, piece(&player, SCALE), &scale, sizeof scale);
        }
        outputs_t outputs;
        if (!run_norm(&player, &call, 0, &outputs))
            continue;
        check_against_doubles(&player, &call, &outputs, scale);
        check_that_ranks_agree(rank, &call, &outputs.result);
        free_outputs(&outputs);
        done++;
    }
    player_close(&player);
}

static void the_longest_row_is_normalised(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_rms_norm_t call = norm_of(&player, CCOMM_FLOAT32, 2, CCOMM_NORM_MAX_ROW_BYTES / 4);
    outputs_t outputs;
    check(run_norm(&player, &call, 0, &outputs));
    check_against_doubles(&player, &call, &outputs, 1);
    free_outputs(&outputs);
    player_close(&player);
}

/* The same ranks with another grid. */
static player_t with_blocks(const player_t *player, int blocks)
{
    player_t other = *player;
    ccomm_coll_config_t config = {sizeof config, (size_t)8 * SCRATCH, .max_blocks = blocks};
    check_ok(ccomm_coll_create(player->comm, &config, &other.coll));
    check_ok(ccomm_coll_register(other.coll, player->memory));
    return other;
}

/*
 * In fp32 nothing hides a change in the order of a sum. One token stands in batches of several
 * sizes, at several places, with every algorithm and with three grids.
 */
static void a_rows_bits_depend_on_nothing_else(rank_t *rank)
{
    static const size_t batches[] = {1, 2, 7};
    static const int grids[] = {1, 3, 8};
    const size_t token = 20;
    player_t player = player_open(rank->comm, SCRATCH);
    outputs_t firsts[2] = {0};
    for (size_t grid = 0; grid < 3; grid++) {
        player_t other = with_blocks(&player, grids[grid]);
        for (size_t i = 0; i < (size_t)3 * CCOMM_ALGORITHM_HIERARCHICAL; i++) {
            bool is_wide = (i / 3 + grid) % 3 != 2;
            ccomm_rms_norm_t call =
                norm_of(&other, is_wide ? CCOMM_FLOAT32 : CCOMM_BFLOAT16, batches[i % 3], 1024);
            call.algorithm = (ccomm_algorithm_t)(i / 3);
            size_t place = scramble(rank->seed + i + grid) % call.tokens;
            outputs_t outputs;
            check(run_norm(&other, &call, token - place, &outputs));
            outputs_t *first = &firsts[is_wide];
            size_t bytes = call.hidden * element_bytes(call.type);
            if (!first->result.bytes) {
                *first = outputs;
                continue;
            }
            check(memcmp(outputs.result.bytes + place * bytes, first->result.bytes, bytes) == 0);
            check(memcmp(outputs.residual.bytes + place * bytes, first->residual.bytes, bytes) ==
                  0);
            free_outputs(&outputs);
        }
        ranks_meet(rank);
        check_ok(ccomm_coll_destroy(other.coll));
    }
    free_outputs(&firsts[0]);
    free_outputs(&firsts[1]);
    player_close(&player);
}

enum {
    PROBES = 64
};

/* Reduces a buffer that has the probes at `place` in the part of rank 0, which gets their sums. */
static bool reduce_probes(const player_t *player, ccomm_coll_call_t call, size_t place, char *sums)
{
    size_t size = element_bytes(call.type);
    ccomm_plan_t plan;
    if (ccomm_coll_plan(player->coll, &call, &plan) == CCOMM_ERR_UNSUPPORTED)
        return false;
    char probes[PROBES * sizeof(uint64_t)];
    for (size_t i = 0; i < PROBES; i++)
        memcpy(probes + i * size, &(uint64_t){element(call.type, player->rank, i, 0)}, size);
    player_write(player, (const char *)call.send + place * size, probes, PROBES * size);
    player_write(player, (const char *)call.receive + place * size, probes, PROBES * size);
    check_ok(player_outcome(player, ccomm_coll_run(player->coll, &call, player->streams[0])));
    player_read(player, sums, (const char *)call.receive + place * size, PROBES * size);
    return true;
}

static void an_elements_bits_depend_on_nothing_else(rank_t *rank)
{
    static const size_t counts[] = {PROBES, 1000, 40000};
    static const int grids[] = {1, 3, 8};
    char firsts[6][PROBES * sizeof(uint64_t)];
    bool has_first[6] = {false};
    uint64_t state = rank->seed;
    player_t player = player_open(rank->comm, SCRATCH);
    for (size_t grid = 0; grid < 3; grid++) {
        player_t other = with_blocks(&player, grids[grid]);
        for (unsigned done = 0; done < 12 + rank_rounds(rank, 30);) {
            size_t kind = done % 6;
            ccomm_coll_call_t call = {sizeof call,
                                      (ccomm_collective_t)(CCOMM_ALL_REDUCE + below(&state, 3)),
                                      .send = piece(&other, SEND),
                                      .receive = piece(&other, RECEIVE),
                                      .type = types[kind / 2],
                                      .op = kind % 2 ? CCOMM_OP_AVERAGE : CCOMM_OP_SUM};
            call.algorithm = (ccomm_algorithm_t)below(&state, CCOMM_ALGORITHM_HIERARCHICAL);
            call.count = counts[below(&state, 3)];
            char sums[sizeof *firsts];
            if (!reduce_probes(&other, call, below(&state, call.count - PROBES + 1), sums))
                continue;
            check_note("collective %d of %zu, %s", call.collective, call.count,
                       ccomm_algorithm_name(call.algorithm));
            if (!has_first[kind])
                memcpy(firsts[kind], sums, sizeof sums);
            has_first[kind] = true;
            check(rank->index != 0 ||
                  memcmp(sums, firsts[kind], PROBES * element_bytes(call.type)) == 0);
            done++;
        }
        ranks_meet(rank);
        check_ok(ccomm_coll_destroy(other.coll));
    }
    player_close(&player);
}

static void refuses(const player_t *player, const ccomm_rms_norm_t *call, const char *mention)
{
    ccomm_status_t status = ccomm_all_reduce_rms_norm(player->coll, call, player->streams[0]);
    check_fails(status, strstr(mention, "65544") ? CCOMM_ERR_LIMIT : CCOMM_ERR_INVALID, mention);
}

#define REFUSES(field, value, mention)   \
    do {                                 \
        ccomm_rms_norm_t bad = good;     \
        bad.field = (value);             \
        refuses(&player, &bad, mention); \
    } while (0)

static void bad_norms_are_refused(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_rms_norm_t good = norm_of(&player, CCOMM_BFLOAT16, 2, 64);
    refuses(&player, NULL, "is null");
    REFUSES(type, CCOMM_FLOAT64, "give CCOMM_BFLOAT16");
    REFUSES(hidden, 60, "a multiple of 8");
    REFUSES(hidden, 0, "a multiple of 8");
    REFUSES(hidden, 65544, "65544: give a multiple of 8, from 8 to 65536");
    REFUSES(tokens, SIZE_MAX / 2, "larger than any memory");
    REFUSES(epsilon, -1, "`epsilon` is -1");
    REFUSES(weight_offset, NAN, "`weight_offset`");
    REFUSES(weight, NULL, "`weight` is null");
    REFUSES(residual, piece(&player, RESIDUAL) + 8, "give a multiple of 16");
    REFUSES(receive, piece(&player, RESIDUAL), "`receive` overlaps `residual`");
    REFUSES(residual_out, piece(&player, RESIDUAL) + 16, "or give both the same address");
    REFUSES(residual_out, good.receive, "`receive` overlaps `residual_out`");
    REFUSES(fp8_output, piece(&player, SEND), "`fp8_output` overlaps `send`");
    REFUSES(fp8_scale, (void *)piece(&player, SCALE), "give an `fp8_output`");
    good.fp8_output = piece(&player, FP8_OUTPUT);
    REFUSES(receive, NULL, "still needed as workspace");
    REFUSES(fp8_type, CCOMM_INT8, "give CCOMM_FLOAT8_E4M3");
    outputs_t outputs;
    check(run_norm(&player, &good, 0, &outputs));
    check_against_doubles(&player, &good, &outputs, 1);
    free_outputs(&outputs);
    player_close(&player);
}

/* The two calls have the same size. */
static void rows_that_differ_by_rank_fail_and_leave_nan(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_rms_norm_t call =
        norm_of(&player, CCOMM_FLOAT32, 1u << rank->index, 1024u >> rank->index);
    ccomm_status_t status = ccomm_all_reduce_rms_norm(player.coll, &call, player.streams[0]);
    check_fails(player_outcome(&player, status), CCOMM_ERR_MISMATCH, "norm of rows of 4096 bytes");
    check(strstr(ccomm_last_error(), "norm of rows of 2048 bytes"));
    float results[1024];
    player_read(&player, results, call.receive, sizeof results);
    for (size_t i = 0; i < 1024; i++)
        check(isnan(results[i]));
    ranks_meet(rank);
    player_close(&player);
}

const rank_test_t norm_tests[] = {
    {"random_norms_among_2", random_norms, .ranks = 2},
    {"random_norms_among_4", random_norms, .ranks = 4},
    {"random_norms_across_nodes", random_norms, 3, .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(the_longest_row_is_normalised)},
    {RANK_TEST(a_rows_bits_depend_on_nothing_else), .ranks = 3},
    {RANK_TEST(an_elements_bits_depend_on_nothing_else), .ranks = 3},
    {RANK_TEST(bad_norms_are_refused)},
    {RANK_TEST(rows_that_differ_by_rank_fail_and_leave_nan)},
    {0},
};
