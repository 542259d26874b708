/*
 * Included before each file of a second ccomm-bench, it breaks the library's transfers in the way
 * that the variable FAULT names. The benchmarks must notice.
 */
#ifndef TESTS_PROGRAMS_FAULTY_TRANSFERS_H
#define TESTS_PROGRAMS_FAULTY_TRANSFERS_H

#include <stdlib.h>
#include <string.h>

#include <ccomm/device.h>
#include <ccomm/transfer.h>

static inline uint64_t faulty_length(uint64_t bytes, unsigned *calls)
{
    const char *fault = getenv("FAULT");
    if (!fault)
        return bytes;
    if (strcmp(fault, "short") == 0)
        return bytes - 1;
    if (strcmp(fault, "long") == 0)
        return bytes + 1;
    /* One round in the middle of each launch, which later rounds would cover up. */
    return strcmp(fault, "stale") == 0 && ++*calls == 2 ? 0 : bytes;
}

static inline uint64_t faulty_outbound(uint64_t bytes)
{
    static _Thread_local unsigned calls;
    return faulty_length(bytes, &calls);
}

static inline uint64_t faulty_inbound(uint64_t bytes)
{
    static _Thread_local unsigned calls;
    return faulty_length(bytes, &calls);
}

/* Valid until the thread's next list. */
static inline const ccomm_page_t *faulty_pages(const ccomm_page_t *pages, size_t count)
{
    static _Thread_local ccomm_page_t changed[4096];
    if (count > sizeof changed / sizeof *changed)
        abort();
    for (size_t i = 0; i < count; i++) {
        changed[i] = pages[i];
        changed[i].bytes = faulty_outbound(pages[i].bytes);
    }
    return changed;
}

#define ccomm_host_put(s, i, to, from, pages, n, ticket) \
    ccomm_host_put(s, i, to, from, faulty_pages(pages, n), n, ticket)
#define ccomm_stream_put(s, i, to, from, pages, n, stream) \
    ccomm_stream_put(s, i, to, from, faulty_pages(pages, n), n, stream)
#define ccomm_mem_put(t, c, to, from, n) ccomm_mem_put(t, c, to, from, faulty_outbound(n))
#define ccomm_put_signal(t, c, to, from, n) ccomm_put_signal(t, c, to, from, faulty_outbound(n))
#define ccomm_put_add(t, c, to, from, n, amount) \
    ccomm_put_add(t, c, to, from, faulty_outbound(n), amount)
#define ccomm_put_set(t, c, to, from, n, value) \
    ccomm_put_set(t, c, to, from, faulty_outbound(n), value)
#define ccomm_mem_get(t, c, to, from, n) ccomm_mem_get(t, c, to, from, faulty_inbound(n))
#define ccomm_mem_put_signal(t, c, to, from, n) \
    ccomm_mem_put_signal(t, c, to, from, faulty_outbound(n))
#define ccomm_port_put(t, c, to, from, n) ccomm_port_put(t, c, to, from, faulty_outbound(n))
#define ccomm_port_put_signal(t, c, to, from, n) \
    ccomm_port_put_signal(t, c, to, from, faulty_outbound(n))
#define ccomm_port_batch_put(b, to, from, n) ccomm_port_batch_put(b, to, from, faulty_outbound(n))
#define ccomm_port_batch_put_strided(b, to, to_pitch, from, from_pitch, n, count) \
    ccomm_port_batch_put_strided(b, to, to_pitch, from, from_pitch, faulty_outbound(n), count)
#define ccomm_packets_send(t, p, from, n) ccomm_packets_send(t, p, from, faulty_outbound(n))
#define ccomm_packets_receive(t, p, to, n) ccomm_packets_receive(t, p, to, faulty_inbound(n))
#define ccomm_pipe_send(t, p, from, n) ccomm_pipe_send(t, p, from, faulty_outbound(n))
#define ccomm_pipe_receive(t, p, to, n) ccomm_pipe_receive(t, p, to, faulty_inbound(n))
#define ccomm_packet_cursor_send(c, from, n) ccomm_packet_cursor_send(c, from, faulty_outbound(n))
#define ccomm_packet_cursor_receive(c, to, n) ccomm_packet_cursor_receive(c, to, faulty_inbound(n))
#define ccomm_pipe_cursor_send(c, from, n) ccomm_pipe_cursor_send(c, from, faulty_outbound(n))
#define ccomm_pipe_cursor_receive(c, to, n) ccomm_pipe_cursor_receive(c, to, faulty_inbound(n))
#define ccomm_bulk_put(t, c, to, from, n, shared, room) \
    ccomm_bulk_put(t, c, to, from, faulty_outbound(n), shared, room)
#define ccomm_bulk_store(t, c, to, from, n) \
    ccomm_bulk_store(t, c, to, from, (uint32_t)faulty_outbound(n))

#endif
