/* A rank's life inside a child process. */
#include <limits.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/board.h"
#include "support/gpu.h"

enum {
    MAX_OVERRIDES = 8
};

/* Two processes on one GPU take turns, at about 5 ms a round trip. */
enum {
    TIME_SLICE_DIVISOR = 40,
    FEWEST_ROUNDS = 4
};

#define PAST_EVERY_MEETING UINT_MAX

typedef struct seat {
    rank_t rank;
    pthread_t thread;
    ccomm_id_t id;
    jmp_buf skip;
} seat_t;

typedef struct overrides {
    char text[512];
    int count;
    const char *names[MAX_OVERRIDES];
    char *old_values[MAX_OVERRIDES];
} overrides_t;

static seat_t seats[MAX_TEST_RANKS];

static void arrive(const rank_t *rank, unsigned meeting)
{
    board->job.meetings[rank->index] = meeting;
    for (int i = 0; i < rank->size; i++)
        await(board->job.meetings[i] >= meeting);
}

void ranks_meet(rank_t *rank)
{
    arrive(rank, board->job.meetings[rank->index] + 1);
}

void ranks_broadcast(rank_t *rank, int root, void *data, size_t bytes)
{
    check(bytes <= sizeof board->job.message);
    if (rank->index == root)
        memcpy(board->job.message, data, bytes);
    ranks_meet(rank);
    memcpy(data, board->job.message, bytes);
    ranks_meet(rank);
}

ccomm_comm_config_t ranks_comm_config(rank_t *rank)
{
    ccomm_id_t *id = &seats[rank->index].id;
    if (rank->index == 0)
        check_ok(ccomm_id_create(id));
    ranks_broadcast(rank, 0, id, sizeof *id);

    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = rank->index;
    config.size = rank->size;
    config.id = id;
    config.timeout_ns = config.setup_timeout_ns = board->options.patience_s * 1000000000ull;
    return config;
}

void ranks_connect(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    if (rank->comm)
        check_ok(ccomm_comm_destroy(rank->comm));
    check_ok(ccomm_comm_create(rank->context, &config, &rank->comm));
}

unsigned rank_rounds(const rank_t *rank, unsigned usual)
{
    uint64_t rounds = (uint64_t)usual * board->options.scale_percent / 100;
    if (rank->own_process && board->options.devices == DEVICES_GPU)
        rounds /= TIME_SLICE_DIVISOR;
    return rounds < FEWEST_ROUNDS ? FEWEST_ROUNDS : (unsigned)rounds;
}

void rank_skip(rank_t *rank, const char *reason)
{
    board->job.skip_reason = reason;
    longjmp(seats[rank->index].skip, 1);
}

void rank_end(rank_t *rank, rank_ending_t ending)
{
    check(rank->own_process);
    board->job.ending[rank->index] = true;
    board->job.meetings[rank->index] = PAST_EVERY_MEETING;
    crew_wake_parent();
    if (ending == RANK_EXITS)
        exit(EXIT_SUCCESS);
    if (ending == RANK_IS_KILLED)
        raise(SIGKILL);
    _exit(EXIT_SUCCESS);
}

void rank_await_end(int index)
{
    await(board->job.ended[index]);
}

static void equip(rank_t *rank, unsigned flags)
{
    if (flags & RANKS_NO_CONTEXT)
        return;
#if TESTS_HAVE_CUDA
    if (rank->on_gpu)
        gpu_prepare();
#endif
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->device_kind;
    check_ok(ccomm_context_create(&config, &rank->context));
    if (!(flags & RANKS_NO_COMM))
        ranks_connect(rank);
    ranks_meet(rank);
}

static void *live(void *argument)
{
    seat_t *seat = argument;
    *check_origin() = (check_origin_t){.rank = seat->rank.index};
    equip(&seat->rank, board->job.test->flags);
    if (setjmp(seat->skip) == 0)
        board->job.test->body(&seat->rank);

    check_note("after the body");
    arrive(&seat->rank, PAST_EVERY_MEETING);
    if (seat->rank.comm)
        check_ok(ccomm_comm_destroy(seat->rank.comm));
    if (seat->rank.context)
        check_ok(ccomm_context_destroy(seat->rank.context));
    return NULL;
}

static rank_t describe_rank(int index)
{
    const options_t *options = &board->options;
    bool mixed = options->devices == DEVICES_MIXED;
    bool on_gpu = options->devices == DEVICES_GPU || (mixed && index == 0);
    return (rank_t){
        .index = index,
        .size = board->job.ranks,
        .peer = (index + 1) % board->job.ranks,
        .device_kind = on_gpu ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU,
        .kind = board->job.kind,
        .on_gpu = on_gpu,
        .mixed = mixed,
        .own_process = options->processes,
        .seed = options->seed,
    };
}

static void override_environment(const char *assignments, overrides_t *overrides)
{
    snprintf(overrides->text, sizeof overrides->text, "%s", assignments ? assignments : "");
    overrides->count = 0;
    for (char *rest = overrides->text; rest && *rest;) {
        char *value = strsep(&rest, " ");
        const char *name = strsep(&value, "=");
        check(value && overrides->count < MAX_OVERRIDES);
        const char *old = getenv(name);
        overrides->names[overrides->count] = name;
        overrides->old_values[overrides->count++] = old ? strdup(old) : NULL;
        setenv(name, value, 1);
    }
}

static void restore_environment(overrides_t *overrides)
{
    for (int i = overrides->count - 1; i >= 0; i--) {
        if (overrides->old_values[i])
            setenv(overrides->names[i], overrides->old_values[i], 1);
        else
            unsetenv(overrides->names[i]);
        free(overrides->old_values[i]);
    }
}

void ranks_run_job(int first, int count)
{
    overrides_t overrides;
    override_environment(board->job.test->environment, &overrides);
    for (int i = first; i < first + count; i++)
        seats[i].rank = describe_rank(i);
    for (int i = first + 1; i < first + count; i++)
        check_equal(pthread_create(&seats[i].thread, NULL, live, &seats[i]), 0);
    live(&seats[first]);
    for (int i = first + 1; i < first + count; i++)
        pthread_join(seats[i].thread, NULL);
    restore_environment(&overrides);
}
