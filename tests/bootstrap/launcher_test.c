/* Ranks that meet where torchrun, Open MPI or Slurm says. */
#include <unistd.h>

#include "bootstrap/ranks.h"
#include "bootstrap/rendezvous_address.h"

/* The environment is read as a rank starts, so one process can play all of them. */
static rank_t *start_launched(const char *rank_variable)
{
    rank_t *ranks = ranks_create(3, NULL);
    for (int i = 2; i >= 0; i--) {
        set_number(rank_variable, i);
        ranks[i].config.rank = ranks[i].config.size = 0;
        assert_ok(rank_start(&ranks[i]));
    }
    return ranks;
}

static void finish_launched(rank_t *ranks)
{
    for (int i = 0; i < 3; i++) {
        assert_ok(rank_await(&ranks[i]));
        assert_int_equal(cc_bootstrap_rank(ranks[i].bootstrap), i);
    }
    ranks_run(ranks, 3, gather_ranks);
    ranks_close(ranks, 3);
}

static void torchrun_ranks_pass_over_its_store_and_other_listeners(void **state)
{
    (void)state;
    ports_t ports;
    assert_true(ports_reserve(&ports, "127.0.0.1", 0, 1 + CC_PORT_RANGE));
    for (int i = 0; i < 3; i++)
        assert_int_equal(listen(ports.fds[i], 64), 0);
    set_variables("WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 TORCHELASTIC_RUN_ID=job");
    set_number("MASTER_PORT", ports.first);

    set_variables("RANK=0 TORCHELASTIC_RESTART_COUNT=0");
    rank_t before_restart;
    rank_init(&before_restart, 0, 0);
    assert_ok(rank_start(&before_restart));
    set_variables("TORCHELASTIC_RESTART_COUNT=1");
    finish_launched(start_launched("RANK"));
    finish_launched(start_launched("RANK"));
    assert_int_equal(cc_bootstrap_test(before_restart.bootstrap), CCOMM_PENDING);
    rank_close(&before_restart);
    ports_release(&ports);
}

static void open_mpi_ranks_on_one_host_meet_by_job(void **state)
{
    (void)state;
    set_variables("OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3");
    set_number("PMIX_NAMESPACE", getpid());
    set_number("CCOMM_TOKEN", (long)cc_now());
    rank_t *first_job = start_launched("OMPI_COMM_WORLD_RANK");
    set_number("PMIX_NAMESPACE", -getpid());
    finish_launched(start_launched("OMPI_COMM_WORLD_RANK"));
    finish_launched(first_job);
}

static void open_mpi_ranks_on_several_hosts_meet_at_the_setting(void **state)
{
    (void)state;
    ports_t ports;
    assert_true(ports_reserve(&ports, "127.0.0.1", 0, 1));
    set_variables("OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=1");
    setenv("CCOMM_ADDRESS", ports.address, 1);
    finish_launched(start_launched("OMPI_COMM_WORLD_RANK"));
    ports_release(&ports);
}

static void slurm_ranks_meet_at_the_first_node(void **state)
{
    (void)state;
    ports_t ports;
    cc_rendezvous_address_t root_address;
    set_variables("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_ID=2 "
                  "SLURM_STEP_NODELIST=127.0.0.[1-2]");
    long job = getpid();
    do {
        set_number("SLURM_JOB_ID", job++);
        assert_ok(cc_launcher_find_root(&root_address));
    } while (!ports_reserve(&ports, "127.0.0.1", root_address.first_port, root_address.port_count));
    finish_launched(start_launched("SLURM_PROCID"));
    ports_release(&ports);
}

static void slurm_node_lists_give_their_first_host(void **state)
{
    (void)state;
    const char *const good[][2] = {{"a", "a"},
                                   {" a1,b2", "a1"},
                                   {"gpu[007-009,12],cpu3", "gpu007"},
                                   {"r[1,3]-n[04-08].site", "r1-n04.site"}};
    const char *const bad[] = {"", ",a", "a[", "a[]", "a[1-2", "a]", "a[x]"};
    char host[CC_HOST_BYTES];
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(cc_first_slurm_host(good[i][0], host));
        assert_string_equal(host, good[i][1]);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(cc_first_slurm_host(bad[i], host));
    char too_long[CC_HOST_BYTES + 1] = "";
    memset(too_long, 'n', CC_HOST_BYTES);
    assert_false(cc_first_slurm_host(too_long, host));
}

static void the_innermost_launcher_is_reported(void **state)
{
    (void)state;
    const struct {
        const char *variables, *name;
        int rank, size, local_rank;
    } layers[] = {
        {"SLURM_PROCID=0 SLURM_NTASKS=8", "", 0, 1, 0},
        {"SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", "Slurm", 5, 8, 1},
        {"OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=2", "Open MPI",
         3, 4, 2},
        {"RANK=9 WORLD_SIZE=16 LOCAL_RANK=7", "torchrun", 9, 16, 7},
    };
    for (size_t i = 0; i < COUNT_OF(layers); i++) {
        ccomm_launcher_info_t info = CCOMM_LAUNCHER_INFO_INIT;
        set_variables(layers[i].variables);
        assert_ok(ccomm_launcher_info(&info));
        assert_string_equal(info.name ? info.name : "", layers[i].name);
        assert_int_equal(info.rank, layers[i].rank);
        assert_int_equal(info.size, layers[i].size);
        assert_int_equal(info.local_rank, layers[i].local_rank);
    }
    assert_fails(ccomm_launcher_info(NULL), CCOMM_ERR_INVALID, "null");
}

static void malformed_variables_are_named(void **state)
{
    const char *const cases[][2] = {
        {"RANK=x WORLD_SIZE=2", "RANK is \"x\""},
        {"RANK=2 WORLD_SIZE=2", "RANK is \"2\""},
        {"RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""},
        {"WORLD_SIZE=2", "RANK is not"},
        {"RANK=0 WORLD_SIZE=2 LOCAL_RANK=-1", "LOCAL_RANK"},
        {"RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=70000", "MASTER_PORT"},
        {"RANK=0 WORLD_SIZE=2 CCOMM_ADDRESS=localhost", "CCOMM_ADDRESS is"},
        {"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1",
         "-x CCOMM_ADDRESS"},
        {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[", "SLURM_STEP_NODELIST"},
        {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost", "SLURM_JOB_ID"},
        {"CCOMM_SOCKET_INTERFACE=absent7", "lo (127.0.0.1)"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        rank_t rank;
        reset_environment(state);
        set_variables(cases[i][0]);
        rank_init(&rank, 0, 0);
        assert_fails(rank_start(&rank), CCOMM_ERR_INVALID, cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(torchrun_ranks_pass_over_its_store_and_other_listeners),
        bootstrap_test(open_mpi_ranks_on_one_host_meet_by_job),
        bootstrap_test(open_mpi_ranks_on_several_hosts_meet_at_the_setting),
        bootstrap_test(slurm_ranks_meet_at_the_first_node),
        bootstrap_test(slurm_node_lists_give_their_first_host),
        bootstrap_test(the_innermost_launcher_is_reported),
        bootstrap_test(malformed_variables_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
