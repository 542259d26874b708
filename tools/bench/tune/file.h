/* Writes measured rules into a tuning file, and keeps every other line of it as it is. */
#ifndef BENCH_TUNE_FILE_H
#define BENCH_TUNE_FILE_H

#include "bench.h"
#include "collectives/tuning.h"

/* What was measured of one collective. */
typedef struct bench_tuned {
    cc_coll_rule_t rules[BENCH_MAX_SIZES]; /* There is at least one, and their sizes ascend. */
    int count;
    uint64_t end_bytes; /* From this size on, as before the first rule, the file stays in force. */
    /* The least size at which only the built-in choice would go zero-copy, or 0. */
    uint64_t first_without_zero_copy;
} bench_tuned_t;

/* Exits unless the file is absent or valid, and can be replaced. */
void bench_check_tuning_file(const char *path);

/* Other programs see the old file or the new one, whatever happens to this one. */
void bench_update_tuning_file(const char *path, cc_coll_job_t job, const char *device_name,
                              const bench_tuned_t *tuned, int count);

#endif
