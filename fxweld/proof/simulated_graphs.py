"""Graph capture without a GPU.

As in a real graph, only raw launches are kept: their scalars and addresses are frozen, no Python
runs between them, and they keep no tensor alive. Memory that was freed during the capture is the
graph's, and is poisoned before each replay. Memory that was freed since belongs to a sentinel.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fxweld.proof import simulation, torch_private, triton_private
from fxweld.proof.accuracy import expect
from fxweld.proof.replay import Forward
from fxweld.proof.torch_private import POISON, poison
from fxweld.torch_private import OpOverload, written_arguments

_NEEDS_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class _Address:
    storage: torch.UntypedStorage
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def tensor(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype)
        return empty.set_(self.storage, self.offset, self.shape, self.strides)


class SimulatedGraph(torch_private.TransparentMode):
    def __init__(self, forward: Forward, x: Tensor) -> None:
        super().__init__()
        self.launches: list[Callable[[], None]] = []
        self.storages: dict[int, torch.UntypedStorage] = {}
        self._before: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        interpreting = simulation.is_active()
        with (
            self,
            triton_private.intercepting_launches(self._launch_triton)
            if interpreting
            else contextlib.nullcontext(),
        ):
            self.output = forward(x)
        self.pool = {key for key, each in self.storages.items() if torch_private.is_freed(each)}

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        written = written_arguments(op, args)
        for storage in (t.untyped_storage() for each in written for t in _tensors(each)):
            if id(storage) not in self._before:
                self._before[id(storage)] = storage, storage.clone()
        is_cpp_kernel = not simulation.is_active() and torch_private.has_cpu_kernel(op)
        if op.namespace == "fxweld" and not is_cpp_kernel:
            with self:
                return torch_private.call_python_kernel(op, args, kwargs)
        expect(not _needs_host(op, args), f"{op} waits for the device during capture")
        result = op(*args, **kwargs)
        # In inference mode, `to` and `reshape` arrive whole, and may copy.
        sources = [each.untyped_storage() for each in _tensors(args[:1])]
        is_view = op.is_view and all(t.untyped_storage() in sources for t in _tensors(result))
        if not is_view and "empty" not in op.name():
            self._record(op, args, kwargs, result)
        return result

    def _launch_triton(self, run: Callable[..., None], *args: object, **kwargs: object) -> None:
        with torch_private.outside_modes():
            run(*args, **kwargs)
            self._record(run, args, kwargs, None)

    def _record(self, run: Callable[..., object], args: Any, kwargs: Any, result: Any) -> None:
        frozen = map_aggregate((args, kwargs, result), self._address)

        def launch() -> None:
            args, kwargs, into = map_aggregate(frozen, _dereferenced)
            results = run(*args, **kwargs)
            for destination, source in zip(_tensors(into), _tensors(results), strict=True):
                if destination.data_ptr() != source.data_ptr():
                    destination.copy_(source)

        self.launches.append(launch)

    def _address(self, arg: object) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        storage = self.storages.setdefault(id(arg.untyped_storage()), arg.untyped_storage())
        return _Address(storage, arg.dtype, int(arg.storage_offset()), arg.shape, arg.stride())

    def undo_writes(self) -> None:
        """A real capture runs nothing. That shows where a step updates a state."""
        for storage, content in self._before.values():
            storage.copy_(content)

    def poison_pool(self) -> None:
        for key in self.pool:
            poison(self.storages[key])

    def lost(self) -> list[torch.UntypedStorage]:
        outside = (each for key, each in self.storages.items() if key not in self.pool)
        return [each for each in outside if torch_private.is_freed(each)]

    def replay(self) -> Tensor:
        self.poison_pool()
        for launch in self.launches:
            launch()
        return self.output


def _needs_host(op: OpOverload, args: Sequence) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.itemsize == 1 for index in args[1])
    return bool(_NEEDS_HOST & set(op.tags))


def _dereferenced(arg: object) -> Any:
    return arg.tensor() if isinstance(arg, _Address) else arg


def _tensors(result: object) -> list[Tensor]:
    results = result if isinstance(result, list | tuple) else [result]
    return [each for each in results if isinstance(each, Tensor)]


class SimulatedGraphs:
    def __init__(self) -> None:
        self.graphs: list[SimulatedGraph] = []

    def capture(self, forward: Forward, x: Tensor, *, own_pool: bool = False) -> SimulatedGraph:
        """Poisoning the whole pool is the worst that sharing it could do, so `own_pool` is moot."""
        forward(x)
        self.graphs.append(SimulatedGraph(forward, x))
        return self.graphs[-1]

    def churn(self, rng: random.Random) -> Callable[[], bool]:
        lost = [storage for graph in self.graphs for storage in graph.lost()]
        sentinels = list(map(poison, lost))
        return lambda: all(sentinel.eq(POISON).all() for sentinel in sentinels)

    def replay_on_two_streams(
        self, first: SimulatedGraph, second: SimulatedGraph
    ) -> tuple[Tensor, Tensor]:
        first.poison_pool()
        second.poison_pool()
        for launches in itertools.zip_longest(first.launches, second.launches):
            for launch in filter(None, launches):
                launch()
        return first.output, second.output


class SimulatedCapturer:
    """Stands in for `graphs.Capturer`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def warm_up(self, work: Callable[[], object]) -> object:
        return work()

    def warm_up_and_watch(self, work: Callable[[], object]) -> tuple[object, bool]:
        """A simulated graph refuses a wait when it is captured."""
        return work(), False

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], object], object]:
        graph = SimulatedGraph(lambda _: work(), torch.empty(0))
        graph.undo_writes()
        return graph.replay, graph.output
