#ifndef TESTS_MISUSE_CALLS_H
#define TESTS_MISUSE_CALLS_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

typedef enum call {
    /* On a channel. */
    CALL_SIGNAL,
    CALL_PUT_SIGNAL,
    CALL_PUT_VALUE,
    CALL_WAIT,
    CALL_WAIT_UNTIL,
    CALL_POLL,
    CALL_POLL_UNTIL_DONE,
    CALL_FLUSH,
    CALL_SIGNAL_ON_SECOND,
    /* On the other handles. */
    CALL_SEND_PACKETS,
    CALL_RECEIVE_PACKETS,
    CALL_SEND_IN_PIPE,
    CALL_RECEIVE_FROM_PIPE,
    CALL_SYNC_BLOCKS,
    CALL_SYNC_PEERS,
    CALL_SIGNAL_PEER,
    /* These need not look at a channel's state. */
    CALL_PUT,
    CALL_STORE_IN_PEER, /* At `offset` of rank `peer`. */
    CALL_STORE_IN_MIRROR,
    CALL_STORE_IN_MOVED_REF,
    CALL_PUT_TO_MIRROR,
} call_t;

typedef struct handles {
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_pipe_t pipe;
    ccomm_blocks_t blocks;
    ccomm_peers_t peers;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
} handles_t;

/* One thread makes one call, which must give `status`. */
typedef struct call_args {
    handles_t handles;
    call_t call;
    ccomm_status_t status;
    uint32_t peer;
    uint64_t offset; /* From `mine`, for a mirror. */
    uint64_t bytes;
} call_args_t;

#define STORED_BYTE 0x5a

extern const kernel_t call_kernel;

/* The same kernel, compiled from headers whose layout is newer than the library's. */
extern const kernel_t newer_call_kernel;

CCOMM_END_DECLS

#endif
