/*
 * The device code of a group of sends and receives, which runs as one launch over a pipe to each
 * rank.
 *
 * The transfers with one peer in one direction form a queue, and a long message is sliced over the
 * pipe's streams. One stream of one queue is a work item. A block polls all its work items, and
 * moves one part of whichever is ready, so no work item ever waits for another. Each part's label
 * holds the whole message's length and number, which the receiver compares with its own.
 *
 * The work items are dealt to the blocks in turn. A block that stalls steals the work of the blocks
 * that have not started, since those may be waiting for its place on the GPU. So a launch ends even
 * if only one block can run at a time.
 */
#ifndef CC_COLLECTIVES_P2P_KERNEL_H
#define CC_COLLECTIVES_P2P_KERNEL_H

#include <ccomm/collectives/block.h>

#include "executor.h"

enum {
    CC_COLL_P2P_ENTRIES = 64,
    CC_COLL_STREAM_BYTES = 16 << 10, /* A message gets one more stream for this many bytes. */
    CC_COLL_LABEL_SHIFT = 48, /* A label has 14 bits of the message's number above its length. */
    CC_COLL_LABEL_NUMBERS = 1 << 14,
    CC_COLL_SWEEPS_PER_CHECK = 64,
};

/*
 * One transfer. A send has no `to`, and a receive no `from`. A copy within the rank is a receive
 * with both.
 */
typedef struct cc_coll_entry {
    const char *from;
    char *to;
    uint64_t bytes;
    uint32_t queue_start; /* In entry q, the index of the first entry of queue q. */
    uint16_t peer;
    uint8_t is_send;
    uint8_t ends_queue;
} cc_coll_entry_t;

/* How far a work item has come. It lies in scratch, and only `messages` outlasts a launch. */
typedef struct cc_coll_cursor {
    /* The queue's finished or skipped messages, even those that did not use this stream. */
    uint64_t messages;
    uint64_t launch; /* The launch to which the fields below belong. */
    uint64_t done;   /* The bytes moved of this stream's slice of the current message. */
    uint32_t entry;  /* The current message, or CCOMM_NOWHERE after the last. */
    uint32_t has_moved;
} cc_coll_cursor_t;

typedef struct cc_coll_p2p {
    cc_coll_launch_t launch; /* Its plan describes no call, but gives the grid and the tables. */
    const ccomm_pipe_t *pipes;
    cc_coll_cursor_t *cursors;
    /* The kernel reads the entries here, or from `entries` if this is null. */
    cc_coll_entry_t *table;
    uint64_t table_entries;
    uint64_t skipped_calls;
    uint32_t streams;
    uint32_t queues;
    uint32_t count;
    /*
     * The launch moves nothing. It counts its entries and `skipped_calls` as skipped, and tells the
     * peers.
     */
    bool skips;
    bool runs_beside;
    cc_coll_entry_t entries[CC_COLL_P2P_ENTRIES];
} cc_coll_p2p_t;

/* What a block's threads tell each other. On a GPU it lies in shared memory. */
typedef struct cc_coll_p2p_shared {
    volatile uint64_t launch;     /* The number of this launch. */
    volatile uint64_t unfinished; /* The latest sweep that found a work item waiting. */
    volatile uint64_t ready;      /* The latest sweep that found one ready. */
    volatile uint32_t work;       /* One of the work items that it found ready. */
    volatile uint32_t status;
    /* By block: whether this block does that block's work. */
    volatile bool owns[CCOMM_COLL_MAX_BLOCKS];
} cc_coll_p2p_shared_t;

typedef struct cc_coll_work_s {
    cc_coll_cursor_t *cursor;
    uint32_t first; /* The first entry of its queue. */
    uint32_t peer;
    uint32_t stream;
    bool is_send;
} cc_coll_work_t;

CCOMM_INLINE const cc_coll_entry_t *cc_coll_entries(const cc_coll_p2p_t *p2p)
{
    return p2p->table ? p2p->table : p2p->entries;
}

CCOMM_INLINE cc_coll_cursor_t *cc_coll_cursors(const cc_coll_p2p_t *p2p,
                                               const cc_coll_entry_t *entry)
{
    return p2p->cursors + (2u * entry->peer + entry->is_send) * p2p->streams;
}

/*
 * Work item `index`. Stream 0 of every queue comes first, so that short messages go to different
 * blocks.
 */
CCOMM_INLINE cc_coll_work_t cc_coll_work(const cc_coll_p2p_t *p2p, uint32_t index)
{
    const cc_coll_entry_t *entries = cc_coll_entries(p2p);
    uint32_t first = entries[index % p2p->queues].queue_start;
    uint32_t stream = index / p2p->queues;
    cc_coll_work_t work = {cc_coll_cursors(p2p, &entries[first]) + stream, first,
                           entries[first].peer, stream, entries[first].is_send != 0};
    return work;
}

CCOMM_INLINE uint32_t cc_coll_entry_streams(const cc_coll_p2p_t *p2p, const cc_coll_entry_t *entry)
{
    uint64_t wanted = entry->bytes / CC_COLL_STREAM_BYTES + 1;
    return wanted < p2p->streams ? (uint32_t)wanted : p2p->streams;
}

/* What remains of a stream's slice of a message. */
CCOMM_INLINE ccomm_range_t cc_coll_rest(const cc_coll_p2p_t *p2p, const cc_coll_entry_t *entry,
                                        uint32_t stream, uint64_t done)
{
    ccomm_range_t slice = ccomm_slice_range(
        ccomm_team_slice(ccomm_team_thread(), stream, cc_coll_entry_streams(p2p, entry)),
        entry->bytes);
    slice.offset += done;
    slice.bytes -= done;
    return slice;
}

CCOMM_INLINE uint32_t cc_coll_part_bytes(ccomm_pipe_t pipe, ccomm_range_t rest)
{
    return rest.bytes < pipe.capacity ? (uint32_t)rest.bytes : pipe.capacity;
}

CCOMM_INLINE uint64_t cc_coll_label(const cc_coll_cursor_t *cursor, const cc_coll_entry_t *entry)
{
    return cursor->messages % CC_COLL_LABEL_NUMBERS << CC_COLL_LABEL_SHIFT | entry->bytes;
}

CCOMM_INLINE void cc_coll_end_message(cc_coll_cursor_t *cursor, const cc_coll_entry_t *entry)
{
    cursor->messages++;
    cursor->done = 0;
    cursor->entry = entry->ends_queue ? CCOMM_NOWHERE : cursor->entry + 1;
}

/* Advances the cursor to the next message that uses this stream. Gives that message, or null. */
CCOMM_INLINE const cc_coll_entry_t *cc_coll_next_message(const cc_coll_p2p_t *p2p,
                                                         cc_coll_work_t work, uint64_t launch)
{
    cc_coll_cursor_t *cursor = work.cursor;
    if (cursor->launch != launch) {
        cc_coll_cursor_t fresh = {cursor->messages, launch, 0, work.first, false};
        *cursor = fresh;
    }
    CCOLL_NO_UNROLL
    while (cursor->entry != CCOMM_NOWHERE) {
        const cc_coll_entry_t *entry = cc_coll_entries(p2p) + cursor->entry;
        if (work.stream < cc_coll_entry_streams(p2p, entry))
            return entry;
        cc_coll_end_message(cursor, entry);
    }
    return 0;
}

/*
 * Gives CCOMM_OK if the next part can move now, CCOMM_PENDING if not, or the error of a mismatch.
 */
CCOMM_INLINE ccomm_status_t cc_coll_poll(const cc_coll_p2p_t *p2p, cc_coll_work_t work,
                                         const cc_coll_entry_t *entry)
{
    if (work.peer == p2p->launch.plan.peers.rank)
        return CCOMM_OK;
    ccomm_pipe_t pipe = ccomm_pipe_at(p2p->pipes[work.peer], work.stream);
    if (work.is_send) {
        ccomm_range_t rest = cc_coll_rest(p2p, entry, work.stream, work.cursor->done);
        return ccomm_pipe_has_room(pipe, cc_coll_part_bytes(pipe, rest)) ? CCOMM_OK : CCOMM_PENDING;
    }
    uint64_t wanted = cc_coll_label(work.cursor, entry);
    uint64_t label;
    if (!ccomm_pipe_peek(pipe, &label))
        return CCOMM_PENDING;
    if (label == wanted)
        return CCOMM_OK;
    if ((label ^ wanted) >> CC_COLL_LABEL_SHIFT == 0)
        return ccomm_refuse_length(pipe.channel, entry->bytes, label & CC_COLL_MAX_BYTES);
    /*
     * The part belongs to another message. Only stream 0 carries every message, so only it can tell
     * that the peer has skipped one.
     */
    return work.stream == 0 ? ccomm_refuse_skipped(pipe.channel) : CCOMM_PENDING;
}

/*
 * cc_coll_poll() for a block that has stalled, which also checks for timeouts, failures and skips.
 */
CCOLL_OUTLINE ccomm_status_t cc_coll_poll_stalled(const cc_coll_p2p_t *p2p, cc_coll_work_t work,
                                                  const cc_coll_entry_t *entry, uint64_t *since)
{
    const ccomm_plan_t *plan = &p2p->launch.plan;
    ccomm_status_t status = ccoll_own_failure(plan);
    if (status != CCOMM_OK || work.peer == plan->peers.rank)
        return status;
    ccomm_channel_t channel = ccomm_channel_at(p2p->pipes[work.peer].channel, work.stream);
    ccoll_stall_t stall = {*since, 0, CCOMM_OK, CCOMM_OK};
    bool ends = ccoll_should_stop(plan, channel, work.peer, &stall);
    *since = stall.since;
    bool is_past =
        ccoll_read_control(plan, work.peer,
                           work.is_send ? CCOLL_CONTROL_NEXT_RECEIVE : CCOLL_CONTROL_NEXT_SEND) >
        work.cursor->messages;
    status = cc_coll_poll(p2p, work, entry);
    if (status != CCOMM_PENDING || !(ends || is_past))
        return status;
    if (is_past)
        return ccomm_refuse_skipped(channel);
    return ccoll_fail_wait(plan, channel, &stall,
                           work.is_send ? CCOMM_CALL_SEND : CCOMM_CALL_RECEIVE, entry->bytes);
}

/* The whole team moves the next part of a work item that is ready, and then synchronises. */
CCOMM_INLINE ccomm_status_t cc_coll_move(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                         cc_coll_work_t work)
{
    cc_coll_cursor_t *cursor = work.cursor;
    const cc_coll_entry_t *entry = cc_coll_entries(p2p) + cursor->entry;
    ccomm_range_t rest = cc_coll_rest(p2p, entry, work.stream, cursor->done);
    uint64_t bytes = rest.bytes;
    ccomm_status_t status = CCOMM_OK;
    if (work.peer == p2p->launch.plan.peers.rank) {
        if (entry->to != entry->from && bytes != 0)
            ccomm_copy(team, entry->to + rest.offset, entry->from + rest.offset, bytes);
        ccomm_team_sync(team);
    } else {
        ccomm_pipe_t pipe = ccomm_pipe_at(p2p->pipes[work.peer], work.stream);
        bytes = cc_coll_part_bytes(pipe, rest);
        char *data = work.is_send ? (char *)entry->from : entry->to;
        if (team.rank == 0)
            ccomm_name_call(pipe.channel, work.is_send ? CCOMM_CALL_SEND : CCOMM_CALL_RECEIVE,
                            entry->bytes);
        status = ccomm_pipe_move_part(team, pipe, data ? data + rest.offset : data, (uint32_t)bytes,
                                      cc_coll_label(cursor, entry), work.is_send);
    }
    if (team.rank == 0) {
        cursor->done += bytes;
        cursor->has_moved = true;
        if (bytes == rest.bytes)
            cc_coll_end_message(cursor, entry);
    }
    ccomm_team_sync(team);
    return status;
}

/*
 * Each thread polls its work items until one is ready, and notes in `shared` what it has found.
 * `since` is null unless the block has stalled.
 */
CCOMM_INLINE void cc_coll_sweep(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                cc_coll_p2p_shared_t *shared, uint64_t sweep, uint64_t *since)
{
    uint32_t work_items = p2p->queues * p2p->streams;
    CCOLL_NO_UNROLL
    for (uint32_t turn = team.rank; turn < work_items; turn += team.size) {
        /* A team of one starts at another work item each time, so that none is starved. */
        uint32_t index = team.size == 1 ? (uint32_t)((turn + sweep) % work_items) : turn;
        if (!shared->owns[index % p2p->launch.plan.blocks])
            continue;
        cc_coll_work_t work = cc_coll_work(p2p, index);
        const cc_coll_entry_t *entry = cc_coll_next_message(p2p, work, shared->launch);
        if (!entry)
            continue;
        ccomm_status_t status =
            since ? cc_coll_poll_stalled(p2p, work, entry, since) : cc_coll_poll(p2p, work, entry);
        if (status == CCOMM_PENDING) {
            shared->unfinished = sweep;
            continue;
        }
        shared->ready = sweep;
        shared->work = index;
        if (status != CCOMM_OK)
            shared->status = status;
        return;
    }
}

CCOMM_INLINE uint64_t *cc_coll_p2p_state(const cc_coll_p2p_t *p2p, uint32_t owner)
{
    return ccoll_block_state(&p2p->launch.plan, p2p->launch.plan.blocks + owner);
}

/*
 * Steals the work of the blocks that have not started. A block adds 2 to its CCOLL_STATE_LAUNCHES
 * word as it starts, and a thief adds 1 beforehand, so a block that finds the word odd has lost its
 * work. Every launch has all the blocks, so their counts of launches agree.
 */
CCOMM_INLINE void cc_coll_steal_work(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                     cc_coll_p2p_shared_t *shared)
{
    uint64_t unstarted = 2 * (shared->launch - 1);
    CCOLL_NO_UNROLL
    for (uint32_t owner = team.rank; owner < p2p->launch.plan.blocks; owner += team.size)
        if (!shared->owns[owner])
            shared->owns[owner] = ccoll_compare_and_swap(
                cc_coll_p2p_state(p2p, owner) + CCOLL_STATE_LAUNCHES, unstarted, unstarted + 1);
    ccomm_team_sync(team);
}

/*
 * Flushes the ports that this block has sent on, so that the rank may exit as soon as its call has
 * ended. The status covers only the calling thread's share.
 */
CCOMM_INLINE ccomm_status_t cc_coll_flush(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                          const cc_coll_p2p_shared_t *shared)
{
    const ccomm_plan_t *plan = &p2p->launch.plan;
    uint32_t work_items = plan->scopes[CCOLL_ALL].has_ports ? p2p->queues * p2p->streams : 0;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t index = team.rank; index < work_items && status == CCOMM_OK; index += team.size) {
        cc_coll_work_t work = cc_coll_work(p2p, index);
        if (shared->owns[index % plan->blocks] && work.is_send && work.cursor->has_moved)
            status = ccoll_after_last_flush(ccomm_pipe_flush(
                ccomm_team_thread(), ccomm_pipe_at(p2p->pipes[work.peer], work.stream)));
    }
    return status;
}

CCOMM_INLINE ccomm_status_t cc_coll_run_work_items(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                                   cc_coll_p2p_shared_t *shared)
{
    uint64_t since = 0;
    uint32_t idle = 0;
    CCOLL_NO_UNROLL
    for (uint64_t sweep = 1;; sweep++) {
        bool has_stalled = idle % CC_COLL_SWEEPS_PER_CHECK == CC_COLL_SWEEPS_PER_CHECK - 1;
        if (idle == CC_COLL_SWEEPS_PER_CHECK - 1)
            cc_coll_steal_work(team, p2p, shared);
        cc_coll_sweep(team, p2p, shared, sweep, has_stalled ? &since : 0);
        ccomm_team_sync(team);
        bool is_unfinished = shared->unfinished == sweep;
        ccomm_status_t status = (ccomm_status_t)shared->status;
        if (status != CCOMM_OK)
            return status;
        if (shared->ready == sweep) {
            status = cc_coll_move(team, p2p, cc_coll_work(p2p, shared->work));
            if (status != CCOMM_OK)
                return status;
            since = idle = 0;
        } else if (is_unfinished) {
            /*
             * Every thread must have read this sweep's findings before the next sweep writes its
             * own.
             */
            ccomm_team_sync(team);
            idle++;
        } else {
            return cc_coll_flush(team, p2p, shared);
        }
    }
}

/* One block's work in a launch. A CPU rank runs the blocks in turn, as a crowded GPU would. */
CCOMM_INLINE ccomm_status_t cc_coll_run_p2p(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                            uint32_t block, cc_coll_p2p_shared_t *shared)
{
    const ccomm_plan_t *plan = &p2p->launch.plan;
    uint64_t *state = cc_coll_p2p_state(p2p, block);
    CCOLL_NO_UNROLL
    for (uint32_t owner = team.rank; owner < plan->blocks; owner += team.size)
        if (owner != block)
            shared->owns[owner] = false;
    /*
     * The last thread does this, so that it overlaps the claim, whose vote then makes `shared`
     * visible to all threads.
     */
    if (ccoll_rank_from_last(team) == 0) {
        uint64_t before = ccoll_fetch_add(state + CCOLL_STATE_LAUNCHES, 2);
        if (before & 1)
            ccoll_fetch_add(state + CCOLL_STATE_LAUNCHES, ~(uint64_t)0);
        shared->owns[block] = !(before & 1);
        shared->launch = before / 2 + 1;
        shared->ready = 0;
        shared->unfinished = 0;
        shared->status = CCOMM_OK;
    }
    ccomm_words_t words;
    ccomm_status_t status = ccoll_claim(team, plan, state, p2p->launch.generation, &words);
    if (status != CCOMM_OK)
        return status;
    return ccoll_release(team, plan, state, 0, 0, cc_coll_run_work_items(team, p2p, shared));
}

CCOMM_INLINE void cc_coll_skip_transfers(const cc_coll_p2p_t *p2p)
{
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < p2p->count; i++) {
        const cc_coll_entry_t *entry = cc_coll_entries(p2p) + i;
        cc_coll_cursor_t *cursors = cc_coll_cursors(p2p, entry);
        for (uint32_t stream = 0; stream < p2p->streams; stream++)
            cursors[stream].messages++;
        if (entry->ends_queue)
            ccoll_write_control(&p2p->launch.plan, entry->peer,
                                entry->is_send ? CCOLL_CONTROL_NEXT_SEND
                                               : CCOLL_CONTROL_NEXT_RECEIVE,
                                cursors->messages);
    }
}

/* One block's work in a launch that `skips`. One thread does it, and waits for no peer. */
CCOMM_INLINE void cc_coll_skip_p2p(const cc_coll_p2p_t *p2p, uint32_t block)
{
    const ccomm_plan_t *plan = &p2p->launch.plan;
    uint64_t *state = ccoll_block_state(plan, block);
    uint64_t calls = p2p->skipped_calls;
    ccomm_words_t words;
    if (ccoll_claim(ccomm_team_thread(), plan, state, p2p->launch.generation, &words) != CCOMM_OK)
        return;
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; block == 0 && calls != 0 && rank < plan->peers.size; rank++)
        ccoll_write_control(plan, rank, CCOLL_CONTROL_NEXT_CALL, words.second + calls + 1);
    if (block == 0)
        cc_coll_skip_transfers(p2p);
    ccoll_release(ccomm_team_thread(), plan, state, (uint32_t)words.first, words.second + calls,
                  CCOMM_OK);
}

#endif
