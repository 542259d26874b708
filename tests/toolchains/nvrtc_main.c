/* nvrtc FILE ARCHITECTURE [OPTION...] succeeds if NVRTC compiles the file. */
#include <stdlib.h>

#include "toolchains/nvrtc.h"

int main(int argc, char **argv)
{
    char *cubin = argc >= 3 ? compile_with_nvrtc(argv[1], (int)strtol(argv[2], NULL, 10),
                                                 (const char *const *)argv + 3)
                            : NULL;
    int status = cubin ? EXIT_SUCCESS : EXIT_FAILURE;
    free(cubin);
    return status;
}
