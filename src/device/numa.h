/*
 * Placement on a NUMA node, always within the limits that the process was given. It only affects
 * speed, so nothing here reports an error. A node of -1 means none, and has no effect.
 */
#ifndef CC_DEVICE_NUMA_H
#define CC_DEVICE_NUMA_H

#include <stdbool.h>

/* Gives the node of a PCI device, or -1 if sysfs does not tell. */
int cc_numa_node_of(const char *pci_address);

/*
 * Narrows this thread's affinity to the node's CPUs, and returns whether it did. A thread that may
 * use none of them stays as it is.
 */
bool cc_numa_bind_thread(int node);

/*
 * Has this thread's new pages come from the node while it has room, unless the thread has a memory
 * policy already. If it returns true, call cc_numa_end_preference() afterwards.
 */
bool cc_numa_prefer(int node);
void cc_numa_end_preference(void);

#endif
