#include "properties.h"

#include <string.h>

#include "../base/parse.h"

static int node_of(const cc_nccl_comm_t *comm, int rank)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_comm_rank_info(comm->core, rank, &info);
    return info.node;
}

static int greatest_common_divisor(int one, int other)
{
    while (other != 0) {
        int remainder = one % other;
        one = other;
        other = remainder;
    }
    return one;
}

int cc_nccl_lsa_size(const cc_nccl_comm_t *comm)
{
    const char *peer_access = cc_getenv("CCOMM_PEER_ACCESS");
    if (peer_access && cc_spells(peer_access, CC_NO_SPELLINGS))
        return 1;
    int size = comm->size;
    for (int rank = 1; rank < comm->size; rank++)
        if (node_of(comm, rank) != node_of(comm, rank - 1))
            size = greatest_common_divisor(size, rank);
    return size;
}

/* Zero says of each other feature that it is absent. */
static void fill_properties(const cc_nccl_comm_t *comm, ncclCommProperties_t *given)
{
    const size_t head = offsetof(ncclCommProperties_t, rank);
    ncclCommProperties_t all;
    memset(&all, 0, sizeof all);
    all.rank = comm->rank;
    all.nRanks = comm->size;
    all.cudaDev = comm->ordinal;
    all.nvmlDev = -1;
    all.nLsaTeams = comm->size / cc_nccl_lsa_size(comm);
    all.hostRmaSupport = !comm->is_on_gpu || all.nLsaTeams == 1;
    all.commHash = comm->hash;
    /* An older NCCL's struct is shorter. */
    size_t bytes = given->size < sizeof all ? given->size : sizeof all;
    memcpy((char *)given + head, (char *)&all + head, bytes - head);
}

static ncclResult_t query_properties(ncclComm_t handle, ncclCommProperties_t *properties)
{
    if (!properties)
        return cc_nccl_fail_null("properties");
    if (properties->magic != NCCL_API_MAGIC ||
        properties->size < offsetof(ncclCommProperties_t, rank))
        return cc_nccl_fail(
            ncclInvalidUsage,
            "give an ncclCommProperties_t that starts as NCCL_COMM_PROPERTIES_INITIALIZER");
    cc_nccl_comm_t *comm;
    ncclResult_t result = cc_nccl_comm_find(handle, &comm);
    if (result != ncclSuccess)
        return result;
    cc_nccl_lock();
    result = cc_nccl_comm_check_formed(comm);
    cc_nccl_unlock();
    if (result == ncclSuccess)
        fill_properties(comm, properties);
    return cc_nccl_comm_release(comm, result);
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties)
{
    return cc_nccl_report(__func__, query_properties(comm, properties));
}
CC_NCCL_PROFILING_NAME(ncclCommQueryProperties);
