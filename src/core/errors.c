/*
 * A kernel that fails leaves only numbers, in the communicator's fault record. The first part of
 * this file turns those into a sentence with a remedy. The second keeps the first error, and
 * reports it to the user.
 */
#include "core/errors.h"

#include <ccomm/device.h>

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/handle.h"
#include "base/sized.h"
#include "device/device.h"

/*
 * Words of this value lie around the sink's middle, so that a store there can be detected. Read as
 * floats, they are NaNs.
 */
#define CANARY UINT64_C(0xfffdfffefffbffff)
enum {
    CANARY_WORDS = 32
};

typedef struct phrase {
    char text[320];
} phrase_t;

#define PHRASE(phrase, ...) ((void)snprintf((phrase).text, sizeof(phrase).text, __VA_ARGS__))

static const char *name_of_call(uint64_t call)
{
    static const char *const names[] = {
        [CCOMM_CALL_BARRIER] = "a barrier",
        [CCOMM_CALL_ALL_REDUCE] = "an all-reduce",
        [CCOMM_CALL_REDUCE_SCATTER] = "a reduce-scatter",
        [CCOMM_CALL_REDUCE] = "a reduce",
        [CCOMM_CALL_ALL_GATHER] = "an all-gather",
        [CCOMM_CALL_ALL_TO_ALL] = "an all-to-all",
        [CCOMM_CALL_BROADCAST] = "a broadcast",
        [CCOMM_CALL_GATHER] = "a gather",
        [CCOMM_CALL_SCATTER] = "a scatter",
        [CCOMM_CALL_ALL_TO_ALL_V] = "an all-to-all-v",
        [CCOMM_CALL_RECEIVE] = "a receive",
        [CCOMM_CALL_SEND] = "a send",
    };
    return call < sizeof names / sizeof *names ? names[call] : NULL;
}

/*
 * Gives the name of the collective call that was waiting, or null if the kernel named none. A
 * kernel that both sends and receives names only one, which may not be the half that failed.
 */
static const char *call_name(const ccomm_impl_fault_t *fault)
{
    uint64_t call = fault->call >> CCOMM_IMPL_CALL_SHIFT;
    bool is_sending = fault->cause == CCOMM_IMPL_AWAIT_TILE_CREDIT ||
                      fault->cause == CCOMM_IMPL_AWAIT_ROOM ||
                      fault->cause == CCOMM_IMPL_AWAIT_FLUSH;
    return call == (is_sending ? CCOMM_CALL_RECEIVE : CCOMM_CALL_SEND) ? NULL : name_of_call(call);
}

static uint64_t call_bytes(const ccomm_impl_fault_t *fault)
{
    return fault->call & ((UINT64_C(1) << CCOMM_IMPL_CALL_SHIFT) - 1);
}

static phrase_t peer_in_call(const ccomm_impl_fault_t *fault, int peer)
{
    phrase_t phrase;
    if (fault->call >> CCOMM_IMPL_CALL_SHIFT == CCOMM_CALL_BARRIER)
        PHRASE(phrase, "rank %d in %s", peer, call_name(fault));
    else
        PHRASE(phrase, "rank %d in %s of %" PRIu64 " bytes", peer, call_name(fault),
               call_bytes(fault));
    return phrase;
}

static bool has_ties(const ccomm_impl_fault_t *fault, uint32_t detail)
{
    return fault->cause == CCOMM_IMPL_AWAIT_LEAST_ADDER && detail > CCOMM_IMPL_ADDED_NOTHING;
}

static phrase_t least_adders(const ccomm_impl_fault_t *fault, uint32_t detail, int first)
{
    char ranks[200];
    int length = snprintf(ranks, sizeof ranks, "%d", first);
    for (int i = 1; i <= CCOMM_IMPL_TIED_RANKS && length < (int)sizeof ranks; i++)
        if (detail >> i & 1)
            length += snprintf(ranks + length, sizeof ranks - (size_t)length, "%s%d",
                               detail >> i == 1 ? " and " : ", ", first + i);
    phrase_t phrase;
    PHRASE(phrase, "a counter to reach %" PRIu64 ", to which rank%s %s%s had added %s",
           fault->expected, has_ties(fault, detail) ? "s" : "", ranks,
           detail & CCOMM_IMPL_MORE_ARE_TIED ? " and later ones" : "",
           detail & CCOMM_IMPL_ADDED_NOTHING ? "nothing" : "least");
    return phrase;
}

static phrase_t awaited(const ccomm_impl_fault_t *fault, uint32_t detail, cc_identity_t identity)
{
    phrase_t phrase;
    int peer = identity.peer;
    const char *or_later = detail == CCOMM_IMPL_MOST_DETAIL ? " or a later one" : "";
    /* Over a port, a signal announces each part of a pipe's message. */
    bool for_part = identity.type == CC_TYPE_PIPE && fault->cause == CCOMM_IMPL_AWAIT_SIGNAL;
    switch (for_part ? CCOMM_IMPL_AWAIT_TILE : fault->cause) {
    case CCOMM_IMPL_AWAIT_VALUE:
        PHRASE(phrase, "a word to meet the value %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_FLAG:
        PHRASE(phrase, "word %" PRIu32 "%s to meet the value %" PRIu64 " from rank %d", detail,
               or_later, fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_ANY_VALUE:
        PHRASE(phrase,
               "any of its words to meet the value %" PRIu64 ", among them word %" PRIu32
               "%s from rank %d",
               fault->expected, detail, or_later, peer);
        break;
    case CCOMM_IMPL_AWAIT_COUNTER:
        PHRASE(phrase, "rank %d to bring a counter to %" PRIu64, peer, fault->expected);
        break;
    case CCOMM_IMPL_AWAIT_ALL_ADDERS:
        PHRASE(phrase, "the ranks to bring a counter to %" PRIu64, fault->expected);
        break;
    case CCOMM_IMPL_AWAIT_LEAST_ADDER:
        phrase = least_adders(fault, detail, peer);
        break;
    case CCOMM_IMPL_AWAIT_PACKET:
        PHRASE(phrase, "packet round %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_CREDIT:
        PHRASE(phrase, "credit for packet round %" PRIu64 " from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_TILE:
        PHRASE(phrase, "a message from rank %d", peer);
        break;
    case CCOMM_IMPL_AWAIT_MESSAGE:
        PHRASE(phrase, "a message of %" PRIu64 " bytes from rank %d", fault->expected, peer);
        break;
    case CCOMM_IMPL_AWAIT_TILE_CREDIT:
        PHRASE(phrase, "room to send to rank %d", peer);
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
    const cc_device_info_t *device = cc_device_info(comm->context->device);
    if (device->proxy_pid != 0)
        return "Check that the proxy process is not stopped, and that every context of this "
               "process has one; under MPS, leave an SM free";
    if (device->kind == CCOMM_DEVICE_HIP)
        return "Calls such as hipFree() do that while a kernel waits on a port: set "
               "CCOMM_PROXY=process";
    return "While a kernel waits on a port, cudaFree(), a kernel's first launch, a copy to "
           "pageable memory, a full launch queue or a full GPU can do that: set "
           "CCOMM_PROXY=process";
}

static const char *remedy_for_timeout(const ccomm_impl_fault_t *fault, bool awaits_itself)
{
    if (call_name(fault))
        return "check that the peer makes the matching call and has not failed, or raise "
               "CCOMM_TIMEOUT";
    switch (fault->cause) {
    case CCOMM_IMPL_AWAIT_BLOCKS:
        return "launch as many blocks as the barrier counts, and no more than fit the GPU at once";
    case CCOMM_IMPL_AWAIT_PACKET:
        return "check that the peer sends as many rounds and bytes, or raise CCOMM_TIMEOUT";
    case CCOMM_IMPL_AWAIT_ALL_ADDERS:
        return "check that every rank's kernel runs and has not failed, or raise CCOMM_TIMEOUT; "
               "counters with `use_slots` tell which ranks have added least";
    case CCOMM_IMPL_AWAIT_LEAST_ADDER:
        return "that shows who is missing only if all peers are to add equally. Check that the "
               "kernel of "
               "every rank that should add runs and has not failed, this one's too, or raise "
               "CCOMM_TIMEOUT";
    case CCOMM_IMPL_AWAIT_FLAG:
        return awaits_itself
                   ? "that word is this rank's own: write it, or leave it out with `skipped`"
                   : "check that the peer's kernel runs and has not failed, or raise "
                     "CCOMM_TIMEOUT; "
                     "`skipped` leaves out a word that is not to come";
    case CCOMM_IMPL_AWAIT_ANY_VALUE:
        return "check that the kernels which write them run and have not failed, or raise "
               "CCOMM_TIMEOUT; "
               "`skipped` leaves out a word that is not to come, such as this rank's own";
    case CCOMM_IMPL_AWAIT_BULK:
        return "check that its arrival was initialised, and has one team at a time";
    case CCOMM_IMPL_AWAIT_TILE_CREDIT:
        return "check that the peer receives, and use ccomm_pipe_send_receive() if both ends send "
               "more than the capacity, or raise CCOMM_TIMEOUT";
    case CCOMM_IMPL_AWAIT_ROOM:
    case CCOMM_IMPL_AWAIT_FLUSH:
        return "check that the peer still runs and that every batch ends, or raise CCOMM_TIMEOUT";
    default:
        return awaits_itself
                   ? "the peer is this rank itself: check that the wait names the right rank, and "
                     "that the team which sends runs and has not failed, or raise CCOMM_TIMEOUT"
                   : "check that the peer's kernel runs and has not failed, or raise CCOMM_TIMEOUT";
    }
}

/*
 * Gives how long the driver stalled the proxy during a wait that timed out, or 0 if no stall can
 * have caused the timeout.
 */
static uint64_t stall_behind(const cc_comm_t *comm, const ccomm_impl_fault_t *fault,
                             cc_identity_t identity)
{
    if (fault->status != CCOMM_ERR_TIMEOUT || !cc_link_has(identity.link, CC_LINK_CALLS_DRIVER))
        return 0;
    /* The wait began at most one timeout before the channel was last seen to be healthy. */
    uint64_t healthy_at = cc_states_healthy_at(comm, identity);
    uint64_t margin = fault->timeout_ns / 4 * 3;
    uint64_t stall = cc_longest_stall(healthy_at > margin ? healthy_at - margin : 0);
    return stall >= fault->timeout_ns / 4 ? stall : 0;
}

/* A wait for the proxy has seen how far the port had come, which may have changed since. */
static bool timed_out_behind_handler(const cc_comm_t *comm, const ccomm_impl_fault_t *fault,
                                     cc_identity_t identity)
{
    bool on_proxy = fault->cause == CCOMM_IMPL_AWAIT_ROOM || fault->cause == CCOMM_IMPL_AWAIT_FLUSH;
    return fault->status == CCOMM_ERR_TIMEOUT &&
           cc_states_awaited_handler(comm, identity, on_proxy ? &fault->seen : NULL);
}

static void describe_wait(const cc_comm_t *comm, const ccomm_impl_fault_t *fault, uint32_t detail,
                          cc_identity_t identity)
{
    phrase_t length = {""};
    if (fault->status == CCOMM_ERR_TIMEOUT)
        PHRASE(length, " %s", cc_duration_text(fault->timeout_ns).text);
    phrase_t what =
        call_name(fault) ? peer_in_call(fault, identity.peer) : awaited(fault, detail, identity);
    cc_describe("rank %d waited%s for %s on %s", comm->rank, length.text, what.text,
                cc_identity_text(identity).text);
    /* A pipe counts tiles and parts, which would mean nothing to its user. */
    if (!call_name(fault) && identity.type != CC_TYPE_PIPE)
        cc_describe("%s, saw %" PRIu64, ccomm_last_error(), fault->seen);

    const char *loss = cc_states_loss(comm, identity);
    uint64_t stall = stall_behind(comm, fault, identity);
    if (stall != 0)
        cc_describe("%s: a proxy of this process was stalled in the GPU driver for %s. "
                    "%s; or keep the port's data and signals in host memory",
                    ccomm_last_error(), cc_duration_text(stall).text, remedy_for_stall(comm));
    else if (timed_out_behind_handler(comm, fault, identity))
        cc_describe("%s: the port's handler had not finished a request. It must not wait for the "
                    "kernel, as freeing GPU memory does, nor for a ticket of its own port; if it "
                    "is only slow, raise CCOMM_TIMEOUT",
                    ccomm_last_error());
    else if (fault->status == CCOMM_ERR_TIMEOUT)
        cc_describe("%s: %s", ccomm_last_error(),
                    remedy_for_timeout(fault, identity.peer == comm->rank));
    else if (fault->status != CCOMM_ERR_PEER_LOST)
        cc_describe("%s, and was stopped", ccomm_last_error());
    else if (loss)
        cc_describe("%s: %s", ccomm_last_error(), loss);
    else
        cc_describe("%s: rank %d closed its end", ccomm_last_error(), identity.peer);
}

static phrase_t misuse(const ccomm_impl_fault_t *fault, int peer)
{
    const char *closed = fault->seen == 0 ? ", since it gave none or the mesh is closed" : "";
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
    case CCOMM_IMPL_MISALIGNED_32:
        PHRASE(phrase, "the word is misaligned: its address must be a multiple of 4");
        break;
    case CCOMM_IMPL_WORD_BYTES:
        PHRASE(phrase, "word_bytes is %" PRIu64 ": give 4 or 8", fault->expected);
        break;
    case CCOMM_IMPL_WRONG_KIND:
        PHRASE(phrase, "the function is for the other kind of channel: a ccomm_mem_ function needs "
                       "a memory channel, and a ccomm_port_ one a port");
        break;
    case CCOMM_IMPL_NEEDS_PORT:
        PHRASE(phrase, "only a port takes requests for a handler: open it with CCOMM_CHANNEL_PORT");
        break;
    case CCOMM_IMPL_CHANNEL_INDEX:
        PHRASE(phrase, "index %" PRIu64 " is out of range: the handle reaches %" PRIu64 " channels",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_MAILBOX_INDEX:
        PHRASE(phrase, "index %" PRIu64 " is out of range: a mailbox has %" PRIu64 " words",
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
    case CCOMM_IMPL_STALE_CURSOR:
        PHRASE(phrase, "another call sent or received while a cursor did the same, so their data "
                       "may be wrong: close the cursor first, and open a new one afterwards");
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
    case CCOMM_IMPL_MESH_CHANNEL_INDEX:
        PHRASE(phrase,
               "index %" PRIu64 " is out of range: the mesh has %" PRIu64 " channels to each rank",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_COUNTER_INDEX:
        PHRASE(phrase, "there is no counter %" PRIu64 ": the array has %" PRIu64 "%s",
               fault->expected, fault->seen, fault->seen == 0 ? ", since it is closed" : "");
        break;
    case CCOMM_IMPL_POINTER_BYTES:
        PHRASE(phrase,
               "a pointer's %" PRIu64 " bytes are out of range: rank %d's region has %" PRIu64
               " from its offset to the end",
               fault->expected, peer, fault->seen);
        break;
    case CCOMM_IMPL_REDUCTION:
        PHRASE(phrase,
               "reduction %" PRIu64
               " is not a ccomm_reduction_t: give CCOMM_SUM_FLOAT32 or its like",
               fault->expected);
        break;
    case CCOMM_IMPL_OVERLAPPING_ROWS:
        PHRASE(phrase,
               "rows of %" PRIu64 " bytes overlap at a remote pitch of %" PRIu64
               ": give the pitch in bytes",
               fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_PARTIAL_ELEMENT:
        PHRASE(phrase,
               "an element is cut: both addresses and the length must be multiples of %" PRIu64,
               fault->expected);
        break;
    case CCOMM_IMPL_FAILED_TEAM:
        PHRASE(phrase,
               "a team came with a failure (%s) that none of this communicator's calls gave it",
               ccomm_status_name((ccomm_status_t)fault->seen));
        break;
    case CCOMM_IMPL_EXCESS_ARRIVAL:
        if (fault->expected == 0)
            PHRASE(phrase, "`teams` is 0: give the number of teams that arrive");
        else
            PHRASE(phrase,
                   "`teams` is %" PRIu64 ", but the word had already counted %" PRIu64
                   " arrivals: start it as 0, and give the number of teams that arrive",
                   fault->expected, fault->seen);
        break;
    case CCOMM_IMPL_REGION_OFFSET:
        PHRASE(phrase,
               "offset %" PRId64 " is out of range: rank %d's region has %" PRIu64 " bytes%s",
               (int64_t)fault->expected, peer, fault->seen, closed);
        break;
    case CCOMM_IMPL_OUTSIDE_REGION:
        PHRASE(phrase,
               "the pointer is out of range: it lies at offset %" PRId64
               " from this rank's region, which has %" PRIu64 " bytes%s",
               (int64_t)fault->expected, fault->seen, closed);
        break;
    case CCOMM_IMPL_CLOSED:
        PHRASE(phrase, "it has been closed: give the kernel the handle of an open one");
        break;
    case CCOMM_IMPL_NEWER_HEADERS:
        PHRASE(phrase,
               "the kernel's headers have layout version %" PRIu64
               ", and libccomm %s has %d: compile the kernel with this library's headers",
               fault->expected, ccomm_version(), CCOMM_LAYOUT_VERSION);
        break;
    case CCOMM_IMPL_OTHER_PLAN:
        PHRASE(phrase,
               "the kernel's headers have plans of version %" PRIu64
               ", and libccomm %s makes another: compile the kernel with this library's headers",
               fault->expected, ccomm_version());
        break;
    case CCOMM_IMPL_COMPARISON:
        PHRASE(phrase, "comparison %" PRIu64 " is not a ccomm_compare_t", fault->expected);
        break;
    default:
        PHRASE(phrase, "the record of the cause was overwritten");
    }
    return phrase;
}

/*
 * Describes a call that is encoded as for ccomm_refuse_call(), with whatever sets it apart from the
 * call `other`.
 */
static phrase_t collective_call(uint32_t call, uint64_t bytes, uint32_t other, uint64_t other_bytes)
{
    static const char *const types[16] = {"uint8",  "int8",  "uint32",   "int32",
                                          "uint64", "int64", "fp8 e4m3", "fp8 e5m2",
                                          "fp16",   "bf16",  "fp32",     "fp64"};
    static const char *const ops[8] = {"sum", "product", "min",
                                       "max", "average", "pre-multiplied sum"};
    static const char *const algorithms[8] = {"auto",      "packets",   "dense-packets", "direct",
                                              "two-phase", "zero-copy", "hierarchical"};
    uint32_t kind = (call >> CCOMM_CALL_COLLECTIVE_SHIFT & 15) + 1;
    const char *type = types[call >> CCOMM_CALL_TYPE_SHIFT & 15];
    const char *op = ops[call >> CCOMM_CALL_OP_SHIFT & 7];
    const char *algorithm = algorithms[call >> CCOMM_CALL_ALGORITHM_SHIFT & 7];
    uint32_t differences = bytes == other_bytes ? call ^ other : 0;
    char size[48] = "";
    char reduction[48] = "";
    char detail[48] = "";
    if (kind != CCOMM_CALL_BARRIER)
        snprintf(size, sizeof size, " of %" PRIu64 " bytes", bytes);
    if (kind >= CCOMM_CALL_ALL_REDUCE && kind <= CCOMM_CALL_REDUCE && type && op)
        snprintf(reduction, sizeof reduction, " (%s, %s)", type, op);
    else if (differences >> CCOMM_CALL_TYPE_SHIFT & 15 && type)
        snprintf(reduction, sizeof reduction, " (%s)", type);
    if (differences != 0 && (differences & ~(7u << CCOMM_CALL_ALGORITHM_SHIFT)) == 0 && algorithm)
        snprintf(detail, sizeof detail, " by the %s algorithm", algorithm);
    else if (kind == CCOMM_CALL_REDUCE ||
             (kind >= CCOMM_CALL_BROADCAST && kind <= CCOMM_CALL_SCATTER))
        snprintf(detail, sizeof detail, " with root %u", (uint16_t)call);
    else if (kind == CCOMM_CALL_ALL_REDUCE && (uint16_t)call != 0)
        snprintf(detail, sizeof detail, " with a norm of rows of %u bytes", 16u * (uint16_t)call);
    else if (kind == CCOMM_CALL_ALL_TO_ALL_V && differences != 0 && differences <= UINT16_MAX)
        snprintf(detail, sizeof detail, " in rows of its own size");
    phrase_t phrase;
    PHRASE(phrase, "%s%s%s%s%s", name_of_call(kind) ? name_of_call(kind) : "a call", size,
           reduction, detail, call >> CCOMM_CALL_PLANNED_SHIFT & 1 ? " from a plan" : "");
    return phrase;
}

/* Describes the failures that a protocol of collective calls detects and reports by itself. */
static void describe_protocol_failure(const cc_comm_t *comm, const ccomm_impl_fault_t *fault,
                                      int peer)
{
    uint32_t own = (uint32_t)fault->expected;
    uint32_t theirs = (uint32_t)(fault->expected >> 32);
    if (fault->cause == CCOMM_IMPL_OTHER_CALL)
        cc_describe("rank %d called %s, but rank %d called %s: make the same calls in the same "
                    "order on all ranks",
                    comm->rank, collective_call(own, call_bytes(fault), theirs, fault->seen).text,
                    peer, collective_call(theirs, fault->seen, own, call_bytes(fault)).text);
    else if (fault->cause == CCOMM_IMPL_OTHER_LENGTH)
        cc_describe("rank %d receives %" PRIu64 " bytes, but rank %d sent %" PRIu64
                    ": give a send and its receive the same length",
                    comm->rank, fault->expected, peer, fault->seen);
    else if (fault->cause == CCOMM_IMPL_SKIPPED_CALL)
        cc_describe("ranks %d and %d are out of step, because a call was refused on one of "
                    "them that the other makes: see the error that it got",
                    comm->rank, peer);
    else if (fault->cause == CCOMM_IMPL_FAILED_PEER)
        cc_describe("rank %d needs rank %d, whose own call has failed (%s): see the error there",
                    comm->rank, peer, ccomm_status_name((ccomm_status_t)fault->seen));
    else
        cc_describe("rank %d's call was queued behind one that failed on another communicator, so "
                    "it sent nothing: see that communicator's error",
                    comm->rank);
}

char *cc_comm_sink(const cc_comm_t *comm)
{
    return comm->sink.address + CCOMM_SINK_BYTES;
}

ccomm_status_t cc_comm_open_sink(cc_comm_t *comm)
{
    if (comm->sink.address)
        return CCOMM_OK;
    ccomm_status_t status = cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_HOST], 2 * CCOMM_SINK_BYTES,
                                           NULL, CCOMM_NEVER, &comm->sink);
    if (status != CCOMM_OK)
        return status;
    uint64_t *canary = (uint64_t *)(void *)(comm->sink.host + CCOMM_SINK_BYTES) - CANARY_WORDS / 2;
    for (int i = 0; i < CANARY_WORDS; i++)
        canary[i] = CANARY;
    ((ccomm_impl_fault_t *)(void *)comm->fault_record.host)->sink = cc_comm_sink(comm);
    pthread_mutex_lock(&comm->lock);
    comm->canary = canary;
    pthread_mutex_unlock(&comm->lock);
    return CCOMM_OK;
}

static bool sink_was_written(const cc_comm_t *comm)
{
    bool written = false;
    for (int i = 0; comm->canary && i < CANARY_WORDS; i++)
        written |= __atomic_load_n(&comm->canary[i], __ATOMIC_RELAXED) != CANARY;
    return written;
}

/*
 * A look-up outside a region leaves a fault. A store in the sink without a fault must therefore
 * have come through a ref to the very end of a region.
 */
static ccomm_error_t describe_store_in_sink(const cc_comm_t *comm)
{
    cc_describe("rank %d stored through a mesh's ref to the very end of a region, which is out of "
                "range: check the offset, or the pointer that was mirrored",
                comm->rank);
    return (ccomm_error_t){.status = CCOMM_ERR_RANGE, .peer = -1, .channel = -1};
}

static ccomm_error_t describe_fault(const cc_comm_t *comm, ccomm_impl_fault_t record)
{
    uint32_t detail = (uint32_t)record.cause >> CCOMM_IMPL_DETAIL_SHIFT;
    record.cause &= (1u << CCOMM_IMPL_DETAIL_SHIFT) - 1;
    const ccomm_impl_fault_t *fault = &record;
    cc_identity_t identity;
    memcpy(&identity, &fault->identity, sizeof identity);
    bool is_wait = fault->cause < CCOMM_IMPL_REMOTE_RANGE;
    bool is_barrier = identity.type == CC_TYPE_BARRIER;
    if (is_wait)
        describe_wait(comm, fault, detail, identity);
    else if (fault->cause >= CCOMM_IMPL_OTHER_CALL && fault->cause <= CCOMM_IMPL_AFTER_FAILURE)
        describe_protocol_failure(comm, fault, identity.peer);
    else if (fault->cause >= CCOMM_IMPL_RANK_INDEX && fault->cause < CCOMM_IMPL_PIPE_LENGTH)
        cc_describe("rank %d's look-up in a mesh was refused: %s", comm->rank,
                    misuse(fault, identity.peer).text);
    else if (is_barrier)
        cc_describe("rank %d's call on %s was refused: %s", comm->rank,
                    cc_identity_text(identity).text, misuse(fault, identity.peer).text);
    else
        cc_describe("rank %d's call on %s to rank %d was refused: %s", comm->rank,
                    cc_identity_text(identity).text, identity.peer,
                    misuse(fault, identity.peer).text);
    bool in_call = is_wait && call_name(fault);
    bool has_no_peer = is_barrier || fault->cause == CCOMM_IMPL_AFTER_FAILURE ||
                       fault->cause == CCOMM_IMPL_AWAIT_ALL_ADDERS || has_ties(fault, detail);
    return (ccomm_error_t){
        .status = (ccomm_status_t)fault->status,
        .peer = has_no_peer ? -1 : identity.peer,
        .channel = (int)identity.number,
        .expected =
            in_call || fault->cause == CCOMM_IMPL_OTHER_CALL ? call_bytes(fault) : fault->expected,
        .seen = in_call ? 0 : fault->seen,
    };
}

void cc_comm_collect_fault(cc_comm_t *comm)
{
    if (comm->failure.status != CCOMM_OK || !comm->fault)
        return;
    /* The sink is read first, because a look-up records its fault before any store can follow. */
    bool has_stray_store = sink_was_written(comm);
    bool has_fault = __atomic_load_n(&comm->fault->status, __ATOMIC_ACQUIRE) != CCOMM_OK;
    if (!has_fault && !has_stray_store)
        return;

    char callers_text[CC_MESSAGE_BYTES];
    snprintf(callers_text, sizeof callers_text, "%s", ccomm_last_error());
    comm->error = has_fault ? describe_fault(comm, *comm->fault) : describe_store_in_sink(comm);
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

void cc_comm_fail_port(cc_channel_states_t *states, uint32_t index, ccomm_status_t status)
{
    cc_comm_t *comm = states->comm;
    cc_identity_t identity = states->identity;
    identity.number += index;
    /*
     * A peer may rightly leave while credit is still on its way to it. So the loss of a peer
     * becomes an error only once a wait fails because of it.
     */
    if (status != CCOMM_ERR_PEER_LOST) {
        cc_describe("rank %d's transfer with rank %d on %s failed: %s", comm->rank, identity.peer,
                    cc_identity_text(identity).text, ccomm_last_error());
        cc_comm_record(comm, (ccomm_error_t){.status = status,
                                             .peer = identity.peer,
                                             .channel = (int)identity.number});
    }
    cc_states_stop_port(states, index, status);
}

void cc_comm_lose_peer(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason)
{
    pthread_mutex_lock(&comm->lock);
    comm->peer_has_aborted |= how == CC_PEER_ABORTED;
    pthread_mutex_unlock(&comm->lock);
    if (how != CC_PEER_CLOSED) {
        cc_describe("%s", reason);
        cc_comm_record(comm,
                       (ccomm_error_t){.status = CCOMM_ERR_PEER_LOST, .peer = peer, .channel = -1});
    }
    cc_states_note_departure(comm, peer, how, reason);
}

void cc_comm_drop_peer(cc_comm_t *comm, int peer, ccomm_status_t status)
{
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, status);
    cc_comm_record(comm, (ccomm_error_t){.status = status, .peer = peer, .channel = -1});
    cc_bootstrap_drop(comm->bootstrap, peer, failure.message);
    cc_comm_lose_peer(comm, peer, CC_PEER_ABORTED, failure.message);
    cc_failure_raise(&failure);
}

bool cc_comm_expects_delivery(cc_channel_states_t *states)
{
    cc_comm_t *comm = states->comm;
    pthread_mutex_lock(&comm->lock);
    cc_comm_collect_fault(comm);
    bool only_stopped = comm->error.status == CCOMM_ERR_ABORTED && comm->error.channel >= 0;
    bool healthy = (comm->failure.status == CCOMM_OK || only_stopped) && !states->peer_closed &&
                   !cc_states_loss(comm, states->identity);
    pthread_mutex_unlock(&comm->lock);
    return healthy;
}

/* How many communicators of this process the program has known to be finished. */
static atomic_uint_least64_t acknowledgements;

/*
 * Notes that the program knows the communicator to be finished. It needs the communicator's lock.
 */
static void acknowledge(cc_comm_t *comm)
{
    if (!comm->is_acknowledged)
        acknowledgements++;
    comm->is_acknowledged = true;
}

void cc_comm_stop(cc_comm_t *comm, bool ports)
{
    pthread_mutex_lock(&comm->lock);
    comm->stopped = true;
    acknowledge(comm);
    cc_states_stop_all(comm, ports);
    pthread_mutex_unlock(&comm->lock);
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
    if (comm->failure.status != CCOMM_OK)
        acknowledge(comm);
    pthread_mutex_unlock(&comm->lock);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_comm_kernel_error(ccomm_comm_t *handle)
{
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&comm->lock);
    bool has_fault = comm->fault && __atomic_load_n(&comm->fault->status, __ATOMIC_ACQUIRE) != 0;
    ccomm_status_t status = has_fault ? describe_fault(comm, *comm->fault).status : CCOMM_OK;
    pthread_mutex_unlock(&comm->lock);
    cc_handle_unuse(handle);
    return status;
}

/*
 * Whether the only error is that a peer has left without an abort. A protocol that names its calls
 * may send to a peer that has already finished, and judges for itself whether that matters.
 */
static bool is_only_departure(const cc_comm_t *comm)
{
    const ccomm_impl_fault_t *fault = comm->fault;
    if (comm->failure.status != CCOMM_ERR_PEER_LOST || comm->peer_has_aborted)
        return false;
    if (!fault || __atomic_load_n(&fault->status, __ATOMIC_ACQUIRE) == CCOMM_OK)
        return true;
    return fault->status == CCOMM_ERR_PEER_LOST && fault->call != 0 &&
           (fault->cause == CCOMM_IMPL_AWAIT_FLUSH || fault->cause == CCOMM_IMPL_AWAIT_ROOM);
}

ccomm_status_t ccomm_comm_health(ccomm_comm_t *handle, ccomm_health_t *health)
{
    if (!health)
        return cc_fail(CCOMM_ERR_INVALID, "ccomm_comm_health: `health` is null");
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    pthread_mutex_lock(&comm->lock);
    cc_comm_collect_fault(comm);
    ccomm_health_t full = {sizeof full,           comm->failure.status,    comm->stopped,
                           comm->is_acknowledged, is_only_departure(comm), acknowledgements};
    pthread_mutex_unlock(&comm->lock);
    cc_handle_unuse(handle);
    return cc_sized_write("ccomm_health_t", &full, sizeof full, health);
}
