#include "bootstrap/mailbox.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"

ccomm_status_t cc_mailbox_init(cc_mailbox_t *mailbox, int size, const cc_poller_t *poller)
{
    *mailbox = (cc_mailbox_t){.poller = poller, .size = size};
    mailbox->peers = calloc((size_t)size, sizeof(cc_peer_t *));
    if (!mailbox->peers)
        return cc_fail_no_memory("the list of peers");
    ccomm_status_t status = cc_losses_init(&mailbox->losses, size);
    if (status != CCOMM_OK) {
        free(mailbox->peers);
        return status;
    }
    cc_list_init(&mailbox->petitions);
    pthread_mutex_init(&mailbox->lock, NULL);
    cc_cond_init(&mailbox->changed);
    cc_list_init(&mailbox->requests);
    return CCOMM_OK;
}

bool cc_peer_receipt_is_due(const cc_peer_t *peer)
{
    return peer->bytes_received - peer->bytes_reported >= CCOMM_MAX_UNRECEIVED_BYTES / 64;
}

void cc_peer_clear_inboxes(cc_peer_t *peer)
{
    for (int space = 0; space < CC_SPACE_COUNT; space++)
        cc_frames_free(&peer->inboxes[space]);
}

void cc_mailbox_destroy(cc_mailbox_t *mailbox)
{
    for (int rank = 0; rank < mailbox->size; rank++) {
        cc_peer_t *peer = mailbox->peers[rank];
        if (!peer)
            continue;
        cc_peer_clear_inboxes(peer);
        cc_frames_free(&peer->outbox);
        free(peer);
    }
    free(mailbox->peers);
    cc_losses_destroy(&mailbox->losses);
    pthread_cond_destroy(&mailbox->changed);
    pthread_mutex_destroy(&mailbox->lock);
}

cc_peer_t *cc_mailbox_peer(cc_mailbox_t *mailbox, int rank)
{
    if (mailbox->peers[rank])
        return mailbox->peers[rank];
    cc_peer_t *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    peer->rank = rank;
    for (int space = 0; space < CC_SPACE_COUNT; space++)
        cc_list_init(&peer->inboxes[space]);
    cc_list_init(&peer->outbox);
    cc_list_init(&peer->request);
    cc_list_init(&peer->active);
    mailbox->peers[rank] = peer;
    return peer;
}

void cc_mailbox_announce(cc_mailbox_t *mailbox)
{
    mailbox->events++;
    pthread_cond_broadcast(&mailbox->changed);
}

void cc_mailbox_request(cc_mailbox_t *mailbox, cc_peer_t *peer)
{
    peer->wanted = true;
    if (cc_list_empty(&mailbox->requests))
        cc_poller_wake(mailbox->poller);
    if (cc_list_empty(&peer->request))
        cc_list_append(&mailbox->requests, &peer->request);
}

bool cc_mailbox_part(cc_mailbox_t *mailbox, cc_peer_t *peer, cc_peer_state_t state,
                     const char *reason)
{
    if (peer->state != CC_PEER_PRESENT)
        return false;
    peer->state = state;
    snprintf(peer->reason, sizeof peer->reason, "%s", reason);
    cc_mailbox_announce(mailbox);
    return true;
}
