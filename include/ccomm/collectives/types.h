/* What the collectives' host code and kernels share. Names that start with ccoll_ are not API. */
#ifndef CCOMM_COLLECTIVES_TYPES_H
#define CCOMM_COLLECTIVES_TYPES_H

#include <ccomm/types.h>

/* The version of a plan and of the scratch behind it, which library and kernel must both have. */
#define CCOLL_PLAN_VERSION 2

/** The versions of the channels and of a plan, in one number. */
#define CCOMM_COLL_LAYOUT_VERSION (CCOMM_LAYOUT_VERSION * 1000 + CCOLL_PLAN_VERSION)

#define CCOMM_COLL_MAX_BLOCKS 64
#define CCOMM_COLL_MAX_REGIONS 64
#define CCOLL_MAX_PACKET_RANKS 16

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
    CCOMM_OP_AVERAGE = 4,           /**< The sum over the ranks' number; integers round toward 0. */
    CCOMM_OP_PREMULTIPLIED_SUM = 5, /**< Each rank scales its input, and rounds that to the type. */
} ccomm_op_t;

typedef enum ccomm_algorithm {
    CCOMM_ALGORITHM_AUTO = 0,
    CCOMM_ALGORITHM_PACKETS = 1,       /**< Words that carry their own flag. */
    CCOMM_ALGORITHM_DENSE_PACKETS = 2, /**< The same, with 66 bytes for 64 of data. */
    CCOMM_ALGORITHM_DIRECT = 3,        /**< One hop, through scratch. */
    CCOMM_ALGORITHM_TWO_PHASE = 4,     /**< Each rank combines a share, and passes it on. */
    CCOMM_ALGORITHM_ZERO_COPY = 5,     /**< Results go straight into registered buffers. */
    CCOMM_ALGORITHM_HIERARCHICAL = 6,  /**< Within nodes, and along rails between them. */
} ccomm_algorithm_t;

/*
 * Who takes part in a round: all ranks, a node's, or a rank and its counterparts on the other
 * nodes. A node's slots hold cells, and the others hold plain data.
 */
enum ccoll_scope_id {
    CCOLL_ALL,
    CCOLL_NODE,
    CCOLL_RAIL,
    CCOLL_SCOPES,
};

/* The slots between this rank and one member of a scope: two for each lane, in each direction. */
typedef struct ccoll_peer_slots {
    char *in;
    char *out;           /* The member's own `in`, or if it is far, where a put starts from. */
    uint64_t put_offset; /* Where that put goes, in the member's region of the mesh. */
    uint32_t rank;
    uint32_t uses_port;
} ccoll_peer_slots_t;

typedef struct ccoll_scope {
    const ccoll_peer_slots_t *peer_slots;
    uint32_t size;
    uint32_t self;
    uint32_t slot_bytes;
    uint32_t has_ports;
} ccoll_scope_t;

/* The mailboxes of the first channel to a rank. scratch_layout.h lists their control words. */
typedef struct ccoll_mailboxes {
    const uint64_t *in;
    uint64_t *out; /* The rank's own `in`, or null for this rank and for a port. */
} ccoll_mailboxes_t;

/* Whose chunk a rank of this node handles, at one of its positions. */
typedef struct ccoll_assignment_s {
    uint32_t rank;
    uint32_t rail_member; /* The rail's link to that rank, if this rank is the delegate. */
    uint32_t is_empty;
} ccoll_assignment_t;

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
    uint64_t block_bytes; /* Each lane's share of that. */
    uint64_t send_pitch;  /* From one rank's part to the next: `bytes`, or 0 with a single part. */
    uint64_t receive_pitch;
    uint64_t *states; /* A cache line for each lane. */
    uint32_t packet_words;
    uint32_t root;
    uint64_t packet_hops;
    uint8_t *dense_rounds;
    uint32_t dense_packets;     /* Of each lane. */
    uint32_t dense_chunk_bytes; /* What a step of dense packets sends to each rank, or 0. */
    ccomm_peers_t peers;        /* It holds both versions, so it keeps this offset in every one. */
    uint64_t *packets[CCOLL_MAX_PACKET_RANKS]; /* Here, to save a trip to memory. */

    uint64_t scalar;
    const char *scalar_address;
    const uint32_t *send_counts;
    uint32_t *receive_counts;
    uint64_t row_bytes;
    uint64_t region_offset;
    uint64_t region_serial; /* Tells the region from a later one in its place. */
    uint32_t region;        /* That holds `receive`, or CCOMM_COLL_MAX_REGIONS. */
    uint32_t positions;
    ccoll_scope_t scopes[CCOLL_SCOPES];
    const ccomm_channel_t *channels; /* By rank, in a copy of the plan that one lane has made. */
    const ccoll_assignment_t *assignments; /* By local rank and position. */
    uint32_t *put_bytes;     /* By lane and link: the bytes that this round has for a far member. */
    char **outputs;          /* By lane and rank: its `receive`, during a zero-copy call. */
    const uint64_t *regions; /* See CCOLL_REGION_SERIALS. */

    const ccoll_mailboxes_t *mailboxes; /* By rank. */
    uint64_t *failure_count;            /* These two belong to the context. See failure.h. */
    uint64_t *failure_table;
    uint32_t failure_index; /* The object's index among those. */
    uint32_t serial;        /* The object's. Its scratch shows it, until that is freed. */
    uint32_t description;   /* The call, as ccomm_refuse_call() takes it. */
    uint32_t reserved;
} ccomm_plan_t;

CCOMM_STATIC_ASSERT(sizeof(ccoll_peer_slots_t) == 32);
CCOMM_STATIC_ASSERT(sizeof(ccomm_plan_t) == 504);

#endif
