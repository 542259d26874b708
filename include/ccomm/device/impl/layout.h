/*
 * What inline code and the library share in memory. Programs have it compiled in, so nothing here
 * ever moves. An addition that kernels rely on needs a new CCOMM_LAYOUT_VERSION.
 */
#ifndef CCOMM_DEVICE_IMPL_LAYOUT_H
#define CCOMM_DEVICE_IMPL_LAYOUT_H

#include <ccomm/types.h>

/* What a call was doing when it failed. The host turns it into a sentence. */
enum ccomm_impl_cause {
    CCOMM_IMPL_AWAIT_SIGNAL = 1,
    CCOMM_IMPL_AWAIT_POLLED = 2,
    CCOMM_IMPL_AWAIT_VALUE = 3,
    CCOMM_IMPL_AWAIT_PACKET = 4,
    CCOMM_IMPL_AWAIT_CREDIT = 5,
    CCOMM_IMPL_AWAIT_BLOCKS = 6,
    CCOMM_IMPL_AWAIT_ROOM = 7,
    CCOMM_IMPL_AWAIT_FLUSH = 8,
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
    CCOMM_IMPL_RANK_INDEX = 56,
    CCOMM_IMPL_NODE_INDEX = 57,
    CCOMM_IMPL_LOCAL_RANK_INDEX = 58,
    CCOMM_IMPL_REGION_OFFSET = 59,
    CCOMM_IMPL_OUTSIDE_REGION = 60,
    CCOMM_IMPL_MESH_CHANNEL_INDEX = 61,
    CCOMM_IMPL_PIPE_LENGTH = 64,
    CCOMM_IMPL_PIPE_BYTES = 65,
    CCOMM_IMPL_PIPE_STEPS = 66,
    CCOMM_IMPL_OVER_CAPACITY = 96,
    CCOMM_IMPL_OVERLAP = 97,
    CCOMM_IMPL_OTHER_CALL = 98,
    CCOMM_IMPL_SKIPPED_CALL = 99,
    CCOMM_IMPL_FAILED_PEER = 100,
    CCOMM_IMPL_AFTER_FAILURE = 101,
};

/* A communicator's first failure in a kernel. In pinned memory, and valid once `status` is set. */
typedef struct ccomm_impl_fault {
    uint64_t status;
    uint64_t cause;
    uint64_t identity; /* The channel state's. */
    uint64_t expected;
    uint64_t seen;
    uint64_t timeout_ns;
    uint64_t call; /* The channel state's. */
    char *sink;    /* Set by the host, once the communicator has a mesh. */
} ccomm_impl_fault_t;

/* A channel's words in pinned memory, which the host reads and writes with no GPU call. */
typedef struct ccomm_impl_host_state {
    /* Written by the host. The two stops hold a status. */
    uint64_t stop;      /* Ends waits for the peer. */
    uint64_t port_stop; /* Ends waits for the proxy, which can finish its work without the peer. */
    uint64_t timeout_ns;
    uint64_t tail;       /* The first request that the proxy has not taken. */
    uint64_t completed;  /* The first request that is not known to have finished. */
    uint64_t markers[2]; /* Where links count what has finished. */
    uint64_t unused_by_host;

    /* Written by kernels, on slow paths alone. */
    uint64_t poison;
    uint64_t awaited;
    uint64_t seen;
    uint64_t waited_ns;
    uint64_t unused_by_kernels[4];
} ccomm_impl_host_state_t;

/* A channel's words in the device's own memory. Counters wrap, so compare them by difference. */
typedef struct ccomm_channel_state {
    uint64_t poison;       /* The first failure's status. */
    uint64_t signals_sent; /* A signal finds these two by their offsets. */
    uint64_t signals_taken;
    uint64_t polls;
    uint64_t rounds_sent;
    uint64_t rounds_taken;
    uint64_t known_credit; /* Some value that a packet slice's inbox has had. */
    uint64_t identity;     /* Opaque to kernels. */
    uint64_t head;         /* The ring's next free position, or a barrier's arrivals. */
    uint64_t known_tail;   /* Some value that the monitor's tail has had. */
    ccomm_impl_host_state_t *host_state;
    ccomm_impl_fault_t *fault;
    uint64_t *fault_lock; /* Chooses who writes `fault`. Atomics cannot rely on pinned memory. */
    uint64_t value_waits;
    uint64_t tail_poller; /* Set while a producer reads the monitor's tail for all of them. */
    uint64_t call;        /* A ccomm_call_t above 56 bits of size, or 0. */
} ccomm_impl_state_t;

#define CCOMM_IMPL_CALL_SHIFT 56u

/* Where an owner's number has the library's CCOMM_LAYOUT_VERSION. */
#define CCOMM_IMPL_VERSION_SHIFT 24u

/* The poison of a closed channel. As with any poison, its low half is the status. */
#define CCOMM_IMPL_CLOSED_POISON ((uint64_t)1 << 32 | CCOMM_ERR_INVALID)

/*
 * A kernel whose headers are not the library's cannot trust its structs. It says so through these
 * words of the state and the fault, which have the same numbers in every version.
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
 * A mesh has a row and a ref for each rank. If it spans nodes, those of this rank's node follow
 * once more, numbered as if they were the whole mesh.
 */
typedef struct ccomm_peer_row {
    ccomm_channel_t channel;
    uint32_t node;
    uint32_t local_rank;
    uint32_t by_node;    /* In row i, the i-th rank in the order of nodes. */
    uint32_t node_start; /* In row i, where node i starts in that order. */
} ccomm_impl_peer_row_t;

/* From one channel's inbox to the next in its set: a cache line each, so that none is shared. */
#define CCOMM_IMPL_INBOX_WORDS CCOMM_MAILBOX_PITCH

/* The library's counts lie in the first half of an inbox, and the mailbox is the second half. */
#define CCOMM_IMPL_MAILBOX_WORD (CCOMM_IMPL_INBOX_WORDS - CCOMM_MAILBOX_WORDS)

/*
 * A port request is four words. The top bit of each is the ring's lap, so each proves its own
 * arrival and the host never clears a slot.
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
    CCOMM_IMPL_PACKETS = 4,
    CCOMM_IMPL_FLUSH = 5,
    CCOMM_IMPL_MAILBOX_VALUE = 6, /* Its `remote` is the index of a word, and it has no keys. */
};

#define CCOMM_IMPL_REQUEST_WORDS 4u
#define CCOMM_IMPL_OPERATION_MASK 15u
#define CCOMM_IMPL_THEN_SIGNAL 16u
#define CCOMM_IMPL_VALUE_TOP_BIT 32u
#define CCOMM_IMPL_BYTES_SHIFT 8
#define CCOMM_IMPL_LAP_BIT ((uint64_t)1 << 63)

/* The first lap sets the bit, so zeroed memory is an empty ring. */
#define CCOMM_IMPL_LAP(position, depth) (((position) & (depth)) ? 0 : CCOMM_IMPL_LAP_BIT)

/* Slices of a transfer, and of a packet buffer, start at multiples of this. */
#define CCOMM_IMPL_SLICE_ALIGNMENT 128u

/* A round's flag is one more than these bits of its number, so zero is never a flag. */
#define CCOMM_IMPL_ROUND_MASK 0x7fffffffu

/*
 * A pipe's tile is 32 vectors of two words, and a trailer of two. The top bit of every word is the
 * ring's lap, which the first lap sets. Trailer word w holds:
 *
 *   bits 0-31    in bit v, the payload's bit that the lap displaced from word w of vector v
 *   bits 32-62   31 bits of the message's length, from bit 31 * w on
 *
 * A ring has the vectors of all its tiles, and then their trailers. So vectors fill whole cache
 * lines, and one access serves the trailers of several tiles.
 */
#define CCOMM_IMPL_TILE_VECTORS 32u
#define CCOMM_IMPL_TRAILER_BYTES 16u
#define CCOMM_IMPL_RING_CAPACITIES 2u

/* The word of a stream's inbox that counts the tiles which the peer has given back. */
#define CCOMM_IMPL_CREDIT_WORD 1u

/*
 * A mark is eight words, in a ring that kernels overwrite and never wait for. The top byte of each
 * word counts the ring's laps from 1, so a mark needs no fence, and its reader knows what it
 * missed.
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

/* In place of the thread, it says that the block is the number of a CPU's thread. */
#define CCOMM_IMPL_MARK_CPU_THREAD 0xffffu

CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_fault_t) == 64);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_host_state_t) == 128);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_state_t) == 128);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_peer_row_t) == 64);
CCOMM_STATIC_ASSERT(sizeof(ccomm_impl_request_t) == 32);

#endif
