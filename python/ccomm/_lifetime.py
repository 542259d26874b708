"""When the C objects behind Python's objects are closed.

Closing one can wait for the GPU, or break a capture. So the garbage collector, which runs anywhere,
only queues what it finds. The calls that create or close something then work off that queue.
"""

import atexit
import collections
import contextlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ._errors import Error

OwnedT = TypeVar("OwnedT", bound="Owned")

_lock = threading.RLock()
_garbage: "collections.deque[Owner]" = collections.deque()
_aborts_at_exit: "dict[Owner, Callable[[], None]]" = {}

_keys = itertools.count()
by_key: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def new_key(holder: object) -> str:
    """Gives the text by which `by_key` finds an object, since torch's operators cannot take one."""
    key = str(next(_keys))
    by_key[key] = holder
    return key


class Resource:
    """A C object, which lasts until its creator and all that need it have released it."""

    def __init__(self, close: Callable[[], None], *needs: "Resource") -> None:
        self._close: Callable[[], None] | None = close
        self._needs = needs
        self._holds = 1
        self._pid = os.getpid()
        for need in needs:
            need.hold()

    def hold(self) -> "Resource":
        with _lock:
            self._holds += 1
        return self

    def release(self) -> None:
        with _lock:
            self._holds -= 1
            if self._holds or not self._close or self._pid != os.getpid():
                return
            close, self._close = self._close, None
        try:
            close()
        finally:
            release_all(self._needs)


def release_all(holds: "Iterable[Resource | Owner]") -> None:
    """Releases the last one first. A failure is raised, but stops nothing."""
    with contextlib.ExitStack() as stack:
        for hold in holds:
            stack.callback(hold.release)


class Owner:
    """A Python object's hold on a resource. It ends with release(), or else with the object."""

    def __init__(self, holder: object, resource: Resource) -> None:
        self.resource = resource
        self.is_released = False
        self._finalizer = weakref.finalize(holder, self.release_later)
        self._finalizer.atexit = False

    def release_later(self) -> None:
        """Ends the hold without closing anything now."""
        with _lock:
            if self.resource._holds > 1:
                self.release()
            else:
                _garbage.append(self)

    def release_at_exit(self, abort: Callable[[], None]) -> None:
        """If an exception ends the program, `abort` comes first, so that nothing is waited for."""
        _aborts_at_exit[self] = abort

    def release(self) -> None:
        with _lock:
            if self.is_released:
                return
            self.is_released = True
        self._finalizer.detach()
        _aborts_at_exit.pop(self, None)
        self.resource.release()


class Owned:
    """A public object that is made from a communicator."""

    _owner: Owner

    def close(self) -> None:
        """Waits for this rank's queued work, but for no peer."""
        self._owner.release()

    def __enter__(self: OwnedT) -> OwnedT:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Closing could wait for a kernel that only the communicator's own exit will abort.
        if kind:
            self._owner.release_later()
        else:
            self.close()


def report_errors(work: Callable[[], None]) -> None:
    """There is no caller to whom these errors could be raised."""
    try:
        work()
    except Error as error:
        print(f"ccomm: {error}", file=sys.stderr)


def collect() -> None:
    """Closes what the garbage collector has found."""
    while True:
        try:
            owner = _garbage.popleft()
        except IndexError:
            return
        report_errors(owner.release)


@atexit.register
def _exit() -> None:
    owners = dict(_aborts_at_exit)
    # A prompt sets last_value too, but goes on.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        for abort in owners.values():
            abort()
    for owner in reversed(owners):
        report_errors(owner.release)
    collect()


def _disown() -> None:
    """The objects belong to the parent, one of whose threads may have held the lock."""
    global _lock
    _lock = threading.RLock()
    _garbage.clear()
    _aborts_at_exit.clear()


os.register_at_fork(after_in_child=_disown)
