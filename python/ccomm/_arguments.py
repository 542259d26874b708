"""Checks of the arguments that are not tensors."""

import datetime
import math
import operator
from collections.abc import Mapping
from typing import SupportsIndex, TypeVar

from ._errors import InvalidArgument

T = TypeVar("T")
Duration = float | datetime.timedelta | None

_NEVER = 2**64 - 1


def integer(value: SupportsIndex, name: str, least: int = 0, most: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most}, not {number}")
    return number


def choice(value: str, name: str, choices: Mapping[str, T]) -> T:
    try:
        return choices[value]
    except (KeyError, TypeError):
        listed = ", ".join(map(repr, choices))
        raise InvalidArgument(f"{name} must be one of {listed}, not {value!r}") from None


def nanoseconds(duration: Duration, name: str) -> int:
    """Converts seconds for a config, in which 0 asks for the default."""
    if duration is None:
        return 0
    seconds = duration.total_seconds() if isinstance(duration, datetime.timedelta) else duration
    if not hasattr(seconds, "__float__"):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {duration!r}")
    if not seconds > 0:
        raise InvalidArgument(f"{name} must be above 0 seconds, or math.inf, not {duration!r}")
    return math.ceil(seconds * 1e9) if seconds * 1e9 < _NEVER else _NEVER
