/*
 * The creation and destruction of contexts and communicators, with split, shrink and abort. These
 * touch every part of the core, so they stand at its top, and no other file calls them.
 *
 * Destruction has two halves. The first ends every wait, so that other threads leave their calls.
 * The second runs once they have, and frees everything.
 */
#include <ccomm/group.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/handle.h"
#include "base/random.h"
#include "base/sized.h"
#include "core/active_messages.h"
#include "core/comm.h"
#include "core/connection.h"
#include "core/errors.h"
#include "core/memory.h"
#include "proxy_process/image.h"

static ccomm_status_t choose_logger(const ccomm_context_config_t *config, cc_context_t *context)
{
    ccomm_log_level_t level = config->log_level;
    if ((unsigned)level > CCOMM_LOG_DEBUG)
        return cc_fail(CCOMM_ERR_INVALID, "log_level %d is not a ccomm_log_level_t", (int)level);
    if (level == CCOMM_LOG_DEFAULT)
        level = (ccomm_log_level_t)context->settings.log;
    context->logger = (cc_logger_t){
        .level = level == CCOMM_LOG_DEFAULT ? CCOMM_LOG_WARN : level,
        .write = config->log,
        .data = config->log_data,
        .omits_errors = level == CCOMM_LOG_DEFAULT && !config->log,
        /* All contexts share standard error, where each warning is therefore printed once. */
        .fallbacks_logged = config->log ? &context->fallbacks_logged : NULL,
    };
    return CCOMM_OK;
}

/* Warns if CCOMM_DEVICE_AUTO took the CPU on a machine with a GPU that nobody meant to hide. */
static void warn_of_unused_gpu(const cc_context_t *context)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if ((visible && cc_spells(visible, "|-1|none")) || access("/dev/nvidiactl", F_OK) != 0)
        return;
    /* When this counts no GPU, it leaves the reason as the error text. */
    ccomm_device_count(CCOMM_DEVICE_CUDA, &(int){0});
    cc_warn_once(&context->logger, CC_FALLBACK_NO_GPU,
                 "this machine has an NVIDIA device, but the context uses the CPU: %s; if that is "
                 "meant, ask for CCOMM_DEVICE_CPU",
                 ccomm_last_error());
}

static ccomm_status_t prepare_gpu(cc_context_t *context, ccomm_proxy_kind_t proxy)
{
    const cc_settings_t *settings = &context->settings;
    ccomm_status_t status = cc_stream_create(context->device, &context->stream);
    if (proxy == CCOMM_PROXY_DEFAULT)
        proxy = (ccomm_proxy_kind_t)settings->proxy;
    if (status != CCOMM_OK || proxy != CCOMM_PROXY_PROCESS)
        return status;
    cc_program_t program = cc_proxy_program(settings->proxy_program);
    return cc_device_start_process(context->device, &program, settings->setup_timeout);
}

static void context_free(cc_context_t *context)
{
    if (context->service)
        context->service->close(context->service);
    cc_stream_destroy(context->stream);
    cc_progress_finish(&context->progress);
    cc_trace_close(context->trace);
    cc_device_close(context->device);
    pthread_mutex_destroy(&context->service_lock);
    pthread_mutex_destroy(&context->lock);
    cc_handle_close(context->handle);
    free(context);
}

ccomm_status_t ccomm_context_create(const ccomm_context_config_t *given, ccomm_context_t **created)
{
    if (!created)
        return cc_fail_null("context");
    ccomm_context_config_t config;
    ccomm_status_t status = cc_sized_read("ccomm_context_config_t", given, &config, sizeof config);
    if (status != CCOMM_OK)
        return status;
    if ((unsigned)config.proxy > CCOMM_PROXY_PROCESS)
        return cc_fail(CCOMM_ERR_INVALID, "proxy %d is not a ccomm_proxy_kind_t",
                       (int)config.proxy);
    cc_context_t *context = calloc(1, sizeof *context);
    if (!context)
        return cc_fail_no_memory("a context");

    status = cc_settings_read(&context->settings);
    if (status == CCOMM_OK)
        status = choose_logger(&config, context);
    if (status == CCOMM_OK)
        status = cc_progress_check_settings(&context->settings, &context->logger);
    if (status == CCOMM_OK)
        status = cc_device_open(config.device_kind, config.device_index, &context->logger,
                                &context->device);
    if (status != CCOMM_OK) {
        free(context);
        return status;
    }

    context->owner = cc_new_owner();
    cc_progress_init(&context->progress, context->device, &context->settings, &context->logger);
    pthread_mutex_init(&context->service_lock, NULL);
    pthread_mutex_init(&context->lock, NULL);
    cc_list_init(&context->comms);
    cc_list_init(&context->memories);
    if (cc_device_info(context->device)->kind != CCOMM_DEVICE_CPU)
        status = prepare_gpu(context, config.proxy);
    else if (config.device_kind == CCOMM_DEVICE_AUTO)
        warn_of_unused_gpu(context);
    if (status == CCOMM_OK)
        status =
            cc_trace_open(&context->settings, &context->logger, context->device, &context->trace);
    if (status == CCOMM_OK)
        status = cc_handle_open(CC_KIND_CONTEXT, NULL, context, &context->handle);
    if (status == CCOMM_OK)
        *created = context->handle;
    else
        context_free(context);
    return status;
}

/*
 * The first half of destruction, which can be repeated. The ports drain before the bootstrap says
 * goodbye, or peers would give up on signals that are still on their way.
 */
static void comm_shutdown(cc_comm_t *comm)
{
    cc_comm_stop(comm, false);
    if (!cc_progress_drain(&comm->context->progress, comm, cc_deadline_after(CC_CLOSE_GRACE)))
        atomic_store(&comm->is_undrained, true);
    cc_comm_stop(comm, true);
    cc_bootstrap_stop(comm->bootstrap, CC_PEER_CLOSED);
}

static void destroy_resources(cc_list_t *resources)
{
    for (cc_list_t *node; (node = cc_list_take(resources));) {
        cc_resource_t *resource = CC_CONTAINER(node, cc_resource_t, node);
        resource->destroy(resource);
    }
}

/*
 * The second half, for when no other thread is in a call on the communicator or its resources. It
 * fails if transfers were lost, but frees the communicator all the same.
 */
static ccomm_status_t comm_free(cc_comm_t *comm)
{
    pthread_mutex_lock(&comm->context->lock);
    cc_list_remove(&comm->node);
    pthread_mutex_unlock(&comm->context->lock);

    cc_active_stop(comm);
    CC_LIST_EACH (node, &comm->resources) {
        cc_resource_t *resource = CC_CONTAINER(node, cc_resource_t, node);
        if (resource->before_destroy)
            resource->before_destroy(resource);
    }
    destroy_resources(&comm->batches);
    destroy_resources(&comm->resources);
    destroy_resources(&comm->deferred_free);
    cc_connections_close(comm);
    if (comm->bootstrap)
        cc_bootstrap_close(comm->bootstrap);

    cc_active_finish(comm);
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

static ccomm_status_t resolve_config(const cc_settings_t *settings,
                                     const ccomm_comm_config_t *given, ccomm_comm_config_t *config)
{
    ccomm_status_t status = cc_sized_read("ccomm_comm_config_t", given, config, sizeof *config);
    if (status != CCOMM_OK)
        return status;
    if ((unsigned)config->link >= CC_LINK_COUNT)
        return cc_fail(CCOMM_ERR_INVALID, "link %d is not a ccomm_link_t", (int)config->link);
    if (config->link == CCOMM_LINK_MODELLED)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the modelled link cannot be forced: set CCOMM_NETWORK_MODEL instead");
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

/* The bootstrap calls this function and the next two, mostly on its control thread. */
static void on_departure(void *comm, int peer, cc_departure_t how, const char *reason)
{
    cc_active_note_closed(comm, peer, 0);
    cc_memory_note_departure(comm, peer);
    cc_comm_lose_peer(comm, peer, how, reason);
}

static void on_notice(void *comm, int peer, uint32_t tag, cc_writer_t *body)
{
    cc_reader_t reader = cc_reader_of(body);
    uint32_t notice = cc_read_u32(&reader);
    if (notice == CC_NOTICE_ACTIVE_MESSAGE) {
        cc_active_receive(comm, peer, tag, body);
    } else if (notice == CC_NOTICE_REGION_CLOSED) {
        cc_active_note_closed(comm, peer, tag);
        cc_memory_note_closed(comm, peer, tag);
    } else {
        cc_states_note_closed(comm, peer, tag, notice != CC_NOTICE_SET_CLOSED);
    }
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
    cc_active_init(comm);
    return comm;
}

static ccomm_status_t start_rendezvous(cc_comm_t *comm, const ccomm_comm_config_t *config,
                                       const cc_split_params_t *split)
{
    cc_context_t *context = comm->context;
    const cc_device_info_t *device = cc_device_info(context->device);
    cc_peer_info_t peer_info = {
        cc_process_id(), device->kind, config->link, {0}, context->settings.peer_access, {0}};
    /* The context has already checked the setting. */
    cc_network_model_parse(context->settings.network_model, &peer_info.network_model);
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
        cc_trace_name_rank(context->trace, cc_bootstrap_rank(bootstrap));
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

/* Creates a communicator, which is a child if `split` is given. */
static ccomm_status_t comm_open(cc_context_t *context, const ccomm_comm_config_t *given,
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
    comm_free(comm);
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
    ccomm_status_t status = comm_open(context, config, NULL, wait, comm);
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
        status = comm_open(parent->context, &config, &split, wait, child);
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
    cc_comm_stop(comm, true);
    cc_bootstrap_stop(comm->bootstrap, CC_PEER_ABORTED);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_comm_destroy(ccomm_comm_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_COMM))
        return CCOMM_OK;
    cc_comm_t *comm = cc_handle_take(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    comm_shutdown(comm);
    cc_handle_await_sole(handle);
    return comm_free(comm);
}

ccomm_status_t ccomm_context_destroy(ccomm_context_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_CONTEXT))
        return CCOMM_OK;
    cc_context_t *context = cc_handle_take(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;

    pthread_mutex_lock(&context->lock);
    context->closing = true;
    CC_LIST_EACH (node, &context->comms)
        comm_shutdown(CC_CONTAINER(node, cc_comm_t, node));
    pthread_mutex_unlock(&context->lock);
    cc_handle_await_sole(handle);

    cc_failure_t failure = {0};
    CC_LIST_EACH (node, &context->comms)
        cc_failure_keep(&failure, comm_free(CC_CONTAINER(node, cc_comm_t, node)));
    CC_LIST_EACH (node, &context->memories)
        cc_memory_free(CC_CONTAINER(node, cc_memory_t, resource.node), CC_KERNELS_PENDING);
    context_free(context);
    return cc_failure_raise(&failure);
}
