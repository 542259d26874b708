#include "program/table.h"

#include "chaos/commands.h"

#define LATENCY_SIZES "8,1K,4K,16K,64K,256K"
#define PART_SIZES "1K,4K,16K,64K,256K,1M,4M"
#define WHOLE_SIZES PART_SIZES ",16M,64M"

#define BENCHMARKS(X)                                                                            \
    X("signal", bench_signal, NULL, "a memory channel's signal, one way", false)                 \
    X("put", bench_put, LATENCY_SIZES, "a block's put and signal, one way", false)               \
    X("get", bench_get, LATENCY_SIZES, "a signal and a block's get, one way", false)             \
    X("put-bandwidth", bench_put_bandwidth, "64M", "one put, shared by 1 to 32 blocks", false)   \
    X("packet", bench_packet, LATENCY_SIZES, "packets, sent and unpacked, one way", false)       \
    X("pipe", bench_pipe, "1K,4K,16K,64K,256K", "a pipe's message, one way", false)              \
    X("bulk", bench_bulk, "64M", "bulk copies through shared memory, a thread a block", false)   \
    X("ring", bench_ring, NULL, "requests from threads to the proxy", false)                     \
    X("port-signal", bench_port_signal, NULL, "a port channel's signal, one way", false)         \
    X("port-put", bench_port_put, "1K,64K,1M", "a port's put and signal, one way", false)        \
    X("port-rate", bench_port_rate, "1K", "many puts through one port", false)                   \
    X("all-reduce", bench_all_reduce, WHOLE_SIZES, "all-reduce among all ranks", true)           \
    X("reduce-scatter", bench_reduce_scatter, PART_SIZES,                                        \
      "reduce-scatter, by the size of a result", true)                                           \
    X("all-gather", bench_all_gather, PART_SIZES, "all-gather, by the size of an input", true)   \
    X("broadcast", bench_broadcast, WHOLE_SIZES, "broadcast from rank 0", true)                  \
    X("reduce", bench_reduce, WHOLE_SIZES, "reduce to rank 0", true)                             \
    X("all-to-all", bench_all_to_all, PART_SIZES, "all-to-all, by the size for each rank", true) \
    X("all-to-all-v", bench_all_to_all_v, PART_SIZES, "the same, with uneven counts on the GPU", \
      true)                                                                                      \
    X("mesh", bench_mesh, NULL, "the time and memory that a mesh of all ranks takes", true)      \
    X("host-put", bench_host_put, "16K", "a list of up to 4096 pages, put by the host", false)   \
    X("mark", bench_mark, NULL, "a signal with two marks, beside one without", true)             \
    X("cost", bench_cost, NULL, "registers, GPU memory and an idle proxy's CPU time", true)      \
    X("soak", bench_soak, "1M", "mixed, checked traffic up to a size; looks for leaks", true)

#define DECLARE(name, run, ...) bench_run_fn run;
#define LIST(...) {__VA_ARGS__, NULL},

BENCHMARKS(DECLARE)

const bench_benchmark_t bench_table[] = {
    BENCHMARKS(LIST){"recovery", NULL, NULL, "abort, a peer's death and a rebuild", true,
                     bench_recovery},
    {"chaos", NULL, NULL, "kills, freezes and aborts ranks, and checks the rest", true,
     bench_chaos},
    {.name = NULL},
};
