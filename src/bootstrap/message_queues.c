#include "bootstrap/message_queues.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"

ccomm_status_t cc_message_queues_init(cc_message_queues_t *queues, int size,
                                      const cc_poller_t *poller)
{
    *queues = (cc_message_queues_t){.poller = poller, .size = size};
    queues->peers = calloc((size_t)size, sizeof(cc_peer_t *));
    if (!queues->peers)
        return cc_fail_no_memory("the list of peers");
    ccomm_status_t status = cc_losses_init(&queues->losses, size);
    if (status != CCOMM_OK) {
        free(queues->peers);
        return status;
    }
    cc_list_init(&queues->link_sockets);
    cc_list_init(&queues->split_requests);
    pthread_mutex_init(&queues->lock, NULL);
    cc_cond_init(&queues->changed);
    cc_list_init(&queues->requests);
    return CCOMM_OK;
}

bool cc_peer_ack_is_due(const cc_peer_t *peer)
{
    return peer->bytes_received - peer->bytes_reported >= CCOMM_MAX_UNRECEIVED_BYTES / 64;
}

void cc_peer_clear_inboxes(cc_peer_t *peer)
{
    for (int space = 0; space < CC_SPACE_COUNT; space++)
        cc_frames_free(&peer->inboxes[space]);
}

void cc_message_queues_destroy(cc_message_queues_t *queues)
{
    for (int rank = 0; rank < queues->size; rank++) {
        cc_peer_t *peer = queues->peers[rank];
        if (!peer)
            continue;
        cc_peer_clear_inboxes(peer);
        cc_frames_free(&peer->outbox);
        free(peer);
    }
    free(queues->peers);
    cc_losses_destroy(&queues->losses);
    pthread_cond_destroy(&queues->changed);
    pthread_mutex_destroy(&queues->lock);
}

cc_peer_t *cc_message_queues_peer(cc_message_queues_t *queues, int rank)
{
    if (queues->peers[rank])
        return queues->peers[rank];
    cc_peer_t *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    peer->rank = rank;
    for (int space = 0; space < CC_SPACE_COUNT; space++)
        cc_list_init(&peer->inboxes[space]);
    cc_list_init(&peer->outbox);
    cc_list_init(&peer->request);
    cc_list_init(&peer->active);
    queues->peers[rank] = peer;
    return peer;
}

void cc_message_queues_notify(cc_message_queues_t *queues)
{
    queues->events++;
    pthread_cond_broadcast(&queues->changed);
}

void cc_message_queues_request_service(cc_message_queues_t *queues, cc_peer_t *peer)
{
    peer->wanted = true;
    if (cc_list_empty(&queues->requests))
        cc_poller_wake(queues->poller);
    if (cc_list_empty(&peer->request))
        cc_list_append(&queues->requests, &peer->request);
}

bool cc_message_queues_mark_gone(cc_message_queues_t *queues, cc_peer_t *peer,
                                 cc_peer_state_t state, const char *reason)
{
    if (peer->state != CC_PEER_PRESENT)
        return false;
    peer->state = state;
    snprintf(peer->reason, sizeof peer->reason, "%s", reason);
    cc_message_queues_notify(queues);
    return true;
}
