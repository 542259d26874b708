/* Every way that a kernel can wait, against every way that a wait can end. */
#include "channels/pair.h"
#include "channels/suites.h"

enum {
    DEADLINE_MS = 20,
    SETTLE_US = 3000
};

typedef enum awaited {
    AWAITS_PEER = 1,
    AWAITS_THIS_RANK = 2,
    AWAITS_WITHOUT_DEADLINE = 4,
} awaited_t;

typedef struct stall {
    op_t op; /* Repeated until it fails. */
    awaited_t awaited;
    unsigned kinds;
    const char *mention;
} stall_t;

static const stall_t stalls[] = {
    {OP_WAIT, AWAITS_PEER, BOTH_KINDS, "signal*rank 1"},
    {OP_WAIT_RELAXED, AWAITS_PEER, CCOMM_CHANNEL_MEMORY, "signal*rank 1"},
    {OP_WAIT_UNTIL, AWAITS_PEER, BOTH_KINDS, "value*rank 1"},
    {OP_POLL_LOOP, AWAITS_WITHOUT_DEADLINE, BOTH_KINDS, ""},
    {OP_TRY_WAIT, AWAITS_WITHOUT_DEADLINE, CCOMM_CHANNEL_MEMORY, ""},
    {OP_RECEIVE, AWAITS_PEER, BOTH_KINDS, "packet round*rank 1"},
    {OP_RECEIVE_WORDS, AWAITS_PEER, CCOMM_CHANNEL_MEMORY, "packet round*rank 1"},
    {OP_SEND, AWAITS_PEER, BOTH_KINDS, "credit*rank 1"},
    {OP_BLOCKS_SYNC, AWAITS_THIS_RANK, CCOMM_CHANNEL_MEMORY, "barrier"},
    {OP_SIGNAL, AWAITS_THIS_RANK, CCOMM_CHANNEL_PORT, "ring"},
    {OP_FLUSH, AWAITS_THIS_RANK, CCOMM_CHANNEL_PORT, "flush"},
};

typedef enum ending {
    DEADLINE,
    OWN_ABORT,
    OWN_DESTROY,
    PEER_CLOSE,
    PEER_ABORT,
    PEER_DESTROY,
} ending_t;

static script_t *endless_script(const pair_t *pair, ccomm_status_t status)
{
    script_t *script = script_new(pair);
    script->rounds = UINT64_MAX;
    script->ends_with = status;
    return script;
}

static launch_t *start_stall(const pair_t *pair, op_t op, ccomm_status_t status)
{
    script_t *script = endless_script(pair, status);
    if (op == OP_BLOCKS_SYNC)
        script_give_barrier(script, pair->rank, 2);
    /* A batch that never ends keeps the proxy from all that follows it. */
    if (op == OP_SIGNAL || op == OP_FLUSH)
        ADD(script, OP_BATCH_BEGIN, .value = 1);
    step_t *step = add_local(script, pair, op, SOURCE, 1000);
    step->value = op == OP_TRY_WAIT || op == OP_WAIT_UNTIL ? UINT64_MAX : 0;
    return script_start(pair, &one_block, script);
}

static void destroy_comm(rank_t *rank)
{
    check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
}

static void leave(const pair_t *pair, ending_t ending)
{
    ranks_meet(pair->rank);
    if (ending == PEER_ABORT)
        check_ok(ccomm_comm_abort(pair->rank->comm));
    if (ending == PEER_DESTROY)
        destroy_comm(pair->rank);
    if (ending == PEER_CLOSE && pair->buffer)
        check_ok(ccomm_packet_buffer_close(pair->buffer));
    else if (ending == PEER_CLOSE)
        check_ok(ccomm_channel_set_close(pair->set));
}

static void stall_until(const pair_t *pair, const stall_t *stall, ending_t ending)
{
    rank_t *rank = pair->rank;
    ccomm_status_t status = ending == DEADLINE    ? CCOMM_ERR_TIMEOUT
                            : ending < PEER_CLOSE ? CCOMM_ERR_ABORTED
                                                  : CCOMM_ERR_PEER_LOST;
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    launch_t *launch = start_stall(pair, stall->op, status);
    sleep_us(SETTLE_US);
    /* Until the kernel waits for room, a destroy would report its signals as lost. */
    if (stall->op == OP_SIGNAL)
        await(pair_info(pair, 0).waited_ns != 0);
    check(launch_is_running(launch));
    ranks_meet(rank);
    if (ending == DEADLINE)
        check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(DEADLINE_MS)));
    if (ending == OWN_ABORT)
        check_ok(ccomm_comm_abort(rank->comm));
    if (ending == OWN_DESTROY)
        destroy_comm(rank);
    launch_finish(launch);
    if (ending == OWN_DESTROY)
        return;

    const char *mention = ending == DEADLINE    ? stall->mention
                          : ending == OWN_ABORT ? "abort"
                                                : "rank 1";
    check_fails(ccomm_comm_error(rank->comm, NULL), status, mention);
    if (!pair->buffer && stall->op != OP_BLOCKS_SYNC)
        check_channel_poisoned(pair, status);
}

static void end_each_stall(rank_t *rank, ending_t ending, unsigned awaited)
{
    ccomm_memory_t *region = region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    for (const stall_t *stall = stalls; stall < stalls + COUNT(stalls); stall++) {
        if (!(stall->kinds & rank->kind) || !(stall->awaited & awaited))
            continue;
        check_note("row %d", (int)(stall - stalls));
        pair_t pair =
            pair_open(rank, (pair_options_t){.region = region,
                                             .ring_depth = 8,
                                             .packet_bytes = uses_packets(stall->op) ? 1024 : 0});
        if (rank->index == 0)
            stall_until(&pair, stall, ending);
        else
            leave(&pair, ending);
        ranks_connect(rank);
    }
}

#define AWAITS_ANYTHING (AWAITS_PEER | AWAITS_THIS_RANK | AWAITS_WITHOUT_DEADLINE)

static void deadline_ends_a_running_wait_and_says_what_it_awaited(rank_t *rank)
{
    end_each_stall(rank, DEADLINE, AWAITS_PEER | AWAITS_THIS_RANK);
}

static void abort_ends_every_wait(rank_t *rank)
{
    end_each_stall(rank, OWN_ABORT, AWAITS_ANYTHING);
}

static void destroy_ends_every_wait_of_a_running_kernel(rank_t *rank)
{
    end_each_stall(rank, OWN_DESTROY, AWAITS_ANYTHING);
}

static void peer_closing_its_end_ends_waits_for_it(rank_t *rank)
{
    end_each_stall(rank, PEER_CLOSE, AWAITS_PEER | AWAITS_WITHOUT_DEADLINE);
}

static void peer_aborting_ends_waits_for_it(rank_t *rank)
{
    end_each_stall(rank, PEER_ABORT, AWAITS_PEER | AWAITS_WITHOUT_DEADLINE);
}

static void peer_destroying_its_communicator_ends_waits_for_it(rank_t *rank)
{
    end_each_stall(rank, PEER_DESTROY, AWAITS_PEER | AWAITS_WITHOUT_DEADLINE);
}

/* With itself as peer, a rank finds on a memory channel that everything has already arrived. */
static void abort_ends_a_loop_that_never_stalls(rank_t *rank)
{
    static const op_t loops[][2] = {
        {OP_SIGNAL, OP_WAIT},  {OP_SIGNAL, OP_POLL_LOOP},        {OP_PUT_VALUE, OP_WAIT_UNTIL},
        {OP_SEND, OP_RECEIVE}, {OP_BLOCKS_SYNC, OP_BLOCKS_SYNC},
    };
    for (size_t i = 0; i < COUNT(loops); i++) {
        check_note("row %zu", i);
        pair_t pair = pair_open(rank, (pair_options_t){.with_self = true, .packet_bytes = 128});
        script_t *script = endless_script(&pair, CCOMM_ERR_ABORTED);
        script_give_barrier(script, rank, 1);
        add_copy(script, &pair, loops[i][0], INBOX, SOURCE, 8);
        add_local(script, &pair, loops[i][1], INBOX, 8);
        launch_t *launch = script_start(&pair, &one_thread, script);
        sleep_us(SETTLE_US);
        check(launch_is_running(launch));
        check_ok(ccomm_comm_abort(rank->comm));
        launch_finish(launch);
        ranks_connect(rank);
    }
}

static void abort_ends_both_sides_of_a_ping_pong(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script =
        endless_script(&pair, rank->index == 0 ? CCOMM_ERR_ABORTED : CCOMM_ERR_PEER_LOST);
    ADD(script, OP_SIGNAL);
    ADD(script, OP_WAIT);
    launch_t *launch = script_start(&pair, &one_block, script);
    ranks_meet(rank);
    sleep_us(SETTLE_US);
    if (rank->index == 0)
        check_ok(ccomm_comm_abort(rank->comm));
    launch_finish(launch);
}

static void timed_out_channel_stays_failed_when_the_signal_comes(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.count = 2});
    pair_exchange(&pair, &one_block, 1);
    ranks_meet(rank);
    if (rank->index == 0) {
        check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(DEADLINE_MS)));
        RUN(&pair, &one_block, OP_WAIT, .expect = CCOMM_ERR_TIMEOUT);
        check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    }
    ranks_meet(rank);
    if (rank->index == 1) {
        RUN(&pair, &one_block, OP_SIGNAL);
        RUN(&pair, &one_block, OP_FLUSH);
    }
    ranks_meet(rank);
    if (rank->index == 0)
        check_channel_poisoned(&pair, CCOMM_ERR_TIMEOUT);

    check_ok(ccomm_channel_set_handle(pair.set, 1, &pair.channel));
    pair_exchange(&pair, &one_block, 2);
    if (rank->index == 1)
        return;
    ccomm_error_t error = CCOMM_ERROR_INIT;
    check_fails(ccomm_comm_error(rank->comm, &error), CCOMM_ERR_TIMEOUT,
                "rank 0*signal 3*rank 1*saw 2");
    check_equal(error.peer, 1);
    check_equal(error.channel, pair_info(&pair, 0).channel);
    check_equal(error.expected, 3);
    check_equal(error.seen, 2);
}

static void host_sees_what_a_stuck_kernel_awaits(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.with_self = true});
    script_t *script = script_new(&pair);
    for (int i = 0; i < 5; i++) {
        ADD(script, OP_SIGNAL);
        ADD(script, OP_WAIT);
    }
    ADD(script, OP_WAIT, .expect = CCOMM_ERR_ABORTED);
    launch_t *launch = script_start(&pair, &one_block, script);
    await(pair_info(&pair, 0).expected == 6 && pair_info(&pair, 0).seen == 5);
    check_equal(pair_info(&pair, 0).status, CCOMM_OK);
    check_ok(ccomm_comm_error(rank->comm, NULL));
    check_ok(ccomm_comm_abort(rank->comm));
    launch_finish(launch);
}

#define COUNTS_FROM_ZERO "CCOMM_COUNTER_START=0"

const rank_test_t stall_tests[] = {
    {RANK_TEST(deadline_ends_a_running_wait_and_says_what_it_awaited), .kinds = BOTH_KINDS},
    {RANK_TEST(abort_ends_every_wait), .kinds = BOTH_KINDS},
    {RANK_TEST(destroy_ends_every_wait_of_a_running_kernel), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_GPU},
    {RANK_TEST(peer_closing_its_end_ends_waits_for_it), .kinds = BOTH_KINDS},
    {RANK_TEST(peer_aborting_ends_waits_for_it), .kinds = BOTH_KINDS},
    {RANK_TEST(peer_destroying_its_communicator_ends_waits_for_it), .kinds = BOTH_KINDS},
    {RANK_TEST(abort_ends_a_loop_that_never_stalls), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(abort_ends_both_sides_of_a_ping_pong), .kinds = BOTH_KINDS},
    {RANK_TEST(timed_out_channel_stays_failed_when_the_signal_comes), .kinds = BOTH_KINDS,
     .environment = COUNTS_FROM_ZERO},
    {RANK_TEST(host_sees_what_a_stuck_kernel_awaits), .ranks = 1, .kinds = BOTH_KINDS,
     .environment = COUNTS_FROM_ZERO},
    {0},
};
