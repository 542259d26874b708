#include "tcp/late_streams.h"

#include "base/clock.h"
#include "base/seeded.h"
#include "tcp/node.h"

enum {
    MAX_HELD = 1 << 16,
    /* The stream starts or stops at about this many of every 256 readings of the clock. */
    CHANGES_OF_PACE = 12,
};

typedef struct work {
    cc_stream_t *stream;
    void *to;
    const void *from; /* Null for a store. */
    uint64_t bytes_or_value;
} work_t;

#define WRAPPED(name) __typeof__(name) __real_##name, __wrap_##name

WRAPPED(cc_now);
WRAPPED(cc_stream_copy);
WRAPPED(cc_stream_copy_rows);
WRAPPED(cc_stream_store);
WRAPPED(cc_stream_destroy);

/* Only for the test's thread: the bootstrap's threads read the clock too. */
static _Thread_local bool is_late;
static work_t held[MAX_HELD];
static size_t queued;
static size_t done;

void make_streams_late(void)
{
    is_late = true;
}

static ccomm_status_t perform(work_t work)
{
    return work.from ? __real_cc_stream_copy(work.stream, work.to, work.from, work.bytes_or_value)
                     : __real_cc_stream_store(work.stream, work.to, work.bytes_or_value);
}

static void perform_oldest(void)
{
    node_must(perform(held[done++ % MAX_HELD]));
}

static ccomm_status_t queue(work_t work)
{
    if (!is_late)
        return perform(work);
    if (queued - done == MAX_HELD)
        perform_oldest();
    held[queued++ % MAX_HELD] = work;
    return CCOMM_OK;
}

uint64_t __wrap_cc_now(void)
{
    static uint64_t seed = 3;
    static bool is_running;
    if (!is_late)
        return __real_cc_now();
    is_running ^= seeded_next(&seed) % 256 < CHANGES_OF_PACE;
    if (is_running && done != queued)
        perform_oldest();
    return __real_cc_now();
}

ccomm_status_t __wrap_cc_stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    return queue((work_t){stream, to, from, bytes});
}

ccomm_status_t __wrap_cc_stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch,
                                          const void *from, size_t from_pitch, size_t row_bytes,
                                          size_t rows)
{
    if (is_late)
        return CCOMM_ERR_UNSUPPORTED;
    return __real_cc_stream_copy_rows(stream, to, to_pitch, from, from_pitch, row_bytes, rows);
}

ccomm_status_t __wrap_cc_stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    return queue((work_t){stream, word, NULL, value});
}

void __wrap_cc_stream_destroy(cc_stream_t *stream)
{
    while (done != queued)
        perform_oldest();
    __real_cc_stream_destroy(stream);
}
