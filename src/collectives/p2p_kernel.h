/*
 * The device code of a group of sends and receives, which runs as one launch over a pipe to each
 * rank.
 *
 * The transfers with one peer in one direction form a queue, and a long message is sliced over the
 * pipe's streams. One stream of one queue is a work item. A message moves in parts, whose label
 * holds the whole message's length and number, which the receiver compares with its own.
 *
 * The work items are dealt to the blocks in turn, and each block's to its teams of warps, which run
 * side by side. A team's first thread, its leader, sweeps over the team's work items until one is
 * ready, and the whole team then moves one part of that. So no work item ever waits for another.
 * Usually a team has only one, whose cursor and pipe it loads once. The leader keeps them in shared
 * memory, which leaves the registers to the data.
 *
 * A team that stalls steals the work of the blocks that have not started, since those may be
 * waiting for its block's place on the GPU. It then interrupts the block's other teams, and all
 * start again with their share of the stolen work. So a launch ends even if only one block can run
 * at a time.
 */
#ifndef CC_COLLECTIVES_P2P_KERNEL_H
#define CC_COLLECTIVES_P2P_KERNEL_H

#include <ccomm/collectives/block.h>

#include "executor.h"

enum {
    CC_COLL_P2P_ENTRIES = 64,
    CC_COLL_MAX_STREAMS = 8,
    /* A block has 15 named barriers, and its 16 warps divide evenly among 8 teams. */
    CC_COLL_MAX_TEAMS = 8,
    CC_COLL_STREAM_BYTES = 16 << 10, /* A message gets one more stream for this many bytes. */
    CC_COLL_LABEL_SHIFT = 48, /* A label has 14 bits of the message's number above its length. */
    CC_COLL_LABEL_NUMBERS = 1 << 14,
    CC_COLL_SWEEPS_PER_CHECK = 32,
    CC_COLL_POLLS_IF_ALONE = 8, /* The polls in each sweep of a team that has one work item. */
    /* Up to this many ranks, the pipes and cursors of a destroyed object stay readable. */
    CC_COLL_QUARANTINED_RANKS = 1024,
};

/*
 * One transfer. A send has no `to`, and a receive no `from`. A copy within the rank is a receive
 * with both. Entry q is the first of queue q, and the queues are sorted by their number of streams.
 */
typedef struct cc_coll_entry {
    const char *from;
    char *to;
    uint64_t bytes;
    uint32_t next; /* The queue's next entry, which has a higher index, or CCOMM_NOWHERE. */
    uint16_t peer;
    uint8_t is_send;
    uint8_t sort_key; /* Only the host uses this. */
} cc_coll_entry_t;

/* How far a work item has come. It lies in scratch, and only `messages` outlasts a launch. */
typedef struct __attribute__((aligned(16))) cc_coll_cursor {
    /* The queue's finished or skipped messages, even those that did not use this stream. */
    uint64_t messages;
    uint64_t launch; /* The launch to which the fields below belong. */
    uint64_t done;   /* The bytes moved of this stream's slice of the current message. */
    uint32_t entry;  /* The current message, or CCOMM_NOWHERE after the last. */
} cc_coll_cursor_t;

typedef struct cc_coll_p2p {
    cc_coll_launch_t launch; /* Its plan describes no call, but gives the object's tables. */
    const ccomm_pipe_t *pipes;
    cc_coll_cursor_t *cursors;
    /* The kernel reads the entries here, or from `entries` if this is null. */
    cc_coll_entry_t *table;
    uint64_t table_entries;
    uint64_t skipped_calls;
    uint32_t streams;
    uint32_t count;
    uint32_t work_items;
    uint32_t blocks; /* Those that are launched, which may be fewer than the plan's. */
    uint32_t teams;  /* In each block. */
    /* Element i counts the queues whose longest message uses i + 1 streams. */
    uint32_t queues[CC_COLL_MAX_STREAMS];
    /*
     * The launch moves nothing. It counts its entries and `skipped_calls` as skipped, and tells the
     * peers.
     */
    bool skips;
    bool runs_beside;
    cc_coll_entry_t entries[CC_COLL_P2P_ENTRIES];
} cc_coll_p2p_t;

typedef struct cc_coll_work_s {
    uint32_t index; /* CCOMM_NOWHERE if no work item is loaded. */
    uint32_t queue;
    uint32_t stream;
    uint32_t streams; /* The number of its queue's streams that are work items. */
    cc_coll_cursor_t *saved_cursor;
    cc_coll_cursor_t cursor;
    ccomm_pipe_t pipe;
} cc_coll_work_t;

/* What a work item moves next. */
typedef struct cc_coll_part_s {
    cc_coll_entry_t entry;
    ccomm_range_t range;
    bool is_last; /* Of this stream's slice of the message. */
} cc_coll_part_t;

typedef enum cc_coll_action {
    CC_COLL_MOVE, /* The part in the team's state. */
    CC_COLL_STEAL,
    CC_COLL_STOP, /* With the status in the team's state. */
} cc_coll_action_t;

/* Once the block has started, only the team's leader writes this, while the others wait. */
typedef struct cc_coll_team_state {
    cc_coll_work_t work;
    cc_coll_part_t part;
    cc_coll_action_t action;
    ccomm_status_t status;
    uint32_t first;       /* The team's first work item. */
    uint32_t next;        /* The work item at which the sweep goes on. */
    uint32_t idle_sweeps; /* Those that have begun since the team last moved a part. */
    bool is_unfinished;   /* This sweep has found a work item with parts left. */
    bool has_first_part;  /* `work` and `part` were made ready as the block started. */
    uint64_t stalled_since;
    ccomm_cpu_team_t cpu_barrier; /* A block of several CPU threads must start it as zeros. */
} cc_coll_team_state_t;

/* What a block's threads tell each other. On a GPU it lies in shared memory. */
typedef struct cc_coll_p2p_shared {
    uint64_t launch;         /* The number of this launch. */
    uint32_t is_interrupted; /* A team has failed or has stolen work, so the others must stop. */
    bool has_stolen;         /* The teams have started again, with other blocks' work too. */
    /* By block: whether this block does that block's work. */
    bool owns[CCOMM_COLL_MAX_BLOCKS];
    cc_coll_team_state_t teams[CC_COLL_MAX_TEAMS];
} cc_coll_p2p_shared_t;

CCOMM_INLINE cc_coll_entry_t cc_coll_entry(const cc_coll_p2p_t *p2p, uint32_t index)
{
    /* A choice between two pointers would read the arguments through memory, and not the cache. */
    cc_coll_entry_t entry = p2p->entries[index % CC_COLL_P2P_ENTRIES];
    if (p2p->table)
        entry = p2p->table[index];
    return entry;
}

CCOMM_INLINE cc_coll_cursor_t *cc_coll_cursors(const cc_coll_p2p_t *p2p, cc_coll_entry_t entry)
{
    return p2p->cursors + (2u * entry.peer + entry.is_send) * p2p->streams;
}

CCOMM_INLINE uint32_t cc_coll_message_streams(const cc_coll_p2p_t *p2p, uint64_t bytes)
{
    uint64_t wanted = bytes == 0 ? 1 : (bytes - 1) / CC_COLL_STREAM_BYTES + 1;
    return wanted < p2p->streams ? (uint32_t)wanted : p2p->streams;
}

/* A queue's streams have consecutive indexes, so they go to different blocks. */
CCOMM_INLINE void cc_coll_locate_work(const cc_coll_p2p_t *p2p, uint32_t index,
                                      cc_coll_work_t *work)
{
    work->index = index;
    work->queue = 0;
    CCOLL_NO_UNROLL
    for (work->streams = 1; index >= work->streams * p2p->queues[work->streams - 1];
         work->streams++) {
        index -= work->streams * p2p->queues[work->streams - 1];
        work->queue += p2p->queues[work->streams - 1];
    }
    work->queue += index / work->streams;
    work->stream = index % work->streams;
}

CCOMM_INLINE void cc_coll_load_work(const cc_coll_p2p_t *p2p, cc_coll_work_t *work)
{
    cc_coll_entry_t first = cc_coll_entry(p2p, work->queue);
    work->saved_cursor = cc_coll_cursors(p2p, first) + work->stream;
    work->cursor = *work->saved_cursor;
    work->pipe = p2p->pipes[first.peer];
}

/*
 * Moves a cursor to the first message from its current one on that uses the stream, and gives that
 * message unless there is none.
 */
CCOMM_INLINE bool cc_coll_find_message(const cc_coll_p2p_t *p2p, cc_coll_work_t *work,
                                       cc_coll_entry_t *entry)
{
    CCOLL_NO_UNROLL
    for (; work->cursor.entry != CCOMM_NOWHERE; work->cursor.entry = entry->next) {
        *entry = cc_coll_entry(p2p, work->cursor.entry);
        if (work->stream < cc_coll_message_streams(p2p, entry->bytes))
            return true;
        work->cursor.messages++;
    }
    return false;
}

CCOMM_INLINE bool cc_coll_is_copy(const cc_coll_p2p_t *p2p, cc_coll_entry_t entry)
{
    return entry.peer == p2p->launch.plan.peers.rank;
}

CCOMM_INLINE ccomm_range_t cc_coll_slice(const cc_coll_p2p_t *p2p, uint32_t stream, uint64_t bytes)
{
    return ccomm_slice_range(
        ccomm_team_slice(ccomm_team_thread(), stream, cc_coll_message_streams(p2p, bytes)), bytes);
}

/* Gives the work item's next part, unless it has finished. */
CCOMM_INLINE bool cc_coll_find_part(const cc_coll_p2p_t *p2p, cc_coll_work_t *work, uint64_t launch,
                                    cc_coll_part_t *part)
{
    if (work->cursor.launch != launch) {
        cc_coll_cursor_t fresh = {work->cursor.messages, launch, 0, work->queue};
        work->cursor = fresh;
    }
    if (!cc_coll_find_message(p2p, work, &part->entry))
        return false;
    ccomm_range_t slice = cc_coll_slice(p2p, work->stream, part->entry.bytes);
    uint64_t left = slice.bytes - work->cursor.done;
    part->is_last = left <= work->pipe.capacity || cc_coll_is_copy(p2p, part->entry);
    part->range.offset = slice.offset + work->cursor.done;
    part->range.bytes = part->is_last ? left : work->pipe.capacity;
    return true;
}

CCOMM_INLINE uint64_t cc_coll_label(const cc_coll_work_t *work, const cc_coll_part_t *part)
{
    return work->cursor.messages % CC_COLL_LABEL_NUMBERS << CC_COLL_LABEL_SHIFT | part->entry.bytes;
}

CCOMM_INLINE ccomm_call_t cc_coll_call(const cc_coll_entry_t *entry)
{
    return entry->is_send ? CCOMM_CALL_SEND : CCOMM_CALL_RECEIVE;
}

/*
 * Gives CCOMM_OK if the part can move now, CCOMM_PENDING if it cannot after `polls`, or the error
 * of a mismatch.
 */
CCOMM_INLINE ccomm_status_t cc_coll_poll(const cc_coll_work_t *work, const cc_coll_part_t *part,
                                         uint32_t polls)
{
    ccomm_pipe_t pipe = ccomm_pipe_at(work->pipe, work->stream);
    bool is_send = part->entry.is_send;
    uint32_t bytes = (uint32_t)part->range.bytes;
    uint64_t wanted = cc_coll_label(work, part);
    uint64_t label = wanted;
    CCOLL_NO_UNROLL
    while (!(is_send ? ccomm_pipe_has_room(pipe, bytes) : ccomm_pipe_peek(pipe, &label)))
        if (--polls == 0)
            return CCOMM_PENDING;
    if (label == wanted)
        return CCOMM_OK;
    if ((label ^ wanted) >> CC_COLL_LABEL_SHIFT == 0)
        return ccomm_refuse_length(pipe.channel, part->entry.bytes, label & CC_COLL_MAX_BYTES);
    /*
     * The part belongs to another message. Only stream 0 carries every message, so only it can tell
     * that the peer has skipped one.
     */
    return work->stream == 0 ? ccomm_refuse_skipped(pipe.channel) : CCOMM_PENDING;
}

/* Polls for a team that has stalled, and also checks for timeouts, failures and skips. */
CCOLL_OUTLINE ccomm_status_t cc_coll_poll_stalled(const ccomm_plan_t *plan,
                                                  cc_coll_team_state_t *own)
{
    const cc_coll_entry_t *entry = &own->part.entry;
    ccomm_status_t status = ccoll_own_failure(plan);
    if (status != CCOMM_OK)
        return status;
    ccomm_channel_t channel = ccomm_channel_at(own->work.pipe.channel, own->work.stream);
    ccoll_stall_t stall = {own->stalled_since, 0, CCOMM_OK, CCOMM_OK};
    bool ends = ccoll_should_stop(plan, channel, entry->peer, &stall);
    own->stalled_since = stall.since;
    uint32_t word = entry->is_send ? CCOLL_CONTROL_NEXT_RECEIVE : CCOLL_CONTROL_NEXT_SEND;
    bool is_past = ccoll_read_control(plan, entry->peer, word) > own->work.cursor.messages;
    status = cc_coll_poll(&own->work, &own->part, 1);
    if (status != CCOMM_PENDING || !(ends || is_past))
        return status;
    if (is_past)
        return ccomm_refuse_skipped(channel);
    return ccoll_fail_wait(plan, channel, &stall, cc_coll_call(entry), entry->bytes);
}

/* The whole team moves a part that is ready. Unless that fails, it ends synchronised. */
CCOMM_INLINE ccomm_status_t cc_coll_move(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                         const cc_coll_work_t *work, const cc_coll_part_t *part)
{
    const cc_coll_entry_t *entry = &part->entry;
    ccomm_range_t range = part->range;
    if (cc_coll_is_copy(p2p, *entry)) {
        if (entry->to != entry->from && range.bytes != 0)
            ccomm_copy(team, entry->to + range.offset, entry->from + range.offset, range.bytes);
        ccomm_team_sync(team);
        return CCOMM_OK;
    }
    ccomm_pipe_t pipe = ccomm_pipe_at(work->pipe, work->stream);
    char *data = entry->is_send ? (char *)entry->from : entry->to;
    if (team.rank == 0)
        ccomm_name_call(pipe.channel, cc_coll_call(entry), entry->bytes);
    return ccomm_pipe_move_part(team, pipe, data ? data + range.offset : data,
                                (uint32_t)range.bytes, cc_coll_label(work, part), entry->is_send);
}

/* Counts the part that has just moved, and saves the cursor. The leader calls it. */
CCOMM_INLINE void cc_coll_end_part(const cc_coll_p2p_t *p2p, cc_coll_team_state_t *own)
{
    cc_coll_work_t *work = &own->work;
    cc_coll_cursor_t *cursor = &work->cursor;
    bool has_more = true;
    cursor->done += own->part.range.bytes;
    if (own->part.is_last) {
        cursor->messages++;
        cursor->done = 0;
        cursor->entry = own->part.entry.next;
        has_more = cc_coll_find_message(p2p, work, &own->part.entry);
    }
    *work->saved_cursor = *cursor;
    /* Stream 0 also counts the messages for the streams that this launch does not use. */
    if (!has_more && work->stream == 0) {
        CCOLL_NO_UNROLL
        for (uint32_t stream = work->streams; stream < p2p->streams; stream++)
            work->saved_cursor[stream].messages = cursor->messages;
    }
    own->is_unfinished |= has_more;
    own->idle_sweeps = 0;
    own->stalled_since = 0;
}

/*
 * Work item i is in row i / blocks, and belongs to block i % blocks. The rows are dealt to the
 * teams in turn. This gives a team's next work item, or `work_items` or more after its last.
 */
CCOMM_INLINE uint32_t cc_coll_next_work(const cc_coll_p2p_t *p2p,
                                        const cc_coll_p2p_shared_t *shared, uint32_t index)
{
    if (!CCOLL_UNLIKELY(shared->has_stolen))
        return index + p2p->teams * p2p->blocks;
    CCOLL_NO_UNROLL
    do {
        if (++index % p2p->blocks == 0)
            index += (p2p->teams - 1) * p2p->blocks;
    } while (!shared->owns[index % p2p->blocks]);
    return index;
}

CCOMM_INLINE void cc_coll_set_interrupted(cc_coll_p2p_shared_t *shared, bool is_interrupted)
{
#ifdef __CUDA_ARCH__
    *(volatile uint32_t *)&shared->is_interrupted = is_interrupted;
#else
    __atomic_store_n(&shared->is_interrupted, is_interrupted, __ATOMIC_RELAXED);
#endif
}

CCOMM_INLINE bool cc_coll_is_interrupted(const cc_coll_p2p_shared_t *shared)
{
#ifdef __CUDA_ARCH__
    return *(const volatile uint32_t *)&shared->is_interrupted;
#else
    return __atomic_load_n(&shared->is_interrupted, __ATOMIC_RELAXED);
#endif
}

/* Gives CCOMM_OK if the work item's next part is ready, which it leaves in `own`. */
CCOMM_INLINE ccomm_status_t cc_coll_visit(const cc_coll_p2p_t *p2p,
                                          const cc_coll_p2p_shared_t *shared,
                                          cc_coll_team_state_t *own, uint32_t index)
{
    if (index != own->work.index) {
        cc_coll_locate_work(p2p, index, &own->work);
        cc_coll_load_work(p2p, &own->work);
    }
    if (!cc_coll_find_part(p2p, &own->work, shared->launch, &own->part))
        return CCOMM_PENDING;
    if (cc_coll_is_copy(p2p, own->part.entry))
        return CCOMM_OK;
    bool is_alone = index == own->first && own->next >= p2p->work_items;
    bool has_stalled = own->idle_sweeps != 0 && own->idle_sweeps % CC_COLL_SWEEPS_PER_CHECK == 0;
    ccomm_status_t status =
        CCOLL_UNLIKELY(has_stalled)
            ? cc_coll_poll_stalled(&p2p->launch.plan, own)
            : cc_coll_poll(&own->work, &own->part, is_alone ? CC_COLL_POLLS_IF_ALONE : 1);
    own->is_unfinished |= status == CCOMM_PENDING;
    return status;
}

/*
 * The leader sweeps until the team has something to do. A team stops with CCOMM_PENDING if it was
 * interrupted.
 */
CCOMM_INLINE cc_coll_action_t cc_coll_sweep(const cc_coll_p2p_t *p2p,
                                            const cc_coll_p2p_shared_t *shared,
                                            cc_coll_team_state_t *own)
{
    if (own->has_first_part) {
        own->has_first_part = false;
        own->work.cursor.messages += own->work.saved_cursor->messages;
        own->work.cursor.launch = shared->launch;
        own->status = cc_coll_is_copy(p2p, own->part.entry)
                          ? CCOMM_OK
                          : cc_coll_poll(&own->work, &own->part, CC_COLL_POLLS_IF_ALONE);
        if (own->status != CCOMM_PENDING) {
            own->next = own->first + p2p->teams * p2p->blocks;
            return own->status == CCOMM_OK ? CC_COLL_MOVE : CC_COLL_STOP;
        }
    }
    CCOLL_NO_UNROLL
    for (;;) {
        if (own->next >= p2p->work_items) {
            own->status = cc_coll_is_interrupted(shared) ? CCOMM_PENDING : CCOMM_OK;
            if (own->status != CCOMM_OK || !own->is_unfinished)
                return CC_COLL_STOP;
            own->next = own->first;
            own->is_unfinished = false;
            if (++own->idle_sweeps == CC_COLL_SWEEPS_PER_CHECK && !shared->has_stolen)
                return CC_COLL_STEAL;
        }
        uint32_t index = own->next;
        own->next = cc_coll_next_work(p2p, shared, index);
        own->status = cc_coll_visit(p2p, shared, own, index);
        if (own->status != CCOMM_PENDING)
            return own->status == CCOMM_OK ? CC_COLL_MOVE : CC_COLL_STOP;
    }
}

CCOMM_INLINE uint64_t *cc_coll_p2p_state(const cc_coll_p2p_t *p2p, uint32_t owner)
{
    return ccoll_block_state(&p2p->launch.plan, p2p->launch.plan.blocks + owner);
}

/*
 * Steals the work of the blocks that have not started. A block adds 2 to its CCOLL_STATE_LAUNCHES
 * word as it starts, and a thief adds 1 beforehand, so a block that finds the word odd has lost its
 * work.
 */
CCOMM_INLINE void cc_coll_steal_work(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                     cc_coll_p2p_shared_t *shared)
{
    uint64_t unstarted = 2 * (shared->launch - 1);
    CCOLL_NO_UNROLL
    for (uint32_t owner = team.rank; owner < p2p->blocks; owner += team.size) {
        if (ccoll_compare_and_swap(cc_coll_p2p_state(p2p, owner) + CCOLL_STATE_LAUNCHES, unstarted,
                                   unstarted + 1)) {
            shared->owns[owner] = true;
            cc_coll_set_interrupted(shared, true);
        }
    }
    ccomm_team_sync(team);
}

/* Team `index` does its work items, and gives CCOMM_PENDING if it was interrupted. */
CCOMM_INLINE ccomm_status_t cc_coll_run_team(ccomm_team_t team, const cc_coll_p2p_t *p2p,
                                             uint32_t block, uint32_t index,
                                             cc_coll_p2p_shared_t *shared)
{
    cc_coll_team_state_t *own = &shared->teams[index];
    if (team.rank == 0) {
        own->first = index * p2p->blocks + (shared->has_stolen ? 0 : block);
        if (shared->has_stolen && !shared->owns[0])
            own->first = cc_coll_next_work(p2p, shared, own->first);
        own->next = own->first;
        own->idle_sweeps = 0;
        own->is_unfinished = false;
        own->stalled_since = 0;
    }
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK) {
        if (team.rank == 0)
            own->action = cc_coll_sweep(p2p, shared, own);
        ccomm_team_sync(team);
        if (own->action == CC_COLL_STOP) {
            status = own->status;
            break;
        }
        if (CCOLL_UNLIKELY(own->action == CC_COLL_STEAL)) {
            cc_coll_steal_work(team, p2p, shared);
            continue;
        }
        status = cc_coll_move(team, p2p, &own->work, &own->part);
        if (team.rank == 0 && status == CCOMM_OK)
            cc_coll_end_part(p2p, own);
    }
    if (CCOLL_UNLIKELY(status != CCOMM_OK))
        cc_coll_set_interrupted(shared, true);
    return status;
}

/*
 * Flushes the ports that this block has sent on, so that the rank may exit as soon as its call has
 * ended. The status covers only the calling thread's share.
 */
CCOLL_OUTLINE ccomm_status_t cc_coll_flush(const cc_coll_p2p_t *p2p,
                                           const cc_coll_p2p_shared_t *shared, uint32_t first,
                                           uint32_t stride)
{
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t index = first; index < p2p->work_items && status == CCOMM_OK; index += stride) {
        cc_coll_work_t work;
        cc_coll_locate_work(p2p, index, &work);
        cc_coll_entry_t entry = cc_coll_entry(p2p, work.queue);
        if (shared->owns[index % p2p->blocks] && entry.is_send)
            status = ccoll_after_last_flush(ccomm_pipe_flush(
                ccomm_team_thread(), ccomm_pipe_at(p2p->pipes[entry.peer], work.stream)));
    }
    return status;
}

/*
 * Gives the calling thread's team, and its index, which is `teams` or more for a spare warp. A CPU
 * thread stands for a warp, so that tests can run the division into teams.
 */
CCOMM_INLINE ccomm_team_t cc_coll_join_team(ccomm_team_t threads, const cc_coll_p2p_t *p2p,
                                            cc_coll_p2p_shared_t *shared, uint32_t *index)
{
#ifdef __CUDA_ARCH__
    (void)shared;
    uint32_t warps = CC_COLL_THREADS / 32 / p2p->teams;
    *index = threads.rank / 32 / warps;
    return ccomm_team_warps(*index * warps, warps, *index + 1);
#else
    uint32_t size = threads.size / p2p->teams;
    *index = threads.rank / size;
    if (threads.size == 1 || *index >= p2p->teams)
        return threads;
    return ccomm_team_cpu(&shared->teams[*index].cpu_barrier, threads.rank % size, size);
#endif
}

/*
 * Works out a team's first part from what never changes, which a GPU does while the kernel before
 * is still running. It does so only if no load can fault on a destroyed object.
 */
CCOMM_INLINE bool cc_coll_plan_first_part(const cc_coll_p2p_t *p2p, uint32_t index,
                                          cc_coll_work_t *work, cc_coll_part_t *part)
{
    if (index >= p2p->work_items || p2p->table ||
        p2p->launch.plan.peers.size > CC_COLL_QUARANTINED_RANKS)
        return false;
    cc_coll_locate_work(p2p, index, work);
    cc_coll_entry_t first = p2p->entries[work->queue];
    cc_coll_cursor_t fresh = {0, 0, 0, work->queue};
    work->saved_cursor = cc_coll_cursors(p2p, first) + work->stream;
    work->cursor = fresh;
    work->pipe = p2p->pipes[first.peer];
    return cc_coll_find_part(p2p, work, 0, part);
}

/* A team's last warp prepares its first part, and starts the loads that this will need. */
CCOMM_INLINE void cc_coll_prepare_team(ccomm_team_t warp, const cc_coll_p2p_t *p2p, uint32_t index,
                                       cc_coll_team_state_t *own)
{
    cc_coll_work_t work;
    cc_coll_part_t part;
    bool has_part = cc_coll_plan_first_part(p2p, index, &work, &part);
    if (warp.rank == 0) {
        own->has_first_part = has_part;
        own->work.index = CCOMM_NOWHERE;
    }
    if (!has_part)
        return;
    if (warp.rank == 0) {
        own->work = work;
        own->part = part;
    }
    ccoll_await_earlier_kernels();
    if (!cc_coll_is_copy(p2p, part.entry)) {
        const char *state = (const char *)(work.pipe.channel.state + work.stream);
        ccoll_prefetch(state + warp.rank * CCOLL_SECTOR_BYTES % sizeof *work.pipe.channel.state);
    }
    ccoll_prefetch((const char *)work.saved_cursor);
    CCOLL_EACH(4)
    {
        uint32_t ahead = (i * warp.size + warp.rank) * CCOLL_SECTOR_BYTES;
        if (part.entry.from && ahead < part.range.bytes)
            ccoll_prefetch(part.entry.from + part.range.offset + ahead);
    }
}

/*
 * Counts this launch in the block's state, and fills in `shared`. Other warps do what must
 * wait for memory, so that it overlaps the first thread's claim, whose vote then makes `shared`
 * visible to all.
 */
CCOMM_INLINE void cc_coll_start_block(ccomm_team_t threads, ccomm_team_t team, uint32_t index,
                                      const cc_coll_p2p_t *p2p, uint32_t block,
                                      cc_coll_p2p_shared_t *shared)
{
    ccomm_team_t warp = ccomm_team_warp();
    if (index < p2p->teams && ccoll_rank_from_last(team) < warp.size)
        cc_coll_prepare_team(warp, p2p, index * p2p->blocks + block, &shared->teams[index]);
    cc_coll_await_turn(&p2p->launch);

    uint64_t *launches = cc_coll_p2p_state(p2p, block) + CCOLL_STATE_LAUNCHES;
    bool counts = threads.rank == threads.size / 2;
    uint64_t before = counts ? ccoll_fetch_add(launches, 2) : 0;
    CCOLL_NO_UNROLL
    for (uint32_t owner = threads.rank; owner < p2p->launch.plan.blocks; owner += threads.size) {
        if (owner != block)
            shared->owns[owner] = false;
        /* All blocks' counts must agree, so block 0 counts for those that were not launched. */
        if (block == 0 && owner >= p2p->blocks)
            ccoll_fetch_add(cc_coll_p2p_state(p2p, owner) + CCOLL_STATE_LAUNCHES, 2);
    }
    if (!counts)
        return;
    if (before & 1)
        ccoll_fetch_add(launches, ~(uint64_t)0);
    shared->owns[block] = !(before & 1);
    shared->launch = before / 2 + 1;
    shared->has_stolen = false;
    cc_coll_set_interrupted(shared, false);
}

/*
 * One block's work in a launch. `threads` has at least a warp for each team. A CPU rank runs the
 * blocks in turn, as a crowded GPU would.
 */
CCOMM_INLINE ccomm_status_t cc_coll_run_p2p(ccomm_team_t threads, const cc_coll_p2p_t *p2p,
                                            uint32_t block, cc_coll_p2p_shared_t *shared)
{
    const ccomm_plan_t *plan = &p2p->launch.plan;
    uint64_t *state = cc_coll_p2p_state(p2p, block);
    uint32_t index;
    ccomm_team_t team = cc_coll_join_team(threads, p2p, shared, &index);
    bool is_spare = index >= p2p->teams;
    cc_coll_start_block(threads, team, index, p2p, block, shared);
    ccomm_words_t words;
    ccomm_status_t status = ccoll_claim(threads, plan, state, p2p->launch.generation, &words);
    if (status != CCOMM_OK)
        return status;

    CCOLL_NO_UNROLL
    while (shared->owns[block]) {
        status = ccomm_team_agree(
            threads, is_spare ? CCOMM_OK : cc_coll_run_team(team, p2p, block, index, shared));
        if (!CCOLL_UNLIKELY(status == CCOMM_PENDING))
            break;
        if (threads.rank == 0) {
            shared->has_stolen = true;
            cc_coll_set_interrupted(shared, false);
        }
        ccomm_team_sync(threads);
    }
    if (status == CCOMM_OK && plan->scopes[CCOLL_ALL].has_ports)
        status = cc_coll_flush(p2p, shared, threads.rank, threads.size);
    return ccoll_release(threads, plan, state, 0, 0, status);
}

CCOMM_INLINE void cc_coll_skip_transfers(const cc_coll_p2p_t *p2p)
{
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < p2p->count; i++) {
        cc_coll_entry_t entry = cc_coll_entry(p2p, i);
        cc_coll_cursor_t *cursors = cc_coll_cursors(p2p, entry);
        for (uint32_t stream = 0; stream < p2p->streams; stream++)
            cursors[stream].messages++;
        if (entry.next == CCOMM_NOWHERE)
            ccoll_write_control(&p2p->launch.plan, entry.peer,
                                entry.is_send ? CCOLL_CONTROL_NEXT_SEND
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
