/*
 * Where a context puts its proxy and its host memory, with the fake driver and a fake sysfs. The
 * affinities and memory policies are the kernel's own.
 */
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "verbs/fixture.h"

static char sysfs[] = "/tmp/ccomm-numa-XXXXXX";
static cpu_set_t allowed;
static int cpus[2]; /* The first two of them. */
static atomic_int policy_at_allocation;

/* Gives -1 where the kernel or a sandbox has no memory policies. */
static int memory_policy(void)
{
    int mode = -1;
    syscall(SYS_get_mempolicy, &mode, NULL, 0UL, NULL, 0UL);
    return mode;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
__typeof__(fallocate) __real_fallocate;
__typeof__(fallocate) __wrap_fallocate;

int __wrap_fallocate(int fd, int mode, off_t offset, off_t bytes)
{
    policy_at_allocation = memory_policy();
    return __real_fallocate(fd, mode, offset, bytes);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void write_attribute(const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", sysfs, name);
    for (char *slash = path + strlen(sysfs); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    check(file && fprintf(file, "%s\n", text) > 0 && fclose(file) == 0);
}

static void find_two_cpus(rank_t *rank)
{
    check_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    if (CPU_COUNT(&allowed) < 2)
        rank_skip(rank, "it needs two CPUs");
    for (int cpu = 0, found = 0; found < 2; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            cpus[found++] = cpu;
}

static cpu_set_t only(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    return set;
}

static cpu_set_t affinity_of_proxy(void)
{
    glob_t threads;
    cpu_set_t affinity;
    CPU_ZERO(&affinity);
    check_equal(glob("/proc/self/task/*/comm", 0, NULL, &threads), 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(threads.gl_pathv[i], "re");
        if (!file)
            continue;
        pid_t thread = (pid_t)strtol(threads.gl_pathv[i] + strlen("/proc/self/task/"), NULL, 10);
        if (fgets(name, sizeof name, file) && strcmp(name, "ccomm-proxy\n") == 0)
            check_equal(sched_getaffinity(thread, sizeof affinity, &affinity), 0);
        fclose(file);
    }
    globfree(&threads);
    return affinity;
}

/* Uses a port with the GPU on `node`. Of this process's CPUs, node 0 has only the second. */
static void use_a_port(rank_t *rank, ccomm_device_kind_t kind, const char *node)
{
    char list[64];
    snprintf(list, sizeof list, "4000,%d-%d,5000-5003", cpus[1], cpus[1]);
    check(mkdtemp(sysfs));
    setenv("SYSFS_PATH", sysfs, 1);
    write_attribute("bus/pci/devices/0000:a0:00.0/numa_node", node);
    write_attribute("devices/system/node/node0/cpulist", list);
    ports_t ports;
    rank->peer = rank->index;
    start_rank(rank, kind, 0);
    check_ok(try_a_port(rank, &ports));
    exchange(rank, &ports, 1000);
    check_equal(nftw(sysfs, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

static void check_proxy_on(cpu_set_t wanted)
{
    cpu_set_t affinity = affinity_of_proxy();
    check(CPU_EQUAL(&affinity, &wanted));
}

static void proxy_alone_moves_to_the_gpus_node(rank_t *rank)
{
    find_two_cpus(rank);
    use_a_port(rank, CCOMM_DEVICE_CUDA, "0");
    check_proxy_on(only(cpus[1]));
    cpu_set_t own;
    check_equal(sched_getaffinity(0, sizeof own, &own), 0);
    check(CPU_EQUAL(&own, &allowed));
}

static void proxy_stays_within_the_ranks_affinity(rank_t *rank)
{
    find_two_cpus(rank);
    cpu_set_t first = only(cpus[0]);
    check_equal(sched_setaffinity(0, sizeof first, &first), 0);
    use_a_port(rank, CCOMM_DEVICE_CUDA, "0");
    check_proxy_on(first);
}

static void proxy_cpu_wins(rank_t *rank)
{
    char text[16];
    find_two_cpus(rank);
    snprintf(text, sizeof text, "%d", cpus[0]);
    setenv("CCOMM_PROXY_CPU", text, 1);
    use_a_port(rank, CCOMM_DEVICE_CUDA, "0");
    check_proxy_on(only(cpus[0]));
}

static void check_nothing_is_bound(rank_t *rank, ccomm_device_kind_t kind, const char *node)
{
    find_two_cpus(rank);
    use_a_port(rank, kind, node);
    check_proxy_on(allowed);
    check_equal(policy_at_allocation, memory_policy());
}

static void setting_binds_nothing(rank_t *rank)
{
    check_nothing_is_bound(rank, CCOMM_DEVICE_CUDA, "0");
}

static void cpu_rank_binds_nothing(rank_t *rank)
{
    check_nothing_is_bound(rank, CCOMM_DEVICE_CPU, "0");
}

static void gpu_without_a_node_binds_nothing(rank_t *rank)
{
    check_nothing_is_bound(rank, CCOMM_DEVICE_CUDA, "-1");
}

static void node_that_the_kernel_refuses_is_harmless(rank_t *rank)
{
    check_nothing_is_bound(rank, CCOMM_DEVICE_CUDA, "1023");
}

static void set_policy_for_node_0(rank_t *rank, int mode)
{
    if (syscall(SYS_set_mempolicy, mode, &(unsigned long){1}, 2UL) != 0)
        rank_skip(rank, "it needs memory policies, and node 0");
}

static void host_memory_prefers_the_gpus_node_and_the_policy_is_restored(rank_t *rank)
{
    set_policy_for_node_0(rank, MPOL_PREFERRED);
    check_equal(syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0UL), 0);
    use_a_port(rank, CCOMM_DEVICE_CUDA, "0");
    check_equal(policy_at_allocation, MPOL_PREFERRED);
    check_equal(memory_policy(), MPOL_DEFAULT);
}

static void programs_own_memory_policy_is_kept(rank_t *rank)
{
    set_policy_for_node_0(rank, MPOL_INTERLEAVE);
    use_a_port(rank, CCOMM_DEVICE_CUDA, "0");
    check_equal(policy_at_allocation, MPOL_INTERLEAVE);
    check_equal(memory_policy(), MPOL_INTERLEAVE);
}

#define LONE_TEST(function) \
    RANK_TEST(function), .ranks = 1, .flags = RANKS_NO_CONTEXT | RANKS_FRESH | RANKS_ONLY_THREADS

static const rank_test_t tests[] = {
    {LONE_TEST(proxy_alone_moves_to_the_gpus_node)},
    {LONE_TEST(proxy_stays_within_the_ranks_affinity)},
    {LONE_TEST(proxy_cpu_wins)},
    {LONE_TEST(setting_binds_nothing), .environment = "CCOMM_NUMA_BIND=0"},
    {LONE_TEST(cpu_rank_binds_nothing)},
    {LONE_TEST(gpu_without_a_node_binds_nothing)},
    {LONE_TEST(node_that_the_kernel_refuses_is_harmless)},
    {LONE_TEST(host_memory_prefers_the_gpus_node_and_the_policy_is_restored)},
    {LONE_TEST(programs_own_memory_policy_is_kept)},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
