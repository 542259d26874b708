"""Times the example's GEMM that scatters its tiles, beside the same GEMM with a local result.

Two ranks share this process, on two GPUs if there are two, and the first one's kernel is timed.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton
import triton.language as tl

import ccomm
import ccomm.triton as cl

sys.path.append(str(Path(__file__).parents[3] / "examples" / "python"))
import gemm_reduce_scatter as example  # noqa: E402

RANKS = 2


@cl.jit
def gemm(a: tl.tensor, b: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> None:
    product = example.multiply(a, b, tl.program_id(0), N, K)
    tl.store(out + tl.program_id(0) * example.TILE + example.within_tile(), product)


def count_gpus() -> int:
    """Triton's interpreter serves CPU ranks, also on a machine that has GPUs."""
    return 0 if triton.knobs.runtime.interpret else min(torch.cuda.device_count(), RANKS)


def join(id: bytes, m: int, n: int, k: int, rank: int) -> dict[str, example.GemmReduceScatter]:
    gpus = count_gpus()
    device = rank % gpus if gpus else "cpu"
    comm = ccomm.Comm(id=id, rank=rank, size=RANKS, device=device, collectives=False)
    return {by: example.GemmReduceScatter(comm, m, n, k, by, "memory") for by in ("stores", "puts")}


def microseconds(comm: ccomm.Comm, launch: Callable[[], object], launches: int) -> float:
    comm.synchronize()
    start = time.perf_counter()
    for _ in range(launches):
        launch()
    comm.synchronize()
    return (time.perf_counter() - start) * 1e6 / launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, metavar=("M", "N", "K"), default=[4096] * 3)
    parser.add_argument("--launches", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    m, n, k = options.size
    with ThreadPoolExecutor(RANKS) as pool:
        ranks = list(pool.map(functools.partial(join, ccomm.new_id(), m, n, k), range(RANKS)))
    first = ranks[0]["stores"]
    comm = first.mesh.comm
    a = torch.randn(m, k, device=comm.device).half()
    b = (torch.randn(k, n, device=comm.device) / k**0.5).half()
    tiles = a.new_empty(m * n)
    launches = {
        "alone": functools.partial(
            gemm[(first.tiles,)], a, b, tiles, n, k, num_warps=example.WARPS
        ),
        **{by: functools.partial(layer.scatter, a, b) for by, layer in ranks[0].items()},
    }
    for launch in launches.values():
        launch()
    comm.synchronize()
    product = (a.float() @ b.float()).view(-1, example.TILE_M.value, n)
    expected = torch.cat(product.split(example.TILE_N.value, 2), 1).flatten()
    torch.testing.assert_close(tiles.float(), expected, atol=0.02, rtol=0)
    for layers, share in zip(ranks, tiles.chunk(RANKS), strict=True):
        for layer in layers.values():
            torch.testing.assert_close(layer.mesh.inbox.chunk(RANKS)[0].to(share), share)

    # The kernels take turns, so that a change in the GPU's clock meets all of them.
    times: dict[str, list[float]] = {name: [] for name in launches}
    for _ in range(options.repeats):
        for name, launch in launches.items():
            times[name].append(microseconds(comm, launch, options.launches))
    where = "CPU ranks" if comm.device == "cpu" else torch.cuda.get_device_name()
    print(f"{where}, {count_gpus()} GPU(s), {m} x {n} x {k} of float16")
    for name, samples in times.items():
        median, alone = statistics.median(samples), statistics.median(times["alone"])
        print(f"{name:8}{median:10.1f} us{median / alone:8.3f}x the GEMM alone")


if __name__ == "__main__":
    main()
