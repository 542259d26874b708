#ifndef TESTS_TRACE_KERNEL_H
#define TESTS_TRACE_KERNEL_H

#include "support/kernel.h"

#define ROUND_NS 200000

typedef struct marks_args {
    ccomm_trace_t trace;
    ccomm_channel_t channel;
    ccomm_ref_t remote;
    ccomm_ref_t local;
    uint64_t rounds;
} marks_args_t;

CCOMM_BEGIN_DECLS

/* Each round is a span of ROUND_NS or more, around a put with its signal, a flush and a wait. */
extern const kernel_t exchange_kernel;

/* Each block makes `rounds` marks at once, whose values count up. */
extern const kernel_t flood_kernel;

extern const kernel_t odd_marks_kernel;

CCOMM_END_DECLS

#endif
