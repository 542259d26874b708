"""Runs programs on GPU 0 under a private MPS server, and ends those that hang."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 3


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
        """Gives what went wrong, or nothing."""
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
            status = process.wait(limit)
            problem = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            problem = f"no end within {limit:g} s"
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
        # The first lets mpirun end its ranks, which are outside its group.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(PATIENCE_SECONDS)
