/* Starts an example's ranks as child processes, which meet by an id. */
#ifndef PROCESSES_H
#define PROCESSES_H

#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

/* The example itself. */
static void run_process(const ccomm_comm_config_t *config);

/* Call it first, because neither CUDA nor the id's thread survives a fork. */
static void start_processes(int size, pid_t *processes)
{
    ccomm_id_t id;
    int id_pipe[2];
    require(pipe(id_pipe) == 0, "cannot open a pipe");
    for (int rank = 0; rank < size; rank++) {
        processes[rank] = fork();
        require(processes[rank] >= 0, "cannot start a process");
        if (processes[rank] > 0)
            continue;
        close(id_pipe[1]);
        require(read(id_pipe[0], &id, sizeof id) == (ssize_t)sizeof id, "no id came");
        ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
        config.rank = rank;
        config.size = size;
        config.id = &id;
        run_process(&config);
        exit(EXIT_SUCCESS);
    }
    check(ccomm_id_create(&id));
    for (int rank = 0; rank < size; rank++)
        require(write(id_pipe[1], &id, sizeof id) == (ssize_t)sizeof id, "cannot send the id");
}

/* Gives the status of waitpid(), which is 0 for success. */
static int await_process(pid_t process)
{
    int status = -1;
    waitpid(process, &status, 0);
    return status;
}

#endif
