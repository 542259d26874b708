/* Stands in for the libnccl.so.2 of a wheel. Its version tells it from ccomm's. */
#include "../../src/nccl/types.h"

#include "../../src/nccl/functions.h"

ncclResult_t ncclGetVersion(int *version)
{
    *version = 1;
    return ncclSuccess;
}
