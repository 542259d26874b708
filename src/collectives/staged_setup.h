/*
 * Creation and registration are staged set-ups: lists of stages that all ranks go through together.
 *
 * A set-up batch of the core is pairwise, so it can fail on some ranks and succeed on others, and
 * the work between two batches can fail on one rank alone. Each stage therefore includes a vote,
 * which is a batch in which every rank sends every other its status and some facts. A stage goes:
 *
 *   1. `work` and `post` run on each rank.
 *   2. The ranks vote, and `decide` reads the facts of all of them.
 *   3. The batch that `post` has filled runs. Its status goes into the next stage's vote.
 *
 * All ranks see the same votes, so they all go on or all stop at the same stage, and nothing stays
 * queued for a later call. An object changes what its calls depend on only after the last vote.
 */
#ifndef CC_COLLECTIVES_STAGED_SETUP_H
#define CC_COLLECTIVES_STAGED_SETUP_H

#include "coll.h"

/* What a rank tells the others in a vote. Each stage uses some of the fields. */
typedef struct cc_coll_facts {
    uint64_t layout_version;
    uint64_t object_id;
    uint64_t scratch_bytes;
    uint64_t tuning_digest;
    uint64_t free_indexes; /* A bit for each index that holds no registered region. */
    uint32_t algorithm;
    uint32_t max_blocks;
    uint32_t room;
    uint16_t has_clusters;
    uint16_t maps_its_node;
} cc_coll_facts_t;

/* Each function is optional. */
typedef struct cc_coll_stage {
    /* This rank's own work, which may fail here alone. */
    ccomm_status_t (*work)(cc_coll_t *coll, cc_coll_facts_t *facts);
    /* Posts the requests of a batch, which runs after the vote if that succeeds. */
    ccomm_status_t (*post)(cc_coll_t *coll, ccomm_setup_t *setup);
    /*
     * Reads the facts of all ranks, indexed by rank. If it fails on one rank, it must fail on all.
     */
    ccomm_status_t (*decide)(cc_coll_t *coll, const cc_coll_facts_t *facts);
} cc_coll_stage_t;

typedef struct cc_coll_staged_setup {
    uint32_t kind;                 /* A cc_coll_setup_kind. */
    const cc_coll_stage_t *stages; /* The last must post nothing, since no vote follows it. */
    uint32_t stage_count;
    /* Keeps the work if `status` is CCOMM_OK, and otherwise undoes it. */
    void (*finish)(cc_coll_t *coll, ccomm_status_t status);
} cc_coll_staged_setup_t;

enum cc_coll_setup_kind {
    CC_COLL_CREATION,
    CC_COLL_REGISTRATION,
};

/*
 * Starts a staged set-up without waiting. If this fails, `finish` has run, and the other ranks have
 * heard nothing and go on waiting for a corrected call. CCOMM_ERR_INVALID from the first stage
 * means that the caller's arguments were wrong, so it is returned here and not put to the vote.
 */
ccomm_status_t cc_coll_setup_start(cc_coll_t *coll, const cc_coll_staged_setup_t *staged_setup);

/* Advances the object's set-up, if it has one. Without `wait` it may give CCOMM_PENDING. */
ccomm_status_t cc_coll_setup_advance(cc_coll_t *coll, bool wait);

/*
 * Cancels the object's set-up, if it has one. The ranks that it was still waiting for fail for
 * good.
 */
void cc_coll_setup_cancel(cc_coll_t *coll);

#endif
