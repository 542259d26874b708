/*
 * What fork() does to the library.
 *
 * A child gets copies of the parent's descriptors, memory and locks, but none of its threads. So
 * before fork() returns in the child, the library closes its copies of the sockets, replaces each
 * shared mapping with a private one, and starts each global table afresh. Objects that existed at
 * the fork are never used or freed there, because another thread may have been changing them.
 */
#ifndef CC_BASE_FORK_H
#define CC_BASE_FORK_H

#include <ccomm/types.h>

#include <pthread.h>

#include "base/atfork.h"
#include "base/list.h"

/*
 * No thread can fork between these two calls. They do not nest, and nothing between them may block.
 */
void cc_fork_lock(void);
void cc_fork_unlock(void);

/*
 * Makes forked children close those of the `count` descriptors that are sockets. Call it under the
 * same cc_fork_lock() as the call that made them. Closing them later needs no further call. If
 * memory runs out, it closes them all, sets errno and returns false.
 */
bool cc_fork_close_in_child(const int *fds, size_t count);

/* As dup(), for any descriptor. The copy closes on exec, and a socket's also in a forked child. */
int cc_duplicate_fd(int fd);

/* Work that the next child does for one object. Hooks run in the order in which they were added. */
typedef struct cc_fork_hook {
    cc_list_t node;
    void (*in_child)(struct cc_fork_hook *hook);
} cc_fork_hook_t;

/*
 * Call it under cc_fork_lock(). To remove a hook, call cc_list_remove() on its node, under the same
 * lock.
 */
void cc_fork_add_hook(cc_fork_hook_t *hook, void (*in_child)(cc_fork_hook_t *hook));

/* A MAP_SHARED mapping that a forked child can read, but in which its writes stay its own. */
typedef struct cc_shared_mapping {
    cc_fork_hook_t hook;
    void *base;
    size_t bytes;
    int fd;             /* Or -1, if the caller does not keep it open. */
    void *private_view; /* If there is no `fd`, a child moves this mapping to `base`. */
} cc_shared_mapping_t;

/*
 * Maps `fd` as shared. On failure it returns false and sets errno. The struct must not move until
 * cc_forget_shared().
 */
bool cc_map_shared(int fd, bool keeps_fd, size_t bytes, cc_shared_mapping_t *mapping);

/*
 * Ends the protection from forks, and leaves the mapping at `base` for the caller to unmap or
 * replace.
 */
void cc_forget_shared(cc_shared_mapping_t *mapping);

/*
 * A hook may ask this. It is false if the kernel had no memory to commit for the child's private
 * copies, so that some of them stayed read-only.
 */
bool cc_fork_mappings_are_writable(void);

#endif
