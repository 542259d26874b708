#include "links/verbs/topology.h"

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long numa_node(const char *device)
{
    char text[PATH_MAX + sizeof "/numa_node"];
    snprintf(text, sizeof text, "%s/numa_node", device);
    FILE *file = fopen(text, "re");
    if (!file)
        return -1;
    long node = fgets(text, sizeof text, file) ? strtol(text, NULL, 10) : -1;
    fclose(file);
    return node;
}

/* A sysfs path goes down the PCI tree, as in /sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0. */
static int common_bridges(const char *first, const char *second)
{
    const char *root = strstr(first, "/pci");
    int bridges = 0;
    for (size_t i = 0; root && first[i] && first[i] == second[i]; i++)
        bridges += first[i] == '/' && first + i > root;
    return bridges;
}

int cc_pci_nearness(const char *first, const char *second)
{
    char first_path[PATH_MAX];
    char second_path[PATH_MAX];
    if (!realpath(first, first_path) || !realpath(second, second_path))
        return 0;
    long node = numa_node(first_path);
    bool same_node = node >= 0 && node == numa_node(second_path);
    return 2 * common_bridges(first_path, second_path) + same_node;
}

bool cc_kernel_shows_nic(const cc_settings_t *settings)
{
    /* libibverbs looks for sysfs in the same way. */
    const char *sysfs = secure_getenv("SYSFS_PATH");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/class/infiniband", sysfs ? sysfs : "/sys");
    DIR *folder = opendir(path);
    if (!folder)
        return false;
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(folder));)
        found = entry->d_name[0] != '.' && cc_name_list_match(&settings->verbs_device.list,
                                                              entry->d_name, 0) >= CC_MATCH_PREFIX;
    closedir(folder);
    return found;
}
