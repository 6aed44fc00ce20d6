"""Puts an op in the place of a match that updates a state."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, cast

import torch
from torch.fx import Graph, Node

from fxweld import torch_private
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import require
from fxweld.ops import causal_conv
from fxweld.torch_private import fixed


class Update(NamedTuple):
    """`state.copy_(new)`"""

    node: Node
    state: Node
    new: Node


def each_in(graph: Graph) -> Iterator[Update]:
    for node in list(graph.nodes):
        if (
            torch_private.is_erased(node)
            or (call := read(node)).name != "copy"
            or not call.in_place
        ):
            continue
        state, new = call.input, call.argument(1, "src", "other")
        if not (is_tensor(state) and is_tensor(new)) or value(node).requires_grad:
            continue
        if conditions.same_shape(value(state).shape, value(new).shape):
            yield Update(node, state, new)


def reading_state(update: Update, nodes: Collection[Node]) -> set[Node]:
    """Those of these nodes whose values depend on the state."""
    found = {update.state}
    for node in sorted(nodes):
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found - {update.state}


def _spares(node: Node, tensors: Collection[Node]) -> bool:
    """Whether the node is a fused convolution, whose state is none of these tensors."""
    if node.target is not causal_conv.OP:
        return False
    state = cast(Node, causal_conv.Arguments._make(node.args).state)
    return not any(conditions.shares_memory(state, each) for each in tensors)


def rewrite(
    update: Update,
    nodes: set[Node],
    result: Node,
    operands: Collection[Node],
    add_op: Callable[[], tuple[Node, Node]],
    passed: Collection[Node] = (),
) -> Node:
    """`add_op` adds the op, and returns it and the result's replacement.

    The op repeats the work of the `passed` nodes, which stay only where something else reads them.
    """
    last, state = max(nodes), update.state
    conditions.require_plain([state, *operands, *filter(is_tensor, nodes)])
    conditions.require_kernels_for(value(result))
    conditions.require_private(nodes, result, update.node)
    span = {*nodes, *passed}
    # A convolution may update its own state after the first view that the match takes.
    others_own = (n for n in conditions.between(min(span), last) if _spares(n, [state, *operands]))
    conditions.require_no_writes({*span, *others_own})
    require(
        all(user > last for user in result.users), "its result is read before its state changes"
    )
    later = (node for node in conditions.between(update.node, last) if node not in nodes)
    others = [*operands, *(each for node in later for each in node.all_input_nodes)]
    require(
        not any(is_tensor(each) and conditions.shares_memory(each, state) for each in others),
        "something else reads its state while that changes",
    )
    with last.graph.inserting_before(last):
        op, new = add_op()
    op.meta = {**result.meta, **op.meta}
    editing.substitute_each(nodes, {result: new, update.node: state}, operands)
    editing.prune(passed)
    _skip_clone(op, state)
    return op


def _skip_clone(op: Node, clone: Node) -> None:
    """If the op updates a clone that is then copied back, it updates the original instead."""
    original, last = read(clone).input, max(clone.users)
    if read(clone).name != "clone" or clone.users.keys() != {op, last} or last is op:
        return
    call = read(last)
    if call.name != "copy" or not call.in_place or call.input is not original:
        return
    others = conditions.between(clone.next, last)
    inputs = (each for node in others for each in node.all_input_nodes if is_tensor(each))
    is_alike = conditions.are_plain([original]) and conditions.is_dense(value(original))
    if is_alike and not any(conditions.shares_memory(each, original) for each in inputs):
        op.replace_input_with(clone, original)
        editing.substitute_each([clone, last], {last: original})


def of_matrices(graph: Graph) -> Iterator[Update]:
    """The updates of a dense fp32 state that has a matrix of fixed size for each head."""
    for update in each_in(graph):
        state = value(update.state)
        is_fixed = all(fixed(size) for size in state.shape[1:])
        is_matrices = state.dim() == 4 and state.dtype == torch.float32 and is_fixed
        if is_matrices and conditions.is_dense(state):
            yield update
