"""Ranks may be threads, which then share the objects in which Triton keeps a launch's state."""

import threading
from typing import Any


def per_thread(name: str, default: Any = None) -> Any:
    """Gives a property of which each thread has its own value."""

    def values(owner: Any) -> Any:
        return vars(owner).get("_threads") or vars(owner).setdefault("_threads", threading.local())

    return property(
        lambda owner: getattr(values(owner), name, default),
        lambda owner, value: setattr(values(owner), name, value),
    )
