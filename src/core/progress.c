/*
 * After its last work the thread first spins, then yields between sweeps, and once CCOMM_PROXY_SPIN
 * has passed sleeps between them.
 */
#include "core/progress.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

#define SHORTEST_SLEEP (50 * CC_MICROSECOND)
#define LONGEST_SLEEP (500 * CC_MICROSECOND)
#define PAUSE_CHECK_INTERVAL (10 * CC_MILLISECOND)
#define PROCESS_CHECK_INTERVAL (10 * CC_MILLISECOND)

/* After this long without work, the thread offers its core to others between sweeps. */
#define GPU_YIELD_AFTER (200 * CC_MICROSECOND)
#define CPU_YIELD_AFTER (3 * CC_MICROSECOND)

enum {
    SWEEPS_PER_CLOCK_READ = 16,
    /* A sleep lasts this fraction of the idle time so far, which bounds the delay that it adds. */
    SLEEP_DIVISOR = 32,
};

static cc_region_t *find_region(void *keys, uint32_t key)
{
    return cc_keys_find(keys, key);
}

void cc_progress_init(cc_progress_t *progress, cc_device_t *device, const cc_settings_t *settings,
                      const cc_logger_t *logger)
{
    *progress = (cc_progress_t){
        .params = {device, settings, logger, &progress->keys, find_region},
        .wake_fd = -1,
    };
    pthread_mutex_init(&progress->lock, NULL);
    cc_cond_init(&progress->resumed);
    cc_list_init(&progress->tasks);
    if (settings->numa_bind)
        cc_device_use_numa_node(device);
}

static bool sweep(cc_progress_t *progress, bool about_to_sleep)
{
    bool worked = false;
    for (cc_list_t *node = progress->tasks.next; node != &progress->tasks; node = node->next) {
        cc_task_t *task = CC_CONTAINER(node, cc_task_t, node);
        worked |= task->ops->poll(task, about_to_sleep);
    }
    for (int id = 0; id < CC_LINK_COUNT; id++) {
        cc_link_t *link = progress->links[id];
        if (link && link->ops->progress)
            worked |= link->ops->progress(link, about_to_sleep);
    }
    return worked;
}

/*
 * A kernel that posts a request cannot wake the thread, so while there are tasks it sleeps only
 * briefly.
 */
static void idle_sleep(cc_progress_t *progress, uint64_t quiet)
{
    struct pollfd fds[1 + CC_LINK_COUNT] = {{progress->wake_fd, POLLIN, 0}};
    nfds_t count = 1;
    for (int id = 0; id < CC_LINK_COUNT; id++)
        if (progress->links[id] && progress->links[id]->wake_fd >= 0)
            fds[count++] = (struct pollfd){progress->links[id]->wake_fd, POLLIN, 0};

    uint64_t length = quiet / SLEEP_DIVISOR;
    length = length < SHORTEST_SLEEP ? SHORTEST_SLEEP : length;
    struct timespec span = {0, (long)(length < LONGEST_SLEEP ? length : LONGEST_SLEEP)};
    bool until_woken = cc_list_empty(&progress->tasks);

    progress->asleep = true;
    pthread_mutex_unlock(&progress->lock);
    /* A plain sleep costs much less where system calls are emulated. */
    if (count == 1 && !until_woken)
        nanosleep(&span, NULL);
    else
        ppoll(fds, count, until_woken ? NULL : &span, NULL);
    pthread_mutex_lock(&progress->lock);

    eventfd_t ignored;
    if (!progress->asleep)
        eventfd_read(progress->wake_fd, &ignored);
    progress->asleep = false;
}

static bool pin_thread(int64_t cpu)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET((size_t)cpu, &cpus);
    return sched_setaffinity(0, sizeof cpus, &cpus) == 0;
}

static void *try_to_pin(void *cpu)
{
    return pin_thread(*(int64_t *)cpu) ? cpu : NULL;
}

/*
 * Only a trial tells whether a CPU is allowed. The caller's own affinity does not: a launcher may
 * bind the rank to one core, and the proxy may still take another of its cpuset.
 */
static ccomm_status_t check_proxy_cpu(int64_t cpu)
{
    pthread_t thread;
    ccomm_status_t status = cc_thread_start("ccomm-pin", try_to_pin, &cpu, &thread);
    if (status != CCOMM_OK)
        return status;
    void *pinned = NULL;
    pthread_join(thread, &pinned);
    if (!pinned)
        return cc_fail(CCOMM_ERR_INVALID,
                       "CCOMM_PROXY_CPU is %d, a CPU that is absent, offline or outside this "
                       "process's cpuset: give one that `taskset -c N true` accepts, or -1",
                       (int)cpu);
    return CCOMM_OK;
}

ccomm_status_t cc_progress_check_settings(const cc_settings_t *settings, const cc_logger_t *logger)
{
    ccomm_status_t status =
        settings->proxy_cpu < 0 ? CCOMM_OK : check_proxy_cpu(settings->proxy_cpu);
    return status == CCOMM_OK ? cc_links_check_settings(settings, logger) : status;
}

/* With a proxy process, the thread must stay out of the driver, which could block it. */
static bool has_process(const cc_link_params_t *params)
{
    return cc_device_info(params->device)->proxy_pid != 0;
}

/* A rank that only receives has no transfer whose failure would tell it of the loss. */
static void check_process(cc_progress_t *progress)
{
    ccomm_status_t status = cc_device_check_process(progress->params.device);
    if (status == CCOMM_OK)
        return;
    cc_failure_t loss = {0};
    cc_failure_keep(&loss, status);
    CC_LIST_EACH (node, &progress->tasks) {
        cc_task_t *task = CC_CONTAINER(node, cc_task_t, node);
        task->ops->lose_process(task, &loss);
    }
}

static void init_thread(const cc_link_params_t *params)
{
    if (!has_process(params) && cc_device_bind_thread(params->device) != CCOMM_OK)
        cc_log(params->logger, CCOMM_LOG_WARN, "the proxy has no GPU: %s", ccomm_last_error());
    int64_t cpu = params->settings->proxy_cpu;
    if (cpu < 0)
        cc_device_move_thread_near(params->device);
    else if (!pin_thread(cpu))
        cc_warn_once(params->logger, CC_FALLBACK_UNPINNED_PROXY,
                     "the proxy is not pinned, as this process may no longer use CPU %d: change "
                     "CCOMM_PROXY_CPU",
                     (int)cpu);
}

static void *run(void *argument)
{
    cc_progress_t *progress = argument;
    init_thread(&progress->params);
    uint64_t spin = progress->params.settings->proxy_spin;
    bool on_cpu = cc_device_info(progress->params.device)->kind == CCOMM_DEVICE_CPU;
    uint64_t yield_after = on_cpu ? CPU_YIELD_AFTER : GPU_YIELD_AFTER;
    /* On a CPU rank, one sweep that reads a socket can take much of the time before a yield. */
    unsigned sweeps_per_read = on_cpu ? 1 : SWEEPS_PER_CLOCK_READ;

    uint64_t quiet_since = 0;
    uint64_t quiet = 0;
    unsigned empty_sweeps = 0;
    uint64_t check_process_at = has_process(&progress->params) ? 0 : CCOMM_NEVER;
    pthread_mutex_lock(&progress->lock);
    while (!progress->stopping) {
        bool about_to_sleep = quiet > spin;
        if (sweep(progress, about_to_sleep) || progress->woken) {
            progress->woken = false;
            quiet_since = quiet = empty_sweeps = 0;
        } else if (quiet > yield_after || about_to_sleep || ++empty_sweeps % sweeps_per_read == 0) {
            uint64_t now = cc_now();
            quiet_since = quiet_since ? quiet_since : now;
            quiet = now - quiet_since;
            if (now >= check_process_at) {
                check_process_at = now + PROCESS_CHECK_INTERVAL;
                check_process(progress);
            }
            if (about_to_sleep)
                idle_sleep(progress, quiet);
            else if (quiet > yield_after)
                sched_yield();
        }
        /*
         * The wait is timed, because a pauser that gives up holds no lock and so cannot signal it.
         */
        while (atomic_load_explicit(&progress->pausers, memory_order_relaxed) > 0)
            cc_cond_wait_until(&progress->resumed, &progress->lock,
                               cc_deadline_after(PAUSE_CHECK_INTERVAL));
    }
    pthread_mutex_unlock(&progress->lock);
    return NULL;
}

static ccomm_status_t start_thread(cc_progress_t *progress)
{
    progress->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (progress->wake_fd < 0)
        return cc_fail_errno("cannot create the proxy's eventfd");
    ccomm_status_t status = cc_thread_start("ccomm-proxy", run, progress, &progress->thread);
    if (status != CCOMM_OK) {
        close(progress->wake_fd);
        progress->wake_fd = -1;
    }
    return status;
}

static void wake(cc_progress_t *progress)
{
    if (progress->asleep)
        eventfd_write(progress->wake_fd, 1);
    progress->asleep = false;
}

void cc_progress_wake(cc_progress_t *progress)
{
    progress->woken = true;
    wake(progress);
}

static void enter_device(cc_progress_t *progress)
{
    /* If this fails, so will each call that needs the device, and that call reports it. */
    progress->entered_device =
        !has_process(&progress->params) &&
        cc_device_enter(progress->params.device, &progress->saved_device) == CCOMM_OK;
}

void cc_progress_pause(cc_progress_t *progress)
{
    atomic_fetch_add(&progress->pausers, 1);
    pthread_mutex_lock(&progress->lock);
    enter_device(progress);
}

/*
 * A pause that gives up at the deadline, because the driver can block the thread for as long as a
 * kernel runs.
 */
static bool pause_by(cc_progress_t *progress, uint64_t deadline)
{
    uint64_t since = cc_now();
    atomic_fetch_add(&progress->pausers, 1);
    while (pthread_mutex_trylock(&progress->lock) != 0) {
        uint64_t now = cc_now();
        if (now >= deadline) {
            atomic_fetch_sub(&progress->pausers, 1);
            return false;
        }
        if (now - since < SHORTEST_SLEEP)
            sched_yield();
        else
            cc_sleep(SHORTEST_SLEEP);
    }
    enter_device(progress);
    return true;
}

void cc_progress_resume(cc_progress_t *progress)
{
    if (progress->entered_device)
        cc_device_leave(progress->params.device, progress->saved_device);
    if (atomic_fetch_sub(&progress->pausers, 1) == 1)
        pthread_cond_signal(&progress->resumed);
    pthread_mutex_unlock(&progress->lock);
}

ccomm_status_t cc_progress_link(cc_progress_t *progress, ccomm_link_t id, cc_link_t **link)
{
    ccomm_status_t status = progress->wake_fd < 0 ? start_thread(progress) : CCOMM_OK;
    if (status == CCOMM_OK && !progress->links[id]) {
        status = cc_link_open(id, &progress->params, &progress->links[id]);
        /* Its next sleep must watch the new link's descriptor too. */
        wake(progress);
    }
    if (status == CCOMM_OK)
        *link = progress->links[id];
    return status;
}

void cc_progress_trim(cc_progress_t *progress)
{
    cc_progress_pause(progress);
    for (int id = 0; id < CC_LINK_COUNT; id++)
        if (progress->links[id] && progress->links[id]->ops->trim)
            progress->links[id]->ops->trim(progress->links[id]);
    cc_progress_resume(progress);
}

void cc_progress_finish(cc_progress_t *progress)
{
    cc_progress_pause(progress);
    progress->stopping = true;
    for (int id = 0; id < CC_LINK_COUNT; id++) {
        if (progress->links[id])
            progress->links[id]->ops->close(progress->links[id]);
        progress->links[id] = NULL;
    }
    wake(progress);
    cc_progress_resume(progress);
    if (progress->wake_fd >= 0) {
        pthread_join(progress->thread, NULL);
        close(progress->wake_fd);
    }
    free(progress->scratch);
    cc_keys_free(&progress->keys);
    pthread_cond_destroy(&progress->resumed);
    pthread_mutex_destroy(&progress->lock);
}

static void resume_for_a_while(cc_progress_t *progress, uint64_t since)
{
    cc_progress_wake(progress);
    cc_progress_resume(progress);
    uint64_t length = SHORTEST_SLEEP + (cc_now() - since) / 4;
    cc_sleep(length < CC_MILLISECOND ? length : CC_MILLISECOND);
}

/* Lets the paused thread run for a while, and pauses it again. Returns false after the deadline. */
static bool let_it_work(cc_progress_t *progress, uint64_t since, uint64_t deadline)
{
    if (cc_now() >= deadline)
        return false;
    resume_for_a_while(progress, since);
    cc_progress_pause(progress);
    return true;
}

static bool all_drained(cc_progress_t *progress, const void *task_or_group)
{
    bool drained = true;
    CC_LIST_EACH (node, &progress->tasks) {
        cc_task_t *task = CC_CONTAINER(node, cc_task_t, node);
        if (task == task_or_group || task->group == task_or_group)
            drained &= task->ops->drained(task);
    }
    return drained;
}

bool cc_progress_drain(cc_progress_t *progress, const void *task_or_group, uint64_t deadline)
{
    uint64_t since = cc_now();
    while (pause_by(progress, deadline)) {
        bool drained = all_drained(progress, task_or_group);
        if (drained || cc_now() >= deadline) {
            cc_progress_resume(progress);
            return drained;
        }
        resume_for_a_while(progress, since);
    }
    return false;
}

static bool all_quiesced(cc_progress_t *progress, uint32_t key, uint64_t revocation)
{
    bool quiesced = true;
    CC_LIST_EACH (node, &progress->tasks) {
        cc_task_t *task = CC_CONTAINER(node, cc_task_t, node);
        quiesced &= task->ops->quiesced(task, key, revocation);
    }
    return quiesced;
}

static cc_usage_t deregister_from_links(cc_progress_t *progress, cc_region_t *region, bool force)
{
    cc_usage_t usage = CC_IDLE;
    for (int id = 0; id < CC_LINK_COUNT; id++) {
        cc_link_t *link = progress->links[id];
        if (link && link->ops->deregister_mr)
            usage |= link->ops->deregister_mr(link, region, force);
    }
    return usage;
}

cc_usage_t cc_progress_revoke(cc_progress_t *progress, cc_region_t *region, uint64_t deadline)
{
    uint64_t since = cc_now();
    cc_progress_pause(progress);
    cc_keys_remove(&progress->keys, region->key);
    uint64_t revocation = ++progress->last_revocation;
    bool quiesced;
    bool deregistered;
    do {
        quiesced = all_quiesced(progress, region->key, revocation);
        deregistered = quiesced && deregister_from_links(progress, region, false) == CC_IDLE;
    } while (!deregistered && let_it_work(progress, since, deadline));
    cc_usage_t usage = quiesced ? CC_IDLE : CC_TRANSFERS_PENDING;
    if (!deregistered)
        usage |= deregister_from_links(progress, region, true);
    cc_progress_resume(progress);
    return usage;
}
