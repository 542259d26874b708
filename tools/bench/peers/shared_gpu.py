"""Runs programs on GPU 0 under a private MPS server, and ends those that hang."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 3
POLL_SECONDS = 0.1


def wait_while_printing(process: subprocess.Popen[bytes], log: Path, limit: float) -> int:
    size, since = 0, time.monotonic()
    while True:
        try:
            return process.wait(POLL_SECONDS)
        except subprocess.TimeoutExpired:
            if log.stat().st_size != size:
                size, since = log.stat().st_size, time.monotonic()
            elif time.monotonic() - since > limit:
                raise


def name_gpu() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).strip()
    except (OSError, subprocess.SubprocessError):
        return "an unknown GPU"


class SharedGpu:
    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="ccomm-peers-", ignore_cleanup_errors=True)
        self.environment = dict(os.environ)

    def start(self) -> None:
        """Each server gets a new folder, since the last may still be ending."""
        folder = tempfile.mkdtemp(dir=self.folder.name)
        self.environment.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], env=self.environment, check=True)

    def stop(self) -> None:
        self.control("quit")

    def control(self, command: str) -> list[str]:
        try:
            return subprocess.run(
                ["nvidia-cuda-mps-control"],
                input=command + "\n",
                env=self.environment,
                capture_output=True,
                text=True,
                timeout=PATIENCE_SECONDS,
            ).stdout.split()
        except subprocess.TimeoutExpired:
            return []

    def run(self, command: list[str], settings: dict[str, str], log: Path, limit: float) -> str:
        """Gives what went wrong, or nothing. The program may be silent for `limit` seconds."""
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                env=self.environment | settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            status = wait_while_printing(process, log, limit)
            problem = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            problem = f"no output for {limit:g} s"
        finally:
            if process.returncode != 0:
                self.end(process)
        if problem:
            self.stop()
            self.start()
        return problem

    def end(self, process: subprocess.Popen[bytes]) -> None:
        """To kill a client whose kernel still runs is unsafe, so the server ends the kernels."""
        for server in self.control("get_server_list"):
            for client in filter(str.isdigit, self.control(f"get_client_list {server}")):
                self.control(f"terminate_client {server} {client}")
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(PATIENCE_SECONDS)
