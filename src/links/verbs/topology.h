/* What can be known about NICs without libibverbs, so that a build without it has this too. */
#ifndef CC_LINKS_VERBS_TOPOLOGY_H
#define CC_LINKS_VERBS_TOPOLOGY_H

#include "base/settings.h"

enum {
    CC_NIC_NAME_BYTES = 176
};

/* Describes one port of a NIC. Its texts are valid only during the call that receives it. */
typedef struct cc_nic_port {
    const char *device;
    int port;            /* 0 if the whole device was passed over. */
    const char *problem; /* Why ccomm cannot use it. The rest is set only if this is null. */
    const char *type;    /* "InfiniBand", "RoCE v1" or "RoCE v2". */
    int gid_index;
    const char *gid;
    double gigabits;
} cc_nic_port_t;

typedef void cc_nic_port_fn(void *data, const cc_nic_port_t *port);

/*
 * Gives how near two devices are, from their sysfs folders. Each PCI bridge above both counts for
 * more than a common NUMA node. It is 0 if they share neither, or if one is unknown.
 */
int cc_pci_nearness(const char *first, const char *second);

typedef void cc_pci_device_fn(void *data, const char *address);

/*
 * Visits, in any order, the host's PCI devices of the same vendor and class as the one at
 * `address`, itself included. It visits none if sysfs does not describe that one.
 */
void cc_pci_visit_alike(const char *sysfs, const char *address, cc_pci_device_fn *visit,
                        void *data);

/*
 * Whether the kernel has an RDMA device that CCOMM_VERBS_DEVICE allows. It shows even those that
 * libibverbs cannot open, for want of a provider or of /dev/infiniband.
 */
bool cc_kernel_shows_nic(const cc_settings_t *settings);

/* Whether CCOMM_VERBS_DEVICE lists NICs to use, rather than ones to avoid. */
static inline bool cc_nics_are_named(const cc_settings_t *settings)
{
    return settings->verbs_device.list.count > 0 && !settings->verbs_device.list.excludes;
}

/* Refuses CCOMM_VERBS_DEVICE, with this thread's error text as the reason. */
#define cc_fail_named_nics(settings)                                             \
    cc_fail(CCOMM_ERR_INVALID,                                                   \
            "CCOMM_VERBS_DEVICE is \"%.200s\", but %s; correct it, or unset it", \
            (settings)->verbs_device.text, ccomm_last_error())

#endif
