/*
 * The opaque pointers that users hold. Each is a number that names a slot and its generation, so a
 * closed or foreign one is recognised without touching freed memory.
 *
 * A call that uses an object also holds its ancestors. Closing one is: use, claim, end whatever
 * blocks other users, await_sole, free the object, close.
 */
#ifndef CC_CORE_HANDLE_H
#define CC_CORE_HANDLE_H

#include <ccomm/types.h>

typedef enum cc_kind {
    CC_KIND_CONTEXT = 1,
    CC_KIND_COMM,
    CC_KIND_MEMORY,
    CC_KIND_SETUP,
    CC_KIND_CHANNEL_SET,
    CC_KIND_PACKET_BUFFER,
    CC_KIND_PIPE_SET,
    CC_KIND_BLOCK_BARRIER,
    CC_KIND_MESH,
    CC_KIND_COUNT,
} cc_kind_t;

/* `parent` may be null, and must outlive the handle. */
ccomm_status_t cc_handle_open(cc_kind_t kind, const void *parent, void *object, void **handle);

/* Gives the object, or null with the error text set, which means CCOMM_ERR_INVALID. */
void *cc_handle_use_in(const char *function, const void *handle, cc_kind_t kind);
#define cc_handle_use(handle, kind) cc_handle_use_in(__func__, handle, kind)

/* Whether closing it succeeds and does nothing: it is null, or it came through fork(). */
bool cc_handle_needs_no_close(const void *handle, cc_kind_t kind);

void cc_handle_unuse(const void *handle);

/* Refuses new uses of a handle in use, and of its descendants. Only one caller gets true. */
bool cc_handle_claim(const void *handle);

/* cc_handle_use() and cc_handle_claim() together. */
void *cc_handle_take_in(const char *function, const void *handle, cc_kind_t kind);
#define cc_handle_take(handle, kind) cc_handle_take_in(__func__, handle, kind)

/* While a mesh holds the object, cc_handle_take() refuses it, so that only the mesh closes it. */
void cc_handle_set_held_by_mesh(const void *handle, bool is_held);

/* Whether a handle that the caller uses, or an ancestor of it, has been claimed. */
bool cc_handle_is_closing(const void *handle);

/* Waits until the claimant is the only user. */
void cc_handle_await_sole(const void *handle);

/* Ends a claimed handle with its claimant's use, or one that nobody can be using. Ignores null. */
void cc_handle_close(const void *handle);

#endif
