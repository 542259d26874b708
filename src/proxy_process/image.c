#include "proxy_process/image.h"

/* The assembler reads the file, which as a C array would take long to compile under a sanitizer. */
__asm__(".pushsection .rodata\n"
        ".globl cc_proxy_image, cc_proxy_image_end\n"
        ".hidden cc_proxy_image, cc_proxy_image_end\n"
        "cc_proxy_image:\n"
        ".incbin \"" CC_PROXY_FILE "\"\n"
        "cc_proxy_image_end:\n"
        ".popsection\n");

extern const unsigned char cc_proxy_image[] __attribute__((visibility("hidden")));
extern const unsigned char cc_proxy_image_end[] __attribute__((visibility("hidden")));

cc_program_t cc_proxy_program(const char *path)
{
    return (cc_program_t){path, cc_proxy_image,
                          (uintptr_t)cc_proxy_image_end - (uintptr_t)cc_proxy_image};
}
