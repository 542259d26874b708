/*
 * Ranks on two hosts, which are network namespaces of the test's own. The first host lists a
 * private NIC before the one that leads to the second, and resolves its own name to 127.0.1.1.
 */
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bootstrap/machines.h"

#define FIRST "192.0.2.1"
#define SECOND "192.0.2.2"
#define PRIVATE "198.51.100.1"
#define TOKEN_FILE "ccomm-token 1 000102030405060708090a0b0c0d0e0f"
#define TORCHRUN "MASTER_ADDR=first MASTER_PORT=29500 TORCHELASTIC_RUN_ID=job"

static int hosts[2];

/* What the first host's /etc/hosts says of its name. */
static const char *own_name = "127.0.1.1";

static int current_host(void)
{
    struct stat mine;
    struct stat first;
    return stat("/proc/thread-self/ns/net", &mine) != 0 || fstat(hosts[0], &first) != 0 ||
           mine.st_ino != first.st_ino;
}

/* The threads of one process cannot have an /etc/hosts each. own_name.sh uses real ones. */
int __real_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **list);
int __wrap_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **list);
int __wrap_getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                       struct addrinfo **list)
{
    if (strcmp(name, "first") != 0)
        return EAI_NONAME;
    return __real_getaddrinfo(current_host() == 0 ? own_name : FIRST, service, hints, list);
}

/* The second host sends to the private NIC's address through a gateway that drops everything. */
static int create_hosts(void **state)
{
    (void)state;
    hosts[1] = host_create();
    hosts[0] = host_create();
    shell("printf '%%s\\n' 'link add name private type veth peer name unused' "
          "'link add name one type veth peer name two netns /proc/%d/fd/%d' "
          "'address add " PRIVATE "/24 dev private' 'address add " FIRST "/24 dev one' "
          "'link set dev private up' 'link set dev unused up' 'link set dev one up' | ip -batch -",
          getpid(), hosts[1]);
    host_enter(hosts[1]);
    shell("printf '%%s\\n' 'address add " SECOND "/24 dev two' 'link set dev two up' "
          "'neighbour add 192.0.2.9 lladdr 02:00:00:00:00:09 dev two' "
          "'route add default via 192.0.2.9' | ip -batch -");
    host_enter(hosts[0]);
    shell(
        "timeout 10 sh -c 'until [ $(ip link | grep -c \"state UP\") = 3 ]; do sleep 0.02; done'");
    return 0;
}

/* Each test is another job, so that a failed rendezvous does not count against later ones. */
static int prepare_test(void **state)
{
    static int restarts;
    reset_environment(state);
    unsetenv("CCOMM_SOCKET_INTERFACE");
    set_number("TORCHELASTIC_RESTART_COUNT", ++restarts);
    own_name = "127.0.1.1";
    host_enter(hosts[0]);
    return 0;
}

static void start_on(int host, rank_t *rank)
{
    host_enter(hosts[host]);
    assert_ok(rank_start(rank));
}

/* Starts one of torchrun's two ranks on the host of that number. */
static void launch(rank_t *ranks, int number)
{
    set_variables(TORCHRUN " WORLD_SIZE=2");
    set_number("RANK", number);
    rank_init(&ranks[number], number, 0);
    start_on(number, &ranks[number]);
}

static void await_all(rank_t *ranks, int size)
{
    for (int i = 0; i < size; i++)
        assert_ok(rank_await(&ranks[i]));
}

static void finish(rank_t *ranks, int size)
{
    await_all(ranks, size);
    ranks_run(ranks, size, gather_ranks);
    ranks_close(ranks, size);
}

static void hosts_that_share_a_home_need_no_setting(void **state)
{
    (void)state;
    home_t home = home_create();
    rank_t *ranks = ranks_create(2, NULL);
    launch(ranks, 1);
    launch(ranks, 0);
    finish(ranks, 2);
    assert_int_equal(access(home.token_file, F_OK), 0);
    home_remove(&home);
}

static void hosts_that_share_no_secret_fail_at_once_and_the_root_waits_on(void **state)
{
    (void)state;
    const char *const causes[] = {"share no secret", "HOME is unset", "chmod 600",
                                  "set for only one"};
    home_t first = home_create();
    home_write(&first, TOKEN_FILE "\n");
    rank_t *ranks = ranks_create(2, "first:29600");
    start_on(0, &ranks[0]);
    for (size_t i = 0; i < COUNT_OF(causes); i++) {
        home_t second = home_create();
        if (i == 1)
            unsetenv("HOME");
        if (i == 2) {
            home_write(&second, TOKEN_FILE);
            assert_int_equal(chmod(second.token_file, 0644), 0);
        }
        rank_t other = ranks[1];
        if (i == 3)
            snprintf(other.settings.token, sizeof other.settings.token, "a token");
        start_on(1, &other);
        assert_fails(rank_await(&other), CCOMM_ERR_MISMATCH, causes[i]);
        assert_fails(rank_await(&other), CCOMM_ERR_MISMATCH, "same CCOMM_TOKEN");
        rank_close(&other);
        home_remove(&second);
    }
    home_t copy = home_create();
    home_write(&copy, TOKEN_FILE "\r\n");
    start_on(1, &ranks[1]);
    finish(ranks, 2);
    home_remove(&copy);
    home_remove(&first);
}

static void under_a_launcher_a_rank_hears_what_is_wrong_with_the_roots_file(void **state)
{
    (void)state;
    rank_t *ranks = ranks_create(2, NULL);
    home_t first = home_create();
    home_write(&first, TOKEN_FILE);
    assert_int_equal(chmod(first.token_file, 0644), 0);
    launch(ranks, 0);
    home_t second = home_create();
    home_write(&second, TOKEN_FILE);
    launch(ranks, 1);
    assert_fails(rank_await(&ranks[1]), CCOMM_ERR_MISMATCH, first.token_file);
    assert_fails(rank_await(&ranks[1]), CCOMM_ERR_MISMATCH, "same CCOMM_TOKEN");
    ranks_close(ranks, 2);
    home_remove(&first);
    home_remove(&second);
}

static void ranks_pass_over_another_users_root_on_the_first_host(void **state)
{
    (void)state;
    require_users();
    home_t strangers = home_create();
    rank_t stranger;
    set_variables(TORCHRUN " WORLD_SIZE=3 RANK=0");
    rank_init(&stranger, 0, 0);
    become(STRANGER);
    ccomm_status_t status = rank_start(&stranger);
    become(0);
    assert_ok(status);

    home_t home = home_create();
    rank_t *ranks = ranks_create(2, NULL);
    launch(ranks, 1);
    /* This is longer than a refusal in a range of ports takes to count. */
    cc_sleep(1400 * CC_MILLISECOND);
    launch(ranks, 0);
    finish(ranks, 2);
    assert_int_equal(cc_bootstrap_test(stranger.bootstrap), CCOMM_PENDING);
    rank_close(&stranger);
    home_remove(&home);
    home_remove(&strangers);
}

/* Ranks 0 and 1 are on the first host, and rank 2 is on the second. */
static void assert_addresses(const rank_t *ranks, int size, const char *first)
{
    for (int i = 0; i < size; i++) {
        for (int peer = 0; peer < size; peer++) {
            cc_address_t address = cc_bootstrap_address(ranks[i].bootstrap, peer);
            assert_string_equal(cc_address_text(&address).text, peer < 2 ? first : SECOND);
        }
    }
}

/* It closes the ranks, after a split and a shrink that keep them all. */
static void assert_reachable(rank_t *ranks)
{
    await_all(ranks, 3);
    assert_addresses(ranks, 3, FIRST);
    for (int is_split = 0; is_split < 2; is_split++) {
        rank_t *children = ranks_create(3, NULL);
        for (int i = 0; i < 3; i++) {
            cc_bootstrap_params_t params = {.config = &children[i].config,
                                            .settings = &children[i].settings};
            cc_split_params_t split = {.parent = ranks[i].bootstrap, .is_split = is_split};
            host_enter(hosts[i == 2]);
            assert_ok(cc_bootstrap_split(&params, &split, &children[i].bootstrap));
        }
        await_all(children, 3);
        assert_addresses(children, 3, FIRST);
        finish(children, 3);
    }
    finish(ranks, 3);
}

static void the_first_hosts_ranks_use_the_interface_that_the_others_reached(void **state)
{
    (void)state;
    const char *const own_names[] = {"127.0.1.1", PRIVATE};
    setenv("CCOMM_TOKEN", "a token", 1);
    for (size_t i = 0; i < COUNT_OF(own_names); i++) {
        own_name = own_names[i];
        rank_t *ranks = ranks_create(3, "first:29601");
        for (int number = 0; number < 3; number++)
            start_on(number == 2, &ranks[number]);
        assert_reachable(ranks);
    }
    unsetenv("CCOMM_TOKEN");
    home_t home = home_create();
    rank_t *ranks = ranks_create(3, "first:29601");
    ranks[0].config.address = "0.0.0.0:29601";
    ranks[1].config.address = "127.0.0.1:29601";
    for (int number = 0; number < 3; number++)
        start_on(number == 2, &ranks[number]);
    assert_reachable(ranks);
    home_remove(&home);
}

static void an_id_is_reached_by_whichever_interface_leads_to_it(void **state)
{
    (void)state;
    ccomm_id_t id;
    assert_ok(ccomm_id_create(&id));
    rank_t *ranks = ranks_create(3, NULL);
    for (int i = 0; i < 3; i++) {
        ranks[i].config.id = &id;
        ranks[i].config.setup_timeout_ns = PROMPTLY;
        start_on(i == 2, &ranks[i]);
    }
    assert_reachable(ranks);
}

/* Only rank 0's share matters, and rank 0 calls first. */
static int gather_in_turn(void *first_share, const void *mine, void *all, size_t bytes)
{
    if (memcmp(first_share, &(ccomm_id_t){0}, bytes) == 0)
        memcpy(first_share, mine, bytes);
    memcpy(all, first_share, bytes);
    return 0;
}

static void so_is_the_root_of_an_all_gather(void **state)
{
    (void)state;
    ccomm_id_t first_share = {0};
    rank_t *ranks = ranks_create(3, NULL);
    for (int i = 0; i < 3; i++) {
        ranks[i].config.all_gather = gather_in_turn;
        ranks[i].config.all_gather_data = &first_share;
        ranks[i].config.setup_timeout_ns = PROMPTLY;
        start_on(i == 2, &ranks[i]);
    }
    assert_reachable(ranks);
}

static void a_named_interface_wins(void **state)
{
    (void)state;
    setenv("CCOMM_TOKEN", "a token", 1);
    rank_t *ranks = ranks_create(3, "first:29602");
    for (int i = 0; i < 3; i++) {
        if (i < 2)
            snprintf(ranks[i].settings.socket_interface, CC_SETTING_TEXT_BYTES, "private");
        start_on(i == 2, &ranks[i]);
    }
    await_all(ranks, 3);
    assert_addresses(ranks, 3, PRIVATE);
    ranks_close(ranks, 3);
}

int main(int argc, char **argv)
{
    /* NOLINTNEXTLINE(bugprone-command-processor): the command is the test's own. */
    if (system("unshare -Urn ip link add name one type veth peer name two") != 0) {
        printf("skipped, because this user cannot make a network of its own\n");
        return EXIT_SKIPPED;
    }
    if (argc == 1 && unshare(CLONE_NEWNET) != 0) {
        execlp("unshare", "unshare", "-Urn", argv[0], "inside", NULL);
        return EXIT_FAILURE;
    }
#define hosts_test(name) cmocka_unit_test_setup(name, prepare_test)
    const struct CMUnitTest tests[] = {
        hosts_test(hosts_that_share_a_home_need_no_setting),
        hosts_test(hosts_that_share_no_secret_fail_at_once_and_the_root_waits_on),
        hosts_test(under_a_launcher_a_rank_hears_what_is_wrong_with_the_roots_file),
        hosts_test(ranks_pass_over_another_users_root_on_the_first_host),
        hosts_test(the_first_hosts_ranks_use_the_interface_that_the_others_reached),
        hosts_test(an_id_is_reached_by_whichever_interface_leads_to_it),
        hosts_test(so_is_the_root_of_an_all_gather),
        hosts_test(a_named_interface_wins),
    };
    return cmocka_run_group_tests(tests, create_hosts, NULL);
}
