/*
 * A context's progress thread, which users know as the proxy. It polls the context's links, and the
 * tasks that the layer above adds: one for each set of ports.
 *
 * The thread owns the links, the tasks and the table of keys, and holds `lock` while it is awake.
 * Another thread that needs any of them pauses it, and stands in for it until it resumes.
 */
#ifndef CC_CORE_PROGRESS_H
#define CC_CORE_PROGRESS_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/list.h"
#include "core/keys.h"
#include "links/registry.h"

typedef struct cc_task cc_task_t;

typedef struct cc_task_ops {
    /*
     * Returns whether there was work. `about_to_sleep` is set if the thread will otherwise sleep.
     */
    bool (*poll)(cc_task_t *task, bool about_to_sleep);
    /* Returns whether all its work has finished or been given up. If not, it hurries that work. */
    bool (*drained)(cc_task_t *task);
    /*
     * Like drained(), but only for work that may name `key`, and that began before the first call
     * with this `revocation` number. Later work does not count, so a busy task cannot hold a
     * revocation up.
     */
    bool (*quiesced)(cc_task_t *task, uint32_t key, uint64_t revocation);
    /* The proxy process is gone, for the reason in `loss`. This is called again and again. */
    void (*lose_process)(cc_task_t *task, const cc_failure_t *loss);
} cc_task_ops_t;

struct cc_task {
    cc_list_t node;
    const cc_task_ops_t *ops;
    const void *group; /* cc_progress_drain() can wait for a whole group. */
};

typedef struct cc_progress {
    cc_link_params_t params;
    pthread_mutex_t lock; /* The thread holds this whenever it is awake. */
    pthread_cond_t resumed;
    atomic_int pausers; /* How many threads have paused it, or are waiting to. */
    pthread_t thread;
    int wake_fd; /* -1 until the thread has started. */
    bool asleep;
    bool woken; /* The next sweep counts as work, so the thread spins again. */
    bool stopping;
    int saved_device;
    bool entered_device;
    uint64_t last_revocation;
    cc_list_t tasks;
    cc_link_t *links[CC_LINK_COUNT];
    /*
     * A link that pins memory, once it has imported a peer's region. New regions are registered
     * with it.
     */
    cc_link_t *registering_link;
    cc_keys_t keys;
    void *scratch; /* One block from malloc(), which the tasks use in turn. */
} cc_progress_t;

/* Refuses a CPU or a NIC that the settings name and this process does not have. */
ccomm_status_t cc_progress_check_settings(const cc_settings_t *settings, const cc_logger_t *logger);

void cc_progress_init(cc_progress_t *progress, cc_device_t *device, const cc_settings_t *settings,
                      const cc_logger_t *logger);

/* Stops the thread and closes the links. All tasks, endpoints and regions must be gone. */
void cc_progress_finish(cc_progress_t *progress);

/* Between these two calls the caller stands in for the thread, with the device current if the links
 * need that. */
void cc_progress_pause(cc_progress_t *progress);
void cc_progress_resume(cc_progress_t *progress);

/* Gives a link, which it opens if need be. The first one starts the thread. It needs a pause. */
ccomm_status_t cc_progress_link(cc_progress_t *progress, ccomm_link_t id, cc_link_t **link);

/* Has the links free the buffers that no endpoint uses. */
void cc_progress_trim(cc_progress_t *progress);

/* Ends the thread's sleep, and keeps it spinning as work would. It needs a pause. */
void cc_progress_wake(cc_progress_t *progress);

/*
 * Waits for one task, or for a group of them, to drain. Returns false at the deadline, even if the
 * thread is stuck in the driver.
 */
bool cc_progress_drain(cc_progress_t *progress, const void *task_or_group, uint64_t deadline);

/*
 * Revokes the region's key, and waits until no task or link uses the region. At the deadline it
 * takes the region from the links by force, and may then return a usage that is not idle.
 */
cc_usage_t cc_progress_revoke(cc_progress_t *progress, cc_region_t *region, uint64_t deadline);

#endif
