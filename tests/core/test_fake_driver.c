/* What one real GPU cannot show. CPU threads stand in for kernels, on the fake driver's memory. */
#include <string.h>

#include "core/suites.h"
#include "core/wire.h"
#include "device/cuda/driver.h"
#include "device/fake_cuda/fake_cuda.h"

static void start_on(rank_t *rank, int gpu)
{
    ccomm_context_config_t config = {sizeof config, CCOMM_DEVICE_CUDA, .device_index = gpu};
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
}

static void end_and_check_for_leaks(rank_t *rank)
{
    ranks_meet(rank);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    ranks_meet(rank);
    check_equal(fake_cuda()->live_objects, 0);
}

static void two_gpus_with_peer_access_connect(rank_t *rank)
{
    start_on(rank, rank->index);
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    check_ok(ccomm_comm_rank_info(rank->comm, rank->peer, &info));
    check(info.device_kind == CCOMM_DEVICE_CUDA && info.ranks_on_device == 1);
    wire_t wire = wire_open(rank, rank->peer);
    check_equal(channel_info(wire.set).link,
                rank->kind == CCOMM_CHANNEL_PORT ? CCOMM_LINK_DMA : CCOMM_LINK_AUTO);
    wires_check(rank, &wire, 1);
    end_and_check_for_leaks(rank);
}

static void counters_share_a_word_only_with_native_atomics(rank_t *rank)
{
    start_on(rank, rank->index);
    ccomm_mesh_t *mesh;
    check_ok(ccomm_mesh_create(rank->comm, NULL, NULL, &mesh));
    for (int i = 0; i < 3; i++) {
        ranks_meet(rank);
        fake_cuda()->peer_atomics = i != 0;
        ranks_meet(rank);
        ccomm_counter_config_t config = {sizeof config, .memory = i == 2 ? CCOMM_MEMORY_HOST
                                                                         : CCOMM_MEMORY_DEVICE};
        ccomm_counter_array_t *array;
        ccomm_counters_t counters;
        check_ok(ccomm_counter_array_create(mesh, &config, &array));
        check_ok(ccomm_counter_array_handle(array, &counters));
        check_equal(counters.slots, i == 1 ? 1 : 2);
        check_equal(counters.totals == NULL, i == 1);
    }
    end_and_check_for_leaks(rank);
}

static void check_both_ends_refuse_to_map(rank_t *rank, const char *cause)
{
    start_on(rank, rank->index);
    static const ccomm_channel_kind_t kinds[] = {CCOMM_CHANNEL_MEMORY, CCOMM_CHANNEL_PORT,
                                                 CCOMM_CHANNEL_AUTO};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        ccomm_channel_config_t config = {sizeof config, .kind = kinds[i]};
        ccomm_channel_set_t *set;
        ccomm_setup_t *setup = begin_batch(rank, 0);
        check_ok(ccomm_setup_channels(setup, rank->peer, &config, &set));
        check_fails(ccomm_setup_finish(setup), CCOMM_ERR_UNSUPPORTED, cause);
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
    end_and_check_for_leaks(rank);
}

static void gpus_without_peer_access_are_not_mapped(rank_t *rank)
{
    check_both_ends_refuse_to_map(rank, "cannot map each other's memory");
}

static void gpus_whose_writes_vanish_are_not_mapped(rank_t *rank)
{
    check_both_ends_refuse_to_map(rank, "test write vanished");
}

static void writes_that_vanish_in_one_direction_stop_both_ends(rank_t *rank)
{
    fake_cuda()->lose_peer_writes = rank->index == 0;
    check_both_ends_refuse_to_map(rank, "test write vanished");
}

static void no_context_appears_on_another_gpu(rank_t *rank)
{
    start_on(rank, 1 + rank->index);
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
    wire_close(&wire);
    end_and_check_for_leaks(rank);
    for (int gpu = 0; gpu < FAKE_CUDA_MAX_GPUS; gpu++) {
        bool in_this_process = rank->own_process ? gpu == 1 + rank->index : gpu == 1 || gpu == 2;
        check_equal(fake_cuda()->contexts_created[gpu] != 0, in_this_process);
    }
}

static void check_current_context(CUcontext wanted)
{
    CUcontext current = NULL;
    if (cc_cuda.cuCtxPopCurrent_v2(&current) == CUDA_SUCCESS)
        check_equal(cc_cuda.cuCtxPushCurrent_v2(current), CUDA_SUCCESS);
    check(current == wanted);
}

static void callers_current_context_is_left_alone(rank_t *rank)
{
    start_on(rank, 0);
    check_current_context(NULL);
    CUcontext callers;
    check_equal(cc_cuda.cuDevicePrimaryCtxRetain(&callers, 1), CUDA_SUCCESS);
    check_equal(cc_cuda.cuCtxSetCurrent(callers), CUDA_SUCCESS);
    wire_t wire = wire_open(rank, 0);
    wires_check(rank, &wire, 1);
    check_current_context(callers);
    wire_close(&wire);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    check_current_context(callers);
}

static void a_region_whose_allocation_was_freed_is_refused(rank_t *rank)
{
    start_on(rank, 0);
    CUcontext context;
    CUdeviceptr first, second;
    check_equal(cc_cuda.cuDevicePrimaryCtxRetain(&context, 0), CUDA_SUCCESS);
    check_equal(cc_cuda.cuCtxSetCurrent(context), CUDA_SUCCESS);
    check_equal(cc_cuda.cuMemAlloc_v2(&first, WIRE_BYTES), CUDA_SUCCESS);
    ccomm_memory_t *memory, *import;
    ccomm_ref_t ref;
    check_ok(ccomm_memory_register(rank->context, (void *)first, WIRE_BYTES, &memory));
    check_ok(ccomm_memory_ref(memory, &ref));
    wire_t wire = wire_open(rank, 0);

    check_equal(cc_cuda.cuMemFree_v2(first), CUDA_SUCCESS);
    check_equal(cc_cuda.cuMemAlloc_v2(&second, WIRE_BYTES), CUDA_SUCCESS);
    const char *cause = "was freed after it was registered";
    check_fails(ccomm_memory_ref(memory, &ref), CCOMM_ERR_INVALID, cause);
    check_fails(ccomm_memory_write(memory, 0, "stale", 5), CCOMM_ERR_INVALID, cause);
    check_fails(ccomm_host_get(wire.set, 0, memory, wire.theirs, &(ccomm_page_t){0, 0, 8}, 1, NULL),
                CCOMM_ERR_INVALID, cause);
    ccomm_setup_t *setup = begin_batch(rank, 0);
    ccomm_setup_share(setup, 0, memory);
    ccomm_setup_import(setup, 0, &import);
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_INVALID, cause);
    check_ok(ccomm_memory_close(memory));
    check_equal(cc_cuda.cuMemFree_v2(second), CUDA_SUCCESS);
}

static void nothing_up_to_the_destroy_blocks_or_breaks_a_capture(rank_t *rank)
{
    start_on(rank, rank->index);
    wire_t wires[] = {wire_open(rank, rank->peer), wire_open(rank, rank->peer)};
    ccomm_memory_t *pinned = alloc_region(rank, 100, CCOMM_MEMORY_HOST);
    ccomm_block_barrier_t *barrier;
    check_ok(ccomm_block_barrier_create(rank->comm, 1, &barrier));
    wires_check(rank, wires, 2);
    ranks_meet(rank);
    fake_cuda()->blocking_calls = 0;
    ranks_meet(rank);

    wire_close(&wires[0]);
    check_ok(ccomm_memory_close(pinned));
    check_ok(ccomm_block_barrier_close(barrier));
    if (rank->index == 0)
        check_ok(ccomm_comm_abort(rank->comm));
    check_ok(ccomm_comm_destroy(rank->comm));
    ranks_meet(rank);
    check_equal(fake_cuda()->blocking_calls, 0);
    check_equal(fake_cuda()->capture_breakers, 0);
    end_and_check_for_leaks(rank);
}

static int driver_transfers(void)
{
    return fake_cuda()->copies + fake_cuda()->row_copies + fake_cuda()->stores;
}

static void requests_for_host_memory_make_no_driver_call(rank_t *rank)
{
    start_on(rank, 0);
    ccomm_channel_config_t config = {sizeof config, CCOMM_CHANNEL_PORT,
                                     .signal_memory = CCOMM_MEMORY_HOST};
    wire_t wire = {.mine = alloc_region(rank, 2 * WIRE_BYTES, CCOMM_MEMORY_HOST)};
    wire.theirs = wire.mine;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_channels(setup, 0, &config, &wire.set));
    check_ok(ccomm_setup_finish(setup));

    /* The proxy makes its GPU current when it starts, which is over once it has served a put. */
    wires_check(rank, &wire, 1);

    /* Any call that does work counts this down. */
    enum {
        MANY = 1000000
    };
    fake_cuda()->fail_after = MANY;
    int before = driver_transfers();
    wires_check(rank, &wire, 1);
    check_equal(driver_transfers(), before);
    check_equal(fake_cuda()->fail_after, MANY);
}

enum {
    PUTS = 64,
    PUT_BYTES = 16
};

/* Makes PUTS puts `stride` apart, which the proxy finds all at once, and checks what they wrote. */
static void put_evenly(rank_t *rank, size_t stride)
{
    start_on(rank, 0);
    wire_t wire = wire_open(rank, 0);
    unsigned char *bytes = region_info(wire.mine).address;
    for (size_t i = 0; i < WIRE_BYTES; i++)
        bytes[i] = (unsigned char)(1 + i % 251);
    fake_cuda()->copies = fake_cuda()->row_copies = 0;

    /* The later requests queue behind the room that this batch has reserved. */
    ccomm_channel_t channel = first_channel(wire.set);
    ccomm_port_batch_t gate = ccomm_port_batch_begin(channel, 1);
    ccomm_port_batch_t batch = ccomm_port_batch_begin(channel, PUTS);
    for (size_t at = 0; at < PUTS * stride; at += stride)
        ccomm_port_batch_put(&batch, ccomm_ref_at(region_ref(wire.theirs), WIRE_BYTES + at),
                             ccomm_ref_at(region_ref(wire.mine), at), PUT_BYTES);
    check_equal(ccomm_port_batch_end(&batch), CCOMM_OK);
    ccomm_port_batch_signal(&gate);
    check_equal(ccomm_port_batch_end(&gate), CCOMM_OK);
    check_equal(ccomm_flush(ccomm_team_thread(), channel), CCOMM_OK);

    for (size_t i = 0; i < WIRE_BYTES; i++)
        check_equal(bytes[WIRE_BYTES + i],
                    i < PUTS * stride && i % stride < PUT_BYTES ? bytes[i] : 0);
}

static void adjacent_puts_become_one_copy(rank_t *rank)
{
    put_evenly(rank, PUT_BYTES);
    check_equal(fake_cuda()->copies, 1);
    check_equal(fake_cuda()->row_copies, 0);
}

static void strided_puts_become_one_copy_of_rows(rank_t *rank)
{
    put_evenly(rank, 3 * PUT_BYTES);
    check_equal(fake_cuda()->copies, 0);
    check_equal(fake_cuda()->row_copies, 1);
}

static void refused_pitch_falls_back_to_single_copies(rank_t *rank)
{
    fake_cuda()->refuse_pitches = 1;
    put_evenly(rank, 3 * PUT_BYTES);
    check_equal(fake_cuda()->copies, PUTS);
}

static void each_driver_call_can_fail_and_leak_nothing(rank_t *rank)
{
    (void)rank;
    check(live_through_each_failure(CCOMM_DEVICE_CUDA, &fake_cuda()->fail_after) > 10);
    check_equal(fake_cuda()->live_objects, 0);
}

static void retired_memory_stays_within_its_limit(rank_t *rank)
{
    start_on(rank, 0);
    size_t most = 0;
    for (int round = 0; round < 12; round++) {
        wire_t wire = wire_open(rank, 0);
        check_ok(ccomm_memory_close(wire.mine));
        ranks_connect(rank);
        ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
        check_ok(ccomm_context_info(rank->context, &info));
        most = info.retired_bytes > most ? info.retired_bytes : most;
    }
    check(most > 0 && most <= 10 << 20);
    end_and_check_for_leaks(rank);
}

static void pinned_memory_has_an_address_for_each_side(rank_t *rank)
{
    start_on(rank, 0);
    ccomm_memory_info_t info = region_info(alloc_region(rank, 100, CCOMM_MEMORY_HOST));
    check(info.address != info.host_address && fake_cuda_on_cpu(info.address) == info.host_address);

    wire_t wire = wire_open(rank, 0);
    ccomm_channel_t channel;
    check_ok(ccomm_channel_set_handle(wire.set, 0, &channel));
    check((uintptr_t)channel.outbox & (uintptr_t)channel.state->host_state &
          (uintptr_t)channel.state->fault & FAKE_CUDA_PIN_BIT);
    wires_check(rank, &wire, 1);
}

static void check_waits_for_the_gpu(ccomm_status_t status)
{
    check_ok(status);
    check(atomic_exchange(&fake_cuda()->blocking_calls, 0) > 0);
}

static void waits_for_the_gpu_do_not_rest_on_a_pin_where_none_is_needed(rank_t *rank)
{
    static uint64_t own_words[8];
    start_on(rank, 0);
    ccomm_memory_t *own;
    check_ok(ccomm_memory_register(rank->context, own_words, sizeof own_words, &own));
    check_ok(ccomm_memory_close(alloc_region(rank, 100, CCOMM_MEMORY_HOST)));
    fake_cuda()->blocking_calls = 0;
    check_waits_for_the_gpu(ccomm_context_trim(rank->context));
    check_waits_for_the_gpu(ccomm_memory_close(own));
    check_waits_for_the_gpu(ccomm_context_synchronize(rank->context, CCOMM_SPARE_CAPTURES));
}

static void synchronizing_spares_what_it_is_asked_to(rank_t *rank)
{
    start_on(rank, 0);
    check_ok(ccomm_context_synchronize(rank->context, CCOMM_SPARE_CAPTURES));
    check_equal(fake_cuda()->capture_breakers, 0);
    check_waits_for_the_gpu(ccomm_context_synchronize(rank->context, CCOMM_SPARE_PROXY));
    check_equal(fake_cuda()->capture_breakers, 1);
    check_fails(ccomm_context_synchronize(rank->context, (ccomm_spare_t)2), CCOMM_ERR_INVALID,
                "CCOMM_SPARE_PROXY");
}

/* The driver's settings and counts last as long as its process. */
#define FRESH (RANKS_NO_CONTEXT | RANKS_FRESH)
#define ON_DMA "CCOMM_LINK=dma "
#define LONE_PORT                                                                   \
    .ranks = 1, .kinds = CCOMM_CHANNEL_PORT, .flags = (FRESH | RANKS_ONLY_THREADS), \
    .environment = ON_DMA

const rank_test_t fake_driver_tests[] = {
    {RANK_TEST(two_gpus_with_peer_access_connect), .kinds = BOTH_KINDS, .flags = FRESH},
    {RANK_TEST(counters_share_a_word_only_with_native_atomics), .flags = FRESH},
    {RANK_TEST(gpus_without_peer_access_are_not_mapped), .flags = FRESH,
     .environment = ON_DMA "FAKE_CUDA_NO_PEER_ACCESS=1"},
    {RANK_TEST(gpus_whose_writes_vanish_are_not_mapped), .flags = FRESH,
     .environment = ON_DMA "FAKE_CUDA_LOSE_PEER_WRITES=1"},
    {RANK_TEST(writes_that_vanish_in_one_direction_stop_both_ends),
     .flags = FRESH | RANKS_ONLY_PROCESSES, .environment = ON_DMA},
    {RANK_TEST(no_context_appears_on_another_gpu), .kinds = BOTH_KINDS, .flags = FRESH,
     .environment = "FAKE_CUDA_GPUS=4"},
    {RANK_TEST(nothing_up_to_the_destroy_blocks_or_breaks_a_capture), .kinds = BOTH_KINDS,
     .flags = FRESH},
    {RANK_TEST(callers_current_context_is_left_alone), LONE_PORT},
    {RANK_TEST(a_region_whose_allocation_was_freed_is_refused), LONE_PORT},
    {RANK_TEST(requests_for_host_memory_make_no_driver_call), LONE_PORT},
    {RANK_TEST(adjacent_puts_become_one_copy), LONE_PORT},
    {RANK_TEST(strided_puts_become_one_copy_of_rows), LONE_PORT},
    {RANK_TEST(refused_pitch_falls_back_to_single_copies), LONE_PORT},
    {RANK_TEST(each_driver_call_can_fail_and_leak_nothing), LONE_PORT},
    {RANK_TEST(waits_for_the_gpu_do_not_rest_on_a_pin_where_none_is_needed),
     LONE_PORT "FAKE_CUDA_HOST_PAGE_TABLES=1"},
    {RANK_TEST(synchronizing_spares_what_it_is_asked_to), LONE_PORT},
    {RANK_TEST(pinned_memory_has_an_address_for_each_side), LONE_PORT},
    {RANK_TEST(retired_memory_stays_within_its_limit), LONE_PORT "CCOMM_RETIRED_LIMIT=10M"},
    {0},
};
