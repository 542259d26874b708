/* A communicator's life: creation, abort and destruction. */
#include "core/comm.h"

#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/sized.h"
#include "core/connection.h"
#include "core/errors.h"
#include "core/handle.h"
#include "core/memory.h"
#include "core/watch.h"

CCOMM_STATIC_ASSERT(sizeof(cc_peer_info_t) <= CC_PEER_INFO_BYTES);

cc_peer_info_t cc_comm_peer_info(const cc_comm_t *comm, int rank)
{
    cc_peer_info_t peer_info;
    memcpy(&peer_info, cc_bootstrap_peer_info(comm->bootstrap, rank), sizeof peer_info);
    return peer_info;
}

ccomm_status_t cc_comm_check_rank(const cc_comm_t *comm, int rank)
{
    if (rank < 0 || rank >= comm->size)
        return cc_fail(CCOMM_ERR_RANGE, "there is no rank %d: the communicator has ranks 0 to %d",
                       rank, comm->size - 1);
    return CCOMM_OK;
}

ccomm_status_t cc_comm_use_in(const char *function, const void *handle, cc_comm_t **used)
{
    cc_comm_t *comm = cc_handle_use_in(function, handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_bootstrap_test(comm->bootstrap);
    if (status == CCOMM_OK && comm->size == 0)
        status = cc_fail(CCOMM_ERR_INVALID,
                         "%s: this child of CCOMM_NO_COLOR has no ranks: destroy it", function);
    if (status == CCOMM_OK) {
        *used = comm;
        return CCOMM_OK;
    }
    cc_handle_unuse(handle);
    return status == CCOMM_PENDING ? cc_fail_joining(function) : status;
}

static ccomm_status_t resolve_config(const cc_settings_t *settings,
                                     const ccomm_comm_config_t *given, ccomm_comm_config_t *config)
{
    ccomm_status_t status = cc_sized_read("ccomm_comm_config_t", given, config, sizeof *config);
    if (status != CCOMM_OK)
        return status;
    if ((unsigned)config->link >= CC_LINK_COUNT)
        return cc_fail(CCOMM_ERR_INVALID, "link %d is not a ccomm_link_t", (int)config->link);
    if (config->ranks_per_node < 0)
        return cc_fail(CCOMM_ERR_INVALID, "ranks_per_node is %d: give a positive number, or 0",
                       config->ranks_per_node);
    if (config->timeout_ns == 0)
        config->timeout_ns = settings->timeout;
    if (config->setup_timeout_ns == 0)
        config->setup_timeout_ns = settings->setup_timeout;
    if (config->link == CCOMM_LINK_AUTO)
        config->link = (ccomm_link_t)settings->link;
    if (config->ranks_per_node == 0)
        config->ranks_per_node = (int)settings->ranks_per_node;
    return CCOMM_OK;
}

static void on_departure(void *comm, int peer, cc_departure_t how, const char *reason)
{
    cc_memory_note_departure(comm, peer);
    cc_comm_lose_peer(comm, peer, how, reason);
}

static void on_notice(void *comm, int peer, uint32_t tag, cc_reader_t body)
{
    uint32_t notice = cc_read_u32(&body);
    if (notice == CC_NOTICE_REGION_CLOSED)
        cc_memory_note_closed(comm, peer, tag);
    else
        cc_states_note_closed(comm, peer, tag, notice != CC_NOTICE_SET_CLOSED);
}

static void on_formed(void *data, int rank, int size)
{
    cc_comm_t *comm = data;
    pthread_mutex_lock(&comm->lock);
    comm->rank = rank;
    comm->size = size;
    pthread_mutex_unlock(&comm->lock);
}

static cc_comm_t *comm_new(cc_context_t *context, const ccomm_comm_config_t *config)
{
    cc_comm_t *comm = calloc(1, sizeof *comm);
    if (!comm)
        return NULL;
    comm->context = context;
    comm->created_at = cc_now();
    comm->timeout = config->timeout_ns;
    comm->setup_timeout = config->setup_timeout_ns;
    comm->error = (ccomm_error_t)CCOMM_ERROR_INIT;
    pthread_mutex_init(&comm->setup_lock, NULL);
    pthread_mutex_init(&comm->lock, NULL);
    cc_arena_init(&comm->arenas[CCOMM_MEMORY_DEVICE], context, CCOMM_MEMORY_DEVICE);
    cc_arena_init(&comm->arenas[CCOMM_MEMORY_HOST], context, CCOMM_MEMORY_HOST);
    cc_list_init(&comm->node);
    cc_list_init(&comm->batches);
    cc_list_init(&comm->resources);
    cc_list_init(&comm->deferred_free);
    cc_list_init(&comm->channel_states);
    cc_list_init(&comm->departures);
    cc_list_init(&comm->borrowed_imports);
    return comm;
}

static ccomm_status_t start_rendezvous(cc_comm_t *comm, const ccomm_comm_config_t *config,
                                       const cc_split_params_t *split)
{
    cc_context_t *context = comm->context;
    const cc_device_info_t *device = cc_device_info(context->device);
    cc_peer_info_t peer_info = {
        cc_process_id(), device->kind, config->link, {0}, context->settings.peer_access};
    memcpy(peer_info.device_uuid, device->uuid, sizeof peer_info.device_uuid);
    cc_bootstrap_params_t params = {config,
                                    &context->settings,
                                    &context->logger,
                                    {comm, on_departure, on_notice, on_formed},
                                    {0}};
    memcpy(params.peer_info, &peer_info, sizeof peer_info);

    cc_bootstrap_t *bootstrap;
    comm->is_child = split != NULL;
    comm->rank = -1;
    ccomm_status_t status = split ? cc_bootstrap_split(&params, split, &bootstrap)
                                  : cc_bootstrap_start(&params, &bootstrap);
    if (status != CCOMM_OK)
        return status;
    pthread_mutex_lock(&comm->lock);
    comm->bootstrap = bootstrap;
    pthread_mutex_unlock(&comm->lock);
    if (!split && context->trace)
        cc_trace_file_name_rank(cc_trace_file(context->trace), cc_bootstrap_rank(bootstrap));
    if (!split)
        on_formed(comm, cc_bootstrap_rank(bootstrap), cc_bootstrap_size(bootstrap));
    return CCOMM_OK;
}

static ccomm_status_t enlist(cc_comm_t *comm)
{
    cc_context_t *context = comm->context;
    pthread_mutex_lock(&context->lock);
    bool closing = context->closing;
    if (!closing)
        cc_list_append(&context->comms, &comm->node);
    pthread_mutex_unlock(&context->lock);
    return closing ? cc_fail(CCOMM_ERR_ABORTED, "another thread destroyed the context") : CCOMM_OK;
}

static ccomm_status_t await_rendezvous(cc_bootstrap_t *bootstrap)
{
    for (;;) {
        uint64_t events = cc_bootstrap_events(bootstrap);
        ccomm_status_t status = cc_bootstrap_test(bootstrap);
        if (status != CCOMM_PENDING)
            return status;
        cc_bootstrap_wait(bootstrap, events, CCOMM_NEVER);
    }
}

ccomm_status_t cc_comm_open(cc_context_t *context, const ccomm_comm_config_t *given,
                            const cc_split_params_t *split, bool wait, ccomm_comm_t **opened)
{
    ccomm_comm_config_t config;
    ccomm_status_t status = resolve_config(&context->settings, given, &config);
    if (status != CCOMM_OK)
        return status;
    cc_context_trim_excess(context);
    cc_comm_t *comm = comm_new(context, &config);
    if (!comm)
        return cc_fail_no_memory("a communicator");

    status = cc_handle_open(CC_KIND_COMM, context->handle, comm, &comm->handle);
    if (status == CCOMM_OK)
        status = start_rendezvous(comm, &config, split);
    if (status == CCOMM_OK)
        status = enlist(comm);
    if (status == CCOMM_OK && wait)
        status = await_rendezvous(comm->bootstrap);
    if (status == CCOMM_OK) {
        *opened = comm->handle;
        return CCOMM_OK;
    }
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, status);
    cc_comm_free(comm);
    return cc_failure_raise(&failure);
}

static ccomm_status_t open_in(const char *function, ccomm_context_t *handle,
                              const ccomm_comm_config_t *config, bool wait, ccomm_comm_t **comm)
{
    if (!comm)
        return cc_fail(CCOMM_ERR_INVALID, "%s: `comm` is null", function);
    cc_context_t *context = cc_handle_use_in(function, handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_comm_open(context, config, NULL, wait, comm);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_create(ccomm_context_t *context, const ccomm_comm_config_t *config,
                                 ccomm_comm_t **comm)
{
    return open_in(__func__, context, config, true, comm);
}

ccomm_status_t ccomm_comm_start(ccomm_context_t *context, const ccomm_comm_config_t *config,
                                ccomm_comm_t **comm)
{
    return open_in(__func__, context, config, false, comm);
}

ccomm_status_t ccomm_comm_test(ccomm_comm_t *handle)
{
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_bootstrap_test(comm->bootstrap);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_abort(ccomm_comm_t *handle)
{
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&comm->lock);
    if (comm->size == 0)
        cc_describe("this rank aborted the communicator before it had a rank there: destroy it");
    else
        cc_describe("rank %d aborted the communicator: to go on, shrink it or create another",
                    comm->rank);
    pthread_mutex_unlock(&comm->lock);
    cc_comm_record(comm, (ccomm_error_t){.status = CCOMM_ERR_ABORTED, .peer = -1, .channel = -1});
    cc_states_stop_all(comm, true);
    cc_bootstrap_stop(comm->bootstrap, CC_PEER_ABORTED);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

/* Ports drain before the goodbye, or peers would give up on signals that are still on their way. */
void cc_comm_shutdown(cc_comm_t *comm)
{
    cc_states_stop_all(comm, false);
    if (!cc_progress_drain(&comm->context->progress, comm, cc_deadline_after(CC_CLOSE_GRACE)))
        atomic_store(&comm->is_undrained, true);
    cc_states_stop_all(comm, true);
    cc_bootstrap_stop(comm->bootstrap, CC_PEER_CLOSED);
}

static void destroy_resources(cc_list_t *resources)
{
    for (cc_list_t *node; (node = cc_list_take(resources));) {
        cc_resource_t *resource = CC_CONTAINER(node, cc_resource_t, node);
        resource->destroy(resource);
    }
}

ccomm_status_t cc_comm_free(cc_comm_t *comm)
{
    pthread_mutex_lock(&comm->context->lock);
    cc_list_remove(&comm->node);
    pthread_mutex_unlock(&comm->context->lock);

    destroy_resources(&comm->batches);
    destroy_resources(&comm->resources);
    destroy_resources(&comm->deferred_free);
    cc_connections_close(comm);
    if (comm->bootstrap)
        cc_bootstrap_close(comm->bootstrap);

    cc_comm_free_departures(comm);
    cc_arena_finish(&comm->arenas[CCOMM_MEMORY_DEVICE]);
    cc_arena_finish(&comm->arenas[CCOMM_MEMORY_HOST]);
    pthread_mutex_destroy(&comm->lock);
    pthread_mutex_destroy(&comm->setup_lock);
    cc_handle_close(comm->handle);
    ccomm_status_t status = cc_failure_raise(&comm->dropped);
    free(comm);
    return status;
}

ccomm_status_t ccomm_comm_destroy(ccomm_comm_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_COMM))
        return CCOMM_OK;
    cc_comm_t *comm = cc_handle_take(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    cc_comm_shutdown(comm);
    cc_handle_await_sole(handle);
    return cc_comm_free(comm);
}
