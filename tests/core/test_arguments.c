/* Bad arguments other than handles, and structs from older and newer programs. */
#include <limits.h>
#include <string.h>

#include "core/suites.h"
#include "core/wire.h"

#define check_invalid(call, mention) check_fails(call, CCOMM_ERR_INVALID, mention)

/* The request fails, and so does its batch, which it names as `setup`. */
#define check_fails_its_batch(request, status, mention)          \
    do {                                                         \
        ccomm_setup_t *setup = begin_batch(rank, 0);             \
        check_fails(request, status, mention);                   \
        check_fails(ccomm_setup_finish(setup), status, mention); \
    } while (0)

static void null_pointer_is_named(rank_t *rank)
{
    int word = 0;
    ccomm_memory_t *memory = alloc_region(rank, 8, CCOMM_MEMORY_DEVICE);
    check_invalid(ccomm_device_count(CCOMM_DEVICE_CPU, NULL), "`count` is null");
    check_invalid(ccomm_context_create(NULL, NULL), "`context` is null");
    check_invalid(ccomm_launcher_info(NULL), "is null");
    check_invalid(ccomm_id_create(NULL), "`id` is null");
    check_invalid(ccomm_id_discard(NULL), "`id` is null");
    check_invalid(ccomm_comm_create(rank->context, NULL, NULL), "`comm` is null");
    check_invalid(ccomm_comm_start(rank->context, NULL, NULL), "`comm` is null");
    check_invalid(ccomm_comm_rank(rank->comm, NULL), "`rank` is null");
    check_invalid(ccomm_comm_size(rank->comm, NULL), "`size` is null");
    check_invalid(ccomm_comm_rank_info(rank->comm, 0, NULL), "is null");
    check_invalid(ccomm_comm_send(rank->comm, 0, 0, NULL, 1), "`data` is null");
    check_invalid(ccomm_comm_receive(rank->comm, 0, 0, NULL, 1), "`data` is null");
    check_invalid(ccomm_comm_all_gather(rank->comm, NULL, &word, 1), "`mine` is null");
    check_invalid(ccomm_comm_all_gather(rank->comm, &word, NULL, 1), "`all` is null");
    check_invalid(ccomm_memory_alloc(rank->context, 8, CCOMM_MEMORY_HOST, NULL),
                  "`memory` is null");
    check_invalid(ccomm_memory_register(rank->context, &word, 1, NULL), "`memory` is null");
    check_invalid(ccomm_memory_register(rank->context, NULL, 1, &memory), "null address");
    check_invalid(ccomm_memory_write(memory, 0, NULL, 1), "`data` is null");
    check_invalid(ccomm_memory_read(memory, 0, NULL, 1), "`data` is null");
    check_invalid(ccomm_block_barrier_create(rank->comm, 1, NULL), "`barrier` is null");
    check_invalid(ccomm_setup_begin(rank->comm, 0, NULL), "`setup` is null");
    check_fails_its_batch(ccomm_setup_share(setup, 0, NULL), CCOMM_ERR_INVALID, "is null");
    check_fails_its_batch(ccomm_setup_import(setup, 0, NULL), CCOMM_ERR_INVALID, "is null");
    check_fails_its_batch(ccomm_setup_channels(setup, 0, NULL, NULL), CCOMM_ERR_INVALID, "is null");
    check_fails_its_batch(ccomm_setup_packet_buffer(setup, 0, 8, NULL, NULL), CCOMM_ERR_INVALID,
                          "is null");
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void bad_rank_is_refused_with_the_valid_ones(rank_t *rank)
{
    static const int ranks[] = {-1, 2, INT_MAX, INT_MIN};
    ccomm_memory_t *memory = alloc_region(rank, 8, CCOMM_MEMORY_DEVICE);
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_channel_set_t *set;
    ccomm_packet_buffer_t *buffer;
    ccomm_comm_t *comm;
    const char *valid = "0 to 1";
    for (const int *bad = ranks; bad < ranks + COUNT_OF(ranks); bad++) {
        ccomm_comm_config_t config = {sizeof config, *bad, .size = 2, .address = "127.0.0.1:1"};
        check_fails(ccomm_comm_create(rank->context, &config, &comm), CCOMM_ERR_RANGE, valid);
        check_fails(ccomm_comm_rank_info(rank->comm, *bad, &info), CCOMM_ERR_RANGE, valid);
        check_fails(ccomm_comm_send(rank->comm, *bad, 0, &info, 1), CCOMM_ERR_RANGE, valid);
        check_fails(ccomm_comm_receive(rank->comm, *bad, 0, &info, 1), CCOMM_ERR_RANGE, valid);
        check_fails_its_batch(ccomm_setup_share(setup, *bad, memory), CCOMM_ERR_RANGE, valid);
        check_fails_its_batch(ccomm_setup_import(setup, *bad, &memory), CCOMM_ERR_RANGE, valid);
        check_fails_its_batch(ccomm_setup_memory_channels(setup, *bad, 1, &set), CCOMM_ERR_RANGE,
                              valid);
        check_fails_its_batch(ccomm_setup_port_channels(setup, *bad, 1, &set), CCOMM_ERR_RANGE,
                              valid);
        check_fails_its_batch(ccomm_setup_packet_buffer(setup, *bad, 8, NULL, &buffer),
                              CCOMM_ERR_RANGE, valid);
    }
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
}

static void bad_context_or_communicator_config_is_named(rank_t *rank)
{
#define CONTEXT_WITH(...) &(ccomm_context_config_t){sizeof(ccomm_context_config_t), __VA_ARGS__}
#define COMM_WITH(...) &(ccomm_comm_config_t){sizeof(ccomm_comm_config_t), __VA_ARGS__}
    ccomm_context_t *context = NULL;
    ccomm_comm_t *comm = NULL;
    int count;
    check_invalid(ccomm_device_count(99, &count), "kind 99");
    check_invalid(ccomm_context_create(CONTEXT_WITH(.device_kind = 99), &context), "kind 99");
    check_fails(ccomm_context_create(CONTEXT_WITH(.device_index = -1), &context), CCOMM_ERR_RANGE,
                "index -1");
    check_invalid(ccomm_context_create(CONTEXT_WITH(.log_level = 99), &context), "log_level 99");
    check_invalid(ccomm_context_create(CONTEXT_WITH(.proxy = 3), &context), "proxy 3");

    static const ccomm_id_t blank;
    context = rank->context;
    check_invalid(ccomm_comm_create(context, COMM_WITH(.link = 99), &comm), "link 99");
    check_invalid(ccomm_comm_create(context, COMM_WITH(.ranks_per_node = -1), &comm),
                  "per_node is -1");
    check_invalid(ccomm_comm_create(context, COMM_WITH(.size = -1, .id = &blank), &comm),
                  "size is -1");
    check_invalid(ccomm_comm_create(context, COMM_WITH(.size = 1, .id = &blank), &comm),
                  "id is damaged");
    check_invalid(ccomm_comm_create(
                      context, COMM_WITH(.size = 1, .id = &blank, .address = "127.0.0.1:1"), &comm),
                  "more than one");
    check(!comm);
}

static void bad_channel_config_is_named(rank_t *rank)
{
    static const struct {
        ccomm_channel_config_t config;
        ccomm_status_t status;
        const char *mention;
    } cases[] = {
        {{.kind = 3}, CCOMM_ERR_INVALID, "kind 3"},
        {{.count = -1}, CCOMM_ERR_INVALID, "count is -1"},
        {{.count = CCOMM_MAX_SET_CHANNELS + 1}, CCOMM_ERR_LIMIT, "1 to 4096"},
        {{.ring_depth = 1}, CCOMM_ERR_INVALID, "ring_depth is 1"},
        {{.ring_depth = 24}, CCOMM_ERR_INVALID, "power of two"},
        {{.ring_depth = INT_MIN}, CCOMM_ERR_INVALID, "ring_depth"},
        {{.ring_depth = 2 * CCOMM_MAX_RING_DEPTH}, CCOMM_ERR_LIMIT, "to 65536"},
        {{.signal_memory = 2}, CCOMM_ERR_INVALID, "signal_memory"},
        {{.buffer_memory = 2}, CCOMM_ERR_INVALID, "buffer_memory"},
    };
    ccomm_channel_set_t *set = NULL;
    ccomm_packet_buffer_t *buffer = NULL;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ccomm_channel_config_t config = cases[i].config;
        config.struct_size = sizeof config;
        check_fails_its_batch(ccomm_setup_channels(setup, 0, &config, &set), cases[i].status,
                              cases[i].mention);
        check_fails_its_batch(ccomm_setup_packet_buffer(setup, 0, 8, &config, &buffer),
                              cases[i].status, cases[i].mention);
    }
    check_fails_its_batch(ccomm_setup_memory_channels(setup, 0, 0, &set), CCOMM_ERR_INVALID,
                          "count is 0");
    check(!set && !buffer);
}

static void number_out_of_range_is_refused_with_its_limit(rank_t *rank)
{
    char byte = 0;
    size_t oversized = CCOMM_MAX_MESSAGE_BYTES + 1;
    check_fails(ccomm_comm_send(rank->comm, 0, 0, &byte, oversized), CCOMM_ERR_LIMIT, "64 MiB");
    check_fails(ccomm_comm_receive(rank->comm, 0, 0, &byte, oversized), CCOMM_ERR_LIMIT, "64 MiB");
    check_fails(ccomm_comm_all_gather(rank->comm, &byte, &byte, oversized), CCOMM_ERR_LIMIT,
                "64 MiB");
    check_invalid(ccomm_comm_set_timeout(rank->comm, 0), "CCOMM_NEVER");

    ccomm_memory_t *memory;
    check_invalid(ccomm_memory_alloc(rank->context, 0, CCOMM_MEMORY_HOST, &memory), "0 bytes");
    check_invalid(ccomm_memory_alloc(rank->context, 8, 2, &memory), "kind 2");
    check_fails(ccomm_memory_alloc(rank->context, SIZE_MAX, CCOMM_MEMORY_DEVICE, &memory),
                CCOMM_ERR_NO_MEMORY, "negative");
    check_invalid(ccomm_memory_register(rank->context, &byte, 0, &memory), "0 bytes");
    check_fails(ccomm_memory_register(rank->context, &byte, SIZE_MAX, &memory), CCOMM_ERR_RANGE,
                "address space");

    ccomm_block_barrier_t *barrier;
    ccomm_packet_buffer_t *buffer;
    check_invalid(ccomm_block_barrier_create(rank->comm, 0, &barrier), "at least 1");
    check_fails_its_batch(ccomm_setup_packet_buffer(setup, 0, 0, NULL, &buffer), CCOMM_ERR_INVALID,
                          "0 bytes");
    check_fails_its_batch(
        ccomm_setup_packet_buffer(setup, 0, CCOMM_MAX_PACKET_BYTES + 1, NULL, &buffer),
        CCOMM_ERR_LIMIT, "1 to 268435456");

    ccomm_channel_set_t *set = wire_open(rank, 0).set;
    ccomm_channel_t channel;
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_fails(ccomm_channel_set_handle(set, 1, &channel), CCOMM_ERR_RANGE, "channels 0 to 0");
    check_fails(ccomm_channel_set_info(set, -1, &info), CCOMM_ERR_RANGE, "channels 0 to 0");
}

static void only_an_open_region_of_the_context_can_be_shared(rank_t *rank)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    ccomm_context_t *other;
    ccomm_memory_t *foreign;
    check_ok(ccomm_context_create(&config, &other));
    check_ok(ccomm_memory_alloc(other, 8, CCOMM_MEMORY_HOST, &foreign));
    check_fails_its_batch(ccomm_setup_share(setup, 0, foreign), CCOMM_ERR_INVALID,
                          "another context");
    check_ok(ccomm_context_destroy(other));
    check_fails_its_batch(ccomm_setup_share(setup, 0, foreign), CCOMM_ERR_INVALID, "is closed");
    ccomm_memory_t *import = wire_open(rank, 0).theirs;
    check_fails_its_batch(ccomm_setup_share(setup, 0, import), CCOMM_ERR_INVALID, "only its owner");
}

static void uninitialised_struct_is_refused(rank_t *rank)
{
    static const size_t sizes[] = {0, 3, SIZE_MAX / 255 * 0xab};
    wire_t wire = wire_open(rank, 0);
    const char *remedy = "struct_size*_INIT";
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        void *sized = (size_t[64]){sizes[i]};
        ccomm_context_t *context;
        ccomm_comm_t *comm;
        check_invalid(ccomm_context_create(sized, &context), remedy);
        check_invalid(ccomm_context_info(rank->context, sized), remedy);
        check_invalid(ccomm_launcher_info(sized), remedy);
        check_invalid(ccomm_comm_create(rank->context, sized, &comm), remedy);
        check_invalid(ccomm_comm_rank_info(rank->comm, 0, sized), remedy);
        check_invalid(ccomm_comm_error(rank->comm, sized), remedy);
        check_invalid(ccomm_memory_info(wire.mine, sized), remedy);
        check_invalid(ccomm_channel_set_info(wire.set, 0, sized), remedy);
        check_fails_its_batch(ccomm_setup_channels(setup, 0, sized, &wire.set), CCOMM_ERR_INVALID,
                              remedy);
    }
}

static ccomm_status_t try_config(const rank_t *rank, const ccomm_channel_config_t *config)
{
    ccomm_channel_set_t *set;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    ccomm_setup_channels(setup, 0, config, &set);
    ccomm_status_t status = ccomm_setup_finish(setup);
    if (status == CCOMM_OK)
        check_equal(channel_info(set).count, config->count);
    return status;
}

static void smaller_struct_is_not_touched_past_its_end(rank_t *rank)
{
    ccomm_channel_config_t config = {offsetof(ccomm_channel_config_t, ring_depth), .count = 3,
                                     .ring_depth = -1};
    check_ok(try_config(rank, &config));
    ccomm_rank_info_t info = {offsetof(ccomm_rank_info_t, local_rank), .local_size = -7};
    check_ok(ccomm_comm_rank_info(rank->comm, 0, &info));
    check(info.node_count == 1 && info.local_size == -7);
}

static void larger_struct_works_unless_it_sets_an_unknown_field(rank_t *rank)
{
    struct {
        ccomm_channel_config_t known;
        uint64_t unknown;
    } config;
    memset(&config, 0, sizeof config);
    config.known.struct_size = sizeof config;
    config.known.count = 3;
    check_ok(try_config(rank, &config.known));
    config.unknown = 1;
    check_fails(try_config(rank, &config.known), CCOMM_ERR_MISMATCH, "does not know");

    struct {
        ccomm_rank_info_t known;
        uint64_t unknown;
    } info = {.known.struct_size = sizeof info, .unknown = 1};
    check_ok(ccomm_comm_rank_info(rank->comm, 0, &info.known));
    check(info.known.struct_size == sizeof info && info.known.local_size == 1 && !info.unknown);
}

const rank_test_t argument_tests[] = {
    {RANK_TEST(null_pointer_is_named), .ranks = 1},
    {RANK_TEST(bad_rank_is_refused_with_the_valid_ones)},
    {RANK_TEST(bad_context_or_communicator_config_is_named), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(bad_channel_config_is_named), .ranks = 1},
    {RANK_TEST(number_out_of_range_is_refused_with_its_limit), .ranks = 1},
    {RANK_TEST(only_an_open_region_of_the_context_can_be_shared), .ranks = 1},
    {RANK_TEST(uninitialised_struct_is_refused), .ranks = 1},
    {RANK_TEST(smaller_struct_is_not_touched_past_its_end), .ranks = 1},
    {RANK_TEST(larger_struct_works_unless_it_sets_an_unknown_field), .ranks = 1},
    {0},
};
