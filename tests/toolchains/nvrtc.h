#ifndef TESTS_TOOLCHAINS_NVRTC_H
#define TESTS_TOOLCHAINS_NVRTC_H

/*
 * Compiles a file for sm_`architecture`, with no headers but ccomm's, unless `more_options`
 * adds some. That list ends with null, or is null. Gives a cubin to free(), or
 * prints why not and gives null. A warning counts as a failure.
 */
char *compile_with_nvrtc(const char *path, int architecture, const char *const *more_options);

#endif
