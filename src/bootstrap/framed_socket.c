/*
 * On the wire, a frame is a header, one carrier byte for each batch of descriptors, and a body. The
 * kernel ties passed descriptors to a byte, so the receiver knows exactly which read brings them.
 */
#include "bootstrap/framed_socket.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"

enum {
    /* The longest body that is sent before the WELCOME. Few sockets could buffer more anyway. */
    MAX_EARLY_BYTES = 1 << 20
};

cc_frame_t *cc_frame_create(cc_frame_type_t type, cc_writer_t *body)
{
    cc_frame_t *frame = body->failed ? NULL : calloc(1, sizeof *frame);
    if (!frame) {
        cc_writer_free(body);
        return NULL;
    }
    cc_list_init(&frame->node);
    frame->header = (cc_header_t){
        .type = type, .bytes = (uint32_t)body->bytes, .fd_count = (uint32_t)body->fd_count};
    frame->body = *body;
    *body = (cc_writer_t){0};
    return frame;
}

void cc_frame_free(cc_frame_t *frame)
{
    if (frame && !frame->borrowed)
        cc_writer_free(&frame->body);
    free(frame);
}

void cc_frames_free(cc_list_t *frames)
{
    for (cc_list_t *node; (node = cc_list_take(frames));)
        cc_frame_free(CC_CONTAINER(node, cc_frame_t, node));
}

ccomm_status_t cc_framed_socket_create(int fd, cc_framed_socket_t **sock)
{
    cc_framed_socket_t *created = calloc(1, sizeof *created);
    if (!created) {
        cc_socket_close(&fd);
        return cc_fail_no_memory("a bootstrap connection");
    }
    cc_list_init(&created->node);
    cc_list_init(&created->output);
    created->fd = fd;
    created->body_limit = CC_SMALL_FRAME_BYTES;
    created->opened_at = created->sent_at = cc_now();
    *sock = created;
    return CCOMM_OK;
}

ccomm_status_t cc_framed_socket_dial(const cc_address_t *address,
                                     const unsigned char key[CC_KEY_BYTES], const cc_hello_t *hello,
                                     cc_framed_socket_t **sock)
{
    int fd;
    ccomm_status_t status = cc_socket_connect(address, &fd);
    if (status == CCOMM_OK)
        status = cc_framed_socket_create(fd, sock);
    if (status != CCOMM_OK)
        return status;

    cc_writer_t body = {0};
    cc_hello_write(&body, key, hello);
    status = cc_framed_socket_queue(*sock, CC_FRAME_HELLO, &body);
    if (status != CCOMM_OK)
        cc_framed_socket_close(sock);
    return status;
}

void cc_framed_socket_close(cc_framed_socket_t **sock)
{
    if (!*sock)
        return;
    cc_socket_close(&(*sock)->fd);
    cc_frames_free(&(*sock)->output);
    cc_frame_free((*sock)->input);
    free(*sock);
    *sock = NULL;
}

void cc_framed_socket_reset(cc_framed_socket_t **sock)
{
    if (*sock)
        cc_socket_reset(&(*sock)->fd);
    cc_framed_socket_close(sock);
}

ccomm_status_t cc_framed_socket_queue(cc_framed_socket_t *sock, cc_frame_type_t type,
                                      cc_writer_t *body)
{
    cc_frame_t *frame = cc_frame_create(type, body);
    if (!frame)
        return cc_fail_no_memory("a bootstrap message");
    cc_list_append(&sock->output, &frame->node);
    return CCOMM_OK;
}

ccomm_status_t cc_framed_socket_queue_shared(cc_framed_socket_t *sock, cc_frame_type_t type,
                                             const cc_writer_t *body)
{
    cc_frame_t *frame = cc_frame_create(type, &(cc_writer_t){.failed = body->failed});
    if (!frame)
        return cc_fail_no_memory("a bootstrap message");
    frame->header.bytes = (uint32_t)body->bytes;
    frame->body = *body;
    frame->borrowed = true;
    cc_list_append(&sock->output, &frame->node);
    return CCOMM_OK;
}

static size_t batch_length(size_t fds_left)
{
    return fds_left < CC_SOCKET_MAX_FDS ? fds_left : CC_SOCKET_MAX_FDS;
}

static size_t body_offset(const cc_frame_t *frame)
{
    return CC_HEADER_BYTES + (frame->body.fd_count + CC_SOCKET_MAX_FDS - 1) / CC_SOCKET_MAX_FDS;
}

static ssize_t send_from(int fd, const cc_frame_t *frame, size_t offset)
{
    const cc_writer_t *body = &frame->body;
    if (offset < CC_HEADER_BYTES) {
        unsigned char header[CC_HEADER_BYTES];
        cc_header_encode(&frame->header, header);
        struct iovec parts[] = {{header + offset, sizeof header - offset},
                                {body->data, body->bytes}};
        return cc_socket_send(fd, parts, body->fd_count > 0 ? 1 : 2, NULL, 0);
    }
    if (offset < body_offset(frame)) {
        unsigned char carrier = 0;
        size_t first = (offset - CC_HEADER_BYTES) * CC_SOCKET_MAX_FDS;
        return cc_socket_send(fd, &(struct iovec){&carrier, 1}, 1, body->fds + first,
                              batch_length(body->fd_count - first));
    }
    offset -= body_offset(frame);
    return cc_socket_send(fd, &(struct iovec){body->data + offset, body->bytes - offset}, 1, NULL,
                          0);
}

static void note_send_error(cc_framed_socket_t *sock, int error)
{
    sock->congested = error == ETOOMANYREFS || error == ENOBUFS || error == ENOMEM;
    if (sock->congested || error == EAGAIN)
        return;
    sock->send_error = error;
    /* Whatever the cause, the peer must not be left waiting for the rest of a frame. */
    shutdown(sock->fd, SHUT_WR);
}

/* Encrypts the next frame that is sent before the WELCOME. At the other end, it decrypts it. */
static void cipher_early_frame(cc_framed_socket_t *sock, cc_frame_t *frame)
{
    uint64_t number = 2 * sock->early_frames++;
    uint32_t tag = htole32(frame->header.tag);
    cc_cipher(sock->session_key, number, &tag, sizeof tag);
    cc_cipher(sock->session_key, number + 1, frame->body.data, frame->body.bytes);
    frame->header.tag = le32toh(tag);
    frame->header.encrypted = !frame->header.encrypted;
}

/* Returns null if nothing is queued, or if the first frame must wait for the WELCOME. */
static cc_frame_t *next_to_send(const cc_framed_socket_t *sock)
{
    if (cc_list_empty(&sock->output))
        return NULL;
    cc_frame_t *frame = CC_CONTAINER(sock->output.next, cc_frame_t, node);
    bool can_encrypt =
        !frame->borrowed && frame->body.fd_count == 0 && frame->body.bytes <= MAX_EARLY_BYTES;
    return can_encrypt || !sock->awaits_welcome ? frame : NULL;
}

void cc_framed_socket_flush(cc_framed_socket_t *sock)
{
    sock->congested = false;
    for (cc_frame_t *frame; !sock->send_error && (frame = next_to_send(sock));) {
        if (sock->awaits_welcome && frame->header.type != CC_FRAME_HELLO &&
            !frame->header.encrypted)
            cipher_early_frame(sock, frame);
        ssize_t count = send_from(sock->fd, frame, sock->sent);
        if (count < 0) {
            note_send_error(sock, errno);
            break;
        }
        sock->sent_at = cc_now();
        sock->sent += (size_t)count;
        if (sock->sent == body_offset(frame) + frame->body.bytes) {
            if (frame->number != 0)
                sock->written = frame->number;
            cc_frame_free(CC_CONTAINER(cc_list_take(&sock->output), cc_frame_t, node));
            sock->sent = 0;
        }
    }
    if (sock->send_error)
        cc_frames_free(&sock->output);
}

/* Turns the result of a read that gave no bytes into a status and an error text. */
static ccomm_status_t nothing_read(const cc_framed_socket_t *sock, ssize_t result)
{
    if (result < 0 && errno == EAGAIN)
        return CCOMM_PENDING;
    if (result < 0 && (errno == EMFILE || errno == EPROTO || errno == ENOMEM))
        return cc_fail_errno("cannot receive a message with its descriptors");
    if (result == 0 && !sock->send_error) {
        errno = ECONNRESET;
        return cc_fail(CCOMM_ERR_PEER_LOST, "the connection was closed");
    }
    if (sock->send_error)
        errno = sock->send_error;
    cc_describe_errno("the connection failed");
    return CCOMM_ERR_PEER_LOST;
}

static ccomm_status_t fill(cc_framed_socket_t *sock, unsigned char *data, size_t wanted,
                           size_t *have)
{
    while (*have < wanted) {
        ssize_t count = cc_socket_receive(sock->fd, data + *have, wanted - *have);
        if (count <= 0)
            return nothing_read(sock, count);
        *have += (size_t)count;
    }
    return CCOMM_OK;
}

/*
 * A rank keeps its address for as long as it lives. So if another program answers at that address,
 * the rank has ended.
 */
static ccomm_status_t fail_impostor(void)
{
    errno = EPROTO;
    return cc_fail(CCOMM_ERR_PEER_LOST, "another program now listens at its address");
}

static ccomm_status_t receive_header(cc_framed_socket_t *sock)
{
    ccomm_status_t status = fill(sock, sock->header, CC_HEADER_BYTES, &sock->header_bytes);
    if (status != CCOMM_OK)
        return status;
    cc_header_t header;
    bool parsed = cc_header_parse(sock->header, &header);
    if (sock->awaits_welcome &&
        (!parsed || header.type != CC_FRAME_WELCOME || header.bytes != CC_MAC_BYTES))
        return fail_impostor();
    if (!parsed || header.bytes > sock->body_limit || (header.fd_count > 0 && !sock->takes_fds))
        return cc_fail(CCOMM_ERR_MISMATCH, "the other end does not speak ccomm's protocol");

    cc_writer_t body = {.capacity = header.bytes};
    if (header.bytes > 0)
        body.data = malloc(header.bytes);
    if (header.fd_count > 0)
        body.fds = malloc(header.fd_count * sizeof *body.fds);
    body.failed = (header.bytes > 0 && !body.data) || (header.fd_count > 0 && !body.fds);
    sock->input = cc_frame_create(header.type, &body);
    if (!sock->input)
        return cc_fail_no_memory("a message from another rank");
    sock->input->header = header;
    sock->header_bytes = 0;
    return CCOMM_OK;
}

static ccomm_status_t receive_fds(cc_framed_socket_t *sock, cc_frame_t *frame)
{
    cc_writer_t *body = &frame->body;
    while (body->fd_count < frame->header.fd_count) {
        size_t batch = batch_length(frame->header.fd_count - body->fd_count);
        ssize_t count = cc_socket_receive_fds(sock->fd, body->fds + body->fd_count, batch);
        if (count <= 0)
            return nothing_read(sock, count);
        body->fd_count += batch;
    }
    return CCOMM_OK;
}

ccomm_status_t cc_framed_socket_receive(cc_framed_socket_t *sock, cc_frame_t **frame)
{
    ccomm_status_t status = sock->input ? CCOMM_OK : receive_header(sock);
    if (status != CCOMM_OK)
        return status;
    cc_frame_t *input = sock->input;
    status = receive_fds(sock, input);
    if (status == CCOMM_OK)
        status = fill(sock, input->body.data, input->header.bytes, &input->body.bytes);
    if (status != CCOMM_OK)
        return status;

    if (sock->awaits_welcome) {
        cc_reader_t proof = cc_reader_of(&input->body);
        if (!cc_mac_verify(&proof, CC_FRAME_WELCOME, sock->session_key))
            return fail_impostor();
        sock->awaits_welcome = false;
    } else if (input->header.encrypted) {
        cipher_early_frame(sock, input);
    }
    sock->input = NULL;
    *frame = input;
    return CCOMM_OK;
}

void cc_framed_socket_watch(cc_framed_socket_t *sock, cc_poller_t *poller)
{
    bool sending = next_to_send(sock) && !sock->congested;
    sock->slot = cc_poller_watch(poller, sock->fd, sending ? POLLIN | POLLOUT : POLLIN);
    if (sock->congested)
        cc_poller_until(poller, cc_deadline_after(CC_MILLISECOND));
}

bool cc_framed_socket_delivered(const cc_framed_socket_t *sock)
{
    return sock->send_error || (cc_list_empty(&sock->output) && cc_socket_delivered(sock->fd));
}

/* A rank sends its HELLO as soon as it connects, so only one that is starved of CPU time, or whose
 * packets are lost, meets these timeouts. */
#define HELLO_TIMEOUT (60 * CC_SECOND)
#define HELLO_TIMEOUT_UNDER_LOAD (2 * CC_SECOND)

#define PAUSE_AFTER_FAILURE (20 * CC_MILLISECOND)

enum {
    MANY_PENDING = 64,
    /* The limit keeps a flood of connections from starving the thread's other sockets. */
    ACCEPTS_PER_ROUND = 64,
};

void cc_acceptor_init(cc_acceptor_t *acceptor, const unsigned char *key, cc_on_hello_fn on_hello,
                      void *data)
{
    *acceptor = (cc_acceptor_t){.listener = -1, .key = key, .on_hello = on_hello, .data = data};
    cc_list_init(&acceptor->pending_connections);
}

uint64_t cc_acceptor_expiry(const cc_acceptor_t *acceptor, const cc_framed_socket_t *sock)
{
    bool under_load = acceptor->pending_count + acceptor->handshake_count > MANY_PENDING ||
                      acceptor->paused_until;
    return sock->opened_at + (under_load ? HELLO_TIMEOUT_UNDER_LOAD : HELLO_TIMEOUT);
}

void cc_acceptor_watch(cc_acceptor_t *acceptor, cc_poller_t *poller)
{
    acceptor->slot = 0;
    if (acceptor->listener < 0)
        return;
    if (acceptor->paused_until)
        cc_poller_until(poller, acceptor->paused_until);
    else
        acceptor->slot = cc_poller_watch(poller, acceptor->listener, POLLIN);
    CC_LIST_EACH (node, &acceptor->pending_connections) {
        cc_framed_socket_t *pending = CC_CONTAINER(node, cc_framed_socket_t, node);
        cc_framed_socket_watch(pending, poller);
        cc_poller_until(poller, cc_acceptor_expiry(acceptor, pending));
    }
}

static ccomm_status_t accept_connections(cc_acceptor_t *acceptor, size_t most)
{
    acceptor->paused_until = 0;
    for (size_t i = 0; i < most; i++) {
        int fd;
        cc_framed_socket_t *pending;
        ccomm_status_t status = cc_socket_accept(acceptor->listener, &fd);
        if (status == CCOMM_PENDING)
            break;
        if (status == CCOMM_OK)
            status = cc_framed_socket_create(fd, &pending);
        if (status != CCOMM_OK) {
            acceptor->paused_until = cc_deadline_after(PAUSE_AFTER_FAILURE);
            return status;
        }
        cc_list_append(&acceptor->pending_connections, &pending->node);
        acceptor->pending_count++;
    }
    return CCOMM_OK;
}

static ccomm_status_t receive_hello(cc_acceptor_t *acceptor, cc_framed_socket_t *pending,
                                    bool ready)
{
    /*
     * An expired connection is read once more, since this process may be the one that was stopped.
     */
    bool expired = cc_now() >= cc_acceptor_expiry(acceptor, pending);
    cc_frame_t *frame = NULL;
    ccomm_status_t status =
        ready || expired ? cc_framed_socket_receive(pending, &frame) : CCOMM_PENDING;
    if (status == CCOMM_PENDING && !expired)
        return CCOMM_OK;

    cc_list_remove(&pending->node);
    acceptor->pending_count--;
    cc_hello_t hello;
    if (status == CCOMM_OK && frame->header.type == CC_FRAME_HELLO &&
        cc_hello_parse(cc_reader_of(&frame->body), acceptor->key, &hello)) {
        pending->slot = 0;
        acceptor->on_hello(acceptor->data, pending, &hello);
    } else {
        cc_framed_socket_close(&pending);
    }
    cc_frame_free(frame);
    return status == CCOMM_ERR_NO_MEMORY ? status : CCOMM_OK;
}

ccomm_status_t cc_acceptor_serve(cc_acceptor_t *acceptor, const cc_poller_t *poller)
{
    if (acceptor->listener < 0)
        return CCOMM_OK;
    cc_failure_t failure = {0};
    if (!poller)
        cc_failure_keep(&failure, accept_connections(acceptor, CCOMM_MAX_RANKS));
    else if (cc_poller_ready(poller, acceptor->slot) && cc_now() >= acceptor->paused_until)
        cc_failure_keep(&failure, accept_connections(acceptor, ACCEPTS_PER_ROUND));

    CC_LIST_EACH (node, &acceptor->pending_connections) {
        cc_framed_socket_t *pending = CC_CONTAINER(node, cc_framed_socket_t, node);
        bool ready = !poller || cc_poller_ready(poller, pending->slot);
        cc_failure_keep(&failure, receive_hello(acceptor, pending, ready));
    }
    return cc_failure_raise(&failure);
}

void cc_acceptor_close(cc_acceptor_t *acceptor)
{
    cc_socket_close(&acceptor->listener);
    for (cc_list_t *node; (node = cc_list_take(&acceptor->pending_connections));) {
        cc_framed_socket_t *pending = CC_CONTAINER(node, cc_framed_socket_t, node);
        cc_framed_socket_close(&pending);
    }
    acceptor->pending_count = 0;
}
