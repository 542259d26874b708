/* The link, its regions and its endpoints. */
#include "links/verbs/verbs.h"

#include <stdlib.h>

#include "base/clock.h"
#include "links/verbs/state.h"

enum {
    FLUSH_BUFFER_BYTES = 4096, /* A packet of the largest MTU. */
    PROBE_DEPTH = 1,
};

/* The NIC's retries end a probe sooner, unless CCOMM_VERBS_ACK_TIMEOUT is high. */
#define PROBE_TIMEOUT (10 * CC_SECOND)

static ccomm_status_t verbs_open(const cc_link_params_t *params, cc_link_t **opened)
{
    ccomm_status_t status = cc_verbs_load();
    if (status != CCOMM_OK)
        return status;
    cc_verbs_link_t *link = calloc(1, sizeof *link);
    if (!link)
        return cc_fail_no_memory("the verbs link");
    link->base = (cc_link_t){.ops = &cc_verbs_link, .wake_fd = -1};
    link->params = params;
    *opened = &link->base;
    return CCOMM_OK;
}

static void verbs_close(cc_link_t *base)
{
    cc_verbs_link_t *link = (cc_verbs_link_t *)base;
    for (int path = 0; path < CC_PATHS; path++) {
        cc_verbs_deregister(&link->flush_buffers[path].memory);
        cc_buffer_release(link->flush_buffers[path].buffer);
    }
    cc_nic_close(&link->nic);
    free(link);
}

static ccomm_status_t need_flush_buffer(cc_verbs_link_t *link, cc_path_t path)
{
    cc_flush_buffer_t *flush = &link->flush_buffers[path];
    ccomm_memory_kind_t kind = path == CC_PATH_GPU ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST;
    ccomm_status_t status = CCOMM_OK;
    if (!flush->buffer)
        status = cc_buffer_alloc(link->params->device, FLUSH_BUFFER_BYTES, kind, &flush->buffer);
    if (status != CCOMM_OK || flush->memory.ordered)
        return status;
    cc_region_t region = {
        .buffer = flush->buffer,
        .address = flush->buffer->address,
        .host = flush->buffer->host,
        .bytes = FLUSH_BUFFER_BYTES,
        .on_gpu = path == CC_PATH_GPU,
        .holds_signals = true,
    };
    return cc_verbs_register(&link->nic, &region, &flush->memory);
}

/* Takes over the memory, also when it fails. */
static ccomm_status_t attach(cc_region_t *region, cc_verbs_mr_t *memory)
{
    cc_verbs_mr_t *kept = malloc(sizeof *kept);
    if (!kept) {
        cc_verbs_deregister(memory);
        return cc_fail_no_memory("a region's RDMA keys");
    }
    *kept = *memory;
    region->link_data[CCOMM_LINK_VERBS] = kept;
    return CCOMM_OK;
}

static ccomm_status_t verbs_register_mr(cc_link_t *base, cc_region_t *region)
{
    cc_verbs_mr_t memory;
    ccomm_status_t status = cc_verbs_register(&((cc_verbs_link_t *)base)->nic, region, &memory);
    return status == CCOMM_OK ? attach(region, &memory) : status;
}

static cc_usage_t verbs_deregister_mr(cc_link_t *link, cc_region_t *region, bool force)
{
    (void)link;
    (void)force;
    cc_verbs_mr_t *memory = region->link_data[CCOMM_LINK_VERBS];
    if (memory)
        cc_verbs_deregister(memory);
    free(memory);
    region->link_data[CCOMM_LINK_VERBS] = NULL;
    return CC_IDLE;
}

static ccomm_status_t verbs_export_mr(cc_endpoint_t *endpoint, cc_region_t *region,
                                      cc_writer_t *writer)
{
    cc_verbs_link_t *link = (cc_verbs_link_t *)endpoint->link;
    write_mr(writer, region->link_data[CCOMM_LINK_VERBS]);
    if (!region->on_gpu)
        return CCOMM_OK;
    ccomm_status_t status = need_flush_buffer(link, CC_PATH_GPU);
    if (status != CCOMM_OK)
        return status;
    write_mr(writer, &link->flush_buffers[CC_PATH_GPU].memory);
    cc_write_u32(writer, cc_device_info(link->params->device)->orders_rdma_writes);
    return CCOMM_OK;
}

static ccomm_status_t verbs_import_mr(cc_endpoint_t *base, cc_region_t *region, cc_reader_t *reader)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    cc_verbs_mr_t memory = read_mr(reader);
    if (region->on_gpu) {
        endpoint->flush_buffers[CC_PATH_GPU] = read_mr(reader);
        endpoint->peer_orders[CC_PATH_GPU] = cc_read_u32(reader) != 0;
    }
    return reader->failed ? cc_verbs_fail_malformed(endpoint) : attach(region, &memory);
}

static ccomm_status_t need_nic(cc_verbs_link_t *link, int rank)
{
    if (link->nic.context)
        return CCOMM_OK;
    const cc_link_params_t *params = link->params;
    ccomm_status_t status = cc_nic_open(params, rank, NULL, NULL, &link->nic);
    if (status == CCOMM_OK)
        cc_log(params->logger, CCOMM_LOG_INFO, "rank %d uses %s", rank, link->nic.address.name);
    return status;
}

static ccomm_status_t verbs_endpoint_open(cc_link_t *base, const cc_endpoint_params_t *params,
                                          cc_writer_t *offer, cc_endpoint_t **opened)
{
    cc_verbs_link_t *link = (cc_verbs_link_t *)base;
    cc_qp_t *probe;
    ccomm_status_t status = need_nic(link, params->rank);
    if (status == CCOMM_OK)
        status = need_flush_buffer(link, CC_PATH_HOST);
    if (status == CCOMM_OK)
        status = cc_qp_create(&link->nic, PROBE_DEPTH, &probe);
    if (status != CCOMM_OK)
        return status;
    cc_verbs_endpoint_t *endpoint = malloc(sizeof *endpoint);
    if (!endpoint) {
        cc_qp_destroy(probe);
        return cc_fail_no_memory("a verbs endpoint");
    }
    *endpoint = (cc_verbs_endpoint_t){
        .base.link = base, .peer = params->peer, .peer_orders[CC_PATH_HOST] = true, .probe = probe};
    cc_list_init(&endpoint->closed_qps);

    cc_write_nic_address(offer, &link->nic.address);
    write_mr(offer, &link->flush_buffers[CC_PATH_HOST].memory);
    cc_write_qp_address(offer, probe->address);
    *opened = &endpoint->base;
    return CCOMM_OK;
}

/* The verbs API does not tell. An InfiniBand subnet manager can turn it on for every host. */
static bool may_route_adaptively(const cc_nic_t *nic)
{
    int64_t setting = nic->settings->verbs_adaptive_routing;
    return setting < 0 ? nic->address.gid_type == IBV_GID_TYPE_IB : setting != 0;
}

static ccomm_status_t verbs_endpoint_connect(cc_endpoint_t *base, cc_reader_t *offer)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    const cc_nic_address_t *mine = &cc_verbs_link_of(endpoint)->nic.address;
    const cc_nic_address_t *theirs = &endpoint->address;
    endpoint->address = cc_read_nic_address(offer);
    endpoint->flush_buffers[CC_PATH_HOST] = read_mr(offer);
    cc_qp_address_t probe = cc_read_qp_address(offer);
    if (offer->failed)
        return cc_verbs_fail_malformed(endpoint);
    if (mine->gid_type != theirs->gid_type)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "%s and %s speak different protocols: choose like ports with "
                       "CCOMM_VERBS_DEVICE and CCOMM_VERBS_GID_INDEX",
                       mine->name, theirs->name);
    uint32_t largest = mine->largest_message < theirs->largest_message ? mine->largest_message
                                                                       : theirs->largest_message;
    endpoint->largest_message = largest - largest % sizeof(uint64_t);
    endpoint->fabric_reorders = may_route_adaptively(&cc_verbs_link_of(endpoint)->nic);
    return cc_qp_connect(endpoint->probe, theirs, probe);
}

/* It fills a packet, so a switch with too small an MTU shows now and not in a kernel. */
static ccomm_status_t post_probe(cc_verbs_endpoint_t *endpoint)
{
    const cc_verbs_mr_t *source = &cc_verbs_link_of(endpoint)->flush_buffers[CC_PATH_HOST].memory;
    const cc_verbs_mr_t *target = &endpoint->flush_buffers[CC_PATH_HOST];
    uint32_t bytes = endpoint->largest_message < FLUSH_BUFFER_BYTES ? endpoint->largest_message
                                                                    : FLUSH_BUFFER_BYTES;
    struct ibv_sge local = {source->address, bytes, source->ordered_key};
    struct ibv_send_wr request = {
        .sg_list = &local,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .wr.rdma = {target->address, target->ordered_key},
    };
    endpoint->probe_deadline = cc_deadline_after(PROBE_TIMEOUT);
    return cc_qp_post(endpoint->probe, &request, 1, &endpoint->probes_completed);
}

static ccomm_status_t verbs_endpoint_test(cc_endpoint_t *base)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    ccomm_status_t status = endpoint->probe_deadline ? CCOMM_OK : post_probe(endpoint);
    if (status != CCOMM_OK)
        return status;
    cc_qp_poll(endpoint->probe);
    if (endpoint->probes_completed)
        return CCOMM_OK;
    enum ibv_wc_status failure = endpoint->probe->failure;
    if (!failure && cc_now() < endpoint->probe_deadline)
        return CCOMM_PENDING;
    return cc_fail(CCOMM_ERR_UNSUPPORTED,
                   "%s cannot reach %s (%s): check the switches' MTU, CCOMM_VERBS_DEVICE and "
                   "CCOMM_VERBS_GID_INDEX",
                   endpoint->probe->nic->address.name, endpoint->address.name,
                   failure ? cc_verbs.wc_status_str(failure) : "no answer");
}

static void verbs_endpoint_close(cc_endpoint_t *base)
{
    cc_verbs_endpoint_t *endpoint = (cc_verbs_endpoint_t *)base;
    limit_closed_qps(endpoint, 0);
    cc_qp_destroy(endpoint->probe);
    free(endpoint);
}

const cc_link_ops_t cc_verbs_link = {
    .id = CCOMM_LINK_VERBS,
    .capabilities = CC_LINK_PINS_MEMORY,
    .check_settings = cc_nic_check_settings,
    .has_hardware = cc_nic_is_present,
    .open = verbs_open,
    .close = verbs_close,
    .register_mr = verbs_register_mr,
    .deregister_mr = verbs_deregister_mr,
    .endpoint_open = verbs_endpoint_open,
    .endpoint_connect = verbs_endpoint_connect,
    .endpoint_test = verbs_endpoint_test,
    .endpoint_close = verbs_endpoint_close,
    .export_mr = verbs_export_mr,
    .import_mr = verbs_import_mr,
    .queue_open = cc_verbs_queue_open,
    .queue_connect = cc_verbs_queue_connect,
    .queue_close = cc_verbs_queue_close,
    .post = cc_verbs_post,
    .poll = cc_verbs_poll,
};
