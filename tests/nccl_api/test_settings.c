/* NCCL's variables and files. Each rank is a new process, whose home is a folder of its own. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "nccl_api/suites.h"

static char home[] = "/tmp/ccomm-nccl-XXXXXX";

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

static void remove_home(void)
{
    nftw(home, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");
    check(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* It also becomes the current folder, and holds the system's file as `system`. */
static void enter_new_home(void)
{
    check(mkdtemp(home));
    atexit(remove_home);
    check_equal(chdir(home), 0);
    setenv("HOME", home, 1);
    setenv("CCOMM_NCCL_SYSTEM_CONF", "system", 1);
    write_file("system", "");
    unsetenv("NCCL_CONF_FILE");
}

static const char *text_of(const char *path)
{
    static char text[1 << 16];
    FILE *file = fopen(path, "re");
    check(file);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

static void check_creation(ncclResult_t result, const char *mention)
{
    ncclComm_t comm = NULL;
    check_result(ncclCommInitAll(&comm, 1, NULL), result, mention);
    check_nccl(ncclCommDestroy(comm));
}

static void check_sum(rank_t *rank, member_t *m, ncclUniqueId id)
{
    check_nccl(ncclCommInitRank(&m->comm, rank->size, id, rank->index));
    check_equal(member_sum(m, m->comm, 1), rank->size);
}

static void socket_ifname_chooses_the_interface_below_ccomms_setting(rank_t *rank)
{
    (void)rank;
    setenv("NCCL_SOCKET_IFNAME", "=absent0", 1);
    setenv("CCOMM_SOCKET_INTERFACE", "lo", 1);
    check_creation(ncclSuccess, "");
    setenv("CCOMM_SOCKET_INTERFACE", "", 1);
    check_creation(ncclInvalidArgument, "NCCL_SOCKET_IFNAME is \"=absent0\"");
    setenv("NCCL_SOCKET_IFNAME", "absent0,lo", 1);
    check_creation(ncclSuccess, "");
}

static void the_environment_comes_before_the_users_file_and_that_before_the_systems(rank_t *rank)
{
    (void)rank;
    enter_new_home();
    write_file("system", "NCCL_IB_SL=system\nNCCL_IB_TC=system\n");
    write_file(".nccl.conf", "NCCL_IB_SL=user\nNCCL_IB_SL=again\n");
    check_creation(ncclInvalidArgument, "NCCL_IB_SL is \"user\"");
    setenv("NCCL_IB_SL", "environment", 1);
    check_creation(ncclInvalidArgument, "NCCL_IB_SL is \"environment\"");
    setenv("NCCL_IB_SL", "", 1);
    check_creation(ncclInvalidArgument, "NCCL_IB_TC is \"system\"");
    setenv("CCOMM_VERBS_TRAFFIC_CLASS", "4", 1);
    check_creation(ncclSuccess, "");
}

static void conf_file_replaces_the_users_and_is_read_as_people_save_it(rank_t *rank)
{
    (void)rank;
    enter_new_home();
    write_file(".nccl.conf", "NCCL_IB_TC=user\n");
    write_file("named", "\xef\xbb\xbf export NCCL_IB_GID_INDEX = 'a # b' # Why.\r\n"
                        "\r\n[section]\n#NCCL_IB_TC=comment\n  # NCCL_IB_TC=comment\n"
                        "NCCL_IB_PKEY=1\t# Why.\nCCOMM_VERBS_SERVICE_LEVEL=last");
    setenv("NCCL_CONF_FILE", "~/named", 1);
    check_creation(ncclInvalidArgument, "NCCL_IB_GID_INDEX is \"a # b\"");
    setenv("NCCL_IB_GID_INDEX", "3", 1);
    check_creation(ncclInvalidArgument, "CCOMM_VERBS_SERVICE_LEVEL is \"last\"");
    setenv("CCOMM_VERBS_SERVICE_LEVEL", "0", 1);
    check_creation(ncclSuccess, "");
}

static void nccls_own_defaults_are_taken_and_mistakes_are_refused_by_name(rank_t *rank)
{
    (void)rank;
    static const char *const settings[][3] = {
        {"NCCL_IB_TC", "-1", "256"},
        {"NCCL_IB_SL", "-1", "16"},
        {"NCCL_IB_TIMEOUT", "0", "long"},
        {"NCCL_IB_TIMEOUT", "32", "-3"},
        {"NCCL_IB_RETRY_CNT", "13", "many"},
        {"NCCL_IB_ADAPTIVE_ROUTING", "-2", "maybe"},
        {"NCCL_IB_PCI_RELAXED_ORDERING", "2", "maybe"},
        {"NCCL_IB_ADDR_FAMILY", "AF_INET", "AF_UNIX"},
        {"NCCL_IB_ADDR_RANGE", "2001:db8::/32", "192.0.2.0/33"},
        {"NCCL_IB_DISABLE", "0", "maybe"},
        {"NCCL_P2P_DISABLE", "0", "maybe"},
        {"NCCL_MAX_CTAS", "1", "few"},
    };
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        check_note("%s", settings[i][0]);
        setenv(settings[i][0], settings[i][2], 1);
        check_creation(ncclInvalidArgument, settings[i][0]);
        setenv(settings[i][0], settings[i][1], 1);
        check_creation(ncclSuccess, "");
    }
}

/* The socket stays bound, so no other program gets the port, and rank 0 can still listen there. */
static void reserve_comm_id(rank_t *rank)
{
    char address[32] = "";
    if (rank->index == 0) {
        struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
        int holder = socket(AF_INET, SOCK_STREAM, 0);
        check(holder >= 0);
        check_equal(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
        check_equal(bind(holder, (struct sockaddr *)&place, sizeof place), 0);
        check_equal(getsockname(holder, (struct sockaddr *)&place, &(socklen_t){sizeof place}), 0);
        snprintf(address, sizeof address, "127.0.0.1:%d", ntohs(place.sin_port));
    }
    ranks_broadcast(rank, 0, address, sizeof address);
    setenv("NCCL_COMM_ID", address, 1);
}

static ncclUniqueId own_id(void)
{
    ncclUniqueId id;
    check_nccl(ncclGetUniqueId(&id));
    return id;
}

static void with_comm_id_each_rank_makes_the_id_or_is_sent_it(rank_t *rank)
{
    enter_new_home();
    reserve_comm_id(rank);
    member_t m = member_open(rank);
    check_sum(rank, &m, own_id());
    ncclComm_t first = m.comm;
    if (rank->index != 0)
        unsetenv("NCCL_COMM_ID");
    check_sum(rank, &m, shared_id(rank));
    check_nccl(ncclCommDestroy(first));
    member_close(&m);
}

static void comm_id_admits_no_rank_with_another_token(rank_t *rank)
{
    enter_new_home();
    reserve_comm_id(rank);
    bool is_stranger = rank->index == 2;
    setenv("CCOMM_TOKEN", is_stranger ? "a guess" : "the secret", 1);
    member_t m = member_open(rank);
    ncclConfig_t config = config_with(0);
    if (rank->index == 0)
        check_result(ncclCommInitRankConfig(&m.comm, 2, own_id(), 0, &config), ncclInProgress, "");
    if (is_stranger)
        check_result(ncclCommInitRank(&m.comm, 2, own_id(), 1), ncclInvalidUsage, "CCOMM_TOKEN");
    ranks_meet(rank);
    if (rank->index == 1)
        check_nccl(ncclCommInitRank(&m.comm, 2, own_id(), 1));
    if (!is_stranger) {
        check_equal(settled_state_of(m.comm), ncclSuccess);
        check_equal(member_sum(&m, m.comm, 1), 2);
    }
    member_close(&m);
}

static void a_malformed_comm_id_is_refused_by_name(rank_t *rank)
{
    (void)rank;
    ncclUniqueId id;
    ncclComm_t comm;
    setenv("NCCL_COMM_ID", "127.0.0.1", 1);
    check_result(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_COMM_ID is \"127.0.0.1\"");
    setenv("NCCL_COMM_ID", "127.0.0.1:port", 1);
    check_result(ncclCommInitRank(&comm, 2, own_id(), 1), ncclInvalidArgument, "NCCL_COMM_ID");
}

static void p2p_disable_on_one_rank_keeps_both_from_mapping(rank_t *rank)
{
    enter_new_home();
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", "log", 1);
    if (rank->index == 1)
        setenv("NCCL_P2P_DISABLE", "1", 1);
    member_t m = member_join(rank);
    check_equal(member_sum(&m, m.comm, 1), 2);
    check(strstr(text_of("log"), "turns peer access off; ports use tcp"));
    check(!strstr(text_of("log"), "warning"));
    member_close(&m);
}

static void debug_file_takes_the_log_under_the_host_and_process(rank_t *rank)
{
    (void)rank;
    enter_new_home();
    write_file("system", "NCCL_DEBUG=warn\nNCCL_DEBUG_FILE=~/%h.%p.100%%\n");
    check_creation(ncclSuccess, "");
    check_result(ncclGroupEnd(), ncclInvalidUsage, "");
    setenv("CCOMM_LOG", "off", 1);
    check_result(ncclGetVersion(NULL), ncclInvalidArgument, "");

    char host[256] = "";
    char path[300];
    gethostname(host, sizeof host - 1);
    snprintf(path, sizeof path, "%.*s.%d.100%%", (int)strcspn(host, "."), host, (int)getpid());
    const char *log = text_of(path);
    check(strstr(log, "served by ccomm") && strstr(log, "NCCL WARN ncclGroupEnd"));
    check(!strstr(log, "ncclGetVersion") && !strstr(log, "info:"));
}

static void a_host_without_the_listed_nics_warns_and_uses_tcp(rank_t *rank)
{
    enter_new_home();
    unsetenv("CCOMM_VERBS_DEVICE");
    setenv("NCCL_IB_HCA", "=absent_0:1", 1);
    setenv("CCOMM_RANKS_PER_NODE", "1", 1);
    setenv("NCCL_DEBUG", "WARN", 1);
    setenv("NCCL_DEBUG_FILE", "log", 1);
    member_t m = member_join(rank);
    check_equal(member_sum(&m, m.comm, 1), 2);
    check(strstr(text_of("log"), "by tcp, since NCCL_IB_HCA is \"=absent_0:1\""));
    member_close(&m);
}

static void groups_form_past_the_soft_limit_of_descriptors(rank_t *rank)
{
    enum {
        GROUPS = 12
    };
    struct rlimit limit;
    check_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    int lowest_free = open("/dev/null", O_RDONLY);
    check(lowest_free >= 0);
    limit.rlim_cur = (rlim_t)lowest_free + GROUPS;
    check_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);

    member_t m = member_open(rank);
    ncclComm_t comms[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        check_sum(rank, &m, shared_id(rank));
        comms[i] = m.comm;
    }
    for (int i = 0; i < GROUPS - 1; i++)
        check_nccl(ncclCommDestroy(comms[i]));
    member_close(&m);
}

#define ALONE (RANKS_FRESH | RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU)

const rank_test_t setting_tests[] = {
    NCCL_TEST(socket_ifname_chooses_the_interface_below_ccomms_setting, ALONE, .ranks = 1),
    NCCL_TEST(the_environment_comes_before_the_users_file_and_that_before_the_systems, ALONE,
              .ranks = 1),
    NCCL_TEST(conf_file_replaces_the_users_and_is_read_as_people_save_it, ALONE, .ranks = 1),
    NCCL_TEST(nccls_own_defaults_are_taken_and_mistakes_are_refused_by_name, ALONE, .ranks = 1,
              .environment = "CCOMM_COLL_SCRATCH=1M"),
    NCCL_TEST(with_comm_id_each_rank_makes_the_id_or_is_sent_it, ALONE, .ranks = 3),
    NCCL_TEST(comm_id_admits_no_rank_with_another_token, ALONE, .ranks = 3),
    NCCL_TEST(a_malformed_comm_id_is_refused_by_name, ALONE, .ranks = 1),
    NCCL_TEST(p2p_disable_on_one_rank_keeps_both_from_mapping, ALONE),
    NCCL_TEST(debug_file_takes_the_log_under_the_host_and_process, ALONE, .ranks = 1),
    NCCL_TEST(a_host_without_the_listed_nics_warns_and_uses_tcp, ALONE),
    NCCL_TEST(groups_form_past_the_soft_limit_of_descriptors, ALONE,
              .environment = "CCOMM_COLL_SCRATCH=1M"),
    {0},
};
