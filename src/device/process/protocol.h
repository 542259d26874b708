/*
 * What a context and its proxy process tell each other, over a socket pair that nobody else has.
 *
 * The owner sends commands, which the process carries out in order. Those that queue work on a
 * stream get no reply, and the owner learns of their completion as it does on a stream of its own:
 * from a store that it queues behind them. If one of them fails, the process sends a last reply
 * and exits, so that no signal can follow a copy that was lost.
 *
 * All addresses are the owner's, and the process translates them.
 */
#ifndef CC_DEVICE_PROCESS_PROTOCOL_H
#define CC_DEVICE_PROCESS_PROTOCOL_H

#include "base/status.h"
#include "base/wire.h"

/* The program may be an installed file of another release, whose exports could differ too. */
#define CC_PROCESS_VERSION \
    (CCOMM_VERSION_MAJOR << 24 | CCOMM_VERSION_MINOR << 16 | CCOMM_VERSION_PATCH << 8 | 1)

/* Once its socket has closed, the process exits after this long at the latest. */
#define CC_PROCESS_EXIT_SECONDS 5U

typedef enum cc_command_type {
    /* These get a reply. */
    CC_COMMAND_OPEN,
    CC_COMMAND_MAP, /* Its payload is what cc_buffer_import() reads. */
    CC_COMMAND_UNMAP,
    CC_COMMAND_DRAIN,
    CC_COMMAND_CREATE_STREAM,
    CC_COMMAND_DESTROY_STREAM,

    /* These get none. */
    CC_COMMAND_COPY,
    CC_COMMAND_STORE,
} cc_command_type_t;

typedef struct cc_command {
    uint32_t type;
    uint32_t payload_bytes;
    uint64_t fd_count;
    uint64_t object; /* The owner's number for the buffer or the stream. */
    union {
        struct {
            uint64_t version;
            uint32_t kind;
            int32_t index;
            unsigned char uuid[16];
        } open;
        struct {
            uint64_t address;
        } map;
        struct {
            uint64_t to;
            uint64_t to_pitch;
            uint64_t from;
            uint64_t from_pitch;
            uint64_t row_bytes;
            uint64_t rows;
        } copy;
        struct {
            uint64_t word;
            uint64_t value;
        } store;
    };
} cc_command_t;

typedef struct cc_reply {
    cc_failure_t result;
    uint32_t is_last; /* It answers no command, and says why the process is exiting. */
} cc_reply_t;

/*
 * These block. They return CCOMM_ERR_PEER_LOST once the other end has gone, and CCOMM_ERR_TIMEOUT
 * if it takes or gives nothing for `timeout`. After any failure the socket is out of step.
 */

/* Fills in the command's sizes. `payload` may be null. */
ccomm_status_t cc_command_send(int fd, cc_command_t *command, const cc_reader_t *payload,
                               uint64_t timeout);

/* The caller frees `payload`, also after a failure. */
ccomm_status_t cc_command_receive(int fd, cc_command_t *command, cc_writer_t *payload);

ccomm_status_t cc_reply_send(int fd, const cc_reply_t *reply);
ccomm_status_t cc_reply_receive(int fd, cc_reply_t *reply, uint64_t timeout);

#endif
