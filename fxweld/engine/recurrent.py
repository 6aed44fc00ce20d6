"""The part of a cache that recurrent layers keep: states of a fixed size, which change in place.

A program takes them as inputs, and writes to them as eager does. A state that the call creates
starts as zeros, and joins its layer once the call has run.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld.engine.program import (
    STATE_KINDS,
    Program,
    Source,
    StateEntry,
    States,
    UntraceableError,
)

if TYPE_CHECKING:
    from transformers.cache_utils import LinearAttentionLayer

# transformers 5.17 has no such count of a layer's tokens.
COUNT = "cumulative_length_linear"


def entry_of(state: Tensor) -> StateEntry:
    return StateEntry(tuple(map(int, state.shape[1:])), state.dtype, state.device)


def _held(layer: "LinearAttentionLayer", kind: str) -> Tensor | None:
    is_initialized = getattr(layer, f"is_{kind}_states_initialized")[0]
    return getattr(layer, f"{kind}_states")[0] if is_initialized else None


def _states(layer: "LinearAttentionLayer") -> States:
    if layer.number_of_states != 1 or layer.record_past:
        raise UntraceableError("a recurrent layer of its cache has several states, or a history")
    conv, recurrent = (
        None if (held := _held(layer, kind)) is None else entry_of(held) for kind in STATE_KINDS
    )
    if conv and conv.shape[-1:] != (layer.conv_kernel_size[0],):
        raise UntraceableError("a convolution's state is not as long as its kernel")
    return States(conv, recurrent, layer.has_previous_state[0])


class OpenStates:
    def __init__(self, layers: Sequence[object], batch: int) -> None:
        from transformers.cache_utils import LinearAttentionLayer

        self._layers = {i: e for i, e in enumerate(layers) if isinstance(e, LinearAttentionLayer)}
        self._batch = batch
        self.spec = tuple((index, _states(layer)) for index, layer in self._layers.items())
        self.counts = {i: int(vars(e)[COUNT]) for i, e in self._layers.items() if COUNT in vars(e)}
        self.tensors: dict[Source, Tensor] = {}
        self._program: Program | None = None

    def open(self, program: Program, past: int) -> None:
        if any(self.counts[index] != past for index in program.counted):
            raise UntraceableError("its cache's layers hold different numbers of tokens")
        self._program = program
        for index, states in program.states.items():
            for kind in STATE_KINDS:
                if (entry := getattr(states, kind)) is None:
                    continue
                if (held := _held(self._layers[index], kind)) is None:
                    shape = self._batch, *entry.shape
                    held = torch.zeros(shape, dtype=entry.dtype, device=entry.device)
                if len(held) != self._batch or held.requires_grad:
                    raise UntraceableError("its cache holds another batch, or needs gradients")
                self.tensors[Source(kind, index)] = held.contiguous()

    def close(self, past: int) -> None:
        """Brings the layers up to date, after a call that has run."""
        assert self._program
        for (kind, index, _), state in self.tensors.items():
            layer = self._layers[index]
            getattr(layer, f"{kind}_states")[0] = state
            getattr(layer, f"is_{kind}_states_initialized")[0] = True
            layer.has_previous_state[0] = self._program.states[index].has_previous
            if kind == "conv":
                layer.conv_kernel_size[0] = state.shape[-1]
                if layer.device is None:
                    layer.dtype, layer.device = state.dtype, state.device
        for index in self._program.counted:
            layer = self._layers[index]
            setattr(layer, COUNT, vars(layer)[COUNT].to(layer.device).fill_(past))
