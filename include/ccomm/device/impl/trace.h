/* Writes a kernel's marks to the trace's ring, in the format of layout.h. */
#ifndef CCOMM_DEVICE_IMPL_TRACE_H
#define CCOMM_DEVICE_IMPL_TRACE_H

#include <ccomm/device/impl/layout.h>
#include <ccomm/device/trace.h>

CCOMM_INLINE uint64_t ccomm_impl_mark_origin(uint32_t phase)
{
    uint32_t thread = CCOMM_IMPL_ON_CPU ? CCOMM_IMPL_MARK_CPU_THREAD : ccomm_impl_thread_index();
    return ccomm_impl_block_index() | (uint64_t)thread << 32 | (uint64_t)phase << 48;
}

/*
 * Packs the next seven bytes of a name, and never moves past its terminator. For a string literal,
 * the result is a constant.
 */
CCOMM_INLINE uint64_t ccomm_impl_pack_name_bytes(const char **name)
{
    uint64_t packed = 0;
    CCOMM_IMPL_UNROLL
    for (uint32_t shift = 0; shift < CCOMM_IMPL_MARK_LAP_SHIFT; shift += 8) {
        packed |= (uint64_t)(uint8_t)(*name)[0] << shift;
        *name += **name != '\0';
    }
    return packed;
}

CCOMM_INLINE void ccomm_impl_mark(ccomm_team_t team, ccomm_trace_t trace, uint32_t phase,
                                  const char *name, uint64_t value)
{
    if (CCOMM_IMPL_LIKELY(!trace.ring) || team.rank != 0)
        return;
    uint64_t time = ccomm_impl_clock() & CCOMM_IMPL_MARK_PAYLOAD;
    uint64_t position = ccomm_impl_fetch_add(trace.head, 1);
    uint64_t lap = CCOMM_IMPL_MARK_LAP(position) << CCOMM_IMPL_MARK_LAP_SHIFT;
    uint64_t *slot = trace.ring + position % CCOMM_IMPL_MARK_SLOTS * CCOMM_IMPL_MARK_WORDS;
    ccomm_impl_store_pair(slot, lap | time, lap | ccomm_impl_mark_origin(phase));
    ccomm_impl_store_pair(slot + 2, lap | (uint32_t)value, lap | value >> 32);
    name = name ? name : "";
    CCOMM_IMPL_UNROLL
    for (uint32_t word = CCOMM_IMPL_MARK_NAME_WORD; word < CCOMM_IMPL_MARK_WORDS; word += 2) {
        uint64_t first = ccomm_impl_pack_name_bytes(&name);
        ccomm_impl_store_pair(slot + word, lap | first, lap | ccomm_impl_pack_name_bytes(&name));
    }
}

CCOMM_INLINE void ccomm_mark(ccomm_team_t team, ccomm_trace_t trace, const char *name,
                             uint64_t value)
{
    ccomm_impl_mark(team, trace, CCOMM_IMPL_MARK_INSTANT, name, value);
}

CCOMM_INLINE void ccomm_mark_begin(ccomm_team_t team, ccomm_trace_t trace, const char *name,
                                   uint64_t value)
{
    ccomm_impl_mark(team, trace, CCOMM_IMPL_MARK_BEGIN, name, value);
}

CCOMM_INLINE void ccomm_mark_end(ccomm_team_t team, ccomm_trace_t trace)
{
    ccomm_impl_mark(team, trace, CCOMM_IMPL_MARK_END, "", 0);
}

#endif
