/*
 * Local regions, which one rank registers alone. Each has an index that is private to its owner.
 *
 * The ranks talk by active messages, so a peer needs no call of its own, and all the work that
 * could take long runs on the handlers' thread:
 *
 *   1. The owner notes the region in a slot, and wakes its own handler.
 *   2. That sends the region to every peer, with MAP.
 *   3. Each peer writes its address of the region to its own table, and sends an ANSWER.
 *   4. If all have mapped it, the owner writes the region's serial number to its table. Kernels
 *      offer the region from then on, even those whose plans were made earlier.
 *
 * One region is under way at a time, so a slow peer cannot make messages and descriptors pile up.
 * To deregister, the owner clears the serial number, and waits for its running calls, which end
 * only once the peers are done with the buffers. Its handler then sends UNMAP.
 */
#include <ccomm/collectives/scratch_layout.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "../base/handle.h"
#include "coll.h"
#include "nccl_support.h"

CCOMM_STATIC_ASSERT(CCOMM_COLL_MAX_LOCAL_REGIONS == CCOLL_LOCAL_REGIONS);

enum {
    SLOTS = CCOMM_COLL_MAX_LOCAL_REGIONS,
    REASON_BYTES = 400,
    POLL_NS = 100000,
};

typedef enum state {
    FREE,
    PENDING, /* Not all peers have answered. */
    MAPPED,
    REFUSED, /* It stays registered, but calls take it through scratch. */
    CLOSING,
} state_t;

typedef struct slot {
    state_t state;
    bool is_published; /* The table may hold its serial number. */
    ccomm_memory_t *memory;
    uintptr_t address;
    size_t bytes;
    uint64_t serial;
    char *reason; /* Why it was refused, or null if memory ran out. */
} slot_t;

typedef enum message_kind {
    WAKE,
    MAP,
    ANSWER,
    UNMAP,
} message_kind_t;

/* It stays within a node, so the ranks agree on its layout. */
typedef struct message {
    uint32_t kind;
    uint32_t slot;
    uint64_t serial;
    char refusal[REASON_BYTES]; /* Empty if an answer says that the region is mapped. */
} message_t;

typedef struct peer {
    bool owes_answer;
    ccomm_memory_t **imports; /* By slot, or null before its first region. */
} peer_t;

typedef struct cc_coll_local {
    /* Orders the writes of serial numbers to the table. It is taken before `lock`. */
    pthread_mutex_t table_lock;
    /* Guards `slots`, `serials` and `owes_answer`. Nobody waits or calls the driver under it. */
    pthread_mutex_t lock;
    atomic_uint used; /* The slots from here on have never held a region for the peers. */
    uint64_t serials;
    slot_t slots[SLOTS];

    /* Only the handler uses these, and the peers' imports. */
    uint64_t sent[SLOTS]; /* The region in each slot that the peers know of, or 0. */
    message_t question;   /* The latest MAP. */
    int missing_answers;
    peer_t peers[];
} local_t;

static uint64_t tag_of(const cc_coll_t *coll)
{
    return (uint64_t)CCOMM_COLL_TAG << 32 | (uint32_t)coll->id;
}

static ccomm_status_t send_to(const cc_coll_t *coll, int peer, const message_t *message,
                              ccomm_memory_t *memory)
{
    return ccomm_comm_send_active(coll->comm, peer, tag_of(coll), message, sizeof *message, memory);
}

static ccomm_status_t wake_handler(const cc_coll_t *coll)
{
    return send_to(coll, coll->rank, &(message_t){.kind = WAKE}, NULL);
}

static size_t address_word(const cc_coll_t *coll, uint32_t slot, int owner)
{
    return CCOLL_REGION_ADDRESSES + (CCOMM_COLL_MAX_REGIONS + (size_t)slot) * (size_t)coll->size +
           (size_t)owner;
}

static ccomm_status_t write_serial(const cc_coll_t *coll, uint32_t slot, uint64_t serial)
{
    return cc_coll_write_region_table(coll, CCOLL_REGION_SERIALS + CCOMM_COLL_MAX_REGIONS + slot,
                                      serial);
}

/* Has no effect unless the slot still holds that region, and it is in use. */
static void refuse(local_t *local, uint32_t index, uint64_t serial, const char *reason)
{
    slot_t *slot = &local->slots[index];
    pthread_mutex_lock(&local->lock);
    if (slot->serial == serial && (slot->state == PENDING || slot->state == MAPPED)) {
        slot->state = REFUSED;
        slot->reason = strdup(reason);
    }
    pthread_mutex_unlock(&local->lock);
}

static slot_t read_slot(local_t *local, uint32_t index)
{
    pthread_mutex_lock(&local->lock);
    slot_t slot = local->slots[index];
    pthread_mutex_unlock(&local->lock);
    return slot;
}

/* The peer's side. */

static ccomm_status_t keep_import(cc_coll_t *coll, int owner, uint32_t slot, ccomm_memory_t *import)
{
    peer_t *peer = &coll->local->peers[owner];
    if (!peer->imports)
        peer->imports = (ccomm_memory_t **)calloc(SLOTS, sizeof(ccomm_memory_t *));
    if (!peer->imports)
        return cc_coll_fail_no_memory();
    if (peer->imports[slot])
        return cc_coll_fail(CCOMM_ERR_INVALID, "a call has failed: destroy the ccomm_coll_t");
    ccomm_status_t status = cc_coll_write_region_table(coll, address_word(coll, slot, owner),
                                                       (uintptr_t)cc_coll_address(import));
    if (status == CCOMM_OK)
        peer->imports[slot] = import;
    return status;
}

static void map_and_answer(cc_coll_t *coll, const ccomm_active_message_t *arrived, message_t answer)
{
    answer.kind = ANSWER;
    ccomm_status_t status = arrived->status;
    if (status == CCOMM_OK)
        status = keep_import(coll, arrived->peer, answer.slot, arrived->memory);
    if (status != CCOMM_OK) {
        snprintf(answer.refusal, sizeof answer.refusal, "rank %d cannot map it: %s", coll->rank,
                 ccomm_last_error());
        ccomm_memory_close(arrived->memory);
    }
    send_to(coll, arrived->peer, &answer, NULL);
}

static void unmap(cc_coll_t *coll, int owner, uint32_t slot)
{
    ccomm_memory_t **imports = coll->local->peers[owner].imports;
    if (!imports)
        return;
    ccomm_memory_close(imports[slot]);
    imports[slot] = NULL;
}

/* The owner's side, in the handler. */

static void publish(cc_coll_t *coll, uint32_t index, uint64_t serial)
{
    local_t *local = coll->local;
    slot_t *slot = &local->slots[index];
    pthread_mutex_lock(&local->table_lock);
    pthread_mutex_lock(&local->lock);
    bool is_wanted = slot->serial == serial && slot->state == PENDING;
    uintptr_t address = slot->address;
    slot->is_published |= is_wanted;
    pthread_mutex_unlock(&local->lock);
    if (is_wanted && (cc_coll_write_region_table(coll, address_word(coll, index, coll->rank),
                                                 address) != CCOMM_OK ||
                      write_serial(coll, index, serial) != CCOMM_OK))
        refuse(local, index, serial, ccomm_last_error());
    pthread_mutex_lock(&local->lock);
    if (slot->serial == serial && slot->state == PENDING)
        slot->state = MAPPED;
    pthread_mutex_unlock(&local->lock);
    pthread_mutex_unlock(&local->table_lock);
}

static void set_owes_answer(local_t *local, int peer, bool owes_answer)
{
    pthread_mutex_lock(&local->lock);
    local->peers[peer].owes_answer = owes_answer;
    pthread_mutex_unlock(&local->lock);
    local->missing_answers += owes_answer ? 1 : -1;
}

static void take_answer(cc_coll_t *coll, int peer, const message_t *answer)
{
    local_t *local = coll->local;
    if (!local->peers[peer].owes_answer || answer->serial != local->question.serial)
        return;
    if (answer->refusal[0])
        refuse(local, local->question.slot, answer->serial, answer->refusal);
    set_owes_answer(local, peer, false);
    if (local->missing_answers == 0)
        publish(coll, local->question.slot, answer->serial);
}

static void ask_peers(cc_coll_t *coll, uint32_t index, slot_t slot)
{
    local_t *local = coll->local;
    local->question = (message_t){.kind = MAP, .slot = index, .serial = slot.serial};
    local->sent[index] = slot.serial;
    for (int peer = 0; peer < coll->size; peer++) {
        if (peer == coll->rank)
            continue;
        if (send_to(coll, peer, &local->question, slot.memory) != CCOMM_OK) {
            refuse(local, index, slot.serial, ccomm_last_error());
            return;
        }
        set_owes_answer(local, peer, true);
    }
}

/*
 * A call that fails does not wait for the peers to be done with its buffers, so their kernels may
 * still use the region. They then keep their imports until they destroy their objects, as they do
 * if this message cannot be sent.
 */
static void tell_peers_to_unmap(cc_coll_t *coll, uint32_t index)
{
    uint64_t failure;
    coll->local->sent[index] = 0;
    if (cc_coll_read_state(coll, 0, CCOLL_STATE_FAILURE, &failure) != CCOMM_OK ||
        failure != CCOMM_OK)
        return;
    for (int peer = 0; peer < coll->size; peer++)
        if (peer != coll->rank)
            send_to(coll, peer, &(message_t){.kind = UNMAP, .slot = index}, NULL);
}

/* Brings what the peers know of each slot up to date, as far as the region under way allows. */
static void update_peers(cc_coll_t *coll)
{
    local_t *local = coll->local;
    for (uint32_t index = 0; index < local->used; index++) {
        slot_t slot = read_slot(local, index);
        bool is_useless = slot.state == REFUSED && !slot.is_published;
        if (local->sent[index] != 0 && (local->sent[index] != slot.serial || is_useless))
            tell_peers_to_unmap(coll, index);
        if (slot.state == PENDING && local->sent[index] == 0 && local->missing_answers == 0)
            ask_peers(coll, index, slot);
    }
}

/* Its argument is the object's handle, so a message cannot reach an object that is destroyed. */
static void handle_message(void *handle, const ccomm_active_message_t *arrived)
{
    cc_coll_t *coll;
    const message_t *message = arrived->data;
    if (arrived->bytes != sizeof *message || message->slot >= SLOTS ||
        cc_coll_hold(handle, &coll) != CCOMM_OK) {
        ccomm_memory_close(arrived->memory);
        return;
    }
    if (message->kind == MAP)
        map_and_answer(coll, arrived, *message);
    else if (message->kind == UNMAP)
        unmap(coll, arrived->peer, message->slot);
    else if (message->kind == ANSWER)
        take_answer(coll, arrived->peer, message);
    update_peers(coll);
    cc_coll_let_go(coll, CCOMM_OK);
}

/* The owner's side, in the user's calls. None takes the object's lock, which a call may hold long.
 */

static ccomm_status_t hold_set_up(const ccomm_coll_t *handle, cc_coll_t **held)
{
    ccomm_status_t status = cc_coll_hold(handle, held);
    if (status != CCOMM_OK || (*held)->is_ready)
        return status;
    return cc_coll_let_go(*held, cc_coll_fail_not_set_up());
}

/* Needs the lock. A null `memory` finds a free slot. It gives SLOTS if there is none. */
static uint32_t find_slot(const local_t *local, const ccomm_memory_t *memory)
{
    uint32_t index = 0;
    while (index < SLOTS && local->slots[index].memory != memory)
        index++;
    return index;
}

/*
 * Why the peers cannot use a region at all, or null. A peer's import outlasts a deregistration by a
 * moment, and would keep host memory pinned after its owner has freed it.
 */
static const char *find_obstacle(const cc_coll_t *coll, const ccomm_memory_info_t *info)
{
    if (coll->size == 1)
        return "there is no other rank";
    if (!cc_coll_all_share_scratch(coll))
        return "zero-copy needs ranks of one node that all map each other";
    if (coll->gpu_ranks != 0 && info->kind != CCOMM_MEMORY_DEVICE)
        return "it is host memory: register that on all ranks, with ccomm_coll_register()";
    return NULL;
}

/* Needs the lock. */
static ccomm_status_t fill_slot(cc_coll_t *coll, ccomm_memory_t *memory,
                                const ccomm_memory_info_t *info)
{
    local_t *local = coll->local;
    uint32_t index = find_slot(local, NULL);
    if (info->peer >= 0 || find_slot(local, memory) != SLOTS)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the region is %s: register each of this rank's once",
                            info->peer >= 0 ? "an import" : "already registered");
    if (index == SLOTS)
        return cc_coll_fail(CCOMM_ERR_LIMIT,
                            "%d regions are registered locally: deregister one first", SLOTS);
    const char *obstacle = find_obstacle(coll, info);
    if (!obstacle && index >= local->used)
        local->used = index + 1;
    /* The handler takes the lock before it looks, so it finds the slot filled. */
    ccomm_status_t status = obstacle ? CCOMM_OK : wake_handler(coll);
    if (status != CCOMM_OK)
        return status;
    local->slots[index] = (slot_t){.state = obstacle ? REFUSED : PENDING,
                                   .memory = memory,
                                   .address = (uintptr_t)info->address,
                                   .bytes = info->bytes,
                                   .serial = ++local->serials,
                                   .reason = obstacle ? strdup(obstacle) : NULL};
    return CCOMM_OK;
}

ccomm_status_t ccomm_coll_register_local(ccomm_coll_t *handle, ccomm_memory_t *memory)
{
    cc_coll_t *coll;
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ccomm_status_t status = hold_set_up(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    status = ccomm_memory_info(memory, &info);
    pthread_mutex_lock(&coll->local->lock);
    if (status == CCOMM_OK)
        status = fill_slot(coll, memory, &info);
    pthread_mutex_unlock(&coll->local->lock);
    return cc_coll_let_go(coll, status);
}

/* Needs the lock. */
static ccomm_status_t describe_slot(const cc_coll_t *coll, const ccomm_memory_t *memory)
{
    const local_t *local = coll->local;
    uint32_t index = memory ? find_slot(local, memory) : SLOTS;
    if (index == SLOTS || local->slots[index].state == CLOSING)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the region is not registered locally with this ccomm_coll_t: call "
                            "ccomm_coll_register_local() first. After ccomm_coll_register() "
                            "there is nothing to wait for");
    const slot_t *slot = &local->slots[index];
    if (slot->state == MAPPED)
        return CCOMM_OK;
    if (slot->state == REFUSED)
        return cc_coll_fail(CCOMM_ERR_UNSUPPORTED, "the region goes through scratch, since %s",
                            slot->reason ? slot->reason : "host memory ran out");
    for (int peer = 0; peer < coll->size; peer++)
        if (local->peers[peer].owes_answer)
            return cc_coll_fail(CCOMM_PENDING,
                                "rank %d has not mapped the region yet: it is slow or stopped, or "
                                "has destroyed its ccomm_coll_t",
                                peer);
    return cc_coll_fail(CCOMM_PENDING, "the peers have not mapped the region yet");
}

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static ccomm_status_t test_mapped(const cc_coll_t *coll, const ccomm_memory_t *memory)
{
    if (cc_handle_is_closing(coll->handle))
        return cc_coll_fail(CCOMM_ERR_INVALID, "another thread destroyed the ccomm_coll_t");
    pthread_mutex_lock(&coll->local->lock);
    ccomm_status_t status = describe_slot(coll, memory);
    pthread_mutex_unlock(&coll->local->lock);
    if (status == CCOMM_OK || status == CCOMM_ERR_INVALID)
        return status;
    ccomm_status_t failure = ccomm_comm_error(coll->comm, NULL);
    return failure != CCOMM_OK ? failure : status;
}

ccomm_status_t ccomm_coll_await_mapped(ccomm_coll_t *handle, ccomm_memory_t *memory,
                                       uint64_t timeout_ns)
{
    cc_coll_t *coll;
    ccomm_status_t status = hold_set_up(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    uint64_t start = now_ns();
    while ((status = test_mapped(coll, memory)) == CCOMM_PENDING && now_ns() - start < timeout_ns)
        nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
    return cc_coll_let_go(coll, status);
}

/* Keeps later plans from naming the region, and gives its slot, or SLOTS if it has none. */
static uint32_t hide(local_t *local, const ccomm_memory_t *memory, slot_t *hidden)
{
    pthread_mutex_lock(&local->lock);
    uint32_t index = memory ? find_slot(local, memory) : SLOTS;
    if (index != SLOTS) {
        local->slots[index].state = CLOSING;
        *hidden = local->slots[index];
    }
    pthread_mutex_unlock(&local->lock);
    return index;
}

/* The lock keeps this behind the region's own publication, and away from its successor's. */
static ccomm_status_t unpublish(const cc_coll_t *coll, uint32_t index, uint64_t serial)
{
    local_t *local = coll->local;
    pthread_mutex_lock(&local->table_lock);
    ccomm_status_t status =
        read_slot(local, index).serial == serial ? write_serial(coll, index, 0) : CCOMM_OK;
    pthread_mutex_unlock(&local->table_lock);
    return status;
}

static void free_slot(local_t *local, uint32_t index, uint64_t serial)
{
    slot_t *slot = &local->slots[index];
    pthread_mutex_lock(&local->lock);
    if (slot->serial == serial) {
        free(slot->reason);
        *slot = (slot_t){0};
    }
    pthread_mutex_unlock(&local->lock);
}

bool cc_coll_has_local(const cc_coll_t *coll, const ccomm_memory_t *memory)
{
    if (!coll->local || !memory)
        return false;
    pthread_mutex_lock(&coll->local->lock);
    bool has_it = find_slot(coll->local, memory) != SLOTS;
    pthread_mutex_unlock(&coll->local->lock);
    return has_it;
}

ccomm_status_t cc_coll_remove_local(cc_coll_t *coll, const ccomm_memory_t *memory)
{
    slot_t slot;
    uint32_t index = hide(coll->local, memory, &slot);
    if (index == SLOTS)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the region is not registered locally with this ccomm_coll_t");
    ccomm_status_t status = slot.is_published ? unpublish(coll, index, slot.serial) : CCOMM_OK;
    if (status == CCOMM_OK && slot.is_published)
        status = cc_coll_await_running_calls(coll);
    if (status != CCOMM_OK)
        return status;
    free_slot(coll->local, index, slot.serial);
    /* If this fails the communicator has stopped, and its peers are soon rid of their imports. */
    if (coll->local->used != 0)
        wake_handler(coll);
    return CCOMM_OK;
}

void cc_coll_hide_local(ccomm_coll_t *handle, const ccomm_memory_t *memory)
{
    cc_coll_t *coll;
    if (hold_set_up(handle, &coll) != CCOMM_OK)
        return;
    hide(coll->local, memory, &(slot_t){0});
    cc_coll_let_go(coll, CCOMM_OK);
}

ccomm_status_t cc_coll_deregister_local(ccomm_coll_t *handle, const ccomm_memory_t *memory)
{
    cc_coll_t *coll;
    ccomm_status_t status = hold_set_up(handle, &coll);
    return status == CCOMM_OK ? cc_coll_let_go(coll, cc_coll_remove_local(coll, memory)) : status;
}

/* Of the regions that hold the buffer, this prefers one that is mapped already. */
static uint32_t find_holder(local_t *local, uintptr_t address, size_t bytes, slot_t *holder)
{
    uint32_t found = SLOTS;
    pthread_mutex_lock(&local->lock);
    for (uint32_t index = 0; index < local->used; index++) {
        const slot_t *slot = &local->slots[index];
        uintptr_t offset = address - slot->address;
        if (offset >= slot->bytes || bytes > slot->bytes - offset)
            continue;
        if (slot->state == MAPPED || (slot->state == PENDING && found == SLOTS)) {
            found = index;
            *holder = *slot;
        }
    }
    pthread_mutex_unlock(&local->lock);
    return found;
}

ccoll_place_t cc_coll_find_local_place(const cc_coll_t *coll, const void *buffer, size_t bytes)
{
    local_t *local = coll->local;
    slot_t slot;
    while (local->used != 0) {
        uint32_t index = find_holder(local, (uintptr_t)buffer, bytes, &slot);
        if (index == SLOTS)
            break;
        /*
         * This fails if the region was closed, or had a cudaFree(). Peers then still map its old
         * pages, while other memory may have its address.
         */
        if (ccomm_memory_ref(slot.memory, &(ccomm_ref_t){0}) == CCOMM_OK) {
            uint64_t region = CCOMM_COLL_MAX_REGIONS + index;
            return (ccoll_place_t){CCOLL_PLACE_VALID | region << CCOLL_PLACE_REGION_SHIFT |
                                       ((uintptr_t)buffer - slot.address),
                                   slot.serial};
        }
        refuse(local, index, slot.serial, ccomm_last_error());
    }
    return (ccoll_place_t){0};
}

ccomm_status_t cc_coll_open_local(cc_coll_t *coll)
{
    local_t *local = calloc(1, sizeof *local + (size_t)coll->size * sizeof *local->peers);
    if (!local)
        return cc_coll_fail_no_memory();
    pthread_mutex_init(&local->table_lock, NULL);
    pthread_mutex_init(&local->lock, NULL);
    coll->local = local;
    return ccomm_comm_set_handler(coll->comm, tag_of(coll), handle_message, coll->handle);
}

void cc_coll_close_local(cc_coll_t *coll)
{
    local_t *local = coll->local;
    if (!local)
        return;
    ccomm_health_t health = CCOMM_HEALTH_INIT;
    ccomm_comm_set_handler(coll->comm, tag_of(coll), NULL, NULL);
    /* Peers that keep their objects would otherwise keep this rank's memory allocated. */
    if (ccomm_comm_health(coll->comm, &health) == CCOMM_OK && !health.is_aborted) {
        for (uint32_t index = 0; index < local->used; index++)
            if (local->slots[index].state != FREE)
                cc_coll_remove_local(coll, local->slots[index].memory);
        update_peers(coll);
    }
    for (int peer = 0; peer < coll->size; peer++) {
        for (uint32_t slot = 0; local->peers[peer].imports && slot < SLOTS; slot++)
            ccomm_memory_close(local->peers[peer].imports[slot]);
        free((void *)local->peers[peer].imports);
    }
    for (uint32_t index = 0; index < SLOTS; index++)
        free(local->slots[index].reason);
    pthread_mutex_destroy(&local->lock);
    pthread_mutex_destroy(&local->table_lock);
    free(local);
}
