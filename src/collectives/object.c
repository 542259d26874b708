/* Goes from a ccomm_coll_t to its object, and locks that for the length of a call. */
#include "../base/handle.h"
#include "coll.h"

bool cc_coll_is_inherited(const ccomm_coll_t *handle)
{
    return cc_handle_is_inherited(handle, CC_KIND_COLL);
}

ccomm_status_t cc_coll_open(cc_coll_t *coll)
{
    void *handle = NULL;
    ccomm_status_t status = cc_handle_open(CC_KIND_COLL, NULL, coll, &handle);
    coll->handle = handle;
    return status;
}

static ccomm_status_t fail_unknown(void)
{
    return cc_coll_fail(CCOMM_ERR_INVALID, "the ccomm_coll_t is null or was destroyed");
}

ccomm_status_t cc_coll_hold(const ccomm_coll_t *handle, cc_coll_t **held)
{
    if (cc_coll_is_inherited(handle))
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the ccomm_coll_t belongs to the process that forked this one: use it "
                            "there, or create a new context in this process");
    cc_coll_t *coll = cc_handle_try_use(handle, CC_KIND_COLL);
    if (!coll)
        return fail_unknown();
    *held = coll;
    return CCOMM_OK;
}

ccomm_status_t cc_coll_let_go(cc_coll_t *coll, ccomm_status_t status)
{
    cc_handle_unuse(coll->handle);
    return status;
}

ccomm_status_t ccomm_coll_error(ccomm_coll_t *handle)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_hold(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    uint64_t generation;
    return cc_coll_let_go(coll, coll->failure_table ? cc_coll_check(coll, &generation)
                                                    : ccomm_comm_error(coll->comm, NULL));
}

ccomm_status_t cc_coll_use(const ccomm_coll_t *handle, cc_coll_t **used)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_hold(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    pthread_mutex_lock(&coll->lock);
    if (coll->is_closed) {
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
    return cc_coll_fail_not_set_up();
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
    return cc_coll_let_go(coll, status);
}

void cc_coll_close(cc_coll_t *coll)
{
    cc_handle_claim(coll->handle);
    coll->is_closed = true;
    pthread_mutex_unlock(&coll->lock);
    cc_handle_await_sole(coll->handle);
    cc_handle_close(coll->handle);
}

ccomm_status_t cc_coll_explain(cc_coll_t *coll, ccomm_status_t status)
{
    uint64_t generation;
    ccomm_status_t first = status == CCOMM_OK ? CCOMM_OK : cc_coll_check(coll, &generation);
    return first != CCOMM_OK ? first : status;
}
