/*
 * The port code that AMD's GPUs get, on a real port. CPU threads play the lanes of a wavefront:
 * none starts a call until all have ended the last, and together they overfill the request FIFO.
 */
#include "hip/lockstep.h"

static bool wavefront_any(bool vote);
#define CCOMM_IMPL_LOCKSTEP 1
#define ccomm_impl_lockstep_any wavefront_any

#include "core/wire.h"
#include "hip/fake_hip.h"

enum {
    LANES = 6,
    RING_DEPTH = 2,
    WORDS = 3, /* Of each lane, at either end. */
};

typedef struct lane {
    uint32_t index;
    ccomm_channel_t port;
    ccomm_ref_t from;
    ccomm_ref_t to;
    ccomm_status_t status;
} lane_t;

static ccomm_cpu_team_t wavefront;

static bool wavefront_any(bool vote)
{
    return ccomm_impl_team_any(ccomm_team_cpu(&wavefront, 0, LANES), vote);
}

#define TOGETHER(call) ((call), wavefront_any(false))

static void *run_batch(void *argument)
{
    lane_t *lane = argument;
    const uint64_t word = sizeof(uint64_t);
    ccomm_port_batch_t batch;
    TOGETHER(batch = ccomm_port_batch_begin(lane->port, WORDS + 1));
    TOGETHER(ccomm_port_batch_put_strided(&batch, lane->to, word, lane->from, word, word, 2));
    TOGETHER(ccomm_port_batch_put_value(&batch, ccomm_ref_at(lane->to, 2 * word), lane->index));
    TOGETHER(ccomm_port_batch_signal(&batch));
    TOGETHER(lane->status = ccomm_port_batch_end(&batch));
    if (lane->status == CCOMM_OK)
        lane->status = ccomm_port_flush(ccomm_team_thread(), lane->port);
    return NULL;
}

/* Puts of one size could merge into a copy of rows, which the fake does not hold up. */
static void *put_once(void *argument)
{
    lane_t *lane = argument;
    lane->status =
        ccomm_port_put(ccomm_team_thread(), lane->port, lane->to, lane->from, 1 + lane->index);
    return NULL;
}

/* Gives a region with sources and then targets, and the lanes that will copy between them. */
static ccomm_memory_t *open_port(rank_t *rank, uint64_t timeout_ns, lane_t *lanes)
{
    const size_t lane_bytes = WORDS * sizeof(uint64_t);
    ccomm_context_config_t gpu = {sizeof gpu, .device_kind = CCOMM_DEVICE_HIP};
    check_ok(ccomm_context_create(&gpu, &rank->context));
    ccomm_comm_config_t comm = ranks_comm_config(rank);
    if (timeout_ns != 0)
        comm.timeout_ns = timeout_ns;
    check_ok(ccomm_comm_create(rank->context, &comm, &rank->comm));
    ccomm_memory_t *region = alloc_region(rank, 2 * lane_bytes * LANES, CCOMM_MEMORY_DEVICE);
    ccomm_channel_config_t config = {sizeof config, CCOMM_CHANNEL_PORT, .ring_depth = RING_DEPTH};
    ccomm_channel_set_t *set;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_channels(setup, 0, &config, &set));
    check_ok(ccomm_setup_finish(setup));
    for (uint32_t i = 0; i < LANES; i++) {
        ccomm_ref_t from = ccomm_ref_at(region_ref(region), i * lane_bytes);
        lanes[i] = (lane_t){i, first_channel(set), from, ccomm_ref_at(from, LANES * lane_bytes),
                            CCOMM_PENDING};
    }
    return region;
}

static void run_lanes(void *(*body)(void *), lane_t *lanes)
{
    pthread_t threads[LANES];
    for (uint32_t i = 0; i < LANES; i++)
        threads[i] = thread_start(body, &lanes[i]);
    for (uint32_t i = 0; i < LANES; i++)
        pthread_join(threads[i], NULL);
}

static void lanes_in_lockstep_pass_batches_through_a_small_ring(rank_t *rank)
{
    lane_t lanes[LANES];
    ccomm_memory_t *region = open_port(rank, 0, lanes);
    uint64_t words[LANES][WORDS];
    for (uint64_t i = 0; i < LANES; i++)
        for (uint64_t word = 0; word < WORDS; word++)
            words[i][word] = 100 + i * WORDS + word;
    check_ok(ccomm_memory_write(region, 0, words, sizeof words));
    run_lanes(run_batch, lanes);
    check_ok(ccomm_memory_read(region, sizeof words, words, sizeof words));
    for (uint64_t i = 0; i < LANES; i++) {
        check_ok(lanes[i].status);
        check_ok(ccomm_wait(ccomm_team_thread(), lanes[i].port));
        check(words[i][0] == 100 + i * WORDS && words[i][1] == words[i][0] + 1 && words[i][2] == i);
    }
    check_equal(ccomm_poll(ccomm_team_thread(), lanes[0].port), CCOMM_PENDING);
}

static void lanes_in_lockstep_time_out_behind_a_stalled_proxy(rank_t *rank)
{
    lane_t lanes[LANES];
    open_port(rank, 400 * MILLISECOND, lanes);
    fake_hip()->gpus->block_copies = 1;
    run_lanes(put_once, lanes);
    await(fake_hip()->gpus->blocked_copies != 0);
    run_lanes(put_once, lanes);
    int timeouts = 0;
    for (uint32_t i = 0; i < LANES; i++)
        timeouts += lanes[i].status == CCOMM_ERR_TIMEOUT;
    check(timeouts >= LANES - RING_DEPTH);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "stalled*hipFree()");
    fake_hip()->gpus->block_copies = 0;
}

#define ALONE .ranks = 1, .flags = RANKS_NO_CONTEXT | RANKS_FRESH

const rank_test_t lockstep_tests[] = {
    {RANK_TEST(lanes_in_lockstep_pass_batches_through_a_small_ring), ALONE},
    {RANK_TEST(lanes_in_lockstep_time_out_behind_a_stalled_proxy), ALONE},
    {0},
};
