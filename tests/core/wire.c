#include "core/wire.h"

#include <string.h>

#include "base/seeded.h"
#include "device/fake_cuda/stand_in.h"
#include "support/launch.h"

ccomm_setup_t *begin_batch(const rank_t *rank, uint32_t tag)
{
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, tag, &setup));
    return setup;
}

ccomm_memory_t *alloc_region(const rank_t *rank, size_t bytes, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_alloc(rank->context, bytes, kind, &memory));
    return memory;
}

ccomm_memory_info_t region_info(ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check_ok(ccomm_memory_info(memory, &info));
    return info;
}

ccomm_ref_t region_ref(ccomm_memory_t *memory)
{
    ccomm_ref_t ref;
    check_ok(ccomm_memory_ref(memory, &ref));
    ref.address = fake_cuda_on_cpu(ref.address);
    return ref;
}

ccomm_channel_t first_channel(ccomm_channel_set_t *set)
{
    ccomm_channel_t channel;
    check_ok(ccomm_channel_set_handle(set, 0, &channel));
    return stand_in_channel(channel);
}

ccomm_channel_info_t channel_info(ccomm_channel_set_t *set)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(set, 0, &info));
    return info;
}

void reconnect(rank_t *rank, const ccomm_comm_config_t *config)
{
    check_ok(ccomm_comm_destroy(rank->comm));
    check_ok(ccomm_comm_create(rank->context, config, &rank->comm));
    ranks_meet(rank);
}

void wire_post(const rank_t *rank, ccomm_setup_t *setup, int peer, wire_t *wire)
{
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = rank->kind;
    *wire = (wire_t){.peer = peer, .mine = alloc_region(rank, 2 * WIRE_BYTES, CCOMM_MEMORY_DEVICE)};
    check_ok(ccomm_setup_share(setup, peer, wire->mine));
    check_ok(ccomm_setup_import(setup, peer, &wire->theirs));
    check_ok(ccomm_setup_channels(setup, peer, &config, &wire->set));
}

wire_t wire_open(const rank_t *rank, int peer)
{
    wire_t wire;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, peer, &wire);
    check_ok(ccomm_setup_finish(setup));
    return wire;
}

static void fill(unsigned char *bytes, int from, int to)
{
    uint64_t seed = (uint64_t)from * MAX_TEST_RANKS + (uint64_t)to;
    for (size_t at = 0; at < WIRE_BYTES; at += sizeof seed)
        memcpy(bytes + at, &(uint64_t){seeded_next(&seed)}, sizeof seed);
}

void wires_check(rank_t *rank, const wire_t *wires, uint32_t count)
{
    check(count <= MAX_WIRES);
    trade_args_t args = {.count = count};
    for (uint32_t i = 0; i < count; i++) {
        unsigned char contents[2 * WIRE_BYTES] = {0};
        fill(contents, rank->index, wires[i].peer);
        check_ok(ccomm_memory_write(wires[i].mine, 0, contents, sizeof contents));
        args.channels[i] = first_channel(wires[i].set);
        args.mine[i] = region_ref(wires[i].mine);
        args.theirs[i] = region_ref(wires[i].theirs);
    }
    /* No kernel may spin while another rank is in a driver call that would wait for it. */
    ranks_meet(rank);
    launch_finish(launch_start(rank, &trade_kernel, (shape_t){0}, &args, sizeof args));
    ranks_meet(rank);
    for (uint32_t i = 0; i < count; i++) {
        unsigned char got[WIRE_BYTES];
        unsigned char wanted[WIRE_BYTES];
        fill(wanted, wires[i].peer, rank->index);
        check_ok(ccomm_memory_read(wires[i].mine, WIRE_BYTES, got, sizeof got));
        check(memcmp(got, wanted, sizeof got) == 0);
    }
}

void wire_close(const wire_t *wire)
{
    check_ok(ccomm_channel_set_close(wire->set));
    check_ok(ccomm_memory_close(wire->theirs));
    check_ok(ccomm_memory_close(wire->mine));
}

pthread_t thread_start(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    check_equal(pthread_create(&thread, NULL, run, argument), 0);
    return thread;
}

static ccomm_status_t open_one_of_each(ccomm_context_t *context, const ccomm_id_t *id)
{
    ccomm_comm_config_t config = {sizeof config, .size = 1, .id = id, .link = CCOMM_LINK_DMA,
                                  .setup_timeout_ns = 1000 * MILLISECOND};
    ccomm_comm_t *comm;
    ccomm_memory_t *memory;
    ccomm_block_barrier_t *barrier;
    ccomm_setup_t *setup;
    ccomm_status_t status = ccomm_comm_create(context, &config, &comm);
    if (status == CCOMM_OK)
        status = ccomm_memory_alloc(context, 100, CCOMM_MEMORY_DEVICE, &memory);
    if (status == CCOMM_OK)
        status = ccomm_block_barrier_create(comm, 1, &barrier);
    if (status == CCOMM_OK)
        status = ccomm_setup_begin(comm, 0, &setup);
    if (status != CCOMM_OK)
        return status;

    ccomm_channel_config_t port = {sizeof port, .kind = CCOMM_CHANNEL_PORT, .own_queue = 1};
    ccomm_channel_set_t *set;
    ccomm_packet_buffer_t *packets;
    ccomm_setup_share(setup, 0, memory);
    ccomm_setup_import(setup, 0, &memory);
    ccomm_setup_memory_channels(setup, 0, 2, &set);
    ccomm_setup_packet_buffer(setup, 0, 64, &port, &packets);
    return ccomm_setup_finish(setup);
}

int live_through_each_failure(ccomm_device_kind_t kind, _Atomic int *countdown)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = kind};
    int failures = 0;
    for (int nth = 1;; nth++) {
        check_note("call %d fails", nth);
        ccomm_id_t id;
        ccomm_context_t *context = NULL;
        check_ok(ccomm_id_create(&id));
        *countdown = nth;
        ccomm_status_t status = ccomm_context_create(&config, &context);
        if (status == CCOMM_OK)
            status = open_one_of_each(context, &id);
        check(status == CCOMM_OK || *ccomm_last_error());
        failures += status != CCOMM_OK;
        check_ok(ccomm_context_destroy(context));
        bool reached = *countdown == 0;
        *countdown = 0;
        ccomm_id_discard(&id);
        if (!reached) {
            check_ok(status);
            return failures;
        }
    }
}
