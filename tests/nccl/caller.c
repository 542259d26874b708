/* A program that was built for the real NCCL. It succeeds only if ccomm serves it. */
#include <nccl.h>
#include <stdio.h>

int main(void)
{
    ncclComm_t comm;
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    float input = 3;
    float output = 0;
    ncclResult_t result = ncclGetUniqueId(&id);
    if (result == ncclSuccess)
        result = ncclCommInitRankConfig(&comm, 1, id, 0, &config);
    if (result == ncclSuccess)
        result = pncclAllReduce(&input, &output, 1, ncclFloat, ncclSum, comm, NULL);
    if (result == ncclSuccess)
        result = ncclCommDestroy(comm);
    printf("%s, and the sum is %g\n", ncclGetErrorString(result), output);
    return result != ncclSuccess || output != input;
}
