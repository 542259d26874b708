#include "program/progress.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#define ERASE_LINE "\r\033[K"

static atomic_bool shown;

void bench_progress_show(const char *benchmark, const char *variant)
{
    if (!isatty(STDERR_FILENO))
        return;
    fprintf(stderr, ERASE_LINE "measuring %s, %s ...", benchmark, variant);
    atomic_store(&shown, true);
}

void bench_progress_clear(void)
{
    if (atomic_exchange(&shown, false))
        fputs(ERASE_LINE, stderr);
}
