/* Messages and collectives between the ranks' hosts, which the bootstrap's sockets carry. */
#include "base/handle.h"
#include "core/errors.h"

ccomm_status_t ccomm_comm_send(ccomm_comm_t *handle, int peer, uint32_t tag, const void *data,
                               size_t bytes)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = cc_bootstrap_send(comm->bootstrap, peer, tag, data, bytes);
    /* The message may yet arrive, and the peer would then take a second try for the next one. */
    if (status == CCOMM_ERR_TIMEOUT)
        cc_comm_drop_peer(comm, peer, status);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_receive(ccomm_comm_t *handle, int peer, uint32_t tag, void *data,
                                  size_t bytes)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = cc_bootstrap_receive(comm->bootstrap, peer, tag, data, bytes);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_all_gather(ccomm_comm_t *handle, const void *mine, void *all,
                                     size_t bytes)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = cc_bootstrap_all_gather(comm->bootstrap, mine, all, bytes);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_barrier(ccomm_comm_t *handle)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = cc_bootstrap_barrier(comm->bootstrap);
    cc_handle_unuse(handle);
    return status;
}
