/*
 * A batch posts many port requests from one thread, with one reservation in the port's request FIFO
 * and one fence. Lanes of a warp that begin their batches together share that cost too. Include
 * <ccomm/device.h>.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_BATCH_H
#define CCOMM_DEVICE_BATCH_H

#include <ccomm/device/impl/arch.h>

/** Belongs to one thread. Its fields are the library's. */
typedef struct ccomm_port_batch {
    ccomm_channel_t channel;
    uint64_t position;
    uint32_t slot;
    uint32_t lap;
    uint32_t writable;
    uint32_t reserved;
    uint32_t unreserved;
    ccomm_status_t status;
} ccomm_port_batch_t;

/**
 * Reserves room for `count` requests; posting more or fewer is correct but slower. The batch's
 * requests see only the writes that happen before this call, so write every source first.
 *
 * The port's later requests queue behind the reserved room. Until the batch ends, the thread must
 * therefore make no other call on this channel and wait for nothing.
 */
CCOMM_INLINE ccomm_port_batch_t ccomm_port_batch_begin(ccomm_channel_t channel, uint32_t count);

/*
 * Each of these posts one request at once, as the function of the same name in channel.h does.
 * After a failure, none is posted.
 */
CCOMM_INLINE void ccomm_port_batch_put(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                       ccomm_ref_t local, uint64_t bytes);
CCOMM_INLINE void ccomm_port_batch_get(ccomm_port_batch_t *batch, ccomm_ref_t local,
                                       ccomm_ref_t remote, uint64_t bytes);
CCOMM_INLINE void ccomm_port_batch_put_value(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                             uint64_t value);
CCOMM_INLINE void ccomm_port_batch_signal(ccomm_port_batch_t *batch);

/**
 * Posts `count` puts of `bytes` each, whose refs move on by their pitches. They take `count`
 * requests, but are checked once, which makes them faster. If one is out of range, none is posted.
 */
CCOMM_INLINE void ccomm_port_batch_put_strided(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                               uint64_t remote_pitch, ccomm_ref_t local,
                                               uint64_t local_pitch, uint64_t bytes,
                                               uint32_t count);

/** Gives back unused room, and returns the batch's first failure. Every batch must end. */
CCOMM_INLINE ccomm_status_t ccomm_port_batch_end(ccomm_port_batch_t *batch);

#endif
