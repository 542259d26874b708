/* A CPU rank is a team of one, which takes the blocks in turn. */
#include <ccomm/collectives/device.h>
#include <pthread.h>
#include <string.h>

#include "batch.h"
#include "fail.h"
#include "runner.h"

typedef struct half {
    const cc_coll_batch_t *batch;
    bool sends;
    ccomm_status_t status;
} half_t;

static ccomm_status_t perform(cc_coll_runner_t *runner, const ccomm_plan_t *plan, void *stream)
{
    (void)runner;
    (void)stream;
    ccomm_status_t status = CCOMM_OK;
    for (uint32_t block = 0; block < plan->blocks && status == CCOMM_OK; block++)
        status = ccomm_coll_perform(ccomm_team_thread(), plan, block);
    return status;
}

/* Each message in full before the next, because the peer's batches may end elsewhere. */
static void *run_half(void *argument)
{
    half_t *half = argument;
    const cc_coll_batch_t *batch = half->batch;
    for (const cc_coll_entry_t *entry = batch->entries; entry < batch->entries + batch->count;
         entry++) {
        uint32_t streams = entry->is_send == half->sends ? cc_coll_entry_streams(batch, entry) : 0;
        for (uint32_t i = 0; i < streams && half->status == CCOMM_OK; i++)
            half->status =
                cc_coll_move_entry(ccomm_team_slice(ccomm_team_thread(), i, streams), batch, entry);
    }
    return NULL;
}

static bool goes_both_ways(const cc_coll_batch_t *batch)
{
    for (uint32_t i = 1; i < batch->count; i++)
        if (batch->entries[i].is_send != batch->entries[0].is_send)
            return true;
    return false;
}

static ccomm_status_t transfer(cc_coll_runner_t *runner, const cc_coll_batch_t *batch, void *stream)
{
    (void)runner;
    (void)stream;
    half_t own = {batch, batch->entries[0].is_send, CCOMM_OK};
    half_t other = {batch, !own.sends, CCOMM_OK};
    if (!goes_both_ways(batch)) {
        run_half(&own);
        return own.status;
    }
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_half, &other);
    if (error != 0)
        return cc_coll_fail(CCOMM_ERR_SYSTEM,
                            "cannot start a thread to send while this one receives: %s (raise "
                            "`ulimit -u`)",
                            strerror(error));
    run_half(&own);
    pthread_join(thread, NULL);
    return own.status != CCOMM_OK ? own.status : other.status;
}

/* Calls have finished when they return, and the runner owns nothing. */
static void do_nothing(cc_coll_runner_t *runner)
{
    (void)runner;
}

cc_coll_runner_t *cc_coll_cpu_runner(void)
{
    static cc_coll_runner_t runner = {perform, transfer, do_nothing, do_nothing,
                                      CCOMM_COLL_MAX_BLOCKS};
    return &runner;
}
