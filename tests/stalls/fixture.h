/* A port between fake GPUs. The rank's own thread stands in for its kernels. */
#ifndef TESTS_STALLS_FIXTURE_H
#define TESTS_STALLS_FIXTURE_H

#include "core/wire.h"
#include "device/fake_cuda/stand_in.h"

#define ME ccomm_team_thread()
#define CHUNK_BYTES ((size_t)2 << 20)

/* A region has three zones: what is sent, where the peer's puts land, and where gets land. */
enum {
    ZONE_BYTES = 64 << 10,
    INBOX = ZONE_BYTES,
    FETCHED = 2 * ZONE_BYTES,
    REGION_BYTES = 3 * ZONE_BYTES,
};

extern const rank_test_t host_op_tests[], process_tests[], process_life_tests[];

typedef struct end {
    rank_t *rank;
    ccomm_channel_set_t *set;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_channel_t channel;
    ccomm_ref_t local;
    ccomm_ref_t remote;
} end_t;

/* Creates a context on the rank's GPU, whose warnings take_warnings() gives. */
ccomm_status_t try_context(rank_t *rank, ccomm_proxy_kind_t proxy);

/* The same, with a communicator. */
void start_rank(rank_t *rank, ccomm_proxy_kind_t proxy);

/* Destroys both. No warning may be left, such as that of a proxy process that leaked memory. */
void stop_rank(rank_t *rank);

/* Valid until the rank's next call of it. */
const char *take_warnings(const rank_t *rank);

int proxy_pid(const rank_t *rank);

typedef enum origin_kind {
    FROM_CCOMM,
    FROM_CUDA_MALLOC,
    FROM_CHUNKS,
    FROM_POOL,
} origin_kind_t;

/* Gives a region of GPU memory. The fake driver keeps what it allocates until the process exits. */
ccomm_memory_t *new_region(const rank_t *rank, origin_kind_t origin, size_t bytes);

/*
 * Opens a channel of the rank's kind to its peer, shares `mine` with it, and fills the source. The
 * signals lie in the same kind of memory.
 */
end_t end_open(rank_t *rank, ccomm_memory_t *mine);

/* `bytes` at `offset` hold the same bytes of the peer's source. */
void check_zone(const end_t *end, uint64_t zone, uint64_t offset, uint64_t bytes);

/* Between these, no call of the driver's returns in any rank's process. All ranks call both. */
void freeze_driver(rank_t *rank);
void thaw_driver(rank_t *rank);

/*
 * The library's kernels wait in a queue, as they would on a GPU, until this runs them on the
 * calling thread. It returns how many there were.
 */
unsigned run_queued_kernels(void);

#endif
