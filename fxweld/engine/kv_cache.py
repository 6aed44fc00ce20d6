"""Lets transformers' `DynamicCache` grow without a copy at each token.

    buffer   [ dropped | kept | spare ]        a layer's `keys` and `values` are views of `kept`
                       first  end     capacity

A program writes to the spare slots. It may do so only through the very view that was last handed
out, and only once. Any other tensor, such as a cropped or a reordered one, is first copied to a new
buffer. So no tensor that a user holds ever changes, as in eager.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxweld.engine.program import (
    KEYS_AND_VALUES,
    STATE_KINDS,
    CacheEntry,
    Program,
    Source,
    States,
    UntraceableError,
)
from fxweld.engine.recurrent import OpenStates
from fxweld.kernels.gpu.runtime import targets

if TYPE_CHECKING:
    from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig

# A GPU captures its step again whenever a buffer moves.
_LEAST_SPARE, _LEAST_SPARE_ON_A_GPU = 64, 256
# A program does the work of these methods, and never calls them.
_REPLACED = (
    *("update", "get_seq_length", "get_mask_sizes", "increase_count"),
    *(f"{verb}_{kind}_state" for verb in ("get", "update") for kind in STATE_KINDS),
)
# The window of a layer that keeps every token, and of one that stores no keys.
FULL, UNUSED = 0, -1
# The `_Home` of each view that was handed out.
_homes = WeakIdKeyDictionary()


class _Home(NamedTuple):
    buffer: Tensor
    first: int


class CacheSpec(NamedTuple):
    windows: tuple[int, ...]
    has_cross: bool = False
    cross: tuple[CacheEntry | None, ...] = ()  # what each cross-attention layer already holds
    states: tuple[tuple[int, States], ...] = ()  # the same of each recurrent layer, by its index


def is_cache(argument: object) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(argument, module.Cache)


def new_cache(config: "PreTrainedConfig", has_cross: bool) -> "Cache":
    from transformers import DynamicCache, EncoderDecoderCache

    own = DynamicCache(config=config)
    return EncoderDecoderCache(own, DynamicCache(config=config)) if has_cross else own


def add_layers(cache: "Cache", config: "PreTrainedConfig") -> None:
    """A cache that was made without a config adds its layers at their first update."""
    from transformers import DynamicLayer

    halves = (getattr(cache, f"{kind}_attention_cache", cache) for kind in ("self", "cross"))
    for half in halves:
        if half.layer_class_to_replicate is DynamicLayer:
            missing = getattr(config, "num_hidden_layers", 0) - len(half.layers)
            half.layers += (DynamicLayer() for _ in range(missing))


def _window(layer: "DynamicLayer") -> int:
    from transformers import cache_utils

    kind = type(layer)
    if kind in (cache_utils.DynamicLayer, cache_utils.LinearAttentionAndFullAttentionLayer):
        return FULL
    if kind in (cache_utils.LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None)):
        return UNUSED
    if kind is not cache_utils.DynamicSlidingWindowLayer:
        raise UntraceableError(f"its cache has a {kind.__name__}")
    if getattr(layer, "record_past", False) or layer.sliding_window < 2:
        raise UntraceableError("its sliding window must keep the tokens that it has passed")
    return layer.sliding_window


def is_empty_from(cache: "Cache", index: int) -> bool:
    """Whether an update of this layer, or of a later one, would return just what it is given."""
    _require_dynamic(cache)
    return all(_window(e) != UNUSED and not e.get_seq_length() for e in cache.layers[index:])


def _require_dynamic(cache: "Cache") -> None:
    from transformers import DynamicCache

    if type(cache) is not DynamicCache or cache.offloading:
        raise UntraceableError(f"its cache is a {type(cache).__name__}, or is offloaded")
    parts = cache, *cache.layers
    is_stock = all(vars(each).keys().isdisjoint(_REPLACED) for each in parts) and all(
        _is_transformers(getattr(kind, name))
        for kind in set(map(type, parts))
        for name in _REPLACED
        if hasattr(kind, name)
    )
    if not is_stock:
        raise UntraceableError("a method of its cache is patched")


def _is_transformers(method: object) -> bool:
    """A wrapper may copy a function's `__module__`, but not its globals."""
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("transformers.")


def _entry(layer: "DynamicLayer") -> CacheEntry | None:
    keys, values = layer.keys, layer.values
    if keys is None or keys.dim() != 4 or not keys.shape[2]:
        return None
    shapes = ((each.shape[1], each.shape[3]) for each in (keys, values))
    return CacheEntry(next(shapes), next(shapes), keys.dtype, keys.device)


def _assign(layer: "DynamicLayer", keys: Tensor, values: Tensor) -> None:
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values


@dataclass
class _Group:
    """The layers of one window. Their buffers have the same slots."""

    window: int
    first: int = 0
    kept: int = 0
    capacity: int = 0
    buffers: dict[Source, Tensor] = field(default_factory=dict)


class OpenCache:
    """A cache while programs write to it. Its own layers are stale until `close`."""

    def __init__(self, cache: "Cache", batch: int, device: torch.device) -> None:
        from transformers import EncoderDecoderCache

        self.cache, self.batch = cache, batch
        self._on_gpu = targets.target_of(device) is not None
        is_pair = type(cache) is EncoderDecoderCache
        self._own: DynamicCache = cache.self_attention_cache if is_pair else cache
        self._cross: DynamicCache | None = cache.cross_attention_cache if is_pair else None
        _require_dynamic(self._own)
        windows = tuple(map(_window, self._own.layers))
        self._states = OpenStates(self._own.layers, batch)
        self.spec = CacheSpec(windows, states=self._states.spec)
        if self._cross is not None:
            _require_dynamic(self._cross)
            layers = enumerate(self._cross.layers)
            held = tuple(_entry(each) if cache.is_updated.get(i) else None for i, each in layers)
            self.spec = self.spec._replace(has_cross=True, cross=held)
        used = (layer for layer in self._own.layers if _window(layer) != UNUSED)
        lengths = [*(layer.get_seq_length() for layer in used), *self._states.counts.values()]
        if self.spec.states and not lengths:
            raise UntraceableError("its cache does not count its tokens")
        self.past = max(lengths, default=0)
        self._groups = {w: _Group(w) for w in dict.fromkeys(self.spec.windows) if w != UNUSED}
        for group in self._groups.values():
            group.kept = min(self.past, group.window - 1) if group.window else self.past
        self._cross_tensors: dict[Source, Tensor] = {}
        self._has_advanced = False
        self.moves = 0  # how often a buffer has moved

    def next_sizes(self, tokens: int) -> dict[str, int]:
        """The symbols' values, if each group gets a new buffer for so many more tokens."""
        groups = self._groups.values()
        return _sizes(
            [_Group(g.window, 0, g.kept, self._capacity(g.kept + tokens)) for g in groups]
        )

    def open(self, program: Program, source: int | None) -> None:
        """Takes the layers' buffers, after checking that they hold what the program expects."""
        self._states.open(program, self.past)
        for (index, is_cross), entry in program.cache_entries.items():
            if is_cross:
                self._open_cross(index, entry, source or 0)
                continue
            layer, group = self._own.layers[index], self._groups[self.spec.windows[index]]
            if layer.get_seq_length() != self.past:
                raise UntraceableError("its cache's layers hold different numbers of tokens")
            for kind, (heads, width) in zip(KEYS_AND_VALUES, entry[:2], strict=True):
                shape = self.batch, heads, group.kept, width
                held = getattr(layer, kind) if self.past else _empty(shape, entry)
                _require_fit(held, shape, entry)
                group.buffers[Source(kind, index)] = held
        for group in self._groups.values():
            homes = {s: _homes.pop(view, None) for s, view in group.buffers.items()}
            places = {home and (home.buffer.shape[2], home.first) for home in homes.values()}
            # A buffer that was made in inference mode cannot be written outside it.
            mode = torch.is_inference_mode_enabled()
            if len(places) == 1 and all(
                h and h.buffer.is_inference() == mode for h in homes.values()
            ):
                group.capacity, group.first = places.pop()
                group.buffers = {source: home.buffer for source, home in homes.items()}

    def _open_cross(self, index: int, entry: CacheEntry, source: int) -> None:
        assert self._cross is not None
        layer = self._cross.layers[index]
        if not self.spec.cross[index] and _entry(layer):
            raise UntraceableError("its cross-attention cache is filled, and marked as stale")
        for kind, (heads, width) in zip(KEYS_AND_VALUES, entry[:2], strict=True):
            shape = self.batch, heads, source, width
            held = getattr(layer, kind) if self.spec.cross[index] else _empty(shape, entry)
            _require_fit(held, shape, entry)
            self._cross_tensors[Source(kind, index, True)] = held.contiguous()

    def reserve(self, tokens: int) -> None:
        """Makes room for so many more tokens."""
        full = [g for g in self._groups.values() if g.first + g.kept + tokens >= g.capacity]
        for group in full:
            capacity = self._capacity(group.kept + tokens)
            for source, old in group.buffers.items():
                # A captured step reads spare slots with no weight, which would not hide a NaN.
                new = (old.new_zeros if self._on_gpu else old.new_empty)(
                    *old.shape[:2], capacity, old.shape[3]
                )
                if group.kept:
                    kept = new.narrow(2, 0, group.kept)
                    kept.copy_(old.narrow(2, group.first, group.kept))
                    # The layer lets go of the old buffer now, so that only one is ever held twice.
                    if not self._has_advanced:
                        setattr(self._own.layers[source.place], source.kind, kept)
                group.buffers[source] = new
            group.first, group.capacity = 0, capacity
        if full and self._has_advanced:
            self._publish()
        self.moves += bool(full)

    def _capacity(self, slots: int) -> int:
        if self._on_gpu:
            # Triton loads whole vectors of a mask only if its rows are multiples of 16.
            return (slots + max(slots // 4, _LEAST_SPARE_ON_A_GPU)) // 16 * 16
        # These spare slots are never touched, so they take no memory until they are filled.
        return slots + max(slots // 4, _LEAST_SPARE)

    def sizes(self) -> dict[str, int]:
        return _sizes(list(self._groups.values()))

    def tensor(self, source: Source) -> Tensor:
        if source.kind in STATE_KINDS:
            return self._states.tensors[source]
        if source.is_cross:
            return self._cross_tensors[source]
        return self._groups[self.spec.windows[source.place]].buffers[source]

    def slots(self, window: int, tokens: int) -> Tensor:
        group = self._groups[window]
        end, like = group.first + group.kept, next(iter(group.buffers.values()))
        return torch.arange(end, end + tokens, device=like.device)

    def advance(self, tokens: int) -> None:
        """Counts the tokens that a program has written, or takes back reversible ones."""
        self.past, self._has_advanced = self.past + tokens, True
        for group in self._groups.values():
            end = group.first + group.kept + tokens
            group.kept = min(self.past, group.window - 1) if group.window else self.past
            group.first = end - group.kept

    @property
    def reversible_tokens(self) -> int:
        """How many more tokens can be written before a sliding window drops one."""
        return min((w - 1 - self.past for w in self._groups if w), default=sys.maxsize)

    def close(self) -> None:
        """Brings the cache's own layers up to date. After a failed call they are as they were."""
        if not self._has_advanced:
            return
        self._states.close(self.past)
        for view, home in self._publish():
            _homes[view] = home
        for source, keys in self._cross_tensors.items():
            if source.kind == "keys" and self._cross is not None:
                values = self._cross_tensors[source._replace(kind="values")]
                _assign(self._cross.layers[source.place], keys, values)
                self.cache.is_updated[source.place] = True

    def _publish(self) -> list[tuple[Tensor, _Home]]:
        homes = []
        for group in self._groups.values():
            views = {s: b.narrow(2, group.first, group.kept) for s, b in group.buffers.items()}
            homes += [(views[s], _Home(buffer, group.first)) for s, buffer in group.buffers.items()]
            for source in (each for each in views if each.kind == "keys"):
                layer = self._own.layers[source.place]
                _assign(layer, views[source], views[source._replace(kind="values")])
                if group.window:
                    layer.cumulative_length = self.past
        return homes


def _sizes(groups: Sequence[_Group]) -> dict[str, int]:
    sizes = {}
    for group in groups:
        sizes[f"capacity_{group.window}"] = group.capacity
        if group.window:
            sizes[f"first_{group.window}"] = group.first
            sizes[f"kept_{group.window}"] = group.kept
    return sizes


def _empty(shape: Sequence[int], entry: CacheEntry) -> Tensor:
    return torch.empty(shape, dtype=entry.dtype, device=entry.device)


def _require_fit(held: Tensor, shape: tuple[int, ...], entry: CacheEntry) -> None:
    if (held.shape, held.dtype, held.device) != (shape, entry.dtype, entry.device):
        raise UntraceableError("its cache holds tensors of another shape, dtype or device")
