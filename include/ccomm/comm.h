/* A communicator is a group of ranks: how they meet, talk on the host, and learn of failure. */
#ifndef CCOMM_COMM_H
#define CCOMM_COMM_H

#include <ccomm/context.h>

CCOMM_BEGIN_DECLS

typedef struct ccomm_comm ccomm_comm_t;

/** The most that a rank may pass to one ccomm_comm_send() or ccomm_comm_all_gather(). */
#define CCOMM_MAX_MESSAGE_BYTES ((size_t)64 << 20)

/**
 * The most that one rank may have sent to another, or to itself, with ccomm_comm_send() and that
 * has not been received yet. Each message counts as its length plus CCOMM_MESSAGE_OVERHEAD_BYTES.
 */
#define CCOMM_MAX_UNRECEIVED_BYTES ((size_t)256 << 20)

/** What each host message adds to its length, towards CCOMM_MAX_UNRECEIVED_BYTES. */
#define CCOMM_MESSAGE_OVERHEAD_BYTES ((size_t)1024)

#define CCOMM_MAX_RANKS 65536

/** Holds the address of a rendezvous and the job's secret. Copy its bytes to every rank. */
typedef struct ccomm_id {
    unsigned char bytes[128];
} ccomm_id_t;

/** What carries a port channel's transfers. */
typedef enum ccomm_link {
    CCOMM_LINK_AUTO = 0,
    CCOMM_LINK_DMA = 1, /**< The GPU's copy engines, or memcpy(), within one host. */
    CCOMM_LINK_TCP = 2,
    CCOMM_LINK_VERBS = 3,
    CCOMM_LINK_MODELLED = 4, /**< Chosen by CCOMM_NETWORK_MODEL alone; a config cannot force it. */
} ccomm_link_t;

/** Gathers `bytes` from each rank into `all`, in rank order. Returns 0 on success. */
typedef int (*ccomm_all_gather_fn)(void *data, const void *mine, void *all, size_t bytes);

/**
 * Ranks meet by `id`, by `address` or through `all_gather`: give at most one. With none, they meet
 * where the launcher's variables say (torchrun, Open MPI, Slurm), or at CCOMM_ADDRESS.
 *
 * At an address or under a launcher, only this user's processes can join, and several hosts must
 * share ~/.ccomm-token. With CCOMM_TOKEN, whoever has its value can join instead. A rank that is
 * refused gets CCOMM_ERR_MISMATCH.
 */
typedef struct ccomm_comm_config {
    size_t struct_size;
    int rank;
    int size; /**< 0 takes rank and size from the launcher. */
    const ccomm_id_t *id;
    const char *address;            /**< "host:port" or "[v6]:port", where rank 0 will listen. */
    ccomm_all_gather_fn all_gather; /**< Called once, by the thread that starts the creation. */
    void *all_gather_data;
    uint64_t timeout_ns;       /**< For each wait in a kernel, or CCOMM_NEVER. */
    uint64_t setup_timeout_ns; /**< For creation, a batch, or a host message; or CCOMM_NEVER. */
    ccomm_link_t link;         /**< Forces the link of every port channel. */
    int ranks_per_node;        /**< Splits a host into pretend nodes of this many ranks. */
} ccomm_comm_config_t;

#define CCOMM_COMM_CONFIG_INIT \
    {sizeof(ccomm_comm_config_t), 0, 0, NULL, NULL, NULL, NULL, 0, 0, CCOMM_LINK_AUTO, 0}

/** What a launcher says about this process. */
typedef struct ccomm_launcher_info_s {
    size_t struct_size;
    const char *name; /**< "torchrun", "Open MPI" or "Slurm"; null without a launcher. */
    int rank;         /**< 0 without a launcher. */
    int size;         /**< 1 without a launcher. */
    int local_rank;   /**< Use it to choose a GPU. */
    int reserved;
} ccomm_launcher_info_t;

#define CCOMM_LAUNCHER_INFO_INIT {sizeof(ccomm_launcher_info_t), NULL, 0, 0, 0, 0}

/** Where a rank is. A node is the ranks that reach each other's Unix sockets. */
typedef struct ccomm_rank_info_s {
    size_t struct_size;
    int node; /**< Nodes are numbered in the order of their lowest ranks. */
    int node_count;
    int local_rank;
    int local_size;
    ccomm_device_kind_t device_kind;
    int ranks_on_device; /**< How many ranks share its GPU, itself included; 1 on the CPU. */
} ccomm_rank_info_t;

#define CCOMM_RANK_INFO_INIT {sizeof(ccomm_rank_info_t), 0, 0, 0, 0, CCOMM_DEVICE_AUTO, 0}

/** A communicator's first error. */
typedef struct ccomm_error {
    size_t struct_size;
    ccomm_status_t status;
    int peer;    /**< -1 if no peer is involved. */
    int channel; /**< The channel's number in this communicator, or -1. */
    int reserved;
    uint64_t expected; /**< The count or value that a wait needed, or the bytes asked for. */
    uint64_t seen;     /**< What it saw instead, or the bytes that there were. */
} ccomm_error_t;

#define CCOMM_ERROR_INIT {sizeof(ccomm_error_t), CCOMM_OK, -1, -1, 0, 0, 0}

/** What a library that queues work on a communicator needs to know of its state. */
typedef struct ccomm_health {
    size_t struct_size;
    ccomm_status_t status; /**< What ccomm_comm_error() would return. */
    int is_aborted;
    int is_acknowledged; /**< ccomm_comm_error() has returned an error, or this rank has aborted. */
    /** The only error is that a peer has gone: no rank aborted, and no wait failed. */
    int is_only_departure;
    uint64_t acknowledgements; /**< Grows as any communicator is acknowledged or destroyed. */
} ccomm_health_t;

#define CCOMM_HEALTH_INIT {sizeof(ccomm_health_t), CCOMM_OK, 0, 0, 0, 0}

/**
 * Reads the launcher's environment variables. Having no launcher is no error, but having malformed
 * ones is.
 */
CCOMM_API ccomm_status_t ccomm_launcher_info(ccomm_launcher_info_t *info);

/**
 * Opens the rendezvous for one communicator, as ncclGetUniqueId() does. A thread of this process
 * serves it until all ranks have joined, so the process must live that long. It need not be one of
 * the ranks.
 */
CCOMM_API ccomm_status_t ccomm_id_create(ccomm_id_t *id);

/**
 * Closes a rendezvous that will not be used. Call it in the process that opened it. In a forked
 * child of that process it does nothing.
 */
CCOMM_API ccomm_status_t ccomm_id_discard(const ccomm_id_t *id);

/** Blocks until every rank has joined. An error names ranks that are missing or disagree. */
CCOMM_API ccomm_status_t ccomm_comm_create(ccomm_context_t *context,
                                           const ccomm_comm_config_t *config, ccomm_comm_t **comm);

/**
 * Starts what ccomm_comm_create() does, without waiting for other ranks. Until ccomm_comm_test()
 * returns CCOMM_OK, the communicator can only be tested, aborted and destroyed.
 */
CCOMM_API ccomm_status_t ccomm_comm_start(ccomm_context_t *context,
                                          const ccomm_comm_config_t *config, ccomm_comm_t **comm);

/** CCOMM_PENDING while ranks are joining. After an error, destroy the communicator. */
CCOMM_API ccomm_status_t ccomm_comm_test(ccomm_comm_t *comm);

/** Gives the context that the communicator borrows. */
CCOMM_API ccomm_status_t ccomm_comm_context(ccomm_comm_t *comm, ccomm_context_t **context);

/** Gives this rank's number, from 0. */
CCOMM_API ccomm_status_t ccomm_comm_rank(ccomm_comm_t *comm, int *rank);

/** Gives the number of ranks. It counts lost ones too, and never changes. */
CCOMM_API ccomm_status_t ccomm_comm_size(ccomm_comm_t *comm, int *size);

/** Describes any rank, without asking it. */
CCOMM_API ccomm_status_t ccomm_comm_rank_info(ccomm_comm_t *comm, int rank,
                                              ccomm_rank_info_t *info);

/**
 * Sends host bytes to a rank, itself included. It returns once the message has reached the peer, so
 * this process may then exit, but it does not wait for the matching receive. Messages with one tag
 * to one peer arrive in order.
 *
 * Past CCOMM_MAX_UNRECEIVED_BYTES it sends nothing and returns CCOMM_ERR_LIMIT, until the peer has
 * received enough. If a frozen or unreachable peer has not taken the message by the set-up timeout,
 * it returns CCOMM_ERR_TIMEOUT and that peer is failed for good, so a retry cannot arrive twice.
 */
CCOMM_API ccomm_status_t ccomm_comm_send(ccomm_comm_t *comm, int peer, uint32_t tag,
                                         const void *data, size_t bytes);

/**
 * Blocks for the next message with this tag from this peer. If its length is not `bytes`, the error
 * states the length and the message stays queued.
 */
CCOMM_API ccomm_status_t ccomm_comm_receive(ccomm_comm_t *comm, int peer, uint32_t tag, void *data,
                                            size_t bytes);

/** Gathers `bytes` of host memory from each rank into `all`. Ranks call it in the same order. */
CCOMM_API ccomm_status_t ccomm_comm_all_gather(ccomm_comm_t *comm, const void *mine, void *all,
                                               size_t bytes);

/** Blocks the calling thread until every rank has called it. It does not wait for kernels. */
CCOMM_API ccomm_status_t ccomm_comm_barrier(ccomm_comm_t *comm);

/**
 * Changes the deadline of kernels' waits, those that are running too. Give nanoseconds, or
 * CCOMM_NEVER. Unlike a config, it refuses 0, with CCOMM_ERR_INVALID.
 */
CCOMM_API ccomm_status_t ccomm_comm_set_timeout(ccomm_comm_t *comm, uint64_t timeout_ns);

/**
 * Returns the first error of this rank's kernels, proxy or peers, which never changes afterwards,
 * or CCOMM_OK. ccomm_last_error() then describes it. `error` may be null, and is filled in either
 * case. It makes no GPU call, so it works while a kernel is stuck.
 */
CCOMM_API ccomm_status_t ccomm_comm_error(ccomm_comm_t *comm, ccomm_error_t *error);

/** The same for the first failure in a kernel alone, even if a peer had left before it. */
CCOMM_API ccomm_status_t ccomm_comm_kernel_error(ccomm_comm_t *comm);

/**
 * Gives the communicator's state. Unlike ccomm_comm_error(), it does not mark an error as
 * acknowledged.
 */
CCOMM_API ccomm_status_t ccomm_comm_health(ccomm_comm_t *comm, ccomm_health_t *health);

/**
 * Ends this rank's waits, in kernels and on the host, with CCOMM_ERR_ABORTED, and tells the peers.
 * It returns at once and makes no GPU call. The communicator must still be destroyed.
 */
CCOMM_API ccomm_status_t ccomm_comm_abort(ccomm_comm_t *comm);

/**
 * Ends the communicator's waits, and closes its batches, channels, packet buffers, pipes, meshes,
 * barriers and imports. GPU kernels may still be queued, and it does not wait for them. No CPU code
 * may be in a call of <ccomm/device.h> on its channels.
 *
 * It reports unfinished transfers as ccomm_channel_set_close() does, and destroys the communicator
 * even then.
 */
CCOMM_API ccomm_status_t ccomm_comm_destroy(ccomm_comm_t *comm);

CCOMM_END_DECLS

#endif
