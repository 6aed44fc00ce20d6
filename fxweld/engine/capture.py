"""Replays the body of a decode step as a GPU's graph. tracing/splitting.py makes the split.

The prologue runs at each token, and its results are copied to where the graph reads them. The graph
holds the addresses of the weights and of the cache's buffers. When one of them moves, as at each
new cache and when a cache grows, one token runs uncaptured and the next is captured again.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import Tensor

from fxweld import torch_private
from fxweld.engine import codegen
from fxweld.engine.program import Name, Sizes, Split, leaves, mapped
from fxweld.kernels.gpu.runtime import graphs


class CapturedStep:
    """It owns its buffers, so one thread uses it at a time. Its outputs may be those buffers."""

    def __init__(
        self, split: Split, constants: Mapping[Name, Tensor], given: Sequence[Name]
    ) -> None:
        crossing = [*split.copied, *split.caches]
        self._prologue = codegen.function_of(split.prologue, given, constants, crossing)
        self._body = codegen.function_of(split.body, crossing, constants, split.outputs)
        self._count = len(split.copied)
        read = dict.fromkeys(name for step in split.body for name in step.reads)
        self._weights = [constants[name] for name in read if name in constants]
        self._capturer: graphs.Capturer | None = None
        self._key: object = None
        self._copies: list[object] = []
        self._graph: tuple[Callable[[], object], list[object]] | None = None
        self._obstacle: str | None = None

    def run(self, given: Sequence[Tensor], sizes: Sizes) -> list[object]:
        values = self._prologue(given, sizes)
        if self._obstacle:
            return self._body(values, sizes)
        copied, caches = values[: self._count], cast(list[Tensor], values[self._count :])
        fresh = list(leaves(copied))
        key = (
            [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in fresh],
            [each.data_ptr() for each in (*self._weights, *caches)],
            [each.shape for each in caches],
        )
        if key != self._key:
            self._key, self._graph = None, None
            self._copies = mapped(lambda v: v.clone() if isinstance(v, Tensor) else v, copied)
            outputs = self._warm_up([*self._copies, *caches], sizes)
            self._key = key
            return outputs
        for copy, value in zip(leaves(self._copies), fresh, strict=True):
            if isinstance(copy, Tensor):
                copy.copy_(cast(Tensor, value))
        if self._graph is None:
            assert self._capturer
            work = functools.partial(self._body, [*self._copies, *caches], sizes)
            self._graph = self._capturer.capture(work)
        replay, outputs = self._graph
        replay()
        return outputs

    def _warm_up(self, values: list[object], sizes: Sizes) -> list[object]:
        work = functools.partial(self._body, values, sizes)
        if self._capturer:
            return self._capturer.warm_up(work)
        tensors = [each for each in (*leaves(values), *self._weights) if isinstance(each, Tensor)]
        devices = {each.device for each in tensors}
        if len(devices) > 1:
            self._decline("its tensors lie on several devices")
            return work()
        self._capturer = graphs.Capturer(*devices)
        with torch_private.OpLog() as log:
            outputs, has_waited = self._capturer.warm_up_and_watch(work)
        # `lift_fresh` brings in a tensor that was made from Python's numbers.
        on_host = [op for op, used in log.calls if used - devices or "lift_fresh" in op.name()]
        if on_host or has_waited:
            self._decline(
                f"`{on_host[0].name()}` needs the host"
                if on_host
                else "the host waits for one of its ops"
            )
        return outputs

    def _decline(self, reason: str) -> None:
        self._obstacle = reason
        message = f"fxweld.compile does not capture this model's decode step, because {reason}."
        warnings.warn(message, stacklevel=2)
