#include "base/wire.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fork.h"

void cc_write_bytes(cc_writer_t *writer, const void *data, size_t bytes)
{
    if (writer->failed || bytes == 0)
        return;
    if (bytes > writer->capacity - writer->bytes) {
        size_t capacity = 2 * writer->bytes + bytes + 64;
        unsigned char *grown = realloc(writer->data, capacity);
        if (!grown) {
            writer->failed = true;
            return;
        }
        writer->data = grown;
        writer->capacity = capacity;
    }
    memcpy(writer->data + writer->bytes, data, bytes);
    writer->bytes += bytes;
}

void cc_write_u32(cc_writer_t *writer, uint32_t value)
{
    value = htole32(value);
    cc_write_bytes(writer, &value, sizeof value);
}

void cc_write_u64(cc_writer_t *writer, uint64_t value)
{
    value = htole64(value);
    cc_write_bytes(writer, &value, sizeof value);
}

void cc_write_text(cc_writer_t *writer, const char *text)
{
    size_t length = strlen(text);
    cc_write_u32(writer, (uint32_t)length);
    cc_write_bytes(writer, text, length);
}

static void adopt_fd(cc_writer_t *writer, int fd)
{
    int *grown = realloc(writer->fds, (writer->fd_count + 1) * sizeof *grown);
    if (!grown) {
        close(fd);
        writer->failed = true;
        return;
    }
    writer->fds = grown;
    writer->fds[writer->fd_count++] = fd;
}

void cc_write_fd(cc_writer_t *writer, int fd)
{
    int duplicate = cc_duplicate_fd(fd);
    if (duplicate < 0)
        writer->failed = true;
    else
        adopt_fd(writer, duplicate);
}

void cc_write_section(cc_writer_t *writer, cc_writer_t *inner)
{
    writer->failed |= inner->failed;
    cc_write_u32(writer, (uint32_t)inner->bytes);
    cc_write_u32(writer, (uint32_t)inner->fd_count);
    cc_write_bytes(writer, inner->data, inner->bytes);
    for (size_t i = 0; i < inner->fd_count; i++)
        adopt_fd(writer, inner->fds[i]);
    inner->fd_count = 0;
    cc_writer_free(inner);
}

void cc_writer_free(cc_writer_t *writer)
{
    for (size_t i = 0; i < writer->fd_count; i++)
        close(writer->fds[i]);
    free(writer->fds);
    free(writer->data);
    *writer = (cc_writer_t){0};
}

cc_reader_t cc_reader_of(const cc_writer_t *writer)
{
    return (cc_reader_t){writer->data, writer->bytes, writer->fds, writer->fd_count,
                         writer->failed};
}

/* Splits off the front of the reader. If there is too little, both have failed. */
static cc_reader_t take(cc_reader_t *reader, size_t bytes, size_t fd_count)
{
    if (reader->failed || bytes > reader->bytes || fd_count > reader->fd_count) {
        reader->failed = true;
        return (cc_reader_t){.failed = true};
    }
    cc_reader_t front = {reader->data, bytes, reader->fds, fd_count, false};
    if (bytes > 0)
        reader->data += bytes;
    if (fd_count > 0)
        reader->fds += fd_count;
    reader->bytes -= bytes;
    reader->fd_count -= fd_count;
    return front;
}

void cc_read_bytes(cc_reader_t *reader, void *data, size_t bytes)
{
    if (bytes == 0)
        return;
    cc_reader_t front = take(reader, bytes, 0);
    if (front.failed)
        memset(data, 0, bytes);
    else
        memcpy(data, front.data, bytes);
}

uint32_t cc_read_u32(cc_reader_t *reader)
{
    uint32_t value;
    cc_read_bytes(reader, &value, sizeof value);
    return le32toh(value);
}

uint64_t cc_read_u64(cc_reader_t *reader)
{
    uint64_t value;
    cc_read_bytes(reader, &value, sizeof value);
    return le64toh(value);
}

void cc_read_text(cc_reader_t *reader, char *text, size_t capacity)
{
    uint32_t stated = cc_read_u32(reader);
    cc_reader_t front = take(reader, stated, 0);
    size_t length = front.bytes < capacity ? front.bytes : capacity - 1;
    cc_read_bytes(&front, text, length);
    text[length] = '\0';
}

int cc_read_fd(cc_reader_t *reader)
{
    cc_reader_t front = take(reader, 0, 1);
    return front.failed ? -1 : front.fds[0];
}

cc_reader_t cc_read_section(cc_reader_t *reader)
{
    uint32_t bytes = cc_read_u32(reader);
    uint32_t fd_count = cc_read_u32(reader);
    return take(reader, bytes, fd_count);
}
