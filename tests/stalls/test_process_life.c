/* How a proxy process starts and ends. */
#include <dirent.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stalls/fixture.h"
#include "support/holdings.h"

/* An orphan stays a zombie if nobody collects it. */
static bool is_running(int pid)
{
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return false;
    bool running = fgets(text, sizeof text, file) && !strstr(text, ") Z ");
    fclose(file);
    return running;
}

static void check_no_child_is_left(void)
{
    check(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
}

/* Settings of the fake driver that are made after this reach only the proxy process. */
static void load_driver_here(void)
{
    fake_cuda();
}

static end_t open_end(rank_t *rank)
{
    start_rank(rank, CCOMM_PROXY_PROCESS);
    return end_open(rank, new_region(rank, FROM_CCOMM, REGION_BYTES));
}

static ccomm_status_t put_and_flush(const end_t *end)
{
    ccomm_status_t status =
        ccomm_put_signal(ME, end->channel, ccomm_ref_at(end->remote, INBOX), end->local, 8);
    return status == CCOMM_OK ? ccomm_flush(ME, end->channel) : status;
}

static void check_kind(rank_t *rank, ccomm_proxy_kind_t asked, bool is_process)
{
    int descriptors = count_descriptors();
    check_ok(try_context(rank, asked));
    check_equal(proxy_pid(rank) != 0, is_process);
    stop_rank(rank);
    check_no_child_is_left();
    check_equal(count_descriptors(), descriptors);
}

static void the_config_and_then_the_setting_choose_the_proxy(rank_t *rank)
{
    check_kind(rank, CCOMM_PROXY_DEFAULT, false);
    setenv("CCOMM_PROXY", " Process", 1);
    check_kind(rank, CCOMM_PROXY_DEFAULT, true);
    check_kind(rank, CCOMM_PROXY_THREAD, false);
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    check_ok(ccomm_context_create(&config, &rank->context));
    check_equal(proxy_pid(rank), 0);
    stop_rank(rank);
    setenv("CCOMM_PROXY", "daemon", 1);
    check_fails(try_context(rank, CCOMM_PROXY_DEFAULT), CCOMM_ERR_INVALID, "CCOMM_PROXY*process");
}

static void a_file_can_stand_in_for_the_librarys_program(rank_t *rank)
{
    setenv("CCOMM_PROXY_PROGRAM", PROXY_PROGRAM, 1);
    check_kind(rank, CCOMM_PROXY_PROCESS, true);
    setenv("CCOMM_PROXY_PROGRAM", PROXY_PROGRAM ".absent", 1);
    check_fails(try_context(rank, CCOMM_PROXY_PROCESS), CCOMM_ERR_SYSTEM,
                "CCOMM_PROXY_PROGRAM*No such file");
    setenv("CCOMM_PROXY_PROGRAM", "/bin/false", 1);
    check_fails(try_context(rank, CCOMM_PROXY_PROCESS), CCOMM_ERR_DEVICE,
                "cannot start a proxy process*exited with status 1");
    check_no_child_is_left();
}

static void a_process_that_sees_other_gpus_is_refused(rank_t *rank)
{
    load_driver_here();
    setenv("FAKE_CUDA_FIRST_GPU", "1", 1);
    check_fails(try_context(rank, CCOMM_PROXY_PROCESS), CCOMM_ERR_MISMATCH, "CUDA_VISIBLE_DEVICES");
    check_no_child_is_left();
}

static ccomm_status_t try_a_transfer(rank_t *rank)
{
    ccomm_status_t status = try_context(rank, CCOMM_PROXY_PROCESS);
    if (status != CCOMM_OK)
        return status;
    ranks_connect(rank);
    end_t end = {.rank = rank};
    status = ccomm_memory_alloc(rank->context, REGION_BYTES, CCOMM_MEMORY_DEVICE, &end.mine);
    if (status != CCOMM_OK)
        return status;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_port_channels(setup, 0, 1, &end.set));
    status = ccomm_setup_finish(setup);
    if (status != CCOMM_OK)
        return status;
    end.channel = first_channel(end.set);
    end.local = end.remote = region_ref(end.mine);
    return put_and_flush(&end) == CCOMM_OK ? CCOMM_OK : ccomm_comm_error(rank->comm, NULL);
}

/* The last of these failures are those of the copy and of the stores behind it. */
static void each_driver_failure_in_the_process_ends_in_a_status(rank_t *rank)
{
    load_driver_here();
    int lost_in_transfer = 0;
    for (int call = 1, successes = 0; successes < 3; call++) {
        char text[16];
        snprintf(text, sizeof text, "%d", call);
        setenv("FAKE_CUDA_FAIL_AFTER", text, 1);
        check_note("call %d fails", call);
        ccomm_status_t status = try_a_transfer(rank);
        check(status != CCOMM_ERR_TIMEOUT);
        successes = status == CCOMM_OK && lost_in_transfer ? successes + 1 : 0;
        lost_in_transfer += status != CCOMM_OK && strstr(ccomm_last_error(), "is lost: cannot") &&
                            strstr(ccomm_last_error(), "CUDA_ERROR_OUT_OF_MEMORY");
        check_ok(ccomm_context_destroy(rank->context));
        rank->context = NULL;
        rank->comm = NULL;
        check_no_child_is_left();
    }
    check_equal(lost_in_transfer, 3);
}

/* Rank 0 only waits, so no transfer of its own can fail. Nothing but the loss ends its wait. */
static void proxy_process_that_is_killed_fails_its_ports(rank_t *rank)
{
    end_t end = open_end(rank);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    check_equal(kill(proxy_pid(rank), SIGKILL), 0);
    await(!is_running(proxy_pid(rank)));
    ranks_meet(rank);
    check_equal(rank->index ? put_and_flush(&end) : ccomm_wait(ME, end.channel), CCOMM_ERR_DEVICE);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_DEVICE,
                "the proxy process * is lost: it was killed by signal 9*create another");
    ccomm_memory_t *memory;
    check_fails(ccomm_memory_alloc(rank->context, 8, CCOMM_MEMORY_DEVICE, &memory),
                CCOMM_ERR_DEVICE, "is lost");
    stop_rank(rank);

    end = open_end(rank);
    check_ok(put_and_flush(&end));
    stop_rank(rank);
}

static void a_process_that_is_stopped_is_named_and_then_killed(rank_t *rank)
{
    setenv("CCOMM_SETUP_TIMEOUT", "2s", 1);
    end_t end = open_end(rank);
    int pid = proxy_pid(rank);
    check_equal(kill(pid, SIGSTOP), 0);
    check_equal(waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WSTOPPED), 0);
    check_ok(ccomm_comm_set_timeout(rank->comm, 400 * MILLISECOND));
    check_equal(put_and_flush(&end), CCOMM_ERR_TIMEOUT);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "process is not stopped");
    ccomm_memory_t *memory;
    check_fails(ccomm_memory_alloc(rank->context, 8, CCOMM_MEMORY_DEVICE, &memory),
                CCOMM_ERR_DEVICE, "did not answer within CCOMM_SETUP_TIMEOUT, which is 2 s");
    check_no_child_is_left();
    stop_rank(rank);
}

static void *start_on_this_thread(void *rank)
{
    check_ok(try_context(rank, CCOMM_PROXY_PROCESS));
    return NULL;
}

static void the_process_outlives_its_thread_and_the_jobs_signals(rank_t *rank)
{
    pthread_join(thread_start(start_on_this_thread, rank), NULL);
    ranks_connect(rank);
    end_t end = end_open(rank, new_region(rank, FROM_CCOMM, REGION_BYTES));
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        check_equal(kill(proxy_pid(rank), signals[i]), 0);
    check_ok(put_and_flush(&end));
    stop_rank(rank);
}

static int count_sockets(int pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *folder = opendir(path);
    check(folder);
    int fd = dirfd(folder);
    check(fd >= 0);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        char target[16] = "";
        bool is_output = strcmp(entry->d_name, "1") == 0 || strcmp(entry->d_name, "2") == 0;
        count += !is_output && readlinkat(fd, entry->d_name, target, 7) == 7 &&
                 strcmp(target, "socket:") == 0;
    }
    closedir(folder);
    return count;
}

static void the_process_has_one_socket_and_none_of_the_applications_files(rank_t *rank)
{
    int ends[2];
    check_equal(pipe(ends), 0);
    end_t end = open_end(rank);
    check_ok(put_and_flush(&end));
    check_equal(count_sockets(proxy_pid(rank)), 1);
    close(ends[1]);
    check_equal(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 0), 1);
    close(ends[0]);
    stop_rank(rank);
}

/* Rank 1 dies, and leaves a forked child that lives as long as the proxy process does. */
static void owner_that_is_killed_takes_the_process_along(rank_t *rank)
{
    int pids[2] = {getpid(), 0};
    ranks_broadcast(rank, 0, pids, sizeof pids);
    if (rank->index == 1) {
        check_ok(try_context(rank, CCOMM_PROXY_PROCESS));
        pids[1] = proxy_pid(rank);
        if (fork() == 0) {
            await(!is_running(pids[0]) || !is_running(pids[1]));
            _exit(EXIT_SUCCESS);
        }
    }
    ranks_broadcast(rank, 1, pids, sizeof pids);
    check(is_running(pids[1]));
    ranks_meet(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    await(!is_running(pids[1]));
}

/* With this setting the process's streams never finish, so it waits for them for ever. */
static void owner_that_is_killed_takes_a_stuck_process_along(rank_t *rank)
{
    load_driver_here();
    setenv("FAKE_CUDA_STALL", "1", 1);
    start_rank(rank, rank->index ? CCOMM_PROXY_PROCESS : CCOMM_PROXY_THREAD);
    end_t end = end_open(rank, new_region(rank, FROM_CCOMM, REGION_BYTES));
    check_ok(put_and_flush(&end));
    int pid = proxy_pid(rank);
    ranks_broadcast(rank, 1, &pid, sizeof pid);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    await(!is_running(pid));
}

#define PORTS(more_flags) .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_NO_CONTEXT | (more_flags)
#define LONE .ranks = 1, PORTS(RANKS_FRESH)

const rank_test_t process_life_tests[] = {
    {RANK_TEST(the_config_and_then_the_setting_choose_the_proxy), LONE},
    {RANK_TEST(a_file_can_stand_in_for_the_librarys_program), LONE},
    {RANK_TEST(a_process_that_sees_other_gpus_is_refused), LONE},
    {RANK_TEST(each_driver_failure_in_the_process_ends_in_a_status), LONE},
    {RANK_TEST(proxy_process_that_is_killed_fails_its_ports), PORTS(0)},
    {"proxy_process_that_is_killed_fails_its_tcp_ports",
     proxy_process_that_is_killed_fails_its_ports, PORTS(0), .environment = "CCOMM_LINK=tcp"},
    {RANK_TEST(a_process_that_is_stopped_is_named_and_then_killed), LONE},
    {RANK_TEST(the_process_outlives_its_thread_and_the_jobs_signals), LONE},
    {RANK_TEST(the_process_has_one_socket_and_none_of_the_applications_files), LONE},
    {RANK_TEST(owner_that_is_killed_takes_the_process_along),
     PORTS(RANKS_ONLY_PROCESSES | RANKS_FRESH)},
    {RANK_TEST(owner_that_is_killed_takes_a_stuck_process_along),
     PORTS(RANKS_ONLY_PROCESSES | RANKS_FRESH)},
    {0},
};
