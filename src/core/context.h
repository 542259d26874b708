/*
 * A context: one device, with its settings, its memory and its progress thread. lifecycle.c creates
 * and destroys it.
 */
#ifndef CC_CORE_CONTEXT_H
#define CC_CORE_CONTEXT_H

#include "core/progress.h"
#include "core/trace.h"

/*
 * An object that the layer above keeps for each context: the engine of host-issued operations. It
 * is closed after the context's communicators and memory.
 */
typedef struct cc_service {
    void (*close)(struct cc_service *service);
} cc_service_t;

typedef struct cc_context {
    void *handle;
    cc_settings_t settings;
    cc_logger_t logger;
    atomic_uint fallbacks_logged; /* A bit for each warning that the log callback has had. */
    cc_device_t *device;
    uint32_t owner; /* The number that refs to this context's memory carry. */
    cc_progress_t progress;
    cc_trace_t *trace; /* Null unless CCOMM_TRACE_DIR is set. */
    /*
     * The usage that every buffer has, on top of its own. A port that closes with copies still
     * queued cannot tell which memory they name, so it marks the whole context until the next trim.
     */
    _Atomic cc_usage_t usage;
    /* How many trims are running, and so may still await such copies. */
    atomic_int trims;

    /*
     * The stream for the library's own kernels, or null on the CPU. It is made early, because
     * making a stream can wait for running kernels.
     */
    cc_stream_t *stream;
    /* Guards the setting of `service`. No other lock of the core's is taken under it. */
    pthread_mutex_t service_lock;
    cc_service_t *service;

    pthread_mutex_t lock; /* Guards the rest. */
    bool closing;
    cc_list_t comms;
    cc_list_t memories;
} cc_context_t;

/*
 * Gives a number, never 0, that tells the refs of one context, or of one peer, from all others in
 * the process. Its top bits hold the layout version, for kernels to check.
 */
uint32_t cc_new_owner(void);

/* Releases retired memory if more has gathered than the settings allow. */
void cc_context_trim_excess(cc_context_t *context);

/* Like cc_buffer_alloc(), but if memory has run out it trims the context and tries again. */
ccomm_status_t cc_context_alloc(cc_context_t *context, size_t bytes, ccomm_memory_kind_t kind,
                                cc_buffer_t **buffer);

/* Like cc_buffer_end(), with the context's own usage added. */
void cc_context_release(cc_context_t *context, cc_buffer_t *buffer, cc_usage_t usage);

#endif
