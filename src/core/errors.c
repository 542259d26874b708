#include "core/errors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "core/handle.h"
#include "device/stall.h"

typedef struct phrase {
    char text[320];
} phrase_t;

#define PHRASE(phrase, ...) ((void)snprintf((phrase).text, sizeof(phrase).text, __VA_ARGS__))

cc_identity_text_t cc_identity_text(cc_identity_t identity)
{
    static const char *const names[] = {
        [CC_MEDIUM_MEMORY] = "memory channel",  [CC_MEDIUM_PORT] = "port channel",
        [CC_MEDIUM_PACKETS] = "packet channel", [CC_MEDIUM_PIPE] = "pipe stream",
        [CC_MEDIUM_BARRIER] = "block barrier",
    };
    /* A stray store of a kernel's could have put anything here. */
    const char *name = identity.medium <= CC_MEDIUM_BARRIER ? names[identity.medium] : "channel";
    cc_identity_text_t result = {{0}};
    if (identity.link == CCOMM_LINK_AUTO || identity.link >= CC_LINK_COUNT)
        PHRASE(result, "%s %" PRIu32, name, identity.number);
    else
        PHRASE(result, "%s %" PRIu32 " (%s)", name, identity.number, cc_link_names[identity.link]);
    return result;
}

static phrase_t awaited(const ccomm_impl_fault_t *fault, int peer)
{
    phrase_t phrase;
    switch (fault->cause) {
    case CCOMM_IMPL_AWAIT_VALUE:
        PHRASE(phrase, "a word to meet the value %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_PACKET:
        PHRASE(phrase, "packet round %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_CREDIT:
        PHRASE(phrase, "credit for packet round %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_TILE:
        PHRASE(phrase, "the message up to tile %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_TILE_CREDIT:
        PHRASE(phrase, "credit for tile %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_BULK:
        PHRASE(phrase, "a bulk load");
        break;
    case CCOMM_IMPL_AWAIT_BLOCKS:
        PHRASE(phrase, "arrival %" PRIu64 " of its blocks", fault->expected);
        break;
    case CCOMM_IMPL_AWAIT_ROOM:
        PHRASE(phrase, "its full ring to give up request %" PRIu64 " to rank %d", fault->expected,
               peer);
        break;
    case CCOMM_IMPL_AWAIT_FLUSH:
        PHRASE(phrase, "the flush of request %" PRIu64 " to rank %d", fault->expected, peer);
        break;
    default:
        PHRASE(phrase, "signal %" PRIu64 " from rank %d", fault->expected, peer);
    }
    return phrase;
}

static const char *remedy_for_stall(const cc_comm_t *comm)
{
    if (cc_device_info(comm->context->device)->kind == CCOMM_DEVICE_HIP)
        return "call no hipFree() and leave a CU free; set HIP_ENABLE_DEFERRED_LOADING=0";
    return "call no cudaFree() and leave an SM free; set CUDA_MODULE_LOADING=EAGER and "
           "CUDA_DEVICE_MAX_CONNECTIONS=32";
}

static const char *remedy_for_timeout(uint64_t cause)
{
    switch (cause) {
    case CCOMM_IMPL_AWAIT_BLOCKS:
        return "launch as many blocks as the barrier counts, and no more than fit the GPU at once";
    case CCOMM_IMPL_AWAIT_PACKET:
        return "check that the peer sends as many rounds and bytes, or raise CCOMM_TIMEOUT";
    case CCOMM_IMPL_AWAIT_BULK:
        return "check that its arrival was initialised, and has one team at a time";
    case CCOMM_IMPL_AWAIT_TILE_CREDIT:
        return "check that the peer receives, and use ccomm_pipe_send_receive() if both ends send "
               "more "
               "than the capacity, or raise CCOMM_TIMEOUT";
    case CCOMM_IMPL_AWAIT_ROOM:
    case CCOMM_IMPL_AWAIT_FLUSH:
        return "check that the peer still runs and that every batch ends, or raise CCOMM_TIMEOUT";
    default:
        return "check that the peer's kernel runs and has not failed, or raise CCOMM_TIMEOUT";
    }
}

static void describe_wait(const cc_comm_t *comm, const ccomm_impl_fault_t *fault,
                          cc_identity_t identity)
{
    phrase_t length = {""};
    if (fault->status == CCOMM_ERR_TIMEOUT)
        PHRASE(length, " %s", cc_duration_text(fault->timeout_ns).text);
    cc_describe("rank %d waited%s for %s on %s, saw %" PRIu64, comm->rank, length.text,
                awaited(fault, identity.peer).text, cc_identity_text(identity).text, fault->seen);

    const char *loss = cc_watch_loss(comm, identity);
    uint64_t stall = cc_longest_stall(comm->created_at);
    if (fault->status == CCOMM_ERR_TIMEOUT && stall != 0 && stall >= fault->timeout_ns / 4)
        cc_describe(
            "%s: a proxy of this process was stalled in the GPU driver for %s. While a "
            "kernel waits on a port, %s; or keep the port's data and signals in host memory",
            ccomm_last_error(), cc_duration_text(stall).text, remedy_for_stall(comm));
    else if (fault->status == CCOMM_ERR_TIMEOUT)
        cc_describe("%s: %s", ccomm_last_error(), remedy_for_timeout(fault->cause));
    else if (fault->status != CCOMM_ERR_PEER_LOST)
        cc_describe("%s, and was stopped", ccomm_last_error());
    else if (loss)
        cc_describe("%s: %s", ccomm_last_error(), loss);
    else
        cc_describe("%s: rank %d closed its end", ccomm_last_error(), identity.peer);
}

static phrase_t misuse(const ccomm_impl_fault_t *fault, int peer)
{
    phrase_t phrase;
    switch (fault->cause) {
    case CCOMM_IMPL_REMOTE_RANGE:
    case CCOMM_IMPL_LOCAL_RANGE:
        PHRASE(phrase, "%" PRIu64 " bytes are out of range: the %s ref has %" PRIu64 " to its end",
               fault->expected, fault->cause == CCOMM_IMPL_LOCAL_RANGE ? "local" : "remote",
               fault->seen);
        break;
    case CCOMM_IMPL_WRONG_PEER:
        PHRASE(phrase,
               "the remote ref is not from the channel's peer: import it from rank %d on this "
               "communicator, and check the order of the arguments",
               peer);
        break;
    case CCOMM_IMPL_NOT_LOCAL:
        PHRASE(phrase, "the local ref names a peer's or another context's memory: give this "
                       "rank's, and check the order of the arguments");
        break;
    case CCOMM_IMPL_UNREGISTERED:
        PHRASE(phrase, "the local ref is unregistered: a port needs one from ccomm_memory_ref()");
        break;
    case CCOMM_IMPL_UNMAPPED:
        PHRASE(phrase,
               "the remote ref's region is not mapped: use a port channel, or have rank %d "
               "take it from ccomm_memory_alloc()",
               peer);
        break;
    case CCOMM_IMPL_NULL_POINTER:
        PHRASE(phrase, "a pointer is null");
        break;
    case CCOMM_IMPL_MISALIGNED:
        PHRASE(phrase, "the word is misaligned: its address must be a multiple of 8");
        break;
    case CCOMM_IMPL_WRONG_KIND:
        PHRASE(phrase, "the function is for the other kind of channel: call the one for this kind, "
                       "or the one that serves both");
        break;
    case CCOMM_IMPL_CHANNEL_INDEX:
        PHRASE(phrase, "index %" PRIu64 " is out of range: the handle reaches %" PRIu64 " channels",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_RANK_INDEX:
        PHRASE(phrase, "there is no rank %" PRIu64 ": the mesh has %" PRIu64, fault->expected,
               fault->seen);
        break;
    case CCOMM_IMPL_NODE_INDEX:
        PHRASE(phrase, "there is no node %" PRIu64 ": the mesh has %" PRIu64, fault->expected,
               fault->seen);
        break;
    case CCOMM_IMPL_LOCAL_RANK_INDEX:
        PHRASE(phrase, "there is no local rank %" PRIu64 ": that node of the mesh has %" PRIu64,
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_SLICE_INDEX:
        PHRASE(phrase,
               "there is no slice %" PRIu64
               ": the team, the packet buffer or the pipe has %" PRIu64,
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_PACKET_BYTES:
        PHRASE(phrase,
               "a round of %" PRIu64 " bytes is out of range: its slices hold %" PRIu64
               ", so open a larger packet buffer",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_PACKET_INDEX:
        PHRASE(phrase, "packet index %" PRIu64 " is out of range: the round's slice has %" PRIu64,
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_PIPE_LENGTH:
        PHRASE(phrase,
               "it receives %" PRIu64 " bytes, but rank %d sent %" PRIu64
               ": give both ends the same length and number of slices",
               fault->expected, peer, fault->seen);
        break;
    case CCOMM_IMPL_PIPE_BYTES:
        PHRASE(phrase,
               "a message of %" PRIu64 " bytes is out of range: this call takes %" PRIu64
               ", so split it or open a larger pipe",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_PIPE_STEPS:
        PHRASE(phrase,
               "a message of %" PRIu64 " bytes ended without its step at byte %" PRIu64
               ": take every step in order, with a depth of 1, 2, 4 or 8",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_OVER_CAPACITY:
        PHRASE(phrase,
               "a count of %" PRIu64 " is over the capacity of %" PRIu64
               ": send less, or raise the capacity",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_OVERLAP:
        PHRASE(phrase, "another call is still using the channel: order the streams and graphs that "
                       "share it");
        break;
    case CCOMM_IMPL_COMPARISON:
        PHRASE(phrase, "comparison %" PRIu64 " is not a ccomm_compare_t", fault->expected);
        break;
    default:
        PHRASE(phrase, "the record of the cause was overwritten");
    }
    return phrase;
}

void cc_comm_collect_fault(cc_comm_t *comm)
{
    if (comm->failure.status != CCOMM_OK || !comm->fault ||
        __atomic_load_n(&comm->fault->status, __ATOMIC_ACQUIRE) == CCOMM_OK)
        return;
    const ccomm_impl_fault_t *fault = comm->fault;
    cc_identity_t identity;
    memcpy(&identity, &fault->identity, sizeof identity);

    char callers_text[CC_MESSAGE_BYTES];
    snprintf(callers_text, sizeof callers_text, "%s", ccomm_last_error());
    if (fault->cause < CCOMM_IMPL_REMOTE_RANGE)
        describe_wait(comm, fault, identity);
    else
        cc_describe("rank %d's call on %s to rank %d was refused: %s", comm->rank,
                    cc_identity_text(identity).text, identity.peer,
                    misuse(fault, identity.peer).text);
    comm->error = (ccomm_error_t){
        .status = (ccomm_status_t)fault->status,
        .peer = identity.medium == CC_MEDIUM_BARRIER ? -1 : identity.peer,
        .channel = (int)identity.number,
        .expected = fault->expected,
        .seen = fault->seen,
    };
    cc_failure_keep(&comm->failure, comm->error.status);
    cc_describe("%s", callers_text);
}

void cc_comm_record(cc_comm_t *comm, ccomm_error_t error)
{
    pthread_mutex_lock(&comm->lock);
    cc_comm_collect_fault(comm);
    if (comm->failure.status == CCOMM_OK) {
        comm->error = error;
        cc_failure_keep(&comm->failure, error.status);
    }
    pthread_mutex_unlock(&comm->lock);
    if (error.status != CCOMM_ERR_ABORTED)
        cc_log(&comm->context->logger, CCOMM_LOG_ERROR, "%s", ccomm_last_error());
}

ccomm_status_t ccomm_comm_error(ccomm_comm_t *handle, ccomm_error_t *error)
{
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&comm->lock);
    cc_comm_collect_fault(comm);
    ccomm_status_t status =
        error ? cc_sized_write("ccomm_error_t", &comm->error, sizeof comm->error, error) : CCOMM_OK;
    if (status == CCOMM_OK)
        status = cc_failure_raise(&comm->failure);
    pthread_mutex_unlock(&comm->lock);
    cc_handle_unuse(handle);
    return status;
}
