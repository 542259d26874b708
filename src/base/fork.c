#include "base/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t hooks = {&hooks, &hooks};
static bool has_read_only_mappings;

/*
 * By descriptor, the inode of the library's last socket with that number, or 0. The number may have
 * been closed and given to the application since, which a child sees from the different inode.
 */
static ino_t *sockets;
static size_t socket_capacity;

void cc_fork_lock(void)
{
    pthread_mutex_lock(&lock);
}

void cc_fork_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static ino_t socket_inode(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

static bool record_socket(int fd)
{
    ino_t inode = socket_inode(fd);
    if (inode == 0)
        return true;
    if ((size_t)fd >= socket_capacity) {
        size_t capacity = 2 * (size_t)fd + 256;
        ino_t *grown = realloc(sockets, capacity * sizeof *grown);
        if (!grown) {
            errno = ENOMEM;
            return false;
        }
        memset(grown + socket_capacity, 0, (capacity - socket_capacity) * sizeof *grown);
        sockets = grown;
        socket_capacity = capacity;
    }
    sockets[fd] = inode;
    return true;
}

bool cc_fork_close_in_child(const int *fds, size_t count)
{
    bool recorded = true;
    for (size_t i = 0; i < count && recorded; i++)
        recorded = record_socket(fds[i]);
    for (size_t i = 0; i < count && !recorded; i++)
        close(fds[i]);
    return recorded;
}

int cc_duplicate_fd(int fd)
{
    cc_fork_lock();
    int duplicate = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (duplicate >= 0 && !cc_fork_close_in_child(&duplicate, 1))
        duplicate = -1;
    cc_fork_unlock();
    return duplicate;
}

void cc_fork_add_hook(cc_fork_hook_t *hook, void (*in_child)(cc_fork_hook_t *hook))
{
    hook->in_child = in_child;
    cc_list_append(&hooks, &hook->node);
}

static void detach_from_parent(void)
{
    int error = errno;
    /* The child only closes them, because shutdown() would end the parent's connection too. */
    for (size_t fd = 0; fd < socket_capacity; fd++) {
        if (sockets[fd] != 0 && sockets[fd] == socket_inode((int)fd))
            close((int)fd);
        sockets[fd] = 0;
    }
    has_read_only_mappings = false;
    for (cc_list_t *node; (node = cc_list_take(&hooks));) {
        cc_fork_hook_t *hook = CC_CONTAINER(node, cc_fork_hook_t, node);
        hook->in_child(hook);
    }
    cc_fork_unlock();
    errno = error;
}

/* This runs at load time, so that no fork can come between the first socket and the handlers. */
__attribute__((constructor)) static void register_handlers(void)
{
    pthread_atfork(cc_fork_lock, cc_fork_unlock, detach_from_parent);
}

/*
 * Such a mapping takes only address space until it is made writable, and then a page for each one
 * that is written.
 */
static void *map_private(void *address, size_t bytes, int fd)
{
    int flags = MAP_PRIVATE | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap(address, bytes, PROT_NONE, flags, fd, 0);
}

static void make_private(cc_fork_hook_t *hook)
{
    const cc_shared_mapping_t *mapping = CC_CONTAINER(hook, cc_shared_mapping_t, hook);
    void *base = mapping->base;
    size_t bytes = mapping->bytes;
    void *replaced = mapping->private_view ? mremap(mapping->private_view, bytes, bytes,
                                                    MREMAP_MAYMOVE | MREMAP_FIXED, base)
                                           : map_private(base, bytes, mapping->fd);
    if (replaced != MAP_FAILED && mprotect(base, bytes, PROT_READ | PROT_WRITE) == 0)
        return;
    mprotect(base, bytes, PROT_READ);
    has_read_only_mappings = true;
}

bool cc_fork_mappings_are_writable(void)
{
    return !has_read_only_mappings;
}

/*
 * A private mapping can be made only from a descriptor. A rank may import more regions than it may
 * have descriptors, so for those the private mapping is made in advance.
 */
static bool map_views(int fd, cc_shared_mapping_t *mapping)
{
    mapping->base = mmap(NULL, mapping->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping->base == MAP_FAILED)
        return false;
    if (mapping->fd < 0)
        mapping->private_view = map_private(NULL, mapping->bytes, fd);
    /* If the address space has no room for it, a child keeps the shared mapping, as read-only. */
    if (mapping->private_view == MAP_FAILED)
        mapping->private_view = NULL;
    return true;
}

bool cc_map_shared(int fd, bool keeps_fd, size_t bytes, cc_shared_mapping_t *mapping)
{
    *mapping = (cc_shared_mapping_t){.bytes = bytes, .fd = keeps_fd ? fd : -1};
    cc_fork_lock();
    bool mapped = map_views(fd, mapping);
    if (mapped)
        cc_fork_add_hook(&mapping->hook, make_private);
    cc_fork_unlock();
    return mapped;
}

/* Unmapping can be slow, so it is outside the lock. No valid handle leads there by now. */
void cc_forget_shared(cc_shared_mapping_t *mapping)
{
    cc_fork_lock();
    cc_list_remove(&mapping->hook.node);
    cc_fork_unlock();
    if (mapping->private_view)
        munmap(mapping->private_view, mapping->bytes);
}
