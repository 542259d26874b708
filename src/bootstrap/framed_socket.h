/*
 * A framed socket sends and receives whole frames over one non-blocking stream socket. It belongs
 * to one thread at a time.
 *
 * An acceptor owns a listener, and the pending connections that have not yet sent a valid HELLO.
 * Anybody may connect, so a pending connection never delays the others, and is dropped in time.
 */
#ifndef CC_BOOTSTRAP_FRAMED_SOCKET_H
#define CC_BOOTSTRAP_FRAMED_SOCKET_H

#include "base/list.h"
#include "base/socket.h"
#include "bootstrap/protocol.h"

typedef struct cc_frame {
    cc_list_t node;
    cc_header_t header;
    cc_writer_t body;
    bool borrowed;   /* The body belongs to someone else, and outlives the frame. */
    uint64_t number; /* The messages to one peer are numbered from 1. Other frames have 0. */
} cc_frame_t;

typedef struct cc_framed_socket {
    cc_list_t node; /* The owner may use this to keep the socket in a list. */
    int fd;
    size_t slot;
    size_t body_limit; /* A frame with a longer body ends the connection. */
    bool takes_fds;
    uint64_t opened_at;
    uint64_t sent_at;

    /* These three are for a socket between two ranks, whose handshake group.h describes. */
    unsigned char session_key[CC_KEY_BYTES];
    bool awaits_welcome;   /* This end dialled, and the other end has yet to prove who it is. */
    uint64_t early_frames; /* How many frames were encrypted, or at the listener decrypted. */

    cc_list_t output;
    size_t sent; /* How many bytes of the first frame in `output` have been sent. */
    /* The kernel lacks a resource for which poll() cannot wait, so sending must be retried. */
    bool congested;
    int send_error;
    uint64_t written; /* The number of the last message that was written completely. */

    unsigned char header[CC_HEADER_BYTES];
    size_t header_bytes;
    cc_frame_t *input;
} cc_framed_socket_t;

/* Takes over `body` whatever the result. Returns null if memory ran out, here or in the writer. */
cc_frame_t *cc_frame_create(cc_frame_type_t type, cc_writer_t *body);
void cc_frame_free(cc_frame_t *frame);
void cc_frames_free(cc_list_t *frames);

/*
 * Takes over `fd` whatever the result. At first the socket accepts only small frames, without
 * descriptors.
 */
ccomm_status_t cc_framed_socket_create(int fd, cc_framed_socket_t **sock);

/* Connects as cc_socket_connect() does, and queues the HELLO. */
ccomm_status_t cc_framed_socket_dial(const cc_address_t *address,
                                     const unsigned char key[CC_KEY_BYTES], const cc_hello_t *hello,
                                     cc_framed_socket_t **sock);

/* Sets `*sock` to null, and ignores null. */
void cc_framed_socket_close(cc_framed_socket_t **sock);

/* Closes a socket with which the other end has finished. See cc_socket_reset(). */
void cc_framed_socket_reset(cc_framed_socket_t **sock);

/* Queues a frame, and takes over `body` whatever the result. */
ccomm_status_t cc_framed_socket_queue(cc_framed_socket_t *sock, cc_frame_type_t type,
                                      cc_writer_t *body);

/* Queues a frame whose body many sockets share. The body must outlive the sending. */
ccomm_status_t cc_framed_socket_queue_shared(cc_framed_socket_t *sock, cc_frame_type_t type,
                                             const cc_writer_t *body);

/*
 * Sends as much as the kernel takes. A failure is reported by cc_framed_socket_receive(), after the
 * last frame that had arrived. While the socket awaits its WELCOME, this encrypts each frame, and
 * stops at the first that is long or carries descriptors.
 */
void cc_framed_socket_flush(cc_framed_socket_t *sock);

/*
 * Gives the next frame, or returns CCOMM_PENDING. Any error ends the connection.
 * CCOMM_ERR_PEER_LOST means that the other end is gone, and errno then says how. Other errors mean
 * a malformed frame, or a shortage in this process.
 *
 * If the socket awaits its WELCOME, anything but a valid one gives CCOMM_ERR_PEER_LOST with EPROTO.
 */
ccomm_status_t cc_framed_socket_receive(cc_framed_socket_t *sock, cc_frame_t **frame);

void cc_framed_socket_watch(cc_framed_socket_t *sock, cc_poller_t *poller);

/* Returns whether closing the socket now would lose nothing that was queued. */
bool cc_framed_socket_delivered(const cc_framed_socket_t *sock);

/* Called for a connection that has sent a valid HELLO. It takes over the socket. */
typedef void (*cc_on_hello_fn)(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello);

typedef struct cc_acceptor {
    int listener; /* It is -1 if there is none. */
    size_t slot;
    uint64_t paused_until;
    cc_list_t pending_connections; /* The oldest is first. */
    size_t pending_count;
    size_t
        /*
         * The owner counts here the connections that passed their HELLO but are not yet trusted.
         * They add to the load, as pending connections do.
         */
        handshake_count;
    const unsigned char *key;
    cc_on_hello_fn on_hello;
    void *data;
} cc_acceptor_t;

/* `key` checks the HELLOs. The caller then sets `listener`, which the acceptor will close. */
void cc_acceptor_init(cc_acceptor_t *acceptor, const unsigned char *key, cc_on_hello_fn on_hello,
                      void *data);

/* Returns when an untrusted connection should be dropped. That is sooner while there are many. */
uint64_t cc_acceptor_expiry(const cc_acceptor_t *acceptor, const cc_framed_socket_t *sock);

void cc_acceptor_watch(cc_acceptor_t *acceptor, cc_poller_t *poller);

/*
 * Accepts connections and reads their HELLOs, and then hands each over or drops it. With a null
 * poller it tries every socket. An error means that a connection was lost or had to be left
 * waiting, and the acceptor goes on working.
 */
ccomm_status_t cc_acceptor_serve(cc_acceptor_t *acceptor, const cc_poller_t *poller);

/* Closes the listener and the pending connections. It may be called more than once. */
void cc_acceptor_close(cc_acceptor_t *acceptor);

#endif
