/*
 * One port whose requests go by dma or by tcp, as their memory allows. Each rank's thread makes the
 * calls that a kernel would.
 */
#include <ccomm/device.h>

#include <stdlib.h>
#include <string.h>

#include "support/ranks.h"

enum {
    BYTES = 1 << 20,
    ROUNDS = 40,
};

typedef struct shared {
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    ccomm_ref_t local;
    ccomm_ref_t remote;
} shared_t;

static ccomm_channel_t connect_sharing(rank_t *rank, shared_t *regions, int count)
{
    ccomm_channel_config_t config = CCOMM_CHANNEL_CONFIG_INIT;
    config.kind = CCOMM_CHANNEL_PORT;
    ccomm_channel_set_t *set;
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_channels(setup, rank->peer, &config, &set);
    for (int i = 0; i < count; i++) {
        ccomm_setup_share(setup, rank->peer, regions[i].mine);
        ccomm_setup_import(setup, rank->peer, &regions[i].theirs);
    }
    check_ok(ccomm_setup_finish(setup));
    for (int i = 0; i < count; i++) {
        check_ok(ccomm_memory_ref(regions[i].mine, &regions[i].local));
        check_ok(ccomm_memory_ref(regions[i].theirs, &regions[i].remote));
    }
    ccomm_channel_t channel;
    check_ok(ccomm_channel_set_handle(set, 0, &channel));
    return channel;
}

/* The order runs through the other process, where ThreadSanitizer cannot follow it. */
__attribute__((no_sanitize("thread"))) static void check_filled(const shared_t *region,
                                                                size_t bytes, int round)
{
    const volatile unsigned char *data = region->local.address;
    for (size_t left = bytes; left > 0; left--)
        check(data[left - 1] == round);
}

/* The small put and its signal take one link, and would overtake the large put on the other. */
static void signal_covers_puts_on_both_links(rank_t *rank)
{
    static uint64_t plain[BYTES / sizeof(uint64_t)];
    shared_t regions[2];
    check_ok(ccomm_memory_register(rank->context, plain, BYTES, &regions[0].mine));
    check_ok(ccomm_memory_alloc(rank->context, BYTES, CCOMM_MEMORY_HOST, &regions[1].mine));
    ccomm_channel_t channel = connect_sharing(rank, regions, 2);
    check(!regions[0].remote.address && regions[1].remote.address);

    ccomm_team_t team = ccomm_team_thread();
    for (int round = 1; round <= ROUNDS; round++) {
        const shared_t *large = &regions[round % 2];
        const shared_t *small = &regions[1 - round % 2];
        if (rank->index == 0) {
            memset(large->local.address, round, BYTES);
            memset(small->local.address, round, 1);
            check_ok(ccomm_put(team, channel, large->remote, large->local, BYTES));
            check_ok(ccomm_put_signal(team, channel, small->remote, small->local, 1));
            check_ok(ccomm_wait(team, channel));
            check_ok(ccomm_flush(team, channel));
        } else {
            check_ok(ccomm_wait(team, channel));
            check_filled(large, BYTES, round);
            check_filled(small, 1, round);
            check_ok(ccomm_signal(team, channel));
        }
    }
    ranks_meet(rank);
}

int main(int argc, char **argv)
{
    static const rank_test_t tests[] = {
        {RANK_TEST(signal_covers_puts_on_both_links),
         .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU},
        {0},
    };
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
