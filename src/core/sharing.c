/* The set-up requests that pass a region, or a payload of bytes, from one rank to another. */
#include <ccomm/setup.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/handle.h"
#include "core/memory.h"
#include "core/outcome.h"
#include "core/setup.h"

/* It keeps only the handle, so that closing the region never has to wait for a batch. */
typedef struct share {
    cc_request_t request;
    const void *handle;
} share_t;

typedef struct import {
    cc_request_t request;
    cc_memory_t *memory;
    ccomm_memory_t **output;
} import_t;

ccomm_status_t cc_memory_offer(const char *function, const void *handle,
                               cc_connection_t *connection, cc_writer_t *offer)
{
    cc_memory_t *memory = cc_handle_use_in(function, handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_memory_check_alive(memory);
    if (status == CCOMM_OK && memory->is_borrowed)
        status = cc_memory_subscribe(memory, connection->comm, connection->peer);
    cc_write_u32(offer, memory->is_borrowed);
    if (status == CCOMM_OK)
        status = cc_region_export(connection, &memory->region, offer);
    cc_handle_unuse(handle);
    return status;
}

static ccomm_status_t share_offer(cc_request_t *request, cc_connection_t *connection,
                                  cc_writer_t *offer)
{
    return cc_memory_offer("ccomm_setup_share", ((share_t *)request)->handle, connection, offer);
}

static const cc_request_kind_t region_kind = {"regions", "shares", "imports", .order = 10};

static const cc_request_ops_t share_ops = {&region_kind, share_offer, NULL, cc_request_free,
                                           cc_request_discard};

ccomm_status_t cc_memory_check_shareable(const cc_comm_t *comm, const void *handle,
                                         ccomm_ref_t *ref)
{
    cc_memory_t *memory = cc_handle_use_in("`memory`", handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    bool imported = memory->comm != NULL;
    bool foreign = memory->context != comm->context;
    *ref = cc_memory_ref(memory);
    cc_handle_unuse(handle);
    if (imported)
        return cc_fail(CCOMM_ERR_INVALID, "the region is an import: only its owner can share it");
    if (foreign)
        return cc_fail(CCOMM_ERR_INVALID, "the region belongs to another context: register the "
                                          "memory with the communicator's context");
    return CCOMM_OK;
}

static ccomm_status_t make_share(cc_comm_t *comm, const void *handle, cc_request_t **request)
{
    ccomm_ref_t ref;
    ccomm_status_t status = cc_memory_check_shareable(comm, handle, &ref);
    if (status != CCOMM_OK)
        return status;
    share_t *share = malloc(sizeof *share);
    if (!share)
        return cc_fail_no_memory("a set-up request");
    *share = (share_t){.request.ops = &share_ops, .handle = handle};
    *request = &share->request;
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_share(ccomm_setup_t *setup, int peer, ccomm_memory_t *memory)
{
    return cc_setup_post(__func__, setup, peer, make_share, memory);
}

static void destroy_import(cc_resource_t *resource)
{
    cc_memory_free(CC_CONTAINER(resource, cc_memory_t, resource), CC_KERNELS_PENDING);
}

ccomm_status_t cc_memory_import(cc_connection_t *connection, cc_reader_t *offer,
                                cc_memory_t **imported)
{
    cc_comm_t *comm = connection->comm;
    cc_memory_t *memory = malloc(sizeof *memory);
    if (!memory)
        return cc_fail_no_memory("a memory region");
    *memory = (cc_memory_t){.resource.destroy = destroy_import,
                            .context = comm->context,
                            .comm = comm,
                            .peer = connection->peer};
    *imported = memory;
    bool is_borrowed = cc_read_u32(offer) != 0;
    ccomm_status_t status = cc_region_import(connection, offer, false, &memory->region);
    if (status != CCOMM_OK)
        return status;
    memory->is_borrowed = is_borrowed;
    pthread_mutex_lock(&comm->lock);
    if (is_borrowed)
        cc_list_append(&comm->borrowed_imports, &memory->borrowed_node);
    pthread_mutex_unlock(&comm->lock);
    return cc_handle_open(CC_KIND_MEMORY, comm->handle, memory, &memory->handle);
}

static ccomm_status_t import_accept(cc_request_t *request, cc_connection_t *connection,
                                    cc_reader_t *offer)
{
    return cc_memory_import(connection, offer, &((import_t *)request)->memory);
}

static void import_commit(cc_request_t *request)
{
    import_t *import = (import_t *)request;
    cc_list_append(&import->memory->comm->resources, &import->memory->resource.node);
    *import->output = import->memory->handle;
    free(import);
}

static void import_discard(cc_request_t *request, bool peer_may_use)
{
    (void)peer_may_use;
    import_t *import = (import_t *)request;
    if (import->memory)
        cc_memory_free(import->memory, CC_IDLE);
    free(import);
}

static const cc_request_ops_t import_ops = {&region_kind, NULL, import_accept, import_commit,
                                            import_discard};

static ccomm_status_t make_import(cc_comm_t *comm, const void *arguments, cc_request_t **request)
{
    (void)comm;
    ccomm_memory_t **output = *(ccomm_memory_t * *const *)arguments;
    if (!output)
        return cc_fail(CCOMM_ERR_INVALID, "`memory` is null");
    import_t *import = malloc(sizeof *import);
    if (!import)
        return cc_fail_no_memory("a set-up request");
    *import = (import_t){.request.ops = &import_ops, .output = output};
    *request = &import->request;
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_import(ccomm_setup_t *setup, int peer, ccomm_memory_t **memory)
{
    return cc_setup_post(__func__, setup, peer, make_import, &memory);
}
