/* Lets CPU code stand in for a kernel on a fake GPU, whose addresses of pinned memory it cannot
 * use. */
#ifndef TESTS_DEVICE_FAKE_CUDA_STAND_IN_H
#define TESTS_DEVICE_FAKE_CUDA_STAND_IN_H

#include <ccomm/device.h>

#include "device/fake_cuda/fake_cuda.h"

/* Whether the process has loaded a fake driver or runtime, whose GPU memory the CPU can reach. */
static inline bool is_on_fake_gpu(void)
{
    static const char *const fakes[] = {"libcuda.so.1", "libamdhip64.so.7"};
    bool found = false;
    for (size_t i = 0; i < sizeof fakes / sizeof *fakes; i++) {
        void *library = dlopen(fakes[i], RTLD_NOW | RTLD_NOLOAD);
        if (library) {
            found |= dlsym(library, "fake_cuda_controls") != NULL;
            dlclose(library);
        }
    }
    return found;
}

/*
 * Gives a handle that the CPU can use, and rewrites the channel's state to match. On a GPU that is
 * not fake, it changes nothing.
 */
static inline ccomm_channel_t stand_in_channel(ccomm_channel_t channel)
{
    if (!is_on_fake_gpu())
        return channel;
    channel.inbox = fake_cuda_on_cpu(channel.inbox);
    channel.outbox = fake_cuda_on_cpu(channel.outbox);
    for (ccomm_impl_state_t *state = channel.state; state < channel.state + channel.count;
         state++) {
        if (state->host_state == fake_cuda_on_cpu(state->host_state))
            continue;
        state->host_state = fake_cuda_on_cpu(state->host_state);
        state->fault = fake_cuda_on_cpu(state->fault);
    }
    return channel;
}

#endif
