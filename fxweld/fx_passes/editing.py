"""Edits to a graph that keep the recorded example values, which later passes read, complete."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.fx_passes import grad_mode, proof
from fxweld.fx_passes.calls import is_tensor, is_view, value

# The key, in a fused node's meta, of a remark for the report.
NOTE = "fxweld_note"

_MaybeNode = TypeVar("_MaybeNode", Node, Node | None)


def add_call(function: Any, tensor: Node, *args: Any, **kwargs: Any) -> Node:
    """Adds `function(tensor, *args)`, or a method by name, at the graph's insertion point."""
    graph, example = tensor.graph, value(tensor)
    if isinstance(function, str):
        node = graph.call_method(function, (tensor, *args), kwargs)
        function = getattr(type(example), function)
    else:
        node = graph.call_function(function, (tensor, *args), kwargs)
    fake = example[0] if isinstance(example, list | tuple) else example
    examples: Any = torch.fx.node.map_arg((args, kwargs), value)
    with torch_private.fake_mode_of(fake), torch.no_grad():
        node.meta["example_value"] = function(example, *examples[0], **examples[1])
    # Later passes ask whether it needs gradients.
    operands = (value(each) for each in node.all_input_nodes)
    if any(t.requires_grad for t in _tensors_in(list(operands))) and grad_mode.is_on(node):
        for result in _tensors_in(value(node)):
            if result.is_floating_point() and not result.requires_grad:
                result.requires_grad_()
    return node


def _tensors_in(example: Any) -> list[torch.Tensor]:
    if isinstance(example, list | tuple):
        return [tensor for each in example for tensor in _tensors_in(each)]
    return [example] if isinstance(example, torch.Tensor) else []


def add_empty(like: Node, shape: Sequence[int], dtype: torch.dtype) -> Node:
    settings: Any = {"dtype": dtype, "device": value(like).device}
    node = like.graph.call_function(torch.empty, (tuple(shape),), settings)
    with torch_private.fake_mode_of(value(like)):
        node.meta["example_value"] = torch.empty(tuple(shape), **settings)
    return node


def first_twin(node: Node) -> Node:
    """The graph's first spelling of the same view."""
    if not is_view(node):
        return node
    users = (user for user in node.all_input_nodes[0].users if user.target == node.target)
    # As text, since True == 1.
    spelling = repr((node.args, node.kwargs))
    return min(user for user in users if repr((user.args, user.kwargs)) == spelling)


def cast(node: _MaybeNode, dtype: torch.dtype) -> _MaybeNode:
    """The cast that autocast made inside the original call, if it made one."""
    return node if node is None or value(node).dtype == dtype else add_call("to", node, dtype)


def add_op(op: Any, args: tuple[Any, ...], last: Node, note: str | None = None) -> Node:
    """Adds an op for the match that ends at `last`.

    An op may save for backward what eager does not. If the graph goes on to overwrite that, the op
    is given a copy.
    """

    def preserved(arg: Any) -> Any:
        at_risk = value(last).requires_grad and is_tensor(arg) and proof.is_written_after(arg, last)
        return add_call("clone", arg) if at_risk else arg

    fused = add_call(op, *map(preserved, args))
    fused.meta = {**last.meta, **fused.meta, NOTE: note}
    return fused


def replace(
    nodes: Collection[Node], op: Any, args: tuple[Any, ...], note: str | None = None
) -> Node:
    """Puts `op(*args)` in the place of a match, whose last node is its result."""
    last = max(nodes)
    with last.graph.inserting_before(last):
        fused = add_op(op, args, last, note)
    substitute(nodes, fused)
    return fused


def substitute(nodes: Collection[Node], result: Node) -> None:
    """Removes a match, whose last node's users now read `result`."""
    substitute_each(nodes, {max(nodes): result})


def substitute_each(nodes: Collection[Node], results: dict[Node, Node]) -> None:
    for old, new in results.items():
        old.replace_all_uses_with(new)
        # Later passes ask whether it needs gradients, and what shares its memory.
        new.meta = {**old.meta, **new.meta, "example_value": value(old)}
    for node in sorted(nodes, reverse=True):
        node.graph.erase_node(node)


def prune(nodes: Collection[Node]) -> None:
    """Removes those of these nodes, which have no effects, that nothing reads any more."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users and not torch_private.is_erased(node):
            node.graph.erase_node(node)
