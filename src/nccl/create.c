/*
 * Unique ids, configs, and every way to create a communicator: init, split, shrink and grow.
 *
 * Each call gives its handle at once, and adds a job to the thread's group. The job's `start`
 * begins the ccomm communicator, and its `run` waits for that to form and creates the collectives
 * on it. Its `undo` takes the handle back if the group fails.
 */
#include <ccomm/group.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "../base/parse.h"
#include "destroy.h"
#include "group.h"
#include "settings.h"

/*
 * An ncclUniqueId holds a ccomm id, or else this mark followed by the address from NCCL_COMM_ID. No
 * ccomm id starts with the mark.
 */
static const char address_mark[8] = "address";

CCOMM_STATIC_ASSERT(sizeof(ncclUniqueId) == sizeof(ccomm_id_t));

/* Gives the address that an id holds, or null if it is a ccomm id. */
static const char *address_in_id(const ccomm_id_t *id)
{
    bool holds_one = memcmp(id->bytes, address_mark, sizeof address_mark) == 0 &&
                     id->bytes[sizeof id->bytes - 1] == '\0';
    return holds_one ? (const char *)id->bytes + sizeof address_mark : NULL;
}

/*
 * Every rank may make this id for itself, so it cannot hold a secret. ccomm authenticates a
 * rendezvous at an address by the user, the token file or CCOMM_TOKEN instead.
 */
static ncclResult_t make_address_id(ccomm_id_t *id)
{
    const char *name = cc_nccl_setting("CCOMM_ADDRESS") ? "CCOMM_ADDRESS" : "NCCL_COMM_ID";
    char *address = (char *)id->bytes + sizeof address_mark;
    memcpy(id->bytes, address_mark, sizeof address_mark);
    ncclResult_t result = cc_nccl_check(cc_parse_text(name, cc_nccl_setting(name), address,
                                                      sizeof id->bytes - sizeof address_mark));
    if (result == ncclSuccess && !strchr(address, ':'))
        return cc_nccl_fail(ncclInvalidArgument, "%s is \"%s\": give host:port or [v6]:port", name,
                            address);
    return result;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    ccomm_id_t made = {0};
    ncclResult_t result = id ? cc_nccl_prepare_process() : cc_nccl_fail_null("id");
    if (result == ncclSuccess)
        result = cc_nccl_setting("NCCL_COMM_ID") ? make_address_id(&made)
                                                 : cc_nccl_check(ccomm_id_create(&made));
    if (id && result == ncclSuccess)
        memcpy(id, &made, sizeof *id);
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGetUniqueId);

/* The versions of NCCL that added these fields to ncclConfig_t. */
enum {
    FIRST_WITH_CONTEXTS = 22900,
    FIRST_WITH_SIGNALS = 23100,
};

static void limit_blocks(cc_nccl_options_t *options, int64_t most)
{
    options->max_blocks = most < CCOMM_COLL_MAX_BLOCKS ? (int)most : CCOMM_COLL_MAX_BLOCKS;
}

static ncclResult_t read_config(const ncclConfig_t *given, cc_nccl_options_t *options)
{
    if (given->magic != NCCL_API_MAGIC || given->size <= offsetof(ncclConfig_t, blocking))
        return cc_nccl_fail(ncclInvalidArgument,
                            "give an ncclConfig_t that starts as NCCL_CONFIG_INITIALIZER");
    /* An older NCCL's struct is shorter. */
    cc_nccl_whole_config_t whole = {
        .head = {.minCTAs = NCCL_CONFIG_UNDEF_INT, .maxCTAs = NCCL_CONFIG_UNDEF_INT}};
    memcpy(&whole, given, given->size < sizeof whole ? given->size : sizeof whole);
    /* An older struct's padding may lie where a later one has a field. */
    if (whole.numRmaCtx > 0 && whole.head.version >= FIRST_WITH_CONTEXTS)
        options->contexts = whole.numRmaCtx;
    if (whole.numRmaSig > 0 && whole.head.version >= FIRST_WITH_SIGNALS)
        options->signals = whole.numRmaSig;
    const ncclConfig_t config = whole.head;
    if (config.blocking != NCCL_CONFIG_UNDEF_INT && config.blocking != 0 && config.blocking != 1)
        return cc_nccl_fail(ncclInvalidArgument, "the config's `blocking` is %d: give 0 or 1",
                            config.blocking);
    options->is_blocking = config.blocking != 0;
    if (config.maxCTAs == NCCL_CONFIG_UNDEF_INT)
        return ncclSuccess;
    if (config.maxCTAs < 1 || config.maxCTAs < config.minCTAs)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the config's `maxCTAs` is %d: give at least 1, and at least `minCTAs`",
                            config.maxCTAs);
    limit_blocks(options, config.maxCTAs);
    return ncclSuccess;
}

/* As in NCCL, the variables take precedence over the config. */
static ccomm_status_t read_variables(cc_nccl_options_t *options)
{
    ccomm_status_t status = CCOMM_OK;
    const char *text = cc_nccl_setting("NCCL_COMM_BLOCKING");
    if (text)
        status = cc_parse_flag("NCCL_COMM_BLOCKING", text, &options->is_blocking);

    int64_t most = 0;
    text = cc_nccl_setting("NCCL_MAX_CTAS");
    if (status == CCOMM_OK && text && !cc_nccl_setting("CCOMM_COLL_BLOCKS"))
        status = cc_parse_integer("NCCL_MAX_CTAS", text, INT_MIN, INT_MAX, &most);
    if (most > 0)
        limit_blocks(options, most);

    int64_t contexts = 0;
    text = cc_nccl_setting("NCCL_NUM_RMA_CTX");
    if (status == CCOMM_OK && text)
        status = cc_parse_integer("NCCL_NUM_RMA_CTX", text, 0, INT_MAX, &contexts);
    if (contexts > 0)
        options->contexts = (int)contexts;
    return status;
}

/* With no config, a child has its parent's options, and any other communicator the defaults. */
static ncclResult_t read_options(const ncclConfig_t *config, const cc_nccl_comm_t *parent,
                                 cc_nccl_options_t *options)
{
    const cc_nccl_options_t defaults = {.is_blocking = true, .contexts = 1, .signals = 1};
    *options = parent && !config ? parent->options : defaults;
    ncclResult_t result = config ? read_config(config, options) : ncclSuccess;
    if (result == ncclSuccess)
        result = cc_nccl_check(read_variables(options));
    if (result == ncclSuccess && options->contexts > CCOMM_MAX_SET_CHANNELS / options->signals)
        return cc_nccl_fail(
            ncclInvalidArgument,
            "%d contexts have %d signals each: lower `numRmaCtx` or `numRmaSig`, to "
            "at most %d signals in all",
            options->contexts, options->signals, CCOMM_MAX_SET_CHANNELS);
    return result;
}

/* Gives a timeout for a ccomm config. As in NCCL there is none, unless this variable sets one. */
static uint64_t timeout_from(const char *variable)
{
    return cc_getenv(variable) ? 0 : CCOMM_NEVER;
}

/* Where a rank of a growing communicator got the id from. The ranks use the highest source. */
typedef enum id_source {
    NO_ID,
    REMEMBERED_ID,
    GIVEN_ID,
} id_source_t;

typedef struct creation {
    cc_nccl_job_t job;
    ncclComm_t *user_handle; /* Where the caller stores the handle. */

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

/*
 * Stores a newly started ccomm communicator. If an abort came first, it could not reach that one,
 * so it is destroyed here.
 */
static ncclResult_t attach_core(cc_nccl_comm_t *comm, ccomm_status_t status, ccomm_comm_t *core)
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
    const long longest_backoff_ns = 2000000;
    struct timespec backoff = {.tv_nsec = 50000};
    ccomm_status_t status;
    while ((status = ccomm_comm_test(core)) == CCOMM_PENDING) {
        nanosleep(&backoff, NULL);
        if (backoff.tv_nsec < longest_backoff_ns)
            backoff.tv_nsec += backoff.tv_nsec / 4;
    }
    return cc_nccl_check(status);
}

typedef struct rank_info {
    uint64_t hash;
    uint64_t has_gpu_proxy_thread;
} rank_info_t;

static ncclResult_t gather_rank_infos(cc_nccl_comm_t *comm)
{
    ccomm_context_info_t context = CCOMM_CONTEXT_INFO_INIT;
    ccomm_status_t status = ccomm_context_info(comm->context, &context);
    if (status != CCOMM_OK)
        return cc_nccl_check(status);
    rank_info_t *gathered = calloc((size_t)comm->size, sizeof *gathered);
    if (!gathered)
        return cc_nccl_fail_no_memory();
    rank_info_t own = {0, comm->is_on_gpu && context.proxy != CCOMM_PROXY_PROCESS};
    if (getrandom(&own.hash, sizeof own.hash, GRND_NONBLOCK) != sizeof own.hash)
        own.hash = (uintptr_t)comm->handle;
    status = ccomm_comm_all_gather(comm->core, &own, gathered, sizeof own);
    comm->hash = gathered[0].hash;
    for (int rank = 0; rank < comm->size; rank++)
        comm->has_gpu_proxy_thread |= gathered[rank].has_gpu_proxy_thread != 0;
    free(gathered);
    return cc_nccl_check(status);
}

static ncclResult_t init_collectives(cc_nccl_comm_t *comm)
{
    ccomm_status_t status = ccomm_comm_rank(comm->core, &comm->rank);
    if (status == CCOMM_OK)
        status = ccomm_comm_size(comm->core, &comm->size);
    ncclResult_t result = status == CCOMM_OK ? gather_rank_infos(comm) : cc_nccl_check(status);
    return result == ncclSuccess ? cc_nccl_open_collectives(comm) : result;
}

static ncclResult_t split_copy(const creation_t *creation, ccomm_comm_t *copy)
{
    ccomm_comm_t *core = NULL;
    ccomm_status_t status =
        ccomm_comm_split_start(copy, creation->color, creation->key, NULL, &core);
    ncclResult_t result = attach_core(creation->job.comm, status, core);
    return result == ncclSuccess ? await_core(core) : result;
}

static ncclResult_t run_init(cc_nccl_job_t *job)
{
    const creation_t *creation = (creation_t *)job;
    cc_nccl_comm_t *comm = job->comm;
    ccomm_comm_t *first = comm->core;
    ncclResult_t result = await_core(first);
    if (result == ncclSuccess && creation->splits_a_copy)
        result = split_copy(creation, first);
    if (result == ncclSuccess && creation->color != CCOMM_NO_COLOR)
        result = init_collectives(comm);
    cc_nccl_await_jobs_at_exit();
    if (first != comm->core)
        ccomm_comm_destroy(first);
    if (result != ncclSuccess)
        /* This ends the other ranks' waits, which may have no deadline. */
        ccomm_comm_abort(comm->core);

    cc_nccl_lock();
    if (result == ncclSuccess && comm->phase == CC_NCCL_FORMING)
        comm->phase = CC_NCCL_READY;
    cc_nccl_unlock();
    if (creation->color == CCOMM_NO_COLOR)
        cc_nccl_abort_without_waiting(comm);
    return result;
}

static void undo_init(cc_nccl_job_t *job)
{
    *((creation_t *)job)->user_handle = NULL;
    cc_nccl_abort(job->comm);
}

static ncclResult_t start_rendezvous(cc_nccl_job_t *job)
{
    const creation_t *creation = (creation_t *)job;
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = creation->rank;
    config.size = creation->size;
    config.address = address_in_id(&creation->id);
    config.id = config.address ? NULL : &creation->id;
    config.timeout_ns = timeout_from("CCOMM_TIMEOUT");
    config.setup_timeout_ns = timeout_from("CCOMM_SETUP_TIMEOUT");
    ccomm_comm_t *core = NULL;
    ccomm_status_t status = ccomm_comm_start(job->comm->context, &config, &core);
    if (status != CCOMM_OK && config.address)
        ccomm_set_last_error("cannot meet at NCCL_COMM_ID: %s", ccomm_last_error());
    return attach_core(job->comm, status, core);
}

/*
 * ccomm cannot split an aborted communicator, but it can shrink one. So a revoked parent is first
 * copied, by a shrink that excludes nobody, and the job then splits the copy.
 */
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
    return attach_core(job->comm, status, core);
}

/*
 * After a shrink, callers poll the parent until its state is ncclSuccess. So a parent that has
 * failed is revoked, which hides its error.
 */
static void revoke_parent(cc_nccl_comm_t *parent, bool always)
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
    /* The list is checked first, so that a mistake in it does not get the parent revoked. */
    for (int i = 0; i < creation->excluded_count; i++) {
        int rank = creation->excluded[i];
        if (rank < 0 || rank >= parent->size || rank == parent->rank)
            return cc_nccl_fail(ncclInvalidArgument,
                                "rank %d of %d excludes rank %d: list only other ranks, and call "
                                "it only on those that stay",
                                parent->rank, parent->size, rank);
    }
    count_shrink(job->parent, 1);
    revoke_parent(job->parent, creation->aborts_parent);
    ccomm_comm_t *core = NULL;
    ccomm_status_t status = ccomm_comm_shrink_start(parent->core, creation->excluded,
                                                    creation->excluded_count, NULL, &core);
    ncclResult_t result = attach_core(job->comm, status, core);
    if (result != ncclSuccess)
        count_shrink(job->parent, -1);
    return result;
}

static ncclResult_t run_shrink(cc_nccl_job_t *job)
{
    ncclResult_t result = run_init(job);
    if (result == ncclSuccess)
        revoke_parent(job->parent, false);
    count_shrink(job->parent, -1);
    return result;
}

/*
 * A communicator grows by a new rendezvous of all ranks, old and new. Only one of the old ranks
 * need have the id, so they first pass it around. They do that on a copy of the parent, because
 * that works even if the parent is revoked, and an abort of the new communicator ends it.
 */
static ncclResult_t start_grow(cc_nccl_job_t *job)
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
    return attach_core(job->comm, status, core);
}

static ncclResult_t agree_on_id(creation_t *creation, ccomm_comm_t *copy)
{
    typedef struct known_id {
        id_source_t source;
        ccomm_id_t id;
    } known_id_t;
    int size = creation->job.parent->size;
    known_id_t *gathered = calloc((size_t)size, sizeof *gathered);
    if (!gathered)
        return cc_nccl_fail_no_memory();
    known_id_t best = {creation->id_source, creation->id};
    ncclResult_t result = cc_nccl_check(ccomm_comm_all_gather(copy, &best, gathered, sizeof best));
    best = gathered[0];
    for (int rank = 1; rank < size; rank++)
        if (gathered[rank].source > best.source)
            best = gathered[rank];
    free(gathered);
    if (result == ncclSuccess && best.source == NO_ID)
        return cc_nccl_fail(ncclInvalidUsage, "no rank has an id for the new ranks: call "
                                              "ncclCommGetUniqueId() on one of them first");
    if (result == ncclSuccess)
        creation->id = best.id;
    return result;
}

static ncclResult_t run_grow(cc_nccl_job_t *job)
{
    creation_t *creation = (creation_t *)job;
    ccomm_comm_t *copy = job->comm->core;
    ncclResult_t result = await_core(copy);
    if (result == ncclSuccess)
        result = agree_on_id(creation, copy);
    if (result == ncclSuccess)
        result = start_rendezvous(job);
    if (result != ncclSuccess) {
        /*
         * The abort ends the other ranks' waits, which may have no deadline. If no rank had an id,
         * all have failed in the same way and need none.
         */
        if (result != ncclInvalidUsage)
            ccomm_comm_abort(copy);
        ccomm_id_discard(&creation->id);
        return result;
    }
    result = run_init(job);
    ccomm_comm_destroy(copy);
    return result;
}

static const cc_nccl_job_type_t grow_job = {start_grow, run_grow, undo_init};
static const cc_nccl_job_type_t init_job = {start_rendezvous, run_init, undo_init};
static const cc_nccl_job_type_t split_job = {start_split, run_init, undo_init};
static const cc_nccl_job_type_t shrink_job = {start_shrink, run_shrink, undo_init};

typedef struct creation_args {
    const cc_nccl_job_type_t *type;
    int ordinal;
    cc_nccl_comm_t *parent;
    const ncclConfig_t *config;
    int excluded_count;
} creation_args_t;

/*
 * Gives the user a handle, and adds a job to the group. The caller then fills in the job's details.
 */
static ncclResult_t defer_creation(creation_args_t args, ncclComm_t *handle, creation_t **deferred)
{
    cc_nccl_options_t options;
    cc_nccl_comm_t *comm;
    ncclResult_t result = read_options(args.config, args.parent, &options);
    if (result == ncclSuccess)
        result = cc_nccl_comm_open(args.ordinal, options, &comm);
    if (result != ncclSuccess)
        return result;
    size_t bytes = sizeof(creation_t) + (size_t)args.excluded_count * sizeof(int);
    creation_t *creation = cc_nccl_job_new(args.type, bytes, comm, args.parent);
    if (!creation) {
        cc_nccl_abort(comm);
        cc_nccl_comm_release(comm, ncclSuccess);
        return cc_nccl_fail_no_memory();
    }
    creation->job.is_in_progress = !(args.parent ? args.parent : comm)->options.is_blocking;
    creation->user_handle = handle;
    creation->excluded_count = args.excluded_count;
    *handle = comm->handle;
    *deferred = creation;
    cc_nccl_defer_job(&creation->job);
    return cc_nccl_comm_release(comm, ncclSuccess);
}

static ncclResult_t clear_handle(ncclComm_t *handle)
{
    if (!handle)
        return cc_nccl_fail(ncclInvalidArgument, "the pointer for the new communicator is null");
    *handle = NULL;
    return ncclSuccess;
}

static ncclResult_t init_rank(ncclComm_t *handle, int size, int rank, const void *id, int ordinal,
                              const ncclConfig_t *config)
{
    ncclResult_t result = clear_handle(handle);
    if (result != ncclSuccess)
        return result;
    if (rank < 0 || rank >= size)
        return cc_nccl_fail(ncclInvalidArgument,
                            "rank %d of %d: give a rank from 0 to one below the size", rank, size);
    creation_t *creation;
    result =
        defer_creation((creation_args_t){&init_job, ordinal, .config = config}, handle, &creation);
    if (result != ncclSuccess)
        return result;
    memcpy(&creation->id, id, sizeof creation->id);
    creation->rank = rank;
    creation->size = size;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    return cc_nccl_end_call(__func__,
                            init_rank(comm, size, rank, &id, cc_nccl_current_gpu(), NULL));
}
CC_NCCL_PROFILING_NAME(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return cc_nccl_end_call(__func__,
                            init_rank(comm, size, rank, &id, cc_nccl_current_gpu(), config));
}
CC_NCCL_PROFILING_NAME(ncclCommInitRankConfig);

/*
 * Only the first id is used. The others are discarded, since any that this process created would
 * otherwise keep its listening socket for ever.
 */
static ncclResult_t init_rank_scalable(ncclComm_t *handle, int size, int rank, int id_count,
                                       const ncclUniqueId *ids, const ncclConfig_t *config)
{
    ncclResult_t result = clear_handle(handle);
    if (result == ncclSuccess && (!ids || id_count < 1 || id_count > size))
        return cc_nccl_fail(ncclInvalidArgument, "%d ids for %d ranks: give from 1 to one for each",
                            ids ? id_count : 0, size);
    if (result == ncclSuccess)
        result = init_rank(handle, size, rank, ids, cc_nccl_current_gpu(), config);
    for (int i = 1; i < id_count && result == ncclSuccess; i++)
        if (memcmp(&ids[i], ids, sizeof *ids) != 0)
            ccomm_id_discard((const ccomm_id_t *)&ids[i]);
    return result;
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    return cc_nccl_end_call(__func__, init_rank_scalable(comm, size, rank, id_count, ids, config));
}
CC_NCCL_PROFILING_NAME(ncclCommInitRankScalable);

static ncclResult_t init_all(ncclComm_t *handles, int size, const int *devices)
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
        result = init_rank(&handles[rank], size, rank, &id, devices ? devices[rank] : rank, NULL);
    if (result != ncclSuccess)
        ccomm_id_discard(&id);
    return result;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices)
{
    return cc_nccl_end_call(__func__, init_all(comms, size, devices));
}
CC_NCCL_PROFILING_NAME(ncclCommInitAll);

static ncclResult_t defer_child_creation(creation_args_t args, ncclComm_t parent, ncclComm_t *child,
                                         creation_t **deferred)
{
    ncclResult_t result = cc_nccl_comm_find(parent, &args.parent);
    if (result != ncclSuccess)
        return result;
    args.ordinal = args.parent->ordinal;
    cc_nccl_lock();
    result = cc_nccl_comm_check_formed(args.parent);
    cc_nccl_unlock();
    if (result == ncclSuccess)
        result = defer_creation(args, child, deferred);
    cc_nccl_comm_release(args.parent, result);
    return result;
}

static ncclResult_t split(ncclComm_t parent, int color, int key, ncclComm_t *child,
                          const ncclConfig_t *config)
{
    ncclResult_t result = clear_handle(child);
    if (result != ncclSuccess)
        return result;
    if (color < NCCL_SPLIT_NOCOLOR)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the color is %d: give 0 or more, or NCCL_SPLIT_NOCOLOR", color);
    creation_t *creation;
    result = defer_child_creation((creation_args_t){&split_job, .config = config}, parent, child,
                                  &creation);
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
    return cc_nccl_end_call(__func__, split(comm, color, key, child, config));
}
CC_NCCL_PROFILING_NAME(ncclCommSplit);

static ncclResult_t shrink(ncclComm_t parent, const int *excluded, int count, ncclComm_t *child,
                           const ncclConfig_t *config, int flags)
{
    ncclResult_t result = clear_handle(child);
    if (result != ncclSuccess)
        return result;
    if (count < 0 || count > CCOMM_MAX_RANKS || (count > 0 && !excluded))
        return cc_nccl_fail(ncclInvalidArgument, "give a list of the %d ranks to exclude", count);
    if (flags & ~NCCL_SHRINK_ABORT)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the flags are %d: give NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT",
                            flags);
    creation_t *creation;
    creation_args_t args = {&shrink_job, .config = config, .excluded_count = count};
    result = defer_child_creation(args, parent, child, &creation);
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
    return cc_nccl_end_call(__func__, shrink(comm, excluded, count, child, config, flags));
}
CC_NCCL_PROFILING_NAME(ncclCommShrink);

/* This ignores NCCL_COMM_ID, whose address is that of the first rank 0, which may be long gone. */
static ncclResult_t make_grow_id(cc_nccl_comm_t *comm, ncclUniqueId *id)
{
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_formed(comm);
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

static ncclResult_t grow(ncclComm_t parent, int size, const ncclUniqueId *id, int rank,
                         ncclComm_t *grown, const ncclConfig_t *config)
{
    ncclResult_t result = clear_handle(grown);
    if (result != ncclSuccess)
        return result;
    if (!parent)
        return id ? init_rank(grown, size, rank, id, cc_nccl_current_gpu(), config)
                  : cc_nccl_fail(ncclInvalidArgument,
                                 "a new rank needs the id from ncclCommGetUniqueId()");
    if (rank != -1)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the rank is %d: an existing rank keeps its number, so give -1", rank);
    creation_t *creation;
    result = defer_child_creation((creation_args_t){&grow_job, .config = config}, parent, grown,
                                  &creation);
    if (result != ncclSuccess)
        return result;
    /* If this fails, the group undoes the job. */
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
    return cc_nccl_end_call(__func__, grow(comm, size, id, rank, grown, config));
}
CC_NCCL_PROFILING_NAME(ncclCommGrow);
