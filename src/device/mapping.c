/* The process's table of mappings, and the two kinds of mapping of host memory. */
#include "device/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/random.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t mappings = {&mappings, &mappings};

/*
 * A child's inherited mappings are private copies, so an import of the same memory must map it
 * again.
 */
CC_IN_FORKED_CHILD(disown_mappings)
{
    cc_fork_reset_lock(&lock);
    cc_list_init(&mappings);
}

cc_mapping_id_t cc_mapping_new_id(void)
{
    static _Atomic uint64_t next_serial;
    return (cc_mapping_id_t){cc_process_id(), atomic_fetch_add(&next_serial, 1), 0};
}

void cc_mapping_publish(cc_mapping_t *mapping, cc_mapping_id_t id)
{
    mapping->id = id;
    mapping->references = 1;
    pthread_mutex_lock(&lock);
    cc_list_append(&mappings, &mapping->node);
    pthread_mutex_unlock(&lock);
}

static bool same_id(cc_mapping_id_t a, cc_mapping_id_t b)
{
    return a.process == b.process && a.serial == b.serial && a.scope == b.scope;
}

cc_mapping_t *cc_mapping_find(cc_mapping_id_t id)
{
    cc_mapping_t *found = NULL;
    pthread_mutex_lock(&lock);
    /* The search starts with the newest, because memory is mostly shared soon after it is made. */
    for (cc_list_t *node = mappings.previous; node != &mappings && !found; node = node->previous) {
        cc_mapping_t *mapping = CC_CONTAINER(node, cc_mapping_t, node);
        if (same_id(mapping->id, id)) {
            mapping->references++;
            found = mapping;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

cc_mapping_t *cc_mapping_find_host_allocation(const char *address, size_t bytes)
{
    uint64_t process = cc_process_id();
    cc_mapping_t *found = NULL;
    pthread_mutex_lock(&lock);
    for (cc_list_t *node = mappings.previous; node != &mappings && !found; node = node->previous) {
        cc_mapping_t *mapping = CC_CONTAINER(node, cc_mapping_t, node);
        size_t offset = (uintptr_t)address - (uintptr_t)mapping->base;
        if (!mapping->type->on_gpu && !mapping->type->borrowed && mapping->id.process == process &&
            offset < mapping->bytes && bytes <= mapping->bytes - offset) {
            mapping->references++;
            found = mapping;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool cc_mapping_unref(cc_mapping_t *mapping)
{
    pthread_mutex_lock(&lock);
    bool last = --mapping->references == 0;
    if (last)
        cc_list_remove(&mapping->node);
    pthread_mutex_unlock(&lock);
    return last;
}

void cc_mapping_release(cc_mapping_t *mapping)
{
    if (cc_mapping_unref(mapping))
        mapping->type->destroy(mapping);
}

/* The library's own host memory: a sealed memfd, mapped once in each process. */

/* A signal undoes a whole fallocate(), so under a profiler's timer a large one would never end. */
#define RESERVE_STEP_BYTES ((size_t)2 << 20)

typedef struct memfd_mapping {
    cc_mapping_t mapping;
    int fd; /* -1 in an importer. */
    cc_shared_mapping_t pages;
} memfd_mapping_t;

static ccomm_status_t share_memfd(cc_mapping_t *mapping, cc_writer_t *writer)
{
    cc_write_fd(writer, CC_CONTAINER(mapping, memfd_mapping_t, mapping)->fd);
    return CCOMM_OK;
}

static void free_mapping(cc_mapping_t *mapping)
{
    memfd_mapping_t *shared = CC_CONTAINER(mapping, memfd_mapping_t, mapping);
    if (shared->fd >= 0)
        close(shared->fd);
    free(shared);
}

static void destroy_memfd(cc_mapping_t *mapping)
{
    cc_forget_shared(&CC_CONTAINER(mapping, memfd_mapping_t, mapping)->pages);
    munmap(mapping->base, mapping->bytes);
    free_mapping(mapping);
}

static void end_reservation(struct cc_device *device, const cc_reservation_t *reservation)
{
    (void)device;
    munmap(reservation->base, reservation->bytes);
}

/* Private pages take the memory's place, and cost nothing until a stale ref writes to them. */
static cc_reservation_t destroy_keeping_addresses(cc_mapping_t *mapping, struct cc_device *device)
{
    (void)device;
    cc_forget_shared(&CC_CONTAINER(mapping, memfd_mapping_t, mapping)->pages);
    cc_reservation_t kept = {mapping->base, mapping->bytes, mapping->bytes, end_reservation};
    /*
     * The pages become writable in a second step, because after mlockall() a mapping that starts as
     * writable gets all its pages at once.
     */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    bool is_mapped = mmap(mapping->base, mapping->bytes, PROT_NONE, flags, -1, 0) != MAP_FAILED;
    munlock(mapping->base, mapping->bytes);
    if (!is_mapped || mprotect(mapping->base, mapping->bytes, PROT_READ | PROT_WRITE) != 0) {
        munmap(mapping->base, mapping->bytes);
        kept = (cc_reservation_t){0};
    }
    free_mapping(mapping);
    return kept;
}

static const cc_mapping_type_t memfd_type = {.share = share_memfd,
                                             .destroy = destroy_memfd,
                                             .destroy_keeping_addresses =
                                                 destroy_keeping_addresses};

static ccomm_status_t fail_system(const char *action, size_t bytes)
{
    cc_describe_errno("cannot %s %zu bytes of shared host memory", action, bytes);
    return errno == ENOMEM || errno == ENOSPC ? CCOMM_ERR_NO_MEMORY : CCOMM_ERR_SYSTEM;
}

/*
 * These limits are checked first, because the kernel enforces them by killing the process, and not
 * with an error.
 */
static ccomm_status_t check_limits(size_t bytes)
{
    struct sysinfo machine;
    if (sysinfo(&machine) == 0 && bytes / machine.mem_unit >= machine.totalram)
        return cc_fail(CCOMM_ERR_NO_MEMORY, "%zu bytes is more host memory than this machine has",
                       bytes);
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return cc_fail(
            CCOMM_ERR_NO_MEMORY,
            "%zu bytes of shared host memory pass the file size limit (raise `ulimit -f`)", bytes);
    return CCOMM_OK;
}

/* Reserved and sealed pages cannot raise SIGBUS later, whatever an importer does. */
static ccomm_status_t reserve_and_seal(int fd, size_t bytes)
{
    if (ftruncate(fd, (off_t)bytes) != 0)
        return fail_system("size", bytes);
    for (size_t done = 0; done < bytes;) {
        size_t step = bytes - done < RESERVE_STEP_BYTES ? bytes - done : RESERVE_STEP_BYTES;
        if (fallocate(fd, 0, (off_t)done, (off_t)step) == 0)
            done += step;
        else if (errno == EOPNOTSUPP)
            break; /* Sandboxed kernels have no way to reserve. */
        else if (errno != EINTR)
            return fail_system("reserve", bytes);
    }
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return fail_system("seal", bytes);
    return CCOMM_OK;
}

static ccomm_status_t map_memfd(int fd, bool keep_fd, cc_mapping_id_t id, size_t bytes,
                                cc_mapping_t **mapping)
{
    memfd_mapping_t *shared = malloc(sizeof *shared);
    if (!shared)
        return cc_fail_no_memory("a mapping");
    if (!cc_map_shared(fd, keep_fd, bytes, &shared->pages)) {
        ccomm_status_t status = fail_system("map", bytes);
        free(shared);
        return status;
    }
    shared->mapping =
        (cc_mapping_t){.type = &memfd_type, .base = shared->pages.base, .bytes = bytes};
    shared->fd = keep_fd ? fd : -1;
    cc_mapping_publish(&shared->mapping, id);
    *mapping = &shared->mapping;
    return CCOMM_OK;
}

ccomm_status_t cc_host_memory_alloc(size_t bytes, cc_mapping_t **mapping)
{
    bytes = cc_round_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
    ccomm_status_t status = check_limits(bytes);
    if (status != CCOMM_OK)
        return status;
    int fd = memfd_create("ccomm", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return fail_system("create", bytes);
    status = reserve_and_seal(fd, bytes);
    if (status == CCOMM_OK)
        status = map_memfd(fd, true, cc_mapping_new_id(), bytes, mapping);
    if (status != CCOMM_OK)
        close(fd);
    return status;
}

ccomm_status_t cc_host_memory_import(cc_mapping_id_t id, size_t bytes, cc_reader_t *reader,
                                     cc_mapping_t **mapping)
{
    int fd = cc_read_fd(reader);
    struct stat file;
    if (reader->failed || fstat(fd, &file) != 0 || (uint64_t)file.st_size < bytes)
        return cc_fail_malformed_export();
    return map_memfd(fd, false, id, bytes, mapping);
}

/* The application's own host memory. */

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
