/* A kernel whose headers are newer than the library, with handles that other code has fetched. */
#include "misuse/fixture.h"

static void every_call_from_newer_headers_is_refused_and_recorded(rank_t *rank)
{
    ccomm_memory_t *mine = region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    for (call_t call = CALL_SIGNAL; call <= CALL_PUT_TO_MIRROR; call++) {
        check_note("call %d", call);
        ranks_connect(rank);
        /* A look-up gives no status. */
        bool stores = call >= CALL_STORE_IN_PEER && call <= CALL_STORE_IN_MOVED_REF;
        run_call(rank, &newer_call_kernel,
                 (call_args_t){objects_open(rank, mine).handles, call,
                               stores ? CCOMM_OK : CCOMM_ERR_MISMATCH, .bytes = 16});
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_MISMATCH,
                    "layout version*compile the kernel with this library's headers");
        check_zeros(mine, 0, REGION_BYTES);
    }
}

const rank_test_t version_tests[] = {
    {RANK_TEST(every_call_from_newer_headers_is_refused_and_recorded), .ranks = 1,
     .kinds = BOTH_KINDS, .flags = RANKS_NO_COMM | RANKS_ONLY_THREADS},
    {0},
};
