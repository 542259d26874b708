/*
 * One launch of sends and receives, over a pipe to each rank. Half of the blocks send and half
 * receive. Within a half, a block has one stream of every pipe, for one class of distances around
 * the ring of ranks. All ranks take distances in the same order, so none waits in a circle.
 */
#ifndef CC_COLLECTIVES_BATCH_H
#define CC_COLLECTIVES_BATCH_H

#include <ccomm/collectives/lane.h>

enum {
    CC_COLL_BATCH_ENTRIES = 64,
    CC_COLL_STREAM_BYTES = 16 << 10, /* A message takes a stream for each, while there are more. */
};

/* A send has no `to`, and a receive no `from`. A copy within the rank is a receive with both. */
typedef struct cc_coll_entry {
    const char *from;
    char *to;
    uint64_t bytes;
    uint32_t peer;
    uint16_t distance_class;
    uint16_t is_send;
} cc_coll_entry_t;

typedef struct cc_coll_batch {
    ccomm_peers_t peers;
    const ccomm_pipe_t *pipes;
    uint64_t *states;
    uint32_t streams;
    uint32_t classes;
    uint32_t count;
    cc_coll_entry_t entries[CC_COLL_BATCH_ENTRIES];
} cc_coll_batch_t;

CCOMM_INLINE uint32_t cc_coll_entry_streams(const cc_coll_batch_t *batch,
                                            const cc_coll_entry_t *entry)
{
    uint64_t wanted = entry->bytes / CC_COLL_STREAM_BYTES + 1;
    return wanted < batch->streams ? (uint32_t)wanted : batch->streams;
}

CCOMM_INLINE ccomm_status_t cc_coll_move_entry(ccomm_team_t team, const cc_coll_batch_t *batch,
                                               const cc_coll_entry_t *entry)
{
    if (entry->peer == batch->peers.rank) {
        if (entry->to != entry->from)
            ccomm_copy(team, entry->to, entry->from, entry->bytes);
        return CCOMM_OK;
    }
    ccomm_pipe_t pipe = batch->pipes[entry->peer];
    if (!entry->is_send) {
        ccomm_name_call(ccomm_channel_at(pipe.channel, team.slice), CCOMM_CALL_RECEIVE,
                        entry->bytes);
        return ccomm_pipe_receive(team, pipe, entry->to, entry->bytes);
    }
    ccomm_status_t status = ccomm_pipe_send(team, pipe, entry->from, entry->bytes);
    if (status == CCOMM_OK && pipe.channel.kind == CCOMM_CHANNEL_PORT)
        status = ccoll_after_last_flush(ccomm_pipe_flush(team, pipe));
    return status;
}

#endif
