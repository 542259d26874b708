/*
 * The chaos and recovery benchmarks have a supervisor process, and a worker process for each rank.
 * In each round, some workers build a communicator, open meshes and exchange checked data, while
 * one or two of them, the victims, kill, freeze or abort themselves.
 *
 * This header has the supervisor's commands and the workers' reports, and what a worker's two files
 * share.
 */
#ifndef BENCH_CHAOS_PROTOCOL_H
#define BENCH_CHAOS_PROTOCOL_H

#include "bench.h"

enum {
    /* A worker keeps its slot for life, whatever its rank. */
    CHAOS_SLOTS = 15,
    CHAOS_SPARES = 3,
    CHAOS_MAX_RANKS = CHAOS_SLOTS - CHAOS_SPARES,
    CHAOS_MESHES = 2,
    CHAOS_GAUGES = BENCH_GPU_MEMORY + 1,
};

#define CHAOS_UNTIL_FAILURE UINT32_MAX

typedef enum chaos_phase {
    CHAOS_BUILD,
    CHAOS_MESH,
    CHAOS_TRAFFIC,
    CHAOS_PHASES,
} chaos_phase_t;

typedef enum chaos_fault {
    CHAOS_NO_FAULT,
    CHAOS_KILL,
    CHAOS_ABORT,
    CHAOS_FREEZE, /* It stays stopped until the others have reached their deadlines. */
    CHAOS_PAUSE,  /* A freeze that ends in time, and must do no harm. */
    CHAOS_FAULTS,
} chaos_fault_t;

typedef enum chaos_build {
    CHAOS_CREATE,
    CHAOS_SHRINK,          /* The supervisor says which ranks to leave out. */
    CHAOS_SHRINK_DISCOVER, /* The ranks find out themselves who has died. */
} chaos_build_t;

/* A communicator is known by the number of the round that built it, from 1. */
typedef struct chaos_group {
    uint32_t number;
    int size;
    int slots[CHAOS_MAX_RANKS]; /* By rank. */
} chaos_group_t;

typedef struct chaos_round {
    chaos_group_t group;
    chaos_build_t build;
    chaos_group_t parent;
    ccomm_id_t id;
    uint64_t key;
    uint64_t timeout;
    uint64_t setup_timeout;
    uint32_t meshes; /* The first has memory channels where it can, and the second ports. */
    uint32_t launches;

    unsigned victims;  /* Slots, as bits. */
    bool victims_idle; /* They launch nothing. */
    bool others_idle;
    chaos_fault_t fault;
    chaos_phase_t fault_phase;
    uint64_t fault_delay; /* Nanoseconds from the start of that phase. */
} chaos_round_t;

typedef enum chaos_task {
    CHAOS_RUN_ROUND,
    CHAOS_MAKE_ID,
    CHAOS_TRY_REJOIN,        /* Try to get back into `round.parent`, which has shrunk without it. */
    CHAOS_CHECK_LEAKS,       /* Destroy all communicators, and look for leaks. */
    CHAOS_CHECK_LEAKS_ALONE, /* Also check the GPU's memory, which another process would disturb. */
    CHAOS_QUIT,
} chaos_task_t;

typedef struct chaos_command {
    chaos_task_t task;
    chaos_round_t round;
} chaos_command_t;

/* A worker sends one when it is ready, and one for each command. */
typedef struct chaos_report {
    ccomm_context_info_t context;
    ccomm_id_t id;

    ccomm_status_t status;
    char error[640];
    bool formed;
    int ranks_on_device;
    chaos_phase_t phase;             /* The last phase that it began. */
    uint64_t began_at[CHAOS_PHASES]; /* Times are those of bench_now(). */
    uint64_t ended_at;
    uint32_t launches;
    uint64_t checked_bytes;
    uint64_t wrong;

    int64_t growth[CHAOS_GAUGES];
    unsigned leaks; /* Gauges, as bits. */
} chaos_report_t;

/*
 * A worker's progress. It lies in memory that the supervisor shares, because a dead or stuck worker
 * cannot send a report.
 */
typedef struct chaos_progress {
    uint64_t injected_at;
    uint64_t phase;
} chaos_progress_t;

/* A rank process. It keeps one context and one buffer through any number of groups. */

/* Carries out the commands that come on the socket, until the one to quit. */
void chaos_work(const bench_options_t *options, int slot, int socket, chaos_progress_t *progress);

/* The slot's rank in the group, or -1. */
int chaos_rank_in(const chaos_group_t *group, int slot);

/* A worker's buffer, which it keeps for life, and the checked exchange that runs over it. */

typedef struct chaos_traffic {
    bench_rank_t *rank;
    ccomm_memory_t *memory;
    bench_job_t job;
} chaos_traffic_t;

void chaos_traffic_open(chaos_traffic_t *traffic, bench_rank_t *rank);

/* Prepares launches over these meshes. */
void chaos_traffic_plan(chaos_traffic_t *traffic, const chaos_round_t *round,
                        ccomm_mesh_t *const *meshes);

/* Runs one kernel to its end, and adds to the report. Gives the kernel's first error. */
ccomm_status_t chaos_traffic_launch(chaos_traffic_t *traffic, chaos_report_t *report);

/* Whether the canary that was written to the buffer at the start is still there. */
bool chaos_traffic_intact(const chaos_traffic_t *traffic);

#endif
