/* One object of each kind between two ranks. */
#ifndef TESTS_MISUSE_FIXTURE_H
#define TESTS_MISUSE_FIXTURE_H

#include "misuse/calls.h"
#include "support/launch.h"

enum {
    REGION_BYTES = 4096
};

extern const rank_test_t closed_tests[], closing_tests[], look_up_tests[], version_tests[];

typedef struct objects {
    ccomm_channel_set_t *set;
    ccomm_packet_buffer_t *buffer;
    ccomm_pipe_set_t *pipe;
    ccomm_block_barrier_t *barrier;
    ccomm_mesh_t *mesh;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    handles_t handles;
} objects_t;

ccomm_memory_t *region_alloc(const rank_t *rank, size_t bytes, ccomm_memory_kind_t kind);

/* Opens them to rank->peer, with channels of the run's kind, over a region of the caller's. */
objects_t objects_open(rank_t *rank, ccomm_memory_t *mine);
objects_t open_on_new_region(rank_t *rank);

/* Closes all but the two regions, and returns once both ranks have. */
void objects_close(rank_t *rank, const objects_t *objects);

void run_call(const rank_t *rank, const kernel_t *kernel, call_args_t args);

void check_zeros(ccomm_memory_t *memory, size_t offset, size_t bytes);

#endif
