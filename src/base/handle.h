/*
 * The opaque pointers that users hold. Each is really a number, which names a slot of a table and
 * the slot's generation, so a closed or foreign handle is recognised without touching freed memory.
 *
 * A public function uses its handle for as long as it runs, which also keeps the object's ancestors
 * alive. To close an object, take its handle, end whatever blocks its other users, call
 * cc_handle_await_sole(), free the object, and close the handle. An object whose closing must not
 * wait can count references with cc_handle_retain() and cc_handle_release() instead.
 *
 * libccomm_collectives compiles in a hidden copy, so this uses the public API alone. A process may
 * thus have several tables, and each refuses the handles of the others.
 */
#ifndef CC_BASE_HANDLE_H
#define CC_BASE_HANDLE_H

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
    CC_KIND_COUNTER_ARRAY,
    CC_KIND_COLL,
    CC_KIND_MOE,
    CC_KIND_NCCL_COMM,
    CC_KIND_COUNT,
} cc_kind_t;

/* `parent` may be null, and must outlive the handle. */
ccomm_status_t cc_handle_open(cc_kind_t kind, const void *parent, void *object, void **handle);

/* Starts a use, and gives the object. Null means CCOMM_ERR_INVALID, and sets the error text. */
void *cc_handle_use_in(const char *function, const void *handle, cc_kind_t kind);
#define cc_handle_use(handle, kind) cc_handle_use_in(__func__, handle, kind)

/* The same for a library with messages of its own: it leaves the error text alone. */
void *cc_handle_try_use(const void *handle, cc_kind_t kind);

/* Whether the handle came through fork(). No use of it then succeeds. */
bool cc_handle_is_inherited(const void *handle, cc_kind_t kind);

/* Whether closing the handle should succeed and do nothing: it is null, or came through fork(). */
bool cc_handle_needs_no_close(const void *handle, cc_kind_t kind);

void cc_handle_unuse(const void *handle);

/* Starts a use, even of a claimed handle. The caller must know that its slot has not been freed. */
void cc_handle_retain(const void *handle);

/*
 * Ends a use. If that was the last use of a claimed handle, it also frees the slot and gives true,
 * and the caller frees the object.
 */
bool cc_handle_release(const void *handle);

/*
 * Makes new uses of the handle, and of its descendants, fail. The caller must be using it. Only the
 * first caller gets true.
 */
bool cc_handle_claim(const void *handle);

/* Does cc_handle_use() and cc_handle_claim() in one step. */
void *cc_handle_take_in(const char *function, const void *handle, cc_kind_t kind);
#define cc_handle_take(handle, kind) cc_handle_take_in(__func__, handle, kind)

/* While a mesh holds the object, cc_handle_take() refuses it, so that only the mesh closes it. */
void cc_handle_set_held_by_mesh(const void *handle, bool is_held);

/* Whether a handle that the caller uses, or an ancestor of it, has been claimed. */
bool cc_handle_is_closing(const void *handle);

/* Waits until the thread that claimed the handle is its only user. */
void cc_handle_await_sole(const void *handle);

/*
 * Frees the slot of a claimed handle, which also ends the claimant's use, or that of a handle which
 * nobody can be using. Ignores null.
 */
void cc_handle_close(const void *handle);

#endif
