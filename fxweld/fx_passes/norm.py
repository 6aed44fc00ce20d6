"""A norm that only one matmul op reads becomes that op's prologue.

    y = fxweld.linear(rms_norm(x)[:, -1:], w)     ->     y = fxweld.linear_fused(x[:, -1:], w, norm)

norms.py recognises the ways to write a norm.
"""

import functools
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.fx_passes import matmuls, norms
from fxweld.fx_passes.matmuls import Found
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, is_view, preserves_values, read, value
from fxweld.graph.conditions import Candidate, Settings
from fxweld.torch_private import known


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for call in matmuls.each_in(module.graph):
        node, reader = call.matmul.x, call.node
        views: list[Node] = []
        while call.matmul.norm is None and _is_only_read_by(node, reader):
            if (found := norms.find(node)) and _can_stand_for(found.source, node, views):
                yield Candidate(node, functools.partial(_rewrite, call, found, views[::-1]))
                break
            if not _keeps_rows(node):
                break
            views.append(node)
            node, reader = read(node).input, node


def _is_only_read_by(node: Node, reader: Node) -> bool:
    return list(node.users) == [reader] and sum(arg is node for arg in reader.args) == 1


def _can_stand_for(source: Node, result: Node, views: list[Node]) -> bool:
    return not views or conditions.same_strides(value(source), value(result))


def _keeps_rows(node: Node) -> bool:
    """Whether the node is a view, each of whose rows is a whole row of its input."""
    call = read(node)
    if not (is_view(node) and is_tensor(node) and is_tensor(call.input) and value(node).dim()):
        return False
    own, whole = value(node), value(call.input)
    if call.name == "getitem":
        keeps = (
            known(own.stride(-1) == 1) and conditions.is_dense(whole) and own.dim() <= whole.dim()
        )
    else:
        keeps = preserves_values(call) and own.dtype == whole.dtype
    return keeps and whole.dim() > 0 and known(own.shape[-1] == whole.shape[-1])


def _rewrite(call: Found, found: norms.Found, views: list[Node]) -> Node:
    nodes = {*found.nodes, *views, *call.nodes}
    conditions.require_no_writes(nodes)
    x = found.source
    with x.graph.inserting_before(call.node):
        for view in views:
            x = editing.add_again(view, x)
    op = call.replace(call.matmul._replace(x=x, norm=found.norm), nodes, call.results, call.node)
    editing.prune(found.scalars)
    return op
