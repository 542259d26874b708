/*
 * Dispatch and combine for a mixture-of-experts layer, in libccomm_collectives. A dispatch sends
 * each token to the ranks of its experts, and a combine brings back the weighted sum of their
 * answers. The host never learns how many tokens go where.
 *
 * - All ranks make the same calls in the same order, those without tokens too. A dispatch is
 *   followed by one combine, or by none on any rank.
 * - Calls take streams, are ordered and can be captured as those of <ccomm/collectives.h>.
 * - A call's status says only whether it was queued. A refused call does nothing, and the peers
 *   wait for the corrected one. What a kernel finds wrong is given by ccomm_moe_error(), on CPU
 *   ranks too. Each token that it affects comes out of the combine as NaN.
 */
#ifndef CCOMM_COLLECTIVES_MOE_H
#define CCOMM_COLLECTIVES_MOE_H

#include <ccomm/collectives.h>

CCOMM_BEGIN_DECLS

/** The channels and buffers for one batch of tokens at a time. All layers can share it. */
typedef struct ccomm_moe ccomm_moe_t;

#define CCOMM_MOE_MAX_RANKS 1024
#define CCOMM_MOE_MAX_EXPERTS 2048
#define CCOMM_MOE_MAX_TOP_K 32
#define CCOMM_MOE_MAX_HIDDEN 65536
/** The most that `max_tokens` times `top_k` may be. */
#define CCOMM_MOE_MAX_CHOICES 16384
/** How many channels of an fp8 token share a scale. */
#define CCOMM_MOE_SCALE_CHANNELS 128

/** All ranks must give the same values up to `kind`. The rest is each rank's own choice. */
typedef struct ccomm_moe_config {
    size_t struct_size;
    /** Of all ranks, and a multiple of their number. Each rank has a consecutive run of them. */
    int experts;
    int top_k;
    int hidden;        /**< The channels of a token: a multiple of 8, or of 128 with `fp8`. */
    int max_tokens;    /**< In one rank's dispatch. */
    ccomm_type_t type; /**< Of tokens and answers: CCOMM_BFLOAT16 or CCOMM_FLOAT16. */
    int fp8;           /**< If not 0, experts get their tokens as CCOMM_FLOAT8_E4M3, with scales. */
    ccomm_channel_kind_t kind; /**< As for a mesh. */
    /** The rows of each local expert. By default ranks times `max_tokens`, which always do. */
    int capacity;
    int max_blocks; /**< By default half of the rank's share of the GPU, and at most 64. */
    /** If not 0, ports use GPU memory and not pinned memory, which suits GPUDirect RDMA. */
    int ports_on_device;
} ccomm_moe_config_t;

#define CCOMM_MOE_CONFIG_INIT \
    {sizeof(ccomm_moe_config_t), 0, 0, 0, 0, CCOMM_BFLOAT16, 0, CCOMM_CHANNEL_AUTO, 0, 0, 0}

/**
 * A call can be made as two, with other work between them. The sending half waits for no peer, and
 * uses only the inputs. The receiving half uses the other fields.
 */
typedef enum ccomm_moe_halves {
    CCOMM_MOE_BOTH = 0,
    CCOMM_MOE_SEND = 1,
    CCOMM_MOE_RECEIVE = 2,
} ccomm_moe_halves_t;

/** `input` and `output` lie at multiples of 16. */
typedef struct ccomm_moe_dispatch_s {
    size_t struct_size;
    ccomm_moe_halves_t halves;
    int tokens;        /**< This rank's, from 0 to `max_tokens`. */
    const void *input; /**< [tokens][hidden] */
    /** [tokens][top_k]: each token's experts, which all differ, with -1 for none. */
    const void *indices;
    ccomm_type_t index_type; /**< CCOMM_INT64 or CCOMM_INT32. */
    int transposes_scales;   /**< If not 0, `scales` is [local experts][hidden / 128][capacity]. */
    /**
     * [local experts][capacity][hidden]. An expert's tokens fill its first rows, in the order of
     * their ranks and then of their numbers. The other rows are left alone.
     */
    void *output;
    /** With `fp8`, [local experts][capacity][hidden / 128]: what to multiply the codes by. */
    float *scales;
    int32_t *counts; /**< [local experts]: the rows that were filled. All 0 if the call fails. */
    /** Optional, [local experts][capacity]: a row's rank times `max_tokens`, plus its token. */
    int32_t *origins;
    /**
     * The layer's number. Ranks that give different ones fail with CCOMM_ERR_MISMATCH, where their
     * tokens would otherwise meet another layer's experts. The sending half reads it.
     */
    int layer;
    int reserved;
} ccomm_moe_dispatch_t;

#define CCOMM_MOE_DISPATCH_INIT    \
    {sizeof(ccomm_moe_dispatch_t), \
     CCOMM_MOE_BOTH,               \
     0,                            \
     NULL,                         \
     NULL,                         \
     CCOMM_INT64,                  \
     0,                            \
     NULL,                         \
     NULL,                         \
     NULL,                         \
     NULL,                         \
     0,                            \
     0}

/** `input` and `output` lie at multiples of 16. */
typedef struct ccomm_moe_combine_s {
    size_t struct_size;
    ccomm_moe_halves_t halves;
    int tokens; /**< As in the dispatch. */
    /** [local experts][capacity][hidden] of `type`, even with `fp8`: the answer to each row. */
    const void *input;
    const float *weights; /**< [tokens][top_k]. The receiving half reads them. */
    /**
     * [tokens][hidden]. Each weight times its answer is rounded to fp32, those are added from the
     * first choice to the last, and the sum is rounded once. So the bits depend on nothing else.
     */
    void *output;
} ccomm_moe_combine_t;

#define CCOMM_MOE_COMBINE_INIT {sizeof(ccomm_moe_combine_t), CCOMM_MOE_BOTH, 0, NULL, NULL, NULL}

/**
 * Blocks until every rank has called it, and fails as ccomm_coll_create() does. It takes its turn
 * among the communicator's host all-gathers and meshes.
 */
CCOMM_COLL_API ccomm_status_t ccomm_moe_create(ccomm_comm_t *comm, const ccomm_moe_config_t *config,
                                               ccomm_moe_t **moe);

/** Sends this rank's tokens to their experts, and packs those that have chosen its own. */
CCOMM_COLL_API ccomm_status_t ccomm_moe_dispatch(ccomm_moe_t *moe,
                                                 const ccomm_moe_dispatch_t *dispatch,
                                                 void *stream);

/** Undoes the latest dispatch, whose routing the object remembers. */
CCOMM_COLL_API ccomm_status_t ccomm_moe_combine(ccomm_moe_t *moe,
                                                const ccomm_moe_combine_t *combine, void *stream);

/**
 * Gives an error that a kernel has found, or CCOMM_OK. It waits for nothing. A bad expert and an
 * overflow are CCOMM_ERR_RANGE. Later calls still run, so that one rank's bad batch does not stop
 * the others. A half that is called out of turn is CCOMM_ERR_INVALID, and ends the object's use.
 */
CCOMM_COLL_API ccomm_status_t ccomm_moe_error(ccomm_moe_t *moe);

/** Waits for this rank's queued calls and replays, and then gives ccomm_moe_error(). */
CCOMM_COLL_API ccomm_status_t ccomm_moe_synchronize(ccomm_moe_t *moe);

/** Forgets the errors so far, except a missing rank and a half out of turn. */
CCOMM_COLL_API ccomm_status_t ccomm_moe_clear_error(ccomm_moe_t *moe);

/**
 * Sets a byte for each rank: 1 if it is lost, was too late or has called out of turn, and this rank
 * has not excluded it. While any is missing, every dispatch fails.
 */
CCOMM_COLL_API ccomm_status_t ccomm_moe_missing(ccomm_moe_t *moe, uint8_t *mask);

/**
 * Goes on for good without the ranks whose bytes are not 0. They are sent nothing, nothing waits
 * for them, and their experts count as -1. It first waits for this rank's queued calls and replays,
 * and applies to existing graphs too. No other rank takes part.
 */
CCOMM_COLL_API ccomm_status_t ccomm_moe_exclude(ccomm_moe_t *moe, const uint8_t *mask);

/**
 * Waits for this rank's queued calls and replays, but for no call of a peer. A transfer that a
 * frozen peer holds up delays it as it does ccomm_memory_close(). The object's graphs must not be
 * replayed afterwards, nor once the communicator is destroyed.
 */
CCOMM_COLL_API ccomm_status_t ccomm_moe_destroy(ccomm_moe_t *moe);

CCOMM_END_DECLS

#endif
