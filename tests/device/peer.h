/* A second process, with one device, that allocates and imports on request. */
#ifndef TESTS_DEVICE_PEER_H
#define TESTS_DEVICE_PEER_H

#include <sys/types.h>

#include "device/fixture.h"

typedef struct peer {
    pid_t pid;
    int socket;
} peer_t;

/* Call first in main(). It does not return if this process was started as a peer. */
void peer_serve_if_asked(int argc, char **argv);

peer_t peer_start(ccomm_device_kind_t kind, int index);

/* Asserts that the peer ends cleanly. */
void peer_stop(peer_t *peer);
void peer_kill(peer_t *peer);

/* The peer allocates memory and fills it from `seed`. The caller frees its offer. */
cc_writer_t peer_alloc(peer_t *peer, size_t bytes, ccomm_memory_kind_t kind, unsigned seed);

/*
 * Fills the buffer, has the peer import and check it, and checks what the peer then writes. Returns
 * the import's status and error text. The import stays open, at `*address` unless that is null.
 */
ccomm_status_t peer_exchange(peer_t *peer, cc_buffer_t *buffer, uint64_t *address);

#endif
