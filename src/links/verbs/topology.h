#ifndef CC_LINKS_VERBS_TOPOLOGY_H
#define CC_LINKS_VERBS_TOPOLOGY_H

/*
 * How near two devices are, given their sysfs folders. Each PCI bridge above both counts for more
 * than a common NUMA node. 0 if they share neither, or if one is unknown.
 */
int cc_pci_nearness(const char *first, const char *second);

#endif
