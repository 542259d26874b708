/* Bad arguments in a kernel: each gives a status, names its cause, poisons and writes nothing. */
#include "channels/model.h"
#include "channels/suites.h"

enum {
    PACKET_BYTES = 1024
};

typedef enum flaw {
    REMOTE_TOO_SHORT,
    LOCAL_TOO_SHORT,
    REMOTE_PAST_THE_END,
    SIZE_OVERFLOWS,
    REMOTE_IS_LOCAL,
    REMOTE_IS_ZEROED,
    LOCAL_IS_REMOTE,
    LOCAL_IS_UNREGISTERED,
    LOCAL_IS_NULL,
    MISALIGNED,
    OTHER_KIND,
    IN_A_BATCH,
    NO_SUCH_COMPARISON,
    NO_SUCH_SLICE,
    ROUND_TOO_LONG,
    NO_SUCH_WORD,
} flaw_t;

typedef struct refusal {
    flaw_t flaw;
    op_t op;
    unsigned kinds;
    ccomm_status_t status;
    const char *mention;
} refusal_t;

static const refusal_t refusals[] = {
    {REMOTE_TOO_SHORT, OP_PUT, BOTH_KINDS, CCOMM_ERR_RANGE, "100 bytes*99"},
    {REMOTE_TOO_SHORT, OP_GET, BOTH_KINDS, CCOMM_ERR_RANGE, "100 bytes*99"},
    {LOCAL_TOO_SHORT, OP_PUT_SIGNAL, BOTH_KINDS, CCOMM_ERR_RANGE, "100 bytes*99"},
    {LOCAL_TOO_SHORT, OP_GET, BOTH_KINDS, CCOMM_ERR_RANGE, "100 bytes*99"},
    {REMOTE_PAST_THE_END, OP_PUT_VALUE, BOTH_KINDS, CCOMM_ERR_RANGE, "8 bytes"},
    {SIZE_OVERFLOWS, OP_PUT, BOTH_KINDS, CCOMM_ERR_RANGE, "out of range"},
    {REMOTE_IS_LOCAL, OP_PUT, BOTH_KINDS, CCOMM_ERR_INVALID, "import"},
    {REMOTE_IS_ZEROED, OP_PUT_VALUE, BOTH_KINDS, CCOMM_ERR_INVALID, "import"},
    {LOCAL_IS_REMOTE, OP_GET, BOTH_KINDS, CCOMM_ERR_INVALID, "local"},
    {LOCAL_IS_UNREGISTERED, OP_PUT, CCOMM_CHANNEL_PORT, CCOMM_ERR_INVALID, "register"},
    {LOCAL_IS_NULL, OP_PUT, CCOMM_CHANNEL_MEMORY, CCOMM_ERR_INVALID, "null"},
    {LOCAL_IS_NULL, OP_WAIT_UNTIL, BOTH_KINDS, CCOMM_ERR_INVALID, "null"},
    {LOCAL_IS_NULL, OP_SEND, BOTH_KINDS, CCOMM_ERR_INVALID, "null"},
    {MISALIGNED, OP_PUT_VALUE, CCOMM_CHANNEL_MEMORY, CCOMM_ERR_INVALID, "align"},
    {MISALIGNED, OP_WAIT_UNTIL, BOTH_KINDS, CCOMM_ERR_INVALID, "align"},
    {OTHER_KIND, OP_PUT, BOTH_KINDS, CCOMM_ERR_INVALID, "kind"},
    {OTHER_KIND, OP_SIGNAL, BOTH_KINDS, CCOMM_ERR_INVALID, "kind"},
    {IN_A_BATCH, OP_PUT, CCOMM_CHANNEL_PORT, CCOMM_ERR_RANGE, "100 bytes*99"},
    {IN_A_BATCH, OP_SIGNAL, CCOMM_CHANNEL_MEMORY, CCOMM_ERR_INVALID, "kind"},
    {NO_SUCH_COMPARISON, OP_WAIT_UNTIL, CCOMM_CHANNEL_MEMORY, CCOMM_ERR_INVALID, "compar"},
    {NO_SUCH_SLICE, OP_PUT, BOTH_KINDS, CCOMM_ERR_RANGE, "slice"},
    {NO_SUCH_SLICE, OP_SEND, BOTH_KINDS, CCOMM_ERR_RANGE, "slice"},
    {ROUND_TOO_LONG, OP_SEND, BOTH_KINDS, CCOMM_ERR_RANGE, "1025*1024"},
    {ROUND_TOO_LONG, OP_RECEIVE, BOTH_KINDS, CCOMM_ERR_RANGE, "1025*1024"},
    {NO_SUCH_WORD, OP_SEND_WORDS, BOTH_KINDS, CCOMM_ERR_RANGE, "index 13"},
};

static void spoil(script_t *script, step_t *step, const pair_t *pair, flaw_t flaw)
{
    switch (flaw) {
    case REMOTE_TOO_SHORT:
    case IN_A_BATCH:
        step->remote = ccomm_ref_at(pair->remote, REGION_BYTES - 99);
        break;
    case LOCAL_TOO_SHORT:
        step->local = ccomm_ref_at(pair->local, REGION_BYTES - 99);
        break;
    case REMOTE_PAST_THE_END:
        step->remote = ccomm_ref_at(step->remote, UINT64_MAX - 7);
        break;
    case SIZE_OVERFLOWS:
        step->bytes = UINT64_MAX - INBOX + 2;
        break;
    case REMOTE_IS_LOCAL:
        step->remote = pair->local;
        break;
    case REMOTE_IS_ZEROED:
        step->remote = (ccomm_ref_t){0};
        break;
    case LOCAL_IS_REMOTE:
        step->local = pair->remote;
        break;
    case LOCAL_IS_UNREGISTERED:
    case LOCAL_IS_NULL:
        step->local = ccomm_local(flaw == LOCAL_IS_NULL ? NULL : pair->local.address);
        break;
    case MISALIGNED:
        step->remote = ccomm_ref_at(step->remote, 4);
        step->local = ccomm_ref_at(step->local, 4);
        break;
    case OTHER_KIND:
        step->form = pair->rank->kind == CCOMM_CHANNEL_PORT ? FORM_MEMORY : FORM_PORT;
        break;
    case NO_SUCH_COMPARISON:
        step->compare = (ccomm_compare_t)(CCOMM_CMP_LT + 1);
        break;
    case NO_SUCH_SLICE:
        script->slice_shift = 1;
        break;
    case ROUND_TOO_LONG:
        step->bytes = PACKET_BYTES + 1;
        break;
    case NO_SUCH_WORD:
        step->value = 1;
        break;
    }
}

static script_t *refused_script(const pair_t *pair, const refusal_t *refusal)
{
    script_t *script = script_new(pair);
    if (refusal->flaw == IN_A_BATCH)
        ADD(script, OP_BATCH_BEGIN, .value = 2);
    step_t *step = add_copy(script, pair, refusal->op, INBOX, FETCHED, 100);
    spoil(script, step, pair, refusal->flaw);
    if (refusal->flaw == IN_A_BATCH) {
        step->form = FORM_BATCH;
        add_copy(script, pair, OP_PUT, INBOX, SOURCE, 100)->form = FORM_BATCH;
        step = ADD(script, OP_BATCH_END);
    }
    step->expect = refusal->status;
    return script;
}

/* Rank 0 has failed. Rank 1 must have seen nothing of it. */
static void check_aftermath(const pair_t *pair, ccomm_status_t status, const char *mention)
{
    if (pair->rank->index == 0) {
        ccomm_error_t error = CCOMM_ERROR_INIT;
        check_fails(ccomm_comm_error(pair->rank->comm, &error), status, mention);
        check_equal(error.status, status);
        check_equal(error.peer, pair->peer);
    }
    ranks_meet(pair->rank);
    if (pair->rank->index == 1)
        RUN(pair, &one_thread, OP_POLL, .expect = CCOMM_PENDING);
    check_region_untouched(pair);
}

static void flawed_call_is_refused_and_writes_nothing(rank_t *rank)
{
    ccomm_memory_t *region = region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    for (const refusal_t *refusal = refusals; refusal < refusals + COUNT(refusals); refusal++) {
        if (!(refusal->kinds & rank->kind))
            continue;
        check_note("row %d", (int)(refusal - refusals));
        bool packets = uses_packets(refusal->op);
        pair_t pair = pair_open(
            rank, (pair_options_t){.region = region, .packet_bytes = packets ? PACKET_BYTES : 0});
        region_reset(&pair);
        if (rank->index == 0) {
            script_run(&pair, &one_block, refused_script(&pair, refusal));
            if (packets)
                RUN(&pair, &one_block, OP_SEND, .local = pair.local, .bytes = 8,
                    .expect = refusal->status);
            else
                check_channel_poisoned(&pair, refusal->status);
        }
        check_aftermath(&pair, refusal->status, refusal->mention);
        ranks_connect(rank);
    }
}

static void ref_from_another_peer_is_refused(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    pair_t self = pair_open(rank, (pair_options_t){.with_self = true});
    region_reset(&pair);
    region_reset(&self);
    if (rank->index == 0)
        RUN(&pair, &one_block, OP_PUT, .remote = self.remote, .local = ccomm_ref_at(pair.local, 1),
            .bytes = 100, .expect = CCOMM_ERR_INVALID);
    check_aftermath(&pair, CCOMM_ERR_INVALID, "import");
    check_region_untouched(&self);
}

static void every_call_fails_on(const pair_t *pair, uint32_t channel)
{
    script_t *script = script_new(pair);
    for (op_t op = OP_PUT; op <= OP_POLL; op++) {
        step_t *step = add_copy(script, pair, op, INBOX, FETCHED, 100);
        step->channel = channel;
        step->expect = CCOMM_ERR_INVALID;
    }
    ADD(script, OP_BATCH_BEGIN, .channel = channel, .value = 1);
    ADD(script, OP_SIGNAL, .form = FORM_BATCH);
    ADD(script, OP_BATCH_END, .expect = CCOMM_ERR_INVALID);
    script_run(pair, &one_block, script);
}

static void channel_past_the_set_fails_every_call(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.count = 3});
    region_reset(&pair);
    if (rank->index == 0)
        every_call_fails_on(&pair, 7);
    check_aftermath(&pair, CCOMM_ERR_RANGE, "index 7*3 channels");
    ranks_meet(rank);
    pair_exchange(&pair, &three_blocks, 1);
}

static void zeroed_handles_fail_every_call(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.with_self = true});
    region_reset(&pair);
    pair.channel = (ccomm_channel_t){0};
    every_call_fails_on(&pair, 0);
    static const op_t others[] = {OP_SEND, OP_RECEIVE, OP_SEND_WORDS, OP_BLOCKS_SYNC};
    for (size_t i = 0; i < COUNT(others); i++)
        RUN(&pair, &one_block, others[i], .local = pair.local, .bytes = 100,
            .expect = CCOMM_ERR_INVALID);
    check_region_untouched(&pair);

    /* Each word of a failed round reads as zero. */
    RUN(&pair, &one_block, OP_RECEIVE_WORDS, .local = pair.local, .bytes = 100,
        .expect = CCOMM_ERR_INVALID);
    RUN(&pair, &one_block, OP_VERIFY, .local = pair.local, .bytes = 100, .repeats_value = true);
}

/* Only the proxy can see these flaws, so the post may succeed and the flush then fails. */
static void check_proxy_refuses(const pair_t *pair, step_t step, ccomm_status_t status,
                                const char *mention)
{
    region_reset(pair);
    if (pair->rank->index == 0) {
        script_t *script = script_new(pair);
        script->ends_with = status;
        script_add(script, step);
        ADD(script, OP_FLUSH);
        script_run(pair, &one_block, script);
        check_channel_poisoned(pair, status);
        check_fails(ccomm_comm_error(pair->rank->comm, NULL), status, mention);
    }
    ranks_meet(pair->rank);
    check_region_untouched(pair);
}

static step_t put_of(ccomm_ref_t remote, ccomm_ref_t local)
{
    return (step_t){.op = OP_PUT, .remote = remote, .local = local, .bytes = 100};
}

static void released_key_is_refused_even_once_its_place_is_reused(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    ccomm_memory_t *region = region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    ccomm_ref_t stale;
    check_ok(ccomm_memory_ref(region, &stale));
    check_ok(ccomm_memory_close(region));
    region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    check_proxy_refuses(&pair, put_of(pair.remote, stale), CCOMM_ERR_INVALID, "closed");
}

static void closed_import_is_refused(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    check_ok(ccomm_memory_close(pair.theirs));
    check_proxy_refuses(&pair, put_of(pair.remote, pair.local), CCOMM_ERR_INVALID, "closed");
}

static void proxy_checks_the_range_of_a_miswritten_ref(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    ccomm_ref_t remote = pair.remote;
    remote.offset = REGION_BYTES - 99;
    check_proxy_refuses(&pair, put_of(remote, pair.local), CCOMM_ERR_RANGE, "100 bytes");
}

/* The proxy looks up no region for a request that is like the one before it. */
static void proxy_checks_each_range_in_a_run_of_puts(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.count = 2});
    for (uint32_t channel = 0; channel < 2 && rank->index == 0; channel++) {
        script_t *script = script_new(&pair);
        script->ends_with = CCOMM_ERR_RANGE;
        ADD(script, OP_BATCH_BEGIN, .channel = channel, .value = 20);
        step_t *last = NULL;
        for (int i = 0; i < 20; i++) {
            last = script_add(script, put_of(pair.remote, pair.local));
            last->form = FORM_BATCH;
        }
        (channel == 0 ? &last->remote : &last->local)->offset = REGION_BYTES - 99;
        ADD(script, OP_BATCH_END);
        ADD(script, OP_FLUSH, .channel = channel);
        script_run(&pair, &one_thread, script);
        check_equal(pair_info(&pair, (int)channel).posted, 19);
    }
    ranks_meet(rank);
}

static void misaligned_value_is_refused_mapped_or_not(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    step_t step = {.op = OP_PUT_VALUE, .remote = ccomm_ref_at(pair.remote, 4)};
    step.remote.address = NULL;
    check_proxy_refuses(&pair, step, CCOMM_ERR_INVALID, "align");
}

const rank_test_t refusal_tests[] = {
    {RANK_TEST(flawed_call_is_refused_and_writes_nothing), .kinds = BOTH_KINDS},
    {RANK_TEST(ref_from_another_peer_is_refused), .kinds = BOTH_KINDS},
    {RANK_TEST(channel_past_the_set_fails_every_call), .kinds = BOTH_KINDS},
    {RANK_TEST(zeroed_handles_fail_every_call), .ranks = 1, .kinds = CCOMM_CHANNEL_MEMORY},
    {RANK_TEST(released_key_is_refused_even_once_its_place_is_reused), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(closed_import_is_refused), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(proxy_checks_the_range_of_a_miswritten_ref), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(proxy_checks_each_range_in_a_run_of_puts), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(misaligned_value_is_refused_mapped_or_not), .kinds = CCOMM_CHANNEL_PORT},
    {0},
};
