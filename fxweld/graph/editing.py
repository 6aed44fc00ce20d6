"""Edits a graph, and records an example value for each new node, since later passes read it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import Target

from fxweld import torch_private
from fxweld.graph import aliasing, conditions, effects, grad_mode
from fxweld.graph.calls import is_tensor, is_view, value

# The key, in a fused node's meta, of a remark for the report.
NOTE = "fxweld_note"

_MaybeNode = TypeVar("_MaybeNode", Node, Node | None)


def add_call(function: Target, tensor: Node, *args: Any, **kwargs: Any) -> Node:
    """Adds `function(tensor, *args)`, or a method by name, at the graph's insertion point."""
    graph, example = tensor.graph, value(tensor)
    if isinstance(function, str):
        node = graph.call_method(function, (tensor, *args), kwargs)
    else:
        node = graph.call_function(function, (tensor, *args), kwargs)
    fake = example[0] if isinstance(example, list | tuple) else example
    examples: Any = torch.fx.node.map_arg((args, kwargs), value)
    with torch_private.fake_mode_of(fake), torch.no_grad():
        node.meta["example_value"] = callable_of(function, type(example))(
            example, *examples[0], **examples[1]
        )
    # Later passes ask whether it needs gradients.
    operands = (value(each) for each in node.all_input_nodes)
    if any(t.requires_grad for t in _tensors_in(list(operands))) and grad_mode.is_on(node):
        for result in _tensors_in(value(node)):
            if result.is_floating_point() and not result.requires_grad:
                result.requires_grad_()
    return node


def callable_of(target: Target, owner: type = torch.Tensor) -> Callable[..., Any]:
    """A node's target is a function, or the name of one of the owner's methods."""
    return getattr(owner, target) if isinstance(target, str) else target


def add_again(node: Node, tensor: Node) -> Node:
    """Adds the node's call once more, with `tensor` as its first argument."""
    return add_call(node.target, tensor, *node.args[1:], **node.kwargs)


def _tensors_in(example: object) -> list[torch.Tensor]:
    if isinstance(example, list | tuple):
        return [tensor for each in example for tensor in _tensors_in(each)]
    return [example] if isinstance(example, torch.Tensor) else []


def add_empty(like: Node, shape: Sequence[Node | int], dtype: torch.dtype) -> Node:
    settings = {"dtype": dtype, "device": value(like).device}
    node = like.graph.call_function(torch.empty, (tuple(shape),), settings)
    with torch_private.fake_mode_of(value(like)):
        node.meta["example_value"] = torch.empty(tuple(map(value, shape)), **settings)
    return node


def cast(node: _MaybeNode, dtype: torch.dtype) -> _MaybeNode:
    """Adds a cast unless the node has this dtype. It stands for one that autocast made."""
    return node if node is None or value(node).dtype == dtype else add_call("to", node, dtype)


def add_op(op: Target, args: Sequence[object], last: Node, note: str | None = None) -> Node:
    """Adds an op for the match that ends at `last`.

    An op may save for backward what eager does not. If the graph goes on to overwrite that, the op
    is given a copy.
    """

    def preserved(arg: object) -> Any:
        if value(last).requires_grad and is_tensor(arg) and effects.is_written_after(arg, last):
            return add_call("clone", arg)
        return arg

    fused = add_call(op, *map(preserved, args))
    fused.meta = {**last.meta, **fused.meta, NOTE: note}
    return fused


def replace(
    nodes: Collection[Node], op: Target, args: Sequence[object], note: str | None = None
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


def substitute_each(
    nodes: Collection[Node], results: dict[Node, Node], also_read: Iterable[Node] = ()
) -> None:
    """Removes a match, and gives each of its results' users the replacement.

    Every pass ends here, so this is where aliasing is proven. `also_read` are the replacement's
    operands that are not the match's own.
    """
    operands = {each for node in nodes for each in node.all_input_nodes}
    try:
        aliasing.require_unchanged(results, operands.union(also_read).difference(nodes))
    except conditions.Declined:
        _discard(results.values())
        raise
    for old, new in results.items():
        if _must_be_no_view(old, new):
            with new.graph.inserting_after(new):
                new = add_call("detach", new)
        old.replace_all_uses_with(new)
        # Later passes ask whether it needs gradients, and what shares its memory.
        new.meta = {**old.meta, **new.meta, "example_value": value(old)}
    for node in sorted(nodes, reverse=True):
        node.graph.erase_node(node)


def _must_be_no_view(old: Node, new: Node) -> bool:
    """Autograd refuses to record a write to a view that was made without gradients."""
    if not torch_private.is_view(value(new)) or is_view(old) or grad_mode.is_on(old):
        return False
    return effects.is_exposed(old) or effects.is_written_after(old, old)


def _discard(added: Iterable[Node]) -> None:
    """Removes a declined replacement. The match still reads every node that was there before."""
    pending = list(added)
    for node in pending:
        if not node.users and node.op != "placeholder" and not torch_private.is_erased(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def prune(nodes: Collection[Node]) -> None:
    """Removes those of these nodes, which have no effects, that nothing reads any more."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users and not torch_private.is_erased(node):
            node.graph.erase_node(node)
