/* A bootstrap's life: its control thread attends the meeting, and then runs the switchboard. */
#include "bootstrap/bootstrap.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"
#include "bootstrap/plan.h"
#include "bootstrap/state.h"
#include "bootstrap/switchboard.h"

static ccomm_status_t run_rendezvous(cc_bootstrap_t *bootstrap)
{
    for (;;) {
        ccomm_status_t status = cc_bootstrap_test(bootstrap);
        if (status == CCOMM_PENDING)
            status = cc_rendezvous_step(&bootstrap->rendezvous);
        if (status != CCOMM_PENDING)
            return status;
        cc_poller_begin(&bootstrap->poller);
        cc_rendezvous_watch(&bootstrap->rendezvous, &bootstrap->poller);
        cc_poller_wait(&bootstrap->poller);
    }
}

static ccomm_status_t await_parent(cc_bootstrap_t *bootstrap)
{
    ccomm_status_t status;
    for (;;) {
        status = cc_bootstrap_test(bootstrap);
        if (status == CCOMM_PENDING)
            status = cc_split_request_test(bootstrap->request, &bootstrap->group);
        if (status != CCOMM_PENDING)
            break;
        cc_poller_begin(&bootstrap->poller);
        cc_poller_wait(&bootstrap->poller);
    }
    cc_split_request_withdraw(bootstrap->request);
    bootstrap->request = NULL;
    if (status == CCOMM_OK && bootstrap->callbacks.on_formed)
        bootstrap->callbacks.on_formed(bootstrap->callbacks.data, bootstrap->group.rank,
                                       bootstrap->group.size);
    return status;
}

static void publish_outcome(cc_message_queues_t *queues, const cc_failure_t *failure)
{
    pthread_mutex_lock(&queues->lock);
    cc_failure_keep(&queues->rendezvous_failure, cc_failure_raise(failure));
    queues->formed = queues->rendezvous_failure.status == CCOMM_OK;
    cc_message_queues_notify(queues);
    pthread_mutex_unlock(&queues->lock);
}

static void *run_control_thread(void *argument)
{
    cc_bootstrap_t *bootstrap = argument;
    cc_failure_t failure = {0};
    cc_control_loop_t loop;
    cc_failure_keep(&failure,
                    bootstrap->request ? await_parent(bootstrap) : run_rendezvous(bootstrap));
    if (failure.status == CCOMM_OK)
        cc_control_loop_init(&loop, &bootstrap->group, &bootstrap->queues, &bootstrap->poller,
                             &bootstrap->callbacks, bootstrap->rendezvous.listeners);
    cc_rendezvous_end(&bootstrap->rendezvous);
    publish_outcome(&bootstrap->queues, &failure);
    if (failure.status == CCOMM_OK)
        cc_control_loop_run(&loop);
    return NULL;
}

static ccomm_status_t start_control_thread(cc_bootstrap_t *bootstrap,
                                           const unsigned char *peer_info)
{
    cc_group_t *group = &bootstrap->group;
    group->members = calloc((size_t)group->size, sizeof *group->members);
    if (!group->members)
        return cc_fail_no_memory("the list of ranks");
    memcpy(group->members[group->rank].peer_info, peer_info, CC_PEER_INFO_BYTES);

    ccomm_status_t status = cc_poller_init(&bootstrap->poller);
    if (status != CCOMM_OK)
        return status;
    status = cc_message_queues_init(&bootstrap->queues, group->size, &bootstrap->poller);
    if (status != CCOMM_OK)
        goto destroy_poller;
    status = cc_rendezvous_begin(&bootstrap->rendezvous, &bootstrap->poller);
    if (status == CCOMM_OK)
        status =
            cc_thread_start("ccomm-control", run_control_thread, bootstrap, &bootstrap->thread);
    if (status == CCOMM_OK)
        return CCOMM_OK;

    /* The turn refers to the poller. */
    cc_rendezvous_end(&bootstrap->rendezvous);
    cc_message_queues_destroy(&bootstrap->queues);
destroy_poller:
    cc_poller_destroy(&bootstrap->poller);
    return status;
}

ccomm_status_t cc_bootstrap_start(const cc_bootstrap_params_t *params, cc_bootstrap_t **bootstrap)
{
    cc_group_t group;
    ccomm_status_t status = cc_group_configure(params, &group);
    if (status != CCOMM_OK)
        return status;
    cc_bootstrap_t *created = calloc(1, sizeof *created);
    if (!created)
        return cc_fail_no_memory("a communicator");
    created->group = group;
    created->callbacks = params->callbacks;
    cc_rendezvous_init(&created->rendezvous, &created->group);

    status = cc_rendezvous_configure(params->config, &created->rendezvous);
    if (status == CCOMM_OK)
        status = start_control_thread(created, params->peer_info);
    if (status != CCOMM_OK) {
        cc_rendezvous_end(&created->rendezvous);
        free(created->group.members);
        free(created);
        return status;
    }
    *bootstrap = created;
    return CCOMM_OK;
}

static ccomm_status_t start_child_thread(cc_bootstrap_t *child, const cc_split_params_t *split)
{
    cc_bootstrap_t *parent = split->parent;
    ccomm_status_t status = cc_poller_init(&child->poller);
    if (status != CCOMM_OK)
        return status;
    status = cc_message_queues_init(&child->queues, parent->group.size, &child->poller);
    if (status != CCOMM_OK)
        goto destroy_poller;

    /* The thread waits for this lock, so a call that fails has not taken a split's number. */
    pthread_mutex_lock(&child->queues.lock);
    cc_split_request_t *request = child->request;
    status = cc_thread_start("ccomm-control", run_control_thread, child, &child->thread);
    if (status == CCOMM_OK)
        cc_split_request_submit(request, split->is_split, child->group.timeout, parent->group.rank,
                                &parent->queues, &child->poller);
    pthread_mutex_unlock(&child->queues.lock);
    if (status == CCOMM_OK)
        return CCOMM_OK;

    cc_message_queues_destroy(&child->queues);
destroy_poller:
    cc_poller_destroy(&child->poller);
    return status;
}

ccomm_status_t cc_bootstrap_split(const cc_bootstrap_params_t *params,
                                  const cc_split_params_t *split, cc_bootstrap_t **bootstrap)
{
    cc_bootstrap_t *child = calloc(1, sizeof *child);
    if (!child)
        return cc_fail_no_memory("a communicator");
    child->group = (cc_group_t){.timeout = params->config->setup_timeout_ns,
                                .settings = params->settings,
                                .logger = params->logger};
    child->callbacks = params->callbacks;
    cc_rendezvous_init(&child->rendezvous, &child->group);

    ccomm_status_t status = cc_split_request_create(&split->parent->group, split, params->peer_info,
                                                    child->rendezvous.listeners, &child->request);
    if (status == CCOMM_OK)
        status = start_child_thread(child, split);
    if (status == CCOMM_OK) {
        *bootstrap = child;
        return CCOMM_OK;
    }
    if (child->request)
        cc_split_request_free(child->request);
    cc_rendezvous_end(&child->rendezvous);
    free(child);
    return status;
}

ccomm_status_t cc_bootstrap_test(cc_bootstrap_t *bootstrap)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    ccomm_status_t status = cc_failure_raise(&queues->rendezvous_failure);
    if (status == CCOMM_OK && !queues->formed)
        status = CCOMM_PENDING;
    pthread_mutex_unlock(&queues->lock);
    return status;
}

int cc_bootstrap_rank(const cc_bootstrap_t *bootstrap)
{
    return bootstrap->group.rank;
}

int cc_bootstrap_size(const cc_bootstrap_t *bootstrap)
{
    return bootstrap->group.size;
}

const unsigned char *cc_bootstrap_peer_info(const cc_bootstrap_t *bootstrap, int rank)
{
    return bootstrap->group.members[rank].peer_info;
}

unsigned cc_bootstrap_loss(const cc_bootstrap_t *bootstrap, int rank)
{
    return cc_losses_of(&bootstrap->queues.losses, rank);
}

const unsigned char *cc_bootstrap_token(const cc_bootstrap_t *bootstrap)
{
    return bootstrap->group.token;
}

int cc_bootstrap_node(const cc_bootstrap_t *bootstrap, int rank)
{
    return bootstrap->group.members[rank].node;
}

cc_address_t cc_bootstrap_address(const cc_bootstrap_t *bootstrap, int rank)
{
    return cc_address_with_port(&bootstrap->group.members[rank].address, 0);
}

uint64_t cc_bootstrap_events(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    uint64_t events = bootstrap->queues.events;
    pthread_mutex_unlock(&bootstrap->queues.lock);
    return events;
}

void cc_bootstrap_wait(cc_bootstrap_t *bootstrap, uint64_t events, uint64_t deadline)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    while (queues->events == events)
        if (!cc_cond_wait_until(&queues->changed, &queues->lock, deadline))
            break;
    pthread_mutex_unlock(&queues->lock);
}

void cc_bootstrap_wake(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->queues.lock);
    cc_message_queues_notify(&bootstrap->queues);
    pthread_mutex_unlock(&bootstrap->queues.lock);
}

static void stop(cc_bootstrap_t *bootstrap, cc_departure_t how, bool closing)
{
    cc_message_queues_t *queues = &bootstrap->queues;
    pthread_mutex_lock(&queues->lock);
    if (!queues->stopped) {
        queues->stopped = true;
        queues->how = how;
    }
    /* Not through cc_fail(): the caller may be unwinding, and about to return its own error. */
    if (!queues->formed && queues->rendezvous_failure.status == CCOMM_OK)
        queues->rendezvous_failure =
            (cc_failure_t){CCOMM_ERR_ABORTED,
                           "the communicator was aborted or destroyed before its ranks had met"};
    queues->stops++;
    queues->shut |= how == CC_PEER_CLOSED;
    queues->closing |= closing;
    cc_message_queues_notify(queues);
    cc_poller_wake(&bootstrap->poller);
    pthread_mutex_unlock(&queues->lock);
}

void cc_bootstrap_stop(cc_bootstrap_t *bootstrap, cc_departure_t how)
{
    stop(bootstrap, how, false);
}

void cc_bootstrap_close(cc_bootstrap_t *bootstrap)
{
    stop(bootstrap, CC_PEER_CLOSED, true);
    pthread_join(bootstrap->thread, NULL);
    cc_message_queues_destroy(&bootstrap->queues);
    cc_poller_destroy(&bootstrap->poller);
    free(bootstrap->group.members);
    free(bootstrap);
}
