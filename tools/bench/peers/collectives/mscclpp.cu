/*
 * MSCCL++'s all-reduces and all-gathers. Its own NCCL layer chooses grids that do not fit one GPU
 * with 8 ranks, so the driver gives each algorithm its grid.
 */
#include <cstdio>
#include <mscclpp/ext/collectives/algorithm_collection_builder.hpp>

#include "peers/collectives/driver.h"

namespace
{

constexpr uint64_t SCRATCH_BYTES = 128 << 20; /* As in its NCCL layer. */
constexpr uint64_t LARGEST_FOR_SMALL_GRIDS = 1 << 20;
constexpr int FEWEST_BLOCKS = 4;

struct algorithm_t {
    const char *name;
    peers_collective_t collective;
    /* An algorithm that maps its peers' operands counts as one for registered buffers. */
    peers_buffers_t buffers;
    bool uses_packets;
    int fewest_ranks;
    int most_threads;
    uint64_t smallest;
    uint64_t largest;
};

/*
 * Its other algorithms need multicast. These do not check their own limits: packets must fit the
 * scratch, and the zero-copy kernel hangs if a block has no data.
 */
const algorithm_t algorithms[] = {
    {"allreduce_allpair_packet", PEERS_ALL_REDUCE, PEERS_PLAIN, true, 2, 512, 0, 1 << 20},
    {"allreduce_packet", PEERS_ALL_REDUCE, PEERS_PLAIN, true, 2, 1024, 0, 4 << 20},
    {"allreduce_rsag", PEERS_ALL_REDUCE, PEERS_PLAIN, false, 2, 1024, 64 << 10, SCRATCH_BYTES},
    {"allreduce_rsag_pipeline", PEERS_ALL_REDUCE, PEERS_PLAIN, false, 2, 1024, 4 << 20, UINT64_MAX},
    {"allreduce_fullmesh", PEERS_ALL_REDUCE, PEERS_REGISTERED, false, 2, 1024, 64 << 10,
     UINT64_MAX},
    {"allreduce_rsag_zero_copy", PEERS_ALL_REDUCE, PEERS_REGISTERED, false, 4, 1024, 64 << 10,
     UINT64_MAX},
    {"allgather_fullmesh", PEERS_ALL_GATHER, PEERS_PLAIN, false, 2, 1024, 0, UINT64_MAX},
    {"allgather_fullmesh2", PEERS_ALL_GATHER, PEERS_REGISTERED, false, 2, 1024, 0, UINT64_MAX},
};

struct setting_t {
    const algorithm_t *algorithm;
    std::shared_ptr<mscclpp::Algorithm> instance;
    int blocks;
    int threads;
};

std::shared_ptr<mscclpp::Communicator> comm;
std::vector<setting_t> settings;
int most_blocks;

void must(cudaError_t status)
{
    if (status != cudaSuccess)
        peers_fail("CUDA", cudaGetErrorString(status));
}

void join(const peers_options_t *options)
{
    mscclpp::UniqueId id = {};
    if (options->rank == 0)
        id = mscclpp::TcpBootstrap::createUniqueId();
    peers_broadcast(&id, sizeof id);
    auto bootstrap = std::make_shared<mscclpp::TcpBootstrap>(options->rank, options->ranks);
    bootstrap->initialize(id);
    comm = std::make_shared<mscclpp::Communicator>(bootstrap);
}

mscclpp::AlgorithmCollection build_on_new_scratch(int rank)
{
    void *scratch = peers_library_allocate(PEERS_PLAIN, SCRATCH_BYTES);
    auto [flags, flag_bytes] = mscclpp::getFlagBuffer();
    return mscclpp::collective::AlgorithmCollectionBuilder::getInstance()->buildDefaultAlgorithms(
        (uintptr_t)scratch, SCRATCH_BYTES, (uintptr_t)flags.get(), flag_bytes, rank);
}

std::shared_ptr<mscclpp::Algorithm> find(const mscclpp::AlgorithmCollection &collection,
                                         const char *name)
{
    for (const auto &instance : collection.getAllAlgorithms())
        if (instance->name() == std::string("default_") + name)
            return instance;
    peers_fail(name, "MSCCL++ has no such algorithm; the driver is for its version 0.9.0");
}

} // namespace

int peers_library_open(const peers_options_t *options)
try {
    join(options);
    most_blocks = options->blocks;
    /* Packets have their own scratch, where no other algorithm's data can pass for a flag. */
    mscclpp::AlgorithmCollection for_packets = build_on_new_scratch(options->rank);
    mscclpp::AlgorithmCollection for_others = build_on_new_scratch(options->rank);
    for (const algorithm_t &algorithm : algorithms) {
        auto instance = find(algorithm.uses_packets ? for_packets : for_others, algorithm.name);
        /* allreduce_packet needs a block for each peer. */
        for (int blocks = most_blocks; blocks >= FEWEST_BLOCKS && blocks >= options->ranks;
             blocks /= 2)
            for (int threads : {algorithm.most_threads / 2, algorithm.most_threads})
                settings.push_back({&algorithm, instance, blocks, threads});
    }
    return (int)settings.size();
} catch (const std::exception &error) {
    peers_fail("MSCCL++", error.what());
}

void *peers_library_allocate(peers_buffers_t kind, uint64_t bytes)
{
    if (kind == PEERS_WINDOWS)
        return nullptr;
    void *buffer;
    must(cudaMalloc(&buffer, bytes));
    must(cudaMemset(buffer, 0, bytes));
    must(cudaDeviceSynchronize());
    return buffer;
}

bool peers_library_name_setting(const peers_call_t *call, char name[PEERS_NAME_BYTES])
{
    const setting_t &setting = settings[call->setting];
    const algorithm_t &algorithm = *setting.algorithm;
    snprintf(name, PEERS_NAME_BYTES, "%s, %dx%d", algorithm.name, setting.blocks, setting.threads);
    return algorithm.collective == call->collective && algorithm.buffers == call->buffers &&
           call->ranks >= algorithm.fewest_ranks && call->bytes >= algorithm.smallest &&
           call->bytes <= algorithm.largest &&
           (setting.blocks == most_blocks || call->bytes <= LARGEST_FOR_SMALL_GRIDS);
}

const char *peers_library_queue(const peers_call_t *call)
try {
    const setting_t &setting = settings[call->setting];
    bool gathers = call->collective == PEERS_ALL_GATHER;
    /* Otherwise it would exchange the operands' handles again in every call. */
    const bool is_symmetric = true;
    mscclpp::CommResult result = setting.instance->execute(
        comm, call->input, call->output, gathers ? call->bytes / call->ranks : call->bytes,
        call->bytes, call->is_bf16 ? mscclpp::DataType::BFLOAT16 : mscclpp::DataType::FLOAT32,
        gathers ? mscclpp::NOP : mscclpp::SUM, (cudaStream_t)call->stream, nullptr, setting.blocks,
        setting.threads, is_symmetric);
    return result == mscclpp::CommResult::CommSuccess ? nullptr
                                                      : "refused; MSCCLPP_LOG_LEVEL=WARN says why";
} catch (const std::exception &error) {
    peers_fail("MSCCL++", error.what());
}
