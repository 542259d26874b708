/* Objects that are closed too early, or by the wrong owner. */
#include "misuse/fixture.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const ccomm_page_t first_word = {0, 0, sizeof(uint64_t)};

static void only_a_mesh_closes_its_channels_and_imports(rank_t *rank)
{
    objects_t objects = open_on_new_region(rank);
    ccomm_peer_info_t peer = CCOMM_PEER_INFO_INIT;
    check_ok(ccomm_mesh_peer_info(objects.mesh, rank->peer, &peer));
    check_fails(ccomm_channel_set_close(peer.channels), CCOMM_ERR_INVALID, "belongs to a mesh");
    check_fails(ccomm_memory_close(peer.memory), CCOMM_ERR_INVALID, "belongs to a mesh");
    ranks_meet(rank);

    call_args_t args = {objects.handles, CALL_PUT_TO_MIRROR, .peer = 1, .bytes = 1};
    if (rank->index == 0) {
        check_ok(ccomm_memory_write(objects.mine, 0, "x", 1));
        run_call(rank, &call_kernel, args);
    }
    ranks_meet(rank);
    char byte;
    check_ok(ccomm_memory_read(objects.mine, 0, &byte, 1));
    check_equal(byte, 'x');

    objects_close(rank, &objects);
    check_fails(ccomm_channel_set_close(peer.channels), CCOMM_ERR_INVALID, "is closed");
    check_fails(ccomm_memory_close(peer.memory), CCOMM_ERR_INVALID, "is closed");
}

static void a_mesh_refuses_transfers_once_its_own_region_is_closed(rank_t *rank)
{
    objects_t objects = open_on_new_region(rank);
    objects_t other = open_on_new_region(rank);
    if (rank->index == 0) {
        check_ok(ccomm_memory_close(objects.mine));
        call_args_t args = {other.handles, CALL_PUT_TO_MIRROR, .peer = 1, .bytes = 8};
        run_call(rank, &call_kernel, args);
        check_ok(ccomm_comm_error(rank->comm, NULL));

        run_call(rank, &call_kernel,
                 (call_args_t){objects.handles, CALL_STORE_IN_PEER, .peer = 0, .bytes = 8});
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, "out of range");
        args.handles = objects.handles;
        args.status = CCOMM_ERR_RANGE;
        run_call(rank, &call_kernel, args);
    }
    objects_close(rank, &objects);
}

/* Rank 1 registers its memory, gives it up by `leave`, and then finds it untouched. */
static void check_registered_memory_is_spared(rank_t *rank, void (*leave)(rank_t *, objects_t *),
                                              ccomm_status_t status, const char *cause)
{
    unsigned char *heap = aligned_alloc(REGION_BYTES, REGION_BYTES);
    check(heap);
    memset(heap, rank->index == 0 ? STORED_BYTE : 0, REGION_BYTES);
    ccomm_memory_t *mine;
    check_ok(ccomm_memory_register(rank->context, heap, REGION_BYTES, &mine));
    objects_t objects = objects_open(rank, mine);
    uint64_t word;
    if (rank->index == 0)
        check_ok(ccomm_memory_read(objects.theirs, 0, &word, sizeof word));
    ranks_meet(rank);
    leave(rank, &objects);

    if (rank->index == 0) {
        check_fails(ccomm_memory_read(objects.theirs, 0, &word, sizeof word), status, cause);
        check_fails(ccomm_memory_write(objects.theirs, 0, "written", 8), status, cause);
        check_fails(ccomm_host_put(objects.set, 0, objects.theirs, mine, &first_word, 1, NULL),
                    status, cause);
        if (rank->kind == CCOMM_CHANNEL_PORT) {
            run_call(rank, &call_kernel,
                     (call_args_t){objects.handles, CALL_PUT, status, .bytes = sizeof word});
            check_fails(ccomm_comm_error(rank->comm, NULL), status, "rank 1");
        }
        check_ok(ccomm_memory_close(mine));
    }
    ranks_meet(rank);
    check_equal(heap[0], rank->index == 0 ? STORED_BYTE : 0);
    free(heap);
}

static void close_region(rank_t *rank, objects_t *objects)
{
    if (rank->index == 1)
        check_ok(ccomm_memory_close(objects->mine));
    check_ok(ccomm_comm_barrier(rank->comm));
}

/* Rank 0's put is issued in time, but gets its turn only after the notice has arrived. */
static void a_queued_put_spares_a_region_that_was_closed(rank_t *rank)
{
    unsigned char *heap = aligned_alloc(REGION_BYTES, REGION_BYTES);
    check(heap);
    memset(heap, rank->index == 0 ? STORED_BYTE : 0, REGION_BYTES);
    ccomm_memory_t *mine;
    check_ok(ccomm_memory_register(rank->context, heap, REGION_BYTES, &mine));
    objects_t objects = objects_open(rank, mine);
    ccomm_ticket_t ticket = {0};
    if (rank->index == 0) {
        check_ok(ccomm_host_wait(objects.set, 0, NULL));
        check_ok(ccomm_host_put(objects.set, 0, objects.theirs, mine, &first_word, 1, &ticket));
    }
    ranks_meet(rank);
    close_region(rank, &objects);
    ranks_meet(rank);
    if (rank->index == 0) {
        check_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_INVALID, "closed its region");
        check_ok(ccomm_memory_close(mine));
    } else {
        check_ok(ccomm_host_signal(objects.set, 0, &ticket));
        check_ok(ccomm_ticket_wait(ticket));
    }
    ranks_meet(rank);
    check_equal(heap[0], rank->index == 0 ? STORED_BYTE : 0);
    free(heap);
}

static void destroy_context(rank_t *rank, objects_t *objects)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    if (rank->index == 0) {
        await(ccomm_channel_set_info(objects->set, 0, &info) == CCOMM_OK &&
              info.status != CCOMM_OK);
        return;
    }
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
}

static void registered_memory_is_out_of_reach_once_its_owner_has_closed_it(rank_t *rank)
{
    check_registered_memory_is_spared(rank, close_region, CCOMM_ERR_INVALID,
                                      "rank 1 has closed its region");
}

static void registered_memory_is_out_of_reach_once_its_owner_has_left(rank_t *rank)
{
    check_registered_memory_is_spared(rank, destroy_context, CCOMM_ERR_PEER_LOST,
                                      "rank 1 has left");
}

typedef enum ending {
    CLOSE,
    DESTROY_COMM,
    DESTROY_CONTEXT,
    ENDINGS,
} ending_t;

static ccomm_status_t end_by(rank_t *rank, ending_t ending, const objects_t *objects)
{
    ccomm_comm_t *comm = rank->comm;
    ccomm_context_t *context = rank->context;
    if (ending == CLOSE)
        return ccomm_channel_set_close(objects->set);
    rank->comm = NULL;
    if (ending == DESTROY_COMM)
        return ccomm_comm_destroy(comm);
    rank->context = NULL;
    return ccomm_context_destroy(context);
}

/* The port never passes a slot that is reserved and not filled. */
static void leave_a_batch_open(ccomm_channel_t channel)
{
    check_ok(ccomm_port_batch_begin(channel, 1).status);
}

static void closing_reports_requests_behind_a_batch_that_never_ended(rank_t *rank)
{
    for (ending_t ending = CLOSE; ending < ENDINGS; ending++) {
        check_note("ending %d", ending);
        ranks_connect(rank);
        objects_t objects = open_on_new_region(rank);
        if (rank->index == 0) {
            ccomm_channel_t meshed = ccomm_peer_channel(objects.handles.peers, 1, 0);
            leave_a_batch_open(meshed);
            check_ok(ccomm_signal(ccomm_team_thread(), meshed));
            check_fails(ccomm_mesh_close(objects.mesh), CCOMM_ERR_TIMEOUT, "may be lost");

            leave_a_batch_open(objects.handles.channel);
            check_ok(ccomm_signal(ccomm_team_thread(), objects.handles.channel));
            check_fails(end_by(rank, ending, &objects), CCOMM_ERR_TIMEOUT,
                        "port channel * may be lost: end every batch");
            check_fails(ccomm_channel_set_close(objects.set), CCOMM_ERR_INVALID, "is closed");
        }
        ranks_meet(rank);
    }
}

static void closing_reports_an_immediate_operation_that_it_ended(rank_t *rank)
{
    objects_t objects = open_on_new_region(rank);
    if (rank->index == 0) {
        /* The put has to follow the signal, which is stuck behind the batch. */
        leave_a_batch_open(objects.handles.channel);
        check_ok(ccomm_signal(ccomm_team_thread(), objects.handles.channel));
        check_ok(
            ccomm_host_put(objects.set, 0, objects.theirs, objects.mine, &first_word, 1, NULL));
        check_fails(ccomm_channel_set_close(objects.set), CCOMM_ERR_TIMEOUT, "may be lost");
    }
    ranks_meet(rank);
}

static void closing_reports_a_put_that_a_frozen_peer_has_not_taken(rank_t *rank)
{
    enum {
        MORE_THAN_SOCKETS_HOLD = 64 << 20
    };
    pid_t frozen = getpid();
    ranks_broadcast(rank, 1, &frozen, sizeof frozen);
    ccomm_memory_t *mine = region_alloc(rank, MORE_THAN_SOCKETS_HOLD, CCOMM_MEMORY_HOST);
    for (ending_t ending = CLOSE; ending <= DESTROY_COMM; ending++) {
        check_note("ending %d", ending);
        ranks_connect(rank);
        objects_t objects = objects_open(rank, mine);
        if (rank->index == 0) {
            const handles_t *with = &objects.handles;
            check_equal(kill(frozen, SIGSTOP), 0);
            ccomm_status_t posted = ccomm_put(ccomm_team_thread(), with->channel, with->theirs,
                                              with->mine, MORE_THAN_SOCKETS_HOLD);
            ccomm_status_t ended = end_by(rank, ending, &objects);
            check_equal(kill(frozen, SIGCONT), 0);
            check_equal(posted, CCOMM_OK);
            check_fails(ended, CCOMM_ERR_TIMEOUT, "rank 1 had not finished");
        }
        ranks_meet(rank);
    }
}

const rank_test_t closing_tests[] = {
    {RANK_TEST(only_a_mesh_closes_its_channels_and_imports), .kinds = BOTH_KINDS},
    {RANK_TEST(a_mesh_refuses_transfers_once_its_own_region_is_closed), .kinds = BOTH_KINDS},
    {RANK_TEST(registered_memory_is_out_of_reach_once_its_owner_has_closed_it), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_THREADS | RANKS_ONLY_CPU},
    {RANK_TEST(registered_memory_is_out_of_reach_once_its_owner_has_left), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_THREADS | RANKS_ONLY_CPU},
    {RANK_TEST(a_queued_put_spares_a_region_that_was_closed), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_THREADS | RANKS_ONLY_CPU},
    {RANK_TEST(closing_reports_requests_behind_a_batch_that_never_ended),
     .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_NO_COMM | RANKS_ONLY_CPU},
    {RANK_TEST(closing_reports_an_immediate_operation_that_it_ended), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_CPU},
    {RANK_TEST(closing_reports_a_put_that_a_frozen_peer_has_not_taken), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_NO_COMM | RANKS_ONLY_CPU | RANKS_ONLY_PROCESSES,
     .environment = "CCOMM_LINK=tcp"},
    {0},
};
