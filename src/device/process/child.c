#include "device/process/child.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/socket.h"

/* Linux 6.3 and later may need this flag for a file that is to run, and older kernels refuse it. */
#ifndef MFD_EXEC
#define MFD_EXEC 0x10U
#endif

/* A driver can take a while to let go of a killed process. */
#define KILL_TIMEOUT (10 * CC_SECOND)
#define LONGEST_SLEEP (10 * CC_MILLISECOND)

#define FILE_REMEDY "set CCOMM_PROXY_PROGRAM to the installed libexec/ccomm/ccomm-proxy"

static bool write_image(int fd, const cc_program_t *program)
{
    /* The kernel would enforce this limit by killing the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && program->image_bytes > limit.rlim_cur) {
        errno = EFBIG;
        return false;
    }
    for (size_t done = 0; done < program->image_bytes;) {
        ssize_t written = write(fd, program->image + done, program->image_bytes - done);
        if (written < 0 && errno != EINTR)
            return false;
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

static ccomm_status_t open_image(const cc_program_t *program, int *file)
{
    int fd = memfd_create("ccomm-proxy", MFD_CLOEXEC | MFD_EXEC);
    if (fd < 0 && errno == EINVAL)
        fd = memfd_create("ccomm-proxy", MFD_CLOEXEC);
    if (fd >= 0 && write_image(fd, program)) {
        *file = fd;
        return CCOMM_OK;
    }
    cc_describe_errno("cannot put the program of the proxy process in memory");
    if (fd >= 0)
        close(fd);
    return cc_fail(CCOMM_ERR_SYSTEM, "%s; " FILE_REMEDY, ccomm_last_error());
}

/*
 * posix_spawn() runs no fork handler and copies no page table, so it is safe beside other threads
 * and pinned memory. The child starts with its signals blocked, because a terminal or a scheduler
 * signals all of a job's processes, and the owner may handle the signal and go on.
 */
static int spawn(const char *path, int socket, pid_t *pid)
{
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    if (error == 0)
        error = posix_spawn(pid, path, &actions, &attributes,
                            (char *[]){(char *)"ccomm-proxy", NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return error;
}

static ccomm_status_t spawn_file(const char *path, int socket, pid_t *pid)
{
    errno = spawn(path, socket, pid);
    if (errno != 0)
        return cc_fail_errno("cannot start %s, which CCOMM_PROXY_PROGRAM names", path);
    return CCOMM_OK;
}

static ccomm_status_t spawn_image(const cc_program_t *program, int socket, pid_t *pid)
{
    int file;
    ccomm_status_t status = open_image(program, &file);
    if (status != CCOMM_OK)
        return status;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    errno = spawn(path, socket, pid);
    if (errno != 0) {
        cc_describe_errno("cannot start the proxy process from memory");
        status = cc_fail(CCOMM_ERR_SYSTEM, "%s; " FILE_REMEDY, ccomm_last_error());
    }
    close(file);
    return status;
}

ccomm_status_t cc_child_start(const cc_program_t *program, pid_t *pid, int *fd)
{
    int ends[2];
    ccomm_status_t status = cc_socket_pair(ends);
    if (status != CCOMM_OK)
        return status;
    /* Whoever starts a set-user-ID program must not get to choose what runs with its rights. */
    bool runs_file = *program->path && !getauxval(AT_SECURE);
    status =
        runs_file ? spawn_file(program->path, ends[1], pid) : spawn_image(program, ends[1], pid);
    close(ends[1]);
    if (status == CCOMM_OK)
        *fd = ends[0];
    else
        close(ends[0]);
    return status;
}

/* Gives what waitpid() does: the id, 0 at the deadline, or -1 if the application collected it. */
static pid_t collect(pid_t pid, uint64_t deadline, int *how)
{
    uint64_t since = cc_now();
    pid_t found;
    while ((found = waitpid(pid, how, WNOHANG)) == 0 && cc_now() < deadline) {
        uint64_t length = 100 * CC_MICROSECOND + (cc_now() - since) / 4;
        cc_sleep(length < LONGEST_SLEEP ? length : LONGEST_SLEEP);
    }
    return found;
}

bool cc_child_finish(pid_t pid, uint64_t deadline)
{
    int how = 0;
    pid_t found = collect(pid, deadline, &how);
    if (found == 0) {
        /* It has not been collected, so its id cannot have passed to another process. */
        kill(pid, SIGKILL);
        collect(pid, cc_deadline_after(KILL_TIMEOUT), &how);
        cc_describe("it did not exit, and was killed");
    } else if (found < 0) {
        cc_describe("it has ended");
    } else if (WIFSIGNALED(how)) {
        cc_describe("it was killed by signal %d%s", WTERMSIG(how),
                    WTERMSIG(how) == SIGKILL ? ", as when the host runs out of memory" : "");
    } else {
        cc_describe("it exited with status %d", WEXITSTATUS(how));
    }
    return found != 0 && how == 0;
}
