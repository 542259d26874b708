/* A case's memory and channels, and the socket of the tcp link's floor. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/handle.h"
#include "base/socket.h"
#include "core/comm.h"
#include "harness/harness.h"

/* Returns how many bytes moved, and pauses if none did. */
static uint64_t count_moved(ssize_t moved, uint32_t *pauses)
{
    if (moved > 0) {
        *pauses = 0;
        return (uint64_t)moved;
    }
    if (moved == 0 || (errno != EAGAIN && errno != EINTR))
        bench_fail("the floor's socket failed: %s; check CCOMM_SOCKET_INTERFACE",
                   moved == 0 ? "its peer closed it" : strerror(errno));
    bench_cpu_pause(++*pauses);
    return 0;
}

void bench_socket_send(int socket, const void *data, uint64_t bytes)
{
    uint32_t pauses = 0;
    for (uint64_t done = 0; done < bytes;)
        done += count_moved(send(socket, (const char *)data + done, bytes - done, MSG_NOSIGNAL),
                            &pauses);
}

void bench_socket_receive(int socket, void *data, uint64_t bytes)
{
    uint32_t pauses = 0;
    for (uint64_t done = 0; done < bytes;)
        done += count_moved(recv(socket, (char *)data + done, bytes - done, 0), &pauses);
}

/* The floor uses the same interface as the link that it is compared with. */
static int listen_at(const bench_rank_t *rank, cc_address_t *address)
{
    cc_comm_t *comm;
    int listener = -1;
    bench_must(cc_comm_use(rank->comm, &comm));
    *address = cc_bootstrap_address(comm->bootstrap, comm->rank);
    cc_handle_unuse(rank->comm);
    bench_must(cc_socket_listen(address, &listener));
    return listener;
}

static int accept_partner(const bench_rank_t *rank, int listener)
{
    int socket = -1;
    ccomm_status_t status;
    for (uint32_t pauses = 1; (status = cc_socket_accept(listener, &socket)) == CCOMM_PENDING;)
        bench_cpu_pause(pauses++);
    bench_must(status);
    uint64_t seed = 0;
    bench_socket_receive(socket, &seed, sizeof seed);
    if (seed != rank->seed)
        bench_fail("a stranger connected to the floor's socket; run again");
    cc_socket_close(&listener);
    return socket;
}

/* All ranks call it. It gives -1 to one that has no partner. */
static int open_floor_socket(const bench_rank_t *rank)
{
    cc_address_t mine = {0};
    int listener = rank->number < rank->peer ? listen_at(rank, &mine) : -1;
    cc_address_t *all = bench_allocate((size_t)rank->start->size, sizeof *all);
    bench_must(ccomm_comm_all_gather(rank->comm, &mine, all, sizeof mine));
    int socket = listener >= 0 ? accept_partner(rank, listener) : -1;
    if (rank->number > rank->peer) {
        bench_must(cc_socket_connect(&all[rank->peer], &socket));
        bench_socket_send(socket, &rank->seed, sizeof rank->seed);
    }
    free(all);
    return socket;
}

enum {
    SETUP_TAG = 1,
    LINE_BYTES = BENCH_LINE_WORDS * BENCH_WORD_BYTES,
    PLACEMENT_BYTES = BENCH_PLACEMENT_LINES * LINE_BYTES,
    ALL_PLACEMENTS_BYTES = 16 << 20,
};

static uint32_t count_placements(const bench_case_t *spec)
{
    /*
     * Ports get one placement: their time is spent on the host, and idle ports would slow the
     * proxy.
     */
    if (spec->traffic != BENCH_LATENCY || spec->channel_kind != CCOMM_CHANNEL_MEMORY)
        return 1;
    uint64_t placements = ALL_PLACEMENTS_BYTES / bench_span(spec->layout);
    return placements < 1                      ? 1
           : placements > BENCH_MAX_PLACEMENTS ? BENCH_MAX_PLACEMENTS
                                               : (uint32_t)placements;
}

static ccomm_memory_t *allocate(const bench_rank_t *rank, uint64_t bytes, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *memory = NULL;
    bench_must(ccomm_memory_alloc(rank->context, bytes, kind, &memory));
    return memory;
}

static ccomm_memory_info_t describe(ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    bench_must(ccomm_memory_info(memory, &info));
    return info;
}

static ccomm_setup_t *begin_setup(const bench_rank_t *rank)
{
    ccomm_setup_t *setup = NULL;
    bench_must(ccomm_setup_begin(rank->comm, SETUP_TAG, &setup));
    return setup;
}

static void request_region(const bench_fixture_t *fixture, ccomm_setup_t *setup, uint64_t bytes,
                           ccomm_memory_kind_t kind, bench_region_t *region)
{
    region->stride = bench_round_up(bytes, PLACEMENT_BYTES);
    region->mine = allocate(fixture->rank, region->stride * fixture->placements, kind);
    bench_must(ccomm_setup_share(setup, fixture->rank->peer, region->mine));
    bench_must(ccomm_setup_import(setup, fixture->rank->peer, &region->theirs));
}

static void open_memory(bench_fixture_t *fixture)
{
    const bench_case_t *spec = fixture->spec;
    uint64_t span = bench_span(spec->layout);
    bool floor_sends_data = spec->floor.count != 0 && (spec->packet_bytes || spec->pipe_capacity);
    uint64_t wire_bytes = LINE_BYTES + (floor_sends_data ? 2 * span : 0);
    ccomm_setup_t *setup = begin_setup(fixture->rank);
    request_region(fixture, setup, span, spec->data_memory, &fixture->data);
    request_region(fixture, setup, wire_bytes, spec->signal_memory, &fixture->wire);
    bench_must(ccomm_setup_finish(setup));
    fixture->report = allocate(fixture->rank, sizeof(bench_report_t), CCOMM_MEMORY_DEVICE);
    fixture->pinned = allocate(fixture->rank, sizeof(bench_pinned_t), CCOMM_MEMORY_HOST);
}

static uint32_t count_slices(const bench_case_t *spec)
{
    return spec->slices ? spec->slices : 1;
}

static void open_channels(bench_fixture_t *fixture)
{
    const bench_case_t *spec = fixture->spec;
    int peer = fixture->rank->peer;
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = spec->channel_kind;
    config.ring_depth = spec->ring_depth;
    config.signal_memory = spec->signal_memory;

    ccomm_setup_t *setup = begin_setup(fixture->rank);
    config.count = (int)count_slices(spec);
    for (uint32_t i = 0; spec->packet_bytes && i < fixture->placements; i++)
        bench_must(ccomm_setup_packet_buffer(setup, peer, spec->packet_bytes, &config,
                                             &fixture->packets[i]));
    config.count = (int)(fixture->placements * count_slices(spec));
    if (spec->pipe_capacity)
        bench_must(ccomm_setup_pipe(setup, peer, spec->pipe_capacity, &config, &fixture->pipes));
    config.count = (int)(fixture->placements - 1) * BENCH_PLACEMENT_LINES + 1;
    bench_must(ccomm_setup_channels(setup, peer, &config, &fixture->channels));
    bench_must(ccomm_setup_finish(setup));

    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    bench_must(ccomm_channel_set_info(fixture->channels, 0, &info));
    fixture->link = info.link;
}

bool bench_fixture_open(bench_rank_t *rank, const bench_case_t *spec, bench_fixture_t *fixture)
{
    *fixture = (bench_fixture_t){
        .rank = rank, .spec = spec, .placements = count_placements(spec), .socket = -1};
    open_memory(fixture);
    bool all_mapped = bench_tally(rank, describe(fixture->data.theirs).address != NULL).least;
    if (!all_mapped && spec->channel_kind == CCOMM_CHANNEL_MEMORY) {
        bench_fixture_close(fixture);
        return false;
    }
    open_channels(fixture);
    fixture->on_host =
        describe(fixture->data.mine).host_address && describe(fixture->wire.mine).host_address;
    if (bench_tally(rank, fixture->link == CCOMM_LINK_TCP && fixture->on_host).most)
        fixture->socket = open_floor_socket(rank);
    return true;
}

void bench_fixture_close(bench_fixture_t *fixture)
{
    cc_socket_close(&fixture->socket);
    for (uint32_t i = 0; i < fixture->placements; i++)
        bench_must(ccomm_packet_buffer_close(fixture->packets[i]));
    bench_must(ccomm_pipe_set_close(fixture->pipes));
    bench_must(ccomm_channel_set_close(fixture->channels));
    ccomm_memory_t *regions[] = {fixture->pinned,    fixture->report,      fixture->wire.theirs,
                                 fixture->wire.mine, fixture->data.theirs, fixture->data.mine};
    for (size_t i = 0; i < sizeof regions / sizeof regions[0]; i++)
        bench_must(ccomm_memory_close(regions[i]));
    bench_must(ccomm_context_trim(fixture->rank->context));
}

static ccomm_ref_t ref_at(ccomm_memory_t *memory, uint64_t offset)
{
    ccomm_ref_t ref = {0};
    bench_must(ccomm_memory_ref(memory, &ref));
    return ccomm_ref_at(ref, offset);
}

bench_job_t bench_fixture_job(const bench_fixture_t *fixture, uint32_t placement)
{
    const bench_region_t *data = &fixture->data;
    const bench_region_t *wire = &fixture->wire;
    bench_job_t job = {.local = ref_at(data->mine, placement * data->stride),
                       .remote = ref_at(data->theirs, placement * data->stride),
                       .layout = fixture->spec->layout,
                       .shared_bytes = fixture->spec->shared_bytes,
                       .trace = fixture->spec->trace,
                       .counters = fixture->spec->counters,
                       .counter = placement * BENCH_PLACEMENT_LINES,
                       .wire_in = ref_at(wire->mine, placement * wire->stride).address,
                       .wire_out = ref_at(wire->theirs, placement * wire->stride).address,
                       .pinned = describe(fixture->pinned).address,
                       .report = describe(fixture->report).address};
    bench_must(ccomm_channel_set_handle(fixture->channels, (int)placement * BENCH_PLACEMENT_LINES,
                                        &job.channel));
    if (fixture->spec->packet_bytes)
        bench_must(ccomm_packet_buffer_handle(fixture->packets[placement], &job.packets));
    if (fixture->pipes) {
        bench_must(ccomm_pipe_set_handle(fixture->pipes, &job.pipe));
        job.pipe = ccomm_pipe_at(job.pipe, placement * count_slices(fixture->spec));
    }
    return job;
}

bench_service_t bench_fixture_service(const bench_fixture_t *fixture, uint32_t placement,
                                      const bench_job_t *job)
{
    char *wire = describe(fixture->wire.theirs).host_address;
    void *host_wire_out = wire ? wire + placement * fixture->wire.stride : NULL;
    return (bench_service_t){.device = fixture->rank->device,
                             .job = job,
                             .pinned = describe(fixture->pinned).host_address,
                             .host_wire_out = host_wire_out,
                             .socket = fixture->socket};
}
