#include "nccl/member.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

void check_result_at(ncclResult_t got, ncclResult_t wanted, const char *mention, const char *text,
                     const char *file, int line)
{
    if (got != wanted || !strstr(ncclGetLastError(NULL), mention))
        check_failed(file, line, "%s gave %d, not %d \"%s\"; the last error is: %s", text, got,
                     wanted, mention, ncclGetLastError(NULL));
}

member_t member_open(rank_t *rank)
{
    const size_t bytes = 2 * sizeof(int32_t) * MEMBER_WORDS;
    member_t member = {.rank = rank};
#if TESTS_HAVE_CUDA
    if (rank->on_gpu) {
        check_cuda(cudaSetDevice(0));
        check_cuda(cudaMallocHost((void **)&member.input, bytes));
        memset(member.input, 0, bytes);
        for (int i = 0; i < MEMBER_STREAMS; i++)
            check_cuda(cudaStreamCreateWithFlags(&member.streams[i], cudaStreamNonBlocking));
    }
#endif
    if (!rank->on_gpu)
        member.input = calloc(1, bytes);
    check(member.input);
    member.output = member.input + MEMBER_WORDS;
    member.stream = member.streams[0];
    ranks_meet(rank);
    return member;
}

ncclUniqueId shared_id(rank_t *rank)
{
    ncclUniqueId id = {{0}};
    if (rank->index == 0)
        check_nccl(ncclGetUniqueId(&id));
    ranks_broadcast(rank, 0, &id, sizeof id);
    return id;
}

member_t member_join(rank_t *rank)
{
    member_t member = member_open(rank);
    check_nccl(ncclCommInitRank(&member.comm, rank->size, shared_id(rank), rank->index));
    ranks_meet(rank);
    return member;
}

void member_wait(const member_t *member)
{
#if TESTS_HAVE_CUDA
    for (int i = 0; member->rank->on_gpu && i < MEMBER_STREAMS; i++)
        check_cuda(cudaStreamSynchronize(member->streams[i]));
#else
    (void)member;
#endif
}

void member_close(member_t *member)
{
    member_wait(member);
    ranks_meet(member->rank);
    check_nccl(ncclCommDestroy(member->comm));
#if TESTS_HAVE_CUDA
    if (member->rank->on_gpu) {
        for (int i = 0; i < MEMBER_STREAMS; i++)
            check_cuda(cudaStreamDestroy(member->streams[i]));
        check_cuda(cudaFreeHost(member->input));
    }
#endif
    if (!member->rank->on_gpu)
        free(member->input);
}

int32_t member_sum(const member_t *member, ncclComm_t comm, int32_t value)
{
    *member->input = value;
    *member->output = -1;
    check_nccl(
        ncclAllReduce(member->input, member->output, 1, ncclInt32, ncclSum, comm, member->stream));
    member_wait(member);
    return *member->output;
}

ncclConfig_t config_with(int blocking)
{
    return (ncclConfig_t){sizeof(ncclConfig_t),  0xcafebeef,
                          NCCL_VERSION_CODE,     blocking,
                          NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,
                          NCCL_CONFIG_UNDEF_INT};
}

ncclResult_t state_of(ncclComm_t comm)
{
    ncclResult_t state = ncclNumResults;
    check_nccl(ncclCommGetAsyncError(comm, &state));
    return state;
}

ncclResult_t settled_state_of(ncclComm_t comm)
{
    await(state_of(comm) != ncclInProgress);
    return state_of(comm);
}

void check_place(ncclComm_t comm, int rank, int size)
{
    int value = -1;
    check_nccl(ncclCommUserRank(comm, &value));
    check_equal(value, rank);
    check_nccl(ncclCommCount(comm, &value));
    check_equal(value, size);
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
