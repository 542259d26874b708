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
#include <ccomm/device/impl/arch_hip_barrier.h>

enum {
    WAVEFRONTS = 4,
    BARRIERS = 40,
};

typedef struct barrier {
    uint32_t first;
    uint32_t count;
    uint32_t voters; /* A bit for each wavefront. */
    atomic_uint arrivals;
} barrier_t;

static uint32_t slots[CCOMM_IMPL_MAX_WAVEFRONTS];
static barrier_t barriers[BARRIERS];
static atomic_int early_leavers;
static atomic_int wrong_votes;

/* Each wavefront enters only its own teams' barriers, so disjoint teams run at the same time. */
static void *run_wavefront(void *argument)
{
    uint32_t self = (uint32_t)(uintptr_t)argument;
    for (barrier_t *barrier = barriers; barrier < barriers + BARRIERS; barrier++) {
        if (self - barrier->first >= barrier->count)
            continue;
        uint32_t members = ((1U << barrier->count) - 1) << barrier->first;
        barrier->arrivals++;
        atomic_signal_fence(memory_order_seq_cst);
        bool any = ccomm_impl_software_barrier(slots, barrier->first, barrier->count, self,
                                               barrier->voters >> self & 1);
        atomic_signal_fence(memory_order_seq_cst);
        early_leavers += barrier->arrivals != barrier->count;
        wrong_votes += any != ((barrier->voters & members) != 0);
    }
    return NULL;
}

static void teams_synchronise_and_vote_whatever_their_slots_held_before(void **state)
{
    (void)state;
    for (uint64_t trial = 0; trial < 8; trial++) {
        uint64_t seed = trial;
        for (int i = 0; i < BARRIERS; i++) {
            uint32_t first = i == 0 ? 0 : seeded_next(&seed) % WAVEFRONTS;
            uint32_t count = i == 0 ? WAVEFRONTS : 1 + seeded_next(&seed) % (WAVEFRONTS - first);
            uint32_t voters = (uint32_t)seeded_next(&seed);
            barriers[i] = (barrier_t){first, count, voters & voters >> WAVEFRONTS, 0};
        }
        /* The worst garbage looks like a follower that waits for the first barrier's leader. */
        for (int i = 0; i < WAVEFRONTS; i++)
            slots[i] = trial % 2 ? (uint32_t)seeded_next(&seed) : CCOMM_IMPL_SLOT_WAITING;

        pthread_t threads[WAVEFRONTS];
        for (uintptr_t i = 0; i < WAVEFRONTS; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, run_wavefront, (void *)i), 0);
        for (int i = 0; i < WAVEFRONTS; i++)
            pthread_join(threads[i], NULL);
        assert_int_equal(early_leavers, 0);
        assert_int_equal(wrong_votes, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(teams_synchronise_and_vote_whatever_their_slots_held_before),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
