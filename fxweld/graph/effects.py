"""Indexes a graph's writes to memory once for each pass, so that no match scans the graph.

A rewrite keeps the recorded value of each node that it replaces, so the index outlives it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from fxweld import torch_private
from fxweld.graph.calls import is_tensor, may_write, reshapes_in_place, value

_KEY = "fxweld_effects"


def _storages(nodes: Iterable[Node]) -> Iterator[int]:
    tensors = (value(node) for node in nodes if is_tensor(node))
    return (torch_private.storage_id(t) for t in tensors if t.layout == torch.strided)


def _written_by(node: Node) -> list[Node]:
    """Our own ops' schemas are exact. Any other writer may write to each of its operands."""
    op = node.target
    if not isinstance(op, torch_private.OpOverload) or op.namespace != "fxweld" or node.kwargs:
        return node.all_input_nodes
    written = torch_private.written_arguments(op, node.args)
    each = (one for arg in written for one in (arg if isinstance(arg, list) else [arg]))
    return [one for one in each if isinstance(one, Node)]


class _Index:
    def __init__(self, graph: Graph) -> None:
        self.writers: dict[int, list[Node]] = defaultdict(list)
        self.reshapers: set[Node] = set()
        for node in filter(may_write, graph.nodes):
            for storage in _storages(_written_by(node)):
                self.writers[storage].append(node)
            if reshapes_in_place(node):
                self.reshapers.add(node)
        ends = *graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes
        self.exposed = set(_storages(ends))


def _index(node: Node) -> _Index:
    module = node.graph.owning_module
    assert module is not None
    if _KEY not in module.meta:
        module.meta[_KEY] = _Index(node.graph)
    return module.meta[_KEY]


def forget(module: GraphModule) -> None:
    """Drops the index after each pass, which may have added nodes that write."""
    module.meta.pop(_KEY, None)


def _writers(tensor: Node) -> Iterator[Node]:
    """The nodes that may write to the tensor's memory, from the last to the first."""
    for storage in _storages([tensor]):
        for node in reversed(_index(tensor).writers[storage]):
            if not torch_private.is_erased(node):
                yield node


def is_written_before(tensor: Node, reader: Node) -> bool:
    """Whether a node between the two may write to the tensor's memory."""
    return any(tensor < writer < reader for writer in _writers(tensor))


def is_written_after(tensor: Node, reader: Node) -> bool:
    return next(_writers(tensor), reader) > reader


def is_exposed(tensor: Node) -> bool:
    """Whether code outside the graph can reach the tensor's memory."""
    return not _index(tensor).exposed.isdisjoint(_storages([tensor]))


def are_reshaped(tensors: Iterable[Node]) -> bool:
    """Whether one is reshaped in place, so that its recorded shape is not the one that was read."""
    return any(not node.users.keys().isdisjoint(_index(node).reshapers) for node in tensors)
