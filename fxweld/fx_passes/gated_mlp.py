"""A gated MLP becomes one op.

    gate = linear(x, wg)     up = linear(x, wu)          (or the two halves of one projection)
    y = linear(activation(gate) * up, wd)

        ->      y = fxweld.gated_mlp(x, wg, wu, wd, ...)

Any product of two projections is a candidate. gating.py recognises the activation, and adapters.py
recognises LoRA. With LoRA or with gradients, the op is gated_mlp_forward. Each has a form for
three calls of quant_linear, and gated_mlp one for three prepacked layers.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxweld import operands
from fxweld.fx_passes import adapters, gating, prepacked, projections
from fxweld.fx_passes.adapters import Adapter, DownAdapter
from fxweld.fx_passes.branches import Branch, Branches
from fxweld.fx_passes.projections import Projection, QuantProjection
from fxweld.graph import conditions, editing, effects
from fxweld.graph.calls import label, preserves_values, read, value
from fxweld.graph.conditions import Candidate, Declined, Settings, require
from fxweld.operands import Matmul, Quantized
from fxweld.ops import gated_mlp_forward, matmul
from fxweld.torch_private import known, same_size

# A branch's rows of a merged projection: a chunk's index, a strided slice, or None for all.
_Half = int | slice | None
_RECOMPUTES = "saves memory by computing gate and up again, which `recompute=False` does not"


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    branches, inputs = Branches(module.graph), prepacked.PackedInputs(module.graph)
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
        layers = [down, *(branches.starts[origin].projection for origin in origins)]
        if settings.runs_eagerly and _leaves_to_add_lora(filter(None, layers)):
            continue
        if down or (len(sources) == 1 and activated):
            rewrite = functools.partial(_rewrite, branches, product, down, inputs, settings)
            yield Candidate(product, rewrite)


def _leaves_to_add_lora(layers: Iterable[Projection]) -> bool:
    """In inference, projections and `add_lora` keep a decode step one call, and our op does not."""
    ends = [value(adapter.result) for adapter in map(adapters.find, layers) if adapter]
    return bool(ends) and not any(each.requires_grad for each in ends)


def _down_projection(branches: Branches, product: Node) -> Projection | None:
    pending, found = [product], []
    for node in pending:
        for user in node.users:
            if user in branches.by_matmul and branches.by_matmul[user].x is node:
                found.append(branches.by_matmul[user])
            elif branches.origins.get(user) == branches.origins[product] and user not in pending:
                pending.append(user)
    # The first half of its LoRA reads the product too.
    return max(found, key=lambda each: adapters.find(each) is not None, default=None)


@dataclass(frozen=True)
class _Match:
    nodes: set[Node]
    branches: list[tuple[Projection, Adapter | None, _Half]]  # gate, then up
    down: Projection
    down_adapter: DownAdapter | None
    gating: gating.Found

    @property
    def layers(self) -> list[Projection]:
        return [*(projection for projection, _, _ in self.branches), self.down]

    @property
    def adapted(self) -> list[Node]:
        """A result of each adapter."""
        results = [adapter.b.result for _, adapter, _ in self.branches if adapter]
        return [*results, self.down_adapter.a.result] if self.down_adapter else results

    @property
    def adapter_dtype(self) -> torch.dtype:
        """The op computes all its adapters in one dtype."""
        widens = any(adapter and adapter.needs_range for _, adapter, _ in self.branches)
        return torch.float32 if widens else value(self.adapted[0]).dtype


def _rewrite(
    branches: Branches,
    product: Node,
    down: Projection | None,
    inputs: prepacked.PackedInputs,
    settings: Settings,
) -> Node:
    if down is None:
        raise Declined("its product does not feed a down projection")
    match = _prove(branches, product, down)
    ends = [match.down, match.down_adapter.a] if match.down_adapter else [match.down]
    results = [end.result for end in ends]
    # One result may be read before the other is made.
    place = min(
        max(match.nodes),
        *(user for result in results for user in result.users),
        product.graph.output_node(),
    )
    require(
        all(operand < place for end in ends for operand in end.operands[1:]),
        "one of its weights is made after its LoRA's result is read",
    )
    trained = [result for result in results if value(result).requires_grad]
    with product.graph.inserting_before(place):
        x = match.layers[0].add_x(bool(trained))
        whole = {p: p.add_projection() for p in dict.fromkeys(match.layers)}
        is_plain, note = not (trained or match.adapted), None
        if is_plain and all(map(prepacked.is_requested, whole)) and not settings.batch_invariant:
            whole, note = inputs.add_to(whole)
        halves = [_half_of_layer(whole[p], half) for p, _, half in match.branches]
        mlp = Matmul(x, [*halves, whole[match.down]], match.gating.gating)
        if is_plain:
            op = matmul.op_for(mlp)
            return editing.replace(match.nodes, op.op, op.flatten(mlp), note)
        args = _add_arguments(match, mlp)._replace(keep=bool(trained) and not settings.recompute)
        remarks = {
            "with LoRA": match.adapted,
            "keeps its pre-activations": args.keep,
            _RECOMPUTES: trained and not args.keep,
            "keeps the mask of its LoRA's dropout": trained and args.down_mask,
        }
        note = "; ".join(remark for remark, holds in remarks.items() if holds) or None
        fused = editing.add_op(args.op, args.flat, max(trained or results), note)
        new = [editing.add_call(operator.getitem, fused, i) for i in range(len(results))]
        if match.down_adapter:
            new[1] = match.down_adapter.add_rescaled(new[1])
    editing.substitute_each(match.nodes, dict(zip(results, new, strict=True)))
    return fused


def _prove(branches: Branches, product: Node, down: Projection) -> _Match:
    origins = sorted(branches.origins[product])
    require(len(origins) == 2, "its gate or up is a sum of more than one projection and one LoRA")
    pair = [branches.starts[origin] for origin in origins]
    # They are read again, because an earlier MLP's op may since have become their input.
    first, second, down = (_reread(p) for p in (pair[0].projection, pair[1].projection, down))
    out = value(down.result)
    quantized = [isinstance(each, QuantProjection) for each in (first, second, down)]
    if any(quantized):
        require(all(quantized), "only some of its projections are quantized")
        conditions.require_plain(n for p in (first, second, down) for n in p.operands)
    for projection in () if any(quantized) else (first, second, down):
        projection.prove()

    region = branches.region(down.x)
    nodes = {*first.nodes, *second.nodes, *pair[0].views, *pair[1].views, *region, *down.nodes}
    *own_adapters, on_down = map(adapters.find, (first, second, down))
    for branch, projection, adapter in zip(pair, (first, second), own_adapters, strict=True):
        require((adapter or projection).result is branch.whole, "its LoRA belongs to another MLP")
        if adapter:
            adapter.prove()
            require(value(projection.result).dtype == out.dtype, "its projections' dtypes differ")
            nodes.update(adapter.nodes)
    down_adapter = DownAdapter.of(on_down, down.x) if on_down else None
    last = [down, down_adapter.a] if down_adapter else [down]
    nodes.update(down_adapter.nodes if down_adapter else ())

    conditions.require_plain(region)
    found = gating.recognise(origins, region)
    conditions.require_private(nodes, *(projection.result for projection in last))
    inputs = [node for projection in last for node in projection.operands[1:]]
    inputs += [node for adapter in own_adapters if adapter for node in adapter.b.operands]
    require(nodes.isdisjoint(inputs), "an intermediate is also a weight, a bias or a LoRA's input")
    copies_of_x = _same_values(first.x, second.x)
    conditions.require_no_writes(nodes | set(copies_of_x or ()))
    require(copies_of_x is not None, "its gate and up projections read different inputs")
    require_elementwise(region, [*origins, down.result])
    require(
        conditions.same_shape(value(first.x).shape[:-1], out.shape[:-1]),
        "its leading axes change between the projections",
    )
    merged = first.result is second.result
    require(merged or not any(b.views for b in pair), "its gate or up is a slice of a projection")
    halves: list[_Half] = _halves(*pair) if merged else [None, None]

    both = list(zip((first, second), own_adapters, halves, strict=True))
    match = _Match(nodes, [both[found.gate], both[1 - found.gate]], down, down_adapter, found)
    packed = set(map(prepacked.is_requested, match.layers))
    if True in packed and not (out.requires_grad or match.adapted):
        apart = "so each prepacked layer runs as its own GEMV"
        require(len(packed) == 1, f"only some of its layers are prepacked, {apart}")
        require(
            not merged or (isinstance(halves[0], int) and prepacked.has_halves(first)),
            f"its gate and up cannot be told apart in their packed copy, {apart}",
        )
    dtypes = {value(result).dtype for result in match.adapted}
    require(
        dtypes <= {out.dtype} or dtypes == {torch.float32},
        "its LoRAs are neither all in float32 nor all in its own dtype",
    )
    return match


def _half_of_layer(p: operands.Projection[Node], half: _Half) -> operands.Projection[Node]:
    names = ("codes", "scales", "zeros") if isinstance(p.weight, Quantized) else p.weight._fields
    by_row: dict[str, Any] = {name: _half(getattr(p.weight, name), half) for name in names}
    return p._replace(weight=p.weight._replace(**by_row), bias=_half(p.bias, half))


def _add_arguments(match: _Match, mlp: Matmul[Node]) -> gated_mlp_forward.Arguments:
    """Adds the adapters' operands to the graph, and returns gated_mlp_forward's, as nodes."""
    names = "activation", "gate_ramp", "up_ramp"
    args: dict[str, Any] = dict(zip(names, match.gating.gating, strict=True), x=mlp.x)
    args["tables"] = [each for p in mlp.projections for each in matmul.tables_of(p)]
    for name, p in zip(("gate", "up", "down"), mlp.projections, strict=True):
        args[f"{name}_weight"], args[f"{name}_bias"] = p.weight[0], p.bias
    for name, (_, adapter, half) in zip(("gate", "up"), match.branches, strict=True):
        if adapter:
            low, b = adapter.add_low_and_b(match.adapter_dtype)
            args[f"{name}_low"], args[f"{name}_b"] = low, _half(b, half)
    if match.down_adapter:
        down_a = match.down_adapter.a.add_weight_and_bias()[0]
        args["down_a"] = editing.cast(down_a, match.adapter_dtype)
        args["down_mask"] = match.down_adapter.add_mask(mlp.x, args["gate_weight"])
    return gated_mlp_forward.Arguments(**args)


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
    alike = all(map(preserves_values, calls)) and not any(call.in_place for call in calls)
    if not alike or value(a).dtype != value(b).dtype or value(a).device != value(b).device:
        return None
    if calls[0].name != calls[1].name or not conditions.same_shape(value(a).shape, value(b).shape):
        return None
    earlier = _same_values(calls[0].input, calls[1].input)
    return None if earlier is None else [*earlier, a, b]


def require_elementwise(region: set[Node], projected: list[Node]) -> None:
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
        require(not effects.are_reshaped([node]), "an intermediate is reshaped in place")
        for operand in node.all_input_nodes if not preserves_values(call) else ():
            require(
                not isinstance(value(operand), torch.Tensor)
                or conditions.same_shape(value(operand).shape, tensor.shape),
                f"{label(node)} broadcasts an intermediate",
            )


def _halves(a: Branch, b: Branch) -> list[_Half]:
    """Returns which half of a merged projection each branch is."""
    total = value(a.whole).shape[-1]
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


def _half(tensor: Node | None, part: _Half) -> Node | None:
    if tensor is None or part is None:
        return tensor
    whole = editing.add_call("chunk", tensor, 2) if isinstance(part, int) else tensor
    return editing.add_call(operator.getitem, whole, part)
