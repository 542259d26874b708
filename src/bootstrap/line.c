/*
 * A frame is a header, one carrier byte for each batch of descriptors, and a body. The kernel ties
 * descriptors to a byte, so the receiver knows exactly which read brings them.
 */
#include "bootstrap/line.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/socket.h"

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

ccomm_status_t cc_line_create(int fd, cc_line_t **line)
{
    cc_line_t *created = calloc(1, sizeof *created);
    if (!created) {
        cc_socket_close(&fd);
        return cc_fail_no_memory("a bootstrap connection");
    }
    cc_list_init(&created->node);
    cc_list_init(&created->output);
    created->fd = fd;
    created->body_limit = CC_SMALL_FRAME_BYTES;
    created->opened_at = created->sent_at = cc_now();
    *line = created;
    return CCOMM_OK;
}

ccomm_status_t cc_line_dial(const cc_address_t *address, const unsigned char key[CC_KEY_BYTES],
                            const cc_hello_t *hello, cc_line_t **line)
{
    int fd;
    ccomm_status_t status = cc_socket_connect(address, &fd);
    if (status == CCOMM_OK)
        status = cc_line_create(fd, line);
    if (status != CCOMM_OK)
        return status;

    cc_writer_t body = {0};
    cc_hello_write(&body, key, hello);
    status = cc_line_queue(*line, CC_FRAME_HELLO, &body);
    if (status != CCOMM_OK)
        cc_line_close(line);
    return status;
}

void cc_line_close(cc_line_t **line)
{
    if (!*line)
        return;
    cc_socket_close(&(*line)->fd);
    cc_frames_free(&(*line)->output);
    cc_frame_free((*line)->input);
    free(*line);
    *line = NULL;
}

void cc_line_reset(cc_line_t **line)
{
    if (*line)
        cc_socket_reset(&(*line)->fd);
    cc_line_close(line);
}

ccomm_status_t cc_line_queue(cc_line_t *line, cc_frame_type_t type, cc_writer_t *body)
{
    cc_frame_t *frame = cc_frame_create(type, body);
    if (!frame)
        return cc_fail_no_memory("a bootstrap message");
    cc_list_append(&line->output, &frame->node);
    return CCOMM_OK;
}

ccomm_status_t cc_line_lend(cc_line_t *line, cc_frame_type_t type, const cc_writer_t *body)
{
    cc_frame_t *frame = cc_frame_create(type, &(cc_writer_t){.failed = body->failed});
    if (!frame)
        return cc_fail_no_memory("a bootstrap message");
    frame->header.bytes = (uint32_t)body->bytes;
    frame->body = *body;
    frame->borrowed = true;
    cc_list_append(&line->output, &frame->node);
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

static void note_send_error(cc_line_t *line, int error)
{
    line->congested = error == ETOOMANYREFS || error == ENOBUFS || error == ENOMEM;
    if (line->congested || error == EAGAIN)
        return;
    line->send_error = error;
    /* Whatever the cause, the peer must not wait for the rest of a frame. */
    shutdown(line->fd, SHUT_WR);
}

/* Encrypts the next frame that is sent before the WELCOME, or at the other end decrypts it. */
static void cipher_early_frame(cc_line_t *line, cc_frame_t *frame)
{
    uint64_t number = 2 * line->early_frames++;
    uint32_t tag = htole32(frame->header.tag);
    cc_cipher(line->session_key, number, &tag, sizeof tag);
    cc_cipher(line->session_key, number + 1, frame->body.data, frame->body.bytes);
    frame->header.tag = le32toh(tag);
    frame->header.encrypted = !frame->header.encrypted;
}

/* Gives null if nothing is queued, or if the first frame must wait for the WELCOME. */
static cc_frame_t *next_to_send(const cc_line_t *line)
{
    if (cc_list_empty(&line->output))
        return NULL;
    cc_frame_t *frame = CC_CONTAINER(line->output.next, cc_frame_t, node);
    bool can_encrypt =
        !frame->borrowed && frame->body.fd_count == 0 && frame->body.bytes <= CC_MAX_EARLY_BYTES;
    return can_encrypt || !line->awaits_welcome ? frame : NULL;
}

void cc_line_flush(cc_line_t *line)
{
    line->congested = false;
    for (cc_frame_t *frame; !line->send_error && (frame = next_to_send(line));) {
        if (line->awaits_welcome && frame->header.type != CC_FRAME_HELLO &&
            !frame->header.encrypted)
            cipher_early_frame(line, frame);
        ssize_t count = send_from(line->fd, frame, line->sent);
        if (count < 0) {
            note_send_error(line, errno);
            break;
        }
        line->sent_at = cc_now();
        line->sent += (size_t)count;
        if (line->sent == body_offset(frame) + frame->body.bytes) {
            if (frame->number != 0)
                line->written = frame->number;
            cc_frame_free(CC_CONTAINER(cc_list_take(&line->output), cc_frame_t, node));
            line->sent = 0;
        }
    }
    if (line->send_error)
        cc_frames_free(&line->output);
}

/* Explains a read that gave no bytes. */
static ccomm_status_t nothing_read(const cc_line_t *line, ssize_t result)
{
    if (result < 0 && errno == EAGAIN)
        return CCOMM_PENDING;
    if (result < 0 && (errno == EMFILE || errno == EPROTO || errno == ENOMEM))
        return cc_fail_errno("cannot receive a message with its descriptors");
    if (line->send_error)
        errno = line->send_error;
    else if (result == 0)
        return cc_fail(CCOMM_ERR_PEER_LOST, "the connection was closed");
    cc_describe_errno("the connection failed");
    return CCOMM_ERR_PEER_LOST;
}

static ccomm_status_t fill(cc_line_t *line, unsigned char *data, size_t wanted, size_t *have)
{
    while (*have < wanted) {
        ssize_t count = cc_socket_receive(line->fd, data + *have, wanted - *have);
        if (count <= 0)
            return nothing_read(line, count);
        *have += (size_t)count;
    }
    return CCOMM_OK;
}

/* A rank keeps its address for as long as it lives, so it has ended if another answers there. */
static ccomm_status_t fail_impostor(void)
{
    return cc_fail(CCOMM_ERR_PEER_LOST, "another program now listens at its address");
}

static ccomm_status_t receive_header(cc_line_t *line)
{
    ccomm_status_t status = fill(line, line->header, CC_HEADER_BYTES, &line->header_bytes);
    if (status != CCOMM_OK)
        return status;
    cc_header_t header;
    bool parsed = cc_header_parse(line->header, &header);
    if (line->awaits_welcome &&
        (!parsed || header.type != CC_FRAME_WELCOME || header.bytes != CC_SEAL_BYTES))
        return fail_impostor();
    if (!parsed || header.bytes > line->body_limit || (header.fd_count > 0 && !line->takes_fds))
        return cc_fail(CCOMM_ERR_MISMATCH, "the other end does not speak ccomm's protocol");

    cc_writer_t body = {.capacity = header.bytes};
    if (header.bytes > 0)
        body.data = malloc(header.bytes);
    if (header.fd_count > 0)
        body.fds = malloc(header.fd_count * sizeof *body.fds);
    body.failed = (header.bytes > 0 && !body.data) || (header.fd_count > 0 && !body.fds);
    line->input = cc_frame_create(header.type, &body);
    if (!line->input)
        return cc_fail_no_memory("a message from another rank");
    line->input->header = header;
    line->header_bytes = 0;
    return CCOMM_OK;
}

static ccomm_status_t receive_fds(cc_line_t *line, cc_frame_t *frame)
{
    cc_writer_t *body = &frame->body;
    while (body->fd_count < frame->header.fd_count) {
        size_t batch = batch_length(frame->header.fd_count - body->fd_count);
        ssize_t count = cc_socket_receive_fds(line->fd, body->fds + body->fd_count, batch);
        if (count <= 0)
            return nothing_read(line, count);
        body->fd_count += batch;
    }
    return CCOMM_OK;
}

ccomm_status_t cc_line_receive(cc_line_t *line, cc_frame_t **frame)
{
    ccomm_status_t status = line->input ? CCOMM_OK : receive_header(line);
    if (status != CCOMM_OK)
        return status;
    cc_frame_t *input = line->input;
    status = receive_fds(line, input);
    if (status == CCOMM_OK)
        status = fill(line, input->body.data, input->header.bytes, &input->body.bytes);
    if (status != CCOMM_OK)
        return status;

    if (line->awaits_welcome) {
        cc_reader_t proof = cc_reader_of(&input->body);
        if (!cc_unseal(&proof, CC_FRAME_WELCOME, line->session_key))
            return fail_impostor();
        line->awaits_welcome = false;
    } else if (input->header.encrypted) {
        cipher_early_frame(line, input);
    }
    line->input = NULL;
    *frame = input;
    return CCOMM_OK;
}

void cc_line_watch(cc_line_t *line, cc_poller_t *poller)
{
    bool sending = next_to_send(line) && !line->congested;
    line->slot = cc_poller_watch(poller, line->fd, sending ? POLLIN | POLLOUT : POLLIN);
    if (line->congested)
        cc_poller_until(poller, cc_deadline_after(CC_MILLISECOND));
}

bool cc_line_delivered(const cc_line_t *line)
{
    return line->send_error || (cc_list_empty(&line->output) && cc_socket_delivered(line->fd));
}
