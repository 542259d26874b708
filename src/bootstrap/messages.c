/*
 * Tagged messages between two ranks, as the calling threads see them. The control thread does the
 * sending and receiving, and the two sides meet in message_queues.h.
 *
 * A user's send first takes credit, which is room under CCOMM_MAX_UNRECEIVED_BYTES. It then posts
 * its message, and waits until that is delivered. The peer's acks return credit and confirm
 * delivery: see control_thread.c.
 */
#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "bootstrap/state.h"

#define ANY_LENGTH SIZE_MAX

/* A send that has no credit waits this long for a new ack, in case the peer is frozen. */
#define CREDIT_TIMEOUT (2 * CC_SECOND)

static ccomm_status_t check_usable(const cc_bootstrap_t *bootstrap)
{
    const cc_message_queues_t *queues = &bootstrap->queues;
    if (queues->stopped)
        return cc_fail(CCOMM_ERR_ABORTED, "rank %d has %s its communicator", bootstrap->group.rank,
                       queues->how == CC_PEER_CLOSED ? "destroyed" : "aborted");
    if (queues->formed)
        return CCOMM_OK;
    if (queues->rendezvous_failure.status != CCOMM_OK)
        return cc_failure_raise(&queues->rendezvous_failure);
    return cc_fail(CCOMM_ERR_INVALID,
                   "the ranks have not met yet: wait until ccomm_comm_test() returns CCOMM_OK");
}

ccomm_status_t cc_bootstrap_check_usable(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    ccomm_status_t status = check_usable(bootstrap);
    pthread_mutex_unlock(&bootstrap->queues.lock);
    return status;
}

static ccomm_status_t check_rank(const cc_bootstrap_t *bootstrap, int rank)
{
    int size = bootstrap->group.size;
    if (rank < 0 || rank >= size)
        return cc_fail(CCOMM_ERR_RANGE, "the peer is rank %d: with %d ranks, give 0 to %d", rank,
                       size, size - 1);
    return CCOMM_OK;
}

ccomm_status_t cc_check_message_bytes(size_t bytes)
{
    if (bytes > CCOMM_MAX_MESSAGE_BYTES)
        return cc_fail(CCOMM_ERR_LIMIT,
                       "a host message of %zu bytes exceeds the limit of %zu (%zu MiB): split it, "
                       "or use a channel",
                       bytes, CCOMM_MAX_MESSAGE_BYTES, CCOMM_MAX_MESSAGE_BYTES >> 20);
    return CCOMM_OK;
}

/* Needs the lock. */
static ccomm_status_t find_peer(cc_bootstrap_t *bootstrap, int rank, cc_peer_t **peer)
{
    ccomm_status_t status = check_rank(bootstrap, rank);
    if (status == CCOMM_OK)
        status = check_usable(bootstrap);
    if (status != CCOMM_OK)
        return status;
    *peer = cc_message_queues_peer(&bootstrap->queues, rank);
    return *peer ? CCOMM_OK : cc_fail_no_memory("a peer");
}

static ccomm_status_t fail_lost(const cc_peer_t *peer)
{
    return cc_fail(CCOMM_ERR_PEER_LOST, "%s", peer->reason);
}

/* Needs the lock. */
static ccomm_status_t check_reachable(const cc_bootstrap_t *bootstrap, const cc_peer_t *peer)
{
    ccomm_status_t status = check_usable(bootstrap);
    return status == CCOMM_OK && peer->state != CC_PEER_PRESENT ? fail_lost(peer) : status;
}

/* Needs the lock. Takes over the frame on success. */
static ccomm_status_t queue_frame(cc_bootstrap_t *bootstrap, cc_peer_t *peer, cc_frame_t *frame)
{
    int self = bootstrap->group.rank;
    int rank = peer->rank;
    ccomm_status_t status = check_reachable(bootstrap, peer);
    if (status != CCOMM_OK)
        return status;
    if (frame->body.fd_count > 0 &&
        cc_bootstrap_node(bootstrap, rank) != cc_bootstrap_node(bootstrap, self))
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "rank %d cannot pass descriptors to rank %d, which is on another node", self,
                       rank);

    if (rank != self)
        frame->number = peer->latest[frame->header.space] = ++peer->posted;
    if (rank == self && frame->header.space != CC_SPACE_NOTICE) {
        cc_list_append(&peer->inboxes[frame->header.space], &frame->node);
        cc_message_queues_notify(&bootstrap->queues);
    } else {
        cc_list_append(&peer->outbox, &frame->node);
        cc_message_queues_request_service(&bootstrap->queues, peer);
    }
    return CCOMM_OK;
}

/* Takes over the message whatever the result. */
static ccomm_status_t create_frame(int rank, cc_space_t space, uint32_t tag, cc_writer_t *message,
                                   cc_frame_t **frame)
{
    *frame = cc_frame_create(CC_FRAME_MESSAGE, message);
    if (!*frame)
        return cc_fail(CCOMM_ERR_NO_MEMORY,
                       "out of host memory or descriptors for a message to rank %d (check `ulimit "
                       "-n`)",
                       rank);
    (*frame)->header.space = space;
    (*frame)->header.tag = tag;
    return CCOMM_OK;
}

/* Needs the lock. Takes over the message whatever the result. */
static ccomm_status_t post(cc_bootstrap_t *bootstrap, cc_peer_t *peer, cc_space_t space,
                           uint32_t tag, cc_writer_t *message)
{
    cc_frame_t *frame;
    ccomm_status_t status = create_frame(peer->rank, space, tag, message, &frame);
    if (status == CCOMM_OK)
        status = queue_frame(bootstrap, peer, frame);
    if (status != CCOMM_OK)
        cc_frame_free(frame);
    return status;
}

ccomm_status_t cc_bootstrap_post(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                 uint32_t tag, cc_writer_t *message)
{
    cc_peer_t *receiver;
    ccomm_status_t status = cc_check_message_bytes(message->bytes);
    pthread_mutex_lock(&bootstrap->queues.lock);
    if (status == CCOMM_OK)
        status = find_peer(bootstrap, peer, &receiver);
    if (status == CCOMM_OK)
        status = post(bootstrap, receiver, space, tag, message);
    pthread_mutex_unlock(&bootstrap->queues.lock);
    cc_writer_free(message);
    return status;
}

ccomm_status_t cc_bootstrap_test_delivery(cc_bootstrap_t *bootstrap, int peer, cc_space_t space)
{
    cc_peer_t *receiver;
    pthread_mutex_lock(&bootstrap->queues.lock);
    ccomm_status_t status = find_peer(bootstrap, peer, &receiver);
    if (status == CCOMM_OK && receiver->state == CC_PEER_PRESENT &&
        receiver->delivered < receiver->latest[space])
        status = CCOMM_PENDING;
    pthread_mutex_unlock(&bootstrap->queues.lock);
    return status;
}

/* Returns how much a user's message counts towards CCOMM_MAX_UNRECEIVED_BYTES. */
static uint64_t charge_for(size_t bytes)
{
    return bytes + CCOMM_MESSAGE_OVERHEAD_BYTES;
}

static cc_frame_t *oldest_match(const cc_peer_t *peer, cc_space_t space, uint32_t tag)
{
    CC_LIST_EACH (node, &peer->inboxes[space]) {
        cc_frame_t *frame = CC_CONTAINER(node, cc_frame_t, node);
        if (frame->header.tag == tag)
            return frame;
    }
    return NULL;
}

/* Needs the lock. */
static ccomm_status_t take_from(cc_bootstrap_t *bootstrap, cc_peer_t *peer, cc_space_t space,
                                uint32_t tag, size_t bytes, cc_writer_t *message)
{
    cc_frame_t *frame = peer->state == CC_PEER_DROPPED ? NULL : oldest_match(peer, space, tag);
    if (!frame) {
        if (peer->state != CC_PEER_PRESENT)
            return fail_lost(peer);
        if (!peer->wanted)
            cc_message_queues_request_service(&bootstrap->queues, peer);
        return CCOMM_PENDING;
    }
    if (bytes != ANY_LENGTH && bytes != frame->body.bytes)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "the message with tag %u from rank %d has %zu bytes, not %zu: receive it "
                       "with that length",
                       tag, peer->rank, frame->body.bytes, bytes);
    if (space == CC_SPACE_USER)
        peer->bytes_received += charge_for(frame->body.bytes);
    if (peer->rank != bootstrap->group.rank && cc_peer_ack_is_due(peer))
        cc_message_queues_request_service(&bootstrap->queues, peer);
    cc_list_remove(&frame->node);
    *message = frame->body;
    frame->body = (cc_writer_t){0};
    cc_frame_free(frame);
    return CCOMM_OK;
}

static ccomm_status_t take(cc_bootstrap_t *bootstrap, int rank, cc_space_t space, uint32_t tag,
                           size_t bytes, cc_writer_t *message)
{
    cc_peer_t *peer;
    pthread_mutex_lock(&bootstrap->queues.lock);
    ccomm_status_t status = find_peer(bootstrap, rank, &peer);
    if (status == CCOMM_OK)
        status = take_from(bootstrap, peer, space, tag, bytes, message);
    pthread_mutex_unlock(&bootstrap->queues.lock);
    return status;
}

ccomm_status_t cc_bootstrap_poll(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                 uint32_t tag, cc_writer_t *message)
{
    return take(bootstrap, peer, space, tag, ANY_LENGTH, message);
}

static ccomm_status_t check_buffer(const void *data, size_t bytes)
{
    if (!data && bytes > 0)
        return cc_fail(CCOMM_ERR_INVALID, "`data` is null, for a message of %zu bytes", bytes);
    return cc_check_message_bytes(bytes);
}

/*
 * Needs the lock, and releases it while it waits for `*count`, which is one of the peer's fields,
 * to reach `number`. Returns CCOMM_PENDING at the deadline.
 */
static ccomm_status_t await_count(cc_bootstrap_t *bootstrap, const cc_peer_t *peer,
                                  const uint64_t *count, uint64_t number, uint64_t deadline)
{
    while (*count < number) {
        ccomm_status_t status = check_reachable(bootstrap, peer);
        if (status != CCOMM_OK)
            return status;
        if (cc_now() >= deadline)
            return CCOMM_PENDING;
        cc_cond_wait_until(&bootstrap->queues.changed, &bootstrap->queues.lock, deadline);
    }
    return CCOMM_OK;
}

/*
 * Needs the lock. Asks the peer what it has received, so that a send is not refused because of
 * messages that were received before it began. It first awaits the answer to any earlier request,
 * so that requests to a frozen peer do not pile up.
 */
static ccomm_status_t refresh_credit(cc_bootstrap_t *bootstrap, cc_peer_t *peer)
{
    uint64_t timeout = bootstrap->group.timeout;
    uint64_t deadline = cc_deadline_after(timeout < CREDIT_TIMEOUT ? timeout : CREDIT_TIMEOUT);
    const uint64_t *request = &peer->latest[CC_SPACE_ACK];
    ccomm_status_t status = await_count(bootstrap, peer, &peer->acknowledged, *request, deadline);
    if (status == CCOMM_OK)
        status = post(bootstrap, peer, CC_SPACE_ACK, CC_TAG_ACK_REQUEST, &(cc_writer_t){0});
    if (status == CCOMM_OK)
        status = await_count(bootstrap, peer, &peer->acknowledged, *request, deadline);
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

static bool has_credit(const cc_peer_t *peer, size_t bytes)
{
    return peer->bytes_sent - peer->bytes_credited + charge_for(bytes) <=
           CCOMM_MAX_UNRECEIVED_BYTES;
}

/* Needs the lock. Counts a message as sent, unless that would exceed the limit. */
static ccomm_status_t take_credit(cc_bootstrap_t *bootstrap, cc_peer_t *peer, size_t bytes)
{
    ccomm_status_t status = CCOMM_OK;
    if (peer->rank == bootstrap->group.rank)
        peer->bytes_credited = peer->bytes_received;
    else if (!has_credit(peer, bytes))
        status = refresh_credit(bootstrap, peer);
    if (status != CCOMM_OK)
        return status;
    if (!has_credit(peer, bytes))
        return cc_fail(CCOMM_ERR_LIMIT,
                       "rank %d has yet to receive %" PRIu64
                       " bytes of host messages from rank %d, "
                       "counting %zu more for each, so a message of %zu bytes would pass the limit "
                       "of %zu MiB and was not sent: have it receive them and send again, or use a "
                       "channel",
                       peer->rank, peer->bytes_sent - peer->bytes_credited, bootstrap->group.rank,
                       CCOMM_MESSAGE_OVERHEAD_BYTES, bytes, CCOMM_MAX_UNRECEIVED_BYTES >> 20);
    peer->bytes_sent += charge_for(bytes);
    return CCOMM_OK;
}

/* Needs the lock. Waits until the user's message that was posted last is delivered. */
static ccomm_status_t await_delivery(cc_bootstrap_t *bootstrap, const cc_peer_t *peer)
{
    const cc_group_t *group = &bootstrap->group;
    uint64_t number = peer->latest[CC_SPACE_USER];
    ccomm_status_t status =
        await_count(bootstrap, peer, &peer->delivered, number, cc_deadline_after(group->timeout));
    /* A peer may take the message and then exit before its ack has been sent. */
    if (status == CCOMM_ERR_PEER_LOST && peer->state == CC_PEER_DEPARTED && peer->written >= number)
        return CCOMM_OK;
    if (status == CCOMM_PENDING)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "rank %d waited %s for a host message to reach rank %d, which is frozen or "
                       "cut off: shrink the communicator, or raise CCOMM_SETUP_TIMEOUT",
                       group->rank, cc_duration_text(group->timeout).text, peer->rank);
    return status;
}

ccomm_status_t cc_bootstrap_send(cc_bootstrap_t *bootstrap, int peer, uint32_t tag,
                                 const void *data, size_t bytes)
{
    ccomm_status_t status = check_buffer(data, bytes);
    if (status != CCOMM_OK)
        return status;
    cc_peer_t *receiver;
    pthread_mutex_lock(&bootstrap->queues.lock);
    status = find_peer(bootstrap, peer, &receiver);
    if (status == CCOMM_OK)
        status = take_credit(bootstrap, receiver, bytes);
    pthread_mutex_unlock(&bootstrap->queues.lock);
    if (status != CCOMM_OK)
        return status;

    /* The copy can be long, so it is made without the lock, and only once there is credit. */
    cc_writer_t message = {0};
    cc_write_bytes(&message, data, bytes);
    pthread_mutex_lock(&bootstrap->queues.lock);
    status = post(bootstrap, receiver, CC_SPACE_USER, tag, &message);
    if (status == CCOMM_OK)
        status = await_delivery(bootstrap, receiver);
    else
        receiver->bytes_sent -= charge_for(bytes);
    pthread_mutex_unlock(&bootstrap->queues.lock);
    return status;
}

static ccomm_status_t await_message(cc_bootstrap_t *bootstrap, int peer, uint32_t tag, size_t bytes,
                                    cc_writer_t *message)
{
    const cc_group_t *group = &bootstrap->group;
    uint64_t deadline = cc_deadline_after(group->timeout);
    for (;;) {
        uint64_t events = cc_bootstrap_events(bootstrap);
        ccomm_status_t status = take(bootstrap, peer, CC_SPACE_USER, tag, bytes, message);
        if (status != CCOMM_PENDING)
            return status;
        if (cc_now() >= deadline)
            return cc_fail(CCOMM_ERR_TIMEOUT,
                           "rank %d waited %s for a message with tag %u from rank %d: check that "
                           "it is sent, or raise CCOMM_SETUP_TIMEOUT",
                           group->rank, cc_duration_text(group->timeout).text, tag, peer);
        cc_bootstrap_wait(bootstrap, events, deadline);
    }
}

ccomm_status_t cc_bootstrap_receive(cc_bootstrap_t *bootstrap, int peer, uint32_t tag, void *data,
                                    size_t bytes)
{
    cc_writer_t message;
    ccomm_status_t status = check_buffer(data, bytes);
    if (status == CCOMM_OK)
        status = await_message(bootstrap, peer, tag, bytes, &message);
    if (status != CCOMM_OK)
        return status;
    if (bytes > 0)
        memcpy(data, message.data, bytes);
    cc_writer_free(&message);
    return CCOMM_OK;
}

void cc_bootstrap_discard_stale(cc_bootstrap_t *bootstrap, int peer, uint32_t tag)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    const cc_peer_t *sender = bootstrap->queues.peers[peer];
    if (sender) {
        CC_LIST_EACH (node, &sender->inboxes[CC_SPACE_COLLECTIVE]) {
            cc_frame_t *frame = CC_CONTAINER(node, cc_frame_t, node);
            if ((int32_t)(frame->header.tag - tag) >= 0)
                continue;
            cc_list_remove(node);
            cc_frame_free(frame);
        }
    }
    pthread_mutex_unlock(&bootstrap->queues.lock);
}

void cc_bootstrap_drop(cc_bootstrap_t *bootstrap, int peer, const char *reason)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    if (peer < 0 || peer >= bootstrap->group.size)
        return;
    pthread_mutex_lock(&queues->lock);
    cc_losses_note(&queues->losses, peer, CCOMM_LOST_ABORTED);
    cc_peer_t *dropped = cc_message_queues_peer(queues, peer);
    if (dropped && cc_message_queues_mark_gone(queues, dropped, CC_PEER_DROPPED, reason))
        cc_message_queues_request_service(queues, dropped);
    else if (dropped)
        cc_peer_clear_inboxes(dropped);
    pthread_mutex_unlock(&queues->lock);
    /* Without memory to record one dropped peer, the only way to keep it out is to abort. */
    if (!dropped)
        cc_bootstrap_stop(bootstrap, CC_PEER_ABORTED);
}
