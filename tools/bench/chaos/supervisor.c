#include "chaos/supervisor.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    /*
     * No descriptor shows that a process has stopped or has finished exiting, so these are polled
     * for.
     */
    FAST_POLL_MS = 1,
    IDLE_POLL_MS = 100,
};

unsigned chaos_slots_of(const chaos_group_t *group)
{
    unsigned slots = 0;
    for (int rank = 0; rank < group->size; rank++)
        slots |= 1U << group->slots[rank];
    return slots;
}

static _Noreturn void become_worker(const chaos_pool_t *pool, int slot, int socket, pid_t parent)
{
    /* However the supervisor ends, no worker outlives it, not even a frozen one. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(BENCH_EXIT_FAILED);
    /*
     * A terminal sends these signals to the whole process group, but only the supervisor handles
     * them.
     */
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    CHAOS_EACH (other, pool->alive)
        close(pool->sockets[other]);
    chaos_work(pool->options, slot, socket, &pool->progress[slot]);
    exit(EXIT_SUCCESS);
}

void chaos_pool_spawn(chaos_pool_t *pool, unsigned slots)
{
    CHAOS_EACH (slot, slots & ~pool->alive) {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
            bench_fail("cannot open a socket to a rank: %s", strerror(errno));
        bench_store_release(&pool->progress[slot].phase, CHAOS_PHASES);
        pool->sockets[slot] = ends[0];
        pool->alive |= 1U << slot;
        pool->busy |= 1U << slot;
        pid_t parent = getpid();
        pool->processes[slot] = fork();
        if (pool->processes[slot] < 0)
            bench_fail("cannot start a rank: %s; use fewer --ranks", strerror(errno));
        if (pool->processes[slot] == 0)
            become_worker(pool, slot, ends[1], parent);
        close(ends[1]);
    }
}

void chaos_pool_open(chaos_pool_t *pool, const bench_options_t *options)
{
    if (options->ranks == 1 || options->ranks > CHAOS_MAX_RANKS)
        bench_exit(BENCH_EXIT_USAGE, "--ranks is %d: here, give 2 to %d", options->ranks,
                   CHAOS_MAX_RANKS);
    *pool = (chaos_pool_t){.options = options};
    signal(SIGCHLD, SIG_DFL);
    pool->progress = mmap(NULL, CHAOS_SLOTS * sizeof *pool->progress, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (pool->progress == MAP_FAILED)
        bench_fail("cannot share memory with the ranks: %s", strerror(errno));
    chaos_pool_spawn(pool, 1);
    if (!chaos_pool_await(pool, 1, false)) {
        chaos_pool_kill(pool, CHAOS_ALL_SLOTS);
        bench_fail("the first rank did not start");
    }
    pool->context = pool->reports[0].context;
}

void chaos_pool_send(chaos_pool_t *pool, unsigned slots, const chaos_command_t *command)
{
    /* If one cannot be sent, the worker is dead, which the wait for its report finds. */
    CHAOS_EACH (slot, slots & pool->alive) {
        bench_store_release(&pool->progress[slot].injected_at, 0);
        bench_store_release(&pool->progress[slot].phase, CHAOS_PHASES);
        pool->busy |= 1U << slot;
        send(pool->sockets[slot], command, sizeof *command, MSG_NOSIGNAL);
    }
}

static void forget(chaos_pool_t *pool, int slot)
{
    close(pool->sockets[slot]);
    unsigned others = ~(1U << slot);
    pool->alive &= others;
    pool->busy &= others;
    pool->frozen &= others;
    pool->may_freeze &= others;
    pool->may_die &= others;
}

static void look_at_process(chaos_pool_t *pool, int slot)
{
    int status;
    if (waitpid(pool->processes[slot], &status, WNOHANG | WUNTRACED) <= 0)
        return;
    if (WIFSTOPPED(status)) {
        pool->frozen |= pool->may_freeze & 1U << slot;
        return;
    }
    bool as_expected = status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    if (!as_expected || !(pool->may_die >> slot & 1)) {
        pool->crashed |= 1U << slot;
        if (WIFSIGNALED(status))
            bench_note("the rank in process %d ended by a signal: %s", (int)pool->processes[slot],
                       strsignal(WTERMSIG(status)));
        else
            bench_note("the rank in process %d ended with status %d", (int)pool->processes[slot],
                       WEXITSTATUS(status));
    }
    forget(pool, slot);
}

/* `hung_up` gathers the slots whose sockets have ended before their processes. */
static void listen_once(chaos_pool_t *pool, unsigned *hung_up)
{
    struct pollfd sockets[CHAOS_SLOTS];
    for (int slot = 0; slot < CHAOS_SLOTS; slot++) {
        bool listened_to = (pool->alive & ~*hung_up) >> slot & 1;
        sockets[slot] = (struct pollfd){listened_to ? pool->sockets[slot] : -1, POLLIN, 0};
    }
    bool polls_fast = (*hung_up | (pool->may_freeze & ~pool->frozen)) & pool->busy;
    poll(sockets, CHAOS_SLOTS, polls_fast ? FAST_POLL_MS : IDLE_POLL_MS);
    CHAOS_EACH (slot, pool->alive) {
        if (!sockets[slot].revents)
            continue;
        if (recv(pool->sockets[slot], &pool->reports[slot], sizeof *pool->reports, 0) > 0)
            pool->busy &= ~(1U << slot);
        else
            *hung_up |= 1U << slot;
    }
    CHAOS_EACH (slot, pool->alive & (*hung_up | pool->may_freeze))
        look_at_process(pool, slot);
}

static void report_stuck(chaos_pool_t *pool, unsigned slots)
{
    static const char *const activities[] = {[CHAOS_BUILD] = "building its communicator",
                                             [CHAOS_MESH] = "opening its meshes",
                                             [CHAOS_TRAFFIC] = "in traffic",
                                             [CHAOS_PHASES] = "starting, or between rounds"};
    pool->stuck = slots;
    CHAOS_EACH (slot, slots)
        bench_note("the rank in process %d is still %s after %s", (int)pool->processes[slot],
                   activities[bench_load_acquire(&pool->progress[slot].phase)],
                   cc_duration_text(pool->options->patience).text);
}

bool chaos_pool_await(chaos_pool_t *pool, unsigned slots, bool any)
{
    uint64_t deadline = cc_deadline_after(pool->options->patience);
    unsigned hung_up = 0;
    while (!pool->crashed && !pool->stuck) {
        unsigned awaited = slots & pool->busy & ~pool->frozen;
        if (awaited == 0 || (any && awaited != slots))
            return true;
        if (cc_now() >= deadline)
            report_stuck(pool, awaited);
        else
            listen_once(pool, &hung_up);
    }
    return false;
}

bool chaos_pool_ask(chaos_pool_t *pool, unsigned slots, chaos_task_t task)
{
    chaos_pool_send(pool, slots, &(chaos_command_t){.task = task});
    return chaos_pool_await(pool, slots, false);
}

bool chaos_pool_make_id(chaos_pool_t *pool, int slot, chaos_round_t *round)
{
    bool answered = chaos_pool_ask(pool, 1U << slot, CHAOS_MAKE_ID);
    round->id = pool->reports[slot].id;
    return answered;
}

void chaos_pool_resume(chaos_pool_t *pool, unsigned slots)
{
    slots &= pool->frozen;
    CHAOS_EACH (slot, slots)
        kill(pool->processes[slot], SIGCONT);
    pool->frozen &= ~slots;
    pool->may_freeze &= ~slots;
}

void chaos_pool_kill(chaos_pool_t *pool, unsigned slots)
{
    CHAOS_EACH (slot, slots & pool->alive)
        kill(pool->processes[slot], SIGKILL);
    CHAOS_EACH (slot, slots & pool->alive) {
        waitpid(pool->processes[slot], NULL, 0);
        forget(pool, slot);
    }
}

bool chaos_pool_quit(chaos_pool_t *pool, unsigned slots)
{
    if (!chaos_pool_await(pool, slots, false))
        return false;
    pool->may_die |= slots & pool->alive;
    return chaos_pool_ask(pool, slots, CHAOS_QUIT);
}

#define SHORTEST_DEADLINE (20 * BENCH_MILLISECOND)

enum {
    FAULT_FREE_LAUNCHES = 2
};

uint64_t chaos_draw(chaos_schedule_t *schedule, uint64_t bound)
{
    return bench_random(schedule->seed, schedule->draws++) % bound;
}

static bool chance(chaos_schedule_t *schedule, unsigned percent)
{
    return chaos_draw(schedule, 100) < percent;
}

static int count_of(unsigned slots)
{
    return __builtin_popcount(slots);
}

/* Draws one of the slots, as a bit, or gives 0 if there is none. */
static unsigned draw_slot(chaos_schedule_t *schedule, unsigned slots)
{
    for (uint64_t skip = chaos_draw(schedule, slots ? (uint64_t)count_of(slots) : 1); skip > 0;
         skip--)
        slots &= slots - 1;
    return slots & -slots;
}

static chaos_round_t new_round(chaos_schedule_t *schedule, chaos_build_t build)
{
    return (chaos_round_t){.group.number = ++schedule->rounds,
                           .build = build,
                           .key = chaos_draw(schedule, UINT64_MAX),
                           .timeout = CCOMM_NEVER,
                           .setup_timeout = CCOMM_NEVER,
                           .meshes = CHAOS_MESHES,
                           .launches = FAULT_FREE_LAUNCHES};
}

chaos_round_t chaos_schedule_fault_free_round(chaos_schedule_t *schedule, unsigned slots)
{
    chaos_round_t round = new_round(schedule, CHAOS_CREATE);
    for (unsigned slot; (slot = draw_slot(schedule, slots)); slots &= ~slot)
        round.group.slots[round.group.size++] = __builtin_ctz(slot);
    return round;
}

static chaos_round_t shrinking_round(chaos_schedule_t *schedule)
{
    unsigned slots = schedule->survivors;
    if (count_of(slots) > 2 && chance(schedule, 15))
        slots &= ~draw_slot(schedule, slots & ~CHAOS_PERMANENT);
    chaos_round_t round = new_round(schedule, CHAOS_SHRINK);
    round.parent = schedule->parent;
    for (int rank = 0; rank < round.parent.size; rank++)
        if (slots >> round.parent.slots[rank] & 1)
            round.group.slots[round.group.size++] = round.parent.slots[rank];
    return round;
}

static bool growing_round(chaos_schedule_t *schedule, chaos_pool_t *pool, chaos_round_t *round)
{
    int size = 2 + (int)chaos_draw(schedule, (uint64_t)schedule->most_ranks - 1);
    if (size <= count_of(schedule->survivors) && chance(schedule, 70))
        size = schedule->most_ranks;
    unsigned slots = schedule->survivors;
    while (count_of(slots) > size)
        slots &= ~draw_slot(schedule, slots & ~CHAOS_PERMANENT);
    while (count_of(slots) < size) {
        unsigned spares = pool->alive & ~pool->frozen & ~slots;
        if (!chaos_pool_await(pool, spares, true))
            return false;
        slots |= draw_slot(schedule, spares & ~pool->busy);
    }
    *round = chaos_schedule_fault_free_round(schedule, slots);
    return true;
}

bool chaos_round_must_fail(const chaos_round_t *round)
{
    return round->fault != CHAOS_NO_FAULT && round->fault != CHAOS_PAUSE;
}

/*
 * Peers can only time out on a rank that is frozen, that never reached the rendezvous, or that may
 * yet retry a shrink. All other rounds have no deadline, so a loss that goes unnoticed shows as a
 * hang.
 */
static bool needs_deadline(const chaos_round_t *round)
{
    if (round->fault == CHAOS_FREEZE)
        return true;
    return chaos_round_must_fail(round) && round->fault_phase == CHAOS_BUILD &&
           (round->build == CHAOS_CREATE || round->fault == CHAOS_ABORT);
}

static void add_fault(chaos_schedule_t *schedule, chaos_round_t *round)
{
    static const chaos_fault_t faults[] = {CHAOS_NO_FAULT, CHAOS_PAUSE, CHAOS_KILL,  CHAOS_KILL,
                                           CHAOS_KILL,     CHAOS_ABORT, CHAOS_ABORT, CHAOS_ABORT,
                                           CHAOS_FREEZE,   CHAOS_FREEZE};
    round->fault = faults[chaos_draw(schedule, sizeof faults / sizeof *faults)];
    round->fault_phase = (chaos_phase_t)chaos_draw(schedule, CHAOS_PHASES);
    uint64_t launches = round->fault_phase == CHAOS_TRAFFIC ? FAULT_FREE_LAUNCHES : 1;
    round->fault_delay = chaos_draw(schedule, schedule->usual[round->fault_phase] * launches + 1);
    if (round->fault == CHAOS_NO_FAULT)
        return;

    unsigned eligible = chaos_slots_of(&round->group);
    if (round->fault == CHAOS_KILL || round->fault == CHAOS_FREEZE)
        eligible &= ~CHAOS_PERMANENT;
    round->victims = draw_slot(schedule, eligible);
    if (chance(schedule, 15))
        round->victims |= draw_slot(schedule, eligible);
    if (chaos_round_must_fail(round))
        round->launches = CHAOS_UNTIL_FAILURE;
    if (needs_deadline(round)) {
        uint64_t setup = schedule->usual[CHAOS_BUILD] + schedule->usual[CHAOS_MESH];
        round->setup_timeout = SHORTEST_DEADLINE + 3 * setup;
        round->timeout = SHORTEST_DEADLINE + 2 * schedule->usual[CHAOS_TRAFFIC];
    }
}

bool chaos_schedule_next_round(chaos_schedule_t *schedule, chaos_pool_t *pool, chaos_round_t *round)
{
    if (schedule->parent.number != 0 && count_of(schedule->survivors) >= 2 && chance(schedule, 60))
        *round = shrinking_round(schedule);
    else if (!growing_round(schedule, pool, round))
        return false;
    add_fault(schedule, round);

    /*
     * The ranks can find the dead themselves only if none dies during this round's shrink or just
     * after it, which would change the list again.
     */
    unsigned absent = chaos_slots_of(&round->parent) & ~chaos_slots_of(&round->group);
    bool undisturbed = !needs_deadline(round) && round->fault_phase == CHAOS_TRAFFIC;
    if (round->build == CHAOS_SHRINK && absent == schedule->dead &&
        (undisturbed || !chaos_round_must_fail(round)))
        round->build = CHAOS_SHRINK_DISCOVER;
    return true;
}

static void blend(uint64_t *usual, uint64_t latest)
{
    *usual = *usual ? (*usual * 3 + latest) / 4 : latest;
}

void chaos_schedule_learn(chaos_schedule_t *schedule, const chaos_report_t *report)
{
    for (unsigned phase = CHAOS_BUILD; phase < report->phase; phase++)
        blend(&schedule->usual[phase], report->began_at[phase + 1] - report->began_at[phase]);
    if (report->status == CCOMM_OK)
        blend(&schedule->usual[CHAOS_TRAFFIC],
              (report->ended_at - report->began_at[CHAOS_TRAFFIC]) / report->launches);
}
