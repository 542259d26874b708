/*
 * Finds a library's fastest setting for each call, and times it. Every setting first makes one call
 * alone, and is then timed briefly. The winner is timed again, so that having many settings brings
 * no lucky figure. Each of these steps gets new data, and its result is checked.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "peers/collectives/driver.h"

enum {
    /* A batch is the calls of one graph, or as many eager calls. A batch of long calls has fewer.
     */
    BATCH_CALLS = 20,
    BATCH_BYTES = 256 << 20,
    /* Short calls have several batches in a sample, beside which a mark's own time is small. */
    SHORT_BYTES = 256 << 10,
    SHORT_BATCHES = 4,
    TRIAL_SAMPLES = 2,
    FINAL_SAMPLES = 5,
};

_Static_assert((int)FINAL_SAMPLES < (int)PEERS_MAX_MARKS, "a sample lies between two marks");

/* One setting for one call. */
typedef struct entry {
    peers_call_t call;
    char setting[PEERS_NAME_BYTES];
    bool is_eager;
    peers_graph_t *graph;
    double microseconds;
} entry_t;

const char *const peers_collective_names[PEERS_COLLECTIVES] = {
    "all-reduce", "all-gather", "reduce-scatter", "broadcast", "all-to-all", "grouped-sends"};

static const char *const buffer_names[PEERS_BUFFER_KINDS] = {"plain", "registered", "windows"};

static uint64_t key;
static unsigned failures;

static const char *name_type(const entry_t *entry)
{
    return entry->call.is_bf16 ? "bf16" : "fp32";
}

static const char *name_launch(const entry_t *entry)
{
    return entry->is_eager ? "eager" : "graph";
}

static void print_note(const char *prefix, const entry_t *entry, const char *text)
{
    const peers_call_t *call = &entry->call;
    printf("%s %s, %s, %" PRIu64 " bytes, %s, %s, %s: %s\n", prefix,
           peers_collective_names[call->collective], name_type(entry), call->bytes,
           buffer_names[call->buffers], name_launch(entry), entry->setting, text);
}

static void print_figure(const entry_t *entry)
{
    const peers_call_t *call = &entry->call;
    printf("{\"benchmark\": \"%s\", \"ranks\": %d, \"type\": \"%s\", \"bytes\": %" PRIu64 ", "
           "\"buffers\": \"%s\", \"launch\": \"%s\", \"us\": %.5g, \"setting\": \"%s\"}\n",
           peers_collective_names[call->collective], call->ranks, name_type(entry), call->bytes,
           buffer_names[call->buffers], name_launch(entry), entry->microseconds, entry->setting);
}

/* Returns whether no rank has a problem. Of those that have one, the last prints its own. */
static bool all_passed(const entry_t *entry, const char *problem)
{
    double last_rank = problem ? entry->call.rank : -1;
    peers_take_largest(&last_rank, 1);
    if (last_rank < 0)
        return true;
    if (last_rank == entry->call.rank)
        print_note("FAILED:", entry, problem);
    failures++;
    return false;
}

static void renew_data(const peers_call_t *call)
{
    peers_device_fill(call, ++key);
    peers_device_wait();
    peers_barrier();
}

static bool check_result(const entry_t *entry)
{
    peers_device_check(&entry->call, key);
    return all_passed(entry, peers_device_wait() ? NULL : "the result is wrong");
}

/*
 * The check follows the call at once, so that a call that ends before its data has arrived shows.
 * This is also when a library connects its ranks and loads its kernel.
 */
static bool call_once(const entry_t *entry)
{
    renew_data(&entry->call);
    const char *refusal = peers_library_queue(&entry->call);
    return refusal ? all_passed(entry, refusal) : check_result(entry);
}

static int count_calls(const peers_call_t *call)
{
    uint64_t fitting = BATCH_BYTES / call->bytes;
    return fitting > BATCH_CALLS ? BATCH_CALLS : fitting == 0 ? 1 : (int)fitting;
}

static void queue_calls(const peers_call_t *call)
{
    for (int i = count_calls(call); i > 0; i--) {
        const char *refusal = peers_library_queue(call);
        if (refusal)
            peers_fail("a call that worked once was refused", refusal);
    }
}

static void queue_batch(const entry_t *entry)
{
    if (entry->is_eager)
        queue_calls(&entry->call);
    else
        peers_device_replay(entry->graph);
}

static int compare_times(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* Takes the slowest rank's time in each sample, and then the median, or the lower one of two. */
static bool time_calls(entry_t *entry, int samples)
{
    int batches = entry->call.bytes <= SHORT_BYTES ? SHORT_BATCHES : 1;
    renew_data(&entry->call);
    /* This batch uploads the graph, brings the ranks into step, and lets the host get ahead. */
    queue_batch(entry);
    peers_device_mark(0);
    for (int sample = 1; sample <= samples; sample++) {
        for (int i = 0; i < batches; i++)
            queue_batch(entry);
        peers_device_mark(sample);
    }
    peers_device_wait();

    double times[FINAL_SAMPLES];
    for (int sample = 0; sample < samples; sample++)
        times[sample] = peers_device_interval(sample) / (batches * count_calls(&entry->call));
    /* This also keeps one rank's check from slowing another's last sample. */
    peers_take_largest(times, (size_t)samples);
    qsort(times, (size_t)samples, sizeof *times, compare_times);
    entry->microseconds = times[(samples - 1) / 2];
    return check_result(entry);
}

static void discard(const entry_t *entry)
{
    if (entry->graph)
        peers_device_discard(entry->graph);
}

static bool try_setting(entry_t *entry)
{
    if (!call_once(entry))
        return false;
    if (!entry->is_eager)
        entry->graph = peers_device_capture(queue_calls, &entry->call);
    if (!time_calls(entry, TRIAL_SAMPLES))
        return false;
    char text[32];
    snprintf(text, sizeof text, "%.4g us", entry->microseconds);
    if (entry->call.rank == 0)
        print_note("tried", entry, text);
    return true;
}

static void measure_call(const peers_options_t *options, peers_call_t call, bool is_eager)
{
    entry_t best = {0};
    bool has_best = false;
    for (call.setting = 0; call.setting < options->settings; call.setting++) {
        entry_t entry = {.call = call, .is_eager = is_eager};
        if (!peers_library_name_setting(&call, entry.setting))
            continue;
        if (try_setting(&entry) && (!has_best || entry.microseconds < best.microseconds)) {
            discard(&best);
            best = entry;
            has_best = true;
        } else {
            discard(&entry);
        }
    }
    if (has_best && time_calls(&best, FINAL_SAMPLES) && call.rank == 0)
        print_figure(&best);
    discard(&best);
}

bool peers_measure_sizes(const peers_options_t *options, peers_call_t call)
{
    unsigned failures_before = failures;
    bool reduces = call.collective == PEERS_ALL_REDUCE || call.collective == PEERS_REDUCE_SCATTER;
    for (call.bytes = PEERS_SMALLEST_BYTES; call.bytes <= options->largest; call.bytes *= 4) {
        call.is_bf16 = false;
        if (call.bytes <= options->largest_eager)
            measure_call(options, call, true);
        measure_call(options, call, false);
        call.is_bf16 = true;
        if (reduces && options->has_bf16)
            measure_call(options, call, false);
    }
    return failures == failures_before;
}
