/*
 * Two ranks bounce an array over a memory channel, and each adds 1 to it on every turn. The peer's
 * memory is mapped, so a kernel can store its results there directly.
 */
#include "two_ranks.h"

enum {
    WORDS = 1000,
    TURNS = 200,
};

typedef struct game {
    ccomm_channel_t channel;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    int rank;
} game_t;

CCOMM_INLINE void play(game_t game)
{
    ccomm_team_t block = ccomm_team_block();
    const uint32_t *mine = (const uint32_t *)game.mine.address;
    uint32_t *theirs = (uint32_t *)game.theirs.address;
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % 2 != game.rank) {
            if (ccomm_wait(block, game.channel) != CCOMM_OK)
                return; /* The host reads why from the communicator. */
            continue;
        }
        for (uint32_t i = block.rank; i < WORDS; i += block.size)
            theirs[i] = mine[i] + 1;
        /* The signal covers the stores of the whole block. */
        if (ccomm_signal(block, game.channel) != CCOMM_OK)
            return;
    }
}

static void run_rank(const rank_t *rank)
{
    uint32_t words[WORDS];
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = rank->number == 0 ? i * i : 0;
    ccomm_memory_t *mine;
    check(ccomm_memory_alloc(rank->context, sizeof words, CCOMM_MEMORY_DEVICE, &mine));
    check(ccomm_memory_write(mine, 0, words, sizeof words));

    /* If a request fails, so does its batch. */
    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *channels;
    check(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, mine);
    ccomm_setup_import(setup, rank->peer, &theirs);
    ccomm_setup_memory_channels(setup, rank->peer, 1, &channels);
    check(ccomm_setup_finish(setup));

    game_t game;
    game.rank = rank->number;
    check(ccomm_channel_set_handle(channels, 0, &game.channel));
    check(ccomm_memory_ref(mine, &game.mine));
    check(ccomm_memory_ref(theirs, &game.theirs));
    RUN(rank, play, game);
    check(ccomm_comm_error(rank->comm, NULL));

    /* The last turn wrote to rank 0, and the one before it to rank 1. */
    check(ccomm_memory_read(mine, 0, words, sizeof words));
    for (uint32_t i = 0; i < WORDS; i++)
        require(words[i] == i * i + TURNS - (uint32_t)rank->number, "a word is wrong");
}

int main(void)
{
    return run_two_ranks();
}
