/* What the NCCL_IB_ variables do to a fake libibverbs. Each rank is a node. */
#include <arpa/inet.h>
#include <string.h>

#include "nccl_api/suites.h"
#include "verbs/fake_verbs/fake_verbs.h"

/* Gives the number of queue pairs that the ranks had. */
static int run_a_sum(rank_t *rank)
{
    member_t m = member_join(rank);
    check_equal(member_sum(&m, m.comm, 1), 2);
    int pairs = fake_verbs()->live_pairs;
    member_close(&m);
    ranks_meet(rank);
    return pairs;
}

static void change(rank_t *rank, const char *name, const char *value)
{
    ranks_meet(rank);
    if (rank->index == 0)
        setenv(name, value, 1);
    ranks_meet(rank);
}

static void use_roce(rank_t *rank)
{
    static const char *const addresses[] = {"::ffff:192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1",
                                            "::ffff:198.51.100.129"};
    fake_nic_t *nic = &fake_verbs()->nics[rank->index];
    nic->port.link_layer = IBV_LINK_LAYER_ETHERNET;
    for (int i = 0; i < 4; i++) {
        check_equal(inet_pton(AF_INET6, addresses[i], nic->gids[i].gid.raw), 1);
        nic->gids[i].gid_type = i == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    }
}

static void the_variables_reach_the_queue_pairs(rank_t *rank)
{
    const fake_verbs_t *fake = fake_verbs();
    use_roce(rank);
    check(run_a_sum(rank) > 0);
    check_equal(fake->last_init.pkey_index, 2);
    check_equal(fake->last_route.ah_attr.grh.traffic_class, 106);
    check_equal(fake->last_route.ah_attr.sl, 3);
    check_equal(fake->last_sending.timeout, 22);
    check_equal(fake->last_sending.retry_cnt, 4);
}

static void the_variables_choose_the_gid(rank_t *rank)
{
    static const char *const settings[][2] = {{"NCCL_IB_ROCE_VERSION_NUM", "1"},
                                              {"NCCL_IB_ADDR_FAMILY", "AF_INET"},
                                              {"NCCL_IB_ADDR_FAMILY", "AF_INET6"},
                                              {"NCCL_IB_ADDR_RANGE", "198.51.100.128/25"}};
    use_roce(rank);
    for (int gid = 0; gid < 4; gid++) {
        change(rank, settings[gid][0], settings[gid][1]);
        run_a_sum(rank);
        check_equal(fake_verbs()->last_route.ah_attr.grh.sgid_index, gid);
        change(rank, settings[gid][0], "");
    }
    change(rank, "NCCL_IB_GID_INDEX", "2");
    run_a_sum(rank);
    check_equal(fake_verbs()->last_route.ah_attr.grh.sgid_index, 2);
}

static void infiniband_does_without_a_gid_index_that_it_lacks(rank_t *rank)
{
    check(run_a_sum(rank) > 0);
}

static void hca_chooses_the_nic_and_two_variables_turn_rdma_off(rank_t *rank)
{
    for (int nic = 0; nic < 2; nic++) {
        change(rank, "NCCL_IB_HCA", nic ? "^fake0" : "=fake0:1");
        check(run_a_sum(rank) > 0);
        check_equal(fake_verbs()->last_route.ah_attr.dlid, fake_verbs()->nics[nic].port.lid);
    }
    change(rank, "NCCL_NET", "Socket");
    check_equal(run_a_sum(rank), 0);
    change(rank, "NCCL_NET", "IB");
    change(rank, "NCCL_IB_DISABLE", "1");
    check_equal(run_a_sum(rank), 0);
    change(rank, "CCOMM_VERBS_DEVICE", "fake0");
    check(run_a_sum(rank) > 0);
}

/* On RoCE a signal otherwise follows its data at once, and could overtake it. */
static void adaptive_routing_holds_a_signal_until_its_data_has_landed(rank_t *rank)
{
    use_roce(rank);
    for (int is_adaptive = 1; is_adaptive >= 0; is_adaptive--) {
        change(rank, "NCCL_IB_ADAPTIVE_ROUTING", is_adaptive ? "1" : "0");
        member_t m = member_join(rank);
        fake_verbs()->eager_inlines = 0;
        ranks_meet(rank);
        check_nccl(
            ncclAllReduce(m.input, m.output, MEMBER_WORDS, ncclInt32, ncclSum, m.comm, NULL));
        ranks_meet(rank);
        check_equal(fake_verbs()->eager_inlines == 0, is_adaptive);
        member_close(&m);
    }
}

#define FAKE (RANKS_FRESH | RANKS_ONLY_THREADS)

static const rank_test_t tests[] = {
    NCCL_TEST(the_variables_reach_the_queue_pairs, FAKE,
              .environment = "NCCL_IB_PKEY=2 NCCL_IB_TC=106 NCCL_IB_SL=3 NCCL_IB_TIMEOUT=22 "
                             "NCCL_IB_RETRY_CNT=4"),
    NCCL_TEST(the_variables_choose_the_gid, FAKE),
    NCCL_TEST(infiniband_does_without_a_gid_index_that_it_lacks, FAKE,
              .environment = "NCCL_IB_GID_INDEX=3"),
    NCCL_TEST(hca_chooses_the_nic_and_two_variables_turn_rdma_off, FAKE),
    NCCL_TEST(adaptive_routing_holds_a_signal_until_its_data_has_landed, FAKE),
    {0},
};

int main(int argc, char **argv)
{
    hide_nccl_files();
    fake_verbs(); /* It aborts if the library is a real one. */
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
