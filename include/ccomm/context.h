/* A context owns one device, the memory on it, and the proxy thread. Communicators borrow it. */
#ifndef CCOMM_CONTEXT_H
#define CCOMM_CONTEXT_H

#include <ccomm/types.h>

CCOMM_BEGIN_DECLS

typedef struct ccomm_context ccomm_context_t;

typedef enum ccomm_device_kind {
    CCOMM_DEVICE_AUTO = 0, /**< An NVIDIA GPU if there is one, else an AMD one, else the CPU. */
    CCOMM_DEVICE_CPU = 1,
    CCOMM_DEVICE_CUDA = 2,
    CCOMM_DEVICE_HIP = 3, /**< An AMD GPU. This has not run on real hardware. */
} ccomm_device_kind_t;

typedef enum ccomm_log_level {
    CCOMM_LOG_DEFAULT = 0, /**< CCOMM_LOG. Without it, warnings; a callback gets errors too. */
    CCOMM_LOG_OFF = 1,
    CCOMM_LOG_ERROR = 2, /**< Failures that a status reports as well. */
    CCOMM_LOG_WARN = 3,  /**< What no status reports, such as a fall-back to a slower link. */
    CCOMM_LOG_INFO = 4,
    CCOMM_LOG_DEBUG = 5,
} ccomm_log_level_t;

/** Where the proxy's copies of GPU memory run. A CPU context has none, and ignores the choice. */
typedef enum ccomm_proxy_kind {
    CCOMM_PROXY_DEFAULT = 0, /**< CCOMM_PROXY. Without it, a thread. */
    CCOMM_PROXY_THREAD = 1,  /**< The faster, but calls such as cudaFree() can stall it. */
    CCOMM_PROXY_PROCESS = 2, /**< A child process with its own GPU context, which they cannot. */
} ccomm_proxy_kind_t;

/** Receives one line. Any thread may call it, the library's too, so it must not call ccomm. */
typedef void (*ccomm_log_fn)(void *data, ccomm_log_level_t level, const char *message);

typedef struct ccomm_context_config {
    size_t struct_size;
    ccomm_device_kind_t device_kind;
    int device_index; /**< The GPU's ordinal, as cudaSetDevice() takes it. */
    ccomm_log_fn log; /**< Null writes to standard error. */
    void *log_data;
    ccomm_log_level_t log_level;
    ccomm_proxy_kind_t proxy;
} ccomm_context_config_t;

#define CCOMM_CONTEXT_CONFIG_INIT    \
    {sizeof(ccomm_context_config_t), \
     CCOMM_DEVICE_AUTO,              \
     0,                              \
     NULL,                           \
     NULL,                           \
     CCOMM_LOG_DEFAULT,              \
     CCOMM_PROXY_DEFAULT}

typedef struct ccomm_context_info_s {
    size_t struct_size;
    ccomm_device_kind_t device_kind; /**< Never CCOMM_DEVICE_AUTO. */
    int device_index;
    char device_name[128];
    size_t retired_bytes;       /**< What ccomm_context_trim() would release. */
    size_t quarantined_regions; /**< Closed regions whose addresses it keeps from reuse. */
    ccomm_proxy_kind_t proxy;   /**< Never CCOMM_PROXY_DEFAULT. */
    int proxy_pid;              /**< The id of the proxy process, or 0. */
} ccomm_context_info_t;

#define CCOMM_CONTEXT_INFO_INIT \
    {sizeof(ccomm_context_info_t), CCOMM_DEVICE_AUTO, 0, {0}, 0, 0, CCOMM_PROXY_DEFAULT, 0}

/** Counts the devices of a kind. A machine without a GPU driver has 0 GPUs, which is no error. */
CCOMM_API ccomm_status_t ccomm_device_count(ccomm_device_kind_t kind, int *count);

/**
 * Creates a context, and reads the CCOMM_ environment variables for it and its communicators. On a
 * GPU it shares the primary context, which the CUDA runtime uses too. Gives CCOMM_ERR_INVALID if a
 * variable is malformed, or names a NIC or a CPU that this process does not have.
 */
CCOMM_API ccomm_status_t ccomm_context_create(const ccomm_context_config_t *config,
                                              ccomm_context_t **context);

/** Says which device and proxy the context has, and how much memory it has retired. */
CCOMM_API ccomm_status_t ccomm_context_info(ccomm_context_t *context, ccomm_context_info_t *info);

/**
 * Releases retired memory now. Destroying a communicator and closing pinned memory only retire it,
 * because a queued kernel may still read it, or the driver would block. Like cudaFree(), this waits
 * for the GPU's queued kernels. Allocating memory and creating a communicator trim by themselves
 * once more than CCOMM_RETIRED_LIMIT has gathered. This call also releases the tcp link's buffers,
 * if no communicator uses them.
 */
CCOMM_API ccomm_status_t ccomm_context_trim(ccomm_context_t *context);

/** No way of waiting for a whole GPU spares both a port's proxy and another thread's capture. */
typedef enum ccomm_spare {
    /** As cudaDeviceSynchronize() does, which invalidates a graph that any thread is capturing. */
    CCOMM_SPARE_PROXY = 0,
    /**
     * As cudaFree() does, which stalls a proxy thread that moves GPU memory. A GPU that uses the
     * CPU's page tables, as those beside a Grace CPU do, has only the other way.
     */
    CCOMM_SPARE_CAPTURES = 1,
} ccomm_spare_t;

/** Waits for all that is queued on the GPU. On the CPU it does nothing. */
CCOMM_API ccomm_status_t ccomm_context_synchronize(ccomm_context_t *context, ccomm_spare_t spare);

/**
 * Destroys the context's communicators, closes its memory, and trims. It passes on a failure of
 * ccomm_comm_destroy(), but destroys everything even then.
 */
CCOMM_API ccomm_status_t ccomm_context_destroy(ccomm_context_t *context);

CCOMM_END_DECLS

#endif
