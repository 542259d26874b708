#include "bootstrap/meeting.h"

#include <string.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"
#include "base/thread.h"
#include "bootstrap/locality.h"

/* The root keeps the deadline, because it knows who is missing. A rank waits this much longer. */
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

ccomm_status_t cc_rendezvous_start_root(cc_rendezvous_t *rendezvous, int listener)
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
    ccomm_status_t status = cc_turn_request(&rendezvous->turn, &rendezvous->root_address,
                                            group->rank, group->size, poller);
    /* Ending this turn before it has been used must leave the count of attempts as it is. */
    cc_turn_has_come(&rendezvous->turn, &rendezvous->next_attempt);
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
    if (!cc_turn_has_come(&rendezvous->turn, &rendezvous->hello.attempt))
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
    return status == CCOMM_OK ? cc_rendezvous_start_root(rendezvous, listener) : status;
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

/* The meeting has its line and its session. `root` is the address that was dialled. */
static ccomm_status_t join(cc_rendezvous_t *rendezvous, cc_address_t root)
{
    cc_group_t *group = rendezvous->group;
    rendezvous->stage = CC_RENDEZVOUS_JOINED;
    rendezvous->sock->body_limit += (size_t)group->size * CC_GROUP_MEMBER_BYTES;
    rendezvous->may_move = !group->settings->socket_interface[0] && cc_address_is_own(&root);
    memcpy(group->token, rendezvous->session.token, sizeof group->token);
    cc_root_search_end(&rendezvous->search);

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
        cc_root_search_step(search, &rendezvous->sock, &rendezvous->session, &root);
    /* The root's meeting goes on, so this rank's next try belongs to the same attempt. */
    if (search->was_refused)
        rendezvous->next_attempt = rendezvous->hello.attempt;
    if (status == CCOMM_OK)
        return join(rendezvous, root);
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

/*
 * A rank on the root's host reached the root without the network, so it could only guess which
 * interface the other hosts reach. Now that they have come, it moves to the one that they used.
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
        cc_root_search_watch(&rendezvous->search, poller);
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
    cc_root_search_end(&rendezvous->search);
    cc_framed_socket_close(&rendezvous->sock);
    cc_socket_close(&rendezvous->host_probe);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_socket_close(&rendezvous->listeners[i]);
    cc_turn_end(&rendezvous->turn, rendezvous->next_attempt);
}
