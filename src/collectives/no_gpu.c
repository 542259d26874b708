/* Stands in for gpu.cu in a build without nvcc. */
#include "executor.h"
#include "fail.h"

ccomm_status_t cc_coll_open_gpu_executor(int device, const ccomm_coll_config_t *config,
                                         cc_coll_executor_t **executor)
{
    (void)config;
    (void)executor;
    return cc_coll_fail(CCOMM_ERR_UNSUPPORTED,
                        "libccomm_collectives has no kernels for GPU %d: build it with nvcc, or "
                        "use a CPU context",
                        device);
}
