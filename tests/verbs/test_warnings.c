/*
 * What a job that asks for no log prints when it falls back to something slower. The ranks are
 * threads, so one line for the whole process is right however many of them are affected.
 */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "verbs/fake_verbs/fake_verbs.h"
#include "verbs/fixture.h"

enum {
    RANKS = 4,
    LARGE = 1 << 20,
};

static int real_stderr;
static char printed[8192];
static bool has_nvidia_device;
static _Thread_local const char *network_namespace;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
int __real_access(const char *path, int mode);
int __wrap_access(const char *path, int mode);
ssize_t __real_readlink(const char *path, char *target, size_t capacity);
ssize_t __wrap_readlink(const char *path, char *target, size_t capacity);

int __wrap_access(const char *path, int mode)
{
    if (strcmp(path, "/dev/nvidiactl") == 0)
        return has_nvidia_device ? 0 : -1;
    return __real_access(path, mode);
}

ssize_t __wrap_readlink(const char *path, char *target, size_t capacity)
{
    if (network_namespace && strstr(path, "/ns/net"))
        return snprintf(target, capacity, "%s", network_namespace);
    return __real_readlink(path, target, capacity);
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* Sends standard error to a file, and gives the rank a context with the default log. */
static void start_job(rank_t *rank, ccomm_device_kind_t kind, int index)
{
    if (rank->index == 0) {
        int file = memfd_create("stderr", 0);
        real_stderr = dup(STDERR_FILENO);
        check(file >= 0 && real_stderr >= 0 && dup2(file, STDERR_FILENO) >= 0);
        close(file);
    }
    ranks_meet(rank);
    ccomm_context_config_t config = {sizeof config, .device_kind = kind, .device_index = index};
    check_ok(ccomm_context_create(&config, &rank->context));
}

/* Ends the job. It must have printed one line with both texts, or with null ones nothing. */
static void check_printed(rank_t *rank, const char *cause, const char *remedy)
{
    stop_rank(rank);
    if (rank->index != 0)
        return;
    check(pread(STDERR_FILENO, printed, sizeof printed - 1, 0) >= 0);
    check(dup2(real_stderr, STDERR_FILENO) >= 0);
    close(real_stderr);
    bool is_right = cause ? strstr(printed, "] warning: ") && strstr(printed, cause) &&
                                strstr(printed, remedy) &&
                                strchr(printed, '\n') == strrchr(printed, '\n')
                          : !printed[0];
    if (!is_right)
        check_failed(__FILE__, __LINE__, "the job printed:\n%s", printed);
}

/* Each rank shares a new region with two peers in turn, on each of two communicators. */
static void use_ports(rank_t *rank, ccomm_memory_kind_t kind, bool own_queue)
{
    ccomm_channel_config_t config = {.count = 2, .signal_memory = kind, .own_queue = own_queue};
    for (int comm = 0; comm < 2; comm++) {
        ranks_connect(rank);
        for (int distance = 1; distance <= 2; distance++) {
            ports_t ports;
            rank->peer = rank->index ^ distance;
            check_ok(try_ports(rank, new_region(rank, LARGE, kind), config, &ports));
        }
    }
}

static void run_on_cpus(rank_t *rank, const char *cause, const char *remedy)
{
    start_job(rank, CCOMM_DEVICE_CPU, 0);
    use_ports(rank, CCOMM_MEMORY_HOST, false);
    check_printed(rank, cause, remedy);
}

static void healthy_job_prints_nothing(rank_t *rank)
{
    start_job(rank, CCOMM_DEVICE_CUDA, rank->index % 2);
    use_ports(rank, CCOMM_MEMORY_DEVICE, false);
    check_printed(rank, NULL, NULL);
}

static void healthy_job_on_one_node_prints_nothing(rank_t *rank)
{
    healthy_job_prints_nothing(rank);
}

static void spare_port_without_a_cable_prints_nothing(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->nics[0].port.state = IBV_PORT_DOWN;
    run_on_cpus(rank, NULL, NULL);
}

static void machine_without_a_nic_prints_nothing(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->nics[0].device.name[0] = '\0';
    run_on_cpus(rank, NULL, NULL);
}

static void error_that_a_status_reports_is_not_printed(rank_t *rank)
{
    start_job(rank, CCOMM_DEVICE_CPU, 0);
    ranks_connect(rank);
    ports_t ports =
        open_ports(rank, new_region(rank, 4096, CCOMM_MEMORY_HOST), (ccomm_channel_config_t){0});
    if (rank->index == 1)
        check_ok(ccomm_memory_close(ports.mine));
    ranks_meet(rank);
    if (rank->index == 0) {
        check_ok(ccomm_put(ME, ports.channel, ports.remote, ports.local, 1000));
        check_equal(ccomm_flush(ME, ports.channel), CCOMM_ERR_LINK);
    }
    check_printed(rank, NULL, NULL);
}

static void pull_cables(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->nics[0].port.state = fake_verbs()->nics[1].port.state = IBV_PORT_DOWN;
}

static void warns_once_of_nics_that_are_down(rank_t *rank)
{
    pull_cables(rank);
    run_on_cpus(rank, "fake0 port 1 is not active", "ibv_devinfo");
}

static void log_that_is_off_silences_a_warning(rank_t *rank)
{
    pull_cables(rank);
    run_on_cpus(rank, NULL, NULL);
}

static void doing_without_rdma_on_purpose_prints_nothing(rank_t *rank)
{
    log_that_is_off_silences_a_warning(rank);
}

static void forcing_tcp_prints_nothing(rank_t *rank)
{
    log_that_is_off_silences_a_warning(rank);
}

static void warns_once_of_nics_that_cannot_reach_each_other(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->nics[1].fabric = 1;
    run_on_cpus(rank, "cannot reach fake", "CCOMM_VERBS_GID_INDEX");
}

/* As in a container that was started without /dev/infiniband. */
static void warns_once_of_nic_that_only_the_kernel_shows(rank_t *rank)
{
    static const char *const parts[] = {"", "/class", "/class/infiniband",
                                        "/class/infiniband/mlx5_0"};
    char paths[4][64] = {"/tmp/ccomm-sysfs-XXXXXX"};
    if (rank->index == 0) {
        fake_verbs()->nics[0].device.name[0] = '\0';
        check(mkdtemp(paths[0]));
        setenv("SYSFS_PATH", paths[0], 1);
        for (int i = 1; i < 4; i++) {
            snprintf(paths[i], sizeof *paths, "%.30s%s", getenv("SYSFS_PATH"), parts[i]);
            check_equal(mkdir(paths[i], 0700), 0);
        }
    }
    run_on_cpus(rank, "shows no RDMA device", "/dev/infiniband");
    for (int i = 3; rank->index == 0 && i >= 0; i--)
        check_equal(rmdir(paths[i]), 0);
}

static void warns_once_of_one_listed_nic_that_is_absent(rank_t *rank)
{
    run_on_cpus(rank, "has no fkae1", "CCOMM_VERBS_DEVICE");
}

static void warns_once_of_one_listed_nic_that_is_down(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->nics[1].port.state = IBV_PORT_DOWN;
    run_on_cpus(rank, "fake1 port 1 is not active", "CCOMM_VERBS_DEVICE");
}

static void warns_once_of_low_memlock_limit(rank_t *rank)
{
    if (rank->index == 0) {
        fake_verbs()->largest_pin = LARGE / 2;
        check_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){32 << 10, 32 << 10}), 0);
    }
    run_on_cpus(rank, "memlock limit is 32 KiB", "ulimit -l unlimited");
}

static void start_without_gpudirect(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->no_dmabuf = fake_verbs()->no_peermem = true;
    start_job(rank, CCOMM_DEVICE_CUDA, 0);
}

static void warns_once_of_no_gpudirect(rank_t *rank)
{
    start_without_gpudirect(rank);
    use_ports(rank, CCOMM_MEMORY_DEVICE, false);
    check_printed(rank, "goes by tcp, not verbs", "modprobe nvidia-peermem");
}

static void warns_once_of_gpudirect_that_loses_writes(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->gpu_writes = FAKE_WRITES_VANISH;
    start_job(rank, CCOMM_DEVICE_CUDA, 0);
    use_ports(rank, CCOMM_MEMORY_DEVICE, false);
    check_printed(rank, "goes by tcp, not verbs", "check the IOMMU and PCIe ACS");
}

static void gpu_memory_that_never_meets_the_nic_prints_nothing(rank_t *rank)
{
    start_without_gpudirect(rank);
    new_region(rank, 4096, CCOMM_MEMORY_DEVICE);
    use_ports(rank, CCOMM_MEMORY_HOST, false);
    check_printed(rank, NULL, NULL);
}

static void warns_once_of_no_relaxed_ordering(rank_t *rank)
{
    if (rank->index == 0)
        fake_verbs()->no_relaxed_ordering = true;
    run_on_cpus(rank, "cannot register host memory", "CCOMM_VERBS_RELAXED_ORDERING");
}

static void warns_once_of_queue_that_is_deeper_than_the_nic_allows(rank_t *rank)
{
    run_on_cpus(rank, "at most 8000 requests", "CCOMM_VERBS_QUEUE_DEPTH");
}

static void warns_once_of_own_queue_at_one_end_alone(rank_t *rank)
{
    start_job(rank, CCOMM_DEVICE_CPU, 0);
    use_ports(rank, CCOMM_MEMORY_HOST, rank->index == 0);
    check_printed(rank, "share a queue pair", "at both ends");
}

static void warns_once_of_gpus_that_cannot_map_each_other(rank_t *rank)
{
    start_job(rank, CCOMM_DEVICE_CUDA, rank->index % 2);
    use_ports(rank, CCOMM_MEMORY_DEVICE, false);
    check_printed(rank, "cannot map each other's memory", "enable peer access");
}

static void warns_once_of_gpu_memory_that_a_cpu_rank_cannot_map(rank_t *rank)
{
    start_job(rank, rank->index == 0 ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU, 0);
    use_ports(rank, CCOMM_MEMORY_DEVICE, false);
    check_printed(rank, "is not mapped", "CCOMM_MEMORY_HOST");
}

static void warns_once_of_containers_that_split_a_host(rank_t *rank)
{
    if (access("/proc/sys/kernel/random/boot_id", R_OK) != 0)
        rank_skip(rank, "this kernel shows no boot id");
    network_namespace = rank->index % 2 ? "net:[1]" : "net:[2]";
    start_job(rank, CCOMM_DEVICE_CUDA, 0);
    use_ports(rank, CCOMM_MEMORY_DEVICE, false);
    check_printed(rank, "not a network namespace", "--network=host");
}

static void warns_once_of_cpu_in_place_of_a_gpu(rank_t *rank)
{
    has_nvidia_device = true;
    unsetenv("CUDA_VISIBLE_DEVICES");
    start_job(rank, CCOMM_DEVICE_AUTO, 0);
    check_printed(rank, "the context uses the CPU", "nvidia-smi");
}

/* Each gets a new process, and with it new fakes and a new record of what was printed. */
#define JOB_OF(size, function, variables)                          \
    {RANK_TEST(function), .ranks = (size),                         \
     .flags = RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_THREADS, \
     .environment = "CCOMM_LOG= SYSFS_PATH=/dev/null " variables}
#define JOB(function, variables) JOB_OF(RANKS, function, variables)

static const rank_test_t silences[] = {
    JOB(healthy_job_prints_nothing, ""),
    JOB(healthy_job_on_one_node_prints_nothing, "CCOMM_RANKS_PER_NODE=0"),
    JOB(spare_port_without_a_cable_prints_nothing, ""),
    JOB(machine_without_a_nic_prints_nothing, ""),
    JOB_OF(2, error_that_a_status_reports_is_not_printed, ""),
    JOB(log_that_is_off_silences_a_warning, "CCOMM_LOG=off"),
    JOB(doing_without_rdma_on_purpose_prints_nothing, "CCOMM_VERBS_DEVICE=none"),
    JOB(forcing_tcp_prints_nothing, "CCOMM_LINK=tcp"),
    JOB(gpu_memory_that_never_meets_the_nic_prints_nothing, ""),
    {0},
};

static const rank_test_t warnings[] = {
    JOB(warns_once_of_nics_that_are_down, ""),
    JOB(warns_once_of_nics_that_cannot_reach_each_other, ""),
    JOB(warns_once_of_nic_that_only_the_kernel_shows, ""),
    JOB(warns_once_of_one_listed_nic_that_is_absent, "CCOMM_VERBS_DEVICE=fake0,fkae1"),
    JOB(warns_once_of_one_listed_nic_that_is_down, "CCOMM_VERBS_DEVICE=fake0,fake1"),
    JOB(warns_once_of_low_memlock_limit, ""),
    JOB(warns_once_of_no_gpudirect, ""),
    JOB(warns_once_of_gpudirect_that_loses_writes, ""),
    JOB(warns_once_of_no_relaxed_ordering, "CCOMM_VERBS_RELAXED_ORDERING=1"),
    JOB(warns_once_of_queue_that_is_deeper_than_the_nic_allows, "CCOMM_VERBS_QUEUE_DEPTH=8192"),
    JOB(warns_once_of_own_queue_at_one_end_alone, ""),
    JOB(warns_once_of_gpus_that_cannot_map_each_other,
        "CCOMM_RANKS_PER_NODE=0 FAKE_CUDA_NO_PEER_ACCESS=1"),
    JOB(warns_once_of_gpu_memory_that_a_cpu_rank_cannot_map, "CCOMM_RANKS_PER_NODE=0"),
    JOB(warns_once_of_containers_that_split_a_host, ""),
    JOB_OF(1, warns_once_of_cpu_in_place_of_a_gpu, "FAKE_CUDA_GPUS=0"),
    {0},
};

int main(int argc, char **argv)
{
    fake_verbs(); /* Loaded before any thread: ThreadSanitizer cannot see the loader's lock. */
    return ranks_main(argc, argv, (const rank_test_t *[]){silences, warnings, NULL});
}
