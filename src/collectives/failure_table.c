/*
 * The host's side of a context's failure table. ccomm/collectives/failure.h explains the protocol,
 * and scratch_layout.h gives the format.
 *
 * Kernels write an object's failure to its entry. This file notices when the program has seen a
 * failure, starts a new generation, and writes that to the entry.
 */
#include "coll.h"

#include <ccomm/collectives/scratch_layout.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "../base/atfork.h"

enum {
    ENTRIES = 4096 /* Entry 0 belongs to no object. */
};

/*
 * A table lives as long as its context, because a graph that outlives its object still writes to
 * it. The context frees the two regions, and find_table() later frees the struct.
 */
typedef struct cc_coll_failure_table {
    struct cc_coll_failure_table *next;
    ccomm_context_t *context;
    ccomm_memory_t *count;
    ccomm_memory_t *memory;
    uint64_t *words; /* The host's address of `memory`. */
    atomic_uint_least64_t generation;
    atomic_uint_least64_t acknowledgements; /* ccomm_health_t's count, as of the latest update(). */
    atomic_bool has_old_replays;
    uint32_t used;
    cc_coll_t *objects[ENTRIES];
} table_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static table_t *tables;
static uint32_t latest_serial;

CC_IN_FORKED_CHILD(reset_tables_lock)
{
    cc_fork_reset_lock(&lock);
}

static uint64_t *status_word(const table_t *table, uint32_t entry)
{
    return table->words + (size_t)entry * CCOLL_FAILURE_ENTRY_WORDS;
}

static uint64_t *generation_word(const table_t *table, uint32_t entry)
{
    return status_word(table, entry) + 1;
}

/* Starts a new generation, unless the entry's failure has been seen before. */
static void mark_seen(table_t *table, uint32_t entry)
{
    if (ccoll_load_acquire(generation_word(table, entry)) == 0)
        ccoll_store_release(generation_word(table, entry), ++table->generation);
}

/*
 * Brings each object's replay generation up to date, unless it has a replay queued. Such a replay
 * may have been launched before the program saw the error.
 */
static void renew_replay_generations(table_t *table)
{
    bool any_is_old = false;
    for (uint32_t i = 1; i < table->used; i++) {
        const cc_coll_t *coll = table->objects[i];
        uint64_t *generation = status_word(table, i) + CCOLL_FAILURE_REPLAY_GENERATION;
        if (!coll || ccoll_load_acquire(generation) == table->generation)
            continue;
        if (coll->executor->has_queued_replay(coll->executor))
            any_is_old = true;
        else
            ccoll_store_release(generation, table->generation);
    }
    table->has_old_replays = any_is_old;
}

/*
 * A replay of a destroyed object cannot report through that object, so all live objects report it.
 */
static void report_stale_replay(table_t *table)
{
    if (ccoll_load_acquire(status_word(table, 0)) == 0)
        return;
    for (uint32_t i = 1; i < table->used; i++)
        if (table->objects[i])
            table->objects[i]->saw_stale_replay = true;
    ccoll_store_release(status_word(table, 0), 0);
}

/* Notes which errors the program has seen. Usually nothing has changed, and it takes no lock. */
static void update(table_t *table, uint64_t acknowledgements)
{
    if (table->acknowledgements >= acknowledgements && !table->has_old_replays &&
        !ccoll_load_acquire(status_word(table, 0)))
        return;
    cc_coll_error_t error = cc_coll_save_error();
    pthread_mutex_lock(&lock);
    report_stale_replay(table);
    for (uint32_t i = 1; i < table->used; i++) {
        ccomm_health_t health = CCOMM_HEALTH_INIT;
        if (table->objects[i] && (ccomm_comm_health(table->objects[i]->comm, &health) != CCOMM_OK ||
                                  health.is_acknowledged))
            mark_seen(table, i);
    }
    renew_replay_generations(table);
    if (table->acknowledgements < acknowledgements)
        table->acknowledgements = acknowledgements;
    pthread_mutex_unlock(&lock);
    cc_coll_restore_error(&error);
}

static bool is_abandoned(const table_t *table)
{
    for (uint32_t i = 1; i < table->used; i++)
        if (table->objects[i])
            return false;
    return !cc_coll_address(table->count);
}

/* Finds a context's table, and frees those of contexts that have been destroyed. */
static table_t *find_table(const ccomm_context_t *context)
{
    table_t *found = NULL;
    for (table_t **place = &tables; *place;) {
        table_t *table = *place;
        if (is_abandoned(table)) {
            *place = table->next;
            free(table);
            continue;
        }
        found = table->context == context ? table : found;
        place = &table->next;
    }
    return found;
}

static void free_table(table_t *table)
{
    cc_coll_error_t error = cc_coll_save_error();
    ccomm_memory_close(table->memory);
    ccomm_memory_close(table->count);
    free(table);
    cc_coll_restore_error(&error);
}

static ccomm_status_t make_table(ccomm_context_t *context, table_t **made)
{
    table_t *table = calloc(1, sizeof *table);
    if (!table)
        return cc_coll_fail_no_memory();
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ccomm_status_t status =
        ccomm_memory_alloc(context, CCOLL_ALIGNMENT, CCOMM_MEMORY_DEVICE, &table->count);
    if (status == CCOMM_OK)
        status = ccomm_memory_alloc(context, sizeof(uint64_t) * CCOLL_FAILURE_ENTRY_WORDS * ENTRIES,
                                    CCOMM_MEMORY_HOST, &table->memory);
    if (status == CCOMM_OK)
        status = ccomm_memory_info(table->memory, &info);
    if (status != CCOMM_OK) {
        free_table(table);
        return status;
    }
    table->context = context;
    table->words = info.host_address;
    table->used = 1;
    *made = table;
    return CCOMM_OK;
}

/* An entry that holds a failure is reused last, since queued launches may still have to read it. */
static uint32_t find_free_entry(const table_t *table)
{
    uint32_t failed = 0;
    for (uint32_t i = 1; i < ENTRIES; i++) {
        if (table->objects[i])
            continue;
        if (ccoll_load_acquire(status_word(table, i)) == CCOMM_OK)
            return i;
        failed = failed ? failed : i;
    }
    return failed;
}

static ccomm_status_t take_entry(table_t *table, cc_coll_t *coll)
{
    uint32_t entry = find_free_entry(table);
    if (entry == 0)
        return cc_coll_fail(CCOMM_ERR_LIMIT,
                            "the context has %d ccomm_coll_t objects: destroy one first",
                            ENTRIES - 1);
    report_stale_replay(table);
    ccoll_store_release(status_word(table, entry), CCOMM_OK);
    ccoll_store_release(generation_word(table, entry), 0);
    ccoll_store_release(status_word(table, entry) + CCOLL_FAILURE_REPLAY_GENERATION,
                        table->generation);
    if (entry >= table->used)
        ccoll_store_release(generation_word(table, 0), table->used = entry + 1);
    table->objects[entry] = coll;
    /*
     * This forces an update, since the program may already have seen an error on this communicator.
     */
    table->acknowledgements = 0;
    coll->failure_table = table;
    latest_serial += latest_serial == UINT32_MAX ? 2 : 1;
    coll->plan_template.serial = latest_serial;
    coll->plan_template.failure_index = entry;
    coll->plan_template.failure_table = (void *)cc_coll_address(table->memory);
    coll->plan_template.failure_count = (void *)cc_coll_address(table->count);
    return CCOMM_OK;
}

ccomm_status_t cc_coll_add_to_failure_table(cc_coll_t *coll)
{
    pthread_mutex_lock(&lock);
    table_t *table = find_table(coll->context);
    table_t *made = NULL;
    ccomm_status_t status = CCOMM_OK;
    if (!table) {
        /* An allocation can block in the driver, and ccomm_coll_error() must not wait for that. */
        pthread_mutex_unlock(&lock);
        status = make_table(coll->context, &made);
        pthread_mutex_lock(&lock);
        table = find_table(coll->context);
    }
    if (!table && made) {
        made->next = tables;
        table = tables = made;
        made = NULL;
    }
    if (table)
        status = take_entry(table, coll);
    pthread_mutex_unlock(&lock);
    if (made)
        free_table(made);
    return status;
}

void cc_coll_remove_from_failure_table(cc_coll_t *coll)
{
    table_t *table = coll->failure_table;
    if (!table)
        return;
    pthread_mutex_lock(&lock);
    table->objects[coll->plan_template.failure_index] = NULL;
    if (cc_coll_address(table->memory)) { /* Null if the context was destroyed first. */
        mark_seen(table, coll->plan_template.failure_index);
        renew_replay_generations(table);
    }
    pthread_mutex_unlock(&lock);
}

ccomm_status_t cc_coll_check(cc_coll_t *coll, uint64_t *generation)
{
    table_t *table = coll->failure_table;
    ccomm_health_t health = CCOMM_HEALTH_INIT;
    ccomm_status_t status = ccomm_comm_health(coll->comm, &health);
    if (status != CCOMM_OK)
        return status;
    update(table, health.acknowledgements);
    *generation = table->generation;
    ccomm_status_t own =
        (ccomm_status_t)(ccoll_load_acquire(status_word(table, coll->plan_template.failure_index)) &
                         ~(uint64_t)CCOLL_FAILURE_IS_CONSEQUENCE);
    bool is_usable = health.status == CCOMM_OK || health.is_only_departure;
    if (own == CCOMM_OK && is_usable && !health.is_aborted)
        return !coll->saw_stale_replay
                   ? CCOMM_OK
                   : cc_coll_fail(CCOMM_ERR_INVALID,
                                  "a graph was replayed after its collectives had been destroyed, "
                                  "and did nothing: capture it again, on a new communicator");

    status = ccomm_comm_error(coll->comm, NULL);
    /*
     * The communicator's first error may be the departure of a rank that no call needed. Report why
     * this object's own call failed instead.
     */
    if (status == CCOMM_ERR_PEER_LOST && own != CCOMM_OK && own != status)
        status = ccomm_comm_kernel_error(coll->comm) == own ? own : CCOMM_OK;
    if (status == CCOMM_OK)
        status = cc_coll_fail(own, "a collective call of rank %d has failed: %s", coll->rank,
                              ccomm_status_name(own));
    pthread_mutex_lock(&lock);
    mark_seen(table, coll->plan_template.failure_index);
    renew_replay_generations(table);
    pthread_mutex_unlock(&lock);
    return status;
}
