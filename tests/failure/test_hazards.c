/*
 * What an application may do in the driver while a kernel waits on a port. Each of these calls
 * waits for that kernel and holds up the process's other calls, so the transfer for which the
 * kernel waits must not need them. hazards.sh runs these tests side by side.
 */
#include <string.h>

#include "failure/loop.h"
#include "failure/suites.h"
#include "support/gpu.h"

enum {
    DEEP_QUEUE = 4096,
    /* A list of several launches, which are still running when the signal is issued. */
    PAGES = 1000,
    SOURCE_BYTE = 0x5a,
};

typedef struct scene {
    ccomm_context_t *context;
    wire_t wire;
    loop_t loop;
    void *spare; /* From cudaMalloc(). */
    cudaStream_t other_stream;
    bool was_harmless; /* A call that should wait for the kernel has returned before it. */
} scene_t;

typedef void hazard_fn(const scene_t *scene);

static void launch_cold_kernel(cudaStream_t stream)
{
    dim3 one = {1, 1, 1};
    check_cuda(cudaLaunchKernel(cold_kernel(), one, one, NULL, 0, stream));
}

static void cuda_free(const scene_t *scene)
{
    check_cuda(cudaFree(scene->spare));
}

static void pageable_copy(const scene_t *scene)
{
    static char pageable[64];
    check_cuda(cudaMemcpyAsync(pageable, scene->spare, sizeof pageable, cudaMemcpyDeviceToHost,
                               gpu_stream_of(scene->loop.launch)));
}

static void deep_queue(const scene_t *scene)
{
    for (int i = 0; i < DEEP_QUEUE; i++)
        launch_cold_kernel(gpu_stream_of(scene->loop.launch));
}

static void first_launch(const scene_t *scene)
{
    launch_cold_kernel(scene->other_stream);
}

/* This one must not hold up even a proxy thread. */
static void synchronize(const scene_t *scene)
{
    check_ok(ccomm_context_synchronize(scene->context, CCOMM_SPARE_PROXY));
}

static void one_work_queue(const scene_t *scene)
{
    launch_cold_kernel(gpu_stream_of(scene->loop.launch));
}

/* Opens a port to the rank itself. `memory` is from cudaMalloc(), or null for virtual memory. */
static wire_t open_wire(const rank_t *rank, void *memory)
{
    wire_t wire = {0};
    if (memory)
        check_ok(ccomm_memory_register(rank->context, memory, 2 * WIRE_BYTES, &wire.mine));
    else
        wire.mine = alloc_region(rank, 2 * WIRE_BYTES, CCOMM_MEMORY_DEVICE);
    unsigned char contents[2 * WIRE_BYTES] = {0};
    memset(contents, SOURCE_BYTE, WIRE_BYTES);
    check_ok(ccomm_memory_write(wire.mine, 0, contents, sizeof contents));
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_share(setup, 0, wire.mine));
    check_ok(ccomm_setup_import(setup, 0, &wire.theirs));
    check_ok(ccomm_setup_port_channels(setup, 0, 1, &wire.set));
    check_ok(ccomm_setup_finish(setup));
    return wire;
}

/* The kernel will put `bytes`, and then wait for a signal. Its gate is shut. */
static scene_t prepare(const rank_t *rank, hazard_fn *hazard, void *memory, uint64_t bytes)
{
    scene_t scene = {rank->context, .wire = open_wire(rank, memory)};
    check_cuda(cudaMalloc(&scene.spare, 64 << 20));
    check_cuda(cudaStreamCreateWithFlags(&scene.other_stream, cudaStreamNonBlocking));
    if (hazard != first_launch)
        launch_cold_kernel(scene.other_stream);
    check_cuda(cudaStreamSynchronize(scene.other_stream));
    scene.loop = loop_prepare(rank, &scene.wire, bytes);
    return scene;
}

static void check_completion(rank_t *rank, const scene_t *scene)
{
    check_cuda(cudaDeviceSynchronize());
    check_ok(ccomm_comm_error(rank->comm, NULL));
    check_equal(loop_finish(&scene->loop), CCOMM_OK);
    unsigned char landed[WIRE_BYTES];
    check_ok(ccomm_memory_read(scene->wire.mine, WIRE_BYTES, landed, sizeof landed));
    for (size_t i = 0; i < sizeof landed; i++)
        check_equal(landed[i], SOURCE_BYTE);
    wire_close(&scene->wire);
    if (scene->was_harmless)
        rank_skip(rank, "this driver does not make that call wait for a kernel");
}

static void *open_gate_soon(void *loop)
{
    sleep_us(100000);
    loop_open_gate(loop);
    return NULL;
}

/* The gate opens once the application is well inside the driver. */
static void open_gate_during(scene_t *scene, hazard_fn *hazard)
{
    pthread_t opener = thread_start(open_gate_soon, &scene->loop);
    hazard(scene);
    scene->was_harmless = hazard != one_work_queue &&
                          !__atomic_load_n(&scene->loop.args.gate->open, __ATOMIC_ACQUIRE);
    pthread_join(opener, NULL);
}

static void run_kernel_on(rank_t *rank, hazard_fn *hazard, void *memory)
{
    scene_t scene = prepare(rank, hazard, memory, WIRE_BYTES);
    loop_start(rank, &scene.loop);
    open_gate_during(&scene, hazard);
    check_completion(rank, &scene);
}

static void kernel_on_virtual_memory(rank_t *rank, hazard_fn *hazard)
{
    run_kernel_on(rank, hazard, NULL);
}

static void kernel_on_cuda_malloc(rank_t *rank, hazard_fn *hazard)
{
    void *memory;
    check_cuda(cudaMalloc(&memory, 2 * WIRE_BYTES));
    run_kernel_on(rank, hazard, memory);
    check_ok(ccomm_context_trim(rank->context));
    check_cuda(cudaFree(memory));
}

static const ccomm_page_t wire_page = {WIRE_BYTES, 0, WIRE_BYTES};

/* The kernel has its signal already, and only keeps the stream's operations behind its gate. */
static void stream_operations(rank_t *rank, hazard_fn *hazard)
{
    scene_t scene = prepare(rank, hazard, NULL, 0);
    const wire_t *wire = &scene.wire;
    ccomm_ticket_t ticket;
    check_ok(ccomm_host_signal(wire->set, 0, &ticket));
    check_ok(ccomm_ticket_wait(ticket));
    loop_start(rank, &scene.loop);
    cudaStream_t stream = gpu_stream_of(scene.loop.launch);
    check_ok(ccomm_stream_put(wire->set, 0, wire->theirs, wire->mine, &wire_page, 1, stream));
    check_ok(ccomm_stream_signal(wire->set, 0, stream));
    check_ok(ccomm_stream_flush(wire->set, 0, stream));
    check_ok(ccomm_stream_wait(wire->set, 0, stream));
    open_gate_during(&scene, hazard);
    check_completion(rank, &scene);
}

/* The kernel waits for the host's signal, and the application goes straight into the driver. */
static void immediate_operations(rank_t *rank, hazard_fn *hazard)
{
    static ccomm_page_t pages[PAGES];
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = wire_page;
    scene_t scene = prepare(rank, hazard, NULL, 0);
    const wire_t *wire = &scene.wire;
    ccomm_ticket_t ticket;
    loop_start(rank, &scene.loop);
    check_ok(ccomm_host_put(wire->set, 0, wire->theirs, wire->mine, pages, PAGES, NULL));
    check_ok(ccomm_host_signal(wire->set, 0, &ticket));
    open_gate_during(&scene, hazard);
    check_ok(ccomm_ticket_wait(ticket));
    check_completion(rank, &scene);
}

#define FOR_EACH_HAZARD(X, form, run, settings) \
    X(form, run, cuda_free, settings)           \
    X(form, run, pageable_copy, settings)       \
    X(form, run, deep_queue, settings)          \
    X(form, run, first_launch, settings " CUDA_MODULE_LOADING=LAZY")

#define THREAD "CCOMM_PROXY=thread"
#define PROCESS "CCOMM_PROXY=process"
#define FOR_EACH_TEST(X)                                                                  \
    FOR_EACH_HAZARD(X, stream, stream_operations, THREAD)                                 \
    FOR_EACH_HAZARD(X, immediate, immediate_operations, THREAD)                           \
    FOR_EACH_HAZARD(X, dma_vmm, kernel_on_virtual_memory, PROCESS)                        \
    FOR_EACH_HAZARD(X, dma_malloc, kernel_on_cuda_malloc, PROCESS)                        \
    FOR_EACH_HAZARD(X, tcp_vmm, kernel_on_virtual_memory, PROCESS " CCOMM_LINK=tcp")      \
    FOR_EACH_HAZARD(X, tcp_malloc, kernel_on_cuda_malloc, PROCESS " CCOMM_LINK=tcp")      \
    X(dma_vmm, kernel_on_virtual_memory, synchronize, THREAD " CUDA_MODULE_LOADING=LAZY") \
    X(tcp_vmm, kernel_on_virtual_memory, synchronize, THREAD " CCOMM_LINK=tcp")           \
    X(dma_vmm, kernel_on_virtual_memory, one_work_queue, PROCESS " CUDA_DEVICE_MAX_CONNECTIONS=1")

#define DEFINE_BODY(form, run, hazard, settings)              \
    static void hazard_##form##_behind_##hazard(rank_t *rank) \
    {                                                         \
        run(rank, hazard);                                    \
    }
FOR_EACH_TEST(DEFINE_BODY)

/*
 * Other tests get 32 work queues, but these must hold with CUDA's default. Only a new process reads
 * that setting.
 */
#define LIST_TEST(form, run, hazard, settings)                                            \
    {RANK_TEST(hazard_##form##_behind_##hazard), .ranks = 1, .kinds = CCOMM_CHANNEL_PORT, \
     .flags = RANKS_ONLY_GPU | RANKS_FRESH,                                               \
     .environment = "CUDA_DEVICE_MAX_CONNECTIONS=8 " settings},

const rank_test_t hazard_tests[] = {FOR_EACH_TEST(LIST_TEST){0}};
