"""`prepack` and `refresh` give layers a copy of their weight in the kernels' own layout."""

import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from fxweld import torch_private
from fxweld.checks import DEVICE_TYPES, DTYPES
from fxweld.weights import packed_copies
from fxweld.weights.reading import ReadsAsTensor


class PrepackedLinear(nn.Linear):
    """An `nn.Linear` whose compiled small-M calls read a packed copy of its weight.

    Dynamo guards on a module's type, so prepacking takes effect in a model that is compiled
    already, and a prepacked model never shares a graph with a plain one.
    """

    def _load_from_state_dict(self, *args: Any) -> None:
        with packed_copies.changing(self):
            super()._load_from_state_dict(*args)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        with packed_copies.changing(self):
            return super()._apply(fn, recurse)


@dataclass(frozen=True)
class Prepacked:
    layers: tuple[str, ...]
    added_bytes: int

    def __str__(self) -> str:
        names = ", ".join(self.layers) if len(self.layers) <= 3 else f"{len(self.layers)} layers"
        return f"prepacked {names or 'the layer'}: {self.added_bytes / 2**20:,.1f} MiB added"


def prepack(model: nn.Module, *, layers: Iterable[str] = ()) -> Prepacked:
    """Gives the vocabulary head a packed copy of its weight, and reports the memory it adds.

    `layers` adds the `nn.Linear` layers whose names match these patterns, such as "*.o_proj".
    """
    model = unwrapped(model)
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module.weight, ReadsAsTensor)
    }
    chosen = dict(_head(model, linears))
    for pattern in (layers,) if isinstance(layers, str) else layers:
        names = fnmatch.filter(linears, pattern)
        if not names:
            raise ValueError(f"No nn.Linear of the model matches {pattern!r} in layers.")
        chosen |= {name: linears[name] for name in names}
    if not chosen:
        raise ValueError("The model has no nn.Linear head to prepack; name others in layers.")
    for name, layer in chosen.items():
        if obstacle := _obstacle(layer):
            raise ValueError(f"Cannot prepack {name or 'the layer'}: {obstacle}.")

    added = {
        id(layer.weight): packed_copies.repack(layer.weight).nbytes for layer in chosen.values()
    }
    for layer in chosen.values():
        layer.__class__ = PrepackedLinear
        # torch 2.11 skips the guard on a module's type while its attributes stay as they were.
        vars(layer)["_is_prepacked"] = True
    return Prepacked(tuple(chosen), sum(added.values()))


def refresh(model: nn.Module) -> None:
    """Repacks every packed copy in place, so that captured graphs see the new weights.

    Call it before replaying your own graph, and after a write that leaves no trace on the
    parameter, such as one through `.data` or by a fused optimizer.
    """
    for layer in unwrapped(model).modules():
        if isinstance(layer, PrepackedLinear) and not _obstacle(layer):
            packed_copies.repack(layer.weight)


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return torch_private.original_module(model)


def _head(model: nn.Module, linears: dict[str, nn.Linear]) -> list[tuple[str, nn.Linear]]:
    """Returns the model's output embeddings if it names them, or else its last widest layer."""
    if get_head := getattr(model, "get_output_embeddings", None):
        return [item for item in linears.items() if item[1] is get_head()]
    return sorted(linears.items(), key=lambda item: item[1].out_features)[-1:]


def _obstacle(layer: nn.Linear) -> str | None:
    if type(layer) not in (nn.Linear, PrepackedLinear):
        return f"it is a {type(layer).__name__}, not a plain nn.Linear"
    return obstacle_of(layer.weight)


def obstacle_of(weight: torch.Tensor) -> str | None:
    """Says why this weight can be neither prepacked nor quantized, or returns None."""
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not a plain, dense parameter"
    if weight.dtype not in DTYPES:
        return f"there are no kernels for {weight.dtype}"
    if weight.device.type not in DEVICE_TYPES:
        return f"its weight is on the device {weight.device}"
    return None
