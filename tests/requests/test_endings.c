/* Removing a handler, closing, aborting and forking while one runs. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "requests/fixture.h"

static int count_handler_threads(void)
{
    DIR *tasks = opendir("/proc/self/task");
    check(tasks);
    int count = 0;
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300];
        char name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "re");
        if (!file)
            continue;
        count += fgets(name, sizeof name, file) && strcmp(name, "ccomm-requests\n") == 0;
        fclose(file);
    }
    closedir(tasks);
    return count;
}

/* A handler that was left running ends its own thread, and frees what it has. */
static void await_no_handler_threads(void)
{
    await(count_handler_threads() == 0);
}

static void only_a_port_with_a_handler_has_a_thread(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    if (rank->index != 0)
        return;
    await_no_handler_threads();
    check_ok(ccomm_port_set_handler(end->set, 0, NULL, NULL));
    check_equal(count_handler_threads(), 0);
    for (int i = 0; i < 4; i++)
        check_ok(ccomm_port_set_handler(end->set, i % 2, hold, end));
    check_equal(count_handler_threads(), 2);
    check_ok(ccomm_channel_set_close(end->set));
    await_no_handler_threads();
}

static ccomm_status_t reply_late(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    hold(end, request);
    sleep_us(10000);
    end->region->reply++;
    return CCOMM_OK;
}

static void removal_waits_for_the_handler_until_the_timeout(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 0, reply_late);
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(5)));
    check_fails(ccomm_port_set_handler(end->set, 0, NULL, NULL), CCOMM_ERR_TIMEOUT,
                "still running after 5 ms");
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    end->is_released = true;
    check_ok(ccomm_port_set_handler(end->set, 0, NULL, NULL));
    check_equal(end->region->reply, 1);
    end_run(end, 0, STEPS(DO(FLUSH)));
}

static ccomm_status_t replace_itself(void *end, const ccomm_request_t *request)
{
    return ccomm_port_set_handler(request->set, request->index, reply_late, end);
}

static void handler_may_replace_itself(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end->is_released = true;
    check_ok(ccomm_port_set_handler(end->set, 0, replace_itself, end));
    end_run(end, 0, STEPS(DO(REQUEST), DO(REQUEST), DO(FLUSH), DO(CHECK_REPLY, 1)));
}

/* A batch takes the set-up lock, which closing also needs. */
static ccomm_status_t put_during_close(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    ccomm_setup_t *setup;
    sleep_us(5000);
    if (ccomm_setup_begin(end->rank->comm, 1, &setup) == CCOMM_OK)
        ccomm_setup_finish(setup);
    ccomm_request_put(request, end->theirs, end->mine, PAGE(target, source), 1);
    return ccomm_request_signal(request);
}

static void destroy_comm(rank_t *rank, ccomm_status_t status, const char *mention)
{
    check_fails(ccomm_comm_destroy(rank->comm), status, mention);
    rank->comm = NULL;
}

static void closing_lets_unflushed_requests_finish(rank_t *rank)
{
    for (int destroys = 0; destroys < 2; destroys++) {
        end_t *end = end_open(rank, 0);
        if (rank->index == 1) {
            end_run(end, 0, STEPS(DO(WAIT), DO(WAIT), DO(CHECK_TARGET, 4)));
        } else {
            check_ok(ccomm_port_set_handler(end->set, 0, put_during_close, end));
            end_run(end, 0, STEPS(DO(FILL, 4), DO(REQUEST), DO(SIGNAL)));
            if (destroys)
                destroy_comm(rank, CCOMM_OK, "");
            else
                check_ok(ccomm_channel_set_close(end->set));
        }
        ranks_meet(rank);
    }
}

static ccomm_status_t post_after_the_end(void *end, const ccomm_request_t *request)
{
    hold(end, request);
    check_fails(ccomm_request_signal(request), CCOMM_ERR_ABORTED, "closed while its handler ran");
    return CCOMM_OK;
}

static void closing_and_destroying_leave_a_blocked_handler_running(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 3, post_after_the_end);
    if (rank->index == 0)
        check_fails(ccomm_channel_set_close(end->set), CCOMM_ERR_TIMEOUT,
                    "port channel 3 (*), but its handler is still running");
    else
        destroy_comm(rank, CCOMM_ERR_TIMEOUT, "its handler is still running");
    end_release(end);
    await_no_handler_threads();
}

static ccomm_status_t post_until_stopped(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    hold(end, request);
    ccomm_status_t status;
    while ((status = ccomm_request_flush(request)) == CCOMM_OK)
        sleep_us(1000);
    end->region->reply = status;
    return status;
}

static void closing_reports_a_request_that_it_has_cut_short(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    if (rank->index == 0) {
        end->is_released = true;
        end_enter(end, 0, post_until_stopped);
        check_fails(ccomm_channel_set_close(end->set), CCOMM_ERR_TIMEOUT, "had not finished");
        check_equal(end->region->reply, CCOMM_ERR_ABORTED);
    }
    ranks_meet(rank);
}

static ccomm_status_t close_own_end(void *argument, const ccomm_request_t *request)
{
    end_t *end = argument;
    hold(end, request);
    if (end->rank->index == 0)
        check_fails(ccomm_channel_set_close(request->set), CCOMM_ERR_TIMEOUT, "still running");
    else
        destroy_comm(end->rank, CCOMM_ERR_TIMEOUT, "still running");
    return post_after_the_end(end, request);
}

static void handler_that_closes_its_own_port_is_told_so(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 0, close_own_end);
    end->is_released = true;
    await(end->left == 2);
    await_no_handler_threads();
}

static void abort_ends_the_waits_of_kernel_and_handler(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    if (rank->index == 0) {
        end_enter(end, 0, post_until_stopped);
        launch_t *launch =
            end_start(end, 0, 1, 1, STEPS(DO(REQUEST), DO(FLUSH, 0, CCOMM_ERR_ABORTED)));
        await(end_info(end, 0).waited_ns > 0);
        check_ok(ccomm_comm_abort(rank->comm));
        launch_finish(launch);
        end->is_released = true;
        destroy_comm(rank, CCOMM_OK, "");
        check_equal(end->region->reply, CCOMM_ERR_ABORTED);
        check_equal(end->entered, 1);
    }
    ranks_meet(rank);
}

static void loss_of_the_peer_ends_the_waits_of_a_handler(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end->is_released = true;
    if (rank->index == 0)
        end_enter(end, 0, post_until_stopped);
    ranks_meet(rank);
    if (rank->index == 1) {
        check_ok(ccomm_comm_abort(rank->comm));
        return;
    }
    check_ok(ccomm_port_set_handler(end->set, 0, NULL, NULL));
    check_equal(end->region->reply, CCOMM_ERR_PEER_LOST);
}

static void await_child(pid_t child)
{
    int status;
    check(child > 0 && waitpid(child, &status, 0) == child);
    check_equal(status, 0);
}

static void exit_at_once(void)
{
    _exit(0);
}

static ccomm_status_t fork_and_signal(void *end, const ccomm_request_t *request)
{
    hold(end, request);
    pid_t child = fork();
    if (child == 0) {
        check_equal(ccomm_request_signal(request), CCOMM_ERR_INVALID);
#ifdef __SANITIZE_THREAD__
        /* ThreadSanitizer's runtime crashes in a child whose only thread ends. */
        exit_at_once();
#endif
        /* The child ends with its only thread, but must not run the suite's own exit handlers. */
        check_equal(atexit(exit_at_once), 0);
        return CCOMM_OK;
    }
    await_child(child);
    return ccomm_request_signal(request);
}

static void forks_leave_the_request_to_the_parent(rank_t *rank)
{
    end_t *end = end_open(rank, 0);
    end_enter(end, 0, fork_and_signal);
    pid_t child = fork();
    if (child == 0)
        _exit(ccomm_port_set_handler(end->set, 0, NULL, NULL) != CCOMM_ERR_INVALID ||
              ccomm_channel_set_close(end->set) != CCOMM_OK);
    await_child(child);
    end_release(end);
    end_run(end, 0, STEPS(DO(FLUSH), DO(WAIT)));
}

const rank_test_t ending_tests[] = {
    {RANK_TEST(only_a_port_with_a_handler_has_a_thread)},
    {RANK_TEST(removal_waits_for_the_handler_until_the_timeout)},
    {RANK_TEST(handler_may_replace_itself)},
    {RANK_TEST(closing_lets_unflushed_requests_finish)},
    {RANK_TEST(closing_and_destroying_leave_a_blocked_handler_running)},
    {RANK_TEST(closing_reports_a_request_that_it_has_cut_short)},
    {RANK_TEST(handler_that_closes_its_own_port_is_told_so)},
    {RANK_TEST(abort_ends_the_waits_of_kernel_and_handler)},
    {RANK_TEST(loss_of_the_peer_ends_the_waits_of_a_handler)},
    {RANK_TEST(forks_leave_the_request_to_the_parent),
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU},
    {0},
};
