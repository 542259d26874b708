#include "program/fail.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "program/progress.h"

static void say(const char *format, va_list arguments)
{
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    bench_progress_clear();
    fprintf(stderr, "ccomm-bench: %s\n", text);
}

void bench_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

void bench_exit(int code, const char *format, ...)
{
    /* Never unlocked, so that only the first rank of a process to fail is heard. */
    flockfile(stderr);
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    /* Exit handlers would wait for the other ranks' kernels. */
    _exit(code);
}

void bench_must(ccomm_status_t status)
{
    if (status != CCOMM_OK)
        bench_fail("%s (%s)", ccomm_last_error(), ccomm_status_name(status));
}

void *bench_allocate(size_t count, size_t bytes)
{
    void *memory = calloc(count, bytes);
    if (!memory)
        bench_fail("out of host memory; use fewer --ranks");
    return memory;
}
