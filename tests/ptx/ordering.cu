/*
 * One kernel for each ordering that the device API promises. They never run: ordering.py looks in
 * their PTX for what ordering.txt lists. Their arguments are constants with names, because PTX
 * keeps those names, and the check can then tell which memory each instruction touches.
 */
#include <ccomm/collectives/device.h>
#include <ccomm/device.h>

#include "channels/host/job.h"

extern "C" {
__constant__ ccomm_channel_t channel;
__constant__ ccomm_packets_t packets;
__constant__ ccomm_pipe_t pipe_end;
__constant__ ccomm_peers_t peers;
__constant__ ccomm_blocks_t blocks;
__constant__ ccomm_counter_t counter;
__constant__ ccomm_counters_t counters;
__constant__ ccomm_trace_t trace;
__constant__ ccomm_ref_t remote_ref, local_ref;
__constant__ ccomm_plan_t plan;
__constant__ cc_job_t job;
__constant__ uint32_t number;
__constant__ ccoll_dense_location_t location;
__constant__ ccoll_packet_round_t packet_round;
__constant__ struct pointers {
    uint64_t *before, *after, *word, *arrivals;
} user;
}

/* In `object`, of this type, `member` points to what the rules call `name`, or is so called. */
#define FIELD(kind, object, type, member, name)                              \
    extern "C" __constant__ const uint16_t kind##__##object##__##name[3] = { \
        sizeof(type), offsetof(type, member), sizeof(((type *)0)->member)}
#define POINTER(...) FIELD(pointer, __VA_ARGS__)
#define WORD(...) FIELD(word, __VA_ARGS__)
#define CHANNEL(object, type, prefix)           \
    POINTER(object, type, prefix state, state); \
    POINTER(object, type, prefix inbox, inbox); \
    POINTER(object, type, prefix outbox, outbox)

// NOLINTBEGIN(bugprone-sizeof-expression): the size of a pointer is what they want.
CHANNEL(channel, ccomm_channel_t, );
CHANNEL(packets, ccomm_packets_t, channel.);
CHANNEL(pipe_end, ccomm_pipe_t, channel.);
CHANNEL(row, ccomm_impl_peer_row_t, channel.);
CHANNEL(counter, ccomm_counter_t, channel.);
CHANNEL(job, cc_job_t, channel.);
POINTER(user, pointers, before, before);
POINTER(user, pointers, after, after);
POINTER(user, pointers, word, word);
POINTER(user, pointers, arrivals, arrivals);
POINTER(packets, ccomm_packets_t, inbound, inbound);
POINTER(packets, ccomm_packets_t, outbound, outbound);
POINTER(pipe_end, ccomm_pipe_t, inbound, inbound);
POINTER(pipe_end, ccomm_pipe_t, outbound, outbound);
POINTER(peers, ccomm_peers_t, rows, row);
POINTER(counter, ccomm_counter_t, word, peers_counter);
POINTER(counter, ccomm_counter_t, total, total);
POINTER(counters, ccomm_counters_t, peers.rows, row);
POINTER(counters, ccomm_counters_t, peers.refs, counter_ref);
POINTER(counter_ref, ccomm_ref_t, address, own_counter);
POINTER(blocks, ccomm_blocks_t, state, state);
POINTER(trace, ccomm_trace_t, ring, marks);
POINTER(trace, ccomm_trace_t, head, head);
POINTER(remote_ref, ccomm_ref_t, address, remote);
POINTER(local_ref, ccomm_ref_t, address, local);
POINTER(state, ccomm_impl_state_t, host_state, host_state);
POINTER(state, ccomm_impl_state_t, fault, fault);
POINTER(state, ccomm_impl_state_t, fault_lock, fault_lock);
WORD(state, ccomm_impl_state_t, head, head);
WORD(state, ccomm_impl_state_t, rounds_sent, rounds_sent);
WORD(state, ccomm_impl_state_t, rounds_taken, rounds_taken);
WORD(state, ccomm_impl_state_t, known_tail, known_tail);
WORD(host_state, ccomm_impl_host_state_t, stop, stop);
WORD(host_state, ccomm_impl_host_state_t, port_stop, port_stop);
WORD(host_state, ccomm_impl_host_state_t, waited_ns, waited_ns);
WORD(host_state, ccomm_impl_host_state_t, tail, tail);
WORD(host_state, ccomm_impl_host_state_t, completed, completed);
WORD(fault, ccomm_impl_fault_t, status, fault_status);
POINTER(job, cc_job_t, remote.address, remote);
POINTER(job, cc_job_t, peer_inbox, peers_inbox);
POINTER(job, cc_job_t, report, report);
WORD(report, cc_report_t, serial, serial);
POINTER(plan, ccomm_plan_t, channels, channel);
POINTER(plan, ccomm_plan_t, peers.rows, row);
POINTER(plan, ccomm_plan_t, packets, slots);
POINTER(plan, ccomm_plan_t, scopes[CCOLL_NODE].peer_slots, peer_slots);
POINTER(plan, ccomm_plan_t, mailboxes, control);
POINTER(plan, ccomm_plan_t, states, block_state);
POINTER(control, ccoll_mailboxes_t, in, control_words);
POINTER(plan, ccomm_plan_t, offers, own_offers);
POINTER(plan, ccomm_plan_t, regions, regions);
POINTER(plan, ccomm_plan_t, failure_count, failure_count);
POINTER(control, ccoll_mailboxes_t, out, peers_signatures);
POINTER(control, ccoll_mailboxes_t, offers, peers_offers);
POINTER(peer_slots, ccoll_peer_slots_t, in, slots);
// NOLINTEND(bugprone-sizeof-expression)

/* The caller's own plain store comes before the calls, and its own plain load after them. */
#define KERNEL_OF(members, name, ...)                 \
    extern "C" __global__ void name(uint64_t *result) \
    {                                                 \
        ccomm_team_t team = members;                  \
        user.before[team.rank] = 1;                   \
        __VA_ARGS__;                                  \
        result[team.rank] = user.after[team.rank];    \
    }
#define KERNEL(name, ...) KERNEL_OF(ccomm_team_block(), name, __VA_ARGS__)

KERNEL(team_sync, ccomm_team_sync(team))
KERNEL(blocks_sync, ccomm_blocks_sync(team, blocks))
KERNEL(blocks_agree, ccomm_blocks_agree(team, blocks, (ccomm_status_t)number))
KERNEL(team_broadcast, result += ccomm_team_broadcast(team, team.rank))
KERNEL(arrive, result += ccomm_arrive(team, user.arrivals, number))

KERNEL(mem_signal, ccomm_mem_signal(team, channel))
KERNEL(mem_signal_relaxed, ccomm_mem_signal_relaxed(team, channel))
KERNEL(mem_put_signal, ccomm_mem_put_signal(team, channel, remote_ref, local_ref, number))
KERNEL(mem_put_value, ccomm_mem_put_value(team, channel, remote_ref, 1))
KERNEL(mem_put_value32, ccomm_mem_put_value32(team, channel, remote_ref, 1))
KERNEL(mem_put_value_relaxed, ccomm_mem_put_value_relaxed(team, channel, remote_ref, 1))
KERNEL(mem_flush, ccomm_mem_flush(team, channel))

KERNEL(port_put, ccomm_port_put(team, channel, remote_ref, local_ref, number))
KERNEL(port_get, ccomm_port_get(team, channel, local_ref, remote_ref, number))
KERNEL(port_put_strided,
       ccomm_port_put_strided(team, channel, remote_ref, 64, local_ref, 64, 16, number))
KERNEL(port_put_signal, ccomm_port_put_signal(team, channel, remote_ref, local_ref, number))
KERNEL(port_put_value, ccomm_port_put_value(team, channel, remote_ref, 1))
KERNEL(port_put_value_relaxed, ccomm_port_put_value_relaxed(team, channel, remote_ref, 1))
KERNEL(port_signal, ccomm_port_signal(team, channel))
KERNEL(port_signal_relaxed, ccomm_port_signal_relaxed(team, channel))
KERNEL(port_request, ccomm_port_request(team, channel, 1, number, 2, 3))
KERNEL(port_flush, ccomm_port_flush(team, channel))
KERNEL(port_batch, ccomm_port_batch_t batch = ccomm_port_batch_begin(channel, number);
       ccomm_port_batch_put(&batch, remote_ref, local_ref, number); ccomm_port_batch_signal(&batch);
       ccomm_port_batch_end(&batch))

KERNEL(put_mailbox, ccomm_put_mailbox(channel, 0, 1))
KERNEL(signal_of_any_kind, ccomm_signal(team, channel))
KERNEL(put_value_of_any_kind, ccomm_put_value(team, channel, remote_ref, 1))
KERNEL_OF(ccomm_team_warp(), signal_by_warp, ccomm_mem_signal(team, channel))
KERNEL_OF(ccomm_team_warps(0, 2, 1), signal_by_warps, ccomm_mem_signal(team, channel))

KERNEL(wait_by_block, ccomm_wait(team, channel))
KERNEL_OF(ccomm_team_warp(), wait_by_warp, ccomm_wait(team, channel))
KERNEL_OF(ccomm_team_warps(0, 2, 1), wait_by_warps, ccomm_wait(team, channel))
KERNEL(wait_relaxed, ccomm_wait_relaxed(team, channel))
KERNEL(poll_once, ccomm_poll(team, channel))
KERNEL(poll_done, ccomm_poll_done(team, channel, nullptr))
KERNEL(try_wait, ccomm_try_wait(team, channel, number))
KERNEL(wait_until, ccomm_wait_until(team, channel, user.word, CCOMM_CMP_GE, number))
KERNEL(wait_value, ccomm_wait_value(team, channel, user.word, CCOMM_CMP_GE, number, result))
KERNEL(wait_value32,
       ccomm_wait_value32(team, channel, (uint32_t *)user.word, CCOMM_CMP_GE, number, nullptr))
KERNEL(wait_all, ccomm_wait_all(team, peers, {user.word, nullptr, number, number}, CCOMM_CMP_GE, 1))
KERNEL(wait_any, ccomm_wait_any(team, peers, {user.word, nullptr, number, number}, CCOMM_CMP_GE, 1,
                                nullptr, result))

KERNEL(counter_add, ccomm_counter_add(team, counter, number))
KERNEL(counter_set, ccomm_counter_set(team, counter, number))
KERNEL(counter_put_add, ccomm_put_add(team, counter, remote_ref, local_ref, 16, number))
KERNEL(counter_arrive, ccomm_counter_arrive(team, counter, user.arrivals, number, 1))
KERNEL(wait_for_counter, ccomm_counter_wait(team, counters, 0, number, number, result))

KERNEL(peers_signal, ccomm_peers_signal(team, peers, number))
KERNEL(peers_wait, ccomm_peers_wait(team, peers, number))
KERNEL(peers_sync, ccomm_peers_sync(team, peers, number))
KERNEL(peers_flush, ccomm_peers_flush(team, peers, number))

KERNEL(packets_send, ccomm_packets_send(team, packets, local_ref.address, number))
KERNEL(packets_receive, ccomm_packets_receive(team, packets, local_ref.address, number))
KERNEL(packets_write, ccomm_packet_round_t round = ccomm_packets_begin_send(team, packets, number);
       ccomm_packets_write(&round, team.rank, 1); ccomm_packets_end_send(team, &round))
KERNEL(packets_read,
       ccomm_packet_round_t round = ccomm_packets_begin_receive(team, packets, number);
       ccomm_packets_read(&round, team.rank); ccomm_packets_end_receive(team, &round))
KERNEL(packets_flush, ccomm_packets_flush(team, packets))

KERNEL(pipe_send, ccomm_pipe_send(team, pipe_end, local_ref.address, number))
KERNEL(pipe_receive, ccomm_pipe_receive(team, pipe_end, local_ref.address, number))
KERNEL(pipe_flush, ccomm_pipe_flush(team, pipe_end))

#define CURSOR_KERNEL(name, kind, handle, ...)                                              \
    KERNEL(name, ccomm_##kind##_cursor_t cursor = ccomm_##kind##_cursor_open(team, handle); \
           __VA_ARGS__)

CURSOR_KERNEL(packet_cursor_send, packet, packets,
              ccomm_packet_cursor_send(&cursor, local_ref.address, number))
CURSOR_KERNEL(packet_cursor_receive, packet, packets,
              ccomm_packet_cursor_receive(&cursor, local_ref.address, number))
CURSOR_KERNEL(pipe_cursor_send, pipe, pipe_end,
              ccomm_pipe_cursor_send(&cursor, local_ref.address, number))
CURSOR_KERNEL(pipe_cursor_receive, pipe, pipe_end,
              ccomm_pipe_cursor_receive(&cursor, local_ref.address, number))

static __shared__ ccomm_bulk_arrival_t arrival;
static __shared__ ccomm_vector_t tile[64];

KERNEL(bulk_init, ccomm_bulk_arrival_init(team, &arrival))
KERNEL(bulk_load, ccomm_bulk_load(team, channel, tile, remote_ref, sizeof tile, &arrival))
KERNEL(bulk_wait, ccomm_bulk_wait(team, channel, &arrival))
KERNEL(bulk_store, ccomm_bulk_store(team, channel, remote_ref, tile, sizeof tile))
KERNEL(bulk_reclaim, ccomm_bulk_reclaim(team, 0))
KERNEL(bulk_flush, ccomm_bulk_flush(team, channel))
KERNEL(bulk_put, ccomm_bulk_put(team, channel, remote_ref, local_ref, number, tile, sizeof tile))

KERNEL(put_reduce, ccomm_mem_put_reduce(team, channel, remote_ref, local_ref, number,
                                        (ccomm_reduction_t)number))

KERNEL(raw_words, ccomm_words_t words = ccomm_load_words(user.word);
       ccomm_store_words(user.word + 2, words.first, words.second))
KERNEL(mark, ccomm_mark(team, trace, "name", number))
KERNEL(host_step, cc_job_step(&job))

KERNEL(coll_barrier, ccoll_block_t block = {team, &plan, number, 0, 0};
       ccoll_barrier(&block, CCOLL_ALL))
KERNEL(coll_offer, ccoll_block_t block = {team, &plan, number, 0, 0};
       __shared__ ccoll_peer_buffers_t buffers[8]; __shared__ ccoll_claimed_t claimed;
       ccoll_try_offers(&block, &claimed, buffers))
KERNEL(coll_offer_slowly, ccoll_block_t block = {team, &plan, number, 0, 0}; ccomm_team_sync(team);
       ccoll_post_offers(&block))
KERNEL(coll_return, ccoll_block_t block = {team, &plan, number, 0, 1}; ccoll_try_returning(&block))
KERNEL(coll_packets, uint64_t words[CCOLL_PACKET_UNROLL];
       ccoll_send_packet(&plan, &packet_round, number, team.rank, 1);
       ccoll_read_packets(&plan, &packet_round, number, team.rank, words))
KERNEL(coll_dense, ccoll_dense_packet_t packet;
       char *slots = plan.scopes[CCOLL_NODE].peer_slots->in;
       ccoll_read_dense(slots, location, &packet); ccoll_send_dense(slots, location, &packet))
KERNEL(coll_await_dense, ccoll_await_dense(&plan, 0, number, location))
