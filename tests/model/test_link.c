/* The modelled link between ranks. Times have lower bounds alone, so load cannot fail a test. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/handle.h"
#include "core/context.h"
#include "links/model/model.h"
#include "support/ranks.h"

#define NODES "CCOMM_RANKS_PER_NODE=1 "
#define MODEL(text) .environment = NODES "CCOMM_NETWORK_MODEL=" text

/* At 100 MB/s a part takes 10 ms, in hundreds of segments. */
enum {
    PART_BYTES = 1000000,
    PARTS = 4,
};

#define PART_TIME (10 * CC_MILLISECOND)
#define LATENCY (5 * CC_MILLISECOND)

typedef struct port {
    ccomm_channel_set_t *set;
    ccomm_memory_t *theirs;
} port_t;

/* The context outlives the test's body, so the pointer does too. */
static cc_context_t *context_of(const rank_t *rank)
{
    cc_context_t *context = cc_handle_use(rank->context, CC_KIND_CONTEXT);
    check(context);
    cc_handle_unuse(rank->context);
    return context;
}

static cc_model_nic_t traffic_of(const rank_t *rank)
{
    return cc_model_traffic(context_of(rank)->progress.links[CCOMM_LINK_MODELLED]);
}

static unsigned char byte_of(int rank, size_t index)
{
    return (unsigned char)(index % 251 + (size_t)rank + 1);
}

/* Each rank has filled the part with its own number. */
static ccomm_memory_t *new_region(const rank_t *rank, ccomm_memory_kind_t kind)
{
    ccomm_memory_t *region;
    check_ok(ccomm_memory_alloc(rank->context, (size_t)PARTS * PART_BYTES, kind, &region));
    unsigned char *data = malloc(PART_BYTES);
    check(data);
    for (size_t i = 0; i < PART_BYTES; i++)
        data[i] = byte_of(rank->index, i);
    check_ok(ccomm_memory_write(region, (size_t)rank->index * PART_BYTES, data, PART_BYTES));
    free(data);
    return region;
}

static void check_part(ccomm_memory_t *region, int owner)
{
    unsigned char *data = malloc(PART_BYTES);
    check(data);
    check_ok(ccomm_memory_read(region, (size_t)owner * PART_BYTES, data, PART_BYTES));
    size_t wrong = 0;
    for (size_t i = 0; i < PART_BYTES; i++)
        wrong += data[i] != byte_of(owner, i);
    check_equal(wrong, 0);
    free(data);
}

static ccomm_page_t part_of(int owner)
{
    return (ccomm_page_t){(uint64_t)owner * PART_BYTES, (uint64_t)owner * PART_BYTES, PART_BYTES};
}

static ccomm_status_t open_channel(const rank_t *rank, int peer, ccomm_channel_kind_t kind,
                                   ccomm_memory_t *mine, port_t *port)
{
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = kind;
    config.signal_memory = CCOMM_MEMORY_HOST;
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_channels(setup, peer, &config, &port->set);
    if (mine) {
        ccomm_setup_share(setup, peer, mine);
        ccomm_setup_import(setup, peer, &port->theirs);
    }
    return ccomm_setup_finish(setup);
}

static ccomm_link_t link_of(port_t port)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(port.set, 0, &info));
    return info.link;
}

static void put_and_signal(const rank_t *rank, port_t port, ccomm_memory_t *mine)
{
    ccomm_page_t page = part_of(rank->index);
    check_ok(ccomm_host_put(port.set, 0, port.theirs, mine, &page, 1, NULL));
    check_ok(ccomm_host_signal(port.set, 0, NULL));
}

static void await_signal(port_t port)
{
    ccomm_ticket_t ticket;
    check_ok(ccomm_host_wait(port.set, 0, &ticket));
    check_ok(ccomm_ticket_wait(ticket));
}

/* Gives a time before which no rank has gone on. */
static uint64_t start_together(rank_t *rank)
{
    uint64_t start = cc_now();
    ranks_broadcast(rank, 0, &start, sizeof start);
    ranks_meet(rank);
    return start;
}

static void nodes_share_no_mappings(rank_t *rank)
{
    ccomm_memory_t *mine = new_region(rank, CCOMM_MEMORY_DEVICE);
    port_t near, far;
    check_ok(open_channel(rank, rank->index ^ 1, CCOMM_CHANNEL_PORT, mine, &near));
    check_equal(link_of(near), CCOMM_LINK_DMA);
    check_fails(open_channel(rank, rank->index ^ 2, CCOMM_CHANNEL_MEMORY, NULL, &far),
                CCOMM_ERR_UNSUPPORTED, "different nodes");
    check_ok(open_channel(rank, rank->index ^ 2, CCOMM_CHANNEL_AUTO, mine, &far));
    check_equal(link_of(far), CCOMM_LINK_MODELLED);
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check_ok(ccomm_memory_info(far.theirs, &info));
    check(!info.address && !info.host_address);
}

/* Rank 0 is at one end of every transfer, so its link takes the time of both parts. */
static void exchange_with_rank_0(rank_t *rank, bool is_inward)
{
    ccomm_memory_t *mine = new_region(rank, CCOMM_MEMORY_DEVICE);
    int count = rank->index == 0 ? 2 : 1;
    int first = rank->index == 0;
    port_t ports[2];
    for (int i = 0; i < count; i++)
        check_ok(open_channel(rank, first + i, CCOMM_CHANNEL_PORT, mine, &ports[i]));
    bool sends = (rank->index == 0) != is_inward;
    uint64_t start = start_together(rank);
    for (int i = 0; i < count; i++)
        sends ? put_and_signal(rank, ports[i], mine) : await_signal(ports[i]);
    ranks_meet(rank);
    check(cc_now() - start >= 2 * PART_TIME + LATENCY);
    for (int i = 0; i < count && !sends; i++)
        check_part(mine, first + i);

    cc_model_nic_t traffic = traffic_of(rank);
    check_equal((sends ? traffic.sent : traffic.received).bytes, count * (PART_BYTES + 8));
    check_equal((sends ? traffic.sent : traffic.received).messages, count * 2);
    check_equal((sends ? traffic.received : traffic.sent).bytes, 0);
}

static void senders_share_the_receivers_rate(rank_t *rank)
{
    exchange_with_rank_0(rank, true);
}

static void receivers_share_the_senders_rate(rank_t *rank)
{
    exchange_with_rank_0(rank, false);
}

static void a_get_takes_a_round_trip(rank_t *rank)
{
    ccomm_memory_t *mine = new_region(rank, CCOMM_MEMORY_DEVICE);
    port_t port;
    check_ok(open_channel(rank, rank->peer, CCOMM_CHANNEL_PORT, mine, &port));
    uint64_t start = start_together(rank);
    ccomm_page_t page = part_of(rank->peer);
    ccomm_ticket_t ticket;
    check_ok(ccomm_host_get(port.set, 0, mine, port.theirs, &page, 1, &ticket));
    check_ok(ccomm_ticket_wait(ticket));
    check(cc_now() - start >= PART_TIME + 2 * LATENCY);
    check_part(mine, rank->peer);
}

static void without_gpudirect_only_host_memory_is_carried(rank_t *rank)
{
    const ccomm_memory_kind_t kinds[] = {CCOMM_MEMORY_HOST, CCOMM_MEMORY_DEVICE};
    for (int i = 0; i < 2; i++) {
        ccomm_memory_t *mine = new_region(rank, kinds[i]);
        port_t port;
        check_ok(open_channel(rank, rank->peer, CCOMM_CHANNEL_PORT, mine, &port));
        ranks_meet(rank);
        put_and_signal(rank, port, mine);
        await_signal(port);
        check_part(mine, rank->peer);
    }
    /* A CPU rank's device memory is host memory. */
    check_equal(traffic_of(rank).received.bytes / PART_BYTES, rank->on_gpu ? 1 : 2);
}

static void connect_with(rank_t *rank, const char *model)
{
    cc_settings_t *settings = &context_of(rank)->settings;
    snprintf(settings->network_model, sizeof settings->network_model, "%s", model);
    ranks_connect(rank);
}

static void ranks_must_agree(rank_t *rank)
{
    port_t port;
    connect_with(rank, rank->index ? "10us,1GB/s" : "");
    check_fails(open_channel(rank, rank->peer, CCOMM_CHANNEL_PORT, NULL, &port), CCOMM_ERR_MISMATCH,
                "\"off\"*the same CCOMM_NETWORK_MODEL");
    connect_with(rank, rank->index ? "10us,1GB/s" : "10us,1Gb/s");
    check_fails(open_channel(rank, rank->peer, CCOMM_CHANNEL_PORT, NULL, &port), CCOMM_ERR_MISMATCH,
                "0.125 GB/s*the same CCOMM_NETWORK_MODEL");
    connect_with(rank, rank->index ? "10us,1GB/s" : "8 Gbps, 0.01 ms");
    check_ok(open_channel(rank, rank->peer, CCOMM_CHANNEL_PORT, NULL, &port));
}

static void it_needs_peer_access(rank_t *rank)
{
    port_t port;
    check_fails(open_channel(rank, rank->peer, CCOMM_CHANNEL_PORT, NULL, &port),
                CCOMM_ERR_UNSUPPORTED, "CCOMM_PEER_ACCESS forbids");
}

static void a_config_cannot_force_it(rank_t *rank)
{
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.link = CCOMM_LINK_MODELLED;
    check_fails(ccomm_comm_create(rank->context, &config, &rank->comm), CCOMM_ERR_INVALID,
                "set CCOMM_NETWORK_MODEL");
}

static void a_bad_value_fails_the_context(rank_t *rank)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    check_fails(ccomm_context_create(&config, &rank->context), CCOMM_ERR_INVALID,
                "CCOMM_NETWORK_MODEL is \"10us\"");
}

static const rank_test_t tests[] = {
    {RANK_TEST(nodes_share_no_mappings), .ranks = 4,
     .environment = "CCOMM_RANKS_PER_NODE=2 CCOMM_NETWORK_MODEL=10us,1GB/s"},
    {RANK_TEST(senders_share_the_receivers_rate), .ranks = 3, MODEL("5ms,100MB/s")},
    {RANK_TEST(receivers_share_the_senders_rate), .ranks = 3, MODEL("5ms,100MB/s")},
    {RANK_TEST(a_get_takes_a_round_trip), MODEL("5ms,100MB/s")},
    {RANK_TEST(without_gpudirect_only_host_memory_is_carried), MODEL("10us,1GB/s,host")},
    {RANK_TEST(ranks_must_agree), .flags = RANKS_NO_COMM, .environment = NODES},
    {RANK_TEST(it_needs_peer_access), MODEL("10us,1GB/s CCOMM_PEER_ACCESS=0")},
    {RANK_TEST(a_config_cannot_force_it), .flags = RANKS_NO_COMM},
    {RANK_TEST(a_bad_value_fails_the_context), .flags = RANKS_NO_CONTEXT, MODEL("10us")},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
