/*
 * One of two ranks that a launcher's variables bring together. The arguments are a command that
 * returns once the network between them is cut, so that neither hears any more of the other.
 */
#include <ccomm/ccomm.h>
#include <ccomm/device.h>

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/check.h"

#define ME ccomm_team_thread()

enum {
    BYTES = 32 << 20, /* More than a socket takes. */
    WAITING = 0,      /* The ports. */
    FLUSHING = 1,
};

static void run(char **command)
{
    pid_t child;
    int status;
    check_equal(posix_spawnp(&child, command[0], NULL, NULL, command, environ), 0);
    check_equal(waitpid(child, &status, 0), child);
    check_equal(status, 0);
}

static ccomm_channel_t connect_to(int peer, ccomm_context_t *context, ccomm_comm_t *comm,
                                  ccomm_ref_t *local, ccomm_ref_t *remote)
{
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.count = 2;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *set;
    ccomm_setup_t *setup;
    check_ok(ccomm_memory_alloc(context, BYTES, CCOMM_MEMORY_HOST, &mine));
    check_ok(ccomm_setup_begin(comm, 0, &setup));
    ccomm_setup_share(setup, peer, mine);
    ccomm_setup_import(setup, peer, &theirs);
    ccomm_setup_channels(setup, peer, &config, &set);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_memory_ref(mine, local));
    check_ok(ccomm_memory_ref(theirs, remote));
    ccomm_channel_t first;
    check_ok(ccomm_channel_set_handle(set, 0, &first));
    return first;
}

int main(int argc, char **argv)
{
    check(argc > 1);
    ccomm_context_config_t context_config = CCOMM_CONTEXT_CONFIG_INIT;
    context_config.device_kind = CCOMM_DEVICE_CPU;
    ccomm_comm_config_t comm_config = CCOMM_COMM_CONFIG_INIT;
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    check_ok(ccomm_launcher_info(&launcher));
    check_origin()->rank = launcher.rank;
    check_ok(ccomm_context_create(&context_config, &context));
    check_ok(ccomm_comm_create(context, &comm_config, &comm));
    ccomm_ref_t local;
    ccomm_ref_t remote;
    ccomm_channel_t ports = connect_to(1 - launcher.rank, context, comm, &local, &remote);
    ccomm_channel_t waiting = ccomm_channel_at(ports, WAITING);
    ccomm_channel_t flushing = ccomm_channel_at(ports, FLUSHING);

    /* Rank 1 has nothing more to hear once it has signalled, so the cut may then come. */
    check_ok(launcher.rank == 0 ? ccomm_wait(ME, waiting) : ccomm_signal(ME, waiting));
    run(argv + 1);

    check_ok(ccomm_comm_set_timeout(comm, 200 * CC_MILLISECOND));
    check_ok(ccomm_put_signal(ME, flushing, remote, local, BYTES));
    check_equal(ccomm_flush(ME, flushing), CCOMM_ERR_TIMEOUT);
    check_equal(ccomm_wait(ME, waiting), CCOMM_ERR_TIMEOUT);
    check_fails(ccomm_comm_error(comm, NULL), CCOMM_ERR_TIMEOUT,
                launcher.rank == 0 ? "rank 1*(tcp)" : "rank 0*(tcp)");

    /* Far less than the set-up timeout, which destroying must not sit out. */
    uint64_t deadline = cc_deadline_after(30 * CC_SECOND);
    check_ok(ccomm_context_destroy(context));
    check(cc_now() < deadline);
    return 0;
}
