/*
 * Checks for code that runs inside a rank, on any thread. CMocka's own leave by longjmp(), which
 * only its thread survives. These print the failure and end the process, and ranks_main() then ends
 * the other ranks and fails the test.
 */
#ifndef TESTS_SUPPORT_CHECK_H
#define TESTS_SUPPORT_CHECK_H

#include <ccomm/status.h>

CCOMM_BEGIN_DECLS

#define check(condition) \
    ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, "%s is false", #condition))

#define check_equal(got, wanted) \
    check_equal_at((uint64_t)(got), (uint64_t)(wanted), #got, __FILE__, __LINE__)

#define check_ok(call) check_status_at(call, CCOMM_OK, "", #call, __FILE__, __LINE__)

/* The call fails with `status`, and the error text contains `mention`, where * is any text. */
#define check_fails(call, status, mention) \
    check_status_at(call, status, mention, #call, __FILE__, __LINE__)

/* Polls until the condition holds. If it never does, the harness ends the test as hung. */
#define await(condition)                       \
    for (uint64_t slept_us = 0; !(condition);) \
    slept_us += back_off(slept_us)

void sleep_us(unsigned microseconds);

/* Sleeps for longer the longer a wait has lasted, and returns how many microseconds that was. */
unsigned back_off(uint64_t slept_us);

/* Names the case that this thread is on, such as a table's row, for any failure that follows. */
__attribute__((format(printf, 1, 2))) void check_note(const char *format, ...);

/* Whom a failure names. A new thread can adopt its parent's. */
typedef struct origin {
    int rank;
    char note[160];
} check_origin_t;

check_origin_t *check_origin(void);

__attribute__((noreturn, format(printf, 3, 4))) void check_failed(const char *file, int line,
                                                                  const char *format, ...);
void check_equal_at(uint64_t got, uint64_t wanted, const char *text, const char *file, int line);
void check_status_at(ccomm_status_t got, ccomm_status_t wanted, const char *mention,
                     const char *text, const char *file, int line);

CCOMM_END_DECLS

#endif
