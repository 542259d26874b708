#include "core/watch.h"

#include <stdlib.h>
#include <string.h>

#include "core/errors.h"
#include "core/handle.h"

CCOMM_STATIC_ASSERT(sizeof(cc_identity_t) == sizeof(uint64_t));
CCOMM_STATIC_ASSERT(CCOMM_MAX_RANKS - 1 <= UINT16_MAX);

#define CHECK_FIXED_WORD(type, field, word) \
    CCOMM_STATIC_ASSERT(offsetof(ccomm_impl_##type##_t, field) == (word) * sizeof(uint64_t))
CHECK_FIXED_WORD(state, poison, CCOMM_IMPL_STATE_POISON);
CHECK_FIXED_WORD(state, identity, CCOMM_IMPL_STATE_IDENTITY);
CHECK_FIXED_WORD(state, fault, CCOMM_IMPL_STATE_FAULT);
CHECK_FIXED_WORD(state, fault_lock, CCOMM_IMPL_STATE_FAULT_LOCK);
CHECK_FIXED_WORD(fault, status, CCOMM_IMPL_FAULT_STATUS);
CHECK_FIXED_WORD(fault, cause, CCOMM_IMPL_FAULT_CAUSE);
CHECK_FIXED_WORD(fault, identity, CCOMM_IMPL_FAULT_IDENTITY);
CHECK_FIXED_WORD(fault, expected, CCOMM_IMPL_FAULT_EXPECTED);

typedef struct departure {
    cc_list_t node;
    int peer;
    cc_departure_t how;
    char reason[];
} departure_t;

static const departure_t *find_departure(const cc_comm_t *comm, int peer)
{
    CC_LIST_EACH (node, &comm->departures) {
        const departure_t *departure = CC_CONTAINER(node, departure_t, node);
        if (departure->peer == peer)
            return departure;
    }
    return NULL;
}

static bool waits_for(const cc_watch_t *watch, int peer)
{
    return watch->identity.medium != CC_MEDIUM_BARRIER && watch->identity.peer == peer;
}

/* The first reason stays, but an abort overrides it: busy kernels look for that one alone. */
static void raise_stop(uint64_t *word, ccomm_status_t status)
{
    if (status == CCOMM_ERR_ABORTED || __atomic_load_n(word, __ATOMIC_RELAXED) == CCOMM_OK)
        __atomic_store_n(word, status, __ATOMIC_RELEASE);
}

static void stop_channel(ccomm_impl_host_state_t *monitor, ccomm_status_t status, bool port)
{
    raise_stop(&monitor->stop, status);
    if (port)
        raise_stop(&monitor->port_stop, status);
}

static void stop_watch(cc_watch_t *watch, ccomm_status_t status, bool ports)
{
    for (uint32_t i = 0; i < watch->count; i++)
        stop_channel(&watch->monitors[i], status, ports);
}

static void set_timeout(cc_watch_t *watch, uint64_t timeout)
{
    for (uint32_t i = 0; i < watch->count; i++)
        __atomic_store_n(&watch->monitors[i].timeout_ns, timeout, __ATOMIC_RELAXED);
}

/* Made with the first channel, so a communicator that only sends messages takes no GPU memory. */
static ccomm_status_t open_fault_record(cc_comm_t *comm, uint64_t deadline)
{
    ccomm_status_t status = CCOMM_OK;
    if (!comm->election.address)
        status = cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_DEVICE], sizeof(uint64_t), NULL,
                                deadline, &comm->election);
    if (status == CCOMM_OK && !comm->fault_record.address)
        status = cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_HOST], sizeof(ccomm_impl_fault_t), NULL,
                                deadline, &comm->fault_record);
    return status;
}

uint64_t *cc_watch_device_address(const cc_watch_t *watch, const uint64_t *word)
{
    const cc_piece_t *piece = &watch->monitor_piece;
    return (void *)(piece->address + ((const char *)word - piece->host));
}

/* Gives the channels' states as they start, or null. The caller frees them. */
static ccomm_impl_state_t *make_states(const cc_watch_t *watch, uint64_t poison)
{
    ccomm_impl_state_t *states = malloc(watch->count * sizeof *states);
    ccomm_impl_host_state_t *monitors = (void *)watch->monitor_piece.address;
    for (uint32_t i = 0; states && i < watch->count; i++) {
        states[i] = (ccomm_impl_state_t){
            .poison = poison,
            .signals_sent = watch->start,
            .signals_taken = watch->start,
            .rounds_sent = watch->start,
            .rounds_taken = watch->start,
            .known_credit = watch->start,
            .head = watch->start,
            .known_tail = watch->start,
            .host_state = &monitors[i],
            .fault = (void *)watch->comm->fault_record.address,
            .fault_lock = (void *)watch->comm->election.address,
        };
        cc_identity_t identity = watch->identity;
        identity.number += i;
        memcpy(&states[i].identity, &identity, sizeof identity);
    }
    return states;
}

static ccomm_status_t open_states(cc_watch_t *watch, uint64_t deadline)
{
    for (uint32_t i = 0; i < watch->count; i++)
        watch->monitors[i].tail = watch->monitors[i].completed = watch->start;
    ccomm_impl_state_t *states = make_states(watch, CCOMM_OK);
    if (!states)
        return cc_fail_no_memory("channels");
    ccomm_status_t status =
        cc_arena_alloc_state(&watch->comm->arenas[CCOMM_MEMORY_DEVICE],
                             watch->count * sizeof *states, states, deadline, &watch->state_piece);
    watch->states = (void *)watch->state_piece.address;
    free(states);
    return status;
}

/*
 * Makes a forked child's calls on a CPU rank's channels fail at once. By now the child has private
 * copies of these words, so the parent's channels go on. A child cannot run GPU kernels at all.
 */
static void poison_in_child(cc_fork_hook_t *hook)
{
    cc_watch_t *watch = CC_CONTAINER(hook, cc_watch_t, fork_hook);
    if (cc_device_info(watch->comm->context->device)->kind != CCOMM_DEVICE_CPU ||
        !cc_fork_mappings_are_writable())
        return;
    stop_watch(watch, CCOMM_ERR_ABORTED, true);
    for (uint32_t i = 0; i < watch->count; i++)
        watch->states[i].poison = CCOMM_ERR_INVALID;
}

/* If this fails, closing the watch sets its slab aside for good, which is as safe. */
static void poison_states(cc_watch_t *watch)
{
    ccomm_impl_state_t *states = make_states(watch, CCOMM_IMPL_CLOSED_POISON);
    watch->is_poisoned =
        states && cc_piece_write(&watch->state_piece, states, watch->count * sizeof *states,
                                 cc_deadline_after(CC_LINGER)) == CCOMM_OK;
    free(states);
}

static void enlist(cc_watch_t *watch)
{
    cc_comm_t *comm = watch->comm;
    cc_fork_lock();
    cc_fork_add_hook(&watch->fork_hook, poison_in_child);
    cc_fork_unlock();
    pthread_mutex_lock(&comm->lock);
    comm->fault = (const void *)comm->fault_record.host;
    cc_list_append(&comm->watches, &watch->node);
    set_timeout(watch, comm->timeout);
    const departure_t *departure = find_departure(comm, watch->identity.peer);
    if (departure && waits_for(watch, departure->peer))
        stop_watch(watch, CCOMM_ERR_PEER_LOST, departure->how != CC_PEER_CLOSED);
    if (comm->stopped)
        stop_watch(watch, CCOMM_ERR_ABORTED, true);
    pthread_mutex_unlock(&comm->lock);
}

ccomm_status_t cc_watch_open(cc_comm_t *comm, cc_identity_t identity, uint32_t count,
                             uint64_t start, cc_watch_t *watch)
{
    if (comm->next_channel > INT32_MAX - count)
        comm->next_channel = 0;
    identity.number = comm->next_channel;
    *watch = (cc_watch_t){
        .comm = comm, .identity = identity, .count = count, .start = start, .healthy_at = cc_now()};

    uint64_t deadline = cc_deadline_after(comm->setup_timeout);
    ccomm_status_t status = open_fault_record(comm, deadline);
    if (status == CCOMM_OK)
        status =
            cc_arena_alloc_state(&comm->arenas[CCOMM_MEMORY_HOST], count * sizeof *watch->monitors,
                                 NULL, deadline, &watch->monitor_piece);
    watch->monitors = (void *)watch->monitor_piece.host;
    if (status == CCOMM_OK)
        status = open_states(watch, deadline);
    if (status != CCOMM_OK) {
        cc_piece_free(&watch->monitor_piece, CC_IDLE);
        *watch = (cc_watch_t){0};
        return status;
    }
    comm->next_channel += count;
    enlist(watch);
    return CCOMM_OK;
}

void cc_watch_close(cc_watch_t *watch, cc_usage_t usage)
{
    if (!watch->comm)
        return;
    cc_fork_lock();
    cc_list_remove(&watch->fork_hook.node);
    cc_fork_unlock();
    pthread_mutex_lock(&watch->comm->lock);
    /* While what is known about this channel can still go into the message. */
    cc_comm_collect_fault(watch->comm);
    cc_list_remove(&watch->node);
    pthread_mutex_unlock(&watch->comm->lock);
    /* The write that should have poisoned the states may still land. */
    if (watch->closed && !watch->is_poisoned)
        usage |= CC_TRANSFERS_PENDING;
    if (watch->is_poisoned && usage == CC_IDLE) {
        cc_piece_quarantine(&watch->state_piece);
        cc_piece_quarantine(&watch->monitor_piece);
    } else {
        cc_piece_free(&watch->state_piece, usage);
        cc_piece_free(&watch->monitor_piece, usage);
    }
    free(watch->loss);
    *watch = (cc_watch_t){0};
}

void cc_watch_mark_closed(cc_watch_t *watch, cc_usage_t usage)
{
    if (usage == CC_IDLE)
        poison_states(watch);
    pthread_mutex_lock(&watch->comm->lock);
    watch->closed = true;
    pthread_mutex_unlock(&watch->comm->lock);
}

bool cc_watch_peer_closed(cc_watch_t *watch)
{
    pthread_mutex_lock(&watch->comm->lock);
    bool closed = watch->peer_closed;
    pthread_mutex_unlock(&watch->comm->lock);
    return closed;
}

/* If the notice cannot go, the peer is gone or its waits will meet their deadline. */
void cc_watch_announce_close(const cc_watch_t *watch, uint32_t peer_number, bool may_write)
{
    cc_writer_t notice = {0};
    /* The usual notice is empty, which reads as CC_NOTICE_SET_CLOSED and needs no memory. */
    if (may_write)
        cc_write_u32(&notice, CC_NOTICE_SET_CLOSED_WITH_WRITES);
    cc_bootstrap_post(watch->comm->bootstrap, watch->identity.peer, CC_SPACE_NOTICE, peer_number,
                      &notice);
}

static cc_watch_t *find_watch(const cc_comm_t *comm, int peer, uint32_t number)
{
    CC_LIST_EACH (node, &comm->watches) {
        cc_watch_t *watch = CC_CONTAINER(node, cc_watch_t, node);
        if (waits_for(watch, peer) && number - watch->identity.number < watch->count)
            return watch;
    }
    return NULL;
}

void cc_watch_note_closed(cc_comm_t *comm, int peer, uint32_t number, bool may_write)
{
    pthread_mutex_lock(&comm->lock);
    cc_watch_t *watch = find_watch(comm, peer, number);
    if (watch) {
        watch->peer_closed = !may_write;
        stop_watch(watch, CCOMM_ERR_PEER_LOST, false);
    }
    pthread_mutex_unlock(&comm->lock);
}

bool cc_watch_is_healthy(cc_watch_t *watch)
{
    cc_comm_t *comm = watch->comm;
    pthread_mutex_lock(&comm->lock);
    cc_comm_collect_fault(comm);
    bool only_stopped = comm->error.status == CCOMM_ERR_ABORTED && comm->error.channel >= 0;
    bool healthy = (comm->failure.status == CCOMM_OK || only_stopped) && !watch->peer_closed &&
                   !cc_watch_loss(comm, watch->identity);
    pthread_mutex_unlock(&comm->lock);
    return healthy;
}

void cc_watch_fail_port(cc_watch_t *watch, uint32_t index, ccomm_status_t status)
{
    cc_comm_t *comm = watch->comm;
    cc_identity_t identity = watch->identity;
    identity.number += index;
    /* A peer may rightly leave while credit is on its way, so its loss counts only if it is felt.
     */
    if (status != CCOMM_ERR_PEER_LOST) {
        cc_describe("rank %d's transfer with rank %d on %s failed: %s", comm->rank, identity.peer,
                    cc_identity_text(identity).text, ccomm_last_error());
        cc_comm_record(comm, (ccomm_error_t){.status = status,
                                             .peer = identity.peer,
                                             .channel = (int)identity.number});
    }
    pthread_mutex_lock(&comm->lock);
    if (status == CCOMM_ERR_PEER_LOST && !watch->loss)
        watch->loss = strdup(ccomm_last_error());
    stop_channel(&watch->monitors[index], status, true);
    pthread_mutex_unlock(&comm->lock);
}

void cc_watch_stop(cc_watch_t *watch, bool ports)
{
    pthread_mutex_lock(&watch->comm->lock);
    stop_watch(watch, CCOMM_ERR_ABORTED, ports);
    pthread_mutex_unlock(&watch->comm->lock);
}

void cc_watch_stop_all(cc_comm_t *comm, bool ports)
{
    pthread_mutex_lock(&comm->lock);
    comm->stopped = true;
    cc_comm_acknowledge(comm);
    CC_LIST_EACH (node, &comm->watches)
        stop_watch(CC_CONTAINER(node, cc_watch_t, node), CCOMM_ERR_ABORTED, ports);
    pthread_mutex_unlock(&comm->lock);
}

void cc_comm_lose_peer(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason)
{
    size_t reason_bytes = strlen(reason) + 1;
    departure_t *departure = malloc(sizeof *departure + reason_bytes);
    if (departure) {
        *departure = (departure_t){.peer = peer, .how = how};
        memcpy(departure->reason, reason, reason_bytes);
    }
    pthread_mutex_lock(&comm->lock);
    comm->peer_has_aborted |= how == CC_PEER_ABORTED;
    pthread_mutex_unlock(&comm->lock);
    if (how != CC_PEER_CLOSED) {
        cc_describe("%s", reason);
        cc_comm_record(comm,
                       (ccomm_error_t){.status = CCOMM_ERR_PEER_LOST, .peer = peer, .channel = -1});
    }

    pthread_mutex_lock(&comm->lock);
    if (departure)
        cc_list_append(&comm->departures, &departure->node);
    CC_LIST_EACH (node, &comm->watches) {
        cc_watch_t *watch = CC_CONTAINER(node, cc_watch_t, node);
        if (waits_for(watch, peer))
            stop_watch(watch, CCOMM_ERR_PEER_LOST, how != CC_PEER_CLOSED);
    }
    pthread_mutex_unlock(&comm->lock);
}

void cc_comm_forget_departures(cc_comm_t *comm)
{
    for (cc_list_t *node; (node = cc_list_take(&comm->departures));)
        free(CC_CONTAINER(node, departure_t, node));
}

void cc_watch_note_health(cc_watch_t *watch)
{
    const ccomm_impl_fault_t *fault = (const void *)watch->comm->fault_record.host;
    uint64_t now = cc_now();
    if (__atomic_load_n(&fault->status, __ATOMIC_RELAXED) == CCOMM_OK)
        atomic_store_explicit(&watch->healthy_at, now, memory_order_relaxed);
}

uint64_t cc_watch_healthy_at(const cc_comm_t *comm, cc_identity_t identity)
{
    const cc_watch_t *watch = find_watch(comm, identity.peer, identity.number);
    return watch ? watch->healthy_at : comm->created_at;
}

const char *cc_watch_loss(const cc_comm_t *comm, cc_identity_t identity)
{
    const departure_t *departure = find_departure(comm, identity.peer);
    if (departure)
        return departure->reason;
    const cc_watch_t *watch = find_watch(comm, identity.peer, identity.number);
    return watch && !watch->peer_closed ? watch->loss : NULL;
}

ccomm_status_t ccomm_comm_set_timeout(ccomm_comm_t *handle, uint64_t timeout_ns)
{
    if (timeout_ns == 0)
        return cc_fail(CCOMM_ERR_INVALID, "the timeout is 0: give nanoseconds, or CCOMM_NEVER");
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&comm->lock);
    comm->timeout = timeout_ns;
    CC_LIST_EACH (node, &comm->watches)
        set_timeout(CC_CONTAINER(node, cc_watch_t, node), timeout_ns);
    pthread_mutex_unlock(&comm->lock);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}
