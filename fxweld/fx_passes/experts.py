"""Routed experts become one op, which reads only the chosen ones. routing.py does the rest.

gate, up = grouped_mm(x, gate_up, offsets).chunk(2, -1)         (or two grouped matmuls)
y = grouped_mm(activation(gate) * up, down, offsets)

    ->      y = fxweld.experts(x, gate's rows, up's rows, down, offsets, ...)

Any other grouped matmul, such as one between biases, becomes `fxweld.grouped_linear`.
Quantized experts call an op of their own, and are only reported.
"""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from fxweld.fx_passes import gating
from fxweld.fx_passes.gated_mlp import require_elementwise
from fxweld.graph import conditions, editing
from fxweld.graph.calls import GROUPED_MATMULS, is_tensor, read, value
from fxweld.graph.conditions import Candidate, Settings, require
from fxweld.graph.spellings import Reader, columns_of
from fxweld.ops import experts, grouped_linear, quant_grouped_linear
from fxweld.torch_private import known


class _Grouped(NamedTuple):
    node: Node
    x: Node
    weight: Node  # [experts, K, N]
    offsets: Node


def _grouped(node: Node) -> _Grouped | None:
    call = read(node)
    if call.name not in GROUPED_MATMULS or call.argument(3, "bias") is not None:
        return None
    names = ("input", "self", "mat_a"), ("mat2", "mat_b", "weight"), ("offs",)
    operands = [call.argument(place, *keywords) for place, keywords in enumerate(names)]
    if not all(map(is_tensor, operands)) or [value(each).dim() for each in operands] != [2, 3, 1]:
        return None
    return _Grouped(node, *operands)


def _branch(node: Node) -> tuple[_Grouped, slice] | None:
    """Returns the grouped matmul that this node is, or is a slice of, and those columns."""
    columns = columns_of(node)
    found = _grouped(columns.whole if columns else node)
    if not found or not columns:
        return found and (found, slice(None))
    _, start, step, count = columns
    return found, slice(start, start + step * count, step)


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    nominated: set[Node] = set()
    for node in list(module.graph.nodes):
        if node.target is quant_grouped_linear.OP:
            yield Candidate(node, functools.partial(lambda op: op, node))
        down = _grouped(node)
        if down is None or _limit(node):
            continue
        starts, region, pending = set(), set(), [down.x]
        while pending:
            each = pending.pop()
            if _branch(each):
                starts.add(each)
            elif each not in region and conditions.same_shape(
                value(each).shape, value(down.x).shape
            ):
                region.add(each)
                pending += filter(is_tensor, each.all_input_nodes)
        # With biases, the matmul is read by something other than its slices.
        if len(starts) == 2 and not any(map(_has_bias, starts)):
            yield Candidate(node, functools.partial(_rewrite, down, sorted(starts), region))
            nominated |= {node, *(found[0].node for found in map(_branch, starts) if found)}
    for node in list(module.graph.nodes):
        if node not in nominated and (alone := _grouped(node)) and not obstacle(node):
            yield Candidate(node, functools.partial(_rewrite_alone, alone))


def _limit(node: Node) -> str | None:
    if value(node).requires_grad:
        return "its experts need gradients"
    if value(node).is_cuda and not known(value(node).shape[0] <= experts.MOST_GPU_ROWS):
        return f"its experts may get more than {experts.MOST_GPU_ROWS} rows, on a GPU"
    return None


def obstacle(node: Node) -> str | None:
    """Why a grouped matmul cannot become an op even by itself."""
    if not (found := _grouped(node)):
        return "it has a bias argument, or is no product of rows and a stack of weights"
    out, x, weight, offsets = map(value, found)
    if not conditions.are_plain(found) or not conditions.is_dense(out):
        return "it has a tensor subclass, or its result is not contiguous"
    if not x.dtype == weight.dtype == out.dtype or offsets.dtype != torch.int32:
        return "its operands' dtypes differ, or its offsets are not int32"
    return _limit(node)


def _has_bias(start: Node) -> bool:
    columns = columns_of(start)
    calls = map(read, (columns.whole if columns else start).users)
    return any(c.name == "add" and is_tensor(c.input) and is_tensor(c.other) for c in calls)


def _rewrite(down: _Grouped, starts: list[Node], reached: set[Node]) -> Node:
    branches = list(filter(None, map(_branch, starts)))
    first, second = (matmul for matmul, _ in branches)
    region: set[Node] = set()
    for node in sorted(reached):
        if not {*starts, *region}.isdisjoint(node.all_input_nodes):
            region.add(node)
    operands = [each for matmul in (first, second, down) for each in matmul[1:]]
    out = value(down.node)
    conditions.require_plain([*operands, *region])
    conditions.require_kernels_for(out)
    require(first.x is second.x, "its gate and up projections read different inputs")
    require(first.offsets is second.offsets is down.offsets, "its matmuls' offsets differ")
    require(value(down.offsets).dtype == torch.int32, "its offsets are not int32")
    weights = first.x, first.weight, second.weight, down.weight
    require(all(value(each).dtype == out.dtype for each in weights), "its operands' dtypes differ")
    require(conditions.is_dense(out), "its result is not contiguous")
    require(down.x in region, "its gate and up projections do not meet")
    if first.node is second.node:
        # A step in place on one would change the other.
        spans = [range(c.start, c.stop, c.step) for _, c in branches if c != slice(None)]
        require(len(spans) == 2 and set(spans[0]).isdisjoint(spans[1]), "its gate and up overlap")
    found = gating.recognise(starts, region)
    require_elementwise(region, [*starts, down.node])
    nodes = Reader(out).nodes_between([first.x, *weights, down.offsets], down.node)
    conditions.require_private(nodes, down.node)
    conditions.require_no_writes(nodes)

    def rows_of(matmul: _Grouped, columns: slice) -> Node:
        weight = editing.add_call("transpose", matmul.weight, 1, 2)
        return editing.add_call(operator.getitem, weight, (slice(None), columns))

    with down.node.graph.inserting_before(down.node):
        gate, up = rows_of(*branches[found.gate]), rows_of(*branches[1 - found.gate])
        last = editing.add_call("transpose", down.weight, 1, 2)
    args = first.x, gate, up, last, down.offsets, *found.gating
    return editing.replace(nodes, experts.OP, args)


def _rewrite_alone(found: _Grouped) -> Node:
    conditions.require_kernels_for(value(found.node))
    with found.node.graph.inserting_before(found.node):
        weight = editing.add_call("transpose", found.weight, 1, 2)
    return editing.replace([found.node], grouped_linear.OP, (found.x, weight, found.offsets, None))
