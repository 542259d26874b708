/* A kernel that keeps all but one of the GPU's SMs to itself. */
#ifndef TESTS_COLLECTIVES_PERSISTENT_KERNEL_H
#define TESTS_COLLECTIVES_PERSISTENT_KERNEL_H

#include <ccomm/types.h>

CCOMM_BEGIN_DECLS

/* Returns once all its blocks run. */
void persistent_kernel_start(void *stream);

void persistent_kernel_stop(void);

CCOMM_END_DECLS

#endif
