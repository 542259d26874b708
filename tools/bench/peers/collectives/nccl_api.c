/*
 * Collectives through NCCL's API, which serves both NCCL and ccomm. The library is opened by its
 * path, so the driver builds without NCCL.
 *
 * NCCL reads NCCL_SYM_KERNEL and NCCL_MIN_CTAS once in a process. To try them all in one, the
 * driver uses their equivalents: `algSelection` in a call's config, and `minCTAs` in that of a
 * second communicator. A call's own `minCTAs` would not do, since it cannot add channels.
 */
#include <dlfcn.h>
#include <stdio.h>

#include "nccl/types.h"

#include "nccl/functions.h"
#include "peers/collectives/driver.h"

// clang-format off
#define FUNCTIONS(X) \
    X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) X(ncclCommInitRankConfig) \
    X(ncclMemAlloc) X(ncclCommRegister) X(ncclCommWindowRegister) \
    X(ncclAllReduce) X(ncclAllGather) X(ncclReduceScatter) X(ncclBroadcast) X(ncclAlltoAll) \
    X(ncclAllReduceConfig) X(ncclAllGatherConfig) X(ncclReduceScatterConfig) \
    X(ncclGroupStart) X(ncclGroupEnd) X(ncclSend) X(ncclRecv)
// clang-format on

#define DECLARE(name) __typeof__(name) *(name);
#define LOAD(name) *(void **)&api.name = find_function(library, #name);

static struct {
    FUNCTIONS(DECLARE)
} api;

typedef struct selection {
    const char *kernels;
    peers_collective_t collective;
    bool is_for_windows;
    uint64_t largest;
} selection_t;

/*
 * NCCL's other symmetric kernels need multicast, a NIC, or a GPU later than Hopper. Those that use
 * LL are left out at sizes where the others are many times as fast. Outside windows,
 * NCCL_SYM_NOWIN_ENABLE lets NCCL choose an LL one for short calls, and "^SYMK" forbids that.
 */
static const selection_t selections[] = {
    {NULL, PEERS_COLLECTIVES, false, 0}, /* NCCL's own choice, for every call. */
    {"SYMK_AGxLL_R", PEERS_ALL_REDUCE, true, 1 << 20},
    {"SYMK_RSxLD_AGxST", PEERS_ALL_REDUCE, true, UINT64_MAX},
    {"SYMK_LL", PEERS_ALL_GATHER, true, 4 << 20},
    {"SYMK_ST", PEERS_ALL_GATHER, true, UINT64_MAX},
    {"SYMK_LL", PEERS_REDUCE_SCATTER, true, 4 << 20},
    {"SYMK_LD", PEERS_REDUCE_SCATTER, true, UINT64_MAX},
    {"^SYMK", PEERS_ALL_REDUCE, false, 4 << 20},
    {"^SYMK", PEERS_ALL_GATHER, false, 4 << 20},
    {"^SYMK", PEERS_REDUCE_SCATTER, false, 4 << 20},
};

/* A setting is a selection on a communicator. The second one must use all its blocks. */
static ncclComm_t comms[2];
static int comm_count;
static int blocks;

static const char *explain(ncclResult_t result)
{
    static char text[1024];
    if (result == ncclSuccess)
        return NULL;
    snprintf(text, sizeof text, "%s: %s", api.ncclGetErrorString(result),
             api.ncclGetLastError(NULL));
    return text;
}

static void must(ncclResult_t result, const char *action)
{
    if (result != ncclSuccess)
        peers_fail(action, explain(result));
}

static void *find_function(void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        peers_fail(name, "the library lacks it; give one that has the API of NCCL 2.32");
    return function;
}

static ncclComm_t join(const peers_options_t *options, int fewest_blocks)
{
    ncclUniqueId id = {0};
    if (options->rank == 0)
        must(api.ncclGetUniqueId(&id), "making an id");
    peers_broadcast(&id, sizeof id);
    /* The fields that lie beyond `size` keep their defaults. */
    ncclConfig_t config = {.size = sizeof config,
                           .magic = NCCL_API_MAGIC,
                           .version = NCCL_VERSION_CODE,
                           .blocking = NCCL_CONFIG_UNDEF_INT,
                           .cgaClusterSize = NCCL_CONFIG_UNDEF_INT,
                           .minCTAs = fewest_blocks,
                           .maxCTAs = options->blocks};
    ncclComm_t comm;
    must(api.ncclCommInitRankConfig(&comm, options->ranks, id, options->rank, &config),
         "creating a communicator");
    return comm;
}

int peers_library_open(const peers_options_t *options)
{
    if (!options->library)
        peers_fail("--library", "give the path of libnccl.so.2 or libccomm_nccl.so");
    void *library = dlopen(options->library, RTLD_NOW);
    if (!library)
        peers_fail("--library", dlerror());
    FUNCTIONS(LOAD)
    blocks = options->blocks;
    comms[comm_count++] = join(options, 1);
    if (!options->tunes)
        return 1;
    comms[comm_count++] = join(options, blocks);
    return comm_count * (int)(sizeof selections / sizeof *selections);
}

/* Plain buffers are from ncclMemAlloc() too, since NCCL can register no others at a capture. */
void *peers_library_allocate(peers_buffers_t kind, uint64_t bytes)
{
    void *buffer;
    must(api.ncclMemAlloc(&buffer, bytes), "allocating a buffer");
    for (int i = 0; i < comm_count; i++) {
        void *registration;
        ncclWindow_t window;
        if (kind == PEERS_REGISTERED)
            must(api.ncclCommRegister(comms[i], buffer, bytes, &registration),
                 "registering a buffer");
        else if (kind == PEERS_WINDOWS)
            must(api.ncclCommWindowRegister(comms[i], buffer, bytes, &window,
                                            NCCL_WIN_COLL_SYMMETRIC),
                 "registering a window");
    }
    return buffer;
}

bool peers_library_name_setting(const peers_call_t *call, char name[PEERS_NAME_BYTES])
{
    const selection_t *selection = &selections[call->setting / comm_count];
    if (selection->kernels &&
        (selection->collective != call->collective || call->bytes > selection->largest ||
         selection->is_for_windows != (call->buffers == PEERS_WINDOWS)))
        return false;
    snprintf(name, PEERS_NAME_BYTES, "%s, %s %d blocks",
             selection->kernels ? selection->kernels : "its own choice",
             call->setting % comm_count == 0 ? "up to" : "at least", blocks);
    return true;
}

static ncclResult_t queue_sends(const peers_call_t *call, ncclComm_t comm)
{
    uint64_t bytes = call->bytes / (uint64_t)call->ranks;
    ncclResult_t result = api.ncclGroupStart();
    for (int peer = 0; peer < call->ranks && result == ncclSuccess; peer++) {
        uint64_t offset = bytes * (uint64_t)peer;
        result =
            api.ncclSend((char *)call->input + offset, bytes, ncclUint8, peer, comm, call->stream);
        if (result == ncclSuccess)
            result = api.ncclRecv((char *)call->output + offset, bytes, ncclUint8, peer, comm,
                                  call->stream);
    }
    ncclResult_t ended = api.ncclGroupEnd();
    return result == ncclSuccess ? ended : result;
}

static ncclResult_t queue(const peers_call_t *call, ncclComm_t comm, const char *kernels)
{
    const void *in = call->input;
    void *out = call->output;
    cudaStream_t stream = call->stream;
    ncclDataType_t type = call->is_bf16 ? ncclBfloat16 : ncclFloat32;
    size_t count = call->bytes / (call->is_bf16 ? sizeof(uint16_t) : sizeof(float));
    size_t part = count / (size_t)call->ranks;
    /* A kernel that NCCL cannot use is then an error, and not another kernel under its name. */
    ncclCollConfig_t config = {.size = sizeof config,
                               .magic = NCCL_API_MAGIC,
                               .version = NCCL_VERSION_CODE,
                               .minCTAs = NCCL_CONFIG_UNDEF_INT,
                               .maxCTAs = NCCL_CONFIG_UNDEF_INT,
                               .nvlsCTAs = NCCL_CONFIG_UNDEF_INT,
                               .cgaClusterSize = NCCL_CONFIG_UNDEF_INT,
                               .algSelection = kernels,
                               .forceAlgSelection = 1,
                               .CTAPolicy = NCCL_CONFIG_UNDEF_INT};
    switch (call->collective) {
    case PEERS_ALL_REDUCE:
        if (kernels)
            return api.ncclAllReduceConfig(in, out, count, type, ncclSum, comm, stream, &config);
        return api.ncclAllReduce(in, out, count, type, ncclSum, comm, stream);
    case PEERS_ALL_GATHER:
        if (kernels)
            return api.ncclAllGatherConfig(in, out, part, type, comm, stream, &config);
        return api.ncclAllGather(in, out, part, type, comm, stream);
    case PEERS_REDUCE_SCATTER:
        if (kernels)
            return api.ncclReduceScatterConfig(in, out, part, type, ncclSum, comm, stream, &config);
        return api.ncclReduceScatter(in, out, part, type, ncclSum, comm, stream);
    case PEERS_BROADCAST:
        return api.ncclBroadcast(in, out, count, type, 0, comm, stream);
    case PEERS_ALL_TO_ALL:
        return api.ncclAlltoAll(in, out, part, type, comm, stream);
    default:
        return queue_sends(call, comm);
    }
}

const char *peers_library_queue(const peers_call_t *call)
{
    return explain(queue(call, comms[call->setting % comm_count],
                         selections[call->setting / comm_count].kernels));
}
