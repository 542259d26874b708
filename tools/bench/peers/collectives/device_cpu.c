/* The host as a device. A call on CPU ranks is over when it returns, so nothing is queued. */
#include <stdlib.h>
#include <time.h>

#include "peers/collectives/data.h"

struct peers_graph {
    peers_queue_fn *queue;
    peers_call_t call;
};

static bool is_wrong;
static struct timespec marks[PEERS_MAX_MARKS];

void *peers_device_open(void)
{
    /* ccomm's NCCL layer takes a GPU wherever it sees one. */
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    return NULL;
}

void peers_device_fill(const peers_call_t *call, uint64_t key)
{
    peers_visit_buffers(call, key, true, 0, 1);
}

void peers_device_check(const peers_call_t *call, uint64_t key)
{
    is_wrong |= !peers_visit_buffers(call, key, false, 0, 1);
}

bool peers_device_wait(void)
{
    bool passed = !is_wrong;
    is_wrong = false;
    return passed;
}

peers_graph_t *peers_device_capture(peers_queue_fn *queue, const peers_call_t *call)
{
    peers_graph_t *graph = malloc(sizeof *graph);
    if (!graph)
        peers_fail("a graph", "there is no memory for it");
    *graph = (peers_graph_t){queue, *call};
    return graph;
}

void peers_device_replay(peers_graph_t *graph)
{
    graph->queue(&graph->call);
}

void peers_device_discard(peers_graph_t *graph)
{
    free(graph);
}

void peers_device_mark(int mark)
{
    clock_gettime(CLOCK_MONOTONIC, &marks[mark]);
}

double peers_device_interval(int mark)
{
    return (double)(marks[mark + 1].tv_sec - marks[mark].tv_sec) * 1e6 +
           (double)(marks[mark + 1].tv_nsec - marks[mark].tv_nsec) / 1e3;
}
