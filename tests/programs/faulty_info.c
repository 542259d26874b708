/*
 * Linked into a second ccomm-info, it breaks this process's transfers to the peer FAULT_PEER in the
 * way that FAULT names. The check must name that pair, and no other.
 */
#include <ccomm/transfer.h>

#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap dictates the names. */
__typeof__(ccomm_host_put) __real_ccomm_host_put, __wrap_ccomm_host_put;
__typeof__(ccomm_host_get) __real_ccomm_host_get, __wrap_ccomm_host_get;
__typeof__(ccomm_host_signal) __real_ccomm_host_signal, __wrap_ccomm_host_signal;

static bool strikes(const char *fault, ccomm_channel_set_t *set, ccomm_channel_kind_t kind)
{
    const char *wanted = getenv("FAULT");
    const char *peer = getenv("FAULT_PEER");
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    return wanted && peer && strcmp(wanted, fault) == 0 &&
           ccomm_channel_set_info(set, 0, &info) == CCOMM_OK && info.kind == kind &&
           info.peer == strtol(peer, NULL, 10);
}

ccomm_status_t __wrap_ccomm_host_put(ccomm_channel_set_t *set, int index, ccomm_memory_t *remote,
                                     ccomm_memory_t *local, const ccomm_page_t *pages, size_t count,
                                     ccomm_ticket_t *ticket)
{
    if (strikes("death", set, CCOMM_CHANNEL_PORT))
        raise(SIGKILL);
    ccomm_page_t page = *pages;
    page.bytes -= strikes("short-put", set, CCOMM_CHANNEL_PORT);
    return __real_ccomm_host_put(set, index, remote, local, &page, count, ticket);
}

ccomm_status_t __wrap_ccomm_host_get(ccomm_channel_set_t *set, int index, ccomm_memory_t *local,
                                     ccomm_memory_t *remote, const ccomm_page_t *pages,
                                     size_t count, ccomm_ticket_t *ticket)
{
    ccomm_page_t page = *pages;
    page.bytes += strikes("long-get", set, CCOMM_CHANNEL_MEMORY);
    return __real_ccomm_host_get(set, index, local, remote, &page, count, ticket);
}

ccomm_status_t __wrap_ccomm_host_signal(ccomm_channel_set_t *set, int index, ccomm_ticket_t *ticket)
{
    return strikes("no-signal", set, CCOMM_CHANNEL_PORT)
               ? CCOMM_OK
               : __real_ccomm_host_signal(set, index, ticket);
}
/* NOLINTEND(bugprone-reserved-identifier) */
