/*
 * Set-up batches. A batch runs one exchange with each peer that its requests name. Both ends go
 * through the same stages, and neither blocks, so one thread can drive many batches and ranks:
 *
 *   CONNECT        finishes the pair's handshake, if this is the first batch between them.
 *   SEND_OFFERS    calls offer() of each request, and sends the offers in one message.
 *   ACCEPT_OFFERS  receives the peer's offers, calls accept() of each request, and sends a reply.
 *   AWAIT_REPLY    receives the peer's reply, which says whether it accepted everything.
 *
 * If a request at either end has asked for a retry, the last three stages run once more, for those
 * requests alone. Once all its exchanges have finished, the batch commits or discards its requests.
 *
 * Each message starts with the batch's result so far. Both messages are sent and read whatever has
 * failed, so that the next batch with the same tag starts in step. The offers follow a tally of
 * each kind that is present, so the format does not depend on which kinds exist.
 *
 * The communicator's set-up lock guards all batches.
 */
#include "core/setup.h"

#include <ccomm/setup.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/handle.h"
#include "core/connection.h"
#include "core/errors.h"

/* How often to look at a link that is connecting, since no message announces its progress. */
#define POLL_INTERVAL (200 * CC_MICROSECOND)

enum {
    LONGEST_KIND_TEXT = 64
};

typedef enum stage {
    CONNECT,
    SEND_OFFERS,
    ACCEPT_OFFERS,
    AWAIT_REPLY,
    FINISHED,
} stage_t;

typedef struct exchange {
    cc_list_t node;
    int peer;
    stage_t stage;
    bool may_succeed; /* The peer was told that all is well, and has not said otherwise. */
    bool is_retry;
    cc_connection_t *connection;
    cc_list_t requests; /* In the order of posting, and from the start on sorted by kind. */
    size_t bytes_sent;  /* These two count the user's payloads. */
    size_t bytes_received;
} exchange_t;

struct cc_batch {
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    uint32_t tag;
    const char *function; /* The function that runs the batch, or null for a batch of the user's. */
    bool started;
    uint64_t deadline;
    cc_list_t exchanges;
    size_t unfinished; /* How many exchanges are running. */
    cc_failure_t failure;
};

/* How many requests of one kind an end has. */
typedef struct tally {
    cc_request_kind_t kind;
    uint32_t offers;
    uint32_t accepts;
} tally_t;

typedef struct name {
    char text[64];
} name_t;

static name_t name_of(const cc_batch_t *batch)
{
    name_t name;
    if (batch->function)
        snprintf(name.text, sizeof name.text, "%s()", batch->function);
    else if (batch->tag == CCOMM_COLL_TAG)
        snprintf(name.text, sizeof name.text, "ccomm_coll_create() or ccomm_coll_register()");
    else
        snprintf(name.text, sizeof name.text, "the set-up batch with tag %" PRIu32, batch->tag);
    return name;
}

static const char *duty_of_peer(const cc_batch_t *batch)
{
    if (batch->function)
        return "makes that call too";
    if (batch->tag == CCOMM_COLL_TAG)
        return "makes that call too, as all ranks must (ccomm_coll_register_local() serves one "
               "rank alone)";
    return "runs a batch with that tag which names this rank";
}

static cc_space_t space_of(const cc_batch_t *batch)
{
    return batch->function ? CC_SPACE_OWN_SETUP : CC_SPACE_SETUP;
}

/* Searches from the back, since requests to one peer tend to come together. */
static exchange_t *find_exchange(const cc_batch_t *batch, int peer)
{
    for (cc_list_t *node = batch->exchanges.previous; node != &batch->exchanges;
         node = node->previous)
        if (CC_CONTAINER(node, exchange_t, node)->peer == peer)
            return CC_CONTAINER(node, exchange_t, node);
    return NULL;
}

static ccomm_status_t check_payload_bytes(size_t bytes)
{
    if (bytes <= CCOMM_MAX_SETUP_BYTES)
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_LIMIT,
                   "the batch would carry %zu bytes to or from one rank, and the limit is %zu: use "
                   "several batches, or ccomm_comm_send()",
                   bytes, CCOMM_MAX_SETUP_BYTES);
}

static cc_request_t *request_at(const cc_list_t *node)
{
    return CC_CONTAINER(node, cc_request_t, node);
}

static int compare_kinds(const cc_request_kind_t *first, const cc_request_kind_t *second)
{
    if (first->order != second->order)
        return first->order < second->order ? -1 : 1;
    return strcmp(first->objects, second->objects);
}

cc_comm_t *cc_batch_comm(const cc_batch_t *batch)
{
    return batch->comm;
}

ccomm_status_t cc_batch_add(cc_batch_t *batch, int peer, cc_request_t *request)
{
    exchange_t *exchange = find_exchange(batch, peer);
    if (!exchange) {
        exchange = calloc(1, sizeof *exchange);
        if (!exchange) {
            request->ops->discard(request, false);
            return cc_fail_no_memory("a set-up request");
        }
        exchange->peer = peer;
        cc_list_init(&exchange->requests);
        cc_list_append(&batch->exchanges, &exchange->node);
    }
    cc_list_append(&exchange->requests, &request->node);

    size_t *total = request->ops->offer ? &exchange->bytes_sent : &exchange->bytes_received;
    *total += request->payload_bytes;
    return check_payload_bytes(*total);
}

static ccomm_status_t check_tag_is_free(const cc_batch_t *batch, int peer)
{
    CC_LIST_EACH (node, &batch->comm->batches) {
        const cc_batch_t *other = CC_CONTAINER(node, cc_batch_t, resource.node);
        bool alike = other->tag == batch->tag && space_of(other) == space_of(batch);
        const exchange_t *exchange = other->unfinished && alike ? find_exchange(other, peer) : NULL;
        if (!exchange || exchange->stage == FINISHED)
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

/* Moves the requests of one kind after another to the back, which keeps the order within each. */
static void sort_by_kind(cc_list_t *requests)
{
    cc_list_t unsorted;
    cc_list_init(&unsorted);
    for (cc_list_t *node; (node = cc_list_take(requests));)
        cc_list_append(&unsorted, node);
    while (!cc_list_empty(&unsorted)) {
        const cc_request_kind_t *first = request_at(unsorted.next)->ops->kind;
        CC_LIST_EACH (node, &unsorted)
            if (compare_kinds(request_at(node)->ops->kind, first) < 0)
                first = request_at(node)->ops->kind;
        CC_LIST_EACH (node, &unsorted)
            if (request_at(node)->ops->kind == first) {
                cc_list_remove(node);
                cc_list_append(requests, node);
            }
    }
}

/* A batch that has already failed says nothing to its peers, so a corrected one can follow. */
static void start_batch(cc_batch_t *batch)
{
    if (batch->started)
        return;
    batch->started = true;
    batch->deadline = cc_deadline_after(batch->comm->setup_timeout);
    size_t exchanges = 0;
    CC_LIST_EACH (node, &batch->exchanges) {
        exchange_t *exchange = CC_CONTAINER(node, exchange_t, node);
        sort_by_kind(&exchange->requests);
        cc_failure_keep(&batch->failure, check_tag_is_free(batch, exchange->peer));
        exchanges++;
    }
    if (batch->failure.status == CCOMM_OK)
        batch->unfinished = exchanges;
}

/* Counts the requests of the kind at `*node`, and moves `*node` past them. */
static tally_t take_tally(const exchange_t *exchange, const cc_list_t **node)
{
    const cc_request_kind_t *kind = request_at(*node)->ops->kind;
    tally_t tally = {.kind = *kind};
    for (; *node != &exchange->requests && request_at(*node)->ops->kind == kind;
         *node = (*node)->next) {
        tally.offers += request_at(*node)->ops->offer != NULL;
        tally.accepts += request_at(*node)->ops->accept != NULL;
    }
    return tally;
}

static void write_tallies(const exchange_t *exchange, cc_writer_t *message)
{
    cc_writer_t tallies = {0};
    for (const cc_list_t *node = exchange->requests.next; node != &exchange->requests;) {
        tally_t tally = take_tally(exchange, &node);
        cc_write_text(&tallies, tally.kind.objects);
        cc_write_text(&tallies, tally.kind.offer_verb);
        cc_write_text(&tallies, tally.kind.accept_verb);
        cc_write_u32(&tallies, tally.kind.order);
        cc_write_u32(&tallies, tally.offers);
        cc_write_u32(&tallies, tally.accepts);
    }
    cc_write_section(message, &tallies);
}

/* The tally's kind points into `texts`. */
static tally_t read_tally(cc_reader_t *tallies, char texts[3][LONGEST_KIND_TEXT])
{
    for (int i = 0; i < 3; i++)
        cc_read_text(tallies, texts[i], LONGEST_KIND_TEXT);
    tally_t tally = {.kind = {texts[0], texts[1], texts[2], cc_read_u32(tallies)}};
    tally.offers = cc_read_u32(tallies);
    tally.accepts = cc_read_u32(tallies);
    return tally;
}

static ccomm_status_t match_tallies(const cc_batch_t *batch, int peer, tally_t mine, tally_t theirs)
{
    if (theirs.offers == mine.accepts && theirs.accepts == mine.offers)
        return CCOMM_OK;
    const cc_request_kind_t *kind = &mine.kind;
    bool in_offers = theirs.offers != mine.accepts;
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "in %s, rank %d %s %" PRIu32 " %s, and rank %d %s %" PRIu32
                   ": post matching requests at both ends",
                   name_of(batch).text, peer, in_offers ? kind->offer_verb : kind->accept_verb,
                   in_offers ? theirs.offers : theirs.accepts, kind->objects, batch->comm->rank,
                   in_offers ? kind->accept_verb : kind->offer_verb,
                   in_offers ? mine.accepts : mine.offers);
}

/* Walks both ends' kinds in their common order, and reports the first that does not match. */
static ccomm_status_t check_tallies(const cc_batch_t *batch, const exchange_t *exchange,
                                    cc_reader_t tallies)
{
    const cc_list_t *node = exchange->requests.next;
    while (tallies.bytes > 0 || tallies.failed) {
        char texts[3][LONGEST_KIND_TEXT];
        tally_t theirs = read_tally(&tallies, texts);
        if (tallies.failed)
            return cc_fail_malformed(exchange->peer);
        int order = node == &exchange->requests
                        ? 1
                        : compare_kinds(request_at(node)->ops->kind, &theirs.kind);
        if (order < 0)
            break;
        tally_t mine = order == 0 ? take_tally(exchange, &node) : (tally_t){.kind = theirs.kind};
        ccomm_status_t status = match_tallies(batch, exchange->peer, mine, theirs);
        if (status != CCOMM_OK)
            return status;
    }
    if (node == &exchange->requests)
        return CCOMM_OK;
    /* The peer has no request of this kind. */
    return match_tallies(batch, exchange->peer, take_tally(exchange, &node), (tally_t){0});
}

static bool takes_part(const exchange_t *exchange, const cc_request_t *request)
{
    return !exchange->is_retry || request->retry;
}

static ccomm_status_t write_offers(exchange_t *exchange, cc_writer_t *offers)
{
    write_tallies(exchange, offers);
    CC_LIST_EACH (node, &exchange->requests) {
        cc_request_t *request = request_at(node);
        if (!request->ops->offer || !takes_part(exchange, request))
            continue;
        cc_writer_t offer = {0};
        ccomm_status_t status = request->ops->offer(request, exchange->connection, &offer);
        cc_write_section(offers, &offer);
        if (status != CCOMM_OK)
            return status;
    }
    if (offers->failed)
        return cc_fail(CCOMM_ERR_NO_MEMORY, "out of host memory or descriptors for a set-up "
                                            "message (raise `ulimit -n`, or use smaller batches)");
    return CCOMM_OK;
}

static ccomm_status_t read_offers(const cc_batch_t *batch, exchange_t *exchange,
                                  cc_reader_t message)
{
    ccomm_status_t status = cc_read_outcome(&message, exchange->peer);
    cc_reader_t offers = cc_read_section(&message);
    if (status == CCOMM_OK)
        status = check_tallies(batch, exchange, cc_read_section(&offers));
    CC_LIST_EACH (node, &exchange->requests) {
        cc_request_t *request = request_at(node);
        if (status != CCOMM_OK || !request->ops->accept || !takes_part(exchange, request))
            continue;
        cc_reader_t offer = cc_read_section(&offers);
        status = request->ops->accept(request, exchange->connection, &offer);
        if (status == CCOMM_OK && offer.failed)
            status = cc_fail_malformed(exchange->peer);
    }
    return status;
}

/* The body of a reply says, for each offer, whether the request that accepted it wants a retry. */
static void write_retries(const exchange_t *exchange, cc_writer_t *retries)
{
    CC_LIST_EACH (node, &exchange->requests)
        if (request_at(node)->ops->accept)
            cc_write_u32(retries, request_at(node)->retry);
}

/* Returns whether either end wants one. */
static bool read_retries(exchange_t *exchange, cc_reader_t retries)
{
    bool any = false;
    CC_LIST_EACH (node, &exchange->requests) {
        cc_request_t *request = request_at(node);
        if (request->ops->offer)
            request->retry |= cc_read_u32(&retries) != 0;
        any |= request->retry;
    }
    return any;
}

/* Sends the batch's result so far, and `body` if that is success. It frees `body` in any case. */
static ccomm_status_t send_message(cc_batch_t *batch, const exchange_t *exchange, cc_writer_t *body)
{
    cc_writer_t message = {0};
    bool has_failed = batch->failure.status != CCOMM_OK;
    if (has_failed)
        cc_writer_free(body);
    cc_write_outcome(&message, batch->failure.status, batch->failure.message);
    cc_write_section(&message, body);
    ccomm_status_t status = cc_bootstrap_post(batch->comm->bootstrap, exchange->peer,
                                              space_of(batch), batch->tag, &message);
    /* A peer that has left may still have sent all that is needed. The next poll will tell. */
    return status == CCOMM_ERR_PEER_LOST && has_failed ? CCOMM_OK : status;
}

static ccomm_status_t poll_message(const cc_batch_t *batch, const exchange_t *exchange,
                                   cc_writer_t *message)
{
    return cc_bootstrap_poll(batch->comm->bootstrap, exchange->peer, space_of(batch), batch->tag,
                             message);
}

static ccomm_status_t connect_to_peer(cc_batch_t *batch, exchange_t *exchange, bool *polling)
{
    ccomm_status_t status =
        cc_connection_get(batch->comm, exchange->peer, polling, &exchange->connection);
    if (status == CCOMM_OK)
        exchange->stage = SEND_OFFERS;
    return status;
}

static ccomm_status_t send_offers(cc_batch_t *batch, exchange_t *exchange)
{
    cc_writer_t offers = {0};
    if (batch->failure.status == CCOMM_OK)
        cc_failure_keep(&batch->failure, write_offers(exchange, &offers));
    exchange->stage = ACCEPT_OFFERS;
    return send_message(batch, exchange, &offers);
}

static ccomm_status_t accept_offers(cc_batch_t *batch, exchange_t *exchange)
{
    cc_writer_t offers = {0};
    ccomm_status_t status = poll_message(batch, exchange, &offers);
    if (status != CCOMM_OK)
        return status;
    if (batch->failure.status == CCOMM_OK)
        cc_failure_keep(&batch->failure, read_offers(batch, exchange, cc_reader_of(&offers)));
    cc_writer_free(&offers);

    cc_writer_t retries = {0};
    exchange->may_succeed = batch->failure.status == CCOMM_OK;
    write_retries(exchange, &retries);
    exchange->stage = AWAIT_REPLY;
    return send_message(batch, exchange, &retries);
}

static ccomm_status_t await_reply(cc_batch_t *batch, exchange_t *exchange)
{
    cc_writer_t reply = {0};
    /* This process may exit once the batch has ended, so its own reply must have left it. */
    ccomm_status_t status =
        cc_bootstrap_test_delivery(batch->comm->bootstrap, exchange->peer, space_of(batch));
    if (status == CCOMM_OK)
        status = poll_message(batch, exchange, &reply);
    if (status != CCOMM_OK)
        return status;
    cc_reader_t reader = cc_reader_of(&reply);
    ccomm_status_t theirs = cc_read_outcome(&reader, exchange->peer);
    cc_failure_keep(&batch->failure, theirs);

    /* Both ends know both replies, so they agree on a retry whatever has failed since. */
    bool both_accepted = exchange->may_succeed && theirs == CCOMM_OK;
    exchange->is_retry =
        both_accepted && !exchange->is_retry && read_retries(exchange, cc_read_section(&reader));
    exchange->may_succeed = both_accepted && !exchange->is_retry;
    exchange->stage = exchange->is_retry ? SEND_OFFERS : FINISHED;
    cc_writer_free(&reply);
    return CCOMM_OK;
}

/*
 * A stage returns CCOMM_PENDING if it has to wait, and an error only if the exchange itself is
 * broken. A failure of a request, at either end, goes into the batch's result instead.
 */
static ccomm_status_t run_stage(cc_batch_t *batch, exchange_t *exchange, bool *polling)
{
    switch (exchange->stage) {
    case CONNECT:
        return connect_to_peer(batch, exchange, polling);
    case SEND_OFFERS:
        return send_offers(batch, exchange);
    case ACCEPT_OFFERS:
        return accept_offers(batch, exchange);
    default:
        return await_reply(batch, exchange);
    }
}

/*
 * Ends an exchange early. The two ends are then out of step, so `drop` gives the peer up for good.
 */
static void break_off(cc_batch_t *batch, exchange_t *exchange, ccomm_status_t status, bool drop)
{
    cc_failure_keep(&batch->failure, status);
    if (drop)
        cc_comm_drop_peer(batch->comm, exchange->peer, status);
    exchange->stage = FINISHED;
    batch->unfinished--;
}

static void advance_exchange(cc_batch_t *batch, exchange_t *exchange, bool *polling)
{
    ccomm_status_t status;
    while ((status = run_stage(batch, exchange, polling)) == CCOMM_OK) {
        if (exchange->stage == FINISHED) {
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
            batch->comm->rank, cc_duration_text(batch->comm->setup_timeout).text, exchange->peer,
            name_of(batch).text, duty_of_peer(batch));
    break_off(batch, exchange, status,
              status != CCOMM_ERR_PEER_LOST && status != CCOMM_ERR_ABORTED);
}

/*
 * Advances every started batch, so that ranks which finish theirs in different orders do not
 * deadlock. Returns when to call it again, if no message comes first.
 */
static uint64_t advance_batches(cc_comm_t *comm)
{
    uint64_t next = CCOMM_NEVER;
    bool polling = false;
    bool one_finished = false;
    CC_LIST_EACH (node, &comm->batches) {
        cc_batch_t *batch = CC_CONTAINER(node, cc_batch_t, resource.node);
        if (batch->unfinished == 0)
            continue;
        CC_LIST_EACH (other, &batch->exchanges) {
            exchange_t *exchange = CC_CONTAINER(other, exchange_t, node);
            if (exchange->stage != FINISHED)
                advance_exchange(batch, exchange, &polling);
        }
        one_finished |= batch->unfinished == 0;
        if (batch->unfinished != 0 && batch->deadline < next)
            next = batch->deadline;
    }
    /* The thread that waits for that batch may be asleep. */
    if (one_finished)
        cc_bootstrap_wake(comm->bootstrap);
    return polling ? cc_deadline_after(POLL_INTERVAL) : next;
}

/* Fails the batch, and gives up the peers that it still awaits. */
static void abandon_batch(cc_batch_t *batch)
{
    cc_describe("rank %d cancelled the set-up batch with tag %" PRIu32, batch->comm->rank,
                batch->tag);
    cc_failure_keep(&batch->failure, CCOMM_ERR_ABORTED);
    batch->started = true;
    CC_LIST_EACH (node, &batch->exchanges) {
        exchange_t *exchange = CC_CONTAINER(node, exchange_t, node);
        if (batch->unfinished != 0 && exchange->stage != FINISHED)
            break_off(batch, exchange, CCOMM_ERR_PEER_LOST, true);
    }
}

/* Commits or discards the requests, according to the batch's result, which it returns. */
static ccomm_status_t conclude_batch(cc_batch_t *batch)
{
    for (cc_list_t *node; (node = cc_list_take(&batch->exchanges));) {
        exchange_t *exchange = CC_CONTAINER(node, exchange_t, node);
        for (cc_list_t *other; (other = cc_list_take(&exchange->requests));) {
            cc_request_t *request = request_at(other);
            if (batch->failure.status == CCOMM_OK)
                request->ops->commit(request);
            else
                request->ops->discard(request, exchange->may_succeed);
        }
        free(exchange);
    }
    return cc_failure_raise(&batch->failure);
}

static void destroy(cc_resource_t *resource)
{
    cc_batch_t *batch = CC_CONTAINER(resource, cc_batch_t, resource);
    cc_failure_keep(&batch->failure, cc_fail(CCOMM_ERR_ABORTED, "the communicator was destroyed"));
    conclude_batch(batch);
    cc_handle_close(batch->handle);
    free(batch);
}

static ccomm_status_t begin(cc_comm_t *comm, uint32_t tag, const char *function,
                            ccomm_setup_t **setup)
{
    cc_batch_t *batch = malloc(sizeof *batch);
    if (!batch)
        return cc_fail_no_memory("a set-up batch");
    *batch =
        (cc_batch_t){.resource.destroy = destroy, .comm = comm, .tag = tag, .function = function};
    cc_list_init(&batch->exchanges);
    ccomm_status_t status = cc_handle_open(CC_KIND_SETUP, comm->handle, batch, &batch->handle);
    if (status != CCOMM_OK) {
        free(batch);
        return status;
    }
    *setup = batch->handle;
    pthread_mutex_lock(&comm->setup_lock);
    cc_list_append(&comm->batches, &batch->resource.node);
    pthread_mutex_unlock(&comm->setup_lock);
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_begin(ccomm_comm_t *handle, uint32_t tag, ccomm_setup_t **setup)
{
    if (!setup)
        return cc_fail_null("setup");
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = begin(comm, tag, NULL, setup);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t cc_setup_fill(const char *function, const void *handle, cc_batch_filler_t fill,
                             const void *arguments)
{
    cc_batch_t *batch = cc_handle_use_in(function, handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&batch->comm->setup_lock);
    ccomm_status_t status =
        batch->started
            ? cc_fail(CCOMM_ERR_INVALID, "the batch has started: post every request first")
            : fill(batch, arguments);
    if (status != CCOMM_OK)
        cc_describe("%s: %s", function, ccomm_last_error());
    cc_failure_keep(&batch->failure, status);
    pthread_mutex_unlock(&batch->comm->setup_lock);
    cc_handle_unuse(handle);
    return status;
}

typedef struct posting {
    int peer;
    cc_request_maker_t make;
    const void *arguments;
} posting_t;

static ccomm_status_t add_one(cc_batch_t *batch, const void *given)
{
    const posting_t *posting = given;
    cc_request_t *request;
    ccomm_status_t status = cc_comm_check_rank(batch->comm, posting->peer);
    if (status == CCOMM_OK)
        status = posting->make(batch->comm, posting->arguments, &request);
    return status == CCOMM_OK ? cc_batch_add(batch, posting->peer, request) : status;
}

ccomm_status_t cc_setup_post(const char *function, const void *handle, int peer,
                             cc_request_maker_t make, const void *arguments)
{
    return cc_setup_fill(function, handle, add_one, &(posting_t){peer, make, arguments});
}

ccomm_status_t cc_setup_run(const char *function, const void *comm_handle, cc_batch_filler_t fill,
                            const void *arguments)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use_in(function, comm_handle, &comm);
    if (status != CCOMM_OK)
        return status;
    ccomm_setup_t *setup;
    status = begin(comm, 0, function, &setup);
    if (status == CCOMM_OK) {
        cc_setup_fill(function, setup, fill, arguments);
        status = ccomm_setup_finish(setup);
    }
    cc_handle_unuse(comm_handle);
    return status;
}

/* Returns true once the batch has ended. Otherwise `next` says when to look again. */
static bool advance(cc_batch_t *batch, uint64_t *next)
{
    pthread_mutex_lock(&batch->comm->setup_lock);
    start_batch(batch);
    *next = advance_batches(batch->comm);
    bool ended = batch->unfinished == 0;
    pthread_mutex_unlock(&batch->comm->setup_lock);
    return ended;
}

static ccomm_status_t close_claimed(cc_batch_t *batch)
{
    cc_handle_await_sole(batch->handle);
    pthread_mutex_lock(&batch->comm->setup_lock);
    cc_list_remove(&batch->resource.node);
    ccomm_status_t status = conclude_batch(batch);
    pthread_mutex_unlock(&batch->comm->setup_lock);
    cc_handle_close(batch->handle);
    free(batch);
    return status;
}

static ccomm_status_t close_ended(cc_batch_t *batch)
{
    if (cc_handle_claim(batch->handle))
        return close_claimed(batch);
    cc_handle_unuse(batch->handle);
    return cc_fail(CCOMM_ERR_ABORTED, "another thread cancelled or finished the set-up batch");
}

ccomm_status_t ccomm_setup_start(ccomm_setup_t *handle)
{
    cc_batch_t *batch = cc_handle_use(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    uint64_t next;
    advance(batch, &next);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_test(ccomm_setup_t *handle)
{
    cc_batch_t *batch = cc_handle_use(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    uint64_t next;
    if (advance(batch, &next))
        return close_ended(batch);
    cc_handle_unuse(handle);
    return CCOMM_PENDING;
}

ccomm_status_t ccomm_setup_finish(ccomm_setup_t *handle)
{
    cc_batch_t *batch = cc_handle_use(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    cc_bootstrap_t *bootstrap = batch->comm->bootstrap;
    for (;;) {
        uint64_t events = cc_bootstrap_events(bootstrap);
        uint64_t next;
        if (advance(batch, &next))
            return close_ended(batch);
        cc_bootstrap_wait(bootstrap, events, next);
    }
}

ccomm_status_t ccomm_setup_cancel(ccomm_setup_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_SETUP))
        return CCOMM_OK;
    cc_batch_t *batch = cc_handle_take(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&batch->comm->setup_lock);
    abandon_batch(batch);
    pthread_mutex_unlock(&batch->comm->setup_lock);
    cc_bootstrap_wake(batch->comm->bootstrap);
    close_claimed(batch);
    return CCOMM_OK;
}

void cc_request_free(cc_request_t *request)
{
    free(request);
}

void cc_request_discard(cc_request_t *request, bool peer_may_use)
{
    (void)peer_may_use;
    free(request);
}

static const cc_request_kind_t payload_kind = {"payloads", "sends", "receives", .order = 60};

/*
 * A payload is a request that carries a few of the user's bytes. They stay in the request, so that
 * the receiver's buffer is written only if the batch succeeds.
 */
typedef struct payload {
    cc_request_t request;
    void *output; /* Null for a send. */
    unsigned char data[];
} payload_t;

typedef struct payload_arguments {
    const cc_request_ops_t *ops;
    const void *input;
    void *output;
    size_t bytes;
} payload_arguments_t;

static ccomm_status_t send_offer(cc_request_t *request, cc_connection_t *connection,
                                 cc_writer_t *offer)
{
    (void)connection;
    cc_write_u64(offer, request->payload_bytes);
    cc_write_bytes(offer, ((payload_t *)request)->data, request->payload_bytes);
    return CCOMM_OK;
}

static ccomm_status_t receive_accept(cc_request_t *request, cc_connection_t *connection,
                                     cc_reader_t *offer)
{
    uint64_t sent = cc_read_u64(offer);
    if (offer->failed)
        return cc_fail_malformed(connection->peer);
    if (sent != request->payload_bytes)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d sends a payload of %" PRIu64 " bytes, and rank %d receives one of "
                       "%zu: give both the same length",
                       connection->peer, sent, connection->comm->rank, request->payload_bytes);
    cc_read_bytes(offer, ((payload_t *)request)->data, request->payload_bytes);
    return CCOMM_OK;
}

static void receive_commit(cc_request_t *request)
{
    payload_t *payload = (payload_t *)request;
    if (request->payload_bytes != 0)
        memcpy(payload->output, payload->data, request->payload_bytes);
    free(payload);
}

static ccomm_status_t make_payload(cc_comm_t *comm, const void *given, cc_request_t **request)
{
    (void)comm;
    const payload_arguments_t *arguments = given;
    size_t bytes = arguments->bytes;
    if (bytes != 0 && !arguments->input && !arguments->output)
        return cc_fail(CCOMM_ERR_INVALID, "`data` is null, for a payload of %zu bytes", bytes);
    ccomm_status_t status = check_payload_bytes(bytes);
    if (status != CCOMM_OK)
        return status;
    payload_t *payload = malloc(sizeof *payload + bytes);
    if (!payload)
        return cc_fail_no_memory("a set-up request");
    *payload = (payload_t){{.ops = arguments->ops, .payload_bytes = bytes}, arguments->output};
    if (arguments->input)
        memcpy(payload->data, arguments->input, bytes);
    *request = &payload->request;
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_send(ccomm_setup_t *setup, int peer, const void *data, size_t bytes)
{
    static const cc_request_ops_t ops = {&payload_kind, send_offer, NULL, cc_request_free,
                                         cc_request_discard};
    return cc_setup_post(__func__, setup, peer, make_payload,
                         &(payload_arguments_t){&ops, .input = data, .bytes = bytes});
}

ccomm_status_t ccomm_setup_receive(ccomm_setup_t *setup, int peer, void *data, size_t bytes)
{
    static const cc_request_ops_t ops = {&payload_kind, NULL, receive_accept, receive_commit,
                                         cc_request_discard};
    return cc_setup_post(__func__, setup, peer, make_payload,
                         &(payload_arguments_t){&ops, .output = data, .bytes = bytes});
}
