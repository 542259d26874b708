/* Requests that cannot succeed end in an error that names the cause. */
#include "requests/fixture.h"

/* Rank 0's request with tag 9 fails, and so does its flush. The peer gets only the first signal. */
static void expect_failure(end_t *end, ccomm_status_t status, const char *mention)
{
    rank_t *rank = end->rank;
    if (rank->index == 0) {
        end_run(end, 0, STEPS(DO(SIGNAL), DO(REQUEST, 9), DO(SIGNAL), DO(FLUSH, 0, status)));
        ccomm_error_t error = CCOMM_ERROR_INIT;
        check_fails(ccomm_comm_error(rank->comm, &error), status, mention);
        check_equal(error.channel, end_info(end, 0).channel);
        end_run(end, 1, STEPS(DO(SIGNAL), DO(FLUSH)));
        ranks_meet(rank);
    } else {
        end_run(end, 0, STEPS(DO(WAIT)));
        end_run(end, 1, STEPS(DO(WAIT)));
        ranks_meet(rank);
        check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(2)));
        end_run(end, 0, STEPS(DO(WAIT, 0, CCOMM_ERR_TIMEOUT)));
    }
    ranks_meet(rank);
}

static void request_needs_a_handler(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_port_set_handler(end->set, 1, hold, end));
    expect_failure(end, CCOMM_ERR_INVALID,
                   "rank 0's request with tag 9 on port channel 0 (*) failed: the port has no "
                   "handler: call ccomm_port_set_handler()");
}

static void removed_handler_is_not_called(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_port_set_handler(end->set, 0, hold, end));
    check_ok(ccomm_port_set_handler(end->set, 0, NULL, NULL));
    expect_failure(end, CCOMM_ERR_INVALID, "handler was removed");
    check_equal(end->entered, 0);
}

typedef enum mistake {
    RETURNS_AN_ERROR,
    RETURNS_A_LOSS,
    RETURNS_PENDING,
    PUTS_OUT_OF_RANGE,
    GETS_OUT_OF_RANGE,
    SWAPS_ITS_REFS,
    PUTS_UNREGISTERED,
    GIVES_NO_PAGES,
    MISALIGNS_A_WORD,
    COPIES_THE_REQUEST,
    MISTAKES
} mistake_t;

static const struct {
    ccomm_status_t status;
    const char *mention;
} outcomes[MISTAKES] = {
    [RETURNS_AN_ERROR] = {CCOMM_ERR_SYSTEM, "tag 9*returned CCOMM_ERR_SYSTEM: the disk is full"},
    [RETURNS_A_LOSS] = {CCOMM_ERR_PEER_LOST, "its handler returned CCOMM_ERR_PEER_LOST"},
    [RETURNS_PENDING] = {CCOMM_ERR_INVALID, "its handler returned 1: return CCOMM_OK or an error"},
    [PUTS_OUT_OF_RANGE] = {CCOMM_ERR_RANGE, "ccomm_request_put: page 1: 8 bytes*the remote ref"},
    [GETS_OUT_OF_RANGE] = {CCOMM_ERR_RANGE, "ccomm_request_get: page 0: 8 bytes*the local ref"},
    [SWAPS_ITS_REFS] = {CCOMM_ERR_INVALID, "remote ref is not from the port's peer"},
    [PUTS_UNREGISTERED] = {CCOMM_ERR_INVALID, "local ref is not one that ccomm_memory_ref() gave"},
    [GIVES_NO_PAGES] = {CCOMM_ERR_INVALID, "`pages` is null"},
    [MISALIGNS_A_WORD] = {CCOMM_ERR_INVALID, "misaligned"},
    [COPIES_THE_REQUEST] = {CCOMM_ERR_INVALID, "this thread is not handling that request"},
};

typedef struct trial {
    end_t *end;
    mistake_t mistake;
} trial_t;

static ccomm_status_t post_wrongly(const trial_t *trial, const ccomm_request_t *request)
{
    const end_t *end = trial->end;
    ccomm_page_t pages[] = {{offsetof(region_t, word), 0, 8}, {UINT64_MAX - 3, 0, 8}};
    ccomm_request_t copy = *request;
    switch (trial->mistake) {
    case PUTS_OUT_OF_RANGE:
        return ccomm_request_put(request, end->theirs, end->mine, pages, 2);
    case GETS_OUT_OF_RANGE:
        pages[0].local_offset = sizeof(region_t) - 7;
        return ccomm_request_get(request, end->mine, end->theirs, pages, 1);
    case SWAPS_ITS_REFS:
        return ccomm_request_put(request, end->mine, end->theirs, pages, 1);
    case PUTS_UNREGISTERED:
        return ccomm_request_put(request, end->theirs, ccomm_local(pages), pages, 1);
    case GIVES_NO_PAGES:
        return ccomm_request_put(request, end->theirs, end->mine, NULL, 1);
    case MISALIGNS_A_WORD:
        check_ok(ccomm_request_put_value(request, end->theirs, 4, 1));
        return ccomm_request_flush(request);
    default:
        return ccomm_request_signal(&copy);
    }
}

static ccomm_status_t err(void *argument, const ccomm_request_t *request)
{
    const trial_t *trial = argument;
    ccomm_status_t status = outcomes[trial->mistake].status;
    if (trial->mistake == RETURNS_AN_ERROR)
        ccomm_set_last_error("the disk is full");
    if (trial->mistake <= RETURNS_PENDING)
        return trial->mistake == RETURNS_PENDING ? CCOMM_PENDING : status;
    /* It ignores the failure, which must still keep its signal back and fail the request. */
    check_equal(post_wrongly(trial, request), status);
    check_equal(ccomm_request_signal(request), status);
    return CCOMM_OK;
}

static void mistakes_of_a_handler_fail_its_port(rank_t *rank)
{
    for (mistake_t mistake = 0; mistake < MISTAKES; mistake++) {
        check_note("%s", outcomes[mistake].mention);
        ranks_connect(rank);
        trial_t trial = {end_open(rank, 0), mistake};
        trial.end->region->source[0] = 1;
        check_ok(ccomm_port_set_handler(trial.end->set, 0, err, &trial));
        expect_failure(trial.end, outcomes[mistake].status, outcomes[mistake].mention);
        check_equal(trial.end->region->word, 0);
        check_ok(ccomm_port_set_handler(trial.end->set, 0, NULL, NULL));
    }
}

static void expect_timeout_behind_handler(rank_t *rank, const step_t *steps, const char *mention)
{
    ranks_connect(rank);
    end_t *end = end_open(rank, 2);
    end_enter(end, 0, hold);
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(20)));
    end_run(end, 0, steps);
    /* The cause of a wait for the proxy is still known when the handler has caught up. */
    if (steps->action != WAIT) {
        end_release(end);
        await(end_info(end, 0).completed > 0);
    }
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, mention);
    end_release(end);
    ranks_meet(rank);
}

static void timeout_names_the_blocked_handler(rank_t *rank)
{
    expect_timeout_behind_handler(rank, STEPS(DO(FLUSH, 0, CCOMM_ERR_TIMEOUT)),
                                  "the flush of*handler had not finished a request");
    expect_timeout_behind_handler(rank, STEPS(DO(PUT), DO(PUT, 0, CCOMM_ERR_TIMEOUT)),
                                  "its full ring*handler had not finished a request");
    expect_timeout_behind_handler(rank, STEPS(DO(WAIT, 0, CCOMM_ERR_TIMEOUT)),
                                  "signal 1*handler had not finished a request");
}

static void timeout_does_not_blame_a_handler_that_has_finished(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 0, hold);
    end_release(end);
    end_run(end, 0, STEPS(DO(FLUSH)));
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(5)));
    end_run(end, 0, STEPS(DO(WAIT, 0, CCOMM_ERR_TIMEOUT)));
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "the peer's kernel runs");
    ranks_meet(rank);
}

static ccomm_status_t await_own_port(void *argument, const ccomm_request_t *request)
{
    ccomm_ticket_t ticket;
    check_ok(ccomm_host_signal(request->set, request->index, &ticket));
    check_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_TIMEOUT, "nor for a ticket of its own port");
    return hold(argument, request);
}

static void handler_that_waits_behind_itself_times_out(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(rank->on_gpu ? 1000 : 20)));
    end_enter(end, 0, await_own_port);
    end_release(end);
    ranks_meet(rank);
}

static void memory_channels_take_no_requests(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_fails(ccomm_port_set_handler(end->set, 0, hold, end), CCOMM_ERR_INVALID,
                "memory channels");
    end_run(end, 0, STEPS(DO(REQUEST, 0, CCOMM_ERR_INVALID)));
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID,
                "only a port takes requests");
    ranks_meet(rank);
}

static ccomm_status_t leak_request(void *argument, const ccomm_request_t *request)
{
    ((end_t *)argument)->region->reply = (uintptr_t)request;
    return hold(argument, request);
}

static void bad_arguments_are_refused(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    check_fails(ccomm_port_set_handler(NULL, 0, hold, end), CCOMM_ERR_INVALID, "is null");
    check_fails(ccomm_port_set_handler(end->set, -1, hold, end), CCOMM_ERR_RANGE, "index -1");
    check_fails(ccomm_port_set_handler(end->set, PORTS, hold, end), CCOMM_ERR_RANGE, "0 to 7");
    check_fails(ccomm_request_flush(NULL), CCOMM_ERR_INVALID, "not handling that request");
    end_enter(end, 0, leak_request);
    check_fails(ccomm_request_signal((const void *)(uintptr_t)end->region->reply),
                CCOMM_ERR_INVALID, "ccomm_request_signal: *on the handler's thread");
    end_release(end);
    end_run(end, 0, STEPS(DO(FLUSH)));
    ranks_meet(rank);
    check_ok(ccomm_channel_set_close(end->set));
    check_fails(ccomm_port_set_handler(end->set, 0, hold, end), CCOMM_ERR_INVALID, "closed");
}

const rank_test_t failure_tests[] = {
    {RANK_TEST(request_needs_a_handler)},
    {RANK_TEST(removed_handler_is_not_called)},
    {RANK_TEST(mistakes_of_a_handler_fail_its_port), .flags = RANKS_NO_COMM},
    {RANK_TEST(timeout_names_the_blocked_handler), .flags = RANKS_NO_COMM},
    {RANK_TEST(timeout_does_not_blame_a_handler_that_has_finished)},
    {RANK_TEST(handler_that_waits_behind_itself_times_out)},
    {RANK_TEST(memory_channels_take_no_requests), .kinds = CCOMM_CHANNEL_MEMORY},
    {RANK_TEST(bad_arguments_are_refused)},
    {0},
};
