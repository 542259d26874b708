/*
 * The processes of a launcher meet, and each offers a region of memory to its neighbour. There is
 * no kernel, so a C compiler builds it for GPU and CPU ranks alike.
 */
#include "common.h"

/* Gives the next rank's region. */
static ccomm_memory_t *share_around_ring(ccomm_comm_t *comm, ccomm_memory_t *mine, int previous,
                                         int next)
{
    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    check(ccomm_setup_begin(comm, 0, &setup));
    ccomm_setup_share(setup, previous, mine);
    ccomm_setup_import(setup, next, &theirs);
    check(ccomm_setup_finish(setup));
    return theirs;
}

static void look_into(ccomm_memory_t *theirs, int rank)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check(ccomm_memory_info(theirs, &info));
    if (!info.address) {
        printf("rank %d needs a port to reach rank %d\n", rank, info.peer);
        return;
    }
    int number;
    check(ccomm_memory_read(theirs, 0, &number, sizeof number));
    printf("rank %d maps the memory of rank %d, and reads %d\n", rank, info.peer, number);
}

int main(void)
{
    ccomm_launcher_info_t job = CCOMM_LAUNCHER_INFO_INIT;
    check(ccomm_launcher_info(&job));
    ccomm_context_t *context = open_context(CCOMM_DEVICE_AUTO, job.local_rank);

    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = job.rank;
    config.size = job.size;
    ccomm_comm_t *comm;
    check(ccomm_comm_create(context, &config, &comm));
    printf("rank %d of %d is on the %s\n", job.rank, job.size, is_on_gpu(context) ? "GPU" : "CPU");

    int number = 100 + job.rank;
    ccomm_memory_t *mine;
    check(ccomm_memory_alloc(context, sizeof number, CCOMM_MEMORY_DEVICE, &mine));
    check(ccomm_memory_write(mine, 0, &number, sizeof number));

    int previous = (job.rank + job.size - 1) % job.size;
    int next = (job.rank + 1) % job.size;
    look_into(share_around_ring(comm, mine, previous, next), job.rank);

    check(ccomm_comm_barrier(comm));
    check(ccomm_context_destroy(context));
    return EXIT_SUCCESS;
}
