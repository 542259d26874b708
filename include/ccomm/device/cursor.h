/*
 * A cursor keeps a team's place in a packet buffer or a pipe in registers, over many rounds. Its
 * calls load no counters, a receive synchronises the team once, and a send does so only over a
 * port. The peer may use a cursor or the plain calls. Include <ccomm/device.h>.
 *
 * Every member has a cursor of its own, and makes the same calls on it. Once a cursor has sent or
 * received, nothing else may do the same on its slice or stream until it is closed. Another team
 * may use the other direction. A cursor that is still open when its kernel ends does no harm.
 *
 * A failure stays with the cursor. It then sends nothing more, and its next receive and its close
 * report the failure. A cursor notices other calls' poison, an abort, and a breach of the rule
 * above when it is closed, and once in 1024 calls. A wait that stalls notices the first two as
 * well.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_CURSOR_H
#define CCOMM_DEVICE_CURSOR_H

#include <ccomm/device/packets.h>
#include <ccomm/device/pipe.h>

/** What the two kinds of cursor share. Its fields are the library's. */
typedef struct ccomm_cursor_state {
    ccomm_team_t team;
    uint64_t sent;
    uint64_t taken;
    uint32_t credit;
    uint32_t calls;
    ccomm_status_t status;
} ccomm_cursor_state_t;

/** A member's cursor on its slice of a packet buffer. Its fields are the library's. */
typedef struct ccomm_packet_cursor {
    ccomm_packets_t packets;
    ccomm_cursor_state_t state;
    uint32_t first;
    uint32_t short_bytes;
} ccomm_packet_cursor_t;

/** Synchronises the team, which then makes all of the cursor's calls. */
CCOMM_INLINE ccomm_packet_cursor_t ccomm_packet_cursor_open(ccomm_team_t team,
                                                            ccomm_packets_t packets);

/**
 * Sends one round, as ccomm_packets_send() does. Other members may still be reading `data` when it
 * returns, until the team next synchronises or the peer has received the round.
 */
CCOMM_INLINE void ccomm_packet_cursor_send(ccomm_packet_cursor_t *cursor, const void *data,
                                           uint64_t bytes);

/**
 * Blocks for one round, as ccomm_packets_receive() does. It synchronises the team only after it has
 * written, so every member must have finished with `data` before that round arrives.
 */
CCOMM_INLINE ccomm_status_t ccomm_packet_cursor_receive(ccomm_packet_cursor_t *cursor, void *data,
                                                        uint64_t bytes);

/*
 * The same rounds in steps, for ccomm_packets_write() and ccomm_packets_read(). One round in each
 * direction can be open at once.
 */
CCOMM_INLINE ccomm_packet_round_t ccomm_packet_cursor_begin_send(ccomm_packet_cursor_t *cursor,
                                                                 uint64_t bytes);
CCOMM_INLINE void ccomm_packet_cursor_end_send(ccomm_packet_cursor_t *cursor,
                                               ccomm_packet_round_t *round);
CCOMM_INLINE ccomm_packet_round_t ccomm_packet_cursor_begin_receive(ccomm_packet_cursor_t *cursor,
                                                                    uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_packet_cursor_end_receive(ccomm_packet_cursor_t *cursor,
                                                            ccomm_packet_round_t *round);

/** Synchronises the team, and gives the cursor's failure, if any. It does not flush a port. */
CCOMM_INLINE ccomm_status_t ccomm_packet_cursor_close(ccomm_packet_cursor_t *cursor);

/** A member's cursor on its slice's stream of a pipe. Its fields are the library's. */
typedef struct ccomm_pipe_cursor {
    ccomm_pipe_t pipe;
    ccomm_cursor_state_t state;
    uint32_t returned;
    uint32_t short_bytes;
} ccomm_pipe_cursor_t;

/*
 * These do for a pipe what those above do for packets, on the same terms. A message that is longer
 * than `pipe.capacity` synchronises the team between its parts.
 */
CCOMM_INLINE ccomm_pipe_cursor_t ccomm_pipe_cursor_open(ccomm_team_t team, ccomm_pipe_t pipe);
CCOMM_INLINE void ccomm_pipe_cursor_send(ccomm_pipe_cursor_t *cursor, const void *data,
                                         uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_pipe_cursor_receive(ccomm_pipe_cursor_t *cursor, void *data,
                                                      uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_pipe_cursor_close(ccomm_pipe_cursor_t *cursor);

/* The same messages in steps, for ccomm_pipe_write() and ccomm_pipe_read(). */
CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_cursor_begin_send(ccomm_pipe_cursor_t *cursor,
                                                               uint64_t bytes);
CCOMM_INLINE void ccomm_pipe_cursor_end_send(ccomm_pipe_cursor_t *cursor,
                                             ccomm_pipe_message_t *message);
CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_cursor_begin_receive(ccomm_pipe_cursor_t *cursor,
                                                                  uint64_t bytes);
CCOMM_INLINE ccomm_status_t ccomm_pipe_cursor_end_receive(ccomm_pipe_cursor_t *cursor,
                                                          ccomm_pipe_message_t *message);

#endif
