#ifndef CC_CORE_CONTEXT_H
#define CC_CORE_CONTEXT_H

#include "core/progress.h"
#include "core/trace.h"

/* What the layer above keeps for a context, until its communicators and memory are gone. */
typedef struct cc_service {
    void (*close)(struct cc_service *service);
} cc_service_t;

typedef struct cc_context {
    void *handle;
    cc_settings_t settings;
    cc_logger_t logger;
    atomic_uint fallbacks_logged; /* Those that a callback has heard of. */
    cc_device_t *device;
    uint32_t owner;
    cc_progress_t progress;
    cc_trace_t *trace; /* Null unless one was asked for. */
    /*
     * The usage that every buffer has, on top of its own. A port that closes with copies still
     * queued cannot tell which memory they name, so it marks the whole context until the next trim.
     */
    _Atomic cc_usage_t usage;
    atomic_int trims; /* How many are running, and so may still be waiting for such copies. */

    /* For the library's kernels on a GPU. Made early, as making one can wait for running kernels.
     */
    cc_stream_t *stream;
    pthread_mutex_t
        service_lock; /* Guards the setting of `service`, and nests within all others. */
    cc_service_t *service;

    pthread_mutex_t lock; /* Guards the rest. */
    bool closing;
    cc_list_t comms;
    cc_list_t memories;
} cc_context_t;

/* A number, never 0, that tells one context's or one peer's refs from all others in the process. */
uint32_t cc_new_owner(void);

/* Releases retired memory if more has gathered than the settings allow. */
void cc_context_trim_excess(cc_context_t *context);

/* cc_buffer_alloc(), with a second try after a trim. */
ccomm_status_t cc_context_alloc(cc_context_t *context, size_t bytes, ccomm_memory_kind_t kind,
                                cc_buffer_t **buffer);

/* Ends a buffer, or ignores null. `usage` says that kernels or copies may still be queued on it.
 */
void cc_context_release(cc_context_t *context, cc_buffer_t *buffer, cc_usage_t usage);

#endif
