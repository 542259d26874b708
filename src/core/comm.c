/* What the library and its user can ask about a communicator's ranks. */
#include "core/comm.h"

#include <ccomm/group.h>

#include <string.h>

#include "base/handle.h"
#include "base/sized.h"

CCOMM_STATIC_ASSERT(sizeof(cc_peer_info_t) <= CC_PEER_INFO_BYTES);

#define cc_fail_joining(function)                                                            \
    cc_fail(CCOMM_ERR_INVALID,                                                               \
            "%s: ranks are still joining: call ccomm_comm_test() until it returns CCOMM_OK", \
            function)

cc_peer_info_t cc_comm_peer_info(const cc_comm_t *comm, int rank)
{
    cc_peer_info_t peer_info;
    memcpy(&peer_info, cc_bootstrap_peer_info(comm->bootstrap, rank), sizeof peer_info);
    return peer_info;
}

ccomm_status_t cc_comm_check_rank(const cc_comm_t *comm, int rank)
{
    if (rank < 0 || rank >= comm->size)
        return cc_fail(CCOMM_ERR_RANGE, "there is no rank %d: the communicator has ranks 0 to %d",
                       rank, comm->size - 1);
    return CCOMM_OK;
}

ccomm_status_t cc_comm_use_in(const char *function, const void *handle, cc_comm_t **used)
{
    cc_comm_t *comm = cc_handle_use_in(function, handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_bootstrap_test(comm->bootstrap);
    if (status == CCOMM_OK && comm->size == 0)
        status = cc_fail(CCOMM_ERR_INVALID,
                         "%s: this child of CCOMM_NO_COLOR has no ranks: destroy it", function);
    if (status == CCOMM_OK) {
        *used = comm;
        return CCOMM_OK;
    }
    cc_handle_unuse(handle);
    return status == CCOMM_PENDING ? cc_fail_joining(function) : status;
}

/* A child learns its rank and size as it forms. Any other communicator has them from the start. */
static ccomm_status_t rank_and_size(const char *function, ccomm_comm_t *handle, int *rank,
                                    int *size)
{
    cc_comm_t *comm = cc_handle_use_in(function, handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = comm->is_child ? cc_bootstrap_test(comm->bootstrap) : CCOMM_OK;
    if (status == CCOMM_OK) {
        *rank = comm->rank;
        *size = comm->size;
    }
    cc_handle_unuse(handle);
    return status == CCOMM_PENDING ? cc_fail_joining(function) : status;
}

ccomm_status_t ccomm_comm_rank(ccomm_comm_t *handle, int *rank)
{
    return rank ? rank_and_size(__func__, handle, rank, &(int){0}) : cc_fail_null("rank");
}

ccomm_status_t ccomm_comm_size(ccomm_comm_t *handle, int *size)
{
    return size ? rank_and_size(__func__, handle, &(int){0}, size) : cc_fail_null("size");
}

ccomm_status_t ccomm_comm_context(ccomm_comm_t *handle, ccomm_context_t **context)
{
    if (!context)
        return cc_fail_null("context");
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    *context = comm->context->handle;
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

static ccomm_rank_info_t locate(const cc_comm_t *comm, int rank)
{
    cc_peer_info_t peer_info = cc_comm_peer_info(comm, rank);
    ccomm_rank_info_t info = {.node = cc_bootstrap_node(comm->bootstrap, rank),
                              .device_kind = peer_info.device_kind};
    for (int other = 0; other < comm->size; other++) {
        int node = cc_bootstrap_node(comm->bootstrap, other);
        if (node >= info.node_count)
            info.node_count = node + 1;
        info.local_size += node == info.node;
        info.local_rank += node == info.node && other < rank;
        cc_peer_info_t theirs = cc_comm_peer_info(comm, other);
        info.ranks_on_device += peer_info.device_kind == CCOMM_DEVICE_CPU
                                    ? other == rank
                                    : memcmp(peer_info.device_uuid, theirs.device_uuid,
                                             sizeof peer_info.device_uuid) == 0;
    }
    return info;
}

ccomm_status_t ccomm_comm_rank_info(ccomm_comm_t *handle, int rank, ccomm_rank_info_t *info)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = cc_comm_check_rank(comm, rank);
    if (status == CCOMM_OK) {
        ccomm_rank_info_t full = locate(comm, rank);
        status = cc_sized_write("ccomm_rank_info_t", &full, sizeof full, info);
    }
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_lost_ranks(ccomm_comm_t *handle, unsigned losses, int *ranks,
                                     int capacity, int *count)
{
    if (!count)
        return cc_fail_null("count");
    if (!ranks && capacity > 0)
        return cc_fail_null("ranks");
    if (capacity < 0)
        return cc_fail(CCOMM_ERR_INVALID, "`capacity` is %d: give 0 or more", capacity);
    if (losses == 0)
        return cc_fail(CCOMM_ERR_INVALID, "`losses` is 0: combine values of ccomm_loss_t");
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    *count = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        if (!(cc_bootstrap_loss(comm->bootstrap, rank) & losses))
            continue;
        if (*count < capacity)
            ranks[*count] = rank;
        ++*count;
    }
    cc_handle_unuse(handle);
    return CCOMM_OK;
}
