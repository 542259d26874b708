/* Regions as the host sees them. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "core/suites.h"
#include "core/wire.h"

static void check_reads_and_writes(ccomm_memory_t *memory, size_t bytes)
{
    char text[6];
    check_ok(ccomm_memory_write(memory, bytes - sizeof text, "ccomm", sizeof text));
    check_fails(ccomm_memory_write(memory, bytes - 5, "wrong", sizeof text), CCOMM_ERR_RANGE,
                "pass the end");
    check_fails(ccomm_memory_read(memory, SIZE_MAX, text, 2), CCOMM_ERR_RANGE, "pass the end");
    check_ok(ccomm_memory_write(memory, bytes, NULL, 0));
    check_ok(ccomm_memory_read(memory, bytes - sizeof text, text, sizeof text));
    check(strcmp(text, "ccomm") == 0);
}

static void allocation_starts_as_zeros_and_describes_itself(rank_t *rank)
{
    enum {
        BYTES = 4099
    };
    static const char zeros[BYTES];
    for (int round = 0; round < 4; round++) {
        ccomm_memory_kind_t kind = round % 2 ? CCOMM_MEMORY_HOST : CCOMM_MEMORY_DEVICE;
        bool on_gpu = rank->on_gpu && kind == CCOMM_MEMORY_DEVICE;
        ccomm_memory_t *memory = alloc_region(rank, BYTES, kind);
        ccomm_memory_info_t info = region_info(memory);
        check(info.address && info.bytes == BYTES && info.peer == -1);
        check_equal(info.kind, on_gpu ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST);
        check_equal(info.host_address == NULL, on_gpu);
        ccomm_ref_t ref = region_ref(memory);
        check(ref.address == info.address && ref.bytes == BYTES && ref.key != 0);

        char contents[BYTES];
        check_ok(ccomm_memory_read(memory, 0, contents, BYTES));
        check(memcmp(contents, zeros, BYTES) == 0);
        check_reads_and_writes(memory, BYTES);
        check_ok(ccomm_memory_close(memory));
    }
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    check_ok(ccomm_context_trim(rank->context));
    check_ok(ccomm_context_info(rank->context, &info));
    check(info.device_kind == rank->device_kind && *info.device_name && info.retired_bytes == 0);
}

static void registration_names_the_callers_bytes_and_leaves_them(rank_t *rank)
{
    char *bytes = calloc(1, 100);
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_register(rank->context, bytes + 3, 19, &memory));
    ccomm_memory_info_t info = region_info(memory);
    check(info.host_address == bytes + 3 && info.bytes == 19 && info.kind == CCOMM_MEMORY_HOST);
    check_reads_and_writes(memory, 19);
    check_ok(ccomm_memory_close(memory));
    check(strcmp(bytes + 16, "ccomm") == 0);
    free(bytes);
}

static ccomm_memory_t *trade_regions(rank_t *rank, ccomm_memory_t *mine)
{
    ccomm_memory_t *theirs;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_share(setup, rank->peer, mine));
    check_ok(ccomm_setup_import(setup, rank->peer, &theirs));
    check_ok(ccomm_setup_finish(setup));
    check_equal(region_info(theirs).peer, rank->peer);
    return theirs;
}

static void registered_host_memory_maps_only_within_its_process(rank_t *rank)
{
    char *bytes = calloc(1, 100);
    ccomm_memory_t *mine;
    check_ok(ccomm_memory_register(rank->context, bytes, 100, &mine));
    ccomm_memory_t *theirs = trade_regions(rank, mine);
    check_equal(region_info(theirs).bytes, 100);
    check_equal(region_info(theirs).address == NULL, rank->own_process);
    if (rank->own_process)
        check_fails(ccomm_memory_write(theirs, 0, "", 1), CCOMM_ERR_UNSUPPORTED, "not mapped");
    else
        check_reads_and_writes(theirs, 100);
    check_ok(ccomm_memory_close(theirs));
    ranks_meet(rank);
    check_ok(ccomm_memory_close(mine));
    free(bytes);
}

static void import_outlives_its_exporter(rank_t *rank)
{
    ccomm_memory_t *mine = alloc_region(rank, 100, CCOMM_MEMORY_DEVICE);
    check_ok(ccomm_memory_write(mine, 0, "kept", 5));
    ccomm_memory_t *theirs = trade_regions(rank, mine);
    ranks_meet(rank);
    if (rank->index == 1 && rank->own_process)
        rank_end(rank, RANK_IS_KILLED);
    if (rank->index == 1) {
        check_ok(ccomm_context_destroy(rank->context));
        rank->context = NULL;
        rank->comm = NULL;
        return;
    }
    if (rank->own_process)
        rank_await_end(1);
    ranks_meet(rank);
    char text[5];
    check_ok(ccomm_memory_read(theirs, 0, text, sizeof text));
    check(strcmp(text, "kept") == 0);
    check_reads_and_writes(theirs, 100);
}

/* Posts puts of the whole source, and neither flushes nor waits. */
static void post_puts(const wire_t *wire)
{
    ccomm_channel_t channel = first_channel(wire->set);
    ccomm_ref_t inbox = ccomm_ref_at(region_ref(wire->theirs), WIRE_BYTES);
    ccomm_ref_t source = region_ref(wire->mine);
    for (int i = 0; i < 200; i++)
        check_equal(ccomm_put_signal(ccomm_team_thread(), channel, inbox, source, WIRE_BYTES),
                    CCOMM_OK);
}

static void closing_a_region_under_requests_finishes_or_fails_them(rank_t *rank)
{
    for (int round = 0; round < 20; round++) {
        wire_t wire = wire_open(rank, rank->peer);
        if (rank->index == 0) {
            post_puts(&wire);
            check_ok(ccomm_memory_close(round % 2 ? wire.mine : wire.theirs));
            ccomm_status_t status = ccomm_flush(ccomm_team_thread(), first_channel(wire.set));
            if (status != CCOMM_OK)
                check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID,
                            "key was released");
        }
        ranks_meet(rank);
        check_ok(ccomm_channel_set_close(wire.set));
    }
}

static void closing_a_set_under_requests_leaves_the_next_one_clean(rank_t *rank)
{
    for (int round = 0; round < 20; round++) {
        wire_t wire = wire_open(rank, rank->peer);
        check_equal(ccomm_poll(ccomm_team_thread(), first_channel(wire.set)), CCOMM_PENDING);
        wires_check(rank, &wire, 1);
        ranks_meet(rank);
        post_puts(&wire);
        wire_close(&wire);
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void regions_beyond_the_keys_are_refused_and_keys_are_reused(rank_t *rank)
{
    static ccomm_memory_t *regions[CCOMM_MAX_REGIONS];
    ccomm_memory_t *whole = alloc_region(rank, 8, CCOMM_MEMORY_HOST);
    void *address = region_info(whole).host_address;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    for (int i = 1; i < CCOMM_MAX_REGIONS; i++) {
        check_ok(ccomm_setup_share(setup, 0, whole));
        check_ok(ccomm_setup_import(setup, 0, &regions[i]));
    }
    check_ok(ccomm_setup_finish(setup));
    check_fails(ccomm_memory_register(rank->context, address, 8, regions), CCOMM_ERR_LIMIT,
                "65535 regions");

    ccomm_channel_set_t *set;
    setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_memory_channels(setup, 0, 1, &set));
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_LIMIT, "65535 regions");

    uint32_t old_key = region_ref(regions[1]).key;
    check_ok(ccomm_memory_close(regions[1]));
    check_ok(ccomm_memory_register(rank->context, address, 8, &regions[1]));
    check(region_ref(regions[1]).key != old_key);
    for (int i = 1; i < CCOMM_MAX_REGIONS; i++)
        check_ok(ccomm_memory_close(regions[i]));
    wire_t wire = wire_open(rank, 0);
    wires_check(rank, &wire, 1);
}

/* Such siblings can neither trace each other nor open each other's descriptors. */
static void unprivileged_siblings_share_memory(rank_t *rank)
{
    enum {
        NOBODY = 65534
    };
    bool dropped = geteuid() == 0 && seteuid(NOBODY) == 0;
    if (geteuid() == 0)
        rank_skip(rank, "root cannot become another user here");
    check_equal(prctl(PR_SET_DUMPABLE, 0), 0);
    ranks_connect(rank);
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);

    /* LeakSanitizer traces the process as it exits. */
    check(!dropped || seteuid(0) == 0);
    check_equal(prctl(PR_SET_DUMPABLE, 1), 0);
}

const rank_test_t memory_tests[] = {
    {RANK_TEST(allocation_starts_as_zeros_and_describes_itself), .ranks = 1,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(registration_names_the_callers_bytes_and_leaves_them), .ranks = 1,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(registered_host_memory_maps_only_within_its_process)},
    {RANK_TEST(import_outlives_its_exporter)},
    {RANK_TEST(closing_a_region_under_requests_finishes_or_fails_them), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_CPU, .environment = "CCOMM_LINK=dma"},
    {RANK_TEST(closing_a_set_under_requests_leaves_the_next_one_clean), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_CPU, .environment = "CCOMM_LINK=dma"},
    {RANK_TEST(regions_beyond_the_keys_are_refused_and_keys_are_reused), .ranks = 1,
     .flags = RANKS_ONLY_CPU | RANKS_ONLY_THREADS},
    {RANK_TEST(unprivileged_siblings_share_memory), .kinds = BOTH_KINDS,
     .flags = RANKS_NO_COMM | RANKS_FRESH | RANKS_ONLY_CPU | RANKS_ONLY_PROCESSES},
    {0},
};
