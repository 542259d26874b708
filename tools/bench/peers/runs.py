"""Says which programs the comparison runs, and with which settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from results import LIBRARIES
from tables import COLLECTIVES

DEVICE_API_PARTS = {
    "memory": list(LIBRARIES),
    "tma": ["nvshmem"],
    "dma": ["ccomm", "mscclpp"],
    "tcp": ["ccomm", "mscclpp"],
}
FLOORS = {
    "memory": "signal put packet pipe --sizes 1K,4K,16K,64K,256K",
    "streams": "put-bandwidth ring port-rate",
    "dma": "port-signal port-put --sizes 1K,1M,16M",
}
COMMON_SETTINGS = {
    "CCOMM_SOCKET_INTERFACE": "lo",
    "CCOMM_VERBS_DEVICE": "none",
    "MSCCLPP_SOCKET_IFNAME": "lo",
    "MSCCLPP_FORCE_DISABLE_NVLS": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    # Connecting in a first call could wait for the GPU, which the other ranks have filled by then.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_SYM_NOWIN_ENABLE": "1",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_DISABLE_NCCL": "1",
    "NVSHMEM_DISABLE_NVLS": "1",
}
# NVSHMEM needs shares that sum to at most 100%, and a proxy needs a work queue of its own.
PAIR_SETTINGS = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}

# NCCL reads these settings once in a process, so each mode has processes of its own. Sizes are in
# KiB. Beyond 4 MiB, neither a launch nor the ordering of replays is a large part of a call.
MODES = {
    "": "--largest 262144 --bf16 --eager 4096",
    ".capture": "--largest 262144 --bf16 --plain",
    ".ordered": "--largest 4096",
}


@dataclass(frozen=True)
class Run:
    name: str
    command: list[str]
    settings: dict[str, str]
    obstacle: str  # Why it cannot be made here, or nothing.
    # Runs that differ only in this share their processes, whose command ends with all of them.
    collective: str = ""


def find_missing(*files: Path) -> str:
    return next((f"there is no {file}" for file in files if not file.is_file()), "")


def device_api_runs(build: Path) -> Iterator[Run]:
    settings = COMMON_SETTINGS | PAIR_SETTINGS
    for part, libraries in DEVICE_API_PARTS.items():
        for library in libraries:
            driver = build / f"bin/peer-{library}"
            yield Run(f"{part}.{library}", [str(driver), part], settings, find_missing(driver))
    bench = build / "bin/ccomm-bench"
    for part, arguments in FLOORS.items():
        command = [str(bench), "--device", "gpu", "--procs", "--json", *arguments.split()]
        yield Run(f"floors.{part}", command, settings, find_missing(bench))


def collective_runs(
    library: str, program: list[str], obstacle: str, modes: list[str], collectives: list[str]
) -> Iterator[Run]:
    for mode, ranks, collective in product(modes, ["2", "4", "8"], collectives):
        command = [*program, "--ranks", ranks, *MODES[mode].split()]
        settings = COMMON_SETTINGS | {
            "NCCL_GRAPH_MIXING_SUPPORT": "1" if mode == ".ordered" else "0",
            "NCCL_GRAPH_REGISTER": "1" if mode else "0",
        }
        yield Run(f"{collective}.{ranks}.{library}{mode}", command, settings, obstacle, collective)


def all_runs(build: Path, nccl: Path | None) -> Iterator[Run]:
    """Includes the runs of peers that are not installed, whose logs may be there all the same."""
    yield from device_api_runs(build)

    # ccomm registers nothing at a capture.
    driver, ours = build / "bin/peer-collectives", build.absolute() / "lib/libccomm_nccl.so"
    program, obstacle = [str(driver), "--library", str(ours)], find_missing(driver, ours)
    yield from collective_runs("ccomm", program, obstacle, ["", ".ordered"], COLLECTIVES)

    program = [str(driver), "--tune", "--library", str(nccl and nccl.absolute())]
    obstacle = find_missing(driver, nccl) if nccl else "it needs --nccl"
    yield from collective_runs("nccl", program, obstacle, list(MODES), COLLECTIVES)

    # MSCCL++ has no other collectives, and does not order replays.
    driver, collectives = build / "bin/peer-mscclpp-collectives", ["all-reduce", "all-gather"]
    yield from collective_runs("mscclpp", [str(driver)], find_missing(driver), [""], collectives)
