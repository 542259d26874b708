/* libc has no wrappers for the memory policy's system calls, so they go through syscall(). */
#include "device/numa.h"

#include <limits.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MOST_NODES = 1024,
    NODES_PER_WORD = CHAR_BIT * sizeof(unsigned long),
    LINE_BYTES = 4096, /* Enough for every other CPU of a cpu_set_t. */
};

/* SYSFS_PATH moves sysfs, as it does for libibverbs and so for the choice of a NIC. */
static bool read_line(const char *folder, const char *entry, const char *attribute,
                      char line[LINE_BYTES])
{
    const char *sysfs = secure_getenv("SYSFS_PATH");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s/%s", sysfs ? sysfs : "/sys", folder, entry, attribute);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool is_read = fgets(line, LINE_BYTES, file);
    fclose(file);
    return is_read;
}

int cc_numa_node_of(const char *pci_address)
{
    char line[LINE_BYTES];
    if (!*pci_address || !read_line("bus/pci/devices", pci_address, "numa_node", line))
        return -1;
    char *end;
    long node = strtol(line, &end, 10);
    return end != line && node >= 0 && node < MOST_NODES ? (int)node : -1;
}

/* Reads a list such as 0-15,32-47,63. */
static void parse_cpu_list(const char *list, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    for (char *end; *list >= '0' && *list <= '9'; list = end + (*end == ',')) {
        unsigned long first = strtoul(list, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, cpus);
    }
}

bool cc_numa_bind_thread(int node)
{
    char name[32];
    char line[LINE_BYTES];
    cpu_set_t allowed;
    snprintf(name, sizeof name, "node%d", node);
    if (node < 0 || !read_line("devices/system/node", name, "cpulist", line) ||
        sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return false;
    cpu_set_t near;
    parse_cpu_list(line, &near);
    CPU_AND(&near, &near, &allowed);
    return CPU_COUNT(&near) > 0 && sched_setaffinity(0, sizeof near, &near) == 0;
}

bool cc_numa_prefer(int node)
{
    int mode;
    if (node < 0 || syscall(SYS_get_mempolicy, &mode, NULL, 0UL, NULL, 0UL) != 0 ||
        mode != MPOL_DEFAULT)
        return false;
    unsigned long nodes[MOST_NODES / NODES_PER_WORD] = {0};
    nodes[node / NODES_PER_WORD] = 1UL << node % NODES_PER_WORD;
    /* The kernel reads one bit fewer than it is told. It refuses a node outside the cpuset. */
    return syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes, MOST_NODES + 1UL) == 0;
}

void cc_numa_end_preference(void)
{
    syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0UL);
}
