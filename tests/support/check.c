#include "support/check.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    SHORTEST_SLEEP_US = 50,
    LONGEST_SLEEP_US = 2000
};

static _Thread_local check_origin_t origin = {.rank = -1};

check_origin_t *check_origin(void)
{
    return &origin;
}

void sleep_us(unsigned microseconds)
{
    usleep(microseconds);
}

/* In a virtual machine, a thread that wakes every 50 us takes a third of a core. */
unsigned back_off(uint64_t slept_us)
{
    uint64_t length = SHORTEST_SLEEP_US + slept_us / 8;
    length = length < LONGEST_SLEEP_US ? length : LONGEST_SLEEP_US;
    sleep_us((unsigned)length);
    return (unsigned)length;
}

void check_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(origin.note, sizeof origin.note, format, arguments);
    va_end(arguments);
}

void check_failed(const char *file, int line, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "%s:%d: rank %d: %s%s%s\n    last error: %s\n", file, line, origin.rank,
            origin.note, *origin.note ? ": " : "", text, ccomm_last_error());
    /* Exit handlers could wait for a kernel that still spins. */
    _exit(EXIT_FAILURE);
}

void check_equal_at(uint64_t got, uint64_t wanted, const char *text, const char *file, int line)
{
    if (got != wanted)
        check_failed(file, line, "%s is %" PRIu64 " (%#" PRIx64 "), not %" PRIu64 " (%#" PRIx64 ")",
                     text, got, got, wanted, wanted);
}

void check_status_at(ccomm_status_t got, ccomm_status_t wanted, const char *mention,
                     const char *text, const char *file, int line)
{
    if (got != wanted)
        check_failed(file, line, "%s gave %s, not %s", text, ccomm_status_name(got),
                     ccomm_status_name(wanted));
    char pattern[256];
    snprintf(pattern, sizeof pattern, "*%s*", mention);
    if (fnmatch(pattern, ccomm_last_error(), FNM_CASEFOLD) != 0)
        check_failed(file, line, "the error of %s does not mention \"%s\"", text, mention);
}
