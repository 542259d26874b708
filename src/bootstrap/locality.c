#include "bootstrap/locality.h"

#include <errno.h>
#include <stdlib.h>

#include "base/socket.h"

typedef struct host {
    int lowest_rank;
    int rank_count;
    int latest_node;
} host_t;

/* Some kernels keep one set of names for line and datagram sockets. */
static cc_address_t host_probe_address(uint64_t local_name)
{
    return cc_address_local(~local_name);
}

ccomm_status_t cc_host_probe_open(uint64_t local_name, int *host_probe)
{
    cc_address_t address = host_probe_address(local_name);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, &address.any, cc_address_length(&address)) != 0) {
        cc_socket_close(&fd);
        return cc_fail_errno("cannot create a Unix socket");
    }
    *host_probe = fd;
    return CCOMM_OK;
}

ccomm_status_t cc_lowest_rank_on_host(const cc_group_member_t *members, int rank, int *lowest)
{
    int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return cc_fail_errno("cannot create a Unix socket");

    ccomm_status_t status = CCOMM_OK;
    for (*lowest = 0; *lowest < rank; ++*lowest) {
        cc_address_t address = host_probe_address(members[*lowest].local_name);
        if (connect(probe, &address.any, cc_address_length(&address)) == 0)
            break;
        if (errno == ENOMEM || errno == ENOBUFS) {
            status = cc_fail_errno("cannot look for rank %d on this host", *lowest);
            break;
        }
    }
    cc_socket_close(&probe);
    return status;
}

ccomm_status_t cc_number_nodes(int *ranks, int size, int ranks_per_node)
{
    host_t *hosts = calloc((size_t)size, sizeof *hosts);
    if (!hosts)
        return cc_fail_no_memory("the list of nodes");

    int node_count = 0;
    for (int rank = 0; rank < size; rank++) {
        hosts[rank].lowest_rank = ranks[rank] == rank ? rank : hosts[ranks[rank]].lowest_rank;
        host_t *host = &hosts[hosts[rank].lowest_rank];
        if (host->rank_count == 0 || (ranks_per_node > 0 && host->rank_count % ranks_per_node == 0))
            host->latest_node = node_count++;
        host->rank_count++;
        ranks[rank] = host->latest_node;
    }
    free(hosts);
    return CCOMM_OK;
}
