/* The life of a set-up batch as its user sees it. */
#include <ccomm/setup.h>

#include <stdlib.h>

#include "core/batch.h"
#include "core/handle.h"

static void destroy(cc_resource_t *resource)
{
    cc_batch_t *batch = CC_CONTAINER(resource, cc_batch_t, resource);
    cc_failure_keep(&batch->failure, cc_fail(CCOMM_ERR_ABORTED, "the communicator was destroyed"));
    cc_batch_conclude(batch);
    cc_handle_close(batch->handle);
    free(batch);
}

static ccomm_status_t begin(cc_comm_t *comm, uint32_t tag, const char *function,
                            ccomm_setup_t **setup)
{
    cc_batch_t *batch = malloc(sizeof *batch);
    if (!batch)
        return cc_fail_no_memory("a set-up batch");
    *batch =
        (cc_batch_t){.resource.destroy = destroy, .comm = comm, .tag = tag, .function = function};
    cc_list_init(&batch->partners);
    ccomm_status_t status = cc_handle_open(CC_KIND_SETUP, comm->handle, batch, &batch->handle);
    if (status != CCOMM_OK) {
        free(batch);
        return status;
    }
    *setup = batch->handle;
    pthread_mutex_lock(&comm->setup_lock);
    cc_list_append(&comm->batches, &batch->resource.node);
    pthread_mutex_unlock(&comm->setup_lock);
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_begin(ccomm_comm_t *handle, uint32_t tag, ccomm_setup_t **setup)
{
    if (!setup)
        return cc_fail_null("setup");
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    status = begin(comm, tag, NULL, setup);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t cc_setup_fill(const char *function, const void *handle, cc_batch_filler_t fill,
                             const void *arguments)
{
    cc_batch_t *batch = cc_handle_use_in(function, handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&batch->comm->setup_lock);
    ccomm_status_t status =
        batch->started
            ? cc_fail(CCOMM_ERR_INVALID, "the batch has started: post every request first")
            : fill(batch, arguments);
    if (status != CCOMM_OK)
        cc_describe("%s: %s", function, ccomm_last_error());
    cc_failure_keep(&batch->failure, status);
    pthread_mutex_unlock(&batch->comm->setup_lock);
    cc_handle_unuse(handle);
    return status;
}

typedef struct posting {
    int peer;
    cc_request_maker_t make;
    const void *arguments;
} posting_t;

static ccomm_status_t add_one(cc_batch_t *batch, const void *given)
{
    const posting_t *posting = given;
    cc_request_t *request;
    ccomm_status_t status = cc_comm_check_rank(batch->comm, posting->peer);
    if (status == CCOMM_OK)
        status = posting->make(batch->comm, posting->arguments, &request);
    return status == CCOMM_OK ? cc_batch_add(batch, posting->peer, request) : status;
}

ccomm_status_t cc_setup_post(const char *function, const void *handle, int peer,
                             cc_request_maker_t make, const void *arguments)
{
    return cc_setup_fill(function, handle, add_one, &(posting_t){peer, make, arguments});
}

ccomm_status_t cc_setup_run(const char *function, const void *comm_handle, cc_batch_filler_t fill,
                            const void *arguments)
{
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use_in(function, comm_handle, &comm);
    if (status != CCOMM_OK)
        return status;
    ccomm_setup_t *setup;
    status = begin(comm, 0, function, &setup);
    if (status == CCOMM_OK) {
        cc_setup_fill(function, setup, fill, arguments);
        status = ccomm_setup_finish(setup);
    }
    cc_handle_unuse(comm_handle);
    return status;
}

/* Returns true once the batch has ended. Otherwise `next` says when to look again. */
static bool advance(cc_batch_t *batch, uint64_t *next)
{
    pthread_mutex_lock(&batch->comm->setup_lock);
    cc_batch_start(batch);
    *next = cc_batches_advance(batch->comm);
    bool ended = batch->unfinished == 0;
    pthread_mutex_unlock(&batch->comm->setup_lock);
    return ended;
}

static ccomm_status_t close_claimed(cc_batch_t *batch)
{
    cc_handle_await_sole(batch->handle);
    pthread_mutex_lock(&batch->comm->setup_lock);
    cc_list_remove(&batch->resource.node);
    ccomm_status_t status = cc_batch_conclude(batch);
    pthread_mutex_unlock(&batch->comm->setup_lock);
    cc_handle_close(batch->handle);
    free(batch);
    return status;
}

static ccomm_status_t close_ended(cc_batch_t *batch)
{
    if (cc_handle_claim(batch->handle))
        return close_claimed(batch);
    cc_handle_unuse(batch->handle);
    return cc_fail(CCOMM_ERR_ABORTED, "another thread cancelled or finished the set-up batch");
}

ccomm_status_t ccomm_setup_start(ccomm_setup_t *handle)
{
    cc_batch_t *batch = cc_handle_use(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    uint64_t next;
    advance(batch, &next);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_test(ccomm_setup_t *handle)
{
    cc_batch_t *batch = cc_handle_use(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    uint64_t next;
    if (advance(batch, &next))
        return close_ended(batch);
    cc_handle_unuse(handle);
    return CCOMM_PENDING;
}

ccomm_status_t ccomm_setup_finish(ccomm_setup_t *handle)
{
    cc_batch_t *batch = cc_handle_use(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    cc_bootstrap_t *bootstrap = batch->comm->bootstrap;
    for (;;) {
        uint64_t events = cc_bootstrap_events(bootstrap);
        uint64_t next;
        if (advance(batch, &next))
            return close_ended(batch);
        cc_bootstrap_wait(bootstrap, events, next);
    }
}

ccomm_status_t ccomm_setup_cancel(ccomm_setup_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_SETUP))
        return CCOMM_OK;
    cc_batch_t *batch = cc_handle_take(handle, CC_KIND_SETUP);
    if (!batch)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&batch->comm->setup_lock);
    cc_batch_abandon(batch);
    pthread_mutex_unlock(&batch->comm->setup_lock);
    cc_bootstrap_wake(batch->comm->bootstrap);
    close_claimed(batch);
    return CCOMM_OK;
}
