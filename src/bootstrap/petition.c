#include "bootstrap/petition.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

void cc_split_request_free(cc_split_request_t *request)
{
    cc_split_args_free(&request->args);
    free(request->formed.members);
    pthread_mutex_destroy(&request->lock);
    free(request);
}

ccomm_status_t cc_split_request_create(const cc_group_t *parent, const cc_split_params_t *split,
                                       const unsigned char peer_info[CC_PEER_INFO_BYTES],
                                       int listeners[CC_LISTENER_COUNT],
                                       cc_split_request_t **request)
{
    cc_split_request_t *created = calloc(1, sizeof *created);
    if (!created)
        return cc_fail_no_memory("a communicator");
    cc_list_init(&created->node);
    pthread_mutex_init(&created->lock, NULL);
    cc_split_args_t *args = &created->args;
    args->color = split->color;
    args->key = split->key;
    args->member.address = cc_address_with_port(&parent->members[parent->rank].address, 0);
    memcpy(args->member.peer_info, peer_info, CC_PEER_INFO_BYTES);

    ccomm_status_t status = cc_split_args_exclude(args, split->excluded, split->excluded_count);
    if (status == CCOMM_OK)
        status = cc_group_listen(&args->member, listeners);
    if (status == CCOMM_OK)
        *request = created;
    else
        cc_split_request_free(created);
    return status;
}

void cc_split_request_submit(cc_split_request_t *request, bool is_split, uint64_t timeout,
                             int parent_rank, cc_message_queues_t *parent, const cc_poller_t *child)
{
    request->timeout = timeout;
    request->deadline = cc_deadline_after(timeout);
    request->child = child;

    pthread_mutex_lock(&parent->lock);
    if (parent->shut || (parent->stopped && is_split)) {
        cc_failure_keep(&request->failure,
                        cc_fail(CCOMM_ERR_ABORTED, "rank %d has %s", parent_rank,
                                parent->shut ? "destroyed the parent communicator"
                                             : "aborted the parent communicator: shrink it, and "
                                               "split the result"));
    } else {
        request->parent = parent->poller;
        request->stops = parent->stops;
        request->args.split = is_split ? ++parent->splits : 0;
        cc_list_append(&parent->split_requests, &request->node);
        cc_poller_wake(parent->poller);
    }
    pthread_mutex_unlock(&parent->lock);
}

ccomm_status_t cc_split_request_test(cc_split_request_t *request, cc_group_t *group)
{
    pthread_mutex_lock(&request->lock);
    ccomm_status_t status = request->parent ? CCOMM_PENDING : cc_failure_raise(&request->failure);
    pthread_mutex_unlock(&request->lock);
    if (status != CCOMM_OK)
        return status;
    group->rank = request->formed.rank;
    group->size = request->formed.size;
    memcpy(group->token, request->formed.token, sizeof group->token);
    group->members = request->formed.members;
    request->formed.members = NULL;
    return CCOMM_OK;
}

static void release_request(cc_split_request_t *request, const cc_poller_t **mine,
                            const cc_poller_t **other)
{
    pthread_mutex_lock(&request->lock);
    *mine = NULL;
    bool last = !*other;
    if (!last)
        cc_poller_wake(*other);
    pthread_mutex_unlock(&request->lock);
    if (last)
        cc_split_request_free(request);
}

void cc_split_request_withdraw(cc_split_request_t *request)
{
    release_request(request, &request->child, &request->parent);
}

bool cc_split_request_withdrawn(cc_split_request_t *request)
{
    pthread_mutex_lock(&request->lock);
    bool withdrawn = !request->child;
    pthread_mutex_unlock(&request->lock);
    return withdrawn;
}

void cc_split_request_answer(cc_split_request_t *request, ccomm_status_t status)
{
    cc_failure_keep(&request->failure, status);
    release_request(request, &request->parent, &request->child);
}
