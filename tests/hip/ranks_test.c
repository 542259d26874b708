/* Ranks on the fake runtime's GPUs. CPU threads stand in for their kernels. */
#include <ccomm/collectives.h>

#include "core/wire.h"
#include "hip/fake_hip.h"
#include "hip/lockstep.h"

static void start_on(rank_t *rank, ccomm_device_kind_t kind)
{
    ccomm_context_config_t config = {sizeof config, kind, .device_index = rank->index};
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
}

static void two_gpus_exchange_by_memory_and_by_dma(rank_t *rank)
{
    start_on(rank, CCOMM_DEVICE_HIP);
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    check_ok(ccomm_comm_rank_info(rank->comm, rank->peer, &info));
    check(info.device_kind == CCOMM_DEVICE_HIP && info.ranks_on_device == 1);
    wire_t wire = wire_open(rank, rank->peer);
    check_equal(channel_info(wire.set).link,
                rank->kind == CCOMM_CHANNEL_PORT ? CCOMM_LINK_DMA : CCOMM_LINK_AUTO);
    wires_check(rank, &wire, 1);

    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    ranks_meet(rank);
    check_equal(fake_hip()->gpus->live_objects, 0);
}

static void check_ports_go_by_tcp(rank_t *rank, const char *cause)
{
    start_on(rank, CCOMM_DEVICE_HIP);
    ccomm_channel_set_t *set;
    ccomm_setup_t *setup = begin_batch(rank, 1);
    check_ok(ccomm_setup_memory_channels(setup, rank->peer, 1, &set));
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_UNSUPPORTED, cause);
    wire_t wire = wire_open(rank, rank->peer);
    check_equal(channel_info(wire.set).link, CCOMM_LINK_TCP);
    wires_check(rank, &wire, 1);
}

static void gpus_without_peer_access_fall_back(rank_t *rank)
{
    check_ports_go_by_tcp(rank, "no peer access");
}

static void gpus_whose_writes_vanish_fall_back(rank_t *rank)
{
    check_ports_go_by_tcp(rank, "test write vanished");
}

static void the_host_issues_operations_only_if_their_kernels_were_built(rank_t *rank)
{
    start_on(rank, CCOMM_DEVICE_HIP);
    wire_t wire = wire_open(rank, 0);
    if (HAVE_KERNELS) {
        check_ok(ccomm_stream_signal(wire.set, 0, NULL));
        check_equal(fake_hip()->gpus->launches, 1);
    } else {
        check_fails(ccomm_stream_signal(wire.set, 0, NULL), CCOMM_ERR_UNSUPPORTED,
                    "CCOMM_HIP_ARCHITECTURES");
    }
}

static void every_rank_refuses_collectives_if_one_is_on_an_amd_gpu(rank_t *rank)
{
    start_on(rank, rank->index == 1 ? CCOMM_DEVICE_HIP : CCOMM_DEVICE_CPU);
    ccomm_coll_t *coll;
    check_fails(ccomm_coll_create(rank->comm, NULL, &coll), CCOMM_ERR_UNSUPPORTED,
                "no kernels for AMD GPUs, and rank 1 is on one");
}

#define FRESH .flags = (RANKS_NO_CONTEXT | RANKS_FRESH)
#define PORT .kinds = CCOMM_CHANNEL_PORT

static const rank_test_t tests[] = {
    {RANK_TEST(two_gpus_exchange_by_memory_and_by_dma), FRESH, .kinds = BOTH_KINDS},
    {RANK_TEST(gpus_without_peer_access_fall_back), FRESH, PORT,
     .environment = "FAKE_CUDA_NO_PEER_ACCESS=1"},
    {RANK_TEST(gpus_whose_writes_vanish_fall_back), FRESH, PORT,
     .environment = "FAKE_CUDA_LOSE_PEER_WRITES=1"},
    {RANK_TEST(the_host_issues_operations_only_if_their_kernels_were_built), FRESH, .ranks = 1},
    {RANK_TEST(every_rank_refuses_collectives_if_one_is_on_an_amd_gpu), FRESH},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, lockstep_tests, NULL});
}
