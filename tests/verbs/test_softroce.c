/* The link on Linux's own RDMA stack. softroce.sh runs this, with the devices that it expects. */
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "verbs/fixture.h"

#define USUAL ((ccomm_channel_config_t){0})

static ports_t open_sized(rank_t *rank, size_t bytes, ccomm_channel_config_t config)
{
    return open_ports(rank, new_region(rank, bytes, CCOMM_MEMORY_HOST), config);
}

static long pinned_kib(void)
{
    char line[128] = "";
    FILE *status = fopen("/proc/self/status", "re");
    check(status);
    while (strncmp(line, "VmPin:", 6) != 0)
        check(fgets(line, sizeof line, status));
    fclose(status);
    return strtol(line + 6, NULL, 10);
}

/* Rank 2 would get the third device, if that one's port were not dead. */
static void ranks_spread_over_active_ports_with_routable_gids(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    rank->peer = rank->index ^ 2;
    ports_t ports = open_sized(rank, 4096, USUAL);
    check_logged(rank, rank->index % 2 ? "uses rxe1 port 1 GID 1 (RoCE v2, ::ffff:192.0.2.2)"
                                       : "uses rxe0 port 1 GID 1 (RoCE v2, ::ffff:192.0.2.1)");
    exchange(rank, &ports, 1000);
}

static void overrides_are_obeyed(rank_t *rank)
{
    start_rank(rank, CCOMM_DEVICE_CPU, 0);
    ports_t ports = open_sized(rank, 4096, USUAL);
    check_logged(rank, "uses rxe1 port 1 GID 1");
    exchange(rank, &ports, 1000);
}

static void check_refused(rank_t *rank, const char *mention)
{
    ports_t ports;
    check_fails(try_a_port(rank, &ports), CCOMM_ERR_UNSUPPORTED, mention);
}

static void unknown_device_is_named(rank_t *rank)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    check_fails(ccomm_context_create(&config, &rank->context), CCOMM_ERR_INVALID,
                "CCOMM_VERBS_DEVICE is \"rxe7,rxe0:2\"*has no rxe7*rxe1");
}

static void dead_port_is_named(rank_t *rank)
{
    check_refused(rank, "rxe2 port 1 is not active");
}

static void missing_gid_is_named(rank_t *rank)
{
    check_refused(rank, "rxe0 port 1 has no GID 9");
}

static void gid_that_reaches_nobody_is_named(rank_t *rank)
{
    check_refused(rank, "rxe* port 1 GID 0 (*) * rxe* port 1 GID 0*CCOMM_VERBS_GID_INDEX");
}

static void unreachable_peer_gets_tcp(rank_t *rank)
{
    ports_t ports;
    check_ok(try_a_port(rank, &ports));
    check_equal(link_of(&ports), CCOMM_LINK_TCP);
    exchange(rank, &ports, 1000);
}

/* Rank 1 makes its offer, and then pauses for longer than a probe's retries last. */
static void peer_that_dawdles_in_set_up_still_gets_verbs(rank_t *rank)
{
    ports_t ports;
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_port_channels(setup, rank->peer, 1, &ports.set);
    if (rank->index == 1) {
        check_ok(ccomm_setup_start(setup));
        ranks_meet(rank);
        sleep_us(1500000);
    } else {
        ranks_meet(rank);
    }
    check_ok(ccomm_setup_finish(setup));
    check_equal(link_of(&ports), CCOMM_LINK_VERBS);
}

static void hundred_queue_depths_of_puts_need_no_flush(rank_t *rank)
{
    ports_t ports = open_sized(rank, 2 * 100 * 16 * 100, USUAL);
    exchange(rank, &ports, 100);
}

/* Soft-RoCE's max_msg_sz is 8 MiB. */
static void put_above_the_largest_message_precedes_its_signal(rank_t *rank)
{
    ports_t ports = open_sized(rank, 2 * ((8 << 20) + 4099), USUAL);
    exchange(rank, &ports, SIZE_MAX / 2);
}

static void limit_locked_memory(rlim_t bytes)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
    check_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}), 0);
    check_equal(syscall(SYS_capset, &header, none), 0);
}

static void low_memlock_limit_is_named_and_nothing_stays_pinned(rank_t *rank)
{
    limit_locked_memory(1 << 20);
    ports_t ports;
    check_fails(try_ports(rank, new_region(rank, 2 << 20, CCOMM_MEMORY_HOST), USUAL, &ports),
                CCOMM_ERR_UNSUPPORTED, "memlock limit is 1024 KiB*ulimit -l");
    ports = open_sized(rank, 4096, USUAL);
    exchange(rank, &ports, 1000);
    check(pinned_kib() > 0);
    stop_rank(rank);
    check_equal(pinned_kib(), 0);
}

static void memory_is_pinned_from_the_first_connection_until_it_is_closed(rank_t *rank)
{
    ccomm_memory_t *large = new_region(rank, 4 << 20, CCOMM_MEMORY_HOST);
    check(pinned_kib() < 4096);
    open_sized(rank, 4096, USUAL);
    check(pinned_kib() >= 4096);
    check_ok(ccomm_memory_close(large));
    check(pinned_kib() < 4096);
}

/* Rank 0 writes to a region that rank 1 has closed. */
static void break_channel(rank_t *rank, const ports_t *ports)
{
    if (rank->index == 1)
        check_ok(ccomm_memory_close(ports->mine));
    ranks_meet(rank);
    if (rank->index == 0) {
        check_ok(ccomm_put(ME, ports->channel, ports->remote, ports->local, 100));
        check_equal(ccomm_flush(ME, ports->channel), CCOMM_ERR_LINK);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_LINK,
                    "rank 1*\"remote access error\" (status 10)");
    }
    ranks_meet(rank);
}

static void failed_completion_is_reported_and_spares_other_sets(rank_t *rank)
{
    ports_t doomed = open_sized(rank, 4096, USUAL);
    ports_t spared = open_sized(rank, 4096, USUAL);
    break_channel(rank, &doomed);
    exchange(rank, &spared, 1000);
}

static void failed_completion_spares_ports_with_their_own_queues(rank_t *rank)
{
    ports_t spared = open_sized(rank, 4096, USUAL);
    ports_t doomed = open_sized(rank, 4096, (ccomm_channel_config_t){.count = 2, .own_queue = 1});
    break_channel(rank, &doomed);
    spared.channel = ccomm_channel_at(doomed.channel, 1);
    exchange(rank, &spared, 1000);
}

static void signal_to_a_destroyed_communicator_only_loses_the_peer(rank_t *rank)
{
    ports_t ports = open_sized(rank, 4096, USUAL);
    if (rank->index == 1) {
        check_ok(ccomm_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
    ranks_meet(rank);
    if (rank->index == 1)
        return;
    ccomm_signal(ME, ports.channel);
    check_equal(ccomm_flush(ME, ports.channel), CCOMM_ERR_PEER_LOST);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST, "rank 1");
}

#define FORCED "CCOMM_LINK=verbs "

static const rank_test_t tests[] = {
    {RANK_TEST(ranks_spread_over_active_ports_with_routable_gids), .ranks = 4,
     .flags = RANKS_NO_CONTEXT},
    {RANK_TEST(overrides_are_obeyed), .flags = RANKS_NO_CONTEXT,
     .environment = "CCOMM_VERBS_DEVICE=rxe2,rxe1:1 CCOMM_VERBS_GID_INDEX=1 "
                    "CCOMM_VERBS_TRAFFIC_CLASS=96 CCOMM_VERBS_RELAXED_ORDERING=1"},
    {RANK_TEST(unknown_device_is_named), .flags = RANKS_NO_CONTEXT,
     .environment = "CCOMM_VERBS_DEVICE=rxe7,rxe0:2"},
    {RANK_TEST(dead_port_is_named), .environment = FORCED "CCOMM_VERBS_DEVICE=rxe2"},
    {RANK_TEST(missing_gid_is_named), .environment = FORCED "CCOMM_VERBS_GID_INDEX=9"},
    {RANK_TEST(gid_that_reaches_nobody_is_named), .environment = FORCED "CCOMM_VERBS_GID_INDEX=0"},
    {RANK_TEST(unreachable_peer_gets_tcp), .environment = "CCOMM_VERBS_GID_INDEX=0"},
    {RANK_TEST(peer_that_dawdles_in_set_up_still_gets_verbs),
     .environment = "CCOMM_VERBS_ACK_TIMEOUT=14"},
    {RANK_TEST(hundred_queue_depths_of_puts_need_no_flush),
     .environment = "CCOMM_VERBS_QUEUE_DEPTH=16"},
    {RANK_TEST(put_above_the_largest_message_precedes_its_signal)},
    {RANK_TEST(low_memlock_limit_is_named_and_nothing_stays_pinned),
     .flags = RANKS_ONLY_PROCESSES | RANKS_FRESH, .environment = "CCOMM_LINK=verbs"},
    {RANK_TEST(memory_is_pinned_from_the_first_connection_until_it_is_closed),
     .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(failed_completion_is_reported_and_spares_other_sets)},
    {RANK_TEST(failed_completion_spares_ports_with_their_own_queues)},
    {RANK_TEST(signal_to_a_destroyed_communicator_only_loses_the_peer),
     .environment = "CCOMM_VERBS_ACK_TIMEOUT=14"},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
