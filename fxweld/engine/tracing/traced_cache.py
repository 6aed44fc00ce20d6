"""The cache that a forward is traced with. It acts as a `DynamicCache` whose length is symbolic.

    keys.index_copy_(2, slots, new_keys)
    return keys.narrow(2, first, kept + tokens)

The buffers and the slots are inputs of the graph. kv_cache.py provides them at run time.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import SupportsIndex

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, cache_utils

from fxweld.engine import recurrent
from fxweld.engine.kv_cache import UNUSED, CacheSpec
from fxweld.engine.program import CacheEntry, Kind, Source, States, UntraceableError
from fxweld.engine.tracing.layer_index import LayerIndex
from fxweld.engine.tracing.layers import Layers, Visit
from fxweld.engine.tracing.traced_states import StateLayer


def _own_index(index: SupportsIndex, layers: Layers) -> int:
    """The index as an int. A layer that uses any but its own is unlike the others."""
    if type(index) is LayerIndex and index.index == layers.visit.index:
        return index.index
    layers.note_unique()
    return operator.index(index)


class _Layer(DynamicLayer):
    def __init__(
        self, layers: Layers, index: int, window: int, is_cross: bool, held: CacheEntry | None
    ) -> None:
        self._layers, self._index, self._window, self._is_cross = layers, index, window, is_cross
        self._symbols = layers.recorder.symbols
        self.entry, self.was_asked = held, False
        self.is_sliding = window > 0
        if window:
            self.sliding_window = window

    def _kept(self) -> tuple[int, int]:
        """The first slot that is kept, and their number, before this call's update."""
        if self._window:
            return self._symbols[f"first_{self._window}"], self._symbols[f"kept_{self._window}"]
        return 0, 0 if self._is_cross else self._symbols["past"]

    @property
    def _added(self) -> int:
        return self._symbols["source" if self._is_cross else "tokens"]

    def _buffer(self, kind: Kind) -> Tensor:
        assert self.entry
        heads, width = getattr(self.entry, kind)
        slots = self._added if self._is_cross else self._symbols[f"capacity_{self._window}"]
        source = Source(kind, self._index, self._is_cross)
        shape = self._symbols["batch"], heads, slots, width
        return self._layers.recorder.empty(source, shape, self.entry)

    def _visible(self, kind: Kind) -> Tensor:
        first, kept = self._kept()
        buffer = self._buffer(kind)
        return buffer if self._is_cross else buffer.narrow(2, first, kept + self._added)

    def _held(self, kind: Kind) -> Tensor:
        if self.entry is None or self._window:
            raise UntraceableError("it reads a cache's tensors, and not through `update`")
        return self._visible(kind)

    keys = property(lambda self: self._held("keys"))
    values = property(lambda self: self._held("values"))

    @property
    def is_initialized(self) -> bool:
        return self.entry is not None or bool(self.get_seq_length() > 0)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        states, batch = (key_states, value_states), self._symbols["batch"]
        if self.entry is not None:
            raise UntraceableError("it updates one layer of its cache twice in a call")
        is_plain = key_states.dtype == value_states.dtype and all(
            each.dim() == 4 and each.shape[0] == batch and each.shape[2] == self._added
            for each in states
        )
        if not is_plain:
            raise UntraceableError("it does not cache one key and one value for each token")
        keys, values = ((int(each.shape[1]), int(each.shape[3])) for each in states)
        self.entry = CacheEntry(keys, values, key_states.dtype, key_states.device)
        self._layers.visit.updates.append((self._is_cross, self.entry))
        if self._is_cross:
            return self._buffer("keys").copy_(key_states), self._buffer("values").copy_(
                value_states
            )
        like = self.entry._replace(dtype=torch.long)
        slots = self._layers.recorder.empty(Source("slots", self._window), (self._added,), like)
        self._buffer("keys").index_copy_(2, slots, key_states)
        self._buffer("values").index_copy_(2, slots, value_states)
        return self._visible("keys"), self._visible("values")

    def get_seq_length(self) -> int:
        self.was_asked = True
        past = 0 if self._is_cross else self._symbols["past"]
        return past if self.entry is None else past + self._added

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self._window and self.entry is not None:
            raise UntraceableError("it sizes a sliding window's mask after the cache's update")
        length = self.get_seq_length()
        kept = self._kept()[1] if self._window else length
        return kept + query_length, length - kept

    def get_max_length(self) -> int:
        return self._window or -1


class _HybridLayer(_Layer, StateLayer):
    def __init__(self, layers: Layers, index: int, window: int, held: States) -> None:
        _Layer.__init__(self, layers, index, window, False, None)
        StateLayer.__init__(self, layers, index, held)

    lazy_initialization = StateLayer.lazy_initialization


def _layer(tracer: Layers, index: int, window: int, held: States | None) -> _Layer | StateLayer:
    if held is None:
        return (
            _Layer(tracer, index, window, False, None)
            if window != UNUSED
            else cache_utils.DummyLayer()
        )
    if window == UNUSED:
        return StateLayer(tracer, index, held)
    return _HybridLayer(tracer, index, window, held)


class _LayerList(list[_Layer]):
    tracer: Layers

    def __getitem__(self, index: SupportsIndex) -> _Layer:  # type: ignore[override]
        return super().__getitem__(_own_index(index, self.tracer))

    def __iter__(self) -> Iterator[_Layer]:
        self.tracer.note_unique()
        return super().__iter__()


class _Flags(dict[int, bool]):
    """`EncoderDecoderCache.is_updated`"""

    tracer: Layers

    def get(self, index: int, default: object = None) -> object:  # type: ignore[override]
        return super().get(_own_index(index, self.tracer), default)

    def __getitem__(self, index: int) -> bool:
        return super().__getitem__(_own_index(index, self.tracer))

    def __setitem__(self, index: int, flag: bool) -> None:
        self.tracer.visit.marks_cross = True
        super().__setitem__(_own_index(index, self.tracer), flag)


class _Cache(DynamicCache):
    def __init__(
        self, tracer: Layers, layers: Sequence[_Layer | StateLayer], is_step: bool
    ) -> None:
        Cache.__init__(self, layers=_LayerList(layers))
        self.layers.tracer, self._is_step = tracer, is_step

    @property
    def is_compileable(self) -> bool:
        """transformers then makes a step's mask without asking whether a window is full."""
        return self._is_step

    # The inherited methods compare the index with the number of layers, which would read it.
    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = self.layers[layer_idx]
        if not isinstance(layer, _Layer) and not hasattr(layer, recurrent.COUNT):
            return super().get_seq_length(layer_idx)
        return layer.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if not isinstance(layer := self.layers[layer_idx], _Layer):
            return super().get_mask_sizes(query_length, layer_idx)
        return layer.get_mask_sizes(query_length)

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        if type(layer_idx) is LayerIndex and isinstance(self.layers[layer_idx], StateLayer):
            return self.layers[layer_idx].has_previous_state[state_idx or 0]
        return super().has_previous_state(layer_idx, state_idx)


class TracedCache:
    def __init__(self, tracer: Layers, spec: CacheSpec, is_step: bool) -> None:
        self._spec = spec
        states = dict(spec.states)
        self._own = [_layer(tracer, i, w, states.get(i)) for i, w in enumerate(spec.windows)]
        self._recurrent = {i: e for i, e in enumerate(self._own) if isinstance(e, StateLayer)}
        self._cross = [_Layer(tracer, i, 0, True, held) for i, held in enumerate(spec.cross)]
        self._flags = _Flags({i: held is not None for i, held in enumerate(spec.cross)})
        self._flags.tracer = tracer
        self.cache = _Cache(tracer, self._own, is_step)
        if spec.has_cross:
            pair = object.__new__(EncoderDecoderCache)
            pair.self_attention_cache, pair.is_updated = self.cache, self._flags
            pair.cross_attention_cache, self.cache = _Cache(tracer, self._cross, is_step), pair
        self._attributes = dict(vars(self.cache))
        tracer.cache, tracer.cache_key, tracer.repeat = self.cache, self._key, self._repeat

    def _key(self, index: int) -> object:
        held = (getattr(each, "entry", None) for each in self._both(index))
        states = (own := self._recurrent.get(index)) and (own.states, own.is_counted)
        return self._spec.windows[index : index + 1], *held, dict.get(self._flags, index), states

    def _both(self, index: int) -> list[_Layer | StateLayer]:
        return [*self._own[index : index + 1], *self._cross[index : index + 1]]

    def _repeat(self, index: int, visit: Visit) -> None:
        for is_cross, entry in visit.updates:
            (self._cross if is_cross else self._own)[index].entry = entry
        if visit.states:
            self._recurrent[index].become(*visit.states)
        if visit.marks_cross:
            dict.__setitem__(self._flags, index, True)

    def entries(self) -> dict[tuple[int, bool], CacheEntry]:
        """What each layer holds after the forward."""
        own = [(i, layer) for i, layer in enumerate(self._own) if isinstance(layer, _Layer)]
        if vars(self.cache).keys() != self._attributes.keys():
            raise UntraceableError("it keeps state of its own on the cache")
        if any(layer.was_asked and not layer.entry for _, layer in own):
            raise UntraceableError("it asks for the length of a cache that it does not update")
        if any(
            bool(layer.entry) != dict.get(self._flags, i) for i, layer in enumerate(self._cross)
        ):
            raise UntraceableError("it does not mark its cross-attention cache as filled")
        entries = {(i, False): layer.entry for i, layer in own if layer.entry}
        return entries | {(i, True): each.entry for i, each in enumerate(self._cross) if each.entry}

    def states(self) -> tuple[dict[int, States], frozenset[int]]:
        """What each recurrent layer holds after the forward, and which have counted its tokens."""
        layers = self._recurrent.items()
        for _, layer in layers:
            layer.require_plain_use()
            if layer.was_asked and not layer.is_counted and not isinstance(layer, _Layer):
                raise UntraceableError("it asks for the length of a cache that it does not update")
        counted = frozenset(index for index, layer in layers if layer.is_counted)
        return {index: layer.states for index, layer in layers}, counted
