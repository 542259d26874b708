#include "links/merge.h"

enum {
    /* A longer copy takes more time than its call, so merging it into rows gains nothing. */
    MAX_ROW_BYTES = 256 * 1024,
    MAX_PITCH = INT32_MAX,
    FEWEST_WORTH_SORTING = 4,
};

static size_t join_adjacent(cc_copy_t *copies, size_t count)
{
    cc_copy_t *last = copies;
    for (const cc_copy_t *next = copies + 1; next < copies + count; next++) {
        if (next->regions == last->regions && next->to == last->to + last->bytes &&
            next->from == last->from + last->bytes)
            last->bytes += next->bytes;
        else
            *++last = *next;
    }
    return (size_t)(last - copies) + 1;
}

static bool targets_ascend(const cc_copy_t *copies, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if ((uintptr_t)copies[i].to < (uintptr_t)copies[i - 1].to + copies[i - 1].bytes)
            return false;
    return true;
}

static uintptr_t sort_key(const cc_copy_t *copy, bool by_target)
{
    return by_target ? (uintptr_t)copy->to : copy->original_index;
}

/* This is Shell's sort, because qsort() may allocate. */
static void sort(cc_copy_t *copies, size_t count, bool by_target)
{
    for (size_t gap = count / 3 + 1;; gap = gap / 3 + 1) {
        for (size_t i = gap; i < count; i++) {
            cc_copy_t moved = copies[i];
            size_t at = i;
            for (;
                 at >= gap && sort_key(&copies[at - gap], by_target) > sort_key(&moved, by_target);
                 at -= gap)
                copies[at] = copies[at - gap];
            copies[at] = moved;
        }
        if (gap == 1)
            return;
    }
}

/*
 * Several producers interleave their runs of copies in a FIFO. Sorting by target brings each run
 * together again, but is undone if any targets overlap.
 */
static size_t regroup(cc_copy_t *copies, size_t count)
{
    if (count < FEWEST_WORTH_SORTING || targets_ascend(copies, count))
        return count;
    for (size_t i = 0; i < count; i++)
        copies[i].original_index = (uint32_t)i;
    sort(copies, count, true);
    if (targets_ascend(copies, count))
        return join_adjacent(copies, count);
    sort(copies, count, false);
    return count;
}

static bool is_pitch(uintptr_t distance, uint64_t row_bytes)
{
    return distance >= row_bytes && distance <= MAX_PITCH;
}

static bool add_row(cc_copy_t *copy, const cc_copy_t *next)
{
    if (next->regions != copy->regions || next->bytes != copy->bytes || copy->bytes > MAX_ROW_BYTES)
        return false;
    uintptr_t to_distance = (uintptr_t)next->to - (uintptr_t)copy->to;
    uintptr_t from_distance = (uintptr_t)next->from - (uintptr_t)copy->from;
    if (copy->rows == 1) {
        if (!is_pitch(to_distance, copy->bytes) || !is_pitch(from_distance, copy->bytes))
            return false;
        copy->to_pitch = (uint32_t)to_distance;
        copy->from_pitch = (uint32_t)from_distance;
    } else if (to_distance != (uint64_t)copy->rows * copy->to_pitch ||
               from_distance != (uint64_t)copy->rows * copy->from_pitch) {
        return false;
    }
    copy->rows++;
    return true;
}

static size_t join_rows(cc_copy_t *copies, size_t count)
{
    cc_copy_t *last = copies;
    last->rows = 1;
    for (const cc_copy_t *next = copies + 1; next < copies + count; next++) {
        if (!add_row(last, next)) {
            *++last = *next;
            last->rows = 1;
        }
    }
    return (size_t)(last - copies) + 1;
}

size_t cc_merge_copies(cc_copy_t *copies, size_t count)
{
    if (count == 0)
        return 0;
    return join_rows(copies, regroup(copies, join_adjacent(copies, count)));
}

ccomm_status_t cc_queue_copy(cc_stream_t *stream, const cc_copy_t *copy)
{
    return cc_stream_copy_any_rows(stream, copy->to, copy->to_pitch, copy->from, copy->from_pitch,
                                   copy->bytes, copy->rows);
}
