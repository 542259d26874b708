/* What a handler sees, and where its own work falls in the port's order. */
#include <stdlib.h>
#include <string.h>

#include "requests/fixture.h"
#include "support/gpu.h"
#include "trace/timeline.h"

enum {
    BLOCKS = 3
};

/* This takes the tags past the top of their range. */
#define FIRST_TAG (UINT32_MAX - 20)

typedef struct tally {
    const end_t *end;
    uint32_t calls[BLOCKS];
} tally_t;

static ccomm_status_t count_in_order(void *argument, const ccomm_request_t *request)
{
    tally_t *tally = argument;
    uint32_t block = (uint32_t)request->values[0];
    check(block < BLOCKS && request->set == tally->end->set);
    check_equal(request->index, 5);
    check_equal(request->peer, tally->end->rank->peer);
    check_equal(request->tag, (uint32_t)(FIRST_TAG + tally->calls[block]++));
    for (uint32_t i = 0; i < 3; i++)
        check_equal(request->values[i], value_of(request->tag, block, i));
    return CCOMM_OK;
}

static void each_request_arrives_once_and_whole(rank_t *rank)
{
    end_t *end = end_open(rank, 4);
    tally_t tally = {.end = end};
    uint32_t rounds = 32 + rank_rounds(rank, 100);
    check_ok(ccomm_port_set_handler(end->set, 5, count_in_order, &tally));
    launch_finish(end_start(end, 5, BLOCKS, rounds, STEPS(DO(REQUEST, FIRST_TAG))));
    end_run(end, 5, STEPS(DO(FLUSH)));
    for (int block = 0; block < BLOCKS; block++)
        check_equal(tally.calls[block], rounds);
}

/* Both ranks fill their sources alike, so the get fetches what the kernel here has written. */
static ccomm_status_t check_and_reply(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    ccomm_channel_info_t info = end_info(end, request->index);
    check_equal(info.completed, info.posted);
    for (size_t i = 0; i < WORDS; i++) {
        check_equal(end->region->source[i], pattern(request->tag, i));
        check_equal(end->region->fetched[i], pattern(request->tag, i));
    }
    end->region->reply = request->tag;
    return CCOMM_OK;
}

static void handler_follows_gets_and_precedes_the_flush(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_port_set_handler(end->set, 0, check_and_reply, end));
    for (uint32_t round = 1; round <= 3; round++) {
        if (rank->index == 1)
            end_run(end, 0, STEPS(DO(FILL, round), DO(SIGNAL), DO(WAIT)));
        else
            end_run(end, 0,
                    STEPS(DO(WAIT), DO(FILL, round), DO(GET), DO(REQUEST, round), DO(FLUSH),
                          DO(CHECK_REPLY, round), DO(SIGNAL), DO(FLUSH)));
    }
}

/* Overwrites what the kernel has just put, in more pages than the FIFO holds. */
static ccomm_status_t overwrite_target(void *argument, const ccomm_request_t *request)
{
    enum {
        PAGES = 8,
        PAGE_BYTES = WORDS * sizeof(uint64_t) / PAGES
    };
    end_t *end = argument;
    ccomm_page_t pages[PAGES];
    for (size_t i = 0; i < WORDS; i++)
        end->region->staged[i] = pattern(request->tag, i);
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = (ccomm_page_t){offsetof(region_t, target) + i * PAGE_BYTES,
                                  offsetof(region_t, staged) + i * PAGE_BYTES, PAGE_BYTES};
    check_ok(ccomm_request_signal(request));
    check_ok(ccomm_request_put(request, end->theirs, end->mine, pages, PAGES));
    return ccomm_request_put_value(request, end->theirs, offsetof(region_t, word), request->tag);
}

static void transfers_take_the_place_of_the_request(rank_t *rank)
{
    for (int depth = 2; depth <= 64; depth *= 32) {
        end_t *end = end_open(rank, depth);
        uint32_t rounds = 10 + rank_rounds(rank, 30);
        check_ok(ccomm_port_set_handler(end->set, 0, overwrite_target, end));
        launch_finish(end_start(
            end, 0, 1, rounds,
            rank->index == 0
                ? STEPS(DO(FILL, 1000), DO(PUT), DO(REQUEST, 1), DO(SIGNAL), DO(FLUSH), DO(WAIT))
                : STEPS(DO(WAIT), DO(WAIT), DO(CHECK_TARGET, 1), DO(CHECK_WORD, 1), DO(SIGNAL),
                        DO(FLUSH))));
        ranks_meet(rank);
        check_ok(ccomm_channel_set_close(end->set));
    }
}

static ccomm_status_t fetch(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    check_ok(ccomm_request_get(request, end->mine, end->theirs, PAGE(source, fetched), 1));
    check_ok(ccomm_request_flush(request));
    for (size_t i = 0; i < WORDS; i++)
        check_equal(end->region->fetched[i], pattern(7, i));
    /* Nothing here waits for this one, so the kernel's flush has to. */
    return ccomm_request_get(request, end->mine, end->theirs, PAGE(source, target), 1);
}

static void either_flush_lands_the_gets_of_a_handler(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_port_set_handler(end->set, 0, fetch, end));
    end_run(end, 0,
            STEPS(DO(FILL, 7), DO(SIGNAL), DO(WAIT), DO(REQUEST), DO(FLUSH), DO(CHECK_TARGET, 7)));
    ranks_meet(rank);
}

static ccomm_status_t signal_peer(void *argument, const ccomm_request_t *request)
{
    (void)argument;
    return ccomm_request_signal(request);
}

static void blocked_handler_holds_up_its_own_port_alone(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 0, hold);
    end_run(end, 0, STEPS(DO(SIGNAL)));

    check_ok(ccomm_port_set_handler(end->set, 1, signal_peer, NULL));
    launch_finish(end_start(end, 1, 1, 10, STEPS(DO(REQUEST), DO(WAIT), DO(FLUSH))));
    ccomm_channel_set_t *another;
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_port_channels(setup, rank->peer, 1, &another);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_channel_set_close(another));

    check_equal(end_info(end, 0).posted, 0);
    end_release(end);
    end_run(end, 0, STEPS(DO(WAIT), DO(FLUSH)));
    check_equal(end_info(end, 0).completed, 3);
}

/* Makes a region, swaps it for the peer's, uses that on its own port, and closes both. */
static ccomm_status_t set_up_and_close(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    ccomm_memory_t *mine, *theirs;
    ccomm_setup_t *setup;
    check_ok(ccomm_memory_alloc(end->rank->context, 8, CCOMM_MEMORY_HOST, &mine));
    check_ok(ccomm_setup_begin(end->rank->comm, 1, &setup));
    ccomm_setup_share(setup, request->peer, mine);
    ccomm_setup_import(setup, request->peer, &theirs);
    check_ok(ccomm_setup_finish(setup));

    ccomm_ref_t ref;
    check_ok(ccomm_memory_ref(theirs, &ref));
    check_ok(ccomm_request_put_value(request, ref, 0, ~(uint64_t)request->peer));
    check_ok(ccomm_request_flush(request));
    check_ok(ccomm_memory_close(theirs));
    check_ok(ccomm_comm_barrier(end->rank->comm));
    check_ok(ccomm_memory_read(mine, 0, &end->region->reply, 8));
    check_ok(ccomm_memory_close(mine));
    return hold(end, request);
}

static void handler_may_set_up_and_close(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 0, set_up_and_close);
    check_equal(end->region->reply, ~(uint64_t)rank->index);
    end_release(end);
    end_run(end, 0, STEPS(DO(FLUSH)));
}

static ccomm_status_t put_on_another_port(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    ccomm_ticket_t ticket;
    check_ok(ccomm_host_put(end->set, request->index + 1, end->import, end->memory,
                            PAGE(target, source), 1, NULL));
    check_ok(ccomm_host_signal(end->set, request->index + 1, &ticket));
    return ccomm_ticket_wait(ticket);
}

static void handler_reaches_other_channels_by_host_calls(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_port_set_handler(end->set, 0, put_on_another_port, end));
    end_run(end, 0, STEPS(DO(FILL, 3), DO(REQUEST), DO(FLUSH)));
    end_run(end, 1, STEPS(DO(WAIT), DO(CHECK_TARGET, 3)));
}

static void ports_of_a_mesh_take_handlers(rank_t *rank)
{
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.kind = CCOMM_CHANNEL_PORT;
    ccomm_mesh_t *mesh;
    ccomm_peer_info_t peer = CCOMM_PEER_INFO_INIT;
    check_ok(ccomm_mesh_create(rank->comm, NULL, &config, &mesh));
    check_ok(ccomm_mesh_peer_info(mesh, rank->peer, &peer));
    check_ok(ccomm_port_set_handler(peer.channels, 0, signal_peer, NULL));
    end_run(&(end_t){.rank = rank, .set = peer.channels}, 0,
            STEPS(DO(REQUEST), DO(WAIT), DO(FLUSH)));
    ranks_meet(rank);
    check_ok(ccomm_mesh_close(mesh));
}

#if TESTS_HAVE_CUDA
typedef struct copier {
    end_t *end;
    cudaStream_t stream;
    void *on_gpu;
} copier_t;

static ccomm_status_t copy_through_gpu(void *argument, const ccomm_request_t *request)
{
    (void)request;
    copier_t *copier = argument;
    region_t *region = copier->end->region;
    check_cuda(cudaMemcpyAsync(copier->on_gpu, region->source, sizeof region->source,
                               cudaMemcpyDefault, copier->stream));
    check_cuda(cudaMemcpyAsync(region->target, copier->on_gpu, sizeof region->target,
                               cudaMemcpyDefault, copier->stream));
    check_cuda(cudaStreamSynchronize(copier->stream));
    return CCOMM_OK;
}

static void handler_may_copy_while_the_kernel_waits(rank_t *rank)
{
    copier_t copier = {.end = end_open(rank, 0)};
    if (rank->index != 0)
        return;
    gpu_prepare();
    check_cuda(cudaStreamCreateWithFlags(&copier.stream, cudaStreamNonBlocking));
    check_cuda(cudaMalloc(&copier.on_gpu, sizeof copier.end->region->source));
    check_ok(ccomm_port_set_handler(copier.end->set, 0, copy_through_gpu, &copier));
    launch_finish(
        end_start(copier.end, 0, 1, 10, STEPS(DO(FILL), DO(REQUEST), DO(FLUSH), DO(CHECK_TARGET))));
    check_cuda(cudaFree(copier.on_gpu));
    check_cuda(cudaStreamDestroy(copier.stream));
}
#endif

/* The ranks take turns, since they may share an environment. */
static void create_traced_context(rank_t *rank, const char *folder)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->device_kind;
    for (int turn = 0; turn < rank->size; turn++) {
        if (turn == rank->index) {
            setenv("CCOMM_TRACE_DIR", folder, true);
            check_ok(ccomm_context_create(&config, &rank->context));
            unsetenv("CCOMM_TRACE_DIR");
        }
        ranks_meet(rank);
    }
}

static ccomm_status_t signal_late(void *argument, const ccomm_request_t *request)
{
    sleep_us(2000);
    return signal_peer(argument, request);
}

static void trace_shows_each_request_and_its_handler(rank_t *rank)
{
    char folder[] = "/tmp/ccomm-trace-XXXXXX";
    check(mkdtemp(folder));
    create_traced_context(rank, folder);
    ranks_connect(rank);
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_port_set_handler(end->set, 0, signal_late, NULL));
    end_run(end, 0, STEPS(DO(PUT), DO(REQUEST, 41), DO(REQUEST, 42), DO(FLUSH)));
    ranks_meet(rank);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;

    timeline_t timeline = timeline_take(folder);
    check_equal(timeline_count(&timeline, "*\"name\":\"user request\"*"), 2);
    check_equal(timeline_count(&timeline, "*\"name\":\"handler\"*"), 2);
    const char *track = timeline_find(&timeline, "*handler of port channel 0*", 0);
    for (size_t i = 0; i < 2; i++) {
        const char *span = timeline_find(&timeline, "*\"name\":\"handler\"*", i);
        const char *signal = timeline_find(&timeline, "*\"name\":\"signal\"*", i);
        check(entry_figure(span, "tid") == entry_figure(track, "tid"));
        check(entry_figure(span, "dur") >= 2000);
        check_equal(entry_figure(span, "tag"), 41 + i);
        check_equal(entry_figure(span, "request"), 1 + i);
        check_equal(entry_figure(signal, "request"), 1 + i);
    }
    timeline_free(&timeline);
}

const rank_test_t order_tests[] = {
    {RANK_TEST(each_request_arrives_once_and_whole)},
    {RANK_TEST(handler_follows_gets_and_precedes_the_flush)},
    {RANK_TEST(transfers_take_the_place_of_the_request)},
    {"transfers_keep_their_place_as_counters_wrap", transfers_take_the_place_of_the_request,
     .environment = "CCOMM_COUNTER_START=-9"},
    {RANK_TEST(either_flush_lands_the_gets_of_a_handler)},
    {RANK_TEST(blocked_handler_holds_up_its_own_port_alone)},
    {RANK_TEST(handler_may_set_up_and_close)},
    {RANK_TEST(handler_reaches_other_channels_by_host_calls)},
    {RANK_TEST(ports_of_a_mesh_take_handlers)},
#if TESTS_HAVE_CUDA
    {RANK_TEST(handler_may_copy_while_the_kernel_waits), .flags = RANKS_ONLY_GPU},
#endif
    {RANK_TEST(trace_shows_each_request_and_its_handler), .flags = RANKS_NO_CONTEXT},
    {0},
};
