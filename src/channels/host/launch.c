#include "channels/host/launch.h"

#include <string.h>

#include "channels/host/job.h"

extern const unsigned char cc_kernel_image[];
extern const unsigned char cc_hip_kernel_image[];

static ccomm_status_t find_image(ccomm_device_kind_t kind, cc_image_t **image)
{
    static cc_image_t cuda_image = {
#if CC_HAVE_KERNELS
        .bytes = cc_kernel_image,
#endif
        .loaded = NULL};
    static cc_image_t hip_image = {
#if CC_HAVE_HIP_KERNELS
        .bytes = cc_hip_kernel_image,
#endif
        .loaded = NULL};
    *image = kind == CCOMM_DEVICE_HIP ? &hip_image : &cuda_image;
    if ((*image)->bytes)
        return CCOMM_OK;
    if (kind == CCOMM_DEVICE_HIP)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "this libccomm has no kernels for AMD GPUs: rebuild "
                                              "it with CCOMM_HIP_ARCHITECTURES set");
    return cc_fail(CCOMM_ERR_UNSUPPORTED, "this libccomm was built without nvcc, so it has no "
                                          "kernels: rebuild it with the CUDA toolkit in PATH");
}

static ccomm_status_t load(cc_launcher_t *launcher)
{
    cc_image_t *image;
    ccomm_status_t status = find_image(cc_device_info(launcher->device)->kind, &image);
    if (status == CCOMM_OK)
        status = cc_kernel_load(launcher->device, image, "ccomm_copy_pages", &launcher->copy);
    if (status != CCOMM_OK)
        return status;
    return cc_kernel_load(launcher->device, image, "ccomm_channel_step", &launcher->step);
}

ccomm_status_t cc_launcher_init(cc_launcher_t *launcher, cc_device_t *device)
{
    *launcher = (cc_launcher_t){device, .on_gpu = cc_device_info(device)->kind != CCOMM_DEVICE_CPU};
    ccomm_status_t status = launcher->on_gpu ? load(launcher) : CCOMM_OK;
    if (status != CCOMM_ERR_UNSUPPORTED)
        return status;
    cc_describe("the host cannot issue operations on this GPU: %s", ccomm_last_error());
    cc_failure_keep(&launcher->unavailable, status);
    return CCOMM_OK;
}

ccomm_status_t cc_launch_step(const cc_launcher_t *launcher, const cc_job_t *job, void *stream)
{
    if (launcher->on_gpu)
        return cc_kernel_launch(launcher->device, launcher->step, 1, 1, job, stream);
    cc_job_step(job);
    return CCOMM_OK;
}

void cc_job_take_pages(cc_job_t *job, const ccomm_page_t *pages, size_t count)
{
    job->count = count < CC_JOB_PAGES ? (uint32_t)count : CC_JOB_PAGES;
    if (count != 0)
        memcpy(job->pages, pages, job->count * sizeof *pages);
}

/*
 * Gives how many teams share each page: enough that a team's part of the largest page is no more
 * than an even share of the whole job.
 */
static uint32_t choose_slices(const cc_job_t *job)
{
    const uint64_t teams = (uint64_t)CC_COPY_BLOCKS * CC_COPY_BLOCK_TEAMS;
    uint64_t largest = 0;
    uint64_t total = 0;
    for (uint32_t i = 0; i < job->count; i++) {
        largest = job->pages[i].bytes > largest ? job->pages[i].bytes : largest;
        total += job->pages[i].bytes;
    }
    uint64_t share = (total + teams - 1) / teams;
    share = share < CC_COPY_SLICE_BYTES ? CC_COPY_SLICE_BYTES : share;
    return largest <= share ? 1 : (uint32_t)((largest + share - 1) / share);
}

static ccomm_status_t launch_copy(const cc_launcher_t *launcher, cc_job_t *job, void *stream)
{
    job->slices = launcher->on_gpu ? choose_slices(job) : 1;
    if (!launcher->on_gpu) {
        cc_job_copy(job, ccomm_team_thread(), 0, 1);
        return CCOMM_OK;
    }
    uint32_t slices = job->count * job->slices;
    return cc_kernel_launch(launcher->device, launcher->copy,
                            slices < CC_COPY_BLOCKS ? slices : CC_COPY_BLOCKS,
                            CC_COPY_BLOCK_THREADS, job, stream);
}

ccomm_status_t cc_launch_copies(const cc_launcher_t *launcher, cc_job_t *job,
                                const ccomm_page_t *pages, size_t count, void *stream)
{
    /*
     * First one thread turns a stop into poison, which is all that the copies look at. If each
     * block read the stop word in pinned memory, the reads would queue behind each other, and take
     * longer than the copies.
     */
    uint32_t opcode = job->opcode;
    job->opcode = CC_OP_FLUSH;
    ccomm_status_t status = cc_launch_step(launcher, job, stream);
    job->opcode = opcode;
    for (size_t done = 0; done < count && status == CCOMM_OK; done += job->count) {
        cc_job_take_pages(job, pages + done, count - done);
        status = launch_copy(launcher, job, stream);
    }
    return status;
}
