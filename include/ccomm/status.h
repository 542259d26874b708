/* Error texts and the library's version. */
#ifndef CCOMM_STATUS_H
#define CCOMM_STATUS_H

#include <ccomm/types.h>

#define CCOMM_VERSION_MAJOR 0
#define CCOMM_VERSION_MINOR 1
#define CCOMM_VERSION_PATCH 0

CCOMM_BEGIN_DECLS

/** The loaded library's version, as "major.minor.patch". */
CCOMM_API const char *ccomm_version(void);

/** The status's identifier, such as "CCOMM_ERR_TIMEOUT". Never null. */
CCOMM_API const char *ccomm_status_name(ccomm_status_t status);

/**
 * Why this thread's latest failed call failed, and what to do about it. Never null. The text lasts
 * until the thread's next call into the library.
 */
CCOMM_API const char *ccomm_last_error(void);

/**
 * Sets that text as printf() would, so that a library built on ccomm reports its own failures the
 * same way. An argument may be ccomm_last_error().
 */
CCOMM_API void ccomm_set_last_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

CCOMM_END_DECLS

#endif
