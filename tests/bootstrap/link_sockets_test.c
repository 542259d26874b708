/* The sockets that the bootstrap opens for a link: who gets one, and how a dial fails. */
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/socket.h"
#include "bootstrap/link_sockets.h"
#include "bootstrap/ranks.h"
#include "bootstrap/state.h"

static ccomm_status_t await_socket(cc_link_socket_t **link_socket, int *fd)
{
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    ccomm_status_t status;
    while ((status = cc_link_socket_take(*link_socket, fd)) == CCOMM_PENDING && cc_now() < deadline)
        cc_sleep(100 * CC_MICROSECOND);
    cc_link_socket_free(link_socket);
    return status;
}

static void await_event(int fd, short event)
{
    assert_int_equal(poll(&(struct pollfd){fd, event, 0}, 1, PROMPTLY / CC_MILLISECOND), 1);
}

/* Returns the next byte, or -1 at the end of the stream. */
static int next_byte(int fd)
{
    unsigned char byte;
    await_event(fd, POLLIN);
    return cc_socket_receive(fd, &byte, 1) == 1 ? byte : -1;
}

static void assert_carries(int from, int to, unsigned char byte)
{
    assert_int_equal(write(from, &byte, 1), 1);
    assert_int_equal(next_byte(to), byte);
}

static const cc_address_t *address_of(const rank_t *rank)
{
    return &rank->bootstrap->group.members[rank->config.rank].address;
}

static int connect_to(const rank_t *rank)
{
    int fd = -1;
    assert_ok(cc_socket_connect(address_of(rank), &fd));
    await_event(fd, POLLOUT);
    return fd;
}

static void each_challenge_gives_its_own_tcp_socket_even_within_a_node(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    uint64_t challenges[3];
    cc_link_socket_t *expected[COUNT_OF(challenges)];
    cc_link_socket_t *dials[COUNT_OF(challenges)];
    for (size_t i = 0; i < COUNT_OF(challenges); i++)
        assert_ok(cc_link_socket_expect(ranks[0].bootstrap, 1, &challenges[i], &expected[i]));
    for (size_t i = COUNT_OF(challenges); i-- > 0;)
        assert_ok(cc_link_socket_dial(ranks[1].bootstrap, 0, challenges[i], &dials[i]));

    for (size_t i = 0; i < COUNT_OF(challenges); i++) {
        int fds[2] = {-1, -1};
        assert_ok(await_socket(&dials[i], &fds[1]));
        assert_ok(cc_link_socket_take(expected[i], &fds[0]));
        cc_link_socket_free(&expected[i]);
        assert_int_equal(cc_address_of_socket(fds[0]).any.sa_family, AF_INET);
        assert_carries(fds[0], fds[1], 1);
        assert_carries(fds[1], fds[0], 2);
        cc_socket_close(&fds[0]);
        cc_socket_close(&fds[1]);
    }
    ranks_close(ranks, 2);
}

static void a_socket_that_is_freed_untaken_is_closed(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    uint64_t challenge;
    cc_link_socket_t *expected;
    cc_link_socket_t *dial;
    int fd = -1;
    assert_ok(cc_link_socket_expect(ranks[0].bootstrap, 1, &challenge, &expected));
    assert_ok(cc_link_socket_dial(ranks[1].bootstrap, 0, challenge, &dial));
    assert_ok(await_socket(&dial, &fd));
    cc_link_socket_free(&expected);
    assert_int_equal(next_byte(fd), -1);
    cc_socket_close(&fd);
    ranks_close(ranks, 2);
}

/* Sends a HELLO that claims to be from `rank`, and returns whether the listener answers it. */
static bool is_welcomed(const rank_t *listener, const cc_group_t *group, int rank,
                        uint64_t challenge)
{
    unsigned char key[CC_KEY_BYTES];
    cc_group_hello_key(group, listener->config.rank, key);
    cc_hello_t hello = {CC_PROTOCOL_VERSION, rank, group->size, CC_DIAL_LINK, 5, challenge};
    cc_framed_socket_t *sock = NULL;
    assert_ok(cc_framed_socket_dial(address_of(listener), key, &hello, &sock));
    await_event(sock->fd, POLLOUT);
    cc_framed_socket_flush(sock);
    bool answered = next_byte(sock->fd) >= 0;
    cc_framed_socket_close(&sock);
    return answered;
}

static void the_listener_admits_only_its_peer_and_only_once(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(3, 0, PATIENT);
    const cc_group_t *group = &ranks[1].bootstrap->group;
    const cc_group_t other_job = {.size = 3, .token = "another job's"};
    uint64_t challenge;
    cc_link_socket_t *expected;
    int fd = -1;
    assert_ok(cc_link_socket_expect(ranks[0].bootstrap, 1, &challenge, &expected));
    int silent[80];
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = connect_to(&ranks[0]);

    assert_false(is_welcomed(&ranks[0], &other_job, 1, challenge));
    assert_false(is_welcomed(&ranks[0], group, 1, challenge + 1));
    assert_false(is_welcomed(&ranks[0], group, 1, 0));
    assert_false(is_welcomed(&ranks[0], group, 2, challenge));
    assert_false(is_welcomed(&ranks[0], group, 0, challenge));
    assert_int_equal(cc_link_socket_take(expected, &fd), CCOMM_PENDING);
    assert_true(is_welcomed(&ranks[0], group, 1, challenge));
    assert_false(is_welcomed(&ranks[0], group, 1, challenge));
    cc_link_socket_free(&expected);

    assert_ok(cc_link_socket_expect(ranks[0].bootstrap, 1, &challenge, &expected));
    cc_link_socket_free(&expected);
    assert_false(is_welcomed(&ranks[0], group, 1, challenge));
    ranks_close(ranks, 3);
    for (size_t i = 0; i < COUNT_OF(silent); i++) {
        assert_int_equal(next_byte(silent[i]), -1);
        cc_socket_close(&silent[i]);
    }
}

/* Ends rank 0, and returns a listener at its address. */
static int replace_rank_0(rank_t *ranks)
{
    cc_address_t address = *address_of(&ranks[0]);
    int listener = -1;
    rank_close(&ranks[0]);
    assert_ok(cc_socket_listen(&address, &listener));
    return listener;
}

typedef enum false_answer {
    ECHO,
    WELCOME_UNDER_ANOTHER_TOKEN,
    WELCOME_FOR_ANOTHER_NONCE,
    FALSE_ANSWER_COUNT,
} false_answer_t;

static void the_dialler_refuses_a_listener_that_is_not_its_peer(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    cc_group_t group = ranks[0].bootstrap->group;
    const cc_group_t other_job = {.size = 2, .token = "a guess"};
    unsigned char key[CC_KEY_BYTES];
    cc_group_hello_key(&group, 0, key);
    int listener = replace_rank_0(ranks);
    for (false_answer_t answer = 0; answer < FALSE_ANSWER_COUNT; answer++) {
        cc_link_socket_t *dial;
        cc_framed_socket_t *sock = NULL;
        cc_frame_t *frame = NULL;
        cc_hello_t hello;
        assert_ok(cc_link_socket_dial(ranks[1].bootstrap, 0, 7, &dial));
        assert_ok(cc_framed_socket_create(accept_one(listener), &sock));
        await_event(sock->fd, POLLIN);
        assert_ok(cc_framed_socket_receive(sock, &frame));
        assert_true(cc_hello_parse(cc_reader_of(&frame->body), key, &hello));

        hello.nonce += answer == WELCOME_FOR_ANOTHER_NONCE;
        if (answer == ECHO)
            assert_ok(cc_framed_socket_queue(sock, CC_FRAME_HELLO, &frame->body));
        else
            assert_ok(cc_group_welcome(answer == WELCOME_UNDER_ANOTHER_TOKEN ? &other_job : &group,
                                       &hello, sock));
        cc_framed_socket_flush(sock);
        int fd;
        assert_fails(await_socket(&dial, &fd), CCOMM_ERR_LINK, "is not rank 0");
        cc_frame_free(frame);
        cc_framed_socket_close(&sock);
    }
    cc_socket_close(&listener);
    ranks_close(ranks, 2);
}

static void a_dial_that_the_listener_drops_is_made_again(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    cc_group_t group = ranks[0].bootstrap->group;
    unsigned char key[CC_KEY_BYTES];
    cc_group_hello_key(&group, 0, key);
    int listener = replace_rank_0(ranks);
    cc_link_socket_t *dial;
    assert_ok(cc_link_socket_dial(ranks[1].bootstrap, 0, 7, &dial));
    for (int i = 0; i < 3; i++)
        cc_socket_close(&(int){accept_one(listener)});

    cc_framed_socket_t *sock = NULL;
    cc_frame_t *frame = NULL;
    cc_hello_t hello;
    assert_ok(cc_framed_socket_create(accept_one(listener), &sock));
    await_event(sock->fd, POLLIN);
    assert_ok(cc_framed_socket_receive(sock, &frame));
    assert_true(cc_hello_parse(cc_reader_of(&frame->body), key, &hello));
    assert_int_equal(hello.challenge, 7);
    assert_ok(cc_group_welcome(&group, &hello, sock));
    cc_framed_socket_flush(sock);
    int fd = -1;
    assert_ok(await_socket(&dial, &fd));
    assert_carries(fd, sock->fd, 1);
    cc_frame_free(frame);
    cc_framed_socket_close(&sock);
    cc_socket_close(&fd);
    cc_socket_close(&listener);
    ranks_close(ranks, 2);
}

static void a_rank_without_descriptors_expects_no_connection(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    uint64_t challenge;
    /* Several, because the rendezvous may still be closing its descriptors. */
    cc_link_socket_t *expected[32] = {0};
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    int lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    assert_int_equal(
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest_free, limit.rlim_max}), 0);
    ccomm_status_t status = CCOMM_OK;
    for (size_t i = 0; i < COUNT_OF(expected) && status == CCOMM_OK; i++)
        status = cc_link_socket_expect(ranks[0].bootstrap, 1, &challenge, &expected[i]);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_fails(status, CCOMM_ERR_SYSTEM, "ulimit -n");
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        cc_link_socket_free(&expected[i]);
    ranks_close(ranks, 2);
}

static ccomm_status_t dial_rank_0(rank_t *ranks)
{
    cc_link_socket_t *dial;
    int fd;
    ccomm_status_t status = cc_link_socket_dial(ranks[1].bootstrap, 0, 7, &dial);
    return status == CCOMM_OK ? await_socket(&dial, &fd) : status;
}

static void a_dial_that_is_unanswered_or_refused_says_why(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    ports_t closed_port;
    assert_true(ports_reserve(&closed_port, "127.0.0.1", 0, 1));
    int listener = replace_rank_0(ranks);
    ranks[1].bootstrap->group.timeout = IMPATIENT;
    assert_fails(dial_rank_0(ranks), CCOMM_ERR_LINK, "timed out; set CCOMM_SOCKET_INTERFACE");
    cc_socket_close(&listener);

    cc_address_t *address = &ranks[1].bootstrap->group.members[0].address;
    *address = cc_address_with_port(address, closed_port.first);
    ranks[1].bootstrap->group.timeout = PATIENT;
    assert_fails(dial_rank_0(ranks), CCOMM_ERR_LINK, "refused; set CCOMM_SOCKET_INTERFACE");
    ports_release(&closed_port);
    ranks_close(ranks, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(each_challenge_gives_its_own_tcp_socket_even_within_a_node),
        bootstrap_test(a_socket_that_is_freed_untaken_is_closed),
        bootstrap_test(the_listener_admits_only_its_peer_and_only_once),
        bootstrap_test(the_dialler_refuses_a_listener_that_is_not_its_peer),
        bootstrap_test(a_dial_that_the_listener_drops_is_made_again),
        bootstrap_test(a_rank_without_descriptors_expects_no_connection),
        bootstrap_test(a_dial_that_is_unanswered_or_refused_says_why),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
