#include "bootstrap/meeting.h"

#include <string.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"
#include "base/thread.h"
#include "bootstrap/locality.h"

/* The root keeps the deadline, because it knows who is missing. A rank waits this much longer. */
#define ROOT_ALLOWANCE CC_SECOND

void cc_meeting_init(cc_meeting_t *meeting, cc_group_t *group)
{
    *meeting = (cc_meeting_t){.group = group, .beacon = -1, .listeners = {-1, -1}};
    meeting->hello =
        (cc_hello_t){.version = CC_PROTOCOL_VERSION, .rank = group->rank, .size = group->size};
    meeting->search = (cc_search_t){.place = &meeting->place, .hello = &meeting->hello};
}

static void *run_root(void *root)
{
    cc_root_run(root);
    return NULL;
}

ccomm_status_t cc_meeting_host(cc_meeting_t *meeting, int listener)
{
    cc_root_t *root;
    ccomm_status_t status = cc_root_create(listener, &meeting->place, meeting->hello.attempt,
                                           meeting->group->logger, &root);
    if (status != CCOMM_OK)
        return status;
    status = cc_root_connect(root, &meeting->hello, &meeting->session, &meeting->line);
    if (status == CCOMM_OK)
        status = cc_thread_start("ccomm-root", run_root, root, &meeting->root_thread);
    if (status != CCOMM_OK) {
        cc_root_destroy(root);
        return status;
    }
    meeting->root = root;
    return CCOMM_OK;
}

ccomm_status_t cc_meeting_begin(cc_meeting_t *meeting, const cc_poller_t *poller)
{
    const cc_group_t *group = meeting->group;
    meeting->search.started_at = cc_now();
    meeting->deadline = cc_deadline_after(group->timeout);
    if (meeting->alone || meeting->place.one_off)
        return CCOMM_OK;
    ccomm_status_t status =
        cc_turn_request(&meeting->turn, &meeting->place, group->rank, group->size, poller);
    /* Ending this turn before it has been used must leave the count of attempts as it is. */
    cc_turn_has_come(&meeting->turn, &meeting->next_attempt);
    return status;
}

static ccomm_status_t meet_alone(cc_group_t *group)
{
    const char *interface = group->settings->socket_interface;
    group->members[0].address = cc_address_loopback();
    ccomm_status_t status = cc_random(group->token, sizeof group->token);
    if (status == CCOMM_OK && interface[0])
        status = cc_interface_choose(interface, NULL, &group->members[0].address);
    return status;
}

static ccomm_status_t take_turn(cc_meeting_t *meeting)
{
    if (!cc_turn_has_come(&meeting->turn, &meeting->hello.attempt))
        return CCOMM_OK;
    meeting->stage = CC_MEETING_DIALLING;
    meeting->next_attempt = meeting->hello.attempt + 1;
    if (meeting->group->rank != 0 && !meeting->place.one_off)
        return CCOMM_OK;

    cc_search_t *search = &meeting->search;
    ccomm_status_t status =
        cc_place_resolve(&meeting->place, search->addresses, &search->address_count);
    if (status != CCOMM_OK || meeting->place.one_off)
        return status;
    int listener;
    status = cc_place_listen(&meeting->place, meeting->group->settings->socket_interface,
                             search->addresses, search->address_count, &listener);
    return status == CCOMM_OK ? cc_meeting_host(meeting, listener) : status;
}

static ccomm_status_t open_listeners(cc_meeting_t *meeting, const cc_address_t *root,
                                     cc_peer_info_t *self)
{
    ccomm_status_t status = cc_place_choose_interface(
        &meeting->place, meeting->group->settings->socket_interface, root, &self->address);
    if (status == CCOMM_OK)
        status = cc_group_listen(self, meeting->listeners);
    return status == CCOMM_OK ? cc_beacon_open(self->local_name, &meeting->beacon) : status;
}

static ccomm_status_t send_sealed(cc_meeting_t *meeting, cc_frame_type_t type, cc_writer_t *body)
{
    cc_seal(body, type, meeting->session.key);
    return cc_line_queue(meeting->line, type, body);
}

/* The meeting has its line and its session. `root` is the address that was dialled. */
static ccomm_status_t join(cc_meeting_t *meeting, cc_address_t root)
{
    cc_group_t *group = meeting->group;
    meeting->stage = CC_MEETING_JOINED;
    meeting->line->body_limit += (size_t)group->size * CC_PEER_INFO_BYTES;
    meeting->may_move = !group->settings->socket_interface[0] && cc_address_is_own(&root);
    memcpy(group->token, meeting->session.token, sizeof group->token);
    cc_search_end(&meeting->search);

    cc_peer_info_t *self = &group->members[group->rank];
    ccomm_status_t status = open_listeners(meeting, &root, self);
    if (status != CCOMM_OK)
        return status;

    uint64_t now = cc_now();
    cc_join_t request = {
        .process = cc_process_id(),
        .timeout = group->timeout,
        .time_left = meeting->deadline > now ? meeting->deadline - now : 0,
        .ranks_per_node = group->ranks_per_node,
        .member = *self,
    };
    if (meeting->deadline < CCOMM_NEVER - ROOT_ALLOWANCE)
        meeting->deadline += ROOT_ALLOWANCE;
    else
        request.time_left = CCOMM_NEVER;
    cc_writer_t body = {0};
    cc_join_write(&body, &request);
    return send_sealed(meeting, CC_FRAME_JOIN, &body);
}

static ccomm_status_t find_root(cc_meeting_t *meeting)
{
    cc_search_t *search = &meeting->search;
    if (meeting->root)
        return join(meeting, search->addresses[0]);
    cc_address_t root;
    ccomm_status_t status = cc_search_step(search, &meeting->line, &meeting->session, &root);
    /* The root's meeting goes on, so this rank's next try belongs to the same attempt. */
    if (search->kept_out)
        meeting->next_attempt = meeting->hello.attempt;
    if (status == CCOMM_OK)
        return join(meeting, root);
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

/*
 * A rank on the root's host reached the root without the network, so it could only guess which
 * interface the other hosts reach. Now that they have come, it moves to the one that they used.
 */
static ccomm_status_t move_listener(cc_meeting_t *meeting, const cc_address_t *reached)
{
    cc_address_t *address = &meeting->group->members[meeting->group->rank].address;
    if (!meeting->may_move || !cc_address_is_routable(reached) ||
        cc_address_same_host(address, reached) || !cc_address_is_own(reached))
        return CCOMM_OK;
    cc_socket_close(&meeting->listeners[CC_LISTENER_TCP]);
    *address = *reached;
    return cc_socket_listen(address, &meeting->listeners[CC_LISTENER_TCP]);
}

static ccomm_status_t locate(cc_meeting_t *meeting, const cc_address_t *reached)
{
    const cc_group_t *group = meeting->group;
    int lowest;
    ccomm_status_t status = move_listener(meeting, reached);
    if (status == CCOMM_OK)
        status = cc_lowest_neighbour(group->members, group->rank, &lowest);
    if (status != CCOMM_OK)
        return status;
    const cc_address_t *address = &group->members[group->rank].address;
    cc_log(group->logger, CCOMM_LOG_DEBUG, "rank %d joins at %s, and awaits peers at %s",
           group->rank, cc_place_text(&meeting->place).text, cc_address_text(address).text);
    meeting->stage = CC_MEETING_LOCATED;
    cc_writer_t body = {0};
    cc_write_u32(&body, (uint32_t)lowest);
    cc_write_address(&body, address);
    status = send_sealed(meeting, CC_FRAME_LOCATED, &body);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static ccomm_status_t hear_root(cc_meeting_t *meeting, const cc_frame_t *frame)
{
    cc_group_t *group = meeting->group;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (!cc_unseal(&body, frame->header.type, group->token))
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "a message from the meeting at %s was altered on its way: find what "
                       "forwards that address, or give every rank another",
                       cc_place_text(&meeting->place).text);
    cc_address_t reached;
    if (meeting->stage == CC_MEETING_JOINED && frame->header.type == CC_FRAME_ROSTER &&
        cc_roster_parse(body, group->size, &reached, group->members))
        return locate(meeting, &reached);
    if (meeting->stage == CC_MEETING_LOCATED && frame->header.type == CC_FRAME_NODES &&
        cc_nodes_parse(body, group->size, group->members)) {
        meeting->next_attempt = 0;
        cc_line_reset(&meeting->line);
        return CCOMM_OK;
    }
    cc_refusal_t refusal;
    if (frame->header.type == CC_FRAME_REFUSAL && cc_refusal_parse(body, &refusal)) {
        meeting->next_attempt = refusal.next_attempt;
        return cc_failure_raise(&refusal.failure);
    }
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "the meeting at %s sent a malformed message: load the same libccomm everywhere",
                   cc_place_text(&meeting->place).text);
}

static ccomm_status_t follow_root(cc_meeting_t *meeting)
{
    cc_frame_t *frame;
    cc_line_flush(meeting->line);
    ccomm_status_t status = cc_line_receive(meeting->line, &frame);
    if (status == CCOMM_ERR_PEER_LOST)
        return cc_fail(status, "%s died while the ranks were meeting at %s (%s)",
                       cc_place_root_name(&meeting->place), cc_place_text(&meeting->place).text,
                       ccomm_last_error());
    if (status != CCOMM_OK)
        return status;
    status = hear_root(meeting, frame);
    cc_frame_free(frame);
    return status;
}

static ccomm_status_t fail_at_deadline(const cc_meeting_t *meeting)
{
    const cc_group_t *group = meeting->group;
    if (meeting->stage == CC_MEETING_QUEUED)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "rank %d waited %s for its earlier meeting at %s to end: start "
                       "communicators in one order on all ranks, and give each rank its own number",
                       group->rank, cc_duration_text(group->timeout).text,
                       cc_place_text(&meeting->place).text);
    if (meeting->stage == CC_MEETING_DIALLING && meeting->search.refusal.status != CCOMM_OK)
        return cc_fail(CCOMM_ERR_TIMEOUT, "no other listener answered within %s, and %s",
                       cc_duration_text(group->timeout).text, meeting->search.refusal.message);
    bool explained = meeting->stage == CC_MEETING_DIALLING && meeting->search.obstacle[0];
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank %d waited %s for %s at %s (%s): check that it runs, can be reached and "
                   "has the same CCOMM_TOKEN, or raise CCOMM_SETUP_TIMEOUT",
                   group->rank, cc_duration_text(group->timeout).text,
                   cc_place_root_name(&meeting->place), cc_place_text(&meeting->place).text,
                   explained ? meeting->search.obstacle : "no answer");
}

ccomm_status_t cc_meeting_step(cc_meeting_t *meeting)
{
    if (meeting->alone)
        return meet_alone(meeting->group);
    ccomm_status_t status = CCOMM_OK;
    if (meeting->stage == CC_MEETING_QUEUED)
        status = take_turn(meeting);
    if (status == CCOMM_OK && meeting->stage == CC_MEETING_DIALLING)
        status = find_root(meeting);
    if (status == CCOMM_OK)
        status = meeting->line ? follow_root(meeting) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && cc_now() >= meeting->deadline)
        return fail_at_deadline(meeting);
    return status;
}

void cc_meeting_watch(cc_meeting_t *meeting, cc_poller_t *poller)
{
    cc_poller_until(poller, meeting->deadline);
    if (meeting->line)
        cc_line_watch(meeting->line, poller);
    if (meeting->stage == CC_MEETING_DIALLING)
        cc_search_watch(&meeting->search, poller);
}

void cc_meeting_end(cc_meeting_t *meeting)
{
    if (meeting->root) {
        cc_root_cancel(meeting->root, "rank 0 gave up while the ranks were meeting: see its error");
        pthread_join(meeting->root_thread, NULL);
        cc_root_destroy(meeting->root);
        meeting->root = NULL;
    }
    cc_search_end(&meeting->search);
    cc_line_close(&meeting->line);
    cc_socket_close(&meeting->beacon);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_socket_close(&meeting->listeners[i]);
    cc_turn_end(&meeting->turn, meeting->next_attempt);
}
