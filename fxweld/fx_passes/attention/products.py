"""Reads a matmul, bmm, baddbmm or einsum as a product of two tensors with named axes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from fxweld.graph import editing
from fxweld.graph.calls import is_tensor, read, value
from fxweld.torch_private import known

_EINSUM = re.compile(r"([\w.]*),([\w.]*)->([\w.]*)")

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Operand:
    node: Node
    axes: Axes

    def size(self, axis: str) -> int:
        return value(self.node).shape[self.axes.index(axis)] if axis in self.axes else 1

    def spans(self, axis: str) -> bool:
        return not known(self.size(axis) == 1)

    def renamed(self, names: dict[str, str]) -> "Operand":
        return replace(self, axes=tuple(names.get(axis, axis) for axis in self.axes))

    def add_arranged(self, groups: Sequence[Axes], sizes: dict[str, tuple[Node, int]]) -> Node:
        """Adds a view with one axis for each group, of length 1 if it spans none of the group."""
        order = [axis for group in groups for axis in group]
        node = add_permuted(self.node, [self.axes.index(a) for a in order if a in self.axes])
        for position, group in enumerate(groups):
            needed = group if any(map(self.spans, group)) else ()
            present = [axis for axis in group if axis in self.axes or axis in needed]
            for offset, axis in enumerate(present or [""]):
                if axis not in self.axes:
                    node = editing.add_call("unsqueeze", node, position + offset)
            if len(present) > 1:
                for offset, axis in enumerate(needed):
                    if not self.spans(axis):
                        node = add_expanded(node, position + offset, *sizes[axis])
                node = editing.add_call("flatten", node, position, position + len(present) - 1)
        return node


def add_permuted(node: Node, order: Sequence[int]) -> Node:
    in_order = list(order) == sorted(order)
    return node if in_order else editing.add_call("permute", node, *order)


def add_size(tensor: Node, axis: int) -> int | Node:
    size = value(tensor).shape[axis]
    return size if isinstance(size, int) else editing.add_call("size", tensor, axis)


def add_expanded(node: Node, axis: int, like: Node, like_axis: int) -> Node:
    sizes: list[int | Node] = [-1] * value(node).dim()
    sizes[axis] = add_size(like, like_axis)
    return (
        node
        if known(value(like).shape[like_axis] == 1)
        else editing.add_call("expand", node, *sizes)
    )


@dataclass(frozen=True)
class Product:
    node: Node
    left: Operand
    right: Operand
    axes: Axes  # the result's

    @property
    def summed(self) -> list[str]:
        both = dict.fromkeys((*self.left.axes, *self.right.axes))
        return [axis for axis in both if axis not in self.axes]


def find(node: object) -> Product | None:
    """The product that this node is, if both its operands are at least matrices."""
    if not is_tensor(node) or read(node).in_place:
        return None
    call, equation = read(node), "...mk,...kn->...mn"
    if call.name in ("matmul", "bmm"):
        operands = [call.input, call.other]
    elif call.name == "baddbmm":
        operands = [call.argument(1, "batch1"), call.argument(2, "batch2")]
    elif call.name == "einsum":
        equation, *operands = call.args
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = list(operands[0])
    else:
        return None
    terms = isinstance(equation, str) and _EINSUM.fullmatch(equation.replace(" ", ""))
    if not terms or not all(is_tensor(each) and value(each).dim() >= 2 for each in operands):
        return None
    left, right, axes = (
        _axes(term, value(each).dim())
        for term, each in zip(terms.groups(), (*operands, node), strict=True)
    )
    if any(len(set(each)) < len(each) for each in (left, right)):
        return None
    return Product(node, Operand(operands[0], left), Operand(operands[1], right), axes)


def _axes(term: str, rank: int) -> Axes:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = term.partition("...")
    return *before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after
