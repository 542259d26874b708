/* NVSHMEM's signals and puts. It has no packets, and on one GPU it uses no proxy. */
#define NVSHMEM_BUILD_P2P_ONLY /* Drops the calls and branches for a network from its kernels. */
#include <nvshmem.h>
#include <nvshmemx.h>

#include "peers/harness.h"

namespace
{

struct place_t {
    uint64_t *flag;
};

template <bool relaxed> struct signal_t : peers_thread_link_t<place_t> {
    using peers_thread_link_t::peers_thread_link_t;
    __device__ void send(uint32_t message)
    {
        if (!relaxed)
            nvshmem_fence();
        nvshmemx_signal_op(end.flag, message, NVSHMEM_SIGNAL_SET, 1 - job.rank);
    }
    __device__ void receive(uint32_t message)
    {
        if (!relaxed)
            nvshmem_signal_wait_until(end.flag, NVSHMEM_CMP_GE, message);
        while (relaxed && nvshmem_signal_fetch(end.flag) < message) {
        }
    }
};

struct put_t : peers_link_t<place_t> {
    using peers_link_t::peers_link_t;
    __device__ void send(uint32_t message)
    {
        nvshmemx_putmem_signal_nbi_block(job.data, job.data, job.layout.bytes, end.flag, message,
                                         NVSHMEM_SIGNAL_SET, 1 - job.rank);
    }
    __device__ void receive(uint32_t message)
    {
        if (threadIdx.x == 0)
            nvshmem_signal_wait_until(end.flag, NVSHMEM_CMP_GE, message);
        __syncthreads();
    }
    __device__ void pass()
    {
        uint64_t bytes = job.layout.bytes / gridDim.x;
        char *share = job.data + blockIdx.x * bytes;
        nvshmemx_putmem_nbi_block(share, share, bytes, 1);
    }
};

/* The same calls, which the bulk copy engine serves once the block has lent shared memory. */
template <uint32_t shared_bytes> struct staged_put_t : put_t {
    __device__ staged_put_t(const place_t &end, const peers_job_t &job) : put_t(end, job)
    {
        extern __shared__ __align__(128) char memory[];
        nvshmemx_give_smem(memory, shared_bytes);
        __syncthreads();
    }
    __device__ ~staged_put_t()
    {
        nvshmem_quiet();
        __syncthreads();
        nvshmemx_release_smem();
    }
};

template <typename link_t>
void add_puts(const char *setting, uint32_t shared_bytes, void *data,
              const std::vector<place_t> &places, peers_candidates_t &messages,
              peers_candidates_t &streams)
{
    messages.push_back(peers_ping_pong<link_t>(setting, data, places));
    streams.push_back(peers_stream<link_t>(setting, data, places[0]));
    messages.back().shared_bytes = streams.back().shared_bytes = shared_bytes;
}

void join(int rank)
{
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    if (rank == 0 && nvshmemx_get_uniqueid(&id) != 0)
        peers_fail("NVSHMEM", "it gives no unique id");
    peers_broadcast(&id, sizeof id);
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    if (nvshmemx_set_attr_uniqueid_args(rank, 2, &id, &attributes) != 0 ||
        nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) != 0)
        peers_fail("NVSHMEM", "it does not start; NVSHMEM_DEBUG=INFO says why");
}

} // namespace

int main(int argc, char **argv)
{
    std::string part = argc == 2 ? argv[1] : "";
    if (part != "memory" && part != "tma")
        peers_fail(argv[0], "give memory or tma");
    setenv("NVSHMEM_TMA_POLICY", part == "tma" ? "ENABLE" : "DISABLE", 1);
    join(peers_start());
    void *data = nvshmem_align(4096, PEERS_DATA_BYTES);
    char *flags = (char *)nvshmem_calloc(PEERS_PLACES, PEERS_PLACE_SKEW);
    if (!data || !flags)
        peers_fail("NVSHMEM", "its heap is too small; raise NVSHMEM_SYMMETRIC_SIZE");
    std::vector<place_t> places;
    for (uint32_t i = 0; i < PEERS_PLACES; i++)
        places.push_back({(uint64_t *)(flags + i * PEERS_PLACE_SKEW)});

    peers_candidates_t messages;
    peers_candidates_t streams;
    if (part == "tma") {
        add_puts<staged_put_t<64 << 10>>("TMA, 64 KiB", 64 << 10, data, places, messages, streams);
        add_puts<staged_put_t<192 << 10>>("TMA, 192 KiB", 192 << 10, data, places, messages,
                                          streams);
    } else {
        peers_measure_signal("signal", "release",
                             {peers_ping_pong<signal_t<false>>("fence, signal", nullptr, places)});
        peers_measure_signal("signal", "relaxed",
                             {peers_ping_pong<signal_t<true>>("signal", nullptr, places)});
        add_puts<put_t>("stores", 0, data, places, messages, streams);
    }
    peers_measure_bandwidth(streams);
    peers_measure_messages("put", messages);
    peers_finish(true);
}
