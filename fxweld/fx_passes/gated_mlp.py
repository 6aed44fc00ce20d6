"""A gated MLP becomes one op.

    gate = linear(x, wg)     up = linear(x, wu)          (or the two halves of one projection)
    y = linear(activation(gate) * up, wd)

        ->      y = fxweld.gated_mlp(x, wg, wu, wd, ...)

A product of two projections nominates it. gating.py recognises the activation.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxweld.fx_passes import editing, gating, projections, proof, twins
from fxweld.fx_passes.branches import Branch, Branches
from fxweld.fx_passes.calls import label, read, reshapes_in_place, value
from fxweld.fx_passes.projections import Projection
from fxweld.fx_passes.proof import Candidate, Declined, require
from fxweld.ops import gated_mlp
from fxweld.ops.gated_mlp import Ramp
from fxweld.torch_private import known, same_size


def candidates(module: GraphModule) -> Iterator[Candidate]:
    branches = Branches(module.graph)
    for product, origins in branches.origins.items():
        call = read(product)
        if call.name != "mul" or not all(isinstance(a, Node) for a in (call.input, call.other)):
            continue
        left, right = (branches.origins.get(side) for side in (call.input, call.other))
        if not left or not right or left & right:
            continue
        down = _down_projection(branches, product)
        sources = {branches.starts[origin].projection.x for origin in origins}
        activated = not {call.input, call.other} <= origins
        if down or (len(sources) == 1 and activated):
            yield Candidate(product, functools.partial(_rewrite, branches, product, down))


def _down_projection(branches: Branches, product: Node) -> Projection | None:
    pending = [product]
    for node in pending:
        for user in node.users:
            if user in branches.by_matmul and branches.by_matmul[user].x is node:
                return branches.by_matmul[user]
            if branches.origins.get(user) == branches.origins[product] and user not in pending:
                pending.append(user)
    return None


def _rewrite(branches: Branches, product: Node, down: Projection | None) -> Node:
    if down is None:
        raise Declined("its product does not feed a down projection")
    origins = sorted(branches.origins[product])
    require(len(origins) == 2, "its gate or up is a sum of several projections, as with LoRA")
    pair = [branches.starts[origin] for origin in origins]
    # Read again, because an earlier MLP's op may since have become their input.
    first, second, down = (_reread(p) for p in (pair[0].projection, pair[1].projection, down))
    for projection in (first, second, down):
        projection.prove()
        require(not twins.is_requested(projection), "its layers are prepacked, and stream apart")

    region = branches.region(down.x)
    match = {*first.nodes, *second.nodes, *pair[0].views, *pair[1].views, *region, *down.nodes}
    proof.require_plain(region)
    found = gating.recognise(origins, region)
    proof.require_private(match, down.result)
    require(down.weight not in match, "an intermediate is also the down projection's weight")
    require(down.bias not in match, "an intermediate is also the down projection's bias")
    twin_inputs = _same_values(first.x, second.x)
    proof.require_no_writes(match | set(twin_inputs or ()))
    require(twin_inputs is not None, "its gate and up projections read different inputs")
    out = value(down.result)
    _require_elementwise(region, [*origins, down.result])
    require(
        proof.same_shape(value(first.x).shape[:-1], out.shape[:-1]),
        "its leading axes change between the projections",
    )
    merged = first.result is second.result
    require(merged or not any(map(_is_sliced, pair)), "its gate or up is a slice of a projection")
    parts = _halves(*pair) if merged else None

    with product.graph.inserting_before(down.result):
        x = editing.cast(first.x, out.dtype)
        if parts is None:
            layers = [first.add_weight_and_bias(), second.add_weight_and_bias()]
        else:
            weight, bias = first.add_weight_and_bias()
            layers = [(_half(weight, part), bias and _half(bias, part)) for part in parts]
        layers = [layers[found.gate], layers[1 - found.gate], down.add_weight_and_bias()]
    weights, biases = zip(*layers, strict=True)
    ramps = [None if r == Ramp() else list(r) for r in (found.gate_ramp, found.up_ramp)]
    return editing.replace(match, gated_mlp.OP, (x, *weights, *biases, found.activation, *ramps))


def _reread(projection: Projection) -> Projection:
    current = projections.find(projection.nodes[0]) if projection.result.users else None
    if current is None:
        raise Declined("one of its projections is unused, or belongs to another fused MLP")
    return current


def _same_values(a: Node, b: Node) -> list[Node] | None:
    """The nodes by which a and b are the same reshapes and casts of one tensor, if they are."""
    if a is b:
        return []
    calls = read(a), read(b)
    alike = all(map(gating.carries, calls)) and not any(call.in_place for call in calls)
    if not alike or value(a).dtype != value(b).dtype or value(a).device != value(b).device:
        return None
    if calls[0].name != calls[1].name or not proof.same_shape(value(a).shape, value(b).shape):
        return None
    earlier = _same_values(calls[0].input, calls[1].input)
    return None if earlier is None else [*earlier, a, b]


def _require_elementwise(region: set[Node], projected: list[Node]) -> None:
    out = value(projected[-1])
    require(all(value(n).dtype == out.dtype for n in projected), "its projections' dtypes differ")
    for node in region:
        tensor, call = value(node), read(node)
        reinterprets = call.name == "view" and tensor.dtype != value(call.input).dtype
        require(
            tensor.dtype in (out.dtype, torch.float32, torch.float64) and not reinterprets,
            f"{label(node)} turns an intermediate into {tensor.dtype}",
        )
        require(tensor.device == out.device, f"{label(node)} moves an intermediate")
        require(not any(map(reshapes_in_place, node.users)), "an intermediate is reshaped in place")
        for operand in node.all_input_nodes if not gating.carries(call) else ():
            require(
                not isinstance(value(operand), torch.Tensor)
                or proof.same_shape(value(operand).shape, tensor.shape),
                f"{label(node)} broadcasts an intermediate",
            )


def _is_sliced(branch: Branch) -> bool:
    return bool(branch.views)


def _halves(a: Branch, b: Branch) -> list[Any]:
    """Which half of a merged projection each branch is: a chunk's index, or a strided slice."""
    total = value(a.projection.result).shape[-1]
    spans = [span for span in (a.columns(), b.columns()) if span is not None]
    if len(spans) == 2:
        later = int(known(spans[1][0] == 0))
        (start, step, count), (next_start, next_step, next_count) = spans[later], spans[1 - later]
        if known(start == 0) and same_size(count, next_count) and same_size(2 * count, total):
            if known(step == 1) and known(next_step == 1) and same_size(next_start, count):
                return [later, 1 - later]
            if known(step == 2) and known(next_step == 2) and known(next_start == 1):
                return [slice(later, None, 2), slice(1 - later, None, 2)]
    raise Declined("its gate and up are not the two halves of their projection")


def _half(tensor: Node, part: int | slice) -> Node:
    whole = editing.add_call("chunk", tensor, 2) if isinstance(part, int) else tensor
    return editing.add_call(operator.getitem, whole, part)
