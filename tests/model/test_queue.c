/*
 * Two modelled links on one thread, without a context, under a clock that the test sets. With the
 * argument `fake` their regions are GPU memory of the fake driver, which the CPU can read too.
 */
#include "links/model/model.h"
#include "support/test.h"

enum {
    LATENCY = 1000000,
    BYTES = 8000000, /* Each takes a nanosecond. That makes more segments than a queue holds. */
    STEP = 10000,
};

static uint64_t now;
static ccomm_device_kind_t device_kind = CCOMM_DEVICE_CPU;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses this name.
uint64_t __wrap_cc_now(void);
uint64_t __wrap_cc_now(void)
{
    return now;
}
// NOLINTEND(bugprone-reserved-identifier)

static const cc_link_ops_t *const ops = &cc_model_link;
static const cc_settings_t settings = {.network_model = "1ms,1GB/s"};
static const cc_logger_t logger;

static struct {
    cc_device_t *device;
    cc_link_t *links[2];
    cc_endpoint_t *endpoints[2];
    cc_region_t regions[2];     /* Each rank's own. */
    cc_region_t remote;         /* Rank 1's, as rank 0 knows it. */
    cc_link_queue_t *queues[2]; /* Both are rank 0's. */
    cc_buffer_t *markers;
} pair;

static void open_rank(int rank, cc_writer_t *offer)
{
    cc_link_params_t params = {.device = pair.device, .settings = &settings, .logger = &logger};
    assert_ok(ops->open(&params, &pair.links[rank]));
    assert_ok(ops->endpoint_open(pair.links[rank],
                                 &(cc_endpoint_params_t){.rank = rank, .peer = !rank}, offer,
                                 &pair.endpoints[rank]));
    cc_buffer_t *buffer;
    assert_ok(cc_buffer_alloc(pair.device, BYTES + 8, CCOMM_MEMORY_DEVICE, &buffer));
    pair.regions[rank] = (cc_region_t){.buffer = buffer,
                                       .address = buffer->address,
                                       .host = buffer->host,
                                       .on_gpu = !buffer->host,
                                       .bytes = BYTES + 8};
}

static int open_pair(void **state)
{
    (void)state;
    now = 0;
    cc_writer_t offers[3] = {0};
    assert_ok(cc_device_open(device_kind, 0, &logger, &pair.device));
    assert_ok(cc_device_bind_thread(pair.device));
    assert_ok(cc_buffer_alloc(pair.device, 16, CCOMM_MEMORY_DEVICE, &pair.markers));
    for (int rank = 0; rank < 2; rank++)
        open_rank(rank, &offers[rank]);
    for (int rank = 0; rank < 2; rank++) {
        cc_reader_t offer = cc_reader_of(&offers[!rank]);
        assert_ok(ops->endpoint_connect(pair.endpoints[rank], &offer));
    }
    assert_int_equal(ops->endpoint_test(pair.endpoints[1]), CCOMM_PENDING);
    assert_ok(ops->endpoint_test(pair.endpoints[0]));
    assert_ok(ops->export_mr(pair.endpoints[1], &pair.regions[1], &offers[2]));
    cc_reader_t export = cc_reader_of(&offers[2]);
    pair.remote = (cc_region_t){.bytes = BYTES + 8, .imported = true};
    assert_ok(ops->import_mr(pair.endpoints[0], &pair.remote, &export));
    for (int i = 0; i < 2; i++) {
        uint64_t *marker = (uint64_t *)(void *)pair.markers->address + i;
        cc_link_queue_params_t params = {.marker = marker, .device_marker = marker};
        assert_ok(ops->queue_open(pair.endpoints[0], &params, &offers[0], &pair.queues[i]));
    }
    for (int i = 0; i < 3; i++)
        cc_writer_free(&offers[i]);
    memset(pair.regions[0].address, 7, BYTES);
    return 0;
}

static int close_pair(void **state)
{
    (void)state;
    for (int i = 0; i < 2; i++)
        ops->queue_close(pair.queues[i]);
    assert_int_equal(ops->deregister_mr(pair.links[0], &pair.remote, false), CC_IDLE);
    for (int rank = 0; rank < 2; rank++) {
        ops->endpoint_close(pair.endpoints[rank]);
        ops->close(pair.links[rank]);
        cc_buffer_release(pair.regions[rank].buffer);
    }
    cc_buffer_release(pair.markers);
    cc_device_close(pair.device);
    return 0;
}

static cc_transfer_t long_put(void)
{
    return (cc_transfer_t){
        .remote = &pair.remote, .local = &pair.regions[0], .bytes = BYTES, .operation = CC_PUT};
}

/* Offers the first queue what is left of a put, and polls it, as the proxy would. */
static void advance(cc_transfer_t *put)
{
    cc_accepted_t accepted = {0};
    if (put->bytes > 0)
        assert_ok(ops->post(pair.queues[0], put, 1, &accepted));
    uint64_t taken = accepted.transfers ? put->bytes : accepted.bytes_of_next;
    put->remote_offset += taken;
    put->local_offset += taken;
    put->bytes -= taken;
    if (put->bytes == 0)
        pair.queues[0]->wanted = pair.queues[0]->posted;
    /* On a GPU, one poll asks the stream for its progress, and the next reads the answer. */
    for (int i = 0; i < 2; i++)
        assert_ok(ops->poll(pair.queues[0]));
}

static void post_value(cc_link_queue_t *queue)
{
    cc_transfer_t value = {.remote = &pair.remote,
                           .remote_offset = BYTES,
                           .value = UINT64_MAX,
                           .bytes = 8,
                           .operation = CC_VALUE};
    cc_accepted_t accepted = {0};
    assert_ok(ops->post(queue, &value, 1, &accepted));
    assert_int_equal(accepted.transfers, 1);
}

static bool has_value(void)
{
    return pair.regions[1].address[BYTES] != 0;
}

static void a_long_put_runs_at_the_rate_and_pays_one_latency(void **state)
{
    (void)state;
    cc_transfer_t put = long_put();
    for (; now < BYTES + LATENCY; now += STEP) {
        advance(&put);
        assert_int_equal(pair.regions[1].address[BYTES - 1], 0);
    }
    advance(&put);
    assert_memory_equal(pair.regions[1].address, pair.regions[0].address, BYTES);
    now = BYTES + 2 * LATENCY - 1;
    advance(&put);
    assert_int_equal(pair.queues[0]->completed, pair.queues[0]->posted - 1);
    now++;
    advance(&put);
    assert_int_equal(pair.queues[0]->completed, pair.queues[0]->posted);
    assert_int_equal(cc_model_traffic(pair.links[1]).received.messages, 1);
}

static void another_queue_need_not_wait_for_a_long_put(void **state)
{
    (void)state;
    cc_transfer_t put = long_put();
    advance(&put);
    post_value(pair.queues[1]);
    now = LATENCY + BYTES / 20;
    assert_ok(ops->poll(pair.queues[1]));
    assert_true(has_value());
}

static void a_value_waits_for_an_earlier_get(void **state)
{
    (void)state;
    cc_transfer_t get = long_put();
    get.operation = CC_GET;
    get.bytes = 8;
    advance(&get);
    post_value(pair.queues[0]);
    now = 2 * (uint64_t)LATENCY;
    advance(&get);
    assert_false(has_value());
    now += 8;
    advance(&get);
    assert_true(has_value());
    assert_int_equal(pair.regions[0].address[0], 0);
}

static void a_closed_region_is_not_written(void **state)
{
    (void)state;
    post_value(pair.queues[0]);
    assert_int_equal(ops->deregister_mr(pair.links[0], &pair.remote, false), CC_TRANSFERS_PENDING);
    assert_int_equal(ops->deregister_mr(pair.links[0], &pair.remote, true), CC_TRANSFERS_PENDING);
    now = 2 * (uint64_t)LATENCY;
    assert_fails(ops->poll(pair.queues[0]), CCOMM_ERR_INVALID, "flush before you close");
    assert_false(has_value());
}

static void a_region_that_its_owner_has_closed_is_not_written(void **state)
{
    (void)state;
    post_value(pair.queues[0]);
    pair.remote.revoked = CCOMM_ERR_INVALID;
    now = 2 * (uint64_t)LATENCY;
    assert_fails(ops->poll(pair.queues[0]), CCOMM_ERR_INVALID, "rank 1 closed its region");
    assert_false(has_value());
}

static void a_region_can_be_closed_after_a_failure_in_the_middle_of_a_put(void **state)
{
    (void)state;
    cc_transfer_t put = long_put();
    for (; now < 2 * (uint64_t)LATENCY; now += STEP)
        advance(&put);
    assert_int_equal(pair.regions[1].address[0], 7);
    pair.remote.revoked = CCOMM_ERR_PEER_LOST;
    now += LATENCY;
    assert_fails(ops->poll(pair.queues[0]), CCOMM_ERR_PEER_LOST, "rank 1 closed its region");
    assert_int_equal(ops->deregister_mr(pair.links[0], &pair.regions[0], false), CC_IDLE);
}

static void without_gpudirect_gpu_memory_is_refused(void **state)
{
    (void)state;
    static const cc_settings_t host_only = {.network_model = "1ms,1GB/s,host"};
    cc_link_params_t params = {.device = pair.device, .settings = &host_only, .logger = &logger};
    cc_link_t *link;
    assert_ok(ops->open(&params, &link));
    assert_int_equal(ops->register_mr(link, &pair.regions[0]),
                     device_kind == CCOMM_DEVICE_CPU ? CCOMM_OK : CCOMM_ERR_UNSUPPORTED);
    assert_ok(ops->register_mr(pair.links[0], &pair.regions[0]));
    ops->close(link);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "fake") == 0)
        device_kind = CCOMM_DEVICE_CUDA;
    const struct CMUnitTest tests[] = {
        TEST(a_long_put_runs_at_the_rate_and_pays_one_latency),
        TEST(another_queue_need_not_wait_for_a_long_put),
        TEST(a_value_waits_for_an_earlier_get),
        TEST(a_closed_region_is_not_written),
        TEST(a_region_that_its_owner_has_closed_is_not_written),
        TEST(a_region_can_be_closed_after_a_failure_in_the_middle_of_a_put),
        TEST(without_gpudirect_gpu_memory_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
