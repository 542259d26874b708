/*
 * In each step every rank sends every other new data of a new length, and checks what it gets as
 * soon as a wait returns CCOMM_OK. Steps alternate between the meshes, and between two inboxes.
 *
 * Cells belong to slots, not to ranks: a straggler's mapped writes cannot be revoked, and so must
 * land where no rank of a later group looks.
 */
#include "chaos/protocol.h"

enum {
    CELL_WORDS = 4096,
    STEPS = 4,
    THREADS = 256,
};

typedef struct outcome {
    uint64_t status;
    uint64_t checked_bytes;
    uint64_t wrong;
} outcome_t;

typedef struct plan {
    ccomm_peers_t meshes[CHAOS_MESHES];
    int slots[CHAOS_MAX_RANKS];
    outcome_t outcome;
} plan_t;

typedef struct buffer {
    uint64_t inboxes[2][CHAOS_SLOTS][CELL_WORDS];
    uint64_t outboxes[CHAOS_MAX_RANKS][CELL_WORDS];
    plan_t plan;
    uint64_t canary;
} buffer_t;

CCOMM_INLINE uint64_t message_key(const bench_job_t *job, uint32_t step, uint32_t from, uint32_t to)
{
    return bench_random(job->key, (step * CHAOS_SLOTS + from) * CHAOS_SLOTS + to);
}

/* The length is drawn so that short messages are as likely as long ones. */
CCOMM_INLINE uint32_t message_words(uint64_t key)
{
    return 1 + (uint32_t)(key >> 32) % (CELL_WORDS >> key % 12);
}

CCOMM_INLINE uint64_t offset_of(const buffer_t *buffer, const uint64_t *cell)
{
    return (uint64_t)((const char *)cell - (const char *)buffer);
}

CCOMM_INLINE ccomm_status_t send_to(const bench_job_t *job, ccomm_peers_t peers, uint32_t step,
                                    uint32_t to)
{
    ccomm_team_t block = ccomm_team_block();
    buffer_t *buffer = (buffer_t *)job->local.address;
    uint64_t key = message_key(job, step, peers.rank, to);
    uint32_t words = message_words(key);
    for (uint32_t i = block.rank; i < words; i += block.size)
        buffer->outboxes[to][i] = bench_random(key, i);
    ccomm_team_sync(block);
    const uint64_t *inbox = buffer->inboxes[step % 2][buffer->plan.slots[peers.rank]];
    return ccomm_put_signal(block, ccomm_peer_channel(peers, to, 0),
                            ccomm_peer_ref(peers, to, offset_of(buffer, inbox)),
                            ccomm_ref_at(job->local, offset_of(buffer, buffer->outboxes[to])),
                            (uint64_t)words * BENCH_WORD_BYTES);
}

CCOMM_INLINE ccomm_status_t check_from(const bench_job_t *job, ccomm_peers_t peers, uint32_t step,
                                       uint32_t from)
{
    ccomm_team_t block = ccomm_team_block();
    buffer_t *buffer = (buffer_t *)job->local.address;
    ccomm_status_t status = ccomm_wait(block, ccomm_peer_channel(peers, from, 0));
    if (status != CCOMM_OK)
        return status;
    uint64_t key = message_key(job, step, from, peers.rank);
    uint32_t words = message_words(key);
    const uint64_t *inbox = buffer->inboxes[step % 2][buffer->plan.slots[from]];
    for (uint32_t i = block.rank; i < words; i += block.size)
        if (inbox[i] != bench_random(key, i))
            bench_add(&buffer->plan.outcome.wrong, 1);
    if (block.rank == 0)
        buffer->plan.outcome.checked_bytes += (uint64_t)words * BENCH_WORD_BYTES;
    return CCOMM_OK;
}

CCOMM_INLINE void exchange(const bench_job_t *job)
{
    ccomm_team_t block = ccomm_team_block();
    plan_t *plan = &((buffer_t *)job->local.address)->plan;
    ccomm_status_t status = CCOMM_OK;
    for (uint32_t step = 0; step < STEPS && status == CCOMM_OK; step++) {
        ccomm_peers_t peers = plan->meshes[step % CHAOS_MESHES];
        for (uint32_t hop = 1; hop < peers.size && status == CCOMM_OK; hop++)
            status = send_to(job, peers, step, (peers.rank + hop) % peers.size);
        for (uint32_t hop = 1; hop < peers.size && status == CCOMM_OK; hop++)
            status = check_from(job, peers, step, (peers.rank + hop) % peers.size);
        if (status == CCOMM_OK)
            status = ccomm_peers_flush(block, peers, 0);
    }
    if (block.rank == 0)
        plan->outcome.status = status;
}

BENCH_KERNEL(chaos_exchange, exchange, BENCH_UP_TO(THREADS))

#ifndef __CUDACC__
#include <string.h>

static const uint64_t canary = 0x0123456789abcdef;

void chaos_traffic_open(chaos_traffic_t *traffic, bench_rank_t *rank)
{
    *traffic = (chaos_traffic_t){.rank = rank, .job.blocks = 1};
    rank->device->ops->load(&chaos_exchange);
    bench_must(
        ccomm_memory_alloc(rank->context, sizeof(buffer_t), CCOMM_MEMORY_DEVICE, &traffic->memory));
    bench_must(ccomm_memory_ref(traffic->memory, &traffic->job.local));
    bench_must(
        ccomm_memory_write(traffic->memory, offsetof(buffer_t, canary), &canary, sizeof canary));
}

void chaos_traffic_plan(chaos_traffic_t *traffic, const chaos_round_t *round,
                        ccomm_mesh_t *const *meshes)
{
    plan_t plan = {0};
    for (uint32_t i = 0; i < CHAOS_MESHES; i++)
        bench_must(ccomm_mesh_handle(meshes[i % round->meshes], &plan.meshes[i]));
    memcpy(plan.slots, round->group.slots, sizeof plan.slots);
    bench_must(ccomm_memory_write(traffic->memory, offsetof(buffer_t, plan), &plan, sizeof plan));
    traffic->job.key = round->key;
}

ccomm_status_t chaos_traffic_launch(chaos_traffic_t *traffic, chaos_report_t *report)
{
    bench_device_t *device = traffic->rank->device;
    traffic->job.key = bench_random(traffic->job.key, 0);
    device->ops->launch(device, &chaos_exchange, &traffic->job, THREADS);
    device->ops->join(device);
    report->ended_at = bench_now();
    report->launches++;

    outcome_t outcome;
    bench_must(ccomm_memory_read(traffic->memory, offsetof(buffer_t, plan.outcome), &outcome,
                                 sizeof outcome));
    report->checked_bytes = outcome.checked_bytes;
    report->wrong = outcome.wrong;
    return (ccomm_status_t)outcome.status;
}

bool chaos_traffic_intact(const chaos_traffic_t *traffic)
{
    uint64_t word = 0;
    bench_must(ccomm_memory_read(traffic->memory, offsetof(buffer_t, canary), &word, sizeof word));
    return word == canary;
}
#endif
