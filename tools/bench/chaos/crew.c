#include "chaos/crew.h"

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
#include "chaos/worker.h"
#include "harness/host.h"
#include "program/fail.h"

enum {
    /* No descriptor tells of a freeze, or of the very end of a process. */
    KEEN_POLL_MS = 1,
    IDLE_POLL_MS = 100,
};

unsigned chaos_slots_of(const chaos_group_t *group)
{
    unsigned slots = 0;
    for (int rank = 0; rank < group->size; rank++)
        slots |= 1U << group->slots[rank];
    return slots;
}

static _Noreturn void become_worker(const chaos_crew_t *crew, int slot, int socket, pid_t parent)
{
    /* However the supervisor ends, no worker outlives it, not even a frozen one. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(BENCH_EXIT_FAILED);
    /* A terminal sends these to the whole group, and the supervisor decides. */
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    CHAOS_EACH (other, crew->alive)
        close(crew->sockets[other]);
    chaos_work(crew->options, slot, socket, &crew->traces[slot]);
    exit(EXIT_SUCCESS);
}

void chaos_crew_hire(chaos_crew_t *crew, unsigned slots)
{
    CHAOS_EACH (slot, slots & ~crew->alive) {
        int ends[2];
        if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
            bench_fail("cannot open a socket to a rank: %s", strerror(errno));
        bench_store_release(&crew->traces[slot].phase, CHAOS_PHASES);
        crew->sockets[slot] = ends[0];
        crew->alive |= 1U << slot;
        crew->busy |= 1U << slot;
        pid_t parent = getpid();
        crew->processes[slot] = fork();
        if (crew->processes[slot] < 0)
            bench_fail("cannot start a rank: %s; use fewer --ranks", strerror(errno));
        if (crew->processes[slot] == 0)
            become_worker(crew, slot, ends[1], parent);
        close(ends[1]);
    }
}

void chaos_crew_open(chaos_crew_t *crew, const bench_options_t *options)
{
    if (options->ranks == 1 || options->ranks > CHAOS_MAX_RANKS)
        bench_exit(BENCH_EXIT_USAGE, "--ranks is %d: here, give 2 to %d", options->ranks,
                   CHAOS_MAX_RANKS);
    *crew = (chaos_crew_t){.options = options};
    signal(SIGCHLD, SIG_DFL);
    crew->traces = mmap(NULL, CHAOS_SLOTS * sizeof *crew->traces, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (crew->traces == MAP_FAILED)
        bench_fail("cannot share memory with the ranks: %s", strerror(errno));
    chaos_crew_hire(crew, 1);
    if (!chaos_crew_await(crew, 1, false)) {
        chaos_crew_kill(crew, CHAOS_ALL_SLOTS);
        bench_fail("the first rank did not start");
    }
    crew->context = crew->reports[0].context;
}

void chaos_crew_order(chaos_crew_t *crew, unsigned slots, const chaos_order_t *order)
{
    /* If one cannot be sent, the worker is dead, which the wait for its report finds. */
    CHAOS_EACH (slot, slots & crew->alive) {
        bench_store_release(&crew->traces[slot].struck_at, 0);
        bench_store_release(&crew->traces[slot].phase, CHAOS_PHASES);
        crew->busy |= 1U << slot;
        send(crew->sockets[slot], order, sizeof *order, MSG_NOSIGNAL);
    }
}

static void forget(chaos_crew_t *crew, int slot)
{
    close(crew->sockets[slot]);
    unsigned others = ~(1U << slot);
    crew->alive &= others;
    crew->busy &= others;
    crew->frozen &= others;
    crew->may_freeze &= others;
    crew->may_die &= others;
}

static void look_at_process(chaos_crew_t *crew, int slot)
{
    int status;
    if (waitpid(crew->processes[slot], &status, WNOHANG | WUNTRACED) <= 0)
        return;
    if (WIFSTOPPED(status)) {
        crew->frozen |= crew->may_freeze & 1U << slot;
        return;
    }
    bool as_ordered = status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    if (!as_ordered || !(crew->may_die >> slot & 1)) {
        crew->crashed |= 1U << slot;
        if (WIFSIGNALED(status))
            bench_note("the rank in process %d ended by a signal: %s", (int)crew->processes[slot],
                       strsignal(WTERMSIG(status)));
        else
            bench_note("the rank in process %d ended with status %d", (int)crew->processes[slot],
                       WEXITSTATUS(status));
    }
    forget(crew, slot);
}

/* `hung_up` gathers the slots whose sockets have ended before their processes. */
static void listen_once(chaos_crew_t *crew, unsigned *hung_up)
{
    struct pollfd sockets[CHAOS_SLOTS];
    for (int slot = 0; slot < CHAOS_SLOTS; slot++) {
        bool listened_to = (crew->alive & ~*hung_up) >> slot & 1;
        sockets[slot] = (struct pollfd){listened_to ? crew->sockets[slot] : -1, POLLIN, 0};
    }
    bool keen = (*hung_up | (crew->may_freeze & ~crew->frozen)) & crew->busy;
    poll(sockets, CHAOS_SLOTS, keen ? KEEN_POLL_MS : IDLE_POLL_MS);
    CHAOS_EACH (slot, crew->alive) {
        if (!sockets[slot].revents)
            continue;
        if (recv(crew->sockets[slot], &crew->reports[slot], sizeof *crew->reports, 0) > 0)
            crew->busy &= ~(1U << slot);
        else
            *hung_up |= 1U << slot;
    }
    CHAOS_EACH (slot, crew->alive & (*hung_up | crew->may_freeze))
        look_at_process(crew, slot);
}

static void name_the_stuck(chaos_crew_t *crew, unsigned slots)
{
    static const char *const doings[] = {[CHAOS_BUILD] = "building its communicator",
                                         [CHAOS_MESH] = "opening its meshes",
                                         [CHAOS_TRAFFIC] = "in traffic",
                                         [CHAOS_PHASES] = "starting, or between rounds"};
    crew->stuck = slots;
    CHAOS_EACH (slot, slots)
        bench_note("the rank in process %d is still %s after %s", (int)crew->processes[slot],
                   doings[bench_load_acquire(&crew->traces[slot].phase)],
                   cc_duration_text(crew->options->patience).text);
}

bool chaos_crew_await(chaos_crew_t *crew, unsigned slots, bool any)
{
    uint64_t deadline = cc_deadline_after(crew->options->patience);
    unsigned hung_up = 0;
    while (!crew->crashed && !crew->stuck) {
        unsigned awaited = slots & crew->busy & ~crew->frozen;
        if (awaited == 0 || (any && awaited != slots))
            return true;
        if (cc_now() >= deadline)
            name_the_stuck(crew, awaited);
        else
            listen_once(crew, &hung_up);
    }
    return false;
}

bool chaos_crew_ask(chaos_crew_t *crew, unsigned slots, chaos_task_t task)
{
    chaos_crew_order(crew, slots, &(chaos_order_t){.task = task});
    return chaos_crew_await(crew, slots, false);
}

bool chaos_crew_make_id(chaos_crew_t *crew, int slot, chaos_round_t *round)
{
    bool answered = chaos_crew_ask(crew, 1U << slot, CHAOS_MAKE_ID);
    round->id = crew->reports[slot].id;
    return answered;
}

void chaos_crew_thaw(chaos_crew_t *crew, unsigned slots)
{
    slots &= crew->frozen;
    CHAOS_EACH (slot, slots)
        kill(crew->processes[slot], SIGCONT);
    crew->frozen &= ~slots;
    crew->may_freeze &= ~slots;
}

void chaos_crew_kill(chaos_crew_t *crew, unsigned slots)
{
    CHAOS_EACH (slot, slots & crew->alive)
        kill(crew->processes[slot], SIGKILL);
    CHAOS_EACH (slot, slots & crew->alive) {
        waitpid(crew->processes[slot], NULL, 0);
        forget(crew, slot);
    }
}

bool chaos_crew_dismiss(chaos_crew_t *crew, unsigned slots)
{
    if (!chaos_crew_await(crew, slots, false))
        return false;
    crew->may_die |= slots & crew->alive;
    return chaos_crew_ask(crew, slots, CHAOS_QUIT);
}
