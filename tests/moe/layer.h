/*
 * A rank's MoE object with its buffers, and a plain reference for both calls. A step's routing and
 * values follow from its seed, so each rank knows what all the others send.
 */
#ifndef TESTS_MOE_LAYER_H
#define TESTS_MOE_LAYER_H

#include <ccomm/collectives/moe.h>

#include "support/ranks.h"

typedef enum buffer {
    TOKENS,
    INDICES,
    WEIGHTS,
    ANSWERS,
    PACKED, /* The calls write these. */
    SCALES,
    COUNTS,
    ORIGINS,
    COMBINED,
    BUFFERS,
} buffer_t;

typedef struct layer {
    rank_t *rank;
    ccomm_moe_config_t config;
    ccomm_moe_t *moe;
    int local_experts;
    void *streams[2];
    ccomm_memory_t *memory;
    char *base;
    size_t offsets[BUFFERS + 1]; /* Each buffer ends with a guard. */
} layer_t;

typedef enum routing {
    SKEWED,   /* A few experts get most tokens, and some choices are -1. */
    ALL_ALIKE /* Every token chooses the first experts. */
} routing_t;

typedef struct step {
    uint64_t seed;
    routing_t routing;
    bool is_full; /* Every rank has `max_tokens`. Otherwise each has its own number. */
    bool has_narrow_indices;
    bool transposes_scales;
    bool has_no_origins;
    bool meets; /* All ranks have written their inputs before any makes a call. */
    /* If this is set, it replaces the last choice of rank 0's token 1. */
    const int64_t *planted;
    int layer;
    uint32_t excluded; /* A bit for each rank. */
    uint32_t failed;   /* The ranks that have no answers. */
} step_t;

/* CPU ranks get several blocks too, unless the config says how many. */
layer_t layer_open(rank_t *rank, ccomm_moe_config_t config);
void layer_close(layer_t *layer);

int64_t step_index(const layer_t *layer, const step_t *step, int rank, int token, int choice);

/* Writes all inputs, the experts' answers too, and fills the outputs with a pattern. */
void step_prepare(const layer_t *layer, const step_t *step);

ccomm_moe_dispatch_t step_dispatch(const layer_t *layer, const step_t *step);
ccomm_moe_combine_t step_combine(const layer_t *layer, const step_t *step);

/* These compare every byte in and around the outputs. */
void check_dispatch(const layer_t *layer, const step_t *step);
void check_combine(const layer_t *layer, const step_t *step);

/* All of it, with whole calls. It gives the object's error. */
ccomm_status_t step_run(const layer_t *layer, const step_t *step);

void layer_read(const layer_t *layer, buffer_t buffer, void *to, size_t bytes);

#endif
