"""Recognises LoRA, as PEFT writes it:

    y = (linear(x, w) + linear(linear(dropout(x.to(a.dtype)), a), b) * scaling).to(x.dtype)

On gate and up, the op takes `b` and what `b` is applied to. On down, it takes `a` and returns what
`b` is applied to. The other, low-rank steps stay in the graph, whatever they are.
"""

import functools
import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxweld.fx_passes import projections
from fxweld.fx_passes.projections import Projection
from fxweld.graph import conditions, editing
from fxweld.graph.calls import (
    constant,
    is_plain_arithmetic,
    is_tensor,
    label,
    preserves_values,
    read,
    setting,
    value,
)
from fxweld.graph.conditions import require
from fxweld.torch_private import hint


@dataclass(frozen=True)
class Adapter:
    b: Projection
    scaling: tuple[tuple[str, float | Node], ...]  # each step's name and number
    nodes: tuple[Node, ...]  # from `b` to the sum, and any cast of that

    @functools.cached_property
    def a(self) -> Projection:
        found = projections.find(self.b.x)
        assert found, "`find` gives only such adapters"
        return found

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    def prove(self) -> None:
        self.b.prove()
        conditions.require_plain(self.nodes)
        require(self.b.bias is None, "its LoRA has a bias")
        dtypes = {value(self.b.result).dtype, torch.float32, value(self.result).dtype}
        require(
            all(value(node).dtype in dtypes for node in self.nodes)
            and value(self.result).device == value(self.b.result).device,
            "its LoRA is rounded or moved on the way",
        )

    @property
    def needs_range(self) -> bool:
        """The scaling moves before `b`, where in fp16 it could overflow or underflow."""
        scales = any(constant(number) != 1 for _, number in self.scaling)
        return scales and value(self.b.result).dtype == torch.float16

    def add_low_and_b(self, dtype: torch.dtype) -> tuple[Node, Node]:
        low = editing.cast(editing.cast(self.b.x, value(self.b.result).dtype), dtype)
        for name, number in self.scaling:
            low = editing.add_call(name, low, number)
        return low, editing.cast(self.b.add_weight_and_bias()[0], dtype)


def added_to(result: Node) -> Adapter | None:
    """The projection whose scaled result is added to this one."""
    if len(result.users) != 1:
        return None
    (addition,) = result.users
    call = read(addition)
    if call.name != "add" or not is_plain_arithmetic(call):
        return None
    node = call.other if call.input is result else call.input
    nodes, scaling = [addition], list[tuple[str, float | Node]]()
    while is_tensor(node) and (step := _scaling(node)):
        nodes.insert(0, node)
        scaling.insert(0, step[1:])
        node = step[0]
    b = projections.find(node) if is_tensor(node) else None
    if not b or not conditions.same_shape(value(b.result).shape, value(result).shape):
        return None
    if len(addition.users) == 1 and read(cast := next(iter(addition.users))).name in _CASTS:
        nodes += [cast] if read(cast).input is addition else []
    return Adapter(b, tuple(scaling), (*b.nodes, *nodes))


def find(base: Projection) -> Adapter | None:
    """The narrower pair of projections whose result is added to this one's."""
    found = added_to(base.result)
    is_pair = found and projections.find(found.b.x)
    is_narrow = found and hint(value(found.b.x).shape[-1]) < hint(value(base.x).shape[-1])
    return found if is_pair and is_narrow else None


_CASTS = ("to", "type", "type_as", "half", "bfloat16")


def _is_idle_cast(node: Node) -> bool:
    call = read(node)
    return call.name in _CASTS and all(
        getattr(value(node), name) == getattr(value(call.input), name)
        for name in ("dtype", "device")
    )


def _scaling(node: Node) -> tuple[Node, str, float | Node] | None:
    """The tensor that this node multiplies or divides by a number, which may be symbolic."""
    call = read(node)
    if call.name not in ("mul", "div") or not is_plain_arithmetic(call):
        return None
    if is_tensor(call.input):
        return None if is_tensor(call.other) else (call.input, call.name, call.other)
    return (call.other, "mul", call.input) if call.name == "mul" else None


@dataclass(frozen=True)
class DownAdapter:
    """The steps from the MLP's hidden activation to the result of the down adapter's `a`."""

    a: Projection
    nodes: tuple[Node, ...]
    dropout: float

    @classmethod
    def of(cls, adapter: Adapter, hidden: Node) -> "DownAdapter | None":
        """Returns None if the adapter does not read `hidden`, and so is no part of the MLP."""
        node, nodes, rates = adapter.a.x, [], []
        # A quantized layer writes out the cast that autocast would make, and its adapter does not.
        alike = [hidden]
        while _is_idle_cast(alike[-1]):
            alike.append(read(alike[-1]).input)
        while node not in alike:
            call = read(node)
            if call.name == "dropout" and not preserves_values(call):
                rates.append(setting(call.argument(1, "p", default=0.5)))
            elif not preserves_values(call):
                return None
            nodes.append(node)
            node = call.input
        adapter.a.prove()
        require(adapter.a.bias is None, "its LoRA has a bias")
        for node in nodes:
            found, product = value(node), value(hidden)
            require(
                conditions.same_shape(found.shape, product.shape)
                and found.dtype in (product.dtype, torch.float32)
                and found.device == product.device
                and not read(node).in_place,
                f"{label(node)} changes its product on the way to its LoRA",
            )
        rate = rates[0] if rates else 0.0
        require(len(rates) < 2 and rate is not None and rate < 1, "its LoRA's dropout is unusual")
        return cls(adapter.a, (*nodes, *adapter.a.nodes), rate or 0.0)

    def add_mask(self, x: Node, gate_weight: Node) -> Node | None:
        """Adds a dropout of the product's shape and dtype, to draw eager's random numbers."""
        if not self.dropout:
            return None
        dtype = next(value(n).dtype for n in self.nodes if read(n).name == "dropout")
        column = editing.add_call("unsqueeze", editing.add_call("select", x, -1, 0), -1)
        row = editing.add_call("select", gate_weight, 1, 0)
        ones = [editing.add_call(torch.ones_like, n, dtype=dtype) for n in (column, row)]
        whole = editing.add_call("contiguous", editing.add_call(operator.mul, *ones))
        return editing.add_call("ne", editing.add_call(F.dropout, whole, self.dropout), 0)

    def add_rescaled(self, low: Node) -> Node:
        low = editing.add_call("div", low, 1 - self.dropout) if self.dropout else low
        return editing.cast(low, value(self.a.result).dtype)
