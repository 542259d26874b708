#include "failure/failing_calls.h"

#include <errno.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

atomic_int call_fails_after;
_Atomic(const char *) failed_call;

static bool fails_now(const char *name)
{
    int left = call_fails_after;
    while (left > 0 && !atomic_compare_exchange_weak(&call_fails_after, &left, left - 1))
        continue;
    if (left == 1)
        failed_call = name;
    return left == 1;
}

/* CMake reads the names from the lines below, and has the linker send those calls here. */
#define FAILS(type, name, result, error, parameters, arguments) \
    type __real_##name parameters;                              \
    type __wrap_##name parameters;                              \
    type __wrap_##name parameters                               \
    {                                                           \
        if (!fails_now(#name))                                  \
            return __real_##name arguments;                     \
        errno = error;                                          \
        return result;                                          \
    }

typedef void *(*run_fn)(void *);

FAILS(void *, malloc, NULL, ENOMEM, (size_t a), (a))
FAILS(void *, calloc, NULL, ENOMEM, (size_t a, size_t b), (a, b))
FAILS(void *, realloc, NULL, ENOMEM, (void *a, size_t b), (a, b))
FAILS(char *, strdup, NULL, ENOMEM, (const char *a), (a))
FAILS(void *, mmap, MAP_FAILED, ENOMEM, (void *a, size_t b, int c, int d, int e, off_t f),
      (a, b, c, d, e, f))
FAILS(int, memfd_create, -1, EMFILE, (const char *a, unsigned b), (a, b))
FAILS(int, ftruncate, -1, ENOSPC, (int a, off_t b), (a, b))
FAILS(int, fallocate, -1, ENOSPC, (int a, int b, off_t c, off_t d), (a, b, c, d))
FAILS(int, fstat, -1, ENOMEM, (int a, struct stat *b), (a, b))
FAILS(int, fcntl, -1, EMFILE, (int a, int b, long c), (a, b, c))
FAILS(int, eventfd, -1, EMFILE, (unsigned a, int b), (a, b))
FAILS(int, epoll_create1, -1, EMFILE, (int a), (a))
FAILS(int, epoll_ctl, -1, ENOMEM, (int a, int b, int c, struct epoll_event *d), (a, b, c, d))
FAILS(int, socket, -1, EMFILE, (int a, int b, int c), (a, b, c))
FAILS(int, socketpair, -1, EMFILE, (int a, int b, int c, int *d), (a, b, c, d))
FAILS(int, bind, -1, ENOMEM, (int a, const void *b, socklen_t c), (a, b, c))
FAILS(int, listen, -1, ENOMEM, (int a, int b), (a, b))
FAILS(int, connect, -1, ENOBUFS, (int a, const void *b, socklen_t c), (a, b, c))
FAILS(int, accept4, -1, EMFILE, (int a, void *b, socklen_t *c, int d), (a, b, c, d))
FAILS(int, getsockname, -1, ENOBUFS, (int a, void *b, socklen_t *c), (a, b, c))
FAILS(int, setsockopt, -1, ENOMEM, (int a, int b, int c, const void *d, socklen_t e),
      (a, b, c, d, e))
FAILS(ssize_t, sendmsg, -1, ENOBUFS, (int a, const struct msghdr *b, int c), (a, b, c))
FAILS(ssize_t, recvmsg, -1, ENOMEM, (int a, struct msghdr *b, int c), (a, b, c))
FAILS(int, getifaddrs, -1, ENOMEM, (struct ifaddrs * *a), (a))
FAILS(ssize_t, getrandom, -1, ENOSYS, (void *a, size_t b, unsigned c), (a, b, c))
FAILS(int, pthread_create, EAGAIN, EAGAIN,
      (pthread_t * a, const pthread_attr_t *b, run_fn c, void *d), (a, b, c, d))
