/* An application's kernels, on the CUDA runtime. Each function says whether it succeeded. */
#ifndef TESTS_DEVICE_KERNELS_H
#define TESTS_DEVICE_KERNELS_H

#include <ccomm/types.h>

CCOMM_BEGIN_DECLS

/* Fills every SM until spin_stop() or the time is up, and then sets `*last_word` to 1. */
bool spin_start(uint64_t nanoseconds, uint64_t *last_word);
bool spin_is_running(void);
bool spin_stop(void);

/* In global mode, which forbids the most to other threads. */
bool capture_begin(void);
bool capture_end(void);

CCOMM_END_DECLS

#endif
