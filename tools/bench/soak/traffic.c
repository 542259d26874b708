#include "soak/traffic.h"

#include <inttypes.h>
#include <limits.h>

#include "harness/trial.h"
#include "kernel/pattern.h"

enum {
    PERSISTENT_STEPS = 12,
    TRANSIENT_STEPS = 3,
    THREADS = 256,
    MOST_ROUNDS = 8,
    MOST_PAGES = 64,
    PAGE_GRAIN = 16,
    PIPE_CAPACITY = 64 << 10,
};

typedef enum action {
    PING_PONG,
    HOST_PUT,
    STREAM_PUT,
    COLLECTIVE,
} action_t;

typedef struct kind {
    const char *name;
    action_t action;
    ccomm_channel_kind_t channel;
    const bench_kernel_t *const *kernel;
} kind_t;

static const kind_t kinds[SOAK_KINDS] = {
    {"memory put", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_put},
    {"memory get", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_get},
    {"memory packets", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_packets},
    {"memory pipe", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_pipe},
    {"memory host put", HOST_PUT, CCOMM_CHANNEL_MEMORY, NULL},
    {"memory stream put", STREAM_PUT, CCOMM_CHANNEL_MEMORY, NULL},
    {"port put", PING_PONG, CCOMM_CHANNEL_PORT, &bench_checked_port_put},
    {"port packets", PING_PONG, CCOMM_CHANNEL_PORT, &bench_checked_packets},
    {"port pipe", PING_PONG, CCOMM_CHANNEL_PORT, &bench_checked_pipe},
    {"port host put", HOST_PUT, CCOMM_CHANNEL_PORT, NULL},
    {"port stream put", STREAM_PUT, CCOMM_CHANNEL_PORT, NULL},
    {"collective", COLLECTIVE, CCOMM_CHANNEL_AUTO, NULL},
    {"split collective", COLLECTIVE, CCOMM_CHANNEL_AUTO, NULL},
};

/* The others are drawn at random. */
static const kind_t *const split_collective = &kinds[SOAK_KINDS - 1];

static const ccomm_collective_t collectives[] = {
    CCOMM_ALL_REDUCE, CCOMM_REDUCE_SCATTER, CCOMM_ALL_GATHER,  CCOMM_BROADCAST,
    CCOMM_REDUCE,     CCOMM_ALL_TO_ALL,     CCOMM_ALL_TO_ALL_V};

static uint32_t draw(soak_traffic_t *traffic, uint64_t limit)
{
    return (uint32_t)(bench_random(~traffic->rank->seed, traffic->draws++) % limit);
}

/* Short ones are as likely as long ones. */
static uint64_t draw_size(soak_traffic_t *traffic, uint64_t largest)
{
    if (traffic->cycles == 0)
        return largest;
    uint64_t bits = 64 - (uint64_t)__builtin_clzll(largest);
    return 1 + draw(traffic, largest >> draw(traffic, bits));
}

static const kind_t *draw_kind(soak_traffic_t *traffic)
{
    return &kinds[draw(traffic, SOAK_KINDS - 1)];
}

static bool open_pair(soak_pair_t *pair, bench_rank_t *rank, ccomm_channel_kind_t channel,
                      uint64_t largest)
{
    uint64_t bytes = largest + MOST_PAGES * PAGE_GRAIN;
    pair->spec = (bench_case_t){.layout = bench_adjacent(bytes, 1),
                                .channel_kind = channel,
                                .packet_bytes = bytes,
                                .pipe_capacity = PIPE_CAPACITY};
    return bench_fixture_open(rank, &pair->spec, &pair->fixture);
}

static void count_step(soak_traffic_t *traffic, const kind_t *kind, uint64_t bytes, uint64_t wrong)
{
    traffic->steps[kind - kinds]++;
    traffic->wrong[kind - kinds] += wrong;
    traffic->failed = wrong != 0;
    if (traffic->failed && traffic->rank->number == 0)
        bench_note("wrong data in cycle %" PRIu64 " of seed %" PRIu64 ": %s of %" PRIu64 " bytes",
                   traffic->cycles, traffic->rank->seed, kind->name, bytes);
}

static void step_on_pair(soak_traffic_t *traffic, soak_pair_t *pair, const kind_t *kind,
                         uint64_t largest)
{
    if (traffic->failed)
        return;
    const bench_rank_t *rank = pair->fixture.rank;
    uint64_t wrong_before = rank->wrong;
    uint64_t bytes = draw_size(traffic, largest);
    if (kind->action == PING_PONG) {
        bench_candidate_t checker = {.kernel = *kind->kernel, .blocks = 1, .threads = THREADS};
        bench_plan_t plan = {&checker, 1 + draw(traffic, MOST_ROUNDS), 1};
        pair->spec.layout = bench_adjacent(bytes, 1);
        pair->spec.checker = checker.kernel;
        bench_run_trial(&pair->fixture, plan, draw(traffic, UINT32_MAX), &(double){0});
    } else {
        uint32_t pages = 1 + draw(traffic, bytes < MOST_PAGES ? bytes : MOST_PAGES);
        pair->spec.layout = (bench_layout_t){.bytes = bytes / pages,
                                             .pitch = bench_round_up(bytes / pages + 1, PAGE_GRAIN),
                                             .count = pages};
        bench_check_host_put(&pair->fixture, kind->action == STREAM_PUT);
    }
    count_step(traffic, kind, bytes, rank->wrong - wrong_before);
}

static void step_collective(soak_traffic_t *traffic, bench_rank_t *rank, const kind_t *kind)
{
    if (traffic->failed)
        return;
    uint64_t wrong_before = rank->wrong;
    uint64_t bytes = draw_size(traffic, traffic->largest);
    uint32_t which = draw(traffic, sizeof collectives / sizeof *collectives);
    bench_check_collective(rank, kind == split_collective ? NULL : traffic->coll,
                           collectives[which], bytes);
    count_step(traffic, kind, bytes, rank->wrong - wrong_before);
}

static void use_persistent(soak_traffic_t *traffic, const kind_t *kind)
{
    if (kind->action == COLLECTIVE)
        step_collective(traffic, traffic->rank, kind);
    else if (kind->channel == CCOMM_CHANNEL_PORT)
        step_on_pair(traffic, &traffic->port, kind, traffic->largest);
    else if (traffic->has_memory)
        step_on_pair(traffic, &traffic->memory, kind, traffic->largest);
}

static void use_new_pair(soak_traffic_t *traffic, bench_rank_t *rank, ccomm_channel_kind_t channel)
{
    soak_pair_t pair;
    uint64_t largest = draw_size(traffic, traffic->largest);
    if (!open_pair(&pair, rank, channel, largest))
        return;
    /* By design, a set that a stream has used holds memory until its communicator ends. */
    bool may_stream = rank != traffic->rank;
    for (int steps = 0; steps < TRANSIENT_STEPS;) {
        const kind_t *kind = draw_kind(traffic);
        if (kind->channel == channel && (may_stream || kind->action != STREAM_PUT)) {
            step_on_pair(traffic, &pair, kind, largest);
            steps++;
        }
    }
    bench_fixture_close(&pair.fixture);
}

/* All ranks join one child, in a new order: a second child's frees would wait for its kernels. */
static void use_new_comm(soak_traffic_t *traffic)
{
    bench_rank_t *parent = traffic->rank;
    bench_rank_t child = *parent;
    uint64_t key = bench_random(draw(traffic, UINT32_MAX), (uint64_t)parent->number);
    bench_must(ccomm_comm_split(parent->comm, 0, (int)(key % INT_MAX), NULL, &child.comm));
    bench_must(ccomm_comm_rank(child.comm, &child.number));
    child.peer = bench_peer_of(child.number, child.start->size);

    use_new_pair(traffic, &child, draw(traffic, 2) ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT);
    step_collective(traffic, &child, split_collective);
    parent->launches = child.launches;
    parent->wrong = child.wrong;
    bench_must(ccomm_comm_barrier(parent->comm));
    bench_must(ccomm_comm_destroy(child.comm));
    bench_must(ccomm_comm_barrier(parent->comm));
}

void soak_traffic_open(soak_traffic_t *traffic, bench_rank_t *rank, uint64_t largest)
{
    *traffic = (soak_traffic_t){.rank = rank, .largest = largest};
    traffic->has_memory = open_pair(&traffic->memory, rank, CCOMM_CHANNEL_MEMORY, largest);
    if (!traffic->has_memory)
        bench_print_skip(rank, "memory channels, as the ranks cannot map each other's memory");
    open_pair(&traffic->port, rank, CCOMM_CHANNEL_PORT, largest);
    bench_must(ccomm_coll_create(rank->comm, NULL, &traffic->coll));
}

void soak_traffic_cycle(soak_traffic_t *traffic)
{
    if (traffic->cycles == 0)
        for (const kind_t *kind = kinds; kind < split_collective; kind++)
            use_persistent(traffic, kind);
    else
        for (int i = 0; i < PERSISTENT_STEPS; i++)
            use_persistent(traffic, draw_kind(traffic));
    use_new_pair(traffic, traffic->rank, CCOMM_CHANNEL_MEMORY);
    use_new_pair(traffic, traffic->rank, CCOMM_CHANNEL_PORT);
    use_new_comm(traffic);
    traffic->cycles++;
}

void soak_traffic_print(const soak_traffic_t *traffic)
{
    for (int i = 0; i < SOAK_KINDS; i++) {
        bench_row_t row = bench_row(kinds[i].name);
        row.bytes = traffic->largest;
        row.unit = "steps";
        row.value = (double)traffic->steps[i];
        row.wrong = traffic->wrong[i];
        if (traffic->steps[i] != 0)
            bench_print_row(traffic->rank, &row);
    }
}

void soak_traffic_close(soak_traffic_t *traffic)
{
    bench_must(ccomm_coll_destroy(traffic->coll));
    bench_fixture_close(&traffic->port.fixture);
    if (traffic->has_memory)
        bench_fixture_close(&traffic->memory.fixture);
}
