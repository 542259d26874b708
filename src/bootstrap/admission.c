#include "bootstrap/admission.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"

typedef struct candidate {
    cc_list_t node;
    cc_line_t *line;
    cc_hello_t hello;
    cc_challenge_t challenge;
} candidate_t;

void cc_admission_refuse(const cc_admission_t *admission, cc_line_t *line, bool sealed)
{
    cc_refusal_t refusal = {.next_attempt = admission->attempt};
    cc_failure_keep(&refusal.failure, CCOMM_ERR_MISMATCH);
    cc_writer_t body = {0};
    cc_refusal_write(&body, &refusal);
    if (sealed)
        cc_seal(&body, CC_FRAME_REFUSAL, admission->token);
    if (cc_line_queue(line, CC_FRAME_REFUSAL, &body) == CCOMM_OK)
        cc_line_flush(line);
}

/*
 * Refuses a process for the cause in this thread's error text. It may be a stranger, so the meeting
 * goes on. It may also be a rank that the others will wait for in vain, so the user is told.
 */
static void keep_out(cc_admission_t *admission, cc_line_t *line, int rank, const char *remedy)
{
    cc_address_t peer = cc_address_of_peer(line->fd);
    cc_admission_refuse(admission, line, false);
    if (admission->first_refused[0])
        return;
    peer = cc_address_with_port(&peer, 0);
    snprintf(admission->first_refused, sizeof admission->first_refused,
             "a process on %s was refused as rank %d, because %s",
             cc_address_is_own(&peer) ? "the root's host" : cc_address_text(&peer).text, rank,
             ccomm_last_error());
    cc_log(admission->logger, CCOMM_LOG_WARN, "%s%s", admission->first_refused, remedy);
}

static void remove_candidate(cc_admission_t *admission, candidate_t *candidate)
{
    cc_line_close(&candidate->line);
    cc_list_remove(&candidate->node);
    admission->lobbies[CC_MAIN_LOBBY].unproven_count--;
    free(candidate);
}

/* Takes over the line. */
static ccomm_status_t challenge(cc_admission_t *admission, cc_line_t *line, const cc_hello_t *hello)
{
    candidate_t *candidate = malloc(sizeof *candidate);
    if (!candidate) {
        cc_line_close(&line);
        return cc_fail_no_memory("a rank that joins");
    }
    *candidate = (candidate_t){.line = line, .hello = *hello, .challenge = admission->challenge};
    cc_list_append(&admission->candidates, &candidate->node);
    admission->lobbies[CC_MAIN_LOBBY].unproven_count++;

    ccomm_status_t status =
        cc_random(&candidate->challenge.nonce, sizeof candidate->challenge.nonce);
    if (status != CCOMM_OK)
        return status;
    cc_writer_t body = {0};
    cc_challenge_write(&body, &candidate->challenge);
    return cc_line_queue(line, CC_FRAME_CHALLENGE, &body);
}

static void hear_hello(void *data, cc_line_t *line, const cc_hello_t *hello)
{
    cc_admission_t *admission = data;
    if (hello->version == CC_PROTOCOL_VERSION) {
        cc_failure_keep(&admission->failure, challenge(admission, line, hello));
        return;
    }
    cc_describe("rank %d speaks protocol version %u, and the meeting's libccomm %s speaks %d: "
                "load the same library in every rank",
                hello->rank, hello->version, ccomm_version(), CC_PROTOCOL_VERSION);
    /* Only at a one-off place does a hello show that its sender belongs to the job. */
    if (admission->place.one_off)
        admission->callbacks.on_other_version(admission->callbacks.data, hello);
    keep_out(admission, line, hello->rank, "");
    cc_line_close(&line);
}

static void hear_proof(cc_admission_t *admission, candidate_t *candidate, cc_reader_t proof)
{
    cc_session_t session;
    memcpy(session.token, admission->token, sizeof session.token);
    ccomm_status_t status =
        cc_handshake_admit(&admission->place, &candidate->hello, &candidate->challenge, proof,
                           candidate->line, &session);
    if (status == CCOMM_ERR_MISMATCH)
        keep_out(admission, candidate->line, candidate->hello.rank,
                 ". If it belongs to this job, " CC_HANDSHAKE_REMEDY);
    if (status != CCOMM_OK)
        return;
    admission->callbacks.on_proved(admission->callbacks.data, candidate->line, &candidate->hello,
                                   &session);
    candidate->line = NULL;
}

/* An id's ranks dial only once, and their hello has shown the secret, so they may take long. */
static uint64_t expiry(const cc_admission_t *admission, const candidate_t *candidate)
{
    if (admission->place.one_off)
        return CCOMM_NEVER;
    uint64_t at_main = cc_lobby_expiry(&admission->lobbies[CC_MAIN_LOBBY], candidate->line);
    uint64_t at_local = cc_lobby_expiry(&admission->lobbies[CC_LOCAL_LOBBY], candidate->line);
    return at_main < at_local ? at_main : at_local;
}

static void serve_candidate(cc_admission_t *admission, candidate_t *candidate,
                            const cc_poller_t *poller)
{
    cc_line_flush(candidate->line);
    /* A last look before it is dropped, since this process may be the one that was stopped. */
    bool expired = cc_now() >= expiry(admission, candidate);
    if (!expired && !cc_poller_ready(poller, candidate->line->slot))
        return;
    cc_frame_t *frame = NULL;
    ccomm_status_t status = cc_line_receive(candidate->line, &frame);
    if (status == CCOMM_PENDING && !expired)
        return;
    if (status == CCOMM_ERR_NO_MEMORY)
        cc_failure_keep(&admission->failure, status);
    if (status == CCOMM_OK && frame->header.type == CC_FRAME_PROOF)
        hear_proof(admission, candidate, cc_reader_of(&frame->body));
    cc_frame_free(frame);
    remove_candidate(admission, candidate);
}

static bool has_strangers(const cc_admission_t *admission)
{
    size_t count = admission->place.one_off ? 0 : admission->lobbies[CC_MAIN_LOBBY].unproven_count;
    for (int i = 0; i < CC_LOBBY_COUNT; i++)
        count += admission->lobbies[i].stranger_count;
    return count > 0;
}

ccomm_status_t cc_admission_serve(cc_admission_t *admission, const cc_poller_t *poller)
{
    /* While strangers hold descriptors, a shortage may pass when they are dropped. */
    for (int i = 0; i < CC_LOBBY_COUNT; i++) {
        ccomm_status_t status = cc_lobby_serve(&admission->lobbies[i], poller);
        if (status == CCOMM_ERR_NO_MEMORY || !has_strangers(admission))
            cc_failure_keep(&admission->failure, status);
    }
    CC_LIST_EACH (node, &admission->candidates)
        serve_candidate(admission, CC_CONTAINER(node, candidate_t, node), poller);
    return cc_failure_raise(&admission->failure);
}

void cc_admission_watch(cc_admission_t *admission, cc_poller_t *poller)
{
    for (int i = 0; i < CC_LOBBY_COUNT; i++)
        cc_lobby_watch(&admission->lobbies[i], poller);
    CC_LIST_EACH (node, &admission->candidates) {
        candidate_t *candidate = CC_CONTAINER(node, candidate_t, node);
        cc_line_watch(candidate->line, poller);
        cc_poller_until(poller, expiry(admission, candidate));
    }
}

/* The Unix socket's name is random, so that nobody can take it first. */
static ccomm_status_t open_local_lobby(cc_admission_t *admission)
{
    cc_challenge_t *common = &admission->challenge;
    ccomm_status_t status = cc_random(&common->local_seed, sizeof common->local_seed);
    if (status != CCOMM_OK)
        return status;
    cc_address_t local = cc_handshake_local_address(&admission->place, common);
    return cc_socket_listen(&local, &admission->lobbies[CC_LOCAL_LOBBY].listener);
}

ccomm_status_t cc_admission_open(cc_admission_t *admission, int listener, const cc_place_t *place,
                                 uint32_t attempt, const cc_logger_t *logger,
                                 const cc_admission_callbacks_t *callbacks)
{
    cc_address_t bound = cc_address_of_socket(listener);
    *admission = (cc_admission_t){
        .place = *place,
        .attempt = attempt,
        .logger = logger,
        .callbacks = *callbacks,
        .challenge = {.user = geteuid(),
                      .port = cc_address_port(&bound),
                      .has_secret = place->has_secret},
    };
    cc_list_init(&admission->candidates);
    for (int i = 0; i < CC_LOBBY_COUNT; i++)
        cc_lobby_init(&admission->lobbies[i], admission->place.key, hear_hello, admission);
    admission->lobbies[CC_MAIN_LOBBY].listener = listener;

    ccomm_status_t status = cc_random(admission->token, sizeof admission->token);
    if (status != CCOMM_OK || place->has_secret || bound.any.sa_family == AF_UNIX)
        return status;
    return open_local_lobby(admission);
}

void cc_admission_close(cc_admission_t *admission)
{
    for (int i = 0; i < CC_LOBBY_COUNT; i++)
        cc_lobby_close(&admission->lobbies[i]);
    for (cc_list_t *node; (node = cc_list_take(&admission->candidates));)
        remove_candidate(admission, CC_CONTAINER(node, candidate_t, node));
}
