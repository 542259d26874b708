"""Communication inside Triton kernels. It is usually imported as `cl`."""

from ._autotune import autotune
from ._kernel import jit
from ._language import (
    add,
    arrive,
    barrier,
    flush,
    get,
    is_mapped,
    peer_ptr,
    poll,
    put,
    put_add,
    put_signal,
    put_value,
    rank,
    read_counter,
    signal,
    size,
    wait,
    wait_counter,
    wait_until,
)

__all__ = [
    "add",
    "arrive",
    "autotune",
    "barrier",
    "flush",
    "get",
    "is_mapped",
    "jit",
    "peer_ptr",
    "poll",
    "put",
    "put_add",
    "put_signal",
    "put_value",
    "rank",
    "read_counter",
    "signal",
    "size",
    "wait",
    "wait_counter",
    "wait_until",
]
