#ifndef TESTS_BASE_SEEDED_H
#define TESTS_BASE_SEEDED_H

#include <stdint.h>

/* SplitMix64: the same numbers on every run. */
static inline uint64_t seeded_next(uint64_t *seed)
{
    uint64_t value = *seed += UINT64_C(0x9e3779b97f4a7c15);
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

#endif
