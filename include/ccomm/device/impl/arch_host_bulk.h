/* For the CPU and GPUs before sm_90, where no address qualifies for an asynchronous copy. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HOST_BULK_H
#define CCOMM_DEVICE_IMPL_ARCH_HOST_BULK_H

/* Whether an address can be that end of an asynchronous copy. */
#define ccomm_impl_async_is_shared(address) ((void)(address), false)
#define ccomm_impl_async_is_global(address) ((void)(address), false)

/* Orders the thread's plain accesses with asynchronous ones. */
#define ccomm_impl_async_fence() ((void)0)

/* Loads count on a barrier. Closing them gives the phase that ends when they have landed. */
#define ccomm_impl_async_init(barrier) ((void)(barrier))
#define ccomm_impl_async_destroy(barrier) ((void)(barrier))
#define ccomm_impl_async_load(shared, global, bytes, barrier) ((void)(barrier))
#define ccomm_impl_async_commit_loads(barrier) ((void)(barrier), 0)
#define ccomm_impl_async_try_wait(barrier, phase) ((phase) == 0)

/* A thread closes its stores in groups. It can wait until their sources are read, or for all. */
#define ccomm_impl_async_store(global, shared, bytes) ((void)(bytes))
#define ccomm_impl_async_commit_stores() ((void)0)
#define ccomm_impl_async_await_reads(pending) ((void)(pending))
#define ccomm_impl_async_await_stores() ((void)0)

#endif
