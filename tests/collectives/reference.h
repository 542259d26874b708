/* What the collectives should compute, one element at a time and with none of their code. */
#ifndef TESTS_COLLECTIVES_REFERENCE_H
#define TESTS_COLLECTIVES_REFERENCE_H

#include <ccomm/collectives/types.h>

size_t element_bytes(ccomm_type_t type);

uint64_t scramble(uint64_t value);

double float_value(ccomm_type_t type, uint64_t bits);
uint64_t nearest_float(ccomm_type_t type, double value);

/* Mostly numbers near 1, whose sums round, and some of any bits. */
uint64_t random_element(ccomm_type_t type, uint64_t seed);

typedef struct term {
    uint64_t bits;
    uint64_t scalar;
    int group; /* Groups are reduced first, and then their results. They are numbered from 0. */
} term_t;

uint64_t reduce_terms(ccomm_type_t type, ccomm_op_t op, const term_t *terms, int count);

/* Any NaN matches any other. */
bool same_element(ccomm_type_t type, uint64_t one, uint64_t other);

#endif
