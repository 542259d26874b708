/*
 * A worker is one rank's process. It carries out the supervisor's commands, injects its own faults,
 * and checks itself for leaks.
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "chaos/protocol.h"

/* Looks for leaks, by comparing what a process holds each time that it has no communicator. */

/* Starts zeroed. The first reading of each gauge is its baseline. */
typedef struct leak_baseline {
    bool known[CHAOS_GAUGES];
    int64_t baseline[CHAOS_GAUGES];
} leak_baseline_t;

/*
 * Gives the growth that is allowed. Bounded tables and caches fill up over the first rounds, above
 * all in the GPU's driver.
 */
static int64_t slack(const bench_rank_t *rank, bench_gauge_t gauge)
{
    static const int64_t on_cpu[CHAOS_GAUGES] = {[BENCH_HEAP] = 64 << 10};
    static const int64_t on_gpu[CHAOS_GAUGES] = {[BENCH_HEAP] = 256 << 10,
                                                 [BENCH_GPU_MEMORY] = 16 << 20};
    return (rank->on_gpu ? on_gpu : on_cpu)[gauge] +
           (gauge == BENCH_HEAP ? bench_quarantine_heap(rank) : 0);
}

/* A thread stays listed, and a dead peer's GPU memory stays taken, for a moment after its end. */
static int64_t read_settled(const bench_rank_t *rank, bench_gauge_t gauge, int64_t allowed)
{
    uint64_t deadline = bench_now() + rank->start->options->patience / 10;
    int64_t value;
    while ((value = bench_read_gauge(rank->device, gauge)) > allowed && bench_now() < deadline)
        bench_sleep(BENCH_MILLISECOND);
    return value;
}

/* Fills in the report's growth and leaks. */
static void compare_with_baseline(leak_baseline_t *gauges, const bench_rank_t *rank, bool alone,
                                  chaos_report_t *report)
{
    int count = alone && rank->on_gpu ? CHAOS_GAUGES : BENCH_GPU_MEMORY;
    for (int gauge = 0; gauge < count; gauge++) {
        int64_t *baseline = &gauges->baseline[gauge];
        if (!gauges->known[gauge]) {
            gauges->known[gauge] = true;
            *baseline = bench_read_gauge(rank->device, gauge);
            continue;
        }
        int64_t allowed = *baseline + slack(rank, gauge);
        int64_t value = read_settled(rank, gauge, allowed);
        report->growth[gauge] = value - *baseline;
        if (value > allowed)
            report->leaks |= 1U << gauge;
        /*
         * The baseline moves so that a leak counts only once. It also follows a gauge with no
         * slack, whose first reading may have come before an ended thread was gone.
         */
        if (value > allowed || slack(rank, gauge) == 0)
            *baseline = value;
    }
}

/* A thread that kills, freezes or aborts its own process, at a set time into a phase. */

typedef struct fault_injector {
    pthread_mutex_t lock;
    pthread_t thread;
    const chaos_round_t *round; /* Null until it is armed. */
    chaos_progress_t *progress;
    ccomm_comm_t *target;
    bool aborted;
} fault_injector_t;

static void injector_init(fault_injector_t *injector, chaos_progress_t *progress)
{
    *injector = (fault_injector_t){.progress = progress};
    pthread_mutex_init(&injector->lock, NULL);
}

static void *inject(void *argument)
{
    fault_injector_t *injector = argument;
    bench_sleep(injector->round->fault_delay);
    bench_store_release(&injector->progress->injected_at, bench_now());
    if (injector->round->fault != CHAOS_ABORT) {
        raise(injector->round->fault == CHAOS_KILL ? SIGKILL : SIGSTOP);
        return NULL;
    }
    pthread_mutex_lock(&injector->lock);
    injector->aborted = true;
    if (injector->target)
        ccomm_comm_abort(injector->target);
    pthread_mutex_unlock(&injector->lock);
    return NULL;
}

/* Starts the round's delay. */
static void injector_start(fault_injector_t *injector, const chaos_round_t *round)
{
    injector->round = round;
    injector->thread = bench_start_thread(inject, injector);
}

/* Names the communicator to abort. If the time for that has passed, it aborts it at once. */
static void injector_set_comm(fault_injector_t *injector, ccomm_comm_t *comm)
{
    pthread_mutex_lock(&injector->lock);
    injector->target = comm;
    if (injector->aborted)
        ccomm_comm_abort(comm);
    pthread_mutex_unlock(&injector->lock);
}

/* Waits until the fault has been injected, if the injector was started. */
static void injector_finish(fault_injector_t *injector)
{
    if (injector->round)
        pthread_join(injector->thread, NULL);
    pthread_mutex_destroy(&injector->lock);
}

#define TEST_PAUSE (50 * BENCH_MICROSECOND)

typedef struct held {
    ccomm_comm_t *comm;
    uint32_t number;
} held_t;

typedef struct worker {
    int slot;
    chaos_progress_t *progress;
    bench_rank_t rank;
    chaos_traffic_t traffic;
    leak_baseline_t leak_baseline;
    bool warm; /* It has used all that the library starts lazily. */
    bool has_id;
    ccomm_id_t id;

    /* The parent stays, because the shrink may have failed on another rank. */
    held_t parent;
    held_t latest;
    ccomm_mesh_t *meshes[CHAOS_MESHES];
    fault_injector_t injector;
    chaos_report_t report;
} worker_t;

int chaos_rank_in(const chaos_group_t *group, int slot)
{
    for (int rank = 0; rank < group->size; rank++)
        if (group->slots[rank] == slot)
            return rank;
    return -1;
}

/* Destroys every communicator but this one, which becomes the parent. */
static void keep_only(worker_t *worker, uint32_t number)
{
    held_t held[] = {worker->parent, worker->latest};
    worker->parent = worker->latest = (held_t){0};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) {
        if (held[i].number == number)
            worker->parent = held[i];
        else
            bench_must(ccomm_comm_destroy(held[i].comm));
    }
}

static bool is_victim(const worker_t *worker, const chaos_round_t *round)
{
    return round->victims >> worker->slot & 1;
}

static void begin(worker_t *worker, const chaos_round_t *round, chaos_phase_t phase)
{
    worker->report.phase = phase;
    worker->report.began_at[phase] = bench_now();
    bench_store_release(&worker->progress->phase, phase);
    if (is_victim(worker, round) && phase == round->fault_phase)
        injector_start(&worker->injector, round);
}

static ccomm_status_t create(worker_t *worker, const chaos_round_t *round, ccomm_comm_t **comm)
{
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = chaos_rank_in(&round->group, worker->slot);
    config.size = round->group.size;
    config.id = &round->id;
    config.timeout_ns = round->timeout;
    config.setup_timeout_ns = round->setup_timeout;
    config.link = worker->rank.start->options->link;
    if (!is_victim(worker, round))
        return ccomm_comm_create(worker->rank.context, &config, comm);

    /* Only the non-blocking form gives the injector a communicator to abort. */
    bench_must(ccomm_comm_start(worker->rank.context, &config, comm));
    injector_set_comm(&worker->injector, *comm);
    ccomm_status_t status;
    while ((status = ccomm_comm_test(*comm)) == CCOMM_PENDING)
        bench_sleep(TEST_PAUSE);
    return status;
}

static int list_excluded(const worker_t *worker, const chaos_round_t *round, int *excluded)
{
    int count = 0;
    if (round->build == CHAOS_SHRINK_DISCOVER)
        bench_must(ccomm_comm_lost_ranks(worker->parent.comm, CCOMM_LOST_DIED, excluded,
                                         CHAOS_MAX_RANKS, &count));
    else
        for (int rank = 0; rank < round->parent.size; rank++)
            if (chaos_rank_in(&round->group, round->parent.slots[rank]) < 0)
                excluded[count++] = rank;
    return count;
}

static ccomm_status_t shrink(worker_t *worker, const chaos_round_t *round, ccomm_comm_t **comm)
{
    ccomm_child_config_t config = CCOMM_CHILD_CONFIG_INIT;
    config.timeout_ns = round->timeout;
    config.setup_timeout_ns = round->setup_timeout;
    injector_set_comm(&worker->injector, worker->parent.comm);
    /* Each failure teaches this rank of one more death. */
    int attempts = round->build == CHAOS_SHRINK_DISCOVER ? round->parent.size : 1;
    ccomm_status_t status;
    do {
        int excluded[CHAOS_MAX_RANKS];
        int count = list_excluded(worker, round, excluded);
        status = ccomm_comm_shrink(worker->parent.comm, excluded, count, &config, comm);
    } while (status != CCOMM_OK && --attempts > 0);
    return status;
}

static ccomm_status_t build(worker_t *worker, const chaos_round_t *round)
{
    begin(worker, round, CHAOS_BUILD);
    worker->latest.number = round->group.number;
    ccomm_comm_t **comm = &worker->latest.comm;
    ccomm_status_t status =
        round->build == CHAOS_CREATE ? create(worker, round, comm) : shrink(worker, round, comm);
    if (status != CCOMM_OK)
        return status;
    injector_set_comm(&worker->injector, *comm);
    worker->report.formed = true;

    int rank;
    int size;
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    bench_must(ccomm_comm_rank(*comm, &rank));
    bench_must(ccomm_comm_rank_info(*comm, rank, &info));
    worker->report.ranks_on_device = info.ranks_on_device;
    bench_must(ccomm_comm_size(*comm, &size));
    if (rank != chaos_rank_in(&round->group, worker->slot) || size != round->group.size)
        bench_fail("rank %d of %d came out as rank %d of %d",
                   chaos_rank_in(&round->group, worker->slot), round->group.size, rank, size);
    return CCOMM_OK;
}

static ccomm_status_t open_meshes(worker_t *worker, const chaos_round_t *round)
{
    begin(worker, round, CHAOS_MESH);
    ccomm_setup_t *setup;
    ccomm_status_t status = ccomm_setup_begin(worker->latest.comm, 0, &setup);
    if (status != CCOMM_OK)
        return status;
    for (uint32_t i = 0; i < round->meshes; i++) {
        ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
        config.kind = i == 0 ? CCOMM_CHANNEL_AUTO : CCOMM_CHANNEL_PORT;
        ccomm_setup_mesh(setup, worker->traffic.memory, &config, &worker->meshes[i]);
    }
    return ccomm_setup_finish(setup);
}

static ccomm_status_t run_traffic(worker_t *worker, const chaos_round_t *round)
{
    chaos_traffic_plan(&worker->traffic, round, worker->meshes);
    begin(worker, round, CHAOS_TRAFFIC);
    if (is_victim(worker, round) ? round->victims_idle : round->others_idle)
        return CCOMM_OK;
    ccomm_status_t status = CCOMM_OK;
    while (status == CCOMM_OK && worker->report.launches < round->launches)
        status = chaos_traffic_launch(&worker->traffic, &worker->report);
    if (status != CCOMM_OK && ccomm_comm_error(worker->latest.comm, NULL) == CCOMM_OK)
        bench_fail("a kernel got %s, but its communicator has no error", ccomm_status_name(status));
    worker->warm |= status == CCOMM_OK || worker->report.checked_bytes > 0;
    return status;
}

static void close_meshes(worker_t *worker)
{
    for (int i = 0; i < CHAOS_MESHES; i++) {
        bench_must(ccomm_mesh_close(worker->meshes[i]));
        worker->meshes[i] = NULL;
    }
}

static void run_round(worker_t *worker, const chaos_round_t *round)
{
    chaos_report_t *report = &worker->report;
    close_meshes(worker);
    keep_only(worker, round->parent.number);
    injector_init(&worker->injector, worker->progress);
    report->status = build(worker, round);
    if (report->status == CCOMM_OK)
        report->status = open_meshes(worker, round);
    if (report->status == CCOMM_OK)
        report->status = run_traffic(worker, round);
    if (report->status != CCOMM_OK) {
        snprintf(report->error, sizeof report->error, "%s", ccomm_last_error());
        if (worker->latest.comm)
            bench_must(ccomm_comm_abort(worker->latest.comm));
    }
    injector_finish(&worker->injector);
    if (!chaos_traffic_intact(&worker->traffic))
        report->wrong++;
}

static void try_rejoin(worker_t *worker, const chaos_group_t *old_group)
{
    close_meshes(worker);
    keep_only(worker, old_group->number);
    ccomm_child_config_t config = CCOMM_CHILD_CONFIG_INIT;
    config.setup_timeout_ns = CCOMM_NEVER;
    worker->report.formed = worker->parent.comm != NULL;
    if (worker->report.formed)
        worker->report.status =
            ccomm_comm_shrink(worker->parent.comm, NULL, 0, &config, &worker->latest.comm);
    worker->latest.number = UINT32_MAX;
}

/* A rendezvous that failed early may have left the id's thread waiting. */
static void discard_id(worker_t *worker)
{
    if (worker->has_id)
        ccomm_id_discard(&worker->id);
    worker->has_id = false;
}

static void check_leaks(worker_t *worker, bool alone)
{
    /* Destroying a communicator must close its meshes too. */
    memset((void *)worker->meshes, 0, sizeof worker->meshes);
    keep_only(worker, 0);
    discard_id(worker);
    bench_must(ccomm_context_trim(worker->rank.context));
    if (worker->warm)
        compare_with_baseline(&worker->leak_baseline, &worker->rank, alone, &worker->report);
}

static void execute(worker_t *worker, const chaos_command_t *command)
{
    worker->report = (chaos_report_t){0};
    switch (command->task) {
    case CHAOS_RUN_ROUND:
        run_round(worker, &command->round);
        break;
    case CHAOS_MAKE_ID:
        discard_id(worker);
        bench_must(ccomm_id_create(&worker->id));
        worker->has_id = true;
        worker->report.id = worker->id;
        break;
    case CHAOS_TRY_REJOIN:
        try_rejoin(worker, &command->round.parent);
        break;
    default:
        check_leaks(worker, command->task == CHAOS_CHECK_LEAKS_ALONE);
    }
}

void chaos_work(const bench_options_t *options, int slot, int socket, chaos_progress_t *progress)
{
    bench_start_t start = {.options = options, .local_rank = slot};
    worker_t worker = {.slot = slot,
                       .progress = progress,
                       .rank = {.start = &start, .context_info = CCOMM_CONTEXT_INFO_INIT}};
    bench_open_device(&worker.rank);
    chaos_traffic_open(&worker.traffic, &worker.rank);
    worker.report.context = worker.rank.context_info;
    chaos_command_t command;
    while (send(socket, &worker.report, sizeof worker.report, MSG_NOSIGNAL) > 0 &&
           recv(socket, &command, sizeof command, 0) > 0 && command.task != CHAOS_QUIT)
        execute(&worker, &command);
    discard_id(&worker);
    bench_must(ccomm_context_destroy(worker.rank.context));
    worker.rank.device->ops->close(worker.rank.device);
}
