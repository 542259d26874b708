#include "toolchains/nvrtc.h"

#include <limits.h>
#include <nvrtc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_OPTIONS = 8
};

static bool succeeded(nvrtcResult result)
{
    if (result != NVRTC_SUCCESS)
        fprintf(stderr, "%s\n", nvrtcGetErrorString(result));
    return result == NVRTC_SUCCESS;
}

/* Prints the log if it is not. */
static bool log_is_empty(nvrtcProgram program)
{
    size_t bytes;
    if (!succeeded(nvrtcGetProgramLogSize(program, &bytes)))
        return false;
    char *log = malloc(bytes);
    if (log && succeeded(nvrtcGetProgramLog(program, log)))
        fputs(log, stderr);
    free(log);
    return bytes <= 1;
}

static char *take_cubin(nvrtcProgram program)
{
    size_t bytes;
    if (!succeeded(nvrtcGetCUBINSize(program, &bytes)) || bytes == 0)
        return NULL;
    char *cubin = malloc(bytes);
    if (cubin && succeeded(nvrtcGetCUBIN(program, cubin)))
        return cubin;
    free(cubin);
    return NULL;
}

char *compile_with_nvrtc(const char *path, int architecture, const char *const *more_options)
{
    char source[PATH_MAX + 16];
    char target[32];
    snprintf(source, sizeof source, "#include \"%s\"\n", path);
    snprintf(target, sizeof target, "-arch=sm_%d", architecture);
    const char *options[MOST_OPTIONS] = {target, "-std=c++17", "-I" SOURCE_ROOT "/include"};
    int count = 3;
    while (more_options && *more_options && count < MOST_OPTIONS)
        options[count++] = *more_options++;

    nvrtcProgram program;
    if (!succeeded(nvrtcCreateProgram(&program, source, "main.cu", 0, NULL, NULL)))
        return NULL;
    nvrtcResult result = nvrtcCompileProgram(program, count, options);
    char *cubin = log_is_empty(program) && succeeded(result) ? take_cubin(program) : NULL;
    nvrtcDestroyProgram(&program);
    return cubin;
}
