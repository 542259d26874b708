/* What host code and kernels share: the status and the small structs that kernels take by value. */
#ifndef CCOMM_TYPES_H
#define CCOMM_TYPES_H

#ifdef __CUDACC_RTC__
/* NVRTC has no libc. These are the very types that libcu++ declares, so either may come first. */
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef int int32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;
typedef unsigned long long uintptr_t;
#else
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#endif

#ifdef __cplusplus
#define CCOMM_BEGIN_DECLS extern "C" {
#define CCOMM_END_DECLS }
#define CCOMM_STATIC_ASSERT(condition) static_assert(condition, #condition)
#else
#define CCOMM_BEGIN_DECLS
#define CCOMM_END_DECLS
#define CCOMM_STATIC_ASSERT(condition) _Static_assert(condition, #condition)
#endif

#define CCOMM_API __attribute__((visibility("default")))

/**
 * The version of the layouts that inline code reads, which grow only by addition. A library serves
 * the headers of its own version and of earlier ones. Newer headers get CCOMM_ERR_MISMATCH: from a
 * handle's getter, or from the kernel's first call if other code fetched the handle.
 */
#define CCOMM_LAYOUT_VERSION 2

/** A timeout that never expires. Abort and the loss of the peer still end the wait. */
#define CCOMM_NEVER (~(uint64_t)0)

typedef enum ccomm_status {
    CCOMM_OK = 0,
    CCOMM_PENDING = 1,         /**< Not an error: a poll or test found the work unfinished. */
    CCOMM_ERR_INVALID = 2,     /**< A null, closed, foreign or malformed argument or setting. */
    CCOMM_ERR_RANGE = 3,       /**< A rank, an index or a transfer is out of bounds. */
    CCOMM_ERR_TIMEOUT = 4,     /**< The deadline passed. */
    CCOMM_ERR_ABORTED = 5,     /**< This rank aborted or destroyed the communicator. */
    CCOMM_ERR_PEER_LOST = 6,   /**< The peer died, aborted, or closed its end. */
    CCOMM_ERR_MISMATCH = 7,    /**< Two ranks, or headers and library, disagree. */
    CCOMM_ERR_UNSUPPORTED = 8, /**< This machine or this pair of ranks cannot do it. */
    CCOMM_ERR_LIMIT = 9,       /**< A documented limit was exceeded. */
    CCOMM_ERR_NO_MEMORY = 10,  /**< Host or GPU memory ran out. */
    CCOMM_ERR_SYSTEM = 11,     /**< A system call failed. */
    CCOMM_ERR_DEVICE = 12,     /**< The GPU driver failed. */
    CCOMM_ERR_LINK = 13,       /**< A port's transfer failed on its way. */
} ccomm_status_t;

typedef enum ccomm_channel_kind {
    CCOMM_CHANNEL_AUTO = 0,   /**< At set-up: memory if the peer can be mapped, otherwise port. */
    CCOMM_CHANNEL_MEMORY = 1, /**< The kernel's threads load and store the peer's memory. */
    CCOMM_CHANNEL_PORT = 2,   /**< The kernel posts requests, which a proxy thread carries out. */
} ccomm_channel_kind_t;

/**
 * What ccomm_mem_put_reduce() does. Integers wrap, so one sum serves signed and unsigned ones.
 * Floats round to nearest even. No value is a ccomm_type_t, so one of those is refused.
 */
typedef enum ccomm_reduction {
    CCOMM_SUM_INT32 = 32,
    CCOMM_SUM_INT64 = 33,
    CCOMM_SUM_FLOAT16 = 34,
    CCOMM_SUM_BFLOAT16 = 35,
    CCOMM_SUM_FLOAT32 = 36, /**< A GPU may take subnormal numbers as 0. */
} ccomm_reduction_t;

/**
 * A position in a region of memory. Get one from ccomm_memory_ref() or ccomm_local(), and move it
 * with ccomm_ref_at(). It is valid until the region is closed: see ccomm_memory_close().
 */
typedef struct ccomm_ref {
    void *address;   /**< Where this rank's kernels reach it, or null if it is not mapped. */
    uint64_t bytes;  /**< What remains of the region from here. */
    uint64_t offset; /**< From the region's start. */
    uint32_t key;    /**< Names the region to the proxy; 0 if it is not registered. */
    uint32_t owner;  /**< Names the context, or the peer, whose memory this is. */
} ccomm_ref_t;

/**
 * One end of a channel, from ccomm_channel_set_handle(). Kernels may read `peer`, `kind` and
 * `count`; the rest belongs to the library. Copies are interchangeable, because all that changes
 * lies behind the pointers. So a captured graph can replay it.
 */
typedef struct ccomm_channel {
    struct ccomm_channel_state *state;
    uint64_t *inbox;      /* Starts with the semaphore, which counts the peer's signals. */
    uint64_t *outbox;     /* The peer's inbox, or a port's request FIFO. */
    uint32_t local_owner; /* Its top byte is the library's CCOMM_LAYOUT_VERSION. */
    uint32_t remote_owner;
    int32_t peer;   /**< The rank at the other end. */
    uint32_t count; /**< How many channels ccomm_channel_at() reaches from this one. */
    uint32_t kind;  /**< A ccomm_channel_kind_t. */
    uint32_t ring_depth;
} ccomm_channel_t;

/** The words of a channel's mailbox, and the words from one channel's mailbox to the next's. */
#define CCOMM_MAILBOX_WORDS 8u
#define CCOMM_MAILBOX_PITCH 16u

/** One end of a packet buffer, from ccomm_packet_buffer_handle(). */
typedef struct ccomm_packets {
    ccomm_channel_t channel; /* One for each slice. Its signals return credit. */
    uint64_t *inbound;
    uint64_t *outbound; /* The peer's inbound packets, or a port's staging area. */
    uint32_t local_key;
    uint32_t remote_key;
    uint32_t slice_bytes; /**< The payload that one slice can carry in one round. */
    uint32_t reserved;
} ccomm_packets_t;

/**
 * A rank's view of a mesh, from ccomm_mesh_handle(). Kernels may read the fields after the two
 * pointers. Nodes are numbered as in ccomm_rank_info_t.
 */
typedef struct ccomm_peers {
    const struct ccomm_peer_row *rows;
    const ccomm_ref_t *refs;
    uint32_t rank;
    uint32_t size;
    uint32_t channels; /**< To each rank. */
    uint32_t node;
    uint32_t node_count;
    uint32_t local_rank;
    uint32_t local_size;
    uint16_t layout_version;
    uint16_t plan_version; /* 0, unless this is part of a collective's plan. */
} ccomm_peers_t;

/** A rank's view of an array of counters, from ccomm_counter_array_handle(). */
typedef struct ccomm_counters {
    ccomm_peers_t peers; /**< Its channels are the mesh's. Its regions belong to the library. */
    uint64_t *totals;    /* Null if this rank's memory channels add with atomics. */
    uint32_t count;      /**< On each rank. */
    uint32_t slots;      /**< The words that a wait sums: 1, or one for each rank. */
    uint32_t proxy_totals_key;
    uint32_t reserved;
} ccomm_counters_t;

/** A ref outside its region points into a sink, which reaches this far in each direction. */
#define CCOMM_SINK_BYTES ((size_t)256 << 10)

/** The largest capacity of a pipe's stream. */
#define CCOMM_MAX_PIPE_BYTES ((size_t)1 << 26)

/** A pipe's messages take up its capacity in tiles of this size. */
#define CCOMM_PIPE_TILE_BYTES 512u

/** One end of a pipe, from ccomm_pipe_set_handle(). */
typedef struct ccomm_pipe {
    ccomm_channel_t channel; /**< Its `peer`, `kind` and `count` of streams may be read. */
    uint64_t *inbound;
    uint64_t *outbound; /* The peer's inbound ring, or a port's staging ring. */
    uint32_t capacity;  /**< What each stream takes without waiting for its receiver. */
    uint32_t origin;    /* The value at which the counts of tiles started. */
    uint32_t stream;
    uint32_t local_key;
    uint32_t remote_key;
    uint32_t inbox_key;
    uint64_t reserved;
} ccomm_pipe_t;

/** A barrier among blocks of one rank, from ccomm_block_barrier_handle(). */
typedef struct ccomm_blocks {
    struct ccomm_channel_state *state;
    uint32_t count; /**< How many teams it waits for. */
    uint32_t layout_version;
} ccomm_blocks_t;

/** Where a kernel's marks go, from ccomm_trace_handle(). Zeros turn them off. */
typedef struct ccomm_trace {
    uint64_t *ring;
    uint64_t *head;
} ccomm_trace_t;

CCOMM_STATIC_ASSERT(sizeof(ccomm_ref_t) == 32);
CCOMM_STATIC_ASSERT(sizeof(ccomm_channel_t) == 48);
CCOMM_STATIC_ASSERT(sizeof(ccomm_peers_t) == 48);
CCOMM_STATIC_ASSERT(sizeof(ccomm_counters_t) == 72);
CCOMM_STATIC_ASSERT(sizeof(ccomm_packets_t) == 80);
CCOMM_STATIC_ASSERT(sizeof(ccomm_pipe_t) == 96);
CCOMM_STATIC_ASSERT(sizeof(ccomm_blocks_t) == 16);
CCOMM_STATIC_ASSERT(sizeof(ccomm_trace_t) == 16);

#endif
