#include "failure/loop_kernel.h"

static __global__ void idle(void)
{
}

const void *cold_kernel(void)
{
    return (const void *)idle;
}
