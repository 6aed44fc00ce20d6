"""QKV fusion: up to three projections of one input become one launch. No weight is copied.

q = linear(x, wq)    k = linear(x, wk)    v = linear(x, wv)
    ->      q, k, v = fxweld.linear_fused(x, wq, wk, wv)
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxweld.fx_passes import matmuls
from fxweld.fx_passes.matmuls import Found
from fxweld.graph import conditions
from fxweld.graph.calls import is_view
from fxweld.graph.conditions import Candidate, Settings
from fxweld.operands import MOST_PROJECTIONS


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    by_input: dict[object, list[list[Node]]] = defaultdict(list)
    for found in matmuls.each_in(module.graph):
        if found.op.is_gated or found.op.is_fused:
            continue
        groups = by_input[found.op, found.matmul.x]
        if groups and _can_join(groups[-1], found):
            groups[-1].append(found.node)
        else:
            groups.append([found.node])
    for groups in by_input.values():
        for group in groups:
            if len(group) > 1:
                yield Candidate(group[0], functools.partial(_rewrite, group))


def _can_join(group: list[Node], found: Found) -> bool:
    """The launch stands where the first projection did, so the others' weights must exist there."""
    return (
        len(group) < MOST_PROJECTIONS
        and not conditions.first_write([*group, found.node])
        and all(map(is_view, conditions.made_after(found.node, group[0])))
    )


def _rewrite(group: list[Node]) -> Node:
    first = group[0]
    for view in sorted(set().union(*(conditions.made_after(node, first) for node in group))):
        first.prepend(view)
    # They are read again, because an earlier group's op may since have become their input.
    calls = list(filter(None, map(matmuls.find, group)))
    projections = [call.matmul.projections[0] for call in calls]
    return calls[0].replace(calls[0].matmul._replace(projections=projections), group, group, first)
