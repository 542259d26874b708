#include "bootstrap/search.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"

#define LONGEST_REDIAL_PAUSE (200 * CC_MILLISECOND)

/* After one listener's refusal, the time that the root has to answer at another address or port. */
#define REFUSAL_GRACE CC_SECOND

/*
 * A one-off place's addresses are dialled in order, so that ranks that can all reach one agree on
 * it. One that does not connect gets a short lead over the next, and one that does a longer lead.
 * If some fail, the rest get time for TCP's first three retransmissions.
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

/* A dial has connected if its hello has left. */
static bool has_connected(const cc_root_search_t *search)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++) {
        const cc_handshake_t *dial = &search->dials[i];
        if (dial->sock && (dial->challenged || cc_list_empty(&dial->sock->output)))
            return true;
    }
    return false;
}

/* When dial_more() is next due. */
static uint64_t next_dial_time(const cc_root_search_t *search)
{
    size_t open = open_dials(search);
    if (!search->root_address->single_use) {
        if (search->dialled_at == 0)
            return 0;
        if (open > 0 && open == dial_count(search))
            return CCOMM_NEVER;
        /* The wait grows with the time waited, so it is never a large part of it. */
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
    /* With several addresses, this host may lack the family of one. */
    if (status == CCOMM_ERR_PEER_LOST ||
        (status == CCOMM_ERR_SYSTEM && search->address_count > 1)) {
        note_dial_error(search);
        return CCOMM_OK;
    }
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

/* Rank 0 may be yet to listen, but a one-off root that does not answer never will. */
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

/* Dials every port at once, so that a foreign listener that stays silent holds nothing up. */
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
    /* A scheduler may publish rank 0's name only after the others have started. */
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
 * Whether the listener that refused should be passed over. In a range of ports, this job's root may
 * yet come to listen beside it. On this host, that root would have recognised the rank's user. A
 * listener on another host is taken for another job's if it claims another uid.
 */
static bool may_be_another_jobs(const cc_root_search_t *search, const cc_handshake_t *dial)
{
    if (search->root_address->port_count == 1)
        return search->root_address->single_use;
    return cc_address_is_own(&dial->address) ||
           (dial->challenged && dial->challenge.user != geteuid() && !dial->lacks_token_file);
}

/* A refusal that is not sealed may be a stranger's, so it counts only where no root can follow. */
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

ccomm_status_t cc_root_search_step(cc_root_search_t *search, cc_framed_socket_t **sock,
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

void cc_root_search_watch(cc_root_search_t *search, cc_poller_t *poller)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++)
        if (search->dials[i].sock)
            cc_framed_socket_watch(search->dials[i].sock, poller);
    cc_poller_until(poller, next_dial_time(search));
}

void cc_root_search_end(cc_root_search_t *search)
{
    for (size_t i = 0; search->dials && i < dial_count(search); i++)
        cc_framed_socket_close(&search->dials[i].sock);
    free(search->dials);
    search->dials = NULL;
}
