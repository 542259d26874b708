/* MSCCL++'s memory channels, request queue and port channels. */
#include <atomic>
#include <mscclpp/core.hpp>
#include <mscclpp/fifo.hpp>
#include <mscclpp/memory_channel.hpp>
#include <mscclpp/port_channel.hpp>
#include <thread>

#include "peers/harness.h"

namespace
{

constexpr uint64_t WIRE_BYTES = 2 * PEERS_MESSAGE_BYTES + PEERS_PLACE_SKEW;
constexpr uint64_t REGION_BYTES = PEERS_DATA_BYTES + PEERS_PLACES * WIRE_BYTES;

struct place_t {
    mscclpp::MemoryChannelDeviceHandle channel;
    uint64_t wire;
};

/* The handles' calls are not const, so each link has a copy. */

template <bool relaxed> struct signal_t : peers_thread_link_t<place_t> {
    using peers_thread_link_t::peers_thread_link_t;
    mscclpp::MemoryChannelDeviceHandle channel = end.channel;
    __device__ void send(uint32_t)
    {
        relaxed ? channel.relaxedSignal() : channel.signal();
    }
    __device__ void receive(uint32_t)
    {
        relaxed ? channel.relaxedWait() : channel.wait();
    }
};

struct put_t : peers_link_t<place_t> {
    using peers_link_t::peers_link_t;
    mscclpp::MemoryChannelDeviceHandle channel = end.channel;
    __device__ void send(uint32_t)
    {
        channel.put<16, false>(job.offset, job.layout.bytes, threadIdx.x, blockDim.x);
        __syncthreads();
        if (threadIdx.x == 0)
            channel.signal();
    }
    __device__ void receive(uint32_t)
    {
        if (threadIdx.x == 0)
            channel.wait();
        __syncthreads();
    }
    __device__ void pass()
    {
        channel.put<16, false>(0, job.layout.bytes, peers_grid_thread(), peers_grid_threads());
    }
};

template <bool barrier> struct packets_t : peers_link_t<place_t> {
    using peers_link_t::peers_link_t;
    mscclpp::MemoryChannelDeviceHandle channel = end.channel;
    __device__ void send(uint32_t message)
    {
        channel.putPackets(end.wire, job.offset, job.layout.bytes, threadIdx.x, blockDim.x,
                           message);
    }
    __device__ void receive(uint32_t message)
    {
        channel.unpackPackets(end.wire, job.offset, job.layout.bytes, threadIdx.x, blockDim.x,
                              message);
        if (barrier)
            __syncthreads();
    }
};

struct port_signal_t : peers_thread_link_t<mscclpp::PortChannelDeviceHandle> {
    using peers_thread_link_t::peers_thread_link_t;
    mscclpp::PortChannelDeviceHandle port = end;
    __device__ void send(uint32_t)
    {
        port.signal();
    }
    __device__ void receive(uint32_t)
    {
        port.wait();
    }
    __device__ void settle()
    {
        if (job.rank == 0)
            port.signal();
        port.wait();
        if (job.rank == 1)
            port.signal();
    }
};

struct port_put_t : port_signal_t {
    using port_signal_t::port_signal_t;
    __device__ void send(uint32_t)
    {
        port.putWithSignal(0, job.layout.bytes);
    }
    __device__ void pass()
    {
        for (uint32_t i = 0; i < job.layout.count; i++)
            port.put(bench_piece_offset(job.layout, i), job.layout.bytes);
    }
};

struct queue_t : peers_thread_link_t<mscclpp::FifoDeviceHandle> {
    using peers_thread_link_t::peers_thread_link_t;
    mscclpp::FifoDeviceHandle queue = end;
    __device__ uint64_t push(uint64_t value)
    {
        mscclpp::ProxyTrigger request;
        request.fst = value;
        request.snd = 0;
        return queue.push(request);
    }
    __device__ void pass()
    {
        for (uint32_t i = peers_grid_thread(); i < job.layout.count; i += peers_grid_threads())
            push(i + 1);
    }
    __device__ void settle()
    {
        queue.sync(push(0));
    }
};

struct pair_t {
    int peer;
    char *data;
    std::shared_ptr<mscclpp::Communicator> comm;
    mscclpp::Connection connection;
    mscclpp::RegisteredMemory mine;
    mscclpp::RegisteredMemory theirs;
};

pair_t join(int rank, mscclpp::Transport transport)
{
    mscclpp::UniqueId id = {};
    if (rank == 0)
        id = mscclpp::TcpBootstrap::createUniqueId();
    peers_broadcast(&id, sizeof id);
    auto bootstrap = std::make_shared<mscclpp::TcpBootstrap>(rank, 2);
    bootstrap->initialize(id);

    pair_t pair = {};
    pair.peer = 1 - rank;
    peers_check(cudaMalloc(&pair.data, REGION_BYTES));
    peers_check(cudaMemset(pair.data, 0, REGION_BYTES));
    peers_check(cudaDeviceSynchronize());
    pair.comm = std::make_shared<mscclpp::Communicator>(bootstrap);
    mscclpp::EndpointConfig endpoint(transport, {mscclpp::DeviceType::GPU, 0});
    pair.connection = pair.comm->connect(endpoint, pair.peer).get();
    pair.mine = pair.comm->registerMemory(pair.data, REGION_BYTES, transport);
    pair.comm->sendMemory(pair.mine, pair.peer);
    pair.theirs = pair.comm->recvMemory(pair.peer).get();
    return pair;
}

mscclpp::Semaphore make_semaphore(const pair_t &pair)
{
    return pair.comm->buildSemaphore(pair.connection, pair.peer).get();
}

[[noreturn]] void measure_memory(const pair_t &pair)
{
    std::vector<mscclpp::MemoryChannel> channels;
    std::vector<place_t> places;
    for (uint32_t i = 0; i < PEERS_PLACES; i++) {
        void *gap; /* Each semaphore is an allocation, so this spreads them. */
        peers_check(cudaMalloc(&gap, PEERS_PLACE_SKEW));
        channels.emplace_back(make_semaphore(pair), pair.theirs, pair.mine, pair.data);
        places.push_back({channels.back().deviceHandle(), PEERS_DATA_BYTES + i * WIRE_BYTES});
    }
    peers_measure_signal("signal", "release",
                         {peers_ping_pong<signal_t<false>>("signal", nullptr, places)});
    peers_measure_signal("signal", "relaxed",
                         {peers_ping_pong<signal_t<true>>("relaxedSignal", nullptr, places)});
    peers_measure_messages("put", {peers_ping_pong<put_t>("put", pair.data, places)});
    peers_measure_messages("packet", {peers_ping_pong<packets_t<true>>("LL16", pair.data, places)});
    peers_measure_messages("flagged",
                           {peers_ping_pong<packets_t<false>>("LL16", pair.data, places)});
    peers_measure_bandwidth({peers_stream<put_t>("put", pair.data, places[0])});
    peers_finish(true);
}

/* Its own proxy would spend microseconds on each put, so a bare thread adds the requests up. */
void measure_queue()
{
    mscclpp::Fifo queue(PEERS_RING_DEPTH);
    std::atomic<bool> done = false;
    uint64_t count = 0;
    uint64_t sum = 0;
    std::thread reader([&] {
        uint64_t requests = 0;
        uint64_t total = 0;
        for (mscclpp::ProxyTrigger request;;) {
            if (queue.poll(request)) {
                requests += request.fst != 0;
                total += request.fst;
                queue.pop();
            } else if (done.load(std::memory_order_relaxed)) {
                break;
            }
        }
        count = requests;
        sum = total;
    });
    peers_measure_ring(peers_stream<queue_t>("bare Fifo", nullptr, queue.deviceHandle()));
    done = true;
    reader.join();
    if (count % PEERS_RING_REQUESTS != 0 || 2 * sum != count * (PEERS_RING_REQUESTS + 1))
        peers_fail("ring", "the requests that came are not those that were pushed");
}

[[noreturn]] void measure_ports(const pair_t &pair, const char *link)
{
    mscclpp::ProxyService proxy(PEERS_RING_DEPTH);
    mscclpp::SemaphoreId semaphore = proxy.addSemaphore(make_semaphore(pair));
    mscclpp::MemoryId theirs = proxy.addMemory(pair.theirs);
    mscclpp::MemoryId mine = proxy.addMemory(pair.mine);
    mscclpp::PortChannelDeviceHandle port =
        proxy.portChannel(semaphore, theirs, mine).deviceHandle();
    proxy.startProxy(true);
    peers_measure_signal("port-signal", link,
                         {peers_ping_pong<port_signal_t>("signal", nullptr, {port})});
    peers_measure_port_puts(link,
                            {peers_ping_pong<port_put_t>("putWithSignal", pair.data, {port})});
    peers_measure_port_rates(link, "", peers_stream<port_put_t>("put", pair.data, port));
    peers_finish(true);
}

} // namespace

int main(int argc, char **argv)
try {
    std::string part = argc == 2 ? argv[1] : "";
    if (part != "memory" && part != "dma" && part != "tcp")
        peers_fail(argv[0], "give memory, dma or tcp");
    pair_t pair = join(peers_start(),
                       part == "tcp" ? mscclpp::Transport::Ethernet : mscclpp::Transport::CudaIpc);
    if (part == "memory")
        measure_memory(pair);
    if (part == "dma")
        measure_queue();
    measure_ports(pair, part.c_str());
} catch (const std::exception &error) {
    peers_fail("MSCCL++", error.what());
}
