/*
 * Packets: data that carries its own flag, as in NCCL's LL protocol, for the lowest latency at half
 * the bandwidth. Each 64-bit word holds 32 bits of any payload and the round's number. Include
 * <ccomm/device.h>.
 *
 * The n-th send matches the peer's n-th receive, slice by slice. Both give the same length and the
 * same number of slices; their teams may differ. A sender can be two rounds ahead before it blocks.
 * A slice has one sending and one receiving team at a time. Packets order no other memory.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_PACKETS_H
#define CCOMM_DEVICE_PACKETS_H

#include <ccomm/device/team.h>

/** A member's view of its slice in one round. It may read `status`; the rest is the library's. */
typedef struct ccomm_packet_round {
    ccomm_packets_t packets;
    uint64_t *words;
    uint64_t number;
    uint64_t credit;
    uint32_t start;
    uint32_t bytes;
    uint32_t offset;
    uint32_t count;
    uint32_t flag;
    ccomm_status_t status;
} ccomm_packet_round_t;

/**
 * Sends one round of any length and alignment that fits the buffer. Any member may read any byte:
 * if members wrote the data, call ccomm_team_sync() first. It ends with the team synchronised, and
 * the data can be reused.
 */
CCOMM_INLINE ccomm_status_t ccomm_packets_send(ccomm_team_t team, ccomm_packets_t packets,
                                               const void *data, uint64_t bytes);

/**
 * Blocks for one round and unpacks it. It synchronises the team before it writes and after. If it
 * fails, part of `data` may have been written.
 */
CCOMM_INLINE ccomm_status_t ccomm_packets_receive(ccomm_team_t team, ccomm_packets_t packets,
                                                  void *data, uint64_t bytes);

/** Synchronises the team, and blocks until what its slice sent arrives even if this rank exits. */
CCOMM_INLINE ccomm_status_t ccomm_packets_flush(ccomm_team_t team, ccomm_packets_t packets);

/*
 * The same rounds in steps: begin, move the data, end. `bytes` is the length of the whole round, as
 * above, and a failure is reported by the call that ends the round. The team synchronises only when
 * it begins a receive, and when it ends a send or a receive. So a kernel can prepare a reply while
 * it waits: begin both rounds, read, write, and end both.
 *
 * Word by word, a kernel can send from registers or reduce straight from the packets. `index`
 * counts 8-byte words from the start of the team's ccomm_slice_range(). Between them, the members
 * must write every word of that range, the last one even if it is partial. They may read any word,
 * any number of times.
 *
 * A word is valid at the peer as soon as it is written. So a member that passes on what it has
 * received must first see that round's `status` is CCOMM_OK, and otherwise write nothing.
 */

/** Blocks while this end is two rounds ahead of the peer. */
CCOMM_INLINE ccomm_packet_round_t ccomm_packets_begin_send(ccomm_team_t team,
                                                           ccomm_packets_t packets, uint64_t bytes);

/** Sends one word. It does nothing once the round has failed. */
CCOMM_INLINE void ccomm_packets_write(ccomm_packet_round_t *round, uint32_t index, uint64_t value);

/**
 * Synchronises the team, and gives the round's first failure. Over a port, the round is sent only
 * now.
 */
CCOMM_INLINE ccomm_status_t ccomm_packets_end_send(ccomm_team_t team, ccomm_packet_round_t *round);

/** Synchronises the team, and opens the next round without waiting for it. */
CCOMM_INLINE ccomm_packet_round_t ccomm_packets_begin_receive(ccomm_team_t team,
                                                              ccomm_packets_t packets,
                                                              uint64_t bytes);

/** Blocks until the word has arrived. Gives 0 once the round has failed. */
CCOMM_INLINE uint64_t ccomm_packets_read(ccomm_packet_round_t *round, uint32_t index);

/** Synchronises the team, frees the round's room for the peer, and gives its first failure. */
CCOMM_INLINE ccomm_status_t ccomm_packets_end_receive(ccomm_team_t team,
                                                      ccomm_packet_round_t *round);

#endif
