"""Finds the nodes from the product of Q and K, through the softmax, to the product with V.

This only finds candidates: any steps that keep the scores' shape will do. scores.py checks them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from fxweld.fx_passes.attention import products
from fxweld.fx_passes.attention.products import Product
from fxweld.graph.calls import is_tensor, read, value
from fxweld.torch_private import known

_MOST_STEPS = 16
RESHAPES = ("view", "reshape", "flatten", "unflatten")
# These add the column of a sink, or take it off again.
_RESIZES = ("cat", "concat", "concatenate", "getitem", "narrow")


@dataclass(frozen=True)
class Step:
    node: Node
    operand: Node  # its argument that holds the scores, or the weights


@dataclass(frozen=True)
class Chain:
    first: Product
    before: list[Step]
    softmax: Step
    after: list[Step]
    second: Product
    weights: Node  # the second product's argument that holds them

    @property
    def nodes(self) -> list[Node]:
        steps = (*self.before, self.softmax, *self.after)
        return [self.first.node, *(step.node for step in steps), self.second.node]


def through(softmax: Node) -> Chain | None:
    call = read(softmax)
    if call.name != "softmax" or not is_tensor(call.input):
        return None
    behind = _back_to(_last_write(call.input, softmax), products.find, set(), _MOST_STEPS)
    second = behind and _next_product(softmax)
    if not behind or not second:
        return None
    for operand in (second.left.node, second.right.node):
        start = _last_write(operand, second.node)
        if ahead := _back_to(start, lambda node: node is softmax, set(), _MOST_STEPS):
            first = products.find(behind[0])
            assert first is not None
            return Chain(first, behind[1], Step(softmax, call.input), ahead[1], second, operand)
    return None


def _last_write(tensor: Node, reader: Node) -> Node:
    """After `t.add_(...)` as a statement, later nodes still name t."""
    writers = [
        u for u in tensor.users if u < reader and read(u).in_place and read(u).input is tensor
    ]
    return max((_last_write(writer, reader) for writer in writers), default=tensor)


def _continues(node: Node, operand: Node) -> bool:
    if not (is_tensor(node) and is_tensor(operand) and value(operand).is_floating_point()):
        return False
    if read(node).name in (*RESHAPES, *_RESIZES):
        return operand is read(node).input or read(node).name in _RESIZES
    shapes = value(node).shape, value(operand).shape
    return len(shapes[0]) == len(shapes[1]) and all(
        known(a == b) for a, b in zip(*shapes, strict=True)
    )


def _back_to(
    node: Node, is_start: Callable[[Node], object], seen: set[Node], left: int
) -> tuple[Node, list[Step]] | None:
    """A start that this node derives from, and the steps since."""
    if is_start(node):
        return node, []
    if node in seen or not left or read(node).name == "linear":
        return None
    seen.add(node)
    for operand in node.all_input_nodes:
        if _continues(node, operand) and (
            found := _back_to(_last_write(operand, node), is_start, seen, left - 1)
        ):
            return found[0], [*found[1], Step(node, operand)]
    return None


def _next_product(softmax: Node) -> Product | None:
    pending = [softmax]
    for node in pending:
        for user in node.users:
            if product := products.find(user):
                return product
            if len(pending) <= _MOST_STEPS and user not in pending and _continues(user, node):
                pending.append(user)
    return None
