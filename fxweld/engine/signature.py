"""Splits a call's arguments into a signature, which a program is traced for, and what varies."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.checks import DEVICE_TYPES
from fxweld.engine import kv_cache
from fxweld.engine.program import Sizes, UntraceableError

# The symbol that each axis of an argument may stand for. These are transformers' own names.
_TOKENS, _SOURCE = ("batch", "tokens"), ("batch", "source")
_AXES: dict[str, dict[int, tuple[str | None, ...]]] = {
    "input_ids": {2: _TOKENS},
    "inputs_embeds": {3: _TOKENS},
    "labels": {2: _TOKENS},
    "token_type_ids": {2: _TOKENS},
    "mm_token_type_ids": {2: _TOKENS},
    "cache_position": {1: ("tokens",)},
    "position_ids": {2: _TOKENS, 3: (None, *_TOKENS)},
    "attention_mask": {2: ("batch", "total"), 4: ("batch", None, "tokens", "total")},
}
_ENCODER_AXES: dict[str, dict[int, tuple[str | None, ...]]] = {
    "input_ids": {2: _SOURCE},
    "inputs_embeds": {3: _SOURCE},
    "attention_mask": {2: _SOURCE},
    "last_hidden_state": {3: _SOURCE},
    "input_features": {3: ("batch",)},
    "labels": {2: _TOKENS},
}
CONSTANTS = type(None), bool, int, float, str
# A larger mask would take much memory, and a prompt that long repays a trace of its own.
_MOST_MASK_ENTRIES = 1 << 24


class TensorSpec(NamedTuple):
    place: int
    dtype: torch.dtype
    device: torch.device
    axes: tuple[int | str, ...]  # a size, or its symbol
    requires_grad: bool = False


class Constant(NamedTuple):
    kind: type  # so that equal values, such as 1 and True, share no program
    value: object


class Fields(NamedTuple):
    """The spec of a dict or of a `ModelOutput`."""

    kind: type
    fields: tuple[tuple[str, object], ...]


class Items(NamedTuple):
    """The spec of a tuple."""

    items: tuple[object, ...]


class Number(NamedTuple):
    """The spec of an int that is among a call's sizes. Only code that reads it is tied to it."""

    name: str


class EmptyCache(NamedTuple):
    """The spec of a cache in which a layer has stored nothing yet."""


class Signature(NamedTuple):
    arguments: tuple[tuple[str, object], ...]  # with a spec for each tensor and for the cache
    is_step: bool  # each sequence has one new token
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # the device types that it is on for
    gradients: tuple[bool, ...] | None = None  # for each of the model's tensors; None without any
    is_checkpointed: bool = False

    @property
    def places(self) -> dict[str, int]:
        """Where each argument that is a tensor stands among a call's tensors."""
        return {name: spec.place for name, spec in self.arguments if isinstance(spec, TensorSpec)}


@dataclass
class Call:
    signature: Signature
    tensors: list[Tensor]
    sizes: dict[str, int]
    cache: kv_cache.OpenCache | None


class Form(NamedTuple):
    """What a forward's parameters and its place in the model say of its arguments."""

    has_decoder: bool  # the decoder's arguments have a prefix, as in an encoder-decoder
    masks: frozenset[str]  # the masks over tokens that it takes
    is_encoder: bool


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    on = filter(torch.is_autocast_enabled, DEVICE_TYPES)
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in on)


def named(
    parameters: Mapping[str, inspect.Parameter],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> dict[str, object]:
    names = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    found = dict(zip(names, args, strict=False))
    if len(args) > len(names) or found.keys() & kwargs.keys():
        raise UntraceableError("its arguments do not fit its forward")
    # An argument that is given its default is as good as absent.
    given = found | dict(kwargs)
    return {k: v for k, v in given.items() if k not in parameters or v is not parameters[k].default}


def _masks_of_ones(
    arguments: Mapping[str, object], form: Form, sizes: Sizes, device: torch.device, has_cache: bool
) -> dict[str, Tensor]:
    """With these for the masks that are absent, padded and unpadded calls share a program."""
    lengths = {}
    # Without a cache or a mask, transformers looks for sequences that are packed into one row.
    if has_cache or form.is_encoder:
        lengths[f"{'decoder_' * form.has_decoder}attention_mask"] = sizes["total"]
    if form.has_decoder and isinstance(encoded := arguments.get("encoder_outputs"), dict):
        lengths["attention_mask"] = encoded["last_hidden_state"].shape[1]
    return {
        name: torch.ones(sizes["batch"], length, dtype=torch.long, device=device)
        for name, length in lengths.items()
        if name in form.masks and name not in arguments
        if sizes["batch"] * sizes["tokens"] * length <= _MOST_MASK_ENTRIES
    }


def read(arguments: Mapping[str, object], form: Form) -> Call:
    has_decoder = form.has_decoder
    prefix = "decoder_" if has_decoder else ""
    firsts = [arguments.get(prefix + name) for name in ("input_ids", "inputs_embeds")]
    first = next((each for each in firsts if isinstance(each, Tensor)), arguments.get("labels"))
    if first is None and isinstance(features := arguments.get("input_features"), Tensor):
        first = features
    if not isinstance(first, Tensor) or first.dim() < 2 or not first.numel():
        raise UntraceableError("it has no batch of token ids or embeddings")
    batch, tokens = first.shape[:2]
    caches = [each for each in arguments.values() if kv_cache.is_cache(each)]
    cache = kv_cache.OpenCache(caches[0], batch, first.device) if caches else None
    past = cache.past if cache else 0
    sizes = {"batch": batch, "tokens": tokens, "past": past, "total": past + tokens}

    arguments = {**_masks_of_ones(arguments, form, sizes, first.device, bool(cache)), **arguments}
    tensors: list[Tensor] = []

    def spec(name: str, argument: object) -> object:
        if isinstance(argument, CONSTANTS):
            return Constant(type(argument), argument)
        if cache and argument is cache.cache:
            return cache.spec
        if isinstance(argument, dict) and hasattr(argument, "to_tuple"):
            return Fields(type(argument), tuple((k, spec(k, v)) for k, v in argument.items()))
        if type(argument) is dict and all(isinstance(key, str) for key in argument):
            return Fields(dict, tuple((k, spec(name, v)) for k, v in argument.items()))
        if not isinstance(argument, Tensor):
            raise UntraceableError(f"its argument `{name}` is a {type(argument).__name__}")
        if type(argument) is not Tensor or argument.layout != torch.strided:
            raise UntraceableError(f"its argument `{name}` is a {type(argument).__name__}")
        is_encoders = has_decoder and not name.startswith(prefix)
        table = _ENCODER_AXES if is_encoders or name == "input_features" else _AXES
        symbols = {0: (), **table.get(name.removeprefix(prefix), {})}.get(argument.dim())
        if symbols is None:
            raise UntraceableError(
                f"its argument `{name}` is a tensor whose axes have no known meaning"
            )
        axes: list[int | str] = list(argument.shape)
        for axis, symbol in enumerate(symbols):
            if symbol and sizes.setdefault(symbol, argument.shape[axis]) == argument.shape[axis]:
                axes[axis] = symbol
        tensors.append(argument.contiguous())
        return TensorSpec(len(tensors) - 1, argument.dtype, argument.device, tuple(axes))

    specs = tuple((name, spec(name, arguments[name])) for name in sorted(arguments))
    is_step = tokens == 1 and cache is not None
    return Call(Signature(specs, is_step, autocast_state()), tensors, sizes, cache)
