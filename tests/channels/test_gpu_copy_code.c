/*
 * The copy that GPU teams run, driven member by member on the CPU. Each range ends where its
 * allocation does, so AddressSanitizer sees any access past it.
 */
#include "channels/script.h"
#include "support/test.h"

enum {
    ALIGNMENT = 16,
    GUARD = 0xa5
};

static unsigned char *allocate(size_t bytes)
{
    void *memory = NULL;
    assert_int_equal(posix_memalign(&memory, ALIGNMENT, bytes ? bytes : 1), 0);
    return memset(memory, GUARD, bytes);
}

static void check_copy(uint32_t members, size_t from_skew, size_t to_skew, size_t bytes,
                       size_t trailing_guard)
{
    size_t target_bytes = to_skew + bytes + trailing_guard;
    unsigned char *source = allocate(from_skew + bytes);
    unsigned char *target = allocate(target_bytes);
    unsigned char *wanted = allocate(target_bytes);
    for (size_t i = 0; i < bytes; i++)
        wanted[to_skew + i] = source[from_skew + i] = pattern_byte(bytes, i);

    for (uint32_t member = 0; member < members; member++)
        ccomm_impl_copy_interleaved(member, members, (char *)target + to_skew,
                                    (const char *)source + from_skew, bytes);
    if (memcmp(target, wanted, target_bytes) != 0)
        fail_msg("%u members, %zu bytes from +%zu to +%zu", members, bytes, from_skew, to_skew);
    free(wanted);
    free(target);
    free(source);
}

static void every_alignment_and_short_size_is_exact(void **state)
{
    (void)state;
    for (size_t skews = 0; skews < ALIGNMENT * ALIGNMENT; skews++)
        for (size_t bytes = 0; bytes <= 200; bytes++) {
            check_copy(1, skews / ALIGNMENT, skews % ALIGNMENT, bytes, 0);
            check_copy(32, skews / ALIGNMENT, skews % ALIGNMENT, bytes, 2 * ALIGNMENT);
        }
}

static void every_count_of_vectors_is_exact(void **state)
{
    (void)state;
    static const uint32_t teams[] = {1, 2, 3, 32};
    for (size_t i = 0; i < COUNT_OF(teams); i++)
        for (size_t vectors = 0; vectors <= 3 * CCOMM_IMPL_COPY_DEPTH * teams[i]; vectors++) {
            check_copy(teams[i], 0, 0, vectors * ALIGNMENT, vectors % 2 * ALIGNMENT);
            check_copy(teams[i], 5, 0, vectors * ALIGNMENT, vectors % 2 * ALIGNMENT);
        }
}

static void random_copies_are_exact(void **state)
{
    (void)state;
    for (uint64_t trial = 0; trial < 500; trial++) {
        uint64_t bits = scramble(trial);
        check_copy(1 + bits % 1024, (bits >> 10) % ALIGNMENT, (bits >> 14) % ALIGNMENT,
                   (bits >> 20) % 150000, trial % 2 * ALIGNMENT);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_alignment_and_short_size_is_exact),
        cmocka_unit_test(every_count_of_vectors_is_exact),
        cmocka_unit_test(random_copies_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
