/* The host's objects behind channels, packet buffers, pipes and block barriers. */
#ifndef CCOMM_CHANNEL_H
#define CCOMM_CHANNEL_H

#include <ccomm/comm.h>
#include <ccomm/memory.h>

CCOMM_BEGIN_DECLS

/** Channels of one kind to one peer, opened and closed together. */
typedef struct ccomm_channel_set ccomm_channel_set_t;

/** Room for packets in both directions between two ranks, with its flow control. */
typedef struct ccomm_packet_buffer ccomm_packet_buffer_t;

/** The streams of a pipe between two ranks, opened and closed together. */
typedef struct ccomm_pipe_set ccomm_pipe_set_t;

typedef struct ccomm_block_barrier ccomm_block_barrier_t;

#define CCOMM_MAX_SET_CHANNELS 4096
#define CCOMM_MAX_RING_DEPTH 65536
#define CCOMM_MAX_PACKET_BYTES ((size_t)1 << 28)

/** A closed channel stays poisoned until its communicator has closed at least this many more. */
#define CCOMM_QUARANTINED_CHANNELS 4096

/** Both ends must ask for the same `kind` and `count`. The rest is each end's own choice. */
typedef struct ccomm_channel_config {
    size_t struct_size;
    ccomm_channel_kind_t kind;
    int count;      /**< 1 by default. For a packet buffer, the most slices that share a round. */
    int ring_depth; /**< How many requests a port's FIFO holds: a power of two, from 2. */
    /**
     * Where the semaphore lies that counts the peer's signals. In host memory, a proxy can signal
     * without a GPU call, but each of the waiter's polls crosses PCIe.
     */
    ccomm_memory_kind_t signal_memory;
    /** Where packets, or a pipe's rings, lie. Between a GPU and a CPU it is always host memory. */
    ccomm_memory_kind_t buffer_memory;
    /** Nonzero gives each port a stream of its own, or a queue pair if both ends ask for it. */
    int own_queue;
} ccomm_channel_config_t;

#define CCOMM_CHANNEL_CONFIG_INIT    \
    {sizeof(ccomm_channel_config_t), \
     CCOMM_CHANNEL_AUTO,             \
     0,                              \
     0,                              \
     CCOMM_MEMORY_DEVICE,            \
     CCOMM_MEMORY_DEVICE,            \
     0}

typedef struct ccomm_channel_info_s {
    size_t struct_size;
    ccomm_channel_kind_t kind; /**< Never CCOMM_CHANNEL_AUTO. */
    ccomm_link_t link;         /**< CCOMM_LINK_AUTO for a memory channel, which needs none. */
    int peer;                  /**< -1 for a block barrier. */
    int count;                 /**< Channels in the set. */
    int channel;               /**< Its number in the communicator, as in ccomm_error_t. */
    ccomm_status_t status;     /**< Why its waits fail, or CCOMM_OK. */
    uint64_t posted;           /**< Port requests that the proxy has taken. */
    uint64_t completed;        /**< Of those, how many are known to have finished. */
    uint64_t expected;         /**< What the latest slow wait needed. */
    uint64_t seen;             /**< What that wait last saw. */
    uint64_t waited_ns; /**< How long it had lasted by then. While it is stuck, this grows. */
    char name[64];      /**< As errors give it, such as "port channel 7 (tcp)". */
} ccomm_channel_info_t;

#define CCOMM_CHANNEL_INFO_INIT    \
    {sizeof(ccomm_channel_info_t), \
     CCOMM_CHANNEL_AUTO,           \
     CCOMM_LINK_AUTO,              \
     0,                            \
     0,                            \
     0,                            \
     CCOMM_OK,                     \
     0,                            \
     0,                            \
     0,                            \
     0,                            \
     0,                            \
     {0}}

CCOMM_API ccomm_status_t ccomm_channel_set_handle_versioned(ccomm_channel_set_t *set, int index,
                                                            int layout_version,
                                                            ccomm_channel_t *channel);

/** Gives a kernel's handle to one channel. ccomm_channel_at() reaches the later ones from it. */
static inline ccomm_status_t ccomm_channel_set_handle(ccomm_channel_set_t *set, int index,
                                                      ccomm_channel_t *channel)
{
    return ccomm_channel_set_handle_versioned(set, index, CCOMM_LAYOUT_VERSION, channel);
}

/** Describes one channel. It makes no GPU call, so it works while a kernel is stuck. */
CCOMM_API ccomm_status_t ccomm_channel_set_info(ccomm_channel_set_t *set, int index,
                                                ccomm_channel_info_t *info);

/** Receives one channel's description, which lasts until it returns. It may call ccomm. */
typedef void (*ccomm_channel_visit_fn)(void *data, const ccomm_channel_info_t *info);

/**
 * Describes every open channel of a communicator, those of meshes, pipes, packet buffers and block
 * barriers too. Like ccomm_channel_set_info(), it works while a kernel or the proxy is stuck.
 */
CCOMM_API ccomm_status_t ccomm_comm_list_channels(ccomm_comm_t *comm, ccomm_channel_visit_fn visit,
                                                  void *data);

/**
 * Closes this end. This rank's kernels must have finished with it. The peer can still take the
 * signals that it was sent; a wait for another one fails with CCOMM_ERR_PEER_LOST. A kernel that
 * still uses this end gets CCOMM_ERR_INVALID.
 *
 * Unflushed port requests and immediate transfers get 250 ms to finish. If that is not enough, it
 * returns CCOMM_ERR_TIMEOUT, but the set is closed all the same. It does not report unfinished
 * transfers once the communicator has an error or the peer has closed its end.
 */
CCOMM_API ccomm_status_t ccomm_channel_set_close(ccomm_channel_set_t *set);

CCOMM_API ccomm_status_t ccomm_packet_buffer_handle_versioned(ccomm_packet_buffer_t *buffer,
                                                              int layout_version,
                                                              ccomm_packets_t *packets);

/** Gives a kernel's handle, for the functions of <ccomm/device/packets.h>. */
static inline ccomm_status_t ccomm_packet_buffer_handle(ccomm_packet_buffer_t *buffer,
                                                        ccomm_packets_t *packets)
{
    return ccomm_packet_buffer_handle_versioned(buffer, CCOMM_LAYOUT_VERSION, packets);
}

/** Closes this end, on the terms of ccomm_channel_set_close(). */
CCOMM_API ccomm_status_t ccomm_packet_buffer_close(ccomm_packet_buffer_t *buffer);

CCOMM_API ccomm_status_t ccomm_pipe_set_handle_versioned(ccomm_pipe_set_t *set, int layout_version,
                                                         ccomm_pipe_t *pipe);

/** Gives a kernel's handle to the first stream. ccomm_pipe_at() reaches the others from it. */
static inline ccomm_status_t ccomm_pipe_set_handle(ccomm_pipe_set_t *set, ccomm_pipe_t *pipe)
{
    return ccomm_pipe_set_handle_versioned(set, CCOMM_LAYOUT_VERSION, pipe);
}

/** Closes this end, on the terms of ccomm_channel_set_close(). */
CCOMM_API ccomm_status_t ccomm_pipe_set_close(ccomm_pipe_set_t *set);

/**
 * Creates a barrier for `count` blocks, or other teams, of this rank. No other rank takes part. The
 * barrier uses the communicator's timeout, ends on its abort, and reports failures as its error.
 */
CCOMM_API ccomm_status_t ccomm_block_barrier_create(ccomm_comm_t *comm, int count,
                                                    ccomm_block_barrier_t **barrier);

CCOMM_API ccomm_status_t ccomm_block_barrier_handle_versioned(ccomm_block_barrier_t *barrier,
                                                              int layout_version,
                                                              ccomm_blocks_t *blocks);

/** Gives a kernel's handle, for ccomm_blocks_sync(). */
static inline ccomm_status_t ccomm_block_barrier_handle(ccomm_block_barrier_t *barrier,
                                                        ccomm_blocks_t *blocks)
{
    return ccomm_block_barrier_handle_versioned(barrier, CCOMM_LAYOUT_VERSION, blocks);
}

/** Closes the barrier. Kernels must have finished with it. */
CCOMM_API ccomm_status_t ccomm_block_barrier_close(ccomm_block_barrier_t *barrier);

CCOMM_END_DECLS

#endif
