#include "core/leaving.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

connection_t connect_to(ccomm_comm_t *comm, int peer, ccomm_channel_kind_t kind)
{
    connection_t made;
    ccomm_context_t *context;
    ccomm_setup_t *setup;
    check_ok(ccomm_comm_context(comm, &context));
    check_ok(ccomm_memory_alloc(context, REGION_BYTES, CCOMM_MEMORY_DEVICE, &made.mine));
    check_ok(ccomm_setup_begin(comm, 0, &setup));
    check_ok(ccomm_setup_share(setup, peer, made.mine));
    check_ok(ccomm_setup_import(setup, peer, &made.theirs));
    check_ok(kind == CCOMM_CHANNEL_PORT ? ccomm_setup_port_channels(setup, peer, 1, &made.set)
                                        : ccomm_setup_memory_channels(setup, peer, 1, &made.set));
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_memory_ref(made.mine, &made.local));
    check_ok(ccomm_memory_ref(made.theirs, &made.remote));
    check_ok(ccomm_channel_set_handle(made.set, 0, &made.channel));
    return made;
}

static bool is_stopped(pid_t process)
{
    char text[512];
    snprintf(text, sizeof text, "/proc/%d/stat", (int)process);
    FILE *file = fopen(text, "re");
    check(file && fgets(text, sizeof text, file));
    fclose(file);
    return strstr(text, ") T ") != NULL;
}

pid_t freeze_rank(rank_t *rank, int frozen)
{
    pid_t process = getpid();
    ranks_broadcast(rank, frozen, &process, sizeof process);
    if (rank->index == frozen)
        raise(SIGSTOP);
    else
        await(is_stopped(process));
    return process;
}

int main(int argc, char **argv)
{
    return ranks_main(argc, argv,
                      (const rank_test_t *[]){exit_tests, fork_tests, unreceived_tests, NULL});
}
