"""JAX's collectives, checked against NumPy. Each process has the first GPU as its one device."""

import os
import socket

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from rendezvous import RANK, SIZE, from_rank_0


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def check_calls(mesh, count):
    inputs = np.arange(SIZE * SIZE * count, dtype=np.float32).reshape(SIZE, SIZE, count) % 1021
    spec = PartitionSpec("ranks")
    shape = (SIZE * SIZE, count)
    source = jax.make_array_from_process_local_data(NamedSharding(mesh, spec), inputs[RANK], shape)

    def check(collective, wanted):
        result = jax.jit(jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec))(
            source
        )
        np.testing.assert_array_equal(np.asarray(result.addressable_data(0)), wanted)

    check(lambda x: lax.psum(x, "ranks"), inputs.sum(0))
    check(lambda x: lax.pmax(x, "ranks"), inputs.max(0))
    check(lambda x: lax.all_gather(x, "ranks"), inputs)
    check(lambda x: lax.psum_scatter(x, "ranks"), inputs.sum(0)[RANK])
    check(lambda x: lax.all_to_all(x, "ranks", 0, 0, tiled=True), inputs[:, RANK])
    check(lambda x: lax.ppermute(x, "ranks", [(0, 1), (1, 0)]), inputs[1 - RANK])


def main():
    address = from_rank_0(free_address)
    jax.distributed.initialize(
        address,
        SIZE,
        RANK,
        local_device_ids=[0],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert jax.device_count() == SIZE, jax.devices()
    mesh = Mesh(np.array(jax.devices()), ("ranks",))
    for count in (3, 1 << 18):
        check_calls(mesh, count)
    print(f"JAX {jax.__version__} ran its collectives on {jax.default_backend()}")
    jax.distributed.shutdown()


main()
