/*
 * Strided puts. On a memory channel, the members take the items of all rows as one sequence, so
 * short rows keep as many loads in flight as long ones. An item is the widest unit to which the
 * addresses, the pitches and the rows' length are all aligned.
 */
#ifndef CCOMM_DEVICE_IMPL_STRIDED_H
#define CCOMM_DEVICE_IMPL_STRIDED_H

#include <ccomm/device/impl/batch.h>
#include <ccomm/device/impl/mem.h>

#define CCOMM_IMPL_STRIDED_DEPTH 4u

/* From this length on, a CPU copies a row faster by itself. */
#define CCOMM_IMPL_LONG_CPU_ROW 128u

typedef struct ccomm_impl_rows {
    ccomm_ref_t remote;
    ccomm_ref_t local;
    uint64_t remote_pitch;
    uint64_t local_pitch;
    uint64_t bytes;
    uint32_t count;
} ccomm_impl_rows_t;

/* Checks the last row, since all are in range if that is, and keeps the rows of the team's slice.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_take_rows(ccomm_team_t team, ccomm_channel_t channel,
                                                 uint32_t kind, ccomm_impl_rows_t *rows)
{
    uint32_t last = rows->count ? rows->count - 1 : 0;
    ccomm_status_t status = ccomm_impl_check_copy(
        team, channel, kind, ccomm_impl_strided_ref(rows->remote, rows->remote_pitch, last),
        ccomm_impl_strided_ref(rows->local, rows->local_pitch, last),
        rows->count ? rows->bytes : 0);
    if (status != CCOMM_OK)
        return status;
    if (CCOMM_IMPL_UNLIKELY((last != 0) & (rows->remote_pitch < rows->bytes)))
        return ccomm_impl_refuse(channel, CCOMM_IMPL_OVERLAPPING_ROWS, rows->bytes,
                                 rows->remote_pitch);
    uint32_t share = last / team.slices + 1;
    uint64_t start = (uint64_t)share * team.slice;
    uint32_t first = start < rows->count ? (uint32_t)start : rows->count;
    rows->count = rows->bytes == 0 ? 0 : rows->count - first < share ? rows->count - first : share;
    rows->remote = ccomm_ref_at(rows->remote, first * rows->remote_pitch);
    rows->local = ccomm_ref_at(rows->local, first * rows->local_pitch);
    return CCOMM_OK;
}

/* A CPU's typed accesses could break C's rules of aliasing. */
CCOMM_INLINE ccomm_impl_vector_t ccomm_impl_load_item(const void *from, uint32_t unit)
{
    ccomm_impl_vector_t item = {{0}};
    if (CCOMM_IMPL_ON_CPU)
        ccomm_impl_memcpy(&item, from, unit);
    else if (unit == CCOMM_IMPL_VECTOR_BYTES)
        item = *(const ccomm_impl_vector_t *)from;
    else
        item.words[0] = unit == 1 ? *(const uint8_t *)from : *(const uint32_t *)from;
    return item;
}

CCOMM_INLINE void ccomm_impl_store_item(void *to, ccomm_impl_vector_t item, uint32_t unit)
{
    if (CCOMM_IMPL_ON_CPU)
        ccomm_impl_memcpy(to, &item, unit);
    else if (unit == CCOMM_IMPL_VECTOR_BYTES)
        *(ccomm_impl_vector_t *)to = item;
    else if (unit == 1)
        *(uint8_t *)to = (uint8_t)item.words[0];
    else
        *(uint32_t *)to = item.words[0];
}

/* A member's next item lies a fixed number of rows and columns on, so the loop divides nothing. */
CCOMM_INLINE void ccomm_impl_copy_items(ccomm_team_t team, ccomm_impl_rows_t rows, uint32_t unit)
{
    uint32_t width = rows.bytes / unit > team.size ? team.size + 1 : (uint32_t)(rows.bytes / unit);
    uint32_t row_step = team.size / width;
    uint32_t column_step = team.size % width * unit;
    uint64_t row = team.rank / width;
    uint64_t column = (uint64_t)(team.rank % width) * unit;
    CCOMM_IMPL_NO_UNROLL
    while (row < rows.count) {
        ccomm_impl_vector_t held[CCOMM_IMPL_STRIDED_DEPTH] = {{{0}}};
        char *targets[CCOMM_IMPL_STRIDED_DEPTH] = {0};
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_STRIDED_DEPTH; i++) {
            if (row < rows.count) {
                held[i] = ccomm_impl_load_item(
                    (const char *)rows.local.address + row * rows.local_pitch + column, unit);
                targets[i] = (char *)rows.remote.address + row * rows.remote_pitch + column;
            }
            column += column_step;
            row += row_step + (column >= rows.bytes);
            column -= column >= rows.bytes ? rows.bytes : 0;
        }
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_STRIDED_DEPTH; i++)
            if (targets[i])
                ccomm_impl_store_item(targets[i], held[i], unit);
    }
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_strided(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_ref_t remote, uint64_t remote_pitch,
                                                  ccomm_ref_t local, uint64_t local_pitch,
                                                  uint64_t bytes, uint32_t count)
{
    ccomm_impl_rows_t rows = {remote, local, remote_pitch, local_pitch, bytes, count};
    ccomm_status_t status = ccomm_impl_take_rows(team, channel, CCOMM_CHANNEL_MEMORY, &rows);
    if (status != CCOMM_OK || rows.count == 0)
        return status;
    if (CCOMM_IMPL_ON_CPU && bytes >= CCOMM_IMPL_LONG_CPU_ROW) {
        for (uint64_t row = team.rank; row < rows.count; row += team.size)
            ccomm_impl_memcpy((char *)rows.remote.address + row * remote_pitch,
                              (const char *)rows.local.address + row * local_pitch, bytes);
        return CCOMM_OK;
    }
    uint64_t all =
        (uintptr_t)remote.address | (uintptr_t)local.address | remote_pitch | local_pitch | bytes;
    ccomm_impl_compiler_barrier();
    if (all % CCOMM_IMPL_VECTOR_BYTES == 0)
        ccomm_impl_copy_items(team, rows, CCOMM_IMPL_VECTOR_BYTES);
    else if (all % sizeof(uint32_t) == 0)
        ccomm_impl_copy_items(team, rows, sizeof(uint32_t));
    else
        ccomm_impl_copy_items(team, rows, 1);
    ccomm_impl_compiler_barrier();
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_port_put_strided(ccomm_team_t team, ccomm_channel_t channel,
                                                   ccomm_ref_t remote, uint64_t remote_pitch,
                                                   ccomm_ref_t local, uint64_t local_pitch,
                                                   uint64_t bytes, uint32_t count)
{
    ccomm_impl_rows_t rows = {remote, local, remote_pitch, local_pitch, bytes, count};
    ccomm_status_t status = ccomm_impl_take_rows(team, channel, CCOMM_CHANNEL_PORT, &rows);
    if (status != CCOMM_OK)
        return status;
    ccomm_team_sync(team);
    if (team.rank == 0 && rows.count != 0) {
        ccomm_port_batch_t batch = ccomm_port_batch_begin(channel, rows.count);
        ccomm_port_batch_put_strided(&batch, rows.remote, remote_pitch, rows.local, local_pitch,
                                     bytes, rows.count);
        status = ccomm_port_batch_end(&batch);
    }
    return ccomm_team_agree(team, status);
}

#endif
