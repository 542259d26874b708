/*
 * Times every choice that the library has for each collective and size, and writes the fastest to a
 * tuning file. A choice is tried as the object's only rule, so it runs just as a file would run it.
 *
 * Against noise, the choices take turns for several rounds, and the built-in choice stays unless
 * another beats it clearly. All times are agreed among the ranks, so all take the same steps.
 */
#include <stdlib.h>

#include "collectives/coll.h"
#include "harness/workload.h"
#include "tune/file.h"

#define NOISE 1.03
#define HOPELESS 2.0

enum {
    ROUNDS = 3,
    MOST_CANDIDATES = 8,
    LEAST_USUAL_BYTES = 1 << 10,
    /* Of the larger buffer. */
    MOST_GPU_BYTES = 64 << 20,
    MOST_CPU_BYTES = 4 << 20,
    /* From here on a call's time grows with its size, so a slow choice does not catch up. */
    LEAST_LONG_BYTES = 1 << 20,
    SIZE_GRAIN = 16,
};

static const cc_coll_choice_t built_in = {CCOMM_ALGORITHM_AUTO, 1, false};

static const cc_coll_choice_t staged_choices[] = {
    {CCOMM_ALGORITHM_PACKETS, 1, false},       {CCOMM_ALGORITHM_PACKETS, 2, false},
    {CCOMM_ALGORITHM_DENSE_PACKETS, 1, false}, {CCOMM_ALGORITHM_DENSE_PACKETS, 2, false},
    {CCOMM_ALGORITHM_DIRECT, 1, false},        {CCOMM_ALGORITHM_TWO_PHASE, 1, false},
    {CCOMM_ALGORITHM_HIERARCHICAL, 1, false}};

#define STAGED_CHOICES (sizeof staged_choices / sizeof *staged_choices)

typedef struct candidate {
    cc_coll_choice_t choice;
    int *losses; /* The long sizes in a row at which it was hopeless. */
    ccomm_plan_t plan;
    double times[ROUNDS]; /* In ascending order. */
    int rounds;
    uint64_t wrong;
} candidate_t;

typedef struct contest {
    candidate_t each[MOST_CANDIDATES];
    int count;
} contest_t;

/* One collective's sweep over ascending sizes. */
typedef struct sweep {
    ccomm_coll_t *coll;
    bench_workload_t work;
    cc_coll_choice_t previous; /* What won at the size before. */
    int losses[STAGED_CHOICES];
} sweep_t;

/* Makes the choice the object's only rule, and gives what the library then chooses. */
static cc_coll_choice_t impose(sweep_t *sweep, cc_coll_choice_t choice, ccomm_plan_t *plan)
{
    ccomm_coll_call_t call = bench_workload_call(&sweep->work, 0);
    cc_coll_t *object;
    bench_must(cc_coll_use(sweep->coll, &object));
    free(object->tuning.rules);
    object->tuning = (cc_coll_tuning_t){bench_allocate(1, sizeof(cc_coll_rule_t)), 1};
    object->tuning.rules[0] = (cc_coll_rule_t){call.collective, 0, choice};
    bench_must(cc_coll_make_plan(object, &call, plan, &(cc_coll_norm_t){0}));
    cc_coll_choice_t chosen = cc_coll_automatic_choice(object, plan);
    cc_coll_unuse(object, CCOMM_OK);
    return chosen;
}

static candidate_t *enter(sweep_t *sweep, contest_t *contest, cc_coll_choice_t choice)
{
    candidate_t *candidate = &contest->each[contest->count];
    *candidate = (candidate_t){.choice = choice};
    if (!cc_coll_is_same_choice(impose(sweep, choice, &candidate->plan), choice))
        return NULL;
    contest->count++;
    return candidate;
}

/* Of two rounds it gives the better. */
static double middle_time(const candidate_t *candidate)
{
    return candidate->times[(candidate->rounds - 1) / 2];
}

static const candidate_t *find_fastest(const contest_t *contest)
{
    const candidate_t *fastest = contest->each;
    for (int i = 1; i < contest->count; i++)
        if (middle_time(&contest->each[i]) < middle_time(fastest))
            fastest = &contest->each[i];
    return fastest;
}

static bool is_hopeless(const contest_t *contest, const candidate_t *candidate)
{
    return candidate->times[0] > HOPELESS * middle_time(find_fastest(contest));
}

/* One slow round may be bad luck, so a candidate drops out only after two. */
static void run_rounds(sweep_t *sweep, contest_t *contest)
{
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < contest->count; i++) {
            candidate_t *candidate = &contest->each[i];
            if (round >= 2 && is_hopeless(contest, candidate))
                continue;
            impose(sweep, candidate->choice, &candidate->plan);
            bench_timing_t timing =
                bench_time_calls(&sweep->work, bench_library_caller(sweep->coll));
            candidate->wrong += timing.wrong;
            candidate->times[candidate->rounds++] = timing.call_us;
            bench_sort(candidate->times, (size_t)candidate->rounds);
        }
    }
}

static const candidate_t *find(const contest_t *contest, cc_coll_choice_t choice)
{
    for (int i = 0; i < contest->count; i++)
        if (cc_coll_is_same_choice(contest->each[i].choice, choice))
            return &contest->each[i];
    return NULL;
}

/* The fastest beats another clearly if its middle round beats the other's best. */
static const candidate_t *decide(const contest_t *contest, cc_coll_choice_t usual,
                                 cc_coll_choice_t previous)
{
    const candidate_t *fastest = find_fastest(contest);
    const candidate_t *preferred[] = {find(contest, usual), find(contest, previous)};
    for (size_t i = 0; i < sizeof preferred / sizeof(candidate_t *); i++)
        if (preferred[i] && preferred[i]->times[0] <= NOISE * middle_time(fastest))
            return preferred[i];
    return fastest;
}

static void print_candidate(const sweep_t *sweep, const candidate_t *candidate,
                            const candidate_t *usual, bool is_chosen)
{
    ccomm_collective_t collective = sweep->work.buffers.collective;
    bench_cell_t variant = bench_cell("%s: %s", cc_coll_spell_collective(collective).text,
                                      cc_coll_spell_choice(candidate->choice).text);
    bench_timing_t timing = {.call_us = middle_time(candidate), .wrong = candidate->wrong};
    bench_row_t row = bench_workload_row(&sweep->work, variant.text, &candidate->plan, timing);
    row.samples *= (uint32_t)candidate->rounds;
    row.value = timing.call_us / middle_time(usual);
    row.unit = is_chosen ? "of the built-in staged time, chosen" : "of the built-in staged time";
    bench_print_row(sweep->work.rank, &row);
}

static cc_coll_choice_t with_zero_copy(cc_coll_choice_t choice, bool tries_zero_copy)
{
    choice.tries_zero_copy = tries_zero_copy;
    return choice;
}

static void hold_staged_contest(sweep_t *sweep, cc_coll_choice_t usual, contest_t *contest)
{
    for (size_t i = 0; i < STAGED_CHOICES; i++) {
        if (sweep->losses[i] >= 2 && !cc_coll_is_same_choice(staged_choices[i], usual))
            continue;
        candidate_t *candidate = enter(sweep, contest, staged_choices[i]);
        if (candidate)
            candidate->losses = &sweep->losses[i];
    }
    run_rounds(sweep, contest);
    bool is_long = bench_part_bytes(&sweep->work) >= LEAST_LONG_BYTES;
    for (int i = 0; i < contest->count; i++) {
        int *losses = contest->each[i].losses;
        *losses = is_long && is_hopeless(contest, &contest->each[i]) ? *losses + 1 : 0;
    }
}

/* Zero-copy runs on the grid of its staged algorithm, so it is tried with the one that has won. */
static cc_coll_choice_t tune_size(sweep_t *sweep, bool *drops_zero_copy)
{
    ccomm_plan_t plan;
    cc_coll_choice_t usual = impose(sweep, built_in, &plan);
    cc_coll_choice_t usual_staged = with_zero_copy(usual, false);
    contest_t staged = {.count = 0};
    hold_staged_contest(sweep, usual_staged, &staged);
    const candidate_t *winner =
        decide(&staged, usual_staged, with_zero_copy(sweep->previous, false));
    const candidate_t *baseline = find(&staged, usual_staged);
    for (int i = 0; i < staged.count; i++)
        print_candidate(sweep, &staged.each[i], baseline, &staged.each[i] == winner);

    cc_coll_choice_t choice = winner->choice;
    contest_t registered = {.count = 0};
    if (enter(sweep, &registered, with_zero_copy(choice, true))) {
        run_rounds(sweep, &registered);
        registered.each[registered.count++] = *winner;
        choice = decide(&registered, with_zero_copy(choice, usual.tries_zero_copy),
                        with_zero_copy(choice, sweep->previous.tries_zero_copy))
                     ->choice;
        print_candidate(sweep, &registered.each[0], baseline, choice.tries_zero_copy);
    }
    sweep->previous = choice;
    *drops_zero_copy = usual.tries_zero_copy && !choice.tries_zero_copy;
    return cc_coll_is_same_choice(choice, usual) ? built_in : choice;
}

static void insert_size(bench_sizes_t *sizes, uint64_t bytes)
{
    for (int i = 0; i < sizes->count; i++)
        if (sizes->bytes[i] == bytes)
            return;
    int at = sizes->count++;
    for (; at > 0 && sizes->bytes[at - 1] > bytes; at--)
        sizes->bytes[at] = sizes->bytes[at - 1];
    sizes->bytes[at] = bytes;
}

/* They ascend, and are multiples of 16, which every algorithm serves. */
static bench_sizes_t list_sizes(const bench_rank_t *rank, ccomm_collective_t collective)
{
    const bench_sizes_t *given = &rank->start->options->sizes;
    bench_sizes_t sizes = {.count = 0};
    for (int i = 0; i < given->count; i++)
        insert_size(&sizes, bench_round_up(given->bytes[i] ? given->bytes[i] : 1, SIZE_GRAIN));
    if (sizes.count > 0)
        return sizes;
    uint64_t most = rank->on_gpu ? MOST_GPU_BYTES : MOST_CPU_BYTES;
    if (bench_sends_parts(collective) || bench_receives_parts(collective))
        most /= (uint64_t)rank->start->size;
    for (uint64_t bytes = LEAST_USUAL_BYTES; bytes <= most || sizes.count == 0; bytes *= 2)
        insert_size(&sizes, bytes);
    return sizes;
}

/* A threshold lies halfway between two measured sizes. */
static void tune_collective(bench_rank_t *rank, ccomm_coll_t *coll, ccomm_collective_t collective,
                            bench_tuned_t *tuned)
{
    bench_sizes_t sizes = list_sizes(rank, collective);
    sweep_t sweep = {.coll = coll, .previous = built_in};
    for (int i = 0; i < sizes.count; i++) {
        uint64_t bytes = sizes.bytes[i];
        ccomm_type_t types[BENCH_TYPES];
        bench_list_types(rank, bytes, types);
        sweep.work = bench_workload_open(rank, collective, types[0], bytes, BENCH_CALLS);
        bench_must(ccomm_coll_register(coll, sweep.work.region));
        bool drops_zero_copy;
        cc_coll_choice_t choice = tune_size(&sweep, &drops_zero_copy);
        if (drops_zero_copy && tuned->first_without_zero_copy == 0)
            tuned->first_without_zero_copy = bytes;
        bench_must(ccomm_coll_deregister(coll, sweep.work.region));
        bench_workload_close(&sweep.work);
        bench_must(ccomm_context_trim(rank->context));

        uint64_t from_bytes = i == 0 ? bytes : (sizes.bytes[i - 1] + bytes) / 2;
        if (i == 0 || !cc_coll_is_same_choice(choice, tuned->rules[tuned->count - 1].choice))
            tuned->rules[tuned->count++] = (cc_coll_rule_t){collective, from_bytes, choice};
        tuned->end_bytes = bytes + bytes / 2;
    }
}

static cc_coll_job_t describe_job(ccomm_coll_t *coll)
{
    cc_coll_t *object;
    bench_must(cc_coll_use(coll, &object));
    cc_coll_job_t job = cc_coll_job_of(object);
    ccomm_algorithm_t forced = object->config.algorithm;
    cc_coll_unuse(object, CCOMM_OK);
    if (forced != CCOMM_ALGORITHM_AUTO)
        bench_exit(BENCH_EXIT_USAGE, "CCOMM_COLL_ALGORITHM leaves nothing to tune: unset it");
    return job;
}

BENCH_DEFINE(bench_tune)
{
    (void)bytes;
    const bench_options_t *options = rank->start->options;
    if (rank->number == 0)
        bench_check_tuning_file(options->output);
    ccomm_coll_config_t config = CCOMM_COLL_CONFIG_INIT;
    config.tuning_file = "";
    ccomm_coll_t *coll = NULL;
    bench_must(ccomm_coll_create(rank->comm, &config, &coll));
    cc_coll_job_t job = describe_job(coll);

    bench_tuned_t *tuned = bench_allocate(CCOMM_SCATTER, sizeof *tuned);
    int count = 0;
    for (ccomm_collective_t each = CCOMM_ALL_REDUCE; each <= CCOMM_SCATTER; each++)
        if (options->tuned == 0 || options->tuned >> each & 1)
            tune_collective(rank, coll, each, &tuned[count++]);
    bench_must(ccomm_coll_destroy(coll));

    if (rank->number == 0 && rank->wrong != 0) {
        bench_note("%s is left as it was, since some results were wrong", options->output);
    } else if (rank->number == 0) {
        bench_update_tuning_file(options->output, job, rank->context_info.device_name, tuned,
                                 count);
        bench_note("wrote \"%s\" to %s: name that file in CCOMM_COLL_TUNING on every rank",
                   cc_coll_spell_job(job).text, options->output);
        for (const bench_tuned_t *each = tuned; each < tuned + count; each++)
            if (each->first_without_zero_copy != 0)
                bench_note(
                    "its rules turn zero-copy off for %s, first at %s, since that was no faster: "
                    "registered buffers go through scratch there",
                    cc_coll_spell_collective(each->rules[0].collective).text,
                    bench_size_cell(each->first_without_zero_copy).text);
    }
    free(tuned);
}
