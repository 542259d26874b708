/*
 * Kernels of one block that bounce the data between two ranks. Each is made from two functions
 *
 *     bool step(const bench_job_t *job, uint32_t message)
 *
 * that send and receive a message, and return false if the kernel must end.
 */
#ifndef BENCH_HARNESS_PING_PONG_H
#define BENCH_HARNESS_PING_PONG_H

#include "harness/kernel.h"

typedef struct bench_stopwatch {
    uint32_t rounds_left;
    uint32_t stamps;
} bench_stopwatch_t;

/* This comes right after a send, so that it costs nothing while the message travels. */
CCOMM_INLINE void bench_count_round(const bench_job_t *job, bench_stopwatch_t *watch)
{
    if (--watch->rounds_left != 0)
        return;
    /* Where messages need no barrier, the first warp could otherwise run ahead. */
    bench_sync_block();
    if (bench_thread() == 0)
        job->report->stamps[watch->stamps] = bench_clock();
    watch->stamps++;
    watch->rounds_left = job->rounds;
}

#define BENCH_PING_PONG_BODY(name, send, receive)                           \
    CCOMM_INLINE void name(const bench_job_t *job)                          \
    {                                                                       \
        bench_stopwatch_t watch = {BENCH_WARM_UP_ROUNDS, 0};                \
        BENCH_NO_UNROLL                                                     \
        for (uint32_t message = job->before + !job->leads;; message += 2) { \
            if (message != job->before && !receive(job, message))           \
                return;                                                     \
            if (message == job->last || !send(job, message + 1))            \
                return;                                                     \
            bench_count_round(job, &watch);                                 \
            if (message + 1 == job->last)                                   \
                return;                                                     \
        }                                                                   \
    }

#define BENCH_PING_PONG(name, send, receive)         \
    BENCH_PING_PONG_BODY(name##_body, send, receive) \
    BENCH_KERNEL(name, name##_body, BENCH_UP_TO(1024))

/* Writes the message's own random data over the local copy, or compares the two. */
CCOMM_INLINE void bench_visit_message(const bench_job_t *job, uint32_t message, bool write)
{
    uint64_t *words = (uint64_t *)job->local.address;
    uint64_t key = bench_random(job->key, message);
    bench_sync_block();
    BENCH_NO_UNROLL
    for (uint64_t i = bench_thread(); i * BENCH_WORD_BYTES < job->layout.bytes;
         i += bench_threads()) {
        uint64_t difference = (words[i] ^ bench_random(key, i)) &
                              bench_leading_bytes(job->layout.bytes - i * BENCH_WORD_BYTES);
        if (write)
            words[i] ^= difference;
        else
            bench_count_wrong(job, difference);
    }
    bench_sync_block();
}

/* The untimed form, in which every message has new data and the receiver checks it at once. */
#define BENCH_CHECKED_PING_PONG(name, send, receive)                           \
    CCOMM_INLINE bool name##_send(const bench_job_t *job, uint32_t message)    \
    {                                                                          \
        bench_visit_message(job, message, true);                               \
        return send(job, message);                                             \
    }                                                                          \
    CCOMM_INLINE bool name##_receive(const bench_job_t *job, uint32_t message) \
    {                                                                          \
        if (!receive(job, message))                                            \
            return false;                                                      \
        bench_visit_message(job, message, false);                              \
        return true;                                                           \
    }                                                                          \
    BENCH_PING_PONG(name, name##_send, name##_receive)

/*
 * Defines the kernels `name` and `name`_checker, whose block keeps one cursor over all its
 * messages. `kind` is packet or pipe, and `handle` is that member of the job.
 */
#define BENCH_CURSOR_PING_PONG(name, kind, handle)                                               \
    CCOMM_INLINE void name##_rounds(const bench_job_t *job, bool checks)                         \
    {                                                                                            \
        ccomm_##kind##_cursor_t cursor =                                                         \
            ccomm_##kind##_cursor_open(ccomm_team_block(), job->handle);                         \
        bench_stopwatch_t watch = {BENCH_WARM_UP_ROUNDS, 0};                                     \
        void *data = job->local.address;                                                         \
        BENCH_NO_UNROLL                                                                          \
        for (uint32_t message = job->before + !job->leads;; message += 2) {                      \
            if (message != job->before) {                                                        \
                if (ccomm_##kind##_cursor_receive(&cursor, data, job->layout.bytes) != CCOMM_OK) \
                    return;                                                                      \
                if (checks)                                                                      \
                    bench_visit_message(job, message, false);                                    \
            }                                                                                    \
            if (message == job->last)                                                            \
                break;                                                                           \
            if (checks)                                                                          \
                bench_visit_message(job, message + 1, true);                                     \
            ccomm_##kind##_cursor_send(&cursor, data, job->layout.bytes);                        \
            bench_count_round(job, &watch);                                                      \
            if (message + 1 == job->last)                                                        \
                break;                                                                           \
        }                                                                                        \
        ccomm_##kind##_cursor_close(&cursor);                                                    \
    }                                                                                            \
    CCOMM_INLINE void name##_timed(const bench_job_t *job)                                       \
    {                                                                                            \
        name##_rounds(job, false);                                                               \
    }                                                                                            \
    CCOMM_INLINE void name##_checked(const bench_job_t *job)                                     \
    {                                                                                            \
        name##_rounds(job, true);                                                                \
    }                                                                                            \
    BENCH_KERNEL(name, name##_timed, BENCH_UP_TO(1024))                                          \
    BENCH_KERNEL(name##_checker, name##_checked, BENCH_UP_TO(1024))

/*
 * Makes each warp a team with a slice of its own, so that no warp waits for another at a barrier.
 */
CCOMM_INLINE ccomm_team_t bench_warp_slice(void)
{
    return ccomm_team_slice(ccomm_team_warp(), bench_thread() / 32, (bench_threads() + 31) / 32);
}

/* Defines the kernels `name` and `name`_checker, for bench_measure_by_warps(). */
#define BENCH_PING_PONG_BY_WARPS(name, send, receive)                     \
    BENCH_PING_PONG_BODY(name##_body, send, receive)                      \
    BENCH_KERNEL(name, name##_body, BENCH_UP_TO(BENCH_SLICED_WARPS * 32)) \
    BENCH_CHECKED_PING_PONG(name##_checker, send, receive)

/* Defines a step from one call of the library. */
#define BENCH_STEP(name, call)                                       \
    CCOMM_INLINE bool name(const bench_job_t *job, uint32_t message) \
    {                                                                \
        (void)message;                                               \
        return (call) == CCOMM_OK;                                   \
    }

BENCH_STEP(bench_thread_waits, ccomm_wait(ccomm_team_thread(), job->channel))
BENCH_STEP(bench_block_waits, ccomm_wait(ccomm_team_block(), job->channel))

/* The floor's signal and wait, for a block of one thread. */

CCOMM_INLINE bool bench_raise_flag(const bench_job_t *job, uint32_t message)
{
    bench_store_release(job->wire_out, message);
    return true;
}

CCOMM_INLINE bool bench_await_flag(const bench_job_t *job, uint32_t message)
{
    bench_await(job->wire_in, message);
    return true;
}

#endif
