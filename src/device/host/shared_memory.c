/* The library's own host memory: a sealed memfd, mapped once in each process. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "base/fork.h"
#include "device/backend.h"
#include "device/host/host_memory.h"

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

static void end_reservation(cc_device_t *device, const cc_reservation_t *reservation)
{
    (void)device;
    munmap(reservation->base, reservation->bytes);
}

/* Private pages take the memory's place, and cost nothing until a stale ref writes to them. */
static cc_reservation_t destroy_keeping_addresses(cc_mapping_t *mapping, cc_device_t *device)
{
    (void)device;
    cc_forget_shared(&CC_CONTAINER(mapping, memfd_mapping_t, mapping)->pages);
    cc_reservation_t kept = {mapping->base, mapping->bytes, mapping->bytes, end_reservation};
    /* In steps, because after mlockall() a mapping that is writable at once gets all its pages. */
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

/* The kernel answers these two excesses by killing the process, not with an error. */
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
