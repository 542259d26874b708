/*
 * The copy that GPU teams run, driven member by member on the CPU. Each range ends where its
 * allocation does, so AddressSanitizer sees any access past it.
 */
#include "channels/script.h"
#include "support/test.h"

enum {
    ALIGNMENT = 16,
    LANES = 32,
    GUARD = 0xa5
};

static ccomm_team_t team_of(uint32_t kind, uint32_t size)
{
    return ccomm_impl_team(kind, 0, size);
}

static unsigned char *allocate(size_t bytes)
{
    void *memory = NULL;
    assert_int_equal(posix_memalign(&memory, ALIGNMENT, bytes ? bytes : 1), 0);
    return memset(memory, GUARD, bytes);
}

static void check_copy(ccomm_team_t team, size_t from_skew, size_t to_skew, size_t bytes,
                       size_t trailing_guard)
{
    size_t target_bytes = to_skew + bytes + trailing_guard;
    unsigned char *source = allocate(from_skew + bytes);
    unsigned char *target = allocate(target_bytes);
    unsigned char *wanted = allocate(target_bytes);
    for (size_t i = 0; i < bytes; i++)
        wanted[to_skew + i] = source[from_skew + i] = pattern_byte(bytes, i);

    for (team.rank = 0; team.rank < team.size; team.rank++) {
        char *to = (char *)target + to_skew;
        const char *from = (const char *)source + from_skew;
        uint64_t left = bytes;
        if (team.kind == CCOMM_IMPL_WARPS)
            ccomm_impl_copy_line_pairs(team.rank, team.size, &to, &from, &left);
        ccomm_impl_copy_interleaved(team, LANES, to, from, left);
    }
    if (memcmp(target, wanted, target_bytes) != 0)
        fail_msg("%u members of kind %u, %zu bytes from +%zu to +%zu", team.size, team.kind, bytes,
                 from_skew, to_skew);
    free(wanted);
    free(target);
    free(source);
}

static void every_alignment_and_short_size_is_exact(void **state)
{
    (void)state;
    for (size_t skews = 0; skews < ALIGNMENT * ALIGNMENT; skews++)
        for (size_t bytes = 0; bytes <= 200; bytes++) {
            check_copy(ccomm_team_thread(), skews / ALIGNMENT, skews % ALIGNMENT, bytes, 0);
            check_copy(team_of(bytes % 2 ? CCOMM_IMPL_WARP : CCOMM_IMPL_BLOCK, LANES),
                       skews / ALIGNMENT, skews % ALIGNMENT, bytes, 2 * ALIGNMENT);
        }
}

static void every_count_of_vectors_is_exact(void **state)
{
    (void)state;
    const ccomm_team_t teams[] = {ccomm_team_thread(), team_of(CCOMM_IMPL_WARP, 3),
                                  team_of(CCOMM_IMPL_WARP, LANES), team_of(CCOMM_IMPL_BLOCK, 3),
                                  team_of(CCOMM_IMPL_BLOCK, LANES)};
    for (size_t i = 0; i < COUNT_OF(teams); i++)
        for (size_t vectors = 0; vectors <= 3 * CCOMM_IMPL_COPY_DEPTH * LANES; vectors++) {
            check_copy(teams[i], 0, 0, vectors * ALIGNMENT, vectors % 2 * ALIGNMENT);
            check_copy(teams[i], 5, 0, vectors * ALIGNMENT, vectors % 2 * ALIGNMENT);
        }
}

static void random_copies_are_exact(void **state)
{
    (void)state;
    for (uint64_t trial = 0; trial < 500; trial++) {
        uint64_t bits = scramble(trial);
        check_copy(team_of(CCOMM_IMPL_BLOCK, 1 + bits % 1024), (bits >> 10) % ALIGNMENT,
                   (bits >> 14) % ALIGNMENT, (bits >> 20) % 150000, trial % 2 * ALIGNMENT);
    }
}

/* Here only teams of warps start with pairs of lines, as a long put does. */
static void pairs_of_lines_and_their_remainder_are_exact(void **state)
{
    (void)state;
    for (uint32_t warps = 1; warps <= 8; warps++) {
        size_t pair = (size_t)2 * CCOMM_IMPL_COPY_DEPTH * warps * LANES * ALIGNMENT;
        const size_t sizes[] = {pair - ALIGNMENT, pair, pair + 1, 3 * pair - 1, 3 * pair};
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            check_copy(team_of(CCOMM_IMPL_WARPS, warps * LANES), 0, 0, sizes[i], i % 2 * ALIGNMENT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_alignment_and_short_size_is_exact),
        cmocka_unit_test(every_count_of_vectors_is_exact),
        cmocka_unit_test(random_copies_are_exact),
        cmocka_unit_test(pairs_of_lines_and_their_remainder_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
