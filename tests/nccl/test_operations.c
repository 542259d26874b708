/* That each call reaches the right collective. The collectives' own tests cover the algorithms. */
#include <string.h>

#include "nccl/device_api.h"
#include "nccl/member.h"

enum {
    RANKS = 3,
    COUNT = 101,
    ROOT = 1,
};

static int32_t word(int rank, int index)
{
    return (rank + 1) * 1000 + index;
}

static int32_t total(int index)
{
    return 6000 + RANKS * index;
}

/* After the call, the output's first `words` are as the expression of `i` says, and no more. */
#define check_output(call, words, expected)                          \
    do {                                                             \
        memset(m.output, 0, (RANKS * COUNT + 1) * sizeof *m.output); \
        check_nccl(call);                                            \
        member_wait(&m);                                             \
        for (int i = 0; i <= RANKS * COUNT; i++)                     \
            check_equal(m.output[i], i < (words) ? (expected) : 0);  \
    } while (0)

static member_t join_with_input(rank_t *rank)
{
    member_t member = member_join(rank);
    for (int i = 0; i < RANKS * COUNT; i++)
        member.input[i] = word(rank->index, i);
    return member;
}

static void every_collective_moves_its_parts(rank_t *rank)
{
    member_t m = join_with_input(rank);
    int me = rank->index;
    const int32_t *in = m.input;
    int32_t *out = m.output;
    int32_t *roots_out = me == ROOT ? out : NULL;
    const int32_t *roots_in = me == ROOT ? in : NULL;
    check_output(ncclAllReduce(in, out, COUNT, ncclInt32, ncclSum, m.comm, m.stream), COUNT,
                 total(i));
    check_output(ncclReduceScatter(in, out, COUNT, ncclInt32, ncclSum, m.comm, m.stream), COUNT,
                 total(me * COUNT + i));
    check_output(ncclReduce(in, roots_out, COUNT, ncclInt32, ncclSum, ROOT, m.comm, m.stream),
                 me == ROOT ? COUNT : 0, total(i));
    check_output(ncclAllGather(in, out, COUNT, ncclInt32, m.comm, m.stream), RANKS * COUNT,
                 word(i / COUNT, i % COUNT));
    check_output(ncclAlltoAll(in, out, COUNT, ncclInt32, m.comm, m.stream), RANKS * COUNT,
                 word(i / COUNT, me * COUNT + i % COUNT));
    check_output(ncclBroadcast(roots_in, out, COUNT, ncclInt32, ROOT, m.comm, m.stream), COUNT,
                 word(ROOT, i));
    check_output(ncclGather(in, roots_out, COUNT, ncclInt32, ROOT, m.comm, m.stream),
                 me == ROOT ? RANKS * COUNT : 0, word(i / COUNT, i % COUNT));
    check_output(ncclScatter(roots_in, out, COUNT, ncclInt32, ROOT, m.comm, m.stream), COUNT,
                 word(ROOT, me * COUNT + i));
    check_output(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclSum, m.comm, m.stream), 0, word(0, i));
    check_output(ncclBcast(me == ROOT ? m.input : out, COUNT, ncclInt32, ROOT, m.comm, m.stream),
                 me == ROOT ? 0 : COUNT, word(ROOT, i));
    if (me == 0)
        check_nccl(ncclSend(in, COUNT, ncclInt32, 2, m.comm, m.stream));
    if (me == 2)
        check_output(ncclRecv(out, COUNT, ncclInt32, 0, m.comm, m.stream), COUNT, word(0, i));
    member_close(&m);
}

static void every_collective_crosses_nodes(rank_t *rank)
{
    every_collective_moves_its_parts(rank);
}

/* Each pair of inputs gives bits that no other type or operator would. */
static void every_type_and_operator_keeps_its_meaning(rank_t *rank)
{
    static const struct {
        ncclDataType_t type;
        ncclRedOp_t op;
        uint64_t inputs[2];
        uint64_t output;
    } cases[] = {
        {ncclInt8, ncclMax, {0xff, 2}, 2},
        {ncclUint8, ncclMax, {0xff, 2}, 0xff},
        {ncclInt32, ncclMin, {0xfffffffe, 0xffffffff}, 0xfffffffe},
        {ncclInt32, ncclMin, {0xfffffffe, 2}, 0xfffffffe},
        {ncclUint32, ncclMin, {0xfffffffe, 0x2000000}, 0x2000000},
        {ncclInt64, ncclAvg, {-9ULL, 3}, -3ULL},
        {ncclUint64, ncclAvg, {-9ULL, 3}, -6ULL / 2},
        {ncclFloat16, ncclSum, {0x3c00, 0x4000}, 0x4200},
        {ncclBfloat16, ncclSum, {0x3f80, 0x4000}, 0x4040},
        {ncclFloat32, ncclProd, {0x40000000, 0x40400000}, 0x40c00000},
        {ncclFloat64, ncclProd, {0x4000ULL << 48, 0x4008ULL << 48}, 0x4018ULL << 48},
        {ncclFloat8e4m3, ncclSum, {0x38, 0x40}, 0x44},
        {ncclFloat8e5m2, ncclSum, {0x3c, 0x40}, 0x42},
    };
    member_t m = member_join(rank);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        uint64_t output = 0;
        memcpy(m.input, &cases[i].inputs[rank->index], sizeof output);
        memset(m.output, 0, sizeof output);
        check_nccl(
            ncclAllReduce(m.input, m.output, 1, cases[i].type, cases[i].op, m.comm, m.stream));
        member_wait(&m);
        memcpy(&output, m.output, sizeof output);
        check_equal(output, cases[i].output);
    }
    member_close(&m);
}

static void a_premultiplied_sum_reads_its_scalar_when_nccl_would(rank_t *rank)
{
    member_t m = member_join(rank);
    int32_t *scalar = &m.input[1];
    ncclRedOp_t at_creation, at_run;
    *m.input = 10;
    *scalar = rank->index + 1;
    check_nccl(
        ncclRedOpCreatePreMulSum(&at_creation, scalar, ncclInt32, ncclScalarHostImmediate, m.comm));
    check_nccl(ncclRedOpCreatePreMulSum(&at_run, scalar, ncclInt32, ncclScalarDevice, m.comm));
    check_result(ncclAllReduce(m.input, m.output, 1, ncclFloat32, at_run, m.comm, m.stream),
                 ncclInvalidArgument, "another type");

    check_nccl(ncclGroupStart());
    check_nccl(ncclAllReduce(m.input, m.output, 1, ncclInt32, at_creation, m.comm, m.stream));
    check_nccl(ncclAllReduce(m.input, m.output + 1, 1, ncclInt32, at_run, m.comm, m.stream));
    check_nccl(ncclRedOpDestroy(at_creation, m.comm));
    *scalar = 5;
    check_nccl(ncclGroupEnd());
    member_wait(&m);
    check_equal(m.output[0], 30);
    check_equal(m.output[1], 100);

    check_result(ncclAllReduce(m.input, m.output, 1, ncclInt32, at_creation, m.comm, m.stream),
                 ncclInvalidArgument, "was destroyed");
    check_result(ncclRedOpDestroy(at_creation, m.comm), ncclInvalidArgument, "was destroyed");
    check_result(ncclRedOpDestroy(ncclSum, m.comm), ncclInvalidArgument, "not created");
    check_result(ncclRedOpCreatePreMulSum(&at_run, NULL, ncclInt32, ncclScalarDevice, m.comm),
                 ncclInvalidArgument, "`scalar` is null");
    member_close(&m);
}

static void a_bad_argument_is_named_and_costs_nothing(rank_t *rank)
{
    member_t m = member_join(rank);
    const ncclResult_t bad = ncclInvalidArgument;
    check_result(ncclAllGather(m.input, m.output, 1, ncclInt8, NULL, m.stream), bad,
                 "ncclAllGather: the communicator is null");
    check_result(ncclAllGather(m.input, m.output, 1, ncclInt8, (ncclComm_t)&m, m.stream), bad,
                 "not from this library");
    check_result(ncclAllGather(m.input, m.output, 1, ncclNumTypes, m.comm, m.stream), bad,
                 "12 is not an ncclDataType_t");
    check_result(ncclAllGather(m.input, NULL, 1, ncclInt8, m.comm, m.stream), bad, "is null");
    check_result(ncclAllGather(m.input, m.output, SIZE_MAX, ncclInt64, m.comm, m.stream), bad,
                 "larger than any memory");
    check_result(ncclBcast(m.input, 1, ncclInt8, 2, m.comm, m.stream), bad, "the root is 2");
    check_result(ncclSend(m.input, 1, ncclInt8, -1, m.comm, m.stream), bad, "the peer is -1");
    check_result(ncclSend(m.input, SIZE_MAX, ncclInt64, 0, m.comm, m.stream), bad, "larger");
    check_result(ncclRecv(NULL, 1, ncclInt8, rank->peer, m.comm, m.stream), bad, "is null");
    check_result(ncclSend(m.input, 1, ncclInt8, rank->index, m.comm, m.stream), ncclInvalidUsage,
                 "same group");
    check_result(ncclCommCount(m.comm, NULL), bad, "null");
    check_result(ncclGetVersion(NULL), bad, "null");
    check_equal(state_of(m.comm), ncclSuccess);
    check_equal(member_sum(&m, m.comm, 4), 8);
    member_close(&m);
}

static void the_device_api_is_refused(rank_t *rank)
{
    member_t m = member_join(rank);
    check_result(ncclDevCommCreate(m.comm, m.input, m.output), ncclInvalidUsage,
                 "ncclDevCommCreate: ccomm does not serve NCCL's device API");
    check_equal(ncclTeamLsa(m.comm).size, 0);
    check(strstr(ncclGetLastError(m.comm), "ncclTeamLsa: ccomm does not serve"));
    check(ncclLLA2ACalcSlots(1, 1) == -1);
    check_equal(state_of(m.comm), ncclSuccess);
    member_close(&m);
}

const rank_test_t operation_tests[] = {
    NCCL_TEST(every_collective_moves_its_parts, 0, .ranks = RANKS),
    NCCL_TEST(every_collective_crosses_nodes, RANKS_FRESH, .ranks = RANKS,
              .environment = "CCOMM_RANKS_PER_NODE=2"),
    NCCL_TEST(every_type_and_operator_keeps_its_meaning, 0),
    NCCL_TEST(a_premultiplied_sum_reads_its_scalar_when_nccl_would, 0),
    NCCL_TEST(a_bad_argument_is_named_and_costs_nothing, 0),
    NCCL_TEST(the_device_api_is_refused, 0, .ranks = 1),
    {0},
};
