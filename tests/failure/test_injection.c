/*
 * One thread takes two ranks through a whole set-up, again and again, while each allocation and
 * system call fails in turn. Each attempt must end in a status that has a cause, and leave nothing.
 */
#include "base/status.h"
#include "core/footprint.h"
#include "core/wire.h"
#include "failure/failing_calls.h"
#include "failure/suites.h"

enum {
    RANKS = 2
};

typedef struct party {
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    ccomm_comm_t *child;
    ccomm_setup_t *setup;
    ccomm_memory_t *import;
    ccomm_mesh_t *mesh;
    ccomm_pipe_set_t *pipe;
    ccomm_packet_buffer_t *packets;
} party_t;

typedef struct attempt {
    ccomm_id_t id;
    party_t parties[RANKS];
} attempt_t;

typedef ccomm_status_t (*step_fn)(attempt_t *attempt, int rank);

static ccomm_status_t start_meeting(attempt_t *attempt, int rank)
{
    party_t *party = &attempt->parties[rank];
    ccomm_context_config_t on_cpu = {sizeof on_cpu, .device_kind = CCOMM_DEVICE_CPU};
    ccomm_comm_config_t config = {sizeof config, rank, RANKS, &attempt->id,
                                  .setup_timeout_ns = 1000 * MILLISECOND};
    ccomm_status_t status = ccomm_context_create(&on_cpu, &party->context);
    return status == CCOMM_OK ? ccomm_comm_start(party->context, &config, &party->comm) : status;
}

static ccomm_status_t test_meeting(attempt_t *attempt, int rank)
{
    return ccomm_comm_test(attempt->parties[rank].comm);
}

static ccomm_status_t post_batch(attempt_t *attempt, int rank)
{
    party_t *party = &attempt->parties[rank];
    ccomm_memory_t *memory;
    ccomm_status_t status = ccomm_memory_alloc(party->context, 100, CCOMM_MEMORY_DEVICE, &memory);
    if (status == CCOMM_OK)
        status = ccomm_setup_begin(party->comm, 0, &party->setup);
    if (status != CCOMM_OK)
        return status;
    ccomm_channel_config_t port = {sizeof port, .kind = CCOMM_CHANNEL_PORT, .own_queue = 1};
    ccomm_setup_share(party->setup, !rank, memory);
    ccomm_setup_import(party->setup, !rank, &party->import);
    ccomm_setup_mesh(party->setup, memory, NULL, &party->mesh);
    ccomm_setup_pipe(party->setup, !rank, 4096, NULL, &party->pipe);
    ccomm_setup_packet_buffer(party->setup, !rank, 64, &port, &party->packets);
    return CCOMM_OK;
}

static ccomm_status_t test_batch(attempt_t *attempt, int rank)
{
    return ccomm_setup_test(attempt->parties[rank].setup);
}

static ccomm_status_t start_split(attempt_t *attempt, int rank)
{
    party_t *party = &attempt->parties[rank];
    return ccomm_comm_split_start(party->comm, 0, -rank, NULL, &party->child);
}

static ccomm_status_t test_split(attempt_t *attempt, int rank)
{
    return ccomm_comm_test(attempt->parties[rank].child);
}

static ccomm_status_t take_step(attempt_t *attempt, step_fn step)
{
    ccomm_status_t statuses[RANKS] = {CCOMM_PENDING, CCOMM_PENDING};
    for (uint64_t slept_us = 0; statuses[0] != CCOMM_OK || statuses[1] != CCOMM_OK;
         slept_us += back_off(slept_us)) {
        for (int rank = 0; rank < RANKS; rank++) {
            if (statuses[rank] == CCOMM_PENDING)
                statuses[rank] = step(attempt, rank);
            if (statuses[rank] != CCOMM_OK && statuses[rank] != CCOMM_PENDING)
                return statuses[rank];
        }
    }
    return CCOMM_OK;
}

/* Leaves the last error's text empty, so that a failure must bring its own. */
static ccomm_status_t set_up_and_destroy(void)
{
    static const step_fn steps[] = {start_meeting, test_meeting, post_batch,
                                    test_batch,    start_split,  test_split};
    attempt_t attempt = {0};
    cc_describe("%s", "");
    ccomm_status_t status = ccomm_id_create(&attempt.id);
    bool has_id = status == CCOMM_OK;
    for (size_t i = 0; i < COUNT_OF(steps) && status == CCOMM_OK; i++)
        status = take_step(&attempt, steps[i]);
    check(status == CCOMM_OK || *ccomm_last_error());
    for (int rank = 0; rank < RANKS; rank++)
        check_ok(ccomm_context_destroy(attempt.parties[rank].context));
    if (has_id)
        ccomm_id_discard(&attempt.id);
    return status;
}

static void each_call_can_fail_and_leave_nothing(rank_t *rank)
{
    set_up_and_destroy();
    footprint_t before = footprint(rank);
    int failures = 0;
    for (int nth = 1, unreached = 0; unreached < 3; nth++) {
        check_note("call %d fails, after %s", nth, failed_call ? failed_call : "none");
        call_fails_after = nth;
        failures += set_up_and_destroy() != CCOMM_OK;
        /* Threads make the count vary a little from one attempt to the next. */
        unreached += atomic_exchange(&call_fails_after, 0) != 0;
    }
    check(failures > 100);
    check_returns_to(rank, &before);
}

#define ALONE .ranks = 1, .flags = RANKS_NO_CONTEXT | RANKS_ONLY_CPU | RANKS_ONLY_THREADS

/* No kernel posts a request here, so a proxy that spins only takes time from the set-up. */
#define NO_SPIN "CCOMM_PROXY_SPIN=0"

const rank_test_t injection_tests[] = {
    {"each_call_can_fail_within_a_node", each_call_can_fail_and_leave_nothing, ALONE,
     .environment = NO_SPIN},
    {"each_call_can_fail_between_nodes", each_call_can_fail_and_leave_nothing, ALONE,
     .environment = NO_SPIN " CCOMM_RANKS_PER_NODE=1 CCOMM_LINK=tcp"},
    {0},
};
