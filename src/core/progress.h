/*
 * A context's progress thread, which serves its links and whatever the layer above registers. It
 * owns those and the key table, and takes no lock while it works. Other threads pause it instead.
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
    /* Tells whether there was work. `about_to_sleep` precedes a sleep. */
    bool (*poll)(cc_task_t *task, bool about_to_sleep);
    /* Whether all its work has finished or been given up. If not, it hurries. */
    bool (*drained)(cc_task_t *task);
    /* The same for work that may name `key`, and that began before `ticket` was first shown. */
    bool (*quiesced)(cc_task_t *task, uint32_t key, uint64_t epoch);
} cc_task_ops_t;

struct cc_task {
    cc_list_t node;
    const cc_task_ops_t *ops;
    const void *group; /* What it is drained with. */
};

typedef struct cc_progress {
    cc_link_params_t params;
    pthread_mutex_t lock; /* The thread holds it whenever it is awake. */
    pthread_cond_t resumed;
    atomic_int pausers;
    pthread_t thread;
    int wake_fd; /* -1 until the thread has started. */
    bool asleep;
    bool woken;
    bool stopping;
    int saved_device;
    bool entered_device;
    uint64_t last_epoch;
    cc_list_t tasks;
    cc_link_t *links[CC_LINK_COUNT];
    cc_link_t *registering_link; /* Null until such a link has adopted a peer's region. */
    cc_keys_t keys;
    void *scratch; /* For the tasks, which take turns. Freed with the rest. */
} cc_progress_t;

/* Refuses a CPU or a NIC that the settings name and this process does not have. */
ccomm_status_t cc_progress_check_settings(const cc_settings_t *settings, const cc_logger_t *logger);

void cc_progress_init(cc_progress_t *progress, cc_device_t *device, const cc_settings_t *settings,
                      const cc_logger_t *logger);

/* Its tasks, endpoints and regions must be gone. */
void cc_progress_finish(cc_progress_t *progress);

/* Between these two the caller stands in for the thread, with the device current. */
void cc_progress_pause(cc_progress_t *progress);
void cc_progress_resume(cc_progress_t *progress);

/* While paused. The first link starts the thread. */
ccomm_status_t cc_progress_link(cc_progress_t *progress, ccomm_link_t id, cc_link_t **link);

/* Has the links let go of the buffers that no endpoint uses. */
void cc_progress_trim(cc_progress_t *progress);

/* While paused. Ends the thread's sleep, and keeps it awake as work would. */
void cc_progress_wake(cc_progress_t *progress);

/*
 * Waits for one task, or for a group of them, to drain. Returns false at the deadline, even if the
 * thread is stuck in the driver.
 */
bool cc_progress_drain(cc_progress_t *progress, const void *task_or_group, uint64_t deadline);

/*
 * Revokes the region's key, and waits until no task or link uses it. At the deadline it takes the
 * region from the links by force, and may then return a usage that is not idle.
 */
cc_usage_t cc_progress_revoke(cc_progress_t *progress, cc_region_t *region, uint64_t deadline);

#endif
