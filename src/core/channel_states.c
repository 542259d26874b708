#include "core/channel_states.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/handle.h"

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

cc_identity_text_t cc_identity_text(cc_identity_t identity)
{
    static const char *const names[] = {
        [CC_TYPE_MEMORY] = "memory channel",  [CC_TYPE_PORT] = "port channel",
        [CC_TYPE_PACKETS] = "packet channel", [CC_TYPE_PIPE] = "pipe stream",
        [CC_TYPE_BARRIER] = "block barrier",
    };
    /* A kernel's stray store could have put any value in the identity. */
    const char *name = identity.type <= CC_TYPE_BARRIER ? names[identity.type] : "channel";
    cc_identity_text_t result = {{0}};
    if (identity.link == CCOMM_LINK_AUTO || identity.link >= CC_LINK_COUNT)
        snprintf(result.text, sizeof result.text, "%s %" PRIu32, name, identity.number);
    else
        snprintf(result.text, sizeof result.text, "%s %" PRIu32 " (%s)", name, identity.number,
                 cc_link_names[identity.link]);
    return result;
}

static const departure_t *find_departure(const cc_comm_t *comm, int peer)
{
    CC_LIST_EACH (node, &comm->departures) {
        const departure_t *departure = CC_CONTAINER(node, departure_t, node);
        if (departure->peer == peer)
            return departure;
    }
    return NULL;
}

static bool waits_for(const cc_channel_states_t *states, int peer)
{
    return states->identity.type != CC_TYPE_BARRIER && states->identity.peer == peer;
}

/*
 * A stop word keeps its first status, except that an abort overrides it, because a kernel that is
 * not waiting looks for that status alone.
 */
static void raise_stop(uint64_t *word, ccomm_status_t status)
{
    if (status == CCOMM_ERR_ABORTED || __atomic_load_n(word, __ATOMIC_RELAXED) == CCOMM_OK)
        __atomic_store_n(word, status, __ATOMIC_RELEASE);
}

static void stop_channel(ccomm_impl_host_state_t *host_state, ccomm_status_t status, bool port)
{
    raise_stop(&host_state->stop, status);
    if (port)
        raise_stop(&host_state->port_stop, status);
}

static void stop_channels(cc_channel_states_t *states, ccomm_status_t status, bool ports)
{
    for (uint32_t i = 0; i < states->count; i++)
        stop_channel(&states->host[i], status, ports);
}

static void set_timeout(cc_channel_states_t *states, uint64_t timeout)
{
    for (uint32_t i = 0; i < states->count; i++)
        __atomic_store_n(&states->host[i].timeout_ns, timeout, __ATOMIC_RELAXED);
}

/*
 * The record is made with the first channel, so that a communicator which only sends host messages
 * takes no GPU memory.
 */
static ccomm_status_t open_fault_record(cc_comm_t *comm, uint64_t deadline)
{
    ccomm_status_t status = CCOMM_OK;
    if (!comm->fault_lock.address)
        status = cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_DEVICE], sizeof(uint64_t), NULL,
                                deadline, &comm->fault_lock);
    if (status == CCOMM_OK && !comm->fault_record.address)
        status = cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_HOST], sizeof(ccomm_impl_fault_t), NULL,
                                deadline, &comm->fault_record);
    return status;
}

uint64_t *cc_states_device_address(const cc_channel_states_t *states, const uint64_t *word)
{
    const cc_arena_chunk_t *chunk = &states->host_chunk;
    return (void *)(chunk->address + ((const char *)word - chunk->host));
}

/* Gives the initial states in host memory, which the caller frees, or null if memory ran out. */
static ccomm_impl_state_t *make_states(const cc_channel_states_t *states, uint64_t poison)
{
    ccomm_impl_state_t *initial = malloc(states->count * sizeof *initial);
    ccomm_impl_host_state_t *host = (void *)states->host_chunk.address;
    for (uint32_t i = 0; initial && i < states->count; i++) {
        initial[i] = (ccomm_impl_state_t){
            .poison = poison,
            .signals_sent = states->start,
            .signals_taken = states->start,
            .rounds_sent = states->start,
            .rounds_taken = states->start,
            .known_credit = states->start,
            .head = states->start,
            .known_tail = states->start,
            .host_state = &host[i],
            .fault = (void *)states->comm->fault_record.address,
            .fault_lock = (void *)states->comm->fault_lock.address,
        };
        cc_identity_t identity = states->identity;
        identity.number += i;
        memcpy(&initial[i].identity, &identity, sizeof identity);
    }
    return initial;
}

static ccomm_status_t open_device_states(cc_channel_states_t *states, uint64_t deadline)
{
    for (uint32_t i = 0; i < states->count; i++)
        states->host[i].tail = states->host[i].completed = states->host[i].handed_over =
            states->start;
    ccomm_impl_state_t *initial = make_states(states, CCOMM_OK);
    if (!initial)
        return cc_fail_no_memory("channels");
    ccomm_status_t status = cc_arena_alloc_state(&states->comm->arenas[CCOMM_MEMORY_DEVICE],
                                                 states->count * sizeof *initial, initial, deadline,
                                                 &states->device_chunk);
    states->device = (void *)states->device_chunk.address;
    free(initial);
    return status;
}

/*
 * Makes a forked child's calls on a CPU rank's channels fail at once. By now the child has private
 * copies of these words, so the parent's channels go on. A child cannot run GPU kernels at all.
 */
static void poison_in_child(cc_fork_hook_t *hook)
{
    cc_channel_states_t *states = CC_CONTAINER(hook, cc_channel_states_t, fork_hook);
    if (cc_device_info(states->comm->context->device)->kind != CCOMM_DEVICE_CPU ||
        !cc_fork_mappings_are_writable())
        return;
    stop_channels(states, CCOMM_ERR_ABORTED, true);
    for (uint32_t i = 0; i < states->count; i++)
        states->device[i].poison = CCOMM_ERR_INVALID;
}

/* If this fails, cc_states_close() sets the slab aside for good, which is just as safe. */
static void poison_states(cc_channel_states_t *states)
{
    ccomm_impl_state_t *initial = make_states(states, CCOMM_IMPL_CLOSED_POISON);
    states->is_poisoned =
        initial && cc_arena_write(&states->device_chunk, initial, states->count * sizeof *initial,
                                  cc_deadline_after(CC_CLOSE_GRACE)) == CCOMM_OK;
    free(initial);
}

/* Adds new channels to the communicator, and applies any stop that came before them. */
static void enlist(cc_channel_states_t *states)
{
    cc_comm_t *comm = states->comm;
    cc_fork_lock();
    cc_fork_add_hook(&states->fork_hook, poison_in_child);
    cc_fork_unlock();
    pthread_mutex_lock(&comm->lock);
    comm->fault = (const void *)comm->fault_record.host;
    cc_list_append(&comm->channel_states, &states->node);
    set_timeout(states, comm->timeout);
    const departure_t *departure = find_departure(comm, states->identity.peer);
    if (departure && waits_for(states, departure->peer))
        stop_channels(states, CCOMM_ERR_PEER_LOST, departure->how != CC_PEER_CLOSED);
    if (comm->stopped)
        stop_channels(states, CCOMM_ERR_ABORTED, true);
    pthread_mutex_unlock(&comm->lock);
}

ccomm_status_t cc_states_open(cc_comm_t *comm, cc_identity_t identity, uint32_t count,
                              uint64_t start, cc_channel_states_t *states)
{
    if (comm->next_channel > INT32_MAX - count)
        comm->next_channel = 0;
    identity.number = comm->next_channel;
    *states = (cc_channel_states_t){
        .comm = comm, .identity = identity, .count = count, .start = start, .healthy_at = cc_now()};

    uint64_t deadline = cc_deadline_after(comm->setup_timeout);
    ccomm_status_t status = open_fault_record(comm, deadline);
    if (status == CCOMM_OK)
        status =
            cc_arena_alloc_state(&comm->arenas[CCOMM_MEMORY_HOST], count * sizeof *states->host,
                                 NULL, deadline, &states->host_chunk);
    states->host = (void *)states->host_chunk.host;
    if (status == CCOMM_OK)
        status = open_device_states(states, deadline);
    if (status != CCOMM_OK) {
        cc_arena_free(&states->host_chunk, CC_IDLE);
        *states = (cc_channel_states_t){0};
        return status;
    }
    comm->next_channel += count;
    enlist(states);
    return CCOMM_OK;
}

void cc_states_close(cc_channel_states_t *states, cc_usage_t usage)
{
    if (!states->comm)
        return;
    cc_fork_lock();
    cc_list_remove(&states->fork_hook.node);
    cc_fork_unlock();
    pthread_mutex_lock(&states->comm->lock);
    cc_list_remove(&states->node);
    pthread_mutex_unlock(&states->comm->lock);
    /* The write that should have poisoned the states may still land. */
    if (states->closed && !states->is_poisoned)
        usage |= CC_TRANSFERS_PENDING;
    if (states->is_poisoned && usage == CC_IDLE) {
        cc_arena_quarantine(&states->device_chunk);
        cc_arena_quarantine(&states->host_chunk);
    } else {
        cc_arena_free(&states->device_chunk, usage);
        cc_arena_free(&states->host_chunk, usage);
    }
    free(states->loss);
    *states = (cc_channel_states_t){0};
}

void cc_states_mark_closed(cc_channel_states_t *states, cc_usage_t usage)
{
    if (usage == CC_IDLE)
        poison_states(states);
    pthread_mutex_lock(&states->comm->lock);
    states->closed = true;
    pthread_mutex_unlock(&states->comm->lock);
}

bool cc_states_peer_closed(cc_channel_states_t *states)
{
    pthread_mutex_lock(&states->comm->lock);
    bool closed = states->peer_closed;
    pthread_mutex_unlock(&states->comm->lock);
    return closed;
}

/* A failure to send is ignored: either the peer is gone, or its waits will reach their deadline. */
void cc_states_announce_close(const cc_channel_states_t *states, uint32_t peer_number,
                              bool may_write)
{
    cc_writer_t notice = {0};
    /* The usual notice is empty, which reads as CC_NOTICE_SET_CLOSED and needs no memory. */
    if (may_write)
        cc_write_u32(&notice, CC_NOTICE_SET_CLOSED_WITH_WRITES);
    cc_bootstrap_post(states->comm->bootstrap, states->identity.peer, CC_SPACE_NOTICE, peer_number,
                      &notice);
}

static cc_channel_states_t *find_states(const cc_comm_t *comm, int peer, uint32_t number)
{
    CC_LIST_EACH (node, &comm->channel_states) {
        cc_channel_states_t *states = CC_CONTAINER(node, cc_channel_states_t, node);
        if (waits_for(states, peer) && number - states->identity.number < states->count)
            return states;
    }
    return NULL;
}

void cc_states_note_closed(cc_comm_t *comm, int peer, uint32_t number, bool may_write)
{
    pthread_mutex_lock(&comm->lock);
    cc_channel_states_t *states = find_states(comm, peer, number);
    if (states) {
        states->peer_closed = !may_write;
        stop_channels(states, CCOMM_ERR_PEER_LOST, false);
    }
    pthread_mutex_unlock(&comm->lock);
}

void cc_states_stop(cc_channel_states_t *states, bool ports)
{
    pthread_mutex_lock(&states->comm->lock);
    stop_channels(states, CCOMM_ERR_ABORTED, ports);
    pthread_mutex_unlock(&states->comm->lock);
}

void cc_states_stop_all(cc_comm_t *comm, bool ports)
{
    CC_LIST_EACH (node, &comm->channel_states)
        stop_channels(CC_CONTAINER(node, cc_channel_states_t, node), CCOMM_ERR_ABORTED, ports);
}

void cc_states_note_departure(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason)
{
    size_t reason_bytes = strlen(reason) + 1;
    departure_t *departure = malloc(sizeof *departure + reason_bytes);
    if (departure) {
        *departure = (departure_t){.peer = peer, .how = how};
        memcpy(departure->reason, reason, reason_bytes);
    }
    pthread_mutex_lock(&comm->lock);
    if (departure)
        cc_list_append(&comm->departures, &departure->node);
    CC_LIST_EACH (node, &comm->channel_states) {
        cc_channel_states_t *states = CC_CONTAINER(node, cc_channel_states_t, node);
        if (waits_for(states, peer))
            stop_channels(states, CCOMM_ERR_PEER_LOST, how != CC_PEER_CLOSED);
    }
    pthread_mutex_unlock(&comm->lock);
}

void cc_comm_free_departures(cc_comm_t *comm)
{
    for (cc_list_t *node; (node = cc_list_take(&comm->departures));)
        free(CC_CONTAINER(node, departure_t, node));
}

void cc_states_note_health(cc_channel_states_t *states)
{
    const ccomm_impl_fault_t *fault = (const void *)states->comm->fault_record.host;
    uint64_t now = cc_now();
    if (__atomic_load_n(&fault->status, __ATOMIC_RELAXED) == CCOMM_OK)
        atomic_store_explicit(&states->healthy_at, now, memory_order_relaxed);
}

uint64_t cc_states_healthy_at(const cc_comm_t *comm, cc_identity_t identity)
{
    const cc_channel_states_t *states = find_states(comm, identity.peer, identity.number);
    return states ? states->healthy_at : comm->created_at;
}

bool cc_states_awaited_handler(const cc_comm_t *comm, cc_identity_t identity,
                               const uint64_t *position)
{
    const cc_channel_states_t *states = find_states(comm, identity.peer, identity.number);
    if (!states)
        return false;
    const ccomm_impl_host_state_t *host = &states->host[identity.number - states->identity.number];
    uint64_t finished = position ? *position : __atomic_load_n(&host->completed, __ATOMIC_RELAXED);
    return (int64_t)(__atomic_load_n(&host->handed_over, __ATOMIC_RELAXED) - finished) > 0;
}

const char *cc_states_loss(const cc_comm_t *comm, cc_identity_t identity)
{
    const departure_t *departure = find_departure(comm, identity.peer);
    if (departure)
        return departure->reason;
    const cc_channel_states_t *states = find_states(comm, identity.peer, identity.number);
    return states && !states->peer_closed ? states->loss : NULL;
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
    CC_LIST_EACH (node, &comm->channel_states)
        set_timeout(CC_CONTAINER(node, cc_channel_states_t, node), timeout_ns);
    pthread_mutex_unlock(&comm->lock);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

void cc_states_stop_port(cc_channel_states_t *states, uint32_t index, ccomm_status_t status)
{
    cc_comm_t *comm = states->comm;
    pthread_mutex_lock(&comm->lock);
    if (status == CCOMM_ERR_PEER_LOST && !states->loss)
        states->loss = strdup(ccomm_last_error());
    stop_channel(&states->host[index], status, true);
    pthread_mutex_unlock(&comm->lock);
}

static uint64_t peek(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

ccomm_channel_info_t cc_states_inspect(const cc_channel_states_t *states, uint32_t index)
{
    const ccomm_impl_host_state_t *host_state = &states->host[index];
    cc_identity_t identity = states->identity;
    identity.number += index;
    bool is_barrier = identity.type == CC_TYPE_BARRIER;
    bool is_port = identity.link != CCOMM_LINK_AUTO;
    uint64_t poison = peek(&host_state->poison);
    /* This is read before the tail, so that it never seems to be ahead of the tail. */
    uint64_t completed = peek(&host_state->completed);
    ccomm_channel_info_t info = {
        .struct_size = sizeof info,
        .kind = is_port ? CCOMM_CHANNEL_PORT : CCOMM_CHANNEL_MEMORY,
        .link = (ccomm_link_t)identity.link,
        .peer = is_barrier ? -1 : identity.peer,
        .count = (int)states->count,
        .channel = (int)identity.number,
        .status = (ccomm_status_t)(poison ? poison : peek(&host_state->stop)),
        .posted = peek(&host_state->tail) - states->start,
        .completed = completed - states->start,
        .expected = peek(&host_state->awaited),
        .seen = peek(&host_state->seen),
        .waited_ns = peek(&host_state->waited_ns),
    };
    CCOMM_STATIC_ASSERT(sizeof info.name == sizeof(cc_identity_text_t));
    memcpy(info.name, cc_identity_text(identity).text, sizeof info.name);
    return info;
}

static ccomm_status_t inspect_all(cc_comm_t *comm, ccomm_channel_info_t **infos, size_t *count)
{
    size_t total = 1;
    pthread_mutex_lock(&comm->lock);
    CC_LIST_EACH (node, &comm->channel_states)
        total += CC_CONTAINER(node, cc_channel_states_t, node)->count;
    *infos = malloc(total * sizeof **infos);
    *count = 0;
    CC_LIST_EACH (node, &comm->channel_states) {
        const cc_channel_states_t *states = CC_CONTAINER(node, cc_channel_states_t, node);
        for (uint32_t i = 0; *infos && !states->closed && i < states->count; i++)
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): `total` counted these. */
            (*infos)[(*count)++] = cc_states_inspect(states, i);
    }
    pthread_mutex_unlock(&comm->lock);
    return *infos ? CCOMM_OK : cc_fail_no_memory("a list of channels");
}

ccomm_status_t ccomm_comm_list_channels(ccomm_comm_t *handle, ccomm_channel_visit_fn visit,
                                        void *data)
{
    if (!visit)
        return cc_fail_null("visit");
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    ccomm_channel_info_t *infos;
    size_t count;
    ccomm_status_t status = inspect_all(comm, &infos, &count);
    cc_handle_unuse(handle);
    for (size_t i = 0; i < count; i++)
        visit(data, &infos[i]);
    free(infos);
    return status;
}
