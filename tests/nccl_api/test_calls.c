/* The calls that NCCL has gained since 2.28, except the one-sided ones. */
#include <stdio.h>
#include <string.h>

#include "nccl/device_api.h"
#include "nccl_api/suites.h"

static ncclUniqueId grow_id_from(rank_t *rank, int coordinator, ncclComm_t comm)
{
    ncclUniqueId id = {{0}};
    if (rank->index == coordinator)
        check_nccl(ncclCommGetUniqueId(comm, &id));
    ranks_broadcast(rank, coordinator, &id, sizeof id);
    return id;
}

/* The first `size` ranks get a communicator. */
static member_t join_some(rank_t *rank, int size)
{
    member_t m = member_open(rank);
    ncclUniqueId id = shared_id(rank);
    if (rank->index < size)
        check_nccl(ncclCommInitRank(&m.comm, size, id, rank->index));
    return m;
}

static void a_communicator_grows_whichever_rank_made_the_id(rank_t *rank)
{
    member_t m = join_some(rank, 1);
    for (int size = 2; size <= rank->size; size++) {
        int coordinator = size - 2;
        ncclUniqueId id = grow_id_from(rank, coordinator, m.comm);
        ncclComm_t old = m.comm;
        /* The coordinator may pass its id or leave it out. The other old ranks have none. */
        bool passes_id = !old || (rank->index == coordinator && size != 3);
        if (rank->index >= size)
            continue;
        check_nccl(
            ncclCommGrow(old, size, passes_id ? &id : NULL, old ? -1 : rank->index, &m.comm, NULL));
        check_place(m.comm, rank->index, size);
        check_equal(member_sum(&m, m.comm, 1), size);
        if (old)
            check_equal(member_sum(&m, old, 1), size - 1);
        check_nccl(ncclCommDestroy(old));
    }
    member_close(&m);
}

static void a_revoked_communicator_grows_without_blocking(rank_t *rank)
{
    member_t m = member_open(rank);
    ncclConfig_t config = config_with(0);
    ncclUniqueId id = shared_id(rank);
    ncclComm_t old = NULL;
    if (rank->index < 2) {
        check_result(ncclCommInitRankConfig(&old, 2, id, rank->index, &config), ncclInProgress, "");
        check_equal(settled_state_of(old), ncclSuccess);
    }
    ranks_meet(rank);
    if (old) {
        check_result(ncclCommRevoke(old, 0), ncclInProgress, "");
        check_equal(settled_state_of(old), ncclSuccess);
    }
    id = grow_id_from(rank, 0, old);
    if (old)
        check_result(ncclCommGrow(old, 3, NULL, -1, &m.comm, NULL), ncclInProgress, "");
    ranks_meet(rank);
    if (!old)
        check_nccl(ncclCommGrow(NULL, 3, &id, 2, &m.comm, NULL));
    check_equal(settled_state_of(m.comm), ncclSuccess);
    check_equal(member_sum(&m, m.comm, 1), 3);
    check_nccl(ncclCommDestroy(old));
    member_close(&m);
}

static void a_mistaken_growth_is_refused_and_spares_the_parent(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclComm_t grown;
    check_result(ncclCommGrow(m.comm, 2, NULL, -1, &grown, NULL), ncclInvalidArgument, "old 2");
    check_result(ncclCommGrow(m.comm, 3, NULL, 0, &grown, NULL), ncclInvalidArgument, "give -1");
    check_result(ncclCommGrow(NULL, 3, NULL, 2, &grown, NULL), ncclInvalidArgument, "needs the id");
    check_result(ncclCommGrow(m.comm, 3, NULL, -1, &grown, NULL), ncclInvalidUsage,
                 "ncclCommGetUniqueId");
    check(!grown);
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which)
{
    uint64_t value = UINT64_MAX;
    check_nccl(ncclCommMemStats(comm, which, &value));
    return value;
}

/* A CPU rank's scratch is a shared mapping, as is each that it has of a peer's. */
static uint64_t accessible_shared_bytes(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    check(maps);
    uint64_t bytes = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        char *rest;
        uint64_t start = strtoull(line, &rest, 16);
        if (strstr(line, " rw-s "))
            bytes += strtoull(rest + 1, NULL, 16) - start;
    }
    fclose(maps);
    return bytes;
}

static void suspending_releases_the_scratch_until_the_resume(rank_t *rank)
{
    member_t m = member_join(rank);
    uint64_t total = statistic(m.comm, ncclStatGpuMemTotal);
    check(total > 0);
    check_result(ncclCommResume(m.comm), ncclInvalidUsage, "not suspended");
    for (int round = 0; round < 2; round++) {
        check_equal(member_sum(&m, m.comm, round), 2 * round);
        check_equal(statistic(m.comm, ncclStatGpuMemSuspend), total);
        check_equal(statistic(m.comm, ncclStatGpuMemSuspended), 0);
        uint64_t before = accessible_shared_bytes();
        ranks_meet(rank);
        check_nccl(ncclCommSuspend(m.comm, NCCL_SUSPEND_MEM));
        check(rank->on_gpu || accessible_shared_bytes() < before / 2);
        check_equal(statistic(m.comm, ncclStatGpuMemSuspended), 1);
        check_result(ncclCommSuspend(m.comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "already");
        check_result(ncclBcast(m.input, 1, ncclInt32, 0, m.comm, m.stream), ncclInvalidUsage,
                     "ncclCommResume");
        check_result(ncclSend(m.input, 1, ncclInt32, rank->peer, m.comm, m.stream),
                     ncclInvalidUsage, "ncclCommResume");
        ranks_meet(rank);
        check_nccl(ncclCommResume(m.comm));
    }
    check_equal(member_sum(&m, m.comm, 5), 10);
    check_nccl(ncclCommSuspend(m.comm, NCCL_SUSPEND_MEM));
    check_nccl(ncclCommFinalize(m.comm));
    member_close(&m);
}

static void a_window_on_any_rank_keeps_all_memory_through_a_suspension(rank_t *rank)
{
    member_t m = member_join(rank);
    void *buffer;
    ncclWindow_t window;
    check_nccl(ncclMemAlloc(&buffer, 4096));
    check_nccl(ncclCommWindowRegister(m.comm, buffer, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
    if (rank->index == 0)
        check_nccl(ncclCommWindowDeregister(m.comm, window));
    check_nccl(ncclCommSuspend(m.comm, NCCL_SUSPEND_MEM));
    check_equal(statistic(m.comm, ncclStatGpuMemSuspend), 0);
    check_equal(statistic(m.comm, ncclStatGpuMemPersist), statistic(m.comm, ncclStatGpuMemTotal));
    check_nccl(ncclCommResume(m.comm));
    check_equal(member_sum(&m, m.comm, 1), 2);
    member_close(&m);
    check_nccl(ncclMemFree(buffer));
}

#if TESTS_HAVE_CUDA
/* vLLM sleeps and wakes with its graphs in hand. */
static void a_graph_replays_after_a_suspension(rank_t *rank)
{
    member_t m = member_join(rank);
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    check_equal(member_sum(&m, m.comm, 1), 2);
    ranks_meet(rank);
    check_cuda(cudaStreamBeginCapture(m.stream, cudaStreamCaptureModeThreadLocal));
    check_nccl(ncclAllReduce(m.input, m.output, 1, ncclInt32, ncclSum, m.comm, m.stream));
    check_cuda(cudaStreamEndCapture(m.stream, &graph));
    check_cuda(cudaGraphInstantiate(&replay, graph, 0));
    ranks_meet(rank);
    check_nccl(ncclCommSuspend(m.comm, NCCL_SUSPEND_MEM));
    check_nccl(ncclCommResume(m.comm));
    *m.input = 21;
    ranks_meet(rank);
    check_cuda(cudaGraphLaunch(replay, m.stream));
    member_wait(&m);
    check_equal(*m.output, 42);
    ranks_meet(rank);
    check_cuda(cudaGraphExecDestroy(replay));
    check_cuda(cudaGraphDestroy(graph));
    member_close(&m);
}
#endif

static void properties_describe_the_ranks_and_deny_the_device_api(rank_t *rank)
{
    member_t m = member_join(rank);
    ncclCommProperties_t properties;
    memset(&properties, 1, sizeof properties);
    check_result(ncclCommQueryProperties(m.comm, &properties), ncclInvalidUsage, "INITIALIZER");
    properties.magic = NCCL_API_MAGIC;
    properties.size = offsetof(ncclCommProperties_t, cftSupport); /* As an older header has it. */
    check_nccl(ncclCommQueryProperties(m.comm, &properties));
    check_equal(properties.rank, rank->index);
    check_equal(properties.nRanks, 4);
    check_equal(properties.nLsaTeams, 2);
    check(!properties.deviceApiSupport && !properties.multimemSupport && !properties.ginType);
    check(properties.cftSupport);

    uint64_t first = properties.commHash;
    ranks_broadcast(rank, 0, &first, sizeof first);
    check_equal(properties.commHash, first);
    member_close(&m);
}

static void check_output(const member_t *m, int32_t first, int32_t second)
{
    member_wait(m);
    check_equal(m->output[0], first);
    check_equal(m->output[1], second);
    m->output[0] = m->output[1] = 0;
}

static void a_send_waits_for_its_receive_through_a_suspension(rank_t *rank)
{
    member_t m = member_join(rank);
    for (int value = 1; value <= 2; value++) {
        *m.input = value;
        if (rank->index == 0)
            check_nccl(ncclSend(m.input, 1, ncclInt32, 1, m.comm, m.stream));
        check_nccl(ncclCommSuspend(m.comm, NCCL_SUSPEND_MEM));
        check_nccl(ncclCommResume(m.comm));
    }
    for (int value = 1; value <= 2 && rank->index == 1; value++) {
        check_nccl(ncclRecv(m.output, 1, ncclInt32, 0, m.comm, m.stream));
        member_wait(&m);
        check_equal(*m.output, value);
    }
    member_close(&m);
}

static void a_call_with_a_bad_config_fails_its_peers(rank_t *rank)
{
    member_t m = member_join(rank);
    const ncclCollConfig_t blank = {0};
    ncclResult_t result = ncclAllReduceConfig(m.input, m.output, 1, ncclInt32, ncclSum, m.comm,
                                              m.stream, rank->index == 0 ? &blank : NULL);
    member_wait(&m);
    if (rank->index == 0)
        check_result(result, ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    else
        check_result(result == ncclSuccess ? state_of(m.comm) : result, ncclInvalidUsage,
                     "refused");
    member_close(&m);
}

static void each_config_form_does_what_its_plain_one_does(rank_t *rank)
{
    member_t m = member_join(rank);
    /* As XLA fills it in. */
    ncclCollConfig_t config = {sizeof config, NCCL_API_MAGIC, NCCL_VERSION_CODE,
                               .algSelection = "^symk", .forceAlgSelection = 1};
#if TESTS_HAVE_CUDA
    if (rank->on_gpu)
        check_cuda(cudaEventCreateWithFlags(&config.launchCompletionEvent, cudaEventDisableTiming));
#endif
    const ncclDataType_t type = ncclInt32;
    bool is_root = rank->index == 1;
    int32_t *in = m.input;
    int32_t *out = m.output;
    in[0] = is_root ? 10 : 1;
    in[1] = is_root ? 20 : 2;
    check_nccl(ncclAllReduceConfig(in, out, 2, type, ncclSum, m.comm, m.stream, NULL));
    check_output(&m, 11, 22);
    check_nccl(ncclReduceConfig(in, out, 2, type, ncclMin, 1, m.comm, m.stream, &config));
    check_output(&m, is_root, 2 * is_root);
    check_nccl(ncclReduceScatterConfig(in, out, 1, type, ncclSum, m.comm, m.stream, &config));
    check_output(&m, is_root ? 22 : 11, 0);
    check_nccl(ncclAllGatherConfig(in, out, 1, type, m.comm, m.stream, &config));
    check_output(&m, 1, 10);
    check_nccl(ncclAlltoAllConfig(in, out, 1, type, m.comm, m.stream, &config));
    check_output(&m, is_root ? 2 : 1, is_root ? 20 : 10);
    check_nccl(ncclBroadcastConfig(in, out, 2, type, 1, m.comm, m.stream, &config));
    check_output(&m, 10, 20);
    check_nccl(ncclGatherConfig(in, out, 1, type, 1, m.comm, m.stream, &config));
    check_output(&m, is_root, 10 * is_root);
    check_nccl(ncclScatterConfig(in, out, 1, type, 1, m.comm, m.stream, &config));
    check_output(&m, is_root ? 20 : 10, 0);

    config.magic = 0;
    check_nccl(ncclGroupStart());
    check_result(ncclAllGatherConfig(in, out, 1, type, m.comm, m.stream, &config),
                 ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    check_result(ncclGroupEnd(), ncclInvalidArgument, "");
#if TESTS_HAVE_CUDA
    if (rank->on_gpu)
        check_cuda(cudaEventDestroy(config.launchCompletionEvent));
#endif
    member_close(&m);
}

static void what_is_not_served_says_so(rank_t *rank)
{
    (void)rank;
    ncclEncryptionConfig_t config = {sizeof config, NCCL_API_MAGIC, .psk = "key"};
    check_nccl(ncclSetEncryption(&config));
    config.mode = 1;
    check_result(ncclSetEncryption(&config), ncclInvalidUsage, "does not encrypt");

    ncclParamHandle_t handle = NULL;
    check_result(ncclParamBind(&handle, "NCCL_DEBUG"), ncclInvalidArgument, "registry");
    check_result(ncclParamGetU8(handle, &(uint8_t){0}), ncclInvalidArgument, "ncclParamGetU8");
    const char **keys;
    int count = -1;
    check_nccl(ncclParamGetAllParameterKeys(&keys, &count));
    check_equal(count, 0);
    check_result(ncclGetPeerDeviceLeInfo(NULL, 0, 0, NULL, NULL), ncclInvalidUsage, "device API");
}

const rank_test_t call_tests[] = {
    NCCL_TEST(a_communicator_grows_whichever_rank_made_the_id, 0, .ranks = 4),
    NCCL_TEST(a_revoked_communicator_grows_without_blocking, 0, .ranks = 3),
    NCCL_TEST(a_mistaken_growth_is_refused_and_spares_the_parent, 0),
    NCCL_TEST(suspending_releases_the_scratch_until_the_resume, 0),
    NCCL_TEST(a_window_on_any_rank_keeps_all_memory_through_a_suspension, 0),
#if TESTS_HAVE_CUDA
    NCCL_TEST(a_graph_replays_after_a_suspension, RANKS_ONLY_GPU),
#endif
    NCCL_TEST(properties_describe_the_ranks_and_deny_the_device_api, RANKS_FRESH, .ranks = 4,
              .environment = "CCOMM_RANKS_PER_NODE=2"),
    NCCL_TEST(a_send_waits_for_its_receive_through_a_suspension, 0),
    NCCL_TEST(a_call_with_a_bad_config_fails_its_peers, 0),
    NCCL_TEST(each_config_form_does_what_its_plain_one_does, 0),
    NCCL_TEST(what_is_not_served_says_so, 0, .ranks = 1),
    {0},
};
