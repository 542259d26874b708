/* The NCCL library's own calls of the CUDA driver, against the fake one, which has two GPUs. */
#include "base/parse.h"
#include "device/cuda/loader.h"
#include "device/fake_cuda/fake_cuda.h"
#include "nccl/device.h"
#include "support/test.h"

static cc_nccl_device_t *acquire(int ordinal)
{
    cc_nccl_device_t *device = NULL;
    assert_int_equal(cc_nccl_device_acquire(ordinal, &device), ncclSuccess);
    assert_true(cc_nccl_is_gpu(device));
    return device;
}

static void the_current_gpu_is_that_of_the_threads_context(void **state)
{
    (void)state;
    assert_int_equal(cc_nccl_current_gpu(), 0);
    cc_nccl_device_t *device = acquire(1);
    assert_int_equal(cc_cuda.cuCtxSetCurrent(device->gpu.context), CUDA_SUCCESS);
    assert_int_equal(cc_nccl_current_gpu(), 1);
    assert_int_equal(cc_cuda.cuCtxSetCurrent(NULL), CUDA_SUCCESS);
    cc_nccl_device_release(device, true);
    assert_int_equal(fake_cuda()->live_objects, 0);
}

static void streams_are_ordered_in_their_own_context_and_leave_no_event(void **state)
{
    (void)state;
    cc_nccl_device_t *device = acquire(1);
    cc_nccl_device_t *other = acquire(0);
    assert_int_equal(cc_nccl_order_streams(&device->gpu, NULL, NULL), ncclSuccess);

    cc_nccl_launch_order_t order = {NULL};
    for (int launch = 0; launch < 2; launch++) {
        assert_int_equal(cc_nccl_launch_order_wait(&device->gpu, &order, NULL), ncclSuccess);
        assert_int_equal(cc_nccl_launch_order_record(&device->gpu, &order, NULL), ncclSuccess);
    }
    assert_int_equal(cc_nccl_record_event(&other->gpu, order.end, NULL), ncclUnhandledCudaError);
    cc_nccl_launch_order_synchronize(&device->gpu, &order);
    cc_nccl_launch_order_destroy(&order);

    CUdevice current;
    assert_int_equal(cc_cuda.cuCtxGetDevice(&current), CUDA_ERROR_INVALID_CONTEXT);
    cc_nccl_device_release(other, true);
    cc_nccl_device_release(device, true);
    assert_int_equal(fake_cuda()->live_objects, 0);
}

static void only_the_gdr_level_loc_refuses_gpudirect(void **state)
{
    (void)state;
    unsetenv("CCOMM_VERBS_GPUDIRECT");
    setenv("NCCL_NET_GDR_LEVEL", "LOC", 1);
    assert_string_equal(cc_getenv("CCOMM_VERBS_GPUDIRECT"), "0");
    setenv("NCCL_NET_GDR_LEVEL", "PHB", 1);
    assert_null(cc_getenv("CCOMM_VERBS_GPUDIRECT"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_current_gpu_is_that_of_the_threads_context),
        cmocka_unit_test(streams_are_ordered_in_their_own_context_and_leave_no_event),
        cmocka_unit_test(only_the_gdr_level_loc_refuses_gpudirect),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
