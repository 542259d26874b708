/*
 * The driver that times collectives. One set of processes measures every size, kind of buffer and
 * setting, because starting them takes longer than most measurements. A program is main.c and
 * measure.c, with one file for its library and one for its device:
 *
 *   nccl_api.c, mscclpp.cu           any library that has NCCL's API; MSCCL++'s own algorithms
 *   device_cuda.cu, device_cpu.c     GPU 0; the host, on which the tests run ccomm's CPU ranks
 *
 * All ranks make every call.
 */
#ifndef BENCH_PEERS_COLLECTIVES_DRIVER_H
#define BENCH_PEERS_COLLECTIVES_DRIVER_H

#include <stdbool.h>
#include <stdint.h>

#include "peers/ranks.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    PEERS_SMALLEST_BYTES = 1024,
    /* This much follows each output, and must not change. */
    PEERS_GUARD_BYTES = 4096,
    PEERS_MAX_MARKS = 8,
    PEERS_NAME_BYTES = 96,
};

typedef enum peers_collective {
    PEERS_ALL_REDUCE,
    PEERS_ALL_GATHER,
    PEERS_REDUCE_SCATTER,
    PEERS_BROADCAST, /* From rank 0. */
    PEERS_ALL_TO_ALL,
    PEERS_GROUPED_SENDS, /* An all-to-all, as a group of one send and one receive for each rank. */
    PEERS_COLLECTIVES,
} peers_collective_t;

typedef enum peers_buffers {
    PEERS_PLAIN,
    PEERS_REGISTERED,
    PEERS_WINDOWS,
    PEERS_BUFFER_KINDS,
} peers_buffers_t;

typedef struct peers_options {
    int rank;
    int ranks;
    int blocks;   /* The most that a rank's kernel may have. */
    int settings; /* As peers_library_open() gave them. */
    const char *library;
    bool tunes;
    bool has_bf16;
    bool is_plain_only;
    uint64_t largest;
    uint64_t largest_eager;
} peers_options_t;

/* A call is out of place, and a reduction is a sum. */
typedef struct peers_call {
    peers_collective_t collective;
    peers_buffers_t buffers;
    int rank;
    int ranks;
    int setting;
    bool is_bf16;   /* Otherwise the elements are fp32. */
    uint64_t bytes; /* Of the larger buffer. */
    void *input;
    void *output;
    void *stream;
} peers_call_t;

/* The measurement. */

extern const char *const peers_collective_names[PEERS_COLLECTIVES];

/*
 * For each size and type, prints the time of the fastest setting as a line of JSON. `call` gives
 * the rest. Returns false if a setting was refused or gave a wrong result, which then has no time.
 */
bool peers_measure_sizes(const peers_options_t *options, peers_call_t call);

/* The library. */

/* Returns the number of settings, each of which is one way to perform a call. */
int peers_library_open(const peers_options_t *options);

/* Returns null if the library has no such kind of buffer. */
void *peers_library_allocate(peers_buffers_t kind, uint64_t bytes);

/* Returns false if the call's setting is not for such a call. */
bool peers_library_name_setting(const peers_call_t *call, char name[PEERS_NAME_BYTES]);

/* Returns null, or the reason why the library refused the call. */
const char *peers_library_queue(const peers_call_t *call);

/* The device. All its work is queued on the one stream that peers_device_open() returns. */

typedef struct peers_graph peers_graph_t;
typedef void peers_queue_fn(const peers_call_t *call);

void *peers_device_open(void);

/* Writes the key's data to the input, and blanks the output and its guard. */
void peers_device_fill(const peers_call_t *call, uint64_t key);

/* Compares the input, the output and its guard with what they should hold after the call. */
void peers_device_check(const peers_call_t *call, uint64_t key);

/* Waits for the stream. Returns false if a check has failed since the last wait. */
bool peers_device_wait(void);

peers_graph_t *peers_device_capture(peers_queue_fn *queue, const peers_call_t *call);
void peers_device_replay(peers_graph_t *graph);
void peers_device_discard(peers_graph_t *graph);

/* Notes the time at which the stream gets here. */
void peers_device_mark(int mark);

/* Gives the microseconds from a mark to the next, once the stream has passed both. */
double peers_device_interval(int mark);

#ifdef __cplusplus
}
#endif

#endif
