"""CuPy's NCCL bindings, checked against NumPy. The ranks share the first GPU."""

import cupy
import numpy as np
from cupy.cuda import nccl
from rendezvous import RANK, SIZE, from_rank_0

FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM


def check_calls(comm, count):
    inputs = np.arange(SIZE * SIZE * count, dtype=np.float32).reshape(SIZE, SIZE, count) % 1021
    source = cupy.asarray(inputs[RANK])
    result = cupy.zeros_like(source)
    stream = cupy.cuda.get_current_stream().ptr
    buffers = source.data.ptr, result.data.ptr

    comm.allReduce(*buffers, source.size, FLOAT, SUM, stream)
    np.testing.assert_array_equal(result.get(), inputs.sum(0))
    comm.allGather(*buffers, count, FLOAT, stream)
    np.testing.assert_array_equal(result.get(), inputs[:, 0])
    comm.reduceScatter(*buffers, count, FLOAT, SUM, stream)
    np.testing.assert_array_equal(result.get()[0], inputs.sum(0)[RANK])
    comm.broadcast(*buffers, source.size, FLOAT, 1, stream)
    np.testing.assert_array_equal(result.get(), inputs[1])
    comm.reduce(*buffers, source.size, FLOAT, nccl.NCCL_MAX, 0, stream)
    if RANK == 0:
        np.testing.assert_array_equal(result.get(), inputs.max(0))

    nccl.groupStart()
    comm.send(source.data.ptr, source.size, FLOAT, 1 - RANK, stream)
    comm.recv(result.data.ptr, source.size, FLOAT, 1 - RANK, stream)
    nccl.groupEnd()
    np.testing.assert_array_equal(result.get(), inputs[1 - RANK])


def main():
    cupy.cuda.Device(0).use()
    cupy.zeros(1)
    comm = nccl.NcclCommunicator(SIZE, from_rank_0(nccl.get_unique_id), RANK)
    for count in (3, 1 << 18):
        check_calls(comm, count)
    comm.check_async_error()
    comm.destroy()
    print(f"CuPy {cupy.__version__} ran its collectives at level {nccl.get_version()}")


main()
