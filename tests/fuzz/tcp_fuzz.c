/*
 * The input is all that a proved peer sends to a real endpoint, which has a get and a flush open.
 * The regions are on the heap, where the sanitizer sees every access beyond them.
 */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "links/tcp/frame.h"
#include "links/tcp/tcp.h"
#include "tcp/node.h"

enum {
    SHARED,
    PRIVATE,
    REGIONS,
    REGION_BYTES = 20000,
    GET_BYTES = 24, /* The front of the private region, and all of it that may change. */
};

static node_t *the_node(void)
{
    static node_t node;
    if (node.link)
        return &node;
    node_open(&node, CCOMM_DEVICE_CPU);
    for (int i = 0; i < REGIONS; i++) {
        cc_region_t *region = node_alloc(&node, REGION_BYTES, CCOMM_MEMORY_HOST);
        region->address = region->host = calloc(1, REGION_BYTES);
        require(region->host);
    }
    return &node;
}

static void fuzz_header(const uint8_t *data)
{
    cc_tcp_frame_t frame;
    unsigned char again[CC_TCP_HEADER_BYTES];
    if (!cc_tcp_frame_parse(data, &frame))
        return;
    cc_tcp_frame_encode(&frame, again);
    require(memcmp(again, data, sizeof again) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < CC_TCP_HEADER_BYTES)
        return 0;
    fuzz_header(data);

    node_t *node = the_node();
    int fd;
    cc_endpoint_t *endpoint = node_open_to_socket(node, &fd);
    cc_region_t remote = node_export(endpoint, &node->regions[SHARED]);
    cc_link_queue_t *queue = node_queue(endpoint);
    cc_transfer_t transfers[] = {{&remote, &node->regions[PRIVATE], 0, {0}, GET_BYTES, CC_GET},
                                 {&remote, &node->regions[SHARED], 0, {0}, 8, CC_PUT}};
    node_must(cc_tcp_link.post(queue, transfers, 2, &(cc_accepted_t){0}));
    queue->wanted = queue->posted;
    ccomm_status_t status = cc_tcp_link.poll(queue);

    /* The last byte chooses where the stream is cut. */
    size_t piece = 1 + size / 8 + data[size - 1];
    for (size_t sent = 0; sent < size + piece; sent += piece) {
        if (sent < size)
            send(fd, data + sent, size - sent < piece ? size - sent : piece, MSG_NOSIGNAL);
        node_step(node);
        if (status == CCOMM_OK && queue->completed != queue->posted)
            status = cc_tcp_link.poll(queue);
        require(queue->completed <= queue->posted);
    }
    cc_tcp_link.queue_close(queue);
    cc_tcp_link.endpoint_close(endpoint);
    close(fd);

    static const char zeros[REGION_BYTES - GET_BYTES];
    require(memcmp(node->regions[PRIVATE].host + GET_BYTES, zeros, sizeof zeros) == 0);
    return 0;
}
