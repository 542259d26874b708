/* What an application may do behind a kernel that waits on a port, and that can stall the proxy. */
#include <stdio.h>

#include "failure/loop.h"
#include "failure/suites.h"
#include "support/gpu.h"

enum {
    DEEP_QUEUE = 4096
};

typedef struct props {
    void *memory;
    cudaStream_t stream;
} props_t;

static void *open_gate_soon(void *loop)
{
    sleep_us(50000);
    loop_open_gate(loop);
    return NULL;
}

static void launch_cold_kernel(cudaStream_t stream)
{
    dim3 one = {1, 1, 1};
    check_cuda(cudaLaunchKernel(cold_kernel(), one, one, NULL, 0, stream));
}

static void completes_or_names_the_remedy(rank_t *rank, bool load_first,
                                          void (*hazard)(const props_t *props, loop_t *loop))
{
    props_t props;
    check_cuda(cudaMalloc(&props.memory, 1 << 20));
    check_cuda(cudaStreamCreateWithFlags(&props.stream, cudaStreamNonBlocking));
    if (load_first)
        launch_cold_kernel(props.stream);
    check_cuda(cudaStreamSynchronize(props.stream));
    wire_t wire = wire_open(rank, 0);
    loop_t loop = loop_prepare(rank, &wire, WIRE_BYTES);
    check_ok(ccomm_comm_set_timeout(rank->comm, 400 * MILLISECOND));

    loop_start(rank, &loop);
    pthread_t opener = thread_start(open_gate_soon, &loop);
    hazard(&props, &loop);
    pthread_join(opener, NULL);
    check_cuda(cudaDeviceSynchronize());
    ccomm_status_t result = loop_finish(&loop);
    if (result != CCOMM_OK)
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "stalled*cudaFree");
    printf("%s\n", result == CCOMM_OK ? "it completed" : ccomm_last_error());
    fflush(stdout);
}

static void free_memory(const props_t *props, loop_t *loop)
{
    (void)loop;
    check_cuda(cudaFree(props->memory));
}

static void launch_elsewhere(const props_t *props, loop_t *loop)
{
    (void)loop;
    launch_cold_kernel(props->stream);
}

static void copy_on_the_default_stream(const props_t *props, loop_t *loop)
{
    (void)loop;
    static char pageable[1 << 20];
    check_cuda(cudaMemcpy(props->memory, pageable, sizeof pageable, cudaMemcpyHostToDevice));
    check_cuda(cudaMemcpy(pageable, props->memory, sizeof pageable, cudaMemcpyDeviceToHost));
}

static void queue_one_behind(const props_t *props, loop_t *loop)
{
    (void)props;
    launch_cold_kernel(gpu_stream_of(loop->launch));
}

static void queue_many_behind(const props_t *props, loop_t *loop)
{
    for (int i = 0; i < DEEP_QUEUE; i++)
        queue_one_behind(props, loop);
}

static void port_behind_cuda_free(rank_t *rank)
{
    completes_or_names_the_remedy(rank, true, free_memory);
}

static void port_behind_lazy_loading(rank_t *rank)
{
    completes_or_names_the_remedy(rank, false, launch_elsewhere);
}

static void port_behind_default_stream_copies(rank_t *rank)
{
    completes_or_names_the_remedy(rank, true, copy_on_the_default_stream);
}

static void port_behind_a_deep_launch_queue(rank_t *rank)
{
    completes_or_names_the_remedy(rank, true, queue_many_behind);
}

static void port_behind_a_single_work_queue(rank_t *rank)
{
    completes_or_names_the_remedy(rank, true, queue_one_behind);
}

#define LONE_PORT(more_flags) \
    .ranks = 1, .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_ONLY_GPU | (more_flags)

const rank_test_t hazard_tests[] = {
    {RANK_TEST(port_behind_cuda_free), LONE_PORT(0)},
    {RANK_TEST(port_behind_default_stream_copies), LONE_PORT(0)},
    {RANK_TEST(port_behind_a_deep_launch_queue), LONE_PORT(0)},
    {RANK_TEST(port_behind_lazy_loading), LONE_PORT(RANKS_FRESH),
     .environment = "CUDA_MODULE_LOADING=LAZY"},
    {RANK_TEST(port_behind_a_single_work_queue), LONE_PORT(RANKS_FRESH),
     .environment = "CUDA_DEVICE_MAX_CONNECTIONS=1"},
    {0},
};
