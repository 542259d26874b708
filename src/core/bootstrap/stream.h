/* Frames over one non-blocking socket. A stream belongs to one thread at a time. */
#ifndef CC_CORE_BOOTSTRAP_STREAM_H
#define CC_CORE_BOOTSTRAP_STREAM_H

#include "base/list.h"
#include "base/poller.h"
#include "core/bootstrap/protocol.h"

typedef struct cc_frame {
    cc_list_t node;
    cc_header_t header;
    cc_writer_t body;
    bool borrowed; /* The body is someone else's, and outlives the frame. */
} cc_frame_t;

typedef struct cc_stream {
    cc_list_t node; /* For its owner. */
    int fd;
    size_t slot;
    size_t body_limit; /* A longer frame ends the stream. */
    bool takes_fds;
    uint64_t opened_at;
    uint64_t sent_at;

    cc_list_t output;
    size_t sent;    /* Of the first frame in `output`. */
    bool congested; /* The kernel is short of something that poll() cannot wait for. */
    int send_error;

    unsigned char header[CC_HEADER_BYTES];
    size_t header_bytes;
    cc_frame_t *input;
} cc_stream_t;

/* Takes over `body` whatever the result. Gives null if memory ran out, here or in the writer. */
cc_frame_t *cc_frame_create(cc_frame_type_t type, cc_writer_t *body);
void cc_frame_free(cc_frame_t *frame);
void cc_frames_free(cc_list_t *frames);

/* Takes over `fd` whatever the result. The stream takes small frames without descriptors. */
ccomm_status_t cc_stream_create(int fd, cc_stream_t **stream);

/* Connects as cc_socket_connect() does, and queues the hello. */
ccomm_status_t cc_stream_dial(const cc_address_t *address, const unsigned char key[CC_KEY_BYTES],
                              const cc_hello_t *hello, cc_stream_t **stream);

/* Sets `*stream` to null, and ignores null. */
void cc_stream_close(cc_stream_t **stream);

/* The same, after the other end's last word: see cc_socket_reset(). */
void cc_stream_reset(cc_stream_t **stream);

/* Takes over `body` whatever the result. */
ccomm_status_t cc_stream_queue(cc_stream_t *stream, cc_frame_type_t type, cc_writer_t *body);

/* Queues a body that many streams share. */
ccomm_status_t cc_stream_lend(cc_stream_t *stream, cc_frame_type_t type, const cc_writer_t *body);

/* Sends what the socket takes. A failure shows in cc_stream_receive(), after the last frame. */
void cc_stream_flush(cc_stream_t *stream);

/*
 * Gives the next frame, or CCOMM_PENDING. The stream is over after CCOMM_ERR_PEER_LOST, for its
 * end, and after any other error, for a bad frame or a shortage in this process.
 */
ccomm_status_t cc_stream_receive(cc_stream_t *stream, cc_frame_t **frame);

void cc_stream_watch(cc_stream_t *stream, cc_poller_t *poller);

/* Whether closing it now would lose nothing. */
bool cc_stream_delivered(const cc_stream_t *stream);

#endif
