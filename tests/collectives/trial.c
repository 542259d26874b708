#include "collectives/trial.h"

#include <stdlib.h>
#include <string.h>

#include "collectives/reference.h"

/* The region starts with the two arrays of counts and the scalar. */
enum {
    COUNTS_BYTES = MOST_PLAYERS * sizeof(uint32_t),
    SCALAR_AT = 2 * COUNTS_BYTES,
    BUFFERS_AT = 1024,
    GUARD = 256,
    FILLER = 0xa5,
};

static bool is(const trial_t *trial, ccomm_collective_t collective)
{
    return trial->call.collective == collective;
}

static bool reduces(const trial_t *trial)
{
    return is(trial, CCOMM_ALL_REDUCE) || is(trial, CCOMM_REDUCE_SCATTER) ||
           is(trial, CCOMM_REDUCE);
}

static bool has_parts_both_ways(const trial_t *trial)
{
    return is(trial, CCOMM_ALL_TO_ALL) || is(trial, CCOMM_ALL_TO_ALL_V);
}

static size_t send_parts(const player_t *player, const trial_t *trial)
{
    bool many =
        has_parts_both_ways(trial) || is(trial, CCOMM_REDUCE_SCATTER) || is(trial, CCOMM_SCATTER);
    return many ? (size_t)player->size : 1;
}

static size_t receive_parts(const player_t *player, const trial_t *trial)
{
    bool many =
        has_parts_both_ways(trial) || is(trial, CCOMM_ALL_GATHER) || is(trial, CCOMM_GATHER);
    return many ? (size_t)player->size : 1;
}

static size_t part_elements(const trial_t *trial)
{
    if (is(trial, CCOMM_BARRIER))
        return 0;
    return trial->call.count * (is(trial, CCOMM_ALL_TO_ALL_V) ? trial->call.capacity : 1);
}

static size_t part_bytes(const trial_t *trial)
{
    return part_elements(trial) * element_bytes(trial->call.type);
}

static size_t span(const player_t *player, const trial_t *trial)
{
    return (part_bytes(trial) * (size_t)player->size / GUARD + 3) * GUARD;
}

static uint64_t input(const trial_t *trial, int rank, size_t index)
{
    return random_element(trial->call.type, trial->seed + ((uint64_t)rank << 40) + index);
}

static uint64_t scalar_of(const trial_t *trial, int rank)
{
    return input(trial, rank + MOST_PLAYERS, 0);
}

/* A quarter are empty, and a quarter full. */
static uint32_t rows(const trial_t *trial, int from, int to)
{
    uint64_t bits = scramble(trial->seed ^ (uint64_t)(from * MOST_PLAYERS + to));
    uint32_t capacity = (uint32_t)trial->call.capacity;
    if (trial->excess && from == 0 && to == 1)
        return capacity + trial->excess;
    return bits % 4 < 2 ? (uint32_t)(bits % 4) * capacity : (uint32_t)(bits >> 32) % (capacity + 1);
}

static uint32_t moved_rows(const trial_t *trial, int from, int to)
{
    return rows(trial, from, to) <= trial->call.capacity ? rows(trial, from, to) : 0;
}

static void place_buffers(const player_t *player, trial_t *trial)
{
    char *send = player->base + BUFFERS_AT + GUARD + trial->send_skew;
    char *receive = player->base + BUFFERS_AT + GUARD + span(player, trial) + trial->receive_skew;
    size_t own_part = (size_t)player->rank * part_bytes(trial);
    if (trial->in_place && send_parts(player, trial) < receive_parts(player, trial))
        send = receive + own_part;
    else if (trial->in_place)
        receive = send + (send_parts(player, trial) > receive_parts(player, trial) ? own_part : 0);
    trial->call.send = send;
    trial->call.receive = receive;
    trial->call.send_counts = (void *)player->base;
    trial->call.receive_counts = (void *)(player->base + COUNTS_BYTES);
    trial->scalar = scalar_of(trial, player->rank);
    trial->call.scalar =
        trial->call.scalar_on_device ? (void *)(player->base + SCALAR_AT) : &trial->scalar;
}

static size_t image_bytes(const player_t *player, const trial_t *trial)
{
    return BUFFERS_AT + 2 * span(player, trial);
}

/* The region as it is before the call. */
static char *first_image(const player_t *player, const trial_t *trial)
{
    size_t size = element_bytes(trial->call.type);
    char *image = malloc(image_bytes(player, trial));
    check(image);
    memset(image, FILLER, image_bytes(player, trial));
    for (int rank = 0; rank < player->size; rank++)
        ((uint32_t *)(void *)image)[rank] = rows(trial, player->rank, rank);
    memcpy(image + SCALAR_AT, &(uint64_t){scalar_of(trial, player->rank)}, size);
    char *send = image + ((const char *)trial->call.send - player->base);
    for (size_t i = 0; i < send_parts(player, trial) * part_elements(trial); i++)
        memcpy(send + i * size, &(uint64_t){input(trial, player->rank, i)}, size);
    return image;
}

bool trial_prepare(const player_t *player, trial_t *trial)
{
    const ccomm_coll_call_t *call = &trial->call;
    check_note("collective %d, %s, type %d, op %d, count %zu, root %d, skews %zu %zu, in place %d",
               call->collective, ccomm_algorithm_name(call->algorithm), call->type, call->op,
               call->count, call->root, trial->send_skew, trial->receive_skew, trial->in_place);
    place_buffers(player, trial);
    ccomm_plan_t plan;
    ccomm_status_t status = ccomm_coll_plan(player->coll, call, &plan);
    if (status == CCOMM_ERR_UNSUPPORTED)
        return false;
    check_ok(status);
    check(call->algorithm == CCOMM_ALGORITHM_AUTO || plan.bytes == 0 ||
          plan.algorithm == call->algorithm);
    trial->chosen = plan.algorithm;
    char *image = first_image(player, trial);
    player_write(player, player->base, image, image_bytes(player, trial));
    free(image);
    return true;
}

/* False where the call leaves its output alone. */
static bool expected(const player_t *player, const trial_t *trial, int part, size_t index,
                     uint64_t *bits)
{
    const ccomm_coll_call_t *call = &trial->call;
    if ((is(trial, CCOMM_REDUCE) || is(trial, CCOMM_GATHER)) && player->rank != call->root)
        return false;
    if (is(trial, CCOMM_ALL_TO_ALL_V) &&
        index >= moved_rows(trial, part, player->rank) * call->count)
        return false;
    index += send_parts(player, trial) > 1 ? (size_t)player->rank * part_elements(trial) : 0;
    if (!reduces(trial)) {
        *bits =
            input(trial, is(trial, CCOMM_BROADCAST) || is(trial, CCOMM_SCATTER) ? call->root : part,
                  index);
        return true;
    }
    term_t terms[MOST_PLAYERS];
    for (int rank = 0; rank < player->size; rank++)
        terms[rank] =
            (term_t){input(trial, rank, index),
                     call->op == CCOMM_OP_PREMULTIPLIED_SUM ? scalar_of(trial, rank) : 0,
                     trial->chosen == CCOMM_ALGORITHM_HIERARCHICAL ? player->nodes[rank] : 0};
    *bits = reduce_terms(call->type, call->op, terms, player->size);
    return true;
}

void trial_check(const player_t *player, const trial_t *trial)
{
    size_t size = element_bytes(trial->call.type);
    size_t bytes = image_bytes(player, trial);
    char *wanted = first_image(player, trial);
    char *got = malloc(bytes);
    check(got);
    player_read(player, got, player->base, bytes);

    size_t at = (size_t)((char *)trial->call.receive - player->base);
    for (int part = 0; part < (int)receive_parts(player, trial); part++) {
        if (is(trial, CCOMM_ALL_TO_ALL_V))
            ((uint32_t *)(void *)(wanted + COUNTS_BYTES))[part] =
                moved_rows(trial, part, player->rank);
        for (size_t i = 0; i < part_elements(trial); i++, at += size) {
            uint64_t bits;
            uint64_t seen = 0;
            if (!expected(player, trial, part, i, &bits))
                continue;
            memcpy(&seen, got + at, size);
            bool is_right = reduces(trial) && same_element(trial->call.type, seen, bits);
            memcpy(wanted + at, is_right ? &seen : &bits, size);
        }
    }
    for (size_t i = 0; i < bytes; i++)
        if (got[i] != wanted[i])
            check_failed(__FILE__, __LINE__, "byte %td from `receive` is %#x, not %#x, with %s",
                         player->base + i - (char *)trial->call.receive, (uint8_t)got[i],
                         (uint8_t)wanted[i], ccomm_algorithm_name(trial->chosen));
    free(wanted);
    free(got);
}

bool trial_run(const player_t *player, trial_t trial)
{
    if (!trial_prepare(player, &trial))
        return false;
    check_ok(ccomm_coll_run(player->coll, &trial.call, player->streams[0]));
    player_wait(player);
    check_ok(ccomm_comm_error(player->comm, NULL));
    trial_check(player, &trial);
    return true;
}

trial_t plain_trial(ccomm_collective_t collective, size_t count, uint64_t seed)
{
    return (trial_t){{sizeof(ccomm_coll_call_t), collective, .count = count, .type = CCOMM_FLOAT32,
                      .capacity = 5},
                     .seed = scramble(seed)};
}

static size_t below(uint64_t *state, size_t limit)
{
    *state = scramble(*state);
    return *state % limit;
}

static trial_t random_trial(const player_t *player, uint64_t *state, size_t most_bytes)
{
    /* The three with the most algorithms come up more often. */
    static const ccomm_collective_t favoured[] = {CCOMM_ALL_REDUCE, CCOMM_ALL_REDUCE,
                                                  CCOMM_REDUCE_SCATTER, CCOMM_ALL_GATHER};
    trial_t trial =
        plain_trial(below(state, 2) ? favoured[below(state, 4)]
                                    : (ccomm_collective_t)below(state, CCOMM_ALL_TO_ALL_V + 1),
                    0, 0);
    ccomm_coll_call_t *call = &trial.call;
    trial.seed = *state;
    call->algorithm = (ccomm_algorithm_t)below(state, CCOMM_ALGORITHM_HIERARCHICAL + 1);
    call->type = (ccomm_type_t)below(state, CCOMM_FLOAT64 + 1);
    call->op = (ccomm_op_t)below(state, CCOMM_OP_PREMULTIPLIED_SUM + 1);
    call->root = (int)below(state, (size_t)player->size);
    call->scalar_on_device = (int)below(state, 2);
    call->count = below(state, (most_bytes >> below(state, 4) * 4) / element_bytes(call->type) + 2);
    if (is(&trial, CCOMM_ALL_TO_ALL_V)) {
        size_t row = 1 + below(state, 40);
        call->capacity = call->count / row;
        call->count = row;
    }
    trial.in_place = below(state, 3) == 0;
    uint64_t own = *state + (uint64_t)player->rank;
    if (below(state, 3) == 0) {
        trial.send_skew = below(&own, 17);
        trial.receive_skew = below(&own, 17);
    }
    return trial;
}

void run_random_trials(const player_t *player, uint64_t seed, unsigned count, size_t most_bytes)
{
    for (unsigned done = 0; done < count;)
        done += trial_run(player, random_trial(player, &seed, most_bytes));
}
