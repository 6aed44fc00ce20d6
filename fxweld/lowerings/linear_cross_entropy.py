"""linear_cross_entropy: each chunk of the vocabulary is a matmul into scratch, then one launch.

It chunks the vocabulary and not the tokens, so the weight's gradient is written once, and the
running sum in fp32 is only as large as x.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fxweld.formats.quantized import select_rows
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import chunks
from fxweld.lowerings.chunks import Multiplier, Total, matrix_in
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.operands import Dense, Projection, Quantized
from fxweld.ops import linear_cross_entropy as op
from fxweld.ops.linear_cross_entropy import Arguments, BackwardArguments
from fxweld.shapes import Buffer, sym_min
from fxweld.torch_private import known


def _rows_of(a: Arguments, span: slice) -> Projection:
    ((weight, bias, activations),), rows = a.head.projections, operator.itemgetter(span)
    part = select_rows(weight, rows) if isinstance(weight, Quantized) else Dense(rows(a.weight))
    return Projection(part, None if bias is None else rows(bias), activations)


def _plan(target: Target | None, a: Arguments, is_backward: bool = False) -> Plan:
    columns = sym_min(a.weight.shape[0], chunks.least_length(target))
    logits = Buffer((a.x.shape[0] * columns,), a.x.dtype)
    scratch = chunks.scratch_for(target, a.head, is_backward) | {"logits": logits}
    if not known(scratch["dense"].shape[0] == 0):
        scratch["dense"] = Buffer((columns * a.x.shape[1],), a.x.dtype)
    return Plan(scratch, op.results(a), chunks.note(target, a.x))


def _backward_plan(target: Target | None, b: BackwardArguments) -> Plan:
    plan = _plan(target, b.forward, is_backward=True)
    sums = Buffer((Total.sums_size(b.forward.x) if "x" in b.wanted else 0,), torch.float32)
    results = [Buffer(tensor.shape, tensor.dtype) for tensor in b.wanted.values()]
    return Plan({**plan.scratch, "sums": sums}, results, plan.note)


def _spans(target: Target | None, a: Arguments) -> list[slice]:
    return list(chunks.spans(len(a.weight), chunks.least_length(target)))


def _logits(a: Arguments, call: Call) -> Iterator[tuple[slice, Tensor, tuple[object, ...]]]:
    """Each span of the vocabulary, its logits, and the arguments that follow them in a step."""
    if call.target is None:
        a = a._replace(scale=float(a.scale), cap=None if a.cap is None else float(a.cap))
    multiply, settings = Multiplier(call), (a.target.contiguous(), a.ignore_index, a.scale, a.cap)
    for span in _spans(call.target, a):
        logits = matrix_in(call.scratch["logits"], len(a.x), span.stop - span.start)
        multiply.project(a.x, _rows_of(a, span), logits)
        yield span, logits, (span.start, *settings)


def _launch(a: Arguments, call: Call) -> None:
    (losses, statistics), steps = call.results, chunks.steps_for(call.target)
    for _, logits, settings in _logits(a, call):
        steps.loss(logits, *settings, len(a.weight), statistics, losses)


def _backward_launch(b: BackwardArguments, call: Call) -> None:
    a, steps, multiply = b.forward, chunks.steps_for(call.target), Multiplier(call)
    outs = dict(zip(b.wanted, call.results, strict=True))
    d_weight, d_bias = outs.pop("weight", None), outs.pop("bias", None)
    d_x = chunks.totals(multiply, outs, call.scratch["sums"], len(_spans(call.target, a))).get("x")
    for span, gradient, settings in _logits(a, call):
        # The step overwrites the logits with their gradient.
        steps.loss_backward(gradient, *settings, b.statistics.contiguous(), b.grad)
        if d_x:
            d_x.add_product(gradient, multiply.matrix(_rows_of(a, span), a.x.shape[1]))
        if d_weight is not None:
            multiply(gradient.t(), a.x, d_weight[span])
        if d_bias is not None:
            torch.sum(gradient, 0, out=d_bias[span])


LOWERING = Lowering(op.OP, op.OUT_OP, Arguments.read, op.check, _plan, _launch, serves_cpu=True)
BACKWARD_LOWERING = Lowering(
    op.BACKWARD_OP,
    op.BACKWARD_OUT_OP,
    BackwardArguments.of,
    op.backward_check,
    _backward_plan,
    _backward_launch,
    serves_cpu=True,
)
QUANT_LOWERING = replace(LOWERING, op=op.QUANT_OP, out_op=op.QUANT_OUT_OP, keeps_strides=True)
QUANT_BACKWARD_LOWERING = replace(
    BACKWARD_LOWERING, op=op.QUANT_BACKWARD_OP, out_op=op.QUANT_BACKWARD_OUT_OP, keeps_strides=True
)
