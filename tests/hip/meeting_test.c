/* The barrier for some of a block's wavefronts, with a CPU thread for each. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/seeded.h"
#include "support/test.h"

#define CCOMM_INLINE static inline
#define CCOMM_IMPL_NO_UNROLL
#define ccomm_impl_nanosleep(nanoseconds) sched_yield()
#include <ccomm/device/impl/arch_hip_meeting.h>

enum {
    WAVEFRONTS = 4,
    MEETINGS = 40,
};

typedef struct meeting {
    uint32_t first;
    uint32_t count;
    uint32_t voters; /* A bit for each wavefront. */
    atomic_uint arrivals;
} meeting_t;

static uint32_t seats[CCOMM_IMPL_MAX_WAVEFRONTS];
static meeting_t meetings[MEETINGS];
static atomic_int early_leavers;
static atomic_int wrong_votes;

/* Each attends its own meetings, so teams that share no member meet at the same time. */
static void *attend(void *argument)
{
    uint32_t self = (uint32_t)(uintptr_t)argument;
    for (meeting_t *meeting = meetings; meeting < meetings + MEETINGS; meeting++) {
        if (self - meeting->first >= meeting->count)
            continue;
        uint32_t members = ((1U << meeting->count) - 1) << meeting->first;
        meeting->arrivals++;
        atomic_signal_fence(memory_order_seq_cst);
        bool any = ccomm_impl_software_barrier(seats, meeting->first, meeting->count, self,
                                               meeting->voters >> self & 1);
        atomic_signal_fence(memory_order_seq_cst);
        early_leavers += meeting->arrivals != meeting->count;
        wrong_votes += any != ((meeting->voters & members) != 0);
    }
    return NULL;
}

static void teams_meet_and_vote_whatever_their_seats_held_before(void **state)
{
    (void)state;
    for (uint64_t trial = 0; trial < 8; trial++) {
        uint64_t seed = trial;
        for (int i = 0; i < MEETINGS; i++) {
            uint32_t first = i == 0 ? 0 : seeded_next(&seed) % WAVEFRONTS;
            uint32_t count = i == 0 ? WAVEFRONTS : 1 + seeded_next(&seed) % (WAVEFRONTS - first);
            uint32_t voters = (uint32_t)seeded_next(&seed);
            meetings[i] = (meeting_t){first, count, voters & voters >> WAVEFRONTS, 0};
        }
        /* The worst garbage looks like a guest who waits for the first meeting's host. */
        for (int i = 0; i < WAVEFRONTS; i++)
            seats[i] = trial % 2 ? (uint32_t)seeded_next(&seed) : CCOMM_IMPL_SLOT_WAITING;

        pthread_t threads[WAVEFRONTS];
        for (uintptr_t i = 0; i < WAVEFRONTS; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, attend, (void *)i), 0);
        for (int i = 0; i < WAVEFRONTS; i++)
            pthread_join(threads[i], NULL);
        assert_int_equal(early_leavers, 0);
        assert_int_equal(wrong_votes, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(teams_meet_and_vote_whatever_their_seats_held_before),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
