/* Active messages, whose receiver makes no call for them. */
#include <stdatomic.h>
#include <string.h>

#include "core/suites.h"
#include "core/wire.h"

#define TAG (UINT64_C(7) << 40)

enum {
    MESSAGES = 8
};

typedef struct received {
    atomic_int count;
    atomic_bool is_held; /* The handler does not return while this is set. */
    ccomm_active_message_t messages[MESSAGES];
    char texts[MESSAGES][CCOMM_MAX_ACTIVE_BYTES];
} received_t;

static void record(void *argument, const ccomm_active_message_t *message)
{
    received_t *received = argument;
    int index = received->count;
    if (index >= MESSAGES)
        return;
    received->messages[index] = *message;
    memcpy(received->texts[index], message->data, message->bytes);
    received->count++;
    while (received->is_held)
        sleep_us(100);
}

static void await_count(const received_t *received, int count)
{
    while (received->count < count)
        sleep_us(100);
}

static void send_text(const rank_t *rank, int peer, uint64_t tag, const char *text,
                      ccomm_memory_t *memory)
{
    check_ok(ccomm_comm_send_active(rank->comm, peer, tag, text, strlen(text) + 1, memory));
}

static void active_messages_arrive_in_order_by_tag(rank_t *rank)
{
    received_t received = {0};
    char longest[CCOMM_MAX_ACTIVE_BYTES + 1] = {0};
    memset(longest, 'x', CCOMM_MAX_ACTIVE_BYTES - 1);
    check_ok(ccomm_comm_set_handler(rank->comm, TAG, record, &received));
    ranks_meet(rank);
    check_fails(ccomm_comm_send_active(rank->comm, 2, TAG, "", 1, NULL), CCOMM_ERR_RANGE, "rank 2");
    check_fails(ccomm_comm_send_active(rank->comm, 0, TAG, NULL, 1, NULL), CCOMM_ERR_INVALID,
                "null");
    check_fails(ccomm_comm_send_active(rank->comm, 0, TAG, longest, sizeof longest, NULL),
                CCOMM_ERR_LIMIT, "1024");
    send_text(rank, rank->peer, TAG, "first", NULL);
    send_text(rank, rank->peer, TAG >> 32, "dropped", NULL);
    send_text(rank, rank->peer, TAG, longest, NULL);
    await_count(&received, 2);
    check_ok(ccomm_comm_send_active(rank->comm, rank->index, TAG, NULL, 0, NULL));
    await_count(&received, 3);
    check(strcmp(received.texts[0], "first") == 0 && strcmp(received.texts[1], longest) == 0);
    check(received.messages[1].peer == rank->peer && !received.messages[1].memory);
    check(received.messages[2].peer == rank->index && received.messages[2].bytes == 0);
    check_ok(ccomm_comm_set_handler(rank->comm, TAG, NULL, NULL));
    ranks_meet(rank);
}

/* The second region is closed while its message waits behind the first. */
static void an_active_message_brings_a_region_that_is_still_open(rank_t *rank)
{
    received_t received = {.is_held = true};
    ccomm_memory_t *memory = alloc_region(rank, 4096, CCOMM_MEMORY_DEVICE);
    check_fails(ccomm_comm_send_active(rank->comm, rank->peer, TAG, NULL, 0, memory),
                CCOMM_ERR_INVALID, "finish a batch");
    wire_t wire = wire_open(rank, rank->peer);
    check_ok(ccomm_comm_set_handler(rank->comm, TAG, record, &received));
    ranks_meet(rank);
    if (rank->index == 0) {
        ccomm_memory_t *part;
        check_ok(ccomm_memory_write(memory, 100, "data", 5));
        check_ok(ccomm_memory_register(rank->context, region_info(memory).address, 64, &part));
        send_text(rank, 1, TAG, "open", memory);
        send_text(rank, 1, TAG, "closed", part);
        check_ok(ccomm_memory_close(part));
    }
    check_ok(ccomm_comm_barrier(rank->comm));
    received.is_held = false;
    if (rank->index == 1) {
        char data[5];
        await_count(&received, 2);
        check_ok(ccomm_memory_read(received.messages[0].memory, 100, data, sizeof data));
        check(strcmp(data, "data") == 0 && strcmp(received.texts[1], "closed") == 0);
        check(!received.messages[1].memory && received.messages[1].status == CCOMM_ERR_INVALID);
        check_ok(ccomm_memory_close(received.messages[0].memory));
    }
    check_ok(ccomm_comm_set_handler(rank->comm, TAG, NULL, NULL));
    ranks_meet(rank);
    wire_close(&wire);
}

static void *release_later(void *argument)
{
    sleep_us(20000);
    ((received_t *)argument)->is_held = false;
    return NULL;
}

static void removing_a_handler_or_its_communicator_waits_for_it(rank_t *rank)
{
    for (int destroys = 0; destroys < 2; destroys++) {
        received_t received = {.is_held = true};
        check_ok(ccomm_comm_set_handler(rank->comm, TAG, record, &received));
        send_text(rank, 0, TAG, "running", NULL);
        await_count(&received, 1);
        pthread_t thread = thread_start(release_later, &received);
        check_ok(destroys ? ccomm_comm_destroy(rank->comm)
                          : ccomm_comm_set_handler(rank->comm, TAG, NULL, NULL));
        check(!received.is_held);
        pthread_join(thread, NULL);
    }
    rank->comm = NULL;
}

const rank_test_t active_message_tests[] = {
    {RANK_TEST(active_messages_arrive_in_order_by_tag)},
    {RANK_TEST(an_active_message_brings_a_region_that_is_still_open)},
    {RANK_TEST(removing_a_handler_or_its_communicator_waits_for_it), .ranks = 1},
    {0},
};
