/*
 * What inline code and the library share in memory. Programs have it compiled in, so nothing here
 * ever moves. An addition that kernels rely on needs a new CCOMM_LAYOUT_VERSION.
 */
#ifndef CCOMM_DEVICE_IMPL_LAYOUT_H
#define CCOMM_DEVICE_IMPL_LAYOUT_H

#include <ccomm/types.h>

/* Says what a call was waiting for, or what was wrong with it. The host makes a message of it. */
enum ccomm_impl_cause {
    CCOMM_IMPL_AWAIT_SIGNAL = 1,
    CCOMM_IMPL_AWAIT_POLLED = 2,
    CCOMM_IMPL_AWAIT_VALUE = 3,
    CCOMM_IMPL_AWAIT_PACKET = 4,
    CCOMM_IMPL_AWAIT_CREDIT = 5,
    CCOMM_IMPL_AWAIT_BLOCKS = 6,
    CCOMM_IMPL_AWAIT_ROOM = 7,
    CCOMM_IMPL_AWAIT_FLUSH = 8,
    CCOMM_IMPL_AWAIT_ANY_VALUE = 9,
    CCOMM_IMPL_AWAIT_COUNTER = 10,
    CCOMM_IMPL_AWAIT_ALL_ADDERS = 11,
    CCOMM_IMPL_AWAIT_LEAST_ADDER = 12,
    CCOMM_IMPL_AWAIT_FLAG = 13,
    CCOMM_IMPL_AWAIT_TILE = 16,
    CCOMM_IMPL_AWAIT_TILE_CREDIT = 17,
    CCOMM_IMPL_AWAIT_BULK = 18,
    CCOMM_IMPL_AWAIT_MESSAGE = 19,
    CCOMM_IMPL_REMOTE_RANGE = 32,
    CCOMM_IMPL_LOCAL_RANGE = 33,
    CCOMM_IMPL_WRONG_PEER = 34,
    CCOMM_IMPL_NOT_LOCAL = 35,
    CCOMM_IMPL_UNREGISTERED = 36,
    CCOMM_IMPL_UNMAPPED = 37,
    CCOMM_IMPL_NULL_POINTER = 38,
    CCOMM_IMPL_MISALIGNED = 39,
    CCOMM_IMPL_WRONG_KIND = 40,
    CCOMM_IMPL_CHANNEL_INDEX = 41,
    CCOMM_IMPL_SLICE_INDEX = 42,
    CCOMM_IMPL_PACKET_BYTES = 43,
    CCOMM_IMPL_PACKET_INDEX = 44,
    CCOMM_IMPL_COMPARISON = 45,
    CCOMM_IMPL_NEWER_HEADERS = 46,
    CCOMM_IMPL_CLOSED = 47,
    CCOMM_IMPL_OTHER_PLAN = 48,
    CCOMM_IMPL_MAILBOX_INDEX = 49,
    CCOMM_IMPL_MISALIGNED_32 = 50,
    CCOMM_IMPL_WORD_BYTES = 51,
    CCOMM_IMPL_REDUCTION = 52,
    CCOMM_IMPL_PARTIAL_ELEMENT = 53,
    CCOMM_IMPL_FAILED_TEAM = 54,
    CCOMM_IMPL_EXCESS_ARRIVAL = 55,
    CCOMM_IMPL_RANK_INDEX = 56,
    CCOMM_IMPL_NODE_INDEX = 57,
    CCOMM_IMPL_LOCAL_RANK_INDEX = 58,
    CCOMM_IMPL_REGION_OFFSET = 59,
    CCOMM_IMPL_OUTSIDE_REGION = 60,
    CCOMM_IMPL_MESH_CHANNEL_INDEX = 61,
    CCOMM_IMPL_COUNTER_INDEX = 62,
    CCOMM_IMPL_POINTER_BYTES = 63,
    CCOMM_IMPL_PIPE_LENGTH = 64,
    CCOMM_IMPL_PIPE_BYTES = 65,
    CCOMM_IMPL_PIPE_STEPS = 66,
    CCOMM_IMPL_STALE_CURSOR = 67,
    CCOMM_IMPL_OVERLAPPING_ROWS = 68,
    CCOMM_IMPL_OVER_CAPACITY = 96,
    CCOMM_IMPL_OVERLAP = 97,
    CCOMM_IMPL_OTHER_CALL = 98,
    CCOMM_IMPL_SKIPPED_CALL = 99,
    CCOMM_IMPL_FAILED_PEER = 100,
    CCOMM_IMPL_OTHER_LENGTH = 101,
    CCOMM_IMPL_AFTER_FAILURE = 102,
    CCOMM_IMPL_NEEDS_PORT = 112,
};

/*
 * Some causes carry a detail in the 24 bits above them. That of a wait on several words is the
 * index of the missing one, or CCOMM_IMPL_MOST_DETAIL if that is no less.
 */
#define CCOMM_IMPL_DETAIL_SHIFT 8
#define CCOMM_IMPL_MOST_DETAIL 0xffffffu

/*
 * The detail of CCOMM_IMPL_AWAIT_LEAST_ADDER. Its bit i, from 1 to CCOMM_IMPL_TIED_RANKS, says that
 * the rank i above the one named has added just as little.
 */
enum {
    CCOMM_IMPL_ADDED_NOTHING = 1,
    CCOMM_IMPL_TIED_RANKS = 22,
    CCOMM_IMPL_MORE_ARE_TIED = 1 << 23,
};

/*
 * The record of a communicator's first failure in a kernel. It lies in pinned memory, and is valid
 * once `status` is set.
 */
typedef struct ccomm_impl_fault {
    uint64_t status;
    uint64_t cause;
    uint64_t identity; /* Copied from the channel's state. */
    uint64_t expected;
    uint64_t seen;
    uint64_t timeout_ns;
    uint64_t call; /* Copied from the channel's state. */
    char *sink;    /* Set by the host, once the communicator has a mesh. */
} ccomm_impl_fault_t;

/*
 * The part of a channel's state that lies in pinned memory, where the host reads and writes it with
 * no GPU call. Kernels touch it only on slow paths, because that crosses PCIe.
 */
typedef struct ccomm_impl_host_state {
    /* The host writes these. Each of the two stop words holds a status, or 0. */
    uint64_t stop;      /* Ends waits for the peer. */
    uint64_t port_stop; /* Ends waits for the proxy, which can finish its work without the peer. */
    uint64_t timeout_ns;
    /* The position of the first request that the proxy has not taken from the FIFO. */
    uint64_t tail;
    uint64_t completed;  /* The position of the first request that is not known to have finished. */
    uint64_t markers[2]; /* Links count finished work here, one word for each route. */
    uint64_t handed_over; /* The position after the last request that went to a handler. */

    /* Kernels write these, so that the host can report a failed or stalled wait. */
    uint64_t poison;
    uint64_t awaited;
    uint64_t seen;
    uint64_t waited_ns;

    /* How many signals the library's own kernels have stored at a port's peer, past the proxy. */
    uint64_t direct_signals;
    uint64_t unused_by_kernels[3];
} ccomm_impl_host_state_t;

/*
 * The part of a channel's state that lies in the device's own memory, and that only this rank's
 * kernels change. Counters wrap, so compare them by their difference.
 */
typedef struct ccomm_channel_state {
    uint64_t poison;       /* The status of the channel's first failure, or 0. */
    uint64_t signals_sent; /* A signal finds this and `poison` by their offsets. */
    uint64_t signals_taken;
    uint64_t polls;
    uint64_t rounds_sent;
    uint64_t rounds_taken;
    uint64_t known_credit; /* A cached count of the credit that the peer returned. */
    uint64_t identity;     /* Tells the host which channel this is. */
    uint64_t head;         /* The FIFO's next free position, or a barrier's arrivals. */
    uint64_t known_tail;   /* A cached, possibly older, copy of the host state's tail. */
    ccomm_impl_host_state_t *host_state;
    ccomm_impl_fault_t *fault;
    /*
     * The first failure sets this word, and may then write `fault`. It lies in the device's memory,
     * because a GPU's atomics cannot be relied on in pinned memory.
     */
    uint64_t *fault_lock;
    uint64_t value_waits;
    uint64_t tail_poller; /* Set while one producer polls the FIFO's tail for all. */
    uint64_t call;        /* A ccomm_call_t above 56 bits of size, or 0. */
} ccomm_impl_state_t;

#define CCOMM_IMPL_CALL_SHIFT 56u

/* The bits of a handle's `local_owner` from here up hold the library's CCOMM_LAYOUT_VERSION. */
#define CCOMM_IMPL_VERSION_SHIFT 24u

/* The poison of a closed channel. As with any poison, its low half is the status. */
#define CCOMM_IMPL_CLOSED_POISON ((uint64_t)1 << 32 | CCOMM_ERR_INVALID)

/*
 * A kernel whose headers do not match the library cannot trust the structs above. It reports that
 * through these words of the state and the fault, whose indices are the same in every version.
 */
enum ccomm_impl_fixed_word {
    CCOMM_IMPL_STATE_POISON = 0,
    CCOMM_IMPL_STATE_IDENTITY = 7,
    CCOMM_IMPL_STATE_FAULT = 11,
    CCOMM_IMPL_STATE_FAULT_LOCK = 12,
    CCOMM_IMPL_FAULT_STATUS = 0,
    CCOMM_IMPL_FAULT_CAUSE = 1,
    CCOMM_IMPL_FAULT_IDENTITY = 2,
    CCOMM_IMPL_FAULT_EXPECTED = 3,
};

/*
 * A mesh has a row and a ref for each rank. If it spans nodes, the rows and refs of this rank's
 * node follow once more, numbered as if that node were the whole mesh.
 */
typedef struct ccomm_peer_row {
    ccomm_channel_t channel;
    uint32_t node;
    uint32_t local_rank;
    uint32_t by_node;    /* In row i, the i-th rank in the order of nodes. */
    uint32_t node_start; /* In row i, where node i starts in that order. */
} ccomm_impl_peer_row_t;

/*
 * A channel's inbox is the memory that its peer writes. Word 0 is the semaphore, which counts the
 * peer's signals. Each inbox of a set takes this many words, a whole cache line, so that no two
 * share one.
 */
#define CCOMM_IMPL_INBOX_WORDS CCOMM_MAILBOX_PITCH

/* The library's counts lie in the first half of an inbox, and the mailbox is the second half. */
#define CCOMM_IMPL_MAILBOX_WORD (CCOMM_IMPL_INBOX_WORDS - CCOMM_MAILBOX_WORDS)

/* A counter has a slot for each rank, padded to whole cache lines. */
#define CCOMM_IMPL_COUNTER_WORDS(ranks) (((uint64_t)(ranks) + 15) / 16 * 16)

/* A memory channel's total is followed by the count of its changes that the peer does not have. */
#define CCOMM_IMPL_TOTAL_WORDS 2u

/*
 * A port's requests pass from kernels to the proxy through a FIFO, which is a ring buffer in pinned
 * memory. A request is four words. The top bit of each word alternates with each lap around the
 * ring, so every word shows by itself that it has arrived, and the host never clears a slot.
 *
 *   command   bits 0-3 operation, 4 signal afterwards, 5 the value's top bit, 8-55 bytes
 *   remote    offset in the remote region
 *   local     offset in the local region, or the value's other 63 bits
 *   keys      bits 0-30 the remote region's key, 32-62 the local region's
 */
typedef struct ccomm_impl_request {
    uint64_t command;
    uint64_t remote;
    uint64_t local;
    uint64_t keys;
} ccomm_impl_request_t;

enum ccomm_impl_operation {
    CCOMM_IMPL_NOTHING = 0,
    CCOMM_IMPL_PUT = 1,
    CCOMM_IMPL_GET = 2,
    CCOMM_IMPL_VALUE = 3,
    /*
     * These two are values that the proxy first adds to, or makes, a total. The total is a word of
     * the local region, whose index takes the place of the bytes.
     */
    CCOMM_IMPL_COUNTER_ADD = 8,
    CCOMM_IMPL_COUNTER_SET = 9,
    CCOMM_IMPL_PACKETS = 4,
    CCOMM_IMPL_FLUSH = 5,
    CCOMM_IMPL_MAILBOX_VALUE = 6, /* Its `remote` is the index of a word, and it has no keys. */
    CCOMM_IMPL_USER = 7,
};

#define CCOMM_IMPL_REQUEST_WORDS 4u
#define CCOMM_IMPL_OPERATION_MASK 15u
#define CCOMM_IMPL_THEN_SIGNAL 16u
#define CCOMM_IMPL_VALUE_TOP_BIT 32u
#define CCOMM_IMPL_BYTES_SHIFT 8
#define CCOMM_IMPL_LAP_BIT ((uint64_t)1 << 63)

/*
 * The command of a CCOMM_IMPL_USER holds a tag of 32 bits, and the top bits of three values. The
 * request's other words hold the rest of those values.
 */
#define CCOMM_IMPL_TAG_SHIFT 8
#define CCOMM_IMPL_TOP_BITS_SHIFT 40

/* The first lap sets the bit, so zeroed memory is an empty FIFO. */
#define CCOMM_IMPL_LAP(position, depth) (((position) & (depth)) ? 0 : CCOMM_IMPL_LAP_BIT)

/* Slices of a transfer, and of a packet buffer, start at multiples of this. */
#define CCOMM_IMPL_SLICE_ALIGNMENT 128u

/* A packet round's flag is these bits of its number plus one, so zero is never a flag. */
#define CCOMM_IMPL_ROUND_MASK 0x7fffffffu

/*
 * A pipe carries its messages through a ring of tiles. A tile is 32 vectors of two words, and a
 * trailer of two words. As in the FIFO, the top bit of every word shows the lap, and the first lap
 * sets it. The payload bits that this displaces travel in the trailer, whose word w holds:
 *
 *   bits 0-31    in bit v, the top bit of word w of vector v
 *   bits 32-62   31 bits of the message's length, from bit 31 * w on
 *
 * A ring has the vectors of all its tiles, and then their trailers. So vectors fill whole cache
 * lines, and one access serves the trailers of several tiles.
 */
#define CCOMM_IMPL_TILE_VECTORS 32u
#define CCOMM_IMPL_TRAILER_BYTES 16u
#define CCOMM_IMPL_RING_CAPACITIES 2u

/* The word of a pipe's inbox that counts the tiles which the peer has given back. */
#define CCOMM_IMPL_CREDIT_WORD 1u

/*
 * A trace mark is eight words, in a ring that kernels overwrite without waiting for its reader. The
 * top byte of each word counts the ring's laps from 1, so a mark needs no fence, and the reader can
 * tell which marks it has missed.
 *
 *   0     the time
 *   1     bits 0-31 the block, 32-47 the thread, 48-55 the phase
 *   2, 3  the value's low and high halves
 *   4-7   seven bytes of the name each
 */
enum ccomm_impl_mark_phase {
    CCOMM_IMPL_MARK_INSTANT = 0,
    CCOMM_IMPL_MARK_BEGIN = 1,
    CCOMM_IMPL_MARK_END = 2,
};

#define CCOMM_IMPL_MARK_WORDS 8u
#define CCOMM_IMPL_MARK_NAME_WORD 4u
#define CCOMM_IMPL_MARK_SLOTS 65536u
#define CCOMM_IMPL_MARK_LAP_SHIFT 56u
#define CCOMM_IMPL_MARK_PAYLOAD (((uint64_t)1 << CCOMM_IMPL_MARK_LAP_SHIFT) - 1)
#define CCOMM_IMPL_MARK_LAP(position) ((position) / CCOMM_IMPL_MARK_SLOTS + 1)

/* In a mark's thread field, this says that the block field holds the number of a CPU thread. */
#define CCOMM_IMPL_MARK_CPU_THREAD 0xffffu

CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_fault_t) == 64);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_host_state_t) == 128);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_state_t) == 128);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_peer_row_t) == 64);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_request_t) == 32);

#endif
