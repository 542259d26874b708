/*
 * One rank's tcp link with no context around it. It moves only when the test steps it, and its peer
 * may be another node or a bare socket. A failure here aborts, so that a fuzzer can use it too.
 */
#ifndef TESTS_TCP_NODE_H
#define TESTS_TCP_NODE_H

#include "bootstrap/bootstrap.h"
#include "links/link.h"

enum {
    NODE_MAX_REGIONS = 4
};

typedef struct node {
    cc_device_t *device;
    cc_settings_t settings;
    cc_link_params_t params;
    cc_link_t *link;
    cc_region_t regions[NODE_MAX_REGIONS]; /* The key of each is its index, plus 1. */
    uint32_t region_count;
} node_t;

void node_must(ccomm_status_t status);

void node_open(node_t *node, ccomm_device_kind_t kind);
void node_close(node_t *node);
void node_step(node_t *node);

cc_region_t *node_alloc(node_t *node, size_t bytes, ccomm_memory_kind_t kind);

/* The region as the endpoint's peer would import it. */
cc_region_t node_export(cc_endpoint_t *endpoint, cc_region_t *region);

/* Without a bootstrap, the endpoint is a standby on a socket pair. */
cc_endpoint_t *node_offer(node_t *node, int rank, int peer, cc_bootstrap_t *bootstrap,
                          cc_writer_t *offer);

/* A standby endpoint of rank 0 whose peer is the socket `*fd`. */
cc_endpoint_t *node_open_to_socket(node_t *node, int *fd);

cc_link_queue_t *node_queue(cc_endpoint_t *endpoint);

#endif
