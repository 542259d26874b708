#ifndef TESTS_CORE_WIRE_KERNEL_H
#define TESTS_CORE_WIRE_KERNEL_H

#include "support/kernel.h"

CCOMM_BEGIN_DECLS

enum {
    MAX_WIRES = 4,
    WIRE_BYTES =
        4096, /* What travels. A wire's region is a source and then an inbox of this size. */
};

typedef struct trade_args {
    uint32_t count;
    ccomm_channel_t channels[MAX_WIRES];
    ccomm_ref_t mine[MAX_WIRES];
    ccomm_ref_t theirs[MAX_WIRES];
} trade_args_t;

/* Puts each source into the peer's inbox, and waits for what the peers put. */
extern const kernel_t trade_kernel;

CCOMM_END_DECLS

#endif
