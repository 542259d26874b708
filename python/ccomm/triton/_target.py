"""What the language's calls need from whatever is compiling or interpreting their kernel."""

import abc
import contextvars
import enum
from typing import Any, NamedTuple


class MeshArgument(NamedTuple):
    """A mesh as a kernel gets it. The last two fields are constants."""

    table: Any
    size: Any
    channels: Any


class Effect(enum.Flag):
    """What a flat function does, as far as the code around it is concerned."""

    PURE = 0
    LOOKS_UP = enum.auto()
    """It involves no other thread, but can record an error."""
    RELEASES = enum.auto()
    """It must follow the program's earlier stores."""
    ACQUIRES = enum.auto()
    """It may wait, and the program's later loads must follow it."""


class Target(abc.ABC):
    """One compilation of a kernel, or one launch of it in the interpreter."""

    def __init__(self) -> None:
        self._remedy = ""
        self._puts_by_default = False

    @abc.abstractmethod
    def call(self, semantic: Any, name: str, effect: Effect, arguments: list[Any]) -> Any:
        """Calls a flat function with scalars of int64, and gives one."""

    def note(self, *, remedy: str = "", puts_by_default: bool = False) -> None:
        """Refuses a kernel that would announce data before a port has sent it.

        That takes a put on its program's channel in a mesh that has several, and a call that is
        not tied to that channel. Such a call gives the `remedy`.
        """
        self._remedy = self._remedy or remedy
        self._puts_by_default |= puts_by_default
        if self._remedy and self._puts_by_default:
            raise TypeError(
                "this kernel puts on each program's own channel, so the peer could be told of "
                f"the data before it is there: {self._remedy}"
            )


current: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)
