/*
 * Passes descriptors between two ranks of one host. The bootstrap cannot, because it treats pretend
 * nodes as it does real ones. The sender gets a number for each descriptor, which it puts in an
 * ordinary message, and the receiver asks for the descriptor by that number.
 */
#ifndef CC_LINKS_MODEL_DESCRIPTORS_H
#define CC_LINKS_MODEL_DESCRIPTORS_H

#include "base/list.h"
#include "base/wire.h"

typedef struct cc_descriptor_socket {
    int fd;
    uint64_t sent;     /* The number of the next descriptor to send. They start at 0. */
    cc_list_t arrived; /* Those that nobody has asked for yet, as batches end in any order. */
} cc_descriptor_socket_t;

/* The caller closes the socket whatever the result. */
ccomm_status_t cc_descriptors_open(cc_descriptor_socket_t *sock, cc_writer_t *offer);

/* Returns false if the peer's socket is not on this host. Both must connect before either sends. */
bool cc_descriptors_connect(cc_descriptor_socket_t *sock, cc_reader_t *offer);

ccomm_status_t cc_descriptors_send(cc_descriptor_socket_t *sock, int fd);

/* Gives a descriptor that the caller closes, or returns CCOMM_PENDING if it has not been sent. */
ccomm_status_t cc_descriptors_take(cc_descriptor_socket_t *sock, uint64_t number, int *fd);

void cc_descriptors_close(cc_descriptor_socket_t *sock);

#endif
