"""Up to three projections of one input become one launch. Their weights stay where they are.

q = linear(x, wq)    k = linear(x, wk)    v = linear(x, wv)
    ->      q, k, v = fxweld.linear_fused(x, wq, wk, wv)
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from fxweld.fx_passes import matmuls
from fxweld.fx_passes.matmuls import Matmul
from fxweld.graph import conditions
from fxweld.graph.calls import is_view
from fxweld.graph.conditions import Candidate, Settings
from fxweld.ops import fused


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    families: dict[Any, list[list[Node]]] = defaultdict(list)
    for found in matmuls.each_in(module.graph):
        if found.form.is_gated or found.node.target is found.form.op:
            continue
        groups = families[found.form, found.args.x]
        if groups and _can_join(groups[-1], found):
            groups[-1].append(found.node)
        else:
            groups.append([found.node])
    for (form, _), groups in families.items():
        for group in groups:
            if len(group) > 1:
                yield Candidate(group[0], functools.partial(_rewrite, form, group))


def _made_after(node: Node, place: Node) -> set[Node]:
    later = {each for each in node.all_input_nodes if each >= place}
    return later.union(*(_made_after(each, place) for each in later))


def _can_join(group: list[Node], found: Matmul) -> bool:
    """The launch stands where the first sibling did, so the others' weights must exist there."""
    return (
        len(group) < fused.MOST_LAYERS
        and not conditions.first_write([*group, found.node])
        and all(map(is_view, _made_after(found.node, group[0])))
    )


def _rewrite(form: fused.Form, group: list[Node]) -> Node:
    first = group[0]
    for view in sorted(set().union(*(_made_after(node, first) for node in group))):
        first.prepend(view)
    args = fused.Arguments(first.args[0], [node.args[1:] for node in group])
    return matmuls.replace(form, args, group, group, first)
