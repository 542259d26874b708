#include "base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define QUOTE(text) #text
#define VERSION_TEXT(major, minor, patch) QUOTE(major) "." QUOTE(minor) "." QUOTE(patch)

static _Thread_local char last_error[CC_MESSAGE_BYTES];

const char *ccomm_version(void)
{
    return VERSION_TEXT(CCOMM_VERSION_MAJOR, CCOMM_VERSION_MINOR, CCOMM_VERSION_PATCH);
}

const char *ccomm_status_name(ccomm_status_t status)
{
#define NAME(status) [status] = #status
    static const char *const names[] = {
        NAME(CCOMM_OK),
        NAME(CCOMM_PENDING),
        NAME(CCOMM_ERR_INVALID),
        NAME(CCOMM_ERR_RANGE),
        NAME(CCOMM_ERR_TIMEOUT),
        NAME(CCOMM_ERR_ABORTED),
        NAME(CCOMM_ERR_PEER_LOST),
        NAME(CCOMM_ERR_MISMATCH),
        NAME(CCOMM_ERR_UNSUPPORTED),
        NAME(CCOMM_ERR_LIMIT),
        NAME(CCOMM_ERR_NO_MEMORY),
        NAME(CCOMM_ERR_SYSTEM),
        NAME(CCOMM_ERR_DEVICE),
        NAME(CCOMM_ERR_LINK),
    };
#undef NAME
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "an unknown status";
}

const char *ccomm_last_error(void)
{
    return last_error;
}

static void describe(const char *format, va_list arguments)
{
    /* The text is formatted in a buffer of its own, because an argument may be the old text. */
    char text[CC_MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    memcpy(last_error, text, strlen(text) + 1);
}

void cc_describe(const char *format, ...)
{
    int error = errno;
    va_list arguments;
    va_start(arguments, format);
    describe(format, arguments);
    va_end(arguments);
    errno = error;
}

void ccomm_set_last_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    describe(format ? format : "", arguments);
    va_end(arguments);
}

static const char *usual_remedy(int error)
{
    switch (error) {
    case EMFILE:
    case ETOOMANYREFS:
        return " (raise `ulimit -n`)";
    case ENOMEM:
        return " (free memory, or raise the container's or `ulimit`'s limit)";
    default:
        return "";
    }
}

void cc_describe_errno(const char *format, ...)
{
    int error = errno;
    char reason[128];
    va_list arguments;
    va_start(arguments, format);
    describe(format, arguments);
    va_end(arguments);
    cc_describe("%s: %s%s", last_error, strerror_r(error, reason, sizeof reason),
                usual_remedy(error));
    errno = error;
}

void cc_failure_keep(cc_failure_t *failure, ccomm_status_t status)
{
    if (status == CCOMM_OK || failure->status != CCOMM_OK)
        return;
    failure->status = status;
    memcpy(failure->message, last_error, sizeof failure->message);
}

ccomm_status_t cc_failure_raise(const cc_failure_t *failure)
{
    if (failure->status != CCOMM_OK)
        cc_describe("%s", failure->message);
    return failure->status;
}
