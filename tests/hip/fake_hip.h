/*
 * Controls of the fake HIP runtime. It puts HIP's calls, and the ways in which HIP differs from
 * CUDA, over a private copy of the fake CUDA driver's GPUs, whose variables apply here too.
 * FAKE_HIP_VERSION chooses between the behaviours of HIP 5 and of later ones.
 */
#ifndef TESTS_HIP_FAKE_HIP_H
#define TESTS_HIP_FAKE_HIP_H

#include "device/fake_cuda/fake_cuda.h"

typedef struct fake_hip {
    fake_cuda_t *gpus;
    atomic_int no_serial_numbers;
    atomic_int coarse_allocations;     /* Of GPU memory. */
    atomic_int usual_priority_streams; /* Which would share queues with the application's. */
} fake_hip_t;

/* Aborts unless the newest runtime is the fake. */
static inline fake_hip_t *fake_hip(void)
{
    void *runtime = dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NODELETE);
    fake_hip_t *controls = runtime ? dlsym(runtime, "fake_hip_controls") : NULL;
    if (!controls)
        abort();
    dlclose(runtime);
    return controls;
}

/* For hipExtMallocWithFlags(), in place of hipMalloc() and hipMallocManaged(). */
enum {
    FAKE_HIP_COARSE = 0,
    FAKE_HIP_MANAGED = 100,
};

#endif
