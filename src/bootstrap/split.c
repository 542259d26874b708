#include "bootstrap/split.h"

#include <ccomm/group.h>

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"

/* A connection that another rank has opened to this rank's split server. */
typedef struct split_incoming {
    cc_list_t node;
    int rank;
    cc_framed_socket_t *sock;
    cc_frame_t *frame; /* The SPLIT_ARGS frame, once it has arrived. */
    cc_split_args_t args;
    cc_reader_t losses; /* The sender's losses, within `frame`. */
    /* The version of this rank's losses against which the args were last checked. */
    unsigned known_version;
    struct split_incoming **slot; /* Its slot in the operation that this rank leads, or null. */
    bool answered;
} split_incoming_t;

/* A rank that an operation deals with. A follower has only the leader, and the leader has all. */
typedef struct split_peer {
    cc_framed_socket_t *outgoing;
    bool welcomed; /* The peer has answered `outgoing` with its WELCOME. */
    split_incoming_t *incoming;
    const cc_writer_t *rank_table; /* The table of the peer's child, once the leader has decided. */
} split_peer_t;

/* This rank's part in one split or shrink. */
typedef struct split_op {
    cc_list_t node;
    cc_split_server_t *server;
    cc_split_request_t *request;
    int leader;
    bool started;
    bool decided; /* The leader has queued every rank table, and waits for them to be sent. */
    bool must_redial;
    cc_failure_t failure; /* A failure that an incoming connection has revealed. */
    int peer_count;
    split_peer_t peers[];
} split_op_t;

/*
 * A child's token is made from its parent's token and a random seed in its rank table. An
 * eavesdropper lacks the parent's token, and the parent's ranks outside the child lack the seed.
 */
enum {
    SEED_BYTES = 16
};

/* The arguments, and the rank table of a child. */

static int compare(int one, int other)
{
    return (one > other) - (one < other);
}

static int compare_ranks(const void *one, const void *other)
{
    return compare(*(const int *)one, *(const int *)other);
}

/* Copies and sorts the excluded ranks, which may be in any order and may repeat. */
static ccomm_status_t split_args_exclude(cc_split_args_t *args, const int *ranks, int count)
{
    if (count == 0)
        return CCOMM_OK;
    int *sorted = malloc((size_t)count * sizeof *sorted);
    if (!sorted)
        return cc_fail_no_memory("the list of excluded ranks");
    memcpy(sorted, ranks, (size_t)count * sizeof *sorted);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_ranks);
    args->excluded = sorted;
    for (int i = 0; i < count; i++)
        if (i == 0 || sorted[i] != sorted[i - 1])
            sorted[args->excluded_count++] = sorted[i];
    return CCOMM_OK;
}

void cc_split_args_free(cc_split_args_t *args)
{
    free(args->excluded);
    *args = (cc_split_args_t){0};
}

static bool split_args_includes(const cc_split_args_t *args, int rank)
{
    return args->excluded_count == 0 ||
           !bsearch(&rank, args->excluded, (size_t)args->excluded_count, sizeof rank,
                    compare_ranks);
}

static bool split_args_match(const cc_split_args_t *one, const cc_split_args_t *other)
{
    size_t bytes = (size_t)one->excluded_count * sizeof *one->excluded;
    return one->split == other->split && one->excluded_count == other->excluded_count &&
           (bytes == 0 || memcmp(one->excluded, other->excluded, bytes) == 0);
}

int cc_split_args_leader(const cc_split_args_t *args)
{
    int rank = 0;
    while (rank < args->excluded_count && args->excluded[rank] == rank)
        rank++;
    return rank;
}

static const char *split_args_name(const cc_split_args_t *args)
{
    return args->split ? "split" : "shrink";
}

static void split_args_write(cc_writer_t *body, const cc_split_args_t *args)
{
    cc_write_u32(body, args->split);
    cc_write_u32(body, args->shrinks);
    cc_write_u32(body, (uint32_t)args->color);
    cc_write_u32(body, (uint32_t)args->key);
    cc_group_member_write(body, &args->member);
    cc_write_u32(body, (uint32_t)args->excluded_count);
    for (int i = 0; i < args->excluded_count; i++)
        cc_write_u32(body, (uint32_t)args->excluded[i]);
}

bool cc_split_args_read(cc_reader_t *body, int size, cc_split_args_t *args)
{
    *args = (cc_split_args_t){0};
    args->split = cc_read_u32(body);
    args->shrinks = cc_read_u32(body);
    args->color = (int)cc_read_u32(body);
    args->key = (int)cc_read_u32(body);
    cc_group_member_read(body, &args->member);
    uint32_t count = cc_read_u32(body);
    if (body->failed || count == 0)
        return !body->failed;
    if (count >= (uint32_t)size)
        return false;
    args->excluded = malloc(count * sizeof *args->excluded);
    if (!args->excluded)
        return false;
    for (uint32_t lowest = 0; args->excluded_count < (int)count;) {
        uint32_t rank = cc_read_u32(body);
        if (body->failed || rank < lowest || rank >= (uint32_t)size)
            return false;
        args->excluded[args->excluded_count++] = (int)rank;
        lowest = rank + 1;
    }
    return true;
}

static int compare_participants(const void *first, const void *second)
{
    const cc_split_participant_t *one = first;
    const cc_split_participant_t *other = second;
    int order = compare(one->args->color, other->args->color);
    if (order == 0)
        order = compare(one->args->key, other->args->key);
    return order != 0 ? order : compare(one->rank, other->rank);
}

/* Sorts by color, then by key, and then by rank in the parent. */
static void split_participants_sort(cc_split_participant_t *participants, int count)
{
    qsort(participants, (size_t)count, sizeof *participants, compare_participants);
}

ccomm_status_t cc_child_rank_table_write(cc_writer_t *body,
                                         const cc_split_participant_t *participants, int count)
{
    unsigned char seed[SEED_BYTES];
    ccomm_status_t status = cc_random(seed, sizeof seed);
    if (status != CCOMM_OK)
        return status;
    if (participants[0].args->color == CCOMM_NO_COLOR)
        count = 0;
    cc_write_bytes(body, seed, sizeof seed);
    cc_write_u32(body, (uint32_t)count);
    for (int i = 0; i < count; i++) {
        cc_write_u32(body, (uint32_t)participants[i].rank);
        cc_group_member_write(body, &participants[i].args->member);
    }
    return body->failed ? cc_fail_no_memory("the list of ranks") : CCOMM_OK;
}

/*
 * `nodes` has a zero for each node of the parent. As a node is met, its entry becomes one more than
 * its number in the child.
 */
static void read_members(cc_reader_t *body, const cc_group_t *parent, int *nodes, cc_group_t *child)
{
    int node_count = 0;
    for (int rank = 0; rank < child->size; rank++) {
        uint32_t old_rank = cc_read_u32(body);
        body->failed |= old_rank >= (uint32_t)parent->size;
        if (body->failed)
            return;
        cc_group_member_read(body, &child->members[rank]);
        int *node = &nodes[parent->members[old_rank].node];
        if (*node == 0)
            *node = ++node_count;
        child->members[rank].node = *node - 1;
        if ((int)old_rank == parent->rank)
            child->rank = rank;
    }
    body->failed |= child->rank < 0;
}

static ccomm_status_t fail_malformed(void)
{
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "the list of the new ranks is malformed: load the same libccomm everywhere");
}

ccomm_status_t cc_child_rank_table_read(cc_reader_t body, const cc_group_t *parent,
                                        cc_group_t *child)
{
    unsigned char seed[SEED_BYTES];
    cc_read_bytes(&body, seed, sizeof seed);
    memcpy(child->token, parent->token, sizeof child->token);
    cc_key_mix(child->token, seed, sizeof seed);
    uint32_t size = cc_read_u32(&body);
    if (body.failed || size > (uint32_t)parent->size)
        return fail_malformed();
    child->rank = -1;
    child->size = (int)size;
    if (size == 0)
        return CCOMM_OK;

    child->members = calloc(size, sizeof *child->members);
    int *nodes = calloc((size_t)parent->size, sizeof *nodes);
    bool allocated = child->members && nodes;
    if (allocated)
        read_members(&body, parent, nodes, child);
    free(nodes);
    if (!allocated)
        return cc_fail_no_memory("the list of ranks");
    return body.failed ? fail_malformed() : CCOMM_OK;
}

/* Requests from a child to its parent's control thread. */

void cc_split_request_free(cc_split_request_t *request)
{
    cc_split_args_free(&request->args);
    free(request->formed.members);
    pthread_mutex_destroy(&request->lock);
    free(request);
}

ccomm_status_t cc_split_request_create(const cc_group_t *parent, const cc_split_params_t *split,
                                       const unsigned char peer_info[CC_PEER_INFO_BYTES],
                                       int listeners[CC_LISTENER_COUNT],
                                       cc_split_request_t **request)
{
    cc_split_request_t *created = calloc(1, sizeof *created);
    if (!created)
        return cc_fail_no_memory("a communicator");
    cc_list_init(&created->node);
    pthread_mutex_init(&created->lock, NULL);
    cc_split_args_t *args = &created->args;
    args->color = split->color;
    args->key = split->key;
    args->member.address = cc_address_with_port(&parent->members[parent->rank].address, 0);
    memcpy(args->member.peer_info, peer_info, CC_PEER_INFO_BYTES);

    ccomm_status_t status = split_args_exclude(args, split->excluded, split->excluded_count);
    if (status == CCOMM_OK)
        status = cc_group_listen(&args->member, listeners);
    if (status == CCOMM_OK)
        *request = created;
    else
        cc_split_request_free(created);
    return status;
}

void cc_split_request_submit(cc_split_request_t *request, bool is_split, uint64_t timeout,
                             int parent_rank, cc_message_queues_t *parent, const cc_poller_t *child)
{
    request->timeout = timeout;
    request->deadline = cc_deadline_after(timeout);
    request->child = child;

    pthread_mutex_lock(&parent->lock);
    if (parent->shut || (parent->stopped && is_split)) {
        cc_failure_keep(&request->failure,
                        cc_fail(CCOMM_ERR_ABORTED, "rank %d has %s", parent_rank,
                                parent->shut ? "destroyed the parent communicator"
                                             : "aborted the parent communicator: shrink it, and "
                                               "split the result"));
    } else {
        request->parent = parent->poller;
        request->stops = parent->stops;
        request->args.split = is_split ? ++parent->splits : 0;
        cc_list_append(&parent->split_requests, &request->node);
        cc_poller_wake(parent->poller);
    }
    pthread_mutex_unlock(&parent->lock);
}

ccomm_status_t cc_split_request_test(cc_split_request_t *request, cc_group_t *group)
{
    pthread_mutex_lock(&request->lock);
    ccomm_status_t status = request->parent ? CCOMM_PENDING : cc_failure_raise(&request->failure);
    pthread_mutex_unlock(&request->lock);
    if (status != CCOMM_OK)
        return status;
    group->rank = request->formed.rank;
    group->size = request->formed.size;
    memcpy(group->token, request->formed.token, sizeof group->token);
    group->members = request->formed.members;
    request->formed.members = NULL;
    return CCOMM_OK;
}

static void release_request(cc_split_request_t *request, const cc_poller_t **mine,
                            const cc_poller_t **other)
{
    pthread_mutex_lock(&request->lock);
    *mine = NULL;
    bool last = !*other;
    if (!last)
        cc_poller_wake(*other);
    pthread_mutex_unlock(&request->lock);
    if (last)
        cc_split_request_free(request);
}

void cc_split_request_withdraw(cc_split_request_t *request)
{
    release_request(request, &request->child, &request->parent);
}

static bool split_request_withdrawn(cc_split_request_t *request)
{
    pthread_mutex_lock(&request->lock);
    bool withdrawn = !request->child;
    pthread_mutex_unlock(&request->lock);
    return withdrawn;
}

/*
 * Gives the child `status` and this thread's error text. The parent may not use the request again.
 */
static void split_request_answer(cc_split_request_t *request, ccomm_status_t status)
{
    cc_failure_keep(&request->failure, status);
    release_request(request, &request->parent, &request->child);
}

/* Returns the size of the longest frame that the split servers of a group exchange. */
static size_t split_server_body_limit(const cc_group_t *group)
{
    return CC_SMALL_FRAME_BYTES +
           (size_t)group->size * (CC_GROUP_MEMBER_BYTES + CC_LOSS_WIRE_BYTES);
}

bool cc_split_server_sending(const cc_split_server_t *server)
{
    CC_LIST_EACH (node, &server->incoming_list) {
        const split_incoming_t *incoming = CC_CONTAINER(node, split_incoming_t, node);
        if (incoming->answered && !cc_list_empty(&incoming->sock->output))
            return true;
    }
    return false;
}

/* Incoming connections. */

void cc_split_incoming_open(cc_split_server_t *server, cc_framed_socket_t *sock, int rank)
{
    split_incoming_t *incoming = calloc(1, sizeof *incoming);
    if (!incoming) {
        cc_framed_socket_close(&sock);
        return;
    }
    sock->body_limit = split_server_body_limit(server->group);
    incoming->rank = rank;
    incoming->sock = sock;
    cc_list_append(&server->incoming_list, &incoming->node);
    cc_losses_note_answer(&server->queues->losses, rank);
}

static void split_incoming_detach(split_incoming_t *incoming)
{
    if (incoming->slot)
        *incoming->slot = NULL;
    incoming->slot = NULL;
}

static void split_incoming_close(split_incoming_t *incoming)
{
    split_incoming_detach(incoming);
    cc_list_remove(&incoming->node);
    cc_framed_socket_close(&incoming->sock);
    cc_frame_free(incoming->frame);
    cc_split_args_free(&incoming->args);
    free(incoming);
}

/* Takes over the frame. */
static bool take_args(const cc_split_server_t *server, split_incoming_t *incoming,
                      cc_frame_t *frame)
{
    if (incoming->frame || frame->header.type != CC_FRAME_SPLIT_ARGS) {
        cc_frame_free(frame);
        return false;
    }
    incoming->frame = frame;
    incoming->losses = cc_reader_of(&frame->body);
    return cc_split_args_read(&incoming->losses, server->group->size, &incoming->args) &&
           split_args_includes(&incoming->args, incoming->rank);
}

/* Reads the other rank's args, and closes the connection if that rank has hung up. */
static void split_incoming_receive(cc_split_server_t *server, split_incoming_t *incoming,
                                   const cc_poller_t *poller)
{
    /*
     * This flushes even if the socket is not ready, because no event ends a shortage in the kernel.
     */
    cc_framed_socket_flush(incoming->sock);
    if (!cc_poller_ready(poller, incoming->sock->slot))
        return;
    cc_frame_t *frame;
    ccomm_status_t status;
    do
        status = cc_framed_socket_receive(incoming->sock, &frame);
    while (status == CCOMM_OK && take_args(server, incoming, frame));
    if (status != CCOMM_PENDING)
        split_incoming_close(incoming);
}

/* If the answer could not be queued, the other rank sees the socket close, and dials again. */
static void finish_answer(split_incoming_t *incoming, ccomm_status_t queued)
{
    split_incoming_detach(incoming);
    incoming->answered = true;
    cc_framed_socket_flush(incoming->sock);
    if (queued != CCOMM_OK)
        shutdown(incoming->sock->fd, SHUT_WR);
}

/* Sends `status`, this thread's error text, and this rank's losses. */
static void split_incoming_reject(const cc_split_server_t *server, split_incoming_t *incoming,
                                  ccomm_status_t status)
{
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, status);
    cc_writer_t body = {0};
    cc_failure_write(&body, &failure);
    cc_losses_write(&body, &server->queues->losses);
    finish_answer(incoming, cc_framed_socket_queue(incoming->sock, CC_FRAME_SPLIT_REJECT, &body));
    cc_failure_raise(&failure);
}

/* `rank_table` must stay valid until it has been sent. */
static void split_incoming_accept(split_incoming_t *incoming, const cc_writer_t *rank_table)
{
    finish_answer(incoming,
                  cc_framed_socket_queue_shared(incoming->sock, CC_FRAME_RANK_TABLE, rank_table));
}

/* Operations. */

#define REDIAL_PAUSE CC_MILLISECOND

static const cc_split_args_t *args_of(const split_op_t *op)
{
    return &op->request->args;
}

static cc_losses_t *losses_of(const split_op_t *op)
{
    return &op->server->queues->losses;
}

static bool is_leader(const split_op_t *op)
{
    return op->leader == op->server->group->rank;
}

static int peer_rank(const split_op_t *op, int index)
{
    return is_leader(op) ? index : op->leader;
}

static bool is_awaited(const split_op_t *op, int index)
{
    int rank = peer_rank(op, index);
    return rank != op->server->group->rank && !op->peers[index].incoming &&
           split_args_includes(args_of(op), rank);
}

static ccomm_status_t fail_lost(const cc_split_args_t *args, int rank, unsigned loss)
{
    if (args->split)
        return cc_fail(CCOMM_ERR_PEER_LOST,
                       "the split needs every rank, but rank %d %s: shrink the communicator first",
                       rank, cc_loss_text(loss));
    return cc_fail(CCOMM_ERR_PEER_LOST,
                   "the shrink includes rank %d, which %s: the others can try again without the "
                   "ranks that ccomm_comm_lost_ranks() gives",
                   rank, cc_loss_text(loss));
}

/* Fails if a rank that the args include is known to be unable to take part. */
static ccomm_status_t split_op_check_ranks(const cc_split_server_t *server,
                                           const cc_split_args_t *args)
{
    unsigned fatal = CCOMM_LOST_DIED | CCOMM_LOST_CLOSED |
                     (args->split ? CCOMM_LOST_ABORTED : CCOMM_LOST_EXCLUDED);
    for (int rank = 0; rank < server->group->size; rank++) {
        unsigned loss = cc_losses_of(&server->queues->losses, rank);
        if ((loss & fatal) && split_args_includes(args, rank))
            return fail_lost(args, rank, loss);
    }
    return CCOMM_OK;
}

/* Starts an operation for a request. If memory runs out, it fails the request instead. */
static void split_op_open(cc_split_server_t *server, cc_split_request_t *request)
{
    int leader = cc_split_args_leader(&request->args);
    int count = leader == server->group->rank ? server->group->size : 1;
    split_op_t *op = calloc(1, sizeof *op + (size_t)count * sizeof(split_peer_t));
    if (!op) {
        split_request_answer(request, cc_fail_no_memory("a new communicator's ranks"));
        return;
    }
    op->server = server;
    op->request = request;
    op->leader = leader;
    op->peer_count = count;
    cc_list_append(&server->ops, &op->node);
}

static void close_outgoing(split_peer_t *peer)
{
    cc_framed_socket_reset(&peer->outgoing);
    peer->welcomed = false;
}

/* If this rank is the leader, it counts the sender of matching args as having arrived. */
static void split_op_add_incoming(split_op_t *op, split_incoming_t *incoming)
{
    if (!is_leader(op) || op->peers[incoming->rank].incoming)
        return;
    split_peer_t *peer = &op->peers[incoming->rank];
    peer->incoming = incoming;
    incoming->slot = &peer->incoming;
    close_outgoing(peer);
}

static ccomm_status_t fail_dead_rank(split_op_t *op, int rank)
{
    cc_losses_note(losses_of(op), rank, CCOMM_LOST_DIED);
    return fail_lost(args_of(op), rank, cc_losses_of(losses_of(op), rank));
}

static ccomm_status_t send_args(split_op_t *op, int rank, split_peer_t *peer)
{
    ccomm_status_t status =
        cc_group_dial(op->server->group, rank, CC_DIAL_SPLIT, 0, &peer->outgoing);
    op->must_redial |= status == CCOMM_PENDING;
    if (status != CCOMM_OK)
        return status == CCOMM_ERR_PEER_LOST ? fail_dead_rank(op, rank) : status;
    peer->outgoing->body_limit = split_server_body_limit(op->server->group);
    cc_writer_t body = {0};
    split_args_write(&body, args_of(op));
    cc_losses_write(&body, losses_of(op));
    status = cc_framed_socket_queue(peer->outgoing, CC_FRAME_SPLIT_ARGS, &body);
    cc_framed_socket_flush(peer->outgoing);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static ccomm_status_t handle_reply(split_op_t *op, int rank, split_peer_t *peer,
                                   const cc_frame_t *frame)
{
    const cc_group_t *group = op->server->group;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (frame->header.type == CC_FRAME_WELCOME) {
        peer->welcomed = true;
        cc_losses_note_answer(losses_of(op), rank);
        return CCOMM_PENDING;
    }
    if (frame->header.type == CC_FRAME_RANK_TABLE && !is_leader(op))
        return cc_child_rank_table_read(body, group, &op->request->formed);

    cc_failure_t failure;
    body.failed = frame->header.type != CC_FRAME_SPLIT_REJECT;
    cc_failure_read(&body, &failure);
    if (body.failed)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d sent a malformed message: load the same libccomm everywhere", rank);
    cc_losses_merge(&body, group->rank, losses_of(op));
    return cc_failure_raise(&failure);
}

/*
 * Only a connection that ends before its WELCOME shows that the rank has died. A live rank may hang
 * up later for lack of memory, and is then dialled again.
 */
static ccomm_status_t receive_replies(split_op_t *op, int rank, split_peer_t *peer)
{
    cc_framed_socket_flush(peer->outgoing);
    cc_frame_t *frame;
    ccomm_status_t status;
    while ((status = cc_framed_socket_receive(peer->outgoing, &frame)) == CCOMM_OK) {
        status = handle_reply(op, rank, peer, frame);
        cc_frame_free(frame);
        if (status != CCOMM_PENDING)
            return status;
    }
    if (status != CCOMM_ERR_PEER_LOST)
        return status;
    if (!peer->welcomed)
        return fail_dead_rank(op, rank);
    close_outgoing(peer);
    op->must_redial = true;
    return CCOMM_PENDING;
}

/*
 * Writes one rank table for each color, and points each participant at its own. The server keeps
 * the tables until they have been sent.
 */
static ccomm_status_t write_rank_tables(split_op_t *op, const cc_split_participant_t *participants,
                                        int count)
{
    for (int first = 0, end = 0; first < count; first = end) {
        cc_frame_t *rank_table = cc_frame_create(CC_FRAME_RANK_TABLE, &(cc_writer_t){0});
        if (!rank_table)
            return cc_fail_no_memory("the list of ranks");
        cc_list_append(&op->server->rank_tables, &rank_table->node);
        while (end < count && participants[end].args->color == participants[first].args->color)
            op->peers[participants[end++].rank].rank_table = &rank_table->body;
        ccomm_status_t status =
            cc_child_rank_table_write(&rank_table->body, participants + first, end - first);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

static ccomm_status_t sort_into_children(split_op_t *op)
{
    unsigned size = (unsigned)op->peer_count;
    cc_split_participant_t *participants = malloc(size * sizeof *participants);
    if (!participants)
        return cc_fail_no_memory("the list of ranks");
    int count = 0;
    for (int rank = 0; rank < (int)size; rank++) {
        const split_incoming_t *incoming = op->peers[rank].incoming;
        if (incoming || rank == op->leader)
            participants[count++] =
                (cc_split_participant_t){rank, incoming ? &incoming->args : args_of(op)};
    }
    split_participants_sort(participants, count);
    ccomm_status_t status = write_rank_tables(op, participants, count);
    free(participants);
    return status;
}

/* The leader's decision. Every step that can fail comes before the first rank is told. */
static ccomm_status_t assign_ranks(split_op_t *op)
{
    ccomm_status_t status = sort_into_children(op);
    if (status == CCOMM_OK)
        status = cc_child_rank_table_read(cc_reader_of(op->peers[op->leader].rank_table),
                                          op->server->group, &op->request->formed);
    for (int rank = 0; rank < op->peer_count && status == CCOMM_OK; rank++)
        if (op->peers[rank].incoming)
            split_incoming_accept(op->peers[rank].incoming, op->peers[rank].rank_table);
    op->decided = status == CCOMM_OK;
    return status;
}

/*
 * The leader's process may end as soon as it has its child, so it first waits until the tables are
 * written. The kernel then still sends them, because a follower says nothing after its args, and so
 * no unread input can reset the socket.
 */
static ccomm_status_t test_rank_tables_written(const split_op_t *op)
{
    return cc_split_server_sending(op->server) ? CCOMM_PENDING : CCOMM_OK;
}

/*
 * A follower checks for lost ranks only before it starts. After that, a rank that is gone may just
 * be one that the leader told first, and that has since exited.
 */
static ccomm_status_t advance_op(split_op_t *op, const cc_poller_t *poller)
{
    if (op->decided)
        return test_rank_tables_written(op);
    if (!op->started || is_leader(op)) {
        ccomm_status_t status = split_op_check_ranks(op->server, args_of(op));
        if (status != CCOMM_OK)
            return status;
    }
    op->started = true;
    op->must_redial = false;
    bool complete = true;
    for (int i = 0; i < op->peer_count; i++) {
        if (!is_awaited(op, i))
            continue;
        complete = false;
        split_peer_t *peer = &op->peers[i];
        ccomm_status_t status = CCOMM_PENDING;
        if (!peer->outgoing)
            status = send_args(op, peer_rank(op, i), peer);
        else if (cc_poller_ready(poller, peer->outgoing->slot))
            status = receive_replies(op, peer_rank(op, i), peer);
        if (status != CCOMM_PENDING)
            return status;
    }
    ccomm_status_t status = complete ? assign_ranks(op) : CCOMM_PENDING;
    return status == CCOMM_OK ? test_rank_tables_written(op) : status;
}

/*
 * A rank is silent if it has not answered for half the timeout. A connection that was opened just
 * now does not count, because this rank may be the one that was stopped.
 */
static bool is_silent(const split_op_t *op, const split_peer_t *peer)
{
    return peer->outgoing && !peer->welcomed &&
           cc_now() - peer->outgoing->sent_at >= op->request->timeout / 2;
}

static ccomm_status_t fail_timed_out(split_op_t *op)
{
    const char *name = split_args_name(args_of(op));
    int self = op->server->group->rank;
    cc_duration_text_t waited = cc_duration_text(op->request->timeout);
    if (!op->started)
        return cc_fail(CCOMM_ERR_TIMEOUT, "rank %d waited %s for its earlier shrink to end", self,
                       waited.text);
    if (op->decided)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "rank %d waited %s for the result of a %s to leave: a rank is frozen or cut "
                       "off",
                       self, waited.text, name);

    int late[CC_MOST_RANKS_NAMED];
    int late_count = 0;
    bool any_silent = false;
    for (int i = 0; i < op->peer_count; i++) {
        if (!is_awaited(op, i))
            continue;
        if (late_count < CC_MOST_RANKS_NAMED)
            late[late_count] = peer_rank(op, i);
        late_count++;
        if (is_silent(op, &op->peers[i])) {
            any_silent = true;
            cc_losses_note(losses_of(op), peer_rank(op, i), CCOMM_LOST_SILENT);
        }
    }
    return cc_fail(CCOMM_ERR_TIMEOUT, "rank %d waited %s for %s %s a %s: %s", self, waited.text,
                   cc_ranks_text(late, late_count).text, is_leader(op) ? "in" : "to complete", name,
                   any_silent ? "a rank is frozen or cut off, and ccomm_comm_lost_ranks() now "
                                "gives it as CCOMM_LOST_SILENT"
                              : "check that every rank makes the call, or raise "
                                "CCOMM_SETUP_TIMEOUT");
}

static ccomm_status_t check_not_cancelled(split_op_t *op)
{
    if (op->request->stops == op->server->stops && !split_request_withdrawn(op->request))
        return cc_failure_raise(&op->failure);
    return cc_fail(CCOMM_ERR_ABORTED, "rank %d aborted or destroyed a communicator during the %s",
                   op->server->group->rank, split_args_name(args_of(op)));
}

static void end_op(split_op_t *op, ccomm_status_t status)
{
    const cc_split_args_t *args = args_of(op);
    /* These close first, so that a rank which tries again does not find this rank's old args. */
    for (int i = 0; i < op->peer_count; i++)
        close_outgoing(&op->peers[i]);
    for (int i = 0; i < op->peer_count; i++)
        if (op->peers[i].incoming)
            split_incoming_reject(op->server, op->peers[i].incoming,
                                  status == CCOMM_ERR_ABORTED ? CCOMM_ERR_PEER_LOST : status);
    if (status == CCOMM_OK && !args->split) {
        op->server->shrinks++;
        for (int i = 0; i < args->excluded_count; i++)
            cc_losses_note(losses_of(op), args->excluded[i], CCOMM_LOST_EXCLUDED);
    }
    split_request_answer(op->request, status);
    cc_list_remove(&op->node);
    free(op);
}

/*
 * Advances an operation. Unless it `may_start`, this only checks for cancellation and the deadline.
 * Returns false if the operation has ended and been freed.
 */
static bool split_op_step(split_op_t *op, bool may_start, const cc_poller_t *poller)
{
    if (!op->started)
        op->request->args.shrinks = op->server->shrinks;
    ccomm_status_t status = check_not_cancelled(op);
    if (status == CCOMM_OK)
        status = may_start ? advance_op(op, poller) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && cc_now() >= op->request->deadline)
        status = fail_timed_out(op);
    if (status == CCOMM_PENDING)
        return true;
    end_op(op, status);
    return false;
}

static void split_op_watch(split_op_t *op, cc_poller_t *poller)
{
    cc_poller_until(poller, op->request->deadline);
    if (op->must_redial)
        cc_poller_until(poller, cc_deadline_after(REDIAL_PAUSE));
    for (int i = 0; i < op->peer_count; i++)
        if (op->peers[i].outgoing)
            cc_framed_socket_watch(op->peers[i].outgoing, poller);
}

/* The server. */

void cc_split_server_init(cc_split_server_t *server, const cc_group_t *group,
                          cc_message_queues_t *queues)
{
    *server = (cc_split_server_t){.group = group, .queues = queues};
    cc_list_init(&server->incoming_list);
    cc_list_init(&server->ops);
    cc_list_init(&server->rank_tables);
}

static void take_requests(cc_split_server_t *server)
{
    cc_message_queues_t *queues = server->queues;
    pthread_mutex_lock(&queues->lock);
    for (cc_list_t *node; (node = cc_list_take(&queues->split_requests));)
        split_op_open(server, CC_CONTAINER(node, cc_split_request_t, node));
    server->splits = queues->splits;
    server->stops = queues->stops;
    server->stopped = queues->stopped;
    pthread_mutex_unlock(&queues->lock);
}

/* Finds a split by its number, or with 0 the oldest shrink. Shrinks run one at a time. */
static split_op_t *find_op(const cc_split_server_t *server, uint32_t split)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed operation has left the list. */
    CC_LIST_EACH (node, &server->ops) {
        split_op_t *op = CC_CONTAINER(node, split_op_t, node);
        if (op->request->args.split == split)
            return op;
    }
    return NULL;
}

/*
 * Handles two ranks that exclude different lists. The other rank's losses may show that this rank's
 * list is out of date, and then only this rank fails. Otherwise both do.
 */
static ccomm_status_t resolve_mismatch(cc_split_server_t *server, split_op_t *op,
                                       split_incoming_t *incoming)
{
    const cc_split_args_t *mine = &op->request->args;
    const cc_split_args_t *theirs = &incoming->args;
    cc_reader_t losses = incoming->losses;
    cc_losses_merge(&losses, server->group->rank, &server->queues->losses);
    ccomm_status_t status = split_op_check_ranks(server, mine);
    if (status != CCOMM_OK) {
        cc_failure_keep(&op->failure, status);
        return CCOMM_OK;
    }
    status = cc_fail(CCOMM_ERR_MISMATCH,
                     "in a shrink, rank %d excludes %s, and rank %d excludes %s: try again with "
                     "one list",
                     server->group->rank, cc_ranks_text(mine->excluded, mine->excluded_count).text,
                     incoming->rank, cc_ranks_text(theirs->excluded, theirs->excluded_count).text);
    cc_failure_keep(&op->failure, status);
    return status;
}

/*
 * Matches incoming args with an operation of this rank's, and returns an error to reject them. Args
 * that are neither matched nor rejected wait for a later round.
 */
static ccomm_status_t match_incoming(cc_split_server_t *server, split_incoming_t *incoming)
{
    const cc_split_args_t *theirs = &incoming->args;
    unsigned version = atomic_load(&server->queues->losses.version);
    ccomm_status_t status =
        version == incoming->known_version ? CCOMM_OK : split_op_check_ranks(server, theirs);
    incoming->known_version = version;
    if (status != CCOMM_OK)
        return status;

    split_op_t *op = find_op(server, theirs->split);
    if (!op && theirs->split && (server->stopped || theirs->split <= server->splits))
        return cc_fail(CCOMM_ERR_PEER_LOST, "rank %d has %s: see its error", server->group->rank,
                       server->stopped ? "aborted or destroyed the parent of the split"
                                       : "given up on the split");
    if (!op || op->decided || !split_args_includes(&op->request->args, incoming->rank))
        return CCOMM_OK;
    if (split_args_match(&op->request->args, theirs))
        split_op_add_incoming(op, incoming);
    /* If the counts differ, one rank is a shrink ahead, and the other will catch up. */
    else if (theirs->shrinks == server->shrinks)
        return resolve_mismatch(server, op, incoming);
    return CCOMM_OK;
}

static void match_all_incoming(cc_split_server_t *server)
{
    CC_LIST_EACH (node, &server->incoming_list) {
        split_incoming_t *incoming = CC_CONTAINER(node, split_incoming_t, node);
        if (!incoming->frame || incoming->slot || incoming->answered)
            continue;
        ccomm_status_t status = match_incoming(server, incoming);
        if (status != CCOMM_OK)
            split_incoming_reject(server, incoming, status);
    }
}

/* Returns whether an operation has ended, which may change how incoming args are matched. */
static bool step_ops(cc_split_server_t *server, const cc_poller_t *poller)
{
    bool any_ended = false;
    bool shrinking = false;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed operation has left the list. */
    CC_LIST_EACH (node, &server->ops) {
        split_op_t *op = CC_CONTAINER(node, split_op_t, node);
        bool is_shrink = op->request->args.split == 0;
        if (split_op_step(op, !(is_shrink && shrinking), poller))
            shrinking |= is_shrink;
        else
            any_ended = true;
    }
    return any_ended;
}

void cc_split_server_serve(cc_split_server_t *server, const cc_poller_t *poller)
{
    take_requests(server);
    CC_LIST_EACH (node, &server->incoming_list)
        split_incoming_receive(server, CC_CONTAINER(node, split_incoming_t, node), poller);
    do
        match_all_incoming(server);
    while (step_ops(server, poller));
    if (!cc_split_server_sending(server))
        cc_frames_free(&server->rank_tables);
}

void cc_split_server_watch(cc_split_server_t *server, cc_poller_t *poller)
{
    CC_LIST_EACH (node, &server->incoming_list)
        cc_framed_socket_watch(CC_CONTAINER(node, split_incoming_t, node)->sock, poller);
    CC_LIST_EACH (node, &server->ops)
        split_op_watch(CC_CONTAINER(node, split_op_t, node), poller);
}

void cc_split_server_close(cc_split_server_t *server)
{
    CC_LIST_EACH (node, &server->incoming_list)
        split_incoming_close(CC_CONTAINER(node, split_incoming_t, node));
    cc_frames_free(&server->rank_tables);
}
