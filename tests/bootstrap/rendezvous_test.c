/* The ways in which ranks meet, and what they hear when they cannot. */
#include <stdio.h>
#include <unistd.h>

#include "base/socket.h"
#include "bootstrap/framed_socket.h"
#include "bootstrap/ranks.h"
#include "bootstrap/root.h"
#include "bootstrap/state.h"

static ports_t reserve_port(void)
{
    ports_t ports;
    assert_true(ports_reserve(&ports, "127.0.0.1", 0, 1));
    return ports;
}

static void assert_group_works(rank_t *ranks, int size)
{
    for (int i = 0; i < size; i++) {
        assert_memory_equal(ranks[i].bootstrap->group.token, ranks[0].bootstrap->group.token,
                            CC_TOKEN_BYTES);
        for (int peer = 0; peer < size; peer++) {
            cc_address_t address = cc_bootstrap_address(ranks[i].bootstrap, peer);
            assert_true(cc_address_is_loopback(&address));
            assert_int_equal(cc_address_port(&address), 0);
            assert_int_equal(
                cc_bootstrap_peer_info(ranks[i].bootstrap, peer)[CC_PEER_INFO_BYTES - 1], peer + 1);
        }
    }
    ranks_run(ranks, size, gather_ranks);
}

static void start_all(rank_t *ranks, int count)
{
    for (int i = 0; i < count; i++)
        assert_ok(rank_start(&ranks[i]));
}

static void assert_all_fail(rank_t *ranks, int count, ccomm_status_t status, const char *mention)
{
    for (int i = 0; i < count; i++)
        assert_fails(rank_await(&ranks[i]), status, mention);
}

static void one_rank_needs_nothing(void **state)
{
    (void)state;
    for (int size = 0; size <= 1; size++) {
        rank_t rank;
        rank_init(&rank, 0, size);
        assert_ok(rank_meet(&rank));
        assert_int_equal(cc_bootstrap_size(rank.bootstrap), 1);
        assert_group_works(&rank, 1);
        rank_close(&rank);
    }
}

static void ranks_meet_by_id(void **state)
{
    (void)state;
    for (int size = 1; size <= 9; size++) {
        rank_t *ranks = ranks_open(size, 0, size % 2 ? PATIENT : CCOMM_NEVER);
        assert_group_works(ranks, size);
        ranks_close(ranks, size);
    }
}

static void meet_over_tcp(const char *address)
{
    rank_t *ranks = ranks_create(3, address);
    for (int i = 0; i < 3; i++)
        ranks[i].config.ranks_per_node = 1;
    ranks_meet(ranks, 3);
    assert_group_works(ranks, 3);
    ranks_close(ranks, 3);
}

static void ranks_meet_at_an_ipv4_address_and_at_the_setting(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    unsetenv("CCOMM_SOCKET_INTERFACE");
    meet_over_tcp(ports.address);
    setenv("CCOMM_ADDRESS", ports.address, 1);
    meet_over_tcp(NULL);
    ports_release(&ports);
}

static void ranks_meet_at_a_host_name(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    ports_t v6;
    char address[32];
    /* The name may stand for both families. */
    ports_reserve(&v6, "::1", ports.first, 1);
    snprintf(address, sizeof address, " localhost:%u ", ports.first);
    meet_over_tcp(address);
    ports_release(&v6);
    ports_release(&ports);
}

static void ranks_meet_at_an_ipv6_address(void **state)
{
    (void)state;
    ports_t ports;
    if (!ports_reserve(&ports, "::1", 0, 1)) {
        print_message("skipped: this host has no IPv6 loopback\n");
        skip();
    }
    unsetenv("CCOMM_SOCKET_INTERFACE");
    meet_over_tcp(ports.address);
    ports_release(&ports);
}

typedef struct exchange {
    pthread_barrier_t barrier;
    unsigned char slots[4 * sizeof(ccomm_id_t)];
    atomic_int calls;
} exchange_t;

static exchange_t exchange;

static int gather_in_memory(void *data, const void *mine, void *all, size_t bytes)
{
    const rank_t *rank = data;
    atomic_fetch_add(&exchange.calls, 1);
    memcpy(exchange.slots + (size_t)rank->config.rank * bytes, mine, bytes);
    pthread_barrier_wait(&exchange.barrier);
    memcpy(all, exchange.slots, (size_t)rank->config.size * bytes);
    return 0;
}

static rank_t *create_gathering_ranks(int size)
{
    rank_t *ranks = ranks_create(size, NULL);
    pthread_barrier_init(&exchange.barrier, NULL, (unsigned)size);
    atomic_store(&exchange.calls, 0);
    for (int i = 0; i < size; i++) {
        ranks[i].config.all_gather = gather_in_memory;
        ranks[i].config.all_gather_data = &ranks[i];
    }
    return ranks;
}

static void ranks_meet_through_one_call_of_the_users_all_gather(void **state)
{
    (void)state;
    for (int size = 1; size <= 4; size += 3) {
        rank_t *ranks = create_gathering_ranks(size);
        ranks_run(ranks, size, rank_meet);
        assert_int_equal(atomic_load(&exchange.calls), size);
        assert_group_works(ranks, size);
        ranks_close(ranks, size);
        pthread_barrier_destroy(&exchange.barrier);
    }
}

static int refuse_to_gather(void *data, const void *mine, void *all, size_t bytes)
{
    (void)data, (void)mine, (void)all, (void)bytes;
    return 17;
}

static void a_failure_around_the_users_all_gather_reaches_every_rank(void **state)
{
    (void)state;
    rank_t *ranks = create_gathering_ranks(2);
    snprintf(ranks[0].settings.socket_interface, CC_SETTING_TEXT_BYTES, "absent7");
    rank_spawn(&ranks[0], rank_meet);
    assert_fails(rank_meet(&ranks[1]), CCOMM_ERR_PEER_LOST, "no address from rank 0");
    assert_fails(rank_join(&ranks[0]), CCOMM_ERR_INVALID, "CCOMM_SOCKET_INTERFACE");
    pthread_barrier_destroy(&exchange.barrier);

    rank_init(&ranks[0], 0, 2);
    ranks[0].config.all_gather = refuse_to_gather;
    assert_fails(rank_start(&ranks[0]), CCOMM_ERR_SYSTEM, "returned 17");
    ranks_close(ranks, 2);
}

static void ranks_per_node_makes_pretend_nodes(void **state)
{
    (void)state;
    for (int per_node = 0; per_node <= 3; per_node++) {
        rank_t *ranks = ranks_open(5, per_node, PATIENT);
        for (int i = 0; i < 5; i++)
            for (int peer = 0; peer < 5; peer++)
                assert_int_equal(cc_bootstrap_node(ranks[i].bootstrap, peer),
                                 per_node ? peer / per_node : 0);
        assert_group_works(ranks, 5);
        ranks_close(ranks, 5);
    }
}

static void a_bad_config_is_refused_at_once(void **state)
{
    (void)state;
    ccomm_id_t id = {{1}};
    const struct {
        ccomm_comm_config_t config;
        ccomm_status_t status;
        const char *mention;
    } cases[] = {
        {{.rank = 2, .size = 2}, CCOMM_ERR_RANGE, "rank is 2"},
        {{.rank = -1, .size = 2}, CCOMM_ERR_RANGE, "rank is -1"},
        {{.size = -3}, CCOMM_ERR_INVALID, "size is -3"},
        {{.size = CCOMM_MAX_RANKS + 1}, CCOMM_ERR_LIMIT, "65536"},
        {{.size = 2}, CCOMM_ERR_INVALID, "nowhere to meet"},
        {{.size = 1, .ranks_per_node = -1}, CCOMM_ERR_INVALID, "ranks_per_node"},
        {{.size = 2, .id = &id}, CCOMM_ERR_INVALID, "ccomm_id_create"},
        {{.size = 2, .id = &id, .address = "x"}, CCOMM_ERR_INVALID, "more than one"},
        {{.size = 2, .address = "localhost"}, CCOMM_ERR_INVALID, "host:port"},
        {{.address = "localhost"}, CCOMM_ERR_INVALID, "no launcher"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rank_t rank;
        rank_init(&rank, 0, 1);
        rank.config = cases[i].config;
        assert_fails(rank_start(&rank), cases[i].status, cases[i].mention);
    }
    assert_fails(ccomm_id_create(NULL), CCOMM_ERR_INVALID, "null");
    assert_fails(ccomm_id_discard(NULL), CCOMM_ERR_INVALID, "null");
    assert_fails(ccomm_id_discard(&id), CCOMM_ERR_INVALID, "damaged");
}

static void missing_ranks_are_named_to_all_that_came(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    rank_t *ranks = ranks_create(5, ports.address);
    ranks[2].config.setup_timeout_ns = IMPATIENT;
    start_all(ranks, 3);
    assert_int_equal(cc_bootstrap_test(ranks[0].bootstrap), CCOMM_PENDING);
    assert_fails(cc_bootstrap_barrier(ranks[0].bootstrap), CCOMM_ERR_INVALID, "not met");
    assert_all_fail(ranks, 3, CCOMM_ERR_TIMEOUT, "ranks 3, 4 of 5 did not join within 600 ms");
    ranks_close(ranks, 5);
    ports_release(&ports);
}

static void a_missing_rank_0_is_named(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    rank_t *ranks = ranks_create(2, ports.address);
    ranks[1].config.setup_timeout_ns = 100 * CC_MILLISECOND;
    assert_fails(rank_meet(&ranks[1]), CCOMM_ERR_TIMEOUT, "for rank 0 at 127.0.0.1:");
    ranks_close(ranks, 2);
    ports_release(&ports);
}

static void disagreements_are_named_to_all(void **state)
{
    (void)state;
    const struct {
        int rank, size, ranks_per_node;
        const char *mention;
    } cases[] = {
        {1, 3, 0, "rank 1 joined twice"},
        {2, 4, 0, "rank 2 gave size 4"},
        {2, 3, 2, "rank 2 gave"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ccomm_id_t id;
        assert_ok(ccomm_id_create(&id));
        rank_t *ranks = ranks_create(3, NULL);
        ranks[2].config.rank = cases[i].rank;
        ranks[2].config.size = cases[i].size;
        ranks[2].config.ranks_per_node = cases[i].ranks_per_node;
        for (int r = 0; r < 3; r++)
            ranks[r].config.id = &id;
        start_all(ranks, 3);
        assert_all_fail(ranks, 3, CCOMM_ERR_MISMATCH, cases[i].mention);
        ranks_close(ranks, 3);
    }
}

static int connect_to(const cc_address_t *address)
{
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, &address->any, cc_address_length(address)) != 0)
        fail_msg("cannot connect to %s", cc_address_text(address).text);
    return fd;
}

static cc_framed_socket_t *say_hello(const cc_rendezvous_address_t *root_address, uint32_t version)
{
    cc_framed_socket_t *sock = NULL;
    cc_hello_t hello = {.version = version, .rank = 1, .size = 2};
    assert_ok(cc_framed_socket_dial(root_address->addresses, root_address->key, &hello, &sock));
    while (!cc_list_empty(&sock->output))
        cc_framed_socket_flush(sock);
    return sock;
}

static void another_protocol_version_is_named(void **state)
{
    (void)state;
    ccomm_id_t id;
    cc_rendezvous_address_t root_address;
    assert_ok(ccomm_id_create(&id));
    assert_ok(cc_id_parse(&id, &root_address));
    cc_framed_socket_t *stranger = say_hello(&root_address, CC_PROTOCOL_VERSION + 1);
    rank_t rank;
    rank_init(&rank, 0, 2);
    rank.config.id = &id;
    char mention[64];
    snprintf(mention, sizeof mention, "rank 1 speaks protocol version %d", CC_PROTOCOL_VERSION + 1);
    assert_fails(rank_meet(&rank), CCOMM_ERR_MISMATCH, mention);
    rank_close(&rank);
    cc_framed_socket_close(&stranger);
}

static void strangers_at_the_root_delay_nothing(void **state)
{
    (void)state;
    ccomm_id_t id;
    cc_rendezvous_address_t root_address;
    assert_ok(ccomm_id_create(&id));
    assert_ok(cc_id_parse(&id, &root_address));

    unsigned char header[CC_HEADER_BYTES];
    cc_header_encode(&(cc_header_t){.type = CC_FRAME_HELLO, .bytes = CC_HELLO_BYTES}, header);
    const struct iovec openings[] = {
        {header, 0}, {header, 5}, {header, sizeof header}, {"GET / HTTP/1.1\r\n\r\n", 18}};
    int clients[COUNT_OF(openings)];
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        clients[i] = connect_to(root_address.addresses);
        assert_int_equal(cc_socket_send(clients[i], &openings[i], 1, NULL, 0), openings[i].iov_len);
    }
    cc_framed_socket_t *never_joins = say_hello(&root_address, CC_PROTOCOL_VERSION);
    root_address.key[3] ^= 1;
    cc_framed_socket_t *wrong_job = say_hello(&root_address, CC_PROTOCOL_VERSION);

    uint64_t start = cc_now();
    rank_t *ranks = ranks_create(2, NULL);
    ranks[0].config.id = ranks[1].config.id = &id;
    ranks_meet(ranks, 2);
    assert_group_works(ranks, 2);
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        assert_true(cc_socket_receive(clients[i], header, 1) <= 0);
        close(clients[i]);
    }
    assert_true(cc_now() - start < PROMPTLY);
    cc_framed_socket_close(&never_joins);
    cc_framed_socket_close(&wrong_job);
    ranks_close(ranks, 2);
}

static void a_rank_with_another_token_is_kept_out(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    rank_t *ranks = ranks_create(2, ports.address);
    rank_t intruder = ranks[1];
    snprintf(intruder.settings.token, sizeof intruder.settings.token, "another job");
    assert_ok(rank_start(&ranks[0]));
    assert_fails(rank_meet(&intruder), CCOMM_ERR_MISMATCH, "CCOMM_TOKEN is set for only one");
    assert_ok(rank_meet(&ranks[1]));
    assert_ok(rank_await(&ranks[0]));
    rank_close(&intruder);
    ranks_close(ranks, 2);
    ports_release(&ports);
}

static void a_taken_port_is_named(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    assert_int_equal(listen(ports.fds[0], 1), 0);
    rank_t *ranks = ranks_create(2, ports.address);
    assert_fails(rank_meet(&ranks[0]), CCOMM_ERR_SYSTEM, "a second rank 0");
    ranks_close(ranks, 2);
    ports_release(&ports);
}

static void one_address_serves_groups_that_start_together(void **state)
{
    (void)state;
    ports_t ports = reserve_port();
    rank_t *groups[4];
    for (int g = 0; g < 4; g++)
        groups[g] = ranks_create(3, ports.address);
    for (int i = 2; i >= 0; i--)
        for (int g = 0; g < 4; g++)
            assert_ok(rank_start(&groups[g][i]));
    for (int g = 3; g >= 0; g--) {
        for (int i = 0; i < 3; i++)
            assert_ok(rank_await(&groups[g][i]));
        assert_group_works(groups[g], 3);
    }
    assert_memory_not_equal(groups[0]->bootstrap->group.token, groups[1]->bootstrap->group.token,
                            CC_TOKEN_BYTES);
    for (int g = 0; g < 4; g++)
        ranks_close(groups[g], 3);
    ports_release(&ports);
}

static void a_straggler_is_refused_and_can_then_join(void **state)
{
    (void)state;
    for (int late = 0; late < 2; late++) {
        ports_t ports = reserve_port();
        rank_t *ranks = ranks_create(2, ports.address);
        rank_t *punctual = &ranks[1 - late];
        punctual->config.setup_timeout_ns = 50 * CC_MILLISECOND;
        assert_fails(rank_meet(punctual), CCOMM_ERR_TIMEOUT, late ? "rank 1 of 2" : "for rank 0");
        rank_close(punctual);

        punctual->config.setup_timeout_ns = PATIENT;
        assert_ok(rank_start(punctual));
        assert_fails(rank_meet(&ranks[late]), CCOMM_ERR_MISMATCH,
                     late ? "rank 1 is late" : "rank 0 is late");
        rank_close(&ranks[late]);
        assert_ok(rank_meet(&ranks[late]));
        assert_ok(rank_await(punctual));
        assert_group_works(ranks, 2);
        ranks_close(ranks, 2);
        ports_release(&ports);
    }
}

static void a_used_or_discarded_id_is_refused(void **state)
{
    (void)state;
    for (int used = 0; used < 2; used++) {
        ccomm_id_t id;
        cc_rendezvous_address_t root_address;
        ports_t ports;
        rank_t rank;
        assert_ok(ccomm_id_create(&id));
        assert_ok(cc_id_parse(&id, &root_address));
        rank_init(&rank, 0, 1);
        rank.config.id = &id;
        assert_ok(used ? rank_meet(&rank) : ccomm_id_discard(&id));
        rank_close(&rank);

        /* Keeps other programs off the port, unless a closed connection still does. */
        ports_reserve(&ports, "127.0.0.1", cc_address_port(root_address.addresses), 1);
        assert_fails(rank_meet(&rank), CCOMM_ERR_PEER_LOST, "serves one communicator");
        assert_ok(ccomm_id_discard(&id));
        rank_close(&rank);
        ports_release(&ports);
    }
}

static void stopping_ends_a_rendezvous_for_all(void **state)
{
    (void)state;
    for (int quitter = 0; quitter < 2; quitter++) {
        ports_t ports = reserve_port();
        rank_t *ranks = ranks_create(3, ports.address);
        start_all(ranks, 2);
        /* Only the end of the rendezvous would show that a rank has joined, so give it time. */
        cc_sleep(IMPATIENT);
        cc_bootstrap_stop(ranks[quitter].bootstrap, CC_PEER_ABORTED);
        assert_fails(cc_bootstrap_test(ranks[quitter].bootstrap), CCOMM_ERR_ABORTED, "aborted");
        assert_fails(rank_await(&ranks[1 - quitter]), CCOMM_ERR_PEER_LOST,
                     quitter ? "rank 1 " : "rank 0 ");
        ranks_close(ranks, 3);
        ports_release(&ports);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(one_rank_needs_nothing),
        bootstrap_test(ranks_meet_by_id),
        bootstrap_test(ranks_meet_at_an_ipv4_address_and_at_the_setting),
        bootstrap_test(ranks_meet_at_a_host_name),
        bootstrap_test(ranks_meet_at_an_ipv6_address),
        bootstrap_test(ranks_meet_through_one_call_of_the_users_all_gather),
        bootstrap_test(a_failure_around_the_users_all_gather_reaches_every_rank),
        bootstrap_test(ranks_per_node_makes_pretend_nodes),
        bootstrap_test(a_bad_config_is_refused_at_once),
        bootstrap_test(missing_ranks_are_named_to_all_that_came),
        bootstrap_test(a_missing_rank_0_is_named),
        bootstrap_test(disagreements_are_named_to_all),
        bootstrap_test(another_protocol_version_is_named),
        bootstrap_test(strangers_at_the_root_delay_nothing),
        bootstrap_test(a_rank_with_another_token_is_kept_out),
        bootstrap_test(a_taken_port_is_named),
        bootstrap_test(one_address_serves_groups_that_start_together),
        bootstrap_test(a_straggler_is_refused_and_can_then_join),
        bootstrap_test(a_used_or_discarded_id_is_refused),
        bootstrap_test(stopping_ends_a_rendezvous_for_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
