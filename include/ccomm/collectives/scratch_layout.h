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

/* What each rank tells the others in the first round of a zero-copy call: where its output lies. */
typedef struct CCOLL_ALIASES ccoll_output_info_s {
    uint64_t region;
    uint64_t offset;
    uint64_t usable; /* A mask of the regions that the sender has mapped from every rank. */
} ccoll_output_info_t;

/*
 * The table of registered regions is an array of words: a mask of the usable regions, the serial
 * number of each region, and then their addresses, by region and rank.
 */
#define CCOLL_REGION_SERIALS 1u
#define CCOLL_REGION_ADDRESSES (CCOLL_REGION_SERIALS + CCOMM_COLL_MAX_REGIONS)

#endif
