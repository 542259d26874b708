/*
 * Two ranks bounce an array over a port channel, and each adds 1 to it on every turn. The kernel
 * only posts a request, and a proxy thread has the link move the data.
 */
#include "two_ranks.h"

enum {
    WORDS = 1000,
    TURNS = 200,
};

typedef struct game {
    ccomm_channel_t port;
    ccomm_ref_t mine; /* A port needs registered memory at both ends. */
    ccomm_ref_t theirs;
    int rank;
} game_t;

CCOMM_INLINE void play(game_t game)
{
    ccomm_team_t block = ccomm_team_block();
    uint32_t *words = (uint32_t *)game.mine.address;
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % 2 != game.rank) {
            if (ccomm_wait(block, game.port) != CCOMM_OK)
                return; /* The host reads why from the communicator. */
            continue;
        }
        /* The peer's answer proves that the previous put has read these, so no flush is needed. */
        for (uint32_t i = block.rank; i < WORDS; i += block.size)
            words[i]++;
        ccomm_team_sync(block);
        if (ccomm_put_signal(block, game.port, game.theirs, game.mine, game.mine.bytes) != CCOMM_OK)
            return;
    }
    /* Only what was flushed is sure to arrive once this rank has left. */
    ccomm_flush(block, game.port);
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
    ccomm_channel_set_t *ports;
    check(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, mine);
    ccomm_setup_import(setup, rank->peer, &theirs);
    ccomm_setup_port_channels(setup, rank->peer, 1, &ports);
    check(ccomm_setup_finish(setup));

    game_t game;
    game.rank = rank->number;
    check(ccomm_channel_set_handle(ports, 0, &game.port));
    check(ccomm_memory_ref(mine, &game.mine));
    check(ccomm_memory_ref(theirs, &game.theirs));
    RUN(rank, play, game);
    check(ccomm_comm_error(rank->comm, NULL));

    check(ccomm_memory_read(mine, 0, words, sizeof words));
    for (uint32_t i = 0; i < WORDS; i++)
        require(words[i] == i * i + TURNS, "a word is wrong");
}

int main(void)
{
    return run_two_ranks();
}
