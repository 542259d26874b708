#ifndef TESTS_REQUESTS_KERNEL_H
#define TESTS_REQUESTS_KERNEL_H

#include "support/kernel.h"

enum {
    WORDS = 4096,
    MAX_STEPS = 8,
};

/* Each rank's region. It lies in host memory, so that handlers and kernels both reach it. */
typedef struct region {
    uint64_t source[WORDS];
    uint64_t target[WORDS];
    uint64_t fetched[WORDS];
    uint64_t staged[WORDS];
    uint64_t word;
    uint64_t reply;
} region_t;

/* A step that takes a number is given the count of rounds so far, plus its `number`. */
typedef enum action {
    END,
    FILL,    /* Writes pattern(number, i) to the source. */
    PUT,     /* Copies the source to the peer's target. */
    GET,     /* Copies the peer's source to `fetched`. */
    REQUEST, /* Its tag is the number, and its values are those of value_of(). */
    SIGNAL,
    WAIT,
    FLUSH,
    CHECK_TARGET, /* The target holds pattern(number, i). */
    CHECK_WORD,   /* The word holds the number. */
    CHECK_REPLY,  /* The reply holds the number. */
} action_t;

typedef struct step {
    action_t action;
    uint32_t number;
    ccomm_status_t status; /* What the step must give. */
} step_t;

typedef struct script {
    ccomm_channel_t port;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    uint32_t rounds;
    step_t steps[MAX_STEPS + 1];
} script_t;

#if defined(__CUDACC__) || defined(__HIP__)
#define ON_BOTH_SIDES static inline __host__ __device__
#else
#define ON_BOTH_SIDES static inline
#endif

ON_BOTH_SIDES uint64_t pattern(uint64_t number, uint64_t index)
{
    return number << 32 | (index + 1);
}

/* Eight tags in a row give the values every combination of top bits. */
ON_BOTH_SIDES uint64_t value_of(uint32_t tag, uint32_t block, uint32_t index)
{
    uint64_t low_bits = index == 0 ? block : ~(uint64_t)tag * index << 1 >> 1;
    return (uint64_t)(tag >> index & 1) << 63 | low_bits;
}

CCOMM_BEGIN_DECLS

/* Each block takes all steps, once for each round. */
extern const kernel_t script_kernel;

CCOMM_END_DECLS

#endif
