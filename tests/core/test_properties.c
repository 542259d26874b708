/* Seeded random use of the arena, the key table and the merging of copies, against plain models. */
#include "base/handle.h"
#include "base/seeded.h"
#include "core/arena.h"
#include "core/keys.h"
#include "links/merge.h"
#include "links/registry.h"
#include "support/test.h"

static size_t below(uint64_t *seed, size_t limit)
{
    return (size_t)(seeded_next(seed) % limit);
}

static void assert_holds(const char *bytes, size_t count, char value)
{
    assert_true(bytes[0] == value && memcmp(bytes, bytes + 1, count - 1) == 0);
}

static void arena_chunks_start_clean_and_never_overlap(void **state)
{
    (void)state;
    enum {
        CHUNKS = 100,
        LARGEST = 300000
    };
    static cc_arena_chunk_t chunks[CHUNKS];
    static char contents[LARGEST];
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    ccomm_context_t *context;
    assert_ok(ccomm_context_create(&config, &context));
    cc_arena_t arena;
    cc_arena_init(&arena, cc_handle_use(context, CC_KIND_CONTEXT), CCOMM_MEMORY_HOST);

    uint64_t seed = 1;
    for (int step = 0; step < 6000; step++) {
        size_t index = below(&seed, CHUNKS);
        cc_arena_chunk_t *chunk = &chunks[index];
        char mark = (char)(index + 1);
        if (chunk->address) {
            assert_holds(chunk->address, chunk->bytes, mark);
            cc_arena_free(chunk, below(&seed, 200) == 0 ? CC_KERNELS_PENDING : CC_IDLE);
            continue;
        }
        size_t bytes = 1 + below(&seed, below(&seed, 20) ? 5000 : LARGEST);
        bool filled = below(&seed, 2);
        memset(contents, mark, bytes);
        assert_ok(cc_arena_alloc(&arena, bytes, filled ? contents : NULL, CCOMM_NEVER, chunk));
        assert_true(chunk->bytes >= bytes && (uintptr_t)chunk->address % 128 == 0);
        assert_holds(chunk->address, bytes, (char)(filled ? mark : 0));
        memset(chunk->address, mark, chunk->bytes);
    }
    for (size_t i = 0; i < CHUNKS; i++)
        cc_arena_free(&chunks[i], CC_IDLE);
    assert_int_equal(arena.bytes, 0);

    cc_arena_chunk_t keeper = {0};
    assert_ok(cc_arena_alloc(&arena, 8, NULL, CCOMM_NEVER, &keeper));
    assert_ok(cc_arena_alloc(&arena, 8, NULL, CCOMM_NEVER, chunks));
    cc_arena_free(chunks, CC_TRANSFERS_PENDING);
    assert_ok(cc_arena_alloc(&arena, 8, NULL, CCOMM_NEVER, chunks));
    assert_ptr_not_equal(chunks->buffer, keeper.buffer);

    cc_arena_finish(&arena);
    cc_handle_unuse(context);
    assert_ok(ccomm_context_destroy(context));
}

static void key_finds_its_region_until_it_is_removed(void **state)
{
    (void)state;
    enum {
        REGIONS = 600,
        REMEMBERED = 4096
    };
    static cc_region_t regions[REGIONS];
    static uint32_t stale[REMEMBERED];
    cc_keys_t keys = {0};
    uint64_t seed = 2;
    for (int step = 0; step < 200000; step++) {
        cc_region_t *region = &regions[below(&seed, REGIONS)];
        if (region->key) {
            assert_ptr_equal(cc_keys_find(&keys, region->key), region);
            cc_keys_remove(&keys, region->key);
            stale[step % REMEMBERED] = region->key;
            region->key = 0;
        } else {
            assert_ok(cc_keys_add(&keys, region));
            assert_int_not_equal(region->key, 0);
        }
        assert_null(cc_keys_find(&keys, stale[below(&seed, REMEMBERED)]));
    }
    assert_in_range(keys.count, 1, 2 * REGIONS);
    cc_keys_free(&keys);
}

static void key_of_a_full_table_wraps_within_31_bits_and_is_never_0(void **state)
{
    (void)state;
    cc_keys_t keys = {0};
    cc_region_t first = {0};
    cc_region_t other = {0};
    assert_ok(cc_keys_add(&keys, &first));
    for (int i = 1; i < CCOMM_MAX_REGIONS; i++)
        assert_ok(cc_keys_add(&keys, &other));
    assert_fails(cc_keys_add(&keys, &other), CCOMM_ERR_LIMIT, "close some");
    for (int i = 0; i < 70000; i++) {
        uint32_t old = first.key;
        cc_keys_remove(&keys, old);
        assert_ok(cc_keys_add(&keys, &first));
        assert_in_range(first.key, 1, INT32_MAX);
        assert_null(cc_keys_find(&keys, old));
    }
    cc_keys_free(&keys);
}

enum {
    SPACE = 1 << 15,
    MOST_RUNS = 6,
    LONGEST_RUN = 12,
    MOST_COPIES = MOST_RUNS * LONGEST_RUN
};

static char source[SPACE];
static char target[SPACE];

/* Interleaves runs of adjacent, strided, descending and overlapping copies. */
static size_t make_copies(uint64_t *seed, cc_copy_t *copies)
{
    struct {
        cc_copy_t next;
        ptrdiff_t to_step;
        ptrdiff_t from_step;
    } runs[MOST_RUNS];
    size_t run_count = 1 + below(seed, MOST_RUNS);
    size_t spread = below(seed, 2) ? 200 : SPACE / 2;
    for (size_t i = 0; i < run_count; i++) {
        ptrdiff_t bytes = 1 + (ptrdiff_t)below(seed, 16);
        ptrdiff_t steps[] = {bytes, bytes, bytes, 2 * bytes + 1, -bytes, bytes / 2};
        runs[i].next = (cc_copy_t){.to = target + SPACE / 4 + below(seed, spread),
                                   source + SPACE / 4 + below(seed, spread),
                                   (uint64_t)bytes};
        runs[i].to_step = steps[below(seed, COUNT_OF(steps))];
        runs[i].from_step = steps[below(seed, COUNT_OF(steps))];
    }
    size_t count = below(seed, run_count * LONGEST_RUN + 1);
    for (size_t i = 0, run = 0; i < count; i++) {
        run = below(seed, 2) ? run : below(seed, run_count);
        copies[i] = runs[run].next;
        runs[run].next.to += runs[run].to_step;
        runs[run].next.from += runs[run].from_step;
    }
    return count;
}

static void merged_copies_write_what_the_single_ones_would(void **state)
{
    (void)state;
    static char wanted[SPACE];
    uint64_t seed = 3;
    for (size_t i = 0; i < SPACE; i++)
        source[i] = (char)seeded_next(&seed);
    for (int round = 0; round < 5000; round++) {
        cc_copy_t copies[MOST_COPIES];
        size_t count = make_copies(&seed, copies);
        for (size_t i = 0; i < count; i++)
            memcpy(wanted + (copies[i].to - target), copies[i].from, copies[i].bytes);

        size_t merged = cc_merge_copies(copies, count);
        assert_true(merged <= count);
        for (const cc_copy_t *copy = copies; copy < copies + merged; copy++) {
            assert_true(copy->rows == 1 ||
                        (copy->to_pitch >= copy->bytes && copy->from_pitch >= copy->bytes));
            for (size_t row = 0; row < copy->rows; row++)
                memcpy(copy->to + row * copy->to_pitch, copy->from + row * copy->from_pitch,
                       copy->bytes);
        }
        assert_true(memcmp(target, wanted, SPACE) == 0);
    }
}

static void shuffled_tiles_merge_into_one_copy_for_each_pair_of_regions(void **state)
{
    (void)state;
    uint64_t seed = 4;
    for (int round = 0; round < 200; round++) {
        cc_copy_t copies[MOST_COPIES];
        size_t count = 32 + below(&seed, MOST_COPIES - 32);
        for (size_t i = 0; i < count; i++) {
            size_t other = below(&seed, i + 1);
            if (other != i)
                copies[i] = copies[other];
            copies[other] = (cc_copy_t){.to = target + 8 * i, source + 8 * i, 8, i < count / 2};
        }
        assert_int_equal(cc_merge_copies(copies, count), 2);
        assert_int_equal(copies[0].bytes, 8 * (count / 2));
        assert_int_equal(copies[0].bytes + copies[1].bytes, 8 * count);
    }
}

/* A kernel's stray store can put any number where a fault names its link. */
static void number_that_is_no_link_has_no_capability(void **state)
{
    (void)state;
    assert_true(cc_link_has(CCOMM_LINK_TCP, CC_LINK_CALLS_DRIVER));
    assert_false(cc_link_has(CCOMM_LINK_TCP, CC_LINK_USES_MAPPINGS));
    assert_false(cc_link_has(CCOMM_LINK_AUTO, CC_LINK_CALLS_DRIVER));
    for (unsigned number = CC_LINK_COUNT; number <= UINT8_MAX; number++)
        assert_false(cc_link_has((ccomm_link_t)number, CC_LINK_CALLS_DRIVER));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arena_chunks_start_clean_and_never_overlap),
        cmocka_unit_test(number_that_is_no_link_has_no_capability),
        cmocka_unit_test(key_finds_its_region_until_it_is_removed),
        cmocka_unit_test(key_of_a_full_table_wraps_within_31_bits_and_is_never_0),
        cmocka_unit_test(merged_copies_write_what_the_single_ones_would),
        cmocka_unit_test(shuffled_tiles_merge_into_one_copy_for_each_pair_of_regions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
