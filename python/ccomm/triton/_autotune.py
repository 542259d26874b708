"""Tuning that never repeats a launch.

A kernel's signals and adds cannot be taken back, and a kernel that waits cannot run without the one
that it waits for. So the program's own launches are the trials: all ranks take the configurations
in the same order, and then compare their times.
"""

import dataclasses
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, driver
from triton.runtime.errors import OutOfResources, PTXASError

from .._arguments import integer
from .._errors import InvalidArgument, Mismatch
from ._kernel import meshes_among, on_device_of
from ._threads import per_thread

if TYPE_CHECKING:
    from .._comm import Comm


class _HostEvent:
    """Stands for a GPU's event under the interpreter."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        """The interpreter's launches have finished when they return."""

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._seconds - self._seconds) * 1000


@dataclasses.dataclass
class _Search:
    """The tuning for one key on one communicator."""

    title: str
    configs: list[Any]
    events: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    choice: Any = None


class Tuner(Autotuner):
    keeps_ranks_in_step = True
    nargs = per_thread("nargs")
    best_config = per_thread("best_config")
    configs_timings = per_thread("configs_timings")
    is_tuned = per_thread("is_tuned", False)

    def __init__(
        self, kernel: Any, configs: list[Any], key: list[str], prune_configs_by: Any, trials: int
    ) -> None:
        if unknown := [name for name in key if name not in kernel.arg_names]:
            raise InvalidArgument(f"key names {unknown}, which the kernel has no parameters for")
        super().__init__(
            kernel, kernel.arg_names, configs, key, None, None, prune_configs_by=prune_configs_by
        )
        self._trials = integer(trials, "trials", 1)
        self._searches: weakref.WeakKeyDictionary[Comm, dict[Any, _Search]]
        self._searches = weakref.WeakKeyDictionary()

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        meshes = meshes_among(named.values())
        if not meshes:
            raise TypeError(
                f"ccomm.triton.autotune needs {self.base_fn.__name__} to be given a mesh: "
                "use triton.jit and triton.autotune for a kernel that does not communicate"
            )
        with on_device_of(meshes):
            return self._launch(meshes[0].comm, named, args, grid, warmup, kwargs)

    def _launch(
        self,
        comm: "Comm",
        named: dict[str, Any],
        args: tuple[Any, ...],
        grid: Any,
        warmup: bool,
        kwargs: dict[str, Any],
    ) -> Any:
        tensors = [name for name in self.arg_names if hasattr(named.get(name), "data_ptr")]
        key = (*map(named.get, self.keys), *(named[name].dtype for name in tensors))
        searches = self._searches.setdefault(comm, {})
        search = searches.get(key)
        if search is None or search.choice is None:
            self._refuse_capture(comm)
            if search is None:
                search = searches[key] = self._begin(comm, key, args, grid, kwargs)
            if len(search.configs) == 1:
                search.choice = search.configs[0]
            elif len(search.events) == self._trials * len(search.configs):
                search.choice = self._choose(comm, search)
        config = search.choice or search.configs[len(search.events) % len(search.configs)]
        self.best_config, self.is_tuned = config, search.choice is not None
        if config.pre_hook:
            config.pre_hook({**named, **config.all_kwargs()})
        if self.is_tuned or warmup:
            return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs, **config.all_kwargs())
        start, end = _event(comm), _event(comm)
        start.record()
        result = self.fn.run(*args, grid=grid, warmup=False, **kwargs, **config.all_kwargs())
        end.record()
        search.events.append((start, end))
        return result

    def _refuse_capture(self, comm: "Comm") -> None:
        if comm.device != "cpu" and _gpu().is_current_stream_capturing():
            raise InvalidArgument(
                f"{self.base_fn.__name__} is not yet tuned for these arguments, and a graph "
                "cannot tune it: before the capture, launch it until its is_tuned is true"
            )

    def _begin(
        self, comm: "Comm", key: Any, args: tuple[Any, ...], grid: Any, kwargs: dict[str, Any]
    ) -> _Search:
        """Compiles and loads every configuration, so that no kernel waits for a peer's compiler."""
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        try:
            configs = self.prune_configs(kwargs)
        finally:
            self.nargs = {}
        # Loading behind a kernel that waits on a port would stall the proxy.
        comm._core.context.synchronize()
        failures: list[str | None] = []
        for config in configs:
            try:
                kernel = self.fn.run(*args, grid=grid, warmup=True, **kwargs, **config.all_kwargs())
                if kernel is not None:
                    kernel._init_handles()
                failures.append(None)
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError) as error:
                failures.append(str(error))
        title = f"{self.base_fn.__name__} for the key {key} among [{'; '.join(map(str, configs))}]"
        by_config = list(zip(*_compare(comm, title, failures), strict=True))
        usable = [c for c, failed in zip(configs, by_config, strict=True) if not any(failed)]
        if not usable:
            raise InvalidArgument(
                f"no configuration of {self.base_fn.__name__} suits every rank. The first: "
                f"{next(filter(None, by_config[0]))}"
            )
        return _Search(title, usable)

    def _choose(self, comm: "Comm", search: _Search) -> Any:
        """A launch that waited for a late peer says little, so each rank gives its best trial."""
        times = []
        for start, end in search.events:
            end.synchronize()
            times.append(start.elapsed_time(end))
        count = len(search.configs)
        best = [min(times[index::count]) for index in range(count)]
        everyone = _compare(comm, f"{search.title}, after its trials", best)
        slowest = [max(by_rank) for by_rank in zip(*everyone, strict=True)]
        self.configs_timings = dict(zip(search.configs, slowest, strict=True))
        search.events.clear()
        return search.configs[slowest.index(min(slowest))]


def _gpu() -> Any:
    return driver.active.get_device_interface()


def _event(comm: "Comm") -> Any:
    return _HostEvent() if comm.device == "cpu" else _gpu().Event(enable_timing=True)


def _compare(comm: "Comm", title: str, results: list[Any]) -> list[list[Any]]:
    """Gives the results of every rank, which must all be at the same step of the same search."""
    everyone = comm.exchange({"tuning": title, "results": results})
    for rank, theirs in enumerate(everyone):
        other = theirs.get("tuning") if isinstance(theirs, dict) else None
        if other != title:
            error = Mismatch(
                f"rank {comm.rank} tunes {title}, but rank {rank} {other or 'nothing'}: launch a "
                "tuned kernel on all ranks, in the same order, and with the same key"
            )
            error.peer = rank
            raise error
    return [theirs["results"] for theirs in everyone]


def autotune(
    configs: list[Any], key: list[str], *, prune_configs_by: Any = None, trials: int = 3
) -> Callable[[Any], Tuner]:
    """Takes the place of triton.autotune. Each configuration serves `trials` of the launches."""
    return lambda kernel: Tuner(kernel, configs, key, prune_configs_by, trials)
