"""Real inputs for a region, at the sizes and fills at which it is timed."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxweld.graph import effects
from fxweld.graph.calls import is_tensor, value
from fxweld.lowerings import LOWERINGS
from fxweld.measuring import torch_private

# Both heights of a GEMV's tile, and a prompt.
ROWS = 1, 16, 32, 512
_KEYS, _FILLS = (128, 1024, 4096), (1 / 8, 1 / 2, 1.0)


class Spec(NamedTuple):
    """An input. Its sizes are Python expressions of the symbols."""

    shape: tuple[str, ...]
    strides: tuple[str, ...]
    dtype: torch.dtype | None  # None for a size
    device: torch.device | None
    role: str  # the name under which our op takes it
    is_written: bool


class Probe(NamedTuple):
    label: str
    symbols: Mapping[str, int]
    fill: float = 1.0  # the share of the keys that a mask shows


class Examples:
    def __init__(self, stock: GraphModule, ours: GraphModule) -> None:
        inputs = stock.graph.find_nodes(op="placeholder")
        found: dict[object, int] = {}
        for example in map(value, inputs):
            sizes = (
                (*example.shape, *example.stride()) if isinstance(example, Tensor) else [example]
            )
            for size in sizes:
                found |= torch_private.symbols_in(size)
        self._names = {symbol: f"s{place}" for place, symbol in enumerate(found)}
        self.hints = {self._names[symbol]: hint for symbol, hint in found.items()}
        self._operands: dict[str, Node] = {}
        for node in ours.graph.nodes:
            names = LOWERINGS[node.target].names if node.target in LOWERINGS else ()
            self._operands = {
                n: a for n, a in zip(names, node.args, strict=False) if is_tensor(a)
            } | self._operands
        roles = {_source(node).name: role for role, node in self._operands.items()}
        self.specs = [self._spec(node, roles.get(node.name, "")) for node in inputs]

    def _spec(self, node: Node, role: str) -> Spec:
        def texts(sizes: tuple[int, ...]) -> tuple[str, ...]:
            return tuple(torch_private.printed(size, self._names) for size in sizes)

        if not is_tensor(node):
            return Spec(texts((value(node),)), (), None, None, role, False)
        t, is_written = value(node), effects.is_written_after(node, node)
        return Spec(texts(t.shape), texts(t.stride()), t.dtype, t.device, role, is_written)

    def _symbols(self, role: str, axes: slice) -> list[str]:
        sizes = value(self._operands[role]).shape[axes] if role in self._operands else ()
        return [self._names[s] for size in sizes for s in torch_private.symbols_in(size)]

    def probes(self) -> list[Probe]:
        if rows := self._symbols("x", slice(-1)):
            ones = self.hints | dict.fromkeys(rows, 1)
            return [Probe(f"{count} rows", ones | {rows[-1]: count}) for count in ROWS]
        own = Probe("", self.hints)
        keys = set(self._symbols("key", slice(2, 3))) - set(self._symbols("query", slice(None)))
        if keys:
            return [own, *(Probe(f"{n} keys", self.hints | dict.fromkeys(keys, n)) for n in _KEYS)]
        if "mask" in self._operands:
            return [Probe(f"{fill:.0%} full", self.hints, fill) for fill in _FILLS]
        return [own]

    def shape_of(self, node: Node, probe: Probe) -> list[int]:
        texts = (torch_private.printed(size, self._names) for size in value(node).shape)
        return [_size(text, probe.symbols) for text in texts]

    def empty(self, symbols: Mapping[str, int]) -> list[object]:
        """The inputs, with no values. The symbols may themselves be symbolic."""
        inputs: list[object] = []
        for spec in self.specs:
            shape, strides = ([_size(text, symbols) for text in each] for each in spec[:2])
            if spec.dtype is None:
                inputs.append(shape[0])
            else:
                inputs.append(
                    torch.empty_strided(shape, strides, dtype=spec.dtype, device=spec.device)
                )
        return inputs

    def at(self, probe: Probe) -> list[object]:
        inputs = self.empty(probe.symbols)
        # Offsets end at x's rows, and positions stay below the cache's slots.
        role, axis = ("keys", 2) if "keys" in self._operands else ("x", 0)
        bound = self.shape_of(self._operands[role], probe)[axis] if role in self._operands else 1
        for seed, (spec, tensor) in enumerate(zip(self.specs, inputs, strict=True)):
            if isinstance(tensor, Tensor) and tensor.numel():
                # An axis that is broadcast holds one value.
                own = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
                generator = torch.Generator(tensor.device).manual_seed(seed)
                _fill(own, spec.role, probe.fill, bound, generator)
        return inputs


def _source(node: Node) -> Node:
    while inputs := list(filter(is_tensor, node.all_input_nodes)):
        node = inputs[0]
    return node


def _size(text: str, symbols: Mapping[str, int]) -> int:
    return eval(
        text, {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}, symbols
    )


def _fill(tensor: Tensor, role: str, fill: float, bound: int, generator: torch.Generator) -> None:
    """An index out of range would end the user's process, so any unknown integer is 0."""
    count = tensor.shape[-1] if tensor.dim() else 1
    places = torch.arange(count, device=tensor.device).view(tensor.shape[-1:])
    if role == "mask":
        tokens = tensor.shape[-2] if tensor.dim() > 1 else 1
        behind = torch.arange(tokens - 1, -1, -1, device=tensor.device)[:, None]
        visible = (places < (int(fill * count) - behind).clamp(min=1)).view(tensor.shape[-2:])
        is_additive = tensor.is_floating_point()
        tensor.copy_(
            torch.where(visible, 0.0, torch.finfo(tensor.dtype).min) if is_additive else visible
        )
    elif tensor.itemsize == 1 and tensor.dtype != torch.bool:
        # Small bytes are finite in every encoding, as codes and as scales.
        tensor.view(torch.uint8).random_(16 if role.endswith("zeros") else 64, generator=generator)
    elif role == "logits":
        # A tie between experts may be broken either way.
        ranks = torch.rand(tensor.shape, device=tensor.device, generator=generator).argsort()
        tensor.copy_((ranks - count // 2) / 32)
    elif tensor.is_floating_point():
        # With larger scores, the original's own rounding would pass for a fault.
        is_matrix = tensor.dim() > 1 and role.endswith(("weight", "query"))
        scale = count**-0.5 if is_matrix else 1e-3 if role.endswith(("scales", "zeros")) else 1.0
        tensor.normal_(0, scale, generator=generator)
    elif role == "offsets":
        tensor.copy_((places + 1) * bound // count)
    elif role == "positions" or role.endswith("order"):
        tensor.copy_(places % bound if role == "positions" else places)
    else:
        tensor.zero_()
