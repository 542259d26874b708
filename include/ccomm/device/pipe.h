/*
 * Pipes: flow-controlled streams of messages, with nothing to clear or count. They carry any
 * payload of any length and alignment, at a packet's latency and nearly a put's bandwidth. Include
 * <ccomm/device.h>.
 *
 * A pipe has independent streams, each of which runs both ways. The n-th send on a stream matches
 * the peer's n-th receive. Both give the same length, or the receive fails with CCOMM_ERR_MISMATCH;
 * their teams may differ. Each direction has one sending and one receiving team at a time. Slice i
 * of a team moves its ccomm_slice_range() through stream i. A pipe orders no other memory.
 *
 * A send does not wait for the peer as long as the stream's unreceived messages, this one included,
 * fit `pipe.capacity`. Each counts as whole tiles, and as one at least.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_PIPE_H
#define CCOMM_DEVICE_PIPE_H

#include <ccomm/device/team.h>

#define CCOMM_MAX_PIPE_DEPTH 8u

/** The pipe from stream `index` on. An index past the end is as for ccomm_channel_at(). */
CCOMM_INLINE ccomm_pipe_t ccomm_pipe_at(ccomm_pipe_t pipe, uint32_t index);

/**
 * Sends one message. Any member may read any byte: if members wrote the data, call
 * ccomm_team_sync() first. It ends with the team synchronised, and the data can be reused.
 */
CCOMM_INLINE ccomm_status_t ccomm_pipe_send(ccomm_team_t team, ccomm_pipe_t pipe, const void *data,
                                            uint64_t bytes);

/**
 * Blocks for one message. It synchronises the team before it writes and after. If it fails, `data`
 * may hold anything.
 */
CCOMM_INLINE ccomm_status_t ccomm_pipe_receive(ccomm_team_t team, ccomm_pipe_t pipe, void *data,
                                               uint64_t bytes);

/**
 * Sends on `to` and receives on `from` in turns, so that ranks in a pair or a ring can all call it
 * at once with messages of any length. The two may be one pipe. The buffers must not overlap.
 */
CCOMM_INLINE ccomm_status_t ccomm_pipe_send_receive(ccomm_team_t team, ccomm_pipe_t to,
                                                    const void *send_data, uint64_t send_bytes,
                                                    ccomm_pipe_t from, void *receive_data,
                                                    uint64_t receive_bytes);

/** Synchronises the team, and blocks until what it sent arrives even if this rank now exits. */
CCOMM_INLINE ccomm_status_t ccomm_pipe_flush(ccomm_team_t team, ccomm_pipe_t pipe);

/*
 * The same messages from and into registers, for a slice of at most `pipe.capacity` bytes. Either
 * form can receive what the other sent. Between begin and end, every member takes all its steps in
 * order, and reads or writes each open message once in each. Several messages of one length, on
 * different streams or in different directions, can share the steps:
 *
 *     ccomm_pipe_message_t in = ccomm_pipe_begin_receive(team, from, bytes);
 *     ccomm_pipe_message_t out = ccomm_pipe_begin_send(team, to, bytes);
 *     for (ccomm_pipe_step_t step = ccomm_pipe_first_step(team, bytes, 2); ccomm_pipe_more(step);
 *          step = ccomm_pipe_next_step(step)) {
 *         ccomm_vector_t mine[2], sum[2];
 *         ccomm_pipe_load(step, input, mine);
 *         if (!ccomm_pipe_read(&in, step, sum))
 *             break;
 *         add(sum, mine);
 *         ccomm_pipe_write(&out, step, sum);
 *     }
 *     ccomm_status_t received = ccomm_pipe_end_receive(team, &in);
 *     ccomm_status_t sent = ccomm_pipe_end_send(team, &out);
 *
 * The lanes of a warp take their steps together, so leave the loop only as shown. Failures wait for
 * the end, which also refuses a message whose steps were not all taken.
 */

typedef struct __attribute__((aligned(16))) ccomm_vector {
    uint32_t words[4];
} ccomm_vector_t;

/** A member's view of one message. Its fields are the library's. */
typedef struct ccomm_pipe_message {
    ccomm_pipe_t pipe;
    uint64_t length;
    uint64_t position;
    uint32_t credit;
    uint32_t vectors;
    uint32_t next_progress;
    uint32_t top_bits[2];
    ccomm_status_t status;
} ccomm_pipe_message_t;

/** The vectors of a message that one member handles at once. Its fields are the library's. */
typedef struct ccomm_pipe_step {
    uint64_t offset;
    uint32_t bytes;
    uint32_t vectors;
    uint32_t first;
    uint32_t progress;
    uint32_t members;
    uint32_t depth;
    bool by_warps;
    bool no_wrap;
} ccomm_pipe_step_t;

/** Blocks until the stream has room. It need not synchronise the team. */
CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_begin_send(ccomm_team_t team, ccomm_pipe_t pipe,
                                                        uint64_t bytes);

/** Synchronises the team. Over a port, the message is sent only now. */
CCOMM_INLINE ccomm_status_t ccomm_pipe_end_send(ccomm_team_t team, ccomm_pipe_message_t *message);

/** Synchronises the team. Over a port, it blocks until the whole message has arrived. */
CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_begin_receive(ccomm_team_t team, ccomm_pipe_t pipe,
                                                           uint64_t bytes);

/** Synchronises the team. If it fails, the vectors that were read may have been wrong. */
CCOMM_INLINE ccomm_status_t ccomm_pipe_end_receive(ccomm_team_t team,
                                                   ccomm_pipe_message_t *message);

/**
 * Each step has `depth` vectors, all in flight at once. Give a constant: 1, 2, 4 or 8. With any
 * other there are no steps, so the message fails.
 */
CCOMM_INLINE ccomm_pipe_step_t ccomm_pipe_first_step(ccomm_team_t team, uint64_t bytes,
                                                     uint32_t depth);

/** Whether this step is one to take, and not past the last. */
CCOMM_INLINE bool ccomm_pipe_more(ccomm_pipe_step_t step);

/** The member's step after this one. */
CCOMM_INLINE ccomm_pipe_step_t ccomm_pipe_next_step(ccomm_pipe_step_t step);

/** Where the step's vector `index` lies in the whole message. It has 0 bytes if past the end. */
CCOMM_INLINE ccomm_range_t ccomm_pipe_step_range(ccomm_pipe_step_t step, uint32_t index);

/** Blocks for the step's vectors. Returns false, to a whole warp, once the message has failed. */
CCOMM_INLINE bool ccomm_pipe_read(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                  ccomm_vector_t *vectors);

/** Sends the step's vectors. ccomm_pipe_end_send() reports any failure. */
CCOMM_INLINE void ccomm_pipe_write(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                   const ccomm_vector_t *vectors);

/*
 * Move the step's vectors from and to `data`, a buffer as long as the whole message. Any alignment
 * is correct, and 16 is fast. Bytes past the end load as zeros, and are not stored.
 */
CCOMM_INLINE void ccomm_pipe_load(ccomm_pipe_step_t step, const void *data,
                                  ccomm_vector_t *vectors);
CCOMM_INLINE void ccomm_pipe_store(ccomm_pipe_step_t step, void *data,
                                   const ccomm_vector_t *vectors);

#endif
