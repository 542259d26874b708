/* What the host can do and learn while kernels, peers or the proxy are stuck. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "device/fake_cuda/fake_cuda.h"
#include "failure/loop.h"
#include "failure/suites.h"

typedef struct listing {
    ccomm_channel_info_t infos[8];
    size_t count;
} listing_t;

static void keep_info(void *data, const ccomm_channel_info_t *info)
{
    listing_t *listing = data;
    check(listing->count < COUNT_OF(listing->infos) && info->struct_size == sizeof *info);
    listing->infos[listing->count++] = *info;
}

static listing_t list_channels(ccomm_comm_t *comm)
{
    listing_t listing = {0};
    check_ok(ccomm_comm_list_channels(comm, keep_info, &listing));
    return listing;
}

static loop_t start_ungated(const rank_t *rank, loop_t loop)
{
    loop_open_gate(&loop);
    loop_start(rank, &loop);
    return loop;
}

static void host_lists_every_open_channel_and_the_stuck_one_stands_out(rank_t *rank)
{
    wire_t closed = wire_open(rank, rank->peer);
    wire_t wire = wire_open(rank, rank->peer);
    ccomm_block_barrier_t *barrier;
    check_ok(ccomm_block_barrier_create(rank->comm, 2, &barrier));
    loop_t loop = loop_prepare(rank, &wire, WIRE_BYTES);
    ranks_meet(rank);
    if (rank->index != 0)
        return;
    wire_close(&closed);

    loop = start_ungated(rank, loop);
    uint64_t requests = rank->kind == CCOMM_CHANNEL_PORT;
    await(list_channels(rank->comm).infos[0].completed == requests &&
          list_channels(rank->comm).infos[0].waited_ns > 20 * MILLISECOND);
    listing_t listing = list_channels(rank->comm);
    const ccomm_channel_info_t *stuck = &listing.infos[0];
    check_equal(listing.count, 2);
    check(stuck->channel == 1 && stuck->peer == 1 && stuck->kind == rank->kind);
    check(stuck->posted == requests && stuck->expected == 1 && stuck->seen == 0);
    check(strstr(stuck->name, requests ? "port channel 1 (" : "memory channel 1"));
    check(listing.infos[1].peer == -1 && listing.infos[1].waited_ns == 0);
    check(strcmp(listing.infos[1].name, "block barrier 2") == 0);
    await(list_channels(rank->comm).infos[0].waited_ns > stuck->waited_ns);

    check_ok(ccomm_comm_abort(rank->comm));
    check_equal(loop_finish(&loop), CCOMM_ERR_ABORTED);
    check_equal(list_channels(rank->comm).infos[0].status, CCOMM_ERR_ABORTED);
    check_fails(ccomm_comm_list_channels(rank->comm, NULL, NULL), CCOMM_ERR_INVALID, "visit");
}

static void abort_two_stuck_communicators(rank_t *rank, int first)
{
    rank_t groups[2] = {*rank, *rank};
    loop_t loops[2];
    wire_t wires[2];
    for (int i = 0; i < 2; i++) {
        ccomm_comm_config_t config = ranks_comm_config(rank);
        config.timeout_ns = CCOMM_NEVER;
        check_ok(ccomm_comm_create(rank->context, &config, &groups[i].comm));
        wires[i] = wire_open(&groups[i], rank->peer);
        loops[i] = loop_prepare(rank, &wires[i], 0);
    }
    ranks_meet(rank);
    if (rank->index == 0) {
        for (int i = 0; i < 2; i++)
            loops[i] = start_ungated(&groups[i], loops[i]);
        await(channel_info(wires[0].set).expected == 1 && channel_info(wires[1].set).expected == 1);
        check_ok(ccomm_comm_abort(groups[first].comm));
        check_equal(loop_finish(&loops[first]), CCOMM_ERR_ABORTED);
        check(launch_is_running(loops[!first].launch));
        check_ok(ccomm_comm_destroy(groups[first].comm));
        check_ok(ccomm_comm_error(groups[!first].comm, NULL));
        check_ok(ccomm_comm_abort(groups[!first].comm));
        check_equal(loop_finish(&loops[!first]), CCOMM_ERR_ABORTED);
    }
    ranks_meet(rank);
}

static void two_stuck_communicators_abort_in_either_order(rank_t *rank)
{
    abort_two_stuck_communicators(rank, 0);
    abort_two_stuck_communicators(rank, 1);
}

static void graph_outlives_its_peer_and_its_communicator(rank_t *rank)
{
    wire_t wire = wire_open(rank, rank->peer);
    loop_t loop = loop_prepare(rank, &wire, WIRE_BYTES);
    ranks_meet(rank);
    loop = start_ungated(rank, loop);
    launch_wait(loop.launch);
    check_equal(loop.args.gate->result, CCOMM_OK);
    ranks_meet(rank);
    launch_capture(loop.launch);
    for (int turn = 1; turn >= 0; turn--) {
        ranks_meet(rank);
        if (rank->index == turn) {
            check_ok(ccomm_comm_destroy(rank->comm));
            rank->comm = NULL;
        }
    }
    /* Until the next trim, a late replay finds its channel stopped, and not unmapped. */
    bool replays = rank->on_gpu && rank->index == 0;
    if (replays)
        launch_again(loop.launch, true);
    check_equal(loop_finish(&loop), replays ? CCOMM_ERR_ABORTED : CCOMM_OK);
}

static void frozen_peer_runs_into_the_deadline_and_others_go_on(rank_t *rank)
{
    pid_t frozen = getpid();
    ranks_broadcast(rank, 2, &frozen, sizeof frozen);
    wire_t to_frozen = {0};
    wire_t healthy = {0};
    if (rank->index != 2)
        healthy = wire_open(rank, !rank->index);
    if (rank->index != 1)
        to_frozen = wire_open(rank, 2 - rank->index);
    ranks_meet(rank);

    if (rank->index == 0) {
        loop_t loop = loop_prepare(rank, &to_frozen, WIRE_BYTES);
        check_equal(kill(frozen, SIGSTOP), 0);
        check_ok(ccomm_comm_set_timeout(rank->comm, 100 * MILLISECOND));
        loop = start_ungated(rank, loop);
        check_equal(loop_finish(&loop), CCOMM_ERR_TIMEOUT);
        check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT,
                    "rank 0 waited 100 ms for signal 1 from rank 2 on * channel 1*, saw 0: check");
    }
    if (rank->index != 2) {
        loop_t loop = start_ungated(rank, loop_prepare(rank, &healthy, WIRE_BYTES));
        check_equal(loop_finish(&loop), CCOMM_OK);
    }
    if (rank->index == 0) {
        check_ok(ccomm_comm_destroy(rank->comm));
        rank->comm = NULL;
        check_equal(kill(frozen, SIGCONT), 0);
    }
}

const rank_test_t diagnosis_tests[] = {
    {RANK_TEST(host_lists_every_open_channel_and_the_stuck_one_stands_out), .kinds = BOTH_KINDS},
    {RANK_TEST(two_stuck_communicators_abort_in_either_order), .kinds = BOTH_KINDS},
    {RANK_TEST(graph_outlives_its_peer_and_its_communicator), .kinds = BOTH_KINDS},
    {RANK_TEST(frozen_peer_runs_into_the_deadline_and_others_go_on), .ranks = 3,
     .kinds = BOTH_KINDS, .flags = RANKS_ONLY_PROCESSES},
    {"frozen_peer_runs_into_the_deadline_over_tcp",
     frozen_peer_runs_into_the_deadline_and_others_go_on, .ranks = 3, .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_PROCESSES, .environment = "CCOMM_LINK=tcp"},
    {0},
};

static wire_t open_lone_wire(rank_t *rank)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CUDA};
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
    return wire_open(rank, 0);
}

/* Starts a kernel whose put sends the proxy into a driver call that does not return. */
static loop_t get_the_proxy_stuck(rank_t *rank, uint64_t timeout_ns)
{
    wire_t wire = open_lone_wire(rank);
    loop_t loop = loop_prepare(rank, &wire, WIRE_BYTES);
    check_ok(ccomm_comm_set_timeout(rank->comm, timeout_ns));
    fake_cuda()->block_copies = 1;
    loop = start_ungated(rank, loop);
    await(fake_cuda()->blocked_copies == 1);
    return loop;
}

static void abort_ends_a_kernel_while_the_proxy_is_stuck_in_the_driver(rank_t *rank)
{
    loop_t loop = get_the_proxy_stuck(rank, CCOMM_NEVER);
    await(list_channels(rank->comm).infos[0].expected == 1);
    check_ok(ccomm_comm_abort(rank->comm));
    check_equal(loop_finish(&loop), CCOMM_ERR_ABORTED);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_ABORTED, "aborted");
    check_equal(fake_cuda()->blocked_copies, 1);
    fake_cuda()->block_copies = 0;
}

/* As a real driver can, this holds the proxy's copy until the kernel that flushes it has ended. */
static void *flush_ahead_of_the_copy(void *argument)
{
    const wire_t *wire = argument;
    ccomm_team_t thread = ccomm_team_thread();
    ccomm_channel_t channel = first_channel(wire->set);
    check_ok(ccomm_put(thread, channel, ccomm_ref_at(region_ref(wire->theirs), WIRE_BYTES),
                       region_ref(wire->mine), WIRE_BYTES));
    check_equal(ccomm_flush(thread, channel), CCOMM_ERR_ABORTED);
    fake_cuda()->block_copies = 0;
    return NULL;
}

static void destroy_ends_the_flush_that_the_proxy_is_stuck_behind(rank_t *rank)
{
    wire_t wire = open_lone_wire(rank);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    fake_cuda()->block_copies = 1;
    pthread_t kernel = thread_start(flush_ahead_of_the_copy, &wire);
    await(fake_cuda()->blocked_copies == 1);
    check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
    pthread_join(kernel, NULL);
}

static void check_timeout_names_the_remedy(rank_t *rank, bool still_stuck)
{
    loop_t loop = get_the_proxy_stuck(rank, 500 * MILLISECOND);
    check_equal(loop_finish(&loop), CCOMM_ERR_TIMEOUT);
    fake_cuda()->block_copies = still_stuck;
    await(still_stuck || list_channels(rank->comm).infos[0].completed == 1);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT,
                "waited 500 ms for signal 1*stalled*cudaFree*CCOMM_PROXY=process");
    fake_cuda()->block_copies = 0;
}

static void timeout_behind_a_stuck_driver_call_names_the_remedy(rank_t *rank)
{
    check_timeout_names_the_remedy(rank, true);
}

static void timeout_names_the_remedy_after_the_call_has_returned(rank_t *rank)
{
    check_timeout_names_the_remedy(rank, false);
}

/* The proxy stalls for a while, but its transfer has finished before the wait begins. */
static void check_earlier_stall_is_not_blamed(rank_t *rank, ccomm_channel_kind_t kind)
{
    loop_t stalled = get_the_proxy_stuck(rank, CCOMM_NEVER);
    sleep_us(100000);
    fake_cuda()->block_copies = 0;
    check_equal(loop_finish(&stalled), CCOMM_OK);

    rank->kind = kind;
    wire_t wire = wire_open(rank, 0);
    if (kind == CCOMM_CHANNEL_PORT)
        sleep_us(200000);
    check_ok(ccomm_comm_set_timeout(rank->comm, 100 * MILLISECOND));
    loop_t loop = start_ungated(rank, loop_prepare(rank, &wire, 0));
    check_equal(loop_finish(&loop), CCOMM_ERR_TIMEOUT);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT,
                "saw 0: the peer is this rank itself: check that the wait");
}

static void timeout_of_a_memory_channel_blames_no_proxy(rank_t *rank)
{
    check_earlier_stall_is_not_blamed(rank, CCOMM_CHANNEL_MEMORY);
}

static void timeout_of_a_port_blames_no_stall_that_ended_before_the_wait(rank_t *rank)
{
    check_earlier_stall_is_not_blamed(rank, CCOMM_CHANNEL_PORT);
}

#define LONE_PORT .ranks = 1, .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_NO_CONTEXT | RANKS_FRESH

const rank_test_t stuck_driver_tests[] = {
    {RANK_TEST(abort_ends_a_kernel_while_the_proxy_is_stuck_in_the_driver), LONE_PORT},
    {RANK_TEST(destroy_ends_the_flush_that_the_proxy_is_stuck_behind), LONE_PORT},
    {RANK_TEST(timeout_behind_a_stuck_driver_call_names_the_remedy), LONE_PORT},
    {RANK_TEST(timeout_names_the_remedy_after_the_call_has_returned), LONE_PORT},
    {RANK_TEST(timeout_of_a_memory_channel_blames_no_proxy), LONE_PORT},
    {RANK_TEST(timeout_of_a_port_blames_no_stall_that_ended_before_the_wait), LONE_PORT},
    {0},
};
