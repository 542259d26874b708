/* What only a GPU shows: graphs, and the library's kernels beside others. */
#include <string.h>

#include "host_ops/ends.h"
#include "host_ops/kernel.h"
#include "support/gpu.h"

static cudaGraphExec_t end_capture(const end_t *end)
{
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    check_cuda(cudaStreamEndCapture(end->stream, &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    check_cuda(cudaGraphUpload(runnable, end->stream));
    end_sync(end);
    return runnable;
}

static void a_graph_replays_a_long_list(rank_t *rank)
{
    static _Thread_local page_list_t puts;
    end_t end = end_open(rank, 0);
    list_scatter(&puts, MAX_PAGES, INBOX, rank->seed);
    check_cuda(cudaStreamBeginCapture(end.stream, cudaStreamCaptureModeThreadLocal));
    check_ok(
        ccomm_stream_put(end.set, 0, end.theirs, end.mine, puts.pages, puts.count, end.stream));
    check_ok(ccomm_stream_signal(end.set, 0, end.stream));
    check_ok(ccomm_stream_wait(end.set, 0, end.stream));
    memset(&puts, 0xff, sizeof puts);
    cudaGraphExec_t graph = end_capture(&end);

    list_scatter(&puts, MAX_PAGES, INBOX, rank->seed);
    for (unsigned round = 0; round < 6; round++) {
        end_fill(&end, round);
        ranks_meet(rank);
        check_cuda(cudaGraphLaunch(graph, end.stream));
        end_sync(&end);
        check_landed(&end, &puts, round);
        check_ok(ccomm_host_signal(end.set, 0, NULL));
        check_ok(FINISH(ccomm_host_wait, end.set, 0));
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
    check_cuda(cudaGraphExecDestroy(graph));
}

static void nothing_queued_behind_a_failed_wait_runs(rank_t *rank)
{
    static const ccomm_page_t pages[8] = {{INBOX, SOURCE, 8}};
    end_t end = end_open(rank, 0);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    if (rank->index == 0) {
        check_ok(ccomm_stream_wait(end.set, 0, end.stream));
        check_ok(ccomm_stream_put(end.set, 0, end.theirs, end.mine, pages, 8, end.stream));
        check_ok(ccomm_stream_put_value(end.set, 0, end.theirs, INBOX, 1, end.stream));
        check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(20)));
        end_sync(&end);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "signal 1");
    }
    ranks_meet(rank);
    check_equal(end_word(&end, INBOX), 0);
}

static void closed_regions_outlast_the_stream_that_names_them(rank_t *rank)
{
    static _Thread_local page_list_t puts;
    end_t end = end_open(rank, 0);
    list_scatter(&puts, 200, INBOX, rank->seed);
    if (rank->index == 0) {
        check_ok(ccomm_stream_wait(end.set, 0, end.stream));
        check_ok(ccomm_stream_put(end.set, 0, end.theirs, end.mine, puts.pages, 200, end.stream));
        check_ok(ccomm_memory_close(end.theirs));
        check_ok(ccomm_memory_close(end.mine));
    }
    ranks_meet(rank);
    if (rank->index == 1)
        check_ok(FINISH(ccomm_host_signal, end.set, 0));
    end_sync(&end);
    ranks_meet(rank);
    if (rank->index == 1)
        check_landed(&end, &puts, 0);
}

/* The new context loads the kernels again, and starts its thread, while the old one's spins. */
static void a_new_context_works_beside_a_kernel_and_a_capture(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    echo_args_t args = {.rounds = 1};
    check_ok(ccomm_channel_set_handle(end.set, 0, &args.channel));
    launch_t *launch = NULL;
    if (rank->index == 1) {
        launch = launch_start(rank, &echo_kernel, (shape_t){0}, &args, sizeof args);
        check_cuda(cudaStreamBeginCapture(end.stream, cudaStreamCaptureModeGlobal));
        check_ok(ccomm_stream_flush(end.set, 1, end.stream));
    }
    ranks_meet(rank);

    ccomm_context_t *context = NULL;
    if (rank->index == 0) {
        ccomm_id_t id;
        ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
        config.size = 1;
        config.id = &id;
        ccomm_comm_t *comm;
        ccomm_setup_t *setup;
        ccomm_channel_set_t *set;
        check_ok(ccomm_context_create(NULL, &context));
        check_ok(ccomm_id_create(&id));
        check_ok(ccomm_comm_create(context, &config, &comm));
        check_ok(ccomm_setup_begin(comm, 0, &setup));
        check_ok(ccomm_setup_memory_channels(setup, 0, 1, &set));
        check_ok(ccomm_setup_finish(setup));
        check_ok(FINISH(ccomm_host_flush, set, 0));
        check_ok(FINISH(ccomm_host_signal, end.set, 0));
    }
    ranks_meet(rank);
    if (rank->index == 1) {
        check_cuda(cudaGraphExecDestroy(end_capture(&end)));
        launch_finish(launch);
    }
    ranks_meet(rank);
    check_ok(ccomm_context_destroy(context));
}

const rank_test_t stream_tests[] = {
    {RANK_TEST(a_graph_replays_a_long_list), .kinds = BOTH_KINDS, .flags = RANKS_ONLY_GPU},
    {RANK_TEST(nothing_queued_behind_a_failed_wait_runs), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_GPU},
    {RANK_TEST(closed_regions_outlast_the_stream_that_names_them), .kinds = CCOMM_CHANNEL_MEMORY,
     .flags = RANKS_ONLY_GPU},
    {RANK_TEST(a_new_context_works_beside_a_kernel_and_a_capture), .kinds = CCOMM_CHANNEL_MEMORY,
     .flags = RANKS_ONLY_GPU | RANKS_ONLY_THREADS | RANKS_FRESH,
     .environment = "CUDA_MODULE_LOADING=LAZY"},
    {0},
};
