#include "bootstrap/turn.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "base/random.h"
#include "base/status.h"

typedef struct cc_turn_queue {
    cc_list_t node;
    uint64_t name;
    uint32_t attempt;
    cc_list_t turns;
} cc_turn_queue_t;

static pthread_mutex_t turns_lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t turn_queues = {&turn_queues, &turn_queues};

CC_IN_FORKED_CHILD(forget_turns)
{
    cc_fork_reset_lock(&turns_lock);
    cc_list_init(&turn_queues);
}

/* The process is part of the name, so that a forked child does not wait for its parent's turns. */
static uint64_t queue_name(const cc_rendezvous_address_t *root_address, int rank, int size)
{
    cc_rendezvous_address_text_t where = cc_rendezvous_address_text(root_address);
    uint64_t words[] = {cc_siphash(root_address->key, where.text, strlen(where.text)),
                        (uint64_t)rank, (uint64_t)size, cc_process_id(),
                        cc_rendezvous_address_digest(root_address)};
    return cc_siphash(root_address->key, words, sizeof words);
}

static cc_turn_queue_t *find_or_add_queue(uint64_t name)
{
    CC_LIST_EACH (node, &turn_queues) {
        cc_turn_queue_t *queue = CC_CONTAINER(node, cc_turn_queue_t, node);
        if (queue->name == name)
            return queue;
    }
    cc_turn_queue_t *queue = calloc(1, sizeof *queue);
    if (queue) {
        queue->name = name;
        cc_list_init(&queue->turns);
        cc_list_append(&turn_queues, &queue->node);
    }
    return queue;
}

ccomm_status_t cc_turn_request(cc_turn_t *turn, const cc_rendezvous_address_t *root_address,
                               int rank, int size, const cc_poller_t *poller)
{
    uint64_t name = queue_name(root_address, rank, size);
    pthread_mutex_lock(&turns_lock);
    turn->poller = poller;
    turn->queue = find_or_add_queue(name);
    if (turn->queue)
        cc_list_append(&turn->queue->turns, &turn->node);
    pthread_mutex_unlock(&turns_lock);
    return turn->queue ? CCOMM_OK : cc_fail_no_memory("a meeting");
}

bool cc_turn_has_come(const cc_turn_t *turn, uint32_t *attempt)
{
    *attempt = 0;
    if (!turn->queue)
        return true;
    pthread_mutex_lock(&turns_lock);
    bool first = turn->queue->turns.next == &turn->node;
    *attempt = turn->queue->attempt;
    pthread_mutex_unlock(&turns_lock);
    return first;
}

void cc_turn_end(cc_turn_t *turn, uint32_t next_attempt)
{
    cc_turn_queue_t *queue = turn->queue;
    if (!queue)
        return;
    pthread_mutex_lock(&turns_lock);
    if (queue->turns.next == &turn->node)
        queue->attempt = next_attempt;
    cc_list_remove(&turn->node);
    if (!cc_list_empty(&queue->turns)) {
        cc_poller_wake(CC_CONTAINER(queue->turns.next, cc_turn_t, node)->poller);
    } else if (queue->attempt == 0) {
        cc_list_remove(&queue->node);
        free(queue);
    }
    pthread_mutex_unlock(&turns_lock);
    turn->queue = NULL;
}
