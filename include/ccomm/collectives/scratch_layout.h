/*
 * The formats that a program's inlined kernels share with the library and its kernels, in scratch
 * and elsewhere. Any change here needs a new CCOMM_COLL_LAYOUT_VERSION.
 */
#ifndef CCOMM_COLLECTIVES_SCRATCH_LAYOUT_H
#define CCOMM_COLLECTIVES_SCRATCH_LAYOUT_H

#include <ccomm/collectives/arch.h>

#define CCOLL_ALIGNMENT 128u
#define CCOLL_WORD_BYTES 8u

/*
 * Each block has a state of one cache line. It lies in device memory, and not in a kernel's
 * arguments, so that a graph's replay sees its current value.
 *
 * The high half of word 0 is the object's serial number. The low half holds, from the bottom up: a
 * bit for each scope, which selects the slot of its next round; the flags below; and the epoch,
 * which counts rounds of packets. The indexes of the other words follow.
 */
#define CCOLL_STATE_WORDS 16u
#define CCOLL_STATE_CALLS 1u /* The number of calls that the block has finished or skipped. */
/* The context's count of failures when the block last found that none of them concerned it. */
#define CCOLL_STATE_FAILURES 2u
#define CCOLL_STATE_DEFERRED 4u /* The signature of the call that set CCOLL_DEFERRED. */
#define CCOLL_STATE_LAUNCHES 6u /* Only in the states of the blocks that send and receive. */

/*
 * Only in block 0's state: the status of the object's failure, and whether that has been announced.
 */
#define CCOLL_STATE_FAILURE 8u
#define CCOLL_STATE_ANNOUNCED 9u

#define CCOLL_ODD_CALL 8u /* Selects which of its two places the next signature is written to. */
/* A kernel is using the block's state. A second one that finds this set reports an overlap. */
#define CCOLL_BUSY 16u
/* The latest call did not wait for the ranks that it needed no data from. The next one must. */
#define CCOLL_DEFERRED 32u
/* Flips with each offer of buffers for zero-copy. Odd calls use the next bit in its place. */
#define CCOLL_ODD_OFFER 64u
/* Shifted left by a scope's id: the current call has compared that scope's signatures. */
#define CCOLL_VERIFIED 256u
#define CCOLL_EPOCH_SHIFT 16

/*
 * Signatures and control words are written to the mailboxes of a peer's channels, and not to its
 * scratch, because they may be written after the peer has finished and closed its scratch.
 *
 * The mailbox of a block's channel holds two signatures. The last channel belongs to no block, and
 * its mailbox holds these control words: the status of the sender's failure, and the numbers of its
 * next call, send and receive. The sender writes such a number whenever it has skipped one.
 */
#define CCOLL_CONTROL_FAILURE 0u
#define CCOLL_CONTROL_NEXT_CALL 1u
#define CCOLL_CONTROL_NEXT_SEND 2u
#define CCOLL_CONTROL_NEXT_RECEIVE 3u
#define CCOLL_SIGNATURE_WORDS 2u

/*
 * A context's failure table lies in pinned memory, and failure.h explains its use. Each object has
 * an entry with these words:
 * - 0: the status of the object's failure.
 * - 1: the generation that began when the program saw that failure, or 0 until then.
 * - 2: the generation that the object's replays and plans count as having.
 *
 * Entry 0 belongs to no object. Its word 0 is set when a destroyed object's graph is replayed, and
 * its word 1 is the number of entries that have ever been used.
 */
#define CCOLL_FAILURE_ENTRY_WORDS 4u
#define CCOLL_FAILURE_REPLAY_GENERATION 2u
/* Added to a status that was caused by another object's failure. */
#define CCOLL_FAILURE_IS_CONSEQUENCE 256u

/*
 * Packets' flags restart after this many rounds. That costs little, and it makes sure that ordinary
 * runs exercise the code that restarts them.
 */
#define CCOLL_LAST_EPOCH 4096u

/*
 * A buffer of packets is cut into runs of this many, which belong to the ranks in turn. So a warp
 * accesses whole cache lines, and a thread finds all ranks' packets at constant distances.
 */
#define CCOLL_RUN_PACKETS 32u
#define CCOLL_RUN_WORDS (2 * CCOLL_RUN_PACKETS)

/* dense_protocol.h explains dense packets. */
#define CCOLL_DENSE_WORDS 8u
#define CCOLL_DENSE_BYTES 64u
#define CCOLL_DENSE_FLAG ((uint64_t)1 << 63)

/*
 * A tile interleaves eight dense packets in pieces of 16 bytes, so that eight neighbouring threads
 * together access a whole cache line, which is one row of the tile.
 */
#define CCOLL_TILE_PACKETS 8u
#define CCOLL_TILE_BYTES 512u
#define CCOLL_TILE_ROW_BYTES 128u

/* The packets' trailers lie after all the data of a slot. */
#define CCOLL_TRAILER_BYTES 2u
#define CCOLL_TRAILER_SHIFT 48

/* In an all-to-all-v, each slot starts with a header. */
#define CCOLL_HEADER_BYTES 128u

typedef struct CCOLL_ALIASES ccoll_header {
    uint32_t rows;
    uint32_t most_rows;
} ccoll_header_t;

/*
 * The indexes of registered regions. The first CCOMM_COLL_MAX_REGIONS are collective: all ranks
 * have registered a region at that index together. A rank fills each of the others alone, and its
 * peers map that region for as long as the rank wants.
 */
#define CCOLL_LOCAL_REGIONS 191u
#define CCOLL_NO_REGION (CCOMM_COLL_MAX_REGIONS + CCOLL_LOCAL_REGIONS) /* It is never filled. */
#define CCOLL_REGIONS (CCOLL_NO_REGION + 1)

/*
 * The table of registered regions is an array of words:
 * - a mask of the collective indexes at which this rank maps every rank's region;
 * - the serial number of this rank's region at each index, which for a local one is 0 unless every
 *   peer maps it;
 * - this rank's address of each region, by index and rank.
 */
#define CCOLL_REGION_SERIALS 1u
#define CCOLL_REGION_ADDRESSES (CCOLL_REGION_SERIALS + CCOLL_REGIONS)

/*
 * For zero-copy, each block has a line of words for each rank, which that rank writes. It starts
 * with two offers, between which calls alternate as they do between signatures. An offer has the
 * places of the input and the output, and the two halves of the mask of usable regions. A place is
 * CCOLL_PLACE_VALID, a region's index, and an offset; or 0 for a buffer that peers need and cannot
 * reach.
 */
#define CCOLL_OFFER_LINE_WORDS 16u
#define CCOLL_OFFER_WORDS 4u
#define CCOLL_OFFER_DONE 8u /* The latest call in which the rank is done with these buffers. */
/* Only in a rank's line for itself: a peer that has failed, above its status. Any peer sets it. */
#define CCOLL_OFFER_WITHDRAWN 9u
#define CCOLL_OFFER_SHARED 10u /* Also only there: five words that the block keeps for itself. */
#define CCOLL_PLACE_REGION_SHIFT 48
#define CCOLL_PLACE_VALID ((uint64_t)1 << 56)
/* The place of a buffer that no peer accesses. */
#define CCOLL_PLACE_UNUSED \
    (CCOLL_PLACE_VALID | (uint64_t)CCOLL_NO_REGION << CCOLL_PLACE_REGION_SHIFT)

/*
 * Two bits of a signature's first word are not compared. One says that an offer comes with it. The
 * other is the sender's CCOLL_ODD_OFFER, which each word of that offer repeats, so that the
 * offer that it replaces cannot pass for it.
 */
#define CCOLL_SIGNATURE_OFFERS ((uint64_t)1 << 31)
#define CCOLL_OFFER_PARITY ((uint64_t)1 << 63)

#endif
