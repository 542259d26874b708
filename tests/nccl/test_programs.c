/*
 * Seeded random programs. Each is one list of operations on three communicators, of which every
 * rank makes its own in order, and puts runs of them into groups as it likes. No operation reads
 * another's output, so NCCL's documentation promises that it finishes.
 */
#include <string.h>

#include "nccl/member.h"

enum {
    COMMS = MEMBER_STREAMS,
    OPERATIONS = 40,
    ROOM = MEMBER_WORDS / OPERATIONS, /* Of each operation, in the input and in the output. */
    UNTOUCHED = -1,
};

typedef enum kind {
    ALL_REDUCE,
    REDUCE_SCATTER,
    REDUCE,
    ALL_GATHER,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    SCATTER,
    TRANSFER,
} kind_t;

/* Communicator 0 has all ranks, 1 has them in reverse, and 2 has all but the last. */
typedef struct operation {
    kind_t kind;
    int comm;
    int size;
    int root; /* Of a transfer, the sender. */
    int receiver;
    size_t count;
    ncclRedOp_t op;
    ncclDataType_t type;
} operation_t;

typedef struct program {
    member_t member;
    ncclComm_t comms[COMMS];
    operation_t operations[OPERATIONS];
    int32_t salt;
} program_t;

static uint32_t draw(uint64_t *seed, uint32_t bound)
{
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*seed >> 33) % bound;
}

/* This rank's number in a communicator, or its size if the rank is not in it. */
static int place_in(const program_t *program, int comm)
{
    const rank_t *rank = program->member.rank;
    return comm == 1 ? rank->size - 1 - rank->index : rank->index;
}

static int size_of(const program_t *program, int comm)
{
    return program->member.rank->size - (comm == 2);
}

static void open_comms(program_t *program)
{
    member_t *member = &program->member;
    check_nccl(ncclCommInitRank(&program->comms[0], member->rank->size, shared_id(member->rank),
                                member->rank->index));
    for (int comm = 1; comm < COMMS; comm++) {
        int place = place_in(program, comm);
        check_nccl(ncclCommSplit(program->comms[0],
                                 place < size_of(program, comm) ? 0 : NCCL_SPLIT_NOCOLOR, place,
                                 &program->comms[comm], NULL));
    }
    ranks_meet(member->rank);
}

static int32_t input_of(const program_t *program, int operation, int place, size_t index)
{
    return (int32_t)(((uint32_t)program->salt + (uint32_t)operation * 7919 + (uint32_t)index) *
                     (uint32_t)(2 * place + 3) % 1000003);
}

static void generate(program_t *program, uint64_t seed, int comms)
{
    program->salt = (int32_t)draw(&seed, 1000000);
    for (int i = 0; i < OPERATIONS; i++) {
        operation_t *operation = &program->operations[i];
        uint32_t kind = draw(&seed, 2 * TRANSFER);
        operation->kind = kind < TRANSFER ? (kind_t)kind : TRANSFER;
        operation->comm = (int)draw(&seed, (uint32_t)comms);
        int size = operation->size = size_of(program, operation->comm);
        operation->root = (int)draw(&seed, (uint32_t)size);
        operation->receiver = (operation->root + 1 + (int)draw(&seed, (uint32_t)size - 1)) % size;
        operation->count = draw(&seed, ROOM / (kind < TRANSFER ? (uint32_t)size : 1) - 2);
        operation->count >>= draw(&seed, 2) * draw(&seed, 15);
        operation->op = draw(&seed, 2) ? ncclSum : ncclMax;
        operation->type = ncclInt32;
        for (size_t at = 0; at < ROOM; at++) {
            program->member.input[(size_t)i * ROOM + at] =
                input_of(program, i, place_in(program, operation->comm), at);
            program->member.output[(size_t)i * ROOM + at] = UNTOUCHED;
        }
    }
}

static ncclResult_t call(const program_t *program, int index, operation_t it)
{
    const member_t *member = &program->member;
    const int32_t *in = member->input + (size_t)index * ROOM;
    int32_t *out = member->output + (size_t)index * ROOM;
    ncclComm_t comm = program->comms[it.comm];
    cudaStream_t stream = member->streams[it.comm];
    int place = place_in(program, it.comm);
    if (!comm)
        return ncclSuccess;
    switch (it.kind) {
    case ALL_REDUCE:
        return ncclAllReduce(in, out, it.count, it.type, it.op, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(in, out, it.count, it.type, it.op, comm, stream);
    case REDUCE:
        return ncclReduce(in, out, it.count, it.type, it.op, it.root, comm, stream);
    case ALL_GATHER:
        return ncclAllGather(in, out, it.count, it.type, comm, stream);
    case ALL_TO_ALL:
        return ncclAlltoAll(in, out, it.count, it.type, comm, stream);
    case BROADCAST:
        return ncclBroadcast(in, out, it.count, it.type, it.root, comm, stream);
    case GATHER:
        return ncclGather(in, out, it.count, it.type, it.root, comm, stream);
    case SCATTER:
        return ncclScatter(in, out, it.count, it.type, it.root, comm, stream);
    case TRANSFER:
        break;
    }
    if (place == it.root)
        return ncclSend(in, it.count, it.type, it.receiver, comm, stream);
    return place == it.receiver ? ncclRecv(out, it.count, it.type, it.root, comm, stream)
                                : ncclSuccess;
}

/* How many elements this rank receives. */
static size_t output_count(const program_t *program, operation_t it)
{
    int place = place_in(program, it.comm);
    bool is_root_alone = it.kind == REDUCE || it.kind == GATHER;
    if (place >= it.size || (is_root_alone && place != it.root) ||
        (it.kind == TRANSFER && place != it.receiver))
        return 0;
    bool has_parts = it.kind == ALL_GATHER || it.kind == ALL_TO_ALL || it.kind == GATHER;
    return it.count * (has_parts ? (size_t)it.size : 1);
}

static int32_t model(const program_t *program, int index, size_t at)
{
    operation_t it = program->operations[index];
    if (at >= output_count(program, it))
        return UNTOUCHED;
    bool has_parts = it.kind == REDUCE_SCATTER || it.kind == ALL_TO_ALL || it.kind == SCATTER;
    size_t source = at % it.count + (has_parts ? (size_t)place_in(program, it.comm) * it.count : 0);
    if (it.kind == ALL_GATHER || it.kind == ALL_TO_ALL || it.kind == GATHER)
        return input_of(program, index, (int)(at / it.count), source);
    if (it.kind > REDUCE)
        return input_of(program, index, it.root, source);
    int32_t result = 0;
    for (int place = 0; place < it.size; place++) {
        int32_t value = input_of(program, index, place, source);
        result = it.op == ncclSum ? result + value : value > result ? value : result;
    }
    return result;
}

static void check_output(const program_t *program, int index)
{
    size_t end = output_count(program, program->operations[index]) + 1;
    for (size_t at = 0; at < end; at++)
        check_equal(program->member.output[(size_t)index * ROOM + at], model(program, index, at));
}

/* Makes the calls from `first` to `end`, as a group if there are several. */
static ncclResult_t call_run(const program_t *program, const operation_t *operations, int first,
                             int end)
{
    check(first >= 0 && first < end && end <= OPERATIONS);
    if (end - first == 1)
        return call(program, first, operations[first]);
    check_nccl(ncclGroupStart());
    for (int i = first; i < end; i++)
        call(program, i, operations[i]); /* The group's end repeats an error. */
    return ncclGroupEnd();
}

static int end_of_run(int first, uint64_t *own_seed)
{
    int end = first + 1 + (int)(draw(own_seed, 2) * draw(own_seed, 12));
    return end < OPERATIONS ? end : OPERATIONS;
}

static void call_all(const program_t *program, uint64_t seed)
{
    uint64_t own_seed = seed * 31 + (uint64_t)program->member.rank->index;
    for (int first = 0, end; first < OPERATIONS; first = end) {
        end = end_of_run(first, &own_seed);
        check_nccl(call_run(program, program->operations, first, end));
    }
}

static ncclResult_t first_error(const program_t *program)
{
    member_wait(&program->member);
    ncclResult_t result = ncclSuccess;
    for (int comm = 0; comm < COMMS && result == ncclSuccess; comm++)
        result = program->comms[comm] ? state_of(program->comms[comm]) : ncclSuccess;
    return result;
}

static void check_all(const program_t *program)
{
    check_nccl(first_error(program));
    for (int i = 0; i < OPERATIONS; i++)
        check_output(program, i);
}

static void close_program(program_t *program)
{
    ranks_meet(program->member.rank);
    for (int comm = 0; comm < COMMS; comm++)
        check_nccl(ncclCommDestroy(program->comms[comm]));
    member_close(&program->member);
}

static void valid_programs_finish_with_the_models_values(rank_t *rank)
{
    program_t program = {.member = member_open(rank)};
    open_comms(&program);
    for (uint64_t seed = rank->seed; seed < rank->seed + rank_rounds(rank, 8); seed++) {
        check_note("program %llu", (unsigned long long)seed);
        generate(&program, seed, COMMS);
        call_all(&program, seed);
        check_all(&program);
    }
    close_program(&program);
}

#if TESTS_HAVE_CUDA
/* Makes the other communicators' streams wait for the first one's, or the reverse. */
static void branch(const member_t *member, cudaEvent_t event, bool joins)
{
    for (int i = 1; i < COMMS; i++) {
        check_cuda(cudaEventRecord(event, member->streams[joins ? i : 0]));
        check_cuda(cudaStreamWaitEvent(member->streams[joins ? 0 : i], event, 0));
    }
}

static void valid_programs_replay_from_graphs(rank_t *rank)
{
    program_t program = {.member = member_open(rank)};
    cudaStream_t stream = program.member.stream;
    cudaEvent_t event;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    open_comms(&program);
    for (uint64_t seed = rank->seed; seed < rank->seed + 4; seed++) {
        cudaGraph_t graph;
        cudaGraphExec_t instance;
        int comms = seed % 2 ? 1 : COMMS;
        generate(&program, seed, comms);
        ranks_meet(rank);
        check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        branch(&program.member, event, false);
        call_all(&program, seed);
        branch(&program.member, event, true);
        check_cuda(cudaStreamEndCapture(stream, &graph));
        check_cuda(cudaGraphInstantiateWithFlags(&instance, graph, 0));
        check_cuda(cudaGraphUpload(instance, stream));
        member_wait(&program.member);
        ranks_meet(rank);
        for (int replay = 0; replay < 2; replay++) {
            generate(&program, seed, comms);
            /* The last rank makes the same calls eagerly once. */
            if (replay == 1 && rank->index == rank->size - 1)
                call_all(&program, seed);
            else
                check_cuda(cudaGraphLaunch(instance, stream));
            check_all(&program);
        }
        ranks_meet(rank);
        check_cuda(cudaGraphExecDestroy(instance));
        check_cuda(cudaGraphDestroy(graph));
    }
    check_cuda(cudaEventDestroy(event));
    close_program(&program);
}
#endif

/* Changes one thing that the operation has. */
static operation_t altered(operation_t it, uint64_t *seed)
{
    uint32_t how = draw(seed, 5);
    bool has_root = it.kind == REDUCE || (it.kind >= BROADCAST && it.kind != TRANSFER);
    if (how == 0 && it.kind <= REDUCE)
        it.op = ncclMin;
    else if (how == 1 && it.kind <= REDUCE)
        it.type = ncclFloat32;
    else if (how <= 2 && has_root)
        it.root = (it.root + 1) % it.size;
    else if (how == 3 && it.kind != TRANSFER)
        it.kind = (kind_t)((it.kind + 1) % TRANSFER);
    else
        it.count = it.count > 1 && draw(seed, 2) ? it.count / 2 : it.count + 1;
    return it;
}

/* Gives the first error. Until then, whatever ends well must have the model's values. */
static ncclResult_t run_with_disagreement(program_t *program, uint64_t seed)
{
    uint64_t own_seed = seed * 31 + (uint64_t)program->member.rank->index;
    operation_t own[OPERATIONS];
    memcpy(own, program->operations, sizeof own);
    int planted = (int)draw(&seed, OPERATIONS);
    bool is_odd = place_in(program, own[planted].comm) ==
                  (own[planted].kind == TRANSFER ? own[planted].receiver
                                                 : (int)draw(&seed, (uint32_t)own[planted].size));
    if (is_odd)
        own[planted] = altered(own[planted], &seed);
    ncclResult_t result = ncclSuccess;
    for (int first = 0, end; first < OPERATIONS && result == ncclSuccess; first = end) {
        end = end_of_run(first, &own_seed);
        result = call_run(program, own, first, end);
        result = result == ncclSuccess ? first_error(program) : result;
        for (int i = first; i < end && result == ncclSuccess; i++)
            if (!is_odd || i != planted)
                check_output(program, i);
            else if (own[i].kind != TRANSFER && own[i].kind != BROADCAST && own[i].kind != SCATTER)
                check_equal(output_count(program, own[i]), 0);
            else
                check(own[i].kind != TRANSFER &&
                      (own[i].count == 0 || own[i].root == place_in(program, own[i].comm)));
    }
    /* A rank that only sent hears in its next call. The last reaches the ranks outside, too. */
    operation_t last = {ALL_REDUCE, .count = 1, .op = ncclSum, .type = ncclInt32};
    for (last.comm = COMMS - 1; last.comm >= 0 && result == ncclSuccess; last.comm--) {
        result = call(program, 0, last);
        result = result == ncclSuccess ? first_error(program) : result;
    }
    return result;
}

static void a_planted_disagreement_ends_in_an_error_on_every_rank(rank_t *rank)
{
    program_t program = {.member = member_open(rank)};
    for (uint64_t seed = rank->seed; seed < rank->seed + rank_rounds(rank, 6); seed++) {
        check_note("program %llu", (unsigned long long)seed);
        open_comms(&program);
        generate(&program, seed, COMMS);
        check(run_with_disagreement(&program, seed) != ncclSuccess);
        for (int comm = 0; comm < COMMS; comm++)
            check_nccl(ncclCommAbort(program.comms[comm]));
        member_wait(&program.member);
        ranks_meet(rank);
    }
    member_close(&program.member);
}

/* Messages outgrow these pipes, and the kernels of all communicators fit one GPU together. */
#define SMALL "CCOMM_COLL_SCRATCH=1M CCOMM_COLL_BLOCKS=4"

const rank_test_t program_tests[] = {
    NCCL_TEST(valid_programs_finish_with_the_models_values, 0, .ranks = 3, .environment = SMALL),
    {"valid_programs_finish_across_nodes", valid_programs_finish_with_the_models_values, 4,
     RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_CPU,
     .environment = SMALL " CCOMM_RANKS_PER_NODE=2"},
#if TESTS_HAVE_CUDA
    NCCL_TEST(valid_programs_replay_from_graphs, RANKS_ONLY_GPU, .ranks = 3, .environment = SMALL),
#endif
    NCCL_TEST(a_planted_disagreement_ends_in_an_error_on_every_rank, 0, .ranks = 3,
              .environment = SMALL),
    {"a_planted_disagreement_ends_in_an_error_across_nodes",
     a_planted_disagreement_ends_in_an_error_on_every_rank, 4,
     RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_CPU,
     .environment = SMALL " CCOMM_RANKS_PER_NODE=2"},
    {0},
};
