/* What the collectives' host code and kernels share. Names that start with ccoll_ are not API. */
#ifndef CCOMM_COLLECTIVES_TYPES_H
#define CCOMM_COLLECTIVES_TYPES_H

#include <ccomm/types.h>

/* The version of the plan's and the scratch's layout. The library and a kernel must agree on it. */
#define CCOLL_PLAN_VERSION 3

/** The versions of the channels and of a plan, in one number. */
#define CCOMM_COLL_LAYOUT_VERSION (CCOMM_LAYOUT_VERSION * 1000 + CCOLL_PLAN_VERSION)

#define CCOMM_COLL_MAX_BLOCKS 64
#define CCOMM_COLL_MAX_REGIONS 64
#define CCOLL_MAX_PACKET_RANKS 16
#define CCOLL_MAX_ZERO_COPY_RANKS 128

typedef enum ccomm_collective {
    CCOMM_BARRIER = 0,
    CCOMM_ALL_REDUCE = 1,
    CCOMM_REDUCE_SCATTER = 2,
    CCOMM_REDUCE = 3,
    CCOMM_ALL_GATHER = 4,
    CCOMM_ALL_TO_ALL = 5,
    CCOMM_BROADCAST = 6,
    CCOMM_GATHER = 7,
    CCOMM_SCATTER = 8,
    CCOMM_ALL_TO_ALL_V = 9,
} ccomm_collective_t;

/** Floats under 32 bits accumulate in fp32, and are rounded once. The 8-bit ones saturate. */
typedef enum ccomm_type {
    CCOMM_UINT8 = 0,
    CCOMM_INT8 = 1,
    CCOMM_UINT32 = 2,
    CCOMM_INT32 = 3,
    CCOMM_UINT64 = 4,
    CCOMM_INT64 = 5,
    CCOMM_FLOAT8_E4M3 = 6,
    CCOMM_FLOAT8_E5M2 = 7,
    CCOMM_FLOAT16 = 8,
    CCOMM_BFLOAT16 = 9,
    CCOMM_FLOAT32 = 10,
    CCOMM_FLOAT64 = 11,
} ccomm_type_t;

/** Integers wrap, and a NaN wins a minimum or a maximum. */
typedef enum ccomm_op {
    CCOMM_OP_SUM = 0,
    CCOMM_OP_PRODUCT = 1,
    CCOMM_OP_MIN = 2,
    CCOMM_OP_MAX = 3,
    CCOMM_OP_AVERAGE = 4, /**< The sum divided by the number of ranks; integers round toward 0. */
    CCOMM_OP_PREMULTIPLIED_SUM = 5, /**< Each rank scales its input, and rounds that to the type. */
} ccomm_op_t;

typedef enum ccomm_algorithm {
    CCOMM_ALGORITHM_AUTO = 0,
    CCOMM_ALGORITHM_PACKETS = 1,       /**< Flags travel with the data, like NCCL's LL. */
    CCOMM_ALGORITHM_DENSE_PACKETS = 2, /**< The same with 66 bytes for 64, like NCCL's LL128. */
    CCOMM_ALGORITHM_DIRECT = 3,        /**< One hop, through scratch. */
    CCOMM_ALGORITHM_TWO_PHASE = 4,     /**< Each rank reduces a shard, and sends it on. */
    CCOMM_ALGORITHM_ZERO_COPY = 5,     /**< Ranks read and write each other's registered buffers. */
    CCOMM_ALGORITHM_HIERARCHICAL = 6,  /**< Within nodes, and along rails between them. */
} ccomm_algorithm_t;

/*
 * A scope is a set of ranks that exchange data in a round, and those ranks are its members: all
 * ranks, the ranks of this node, or this rank and its rail peers on the other nodes (see
 * hierarchical.h). The node's slots hold dense packets, and the other slots hold plain data.
 */
enum ccoll_scope_id {
    CCOLL_ALL,
    CCOLL_NODE,
    CCOLL_RAIL,
    CCOLL_SCOPES,
};

/* The slots between this rank and one member of a scope. Each block has two in each direction. */
typedef struct ccoll_peer_slots {
    /* The slots that the member fills for this rank. */
    char *in;
    char *out; /* The member's own `in`, or with `uses_port` a local buffer that puts start from. */
    uint64_t put_offset; /* The offset of the member's `in` within its region of the mesh. */
    uint32_t rank;
    /* This rank cannot map the member's slots, so it fills them by puts through a port. */
    uint32_t uses_port;
} ccoll_peer_slots_t;

typedef struct ccoll_scope {
    /* Indexed by member. */
    const ccoll_peer_slots_t *peer_slots;
    uint32_t size;
    /* This rank's index among the members. */
    uint32_t self;
    uint32_t slot_bytes;
    uint32_t has_ports;
} ccoll_scope_t;

/*
 * The mailboxes of the first channel to a rank. Those of the other channels follow at intervals of
 * CCOMM_MAILBOX_PITCH. scratch_layout.h says what they hold.
 */
typedef struct ccoll_mailboxes {
    const uint64_t *in;
    uint64_t *out;    /* The rank's own `in`, or null for this rank and for a port. */
    uint64_t *offers; /* The rank's own `offers` of the plan, if all ranks share scratch. */
} ccoll_mailboxes_t;

/* Where one of this rank's buffers lies among the registered regions. */
typedef struct ccoll_place {
    uint64_t word;   /* As an offer gives it. See scratch_layout.h. */
    uint64_t serial; /* Tells the region from a later one at the same index. */
} ccoll_place_t;

/* This rank's addresses of one rank's buffers, during a zero-copy call. */
typedef struct ccoll_peer_buffers {
    const char *input;
    char *output;
} ccoll_peer_buffers_t;

/* How a rank does its share of a zero-copy call. The first two have loops of their own. */
enum ccoll_route_kind {
    CCOLL_ROUTE_SUM,
    CCOLL_ROUTE_COPY,
    CCOLL_ROUTE_REDUCE,     /* For any type, operator and length. */
    CCOLL_ROUTE_COPY_PARTS, /* From this rank's input to each output in turn, at any alignment. */
    CCOLL_ROUTE_COPY_OWN,   /* From this rank's input to its output. */
};

/*
 * That share: a shard of each block's range, from the inputs of some ranks to the outputs of some.
 * The planner works it out, since a kernel would take microseconds to.
 */
typedef struct ccoll_route {
    uint64_t shard_offset;
    uint64_t shard_bytes;
    uint64_t input_offset; /* These two are the offsets of this rank's part. */
    uint64_t output_offset;
    uint32_t kind;
    uint32_t first_source;
    uint32_t end_source;
    uint32_t first_target;
    uint32_t end_target;
    uint32_t skipped_target; /* Or CCOMM_NOWHERE. */
} ccoll_route_t;

/*
 * In the hierarchical algorithm, names the rank whose chunk a rank of this node handles at one of
 * its positions.
 */
typedef struct ccoll_assignment_s {
    uint32_t rank;
    uint32_t rail_member; /* That rank's index on the rail, if this rank handles its chunk. */
    uint32_t is_empty;
} ccoll_assignment_t;

/* What a block keeps for each member between the steps of a round. */
typedef struct ccoll_round_state_s {
    uint32_t put_bytes;   /* What the round's barrier must put through a port. */
    uint32_t owes_signal; /* The latest call ended without this rank's signal. */
} ccoll_round_state_t;

/** How a call runs. Read the first three fields; the rest belongs to the library. */
typedef struct ccomm_plan {
    ccomm_algorithm_t algorithm; /**< Never CCOMM_ALGORITHM_AUTO. */
    uint32_t blocks;             /**< At least 1, since ranks compare an empty call too. */
    uint32_t threads;            /**< Of each block, when the library launches it. */
    ccomm_collective_t collective;
    ccomm_type_t type;
    ccomm_op_t op;
    const char *send;
    char *receive;
    uint64_t bytes;       /* Of one part. */
    uint64_t block_bytes; /* Each block's share of a part. */
    /* The distance between two ranks' parts: `bytes`, or 0 if the buffer has a single part. */
    uint64_t send_pitch;
    uint64_t receive_pitch;
    uint64_t *states; /* A cache line for each block. See scratch_layout.h. */
    /* The 8-byte words that one round of packets can carry from a block to one rank. */
    uint32_t packet_words;
    uint32_t root;
    uint32_t packet_hops;
    uint32_t short_threads; /* The least team for short_call.h, or 0 if it cannot serve the call. */
    uint8_t *dense_rounds;
    uint32_t dense_packets;     /* The number that one slot holds. */
    uint32_t dense_chunk_bytes; /* What a step of dense packets sends to each rank, or 0. */
    /* It holds both layout versions, so it must keep this offset in every version of the plan. */
    ccomm_peers_t peers;

    /* A short call reads nothing after `packets`, since each further cache line delays it. */
    const ccoll_mailboxes_t *mailboxes; /* By rank. */
    uint64_t *failure_count;            /* The context's count of failures. See failure.h. */
    /* The object's serial number. Its blocks' states hold it until the scratch is freed. */
    uint32_t serial;
    uint32_t description; /* The call, as ccomm_refuse_call() takes it. */
    /* For packets, masks of the other ranks that need this rank's data, and of its own sources. */
    uint32_t targets;
    uint32_t sources;
    /* Each rank's packet buffers. The addresses lie in the plan to save a load from memory. */
    uint64_t *packets[CCOLL_MAX_PACKET_RANKS];

    /* This rank offers its buffers for zero-copy unless both places are 0. */
    ccoll_place_t input_place;
    ccoll_place_t output_place;
    ccoll_route_t route;
    uint64_t *offers;                   /* See CCOLL_OFFER_LINE_WORDS. */
    const uint64_t *regions;            /* See CCOLL_REGION_SERIALS. */
    ccoll_peer_buffers_t *peer_buffers; /* By block and rank. */

    uint64_t scalar;
    const char *scalar_address;
    const uint32_t *send_counts;
    uint32_t *receive_counts;
    uint64_t row_bytes;
    ccoll_scope_t scopes[CCOLL_SCOPES];
    /* Null, except in a block's own copy of the plan, where it caches its channel to each rank. */
    const ccomm_channel_t *channels;
    const ccoll_assignment_t *assignments; /* By local rank and position. */
    ccoll_round_state_t *round_states;     /* By block and member. */
    uint64_t *failure_table;               /* The context's. See failure.h. */
    uint32_t failure_index;                /* The object's entry in the failure table. */
    uint32_t positions;
} ccomm_plan_t;

CCOMM_STATIC_ASSERT(sizeof(ccoll_peer_slots_t) == 32);
CCOMM_STATIC_ASSERT(sizeof(ccomm_plan_t) == 584);

#endif
