#include "handle.h"

#include <ccomm/status.h>

#include <pthread.h>
#include <stdlib.h>

#include "atfork.h"

/*
 * From its top bit down, a handle holds a tag for its kind, a generation and a slot. No address has
 * the bits of a tag. Each new handle of a table gets the next generation.
 */
enum {
    SLOT_BITS = 24,
    GENERATION_BITS = 32,
    TAG_SHIFT = SLOT_BITS + GENERATION_BITS,
    FIRST_TAG = 0xc0,
    NO_SLOT = (1 << SLOT_BITS) - 1,
};

typedef struct slot {
    void *object; /* Null while the slot is free. */
    uint32_t generation;
    uint32_t parent; /* In a free slot, this is the next free one. */
    uint32_t users;  /* Counts the uses of this object and of its descendants. */
    bool claimed;
    bool held_by_mesh;
} slot_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t unused = PTHREAD_COND_INITIALIZER;
static slot_t *slots;
static uint32_t slot_count;
static uint32_t slot_capacity;
static uint32_t first_free = NO_SLOT;
static uint64_t opened_count;

/* In a forked child, this many slots and generations are the parent's. */
static uint32_t inherited_slots;
static uint64_t inherited_count;

/* Held across fork(), so that a child never finds the table half moved. */
static pthread_mutex_t growth_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_growth(void)
{
    pthread_mutex_lock(&growth_lock);
}

static void unlock_growth(void)
{
    pthread_mutex_unlock(&growth_lock);
}

static void disown_handles(void)
{
    unlock_growth();
    cc_fork_reset_lock(&lock);
    pthread_cond_init(&unused, NULL);
    inherited_slots = slot_count;
    inherited_count = opened_count;
    first_free = NO_SLOT;
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(lock_growth, unlock_growth, disown_handles);
}

/*
 * Each copy of the table starts its generations at a hash of its own address, so that two copies
 * in one process give out different handles. The factor is 2^32 divided by the golden ratio, which
 * sends nearby pages far apart.
 */
static uint32_t first_generation(void)
{
    return (uint32_t)((uintptr_t)&slots >> 12) * 0x9e3779b9U;
}

static const char *const kind_names[CC_KIND_COUNT] = {
    [CC_KIND_CONTEXT] = "context",
    [CC_KIND_COMM] = "communicator",
    [CC_KIND_MEMORY] = "memory region",
    [CC_KIND_SETUP] = "set-up batch",
    [CC_KIND_CHANNEL_SET] = "channel set",
    [CC_KIND_PACKET_BUFFER] = "packet buffer",
    [CC_KIND_PIPE_SET] = "pipe set",
    [CC_KIND_BLOCK_BARRIER] = "block barrier",
    [CC_KIND_MESH] = "mesh",
    [CC_KIND_COUNTER_ARRAY] = "counter array",
    [CC_KIND_COLL] = "ccomm_coll_t",
    [CC_KIND_MOE] = "ccomm_moe_t",
    [CC_KIND_NCCL_COMM] = "ncclComm_t",
};

static uint32_t slot_of(const void *handle)
{
    return handle ? (uint32_t)((uintptr_t)handle & NO_SLOT) : NO_SLOT;
}

static uint32_t generation_of(const void *handle)
{
    return (uint32_t)((uintptr_t)handle >> SLOT_BITS);
}

static bool grow_table(void)
{
    uint32_t capacity = slot_capacity ? 2 * slot_capacity : 64;
    lock_growth();
    slot_t *grown = capacity < NO_SLOT ? realloc(slots, capacity * sizeof *slots) : NULL;
    if (grown) {
        slots = grown;
        slot_capacity = capacity;
    }
    unlock_growth();
    return grown != NULL;
}

static uint32_t take_slot(void)
{
    if (first_free != NO_SLOT) {
        uint32_t index = first_free;
        first_free = slots[index].parent;
        return index;
    }
    if (slot_count == slot_capacity && !grow_table())
        return NO_SLOT;
    return slot_count++;
}

ccomm_status_t cc_handle_open(cc_kind_t kind, const void *parent, void *object, void **handle)
{
    pthread_mutex_lock(&lock);
    uint32_t index = take_slot();
    if (index != NO_SLOT) {
        uint32_t generation = first_generation() + (uint32_t)opened_count++;
        slots[index] = (slot_t){object, generation, slot_of(parent), 0, false, false};
        *handle = (void *)((uintptr_t)(FIRST_TAG + kind) << TAG_SHIFT |
                           (uintptr_t)generation << SLOT_BITS | index);
    }
    pthread_mutex_unlock(&lock);
    if (index != NO_SLOT)
        return CCOMM_OK;
    ccomm_set_last_error("out of host memory for a handle");
    return CCOMM_ERR_NO_MEMORY;
}

static uintptr_t kind_of(const void *handle)
{
    return ((uintptr_t)handle >> TAG_SHIFT) - FIRST_TAG;
}

bool cc_handle_is_inherited(const void *handle, cc_kind_t kind)
{
    return slot_of(handle) < inherited_slots && kind_of(handle) == kind &&
           generation_of(handle) - first_generation() < inherited_count;
}

bool cc_handle_needs_no_close(const void *handle, cc_kind_t kind)
{
    return !handle || cc_handle_is_inherited(handle, kind);
}

static bool has_kind(const char *function, const void *handle, cc_kind_t kind)
{
    uintptr_t actual = kind_of(handle);
    if (actual == kind)
        return true;
    if (!handle)
        ccomm_set_last_error("%s: the %s is null", function, kind_names[kind]);
    else if (actual > 0 && actual < CC_KIND_COUNT)
        ccomm_set_last_error("%s: was given a %s in place of a %s", function, kind_names[actual],
                             kind_names[kind]);
    else
        ccomm_set_last_error("%s: %p is not a %s that this library created", function, handle,
                             kind_names[kind]);
    return false;
}

static bool is_open(const void *handle)
{
    uint32_t index = slot_of(handle);
    if (index < inherited_slots || index >= slot_count || !slots[index].object ||
        slots[index].generation != generation_of(handle))
        return false;
    for (; index != NO_SLOT; index = slots[index].parent)
        if (slots[index].claimed)
            return false;
    return true;
}

static void retain_locked(const void *handle)
{
    for (uint32_t index = slot_of(handle); index != NO_SLOT; index = slots[index].parent)
        slots[index].users++;
}

void cc_handle_retain(const void *handle)
{
    pthread_mutex_lock(&lock);
    retain_locked(handle);
    pthread_mutex_unlock(&lock);
}

void *cc_handle_try_use(const void *handle, cc_kind_t kind)
{
    if (kind_of(handle) != kind)
        return NULL;
    pthread_mutex_lock(&lock);
    void *object = is_open(handle) ? slots[slot_of(handle)].object : NULL;
    if (object)
        retain_locked(handle);
    pthread_mutex_unlock(&lock);
    return object;
}

static void *use(const char *function, const void *handle, cc_kind_t kind, bool claim)
{
    if (!has_kind(function, handle, kind))
        return NULL;
    if (cc_handle_is_inherited(handle, kind)) {
        ccomm_set_last_error(
            "%s: the %s belongs to the process that forked this one: use it there, or "
            "create a new context in this process",
            function, kind_names[kind]);
        return NULL;
    }
    void *object = NULL;
    pthread_mutex_lock(&lock);
    bool is_refused = claim && is_open(handle) && slots[slot_of(handle)].held_by_mesh;
    if (is_open(handle) && !is_refused) {
        object = slots[slot_of(handle)].object;
        slots[slot_of(handle)].claimed = claim;
        retain_locked(handle);
    }
    pthread_mutex_unlock(&lock);
    if (is_refused)
        ccomm_set_last_error("%s: the %s belongs to a mesh, and stays open: close the mesh instead",
                             function, kind_names[kind]);
    else if (!object)
        ccomm_set_last_error("%s: the %s is closed, or what owned it was destroyed", function,
                             kind_names[kind]);
    return object;
}

void *cc_handle_use_in(const char *function, const void *handle, cc_kind_t kind)
{
    return use(function, handle, kind, false);
}

void *cc_handle_take_in(const char *function, const void *handle, cc_kind_t kind)
{
    return use(function, handle, kind, true);
}

static void unuse_locked(const void *handle)
{
    for (uint32_t index = slot_of(handle); index != NO_SLOT; index = slots[index].parent)
        if (--slots[index].users == 1 && slots[index].claimed)
            pthread_cond_broadcast(&unused);
}

void cc_handle_unuse(const void *handle)
{
    pthread_mutex_lock(&lock);
    unuse_locked(handle);
    pthread_mutex_unlock(&lock);
}

bool cc_handle_claim(const void *handle)
{
    pthread_mutex_lock(&lock);
    bool first = !slots[slot_of(handle)].claimed;
    slots[slot_of(handle)].claimed = true;
    pthread_mutex_unlock(&lock);
    return first;
}

void cc_handle_set_held_by_mesh(const void *handle, bool is_held)
{
    pthread_mutex_lock(&lock);
    if (is_open(handle))
        slots[slot_of(handle)].held_by_mesh = is_held;
    pthread_mutex_unlock(&lock);
}

bool cc_handle_is_closing(const void *handle)
{
    pthread_mutex_lock(&lock);
    bool closing = !is_open(handle);
    pthread_mutex_unlock(&lock);
    return closing;
}

void cc_handle_await_sole(const void *handle)
{
    pthread_mutex_lock(&lock);
    while (slots[slot_of(handle)].users > 1)
        pthread_cond_wait(&unused, &lock);
    pthread_mutex_unlock(&lock);
}

static void free_slot(uint32_t index)
{
    slots[index] = (slot_t){.parent = first_free};
    first_free = index;
}

void cc_handle_close(const void *handle)
{
    if (!handle)
        return;
    pthread_mutex_lock(&lock);
    if (slots[slot_of(handle)].claimed)
        unuse_locked(handle);
    free_slot(slot_of(handle));
    pthread_mutex_unlock(&lock);
}

bool cc_handle_release(const void *handle)
{
    pthread_mutex_lock(&lock);
    unuse_locked(handle);
    const slot_t *slot = &slots[slot_of(handle)];
    bool was_last = slot->claimed && slot->users == 0;
    if (was_last)
        free_slot(slot_of(handle));
    pthread_mutex_unlock(&lock);
    return was_last;
}
