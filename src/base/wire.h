/*
 * Little-endian encoding of what ranks tell each other. Failure is sticky on both sides, so a
 * caller encodes or decodes a whole message and then checks `failed` once.
 */
#ifndef CC_BASE_WIRE_H
#define CC_BASE_WIRE_H

#include <ccomm/types.h>

/*
 * Builds a message, and starts as zeros. Descriptors travel beside the bytes, and only over a Unix
 * socket.
 */
typedef struct cc_writer {
    unsigned char *data;
    size_t bytes;
    size_t capacity;
    int *fds;
    size_t fd_count;
    bool failed; /* Memory or descriptors ran out. */
} cc_writer_t;

/* Reads a message, whose bytes and descriptors it only borrows. */
typedef struct cc_reader {
    const unsigned char *data;
    size_t bytes;
    const int *fds;
    size_t fd_count;
    bool failed; /* Something was read past the end. Such a read gives zeros, or -1. */
} cc_reader_t;

void cc_write_bytes(cc_writer_t *writer, const void *data, size_t bytes);
void cc_write_u32(cc_writer_t *writer, uint32_t value);
void cc_write_u64(cc_writer_t *writer, uint64_t value);
void cc_write_text(cc_writer_t *writer, const char *text);

/* Attaches a duplicate of `fd`, which the writer owns. */
void cc_write_fd(cc_writer_t *writer, int fd);

/* Appends `inner` so that cc_read_section() can take or skip it whole, and frees it. */
void cc_write_section(cc_writer_t *writer, cc_writer_t *inner);

/* Frees the bytes, closes the descriptors, and leaves the writer empty. */
void cc_writer_free(cc_writer_t *writer);

cc_reader_t cc_reader_of(const cc_writer_t *writer);

void cc_read_bytes(cc_reader_t *reader, void *data, size_t bytes);
uint32_t cc_read_u32(cc_reader_t *reader);
uint64_t cc_read_u64(cc_reader_t *reader);

/* Cuts the text to fit, and always terminates it. */
void cc_read_text(cc_reader_t *reader, char *text, size_t capacity);

/* The descriptor stays the message's: duplicate it to keep it. */
int cc_read_fd(cc_reader_t *reader);

cc_reader_t cc_read_section(cc_reader_t *reader);

#endif
