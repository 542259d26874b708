#include "device/block.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/fork.h"
#include "base/random.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t blocks = {&blocks, &blocks};

/* The inherited mappings are private now, so an import of the same memory must map it again. */
CC_IN_FORKED_CHILD(disown_blocks)
{
    cc_fork_reset_lock(&lock);
    cc_list_init(&blocks);
}

cc_block_id_t cc_block_new_id(void)
{
    static _Atomic uint64_t next_serial;
    return (cc_block_id_t){cc_process_id(), atomic_fetch_add(&next_serial, 1), 0};
}

void cc_block_publish(cc_block_t *block, cc_block_id_t id)
{
    block->id = id;
    block->references = 1;
    pthread_mutex_lock(&lock);
    cc_list_append(&blocks, &block->node);
    pthread_mutex_unlock(&lock);
}

static bool same_id(cc_block_id_t a, cc_block_id_t b)
{
    return a.process == b.process && a.serial == b.serial && a.scope == b.scope;
}

cc_block_t *cc_block_find(cc_block_id_t id)
{
    cc_block_t *found = NULL;
    pthread_mutex_lock(&lock);
    /* Newest first, because memory is mostly shared soon after it is made. */
    for (cc_list_t *node = blocks.previous; node != &blocks && !found; node = node->previous) {
        cc_block_t *block = CC_CONTAINER(node, cc_block_t, node);
        if (same_id(block->id, id)) {
            block->references++;
            found = block;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

cc_block_t *cc_block_find_host_allocation(const char *address, size_t bytes)
{
    uint64_t process = cc_process_id();
    cc_block_t *found = NULL;
    pthread_mutex_lock(&lock);
    for (cc_list_t *node = blocks.previous; node != &blocks && !found; node = node->previous) {
        cc_block_t *block = CC_CONTAINER(node, cc_block_t, node);
        size_t offset = (uintptr_t)address - (uintptr_t)block->base;
        if (!block->type->on_gpu && !block->type->borrowed && block->id.process == process &&
            offset < block->bytes && bytes <= block->bytes - offset) {
            block->references++;
            found = block;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool cc_block_let_go(cc_block_t *block)
{
    pthread_mutex_lock(&lock);
    bool last = --block->references == 0;
    if (last)
        cc_list_remove(&block->node);
    pthread_mutex_unlock(&lock);
    return last;
}

void cc_block_drop(cc_block_t *block)
{
    if (cc_block_let_go(block))
        block->type->destroy(block);
}
