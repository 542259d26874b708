#include "bootstrap/machines.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* libc's seteuid() would change every thread. */
static bool try_to_become(uid_t user)
{
    bool changed =
        syscall(SYS_setresuid, -1, 0, -1) == 0 && syscall(SYS_setresuid, -1, user, -1) == 0;
    /* The change clears this flag, which LeakSanitizer needs. */
    prctl(PR_SET_DUMPABLE, 1);
    return changed;
}

void require_users(void)
{
    if (!try_to_become(STRANGER)) {
        print_message("skipped: only root can act as two users\n");
        skip();
    }
    become(0);
}

void become(uid_t user)
{
    assert_true(try_to_become(user));
}

home_t home_create(void)
{
    home_t home = {.path = "/tmp/ccomm-home-XXXXXX"};
    assert_non_null(mkdtemp(home.path));
    assert_int_equal(chmod(home.path, 01777), 0);
    snprintf(home.token_file, sizeof home.token_file, "%s/.ccomm-token", home.path);
    setenv("HOME", home.path, 1);
    return home;
}

void home_write(const home_t *home, const char *text)
{
    unlink(home->token_file);
    int fd = open(home->token_file, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    assert_int_equal(dprintf(fd, "%s", text), strlen(text));
    close(fd);
}

void home_remove(const home_t *home)
{
    unlink(home->token_file);
    assert_int_equal(rmdir(home->path), 0);
}

void shell(const char *format, ...)
{
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    /* NOLINTNEXTLINE(bugprone-command-processor): the commands are the tests' own. */
    if (system(command) != 0)
        fail_msg("this failed: %s", command);
}

int host_create(void)
{
    assert_int_equal(unshare(CLONE_NEWNET), 0);
    shell("ip link set dev lo up");
    int host = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    assert_true(host >= 0);
    return host;
}

void host_enter(int host)
{
    assert_int_equal(setns(host, CLONE_NEWNET), 0);
}
