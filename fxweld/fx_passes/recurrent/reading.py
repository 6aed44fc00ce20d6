"""Reads a recurrence, in which views and casts that keep the elements in order do not matter."""

import torch
from torch.fx import Node

from fxweld.checks import DTYPES
from fxweld.graph import conditions
from fxweld.graph.calls import Call, is_tensor, is_view, permutation, preserves_values, read, value
from fxweld.graph.spellings import Reader
from fxweld.torch_private import known


def keeps_order(node: Node, rounds_to: torch.dtype = torch.float32) -> bool:
    """Whether the node has all its input's elements, in their order."""
    call = read(node)
    if call.in_place or not is_tensor(node) or not is_tensor(call.input):
        return False
    own, other = value(node), value(call.input)
    if own.device != other.device or not {own.dtype, other.dtype} <= set(DTYPES):
        return False
    is_cast = call.name != "view" and own.dtype in (rounds_to, torch.float32)
    if not (own.dtype == other.dtype or is_cast) or not known(own.numel() == other.numel()):
        return False
    if order := permutation(node):
        moved = [axis for axis in order if not known(other.shape[axis] == 1)]
        return moved == sorted(moved)
    return preserves_values(call) or (call.name == "getitem" and is_view(node))


def has_shape(node: object, *shape: int) -> bool:
    return is_tensor(node) and conditions.same_shape(value(node).shape, shape)


class OrderReader(Reader):
    def origin(self, node: Node) -> Node:
        while keeps_order(node):
            node = read(node).input
        return node

    def call(self, node: object) -> Call:
        """It looks behind whatever keeps the elements' order, and not only behind casts."""
        call = read(self.origin(node)) if is_tensor(node) else Call("")
        return Call("") if call.in_place else call

    def named(self, node: object, name: str) -> Call | None:
        return call if (call := self.call(node)).name == name else None
