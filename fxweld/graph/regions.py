"""Finds the nodes that a fused op stands for, and copies them to a graph of their own."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fxweld import torch_private
from fxweld.graph.calls import is_tensor, is_view, value


class Region(NamedTuple):
    op: Node  # the call that they became, in a graph that is not used further
    nodes: frozenset[Node]


class Verdict(NamedTuple):
    """What measuring a region showed."""

    keeps_ours: bool
    text: str
    is_fault: bool = False  # ours does not build, or disagrees


class Provenance:
    """Follows the rewrites of a copy of a graph."""

    def __init__(self, original: GraphModule, copy: GraphModule) -> None:
        self._originals = dict(zip(copy.graph.nodes, original.graph.nodes, strict=True))
        self._erased = torch_private.erased_from(copy)
        self._covered: dict[Node, set[Node]] = {}

    def note(self, op: Node, anchor: Node) -> None:
        """The nodes that were erased since the last call have become this op."""
        covered = self._covered.setdefault(op, set())
        for node in (*self._erased, *[anchor] * bool(self._erased)):
            covered |= self._covered.pop(node, set()) if node is not op else set()
            covered |= {self._originals[node]} if node in self._originals else set()
        self._erased.clear()

    def regions(self) -> list[Region]:
        return [Region(op, frozenset(nodes)) for op, nodes in self._covered.items() if nodes]


def extract(nodes: Collection[Node]) -> GraphModule:
    """Copies the nodes, and the views before them. Alike regions get the same code.

    A symbolic size becomes an input, and any other number the constant that it is now.
    """
    members, pending = set(), list(nodes)
    for node in pending:
        if node not in members and not _is_number(node):
            members.add(node)
            pending += filter(_is_view_of_a_tensor, node.all_input_nodes)
    graph, copies = Graph(), dict[Node, Any]()
    for outer in dict.fromkeys(n for node in sorted(members) for n in node.all_input_nodes):
        if isinstance(value(outer), torch.SymFloat | torch.SymBool):
            copies[outer] = torch_private.hint_of_number(value(outer))
        elif outer not in members and not isinstance(value(outer), int | float):
            copies[outer] = own = torch_private.copy_placeholder(
                outer, graph, f"input{len(copies)}"
            )
            own.meta["example_value"] = value(outer)
        elif outer not in members:
            copies[outer] = value(outer)
    for node in sorted(members):
        args = torch.fx.node.map_arg(node.args, copies.__getitem__)
        kwargs = torch.fx.node.map_arg(node.kwargs, copies.__getitem__)
        copies[node] = own = graph.create_node(
            node.op, node.target, args, kwargs, f"v{len(copies)}"
        )
        own.meta = dict(node.meta)
    results = (n for n in sorted(nodes) if is_tensor(n) and not members.issuperset(n.users))
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(nn.Module(), graph)


def _is_view_of_a_tensor(node: Node) -> bool:
    """An item of a list of results is none, unless those are views themselves."""
    return is_view(node) and (is_tensor(source := node.all_input_nodes[0]) or is_view(source))


def _is_number(node: Node) -> bool:
    return isinstance(value(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
