/* Handles are numbers that are never reused, so a destroyed object's is recognised. */
#include "../base/atfork.h"
#include "coll.h"

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t user_left = PTHREAD_COND_INITIALIZER;
static cc_coll_t *objects;
static uintptr_t latest_handle;
static uintptr_t latest_inherited_handle;

/* A forked child leaves its parent's objects alone, and lacks any thread that held the lock. */
CC_IN_FORKED_CHILD(disown_objects)
{
    cc_fork_reset_lock(&list_lock);
    pthread_cond_init(&user_left, NULL);
    objects = NULL;
    latest_inherited_handle = latest_handle;
}

bool cc_coll_is_inherited(const ccomm_coll_t *handle)
{
    return handle && (uintptr_t)handle <= latest_inherited_handle;
}

void cc_coll_open(cc_coll_t *coll)
{
    pthread_mutex_lock(&list_lock);
    coll->handle = (ccomm_coll_t *)++latest_handle;
    coll->next = objects;
    objects = coll;
    pthread_mutex_unlock(&list_lock);
}

static cc_coll_t **find(const ccomm_coll_t *handle)
{
    cc_coll_t **place = &objects;
    while (*place && (*place)->handle != handle)
        place = &(*place)->next;
    return place;
}

static ccomm_status_t fail_unknown(void)
{
    return cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_coll_t is null or was destroyed");
}

/* Keeps the object from being freed, without its lock. */
static ccomm_status_t hold(const ccomm_coll_t *handle, cc_coll_t **held)
{
    if (cc_coll_is_inherited(handle))
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the ccomm_coll_t belongs to the process that forked this one: use it "
                            "there, or create a new context in this process");
    pthread_mutex_lock(&list_lock);
    cc_coll_t *coll = *find(handle);
    if (coll)
        coll->users++;
    pthread_mutex_unlock(&list_lock);
    if (!coll)
        return fail_unknown();
    *held = coll;
    return CCOMM_OK;
}

static ccomm_status_t let_go(cc_coll_t *coll, ccomm_status_t status)
{
    pthread_mutex_lock(&list_lock);
    coll->users--;
    pthread_cond_broadcast(&user_left);
    pthread_mutex_unlock(&list_lock);
    return status;
}

ccomm_status_t ccomm_coll_error(ccomm_coll_t *handle)
{
    cc_coll_t *coll;
    ccomm_status_t status = hold(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    uint64_t generation;
    return let_go(coll, coll->failure_table ? cc_coll_check(coll, &generation)
                                            : ccomm_comm_error(coll->comm, NULL));
}

ccomm_status_t cc_coll_use(const ccomm_coll_t *handle, cc_coll_t **used)
{
    cc_coll_t *coll;
    ccomm_status_t status = hold(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    pthread_mutex_lock(&coll->lock);
    if (!coll->handle) {
        cc_coll_unuse(coll, CCOMM_OK);
        return fail_unknown();
    }
    *used = coll;
    return CCOMM_OK;
}

ccomm_status_t cc_coll_use_set_up(const ccomm_coll_t *handle, cc_coll_t **used)
{
    ccomm_status_t status = cc_coll_use(handle, used);
    if (status != CCOMM_OK || ((*used)->is_ready && !(*used)->setup))
        return status;
    cc_coll_unuse(*used, CCOMM_OK);
    return cc_coll_fail(CCOMM_ERR_INVALID,
                        "the ccomm_coll_t is not set up: call ccomm_coll_test() until it returns "
                        "CCOMM_OK, and destroy it if its creation fails");
}

ccomm_status_t cc_coll_use_ready(const ccomm_coll_t *handle, cc_coll_t **used)
{
    ccomm_status_t status = cc_coll_use_set_up(handle, used);
    if (status != CCOMM_OK)
        return status;
    uint64_t generation;
    status = cc_coll_check(*used, &generation);
    if (status != CCOMM_OK)
        cc_coll_unuse(*used, status);
    return status;
}

ccomm_status_t cc_coll_unuse(cc_coll_t *coll, ccomm_status_t status)
{
    pthread_mutex_unlock(&coll->lock);
    return let_go(coll, status);
}

void cc_coll_close(cc_coll_t *coll)
{
    pthread_mutex_lock(&list_lock);
    *find(coll->handle) = coll->next;
    coll->handle = NULL;
    pthread_mutex_unlock(&coll->lock);
    while (coll->users > 1)
        pthread_cond_wait(&user_left, &list_lock);
    pthread_mutex_unlock(&list_lock);
}

ccomm_status_t cc_coll_explain(cc_coll_t *coll, ccomm_status_t status)
{
    uint64_t generation;
    ccomm_status_t first = status == CCOMM_OK ? CCOMM_OK : cc_coll_check(coll, &generation);
    return first != CCOMM_OK ? first : status;
}
