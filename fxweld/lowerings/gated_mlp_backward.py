"""gated_mlp_backward: three matrices of scratch serve each chunk of tokens in turn.

    gate, up, d_hidden      -- one launch, in place -->      d_gate, d_up, hidden

The matmuls before it fill them, and those after it add to the gradients.
"""

from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import chunks
from fxweld.lowerings import gated_mlp_forward as forward
from fxweld.lowerings.chunks import Multiplier, Total, matrix_in
from fxweld.lowerings.gated_mlp_forward import Chunk, as_rows
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import gated_mlp_backward as op
from fxweld.ops.gated_mlp_backward import Arguments
from fxweld.shapes import Buffer, row_count
from fxweld.torch_private import known

# These gradients have a row for each token. The others are sums over the tokens.
_BY_TOKEN = ("x", "gate_low", "up_low")


def _clamp_has_flat_corners() -> bool:
    """Whether clamp has no slope just at a bound. That differs between versions of torch."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        return not x.clamp(max=1).grad_fn(x.detach())  # type: ignore[misc, operator]


_FLAT_CORNERS = _clamp_has_flat_corners()


def _plan(target: Target | None, b: Arguments) -> Plan:
    x, summed = b.forward.x, [t for name, t in b.wanted.items() if name not in _BY_TOKEN]
    is_one_chunk = known(row_count(x) <= forward.chunk_length(target, x))
    sums = Buffer((0 if is_one_chunk else sum(map(Total.sums_size, summed)),), torch.float32)
    results = [Buffer(tensor.shape, tensor.dtype) for tensor in b.wanted.values()]
    scratch = forward.scratch(target, b.forward, is_backward=True) | {"sums": sums}
    return Plan(scratch, results, chunks.note(target, x))


def _launch(b: Arguments, call: Call) -> None:
    outs = dict(zip(b.wanted, call.results, strict=True))
    rows = {name: as_rows(outs.pop(name)) for name in _BY_TOKEN if name in outs}
    a = forward.with_rows(b.forward)
    b = Arguments(a, as_rows(b.grad), as_rows(b.low_grad), as_rows(b.gate), as_rows(b.up), b.needed)
    spans = list(chunks.spans(len(a.x), forward.chunk_length(call.target, a.x)))
    totals = chunks.totals(Multiplier(call), outs, call.scratch["sums"], len(spans))
    for span in spans:
        chunk = Chunk(a, span, call)
        d_gate, d_up, hidden = chunk.matrices
        _through_gating(chunks.steps_for(call.target), b, chunk, d_gate, d_up, hidden)
        _add_down_gradients(b, chunk, hidden, totals)
        for name, gradient in (("gate", d_gate), ("up", d_up)):
            _add_branch_gradients(name, chunk, gradient, rows, totals)


def _through_gating(
    steps: ModuleType, b: Arguments, chunk: Chunk, d_gate: Tensor, d_up: Tensor, hidden: Tensor
) -> None:
    a, gate, up = b.forward, d_gate, d_up
    if b.gate is None:
        chunk.project(gate, up)
    else:
        gate, up = chunk.of(b.gate).contiguous(), chunk.of(b.up).contiguous()
    down = chunk.multiply.matrix(chunk.layers["down"], hidden.shape[1])
    if a.down_a is None:
        chunk.multiply(chunk.of(b.grad), down, hidden)
    else:
        is_direct = chunk.wide.dtype == hidden.dtype and chunk.mask is None
        by_adapter = hidden if is_direct else matrix_in(chunk.wide, *chunk.shape)
        chunk.multiply(chunk.of(b.low_grad), a.down_a, by_adapter)
        if by_adapter is not hidden:
            hidden.copy_(by_adapter if chunk.mask is None else by_adapter.mul_(chunk.mask))
        chunk.multiply(chunk.of(b.grad), down, hidden, hidden)
    steps.gate_backward(*a.gating, gate, up, d_gate, d_up, hidden, flat_corners=_FLAT_CORNERS)


def _add_down_gradients(
    b: Arguments, chunk: Chunk, hidden: Tensor, totals: dict[str, Total]
) -> None:
    if total := totals.get("down_weight"):
        total.add_product(chunk.of(b.grad).t(), hidden)
    if total := totals.get("down_bias"):
        total.add_rows(chunk.of(b.grad))
    if total := totals.get("down_a"):
        total.add_product(chunk.of(b.low_grad).t(), chunk.for_adapters(hidden, chunk.mask))


def _add_branch_gradients(
    name: str, chunk: Chunk, gradient: Tensor, rows: dict[str, Tensor], totals: dict[str, Total]
) -> None:
    low, b = (getattr(chunk.a, f"{name}_{part}") for part in ("low", "b"))
    if (d_x := chunk.of(rows.get("x"))) is not None:
        weight = chunk.multiply.matrix(chunk.layers[name], d_x.shape[1])
        chunk.multiply(gradient, weight, d_x, None if name == "gate" else d_x)
    if total := totals.get(f"{name}_weight"):
        total.add_product(gradient.t(), chunk.x)
    if total := totals.get(f"{name}_bias"):
        total.add_rows(gradient)
    if b is not None:
        gradient = chunk.for_adapters(gradient)
    if (d_low := chunk.of(rows.get(f"{name}_low"))) is not None:
        chunk.multiply(gradient, b, d_low)
    if total := totals.get(f"{name}_b"):
        total.add_product(gradient.t(), chunk.of(low))


LOWERING = Lowering(op.OP, op.OUT_OP, Arguments.of, op.check, _plan, _launch, serves_cpu=True)
QUANT_LOWERING = replace(LOWERING, op=op.QUANT_OP, out_op=op.QUANT_OUT_OP, keeps_strides=True)
