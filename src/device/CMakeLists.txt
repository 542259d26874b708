ccomm_layer(device block.c buffer.c device.c retire.c stall.c
            host/host_backend.c host/shared_memory.c host/user_memory.c
            cuda/cuda_backend.c cuda/driver.c cuda/gpu_memory.c cuda/ipc.c cuda/kernel.c
            cuda/pin.c cuda/rdma.c cuda/staging.c cuda/stream.c cuda/vmm.c)
