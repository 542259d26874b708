#include "tcp/node.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "links/tcp/tcp.h"

void node_must(ccomm_status_t status)
{
    if (status == CCOMM_OK)
        return;
    fprintf(stderr, "%s: %s\n", ccomm_status_name(status), ccomm_last_error());
    abort();
}

static cc_region_t *find_region(void *regions, uint32_t key)
{
    node_t *node = regions;
    return key - 1 < node->region_count ? &node->regions[key - 1] : NULL;
}

void node_open(node_t *node, ccomm_device_kind_t kind)
{
    *node = (node_t){0};
    node_must(cc_settings_read(&node->settings));
    node_must(cc_device_open(kind, 0, NULL, &node->device));
    node_must(cc_device_bind_thread(node->device));
    node->params = (cc_link_params_t){.device = node->device,
                                      .settings = &node->settings,
                                      .regions = node,
                                      .find_region = find_region};
    node_must(cc_tcp_link.open(&node->params, &node->link));
}

void node_close(node_t *node)
{
    cc_tcp_link.close(node->link);
    for (uint32_t i = 0; i < node->region_count; i++)
        cc_buffer_retire(node->regions[i].buffer);
    cc_device_close(node->device);
}

void node_step(node_t *node)
{
    cc_tcp_link.progress(node->link, true);
}

cc_region_t *node_alloc(node_t *node, size_t bytes, ccomm_memory_kind_t kind)
{
    cc_buffer_t *buffer;
    node_must(cc_buffer_alloc(node->device, bytes, kind, &buffer));
    cc_region_t *region = &node->regions[node->region_count++];
    *region = (cc_region_t){.buffer = buffer,
                            .address = buffer->address,
                            .host = buffer->host,
                            .bytes = bytes,
                            .key = node->region_count,
                            .on_gpu = !buffer->host};
    node_must(cc_link_register_mr(node->link, region, true));
    return region;
}

cc_region_t node_export(cc_endpoint_t *endpoint, cc_region_t *region)
{
    cc_writer_t section = {0};
    node_must(cc_tcp_link.export_mr(endpoint, region, &section));
    cc_writer_free(&section);
    return (cc_region_t){.bytes = region->bytes, .remote_key = region->key, .imported = true};
}

cc_endpoint_t *node_offer(node_t *node, int rank, int peer, cc_bootstrap_t *bootstrap,
                          cc_writer_t *offer)
{
    cc_endpoint_params_t params = {.rank = rank,
                                   .peer = peer,
                                   .same_node = true,
                                   .standby = !bootstrap,
                                   .bootstrap = bootstrap};
    cc_endpoint_t *endpoint;
    node_must(cc_tcp_link.endpoint_open(node->link, &params, offer, &endpoint));
    return endpoint;
}

cc_endpoint_t *node_open_to_socket(node_t *node, int *fd)
{
    cc_writer_t offer = {0};
    cc_endpoint_t *endpoint = node_offer(node, 0, 1, NULL, &offer);
    *fd = dup(offer.fds[0]);
    cc_writer_free(&offer);
    return endpoint;
}

cc_link_queue_t *node_queue(cc_endpoint_t *endpoint)
{
    cc_writer_t offer = {0};
    cc_link_queue_t *queue;
    node_must(cc_tcp_link.queue_open(endpoint, &(cc_link_queue_params_t){0}, &offer, &queue));
    cc_writer_free(&offer);
    return queue;
}
