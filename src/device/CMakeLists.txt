ccomm_layer(device mapping.c buffer.c device.c pin.c quarantine.c retire.c staging.c stall.c
            host/host_backend.c host/shared_memory.c host/user_memory.c
            cuda/cuda_backend.c cuda/driver.c cuda/gpu_memory.c cuda/host_memory.c cuda/ipc.c
            cuda/kernel.c cuda/rdma.c cuda/stream.c cuda/vmm.c
            hip/gpu_memory.c hip/hip_backend.c hip/host_memory.c hip/kernel.c hip/runtime.c
            hip/stream.c)
