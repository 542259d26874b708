/* A mesh's look-ups of addresses outside a region, which lies between two other tensors. */
#include "misuse/fixture.h"

enum {
    POOL_BYTES = 3 * REGION_BYTES
};

static ccomm_memory_t *register_middle(const rank_t *rank, ccomm_memory_t *pool)
{
    ccomm_ref_t ref;
    ccomm_memory_t *middle;
    check_ok(ccomm_memory_ref(pool, &ref));
    check_ok(ccomm_memory_register(rank->context, (char *)ref.address + REGION_BYTES, REGION_BYTES,
                                   &middle));
    return middle;
}

static void a_store_outside_a_region_is_recorded_and_overwrites_nothing(rank_t *rank)
{
    static const struct {
        call_t call;
        uint32_t peer;
        int64_t offset;
        uint64_t bytes;
        const char *mention;
    } cases[] = {
        {CALL_STORE_IN_MIRROR, 1, REGION_BYTES + 8, 8, "offset 4104 from this rank's region"},
        {CALL_STORE_IN_MIRROR, 1, -8, CCOMM_SINK_BYTES, "offset -8 from this rank's region"},
        {CALL_STORE_IN_MIRROR, 0, 1 << 30, 8, "which has 4096 bytes"},
        {CALL_STORE_IN_MIRROR, 1, REGION_BYTES, 4, "very end of a region"},
        {CALL_STORE_IN_PEER, 1, REGION_BYTES + 1, 8, "offset 4097*rank 1's region has 4096"},
        {CALL_STORE_IN_PEER, 1, -1, 8, "offset -1 is out of range"},
        {CALL_STORE_IN_PEER, 1, REGION_BYTES, 1, "very end of a region"},
        {CALL_STORE_IN_PEER, 2, 0, 8, "no rank 2"},
    };
    ccomm_memory_t *pool = region_alloc(rank, POOL_BYTES, CCOMM_MEMORY_DEVICE);
    ccomm_memory_t *middle = register_middle(rank, pool);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_note("case %zu", i);
        ranks_connect(rank);
        objects_t objects = objects_open(rank, middle);
        if (rank->index == 0) {
            run_call(rank, &call_kernel,
                     (call_args_t){objects.handles, cases[i].call, CCOMM_OK, cases[i].peer,
                                   (uint64_t)cases[i].offset, cases[i].bytes});
            check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, cases[i].mention);
        }
        ranks_meet(rank);
        check_zeros(pool, 0, POOL_BYTES);
    }
}

static void a_store_through_a_ref_that_was_moved_too_far_overwrites_nothing(rank_t *rank)
{
    ccomm_memory_t *pool = region_alloc(rank, POOL_BYTES, CCOMM_MEMORY_DEVICE);
    objects_t objects = objects_open(rank, register_middle(rank, pool));
    /* One rank alone, since the ranks of a process share their module's sink. */
    if (rank->index == 0)
        run_call(rank, &call_kernel,
                 (call_args_t){objects.handles, CALL_STORE_IN_MOVED_REF, CCOMM_OK,
                               (uint32_t)rank->peer, REGION_BYTES + 4, CCOMM_SINK_BYTES});
    ranks_meet(rank);
    check_zeros(pool, 0, POOL_BYTES);
}

static void a_closed_mesh_has_empty_regions_while_its_channels_live_on(rank_t *rank)
{
    objects_t objects = objects_open(rank, region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE));
    ccomm_mesh_t *shared;
    check_ok(ccomm_mesh_share(objects.mesh, objects.mine, &shared));
    check_ok(ccomm_mesh_handle(shared, &objects.handles.peers));
    check_ok(ccomm_mesh_close(shared));
    ranks_meet(rank);
    call_args_t args = {objects.handles, CALL_PUT_TO_MIRROR, CCOMM_ERR_RANGE, (uint32_t)rank->peer,
                        .bytes = 8};
    run_call(rank, &call_kernel, args);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, "the mesh is closed");
}

static void an_empty_transfer_at_a_region_s_end_is_valid(rank_t *rank)
{
    objects_t objects = objects_open(rank, region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE));
    call_args_t args = {objects.handles, CALL_PUT_TO_MIRROR, CCOMM_OK, (uint32_t)rank->peer,
                        .offset = REGION_BYTES};
    run_call(rank, &call_kernel, args);
    check_ok(ccomm_comm_error(rank->comm, NULL));
    args.bytes = 1;
    args.status = CCOMM_ERR_RANGE;
    run_call(rank, &call_kernel, args);
}

const rank_test_t look_up_tests[] = {
    /* Only within a process can a part of host memory be mapped. */
    {RANK_TEST(a_store_outside_a_region_is_recorded_and_overwrites_nothing),
     .kinds = CCOMM_CHANNEL_MEMORY, .flags = RANKS_NO_COMM | RANKS_ONLY_THREADS},
    {RANK_TEST(a_store_through_a_ref_that_was_moved_too_far_overwrites_nothing),
     .kinds = CCOMM_CHANNEL_MEMORY, .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(a_closed_mesh_has_empty_regions_while_its_channels_live_on), .kinds = BOTH_KINDS},
    {RANK_TEST(an_empty_transfer_at_a_region_s_end_is_valid), .kinds = BOTH_KINDS},
    {0},
};
