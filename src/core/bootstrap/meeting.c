#include "core/bootstrap/meeting.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/interface.h"
#include "base/random.h"
#include "base/socket.h"
#include "base/thread.h"
#include "core/bootstrap/locality.h"

/* The root keeps the deadline, because it knows who is missing. This is for its word to arrive. */
#define ROOT_ALLOWANCE CC_SECOND

#define LONGEST_REDIAL_PAUSE (200 * CC_MILLISECOND)

void cc_meeting_init(cc_meeting_t *meeting, cc_group_t *group)
{
    *meeting = (cc_meeting_t){.group = group, .beacon = -1, .listeners = {-1, -1}};
    meeting->hello =
        (cc_hello_t){.version = CC_PROTOCOL_VERSION, .rank = group->rank, .size = group->size};
}

static void *run_root(void *root)
{
    cc_root_run(root);
    return NULL;
}

ccomm_status_t cc_meeting_host(cc_meeting_t *meeting, int listener)
{
    cc_root_t *root;
    ccomm_status_t status =
        cc_root_create(listener, meeting->place.key, meeting->hello.attempt, &root);
    if (status != CCOMM_OK)
        return status;
    status = cc_root_connect(root, &meeting->hello, &meeting->dials[0]);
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
    meeting->started_at = cc_now();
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

    ccomm_status_t status =
        cc_place_resolve(&meeting->place, meeting->addresses, &meeting->address_count);
    if (status != CCOMM_OK || meeting->place.one_off)
        return status;
    int listener;
    status = cc_place_listen(&meeting->place, meeting->group->settings->socket_interface,
                             meeting->addresses, meeting->address_count, &listener);
    return status == CCOMM_OK ? cc_meeting_host(meeting, listener) : status;
}

static size_t dial_count(const cc_meeting_t *meeting)
{
    return meeting->address_count * (size_t)meeting->place.port_count;
}

static cc_address_t dial_address(const cc_meeting_t *meeting, size_t dial)
{
    const cc_address_t *address = &meeting->addresses[dial % meeting->address_count];
    return cc_address_with_port(
        address, (uint16_t)(cc_address_port(address) + dial / meeting->address_count));
}

/* Rank 0 may be yet to listen, but a one-off root that does not answer never will. */
static ccomm_status_t note_obstacle(cc_meeting_t *meeting)
{
    snprintf(meeting->obstacle, sizeof meeting->obstacle, "%s", ccomm_last_error());
    if (!meeting->place.one_off && !meeting->root)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_PEER_LOST,
                   "rank %d found no meeting at %s (%s). An id serves one communicator, until its "
                   "meeting ends or times out, and its creator must be alive and reachable: make "
                   "a new one, and check CCOMM_SOCKET_INTERFACE",
                   meeting->group->rank, cc_place_text(&meeting->place).text, meeting->obstacle);
}

/* Dials every port at once, so that a foreign listener that stays silent holds nothing up. */
static ccomm_status_t redial(cc_meeting_t *meeting)
{
    /* The wait grows with the time waited, so it is never a large part of it. */
    uint64_t pause = CC_MILLISECOND / 2 + (cc_now() - meeting->started_at) / 8;
    meeting->redial_at =
        cc_deadline_after(pause < LONGEST_REDIAL_PAUSE ? pause : LONGEST_REDIAL_PAUSE);
    /* A scheduler may publish rank 0's name only after the others have started. */
    if (meeting->address_count == 0 &&
        cc_place_resolve(&meeting->place, meeting->addresses, &meeting->address_count) != CCOMM_OK)
        return note_obstacle(meeting);

    ccomm_status_t status = CCOMM_OK;
    if (meeting->hello.nonce == 0)
        status = cc_random(&meeting->hello.nonce, sizeof meeting->hello.nonce);
    for (size_t i = 0; i < dial_count(meeting) && status == CCOMM_OK; i++) {
        if (meeting->dials[i])
            continue;
        cc_address_t address = dial_address(meeting, i);
        status = cc_line_dial(&address, meeting->place.key, &meeting->hello, &meeting->dials[i]);
        if (status == CCOMM_PENDING)
            status = CCOMM_OK;
        /* With several addresses, this host may lack the family of one. */
        else if (status == CCOMM_ERR_PEER_LOST ||
                 (status == CCOMM_ERR_SYSTEM && meeting->address_count > 1))
            status = note_obstacle(meeting);
    }
    return status;
}

static ccomm_status_t open_listeners(cc_meeting_t *meeting, const cc_address_t *root,
                                     cc_member_t *self)
{
    ccomm_status_t status = cc_place_choose_interface(
        &meeting->place, meeting->group->settings->socket_interface, root, &self->address);
    if (status == CCOMM_OK)
        status = cc_group_listen(self, meeting->listeners);
    return status == CCOMM_OK ? cc_beacon_open(self->local_name, &meeting->beacon) : status;
}

static void close_dials(cc_meeting_t *meeting)
{
    for (size_t i = 0; i < CC_MAX_DIALS; i++)
        cc_line_close(&meeting->dials[i]);
}

static ccomm_status_t join(cc_meeting_t *meeting, size_t dial, uint64_t challenge)
{
    cc_group_t *group = meeting->group;
    meeting->stage = CC_MEETING_JOINED;
    meeting->line = meeting->dials[dial];
    meeting->line->body_limit += (size_t)group->size * CC_MEMBER_BYTES;
    meeting->dials[dial] = NULL;
    close_dials(meeting);

    cc_member_t *self = &group->members[group->rank];
    cc_address_t root = dial_address(meeting, dial);
    ccomm_status_t status = open_listeners(meeting, &root, self);
    if (status != CCOMM_OK)
        return status;
    cc_log(group->logger, CCOMM_LOG_DEBUG, "rank %d joins at %s, and awaits peers at %s",
           group->rank, cc_place_text(&meeting->place).text, cc_address_text(&self->address).text);

    uint64_t now = cc_now();
    cc_join_t request = {
        .proof = cc_proof(meeting->place.key, CC_FRAME_JOIN, challenge),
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
    return cc_line_queue(meeting->line, CC_FRAME_JOIN, &body);
}

/* Returns CCOMM_OK if the frame is no refusal. */
static ccomm_status_t heed_refusal(cc_meeting_t *meeting, const cc_frame_t *frame)
{
    cc_refusal_t refusal;
    if (frame->header.type != CC_FRAME_REFUSAL ||
        !cc_refusal_parse(cc_reader_of(&frame->body), &refusal))
        return CCOMM_OK;
    meeting->next_attempt = refusal.next_attempt;
    return cc_failure_raise(&refusal.failure);
}

static ccomm_status_t hear_answer(cc_meeting_t *meeting, size_t dial, const cc_frame_t *frame)
{
    cc_reader_t body = cc_reader_of(&frame->body);
    uint64_t proof = cc_read_u64(&body);
    uint64_t challenge = cc_read_u64(&body);
    if (frame->header.type == CC_FRAME_WELCOME && !body.failed &&
        proof == cc_proof(meeting->place.key, CC_FRAME_WELCOME, meeting->hello.nonce))
        return join(meeting, dial, challenge);

    ccomm_status_t status = heed_refusal(meeting, frame);
    if (status != CCOMM_OK)
        return status;
    cc_line_close(&meeting->dials[dial]);
    cc_describe("another program or job answered");
    return note_obstacle(meeting);
}

static ccomm_status_t serve_dial(cc_meeting_t *meeting, size_t dial)
{
    cc_frame_t *frame;
    cc_line_flush(meeting->dials[dial]);
    ccomm_status_t status = cc_line_receive(meeting->dials[dial], &frame);
    if (status == CCOMM_OK) {
        status = hear_answer(meeting, dial, frame);
        cc_frame_free(frame);
    } else if (status == CCOMM_PENDING) {
        status = CCOMM_OK;
    } else if (status != CCOMM_ERR_NO_MEMORY) {
        cc_line_close(&meeting->dials[dial]);
        status = note_obstacle(meeting);
    }
    return status;
}

static ccomm_status_t find_root(cc_meeting_t *meeting)
{
    ccomm_status_t status = CCOMM_OK;
    if (!meeting->root && cc_now() >= meeting->redial_at)
        status = redial(meeting);
    for (size_t i = 0; i < dial_count(meeting) && status == CCOMM_OK; i++)
        if (meeting->dials[i])
            status = serve_dial(meeting, i);
    return status;
}

static ccomm_status_t locate(cc_meeting_t *meeting)
{
    int lowest;
    ccomm_status_t status =
        cc_lowest_neighbour(meeting->group->members, meeting->group->rank, &lowest);
    if (status != CCOMM_OK)
        return status;
    meeting->stage = CC_MEETING_LOCATED;
    cc_writer_t body = {0};
    cc_write_u32(&body, (uint32_t)lowest);
    status = cc_line_queue(meeting->line, CC_FRAME_LOCATED, &body);
    return status == CCOMM_OK ? CCOMM_PENDING : status;
}

static ccomm_status_t hear_root(cc_meeting_t *meeting, const cc_frame_t *frame)
{
    cc_group_t *group = meeting->group;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (meeting->stage == CC_MEETING_JOINED && frame->header.type == CC_FRAME_ROSTER &&
        cc_roster_parse(body, group->size, group->token, group->members))
        return locate(meeting);
    if (meeting->stage == CC_MEETING_LOCATED && frame->header.type == CC_FRAME_NODES &&
        cc_nodes_parse(body, group->size, group->members)) {
        meeting->next_attempt = 0;
        cc_line_reset(&meeting->line);
        return CCOMM_OK;
    }
    ccomm_status_t status = heed_refusal(meeting, frame);
    if (status != CCOMM_OK)
        return status;
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "the meeting at %s sent a malformed message: load the same libccomm everywhere",
                   cc_place_text(&meeting->place).text);
}

static const char *root_name(const cc_meeting_t *meeting)
{
    return meeting->place.one_off ? "the id's creator (rank 0, with all_gather)" : "rank 0";
}

static ccomm_status_t follow_root(cc_meeting_t *meeting)
{
    cc_frame_t *frame;
    cc_line_flush(meeting->line);
    ccomm_status_t status = cc_line_receive(meeting->line, &frame);
    if (status == CCOMM_ERR_PEER_LOST)
        return cc_fail(status, "%s died while the ranks were meeting at %s (%s)",
                       root_name(meeting), cc_place_text(&meeting->place).text, ccomm_last_error());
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
    bool explained = meeting->stage == CC_MEETING_DIALLING && meeting->obstacle[0];
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank %d waited %s for %s at %s (%s): check that it runs, can be reached and "
                   "has the same CCOMM_TOKEN, or raise CCOMM_SETUP_TIMEOUT",
                   group->rank, cc_duration_text(group->timeout).text, root_name(meeting),
                   cc_place_text(&meeting->place).text,
                   explained ? meeting->obstacle : "no answer");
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
    if (meeting->stage != CC_MEETING_DIALLING)
        return;

    size_t open = 0;
    for (size_t i = 0; i < dial_count(meeting); i++) {
        if (meeting->dials[i]) {
            cc_line_watch(meeting->dials[i], poller);
            open++;
        }
    }
    if (!meeting->root && (open == 0 || open < dial_count(meeting)))
        cc_poller_until(poller, meeting->redial_at);
}

void cc_meeting_end(cc_meeting_t *meeting)
{
    if (meeting->root) {
        cc_root_cancel(meeting->root, "rank 0 gave up while the ranks were meeting: see its error");
        pthread_join(meeting->root_thread, NULL);
        cc_root_destroy(meeting->root);
        meeting->root = NULL;
    }
    close_dials(meeting);
    cc_line_close(&meeting->line);
    cc_socket_close(&meeting->beacon);
    for (int i = 0; i < CC_LISTENER_COUNT; i++)
        cc_socket_close(&meeting->listeners[i]);
    cc_turn_end(&meeting->turn, meeting->next_attempt);
}
