#include "staged_setup.h"

#include <stdio.h>
#include <stdlib.h>

#include "../base/atfork.h"

typedef struct vote {
    uint32_t kind;
    uint32_t stage;
    uint32_t status;
    uint32_t reserved;
    cc_coll_facts_t facts;
    char error[CC_COLL_ERROR_BYTES];
} vote_t;

/* A staged set-up in progress. The batch that is running is the object's `setup`. */
typedef struct cc_coll_run {
    struct cc_coll_run *next;
    const ccomm_comm_t *comm;
    const cc_coll_staged_setup_t *staged_setup;
    uint32_t stage;
    bool is_voting;
    ccomm_setup_t *posted; /* The stage's batch, while it waits for the vote. */
    cc_coll_facts_t *facts;
    vote_t votes[]; /* By rank. */
} run_t;

static const char *const kind_names[] = {[CC_COLL_CREATION] = "creates an object",
                                         [CC_COLL_REGISTRATION] = "registers a region"};

/*
 * Lists the runs in progress. All use the same tag, so two on one communicator would match each
 * other's batches, and the second is refused.
 */
static pthread_mutex_t runs_lock = PTHREAD_MUTEX_INITIALIZER;
static run_t *runs;

/* A forked child takes over none of its parent's runs, and lacks any thread that held the lock. */
CC_IN_FORKED_CHILD(forget_runs)
{
    cc_fork_reset_lock(&runs_lock);
    runs = NULL;
}

static ccomm_status_t list_run(run_t *run)
{
    pthread_mutex_lock(&runs_lock);
    const run_t *other = runs;
    while (other && other->comm != run->comm)
        other = other->next;
    if (!other) {
        run->next = runs;
        runs = run;
    }
    pthread_mutex_unlock(&runs_lock);
    if (!other)
        return CCOMM_OK;
    return cc_coll_fail(CCOMM_ERR_INVALID,
                        "another ccomm_coll_t of this communicator is being created, or is "
                        "registering a region: let that end first");
}

static void unlist_run(const run_t *run)
{
    pthread_mutex_lock(&runs_lock);
    run_t **place = &runs;
    while (*place && *place != run)
        place = &(*place)->next;
    if (*place)
        *place = run->next;
    pthread_mutex_unlock(&runs_lock);
}

static ccomm_status_t end_run(cc_coll_t *coll, ccomm_status_t status)
{
    run_t *run = coll->run;
    cc_coll_error_t error = cc_coll_save_error();
    ccomm_setup_cancel(coll->setup);
    ccomm_setup_cancel(run->posted);
    coll->setup = NULL;
    coll->run = NULL;
    run->staged_setup->finish(coll, status);
    unlist_run(run);
    free(run->facts);
    free(run);
    cc_coll_restore_error(&error);
    return status;
}

/*
 * Does this rank's part of the stage and fills in its vote. If `status` says that the previous
 * stage's batch failed, the vote only reports that.
 */
static ccomm_status_t prepare_vote(cc_coll_t *coll, ccomm_status_t status)
{
    run_t *run = coll->run;
    const cc_coll_stage_t *stage = &run->staged_setup->stages[run->stage];
    vote_t *own = &run->votes[coll->rank];
    *own = (vote_t){.kind = run->staged_setup->kind, .stage = run->stage};
    if (status == CCOMM_OK && stage->work)
        status = stage->work(coll, &own->facts);
    if (status == CCOMM_OK && stage->post)
        status = ccomm_setup_begin(coll->comm, CCOMM_COLL_TAG, &run->posted);
    if (status == CCOMM_OK && stage->post)
        status = stage->post(coll, run->posted);
    own->status = status;
    if (status != CCOMM_OK)
        snprintf(own->error, sizeof own->error, "%s", ccomm_last_error());
    return status;
}

static ccomm_status_t start_vote(cc_coll_t *coll)
{
    run_t *run = coll->run;
    run->is_voting = true;
    ccomm_status_t status = ccomm_setup_begin(coll->comm, CCOMM_COLL_TAG, &coll->setup);
    for (int peer = 0; peer < coll->size && status == CCOMM_OK; peer++) {
        if (peer == coll->rank)
            continue;
        status = ccomm_setup_send(coll->setup, peer, &run->votes[coll->rank], sizeof(vote_t));
        if (status == CCOMM_OK)
            status = ccomm_setup_receive(coll->setup, peer, &run->votes[peer], sizeof(vote_t));
    }
    return status == CCOMM_OK ? ccomm_setup_start(coll->setup) : status;
}

/* The failure that a rank's vote reports, or CCOMM_OK. */
static ccomm_status_t read_vote(const cc_coll_t *coll, int rank)
{
    const vote_t *own = &coll->run->votes[coll->rank];
    const vote_t *vote = &coll->run->votes[rank];
    ccomm_status_t status = (ccomm_status_t)vote->status;
    const int length = CC_COLL_ERROR_BYTES - 1;
    if (vote->kind != own->kind || vote->stage != own->stage)
        return cc_coll_fail(CCOMM_ERR_MISMATCH,
                            "rank %d %s, and rank %d is in another call: create objects and "
                            "register regions in the same order on all ranks",
                            coll->rank, kind_names[own->kind], rank);
    if (status == CCOMM_OK)
        return CCOMM_OK;
    if (rank == coll->rank)
        return cc_coll_fail(status, "%.*s", length, vote->error);
    return cc_coll_fail(status, "rank %d reports: %.*s", rank, length, vote->error);
}

static ccomm_status_t count_votes(cc_coll_t *coll)
{
    run_t *run = coll->run;
    ccomm_status_t status = read_vote(coll, coll->rank);
    for (int rank = 0; rank < coll->size && status == CCOMM_OK; rank++) {
        status = read_vote(coll, rank);
        run->facts[rank] = run->votes[rank].facts;
    }
    const cc_coll_stage_t *stage = &run->staged_setup->stages[run->stage];
    return status == CCOMM_OK && stage->decide ? stage->decide(coll, run->facts) : status;
}

/*
 * Handles the failure of a vote's own batch. Either a rank is lost or late, which the communicator
 * records, or this rank has run out of memory. In the second case the other ranks would wait for
 * this one or go on without it, so it aborts the communicator. If this rank's vote held an earlier
 * failure, that is returned, since it explains more.
 */
static ccomm_status_t fail_vote(cc_coll_t *coll, ccomm_status_t status)
{
    if (status == CCOMM_ERR_NO_MEMORY) {
        cc_coll_error_t error = cc_coll_save_error();
        ccomm_comm_abort(coll->comm);
        cc_coll_restore_error(&error);
    }
    ccomm_status_t earlier = read_vote(coll, coll->rank);
    return earlier != CCOMM_OK ? earlier : status;
}

static ccomm_status_t begin_next_stage(cc_coll_t *coll, ccomm_status_t status)
{
    coll->run->stage++;
    prepare_vote(coll, status);
    status = start_vote(coll);
    return status == CCOMM_OK ? CCOMM_OK : fail_vote(coll, status);
}

/*
 * Takes the next step after a batch has ended with `status`. It sets `coll->setup` to the next
 * batch, unless the set-up is over.
 */
static ccomm_status_t follow_batch(cc_coll_t *coll, ccomm_status_t status)
{
    run_t *run = coll->run;
    if (!run->is_voting)
        return begin_next_stage(coll, status);
    status = status == CCOMM_OK ? count_votes(coll) : fail_vote(coll, status);
    if (status != CCOMM_OK || run->stage + 1 == run->staged_setup->stage_count)
        return status;
    if (!run->posted)
        return begin_next_stage(coll, CCOMM_OK);
    run->is_voting = false;
    coll->setup = run->posted;
    run->posted = NULL;
    return CCOMM_OK;
}

ccomm_status_t cc_coll_setup_start(cc_coll_t *coll, const cc_coll_staged_setup_t *staged_setup)
{
    run_t *run = calloc(1, sizeof *run + (size_t)coll->size * sizeof *run->votes);
    if (!run) {
        staged_setup->finish(coll, CCOMM_ERR_NO_MEMORY);
        return cc_coll_fail_no_memory();
    }
    run->comm = coll->comm;
    run->staged_setup = staged_setup;
    run->facts = calloc((size_t)coll->size, sizeof *run->facts);
    coll->run = run;
    ccomm_status_t status = run->facts ? list_run(run) : cc_coll_fail_no_memory();
    if (status == CCOMM_OK)
        status = prepare_vote(coll, CCOMM_OK) == CCOMM_ERR_INVALID ? CCOMM_ERR_INVALID
                                                                   : start_vote(coll);
    return status == CCOMM_OK ? CCOMM_OK : end_run(coll, status);
}

ccomm_status_t cc_coll_setup_advance(cc_coll_t *coll, bool wait)
{
    if (!coll->run)
        return CCOMM_OK;
    ccomm_status_t status = CCOMM_OK;
    while (coll->setup && status == CCOMM_OK) {
        status = wait ? ccomm_setup_finish(coll->setup) : ccomm_setup_test(coll->setup);
        if (status == CCOMM_PENDING)
            return status;
        coll->setup = NULL;
        status = follow_batch(coll, status);
    }
    return end_run(coll, status);
}

void cc_coll_setup_cancel(cc_coll_t *coll)
{
    if (coll->run)
        end_run(coll, CCOMM_ERR_ABORTED);
}
