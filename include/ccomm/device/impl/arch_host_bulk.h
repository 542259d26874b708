/*
 * Asynchronous copies for the CPU, AMD's GPUs and NVIDIA's before sm_90. Here no address qualifies
 * for one, so the team always copies the bytes itself.
 */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HOST_BULK_H
#define CCOMM_DEVICE_IMPL_ARCH_HOST_BULK_H

/* These say whether an address can be the shared or the global end of an asynchronous copy. */
#define ccomm_impl_async_is_shared(address) ((void)(address), false)
#define ccomm_impl_async_is_global(address) ((void)(address), false)

/* Orders the thread's plain accesses with asynchronous ones. */
#define ccomm_impl_async_fence() ((void)0)

/*
 * Loads report to a barrier in shared memory. Committing them gives the barrier's phase, which ends
 * when they have landed.
 */
#define ccomm_impl_async_init(barrier) ((void)(barrier))
#define ccomm_impl_async_destroy(barrier) ((void)(barrier))
#define ccomm_impl_async_load(shared, global, bytes, barrier) ((void)(barrier))
#define ccomm_impl_async_commit_loads(barrier) ((void)(barrier), 0)
#define ccomm_impl_async_try_wait(barrier, phase) ((phase) == 0)

/*
 * A thread commits its stores in groups. It can wait until their sources have been read, or until
 * they have finished.
 */
#define ccomm_impl_async_store(global, shared, bytes) ((void)(bytes))
#define ccomm_impl_async_commit_stores() ((void)0)
#define ccomm_impl_async_await_reads(pending) ((void)(pending))
#define ccomm_impl_async_await_stores() ((void)0)

#endif
