/* What every benchmark may ask of its rank: a device, a context, and values from all ranks. */
#include <stdlib.h>

#include "base/handle.h"
#include "bench.h"
#include "core/context.h"
#include "links/model/model.h"

bench_tally_t bench_tally(const bench_rank_t *rank, uint64_t value)
{
    uint64_t *values = bench_allocate((size_t)rank->start->size, sizeof *values);
    bench_must(ccomm_comm_all_gather(rank->comm, &value, values, sizeof value));
    bench_tally_t tally = {0, value, value};
    for (int i = 0; i < rank->start->size; i++) {
        tally.sum += values[i];
        tally.least = values[i] < tally.least ? values[i] : tally.least;
        tally.most = values[i] > tally.most ? values[i] : tally.most;
    }
    free(values);
    return tally;
}

cc_model_nic_t bench_read_link(const bench_rank_t *rank)
{
    cc_context_t *context = cc_handle_use(rank->context, CC_KIND_CONTEXT);
    if (!context)
        bench_fail("%s", ccomm_last_error());
    /* Only this thread's set-up opens links, so the proxy need not be paused. */
    const cc_link_t *link = context->progress.links[CCOMM_LINK_MODELLED];
    cc_model_nic_t counts = link ? cc_model_traffic(link) : (cc_model_nic_t){0};
    cc_handle_unuse(rank->context);
    return counts;
}

static double most_of_either(const bench_rank_t *rank, uint64_t sent, uint64_t received)
{
    return (double)bench_tally(rank, sent > received ? sent : received).most;
}

bench_link_load_t bench_busiest_link(const bench_rank_t *rank, cc_model_nic_t before,
                                     uint64_t calls)
{
    if (!rank->start->options->model[0])
        return (bench_link_load_t){0};
    cc_model_nic_t now = bench_read_link(rank);
    double bytes = most_of_either(rank, now.sent.bytes - before.sent.bytes,
                                  now.received.bytes - before.received.bytes);
    double messages = most_of_either(rank, now.sent.messages - before.sent.messages,
                                     now.received.messages - before.received.messages);
    return (bench_link_load_t){bytes / (double)calls, messages / (double)calls};
}

ccomm_context_t *bench_create_context(const bench_rank_t *rank)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->on_gpu ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU;
    config.device_index = rank->device->index;
    config.proxy = rank->start->options->proxy;
    ccomm_context_t *context = NULL;
    bench_must(ccomm_context_create(&config, &context));
    return context;
}

void bench_open_device(bench_rank_t *rank)
{
    ccomm_device_kind_t wanted = rank->start->options->device;
    const char *reason = "this program was built without nvcc";
#if BENCH_HAS_CUDA
    if (wanted != CCOMM_DEVICE_CPU)
        rank->device = bench_open_gpu(rank->start->local_rank, &reason);
#endif
    rank->on_gpu = rank->device != NULL;
    if (!rank->on_gpu && wanted == CCOMM_DEVICE_CUDA)
        bench_fail("no usable GPU: %s; --device cpu needs none", reason);
    if (!rank->on_gpu)
        rank->device = bench_open_cpu();
    rank->context = bench_create_context(rank);
    bench_must(ccomm_context_info(rank->context, &rank->context_info));
}

int bench_ranks_per_node(const bench_start_t *start)
{
    int nodes = start->options->nodes;
    int each = nodes ? (start->size + nodes - 1) / nodes : 0;
    if (nodes && each * (nodes - 1) >= start->size)
        bench_exit(BENCH_EXIT_USAGE, "--nodes: %d ranks do not fill %d nodes; give a divisor",
                   start->size, nodes);
    return each;
}

int64_t bench_quarantine_heap(const bench_rank_t *rank)
{
    /* NVIDIA's driver 580 takes about 5.5 KiB. */
    const int64_t bytes_for_each = 8 << 10;
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    bench_must(ccomm_context_info(rank->context, &info));
    return rank->on_gpu ? bytes_for_each * (int64_t)info.quarantined_regions : 0;
}
