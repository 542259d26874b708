"""Times a signal from Triton, beside the same ping-pong in CUDA C.

The two ranks are threads, on two GPUs if there are two.
"""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton.language as tl

import ccomm
import ccomm.triton as cl

THREADS = 128

CUDA_SOURCE = """
#include <ccomm/device.h>

template <bool by_block> __global__ void ping_pong(ccomm_peers_t peers, int rounds)
{
    ccomm_team_t team = by_block ? ccomm_team_block() : ccomm_team_thread();
    ccomm_channel_t channel = ccomm_peer_channel(peers, 1 - peers.rank, 0);
    if (peers.rank == 0) {
        for (int i = 0; i < rounds; i++) {
            ccomm_signal(team, channel);
            ccomm_wait(team, channel);
        }
    } else {
        for (int i = 0; i < rounds; i++) {
            ccomm_wait(team, channel);
            ccomm_signal(team, channel);
        }
    }
}
"""


@cl.jit(do_not_specialize=["rounds"])
def ping_pong(mesh: ccomm.Mesh, rounds: tl.int32) -> None:
    if cl.rank(mesh) == 0:
        for _ in range(rounds):
            cl.signal(mesh, 1)
            cl.wait(mesh, 1)
    else:
        for _ in range(rounds):
            cl.wait(mesh, 0)
            cl.signal(mesh, 0)


@cl.jit(do_not_specialize=["rounds"])
def branching_ping_pong(mesh: ccomm.Mesh, rounds: tl.int32) -> None:
    """A signal under a condition looks its channel up each time."""
    for _ in range(rounds):
        if cl.rank(mesh) == 0:
            cl.signal(mesh, 1)
            cl.wait(mesh, 1)
        else:
            cl.wait(mesh, 0)
            cl.signal(mesh, 0)


def measure(id: bytes, rank: int, rounds: int, repeats: int) -> dict[str, float]:
    """Gives the microseconds of one signal, for each kernel."""
    gpu = rank % torch.cuda.device_count()
    torch.cuda.set_device(gpu)
    comm = ccomm.Comm(id=id, rank=rank, size=2, device=gpu, collectives=False)
    with comm, torch.cuda.stream(stream := torch.cuda.Stream()):
        mesh = comm.mesh(kind="memory")
        block = ccomm.compile(CUDA_SOURCE, "ping_pong<true>", device=gpu)
        thread = ccomm.compile(CUDA_SOURCE, "ping_pong<false>", device=gpu)
        launches: dict[str, Callable[[int], object]] = {
            "CUDA": lambda n: block[1, THREADS](mesh, n, stream=stream),
            "CUDA, one thread": lambda n: thread[1, 1](mesh, n, stream=stream),
            "Triton": lambda n: ping_pong[(1,)](mesh, n, num_warps=THREADS // 32),
            "Triton, one warp": lambda n: ping_pong[(1,)](mesh, n, num_warps=1),
            "Triton, branching": lambda n: branching_ping_pong[(1,)](mesh, n),
        }
        # Loading a kernel can block while the other rank's spins, so all are loaded first.
        for turn in range(comm.size):
            for launch in launches.values() if turn == rank else ():
                launch(0)
            comm.barrier()
        times: dict[str, list[float]] = {name: [] for name in launches}
        for _ in range(repeats):
            for name, launch in launches.items():
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                # The first launch brings the ranks together, and hides the second's overhead.
                launch(1000)
                start.record()
                launch(rounds)
                end.record()
                end.synchronize()
                comm.barrier()
                comm.check()
                times[name].append(start.elapsed_time(end) * 1000 / (2 * rounds))
        return {name: statistics.median(samples) for name, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    id = ccomm.new_id()
    with ThreadPoolExecutor(2) as pool:
        times, _ = pool.map(lambda rank: measure(id, rank, options.rounds, options.repeats), (0, 1))
    print(f"{torch.cuda.get_device_name()}, {min(torch.cuda.device_count(), 2)} GPU(s)")
    for name, microseconds in times.items():
        print(f"{name:20}{microseconds:8.3f} us{microseconds / times['CUDA']:8.2f}x CUDA")


if __name__ == "__main__":
    main()
