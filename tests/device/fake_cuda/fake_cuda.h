/*
 * Controls of the fake CUDA driver, a libcuda.so.1 that shows what one real GPU cannot. CMake's
 * ccomm_fake_cuda_test() runs a program against it; the program need not link anything for it.
 *
 * Its "GPU memory" is shared host memory, so CPU code can stand in for kernels. Streams do their
 * work within the call. Like the real driver, it wants a current context, refuses a copy that
 * crosses the end of a pin, and faults on another GPU's memory until access has been granted.
 * As CUDA and HIP allow, pinned memory has another address on the device, at which the CPU faults.
 */
#ifndef TESTS_DEVICE_FAKE_CUDA_FAKE_CUDA_H
#define TESTS_DEVICE_FAKE_CUDA_FAKE_CUDA_H

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

enum {
    FAKE_CUDA_MAX_GPUS = 8
};

/* The device's address of pinned memory has this bit, which no address of the CPU's has. */
#define FAKE_CUDA_PIN_BIT ((uintptr_t)1 << 62)

/* For CPU code that stands in for a kernel. It leaves any other address as it is. */
static inline void *fake_cuda_on_cpu(const void *address)
{
    return (void *)((uintptr_t)address & ~FAKE_CUDA_PIN_BIT);
}

typedef struct fake_cuda {
    /*
     * Settings, which a test may change at any time. Each starts from a variable, such as
     * FAKE_CUDA_GPUS or FAKE_CUDA_NO_PEER_ACCESS, which is how to set it in other processes.
     */
    atomic_int gpus;             /* 2 by default. */
    atomic_int first_gpu;        /* Rotates the ordinals, as CUDA_VISIBLE_DEVICES can. */
    atomic_int version;          /* 12040 by default. */
    atomic_int no_peer_access;   /* No GPU can reach another. */
    atomic_int peer_atomics;     /* As over NVLink. */
    atomic_int lose_peer_writes; /* A stream's writes to another GPU's memory succeed and vanish. */
    atomic_int refuse_pitches;   /* Every 2D copy fails with CUDA_ERROR_INVALID_VALUE. */
    atomic_int no_vmm;           /* 1 denies having virtual memory; 2 claims it, then refuses it. */
    atomic_int no_dmabuf;        /* As with the proprietary kernel modules. */
    atomic_int mps;              /* Claims that processes share each GPU through MPS. */
    atomic_int unordered_rdma;   /* As before Ampere. */
    atomic_int host_page_tables; /* As beside a Grace CPU: ending a pin waits for nothing. */
    atomic_int foreign_kernels;  /* No image has code for the GPU. */
    atomic_int stall;            /* Streams still do their work, but never report it done. */
    atomic_int block_copies;     /* A copy does not return while this is set. */
    atomic_int frozen;           /* No call returns, as behind cudaFree() while a kernel runs. */
    atomic_int shut_down;        /* Every call fails, as after the driver's exit handler. */
    atomic_int fail_after; /* If n > 0, the nth call from now is out of memory. Not cleanup. */

    /* Counts, which a test may reset, except the first. */
    atomic_int live_objects; /* Context references, streams, handles, addresses, mappings, pins. */
    atomic_int contexts_created[FAKE_CUDA_MAX_GPUS];
    atomic_int blocking_calls;   /* Calls that would wait for running kernels. */
    atomic_int capture_breakers; /* Calls that would invalidate another thread's graph capture. */
    atomic_int rdma_capable_chunks;
    atomic_int sync_memops;
    atomic_int blocked_copies; /* Those that are held now. */
    atomic_int copies;
    atomic_int row_copies;
    atomic_int stores;
    atomic_int libraries;
    atomic_int launches; /* Kernels never run. */
} fake_cuda_t;

/* Aborts unless libcuda.so.1 is the fake. */
static inline fake_cuda_t *fake_cuda(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    fake_cuda_t *controls = driver ? dlsym(driver, "fake_cuda_controls") : NULL;
    if (!controls)
        abort();
    dlclose(driver);
    return controls;
}

#endif
