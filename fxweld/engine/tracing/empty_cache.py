"""The cache that a layer is traced with in training. The real one is filled after the program."""

from typing import NoReturn

from torch import Tensor
from transformers import DynamicCache

from fxweld.engine.program import UntraceableError
from fxweld.engine.tracing.layer_index import LayerIndex


class TracedEmptyCache(DynamicCache):
    def __init__(self) -> None:
        # The index is None where it is the layer's own.
        self.updates: list[tuple[Tensor, Tensor, int | None]] = []

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        layer_idx: int,
        *args: object,
        **kwargs: object,
    ) -> tuple[Tensor, Tensor]:
        if self.updates:
            raise UntraceableError("it updates its cache twice")
        is_own = type(layer_idx) is LayerIndex
        self.updates.append((key_states, value_states, None if is_own else layer_idx))
        return key_states.contiguous(), value_states.contiguous()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UntraceableError(
            "it does more with its cache than to add to it; pass use_cache=False"
        )
