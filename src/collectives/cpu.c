/* A CPU rank is a team of one, which takes the blocks in turn. */
#include <ccomm/collectives/device.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "batch.h"
#include "fail.h"
#include "runner.h"

typedef struct cpu {
    cc_coll_runner_t runner;
    cc_coll_batch_t beside; /* It runs on `thread`, while it has a table. */
    pthread_t thread;
    ccomm_status_t status;
} cpu_t;

/* The blocks after a failure still run: they stop at once, and fill their output with NaN. */
static ccomm_status_t perform(cc_coll_runner_t *runner, cc_coll_launch_t *launch, void *stream)
{
    (void)runner;
    (void)stream;
    ccomm_status_t first = CCOMM_OK;
    for (uint32_t block = 0; block < launch->plan.blocks; block++) {
        ccomm_status_t status =
            ccoll_perform(ccomm_team_thread(), &launch->plan, block, CCOLL_TICKET_UNQUEUED);
        first = first == CCOMM_OK ? status : first;
    }
    return first;
}

static ccomm_status_t run_batch(const cc_coll_batch_t *batch)
{
    ccomm_status_t status = CCOMM_OK;
    cc_coll_board_t board;
    for (uint32_t block = 0; block < batch->launch.plan.blocks && status == CCOMM_OK; block++)
        if (batch->skips)
            cc_coll_skip_batch(batch, block);
        else
            status = cc_coll_run_batch(ccomm_team_thread(), batch, block, &board);
    return status;
}

static void *run_beside(void *argument)
{
    cpu_t *cpu = argument;
    cpu->status = run_batch(&cpu->beside);
    return NULL;
}

static ccomm_status_t start_beside(cpu_t *cpu, const cc_coll_batch_t *batch)
{
    cc_coll_entry_t *table = calloc(batch->count, sizeof *table);
    if (!table)
        return cc_coll_fail_no_memory();
    cpu->beside = *batch;
    cpu->beside.table = memcpy(table, batch->table, batch->count * sizeof *table);
    int error = pthread_create(&cpu->thread, NULL, run_beside, cpu);
    if (error == 0)
        return CCOMM_OK;
    cpu->beside.table = NULL;
    free(table);
    return cc_coll_fail(CCOMM_ERR_SYSTEM,
                        "cannot start a thread to send and receive beside other calls: %s (raise "
                        "`ulimit -u`)",
                        strerror(error));
}

static ccomm_status_t transfer(cc_coll_runner_t *runner, cc_coll_batch_t *batch,
                               const cc_coll_entry_t *entries, void *stream)
{
    (void)stream;
    batch->launch.ticket = CCOLL_TICKET_UNQUEUED;
    batch->table = (cc_coll_entry_t *)entries;
    return batch->runs_beside ? start_beside((cpu_t *)runner, batch) : run_batch(batch);
}

static ccomm_status_t join(cc_coll_runner_t *runner, void *stream)
{
    (void)stream;
    cpu_t *cpu = (cpu_t *)runner;
    if (!cpu->beside.table)
        return CCOMM_OK;
    pthread_join(cpu->thread, NULL);
    free(cpu->beside.table);
    cpu->beside.table = NULL;
    return cpu->status;
}

static void drain(cc_coll_runner_t *runner)
{
    join(runner, NULL);
}

static bool has_queued_replay(cc_coll_runner_t *runner)
{
    (void)runner;
    return false;
}

static void close_cpu(cc_coll_runner_t *runner)
{
    free(runner);
}

ccomm_status_t cc_coll_open_cpu_runner(cc_coll_runner_t **runner)
{
    cpu_t *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return cc_coll_fail_no_memory();
    cpu->runner = (cc_coll_runner_t){
        perform, transfer, join, drain, has_queued_replay, close_cpu, CCOMM_COLL_MAX_BLOCKS, NULL};
    *runner = &cpu->runner;
    return CCOMM_OK;
}
