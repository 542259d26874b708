/* The executor of a CPU rank. The calling thread is a team of one, and runs the blocks in turn. */
#include <ccomm/collectives/device.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "executor.h"
#include "fail.h"
#include "moe_combine.h"
#include "moe_dispatch.h"
#include "norm_kernel.h"
#include "p2p_kernel.h"

typedef struct cpu {
    cc_coll_executor_t executor;
    /* The group that runs beside other calls, on `thread`. There is one if `table` is set. */
    cc_coll_p2p_t beside;
    pthread_t thread;
    ccomm_status_t status;
} cpu_t;

/* A cluster's blocks all take their first pass before any takes its second. */
static void normalize(const cc_coll_launch_t *launch, bool owns_buffers)
{
    float squares[CC_COLL_NORM_FLOATS];
    const ccomm_plan_t *plan = &launch->plan;
    uint32_t cluster = launch->norm.cluster;
    for (uint32_t first = 0; first < plan->blocks; first += cluster) {
        for (uint64_t done = 0; done < plan->block_bytes;) {
            cc_coll_rows_t rows[CC_COLL_LARGEST_CLUSTER];
            uint64_t start = done;
            for (uint32_t i = 0; i < cluster; i++) {
                done = start;
                rows[i] = cc_coll_next_rows(launch, first + i, &done, squares, owns_buffers);
                cc_coll_add_residual(ccomm_team_thread(), &rows[i], plan->type, CC_COLL_NORM_DEPTH);
            }
            for (uint32_t i = 0; i < cluster; i++)
                cc_coll_scale_rows(ccomm_team_thread(), &rows[i], plan->type, CC_COLL_NORM_DEPTH);
        }
    }
}

/* The blocks after a failure still run: they stop at once, and fill their output with NaN. */
static ccomm_status_t perform(cc_coll_executor_t *executor, cc_coll_launch_t *launch, void *stream)
{
    (void)executor;
    (void)stream;
    ccomm_status_t first = CCOMM_OK;
    for (uint32_t block = 0; block < launch->plan.blocks; block++) {
        ccomm_status_t status =
            ccoll_perform(ccomm_team_thread(), &launch->plan, block, CCOLL_GENERATION_UNQUEUED);
        first = first == CCOMM_OK ? status : first;
    }
    if (launch->norm.row_bytes != 0)
        normalize(launch, cc_coll_has_sums(&launch->plan, first));
    return first;
}

static ccomm_status_t run_p2p(const cc_coll_p2p_t *p2p)
{
    ccomm_status_t status = CCOMM_OK;
    cc_coll_p2p_shared_t shared;
    for (uint32_t block = 0; block < p2p->blocks && status == CCOMM_OK; block++)
        if (p2p->skips)
            cc_coll_skip_p2p(p2p, block);
        else
            status = cc_coll_run_p2p(ccomm_team_thread(), p2p, block, &shared);
    return status;
}

static void *run_beside(void *argument)
{
    cpu_t *cpu = argument;
    cpu->status = run_p2p(&cpu->beside);
    return NULL;
}

static ccomm_status_t start_beside(cpu_t *cpu, const cc_coll_p2p_t *p2p)
{
    cc_coll_entry_t *table = calloc(p2p->count, sizeof *table);
    if (!table)
        return cc_coll_fail_no_memory();
    cpu->beside = *p2p;
    cpu->beside.table = memcpy(table, p2p->table, p2p->count * sizeof *table);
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

static ccomm_status_t transfer(cc_coll_executor_t *executor, cc_coll_p2p_t *p2p,
                               const cc_coll_entry_t *entries, void *stream)
{
    (void)stream;
    p2p->launch.generation = CCOLL_GENERATION_UNQUEUED;
    p2p->table = (cc_coll_entry_t *)entries;
    p2p->teams = 1;
    return p2p->runs_beside ? start_beside((cpu_t *)executor, p2p) : run_p2p(p2p);
}

static ccomm_status_t join(cc_coll_executor_t *executor, void *stream)
{
    (void)stream;
    cpu_t *cpu = (cpu_t *)executor;
    if (!cpu->beside.table)
        return CCOMM_OK;
    pthread_join(cpu->thread, NULL);
    free(cpu->beside.table);
    cpu->beside.table = NULL;
    return cpu->status;
}

static void run_moe_block(const cc_moe_launch_t *launch, cc_moe_half_t half, uint32_t index)
{
    union {
        cc_moe_token_sender_t token_sender;
        cc_moe_token_receiver_t token_receiver;
        cc_moe_answer_receiver_t answer_receiver;
    } shared;
    /* The analyser cannot tell that a block reads only what it has written. */
#ifdef __clang_analyzer__
    memset(&shared, 0, sizeof shared);
#endif
    cc_moe_block_t block = {launch, ccomm_team_thread(), index, 0};
    if (half == CC_MOE_SEND_TOKENS)
        cc_moe_send_tokens(&block, &shared.token_sender);
    else if (half == CC_MOE_RECEIVE_TOKENS)
        cc_moe_receive_tokens(&block, &shared.token_receiver);
    else if (half == CC_MOE_SEND_ANSWERS)
        cc_moe_send_answers(&block);
    else
        cc_moe_receive_answers(&block, &shared.answer_receiver);
}

static ccomm_status_t run_moe(cc_coll_executor_t *executor, cc_moe_launch_t *launch, void *stream)
{
    (void)executor;
    (void)stream;
    for (cc_moe_half_t half = launch->first_half; half <= launch->last_half; half++)
        for (uint32_t block = 0; block < launch->blocks; block++)
            run_moe_block(launch, half, block);
    return CCOMM_OK;
}

/* A group that has failed has recorded that as the object's error. */
static ccomm_status_t drain(cc_coll_executor_t *executor)
{
    join(executor, NULL);
    return CCOMM_OK;
}

static bool has_queued_replay(cc_coll_executor_t *executor)
{
    (void)executor;
    return false;
}

static void close_cpu(cc_coll_executor_t *executor)
{
    free(executor);
}

ccomm_status_t cc_coll_open_cpu_executor(cc_coll_executor_t **executor)
{
    cpu_t *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return cc_coll_fail_no_memory();
    cpu->executor = (cc_coll_executor_t){perform,   transfer,
                                         join,      run_moe,
                                         drain,     has_queued_replay,
                                         close_cpu, CCOMM_COLL_MAX_BLOCKS,
                                         0,         true,
                                         NULL};
    *executor = &cpu->executor;
    return CCOMM_OK;
}
