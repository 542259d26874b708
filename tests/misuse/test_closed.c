/* Handles and refs that are used after their close, when new objects have been made. */
#include "misuse/fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    SMALL_REGION_BYTES = 64 << 10
};

static void check_nothing_arrived(rank_t *rank, const objects_t *objects)
{
    ranks_meet(rank);
    call_args_t args = {objects->handles, CALL_POLL, .status = CCOMM_PENDING};
    run_call(rank, &call_kernel, args);
    check_zeros(objects->mine, 0, REGION_BYTES);
    ranks_meet(rank);
}

static void every_call_on_a_closed_object_is_refused_and_recorded(rank_t *rank)
{
    ccomm_memory_t *mine = region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    for (call_t call = CALL_SIGNAL; call < CALL_PUT; call++) {
        check_note("call %d", call);
        ranks_connect(rank);
        objects_t closed = objects_open(rank, mine);
        objects_close(rank, &closed);
        objects_t fresh = objects_open(rank, mine);
        if (rank->index == 0) {
            run_call(rank, &call_kernel,
                     (call_args_t){closed.handles, call, CCOMM_ERR_INVALID, 1, .bytes = 16});
            check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID, "has been closed");
        }
        check_nothing_arrived(rank, &fresh);
    }
}

static ccomm_channel_t open_and_close(const rank_t *rank, int count)
{
    ccomm_setup_t *setup;
    ccomm_channel_set_t *set;
    ccomm_channel_t channel;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_memory_channels(setup, 0, count, &set);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_channel_set_handle(set, 0, &channel));
    check_ok(ccomm_channel_set_close(set));
    check_ok(ccomm_comm_barrier(rank->comm));
    return channel;
}

static void closed_state_is_reused_only_after_the_stated_number_of_channels(rank_t *rank)
{
    enum {
        COUNT = 256
    };
    ccomm_channel_t first = open_and_close(rank, COUNT);
    int closed = 0;
    for (; open_and_close(rank, COUNT).state != first.state; closed += COUNT) {
        check(closed < 8 * CCOMM_QUARANTINED_CHANNELS);
        if (closed <= CCOMM_QUARANTINED_CHANNELS)
            run_call(rank, &call_kernel,
                     (call_args_t){{.channel = first}, CALL_SIGNAL, .status = CCOMM_ERR_INVALID});
    }
    check(closed >= CCOMM_QUARANTINED_CHANNELS);
}

static void check_stale_put_reaches_no_new_region(rank_t *rank, size_t bytes,
                                                  ccomm_memory_kind_t kind)
{
    check_note("%zu bytes of kind %d", bytes, kind);
    objects_t live = open_on_new_region(rank);
    unsigned char ones[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    check_ok(ccomm_memory_write(live.mine, 0, ones, sizeof ones));
    objects_t closed = objects_open(rank, region_alloc(rank, bytes, kind));
    objects_close(rank, &closed);
    check_ok(ccomm_memory_close(closed.theirs));
    check_ok(ccomm_memory_close(closed.mine));
    ranks_meet(rank);

    objects_t fresh[2];
    for (int i = 0; i < 2; i++)
        fresh[i] = objects_open(rank, region_alloc(rank, bytes, kind));
    call_args_t args = {live.handles, CALL_PUT, .bytes = sizeof ones};
    args.handles.theirs = closed.handles.theirs;
    args.status = rank->kind == CCOMM_CHANNEL_PORT ? CCOMM_ERR_INVALID : CCOMM_OK;
    run_call(rank, &call_kernel, args);
    ranks_meet(rank);
    for (int i = 0; i < 2; i++)
        check_zeros(fresh[i].mine, 0, REGION_BYTES);
    ranks_meet(rank);
}

static void a_closed_ref_reaches_no_new_region(rank_t *rank)
{
    check_stale_put_reaches_no_new_region(rank, 1 << 20, CCOMM_MEMORY_DEVICE);
    check_stale_put_reaches_no_new_region(rank, 1 << 20, CCOMM_MEMORY_HOST);
    check_stale_put_reaches_no_new_region(rank, 40 << 20, CCOMM_MEMORY_DEVICE);
}

static void *address_of_closed_region(const rank_t *rank)
{
    ccomm_memory_t *memory = region_alloc(rank, SMALL_REGION_BYTES, CCOMM_MEMORY_DEVICE);
    ccomm_ref_t ref;
    check_ok(ccomm_memory_ref(memory, &ref));
    check_ok(ccomm_memory_close(memory));
    return ref.address;
}

static size_t address_space_bytes(void)
{
    char line[128];
    FILE *file = fopen("/proc/self/statm", "re");
    check(file && fgets(line, sizeof line, file));
    fclose(file);
    return strtoull(line, NULL, 10) * (size_t)getpagesize();
}

static void addresses_are_kept_for_the_stated_number_of_regions_and_no_more(rank_t *rank)
{
    void *first = address_of_closed_region(rank);
    for (int i = 0; i < CCOMM_QUARANTINED_REGIONS; i++)
        check(address_of_closed_region(rank) != first);
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    check_ok(ccomm_context_info(rank->context, &info));
    check_equal(info.quarantined_regions, CCOMM_QUARANTINED_REGIONS);
    /* The GPU's driver reserves addresses in steps of its own. */
    if (rank->on_gpu)
        return;
    size_t before = address_space_bytes();
    for (int i = 0; i < CCOMM_QUARANTINED_REGIONS / 4; i++)
        address_of_closed_region(rank);
    check(address_space_bytes() <
          before + (size_t)CCOMM_QUARANTINED_REGIONS / 8 * SMALL_REGION_BYTES);
}

static void a_limited_address_space_is_not_taken_up_by_closed_regions(rank_t *rank)
{
    const size_t bytes = 64 << 20;
    struct rlimit limit = {address_space_bytes() + 3 * bytes / 2, RLIM_INFINITY};
    if (limit.rlim_cur / 16 >= bytes)
        rank_skip(rank, "a sanitizer or a driver has reserved too many addresses");
    check_equal(setrlimit(RLIMIT_AS, &limit), 0);
    for (int i = 0; i < 2; i++)
        check_ok(ccomm_memory_close(region_alloc(rank, bytes, CCOMM_MEMORY_HOST)));
}

static void a_destroyed_communicator_s_handles_reach_no_new_one(rank_t *rank)
{
    objects_t old = open_on_new_region(rank);
    ranks_connect(rank);
    ranks_meet(rank);
    check_ok(ccomm_context_trim(rank->context));
    ranks_meet(rank);
    objects_t fresh = open_on_new_region(rank);
    if (rank->index == 0) {
        run_call(rank, &call_kernel,
                 (call_args_t){old.handles, CALL_STORE_IN_PEER, .peer = 1, .bytes = 8});
        run_call(rank, &call_kernel,
                 (call_args_t){old.handles, CALL_WAIT, .status = CCOMM_ERR_INVALID});
        run_call(rank, &call_kernel,
                 (call_args_t){old.handles, CALL_SIGNAL, .status = CCOMM_ERR_INVALID});
    }
    check_nothing_arrived(rank, &fresh);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void a_loop_of_polls_ends_on_a_signal_or_a_close_and_not_before(rank_t *rank)
{
    objects_t objects = open_on_new_region(rank);
    for (int closes = 0; closes < 2; closes++) {
        call_args_t args = {objects.handles, CALL_POLL_UNTIL_DONE,
                            .status = closes ? CCOMM_ERR_PEER_LOST : CCOMM_OK};
        if (rank->index == 0) {
            launch_t *launch = launch_start(rank, &call_kernel, (shape_t){0}, &args, sizeof args);
            sleep_us(20000);
            check(launch_is_running(launch));
            ranks_meet(rank);
            launch_finish(launch);
            continue;
        }
        ranks_meet(rank);
        if (closes)
            check_ok(ccomm_channel_set_close(objects.set));
        else
            run_call(rank, &call_kernel, (call_args_t){objects.handles, .call = CALL_SIGNAL});
    }
}

const rank_test_t closed_tests[] = {
    {RANK_TEST(every_call_on_a_closed_object_is_refused_and_recorded), .kinds = BOTH_KINDS,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(closed_state_is_reused_only_after_the_stated_number_of_channels), .ranks = 1},
    {RANK_TEST(a_closed_ref_reaches_no_new_region), .kinds = BOTH_KINDS},
    {RANK_TEST(addresses_are_kept_for_the_stated_number_of_regions_and_no_more), .ranks = 1,
     .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(a_limited_address_space_is_not_taken_up_by_closed_regions), .ranks = 1,
     .flags = RANKS_ONLY_CPU | RANKS_FRESH | RANKS_NO_COMM},
    {RANK_TEST(a_destroyed_communicator_s_handles_reach_no_new_one), .kinds = CCOMM_CHANNEL_MEMORY},
    {RANK_TEST(a_loop_of_polls_ends_on_a_signal_or_a_close_and_not_before),
     .kinds = CCOMM_CHANNEL_MEMORY},
    {0},
};
