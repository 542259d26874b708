#include "bootstrap/rendezvous.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/fork.h"
#include "base/random.h"
#include "base/status.h"
#include "base/thread.h"

/* Taking turns at a fixed address. There is one queue for each address, rank and size. */

typedef struct cc_turn_queue {
    cc_list_t node;
    uint64_t name;
    uint32_t attempt;
    cc_list_t turns;
} cc_turn_queue_t;

static pthread_mutex_t turns_lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t turn_queues = {&turn_queues, &turn_queues};

CC_IN_FORKED_CHILD(forget_turns)
{
    cc_fork_reset_lock(&turns_lock);
    cc_list_init(&turn_queues);
}

/* The process is part of the name, so that a forked child does not wait for its parent's turns. */
static uint64_t queue_name(const cc_rendezvous_address_t *root_address, int rank, int size)
{
    cc_rendezvous_address_text_t where = cc_rendezvous_address_text(root_address);
    uint64_t words[] = {cc_siphash(root_address->key, where.text, strlen(where.text)),
                        (uint64_t)rank, (uint64_t)size, cc_process_id(),
                        cc_rendezvous_address_digest(root_address)};
    return cc_siphash(root_address->key, words, sizeof words);
}

static cc_turn_queue_t *find_or_add_queue(uint64_t name)
{
    CC_LIST_EACH (node, &turn_queues) {
        cc_turn_queue_t *queue = CC_CONTAINER(node, cc_turn_queue_t, node);
        if (queue->name == name)
            return queue;
    }
    cc_turn_queue_t *queue = calloc(1, sizeof *queue);
    if (queue) {
        queue->name = name;
        cc_list_init(&queue->turns);
        cc_list_append(&turn_queues, &queue->node);
    }
    return queue;
}

static ccomm_status_t turn_request(cc_turn_t *turn, const cc_rendezvous_address_t *root_address,
                                   int rank, int size, const cc_poller_t *poller)
{
    uint64_t name = queue_name(root_address, rank, size);
    pthread_mutex_lock(&turns_lock);
    turn->poller = poller;
    turn->queue = find_or_add_queue(name);
    if (turn->queue)
        cc_list_append(&turn->queue->turns, &turn->node);
    pthread_mutex_unlock(&turns_lock);
    return turn->queue ? CCOMM_OK : cc_fail_no_memory("a meeting");
}

/* Returns true at once, with attempt 0, for a turn that was never requested. */
static bool turn_has_come(const cc_turn_t *turn, uint32_t *attempt)
{
    *attempt = 0;
    if (!turn->queue)
        return true;
    pthread_mutex_lock(&turns_lock);
    bool first = turn->queue->turns.next == &turn->node;
    *attempt = turn->queue->attempt;
    pthread_mutex_unlock(&turns_lock);
    return first;
}

/*
 * Lets the next rendezvous in the queue start. `next_attempt` is 0 after a success, and is recorded
 * only if this turn had come. It may be called more than once.
 */
static void turn_end(cc_turn_t *turn, uint32_t next_attempt)
{
    cc_turn_queue_t *queue = turn->queue;
    if (!queue)
        return;
    pthread_mutex_lock(&turns_lock);
    if (queue->turns.next == &turn->node)
        queue->attempt = next_attempt;
    cc_list_remove(&turn->node);
    if (!cc_list_empty(&queue->turns)) {
        cc_poller_wake(CC_CONTAINER(queue->turns.next, cc_turn_t, node)->poller);
    } else if (queue->attempt == 0) {
        cc_list_remove(&queue->node);
        free(queue);
    }
    pthread_mutex_unlock(&turns_lock);
    turn->queue = NULL;
}

/* Searching for the root. */

#define LONGEST_REDIAL_PAUSE (200 * CC_MILLISECOND)

/*
 * After one listener has refused, the true root has this long to answer at another address or port.
 */
#define REFUSAL_GRACE CC_SECOND

/*
 * The IP addresses of a single-use root are dialled in order, so that ranks which can all reach one
 * of them agree on it. An address that has not connected gets a short lead over the next, and one
 * that has connected gets a longer lead. If some addresses fail, the rest get enough time for TCP's
 * first three retransmissions.
 */
#define SILENT_ADDRESS_LEAD (250 * CC_MILLISECOND)
#define CONNECTED_ADDRESS_LEAD (2 * CC_SECOND)
#define LAST_ADDRESS_TIMEOUT (8 * CC_SECOND)

static size_t dial_count(const cc_root_search_t *search)
{
    return search->address_count * (size_t)search->root_address->port_count;
}

static cc_address_t dial_address(const cc_root_search_t *search, size_t dial)
{
    const cc_address_t *address = &search->addresses[dial % search->address_count];
    return cc_address_with_port(
        address, (uint16_t)(cc_address_port(address) + dial / search->address_count));
}

static void note_dial_error(cc_root_search_t *search)
{
    snprintf(search->dial_error, sizeof search->dial_error, "%s", ccomm_last_error());
}

static size_t open_dials(const cc_root_search_t *search)
{
    size_t open = 0;
    for (size_t i = 0; search->dials && i < dial_count(search); i++)
        open += search->dials[i].sock != NULL;
    return open;
}

/* A dial counts as connected once its HELLO has been sent. */
static bool has_connected(const cc_root_search_t *search)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++) {
        const cc_handshake_t *dial = &search->dials[i];
        if (dial->sock && (dial->challenged || cc_list_empty(&dial->sock->output)))
            return true;
    }
    return false;
}

/* Returns the time at which dial_more() is next due. */
static uint64_t next_dial_time(const cc_root_search_t *search)
{
    size_t open = open_dials(search);
    if (!search->root_address->single_use) {
        if (search->dialled_at == 0)
            return 0;
        if (open > 0 && open == dial_count(search))
            return CCOMM_NEVER;
        /* The pause grows with the time already waited, so it never adds much to the total. */
        uint64_t pause = CC_MILLISECOND / 2 + (search->dialled_at - search->started_at) / 8;
        return search->dialled_at + (pause < LONGEST_REDIAL_PAUSE ? pause : LONGEST_REDIAL_PAUSE);
    }
    bool connected = has_connected(search);
    if (open == 0)
        return 0;
    if (search->dials_started < dial_count(search))
        return search->dialled_at + (connected ? CONNECTED_ADDRESS_LEAD : SILENT_ADDRESS_LEAD);
    return connected || open == dial_count(search) ? CCOMM_NEVER
                                                   : search->dialled_at + LAST_ADDRESS_TIMEOUT;
}

static ccomm_status_t start_dial(cc_root_search_t *search, size_t dial)
{
    cc_address_t address = dial_address(search, dial);
    ccomm_status_t status =
        cc_handshake_start(&search->dials[dial], search->root_address, search->hello, &address);
    /* If there are several addresses, this host may simply lack the address family of one. */
    if (status == CCOMM_ERR_PEER_LOST ||
        (status == CCOMM_ERR_SYSTEM && search->address_count > 1)) {
        note_dial_error(search);
        return CCOMM_OK;
    }
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

/*
 * Dials each address of a single-use root only once. Such a root listens from the start, so if it
 * does not answer now, it never will.
 */
static ccomm_status_t dial_next_address(cc_root_search_t *search)
{
    if (search->dials_started < dial_count(search))
        return start_dial(search, search->dials_started++);
    if (search->refusal.status != CCOMM_OK)
        return cc_failure_raise(&search->refusal);
    return cc_fail(CCOMM_ERR_PEER_LOST,
                   "rank %d found no meeting at %s (%s). An id serves one communicator, until its "
                   "meeting ends or times out, and its creator must be alive and reachable: make "
                   "a new one, and check CCOMM_SOCKET_INTERFACE",
                   search->hello->rank, cc_rendezvous_address_text(search->root_address).text,
                   search->dial_error);
}

/* Dials every port at once, so that another program's silent listener delays nothing. */
static ccomm_status_t dial_all(cc_root_search_t *search)
{
    ccomm_status_t status = CCOMM_OK;
    for (size_t i = 0; i < dial_count(search) && status == CCOMM_OK; i++)
        if (!search->dials[i].sock)
            status = start_dial(search, i);
    return status;
}

static ccomm_status_t dial_more(cc_root_search_t *search)
{
    search->dialled_at = cc_now();
    /* A scheduler may publish rank 0's host name only after the other ranks have started. */
    if (search->address_count == 0 &&
        cc_rendezvous_address_resolve(search->root_address, search->addresses,
                                      &search->address_count) != CCOMM_OK) {
        note_dial_error(search);
        return CCOMM_OK;
    }
    if (!search->dials) {
        search->dials = calloc(dial_count(search), sizeof *search->dials);
        if (!search->dials)
            return cc_fail_no_memory("a meeting");
        ccomm_status_t status = cc_random(&search->hello->nonce, sizeof search->hello->nonce);
        if (status != CCOMM_OK)
            return status;
    }
    return search->root_address->single_use ? dial_next_address(search) : dial_all(search);
}

/*
 * Returns whether to pass over a listener that has refused this rank. In a range of ports, this
 * job's root may still come to listen at another port. On this host, the job's root would have
 * recognised the rank's user, so the listener is another job's. On another host, it is taken for
 * another job's if it claims a different uid.
 */
static bool may_be_another_jobs(const cc_root_search_t *search, const cc_handshake_t *dial)
{
    if (search->root_address->port_count == 1)
        return search->root_address->single_use;
    return cc_address_is_own(&dial->address) ||
           (dial->challenged && dial->challenge.user != geteuid() && !dial->lacks_token_file);
}

/*
 * Anybody could have sent a refusal that has no MAC, so it ends the search only if the true root
 * cannot still turn up.
 */
static ccomm_status_t handle_refusal(cc_root_search_t *search, const cc_handshake_t *dial)
{
    search->refusal.status = CCOMM_OK;
    cc_failure_keep(&search->refusal,
                    cc_fail(CCOMM_ERR_MISMATCH, "rank %d cannot join %s at %s, because %s",
                            search->hello->rank, cc_root_name(search->root_address),
                            cc_address_text(&dial->address).text, ccomm_last_error()));
    if (may_be_another_jobs(search, dial))
        return CCOMM_PENDING;
    if (search->refusal_counts_at == 0)
        search->refusal_counts_at = cc_deadline_after(REFUSAL_GRACE);
    if (dial_count(search) > 1 && cc_now() < search->refusal_counts_at)
        return CCOMM_PENDING;
    search->was_refused = true;
    return cc_failure_raise(&search->refusal);
}

/* Returns CCOMM_OK if this dial has found the root, and CCOMM_PENDING if the search goes on. */
static ccomm_status_t serve_dial(cc_root_search_t *search, cc_handshake_t *dial)
{
    ccomm_status_t status = cc_handshake_step(dial, search->root_address, search->hello);
    if (status == CCOMM_OK || status == CCOMM_PENDING)
        return status;
    cc_framed_socket_close(&dial->sock);
    if (dial->refused)
        return handle_refusal(search, dial);
    note_dial_error(search);
    return status == CCOMM_ERR_NO_MEMORY ? status : CCOMM_PENDING;
}

/*
 * Returns CCOMM_PENDING until a root has welcomed this rank, and has no deadline of its own. It
 * then gives the socket, which the caller owns, its session, and the address that was dialled.
 */
static ccomm_status_t root_search_step(cc_root_search_t *search, cc_framed_socket_t **sock,
                                       cc_session_t *session, cc_address_t *root)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++) {
        cc_handshake_t *dial = &search->dials[i];
        ccomm_status_t status = dial->sock ? serve_dial(search, dial) : CCOMM_PENDING;
        if (status == CCOMM_OK) {
            *sock = dial->sock;
            *session = dial->session;
            *root = dial->address;
            dial->sock = NULL;
        }
        if (status != CCOMM_PENDING)
            return status;
    }
    ccomm_status_t status = cc_now() >= next_dial_time(search) ? dial_more(search) : CCOMM_OK;
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static void root_search_watch(cc_root_search_t *search, cc_poller_t *poller)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++)
        if (search->dials[i].sock)
            cc_framed_socket_watch(search->dials[i].sock, poller);
    cc_poller_until(poller, next_dial_time(search));
}

/* Closes the dials that are still open. It may be called more than once. */
static void root_search_end(cc_root_search_t *search)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++)
        cc_framed_socket_close(&search->dials[i].sock);
    free(search->dials);
    search->dials = NULL;
}

/*
 * The root enforces the deadline, because it knows which ranks are missing. A rank that has joined
 * waits this much longer, so that it gets the root's error.
 */
#define ROOT_DEADLINE_MARGIN CC_SECOND

void cc_rendezvous_init(cc_rendezvous_t *rendezvous, cc_group_t *group)
{
    *rendezvous = (cc_rendezvous_t){.group = group, .host_probe = -1, .listeners = {-1, -1}};
    rendezvous->hello =
        (cc_hello_t){.version = CC_PROTOCOL_VERSION, .rank = group->rank, .size = group->size};
    rendezvous->search =
        (cc_root_search_t){.root_address = &rendezvous->root_address, .hello = &rendezvous->hello};
}

static void *run_root(void *root)
{
    cc_root_run(root);
    return NULL;
}

/* Runs the root in a new thread of rank 0. It takes over `listener` whatever the result. */
static ccomm_status_t rendezvous_start_root(cc_rendezvous_t *rendezvous, int listener)
{
    cc_root_t *root;
    ccomm_status_t status =
        cc_root_create(listener, &rendezvous->root_address, rendezvous->hello.attempt,
                       rendezvous->group->logger, &root);
    if (status != CCOMM_OK)
        return status;
    status = cc_root_connect(root, &rendezvous->hello, &rendezvous->session, &rendezvous->sock);
    if (status == CCOMM_OK)
        status = cc_thread_start("ccomm-root", run_root, root, &rendezvous->root_thread);
    if (status != CCOMM_OK) {
        cc_root_destroy(root);
        return status;
    }
    rendezvous->root = root;
    return CCOMM_OK;
}

ccomm_status_t cc_rendezvous_begin(cc_rendezvous_t *rendezvous, const cc_poller_t *poller)
{
    const cc_group_t *group = rendezvous->group;
    rendezvous->search.started_at = cc_now();
    rendezvous->deadline = cc_deadline_after(group->timeout);
    if (rendezvous->alone || rendezvous->root_address.single_use)
        return CCOMM_OK;
    ccomm_status_t status = turn_request(&rendezvous->turn, &rendezvous->root_address, group->rank,
                                         group->size, poller);
    /* If this turn ends before it is used, the count of attempts must stay as it is. */
    turn_has_come(&rendezvous->turn, &rendezvous->next_attempt);
    return status;
}

static ccomm_status_t form_alone(cc_group_t *group)
{
    const char *interface = group->settings->socket_interface;
    group->members[0].address = cc_address_loopback();
    ccomm_status_t status = cc_random(group->token, sizeof group->token);
    if (status == CCOMM_OK && interface[0])
        status = cc_interface_choose(interface, NULL, &group->members[0].address);
    return status;
}

static ccomm_status_t take_turn(cc_rendezvous_t *rendezvous)
{
    if (!turn_has_come(&rendezvous->turn, &rendezvous->hello.attempt))
        return CCOMM_OK;
    rendezvous->stage = CC_RENDEZVOUS_DIALLING;
    rendezvous->next_attempt = rendezvous->hello.attempt + 1;
    if (rendezvous->group->rank != 0 && !rendezvous->root_address.single_use)
        return CCOMM_OK;

    cc_root_search_t *search = &rendezvous->search;
    ccomm_status_t status = cc_rendezvous_address_resolve(
        &rendezvous->root_address, search->addresses, &search->address_count);
    if (status != CCOMM_OK || rendezvous->root_address.single_use)
        return status;
    int listener;
    status = cc_rendezvous_address_listen(&rendezvous->root_address,
                                          rendezvous->group->settings->socket_interface,
                                          search->addresses, search->address_count, &listener);
    return status == CCOMM_OK ? rendezvous_start_root(rendezvous, listener) : status;
}

static ccomm_status_t open_listeners(cc_rendezvous_t *rendezvous, const cc_address_t *root,
                                     cc_group_member_t *self)
{
    ccomm_status_t status = cc_choose_listen_interface(
        &rendezvous->root_address, rendezvous->group->settings->socket_interface, root,
        &self->address);
    if (status == CCOMM_OK)
        status = cc_group_listen(self, rendezvous->listeners);
    return status == CCOMM_OK ? cc_host_probe_open(self->local_name, &rendezvous->host_probe)
                              : status;
}

static ccomm_status_t send_with_mac(cc_rendezvous_t *rendezvous, cc_frame_type_t type,
                                    cc_writer_t *body)
{
    cc_mac_append(body, type, rendezvous->session.key);
    return cc_framed_socket_queue(rendezvous->sock, type, body);
}

/*
 * Opens this rank's listeners, and sends its JOIN. The handshake has succeeded, and `root` is the
 * address that was dialled.
 */
static ccomm_status_t join(cc_rendezvous_t *rendezvous, cc_address_t root)
{
    cc_group_t *group = rendezvous->group;
    rendezvous->stage = CC_RENDEZVOUS_JOINED;
    rendezvous->sock->body_limit += (size_t)group->size * CC_GROUP_MEMBER_BYTES;
    rendezvous->may_move = !group->settings->socket_interface[0] && cc_address_is_own(&root);
    memcpy(group->token, rendezvous->session.token, sizeof group->token);
    root_search_end(&rendezvous->search);

    cc_group_member_t *self = &group->members[group->rank];
    ccomm_status_t status = open_listeners(rendezvous, &root, self);
    if (status != CCOMM_OK)
        return status;

    uint64_t now = cc_now();
    cc_join_t request = {
        .process = cc_process_id(),
        .timeout = group->timeout,
        .time_left = rendezvous->deadline > now ? rendezvous->deadline - now : 0,
        .ranks_per_node = group->ranks_per_node,
        .member = *self,
    };
    if (rendezvous->deadline < CCOMM_NEVER - ROOT_DEADLINE_MARGIN)
        rendezvous->deadline += ROOT_DEADLINE_MARGIN;
    else
        request.time_left = CCOMM_NEVER;
    cc_writer_t body = {0};
    cc_join_write(&body, &request);
    return send_with_mac(rendezvous, CC_FRAME_JOIN, &body);
}

static ccomm_status_t find_root(cc_rendezvous_t *rendezvous)
{
    cc_root_search_t *search = &rendezvous->search;
    if (rendezvous->root)
        return join(rendezvous, search->addresses[0]);
    cc_address_t root;
    ccomm_status_t status =
        root_search_step(search, &rendezvous->sock, &rendezvous->session, &root);
    /* The root's rendezvous goes on, so this rank's next try belongs to the same attempt. */
    if (search->was_refused)
        rendezvous->next_attempt = rendezvous->hello.attempt;
    if (status == CCOMM_OK)
        return join(rendezvous, root);
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

/*
 * A rank on the root's host reached the root without the network, so it could only guess which of
 * its interfaces the other hosts can reach. Now that they have joined, it moves its listener to the
 * address that they used.
 */
static ccomm_status_t move_listener(cc_rendezvous_t *rendezvous, const cc_address_t *reached)
{
    cc_address_t *address = &rendezvous->group->members[rendezvous->group->rank].address;
    if (!rendezvous->may_move || !cc_address_is_routable(reached) ||
        cc_address_same_host(address, reached) || !cc_address_is_own(reached))
        return CCOMM_OK;
    cc_socket_close(&rendezvous->listeners[CC_LISTENER_TCP]);
    *address = *reached;
    return cc_socket_listen(address, &rendezvous->listeners[CC_LISTENER_TCP]);
}

static ccomm_status_t locate(cc_rendezvous_t *rendezvous, const cc_address_t *reached)
{
    const cc_group_t *group = rendezvous->group;
    int lowest;
    ccomm_status_t status = move_listener(rendezvous, reached);
    if (status == CCOMM_OK)
        status = cc_lowest_rank_on_host(group->members, group->rank, &lowest);
    if (status != CCOMM_OK)
        return status;
    const cc_address_t *address = &group->members[group->rank].address;
    cc_log(group->logger, CCOMM_LOG_DEBUG, "rank %d joins at %s, and awaits peers at %s",
           group->rank, cc_rendezvous_address_text(&rendezvous->root_address).text,
           cc_address_text(address).text);
    rendezvous->stage = CC_RENDEZVOUS_LOCATED;
    cc_writer_t body = {0};
    cc_write_u32(&body, (uint32_t)lowest);
    cc_write_address(&body, address);
    status = send_with_mac(rendezvous, CC_FRAME_LOCATED, &body);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static ccomm_status_t handle_root_frame(cc_rendezvous_t *rendezvous, const cc_frame_t *frame)
{
    cc_group_t *group = rendezvous->group;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (!cc_mac_verify(&body, frame->header.type, group->token))
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "a message from the meeting at %s was altered on its way: find what "
                       "forwards that address, or give every rank another",
                       cc_rendezvous_address_text(&rendezvous->root_address).text);
    cc_address_t reached;
    if (rendezvous->stage == CC_RENDEZVOUS_JOINED && frame->header.type == CC_FRAME_RANK_TABLE &&
        cc_rank_table_parse(body, group->size, &reached, group->members))
        return locate(rendezvous, &reached);
    if (rendezvous->stage == CC_RENDEZVOUS_LOCATED && frame->header.type == CC_FRAME_NODES &&
        cc_nodes_parse(body, group->size, group->members)) {
        rendezvous->next_attempt = 0;
        cc_framed_socket_reset(&rendezvous->sock);
        return CCOMM_OK;
    }
    cc_refusal_t refusal;
    if (frame->header.type == CC_FRAME_REFUSAL && cc_refusal_parse(body, &refusal)) {
        rendezvous->next_attempt = refusal.next_attempt;
        return cc_failure_raise(&refusal.failure);
    }
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "the meeting at %s sent a malformed message: load the same libccomm everywhere",
                   cc_rendezvous_address_text(&rendezvous->root_address).text);
}

static ccomm_status_t receive_from_root(cc_rendezvous_t *rendezvous)
{
    cc_frame_t *frame;
    cc_framed_socket_flush(rendezvous->sock);
    ccomm_status_t status = cc_framed_socket_receive(rendezvous->sock, &frame);
    if (status == CCOMM_ERR_PEER_LOST)
        return cc_fail(status, "%s died while the ranks were meeting at %s (%s)",
                       cc_root_name(&rendezvous->root_address),
                       cc_rendezvous_address_text(&rendezvous->root_address).text,
                       ccomm_last_error());
    if (status != CCOMM_OK)
        return status;
    status = handle_root_frame(rendezvous, frame);
    cc_frame_free(frame);
    return status;
}

static ccomm_status_t fail_at_deadline(const cc_rendezvous_t *rendezvous)
{
    const cc_group_t *group = rendezvous->group;
    if (rendezvous->stage == CC_RENDEZVOUS_QUEUED)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "rank %d waited %s for its earlier meeting at %s to end: start "
                       "communicators in one order on all ranks, and give each rank its own number",
                       group->rank, cc_duration_text(group->timeout).text,
                       cc_rendezvous_address_text(&rendezvous->root_address).text);
    if (rendezvous->stage == CC_RENDEZVOUS_DIALLING &&
        rendezvous->search.refusal.status != CCOMM_OK)
        return cc_fail(CCOMM_ERR_TIMEOUT, "no other listener answered within %s, and %s",
                       cc_duration_text(group->timeout).text, rendezvous->search.refusal.message);
    bool explained =
        rendezvous->stage == CC_RENDEZVOUS_DIALLING && rendezvous->search.dial_error[0];
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank %d waited %s for %s at %s (%s): check that it runs, can be reached and "
                   "has the same CCOMM_TOKEN, or raise CCOMM_SETUP_TIMEOUT",
                   group->rank, cc_duration_text(group->timeout).text,
                   cc_root_name(&rendezvous->root_address),
                   cc_rendezvous_address_text(&rendezvous->root_address).text,
                   explained ? rendezvous->search.dial_error : "no answer");
}

ccomm_status_t cc_rendezvous_step(cc_rendezvous_t *rendezvous)
{
    if (rendezvous->alone)
        return form_alone(rendezvous->group);
    ccomm_status_t status = CCOMM_OK;
    if (rendezvous->stage == CC_RENDEZVOUS_QUEUED)
        status = take_turn(rendezvous);
    if (status == CCOMM_OK && rendezvous->stage == CC_RENDEZVOUS_DIALLING)
        status = find_root(rendezvous);
    if (status == CCOMM_OK)
        status = rendezvous->sock ? receive_from_root(rendezvous) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && cc_now() >= rendezvous->deadline)
        return fail_at_deadline(rendezvous);
    return status;
}

void cc_rendezvous_watch(cc_rendezvous_t *rendezvous, cc_poller_t *poller)
{
    cc_poller_until(poller, rendezvous->deadline);
    if (rendezvous->sock)
        cc_framed_socket_watch(rendezvous->sock, poller);
    if (rendezvous->stage == CC_RENDEZVOUS_DIALLING)
        root_search_watch(&rendezvous->search, poller);
}

void cc_rendezvous_end(cc_rendezvous_t *rendezvous)
{
    if (rendezvous->root) {
        cc_root_cancel(rendezvous->root,
                       "rank 0 gave up while the ranks were meeting: see its error");
        pthread_join(rendezvous->root_thread, NULL);
        cc_root_destroy(rendezvous->root);
        rendezvous->root = NULL;
    }
    root_search_end(&rendezvous->search);
    cc_framed_socket_close(&rendezvous->sock);
    cc_socket_close(&rendezvous->host_probe);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_socket_close(&rendezvous->listeners[i]);
    turn_end(&rendezvous->turn, rendezvous->next_attempt);
}

/* Reading the config, the settings and the launcher's variables. */

static int count_root_sources(const ccomm_comm_config_t *config)
{
    return (config->id != NULL) + (config->address != NULL) + (config->all_gather != NULL);
}

static ccomm_status_t ask_launcher(const ccomm_comm_config_t *config, cc_group_t *group)
{
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    ccomm_status_t status = ccomm_launcher_info(&launcher);
    if (status != CCOMM_OK)
        return status;
    if (!launcher.name && (count_root_sources(config) > 0 || config->rank != 0))
        return cc_fail(CCOMM_ERR_INVALID,
                       "the config's size is 0, and no launcher started this process: give rank "
                       "and size, or use torchrun, mpirun or srun");
    group->rank = launcher.rank;
    group->size = launcher.size;
    return CCOMM_OK;
}

static ccomm_status_t check_config(const ccomm_comm_config_t *config)
{
    if (count_root_sources(config) > 1)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the config has more than one of id, address and all_gather: give one");
    if (config->size < 0 || config->size > CCOMM_MAX_RANKS)
        return cc_fail(config->size < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "the config's size is %d: give 1 to %d, or 0 to ask the launcher",
                       config->size, CCOMM_MAX_RANKS);
    if (config->size > 0 && (config->rank < 0 || config->rank >= config->size))
        return cc_fail(CCOMM_ERR_RANGE, "the config's rank is %d: with size %d, give 0 to %d",
                       config->rank, config->size, config->size - 1);
    if (config->ranks_per_node < 0)
        return cc_fail(CCOMM_ERR_INVALID, "the config's ranks_per_node is %d: give 0 or more",
                       config->ranks_per_node);
    return CCOMM_OK;
}

ccomm_status_t cc_group_configure(const cc_bootstrap_params_t *params, cc_group_t *group)
{
    const ccomm_comm_config_t *config = params->config;
    *group = (cc_group_t){
        .rank = config->rank,
        .size = config->size,
        .ranks_per_node = config->ranks_per_node,
        .timeout = config->setup_timeout_ns,
        .settings = params->settings,
        .logger = params->logger,
    };
    ccomm_status_t status = check_config(config);
    if (status == CCOMM_OK && config->size == 0)
        status = ask_launcher(config, group);
    return status;
}

static ccomm_status_t host_root(cc_rendezvous_t *rendezvous, ccomm_id_t *id)
{
    int listener;
    ccomm_status_t status = cc_rendezvous_address_open(
        rendezvous->group->settings->socket_interface, &rendezvous->root_address, &listener);
    if (status == CCOMM_OK)
        status = rendezvous_start_root(rendezvous, listener);
    return status == CCOMM_OK ? cc_id_encode(&rendezvous->root_address, id) : status;
}

/*
 * Spreads rank 0's address through the user's all-gather. Rank 0 takes part even if it has failed,
 * or the other ranks would hang in the user's code.
 */
static ccomm_status_t gather_root_address(const ccomm_comm_config_t *config,
                                          cc_rendezvous_t *rendezvous)
{
    const cc_group_t *group = rendezvous->group;
    ccomm_id_t *ids = calloc((size_t)group->size, sizeof *ids);
    if (!ids)
        return cc_fail_no_memory("the all_gather's result");

    ccomm_id_t id = {0};
    cc_failure_t failure = {0};
    if (group->rank == 0)
        cc_failure_keep(&failure, host_root(rendezvous, &id));
    int result = config->all_gather(config->all_gather_data, &id, ids, sizeof id);
    if (result != 0)
        cc_failure_keep(&failure,
                        cc_fail(CCOMM_ERR_SYSTEM, "the config's all_gather returned %d on rank %d",
                                result, group->rank));
    else if (group->rank != 0 && cc_id_parse(&ids[0], &rendezvous->root_address) != CCOMM_OK)
        cc_failure_keep(&failure,
                        cc_fail(CCOMM_ERR_PEER_LOST,
                                "the config's all_gather brought no address from rank 0: see rank "
                                "0's error, and check that the result is in rank order"));
    free(ids);
    return cc_failure_raise(&failure);
}

static ccomm_status_t find_fixed_address(const ccomm_comm_config_t *config,
                                         const cc_settings_t *settings,
                                         cc_rendezvous_address_t *root_address)
{
    bool has_address = config->address || settings->address[0];
    cc_rendezvous_address_set_secret(root_address, settings->token);
    /*
     * Every version starts the key in this way, so that two versions can report that they differ.
     */
    cc_rendezvous_address_mix_key(root_address, "");
    /*
     * Ranks that give their own rank, size and address may come from several launches, so the
     * launcher's job is then left out of the key.
     */
    if (!has_address || config->size == 0)
        cc_launcher_mix_job(root_address);
    if (!has_address)
        return cc_launcher_find_root(root_address);
    root_address->port_count = 1;
    if (config->address)
        return cc_address_split("the config's address", config->address, root_address->host,
                                &root_address->first_port);
    return cc_address_split("CCOMM_ADDRESS", settings->address, root_address->host,
                            &root_address->first_port);
}

/* Reports a mistaken CCOMM_SOCKET_INTERFACE at once, and not after a wait for rank 0. */
static ccomm_status_t check_interface(const cc_settings_t *settings)
{
    cc_address_t address;
    return settings->socket_interface[0]
               ? cc_interface_choose(settings->socket_interface, NULL, &address)
               : CCOMM_OK;
}

ccomm_status_t cc_rendezvous_configure(const ccomm_comm_config_t *config,
                                       cc_rendezvous_t *rendezvous)
{
    const cc_settings_t *settings = rendezvous->group->settings;
    ccomm_status_t status = CCOMM_OK;
    rendezvous->alone = rendezvous->group->size == 1 && !config->id && !config->all_gather;
    if (config->all_gather)
        status = gather_root_address(config, rendezvous);
    else if (config->id)
        status = cc_id_parse(config->id, &rendezvous->root_address);
    else if (!rendezvous->alone || config->address || settings->address[0])
        status = find_fixed_address(config, settings, &rendezvous->root_address);
    return status == CCOMM_OK ? check_interface(settings) : status;
}
