/* ccomm under the harness that its peers get, with deadlines and range checks on. */
#include <ccomm/ccomm.h>

#include "harness/ping_pong.h"
#include "peers/harness.h"

namespace
{

constexpr uint32_t WARPS = BENCH_SLICED_WARPS;

struct handles_t {
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_pipe_t pipe;
    ccomm_ref_t local;
    ccomm_ref_t remote;
};

using block_link_t = peers_link_t<handles_t>;

struct thread_link_t : peers_thread_link_t<handles_t> {
    using peers_thread_link_t::peers_thread_link_t;
    __device__ void receive(uint32_t)
    {
        ccomm_wait(ccomm_team_thread(), end.channel);
    }
};

struct signal_t : thread_link_t {
    using thread_link_t::thread_link_t;
    __device__ void send(uint32_t)
    {
        ccomm_mem_signal(ccomm_team_thread(), end.channel);
    }
};

struct relaxed_signal_t : thread_link_t {
    using thread_link_t::thread_link_t;
    __device__ void send(uint32_t)
    {
        ccomm_mem_signal_relaxed(ccomm_team_thread(), end.channel);
    }
    __device__ void receive(uint32_t)
    {
        ccomm_wait_relaxed(ccomm_team_thread(), end.channel);
    }
};

struct put_t : block_link_t {
    using block_link_t::block_link_t;
    __device__ void send(uint32_t)
    {
        ccomm_mem_put_signal(ccomm_team_block(), end.channel, end.remote, end.local,
                             job.layout.bytes);
    }
    __device__ void receive(uint32_t)
    {
        ccomm_wait(ccomm_team_block(), end.channel);
    }
    __device__ void pass()
    {
        ccomm_mem_put(ccomm_team_slice(ccomm_team_block(), blockIdx.x, gridDim.x), end.channel,
                      end.remote, end.local, job.layout.bytes);
    }
};

struct bulk_put_t : block_link_t {
    static constexpr uint32_t shared_bytes = 192 << 10;
    using block_link_t::block_link_t;
    __device__ void pass()
    {
        extern __shared__ __align__(128) char memory[];
        ccomm_bulk_put(ccomm_team_slice(ccomm_team_block(), blockIdx.x, gridDim.x), end.channel,
                       end.remote, end.local, job.layout.bytes, memory, shared_bytes);
    }
};

/* The block moves a message as one team, or each of its warps moves a slice. */
template <uint32_t slices> __device__ ccomm_team_t team()
{
    return slices == 1 ? ccomm_team_block() : bench_warp_slice();
}

template <uint32_t slices, bool barrier = false> struct packets_t : block_link_t {
    using block_link_t::block_link_t;
    __device__ void send(uint32_t)
    {
        ccomm_packets_send(team<slices>(), end.packets, job.data, job.layout.bytes);
    }
    __device__ void receive(uint32_t)
    {
        ccomm_packets_receive(team<slices>(), end.packets, job.data, job.layout.bytes);
        if (barrier)
            __syncthreads();
    }
};

template <uint32_t slices, bool barrier = false> struct pipe_t : block_link_t {
    using block_link_t::block_link_t;
    __device__ void send(uint32_t)
    {
        ccomm_pipe_send(team<slices>(), end.pipe, job.data, job.layout.bytes);
    }
    __device__ void receive(uint32_t)
    {
        ccomm_pipe_receive(team<slices>(), end.pipe, job.data, job.layout.bytes);
        if (barrier)
            __syncthreads();
    }
};

struct packet_cursor_t : block_link_t {
    using block_link_t::block_link_t;
    ccomm_packet_cursor_t cursor = ccomm_packet_cursor_open(ccomm_team_block(), end.packets);
    __device__ ~packet_cursor_t()
    {
        ccomm_packet_cursor_close(&cursor);
    }
    __device__ void send(uint32_t)
    {
        ccomm_packet_cursor_send(&cursor, job.data, job.layout.bytes);
    }
    __device__ void receive(uint32_t)
    {
        ccomm_packet_cursor_receive(&cursor, job.data, job.layout.bytes);
    }
};

struct pipe_cursor_t : block_link_t {
    using block_link_t::block_link_t;
    ccomm_pipe_cursor_t cursor = ccomm_pipe_cursor_open(ccomm_team_block(), end.pipe);
    __device__ ~pipe_cursor_t()
    {
        ccomm_pipe_cursor_close(&cursor);
    }
    __device__ void send(uint32_t)
    {
        ccomm_pipe_cursor_send(&cursor, job.data, job.layout.bytes);
    }
    __device__ void receive(uint32_t)
    {
        ccomm_pipe_cursor_receive(&cursor, job.data, job.layout.bytes);
    }
};

struct port_signal_t : thread_link_t {
    using thread_link_t::thread_link_t;
    __device__ void send(uint32_t)
    {
        ccomm_port_signal(ccomm_team_thread(), end.channel);
    }
    __device__ void settle()
    {
        if (job.rank == 0)
            send(0);
        receive(0);
        if (job.rank == 1)
            send(0);
    }
};

struct port_put_t : port_signal_t {
    using port_signal_t::port_signal_t;
    __device__ void send(uint32_t)
    {
        ccomm_port_put_signal(ccomm_team_thread(), end.channel, end.remote, end.local,
                              job.layout.bytes);
    }
    __device__ void pass()
    {
        for (uint32_t i = peers_grid_thread(); i < job.layout.count; i += peers_grid_threads()) {
            uint64_t offset = bench_piece_offset(job.layout, i);
            ccomm_port_put(ccomm_team_thread(), end.channel, ccomm_ref_at(end.remote, offset),
                           ccomm_ref_at(end.local, offset), job.layout.bytes);
        }
    }
};

struct port_batch_t : port_signal_t {
    using port_signal_t::port_signal_t;
    __device__ void pass()
    {
        ccomm_port_batch_t batch = ccomm_port_batch_begin(end.channel, job.layout.count);
        uint64_t offset = 0;
        if (job.layout.scattered)
            for (uint32_t i = 0; i < job.layout.count; i++)
                put(&batch, bench_piece_offset(job.layout, i));
        else
            for (uint32_t i = 0; i < job.layout.count; i++, offset += job.layout.pitch)
                put(&batch, offset);
        ccomm_port_batch_end(&batch);
    }
    __device__ void put(ccomm_port_batch_t *batch, uint64_t offset)
    {
        ccomm_port_batch_put(batch, ccomm_ref_at(end.remote, offset),
                             ccomm_ref_at(end.local, offset), job.layout.bytes);
    }
};

int rank;
ccomm_context_t *context;

void must(ccomm_status_t status)
{
    if (status != CCOMM_OK)
        peers_fail("ccomm", ccomm_last_error());
}

ccomm_comm_t *join(ccomm_link_t link)
{
    ccomm_id_t id = {};
    if (rank == 0)
        must(ccomm_id_create(&id));
    peers_broadcast(&id, sizeof id);
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.rank = rank;
    config.size = 2;
    config.id = &id;
    config.link = link;
    ccomm_comm_t *comm;
    must(ccomm_comm_create(context, &config, &comm));
    return comm;
}

template <typename requests_t> void set_up(ccomm_comm_t *comm, requests_t requests)
{
    ccomm_setup_t *setup;
    must(ccomm_setup_begin(comm, 0, &setup));
    requests(setup);
    must(ccomm_setup_finish(setup));
}

handles_t share_memory(ccomm_comm_t *comm, uint64_t bytes, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    must(ccomm_memory_alloc(context, bytes, kind, &mine));
    set_up(comm, [&](ccomm_setup_t *setup) {
        ccomm_setup_share(setup, 1 - rank, mine);
        ccomm_setup_import(setup, 1 - rank, &theirs);
    });
    handles_t end = {};
    must(ccomm_memory_ref(mine, &end.local));
    must(ccomm_memory_ref(theirs, &end.remote));
    return end;
}

std::vector<handles_t> open_places(ccomm_comm_t *comm, handles_t memory)
{
    const int lines = PEERS_PLACE_SKEW / 128; /* A channel's flag takes a line. */
    ccomm_channel_set_t *channels;
    set_up(comm, [&](ccomm_setup_t *setup) {
        ccomm_setup_memory_channels(setup, 1 - rank, PEERS_PLACES * lines, &channels);
    });
    std::vector<handles_t> places(PEERS_PLACES);
    for (uint32_t i = 0; i < PEERS_PLACES; i++) {
        must(ccomm_channel_set_handle(channels, (int)i * lines, &places[i].channel));
        places[i].local = ccomm_ref_at(memory.local, peers_place_offset(i));
        places[i].remote = ccomm_ref_at(memory.remote, peers_place_offset(i));
    }
    return places;
}

std::vector<handles_t> open_packets(ccomm_comm_t *comm, int slices)
{
    ccomm_packet_buffer_t *buffers[PEERS_PLACES];
    set_up(comm, [&](ccomm_setup_t *setup) {
        ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
        config.kind = CCOMM_CHANNEL_MEMORY;
        config.count = slices;
        for (ccomm_packet_buffer_t *&buffer : buffers)
            ccomm_setup_packet_buffer(setup, 1 - rank, PEERS_MESSAGE_BYTES, &config, &buffer);
    });
    std::vector<handles_t> places(PEERS_PLACES);
    for (uint32_t i = 0; i < PEERS_PLACES; i++)
        must(ccomm_packet_buffer_handle(buffers[i], &places[i].packets));
    return places;
}

std::vector<handles_t> open_pipes(ccomm_comm_t *comm, int slices, uint64_t capacity)
{
    ccomm_pipe_set_t *set;
    set_up(comm, [&](ccomm_setup_t *setup) {
        ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
        config.kind = CCOMM_CHANNEL_MEMORY;
        config.count = (int)PEERS_PLACES * slices;
        ccomm_setup_pipe(setup, 1 - rank, capacity, &config, &set);
    });
    ccomm_pipe_t first;
    must(ccomm_pipe_set_handle(set, &first));
    std::vector<handles_t> places(PEERS_PLACES);
    for (uint32_t i = 0; i < PEERS_PLACES; i++)
        places[i].pipe = ccomm_pipe_at(first, i * slices);
    return places;
}

handles_t open_port(ccomm_comm_t *comm, handles_t end, ccomm_memory_kind_t signal_memory)
{
    ccomm_channel_set_t *set;
    set_up(comm, [&](ccomm_setup_t *setup) {
        ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
        config.kind = CCOMM_CHANNEL_PORT;
        config.ring_depth = PEERS_RING_DEPTH;
        config.signal_memory = signal_memory;
        ccomm_setup_channels(setup, 1 - rank, &config, &set);
    });
    must(ccomm_channel_set_handle(set, 0, &end.channel));
    return end;
}

template <typename link_t>
peers_candidate_t by_warps(const char *setting, void *data, const std::vector<handles_t> &places)
{
    peers_candidate_t candidate = peers_ping_pong<link_t>(setting, data, places);
    candidate.block_sizes = {32 * WARPS};
    return candidate;
}

void measure_flagged(ccomm_comm_t *comm, void *data)
{
    std::vector<handles_t> sliced = open_packets(comm, WARPS);
    std::vector<handles_t> whole = open_packets(comm, 1);
    peers_candidates_t packets = {peers_ping_pong<packets_t<1>>("packets", data, whole),
                                  peers_ping_pong<packet_cursor_t>("cursor", data, whole),
                                  by_warps<packets_t<WARPS, true>>("warps", data, sliced)};
    peers_candidates_t unjoined = {by_warps<packets_t<WARPS>>("warps' packets", data, sliced)};
    peers_candidates_t pipes;
    for (uint64_t capacity : {64 << 10, 256 << 10}) {
        sliced = open_pipes(comm, WARPS, capacity / 4);
        whole = open_pipes(comm, 1, capacity);
        pipes.insert(pipes.end(), {peers_ping_pong<pipe_t<1>>("pipe", data, whole),
                                   peers_ping_pong<pipe_cursor_t>("cursor", data, whole),
                                   by_warps<pipe_t<WARPS, true>>("warps", data, sliced)});
        unjoined.push_back(by_warps<pipe_t<WARPS>>("warps' pipes", data, sliced));
    }
    peers_measure_messages("packet", packets);
    peers_measure_messages("pipe", pipes);
    peers_measure_messages("flagged", unjoined);
}

void measure_memory(ccomm_comm_t *comm, handles_t memory)
{
    void *data = memory.local.address;
    std::vector<handles_t> places = open_places(comm, memory);
    peers_measure_signal("signal", "release", {peers_ping_pong<signal_t>("signal", NULL, places)});
    peers_measure_signal("signal", "relaxed",
                         {peers_ping_pong<relaxed_signal_t>("signal", NULL, places)});
    peers_measure_messages("put", {peers_ping_pong<put_t>("put_signal", data, places)});
    peers_candidate_t in_bulk = peers_stream<bulk_put_t>("bulk put, 192 KiB", data, places[0]);
    in_bulk.shared_bytes = bulk_put_t::shared_bytes;
    peers_measure_bandwidth({peers_stream<put_t>("put", data, places[0]), in_bulk});
    measure_flagged(comm, data);
}

/* Each put costs the link little: a batch's puts merge, and the others are in host memory. */
void measure_ring(ccomm_comm_t *comm, handles_t port)
{
    handles_t on_host =
        share_memory(comm, PEERS_RING_REQUESTS * BENCH_WORD_BYTES, CCOMM_MEMORY_HOST);
    on_host.channel = port.channel;
    peers_measure_batched_ring(peers_stream<port_batch_t>("batch", port.local.address, port));
    peers_measure_ring(peers_stream<port_put_t>("one by one", on_host.local.address, on_host));
}

void measure_port_latency(const std::string &variant, handles_t port)
{
    peers_measure_signal("port-signal", variant,
                         {peers_ping_pong<port_signal_t>("signal", NULL, {port})});
    peers_measure_port_puts(
        variant, {peers_ping_pong<port_put_t>("put_signal", port.local.address, {port})});
}

/* MSCCL++ has its flags on the GPU, and has no batches. So the other forms get rows of their own.
 */
void measure_ports(ccomm_comm_t *comm, const char *link, handles_t port)
{
    void *data = port.local.address;
    measure_port_latency(link, port);
    measure_port_latency(link + std::string(", flag on host"),
                         open_port(comm, port, CCOMM_MEMORY_HOST));
    peers_measure_port_rates(link, "", peers_stream<port_put_t>("one by one", data, port));
    peers_measure_port_rates(link, ", batched", peers_stream<port_batch_t>("batch", data, port));
}

} // namespace

int main(int argc, char **argv)
{
    std::string part = argc == 2 ? argv[1] : "";
    if (part != "memory" && part != "dma" && part != "tcp")
        peers_fail(argv[0], "give memory, dma or tcp");
    rank = peers_start();
    must(ccomm_context_create(NULL, &context));
    ccomm_comm_t *comm = join(part == "tcp" ? CCOMM_LINK_TCP : CCOMM_LINK_DMA);
    handles_t memory = share_memory(comm, PEERS_DATA_BYTES, CCOMM_MEMORY_DEVICE);
    if (part == "memory") {
        measure_memory(comm, memory);
    } else {
        handles_t port = open_port(comm, memory, CCOMM_MEMORY_DEVICE);
        if (part == "dma")
            measure_ring(comm, port);
        measure_ports(comm, part.c_str(), port);
    }
    must(ccomm_comm_error(comm, NULL));
    peers_finish(true);
}
