/* A caller of NCCL. It declares what it needs, so that it builds where there is no nccl.h. */
#include <stdio.h>

struct ncclComm;
int ncclCommInitAll(struct ncclComm **comms, int size, const int *devices);
int ncclBroadcast(const void *send, void *receive, size_t count, int type, int root,
                  struct ncclComm *comm, void *stream);
int ncclCommDestroy(struct ncclComm *comm);
const char *ncclGetLastError(struct ncclComm *comm);

int main(void)
{
    const int int8 = 0;
    const signed char sent = 42;
    signed char received = 0;
    struct ncclComm *comm;
    if (ncclCommInitAll(&comm, 1, NULL) ||
        ncclBroadcast(&sent, &received, 1, int8, 0, comm, NULL) || ncclCommDestroy(comm)) {
        puts(ncclGetLastError(NULL));
        return 1;
    }
    printf("NCCL's API delivered %d\n", received);
    return 0;
}
