/* Frames over one non-blocking socket. A line belongs to one thread at a time. */
/* A listener, and the strangers that have connected but not yet shown that they know the key. */
#ifndef CC_BOOTSTRAP_FRAMED_SOCKET_H
#define CC_BOOTSTRAP_FRAMED_SOCKET_H

#include "base/list.h"
#include "base/socket.h"
#include "bootstrap/protocol.h"

typedef struct cc_frame {
    cc_list_t node;
    cc_header_t header;
    cc_writer_t body;
    bool borrowed;   /* The body is someone else's, and outlives the frame. */
    uint64_t number; /* Counts the messages to one peer from 1. Other frames have 0. */
} cc_frame_t;

typedef struct cc_framed_socket {
    cc_list_t node; /* For its owner. */
    int fd;
    size_t slot;
    size_t body_limit; /* A longer frame ends the line. */
    bool takes_fds;
    uint64_t opened_at;
    uint64_t sent_at;

    /* For a line between two ranks, whose handshake group.h describes. */
    unsigned char session_key[CC_KEY_BYTES];
    bool awaits_welcome;   /* This end dialled, and the other has yet to prove who it is. */
    uint64_t early_frames; /* How many the dialler has encrypted, or the other end decrypted. */

    cc_list_t output;
    size_t sent;    /* Of the first frame in `output`. */
    bool congested; /* The kernel is short of something that poll() cannot wait for. */
    int send_error;
    uint64_t written; /* The number of the last message that the socket has taken whole. */

    unsigned char header[CC_HEADER_BYTES];
    size_t header_bytes;
    cc_frame_t *input;
} cc_framed_socket_t;

/* Takes over `body` whatever the result. Gives null if memory ran out, here or in the writer. */
cc_frame_t *cc_frame_create(cc_frame_type_t type, cc_writer_t *body);
void cc_frame_free(cc_frame_t *frame);
void cc_frames_free(cc_list_t *frames);

/* Takes over `fd` whatever the result. The line takes small frames without descriptors. */
ccomm_status_t cc_framed_socket_create(int fd, cc_framed_socket_t **sock);

/* Connects as cc_socket_connect() does, and queues the hello. */
ccomm_status_t cc_framed_socket_dial(const cc_address_t *address,
                                     const unsigned char key[CC_KEY_BYTES], const cc_hello_t *hello,
                                     cc_framed_socket_t **sock);

/* Sets `*line` to null, and ignores null. */
void cc_framed_socket_close(cc_framed_socket_t **sock);

/* The same, after the other end's last word: see cc_socket_reset(). */
void cc_framed_socket_reset(cc_framed_socket_t **sock);

/* Takes over `body` whatever the result. */
ccomm_status_t cc_framed_socket_queue(cc_framed_socket_t *sock, cc_frame_type_t type,
                                      cc_writer_t *body);

/* Queues a body that many lines share. */
ccomm_status_t cc_framed_socket_queue_shared(cc_framed_socket_t *sock, cc_frame_type_t type,
                                             const cc_writer_t *body);

/*
 * Sends what the socket takes. A failure shows in cc_framed_socket_receive(), after the last frame.
 * While the line awaits its WELCOME, it encrypts each frame, and stops at one that is long or has
 * descriptors.
 */
void cc_framed_socket_flush(cc_framed_socket_t *sock);

/*
 * Gives the next frame, or CCOMM_PENDING. The line is over after CCOMM_ERR_PEER_LOST, for its
 * end, and after any other error, for a bad frame or a shortage in this process. A line that awaits
 * its WELCOME ends at any frame but that one.
 */
ccomm_status_t cc_framed_socket_receive(cc_framed_socket_t *sock, cc_frame_t **frame);

void cc_framed_socket_watch(cc_framed_socket_t *sock, cc_poller_t *poller);

/* Whether closing it now would lose nothing. */
bool cc_framed_socket_delivered(const cc_framed_socket_t *sock);

/* Takes over the line. */
typedef void (*cc_on_hello_fn)(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello);

typedef struct cc_acceptor {
    int listener; /* Or -1. */
    size_t slot;
    uint64_t paused_until;
    cc_list_t pending_connections; /* Oldest first. */
    size_t pending_count;
    size_t
        handshake_count; /* Admitted lines that the owner has yet to trust. It keeps the count. */
    const unsigned char *key;
    cc_on_hello_fn on_hello;
    void *data;
} cc_acceptor_t;

/* The caller then sets `listener`, which the lobby owns. */
void cc_acceptor_init(cc_acceptor_t *acceptor, const unsigned char *key, cc_on_hello_fn on_hello,
                      void *data);

/* When to drop a stranger or an unproven line. It is sooner while they are many. */
uint64_t cc_acceptor_expiry(const cc_acceptor_t *acceptor, const cc_framed_socket_t *sock);

void cc_acceptor_watch(cc_acceptor_t *acceptor, cc_poller_t *poller);

/*
 * Accepts, reads hellos, and admits or drops. With a null poller it tries every socket. An error
 * means that a connection had to be left waiting or was lost; the lobby goes on working.
 */
ccomm_status_t cc_acceptor_serve(cc_acceptor_t *acceptor, const cc_poller_t *poller);

/* May be called again. */
void cc_acceptor_close(cc_acceptor_t *acceptor);

#endif
