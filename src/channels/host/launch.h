/* Runs jobs on a context's device: as the library's kernels on a GPU, and as calls on the CPU. */
#ifndef CC_CHANNELS_HOST_LAUNCH_H
#define CC_CHANNELS_HOST_LAUNCH_H

#include "base/status.h"
#include "channels/host/job.h"
#include "device/device.h"

typedef struct cc_launcher {
    cc_device_t *device;
    bool on_gpu;
    cc_kernel_t *copy;
    cc_kernel_t *step;
    cc_failure_t unavailable; /* Why this GPU cannot run the kernels. */
} cc_launcher_t;

/* Loads the kernels. It is no error if they do not suit the GPU, since few programs need them. */
ccomm_status_t cc_launcher_init(cc_launcher_t *launcher, cc_device_t *device);

/* This and the next need the device to be current. `stream` is the driver's own handle. */
ccomm_status_t cc_launch_step(const cc_launcher_t *launcher, const cc_job_t *job, void *stream);

/*
 * Copies any number of pages, by as many launches of the job as they need. The remote region must
 * be mapped.
 */
ccomm_status_t cc_launch_copies(const cc_launcher_t *launcher, cc_job_t *job,
                                const ccomm_page_t *pages, size_t count, void *stream);

/* Gives the job as many of the pages as it holds. */
void cc_job_take_pages(cc_job_t *job, const ccomm_page_t *pages, size_t count);

#endif
