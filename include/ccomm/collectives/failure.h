/*
 * Claiming and releasing a block's state, and keeping a failed call's output from spreading to
 * other ranks as if it were data.
 *
 * The first block of an object that fails announces that to three parties:
 * - every peer, through a control word that their stalled waits read;
 * - the host, through the context's failure table;
 * - the context's later kernels, by raising the context's count of failures. A block that starts
 *   compares that count with the one that it saw last, and reads the table only if they differ.
 *
 * A launch that was queued before the program saw a failure may have the failed call's output as
 * its input, so it must fail too, and send nothing. A launch that was made afterwards may run. To
 * tell the two apart, the host keeps a generation number, which it raises whenever the program has
 * seen an error. Each launch carries the generation in which it was made, and the table has the
 * generation that began when each failure was seen.
 */
#ifndef CCOMM_COLLECTIVES_FAILURE_H
#define CCOMM_COLLECTIVES_FAILURE_H

#include <ccomm/collectives/scratch_layout.h>

/*
 * The library does not see the launch of a plan or a graph, so those carry one of these two values,
 * which stand for the replay generation in the object's entry of the table. After the program has
 * seen an error, the host renews that word as soon as no earlier replay is still queued.
 */
#define CCOLL_GENERATION_OF_PLAN (~(uint64_t)2)
#define CCOLL_GENERATION_OF_GRAPH (~(uint64_t)1)

/*
 * For work that cannot have been queued behind a failure, such as a CPU rank's call, and for work
 * that moves no data.
 */
#define CCOLL_GENERATION_UNQUEUED (~(uint64_t)0)

/* No wait ever uses the last channel to a rank, so a failed wait cannot have poisoned it. */
CCOMM_INLINE ccomm_channel_t ccoll_control_channel(const ccomm_plan_t *plan, uint32_t rank)
{
    return ccomm_peer_channel(plan->peers, rank, plan->peers.channels - 1);
}

/*
 * The status is ignored: if a port fails to carry the word, the rank is lost, and the waits for
 * that rank find that out.
 */
CCOLL_OUTLINE void ccoll_put_mailbox(const ccomm_plan_t *plan, uint32_t rank, uint32_t channel,
                                     uint32_t word, uint64_t value)
{
    ccomm_put_mailbox(ccomm_peer_channel(plan->peers, rank, channel), word, value);
}

/* Sets a control word at a peer. It arrives after all that this rank's earlier calls sent there. */
CCOMM_INLINE void ccoll_write_control(const ccomm_plan_t *plan, uint32_t rank, uint32_t word,
                                      uint64_t value)
{
    if (rank != plan->peers.rank)
        ccoll_put_mailbox(plan, rank, plan->peers.channels - 1, word, value);
}

/* Reads a control word that `rank` has written to this rank. */
CCOMM_INLINE uint64_t ccoll_read_control(const ccomm_plan_t *plan, uint32_t rank, uint32_t word)
{
    return ccoll_load_acquire(plan->mailboxes[rank].in +
                              ((plan->peers.channels - 1) * CCOMM_MAILBOX_PITCH + word));
}

CCOMM_INLINE ccomm_status_t ccoll_own_failure(const ccomm_plan_t *plan)
{
    return (ccomm_status_t)ccoll_load_acquire(plan->states + CCOLL_STATE_FAILURE);
}

/*
 * Records a failure, which ends this rank's stalled waits in every block. A wait that fails does
 * only this, because a deeper call would take registers from the loops around the wait.
 * ccoll_release() announces the failure later.
 */
CCOMM_INLINE ccomm_status_t ccoll_stop_waits(const ccomm_plan_t *plan, ccomm_status_t status)
{
    ccoll_compare_and_swap(plan->states + CCOLL_STATE_FAILURE, 0, status);
    return status;
}

/*
 * Fails the object for good, and announces that. One thread calls it, and only the object's first
 * failure has any effect.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_fail_object(const ccomm_plan_t *plan, ccomm_status_t status,
                                               uint32_t flags)
{
    ccoll_stop_waits(plan, status);
    if (!ccoll_compare_and_swap(plan->states + CCOLL_STATE_ANNOUNCED, 0, 1))
        return status;
    ccoll_store_release(plan->failure_table + plan->failure_index * CCOLL_FAILURE_ENTRY_WORDS,
                        status | flags);
    ccoll_fetch_add(plan->failure_count, 1);
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; rank < plan->peers.size; rank++)
        ccoll_write_control(plan, rank, CCOLL_CONTROL_FAILURE, status);
    return status;
}

/* The failure of another object that a launch of this generation was queued behind, or CCOMM_OK. */
CCOMM_INLINE ccomm_status_t ccoll_failure_ahead(const ccomm_plan_t *plan, uint64_t generation)
{
    if (generation == CCOLL_GENERATION_OF_PLAN || generation == CCOLL_GENERATION_OF_GRAPH)
        generation = ccoll_load_acquire(plan->failure_table +
                                        plan->failure_index * CCOLL_FAILURE_ENTRY_WORDS +
                                        CCOLL_FAILURE_REPLAY_GENERATION);
    uint64_t used = ccomm_load_words(plan->failure_table).second;
    CCOLL_NO_UNROLL
    for (uint64_t i = 1; i < used; i++) {
        ccomm_words_t entry = ccomm_load_words(plan->failure_table + i * CCOLL_FAILURE_ENTRY_WORDS);
        bool is_cause = entry.first != CCOMM_OK && entry.first < CCOLL_FAILURE_IS_CONSEQUENCE;
        if (is_cause && (entry.second == 0 || generation < entry.second))
            return (ccomm_status_t)entry.first;
    }
    return CCOMM_OK;
}

/*
 * The slow path of a claim. It finds out whether the object was destroyed, is in use by another
 * kernel, has failed, or was queued behind a failure. `before` is what word 0 of the state held.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_examine_claim(const ccomm_plan_t *plan, uint64_t *state,
                                                 uint64_t before, uint64_t generation)
{
    /* The object was destroyed, so only the memory that belongs to the context is still valid. */
    if (before >> 32 != plan->serial) {
        if (generation == CCOLL_GENERATION_OF_GRAPH)
            ccoll_store_release(plan->failure_table, 1);
        return CCOMM_ERR_INVALID;
    }
    ccomm_channel_t own = ccomm_peer_channel(plan->peers, plan->peers.rank, 0);
    if (before & CCOLL_BUSY)
        return ccoll_fail_object(plan, ccomm_refuse_overlap(own), 0);

    uint64_t failures = ccoll_load_acquire(plan->failure_count);
    ccomm_status_t status = ccoll_own_failure(plan);
    if (status == CCOMM_OK && generation != CCOLL_GENERATION_UNQUEUED) {
        status = ccoll_failure_ahead(plan, generation);
        if (status == CCOMM_OK)
            ccoll_store_relaxed(state + CCOLL_STATE_FAILURES, failures);
        else
            ccoll_fail_object(plan, ccomm_refuse_after_failure(own, status),
                              CCOLL_FAILURE_IS_CONSEQUENCE);
    }
    if (status != CCOMM_OK)
        ccoll_store_relaxed(state, before);
    return status;
}

/*
 * Marks a block's state as busy, and gives every thread its first two words. None of the accesses
 * depends on another, so together they cost one trip to memory. Only thread 0 can get false, and it
 * must then pass `before` to ccoll_examine_claim().
 */
CCOMM_INLINE bool ccoll_try_claim(ccomm_team_t team, const ccomm_plan_t *plan, uint64_t *state,
                                  uint64_t *before, ccomm_words_t *words)
{
    uint64_t failures = 0;
    uint64_t harmless = 0;
    *before = (uint64_t)plan->serial << 32;
    /* The loads come first, because the compiler waits for the atomic where its branch ends. */
    *words = ccomm_load_words(state);
    if (team.rank == 0) {
        failures = ccomm_load_words(plan->failure_count).first;
        harmless = ccomm_load_words(state + CCOLL_STATE_FAILURES).first;
        *before = ccoll_fetch_or(state, CCOLL_BUSY);
    }
    words->first &= ~(uint64_t)CCOLL_BUSY;
    return (*before >> 32 == plan->serial) & ((*before & CCOLL_BUSY) == 0) & (failures == harmless);
}

/* Takes back a ccoll_try_claim() that some thread has found unusual, so that another can follow. */
CCOMM_INLINE void ccoll_undo_claim(ccomm_team_t team, uint64_t *state, uint64_t before)
{
    if (team.rank == 0 && !(before & CCOLL_BUSY))
        ccoll_store_relaxed(state, before);
    ccomm_team_sync(team);
}

/* Claims a block's state, and tells the whole team whether its work may start. */
CCOMM_INLINE ccomm_status_t ccoll_claim(ccomm_team_t team, const ccomm_plan_t *plan,
                                        uint64_t *state, uint64_t generation, ccomm_words_t *words)
{
    uint64_t before;
    bool is_usual = ccoll_try_claim(team, plan, state, &before, words);
    return ccomm_team_agree(team, is_usual ? CCOMM_OK
                                           : ccoll_examine_claim(plan, state, before, generation));
}

/*
 * Ends the work that ccoll_claim() has let start. It stores `flags` and `calls` in the state, which
 * clears CCOLL_BUSY, and announces a failure.
 */
CCOMM_INLINE ccomm_status_t ccoll_release(ccomm_team_t team, const ccomm_plan_t *plan,
                                          uint64_t *state, uint32_t flags, uint64_t calls,
                                          ccomm_status_t status)
{
    status = ccomm_team_agree(team, status);
    if (team.rank == 0) {
        ccomm_store_words(state, (uint64_t)plan->serial << 32 | flags, calls);
        if (CCOLL_UNLIKELY(status != CCOMM_OK))
            ccoll_fail_object(plan, status, 0);
    }
    return status;
}

#endif
