#include "core/batch.h"

#include <ccomm/setup.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/outcome.h"

#define POLL_INTERVAL (200 * CC_MICROSECOND)

typedef enum stage {
    CONNECTING,
    AWAITING_OFFER,
    AWAITING_VERDICT,
    FINISHED,
} stage_t;

typedef struct partner {
    cc_list_t node;
    int peer;
    stage_t stage;
    bool may_succeed; /* It was told that all is well, and has not said otherwise. */
    bool repeating;   /* This is the second exchange, of the requests that asked for one. */
    cc_connection_t *connection;
    cc_list_t requests[CC_REQUEST_CLASSES];
    uint32_t counts[CC_REQUEST_CLASSES];
    size_t payload_bytes[CC_REQUEST_CLASSES];
} partner_t;

static const struct {
    cc_request_class_t mate;
    const char *verb;
    const char *objects;
} classes[CC_REQUEST_CLASSES] = {
    [CC_REQUEST_SHARE] = {CC_REQUEST_IMPORT, "shares", "regions"},
    [CC_REQUEST_IMPORT] = {CC_REQUEST_SHARE, "imports", "regions"},
    [CC_REQUEST_CHANNELS] = {CC_REQUEST_CHANNELS, "opens", "channel sets"},
    [CC_REQUEST_PACKETS] = {CC_REQUEST_PACKETS, "opens", "packet buffers"},
    [CC_REQUEST_MESH] = {CC_REQUEST_MESH, "opens", "meshes"},
    [CC_REQUEST_PIPE] = {CC_REQUEST_PIPE, "opens", "pipes"},
    [CC_REQUEST_SEND] = {CC_REQUEST_RECEIVE, "sends", "payloads"},
    [CC_REQUEST_RECEIVE] = {CC_REQUEST_SEND, "receives", "payloads"},
};

typedef struct name {
    char text[64];
} name_t;

static name_t name_of(const cc_batch_t *batch)
{
    name_t name;
    if (batch->function)
        snprintf(name.text, sizeof name.text, "%s()", batch->function);
    else
        snprintf(name.text, sizeof name.text, "the set-up batch with tag %" PRIu32, batch->tag);
    return name;
}

static cc_space_t space_of(const cc_batch_t *batch)
{
    return batch->function ? CC_SPACE_OWN_SETUP : CC_SPACE_SETUP;
}

static bool takes_part(const partner_t *partner, const cc_request_t *request)
{
    return !partner->repeating || request->retry;
}

/* From the back, since requests to one peer tend to come together. */
static partner_t *find_partner(const cc_batch_t *batch, int peer)
{
    for (cc_list_t *node = batch->partners.previous; node != &batch->partners;
         node = node->previous)
        if (CC_CONTAINER(node, partner_t, node)->peer == peer)
            return CC_CONTAINER(node, partner_t, node);
    return NULL;
}

ccomm_status_t cc_check_payload_bytes(size_t bytes)
{
    if (bytes <= CCOMM_MAX_SETUP_BYTES)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_LIMIT,
                   "the batch would carry %zu bytes to or from one rank, and the limit is %zu: use "
                   "several batches, or ccomm_comm_send()",
                   bytes, CCOMM_MAX_SETUP_BYTES);
}

ccomm_status_t cc_batch_add(cc_batch_t *batch, int peer, cc_request_t *request)
{
    partner_t *partner = find_partner(batch, peer);
    if (!partner) {
        partner = calloc(1, sizeof *partner);
        if (!partner) {
            request->ops->discard(request, false);
            return cc_fail_no_memory("a set-up request");
        }
        partner->peer = peer;
        for (int i = 0; i < CC_REQUEST_CLASSES; i++)
            cc_list_init(&partner->requests[i]);
        cc_list_append(&batch->partners, &partner->node);
    }
    cc_request_class_t request_class = request->ops->request_class;
    cc_list_append(&partner->requests[request_class], &request->node);
    partner->counts[request_class]++;
    partner->payload_bytes[request_class] += request->payload_bytes;
    return cc_check_payload_bytes(partner->payload_bytes[request_class]);
}

static ccomm_status_t check_tag_is_free(const cc_batch_t *batch, int peer)
{
    CC_LIST_EACH (node, &batch->comm->batches) {
        const cc_batch_t *other = CC_CONTAINER(node, cc_batch_t, resource.node);
        bool alike = other->tag == batch->tag && space_of(other) == space_of(batch);
        const partner_t *partner = other->unfinished && alike ? find_partner(other, peer) : NULL;
        if (!partner || partner->stage == FINISHED)
            continue;
        if (batch->function)
            return cc_fail(CCOMM_ERR_INVALID,
                           "%s: another thread is still in %s on this communicator: call them in "
                           "turn, or post them in batches with different tags",
                           batch->function, name_of(other).text);
        return cc_fail(CCOMM_ERR_INVALID,
                       "another batch with tag %" PRIu32 " is still running with rank %d: give "
                       "batches that run together different tags",
                       batch->tag, peer);
    }
    return CCOMM_OK;
}

void cc_batch_start(cc_batch_t *batch)
{
    if (batch->started)
        return;
    batch->started = true;
    batch->deadline = cc_deadline_after(batch->comm->setup_timeout);
    size_t partners = 0;
    CC_LIST_EACH (node, &batch->partners) {
        cc_failure_keep(&batch->failure,
                        check_tag_is_free(batch, CC_CONTAINER(node, partner_t, node)->peer));
        partners++;
    }
    if (batch->failure.status == CCOMM_OK)
        batch->unfinished = partners;
}

static ccomm_status_t write_offers(partner_t *partner, cc_writer_t *offers)
{
    for (int i = 0; i < CC_REQUEST_CLASSES; i++)
        cc_write_u32(offers, partner->counts[i]);
    for (int i = 0; i < CC_REQUEST_CLASSES; i++) {
        CC_LIST_EACH (node, &partner->requests[i]) {
            cc_request_t *request = CC_CONTAINER(node, cc_request_t, node);
            if (!takes_part(partner, request))
                continue;
            cc_writer_t offer = {0};
            ccomm_status_t status = request->ops->offer
                                        ? request->ops->offer(request, partner->connection, &offer)
                                        : CCOMM_OK;
            cc_write_section(offers, &offer);
            if (status != CCOMM_OK)
                return status;
        }
    }
    if (offers->failed)
        return cc_fail(CCOMM_ERR_NO_MEMORY, "out of host memory or descriptors for a set-up "
                                            "message (raise `ulimit -n`, or use smaller batches)");
    return CCOMM_OK;
}

static ccomm_status_t check_counts(const cc_batch_t *batch, const partner_t *partner,
                                   cc_reader_t *offers)
{
    for (int i = 0; i < CC_REQUEST_CLASSES; i++) {
        uint32_t theirs = cc_read_u32(offers);
        cc_request_class_t mate = classes[i].mate;
        if (offers->failed)
            return cc_fail_malformed(partner->peer);
        if (theirs != partner->counts[mate])
            return cc_fail(CCOMM_ERR_MISMATCH,
                           "in %s, rank %d %s %" PRIu32 " %s, and rank %d %s %" PRIu32
                           ": post matching requests at both ends",
                           name_of(batch).text, partner->peer, classes[i].verb, theirs,
                           classes[i].objects, batch->comm->rank, classes[mate].verb,
                           partner->counts[mate]);
    }
    return CCOMM_OK;
}

static ccomm_status_t accept_offers(const cc_batch_t *batch, partner_t *partner, cc_reader_t *in)
{
    ccomm_status_t status = cc_read_outcome(in, partner->peer);
    cc_reader_t offers = cc_read_section(in);
    if (status == CCOMM_OK)
        status = check_counts(batch, partner, &offers);
    for (int i = 0; i < CC_REQUEST_CLASSES; i++) {
        CC_LIST_EACH (node, &partner->requests[classes[i].mate]) {
            cc_request_t *request = CC_CONTAINER(node, cc_request_t, node);
            if (!takes_part(partner, request))
                continue;
            cc_reader_t offer = cc_read_section(&offers);
            if (status == CCOMM_OK && request->ops->accept)
                status = request->ops->accept(request, partner->connection, &offer);
            if (status == CCOMM_OK && offer.failed)
                status = cc_fail_malformed(partner->peer);
        }
    }
    return status;
}

/* The body of a verdict: for each offer, whether its request here asks for a second exchange. */
static void write_wishes(const partner_t *partner, cc_writer_t *wishes)
{
    for (int i = 0; i < CC_REQUEST_CLASSES; i++)
        CC_LIST_EACH (node, &partner->requests[classes[i].mate])
            cc_write_u32(wishes, CC_CONTAINER(node, cc_request_t, node)->retry);
}

/* Returns whether either end asks for one. */
static bool read_wishes(partner_t *partner, cc_reader_t wishes)
{
    bool any = false;
    for (int i = 0; i < CC_REQUEST_CLASSES; i++) {
        CC_LIST_EACH (node, &partner->requests[i]) {
            cc_request_t *request = CC_CONTAINER(node, cc_request_t, node);
            request->retry |= cc_read_u32(&wishes) != 0;
            any |= request->retry;
        }
    }
    return any;
}

/* Sends the batch's result so far, and with success `body`, which it frees in either case. */
static ccomm_status_t send_outcome(cc_batch_t *batch, const partner_t *partner, cc_writer_t *body)
{
    cc_writer_t message = {0};
    if (batch->failure.status != CCOMM_OK)
        cc_writer_free(body);
    cc_write_outcome(&message, batch->failure.status, batch->failure.message);
    cc_write_section(&message, body);
    return cc_bootstrap_post(batch->comm->bootstrap, partner->peer, space_of(batch), batch->tag,
                             &message);
}

/* Fails only if the exchange itself broke. What the two ends say goes into the batch's failure. */
static ccomm_status_t take_step(cc_batch_t *batch, partner_t *partner, bool *polling)
{
    cc_comm_t *comm = batch->comm;
    cc_writer_t received = {0};
    cc_writer_t body = {0};
    /* This process may exit once the batch has ended, so its own verdict must have left it. */
    ccomm_status_t status =
        partner->stage == AWAITING_VERDICT
            ? cc_bootstrap_test_delivery(comm->bootstrap, partner->peer, space_of(batch))
            : CCOMM_OK;
    if (status != CCOMM_OK)
        return status;
    status = partner->stage == CONNECTING
                 ? cc_connection_get(comm, partner->peer, polling, &partner->connection)
                 : cc_bootstrap_poll(comm->bootstrap, partner->peer, space_of(batch), batch->tag,
                                     &received);
    if (status != CCOMM_OK)
        return status;

    cc_reader_t in = cc_reader_of(&received);
    if (partner->stage == AWAITING_VERDICT) {
        ccomm_status_t verdict = cc_read_outcome(&in, partner->peer);
        partner->may_succeed &= verdict == CCOMM_OK;
        cc_failure_keep(&batch->failure, verdict);
        /* Both ends know both verdicts, so they agree on this whatever has failed since. */
        partner->repeating = !partner->repeating && partner->may_succeed &&
                             read_wishes(partner, cc_read_section(&in));
        partner->may_succeed &= !partner->repeating;
    } else {
        if (batch->failure.status == CCOMM_OK)
            cc_failure_keep(&batch->failure, partner->stage == CONNECTING
                                                 ? write_offers(partner, &body)
                                                 : accept_offers(batch, partner, &in));
        partner->may_succeed =
            partner->stage == AWAITING_OFFER && batch->failure.status == CCOMM_OK;
        if (partner->may_succeed)
            write_wishes(partner, &body);
        status = send_outcome(batch, partner, &body);
    }
    cc_writer_free(&received);
    /* A peer that has left may still have sent all that is needed. The next poll will tell. */
    return status == CCOMM_ERR_PEER_LOST && batch->failure.status != CCOMM_OK ? CCOMM_OK : status;
}

static void break_off(cc_batch_t *batch, partner_t *partner, ccomm_status_t status, bool drop)
{
    cc_failure_keep(&batch->failure, status);
    if (drop)
        cc_comm_drop_peer(batch->comm, partner->peer, status);
    partner->stage = FINISHED;
    batch->unfinished--;
}

static void advance_partner(cc_batch_t *batch, partner_t *partner, bool *polling)
{
    ccomm_status_t status;
    while ((status = take_step(batch, partner, polling)) == CCOMM_OK) {
        if (partner->stage == AWAITING_VERDICT && partner->repeating) {
            partner->stage = CONNECTING;
        } else if (++partner->stage == FINISHED) {
            batch->unfinished--;
            return;
        }
    }
    if (status == CCOMM_PENDING && cc_now() < batch->deadline)
        return;
    if (status == CCOMM_PENDING)
        status = cc_fail(
            CCOMM_ERR_TIMEOUT,
            "rank %d waited %s for rank %d in %s: check that it %s, or raise CCOMM_SETUP_TIMEOUT",
            batch->comm->rank, cc_duration_text(batch->comm->setup_timeout).text, partner->peer,
            name_of(batch).text,
            batch->function ? "makes that call too"
                            : "runs a batch with that tag which names this rank");
    break_off(batch, partner, status, status != CCOMM_ERR_PEER_LOST && status != CCOMM_ERR_ABORTED);
}

uint64_t cc_batches_advance(cc_comm_t *comm)
{
    uint64_t next = CCOMM_NEVER;
    bool polling = false;
    bool one_finished = false;
    CC_LIST_EACH (node, &comm->batches) {
        cc_batch_t *batch = CC_CONTAINER(node, cc_batch_t, resource.node);
        if (batch->unfinished == 0)
            continue;
        CC_LIST_EACH (other, &batch->partners) {
            partner_t *partner = CC_CONTAINER(other, partner_t, node);
            if (partner->stage != FINISHED)
                advance_partner(batch, partner, &polling);
        }
        one_finished |= batch->unfinished == 0;
        if (batch->unfinished != 0 && batch->deadline < next)
            next = batch->deadline;
    }
    /* Its own thread may be asleep. */
    if (one_finished)
        cc_bootstrap_wake(comm->bootstrap);
    return polling ? cc_deadline_after(POLL_INTERVAL) : next;
}

void cc_batch_abandon(cc_batch_t *batch)
{
    cc_describe("rank %d cancelled the set-up batch with tag %" PRIu32, batch->comm->rank,
                batch->tag);
    cc_failure_keep(&batch->failure, CCOMM_ERR_ABORTED);
    batch->started = true;
    CC_LIST_EACH (node, &batch->partners) {
        partner_t *partner = CC_CONTAINER(node, partner_t, node);
        if (batch->unfinished != 0 && partner->stage != FINISHED)
            break_off(batch, partner, CCOMM_ERR_PEER_LOST, true);
    }
}

ccomm_status_t cc_batch_conclude(cc_batch_t *batch)
{
    for (cc_list_t *node; (node = cc_list_take(&batch->partners));) {
        partner_t *partner = CC_CONTAINER(node, partner_t, node);
        for (int i = 0; i < CC_REQUEST_CLASSES; i++) {
            for (cc_list_t *other; (other = cc_list_take(&partner->requests[i]));) {
                cc_request_t *request = CC_CONTAINER(other, cc_request_t, node);
                if (batch->failure.status == CCOMM_OK)
                    request->ops->commit(request);
                else
                    request->ops->discard(request, partner->may_succeed);
            }
        }
        free(partner);
    }
    return cc_failure_raise(&batch->failure);
}
