"""Blocking calls that Ctrl-C can end.

Python runs signal handlers in the main thread alone, and never while that thread is in C. So the
main thread hands its blocking calls to a helper thread, and waits where a signal can reach it.
"""

import os
import queue
import threading
from collections.abc import Callable

# A signal that another thread takes does not wake the main one.
_POLL_SECONDS = 0.1


class _Call:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._running = threading.Lock()
        self._running.acquire()
        # Whichever thread takes this lock first decides whether the work is done at all.
        self._claim = threading.Lock()
        self._is_done = False
        self.error: BaseException | None = None

    def run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._work()
        except BaseException as error:
            self.error = error
        self._is_done = True
        self._running.release()

    def withdraw(self) -> bool:
        return self._claim.acquire(blocking=False)

    def wait(self) -> None:
        while not self._is_done:
            self._running.acquire(timeout=_POLL_SECONDS)


_calls: "queue.SimpleQueue[_Call] | None" = None
_is_waiting = False


def _serve(calls: "queue.SimpleQueue[_Call]") -> None:
    while True:
        calls.get().run()


def start_helper() -> "queue.SimpleQueue[_Call]":
    """Starts the thread early, because an interpreter that is exiting can start none."""
    global _calls
    if _calls is None:
        calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(calls,), name="ccomm-calls", daemon=True).start()
        _calls = calls
    return _calls


def interruptibly(work: Callable[[], None], abort: Callable[[], None]) -> None:
    """Does the work. If a signal's handler raises meanwhile, `abort` must make it end."""
    global _is_waiting
    # A handler that calls ccomm finds the helper busy with the call that it interrupted.
    if _is_waiting or threading.current_thread() is not threading.main_thread():
        return work()
    call = _Call(work)
    try:
        _is_waiting = True
        start_helper().put(call)
        call.wait()
    except BaseException:
        # Even a call that never began leaves this rank out of step with its peers.
        abort()
        # The work may still be writing to the caller's tensors.
        if not call.withdraw():
            call.wait()
        raise
    finally:
        _is_waiting = False
    if call.error:
        try:
            raise call.error
        finally:
            # The traceback refers to this frame, and a cycle would keep the tensors alive.
            call.error = None


def _forget_helper() -> None:
    global _calls, _is_waiting
    _calls, _is_waiting = None, False


os.register_at_fork(after_in_child=_forget_helper)
