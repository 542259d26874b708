"""The library's statuses, as exceptions."""

from typing import Any

from ._native import lib, sized, text


class Error(RuntimeError):
    """A failure of ccomm. Its text gives the cause and the remedy."""

    __module__ = "ccomm"

    peer: int | None = None
    """The rank that was involved, if one was."""
    channel: int | None = None
    """The channel's number in its communicator, if one was involved."""


class InvalidArgument(Error, ValueError):
    """An argument or a setting is malformed, out of range or over a limit."""

    __module__ = "ccomm"


class Timeout(Error, TimeoutError):
    """A deadline passed."""

    __module__ = "ccomm"


class Aborted(Error):
    """This rank aborted the communicator."""

    __module__ = "ccomm"


class PeerLost(Error):
    """A peer died, aborted, or closed its end."""

    __module__ = "ccomm"


class Mismatch(Error):
    """Ranks disagree about a call or a setting."""

    __module__ = "ccomm"


class Unsupported(Error):
    """This machine or this pair of ranks cannot do it."""

    __module__ = "ccomm"


class CompileError(Error):
    """A kernel's source does not compile. The text has the compiler's log."""

    __module__ = "ccomm"


class OutOfMemory(Error, MemoryError):
    """Host or GPU memory ran out."""

    __module__ = "ccomm"


_CLASSES: dict[int, type[Error]] = {
    lib.CCOMM_ERR_INVALID: InvalidArgument,
    lib.CCOMM_ERR_RANGE: InvalidArgument,
    lib.CCOMM_ERR_LIMIT: InvalidArgument,
    lib.CCOMM_ERR_TIMEOUT: Timeout,
    lib.CCOMM_ERR_ABORTED: Aborted,
    lib.CCOMM_ERR_PEER_LOST: PeerLost,
    lib.CCOMM_ERR_MISMATCH: Mismatch,
    lib.CCOMM_ERR_UNSUPPORTED: Unsupported,
    lib.CCOMM_ERR_NO_MEMORY: OutOfMemory,
}


# The library's remedies name what a C program would change.
_IN_PYTHON = {
    "raise CCOMM_TIMEOUT": "raise the communicator's timeout",
    "raise CCOMM_SETUP_TIMEOUT": "raise the communicator's setup_timeout",
    "ccomm_memory_alloc()": "comm.empty()",
    "from ccomm_memory_ref()": "of the tensors that comm.mesh() was given",
    "channels to each rank": "channels to each rank. Give comm.mesh() more channels=, "
    "one for each Triton program that signals or waits",
    "from this rank's region": "from the nearest tensor that comm.mesh() was given",
}


def failure(status: int, comm: Any = None) -> Error:
    """Describes this thread's latest call. `comm` is the C communicator, if the call had one."""
    message = text(lib.ccomm_last_error())
    for in_c, in_python in _IN_PYTHON.items():
        message = message.replace(in_c, in_python)
    error = _CLASSES.get(status, Error)(message)
    health = sized("ccomm_health_t")
    # Reading the communicator's error marks it as seen, so only the call's own is read.
    if comm and not lib.ccomm_comm_health(comm, health) and health.status == status:
        details = sized("ccomm_error_t")
        lib.ccomm_comm_error(comm, details)
        error.peer = details.peer if details.peer >= 0 else None
        error.channel = details.channel if details.channel >= 0 else None
    return error


def check(status: int, comm: Any = None) -> None:
    if status:
        raise failure(status, comm)
