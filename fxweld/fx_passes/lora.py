"""Trains LoRA with no fp32 copy of an activation, where no compiler follows to fuse such copies.

    y = (base + linear(linear(x.float(), a), b) * scaling).bfloat16()

        narrow_lora ->      y = base + linear(linear(x, a.bfloat16()), b.bfloat16()) * scaling
        lora        ->      y = fxweld.product(low * scaling, b.T, base)

The first makes the casts that autocast would. bf16 has fp32's range, and sums stay in fp32. The
MLP's pass runs between the two, and takes in its own adapters.
"""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.fx_passes import adapters, projections
from fxweld.fx_passes.adapters import Adapter
from fxweld.graph import conditions, editing
from fxweld.graph.calls import is_tensor, read, value
from fxweld.graph.conditions import Candidate, Settings, require
from fxweld.graph.spellings import Reader
from fxweld.ops import product

_NARROW = torch.bfloat16
# A projection of fewer columns than this reads and writes more than it multiplies.
_MOST_RANK = 256


def _trained(module: GraphModule, settings: Settings) -> Iterator[Node]:
    for node in list(module.graph.nodes) if settings.runs_eagerly else ():
        if is_tensor(node) and not torch_private.is_erased(node) and value(node).requires_grad:
            yield node


def narrowing(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for node in _trained(module, settings):
        adapter = (base := projections.find(node)) and adapters.find(base)
        if not base or not adapter or adapter.a.bias or adapter.b.bias:
            continue
        is_wide = value(adapter.a.weight).dtype == value(adapter.b.weight).dtype == torch.float32
        if is_wide and value(base.result).dtype == value(adapter.result).dtype == _NARROW:
            yield Candidate(node, functools.partial(_narrow, base.result, adapter))


def _prove(base: Node, adapter: Adapter, nodes: set[Node]) -> None:
    adapter.prove()
    conditions.require_plain([base])
    conditions.require_private(nodes, adapter.result)
    conditions.require_no_writes(nodes)
    require(not any(read(node).in_place for node in nodes), "its LoRA is added in place")


def _narrow(base: Node, adapter: Adapter) -> Node:
    nodes, wide = {*adapter.a.nodes, *adapter.nodes}, adapter.a.x
    adapter.a.prove()
    _prove(base, adapter, nodes)
    x = Reader(value(base)).uncast(wide)
    passed = Reader(value(base)).nodes_between([x], wide)
    conditions.require_no_writes(nodes | passed)
    with base.graph.inserting_before(adapter.result):
        y = editing.cast(x, _NARROW)
        for half in (adapter.a, adapter.b):
            y = editing.add_call(F.linear, y, editing.cast(half.add_weight_and_bias()[0], _NARROW))
            y.meta = {**half.result.meta, **y.meta}
        for name, number in adapter.scaling:
            y = editing.add_call(name, y, number)
        result = editing.add_call("add", base, y)
    editing.substitute(nodes, result)
    editing.prune(passed)
    return result


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for node in _trained(module, settings):
        if not (adapter := adapters.added_to(node)) or adapter.b.bias or adapter.needs_range:
            continue
        low, out = value(adapter.b.x), value(adapter.result)
        is_narrow = torch_private.hint(low.shape[-1]) < min(_MOST_RANK + 1, out.shape[-1])
        is_dense = low.dim() > 1 and conditions.is_dense(out)
        if (
            is_narrow
            and is_dense
            and value(node).dtype == value(adapter.b.result).dtype == out.dtype
        ):
            yield Candidate(adapter.b.result, functools.partial(_rewrite, node, adapter))


def _rewrite(base: Node, adapter: Adapter) -> Node:
    _prove(base, adapter, set(adapter.nodes))
    with base.graph.inserting_before(adapter.result):
        low, b = adapter.add_low_and_b(value(base).dtype)
        rows, addend = (editing.add_call("flatten", each, 0, -2) for each in (low, base))
        op = editing.add_op(product.OP, (rows, editing.add_call("t", b), addend), adapter.result)
        result = editing.add_call("view_as", op, base)
    editing.substitute(adapter.nodes, result)
    return op
