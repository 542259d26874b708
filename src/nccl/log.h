/* What NCCL_DEBUG asks for, on standard error or in NCCL_DEBUG_FILE. */
#ifndef CC_NCCL_LOG_H
#define CC_NCCL_LOG_H

#include <ccomm/context.h>

/* Says once which library this is, at any level of NCCL_DEBUG. */
void cc_nccl_log_version(void);

/* Prints an error that a call returns, from NCCL_DEBUG=WARN on. */
void log_error(const char *text);

/* Prints what no result reports. As ccomm's warnings are, it is printed by default. */
__attribute__((format(printf, 1, 2))) void cc_nccl_warn(const char *format, ...);

/* For a context's config, so that ccomm's own lines reach the file. Null if there is none. */
ccomm_log_fn cc_nccl_log_callback(void);

#endif
