#include "peers/ranks.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PATIENCE_SECONDS = 60,
    MESSAGE_BYTES = 1024,
};

typedef struct shared_page {
    atomic_uint arrivals;
    atomic_bool failed;
    double messages[PEERS_MAX_RANKS][MESSAGE_BYTES / sizeof(double)];
} shared_page_t;

static shared_page_t *page;
static int rank = -1;
static int size;
static unsigned barriers;

static void give_up(int number)
{
    static const char message[] = "a rank has made no progress for a minute\n";
    (void)number;
    ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
    (void)written;
    _exit(EXIT_FAILURE);
}

static void wait_for_ranks(void)
{
    for (int i = 0; i < size; i++) {
        int status;
        if (wait(&status) < 0)
            peers_fail("wait", strerror(errno));
        if (WIFSIGNALED(status))
            peers_fail("a rank has died", strsignal(WTERMSIG(status)));
        if (status != 0) {
            page->failed = true;
            _exit(EXIT_FAILURE);
        }
    }
}

int peers_fork(int ranks)
{
    void *memory =
        mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        peers_fail("mmap", strerror(errno));
    page = memory;
    size = ranks;
    for (int i = 0; i < ranks; i++) {
        pid_t child = fork();
        if (child < 0)
            peers_fail("fork", strerror(errno));
        if (child == 0) {
            signal(SIGALRM, give_up);
            alarm(PATIENCE_SECONDS);
            return rank = i;
        }
    }
    wait_for_ranks();
    _exit(EXIT_SUCCESS);
}

void peers_barrier(void)
{
    alarm(PATIENCE_SECONDS);
    barriers++;
    page->arrivals++;
    for (; page->arrivals < (unsigned)size * barriers; sched_yield())
        if (page->failed)
            _exit(EXIT_FAILURE);
}

static void post_message(const void *data, size_t bytes)
{
    if (bytes > MESSAGE_BYTES)
        peers_fail("a message between ranks", "it is larger than MESSAGE_BYTES");
    memcpy(page->messages[rank], data, bytes);
    peers_barrier();
}

void peers_broadcast(void *data, size_t bytes)
{
    post_message(data, bytes);
    memcpy(data, page->messages[0], bytes);
    peers_barrier();
}

void peers_take_largest(double *values, size_t count)
{
    post_message(values, count * sizeof *values);
    for (int other = 0; other < size; other++)
        for (size_t i = 0; i < count; i++)
            if (page->messages[other][i] > values[i])
                values[i] = page->messages[other][i];
    peers_barrier();
}

void peers_finish(bool passed)
{
    peers_barrier();
    _exit(passed ? EXIT_SUCCESS : EXIT_FAILURE);
}

void peers_fail(const char *what, const char *why)
{
    if (rank < 0)
        fprintf(stderr, "%s: %s\n", what, why);
    else
        fprintf(stderr, "rank %d: %s: %s\n", rank, what, why);
    if (page)
        page->failed = true;
    _exit(EXIT_FAILURE);
}
