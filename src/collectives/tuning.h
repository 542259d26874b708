/*
 * Tuning files, whose rules replace the built-in choice of algorithm. `ccomm-bench tune` writes
 * them, people edit them, and docs/tuning.md has their format:
 *
 *   format: 1
 *   job: device gpu, ranks 8, nodes 1, blocks 16
 *   all-reduce from 48K: packets, two hops
 */
#ifndef CC_COLLECTIVES_TUNING_H
#define CC_COLLECTIVES_TUNING_H

#include <ccomm/collectives.h>

enum {
    /* It rises only if a file that this version reads would change its meaning. */
    CC_COLL_TUNING_FORMAT = 1,
};

typedef struct cc_coll_choice {
    /* The algorithm for buffers that are not registered. In a rule, AUTO is the built-in choice. */
    ccomm_algorithm_t staged;
    uint32_t hops; /* For an all-reduce in either kind of packets. Otherwise 1. */
    bool tries_zero_copy;
} cc_coll_choice_t;

static inline bool cc_coll_is_same_choice(cc_coll_choice_t one, cc_coll_choice_t other)
{
    return one.staged == other.staged && one.hops == other.hops &&
           one.tries_zero_copy == other.tries_zero_copy;
}

/* It holds for parts of `from_bytes` or more, up to the collective's next rule. */
typedef struct cc_coll_rule {
    ccomm_collective_t collective;
    uint64_t from_bytes;
    cc_coll_choice_t choice;
} cc_coll_rule_t;

typedef enum cc_coll_devices {
    CC_COLL_ON_GPUS,
    CC_COLL_ON_CPUS,
    CC_COLL_ON_BOTH,
} cc_coll_devices_t;

/* The shape of job that a file's rules are for. */
typedef struct cc_coll_job {
    cc_coll_devices_t devices;
    uint32_t ranks;
    uint32_t nodes;
    uint32_t blocks;
} cc_coll_job_t;

/* One job's rules, in the order of their collectives and sizes. The owner frees `rules`. */
typedef struct cc_coll_tuning {
    cc_coll_rule_t *rules;
    size_t count;
} cc_coll_tuning_t;

/* Gives the choice of the rule that holds for a call, or null. */
const cc_coll_choice_t *cc_coll_find_choice(const cc_coll_tuning_t *tuning,
                                            ccomm_collective_t collective, uint64_t bytes);

/* It depends on the rules alone, and not on how a file spells them. */
uint64_t cc_coll_digest_tuning(const cc_coll_tuning_t *tuning);

/* Reads the rules for a job from a file. If the file has no such job, `warns` says so. */
ccomm_status_t cc_coll_load_tuning(const char *path, cc_coll_job_t job, bool warns,
                                   cc_coll_tuning_t *tuning);

/* The rest is the file as a whole, which ccomm-bench needs in order to change a part of it. */

/* A line that starts a job, or holds one of its rules. */
typedef struct cc_coll_tuning_line {
    size_t number;
    size_t start; /* The offsets of its text, with its comment and its end of line. */
    size_t end;
    cc_coll_job_t job;
    bool is_rule;
    cc_coll_rule_t rule;
} cc_coll_tuning_line_t;

typedef struct cc_coll_tuning_file {
    char *text;
    bool has_format;
    cc_coll_tuning_line_t *lines;
    size_t count;
} cc_coll_tuning_file_t;

/* Checks all of a file, whatever its jobs. After a failure there is nothing to free. */
ccomm_status_t cc_coll_read_tuning_file(const char *path, cc_coll_tuning_file_t *file);
void cc_coll_free_tuning_file(cc_coll_tuning_file_t *file);

ccomm_status_t cc_coll_select_job(const cc_coll_tuning_file_t *file, cc_coll_job_t job,
                                  cc_coll_tuning_t *tuning);

bool cc_coll_is_same_job(cc_coll_job_t one, cc_coll_job_t other);

/* Takes the name of a collective that has more than one algorithm. */
ccomm_status_t cc_coll_parse_tunable(const char *text, ccomm_collective_t *collective);

typedef struct cc_coll_words {
    char text[80];
} cc_coll_words_t;

/* These give the words that a file has. */
cc_coll_words_t cc_coll_spell_job(cc_coll_job_t job);
cc_coll_words_t cc_coll_spell_collective(ccomm_collective_t collective);
cc_coll_words_t cc_coll_spell_choice(cc_coll_choice_t choice);

#endif
