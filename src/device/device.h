/*
 * One rank's device, a GPU or the CPU: its memory, and the streams that copy it. This is the whole
 * interface of the layer. Every function may be called from any thread, leaves that thread's
 * current GPU context and capture mode as it found them, and disturbs no graph capture. None waits
 * for the application's kernels unless it says so.
 *
 * Memory that cannot be freed without waiting for the GPU is "retired": it stays mapped until the
 * next trim, which waits for the GPU once and then frees all of it.
 */
#ifndef CC_DEVICE_DEVICE_H
#define CC_DEVICE_DEVICE_H

#include <ccomm/memory.h>

#include "base/log.h"
#include "base/wire.h"

typedef struct cc_device cc_device_t;
typedef struct cc_stream cc_stream_t;
typedef struct cc_kernel cc_kernel_t;

typedef struct cc_device_info {
    ccomm_device_kind_t kind;
    int index;
    unsigned char uuid[16]; /* The same in every process; zeros for the CPU. */
    char name[128];
    char pci_address[32];    /* As sysfs spells it; empty for the CPU. */
    bool orders_rdma_writes; /* Its kernels see a NIC's writes to its memory in their order. */
    bool time_sliced;        /* Processes that share it take turns, as they do without MPS. */
    int proxy_pid;           /* Its proxy process, or 0. */
} cc_device_info_t;

/* A range of memory as one device sees it. */
typedef struct cc_buffer {
    cc_device_t *device;
    char *address; /* For the device's kernels and streams. */
    char *host;    /* For the CPU, or null for GPU memory. */
    size_t bytes;
} cc_buffer_t;

/* Where the rank is that will import a buffer. */
typedef enum cc_distance {
    CC_SAME_PROCESS,
    CC_SAME_HOST,
} cc_distance_t;

ccomm_status_t cc_device_open(ccomm_device_kind_t kind, int index, const cc_logger_t *logger,
                              cc_device_t **device);

/*
 * Trims, and waits for the GPU's queued kernels. The device's buffers and streams must have been
 * ended. It is safe to call after the driver has shut down at exit.
 */
void cc_device_close(cc_device_t *device);

const cc_device_info_t *cc_device_info(const cc_device_t *device);

/*
 * After the first, which comes before the device has any buffer, the host memory that it allocates
 * prefers its GPU's NUMA node. The second then binds the calling proxy thread to that node. Both
 * stay within the process's own affinity and memory policy, and do nothing if the node is unknown.
 */
void cc_device_use_numa_node(cc_device_t *device);
void cc_device_move_thread_near(const cc_device_t *device);

/*
 * Whether a GPU's atomics on the memory of the GPU with this UUID are atomic with that GPU's own,
 * and with those of any other GPU for which this is true. It is false where the driver cannot tell.
 */
bool cc_device_has_atomics(cc_device_t *device, const unsigned char *uuid);

/*
 * A GPU device may have a proxy process. While a kernel runs, calls such as cudaFree() hold up
 * every stream of their own process, but none of another's. So that process runs the streams that
 * cc_stream_create_for_proxy() makes. It maps each buffer as the buffer is made, if it can.
 */

typedef struct cc_program {
    const char *path; /* If this is empty, the image runs. */
    const unsigned char *image;
    size_t image_bytes;
} cc_program_t;

/*
 * Starts the process, before the device has any buffer. It ends with the device, or once it has
 * left a command unanswered for `timeout`.
 */
ccomm_status_t cc_device_start_process(cc_device_t *device, const cc_program_t *program,
                                       uint64_t timeout);

/* Fails with the reason if the device had a proxy process, and has lost it. */
ccomm_status_t cc_device_check_process(cc_device_t *device);

/* Returns CCOMM_ERR_UNSUPPORTED with the reason if the proxy's streams cannot reach the buffer. */
ccomm_status_t cc_buffer_check_for_proxy(cc_buffer_t *buffer);

/*
 * Allocates memory that is zeroed, aligned to a page, and shareable. Imports keep it alive. A GPU's
 * pages are usually 2 MiB.
 */
ccomm_status_t cc_buffer_alloc(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind,
                               cc_buffer_t **buffer);

/* The same, but GPU memory is not zeroed. So it queues no copy, which a kernel could hold up. */
ccomm_status_t cc_buffer_alloc_unzeroed(cc_device_t *device, size_t bytes, ccomm_memory_kind_t kind,
                                        cc_buffer_t **buffer);

/*
 * Says that the buffer holds channels' state, whose pointers kernels follow. Once the buffer has
 * ended, its addresses are kept apart from those that stale puts write to, so they read as zeros.
 */
void cc_buffer_mark_as_state(cc_buffer_t *buffer);

/*
 * Registers the application's memory, of any kind that ccomm_memory_register() lists. A GPU device
 * pins plain host memory. Ranges that overlap share a pin, so the memory of each must last until
 * all of them have ended.
 */
ccomm_status_t cc_buffer_register(cc_device_t *device, void *address, size_t bytes,
                                  cc_buffer_t **buffer);

/* Fails if the application has freed memory that it registered, where the driver can tell. */
ccomm_status_t cc_buffer_check_alive(cc_buffer_t *buffer);

/*
 * Writes what a peer needs to import an allocated or registered buffer, which must stay open until
 * the import is done. If the buffer cannot be mapped from that distance, it returns
 * CCOMM_ERR_UNSUPPORTED with the reason, and the buffer stays usable.
 */
ccomm_status_t cc_buffer_export(cc_buffer_t *buffer, cc_distance_t distance, cc_writer_t *writer);

/*
 * Maps an exported buffer. A process maps the same memory only once, however often and by whichever
 * devices it is imported. If this device cannot map it, it returns CCOMM_ERR_UNSUPPORTED with the
 * reason, and has no other effect.
 */
ccomm_status_t cc_buffer_import(cc_device_t *device, cc_reader_t *reader, cc_buffer_t **buffer);

/*
 * Ends a buffer that no kernel or stream uses any more. If freeing it could block in the driver, it
 * is retired instead. The user's own host memory is always unpinned at once, even if that blocks,
 * because the user may free it next.
 */
void cc_buffer_release(cc_buffer_t *buffer);

/*
 * Ends a buffer that queued kernels may still use: on a GPU it stays mapped until the next trim.
 * The user's own host memory is the exception here too: ending its last buffer waits for them.
 */
void cc_buffer_retire(cc_buffer_t *buffer);

/*
 * The two ways to let a NIC reach a buffer of GPU memory (GPUDirect RDMA). The first gives a
 * dma-buf descriptor, which the caller closes, for a range of whole host pages. After the second,
 * the peermem kernel module can pin the buffer by its address. A failure says what is missing, and
 * leaves the buffer usable.
 */
ccomm_status_t cc_buffer_export_dmabuf(cc_buffer_t *buffer, char *address, size_t bytes, int *fd);
ccomm_status_t cc_buffer_prepare_peermem(cc_buffer_t *buffer);

/* Gives the size of the mappings that have been retired, and that the next trim will free. */
size_t cc_device_retired_bytes(cc_device_t *device);

size_t cc_device_quarantined_regions(cc_device_t *device);

/* Waits for the GPU's queued kernels and copies, the proxy process's too. */
ccomm_status_t cc_device_synchronize(cc_device_t *device, ccomm_spare_t spare);

/* The same with CCOMM_SPARE_CAPTURES, for callers that go on to free memory. */
ccomm_status_t cc_device_drain(cc_device_t *device);

/* If anything is retired, waits for the GPU's queued kernels and then releases it. */
void cc_device_trim(cc_device_t *device);

/* Blocking copies that are ordered with nothing else, and give up at the deadline. */
ccomm_status_t cc_buffer_write(cc_buffer_t *buffer, size_t offset, const void *data, size_t bytes,
                               uint64_t deadline);
ccomm_status_t cc_buffer_read(cc_buffer_t *buffer, size_t offset, void *data, size_t bytes,
                              uint64_t deadline);

/*
 * Makes the device current on one of the library's own threads, for the rest of its life, in
 * relaxed capture mode. The four calls that queue on or test a stream need it, which makes each a
 * bare driver call. Elsewhere, enclose them in cc_device_enter() and cc_device_leave().
 */
ccomm_status_t cc_device_bind_thread(cc_device_t *device);
ccomm_status_t cc_device_enter(cc_device_t *device, int *saved);
void cc_device_leave(cc_device_t *device, int saved);

/*
 * Streams exist on GPUs alone. They synchronise with no other stream. Each takes about 0.5 MiB of
 * GPU memory, and creating one waits for running kernels whenever the driver must grow its pool,
 * which is about every 40 streams of a process.
 */
ccomm_status_t cc_stream_create(cc_device_t *device, cc_stream_t **stream);

/*
 * The same, but in the proxy process if there is one. Calls on such a stream need no device entered
 * and never enter the driver. Destroying it waits for its work. It has no handle, and its test
 * gives only a failure or CCOMM_PENDING, so use a store to learn of its progress.
 */
ccomm_status_t cc_stream_create_for_proxy(cc_device_t *device, cc_stream_t **stream);

/* Does not wait: queued work still runs. */
void cc_stream_destroy(cc_stream_t *stream);

/* Queues a copy. Its addresses come from the `address` of buffers, and not from their `host`. */
ccomm_status_t cc_stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes);

/* Returns CCOMM_ERR_UNSUPPORTED, having queued nothing, if the driver refuses the pitches. */
ccomm_status_t cc_stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch, const void *from,
                                   size_t from_pitch, size_t row_bytes, size_t rows);

/* The same, but it copies row by row if the driver refuses the pitches. */
ccomm_status_t cc_stream_copy_any_rows(cc_stream_t *stream, char *to, size_t to_pitch,
                                       const char *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows);

/* Stores an aligned word once all earlier work of the stream is visible to the whole system. */
ccomm_status_t cc_stream_store(cc_stream_t *stream, void *word, uint64_t value);

/* Returns CCOMM_PENDING while work is queued. */
ccomm_status_t cc_stream_test(cc_stream_t *stream);

/* The driver's own handle, of the kind that an application passes for its streams. */
void *cc_stream_handle(cc_stream_t *stream);

/*
 * Gives the length of the longest stall of any stream in the process that is still going on, or
 * that ended recently and after the time `since`. It gives 0 if there was none.
 */
uint64_t cc_longest_stall(uint64_t since);

/* An image of compiled kernels. It must be static, and `loaded` belongs to the back end. */
typedef struct cc_image {
    const void *bytes;
    void *loaded;
} cc_image_t;

/*
 * Loads a kernel on a GPU device, where it lasts as long as the device. An image's first load on
 * each GPU of a process waits for running kernels. If the image does not suit this GPU, it returns
 * CCOMM_ERR_UNSUPPORTED with the reason.
 */
ccomm_status_t cc_kernel_load(cc_device_t *device, cc_image_t *image, const char *name,
                              cc_kernel_t **kernel);

/*
 * Queues a kernel of one parameter, which is copied, on the stream with this driver's handle. The
 * device must be entered.
 */
ccomm_status_t cc_kernel_launch(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                                unsigned threads, const void *parameter, void *stream);

#endif
