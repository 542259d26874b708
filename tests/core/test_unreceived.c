/* The limit on host messages that nobody has received. */
#include <stdlib.h>

#include "core/leaving.h"

/* Sends numbered messages until the limit refuses one, and checks where that happens. */
static size_t fill(rank_t *rank, int peer, size_t bytes, size_t *data)
{
    size_t count = CCOMM_MAX_UNRECEIVED_BYTES / (bytes + CCOMM_MESSAGE_OVERHEAD_BYTES);
    for (data[0] = 0; data[0] < count; data[0]++)
        check_ok(ccomm_comm_send(rank->comm, peer, 3, data, bytes));
    check_fails(ccomm_comm_send(rank->comm, peer, 4, data, bytes), CCOMM_ERR_LIMIT,
                "256 MiB*have it receive");
    return count;
}

static void expect(rank_t *rank, int peer, size_t number, size_t bytes, size_t *data)
{
    check_ok(ccomm_comm_receive(rank->comm, peer, 3, data, bytes));
    check_equal(data[0], number);
}

static void a_send_past_the_limit_fails_until_the_peer_receives(rank_t *rank)
{
    size_t bytes = 4 << 20;
    size_t *data = calloc(1, bytes);
    check(data);
    size_t count = rank->index == 0 ? fill(rank, 1, bytes, data) : 0;
    ranks_broadcast(rank, 0, &count, sizeof count);
    check_ok(ccomm_comm_barrier(rank->comm));
    connect_to(rank->comm, rank->peer, CCOMM_CHANNEL_PORT);

    /* The sender learns of this receive from no message of ccomm's. */
    if (rank->index == 1)
        expect(rank, 0, 0, bytes, data);
    ranks_meet(rank);
    if (rank->index == 0) {
        check_ok(ccomm_comm_send(rank->comm, 1, 3, data, bytes));
        check_fails(ccomm_comm_send(rank->comm, 1, 3, data, bytes), CCOMM_ERR_LIMIT, "not sent");
    }
    ranks_meet(rank);
    for (size_t i = 1; i <= count && rank->index == 1; i++)
        expect(rank, 0, i, bytes, data);
    check_ok(ccomm_comm_error(rank->comm, NULL));
    free(data);
}

static void tiny_messages_to_oneself_are_limited_too(rank_t *rank)
{
    size_t word;
    size_t count = fill(rank, 0, sizeof word, &word);
    expect(rank, 0, 0, sizeof word, &word);
    check_ok(ccomm_comm_send(rank->comm, 0, 3, &count, sizeof count));
    for (size_t i = 1; i <= count; i++)
        expect(rank, 0, i, sizeof word, &word);
}

const rank_test_t unreceived_tests[] = {
    HEAVY_TEST(a_send_past_the_limit_fails_until_the_peer_receives, 2),
    LEAVING_TEST(tiny_messages_to_oneself_are_limited_too, "", NULL, 1),
    {0},
};
