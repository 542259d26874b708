/*
 * Changes to the table of regions while calls may be running, for both kinds of registration. Each
 * access is one word, which the core copies atomically.
 */
#include "coll.h"

#include <ccomm/collectives/scratch_layout.h>
#include <time.h>

ccomm_status_t cc_coll_write_region_table(const cc_coll_t *coll, size_t index, uint64_t word)
{
    return ccomm_memory_write(coll->scratch, coll->layout.regions + index * sizeof word, &word,
                              sizeof word);
}

ccomm_status_t cc_coll_read_state(const cc_coll_t *coll, size_t block, size_t index, uint64_t *word)
{
    size_t offset = coll->layout.states + (block * CCOLL_STATE_WORDS + index) * sizeof *word;
    return ccomm_memory_read(coll->scratch, offset, word, sizeof *word);
}

/*
 * A call may have found a region usable just before the table changed, and would then use imports
 * that are closed. That call's own deadline bounds the wait.
 */
ccomm_status_t cc_coll_await_running_calls(const cc_coll_t *coll)
{
    uint64_t first[CCOMM_COLL_MAX_BLOCKS] = {0};
    ccomm_status_t status = CCOMM_OK;
    for (size_t block = 0; block < coll->blocks && status == CCOMM_OK; block++)
        status = cc_coll_read_state(coll, block, 0, &first[block]);
    for (size_t block = 0; block < coll->blocks; block++) {
        uint64_t latest = first[block];
        while (status == CCOMM_OK && latest & CCOLL_BUSY && latest == first[block]) {
            nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
            status = cc_coll_read_state(coll, block, 0, &latest);
        }
    }
    return status;
}
