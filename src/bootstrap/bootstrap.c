/* A bootstrap's life: its control thread attends the meeting, and then runs the switchboard. */
#include "bootstrap/bootstrap.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"
#include "bootstrap/plan.h"
#include "bootstrap/state.h"
#include "bootstrap/switchboard.h"

static ccomm_status_t attend_meeting(cc_bootstrap_t *bootstrap)
{
    for (;;) {
        ccomm_status_t status = cc_bootstrap_test(bootstrap);
        if (status == CCOMM_PENDING)
            status = cc_meeting_step(&bootstrap->meeting);
        if (status != CCOMM_PENDING)
            return status;
        cc_poller_begin(&bootstrap->poller);
        cc_meeting_watch(&bootstrap->meeting, &bootstrap->poller);
        cc_poller_wait(&bootstrap->poller);
    }
}

static ccomm_status_t await_parent(cc_bootstrap_t *bootstrap)
{
    ccomm_status_t status;
    for (;;) {
        status = cc_bootstrap_test(bootstrap);
        if (status == CCOMM_PENDING)
            status = cc_petition_test(bootstrap->petition, &bootstrap->group);
        if (status != CCOMM_PENDING)
            break;
        cc_poller_begin(&bootstrap->poller);
        cc_poller_wait(&bootstrap->poller);
    }
    cc_petition_withdraw(bootstrap->petition);
    bootstrap->petition = NULL;
    if (status == CCOMM_OK && bootstrap->callbacks.on_formed)
        bootstrap->callbacks.on_formed(bootstrap->callbacks.data, bootstrap->group.rank,
                                       bootstrap->group.size);
    return status;
}

static void publish_outcome(cc_mailbox_t *mailbox, const cc_failure_t *failure)
{
    pthread_mutex_lock(&mailbox->lock);
    cc_failure_keep(&mailbox->meeting_failure, cc_failure_raise(failure));
    mailbox->met = mailbox->meeting_failure.status == CCOMM_OK;
    cc_mailbox_announce(mailbox);
    pthread_mutex_unlock(&mailbox->lock);
}

static void *run_control_thread(void *argument)
{
    cc_bootstrap_t *bootstrap = argument;
    cc_failure_t failure = {0};
    cc_switchboard_t board;
    cc_failure_keep(&failure,
                    bootstrap->petition ? await_parent(bootstrap) : attend_meeting(bootstrap));
    if (failure.status == CCOMM_OK)
        cc_switchboard_init(&board, &bootstrap->group, &bootstrap->mailbox, &bootstrap->poller,
                            &bootstrap->callbacks, bootstrap->meeting.listeners);
    cc_meeting_end(&bootstrap->meeting);
    publish_outcome(&bootstrap->mailbox, &failure);
    if (failure.status == CCOMM_OK)
        cc_switchboard_run(&board);
    return NULL;
}

static ccomm_status_t start_control_thread(cc_bootstrap_t *bootstrap, const unsigned char *card)
{
    cc_group_t *group = &bootstrap->group;
    group->members = calloc((size_t)group->size, sizeof *group->members);
    if (!group->members)
        return cc_fail_no_memory("the list of ranks");
    memcpy(group->members[group->rank].card, card, CC_CARD_BYTES);

    ccomm_status_t status = cc_poller_init(&bootstrap->poller);
    if (status != CCOMM_OK)
        return status;
    status = cc_mailbox_init(&bootstrap->mailbox, group->size, &bootstrap->poller);
    if (status != CCOMM_OK)
        goto destroy_poller;
    status = cc_meeting_begin(&bootstrap->meeting, &bootstrap->poller);
    if (status == CCOMM_OK)
        status =
            cc_thread_start("ccomm-control", run_control_thread, bootstrap, &bootstrap->thread);
    if (status == CCOMM_OK)
        return CCOMM_OK;

    /* The turn refers to the poller. */
    cc_meeting_end(&bootstrap->meeting);
    cc_mailbox_destroy(&bootstrap->mailbox);
destroy_poller:
    cc_poller_destroy(&bootstrap->poller);
    return status;
}

ccomm_status_t cc_bootstrap_start(const cc_bootstrap_params_t *params, cc_bootstrap_t **bootstrap)
{
    cc_group_t group;
    ccomm_status_t status = cc_plan_group(params, &group);
    if (status != CCOMM_OK)
        return status;
    cc_bootstrap_t *created = calloc(1, sizeof *created);
    if (!created)
        return cc_fail_no_memory("a communicator");
    created->group = group;
    created->callbacks = params->callbacks;
    cc_meeting_init(&created->meeting, &created->group);

    status = cc_plan_meeting(params->config, &created->meeting);
    if (status == CCOMM_OK)
        status = start_control_thread(created, params->card);
    if (status != CCOMM_OK) {
        cc_meeting_end(&created->meeting);
        free(created->group.members);
        free(created);
        return status;
    }
    *bootstrap = created;
    return CCOMM_OK;
}

static ccomm_status_t start_child_thread(cc_bootstrap_t *child, const cc_division_t *division)
{
    cc_bootstrap_t *parent = division->parent;
    ccomm_status_t status = cc_poller_init(&child->poller);
    if (status != CCOMM_OK)
        return status;
    status = cc_mailbox_init(&child->mailbox, parent->group.size, &child->poller);
    if (status != CCOMM_OK)
        goto destroy_poller;

    /* The thread waits for this lock, so a call that fails has not taken a split's number. */
    pthread_mutex_lock(&child->mailbox.lock);
    cc_petition_t *petition = child->petition;
    status = cc_thread_start("ccomm-control", run_control_thread, child, &child->thread);
    if (status == CCOMM_OK)
        cc_petition_file(petition, division->is_split, child->group.timeout, parent->group.rank,
                         &parent->mailbox, &child->poller);
    pthread_mutex_unlock(&child->mailbox.lock);
    if (status == CCOMM_OK)
        return CCOMM_OK;

    cc_mailbox_destroy(&child->mailbox);
destroy_poller:
    cc_poller_destroy(&child->poller);
    return status;
}

ccomm_status_t cc_bootstrap_divide(const cc_bootstrap_params_t *params,
                                   const cc_division_t *division, cc_bootstrap_t **bootstrap)
{
    cc_bootstrap_t *child = calloc(1, sizeof *child);
    if (!child)
        return cc_fail_no_memory("a communicator");
    child->group = (cc_group_t){.timeout = params->config->setup_timeout_ns,
                                .settings = params->settings,
                                .logger = params->logger};
    child->callbacks = params->callbacks;
    cc_meeting_init(&child->meeting, &child->group);

    ccomm_status_t status = cc_petition_create(&division->parent->group, division, params->card,
                                               child->meeting.listeners, &child->petition);
    if (status == CCOMM_OK)
        status = start_child_thread(child, division);
    if (status == CCOMM_OK) {
        *bootstrap = child;
        return CCOMM_OK;
    }
    if (child->petition)
        cc_petition_free(child->petition);
    cc_meeting_end(&child->meeting);
    free(child);
    return status;
}

ccomm_status_t cc_bootstrap_test(cc_bootstrap_t *bootstrap)
{
    cc_mailbox_t *mailbox = &bootstrap->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    ccomm_status_t status = cc_failure_raise(&mailbox->meeting_failure);
    if (status == CCOMM_OK && !mailbox->met)
        status = CCOMM_PENDING;
    pthread_mutex_unlock(&mailbox->lock);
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

const unsigned char *cc_bootstrap_card(const cc_bootstrap_t *bootstrap, int rank)
{
    return bootstrap->group.members[rank].card;
}

unsigned cc_bootstrap_loss(const cc_bootstrap_t *bootstrap, int rank)
{
    return cc_losses_of(&bootstrap->mailbox.losses, rank);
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
    pthread_mutex_lock(&bootstrap->mailbox.lock);
    uint64_t events = bootstrap->mailbox.events;
    pthread_mutex_unlock(&bootstrap->mailbox.lock);
    return events;
}

void cc_bootstrap_wait(cc_bootstrap_t *bootstrap, uint64_t events, uint64_t deadline)
{
    cc_mailbox_t *mailbox = &bootstrap->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    while (mailbox->events == events)
        if (!cc_cond_wait_until(&mailbox->changed, &mailbox->lock, deadline))
            break;
    pthread_mutex_unlock(&mailbox->lock);
}

void cc_bootstrap_wake(cc_bootstrap_t *bootstrap)
{
    pthread_mutex_lock(&bootstrap->mailbox.lock);
    cc_mailbox_announce(&bootstrap->mailbox);
    pthread_mutex_unlock(&bootstrap->mailbox.lock);
}

static void stop(cc_bootstrap_t *bootstrap, cc_departure_t how, bool closing)
{
    cc_mailbox_t *mailbox = &bootstrap->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    if (!mailbox->stopped) {
        mailbox->stopped = true;
        mailbox->how = how;
    }
    /* Not through cc_fail(): the caller may be unwinding, and about to return its own error. */
    if (!mailbox->met && mailbox->meeting_failure.status == CCOMM_OK)
        mailbox->meeting_failure =
            (cc_failure_t){CCOMM_ERR_ABORTED,
                           "the communicator was aborted or destroyed before its ranks had met"};
    mailbox->stops++;
    mailbox->shut |= how == CC_PEER_CLOSED;
    mailbox->closing |= closing;
    cc_mailbox_announce(mailbox);
    cc_poller_wake(&bootstrap->poller);
    pthread_mutex_unlock(&mailbox->lock);
}

void cc_bootstrap_stop(cc_bootstrap_t *bootstrap, cc_departure_t how)
{
    stop(bootstrap, how, false);
}

void cc_bootstrap_close(cc_bootstrap_t *bootstrap)
{
    stop(bootstrap, CC_PEER_CLOSED, true);
    pthread_join(bootstrap->thread, NULL);
    cc_mailbox_destroy(&bootstrap->mailbox);
    cc_poller_destroy(&bootstrap->poller);
    free(bootstrap->group.members);
    free(bootstrap);
}
