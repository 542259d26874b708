/* Settings, logging, and what ranks learn of each other's nodes and devices. */
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/suites.h"
#include "core/wire.h"

static ccomm_status_t create_with(const char *name, const char *value)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    ccomm_context_t *context = NULL;
    check_note("%s=%s", name, value);
    setenv(name, value, 1);
    ccomm_status_t status = ccomm_context_create(&config, &context);
    unsetenv(name);
    check_ok(ccomm_context_destroy(context));
    return status;
}

static void setting_takes_ordinary_spellings_and_names_a_malformed_one(rank_t *rank)
{
    (void)rank;
    static const struct {
        const char *name;
        const char *good[3];
        const char *bad[3];
    } settings[] = {
        {"CCOMM_LINK", {"TCP", " dma ", ""}, {"udp", "tcp,dma", "1x"}},
        {"CCOMM_LOG", {"Warn", "off\n", " "}, {"loud", "warn info", "-"}},
        {"CCOMM_LOG", {"warning", "TRACE\r", "\"0\""}, {"2", "\"warn", "warned"}},
        {"CCOMM_VERBS_RELAXED_ORDERING", {"true", "Off", "yes"}, {"2", "auto", "1.0"}},
        {"CCOMM_SOCKET_INTERFACE", {"=lo", "^=eth0", "''"}, {"^", "eth0,^lo", "eth*"}},
        {"CCOMM_VERBS_DEVICE", {"none", "^mlx5", "all"}, {"mlx5_0:one", "=^mlx5", "a;b"}},
        {"CCOMM_TIMEOUT", {"500ms", " 2 s ", "never"}, {"0", "-1s", "5 parsecs"}},
        {"CCOMM_SETUP_TIMEOUT", {"1.5min", "10S", "Never"}, {"0ms", "soon", "1s1"}},
        {"CCOMM_PROXY_SPIN", {"0", "50us", "1ms"}, {"-1", "ms", "1kb"}},
        {"CCOMM_PROXY_CPU", {"none", " -1", "Auto "}, {"-2", "first", "99999"}},
        {"CCOMM_RETIRED_LIMIT", {"64k", "64KiB", " 1 MB"}, {"-1", "64q", "99999999999T"}},
        {"CCOMM_RING_DEPTH", {"2", "1k", "64KiB"}, {"1", "100", "128k"}},
        {"CCOMM_RANKS_PER_NODE", {"0", " 8", "65536"}, {"-1", "two", "65537"}},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        for (size_t j = 0; j < COUNT_OF(settings[i].good); j++) {
            const char *name = settings[i].name;
            check_ok(create_with(name, settings[i].good[j]));
            check_fails(create_with(name, settings[i].bad[j]), CCOMM_ERR_INVALID, name);
            check(strstr(ccomm_last_error(), settings[i].bad[j]));
        }
    }
}

static ccomm_status_t create_pinned_to(int cpu)
{
    char text[16];
    snprintf(text, sizeof text, "%d", cpu);
    return create_with("CCOMM_PROXY_CPU", text);
}

static void proxy_cpu_must_exist_but_need_not_be_the_callers(rank_t *rank)
{
    cpu_set_t allowed;
    check_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    if (sysconf(_SC_NPROCESSORS_CONF) >= CPU_SETSIZE)
        rank_skip(rank, "this machine has every CPU that can be named");
    check_fails(create_pinned_to(CPU_SETSIZE - 1), CCOMM_ERR_INVALID, "CCOMM_PROXY_CPU is 1023");

    /* As mpirun binds a rank. */
    cpu_set_t one;
    int current = sched_getcpu();
    check(current >= 0);
    CPU_ZERO(&one);
    CPU_SET(current, &one);
    check_equal(sched_setaffinity(0, sizeof one, &one), 0);
    for (int cpu = 0, tried = 0; cpu < CPU_SETSIZE && tried < 2; cpu++) {
        if (CPU_ISSET(cpu, &allowed)) {
            check_ok(create_pinned_to(cpu));
            tried++;
        }
    }
}

static void count_unmapped(void *count, ccomm_log_level_t level, const char *message)
{
    if (level == CCOMM_LOG_WARN && strstr(message, "is not mapped") &&
        strstr(message, "ccomm_memory_alloc()"))
        ++*(atomic_int *)count;
}

static void memory_that_cannot_be_mapped_is_warned_of_once(rank_t *rank)
{
    static char own[3][4096];
    static atomic_int count;
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU,
                                     .log = count_unmapped, .log_data = &count,
                                     .log_level = CCOMM_LOG_WARN};
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
    for (size_t i = 0; i < COUNT_OF(own); i++) {
        ccomm_memory_t *mine;
        ccomm_memory_t *theirs;
        check_ok(ccomm_memory_register(rank->context, own[i], sizeof own[i], &mine));
        ccomm_setup_t *setup = begin_batch(rank, 0);
        check_ok(ccomm_setup_share(setup, rank->peer, mine));
        check_ok(ccomm_setup_import(setup, rank->peer, &theirs));
        check_ok(ccomm_setup_finish(setup));
    }
    check_equal(count, 1);
}

static void setting_applies_unless_the_config_says_otherwise(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.timeout_ns = 0;
    reconnect(rank, &config);
    ccomm_channel_config_t deeper = {sizeof deeper, CCOMM_CHANNEL_PORT, .ring_depth = 8};
    ccomm_channel_set_t *sets[2];
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_port_channels(setup, 0, 1, &sets[0]));
    check_ok(ccomm_setup_channels(setup, 0, &deeper, &sets[1]));
    check_ok(ccomm_setup_finish(setup));
    check_equal(first_channel(sets[0]).ring_depth, 4);
    check_equal(first_channel(sets[1]).ring_depth, 8);
    check_equal(channel_info(sets[0]).link, CCOMM_LINK_DMA);
    check_equal(ccomm_wait(ccomm_team_thread(), first_channel(sets[0])), CCOMM_ERR_TIMEOUT);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "waited 20 ms");
}

/* Connects a new context to itself, which is worth a line at the level of info. */
static void connect_under(rank_t *rank, ccomm_context_config_t config)
{
    config.struct_size = sizeof config;
    config.device_kind = CCOMM_DEVICE_CPU;
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
    wire_open(rank, 0);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
}

static void count_connections(void *count, ccomm_log_level_t level, const char *message)
{
    if (level == CCOMM_LOG_INFO && strstr(message, "rank 0 to rank 0: memory can be mapped"))
        ++*(atomic_int *)count;
}

static int connections_logged(rank_t *rank, ccomm_log_level_t level)
{
    atomic_int count = 0;
    connect_under(rank, (ccomm_context_config_t){
                            .log = count_connections, .log_data = &count, .log_level = level});
    return count;
}

static void callback_gets_the_lines_of_its_level(rank_t *rank)
{
    unsetenv("CCOMM_LOG");
    check_equal(connections_logged(rank, CCOMM_LOG_DEFAULT), 0);
    check_equal(connections_logged(rank, CCOMM_LOG_WARN), 0);
    check_equal(connections_logged(rank, CCOMM_LOG_INFO), 1);
    setenv("CCOMM_LOG", "debug", 1);
    check_equal(connections_logged(rank, CCOMM_LOG_DEFAULT), 1);
    check_equal(connections_logged(rank, CCOMM_LOG_OFF), 0);
}

static const char *printed_by_connecting(rank_t *rank)
{
    static char text[4096];
    int original = dup(STDERR_FILENO);
    int file = memfd_create("stderr", 0);
    check(original >= 0 && file >= 0 && dup2(file, STDERR_FILENO) >= 0);
    connect_under(rank, (ccomm_context_config_t){0});
    check(dup2(original, STDERR_FILENO) >= 0);
    memset(text, 0, sizeof text);
    check(pread(file, text, sizeof text - 1, 0) >= 0);
    close(original);
    close(file);
    return text;
}

static void healthy_run_prints_only_when_asked(rank_t *rank)
{
    unsetenv("CCOMM_LOG");
    check_equal(strlen(printed_by_connecting(rank)), 0);
    setenv("CCOMM_LOG", "INFO", 1);
    check(strstr(printed_by_connecting(rank), "info: rank 0 to rank 0"));
}

static void check_places(rank_t *rank, int per_node)
{
    int index;
    int size;
    check_ok(ccomm_comm_rank(rank->comm, &index));
    check_ok(ccomm_comm_size(rank->comm, &size));
    check(index == rank->index && size == rank->size);
    for (int other = 0; other < size; other++) {
        ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
        check_ok(ccomm_comm_rank_info(rank->comm, other, &info));
        int from_its_first = size - other / per_node * per_node;
        check_equal(info.node, other / per_node);
        check_equal(info.node_count, (size + per_node - 1) / per_node);
        check_equal(info.local_rank, other % per_node);
        check_equal(info.local_size, from_its_first < per_node ? from_its_first : per_node);
        check_equal(info.device_kind, rank->device_kind);
        check_equal(info.ranks_on_device, rank->on_gpu ? size : 1);
    }
}

static void ranks_of_one_host_are_one_node(rank_t *rank)
{
    check_places(rank, rank->size);
}

static void pretend_nodes_split_a_host_and_cannot_map_each_other(rank_t *rank)
{
    check_places(rank, 2);
    wire_t wire;
    if (rank->index < 2)
        wire = wire_open(rank, 1 - rank->index);
    wires_check(rank, &wire, rank->index < 2);
    if (rank->index == 1)
        return;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_memory_channels(setup, 2 - rank->index, 1, &wire.set));
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_UNSUPPORTED, "different nodes*port channels");
}

/* These change the environment, which must not reach later tests. */
#define ALONE .ranks = 1, .flags = (RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_CPU)

const rank_test_t setting_tests[] = {
    {RANK_TEST(setting_takes_ordinary_spellings_and_names_a_malformed_one), ALONE},
    {RANK_TEST(proxy_cpu_must_exist_but_need_not_be_the_callers), ALONE},
    {RANK_TEST(memory_that_cannot_be_mapped_is_warned_of_once),
     .flags = RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_CPU | RANKS_ONLY_PROCESSES},
    {RANK_TEST(setting_applies_unless_the_config_says_otherwise), .ranks = 1,
     .flags = RANKS_NO_COMM | RANKS_ONLY_CPU,
     .environment = "CCOMM_LINK=DMA CCOMM_RING_DEPTH=4 CCOMM_TIMEOUT=20ms"},
    {RANK_TEST(callback_gets_the_lines_of_its_level), ALONE},
    {RANK_TEST(healthy_run_prints_only_when_asked), ALONE},
    {RANK_TEST(ranks_of_one_host_are_one_node), .ranks = 3},
    {RANK_TEST(pretend_nodes_split_a_host_and_cannot_map_each_other), .ranks = 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {0},
};
