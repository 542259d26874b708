/*
 * One rank makes chunks of data and streams them to another over a port channel. Its kernel only
 * posts requests, and a proxy thread has the link move each chunk. The receiver sums them.
 */
#include "two_ranks.h"

enum {
    SENDER = 0,
    RECEIVER = 1,
    WORDS = 1000,
    CHUNKS = 100,
};

typedef struct region {
    uint32_t chunk[WORDS]; /* The sender's source, and the receiver's target. */
    uint32_t sums[WORDS];
} region_t;

typedef struct stream {
    ccomm_channel_t port;
    ccomm_ref_t mine;
    ccomm_ref_t theirs; /* Only the sender uses it. */
} stream_t;

CCOMM_INLINE void send_chunks(stream_t stream)
{
    ccomm_team_t block = ccomm_team_block();
    region_t *region = (region_t *)stream.mine.address;
    for (uint32_t chunk = 0; chunk < CHUNKS; chunk++) {
        for (uint32_t i = block.rank; i < WORDS; i += block.size)
            region->chunk[i] = chunk * i;
        ccomm_team_sync(block);
        if (ccomm_wait(block, stream.port) != CCOMM_OK) /* The target is free. */
            return;
        ccomm_put_signal(block, stream.port, stream.theirs, stream.mine, sizeof region->chunk);
        if (ccomm_flush(block, stream.port) != CCOMM_OK) /* The source is free. */
            return;
    }
}

CCOMM_INLINE void sum_chunks(stream_t stream)
{
    ccomm_team_t block = ccomm_team_block();
    region_t *region = (region_t *)stream.mine.address;
    for (uint32_t chunk = 0; chunk < CHUNKS; chunk++) {
        ccomm_signal(block, stream.port); /* Asks for a chunk. */
        if (ccomm_wait(block, stream.port) != CCOMM_OK)
            return;
        for (uint32_t i = block.rank; i < WORDS; i += block.size)
            region->sums[i] += region->chunk[i];
    }
}

static stream_t open_stream(const rank_t *rank, ccomm_memory_t *mine)
{
    ccomm_setup_t *setup;
    ccomm_memory_t *theirs = mine;
    ccomm_channel_set_t *ports;
    check(ccomm_setup_begin(rank->comm, 0, &setup));
    if (rank->number == RECEIVER)
        ccomm_setup_share(setup, SENDER, mine);
    else
        ccomm_setup_import(setup, RECEIVER, &theirs);
    ccomm_setup_port_channels(setup, rank->peer, 1, &ports);
    check(ccomm_setup_finish(setup));

    stream_t stream;
    check(ccomm_channel_set_handle(ports, 0, &stream.port));
    check(ccomm_memory_ref(mine, &stream.mine));
    check(ccomm_memory_ref(theirs, &stream.theirs));
    return stream;
}

static void run_rank(const rank_t *rank)
{
    ccomm_memory_t *mine;
    check(ccomm_memory_alloc(rank->context, sizeof(region_t), CCOMM_MEMORY_DEVICE, &mine));
    stream_t stream = open_stream(rank, mine);
    if (rank->number == SENDER)
        RUN(rank, send_chunks, stream);
    else
        RUN(rank, sum_chunks, stream);
    check(ccomm_comm_error(rank->comm, NULL));

    region_t region;
    check(ccomm_memory_read(mine, 0, &region, sizeof region));
    for (uint32_t i = 0; i < WORDS && rank->number == RECEIVER; i++)
        require(region.sums[i] == CHUNKS * (CHUNKS - 1) / 2 * i, "a sum is wrong");
}

int main(void)
{
    return run_two_ranks();
}
