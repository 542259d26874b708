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
        self._counts = False
        self._copies_by_default = False

    @abc.abstractmethod
    def call(self, semantic: Any, name: str, effect: Effect, arguments: list[Any]) -> Any:
        """Calls a flat function with scalars of int64, and gives one."""

    def note(self, *, counts: bool = False, copies_by_default: bool = False) -> None:
        """Refuses a kernel whose adds could overtake its puts, in a mesh of several channels."""
        self._counts |= counts
        self._copies_by_default |= copies_by_default
        if self._counts and self._copies_by_default:
            raise TypeError(
                "this kernel adds to counters, and also puts on its program's channel. An add "
                "covers only the puts on its counter's channel, so the peer could read stale "
                "data: make each put a put_add(), with an amount of 0 if need be, or give it "
                "channel=INDEX % CHANNELS for the counter of that index"
            )


current: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)
