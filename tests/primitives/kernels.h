#ifndef TESTS_PRIMITIVES_KERNELS_H
#define TESTS_PRIMITIVES_KERNELS_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

enum {
    BLOCKS = 2,
    BLOCK_THREADS = 128,
    CPU_THREADS = 2,
    MOST_TEAMS = BLOCKS * BLOCK_THREADS,
    ROW_WORDS = 37,
    MOST_RANKS = 4,
    FLAGS_PER_RANK = 3,
    ADDERS_PER_RANK = 4,
    ADDERS = 2 * ADDERS_PER_RANK,
    MOST_ADDS = 255,
    REDUCE_BYTES = 8192,
};

/* How a kernel divides its blocks into teams. */
typedef enum team_kind {
    BY_THREADS,
    BY_WARPS,
    BY_PAIRS_OF_WARPS,
    BY_BLOCKS,
    TEAM_KINDS,
} team_kind_t;

typedef struct team_args {
    ccomm_peers_t peers;
    team_kind_t teams;
    uint32_t rounds;
} team_args_t;

/* Every thread changes the words in each round, and the last team to arrive checks them. */
typedef struct atomics_region {
    uint64_t arrivals, finishers, sum, cas_sum, token, tokens_taken;
    uint32_t sum32, cas_sum32, token32, tokens_taken32;
} atomics_region_t;

extern const kernel_t atomics_kernel;

/* In each round, every team puts a row to the next rank, and the last one to arrive says so. */
typedef struct arrival_region {
    uint64_t arrivals, rows_claimed, sent;
    uint64_t source[MOST_TEAMS][ROW_WORDS];
    uint64_t target[MOST_TEAMS][ROW_WORDS];
} arrival_region_t;

extern const kernel_t arrival_kernel;

/*
 * The last team waits for the region's first word, or brings a failure of its own, while the others
 * go on to a barrier among the blocks. Every thread must leave that with `status`.
 */
typedef struct leaving_args {
    team_args_t common;
    ccomm_blocks_t blocks;
    ccomm_status_t brought;
    ccomm_status_t status;
} leaving_args_t;

extern const kernel_t leaving_kernel;

typedef enum flag_wait {
    WAIT_VALUE,
    WAIT_ALL,
    WAIT_ANY,
    FLAG_WAITS,
} flag_wait_t;

/* In each round, every rank puts rows to every rank, and sets a flag for each. */
typedef struct flags_region {
    uint64_t flags[MOST_RANKS * FLAGS_PER_RANK];
    uint8_t served[MOST_RANKS * FLAGS_PER_RANK];
    uint64_t source[FLAGS_PER_RANK][ROW_WORDS];
    uint64_t target[MOST_RANKS * FLAGS_PER_RANK][ROW_WORDS];
} flags_region_t;

typedef struct flags_args {
    team_args_t common;
    flag_wait_t wait;
    uint32_t word_bytes;
} flags_args_t;

extern const kernel_t flags_kernel;

/* Makes one wait, which must give `status`, and if it succeeds `index` and `seen`. */
typedef struct flag_probe_args {
    ccomm_peers_t peers;
    flag_wait_t wait;
    ccomm_flags_t flags; /* WAIT_VALUE takes the first word, as one from rank `index`. */
    ccomm_compare_t compare;
    uint64_t value;
    ccomm_status_t status;
    uint32_t index;
    uint64_t seen;
} flag_probe_args_t;

extern const kernel_t flag_probe_kernel;

typedef struct counter_args {
    team_args_t common;
    ccomm_counters_t counters;
    uint32_t index;
    uint64_t total;
} counter_args_t;

/*
 * Teams of ranks 1 and 2 put rows to rank 0, and each counts its rows in one byte of a counter. So
 * every value that rank 0 sees on the way to `total` says which rows it must cover.
 */
typedef struct adders_region {
    uint64_t rows[ADDERS][MOST_ADDS][ROW_WORDS];
} adders_region_t;

extern const kernel_t adders_kernel;

/* All teams of one rank add to its own counter as fast as they can, and read it in between. */
extern const kernel_t contention_kernel;

/* On an arrival_region_t, rank 0's last team adds for all, and rank 1 answers by setting. */
extern const kernel_t dialogue_kernel;

typedef enum counter_call {
    COUNTER_ADD,
    COUNTER_BAD_PUT,
    COUNTER_WAIT, /* If it succeeds, it must see `number` exactly. */
} counter_call_t;

/* Makes one call, which must give `status`. */
typedef struct counter_probe_args {
    ccomm_counters_t counters;
    counter_call_t call;
    uint32_t rank;
    uint32_t index;
    uint64_t number;
    ccomm_status_t status;
} counter_probe_args_t;

extern const kernel_t counter_probe_kernel;

/* Arrives for counter 0 of this rank, which must be refused. */
typedef struct bad_arrival_args {
    ccomm_counters_t counters;
    uint64_t *word;
    uint32_t teams;
} bad_arrival_args_t;

extern const kernel_t bad_arrival_kernel;

/* The teams of two ranks share a strided put to each other. */
typedef struct strided_args {
    team_args_t common;
    uint64_t to, to_pitch, from, from_pitch, bytes;
    uint32_t count;
    ccomm_status_t status;
} strided_args_t;

extern const kernel_t strided_kernel;

/* Every rank adds to rank 0. */
typedef struct reduce_args {
    team_args_t common;
    uint64_t to, from, bytes;
    ccomm_reduction_t reduction;
    bool from_shared;
    ccomm_status_t status;
} reduce_args_t;

extern const kernel_t reduce_kernel;

/* Sets every bit behind a pointer. */
typedef struct pointer_args {
    ccomm_peers_t peers;
    uint32_t rank;
    uint64_t offset;
    uint64_t bytes;
    bool is_null;
} pointer_args_t;

extern const kernel_t pointer_kernel;

CCOMM_END_DECLS

typedef struct grid_team {
    ccomm_team_t team;
    uint32_t index; /* Among the kernel's teams. */
    uint32_t count;
} grid_team_t;

CCOMM_INLINE grid_team_t join_team(kernel_self_t self, team_kind_t kind)
{
    uint32_t pair = self.block.rank / (2 * CCOMM_IMPL_WARP_SIZE);
    ccomm_team_t team = kind == BY_THREADS          ? ccomm_team_thread()
                        : kind == BY_WARPS          ? ccomm_team_warp()
                        : kind == BY_PAIRS_OF_WARPS ? ccomm_team_warps(2 * pair, 2, pair + 1)
                                                    : self.block;
    uint32_t per_block = self.block.size / team.size;
    grid_team_t mine = {team, self.block_index * per_block + self.block.rank / team.size,
                        self.block_count * per_block};
    return mine;
}

CCOMM_INLINE void *own_region(ccomm_peers_t peers)
{
    return ccomm_peer_ref(peers, peers.rank, 0).address;
}

/* Gives a word that differs from that of any other round, rank, row or place in the row. */
CCOMM_INLINE uint64_t row_word(uint32_t round, uint32_t rank, uint32_t row, uint32_t i)
{
    return (uint64_t)(round + 1) << 32 | rank << 24 | row << 8 | i;
}

CCOMM_INLINE void fill_row(ccomm_team_t team, uint64_t *words, uint32_t round, uint32_t rank,
                           uint32_t row)
{
    for (uint32_t i = team.rank; i < ROW_WORDS; i += team.size)
        words[i] = row_word(round, rank, row, i);
    ccomm_team_sync(team);
}

/* It starts at the far end, so that a word is read by another member than the one who waited. */
CCOMM_INLINE void check_row(kernel_self_t self, ccomm_team_t team, const uint64_t *words,
                            uint32_t round, uint32_t rank, uint32_t row)
{
    for (uint32_t i = team.size - 1 - team.rank; i < ROW_WORDS; i += team.size)
        KERNEL_CHECK(self, words[i], row_word(round, rank, row, i), round);
}

#endif
