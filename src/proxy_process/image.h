/*
 * The library holds a copy of ccomm-proxy, and runs it from memory. So there is no file to find,
 * whether the library is linked statically, copied over another, or packed in a wheel.
 */
#ifndef CC_PROXY_PROCESS_IMAGE_H
#define CC_PROXY_PROCESS_IMAGE_H

#include "device/device.h"

/* Gives the file at `path`, or that copy if `path` is empty. */
cc_program_t cc_proxy_program(const char *path);

#endif
