/* The suite's fixture: one end of some channels, a region at each end, and lists of pages. */
#ifndef TESTS_HOST_OPS_ENDS_H
#define TESTS_HOST_OPS_ENDS_H

#include "support/launch.h"

#define MILLISECONDS(count) ((count) * (uint64_t)1000000)

/* A region has three zones: what is sent, where the peer's puts land, and where gets land. */
enum {
    ZONE_BYTES = 512 << 10,
    SOURCE = 0,
    INBOX = ZONE_BYTES,
    FETCHED = 2 * ZONE_BYTES,
    REGION_BYTES = 3 * ZONE_BYTES,
    MAX_PAGES = 2500,
    CHANNELS = 40,
};

extern const rank_test_t transfer_tests[], refusal_tests[], ending_tests[], stream_tests[];

typedef struct end {
    rank_t *rank;
    ccomm_channel_set_t *set;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    void *stream; /* Null on the CPU. */
} end_t;

/* Opens CHANNELS of the run's kind. Skips the test if that kind cannot reach the peer. */
end_t end_open(rank_t *rank, int ring_depth);

/* Waits for the stream. */
void end_sync(const end_t *end);

/* Fills the source zone with bytes that depend on the rank and the round, and clears the others. */
void end_fill(const end_t *end, unsigned round);

typedef struct page_list {
    size_t count;
    uint64_t zone; /* Where the pages land. */
    ccomm_page_t pages[MAX_PAGES];
} page_list_t;

/* Pages of random sizes and alignments that do not overlap. INBOX makes a put's, FETCHED a get's.
 */
void list_scatter(page_list_t *list, size_t count, uint64_t zone, uint64_t seed);

/* The list's zone holds the peer's source of that round in those pages, and zeros around them. */
void check_landed(const end_t *end, const page_list_t *list, unsigned round);

uint64_t end_word(const end_t *end, uint64_t offset);

/* Issues an immediate operation, and gives its result: FINISH(ccomm_host_signal, set, 0). */
#define FINISH(function, ...) finish(function(__VA_ARGS__, finish_ticket()))
ccomm_ticket_t *finish_ticket(void);
ccomm_status_t finish(ccomm_status_t issued);

#endif
