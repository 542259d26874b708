"""What Python adds to ccomm: the host's time for an eager all-reduce, and the time to start.

    python overhead.py --ranks 2

It starts its own ranks, on ccomm's NCCL layer. The ways of making the call take turns, and a figure
is the median of the samples. On a GPU a call only queues its kernel, and the stream is emptied
between samples. On the CPU a call also waits for the peers, and NCCL's API cannot be reached.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import ccomm
from ccomm._core import choose_device
from ccomm._native import address_of, lib
from ccomm._tensors import CPU

CALLS = 20
# The first calls after a barrier find the caches cold, since the thread has slept.
WARM_UP_CALLS = 5
COUNT = 256

LOOP = """
#include <ccomm/collectives.h>

int repeat(ccomm_coll_t *coll, float *x, size_t count, void *stream, int calls)
{
    ccomm_status_t status = CCOMM_OK;
    for (int i = 0; i < calls && status == CCOMM_OK; i++)
        status = ccomm_all_reduce(coll, x, x, count, CCOMM_FLOAT32, CCOMM_OP_SUM, stream);
    return status;
}
"""

# A program has its communicator, and so a CUDA context, before it compiles.
START = """
import sys, time
start = time.perf_counter()
import ccomm
imported = time.perf_counter()
with ccomm.Comm(device=sys.argv[1], collectives=False) as comm:
    source = '''#include <ccomm/device.h>
        __global__ void peek(ccomm_peers_t mesh, int *rank) { *rank = mesh.rank; }'''
    ready = time.perf_counter()
    ccomm.compile(source, "peek", arch="sm_90" if comm.device == "cpu" else None)
    print(imported - start, time.perf_counter() - ready)
"""


def report(name: str, value: float, unit: str, note: str = "") -> None:
    print(f"{name:<40}{value:9.2f} {unit}  {note}".rstrip(), flush=True)


def verdict(target: str, is_met: bool) -> str:
    return f"target {target}: {'met' if is_met else 'MISSED'}"


def time_start(device: str, samples: int, folder: str) -> None:
    """Each sample is a new process. The one before them fills the caches, Python's own too."""
    environment = {**os.environ, "XDG_CACHE_HOME": folder, "PYTHONPYCACHEPREFIX": folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", START, device]
    runs = [subprocess.check_output(command, env=environment).split() for _ in range(samples + 1)]
    for column, name in enumerate(["import ccomm", "a cached ccomm.compile"]):
        ms = 1e3 * statistics.median(float(run[column]) for run in runs[1:])
        report(name, ms, "ms", verdict("under 100 ms", ms < 100))


def time_calls(device: str, samples: int, library: str) -> None:
    import torch
    import torch.distributed as dist

    import ccomm.torch

    comm = ccomm.Comm(device=device)
    on_gpu = comm.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(comm.device)
    dist.init_process_group("ccomm")
    nccl = dist.new_group(backend="nccl") if on_gpu else None
    x = torch.zeros(COUNT, device=comm.device)
    repeat = ctypes.CDLL(library).repeat
    repeat.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int]
    stream = torch.cuda.current_stream().cuda_stream if on_gpu else None
    coll, address = address_of(comm._core.coll), x.data_ptr()

    def from_c(calls: int) -> None:
        if repeat(coll, address, COUNT, stream, calls) != lib.CCOMM_OK:
            raise RuntimeError("the all-reduce from C failed")

    def from_python(calls: int) -> None:
        for _ in range(calls):
            comm.all_reduce(x)

    def through(group: object) -> Callable[[int], None]:
        def run(calls: int) -> None:
            for _ in range(calls):
                dist.all_reduce(x, group=group)

        return run

    ways = {"C": from_c, "Python": from_python, '"ccomm"': through(None)}
    if nccl:
        ways['"nccl"'] = through(nccl)
    for name, way in ways.items():
        x.fill_(1)
        way(2)
        if not x.eq(comm.size**2).all():
            raise RuntimeError(f"the all-reduce through {name} gave a wrong sum")
    x.zero_()

    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(samples):
        for name, way in ways.items():
            comm.barrier()
            way(WARM_UP_CALLS)
            start = time.perf_counter()
            way(CALLS)
            seconds[name].append(time.perf_counter() - start)
    comm.synchronize()

    us = {name: 1e6 * statistics.median(times) / CALLS for name, times in seconds.items()}
    if comm.rank == 0:
        extra = us["Python"] - us["C"]
        print(f"An all-reduce of {x.nbytes} bytes among {comm.size} ranks on {comm.device}:")
        report("from C", us["C"], "us")
        note = verdict("at most 2", extra <= 2) if on_gpu else "the targets are for GPUs"
        report("from Python", us["Python"], "us", f"{extra:+.2f}; {note}")
        report('torch.distributed on "ccomm"', us['"ccomm"'], "us")
        if nccl:
            ratio = us["Python"] / us['"nccl"']
            note = f"Python takes {ratio:.2f} of it; {verdict('under 1', ratio < 1)}"
            report("torch.distributed on the NCCL layer", us['"nccl"'], "us", note)
    dist.destroy_process_group()
    comm.close()


def build_loop(folder: str) -> str:
    library = os.path.join(folder, "loop.so")
    libraries = os.path.join(os.path.dirname(ccomm.__file__), "lib")
    command = [
        "cc",
        "-O2",
        "-shared",
        "-fPIC",
        "-I",
        ccomm.include_dir(),
        "-o",
        library,
        "-xc",
        "-",
    ]
    link = ["-L", libraries, "-l:libccomm_collectives.so.0"]
    subprocess.run([*command, *link], input=LOOP, text=True, check=True)
    return library


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2)
    usual = "cpu" if choose_device(None) == CPU else "cuda"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=usual)
    parser.add_argument("--samples", type=int, default=41, help=f"of {CALLS} calls each")
    parser.add_argument("--loop", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.ranks, options.samples) < 1:
        parser.error("give at least one rank and one sample")
    if options.loop:
        return time_calls(options.device, options.samples, options.loop)
    with tempfile.TemporaryDirectory() as folder:
        time_start(options.device, min(options.samples, 5), folder)
        command = [sys.executable, "-m", "ccomm.run", sys.executable, "-m", "torch.distributed.run"]
        command += ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={options.ranks}"]
        command += [__file__, *sys.argv[1:], "--loop", build_loop(folder)]
        status = subprocess.run(command, env={"OMP_NUM_THREADS": "1", **os.environ}).returncode
    sys.exit(status)


if __name__ == "__main__":
    main()
