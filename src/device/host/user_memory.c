/* The application's own host memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/host/host_memory.h"

static ccomm_status_t share_user_memory(cc_mapping_t *mapping, cc_writer_t *writer)
{
    (void)mapping;
    (void)writer;
    return cc_fail(CCOMM_ERR_UNSUPPORTED, "registered host memory can be mapped only within its "
                                          "process; allocate it with ccomm_memory_alloc()");
}

static void destroy_user_memory(cc_mapping_t *mapping)
{
    free(mapping);
}

static const cc_mapping_type_t user_type = {
    .borrowed = true, .share = share_user_memory, .destroy = destroy_user_memory};

/*
 * Counts the leading bytes of a range that the CPU may read and write. GPU addresses are reserved
 * without either right, so this finds them with no driver. Without /proc, it trusts the caller.
 */
static size_t writable_bytes(uintptr_t start, size_t bytes)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return bytes;
    uintptr_t reached = start;
    char *line = NULL;
    size_t capacity = 0;
    while (reached - start < bytes) {
        if (getline(&line, &capacity, maps) < 0) {
            reached = feof(maps) ? reached : start + bytes;
            break;
        }
        char *rest;
        uintptr_t first = strtoull(line, &rest, 16);
        uintptr_t end = strtoull(rest + 1, &rest, 16);
        if (end <= reached)
            continue;
        if (first > reached || strncmp(rest, " rw", 3) != 0)
            break;
        reached = end;
    }
    free(line);
    fclose(maps);
    return reached - start;
}

ccomm_status_t cc_host_memory_borrow(char *address, size_t bytes, cc_mapping_t **mapping)
{
    size_t writable = writable_bytes((uintptr_t)address, bytes);
    if (writable == 0)
        return cc_fail(CCOMM_ERR_INVALID,
                       "%p is not writable host memory: it is freed, read-only, or GPU memory, "
                       "which needs a context on that GPU",
                       (void *)address);
    if (writable < bytes)
        return cc_fail(CCOMM_ERR_RANGE,
                       "%zu bytes at %p pass the end of writable memory, after %zu", bytes,
                       (void *)address, writable);

    cc_mapping_t *user = malloc(sizeof *user);
    if (!user)
        return cc_fail_no_memory("a registration");
    *user = (cc_mapping_t){.type = &user_type, .base = address, .bytes = bytes};
    cc_mapping_publish(user, cc_mapping_new_id());
    *mapping = user;
    return CCOMM_OK;
}
