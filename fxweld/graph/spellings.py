"""Reads elementwise arithmetic backwards from its result, through casts that lose nothing."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxweld.graph import conditions
from fxweld.graph.calls import (
    Call,
    is_plain_arithmetic,
    is_tensor,
    only_user,
    preserves_values,
    read,
    value,
)
from fxweld.torch_private import fixed, known

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone")


class Reader:
    def __init__(self, like: Tensor) -> None:
        self.like = like  # the pattern's result, whose dtype and device the steps must suit

    def uncast(self, node: Node) -> Node:
        while self.is_cast(node):
            node = read(node).input
        return node

    def source(self, node: Node) -> Node:
        """Like `uncast`, but stops at a cast to the result's dtype, whose rounding matters."""
        while self.is_cast(node):
            earlier = read(node).input
            if value(node).dtype == self.like.dtype != value(earlier).dtype:
                break
            node = earlier
        return node

    def is_cast(self, node: object) -> bool:
        if not is_tensor(node) or (call := read(node)).name not in CASTS or call.in_place:
            return False
        return is_tensor(call.input) and self.are_precise([node, call.input])

    def are_precise(self, nodes: Collection[Node]) -> bool:
        dtypes = self.like.dtype, torch.float32, torch.float64
        tensors = [value(node) for node in nodes if is_tensor(node)]
        alike = all(t.dtype in dtypes and t.device == self.like.device for t in tensors)
        return alike and conditions.are_plain(nodes)

    def cast_of(self, node: Node) -> Node | None:
        """The node's only user, if that is a cast of it."""
        user = only_user(node)
        return user if user and self.is_cast(user) and read(user).input is node else None

    def call(self, node: object) -> Call:
        """The call that made the node, behind any casts. An in-place call reads as none."""
        call = read(self.uncast(node)) if is_tensor(node) else Call("")
        return Call("") if call.in_place else call

    def operands(self, node: object, name: str) -> list[tuple[Any, Any]]:
        """If the node is this binary operation, returns its operands in each equivalent order."""
        call = self.call(node)
        if call.name != name or not is_plain_arithmetic(call):
            return []
        pair = call.input, call.other
        return [pair, pair[::-1]] if name in ("add", "mul") else [pair]

    def nodes_between(self, operands: Collection[Node], result: Node) -> set[Node]:
        nodes, pending = set(), [result]
        while pending:
            node = pending.pop()
            if node not in nodes and node not in operands:
                nodes.add(node)
                # `type_as` reads only the dtype of its other operand.
                inputs = (
                    [read(node).input] if preserves_values(read(node)) else node.all_input_nodes
                )
                pending += (n for n in inputs if isinstance(value(n), Tensor | list | tuple))
        return nodes


class Columns(NamedTuple):
    """A slice of a tensor's last axis."""

    whole: Node
    start: int
    step: int
    width: int


def columns_of(part: object) -> Columns | None:
    """Reads the slice from the view's strides, so it does not matter how it is written."""
    if not is_tensor(part) or read(part).name not in ("getitem", "narrow", "slice"):
        return None
    whole = read(part).input
    if isinstance(whole, Node) and read(whole).name.endswith(("chunk", "split", "with_sizes")):
        whole = read(whole).input
    if not is_tensor(whole) or not conditions.shares_memory(part, whole):
        return None
    own, other = value(part), value(whole)
    if own.dim() != other.dim() or not own.dim():
        return None
    offset = own.storage_offset() - other.storage_offset()
    unit, offset, stride, width = map(
        fixed, (other.stride(-1), offset, own.stride(-1), own.shape[-1])
    )
    if offset is None or stride is None or width is None or not unit or offset % unit:
        return None
    leading = zip(own.shape[:-1], other.shape, own.stride(), other.stride(), strict=False)
    if not all(known(a == b) and (known(a == 1) or known(s == t)) for a, b, s, t in leading):
        return None
    return Columns(whole, offset // unit, stride // unit, width)
