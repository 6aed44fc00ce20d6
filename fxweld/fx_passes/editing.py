"""Edits to a graph that keep the recorded example values, which later passes read, complete."""

from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch.fx import Node

from fxweld import torch_private
from fxweld.fx_passes.calls import value

# The key, in a fused node's meta, of a remark for the report.
NOTE = "fxweld_note"

_MaybeNode = TypeVar("_MaybeNode", Node, Node | None)


def add_call(function: Any, tensor: Node, *args: Any, **kwargs: Any) -> Node:
    """Adds `function(tensor, *args)`, or a method by name, at the graph's insertion point."""
    graph, example = tensor.graph, value(tensor)
    if isinstance(function, str):
        node = graph.call_method(function, (tensor, *args), kwargs)
        function = getattr(torch.Tensor, function)
    else:
        node = graph.call_function(function, (tensor, *args), kwargs)
    fake = example[0] if isinstance(example, tuple) else example
    examples: Any = torch.fx.node.map_arg(args, value)
    with torch_private.fake_mode_of(fake), torch.no_grad():
        node.meta["example_value"] = function(example, *examples, **kwargs)
    return node


def cast(node: _MaybeNode, dtype: torch.dtype) -> _MaybeNode:
    """The cast that autocast made inside the original call, if it made one."""
    return node if node is None or value(node).dtype == dtype else add_call("to", node, dtype)


def replace(
    nodes: Collection[Node], op: Any, args: tuple[Any, ...], note: str | None = None
) -> Node:
    """Puts `op(*args)` in the place of a match, whose last node is its result."""
    last = max(nodes)
    with last.graph.inserting_before(last):
        fused = last.graph.call_function(op, args)
    fused.meta = {**last.meta, NOTE: note}
    substitute(nodes, fused)
    return fused


def substitute(nodes: Collection[Node], result: Node) -> None:
    """Removes a match, whose last node's users now read `result`."""
    max(nodes).replace_all_uses_with(result)
    for node in sorted(nodes, reverse=True):
        node.graph.erase_node(node)


def prune(nodes: Collection[Node]) -> None:
    """Removes those of these nodes, which have no effects, that nothing reads any more."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
