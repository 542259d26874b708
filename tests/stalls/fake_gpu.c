/* Runs the library's own kernels for the fake driver, with or without nvcc. */
#include "channels/host/launch.h"
#include "stalls/fixture.h"

enum {
    QUEUE_DEPTH = 1024
};

typedef struct queued {
    bool is_copy;
    cc_job_t job;
} queued_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static queued_t queue[QUEUE_DEPTH];
static unsigned launched;
static unsigned finished;

/* Only the address matters. */
static char copy_kernel;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(cc_launcher_init) __wrap_cc_launcher_init;
__typeof__(cc_kernel_launch) __wrap_cc_kernel_launch;

ccomm_status_t __wrap_cc_launcher_init(cc_launcher_t *launcher, cc_device_t *device)
{
    *launcher = (cc_launcher_t){device, .on_gpu = true, .copy = (cc_kernel_t *)&copy_kernel};
    return CCOMM_OK;
}

ccomm_status_t __wrap_cc_kernel_launch(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                                       unsigned threads, const void *parameter, void *stream)
{
    (void)device;
    (void)blocks;
    (void)threads;
    (void)stream;
    /* A launch takes a while, so one that a call has not waited for comes too late. */
    sleep_us(200);
    await(!fake_cuda()->frozen);
    pthread_mutex_lock(&lock);
    check(launched - finished < QUEUE_DEPTH);
    queue[launched++ % QUEUE_DEPTH] = (queued_t){kernel != NULL, *(const cc_job_t *)parameter};
    pthread_mutex_unlock(&lock);
    return CCOMM_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static bool take_kernel(queued_t *next)
{
    pthread_mutex_lock(&lock);
    bool any = finished != launched;
    if (any)
        *next = queue[finished++ % QUEUE_DEPTH];
    pthread_mutex_unlock(&lock);
    return any;
}

unsigned run_queued_kernels(void)
{
    unsigned count = 0;
    for (queued_t next; take_kernel(&next); count++) {
        cc_job_t *job = &next.job;
        job->channel = stand_in_channel(job->channel);
        job->remote.address = fake_cuda_on_cpu(job->remote.address);
        job->local.address = fake_cuda_on_cpu(job->local.address);
        job->peer_inbox = fake_cuda_on_cpu(job->peer_inbox);
        job->report = fake_cuda_on_cpu(job->report);
        if (next.is_copy)
            cc_job_copy(job, ME, 0, 1);
        else
            cc_job_step(job);
    }
    return count;
}
