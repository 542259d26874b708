#include "base/handle.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/fork.h"
#include "base/status.h"

/*
 * From its top bit down, a handle holds a tag for its kind, a generation and a slot. No address has
 * the bits of a tag.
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
static uint32_t inherited_slots; /* In a forked child, this many slots are the parent's. */

CC_IN_FORKED_CHILD(disown_handles)
{
    cc_fork_reset_lock(&lock);
    pthread_cond_init(&unused, NULL);
    inherited_slots = slot_count;
    first_free = NO_SLOT;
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
};

static uint32_t slot_of(const void *handle)
{
    return handle ? (uint32_t)((uintptr_t)handle & NO_SLOT) : NO_SLOT;
}

/* This holds the fork lock, so that a child never finds the table half moved. */
static bool grow_table(void)
{
    uint32_t capacity = slot_capacity ? 2 * slot_capacity : 64;
    cc_fork_lock();
    slot_t *grown = capacity < NO_SLOT ? realloc(slots, capacity * sizeof *slots) : NULL;
    if (grown) {
        slots = grown;
        slot_capacity = capacity;
    }
    cc_fork_unlock();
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
    slots[slot_count].generation = 0;
    return slot_count++;
}

ccomm_status_t cc_handle_open(cc_kind_t kind, const void *parent, void *object, void **handle)
{
    pthread_mutex_lock(&lock);
    uint32_t index = take_slot();
    if (index != NO_SLOT) {
        uint32_t generation = slots[index].generation;
        slots[index] = (slot_t){object, generation, slot_of(parent), 0, false, false};
        *handle = (void *)((uintptr_t)(FIRST_TAG + kind) << TAG_SHIFT |
                           (uintptr_t)generation << SLOT_BITS | index);
    }
    pthread_mutex_unlock(&lock);
    return index == NO_SLOT ? cc_fail_no_memory("a handle") : CCOMM_OK;
}

static uintptr_t kind_of(const void *handle)
{
    return ((uintptr_t)handle >> TAG_SHIFT) - FIRST_TAG;
}

static bool is_inherited(const void *handle)
{
    return slot_of(handle) < inherited_slots;
}

bool cc_handle_needs_no_close(const void *handle, cc_kind_t kind)
{
    return !handle || (kind_of(handle) == kind && is_inherited(handle));
}

static bool has_kind(const char *function, const void *handle, cc_kind_t kind)
{
    uintptr_t actual = kind_of(handle);
    if (actual == kind)
        return true;
    if (!handle)
        cc_describe("%s: the %s is null", function, kind_names[kind]);
    else if (actual > 0 && actual < CC_KIND_COUNT)
        cc_describe("%s: was given a %s in place of a %s", function, kind_names[actual],
                    kind_names[kind]);
    else
        cc_describe("%s: %p is not a %s that this library created", function, handle,
                    kind_names[kind]);
    return false;
}

static bool is_open(const void *handle)
{
    uint32_t index = slot_of(handle);
    if (index >= slot_count || !slots[index].object ||
        slots[index].generation != (uint32_t)((uintptr_t)handle >> SLOT_BITS))
        return false;
    for (; index != NO_SLOT; index = slots[index].parent)
        if (slots[index].claimed)
            return false;
    return true;
}

static void *use(const char *function, const void *handle, cc_kind_t kind, bool claim)
{
    if (!has_kind(function, handle, kind))
        return NULL;
    if (is_inherited(handle)) {
        cc_describe("%s: the %s belongs to the process that forked this one: use it there, or "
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
        for (uint32_t index = slot_of(handle); index != NO_SLOT; index = slots[index].parent)
            slots[index].users++;
    }
    pthread_mutex_unlock(&lock);
    if (is_refused)
        cc_describe("%s: the %s belongs to a mesh, and stays open: close the mesh instead",
                    function, kind_names[kind]);
    else if (!object)
        cc_describe("%s: the %s is closed, or what owned it was destroyed", function,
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

void cc_handle_close(const void *handle)
{
    if (!handle)
        return;
    pthread_mutex_lock(&lock);
    slot_t *slot = &slots[slot_of(handle)];
    if (slot->claimed)
        unuse_locked(handle);
    *slot = (slot_t){.generation = slot->generation + 1, .parent = first_free};
    first_free = slot_of(handle);
    pthread_mutex_unlock(&lock);
}
