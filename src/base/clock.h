/* Time is in nanoseconds on the monotonic clock. A deadline is a time, or CCOMM_NEVER. */
#ifndef CC_BASE_CLOCK_H
#define CC_BASE_CLOCK_H

#include <ccomm/types.h>

#include <pthread.h>

#define CC_MICROSECOND UINT64_C(1000)
#define CC_MILLISECOND UINT64_C(1000000)
#define CC_SECOND UINT64_C(1000000000)

uint64_t cc_now(void);
uint64_t cc_deadline_after(uint64_t timeout);

/* It may return early, if a signal arrives. */
void cc_sleep(uint64_t duration);

/* A condition variable on the monotonic clock, as cc_cond_wait_until() needs. */
void cc_cond_init(pthread_cond_t *cond);

/* Returns false once the deadline has passed. */
bool cc_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline);

typedef struct cc_duration_text {
    char text[32];
} cc_duration_text_t;

/* Formats a duration, such as "1.5 s" or "200 ms". */
cc_duration_text_t cc_duration_text(uint64_t duration);

#endif
