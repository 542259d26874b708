/* The body of both kernels. */
#ifndef TESTS_MISUSE_CALL_BODY_H
#define TESTS_MISUSE_CALL_BODY_H

#include "misuse/calls.h"

CCOMM_INLINE ccomm_status_t store(ccomm_ref_t ref, uint64_t bytes)
{
    if (!ref.address)
        return CCOMM_ERR_INVALID;
    for (uint64_t i = 0; i < bytes; i++)
        ((char *)ref.address)[i] = STORED_BYTE;
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t make_call(const call_args_t *args)
{
    const handles_t *with = &args->handles;
    ccomm_team_t me = ccomm_team_thread();
    ccomm_channel_t channel = with->channel;
    const void *own = (const void *)((uintptr_t)with->mine.address + args->offset);
    ccomm_status_t status = CCOMM_OK;
    switch (args->call) {
    case CALL_SIGNAL:
        return ccomm_signal(me, channel);
    case CALL_PUT_SIGNAL:
        return ccomm_put_signal(me, channel, with->theirs, with->mine, 0);
    case CALL_PUT_VALUE:
        return ccomm_put_value(me, channel, with->theirs, STORED_BYTE);
    case CALL_WAIT:
        return ccomm_wait(me, channel);
    case CALL_WAIT_UNTIL:
        return ccomm_wait_until(me, channel, (const uint64_t *)own, CCOMM_CMP_EQ, STORED_BYTE);
    case CALL_POLL:
        return ccomm_poll(me, channel);
    case CALL_POLL_UNTIL_DONE:
        while (!ccomm_poll_done(me, channel, &status))
            continue;
        return status;
    case CALL_FLUSH:
        return ccomm_flush(me, channel);
    case CALL_SIGNAL_ON_SECOND:
        return ccomm_signal(me, ccomm_channel_at(channel, 1));
    case CALL_SEND_PACKETS:
        return ccomm_packets_send(me, with->packets, own, args->bytes);
    case CALL_RECEIVE_PACKETS:
        return ccomm_packets_receive(me, with->packets, with->mine.address, args->bytes);
    case CALL_SEND_IN_PIPE:
        return ccomm_pipe_send(me, with->pipe, own, args->bytes);
    case CALL_RECEIVE_FROM_PIPE:
        return ccomm_pipe_receive(me, with->pipe, with->mine.address, args->bytes);
    case CALL_SYNC_BLOCKS:
        return ccomm_blocks_sync(me, with->blocks);
    case CALL_SYNC_PEERS:
        return ccomm_peers_sync(me, with->peers, 0);
    case CALL_SIGNAL_PEER:
        return ccomm_signal(me, ccomm_peer_channel(with->peers, args->peer, 0));
    case CALL_PUT:
        status = ccomm_put(me, channel, with->theirs, with->mine, args->bytes);
        return status == CCOMM_OK ? ccomm_flush(me, channel) : status;
    case CALL_STORE_IN_PEER:
        return store(ccomm_peer_ref(with->peers, args->peer, args->offset), args->bytes);
    case CALL_STORE_IN_MIRROR:
        return store(ccomm_peer_mirror(with->peers, args->peer, own), args->bytes);
    case CALL_STORE_IN_MOVED_REF:
        return store(ccomm_ref_at(ccomm_peer_ref(with->peers, args->peer, 0), args->offset),
                     args->bytes);
    case CALL_PUT_TO_MIRROR:
        break;
    }
    channel = ccomm_peer_channel(with->peers, args->peer, 0);
    status = ccomm_put(me, channel, ccomm_peer_mirror(with->peers, args->peer, own),
                       ccomm_own_ref(with->peers, own), args->bytes);
    return status == CCOMM_OK ? ccomm_flush(me, channel) : status;
}

CCOMM_INLINE void check_call(kernel_self_t self, const call_args_t *args)
{
    KERNEL_CHECK(self, make_call(args), args->status, args->call);
}

#endif
