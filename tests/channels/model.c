#include "channels/model.h"

#include <stdlib.h>
#include <string.h>

/* Only its own thread sees a model, and ThreadSanitizer is slow to check single bytes. */
__attribute__((no_sanitize("thread"))) static void write_pattern(unsigned char *to, int rank,
                                                                 uint64_t offset, uint64_t bytes)
{
    for (uint64_t i = 0; i < bytes; i++)
        to[i] = pattern_byte(pattern_of(rank), offset + i);
}

static unsigned char *model_new(const pair_t *pair)
{
    unsigned char *model = malloc(REGION_BYTES);
    check(model);
    write_pattern(model, pair->rank->index, 0, REGION_BYTES);
    return model;
}

static void model_apply(unsigned char *model, const pair_t *pair, const step_t *step,
                        const step_t *latest_send)
{
    uint64_t remote = step->remote.offset;
    uint64_t local = step->local.offset;
    if (step->pieces != 0)
        for (uint64_t i = 0; i < step->pieces; i++)
            write_pattern(model + remote + i * step->value, pair->peer, local + i * step->bytes,
                          step->bytes);
    else if (step->op == OP_PUT || step->op == OP_PUT_SIGNAL)
        write_pattern(model + remote, pair->peer, local, step->bytes);
    else if (step->op == OP_GET)
        write_pattern(model + local, pair->peer, remote, step->bytes);
    else if (step->op == OP_PUT_VALUE || step->op == OP_PUT_VALUE_RELAXED)
        memcpy(model + remote, &step->value, sizeof step->value);
    else if (step->op == OP_RECEIVE || step->op == OP_RECEIVE_WORDS)
        write_pattern(model + local, pair->peer, latest_send->local.offset, step->bytes);
}

static void model_compare_and_free(unsigned char *model, const pair_t *pair)
{
    unsigned char *actual = malloc(REGION_BYTES);
    check(actual);
    check_ok(ccomm_memory_read(pair->mine, 0, actual, REGION_BYTES));
    if (memcmp(actual, model, REGION_BYTES) != 0) {
        size_t at = 0;
        while (actual[at] == model[at])
            at++;
        check_failed(__FILE__, __LINE__, "byte %zu of zone %zu is %#x, not %#x", at % ZONE_BYTES,
                     at / ZONE_BYTES, actual[at], model[at]);
    }
    free(actual);
    free(model);
}

void region_reset(const pair_t *pair)
{
    unsigned char *model = model_new(pair);
    check_ok(ccomm_memory_write(pair->mine, 0, model, REGION_BYTES));
    free(model);
    ranks_meet(pair->rank);
}

void check_region_untouched(const pair_t *pair)
{
    model_compare_and_free(model_new(pair), pair);
}

void run_against_model(const pair_t *pair, const layout_t *layout, script_t *script)
{
    unsigned char *model = model_new(pair);
    const step_t *latest_send = script->steps;
    uint32_t count = script->count;
    for (const step_t *step = script->steps; step < script->steps + count; step++) {
        if (step->op == OP_SEND || step->op == OP_SEND_WORDS)
            latest_send = step;
        if (step->op == OP_SIGNAL || step->op == OP_PUT_SIGNAL)
            ADD(script, OP_WAIT);
        model_apply(model, pair, step, latest_send);
    }
    add_handshake(script);
    ADD(script, OP_POLL, .expect = CCOMM_PENDING);

    region_reset(pair);
    script_run(pair, layout, script);
    model_compare_and_free(model, pair);
}

void pair_check_copies(const pair_t *pair)
{
    script_t *script = script_new(pair);
    add_copy(script, pair, OP_PUT, INBOX + 9, SOURCE + 2, ZONE_BYTES - 9);
    add_copy(script, pair, OP_GET, SOURCE + 1, FETCHED + 3, ZONE_BYTES - 3);
    add_copy(script, pair, OP_PUT_VALUE, INBOX, 0, 0)->value = scramble(pair->rank->seed);
    run_against_model(pair, &one_block, script);
}
