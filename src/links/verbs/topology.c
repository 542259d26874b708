#include "links/verbs/topology.h"

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Gives -1 if the device lacks the attribute. */
static long read_attribute(const char *device, const char *name)
{
    char text[PATH_MAX + NAME_MAX];
    snprintf(text, sizeof text, "%s/%s", device, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return -1;
    long value = fgets(text, sizeof text, file) ? strtol(text, NULL, 0) : -1;
    fclose(file);
    return value;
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
    long node = read_attribute(first_path, "numa_node");
    bool same_node = node >= 0 && node == read_attribute(second_path, "numa_node");
    return 2 * common_bridges(first_path, second_path) + same_node;
}

/*
 * Gives the vendor and the base class, or -1. The class tells a GPU from its vendor's bridges,
 * switches and audio functions.
 */
static long kind_of(const char *device)
{
    long vendor = read_attribute(device, "vendor");
    long class_code = read_attribute(device, "class");
    return vendor < 0 || class_code < 0 ? -1 : vendor << 8 | class_code >> 16;
}

void cc_pci_visit_alike(const char *sysfs, const char *address, cc_pci_device_fn *visit, void *data)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/bus/pci/devices/%s", sysfs, address);
    long kind = kind_of(path);
    snprintf(path, sizeof path, "%s/bus/pci/devices", sysfs);
    DIR *folder = kind < 0 ? NULL : opendir(path);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        snprintf(path, sizeof path, "%s/bus/pci/devices/%s", sysfs, entry->d_name);
        if (kind_of(path) == kind)
            visit(data, entry->d_name);
    }
    closedir(folder);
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
