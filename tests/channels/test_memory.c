/* The kinds of memory that channels can name, and where a channel keeps its own words. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "channels/model.h"
#include "channels/suites.h"

#define FOUR_GIB ((uint64_t)1 << 32)

static void exchange_everything(rank_t *rank, pair_options_t options)
{
    options.count = 3;
    options.packet_bytes = 8192;
    pair_t pair = pair_open(rank, options);
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 20);
    add_exchange(script, &pair, 4099);
    add_packet_exchange(script, &pair, 4099);
    script_run(&pair, &three_blocks, script);
    ranks_meet(rank);
    pair_check_copies(&pair);
}

static void regions_can_be_host_memory(rank_t *rank)
{
    exchange_everything(rank, (pair_options_t){.region_kind = CCOMM_MEMORY_HOST});
}

static void signals_and_packets_can_lie_in_host_memory(rank_t *rank)
{
    exchange_everything(rank, (pair_options_t){.signal_memory = CCOMM_MEMORY_HOST,
                                               .buffer_memory = CCOMM_MEMORY_HOST});
}

static void each_end_chooses_its_own_options(rank_t *rank)
{
    ccomm_memory_kind_t mine = rank->index == 0 ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE;
    exchange_everything(rank, (pair_options_t){.region_kind = mine,
                                               .signal_memory = mine,
                                               .buffer_memory = mine,
                                               .ring_depth = rank->index == 0 ? 2 : 64,
                                               .own_queue = rank->index});
}

static void ports_can_own_their_queues(rank_t *rank)
{
    exchange_everything(rank, (pair_options_t){.own_queue = 1});
}

static void rank_can_be_its_own_peer(rank_t *rank)
{
    exchange_everything(rank, (pair_options_t){.with_self = true});
}

static void *map_anonymous(void *address, size_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *mapping = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    check(mapping != MAP_FAILED);
    return mapping;
}

static void registered_host_memory_is_a_source_and_a_target(rank_t *rank)
{
    enum {
        SKEW = 40
    };
    char *mapping = map_anonymous(NULL, REGION_BYTES + SKEW);
    pair_t pair = pair_open_registered(rank, mapping + SKEW, REGION_BYTES);
    pair_check_copies(&pair);
    pair_close(&pair);
    munmap(mapping, REGION_BYTES + SKEW);
}

/* The peer's region is the library's, so this needs no mapping of the registered one. */
static void registered_host_memory_is_a_local_end_in_any_process(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    void *mapping = map_anonymous(NULL, REGION_BYTES);
    ccomm_memory_t *registered;
    pair_t view = pair;
    check_ok(ccomm_memory_register(rank->context, mapping, REGION_BYTES, &registered));
    check_ok(ccomm_memory_ref(registered, &view.local));
    ranks_meet(rank);

    script_t *script = script_new(&pair);
    add_fill(script, &view, SOURCE, 4099);
    add_copy(script, &view, OP_PUT, INBOX, SOURCE, 4099);
    add_handshake(script);
    add_verify(script, &pair, INBOX, 4099);
    add_copy(script, &view, OP_GET, INBOX, FETCHED, 4099);
    add_handshake(script);
    add_verify(script, &view, FETCHED, 4099)->value = pattern_of(rank->index);
    script_run(&pair, &one_block, script);
    ranks_meet(rank);
    check_ok(ccomm_memory_close(registered));
    munmap(mapping, REGION_BYTES);
}

static void host_memory_mapped_anew_at_one_address_is_not_confused(rank_t *rank)
{
    void *mapping = map_anonymous(NULL, REGION_BYTES);
    for (int i = 0; i < 3; i++) {
        pair_t pair = pair_open_registered(rank, mapping, REGION_BYTES);
        pair_check_copies(&pair);
        pair_close(&pair);
        if (rank->index == 0)
            map_anonymous(mapping, REGION_BYTES);
    }
    munmap(mapping, REGION_BYTES);
}

static void unregistered_memory_serves_a_memory_channel(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    pair.local = ccomm_local(pair.local.address);
    pair_exchange(&pair, &one_block, 3);
}

static void import_outlives_the_region_that_its_owner_closed(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    region_reset(&pair);
    if (rank->index == 1)
        check_ok(ccomm_memory_close(pair.mine));
    ranks_meet(rank);
    if (rank->index == 1)
        return;
    script_t *script = script_new(&pair);
    add_copy(script, &pair, OP_GET, SOURCE, FETCHED, 4099);
    ADD(script, OP_FLUSH);
    add_verify(script, &pair, FETCHED, 4099);
    script_run(&pair, &one_block, script);
}

enum {
    HUGE_EDGE = 32 << 20
};
#define HUGE_BYTES (FOUR_GIB + HUGE_EDGE)

/* The middle is one piece mapped over and over, so that writing it all needs little memory. */
static char *map_huge(void)
{
    char *mapping = map_anonymous(NULL, HUGE_BYTES);
    int piece = memfd_create("piece", MFD_CLOEXEC);
    check(piece >= 0 && ftruncate(piece, HUGE_EDGE) == 0);
    for (uint64_t at = HUGE_EDGE; at < FOUR_GIB - HUGE_EDGE; at += HUGE_EDGE)
        check(mmap(mapping + at, HUGE_EDGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, piece,
                   0) != MAP_FAILED);
    close(piece);
    return mapping;
}

static void with_huge_regions(rank_t *rank, void (*body)(const pair_t *pair))
{
    if (rank->mixed)
        rank_skip(rank, "it would pin 8 GiB of host memory");
    if (rank->on_gpu) {
        ccomm_memory_t *region = region_alloc(rank, HUGE_BYTES, CCOMM_MEMORY_DEVICE);
        pair_t pair = pair_open(rank, (pair_options_t){.region = region});
        body(&pair);
        return;
    }
    char *mapping = map_huge();
    pair_t pair = pair_open_registered(rank, mapping, HUGE_BYTES);
    body(&pair);
    pair_close(&pair);
    munmap(mapping, HUGE_BYTES);
}

static void copy_at_huge_offsets(const pair_t *pair)
{
    const uint64_t source = FOUR_GIB + 8192, inbox = FOUR_GIB - 2000, fetched = FOUR_GIB + 16385;
    const ccomm_ref_t flag = ccomm_ref_at(pair->local, FOUR_GIB + 32768);
    script_t *script = script_new(pair);
    add_fill(script, pair, source, 4099);
    add_copy(script, pair, OP_PUT, inbox, source, 4099);
    add_copy(script, pair, OP_PUT_VALUE, flag.offset, 0, 0)->value = 1;
    ADD(script, OP_WAIT_UNTIL, .local = flag, .value = 1);
    add_verify(script, pair, inbox, 4099);
    add_copy(script, pair, OP_GET, source, fetched, 4099);
    add_handshake(script);
    add_verify(script, pair, fetched, 4099);
    /* Where an offset cut to 32 bits would have landed. */
    ADD(script, OP_VERIFY, .local = pair->local, .bytes = 40000, .repeats_value = true);
    script_run(pair, &one_block, script);
}

static void offsets_above_4_gib_land_correctly(rank_t *rank)
{
    with_huge_regions(rank, copy_at_huge_offsets);
}

static void copy_huge_size(const pair_t *pair)
{
    const uint64_t marks[] = {0, FOUR_GIB - 4096, FOUR_GIB};
    const uint64_t bytes = FOUR_GIB + 4096;
    script_t *script = script_new(pair);
    if (pair->rank->index == 0) {
        for (size_t i = 0; i < COUNT(marks); i++)
            add_fill(script, pair, marks[i], 4096)->value = i;
        add_fill(script, pair, bytes, 4096);
        add_copy(script, pair, OP_PUT_SIGNAL, 0, 0, bytes);
        ADD(script, OP_FLUSH);
        script_run(pair, &one_block, script);
        ranks_meet(pair->rank);
        return;
    }
    ADD(script, OP_WAIT);
    for (size_t i = 0; i < COUNT(marks); i++)
        add_verify(script, pair, marks[i], 4096)->value = i;
    add_local(script, pair, OP_VERIFY, bytes, 4096)->repeats_value = true;
    ranks_meet(pair->rank);
    script_run(pair, &one_block, script);
}

static void size_above_4_gib_lands_correctly(rank_t *rank)
{
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    rank_skip(rank, "a sanitizer would shadow all 8 GiB");
#endif
    if (!rank->on_gpu && rank_rounds(rank, 100) < 100)
        rank_skip(rank, "--scale asks for a short run");
    /* Touching this much takes a busy machine longer than any usual wait. The hang bound holds. */
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    with_huge_regions(rank, copy_huge_size);
}

const rank_test_t memory_tests[] = {
    {RANK_TEST(regions_can_be_host_memory), .kinds = BOTH_KINDS},
    {RANK_TEST(signals_and_packets_can_lie_in_host_memory), .kinds = BOTH_KINDS},
    {RANK_TEST(each_end_chooses_its_own_options), .kinds = BOTH_KINDS},
    {RANK_TEST(ports_can_own_their_queues), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(rank_can_be_its_own_peer), .kinds = BOTH_KINDS},
    {RANK_TEST(registered_host_memory_is_a_source_and_a_target), .kinds = BOTH_KINDS},
    {RANK_TEST(registered_host_memory_is_a_local_end_in_any_process), .kinds = BOTH_KINDS},
    {RANK_TEST(host_memory_mapped_anew_at_one_address_is_not_confused), .kinds = BOTH_KINDS},
    {RANK_TEST(unregistered_memory_serves_a_memory_channel), .kinds = CCOMM_CHANNEL_MEMORY},
    {RANK_TEST(import_outlives_the_region_that_its_owner_closed), .kinds = CCOMM_CHANNEL_MEMORY},
    {RANK_TEST(offsets_above_4_gib_land_correctly), .kinds = BOTH_KINDS},
    {RANK_TEST(size_above_4_gib_lands_correctly), .kinds = BOTH_KINDS},
    {0},
};
