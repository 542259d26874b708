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
 * A lane's state is one word in device memory, so that graphs replay. Its low bits say which slot
 * each scope uses next, and the highest ones count rounds of packets.
 */
#define CCOLL_STATE_WORDS 16u
#define CCOLL_BUSY 16u
#define CCOLL_FAILURE_SHIFT 8
#define CCOLL_EPOCH_SHIFT 16

/* Packets' flags start again this often, which costs little and keeps that path in daily use. */
#define CCOLL_LAST_EPOCH 4096u

/* cells.h says how cells work. */
#define CCOLL_CELL_WORDS 8u
#define CCOLL_CELL_BYTES 64u
#define CCOLL_CELL_FLAG ((uint64_t)1 << 63)

/* A tile interleaves eight cells by vectors, so that neighbouring threads fill whole lines. */
#define CCOLL_TILE_CELLS 8u
#define CCOLL_TILE_BYTES 512u
#define CCOLL_TILE_ROW_BYTES 128u

/* The tails lie after all the data of a slot. */
#define CCOLL_TAIL_BYTES 2u
#define CCOLL_TAIL_SHIFT 48

/* It starts each round of an all-to-all-v. */
#define CCOLL_HEADER_BYTES 128u

typedef struct CCOLL_ALIASES ccoll_header {
    uint32_t rows;
    uint32_t most_rows;
} ccoll_header_t;

/* The first round of a zero-copy call. */
typedef struct CCOLL_ALIASES ccoll_notice_s {
    uint64_t region;
    uint64_t offset;
    uint64_t usable; /* The regions in which the sender reaches every rank. */
} ccoll_notice_t;

/*
 * The table of regions is words: a mask of the usable ones, the serial number of each, and then
 * their addresses by region and rank.
 */
#define CCOLL_REGION_SERIALS 1u
#define CCOLL_REGION_ADDRESSES (CCOLL_REGION_SERIALS + CCOMM_COLL_MAX_REGIONS)

#endif
