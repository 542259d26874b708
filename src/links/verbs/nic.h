/* Chooses and opens the one port, of one RDMA device, that a context uses. */
#ifndef CC_LINKS_VERBS_NIC_H
#define CC_LINKS_VERBS_NIC_H

#include "links/link.h"
#include "links/verbs/library.h"
#include "links/verbs/topology.h"

/* What a peer must know to connect to a port. */
typedef struct cc_nic_address {
    char name[CC_NIC_NAME_BYTES]; /* Device, port and GID, for messages. */
    union ibv_gid gid;
    uint32_t gid_type; /* An ibv_gid_type, which also tells InfiniBand from RoCE. */
    uint32_t lid;
    uint32_t needs_global_route;
    uint32_t mtu; /* An ibv_mtu. */
    uint32_t largest_message;
    uint32_t reads_served; /* How many RDMA reads a queue pair can answer at once. */
} cc_nic_address_t;

typedef struct cc_nic {
    const cc_settings_t *settings;
    const cc_logger_t *logger;
    struct ibv_context *context;
    struct ibv_pd *pd;
    uint8_t port;
    uint8_t gid_index;
    uint32_t reads_issued; /* How many RDMA reads a queue pair can have outstanding. */
    uint32_t deepest_queue;
    _Atomic uint64_t no_retries_until; /* Until then, a connection that times out fails at once. */
    cc_nic_address_t address;
} cc_nic_t;

/* These two are the link's check_settings() and has_hardware(). */
ccomm_status_t cc_nic_check_settings(const cc_settings_t *settings, const cc_logger_t *logger);
bool cc_nic_is_present(const cc_settings_t *settings);

/*
 * Opens the best port for the context's device. Among equally good ones, `rank` decides only if
 * neither a GPU's place nor a launcher does. `visit`, which may be null, is called for each port
 * that is considered.
 */
ccomm_status_t cc_nic_open(const cc_link_params_t *params, int rank, cc_nic_port_fn *visit,
                           void *data, cc_nic_t *nic);
void cc_nic_close(cc_nic_t *nic);

void cc_write_nic_address(cc_writer_t *writer, const cc_nic_address_t *address);

/* It marks the reader as failed if it finds values that no port can have. */
cc_nic_address_t cc_read_nic_address(cc_reader_t *reader);

#endif
