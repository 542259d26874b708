#include <sys/mman.h>

#include "nccl/member.h"
#include "support/mappings.h"

static void allocations_are_freed_once(rank_t *rank)
{
    (void)rank;
    void *address = &address;
    check_nccl(ncclMemAlloc(&address, 0));
    check(!address);
    check_nccl(ncclMemFree(NULL));
    check_result(ncclMemAlloc(NULL, 1), ncclInvalidArgument, "null");
    check(ncclMemAlloc(&address, (size_t)1 << 60) != ncclSuccess && !address);
    check_nccl(ncclMemAlloc(&address, 100));
    check_equal((uintptr_t)address % 4096, 0);
    check_result(ncclMemFree((char *)address + 1), ncclInvalidArgument, "not from ncclMemAlloc");
    check_nccl(ncclMemFree(address));
    check_result(ncclMemFree(address), ncclInvalidArgument, "already free");
}

static void one_rank_registers_alone(rank_t *rank)
{
    member_t m = member_join(rank);
    void *handle = NULL;
    if (rank->index == 0) {
        check_nccl(ncclCommRegister(m.comm, m.input, 64, &handle));
        check_nccl(ncclCommRegister(m.comm, m.output, 64, &handle));
        check_result(ncclCommRegister(m.comm, NULL, 64, &handle), ncclInvalidArgument, "null");
        check_result(ncclCommWindowDeregister(m.comm, handle), ncclInvalidArgument, "window");
    }
    check_equal(member_sum(&m, m.comm, 1), 2);
    check_nccl(ncclCommDeregister(m.comm, handle));
    if (handle)
        check_result(ncclCommDeregister(m.comm, handle), ncclInvalidArgument, "not registered");
    member_close(&m);
}

static void check_sum_through(const member_t *m, void *buffer, int32_t base)
{
    for (int i = 0; i < MEMBER_WORDS; i++)
        m->input[i] = base + i;
    check_nccl(
        ncclAllReduce(m->input, buffer, MEMBER_WORDS, ncclInt32, ncclSum, m->comm, m->stream));
#if TESTS_HAVE_CUDA
    if (m->rank->on_gpu)
        check_cuda(cudaMemcpyAsync(m->output, buffer, sizeof(int32_t) * MEMBER_WORDS,
                                   cudaMemcpyDefault, m->stream));
#endif
    member_wait(m);
    const int32_t *output = m->rank->on_gpu ? m->output : buffer;
    for (int i = 0; i < MEMBER_WORDS; i++)
        check_equal(output[i], 2 * (base + i));
    ranks_meet(m->rank);
}

/* The second allocation tends to get the first one's address. */
static void a_window_serves_until_it_is_deregistered(rank_t *rank)
{
    const size_t bytes = sizeof(int32_t) * MEMBER_WORDS;
    member_t m = member_join(rank);
    void *buffer;
    ncclWindow_t window;
    check_nccl(ncclMemAlloc(&buffer, bytes));
    check_result(ncclCommWindowRegister(m.comm, buffer, bytes, &window, 16), ncclInvalidArgument,
                 "flags");
    window = (ncclWindow_t)&window;
    check_nccl(ncclCommWindowRegister(m.comm, buffer, 0, &window, 0));
    check(!window);
    check_nccl(ncclCommWindowRegister(m.comm, buffer, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    ranks_meet(rank);
    check_sum_through(&m, buffer, 1);
    check_nccl(ncclCommWindowDeregister(m.comm, window));
    check_result(ncclCommWindowDeregister(m.comm, window), ncclInvalidArgument, "not registered");
    check_nccl(ncclMemFree(buffer));
    check_nccl(ncclMemAlloc(&buffer, bytes));
    ranks_meet(rank);
    check_sum_through(&m, buffer, 2);
    check_nccl(ncclMemFree(buffer));
    member_close(&m);
}

/* Closes so many regions that the addresses of those before them leave the quarantine. */
static void release_addresses(void)
{
    void *last[2];
    for (int i = 0; i < CCOMM_QUARANTINED_REGIONS; i += 2) {
        for (int j = 0; j < 2; j++)
            check_nccl(ncclMemAlloc(&last[j], 1));
        for (int j = 0; j < 2; j++)
            check_nccl(ncclMemFree(last[j]));
    }
}

/* A CPU rank can ask for the very address of the freed buffer. */
static void check_freed_memory_is_not_written(rank_t *rank, bool is_window)
{
    const size_t bytes = sizeof(int32_t) * MEMBER_WORDS;
    member_t m = member_join(rank);
    void *buffer;
    ncclWindow_t window = NULL;
    void *handle = NULL;
    check_nccl(ncclMemAlloc(&buffer, bytes));
    check_nccl(is_window
                   ? ncclCommWindowRegister(m.comm, buffer, bytes, &window, NCCL_WIN_COLL_SYMMETRIC)
                   : ncclCommRegister(m.comm, buffer, bytes, &handle));
    ranks_meet(rank);
    check_sum_through(&m, buffer, 1);
    check_nccl(ncclMemFree(buffer));
    ranks_meet(rank);
    if (!rank->on_gpu && (rank->index == 0 || rank->own_process))
        release_addresses();
    ranks_meet(rank);
    if (rank->on_gpu)
        check_nccl(ncclMemAlloc(&buffer, bytes));
    else
        buffer = mmap(buffer, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(buffer != MAP_FAILED);
    ranks_meet(rank);
    check_sum_through(&m, buffer, 2);
    check_nccl(ncclCommWindowDeregister(m.comm, window));
    check_nccl(ncclCommDeregister(m.comm, handle));
    check(rank->on_gpu ? ncclMemFree(buffer) == ncclSuccess : munmap(buffer, bytes) == 0);
    member_close(&m);
}

static void a_window_whose_memory_is_freed_is_not_written(rank_t *rank)
{
    check_freed_memory_is_not_written(rank, true);
}

static void a_registered_buffer_whose_memory_is_freed_is_not_written(rank_t *rank)
{
    check_freed_memory_is_not_written(rank, false);
}

enum {
    GATHERED_WORDS = 77 << 10, /* Of each rank. No other mapping has the size of the buffer. */
    LEAST_SCRATCH_BYTES = 2 << 20,
};

static int is_scratch_with(const char *start, size_t bytes, const void *word)
{
    return bytes >= LEAST_SCRATCH_BYTES && memmem(start, bytes, word, sizeof(int32_t));
}

/* Gathers a word that no earlier call has used, and says whether it has turned up in a scratch. */
static bool passes_through_scratch(const member_t *m, int32_t *buffer, int32_t word)
{
    int32_t *own = buffer + m->rank->index * GATHERED_WORDS;
    for (int i = 0; i < GATHERED_WORDS; i++)
        own[i] = word;
    check_nccl(ncclAllGather(own, buffer, GATHERED_WORDS, ncclInt32, m->comm, m->stream));
    for (int i = 0; i < 2 * GATHERED_WORDS; i++)
        check_equal(buffer[i], word);
    ranks_meet(m->rank);
    bool passes = sum_over_shared_mappings(is_scratch_with, &word) != 0;
    ranks_meet(m->rank);
    return passes;
}

static void a_registered_buffer_bypasses_the_scratch_and_is_returned(rank_t *rank)
{
    const size_t bytes = 2 * sizeof(int32_t) * GATHERED_WORDS;
    member_t m = member_join(rank);
    int32_t *buffer;
    void *handle;
    check_nccl(ncclMemAlloc((void **)&buffer, bytes));
    check(passes_through_scratch(&m, buffer, 0x1badb001));
    for (int round = 0; round < 2; round++) {
        check_nccl(ncclCommRegister(m.comm, buffer, bytes, &handle));
        check(!passes_through_scratch(&m, buffer, 0x2badb001 + round));
        check_nccl(ncclCommDeregister(m.comm, handle));
        check(passes_through_scratch(&m, buffer, 0x3badb001 + round));
    }
    check_nccl(ncclMemFree(buffer));
    while (count_shared_mappings(bytes) != 0)
        sleep_us(1000);
    member_close(&m);
}

static void buffers_past_the_collectives_limit_still_work(rank_t *rank)
{
    const size_t bytes = sizeof(int32_t) * MEMBER_WORDS;
    member_t m = member_join(rank);
    char *buffer;
    void *handle;
    check_nccl(ncclMemAlloc((void **)&buffer, bytes + 200 * 4096));
    for (int i = 0; i < 200; i++)
        check_nccl(ncclCommRegister(m.comm, buffer + i * 4096, bytes, &handle));
    ranks_meet(rank);
    check_sum_through(&m, buffer, 3);
    check_sum_through(&m, buffer + 199 * 4096, 4);
    check_nccl(ncclCommDeregister(m.comm, handle));
    member_close(&m);
    check_nccl(ncclMemFree(buffer));
}

static void a_malformed_setting_fails_a_registration(rank_t *rank)
{
    member_t m = member_join(rank);
    check_result(ncclCommRegister(m.comm, m.input, 64, &(void *){NULL}), ncclInvalidArgument,
                 "NCCL_LOCAL_REGISTER");
    member_close(&m);
}

static void windows_past_the_collectives_limit_still_work(rank_t *rank)
{
    const size_t bytes = sizeof(int32_t) * MEMBER_WORDS;
    member_t m = member_join(rank);
    char *buffer;
    ncclWindow_t windows[70];
    check_nccl(ncclMemAlloc((void **)&buffer, bytes + 70 * 4096));
    check_nccl(ncclGroupStart());
    for (int i = 0; i < 70; i++)
        check_nccl(ncclCommWindowRegister(m.comm, buffer + i * 4096, bytes, &windows[i], 0));
    check_nccl(ncclGroupEnd());
    ranks_meet(rank);
    check_sum_through(&m, buffer + 69 * 4096, 3);
    check_nccl(ncclCommWindowDeregister(m.comm, windows[69]));
    member_close(&m);
    check_nccl(ncclMemFree(buffer));
}

const rank_test_t memory_tests[] = {
    NCCL_TEST(allocations_are_freed_once, 0, .ranks = 1),
    NCCL_TEST(one_rank_registers_alone, 0),
    NCCL_TEST(a_window_serves_until_it_is_deregistered, 0),
    NCCL_TEST(a_window_whose_memory_is_freed_is_not_written, 0),
    NCCL_TEST(windows_past_the_collectives_limit_still_work, 0),
    {"one_rank_registers_alone_across_nodes", one_rank_registers_alone, 2, RANKS_NO_CONTEXT,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    NCCL_TEST(a_registered_buffer_bypasses_the_scratch_and_is_returned, RANKS_ONLY_CPU,
              .environment = "CCOMM_NCCL_REGISTER_WAIT=never CCOMM_COLL_SCRATCH=4MiB"),
    NCCL_TEST(a_registered_buffer_whose_memory_is_freed_is_not_written, 0,
              .environment = "CCOMM_NCCL_REGISTER_WAIT=never"),
    NCCL_TEST(buffers_past_the_collectives_limit_still_work, 0),
    NCCL_TEST(a_malformed_setting_fails_a_registration, 0, .ranks = 1,
              .environment = "NCCL_LOCAL_REGISTER=sometimes"),
    {0},
};
