/* Starts the program of a proxy process, and collects it when it has ended. */
#ifndef CC_DEVICE_PROCESS_CHILD_H
#define CC_DEVICE_PROCESS_CHILD_H

#include <sys/types.h>

#include "device/device.h"

/* Gives the owner's end of a socket pair, whose other end is the child's standard input. */
ccomm_status_t cc_child_start(const cc_program_t *program, pid_t *pid, int *fd);

/*
 * Gives the child until the deadline to exit, and then kills it. Returns whether it exited with 0,
 * as far as that can be known, and sets the error text to how it ended.
 */
bool cc_child_finish(pid_t pid, uint64_t deadline);

#endif
