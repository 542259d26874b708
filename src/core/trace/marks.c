#include "core/trace/marks.h"

#include <ccomm/device/impl/layout.h>
#include <ccomm/device/trace.h>

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"

#define LOOK_INTERVAL (100 * CC_MILLISECOND)

enum {
    BATCH = 256,
    LOOK_AHEAD = 1024,
    LETTERS_PER_WORD = CCOMM_IMPL_MARK_LAP_SHIFT / 8,
    /* Two quartz clocks drift apart by less than one part in this. */
    DRIFT_DIVISOR = 10000,
};

CCOMM_STATIC_ASSERT(CCOMM_MARK_NAME_BYTES ==
                    (CCOMM_IMPL_MARK_WORDS - CCOMM_IMPL_MARK_NAME_WORD) * LETTERS_PER_WORD);

typedef struct mark {
    uint64_t time;
    uint32_t block;
    uint16_t thread;
    uint8_t phase;
    uint64_t value;
    char name[CCOMM_MARK_NAME_BYTES + 1];
} mark_t;

typedef struct track {
    uint64_t thread_id;
    uint64_t latest;
    uint32_t number;
} track_t;

typedef enum slot_state {
    SLOT_AWAITED,
    SLOT_READ,
    SLOT_OVERWRITTEN,
} slot_state_t;

static slot_state_t read_slot(const cc_marks_t *marks, uint64_t position, mark_t *mark)
{
    const uint64_t *slot = marks->ring + position % CCOMM_IMPL_MARK_SLOTS * CCOMM_IMPL_MARK_WORDS;
    uint64_t words[CCOMM_IMPL_MARK_WORDS];
    for (unsigned i = 0; i < CCOMM_IMPL_MARK_WORDS; i++) {
        uint64_t word = __atomic_load_n(&slot[i], __ATOMIC_RELAXED);
        uint8_t laps_ahead =
            (uint8_t)((word >> CCOMM_IMPL_MARK_LAP_SHIFT) - CCOMM_IMPL_MARK_LAP(position));
        if (laps_ahead != 0)
            return laps_ahead == UINT8_MAX && position >= marks->given_up ? SLOT_AWAITED
                                                                          : SLOT_OVERWRITTEN;
        words[i] = word & CCOMM_IMPL_MARK_PAYLOAD;
    }
    *mark = (mark_t){.time = words[0],
                     .block = (uint32_t)words[1],
                     .thread = (uint16_t)(words[1] >> 32),
                     .phase = (uint8_t)(words[1] >> 48),
                     .value = words[2] | words[3] << 32};
    for (unsigned i = 0; i < CCOMM_MARK_NAME_BYTES; i++)
        mark->name[i] = (char)(words[CCOMM_IMPL_MARK_NAME_WORD + i / LETTERS_PER_WORD] >>
                               i % LETTERS_PER_WORD * 8);
    return SLOT_READ;
}

static bool is_from_gpu(const mark_t *mark)
{
    return mark->thread != CCOMM_IMPL_MARK_CPU_THREAD;
}

/*
 * A mark is seen after it was made, so each bounds the offset from above. The least bound is the
 * best, once older ones have been loosened by what the clocks may have drifted since.
 */
static void fit_clock(cc_marks_t *marks, uint64_t made, uint64_t seen)
{
    uint64_t loosened = marks->offset + (seen - marks->measured) / DRIFT_DIVISOR;
    bool is_better = marks->measured == 0 || (int64_t)(seen - made - loosened) < 0;
    marks->offset = is_better ? seen - made : loosened;
    marks->measured = seen;
}

static int compare_threads(const void *left, const void *right)
{
    uint64_t first = ((const track_t *)left)->thread_id;
    uint64_t second = ((const track_t *)right)->thread_id;
    return (first > second) - (first < second);
}

/* Null if memory ran out. */
static track_t *find_track(cc_marks_t *marks, const mark_t *mark)
{
    track_t wanted = {.thread_id = (uint64_t)mark->thread << 32 | mark->block};
    track_t **found = (track_t **)tfind(&wanted, &marks->tracks, compare_threads);
    if (found)
        return *found;
    track_t *track = malloc(sizeof *track);
    if (!track)
        return NULL;
    *track = wanted;
    if (!tsearch(track, &marks->tracks, compare_threads)) {
        free(track);
        return NULL;
    }
    char name[48];
    if (is_from_gpu(mark))
        snprintf(name, sizeof name, "block %" PRIu32 ", thread %d", mark->block, mark->thread);
    else
        snprintf(name, sizeof name, "CPU thread %" PRIu32, mark->block);
    track->number = cc_trace_file_add_track(marks->file, name);
    return track;
}

static bool write_mark(cc_marks_t *marks, const mark_t *mark)
{
    track_t *track = find_track(marks, mark);
    if (!track)
        return false;
    /* A better offset must not put a span's end before its start, and Perfetto nests ties. */
    uint64_t time = mark->time + (is_from_gpu(mark) ? marks->offset : 0);
    track->latest = time > track->latest ? time : track->latest + 1;
    cc_event_t event = {.name = mark->name,
                        .phase = mark->phase == CCOMM_IMPL_MARK_BEGIN ? CC_PHASE_BEGIN
                                                                      : CC_PHASE_INSTANT,
                        .track = track->number,
                        .time = track->latest};
    if (mark->phase == CCOMM_IMPL_MARK_END) {
        event.phase = CC_PHASE_END;
    } else {
        event.args[0].name = "value";
        event.args[0].value = mark->value;
    }
    cc_trace_file_write(marks->file, &event);
    return true;
}

/*
 * A writer that was held up for a lap spoils a later mark, which then never arrives. So a slot is
 * given up once it has had a mark behind it from one look to the next.
 */
static bool give_up_on_gaps(cc_marks_t *marks, bool is_closing)
{
    if (!is_closing && cc_now() < marks->next_look)
        return false;
    marks->next_look = cc_deadline_after(LOOK_INTERVAL);
    uint64_t seen_before = marks->seen_ahead;
    mark_t mark;
    for (uint64_t ahead = marks->position + 1; ahead <= marks->position + LOOK_AHEAD; ahead++)
        if (read_slot(marks, ahead, &mark) == SLOT_READ)
            marks->seen_ahead = ahead;
    marks->given_up = is_closing ? marks->seen_ahead : seen_before;
    return marks->given_up > marks->position;
}

bool cc_marks_drain(cc_marks_t *marks, bool is_closing)
{
    mark_t batch[BATCH];
    size_t count = 0;
    uint64_t lost = 0;
    for (slot_state_t state;
         count < BATCH && lost < CCOMM_IMPL_MARK_SLOTS &&
         (state = read_slot(marks, marks->position, &batch[count])) != SLOT_AWAITED;
         marks->position++) {
        count += state == SLOT_READ;
        lost += state == SLOT_OVERWRITTEN;
    }
    if (count == 0 && lost == 0)
        return give_up_on_gaps(marks, is_closing);

    uint64_t seen = cc_now();
    for (size_t i = 0; i < count; i++)
        if (is_from_gpu(&batch[i]))
            fit_clock(marks, batch[i].time, seen);
    for (size_t i = 0; i < count; i++)
        lost += !write_mark(marks, &batch[i]);
    cc_trace_file_note_loss(marks->file, "marks lost", lost);
    return true;
}

void cc_marks_finish(cc_marks_t *marks)
{
    tdestroy(marks->tracks, free);
}
