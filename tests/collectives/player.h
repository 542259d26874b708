/* A rank with an object, a stream, and one region for its buffers. */
#ifndef TESTS_COLLECTIVES_PLAYER_H
#define TESTS_COLLECTIVES_PLAYER_H

#include <ccomm/collectives.h>

#include "support/ranks.h"

extern const rank_test_t average_tests[], call_tests[], disagreement_tests[], spreading_tests[],
    failure_tests[], graph_tests[], result_tests[], retry_tests[], transfer_tests[], norm_tests[],
    short_call_tests[], zero_copy_tests[], local_region_tests[], tuning_tests[];

enum {
    MOST_PLAYERS = 64,
    REGION_BYTES = 16 << 20,
};

typedef struct player {
    ccomm_comm_t *comm;
    ccomm_coll_t *coll;
    int rank;
    int size;
    int nodes[MOST_PLAYERS];
    bool on_gpu;
    void *streams[2];
    ccomm_memory_t *memory;
    char *base;
} player_t;

/* Small scratch makes small calls take several steps. A GPU keeps its usual number of blocks. */
player_t player_open(ccomm_comm_t *comm, size_t scratch_bytes);

/* Waits for both streams. */
void player_wait(const player_t *player);

/* Gives the failure of a call that returned `status`, or on a GPU that of its kernel. */
ccomm_status_t player_outcome(const player_t *player, ccomm_status_t status);

/* Whether the latest call, which has finished, bypassed the scratch altogether. */
bool player_went_zero_copy(const player_t *player);

void player_close(player_t *player);

void player_write(const player_t *player, const void *to, const void *from, size_t bytes);
void player_read(const player_t *player, void *to, const void *from, size_t bytes);

#endif
