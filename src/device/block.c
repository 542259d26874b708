#include "device/block.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/fork.h"
#include "base/random.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t mappings = {&mappings, &mappings};

/* The inherited mappings are private now, so an import of the same memory must map it again. */
CC_IN_FORKED_CHILD(disown_mappings)
{
    cc_fork_reset_lock(&lock);
    cc_list_init(&mappings);
}

cc_mapping_id_t cc_mapping_new_id(void)
{
    static _Atomic uint64_t next_serial;
    return (cc_mapping_id_t){cc_process_id(), atomic_fetch_add(&next_serial, 1), 0};
}

void cc_mapping_publish(cc_mapping_t *mapping, cc_mapping_id_t id)
{
    mapping->id = id;
    mapping->references = 1;
    pthread_mutex_lock(&lock);
    cc_list_append(&mappings, &mapping->node);
    pthread_mutex_unlock(&lock);
}

static bool same_id(cc_mapping_id_t a, cc_mapping_id_t b)
{
    return a.process == b.process && a.serial == b.serial && a.scope == b.scope;
}

cc_mapping_t *cc_mapping_find(cc_mapping_id_t id)
{
    cc_mapping_t *found = NULL;
    pthread_mutex_lock(&lock);
    /* Newest first, because memory is mostly shared soon after it is made. */
    for (cc_list_t *node = mappings.previous; node != &mappings && !found; node = node->previous) {
        cc_mapping_t *mapping = CC_CONTAINER(node, cc_mapping_t, node);
        if (same_id(mapping->id, id)) {
            mapping->references++;
            found = mapping;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

cc_mapping_t *cc_mapping_find_host_allocation(const char *address, size_t bytes)
{
    uint64_t process = cc_process_id();
    cc_mapping_t *found = NULL;
    pthread_mutex_lock(&lock);
    for (cc_list_t *node = mappings.previous; node != &mappings && !found; node = node->previous) {
        cc_mapping_t *mapping = CC_CONTAINER(node, cc_mapping_t, node);
        size_t offset = (uintptr_t)address - (uintptr_t)mapping->base;
        if (!mapping->type->on_gpu && !mapping->type->borrowed && mapping->id.process == process &&
            offset < mapping->bytes && bytes <= mapping->bytes - offset) {
            mapping->references++;
            found = mapping;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool cc_mapping_unref(cc_mapping_t *mapping)
{
    pthread_mutex_lock(&lock);
    bool last = --mapping->references == 0;
    if (last)
        cc_list_remove(&mapping->node);
    pthread_mutex_unlock(&lock);
    return last;
}

void cc_mapping_release(cc_mapping_t *mapping)
{
    if (cc_mapping_unref(mapping))
        mapping->type->destroy(mapping);
}
