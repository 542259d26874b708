/*
 * What lies in scratch, where a program's kernels meet the library's. Any change needs a new
 * CCOMM_COLL_LAYOUT_VERSION.
 */
#ifndef CCOMM_COLLECTIVES_SCRATCH_LAYOUT_H
#define CCOMM_COLLECTIVES_SCRATCH_LAYOUT_H

#include <ccomm/collectives/arch.h>

#define CCOLL_ALIGNMENT 128u
#define CCOLL_WORD_BYTES 8u

/*
 * A lane's state is a cache line in device memory, so that graphs replay. The high half of its
 * first word is the object's serial number. The low half has a bit for each scope, which says what
 * slot that uses next, then the flags below, and at the top a count of rounds of packets.
 */
#define CCOLL_STATE_WORDS 16u
#define CCOLL_STATE_CALLS 1u    /* The calls that the lane has finished or skipped. */
#define CCOLL_STATE_FAILURES 2u /* The context's count of failures, when last found harmless. */
#define CCOLL_STATE_DEFERRED 4u /* The signature of the call that set CCOLL_DEFERRED. */
#define CCOLL_STATE_LAUNCHES 6u /* Only in the states of the blocks that send and receive. */

/* Only in the first lane's state: the object's failure, and whether the peers have been told. */
#define CCOLL_STATE_FAILURE 8u
#define CCOLL_STATE_ANNOUNCED 9u

#define CCOLL_ODD_CALL 8u /* Which of its two places the next signature takes. */
#define CCOLL_BUSY 16u
#define CCOLL_DEFERRED 32u  /* The latest call did not wait for the ranks that it did not need. */
#define CCOLL_VERIFIED 256u /* Shifted by a scope, whose signatures this call has compared. */
#define CCOLL_EPOCH_SHIFT 16

/*
 * A rank writes control words to a peer's mailboxes, which it may do after the peer has finished
 * and closed its scratch. A lane's mailbox has two signatures. That of the last channel, which is
 * no lane's, has the status of the rank's failure, and the number of its next call, send and
 * receive whenever it has skipped one.
 */
#define CCOLL_CONTROL_FAILURE 0u
#define CCOLL_CONTROL_NEXT_CALL 1u
#define CCOLL_CONTROL_NEXT_SEND 2u
#define CCOLL_CONTROL_NEXT_RECEIVE 3u
#define CCOLL_SIGNATURE_WORDS 2u

/*
 * A context's table of outcomes, in pinned memory, has an entry for each object: the status of its
 * failure; the first ticket that was given out after the program saw that, or 0; and the ticket
 * that its replays and plans have. Entry 0 has a flag for replays of destroyed objects, and the
 * number of entries that were ever used.
 */
#define CCOLL_FAILURE_ENTRY_WORDS 4u
#define CCOLL_FAILURE_REPLAY_GENERATION 2u
#define CCOLL_FAILURE_IS_CONSEQUENCE 256u /* Beside a status: it came from another's failure. */

/* Packets' flags start again this often, which costs little and keeps that path in daily use. */
#define CCOLL_LAST_EPOCH 4096u

/* cells.h says how cells work. */
#define CCOLL_DENSE_WORDS 8u
#define CCOLL_DENSE_BYTES 64u
#define CCOLL_DENSE_FLAG ((uint64_t)1 << 63)

/* A tile interleaves eight cells by vectors, so that neighbouring threads fill whole lines. */
#define CCOLL_TILE_PACKETS 8u
#define CCOLL_TILE_BYTES 512u
#define CCOLL_TILE_ROW_BYTES 128u

/* The tails lie after all the data of a slot. */
#define CCOLL_TRAILER_BYTES 2u
#define CCOLL_TRAILER_SHIFT 48

/* It starts each round of an all-to-all-v. */
#define CCOLL_HEADER_BYTES 128u

typedef struct CCOLL_ALIASES ccoll_header {
    uint32_t rows;
    uint32_t most_rows;
} ccoll_header_t;

/* The first round of a zero-copy call. */
typedef struct CCOLL_ALIASES ccoll_output_info_s {
    uint64_t region;
    uint64_t offset;
    uint64_t usable; /* The regions in which the sender reaches every rank. */
} ccoll_output_info_t;

/*
 * The table of regions is words: a mask of the usable ones, the serial number of each, and then
 * their addresses by region and rank.
 */
#define CCOLL_REGION_SERIALS 1u
#define CCOLL_REGION_ADDRESSES (CCOLL_REGION_SERIALS + CCOMM_COLL_MAX_REGIONS)

#endif
