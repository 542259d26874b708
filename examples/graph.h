/*
 * Runs an example's kernel over a mesh, again and again. On a GPU it is captured once in a CUDA
 * graph, and replayed. On the CPU, each block is one thread.
 */
#ifndef GRAPH_H
#define GRAPH_H

#include "ranks.h"

enum {
    BLOCKS = 4,
    THREADS = 256,
};

/* The example's kernel. */
CCOMM_INLINE void run_block(ccomm_peers_t peers, void *region, uint32_t block_index);

/*
 * `to` and `from` point into this rank's region, and `to` stands for the same place in the other's.
 * A put that fails poisons its channel, so the next barrier reports it.
 */
CCOMM_INLINE void put_to_rank(ccomm_team_t team, ccomm_peers_t peers, uint32_t rank, uint32_t index,
                              const void *to, const void *from, uint64_t bytes)
{
    ccomm_put(team, ccomm_peer_channel(peers, rank, index), ccomm_peer_mirror(peers, rank, to),
              ccomm_own_ref(peers, from), bytes);
}

typedef struct graph {
    const rank_t *rank;
    ccomm_mesh_t *mesh;
    ccomm_peers_t peers;
    void *region;
#ifdef BUILT_FOR_GPU
    cudaStream_t stream;
    cudaGraphExec_t executable;
#endif
} graph_t;

typedef struct cpu_block {
    const graph_t *graph;
    uint32_t index;
    pthread_t thread;
} cpu_block_t;

static void *run_cpu_block(void *argument)
{
    const cpu_block_t *block = (const cpu_block_t *)argument;
    run_block(block->graph->peers, block->graph->region, block->index);
    return NULL;
}

static void run_on_cpu(const graph_t *graph)
{
    cpu_block_t blocks[BLOCKS];
    for (uint32_t i = 0; i < BLOCKS; i++) {
        blocks[i].graph = graph;
        blocks[i].index = i;
        require(pthread_create(&blocks[i].thread, NULL, run_cpu_block, &blocks[i]) == 0,
                "cannot start a thread");
    }
    for (uint32_t i = 0; i < BLOCKS; i++)
        pthread_join(blocks[i].thread, NULL);
}

#ifdef BUILT_FOR_GPU
static __global__ void kernel(ccomm_peers_t peers, void *region)
{
    run_block(peers, region, blockIdx.x);
}

/* The handle never changes, since every counter lies behind its pointers. */
static void capture_on_gpu(graph_t *graph)
{
    cudaGraph_t captured;
    check_cuda(cudaStreamCreateWithFlags(&graph->stream, cudaStreamNonBlocking));
    check_cuda(cudaStreamBeginCapture(graph->stream, cudaStreamCaptureModeThreadLocal));
    kernel<<<BLOCKS, THREADS, 0, graph->stream>>>(graph->peers, graph->region);
    check_cuda(cudaStreamEndCapture(graph->stream, &captured));
    check_cuda(cudaGraphInstantiate(&graph->executable, captured, 0));
    check_cuda(cudaGraphDestroy(captured));
    check_cuda(cudaGraphUpload(graph->executable, graph->stream));
    check_cuda(cudaStreamSynchronize(graph->stream));
}
#endif

/* Opens a mesh over the region, with a channel to each rank for each block. */
static graph_t graph_capture(const rank_t *rank, ccomm_memory_t *region)
{
    graph_t graph;
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.channels = BLOCKS;
    check(ccomm_mesh_create(rank->comm, region, &config, &graph.mesh));
    check(ccomm_mesh_handle(graph.mesh, &graph.peers));

    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check(ccomm_memory_info(region, &info));
    graph.region = info.address;
    graph.rank = rank;
#ifdef BUILT_FOR_GPU
    if (rank->on_gpu)
        capture_on_gpu(&graph);
#endif
    /* Loading a kernel waits for those that run, so all ranks load before any launches. */
    check(ccomm_comm_barrier(rank->comm));
    return graph;
}

/* Blocks until the kernel has ended, and exits if it failed. */
static void graph_replay(const graph_t *graph)
{
#ifdef BUILT_FOR_GPU
    if (graph->rank->on_gpu) {
        check_cuda(cudaGraphLaunch(graph->executable, graph->stream));
        check_cuda(cudaStreamSynchronize(graph->stream));
    }
#endif
    if (!graph->rank->on_gpu)
        run_on_cpu(graph);
    check(ccomm_comm_error(graph->rank->comm, NULL));
}

static void graph_destroy(const graph_t *graph)
{
    check(ccomm_comm_barrier(graph->rank->comm));
#ifdef BUILT_FOR_GPU
    if (graph->rank->on_gpu) {
        check_cuda(cudaGraphExecDestroy(graph->executable));
        check_cuda(cudaStreamDestroy(graph->stream));
    }
#endif
}

/* Stands in for a model's data: bits that look random, and that every rank can work out. */
static uint32_t noise(uint32_t step, uint32_t rank, uint32_t index)
{
    uint32_t bits = (index * 64 + rank) * 2654435761U + step * 40503U;
    bits = (bits ^ bits >> 15) * 2246822519U;
    return bits ^ bits >> 13;
}

#endif
