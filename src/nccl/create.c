/* Every way to make a communicator. The call gives the handle at once, and a job forms it. */
#include "create.h"

#include <ccomm/group.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "close.h"
#include "group.h"
#include "id.h"
#include "options.h"

/* How well a rank of a growing communicator knows the id, from worst to best. */
typedef enum id_source {
    NO_ID,
    REMEMBERED_ID,
    GIVEN_ID,
} id_source_t;

typedef struct creation {
    cc_nccl_job_t job;
    ncclComm_t *given; /* Where the caller has the handle. */

    ccomm_id_t id;
    int rank;
    int size;
    id_source_t id_source;

    int color;
    int key;
    bool splits_a_copy;

    bool aborts_parent;
    int excluded_count;
    int excluded[];
} creation_t;

/* An abort that came before the handle was set could not end it. */
static ncclResult_t adopt(cc_nccl_comm_t *comm, ccomm_status_t status, ccomm_comm_t *core)
{
    if (status != CCOMM_OK)
        return cc_nccl_check(status);
    cc_nccl_lock();
    bool is_open = comm->phase != CC_NCCL_CLOSED;
    if (is_open)
        comm->core = core;
    ncclResult_t result = is_open ? ncclSuccess : cc_nccl_comm_check_ready(comm);
    cc_nccl_unlock();
    if (!is_open)
        ccomm_comm_destroy(core);
    return result;
}

static ncclResult_t await_core(ccomm_comm_t *core)
{
    const long longest_nap = 2000000;
    struct timespec nap = {.tv_nsec = 50000};
    ccomm_status_t status;
    while ((status = ccomm_comm_test(core)) == CCOMM_PENDING) {
        nanosleep(&nap, NULL);
        if (nap.tv_nsec < longest_nap)
            nap.tv_nsec += nap.tv_nsec / 4;
    }
    return cc_nccl_check(status);
}

ncclResult_t cc_nccl_open_collectives(cc_nccl_comm_t *comm)
{
    cc_nccl_device_trim(comm->device);
    ccomm_coll_config_t config = CCOMM_COLL_CONFIG_INIT;
    config.max_blocks = comm->options.max_blocks;
    ccomm_coll_t *coll = NULL;
    ccomm_status_t status = ccomm_coll_create(comm->core, &config, &coll);
    comm->coll = coll;
    return cc_nccl_check(status);
}

static ncclResult_t agree_on_hash(cc_nccl_comm_t *comm)
{
    uint64_t *offers = calloc((size_t)comm->size, sizeof *offers);
    if (!offers)
        return cc_nccl_fail_no_memory();
    uint64_t own;
    if (getrandom(&own, sizeof own, GRND_NONBLOCK) != sizeof own)
        own = (uintptr_t)comm->handle;
    ccomm_status_t status = ccomm_comm_all_gather(comm->core, &own, offers, sizeof own);
    comm->hash = offers[0];
    free(offers);
    return cc_nccl_check(status);
}

static ncclResult_t equip(cc_nccl_comm_t *comm)
{
    ccomm_status_t status = ccomm_comm_rank(comm->core, &comm->rank);
    if (status == CCOMM_OK)
        status = ccomm_comm_size(comm->core, &comm->size);
    ncclResult_t result = status == CCOMM_OK ? agree_on_hash(comm) : cc_nccl_check(status);
    return result == ncclSuccess ? cc_nccl_open_collectives(comm) : result;
}

static ncclResult_t split_copy(const creation_t *creation, ccomm_comm_t *copy)
{
    ccomm_comm_t *core = NULL;
    ccomm_status_t status =
        ccomm_comm_split_start(copy, creation->color, creation->key, NULL, &core);
    ncclResult_t result = adopt(creation->job.comm, status, core);
    return result == ncclSuccess ? await_core(core) : result;
}

static ncclResult_t form(cc_nccl_job_t *job)
{
    const creation_t *creation = (creation_t *)job;
    cc_nccl_comm_t *comm = job->comm;
    ccomm_comm_t *first = comm->core;
    ncclResult_t result = await_core(first);
    if (result == ncclSuccess && creation->splits_a_copy)
        result = split_copy(creation, first);
    if (result == ncclSuccess && creation->color != CCOMM_NO_COLOR)
        result = equip(comm);
    cc_nccl_await_jobs_at_exit();
    if (first != comm->core)
        ccomm_comm_destroy(first);
    if (result != ncclSuccess)
        ccomm_comm_abort(comm->core); /* The other ranks may have no deadline. */

    cc_nccl_lock();
    if (result == ncclSuccess && comm->phase == CC_NCCL_FORMING)
        comm->phase = CC_NCCL_READY;
    cc_nccl_unlock();
    if (creation->color == CCOMM_NO_COLOR)
        cc_nccl_abandon(comm);
    return result;
}

static void take_back(cc_nccl_job_t *job)
{
    *((creation_t *)job)->given = NULL;
    cc_nccl_abort(job->comm);
}

static ncclResult_t start_meeting(cc_nccl_job_t *job)
{
    const creation_t *creation = (creation_t *)job;
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = creation->rank;
    config.size = creation->size;
    config.address = cc_nccl_id_address(&creation->id);
    config.id = config.address ? NULL : &creation->id;
    config.timeout_ns = cc_nccl_timeout("CCOMM_TIMEOUT");
    config.setup_timeout_ns = cc_nccl_timeout("CCOMM_SETUP_TIMEOUT");
    ccomm_comm_t *core = NULL;
    ccomm_status_t status = ccomm_comm_start(job->comm->context, &config, &core);
    if (status != CCOMM_OK && config.address)
        ccomm_set_last_error("cannot meet at NCCL_COMM_ID: %s", ccomm_last_error());
    return adopt(job->comm, status, core);
}

/* ccomm splits no aborted communicator, but it shrinks one: by nobody, that gives a copy. */
static ncclResult_t start_split(cc_nccl_job_t *job)
{
    creation_t *creation = (creation_t *)job;
    cc_nccl_lock();
    creation->splits_a_copy = job->parent->phase == CC_NCCL_REVOKED;
    cc_nccl_unlock();
    ccomm_comm_t *parent = job->parent->core;
    ccomm_comm_t *core = NULL;
    ccomm_status_t status =
        creation->splits_a_copy
            ? ccomm_comm_shrink_start(parent, NULL, 0, NULL, &core)
            : ccomm_comm_split_start(parent, creation->color, creation->key, NULL, &core);
    return adopt(job->comm, status, core);
}

/* Callers wait for the parent's state to be ncclSuccess, so a shrink settles its failure. */
static void settle(cc_nccl_comm_t *parent, bool always)
{
    if (always || ccomm_comm_error(parent->core, NULL) != CCOMM_OK)
        cc_nccl_revoke(parent);
}

static void count_shrink(cc_nccl_comm_t *parent, int change)
{
    cc_nccl_lock();
    parent->shrinks += (unsigned)change;
    cc_nccl_unlock();
}

static ncclResult_t start_shrink(cc_nccl_job_t *job)
{
    const creation_t *creation = (creation_t *)job;
    const cc_nccl_comm_t *parent = job->parent;
    /* A mistake must not cost the parent. */
    for (int i = 0; i < creation->excluded_count; i++) {
        int rank = creation->excluded[i];
        if (rank < 0 || rank >= parent->size || rank == parent->rank)
            return cc_nccl_fail(ncclInvalidArgument,
                                "rank %d of %d excludes rank %d: list only other ranks, and call "
                                "it only on those that stay",
                                parent->rank, parent->size, rank);
    }
    count_shrink(job->parent, 1);
    settle(job->parent, creation->aborts_parent);
    ccomm_comm_t *core = NULL;
    ccomm_status_t status = ccomm_comm_shrink_start(parent->core, creation->excluded,
                                                    creation->excluded_count, NULL, &core);
    ncclResult_t result = adopt(job->comm, status, core);
    if (result != ncclSuccess)
        count_shrink(job->parent, -1);
    return result;
}

static ncclResult_t form_shrunk(cc_nccl_job_t *job)
{
    ncclResult_t result = form(job);
    if (result == ncclSuccess)
        settle(job->parent, false);
    count_shrink(job->parent, -1);
    return result;
}

/*
 * A communicator grows by a new meeting of all ranks, old and new. Only one of the old ranks need
 * have the id, so they first pass it around. They do that on a copy of the parent, which works
 * even if the parent is revoked, and which an abort of the new communicator ends.
 */
static ncclResult_t start_copy(cc_nccl_job_t *job)
{
    creation_t *creation = (creation_t *)job;
    cc_nccl_lock();
    if (creation->id_source == NO_ID && job->parent->has_grow_id) {
        creation->id = job->parent->grow_id;
        creation->id_source = REMEMBERED_ID;
    }
    job->parent->has_grow_id = false;
    cc_nccl_unlock();
    ccomm_comm_t *core = NULL;
    ccomm_status_t status = ccomm_comm_shrink_start(job->parent->core, NULL, 0, NULL, &core);
    return adopt(job->comm, status, core);
}

static ncclResult_t agree_on_id(creation_t *creation, ccomm_comm_t *copy)
{
    typedef struct offer {
        id_source_t source;
        ccomm_id_t id;
    } offer_t;
    int size = creation->job.parent->size;
    offer_t *offers = calloc((size_t)size, sizeof *offers);
    if (!offers)
        return cc_nccl_fail_no_memory();
    offer_t best = {creation->id_source, creation->id};
    ncclResult_t result = cc_nccl_check(ccomm_comm_all_gather(copy, &best, offers, sizeof best));
    best = offers[0];
    for (int rank = 1; rank < size; rank++)
        if (offers[rank].source > best.source)
            best = offers[rank];
    free(offers);
    if (result == ncclSuccess && best.source == NO_ID)
        return cc_nccl_fail(ncclInvalidUsage, "no rank has an id for the new ranks: call "
                                              "ncclCommGetUniqueId() on one of them first");
    if (result == ncclSuccess)
        creation->id = best.id;
    return result;
}

static ncclResult_t form_grown(cc_nccl_job_t *job)
{
    creation_t *creation = (creation_t *)job;
    ccomm_comm_t *copy = job->comm->core;
    ncclResult_t result = await_core(copy);
    if (result == ncclSuccess)
        result = agree_on_id(creation, copy);
    if (result == ncclSuccess)
        result = start_meeting(job);
    if (result != ncclSuccess) {
        /* The other ranks may have no deadline. Without an id, all have failed alike. */
        if (result != ncclInvalidUsage)
            ccomm_comm_abort(copy);
        ccomm_id_discard(&creation->id);
        return result;
    }
    result = form(job);
    ccomm_comm_destroy(copy);
    return result;
}

static const cc_nccl_job_type_t growth = {start_copy, form_grown, take_back};
static const cc_nccl_job_type_t meeting = {start_meeting, form, take_back};
static const cc_nccl_job_type_t split = {start_split, form, take_back};
static const cc_nccl_job_type_t shrink = {start_shrink, form_shrunk, take_back};

typedef struct origin {
    const cc_nccl_job_type_t *type;
    int ordinal;
    cc_nccl_comm_t *parent;
    const ncclConfig_t *config;
    int excluded_count;
} origin_t;

/* Gives the caller a handle, and the group a job, whose details the caller then fills in. */
static ncclResult_t begin(origin_t origin, ncclComm_t *handle, creation_t **begun)
{
    cc_nccl_options_t options;
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_read_options(origin.config, origin.parent, &options);
    if (result == ncclSuccess)
        result = cc_nccl_comm_open(origin.ordinal, options, &comm);
    if (result != ncclSuccess)
        return result;
    size_t bytes = sizeof(creation_t) + (size_t)origin.excluded_count * sizeof(int);
    creation_t *creation = cc_nccl_job_new(origin.type, bytes, comm, origin.parent);
    if (!creation) {
        cc_nccl_abort(comm);
        cc_nccl_comm_release(comm, ncclSuccess);
        return cc_nccl_fail_no_memory();
    }
    creation->job.is_in_progress = !(origin.parent ? origin.parent : comm)->options.is_blocking;
    creation->given = handle;
    creation->excluded_count = origin.excluded_count;
    *handle = comm->handle;
    *begun = creation;
    cc_nccl_defer_job(&creation->job);
    return cc_nccl_comm_release(comm, ncclSuccess);
}

static ncclResult_t clear(ncclComm_t *handle)
{
    if (!handle)
        return cc_nccl_fail(ncclInvalidArgument, "the pointer for the new communicator is null");
    *handle = NULL;
    return ncclSuccess;
}

static ncclResult_t join(ncclComm_t *handle, int size, int rank, const void *id, int ordinal,
                         const ncclConfig_t *config)
{
    ncclResult_t result = clear(handle);
    if (result != ncclSuccess)
        return result;
    if (rank < 0 || rank >= size)
        return cc_nccl_fail(ncclInvalidArgument,
                            "rank %d of %d: give a rank from 0 to one below the size", rank, size);
    creation_t *creation;
    result = begin((origin_t){&meeting, ordinal, .config = config}, handle, &creation);
    if (result != ncclSuccess)
        return result;
    memcpy(&creation->id, id, sizeof creation->id);
    creation->rank = rank;
    creation->size = size;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    return cc_nccl_end_call(__func__, join(comm, size, rank, &id, cc_nccl_current_gpu(), NULL));
}
CC_NCCL_PROFILING_NAME(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return cc_nccl_end_call(__func__, join(comm, size, rank, &id, cc_nccl_current_gpu(), config));
}
CC_NCCL_PROFILING_NAME(ncclCommInitRankConfig);

/* The ranks meet at the first id. Any other that this process opened would stay open for ever. */
static ncclResult_t join_at_first(ncclComm_t *handle, int size, int rank, int id_count,
                                  const ncclUniqueId *ids, const ncclConfig_t *config)
{
    ncclResult_t result = clear(handle);
    if (result == ncclSuccess && (!ids || id_count < 1 || id_count > size))
        return cc_nccl_fail(ncclInvalidArgument, "%d ids for %d ranks: give from 1 to one for each",
                            ids ? id_count : 0, size);
    if (result == ncclSuccess)
        result = join(handle, size, rank, ids, cc_nccl_current_gpu(), config);
    for (int i = 1; i < id_count && result == ncclSuccess; i++)
        if (memcmp(&ids[i], ids, sizeof *ids) != 0)
            ccomm_id_discard((const ccomm_id_t *)&ids[i]);
    return result;
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    return cc_nccl_end_call(__func__, join_at_first(comm, size, rank, id_count, ids, config));
}
CC_NCCL_PROFILING_NAME(ncclCommInitRankScalable);

static ncclResult_t join_all(ncclComm_t *handles, int size, const int *devices)
{
    if (!handles)
        return cc_nccl_fail_null("comms");
    if (size < 1)
        return cc_nccl_fail(ncclInvalidArgument, "%d devices: give at least 1", size);
    ccomm_id_t id;
    ncclResult_t result = cc_nccl_prepare_process();
    if (result == ncclSuccess)
        result = cc_nccl_check(ccomm_id_create(&id));
    if (result != ncclSuccess)
        return result;
    for (int rank = 0; rank < size && result == ncclSuccess; rank++)
        result = join(&handles[rank], size, rank, &id, devices ? devices[rank] : rank, NULL);
    if (result != ncclSuccess)
        ccomm_id_discard(&id);
    return result;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices)
{
    return cc_nccl_end_call(__func__, join_all(comms, size, devices));
}
CC_NCCL_PROFILING_NAME(ncclCommInitAll);

static ncclResult_t begin_child(origin_t origin, ncclComm_t parent, ncclComm_t *child,
                                creation_t **begun)
{
    ncclResult_t result = cc_nccl_comm_find(parent, &origin.parent);
    if (result != ncclSuccess)
        return result;
    origin.ordinal = origin.parent->ordinal;
    cc_nccl_lock();
    result = cc_nccl_comm_check_divisible(origin.parent);
    cc_nccl_unlock();
    if (result == ncclSuccess)
        result = begin(origin, child, begun);
    cc_nccl_comm_release(origin.parent, result);
    return result;
}

static ncclResult_t ask_split(ncclComm_t parent, int color, int key, ncclComm_t *child,
                              const ncclConfig_t *config)
{
    ncclResult_t result = clear(child);
    if (result != ncclSuccess)
        return result;
    if (color < NCCL_SPLIT_NOCOLOR)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the color is %d: give 0 or more, or NCCL_SPLIT_NOCOLOR", color);
    creation_t *creation;
    result = begin_child((origin_t){&split, .config = config}, parent, child, &creation);
    if (result != ncclSuccess)
        return result;
    creation->color = color == NCCL_SPLIT_NOCOLOR ? CCOMM_NO_COLOR : color;
    creation->key = key;
    if (color == NCCL_SPLIT_NOCOLOR)
        *child = NULL;
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child,
                           ncclConfig_t *config)
{
    return cc_nccl_end_call(__func__, ask_split(comm, color, key, child, config));
}
CC_NCCL_PROFILING_NAME(ncclCommSplit);

static ncclResult_t ask_shrink(ncclComm_t parent, const int *excluded, int count, ncclComm_t *child,
                               const ncclConfig_t *config, int flags)
{
    ncclResult_t result = clear(child);
    if (result != ncclSuccess)
        return result;
    if (count < 0 || count > CCOMM_MAX_RANKS || (count > 0 && !excluded))
        return cc_nccl_fail(ncclInvalidArgument, "give a list of the %d ranks to exclude", count);
    if (flags & ~NCCL_SHRINK_ABORT)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the flags are %d: give NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT",
                            flags);
    creation_t *creation;
    origin_t origin = {&shrink, .config = config, .excluded_count = count};
    result = begin_child(origin, parent, child, &creation);
    if (result != ncclSuccess)
        return result;
    creation->aborts_parent = flags != 0;
    for (int i = 0; i < count; i++)
        creation->excluded[i] = excluded[i];
    return ncclSuccess;
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *child,
                            ncclConfig_t *config, int flags)
{
    return cc_nccl_end_call(__func__, ask_shrink(comm, excluded, count, child, config, flags));
}
CC_NCCL_PROFILING_NAME(ncclCommShrink);

/* NCCL_COMM_ID plays no part: its address is that of the first rank 0, which may be long gone. */
static ncclResult_t make_grow_id(cc_nccl_comm_t *comm, ncclUniqueId *id)
{
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_divisible(comm);
    cc_nccl_unlock();
    ccomm_id_t made;
    if (result == ncclSuccess)
        result = cc_nccl_check(ccomm_id_create(&made));
    if (result != ncclSuccess)
        return result;
    cc_nccl_lock();
    comm->grow_id = made;
    comm->has_grow_id = true;
    cc_nccl_unlock();
    memcpy(id, &made, sizeof *id);
    return ncclSuccess;
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = id ? cc_nccl_comm_find(comm, &found) : cc_nccl_fail_null("id");
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, make_grow_id(found, id));
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommGetUniqueId);

static ncclResult_t ask_growth(ncclComm_t parent, int size, const ncclUniqueId *id, int rank,
                               ncclComm_t *grown, const ncclConfig_t *config)
{
    ncclResult_t result = clear(grown);
    if (result != ncclSuccess)
        return result;
    if (!parent)
        return id ? join(grown, size, rank, id, cc_nccl_current_gpu(), config)
                  : cc_nccl_fail(ncclInvalidArgument,
                                 "a new rank needs the id from ncclCommGetUniqueId()");
    if (rank != -1)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the rank is %d: an existing rank keeps its number, so give -1", rank);
    creation_t *creation;
    result = begin_child((origin_t){&growth, .config = config}, parent, grown, &creation);
    if (result != ncclSuccess)
        return result;
    /* After an error the group takes the job back. */
    if (size <= creation->job.parent->size)
        return cc_nccl_fail(ncclInvalidArgument, "the new size is %d: give more than the old %d",
                            size, creation->job.parent->size);
    creation->rank = creation->job.parent->rank;
    creation->size = size;
    creation->id_source = id ? GIVEN_ID : NO_ID;
    if (id)
        memcpy(&creation->id, id, sizeof creation->id);
    return ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                          ncclComm_t *grown, ncclConfig_t *config)
{
    return cc_nccl_end_call(__func__, ask_growth(comm, size, id, rank, grown, config));
}
CC_NCCL_PROFILING_NAME(ncclCommGrow);
