/* Split and shrink, and the losses that call for a shrink. */
#include <ccomm/group.h>

#include "base/sized.h"
#include "core/comm.h"
#include "core/handle.h"

static ccomm_status_t inherit_config(cc_comm_t *parent, const ccomm_child_config_t *given,
                                     ccomm_comm_config_t *config)
{
    ccomm_child_config_t own;
    ccomm_status_t status = cc_sized_read("ccomm_child_config_t", given, &own, sizeof own);
    if (status == CCOMM_OK)
        status = cc_check_reserved("ccomm_child_config_t", own.reserved);
    if (status != CCOMM_OK)
        return status;
    *config = (ccomm_comm_config_t)CCOMM_COMM_CONFIG_INIT;
    pthread_mutex_lock(&parent->lock);
    config->timeout_ns = own.timeout_ns ? own.timeout_ns : parent->timeout;
    pthread_mutex_unlock(&parent->lock);
    config->setup_timeout_ns = own.setup_timeout_ns ? own.setup_timeout_ns : parent->setup_timeout;
    config->link = own.link ? own.link : cc_comm_peer_info(parent, parent->rank).forced_link;
    return CCOMM_OK;
}

static ccomm_status_t check_split(const cc_comm_t *parent, const cc_split_params_t *split)
{
    if (split->color < CCOMM_NO_COLOR)
        return cc_fail(CCOMM_ERR_INVALID, "the color is %d: give 0 or more, or CCOMM_NO_COLOR",
                       split->color);
    if (split->excluded_count < 0 || (split->excluded_count > 0 && !split->excluded))
        return cc_fail(CCOMM_ERR_INVALID, "`count` is %d%s", split->excluded_count,
                       split->excluded_count < 0 ? ": give 0 or more" : ", but `excluded` is null");
    for (int i = 0; i < split->excluded_count; i++) {
        ccomm_status_t status = cc_comm_check_rank(parent, split->excluded[i]);
        if (status != CCOMM_OK)
            return status;
        if (split->excluded[i] == parent->rank)
            return cc_fail(CCOMM_ERR_INVALID,
                           "rank %d excludes itself: only the ranks that stay call a shrink",
                           parent->rank);
    }
    return CCOMM_OK;
}

static ccomm_status_t create_child(const char *function, ccomm_comm_t *handle,
                                   cc_split_params_t split, const ccomm_child_config_t *given,
                                   bool wait, ccomm_comm_t **child)
{
    if (!child)
        return cc_fail(CCOMM_ERR_INVALID, "%s: `child` is null", function);
    cc_comm_t *parent;
    ccomm_status_t status = cc_comm_use_in(function, handle, &parent);
    if (status != CCOMM_OK)
        return status;
    split.parent = parent->bootstrap;
    ccomm_comm_config_t config;
    status = check_split(parent, &split);
    if (status == CCOMM_OK)
        status = inherit_config(parent, given, &config);
    if (status == CCOMM_OK)
        status = cc_comm_open(parent->context, &config, &split, wait, child);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_split(ccomm_comm_t *parent, int color, int key,
                                const ccomm_child_config_t *config, ccomm_comm_t **child)
{
    cc_split_params_t split = {.is_split = true, .color = color, .key = key};
    ccomm_status_t status = create_child(__func__, parent, split, config, true, child);
    if (status == CCOMM_OK && color == CCOMM_NO_COLOR) {
        ccomm_comm_destroy(*child);
        *child = NULL;
    }
    return status;
}

ccomm_status_t ccomm_comm_split_start(ccomm_comm_t *parent, int color, int key,
                                      const ccomm_child_config_t *config, ccomm_comm_t **child)
{
    cc_split_params_t split = {.is_split = true, .color = color, .key = key};
    return create_child(__func__, parent, split, config, false, child);
}

ccomm_status_t ccomm_comm_shrink(ccomm_comm_t *parent, const int *excluded, int count,
                                 const ccomm_child_config_t *config, ccomm_comm_t **child)
{
    cc_split_params_t split = {.excluded = excluded, .excluded_count = count};
    return create_child(__func__, parent, split, config, true, child);
}

ccomm_status_t ccomm_comm_shrink_start(ccomm_comm_t *parent, const int *excluded, int count,
                                       const ccomm_child_config_t *config, ccomm_comm_t **child)
{
    cc_split_params_t split = {.excluded = excluded, .excluded_count = count};
    return create_child(__func__, parent, split, config, false, child);
}

ccomm_status_t ccomm_comm_lost_ranks(ccomm_comm_t *handle, unsigned losses, int *ranks,
                                     int capacity, int *count)
{
    if (!count)
        return cc_fail_null("count");
    if (!ranks && capacity > 0)
        return cc_fail_null("ranks");
    if (capacity < 0)
        return cc_fail(CCOMM_ERR_INVALID, "`capacity` is %d: give 0 or more", capacity);
    if (losses == 0)
        return cc_fail(CCOMM_ERR_INVALID, "`losses` is 0: combine values of ccomm_loss_t");
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    *count = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        if (!(cc_bootstrap_loss(comm->bootstrap, rank) & losses))
            continue;
        if (*count < capacity)
            ranks[*count] = rank;
        ++*count;
    }
    cc_handle_unuse(handle);
    return CCOMM_OK;
}
