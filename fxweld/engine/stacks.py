"""Finds a model's layers: the members of its outermost lists of modules."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn


class Layer(NamedTuple):
    module: nn.Module
    path: str
    place: int
    indices: list[tuple[str, str]]  # the submodules' paths and attributes that hold its place


def layers_in(model: nn.Module, path: str = "", fewest: int = 2) -> Iterator[Layer]:
    for name, child in model.named_children():
        if not isinstance(child, nn.ModuleList) or len(child) < fewest:
            yield from layers_in(child, f"{path}{name}.", fewest)
            continue
        for index, (layer, own) in enumerate(zip(child, _index_attributes(child), strict=True)):
            if sum(each is layer for each in child) == 1:
                yield Layer(layer, f"{path}{name}.{index}", index, own)


def labels(layer: nn.Module) -> dict[int, tuple[str, ...]]:
    """By module, where PEFT keeps a wrapper's own path, among its constructor's spare keywords."""
    return {
        id(module): ("kwargs",)
        for module in layer.modules()
        if type(module).__module__.startswith("peft.")
        and "target_name" in vars(module).get("kwargs", ())
    }


def _index_attributes(layers: nn.ModuleList) -> list[list[tuple[str, str]]]:
    """For each layer, the attributes that hold its place, in all layers of the same submodules."""
    paths = [[path for path, _ in layer.named_modules()] for layer in layers]
    found = [
        {
            (path, name)
            for path, module in layer.named_modules()
            for name, attribute in vars(module).items()
            if type(attribute) is int and attribute == index
        }
        for index, layer in enumerate(layers)
    ]
    alike = ([f for f, other in zip(found, paths, strict=True) if other == own] for own in paths)
    return [sorted(set.intersection(*each)) if len(each) > 1 else [] for each in alike]
