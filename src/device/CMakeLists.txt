ccomm_layer(device backend.c buffer.c cpu.c mapping.c numa.c open.c pin.c retire.c stream.c
            cuda/backend.c cuda/driver.c cuda/loader.c cuda/memory.c hip/backend.c
            hip/runtime.c process/child.c process/owner.c process/protocol.c)
