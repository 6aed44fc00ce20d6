"""In inference, the LoRA of up to three projections of one input becomes one op.

    q = (linear(x, wq) + linear(linear(x.float(), aq), bq) * scaling).bfloat16()     and so k and v

        ->      q, k, v = fxweld.add_lora(x, scalings, linear(x, wq), aq, bq, ...)

The projections themselves are left to the later passes. With the plain backend, Inductor joins the
casts and the sums and the MLP takes its own adapters, so this runs only under `fxweld.compile`.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from fxweld.fx_passes import adapters, projections
from fxweld.fx_passes.adapters import Adapter
from fxweld.fx_passes.projections import Projection
from fxweld.graph import conditions, editing, effects
from fxweld.graph.calls import constant, is_view, preserves_values, read, value
from fxweld.graph.conditions import Candidate, Settings, require
from fxweld.graph.spellings import Reader
from fxweld.operands import MOST_PROJECTIONS
from fxweld.ops import add_lora
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known

# The kernels scale in fp32, before the second matmul.
_SCALES = 1e-12, 1e12


class _Found(NamedTuple):
    base: Projection
    adapter: Adapter
    x: Node
    passed: list[Node]  # the casts and inactive dropout between x and the adapter
    scale: float

    @property
    def nodes(self) -> set[Node]:
        return {*self.adapter.a.nodes, *self.adapter.nodes}


def _find(node: Node) -> _Found | None:
    adapter = (base := projections.find(node)) and adapters.find(base)
    if not base or not adapter or adapter.a.bias or adapter.b.bias:
        return None
    out, x, passed = value(adapter.result), adapter.a.x, []
    while _is_lossless(x, out):
        passed.append(x)
        x = read(x).input
    numbers = [(name, constant(number) or math.nan) for name, number in adapter.scaling]
    scale = math.prod(number if name == "mul" else 1 / number for name, number in numbers)
    a, b = (value(half.weight) for half in (adapter.a, adapter.b))
    holds = (
        not out.requires_grad
        and value(x).dtype == value(base.result).dtype == out.dtype
        and a.dtype == b.dtype in (out.dtype, torch.float32)
        and _SCALES[0] < abs(scale) < _SCALES[1]
        and known(value(adapter.b.x).shape[-1] <= add_lora.MOST_RANK)
        and known(value(adapter.b.x).shape[-1] > 0)
        and conditions.is_dense(out)
        and not (out.is_cuda and known(row_count(out) > SMALL_M))
    )
    return _Found(base, adapter, x, passed, scale) if holds else None


def _is_lossless(node: Node, out: torch.Tensor) -> bool:
    if (call := read(node)).name == "dropout":
        return preserves_values(call) and not call.in_place
    if not Reader(out).is_cast(node):
        return False
    if value(call.input).dtype == value(node).dtype:
        # An idle cast that alone reads its input may be an earlier adapter's result.
        return len(call.input.users) > 1
    return value(call.input).dtype == out.dtype


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    by_input: dict[object, list[list[_Found]]] = defaultdict(list)
    for found in filter(None, map(_find, module.graph.nodes if settings.runs_eagerly else ())):
        groups = by_input[found.x, value(found.adapter.a.weight).dtype]
        if groups and _can_join(groups[-1], found):
            groups[-1].append(found)
        else:
            groups.append([found])
    # An op replaces only what later groups read, so theirs come first and nothing goes stale.
    for group in sorted(itertools.chain(*by_input.values()), key=_place, reverse=True):
        yield Candidate(group[0].adapter.b.result, functools.partial(_rewrite, group))


def _place(group: Sequence[_Found]) -> Node:
    return group[0].adapter.result


def _moved(found: _Found, place: Node) -> set[Node]:
    """The op stands at the first adapter's result, so what it reads of the others moves there."""
    operands = found.base.result, found.adapter.a.weight, found.adapter.b.weight
    later = {each for each in operands if each >= place}
    return later.union(*(conditions.made_after(each, place) for each in later))


def _can_join(group: list[_Found], found: _Found) -> bool:
    moved = _moved(found, place := _place(group))
    return (
        len(group) < MOST_PROJECTIONS
        and found.adapter.result > place not in moved
        and all(node in found.base.nodes or is_view(node) for node in moved)
        and not conditions.first_write([place, *found.nodes, *found.passed])
    )


def _rewrite(group: list[_Found]) -> Node:
    place, nodes = _place(group), set().union(*(found.nodes for found in group))
    results = [found.adapter.result for found in group]
    passed = {node for found in group for node in found.passed}
    for found in group:
        found.adapter.a.prove()
        found.adapter.prove()
        conditions.require_plain([found.base.result, found.x])
    require(not any(read(node).in_place for node in nodes), "its LoRA is added in place")
    operands = {each for node in nodes | passed for each in node.all_input_nodes}
    require(not effects.are_reshaped(operands), "one of its tensors is reshaped in place")
    conditions.require_private(nodes, *results)
    conditions.require_no_writes(nodes | passed)
    require(
        all(_can_join(group[:i], group[i]) for i in range(1, len(group))),
        "one of its operands has since become another LoRA's result",
    )
    for node in sorted(set().union(*(_moved(found, place) for found in group))):
        place.prepend(node)
    with place.graph.inserting_before(place):
        tensors: list[Node | None] = []
        for found in group:
            tensors += [found.base.result, *map(_add_weight, (found.adapter.a, found.adapter.b))]
        tensors += [None] * (3 * MOST_PROJECTIONS - len(tensors))
        scales = [found.scale for found in group]
        op = editing.add_op(add_lora.OP, (group[0].x, scales, *tensors), place)
        new = [editing.add_call(operator.getitem, op, i) for i in range(len(group))]
    editing.substitute_each(nodes, dict(zip(results, new, strict=True)), [group[0].x])
    editing.prune(passed)
    return op


def _add_weight(half: Projection) -> Node:
    return editing.add_call("t", half.weight) if half.transposed else half.weight
