/* A compute kernel that uses programmatic dependent launch, as those of serving engines do. */
#ifndef TESTS_COLLECTIVES_DEPENDENT_KERNEL_H
#define TESTS_COLLECTIVES_DEPENDENT_KERNEL_H

#include <ccomm/types.h>
#include <cuda_runtime_api.h>

CCOMM_BEGIN_DECLS

/*
 * Sets each element to `element * factor + 1`. It lets the next kernel start at once and writes
 * late, and its grid could fill any GPU while it waits for the kernel before it.
 */
cudaError_t launch_dependent(float *data, uint32_t count, float factor, cudaStream_t stream);

CCOMM_END_DECLS

#endif
