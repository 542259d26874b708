"""Where a process group's calls run, and the Work that waits for them.

A call on CPU tensors blocks, so an asynchronous one gets a thread. One on GPU tensors only queues
kernels, so it gets a stream.
"""

import collections
import concurrent.futures
import datetime
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import Comm, Timeout

Call = Callable[[], None]
Outcome = concurrent.futures.Future[None]

NO_TIMEOUT = datetime.timedelta(0)
_POLL_SECONDS = 0.1


def perform(call: Call) -> None:
    """Inference mode hides the call from autograd, and lets it write any thread's tensors."""
    with torch.inference_mode():
        call()


class Threads:
    """Runs the calls of each key in order, and those of different keys side by side."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[Hashable, collections.deque[tuple[Call, Outcome]]] = {}
        self._threads: list[threading.Thread] = []

    def busy(self) -> list[Hashable]:
        with self._changed:
            return list(self._queues)

    def start(self, call: Call) -> None:
        # It is a daemon, so that the interpreter reaches the exit handler that ends its call.
        thread = threading.Thread(target=call, name="ccomm-work", daemon=True)
        with self._changed:
            thread.start()
            self._threads = [thread, *filter(threading.Thread.is_alive, self._threads)]

    def submit(self, key: Hashable, call: Call) -> Outcome:
        outcome = Outcome()
        with self._changed:
            if key not in self._queues:
                self.start(lambda: self._serve(key))
                self._queues[key] = collections.deque()
            self._queues[key].append((call, outcome))
        return outcome

    def _serve(self, key: Hashable) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                call, outcome = self._queues[key].popleft()
            error = None
            try:
                perform(call)
            except Exception as failure:
                error = failure
            # Whoever sees the last outcome must find the key idle.
            with self._changed:
                is_last = not self._queues[key]
                if is_last:
                    del self._queues[key]
                    self._changed.notify_all()
            if error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

    def finish(self, is_needed: Callable[[Any], bool]) -> None:
        """Waits for the calls of some keys. Each call has its communicator's deadline."""
        with self._changed:
            while any(map(is_needed, self._queues)):
                self._changed.wait(_POLL_SECONDS)

    def join(self) -> None:
        """A daemon that is still inside torch when the interpreter exits aborts the process."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()


class Gpu:
    """A communicator on a GPU, with the stream of its asynchronous calls."""

    def __init__(self, comm: Comm) -> None:
        self.comm = comm
        # Streams of the default priority come from a pool that the program's own share.
        self.stream = torch.cuda.Stream(comm.device, priority=-1)

    def submit(self, call: Call, tensors: Sequence[torch.Tensor]) -> "Queued":
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        for tensor in tensors:
            tensor.record_stream(self.stream)
        with torch.cuda.stream(self.stream):
            perform(call)
        return Queued(self, self.stream.record_event())


class Queued:
    """A call that is on a GPU's stream."""

    def __init__(self, gpu: Gpu, end: torch.cuda.Event) -> None:
        self.gpu = gpu
        self.end = end

    def done(self) -> bool:
        return bool(self.end.query())

    def result(self) -> None:
        """Makes the current stream wait, and reports what has failed so far."""
        torch.cuda.current_stream(self.gpu.stream.device).wait_event(self.end)
        self.gpu.comm.check()


Part = Outcome | Queued


class Work(dist.Work):
    """Ends when all its parts have. A call that ran in its caller's thread or stream has none."""

    def __init__(
        self, threads: Threads, parts: Sequence[Part], outputs: Sequence[torch.Tensor]
    ) -> None:
        super().__init__()
        self._threads = threads
        self.parts = parts
        self.outputs = list(outputs)

    def is_completed(self) -> bool:
        return all(part.done() for part in self.parts)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            for part in self.parts:
                if part.done():
                    part.result()
        except Exception as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        return self.outputs

    def wait(self, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        deadline = time.monotonic() + seconds
        for part in self.parts:
            # As with NCCL, only a timeout makes the host wait for the GPU.
            while (seconds > 0 or not isinstance(part, Queued)) and not part.done():
                left = deadline - time.monotonic() if seconds > 0 else _POLL_SECONDS
                if left <= 0:
                    raise Timeout(
                        f"the call has not ended after {seconds:g} s, and goes on: wait again, or "
                        "check that the other ranks make it too"
                    )
                if isinstance(part, Queued):
                    time.sleep(min(left, 0.001))
                else:
                    concurrent.futures.wait([part], min(left, _POLL_SECONDS))
            part.result()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        gpus = list({tensor.device for tensor in self.outputs if tensor.is_cuda})
        streams = [part.gpu.stream for part in self.parts if isinstance(part, Queued)]
        start = torch.futures.Future(devices=gpus)

        def conclude(_: object) -> list[torch.Tensor]:
            self.wait()
            return self.outputs

        if streams:
            # A future remembers the stream on which it was completed.
            with torch.cuda.stream(streams[-1]):
                start.set_result(conclude(None))
            return start
        if not self.parts:
            start.set_result(self.outputs)
            return start

        def complete() -> None:
            concurrent.futures.wait([part for part in self.parts if not isinstance(part, Queued)])
            start.set_result(None)

        # C++ callers, such as DDP, see an error only if a callback has raised it.
        future = start.then(conclude)
        # The program's callbacks may wait for further calls, so they must not hold up a queue.
        self._threads.start(complete)
        return future
