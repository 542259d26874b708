/* These tests play an impostor: a program that takes the address of a rank that has ended. */
#include <poll.h>
#include <unistd.h>

#include "base/socket.h"
#include "bootstrap/ranks.h"
#include "bootstrap/state.h"

#define PRIVATE_TEXT "for rank 0 alone"

static int ranks_per_node;

static cc_address_t address_of(const rank_t *rank)
{
    const cc_group_member_t *member = &rank->bootstrap->group.members[rank->config.rank];
    return ranks_per_node ? member->address : cc_address_local(member->local_name);
}

/* Ends the rank, and gives a listener at its address. */
static int take_address(rank_t *rank)
{
    cc_address_t address = address_of(rank);
    int listener = -1;
    rank_close(rank);
    assert_ok(cc_socket_listen(&address, &listener));
    return listener;
}

static cc_framed_socket_t *accept_socket(int listener)
{
    cc_framed_socket_t *sock = NULL;
    assert_ok(cc_framed_socket_create(accept_one(listener), &sock));
    cc_socket_close(&listener);
    return sock;
}

/* Sends what is queued, and gives all that comes until the rank hangs up. */
static cc_writer_t answer_and_record(cc_framed_socket_t **sock)
{
    cc_framed_socket_flush(*sock);
    cc_writer_t recording = {0};
    for (;;) {
        unsigned char bytes[1024];
        struct pollfd end = {(*sock)->fd, POLLIN, 0};
        assert_int_equal(poll(&end, 1, PROMPTLY / CC_MILLISECOND), 1);
        ssize_t count = cc_socket_receive(end.fd, bytes, sizeof bytes);
        if (count <= 0)
            break;
        cc_write_bytes(&recording, bytes, (size_t)count);
    }
    cc_framed_socket_close(sock);
    return recording;
}

typedef enum welcome {
    NO_WELCOME,
    EMPTY_WELCOME,
    WELCOME_UNDER_ANOTHER_KEY,
    WELCOME_COUNT,
} welcome_t;

static void queue_welcome(cc_framed_socket_t *sock, welcome_t welcome)
{
    cc_writer_t body = {0};
    if (welcome == WELCOME_UNDER_ANOTHER_KEY)
        cc_mac_append(&body, CC_FRAME_WELCOME, (const unsigned char[CC_KEY_BYTES]){0});
    if (welcome != NO_WELCOME)
        assert_ok(cc_framed_socket_queue(sock, CC_FRAME_WELCOME, &body));
}

static void an_impostor_cannot_read_a_message(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(2, ranks_per_node, PATIENT);
    int listener = take_address(&ranks[0]);
    for (int i = 0; i < 2; i++)
        assert_ok(cc_bootstrap_send(ranks[1].bootstrap, 0, 0, PRIVATE_TEXT, sizeof PRIVATE_TEXT));

    cc_framed_socket_t *sock = accept_socket(listener);
    shutdown(sock->fd, SHUT_WR);
    cc_writer_t heard = answer_and_record(&sock);
    size_t frame_bytes = CC_HEADER_BYTES + sizeof PRIVATE_TEXT;
    assert_int_equal(heard.bytes, CC_HEADER_BYTES + CC_HELLO_BYTES + 2 * frame_bytes);
    assert_null(memmem(heard.data, heard.bytes, PRIVATE_TEXT, 8));
    assert_null(memmem(heard.data, heard.bytes, ranks[1].bootstrap->group.token, 8));
    const unsigned char *last = heard.data + heard.bytes - sizeof PRIVATE_TEXT;
    assert_memory_not_equal(last, last - frame_bytes, sizeof PRIVATE_TEXT);
    cc_writer_free(&heard);
    ranks_close(ranks, 2);
}

static void an_impostor_is_sent_no_descriptor_and_no_long_message(void **state)
{
    (void)state;
    static const char zeros[2 << 20];
    for (int with_descriptor = 0; with_descriptor <= !ranks_per_node; with_descriptor++) {
        rank_t *ranks = ranks_open(2, ranks_per_node, PATIENT);
        int listener = take_address(&ranks[0]);
        cc_writer_t message = {0};
        if (with_descriptor)
            cc_write_fd(&message, STDERR_FILENO);
        else
            cc_write_bytes(&message, zeros, sizeof zeros);
        assert_ok(cc_bootstrap_post(ranks[1].bootstrap, 0, CC_SPACE_SETUP, 0, &message));

        cc_framed_socket_t *sock = accept_socket(listener);
        assert_int_equal(poll(&(struct pollfd){sock->fd, POLLIN, 0}, 1, PROMPTLY / CC_MILLISECOND),
                         1);
        shutdown(sock->fd, SHUT_WR);
        cc_writer_t recording = answer_and_record(&sock);
        assert_int_equal(recording.bytes, CC_HEADER_BYTES + CC_HELLO_BYTES);
        cc_writer_free(&recording);
        ranks_close(ranks, 2);
    }
}

static void an_impostor_cannot_answer_a_receive(void **state)
{
    (void)state;
    for (welcome_t welcome = 0; welcome < WELCOME_COUNT; welcome++) {
        rank_t *ranks = ranks_open(2, ranks_per_node, PATIENT);
        int listener = take_address(&ranks[0]);
        cc_writer_t message = {0};
        assert_int_equal(cc_bootstrap_poll(ranks[1].bootstrap, 0, CC_SPACE_USER, 0, &message),
                         CCOMM_PENDING);

        cc_framed_socket_t *sock = accept_socket(listener);
        uint64_t word = 5;
        queue_welcome(sock, welcome);
        cc_write_u64(&message, word);
        assert_ok(cc_framed_socket_queue(sock, CC_FRAME_MESSAGE, &message));
        cc_framed_socket_flush(sock);
        assert_fails(cc_bootstrap_receive(ranks[1].bootstrap, 0, 0, &word, sizeof word),
                     CCOMM_ERR_PEER_LOST, "another program");
        rank_await_departure(&ranks[1], 0, CC_PEER_DIED, "rank 0");
        cc_framed_socket_close(&sock);
        ranks_close(ranks, 2);
    }
}

/* Returns the rank table of a child of ranks 0 and 1. */
static cc_writer_t write_rank_table(const cc_group_t *parent)
{
    cc_split_args_t args[] = {{.member = parent->members[0]}, {.member = parent->members[1]}};
    cc_writer_t rank_table = {0};
    assert_ok(cc_child_rank_table_write(
        &rank_table, (cc_split_participant_t[]){{0, &args[0]}, {1, &args[1]}}, 2));
    return rank_table;
}

static void an_impostor_cannot_lead_a_split_or_a_shrink(void **state)
{
    (void)state;
    for (int round = 0; round < 2 * WELCOME_COUNT; round++) {
        rank_t *ranks = ranks_open(2, ranks_per_node, PATIENT);
        int listener = take_address(&ranks[0]);
        rank_t child;
        rank_init(&child, 1, 2);
        cc_bootstrap_params_t params = {.config = &child.config, .settings = &child.settings};
        cc_split_params_t split = {.parent = ranks[1].bootstrap, .is_split = round % 2};
        assert_ok(cc_bootstrap_split(&params, &split, &child.bootstrap));

        cc_framed_socket_t *sock = accept_socket(listener);
        cc_writer_t rank_table = write_rank_table(&ranks[1].bootstrap->group);
        queue_welcome(sock, (welcome_t)(round / 2));
        assert_ok(cc_framed_socket_queue(sock, CC_FRAME_RANK_TABLE, &rank_table));
        cc_framed_socket_flush(sock);
        assert_fails(rank_await(&child), CCOMM_ERR_PEER_LOST, "has died");
        cc_framed_socket_close(&sock);
        rank_close(&child);
        ranks_close(ranks, 2);
    }
}

static void what_an_impostor_hears_does_not_let_it_into_another_rank(void **state)
{
    (void)state;
    rank_t *ranks = ranks_open(3, ranks_per_node, PATIENT);
    int listener = take_address(&ranks[0]);
    assert_ok(cc_bootstrap_send(ranks[1].bootstrap, 0, 0, "x", 1));
    cc_framed_socket_t *sock = accept_socket(listener);
    cc_frame_t *hello = NULL;
    assert_ok(cc_framed_socket_receive(sock, &hello));

    for (int rank = 1; rank < 3; rank++) {
        cc_address_t address = address_of(&ranks[rank]);
        int fd = -1;
        cc_framed_socket_t *onward = NULL;
        assert_ok(cc_socket_connect(&address, &fd));
        assert_int_equal(poll(&(struct pollfd){fd, POLLOUT, 0}, 1, PROMPTLY / CC_MILLISECOND), 1);
        assert_ok(cc_framed_socket_create(fd, &onward));
        assert_ok(cc_framed_socket_queue_shared(onward, CC_FRAME_HELLO, &hello->body));
        assert_int_equal(answer_and_record(&onward).bytes, 0);
    }
    cc_frame_free(hello);
    cc_framed_socket_close(&sock);
    ranks_close(ranks, 3);
}

static void a_rank_table_does_not_give_away_the_childs_token(void **state)
{
    (void)state;
    cc_group_member_t members[2] = {{.address = cc_address_loopback()},
                                    {.address = cc_address_loopback()}};
    cc_group_t parents[] = {{.size = 2, .members = members, .token = "the true token"},
                            {.size = 2, .members = members, .token = "a guess"}};
    cc_group_t children[2] = {{0}};
    cc_writer_t rank_table = write_rank_table(&parents[0]);
    for (int i = 0; i < 2; i++) {
        assert_ok(cc_child_rank_table_read(cc_reader_of(&rank_table), &parents[i], &children[i]));
        free(children[i].members);
    }
    assert_memory_not_equal(children[0].token, children[1].token, CC_TOKEN_BYTES);
    assert_memory_not_equal(children[0].token, parents[0].token, CC_TOKEN_BYTES);
    cc_writer_free(&rank_table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(an_impostor_cannot_read_a_message),
        bootstrap_test(an_impostor_is_sent_no_descriptor_and_no_long_message),
        bootstrap_test(an_impostor_cannot_answer_a_receive),
        bootstrap_test(an_impostor_cannot_lead_a_split_or_a_shrink),
        bootstrap_test(what_an_impostor_hears_does_not_let_it_into_another_rank),
        bootstrap_test(a_rank_table_does_not_give_away_the_childs_token),
    };
    int failures = cmocka_run_group_tests_name("Unix sockets", tests, NULL, NULL);
    ranks_per_node = 1;
    return failures + cmocka_run_group_tests_name("TCP", tests, NULL, NULL);
}
