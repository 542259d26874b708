#ifndef TESTS_DEVICE_FAKE_CUDA_INTERNAL_H
#define TESTS_DEVICE_FAKE_CUDA_INTERNAL_H

#include <stdbool.h>

#include "base/list.h"
#include "device/cuda/driver_types.h"
#include "device/fake_cuda/fake_cuda.h"

#define DECLARE(symbol, ...) CUresult(symbol)(__VA_ARGS__);
CC_CUDA_CALLS(DECLARE)

/* Only tests call these. */
CUresult cuCtxGetCurrent(CUcontext *context);
CUresult cuMemAllocManaged(CUdeviceptr *base, size_t bytes, unsigned flags);
CUresult cuMemAllocAsync(CUdeviceptr *base, size_t bytes, CUstream stream);

extern fake_cuda_t fake_cuda_controls;
#define controls fake_cuda_controls

typedef enum trait {
    PLAIN = 0,
    CLEANUP = 1,       /* No failure is injected. */
    NEEDS_CONTEXT = 2, /* Fails without a current context. */
    UNSAFE = 4,        /* Breaks a capture, unless the thread is in relaxed mode. */
    BLOCKS = 8,
} trait_t;

CUresult begin_call(unsigned traits);
void end_call(const CUresult *verdict);

/* Starts every entry point. It holds the driver's one lock until that function returns. */
#define CALL(traits)                                                          \
    __attribute__((cleanup(end_call))) CUresult verdict = begin_call(traits); \
    if (verdict != CUDA_SUCCESS)                                              \
    return verdict

/* -1 without a current context. */
CUdevice current_gpu(void);

/* A board is a GPU's number on the machine, which is the same in every process. */
int board_of(CUdevice gpu);
CUdevice gpu_of(int board);
bool can_reach(CUdevice gpu, int board);
bool peer_access_enabled(CUdevice gpu, CUdevice peer);

/* Aborts rather than fail. */
void *new_object(size_t bytes);
void free_object(void *object);

typedef enum region_kind {
    CLASSIC,
    MANAGED,
    POOLED,
    IPC_MAPPING,
    CHUNK,
    HOST_ALLOCATION,
    HOST_PIN,
} region_kind_t;

typedef struct region {
    cc_list_t node;
    region_kind_t kind;
    CUdeviceptr base;
    size_t bytes;
    unsigned long long buffer_id;
    int board;       /* Where GPU memory is. */
    unsigned access; /* A bit for each GPU that it is mapped for. */
    int fd;
    struct handle *handle;
} region_t;

static inline bool is_on_host(const region_t *region)
{
    return region->kind == HOST_ALLOCATION || region->kind == HOST_PIN;
}

region_t *region_add(region_kind_t kind, CUdeviceptr base, size_t bytes, int board);
region_t *region_at(CUdeviceptr address);
void region_remove(region_t *region);

/* Gives a descriptor whose name records the board, or -1 if a GPU would not have that much. */
int create_gpu_memory(int board, size_t bytes);

#endif
