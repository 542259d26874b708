/* Fails each allocation and system call of a group's life in turn, through the linker's --wrap. */
#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>

#include "bootstrap/protocol.h"
#include "bootstrap/ranks.h"

/* The call that brings this from 1 to 0 fails. */
static atomic_int countdown;

static bool fails_now(int error)
{
    if (atomic_load(&countdown) <= 0 || atomic_fetch_sub(&countdown, 1) != 1)
        return false;
    errno = error;
    return true;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists. */
#define WRAP(type, name, error, result, parameters, arguments)        \
    type __real_##name parameters;                                    \
    type __wrap_##name parameters;                                    \
    type __wrap_##name parameters                                     \
    {                                                                 \
        return fails_now(error) ? (result) : __real_##name arguments; \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
WRAP(void *, malloc, ENOMEM, NULL, (size_t bytes), (bytes))
WRAP(void *, calloc, ENOMEM, NULL, (size_t count, size_t bytes), (count, bytes))
WRAP(void *, realloc, ENOMEM, NULL, (void *old, size_t bytes), (old, bytes))
WRAP(int, socket, EMFILE, -1, (int family, int type, int kind), (family, type, kind))
WRAP(int, socketpair, EMFILE, -1, (int family, int type, int kind, int *ends),
     (family, type, kind, ends))
WRAP(int, bind, ENOMEM, -1, (int fd, const void *to, socklen_t length), (fd, to, length))
WRAP(int, listen, ENOMEM, -1, (int fd, int backlog), (fd, backlog))
WRAP(int, connect, ENOBUFS, -1, (int fd, const void *to, socklen_t length), (fd, to, length))
WRAP(int, accept4, EMFILE, -1, (int fd, void *from, socklen_t *length, int flags),
     (fd, from, length, flags))
WRAP(int, eventfd, EMFILE, -1, (unsigned count, int flags), (count, flags))
WRAP(int, getifaddrs, ENOMEM, -1, (struct ifaddrs **list), (list))
WRAP(ssize_t, getrandom, ENOSYS, -1, (void *data, size_t bytes, unsigned flags),
     (data, bytes, flags))
WRAP(ssize_t, recv, EINTR, -1, (int fd, void *data, size_t bytes, int flags),
     (fd, data, bytes, flags))
WRAP(int, pthread_create, EAGAIN, EAGAIN,
     (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument),
     (thread, options, run, argument))
/* clang-format on */

/* While this is set, no rank table is sent, as if a large one had filled its socket. */
static atomic_bool holds_rank_tables;
static atomic_int rank_tables_held;

__typeof__(sendmsg) __real_sendmsg, __wrap_sendmsg;

ssize_t __wrap_sendmsg(int fd, const struct msghdr *message, int flags)
{
    cc_header_t header;
    if (atomic_load(&holds_rank_tables) && message->msg_iov[0].iov_len == CC_HEADER_BYTES &&
        cc_header_parse(message->msg_iov[0].iov_base, &header) &&
        header.type == CC_FRAME_RANK_TABLE) {
        atomic_fetch_add(&rank_tables_held, 1);
        errno = ENOBUFS;
        return -1;
    }
    return fails_now(ENOBUFS) ? -1 : __real_sendmsg(fd, message, flags);
}

/* Stops at the first error of either rank, since the other may rightly wait for its deadline. */
static ccomm_status_t await_both(rank_t *ranks)
{
    for (;;) {
        ccomm_status_t first = cc_bootstrap_test(ranks[0].bootstrap);
        if (first != CCOMM_OK && first != CCOMM_PENDING)
            return first;
        ccomm_status_t second = cc_bootstrap_test(ranks[1].bootstrap);
        if (second != CCOMM_PENDING && (second != CCOMM_OK || first == CCOMM_OK))
            return second;
        cc_sleep(100 * CC_MICROSECOND);
    }
}

static ccomm_status_t meet_and_talk(rank_t *ranks)
{
    ccomm_status_t status = rank_start(&ranks[0]);
    if (status == CCOMM_OK)
        status = rank_start(&ranks[1]);
    if (status == CCOMM_OK)
        status = await_both(ranks);
    for (int from = 0; from < 2 && status == CCOMM_OK; from++) {
        char byte = 0;
        status = cc_bootstrap_send(ranks[from].bootstrap, 1 - from, 0, "x", 1);
        if (status == CCOMM_OK)
            status = cc_bootstrap_receive(ranks[1 - from].bootstrap, from, 0, &byte, 1);
        assert_true(status != CCOMM_OK || byte == 'x');
    }
    return status;
}

/* Returns whether the fault was reached. */
static bool live_with_fault(int call, bool by_id)
{
    ports_t ports;
    ccomm_id_t id = {{0}};
    assert_true(ports_reserve(&ports, "127.0.0.1", 0, 1));
    rank_t *ranks = ranks_create(2, by_id ? NULL : ports.address);
    for (int i = 0; i < 2; i++) {
        ranks[i].config.id = by_id ? &id : NULL;
        ranks[i].config.ranks_per_node = by_id;
        ranks[i].config.setup_timeout_ns = CC_SECOND;
        /* A port that comes up again must not look like another attempt of the same job. */
        snprintf(ranks[i].settings.token, CC_SETTING_TEXT_BYTES, "%d", call);
    }

    atomic_store(&countdown, call);
    ccomm_status_t created = by_id ? ccomm_id_create(&id) : CCOMM_OK;
    ccomm_status_t status = created == CCOMM_OK ? meet_and_talk(ranks) : created;
    ranks_close(ranks, 2);
    if (by_id && created == CCOMM_OK)
        assert_ok(ccomm_id_discard(&id));
    bool reached = atomic_exchange(&countdown, 0) <= 0;
    if (!reached)
        assert_ok(status);
    ports_release(&ports);
    return reached;
}

static void every_fault_ends_in_a_status_and_leaks_nothing(void **state)
{
    (void)state;
    int descriptors = count_descriptors();
    for (int by_id = 0; by_id < 2; by_id++) {
        int call = 1;
        for (; live_with_fault(call, by_id); call++)
            assert_falls_to(count_descriptors, descriptors);
        assert_true(call > 50);
    }
}

static ccomm_status_t start_shrink(const rank_t *parent, uint64_t timeout, rank_t *child)
{
    cc_bootstrap_params_t params = {.config = &child->config, .settings = &child->settings};
    cc_split_params_t split = {
        .parent = parent->bootstrap, .excluded = (const int[]){2}, .excluded_count = 1};
    child->config.setup_timeout_ns = timeout;
    return cc_bootstrap_split(&params, &split, &child->bootstrap);
}

/* Returns whether the fault was reached. */
static bool shrink_with_fault(int call)
{
    rank_t *parents = ranks_open(3, 0, PATIENT);
    rank_t *children = ranks_create(2, NULL);
    atomic_store(&countdown, call);
    ccomm_status_t status = start_shrink(&parents[0], CC_SECOND, &children[0]);
    if (status == CCOMM_OK)
        status = start_shrink(&parents[1], CC_SECOND, &children[1]);
    if (status == CCOMM_OK)
        status = await_both(children);
    bool reached = atomic_exchange(&countdown, 0) <= 0;
    if (!reached)
        assert_ok(status);
    ranks_close(parents, 3);
    ranks_close(children, 2);
    return reached;
}

static void every_fault_in_a_shrink_ends_in_a_status_and_leaks_nothing(void **state)
{
    (void)state;
    int descriptors = count_descriptors();
    int call = 1;
    for (; shrink_with_fault(call); call++)
        assert_falls_to(count_descriptors, descriptors);
    assert_true(call > 40);
}

/* Otherwise the leader could exit with success, and leave the others without their child. */
static void the_leader_of_a_shrink_waits_until_the_result_has_left(void **state)
{
    (void)state;
    rank_t *parents = ranks_open(3, 0, PATIENT);
    rank_t *children = ranks_create(2, NULL);
    atomic_store(&holds_rank_tables, true);
    for (int i = 0; i < 2; i++)
        assert_ok(start_shrink(&parents[i], PATIENT, &children[i]));
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    while (atomic_load(&rank_tables_held) < 20 && cc_now() < deadline)
        cc_sleep(CC_MILLISECOND);
    ccomm_status_t while_held = cc_bootstrap_test(children[0].bootstrap);
    atomic_store(&holds_rank_tables, false);
    assert_int_equal(while_held, CCOMM_PENDING);
    assert_ok(await_both(children));
    ranks_close(parents, 3);
    ranks_close(children, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(every_fault_ends_in_a_status_and_leaks_nothing),
        bootstrap_test(every_fault_in_a_shrink_ends_in_a_status_and_leaks_nothing),
        bootstrap_test(the_leader_of_a_shrink_waits_until_the_result_has_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
