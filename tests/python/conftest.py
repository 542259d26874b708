"""Ranks for the tests: processes that all tests share, and programs that are started as ranks."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import time
import traceback

import pytest

import ccomm

# A test that takes this long has hung.
PATIENCE_SECONDS = 240

os.environ.setdefault("CCOMM_SOCKET_INTERFACE", "lo")
os.environ.setdefault("CCOMM_VERBS_DEVICE", "none")
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where ranks run")


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("--device")
    if name == "cuda":
        try:
            ccomm.Comm(device="cuda:0", collectives=False).close()
        except ccomm.Unsupported as error:
            pytest.skip(f"there is no GPU: {error}")
    return "cuda:0" if name == "cuda" else name


def serve(pipe):
    while job := pipe.recv():
        function, arguments, options = job
        try:
            with ccomm.Comm(**options) as comm:
                result = function(comm, *arguments)
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    def __init__(self):
        self.workers = []

    def grow(self, size):
        context = multiprocessing.get_context("spawn")
        while len(self.workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        return self.workers[:size]

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def run(self, size, function, arguments, options):
        workers = self.grow(size)
        options = {"id": ccomm.new_id(), "size": size, **options}
        for rank, (_, pipe) in enumerate(workers):
            pipe.send((function, arguments, {"rank": rank, **options}))
        deadline = time.monotonic() + PATIENCE_SECONDS
        replies = []
        for process, pipe in workers:
            if not pipe.poll(max(0, deadline - time.monotonic())):
                replies.append((False, "it hung"))
                continue
            try:
                replies.append(pipe.recv())
            except EOFError:
                process.join()
                replies.append((False, f"it died with {process.exitcode}"))
        failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(replies) if not ok]
        if failures:
            self.stop()
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for _, result in replies]


@pytest.fixture(scope="session")
def ranks(device):
    """ranks(size, function, *arguments, **options) calls function(comm, *arguments) on each."""
    pool = Pool()
    yield lambda size, function, *arguments, **options: pool.run(
        size, function, arguments, {"device": device, **options}
    )
    pool.stop()


@pytest.fixture
def launch(device, tmp_path):
    """launch(size, *arguments) runs Python as torchrun would, and gives each rank's output.

    With check=False it gives the CompletedProcess of each, whatever its status.
    """

    def run(size, *arguments, env=None, check=True):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {
            **os.environ,
            **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "GLOO_SOCKET_IFNAME": "lo",
            **(env or {}),
        }
        logs = [tmp_path / f"rank{rank}.log" for rank in range(size)]
        with contextlib.ExitStack() as stack:
            processes = []
            for rank, log in enumerate(logs):
                process = subprocess.Popen(
                    [sys.executable, *map(str, arguments)],
                    env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                    # A shell that runs the tests in the background has them ignore Ctrl-C.
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                )
                stack.callback(process.wait)
                stack.callback(process.kill)
                processes.append(process)
            deadline = time.monotonic() + PATIENCE_SECONDS
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in processes:
                    process.wait(max(0, deadline - time.monotonic()))
            done = [
                subprocess.CompletedProcess(process.args, process.poll(), log.read_text())
                for process, log in zip(processes, logs, strict=True)
            ]
        if any(one.returncode is None or (check and one.returncode) for one in done):
            ends = ["hung" if one.returncode is None else f"gave {one.returncode}" for one in done]
            report = [f"rank {rank} {ends[rank]}:\n{one.stdout}" for rank, one in enumerate(done)]
            pytest.fail("\n".join(report), pytrace=False)
        return [one.stdout for one in done] if check else done

    return run
