/* One rank of a test, with nothing of ccomm but NCCL's API. */
#ifndef TESTS_NCCL_MEMBER_H
#define TESTS_NCCL_MEMBER_H

#include "nccl/types.h"

#include "nccl/functions.h"
#include "support/gpu.h"
#include "support/ranks.h"

#define NCCL_TEST(function, ...) {RANK_TEST(function), .flags = RANKS_NO_CONTEXT | __VA_ARGS__}

/* The call gives `result`, and if that is an error, ncclGetLastError() contains `mention`. */
#define check_result(call, result, mention) \
    check_result_at(call, result, mention, #call, __FILE__, __LINE__)
#define check_nccl(call) check_result(call, ncclSuccess, "")

void check_result_at(ncclResult_t got, ncclResult_t wanted, const char *mention, const char *text,
                     const char *file, int line);

enum {
    MEMBER_WORDS = 1 << 20,
    MEMBER_STREAMS = 3,
};

/* Its buffers are pinned on a GPU, so the test reads and writes them in place. */
typedef struct member {
    rank_t *rank;
    ncclComm_t comm;
    cudaStream_t stream; /* The first of `streams`. */
    cudaStream_t streams[MEMBER_STREAMS];
    int32_t *input;
    int32_t *output;
} member_t;

/* All ranks call these together. A member from member_open() has no communicator yet. */
member_t member_open(rank_t *rank);
member_t member_join(rank_t *rank);
void member_close(member_t *member);
ncclUniqueId shared_id(rank_t *rank);

/* Waits for all its streams. */
void member_wait(const member_t *member);

/* Sums each rank's `value` over a communicator. */
int32_t member_sum(const member_t *member, ncclComm_t comm, int32_t value);

ncclConfig_t config_with(int blocking);
ncclResult_t state_of(ncclComm_t comm);

/* Polls until the state is no longer ncclInProgress. */
ncclResult_t settled_state_of(ncclComm_t comm);

void check_place(ncclComm_t comm, int rank, int size);
double seconds_now(void);

extern const rank_test_t operation_tests[], group_tests[], creation_tests[], failure_tests[],
    memory_tests[], program_tests[], gpu_tests[];

#endif
