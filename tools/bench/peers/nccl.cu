/* NCCL's device API, as far as loads and stores serve it. Its puts through a proxy need a NIC. */
#include <nccl.h>
#include <nccl_device.h>

#include "peers/harness.h"

namespace
{

constexpr uint32_t BARRIERS_A_PLACE = PEERS_PLACE_SKEW / (2 * sizeof(uint32_t));
constexpr uint32_t PACKET_SLOTS = PEERS_MESSAGE_BYTES / sizeof(uint64_t);
/* A step holds the largest message, with a flag for every 120 bytes, in whole warps' shares. */
constexpr uint64_t FLOW_BYTES = ncclFlowFifoSlots * (PEERS_MESSAGE_BYTES + (20 << 10));

struct place_t {
    ncclDevComm comm;
    ncclWindow_t window;
    ncclLLA2AHandle packets;
    ncclDevResourceHandle flow_buffers;
    ncclDevResourceHandle flow_states;
    uint32_t number;
    int peer;
};

/* It has barriers in place of signals. A receiver arrives first, while the message still travels.
 */
struct barrier_t {
    ncclLsaBarrierSession<ncclCoopThread> session;
    __device__ explicit barrier_t(const place_t &place, uint32_t index)
        : session(ncclCoopThread(), place.comm, ncclTeamTagLsa(), index)
    {
    }
    __device__ void cross(cuda::memory_order arriving, cuda::memory_order leaving)
    {
        session.arrive(ncclCoopThread(), arriving);
        session.wait(ncclCoopThread(), leaving);
    }
};

template <bool relaxed> struct signal_t : peers_thread_link_t<place_t> {
    using peers_thread_link_t::peers_thread_link_t;
    barrier_t barrier{end, end.number * BARRIERS_A_PLACE};
    __device__ void send(uint32_t)
    {
        barrier.cross(relaxed ? cuda::memory_order_relaxed : cuda::memory_order_release,
                      cuda::memory_order_relaxed);
    }
    __device__ void receive(uint32_t)
    {
        barrier.cross(cuda::memory_order_relaxed,
                      relaxed ? cuda::memory_order_relaxed : cuda::memory_order_acquire);
    }
};

template <int vectors> struct copy_t : peers_link_t<place_t> {
    using peers_link_t::peers_link_t;
    char *remote = (char *)ncclGetLsaPointer(end.window, job.offset, 1 - job.rank);
    __device__ void copy(uint64_t offset, uint32_t bytes)
    {
        auto target = [words = (uint32_t *)(remote + offset)](int) { return words; };
        ncclLsaCopy<uint32_t, ncclCoopCta, decltype(target), uint32_t, 4 * vectors>(
            ncclCoopCta(), (uint32_t *)(job.data + offset), target, 1, bytes / sizeof(uint32_t));
    }
    __device__ void pass()
    {
        uint32_t bytes = job.layout.bytes / gridDim.x;
        copy((uint64_t)blockIdx.x * bytes, bytes);
    }
};

/* Every thread opens a session, and writes its count back. All but the first take a spare one. */
template <int vectors> struct put_t : copy_t<vectors> {
    using copy_t<vectors>::copy_t;
    barrier_t barrier{this->end, this->end.number * BARRIERS_A_PLACE + (threadIdx.x != 0)};
    __device__ void send(uint32_t)
    {
        this->copy(0, this->job.layout.bytes);
        __syncthreads();
        if (threadIdx.x == 0)
            barrier.cross(cuda::memory_order_release, cuda::memory_order_relaxed);
    }
    __device__ void receive(uint32_t)
    {
        if (threadIdx.x == 0)
            barrier.cross(cuda::memory_order_relaxed, cuda::memory_order_acquire);
        __syncthreads();
    }
};

/* An epoch is a message each way, and ends with a barrier of the block. */
template <int depth> struct packets_t : peers_link_t<place_t> {
    using peers_link_t::peers_link_t;
    ncclLLA2ASession<ncclCoopCta> session{ncclCoopCta(), end.comm,   ncclTeamLsa(end.comm),
                                          end.packets,   end.number, PACKET_SLOTS};
    uint64_t *words = (uint64_t *)job.data;
    int count = job.layout.bytes / sizeof(uint64_t);
    int threads = blockDim.x;
    __device__ void send(uint32_t)
    {
        for (int first = threadIdx.x; first < count; first += depth * threads) {
            uint64_t held[depth] = {};
            for (int i = 0; i < depth; i++)
                if (first + i * threads < count)
                    held[i] = words[first + i * threads];
            for (int i = 0; i < depth; i++)
                if (first + i * threads < count)
                    session.send(1 - job.rank, first + i * threads, held[i]);
        }
        if (job.rank == 1)
            session.endEpoch(ncclCoopCta());
    }
    __device__ void receive(uint32_t)
    {
        for (int first = threadIdx.x; first < count; first += depth * threads) {
            uint64_t held[depth];
            int present = 0;
            for (int i = 0; i < depth; i++)
                present += first + i * threads < count;
            session.recvUnrolled<1, depth>(first, present, threads, held);
            for (int i = 0; i < depth; i++)
                if (i < present)
                    words[first + i * threads] = held[i];
        }
        if (job.rank == 0)
            session.endEpoch(ncclCoopCta());
        else
            __syncthreads();
    }
};

/* Flow is its stream with flow control. LL128 gives a flag to each 128 bytes. */
struct flow_t : peers_link_t<place_t> {
    struct no_reduction_t {
        __device__ uint64_t reducePacked(int, uint64_t received, uint64_t) const
        {
            return received;
        }
    };
    ncclLsaFlowProcessor<no_reduction_t, 1, 1, ncclFlowProtocolLL128> flow;

    __device__ flow_t(const place_t &end, const peers_job_t &job)
        : peers_link_t(end, job), flow({}, end.comm, configure(end), &end.peer, 1, &end.peer, 1,
                                       end.number, blockDim.x / 32 - 1, shared())
    {
    }
    __device__ ~flow_t()
    {
        flow.close();
    }
    static __device__ ncclFlowConfig<0> configure(const place_t &end)
    {
        ncclSymPtr<char> states = ncclGetResourceBuffer(end.comm, end.flow_states);
        return {ncclGetResourceBuffer(end.comm, end.flow_buffers),
                ncclSymPtr<ncclFlowConnState>(states.window, states.offset), FLOW_BYTES,
                ncclFlowFifoSlots, PEERS_PLACE_SKEW / sizeof(ncclFlowConnState)};
    }
    static __device__ ncclFlowShmem &shared()
    {
        __shared__ ncclFlowShmem memory;
        return memory;
    }
    template <typename send_t, typename receive_t> __device__ void move(int sources)
    {
        auto data = [words = (uint64_t *)job.data](int) { return words; };
        flow.process(send_t(), receive_t(), ncclSymPtr<uint64_t>(), ncclSymPtr<uint64_t>(), data,
                     sources, data, 1 - sources, 0, job.layout.bytes / sizeof(uint64_t));
    }
    __device__ void send(uint32_t)
    {
        move<ncclFlowSend, ncclFlowNoRecv>(1);
    }
    __device__ void receive(uint32_t)
    {
        move<ncclFlowNoSend, ncclFlowRecv>(0);
    }
};

void must(ncclResult_t status)
{
    if (status != ncclSuccess)
        peers_fail(ncclGetErrorString(status), ncclGetLastError(nullptr));
}

ncclComm_t join(int rank)
{
    ncclUniqueId id = {};
    if (rank == 0)
        must(ncclGetUniqueId(&id));
    peers_broadcast(&id, sizeof id);
    ncclComm_t comm;
    must(ncclCommInitRank(&comm, 2, id, rank));
    return comm;
}

std::vector<place_t> open_places(ncclComm_t comm, void *data)
{
    place_t place = {};
    must(ncclCommWindowRegister(comm, data, PEERS_DATA_BYTES, &place.window,
                                NCCL_WIN_COLL_SYMMETRIC));
    ncclDevResourceRequirements packets = {};
    ncclDevResourceRequirements buffers = {};
    ncclDevResourceRequirements states = {};
    must(ncclLLA2ACreateRequirement(PEERS_PLACES, PACKET_SLOTS, &place.packets, &packets));
    buffers.bufferSize = PEERS_PLACES * FLOW_BYTES;
    buffers.outBufferHandle = &place.flow_buffers;
    states.bufferSize = PEERS_PLACES * PEERS_PLACE_SKEW;
    states.outBufferHandle = &place.flow_states;
    buffers.bufferAlign = states.bufferAlign = 128;
    packets.next = &buffers;
    buffers.next = &states;

    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.resourceRequirementsList = &packets;
    requirements.lsaBarrierCount = PEERS_PLACES * BARRIERS_A_PLACE;
    must(ncclDevCommCreate(comm, &requirements, &place.comm));
    if (place.comm.lsaSize != 2)
        peers_fail("NCCL", "the ranks cannot map each other's memory");
    peers_check(cudaDeviceSynchronize());
    place.peer = 1 - place.comm.rank;
    std::vector<place_t> places;
    for (; place.number < PEERS_PLACES; place.number++)
        places.push_back(place);
    return places;
}

} // namespace

int main(int argc, char **argv)
{
    if (argc != 2 || std::string(argv[1]) != "memory")
        peers_fail(argv[0], "give memory");
    ncclComm_t comm = join(peers_start());
    void *data;
    must(ncclMemAlloc(&data, PEERS_DATA_BYTES));
    std::vector<place_t> places = open_places(comm, data);

    peers_measure_signal("signal", "release",
                         {peers_ping_pong<signal_t<false>>("barrier", nullptr, places)});
    peers_measure_signal("signal", "relaxed",
                         {peers_ping_pong<signal_t<true>>("barrier", nullptr, places)});
    peers_measure_bandwidth({peers_stream<copy_t<4>>("ncclLsaCopy of 4", data, places[0]),
                             peers_stream<copy_t<8>>("ncclLsaCopy of 8", data, places[0])});
    peers_measure_messages("put", {peers_ping_pong<put_t<1>>("ncclLsaCopy of 1", data, places),
                                   peers_ping_pong<put_t<4>>("ncclLsaCopy of 4", data, places)});
    peers_measure_messages("packet", {peers_ping_pong<packets_t<1>>("LLA2A of 1", data, places),
                                      peers_ping_pong<packets_t<4>>("LLA2A of 4", data, places)});
    peers_candidate_t flow = peers_ping_pong<flow_t>("Flow LL128", data, places);
    flow.block_sizes = {96, 128, 192, 320, 512, 640, 1024}; /* One warp only signals. */
    peers_measure_messages("pipe", {flow});
    peers_finish(true);
}
