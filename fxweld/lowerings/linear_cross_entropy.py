"""linear_cross_entropy: each chunk of the vocabulary is a matmul into scratch, then one launch.

Chunks of the vocabulary, not of tokens: so the weight's gradient is written once, and the running
sum in fp32 is only as large as x.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target, target_of
from fxweld.lowerings import chunks
from fxweld.lowerings.chunks import Multiplier, Total, matrix_in
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import linear_cross_entropy as op
from fxweld.ops.linear_cross_entropy import Arguments
from fxweld.shapes import Buffer


def _scratch(a: Arguments) -> list[Buffer]:
    columns = torch.sym_min(a.weight.shape[0], chunks.least_length(a.x))
    return [chunks.workspace_for(a.x, a.weight), Buffer((a.x.shape[0] * columns,), a.x.dtype)]


def plan(*args: Any) -> Plan:
    a = Arguments(*args)
    results = [Buffer((a.x.shape[0], *last), torch.float32) for last in ((), (2,))]
    return Plan([*_scratch(a), *results], chunks.note(a.x), results=len(results))


def backward_plan(*args: Any) -> Plan:
    a, wanted = Arguments(*args[:-3]), op.wanted(args)
    sums = Buffer((Total.sums_size(a.x) if "x" in wanted else 0,), torch.float32)
    results = [Buffer(tensor.shape, tensor.dtype) for tensor in wanted.values()]
    return Plan([*_scratch(a), sums, *results], chunks.note(a.x), results=len(results))


def _spans(a: Arguments) -> list[slice]:
    return list(chunks.spans(len(a.weight), chunks.least_length(a.x)))


def _logits(a: Arguments, multiply: Multiplier, scratch: Tensor) -> Iterator[tuple[Any, ...]]:
    """Each span, and the arguments that both steps take for it: first, its logits."""
    if target_of(a.x.device) is None:
        a = a._replace(scale=float(a.scale), cap=None if a.cap is None else float(a.cap))
    meaning = a.target.contiguous(), a.ignore_index, a.scale, a.cap
    for span in _spans(a):
        logits = matrix_in(scratch, len(a.x), span.stop - span.start)
        multiply.project(a.x, a.weight[span], None if a.bias is None else a.bias[span], logits)
        yield span, (logits, span.start, *meaning)


def launch(target: Target | None, *args: Any) -> None:
    *inputs, workspace, scratch, (losses, statistics) = args
    a, steps = Arguments(*inputs), chunks.steps_for(target)
    for _, logits in _logits(a, Multiplier(workspace), scratch):
        steps.loss(*logits, len(a.weight), statistics, losses)


def backward_launch(target: Target | None, *args: Any) -> None:
    *inputs, workspace, scratch, sums, results = args
    a, (statistics, grad, _) = Arguments(*inputs[:-3]), inputs[-3:]
    steps, multiply = chunks.steps_for(target), Multiplier(workspace)
    outs = dict(zip(op.wanted(inputs), results, strict=True))
    d_weight, d_bias = outs.pop("weight", None), outs.pop("bias", None)
    d_x = chunks.totals(multiply, outs, sums, len(_spans(a))).get("x")
    for span, logits in _logits(a, multiply, scratch):
        steps.loss_backward(*logits, statistics.contiguous(), grad)
        gradient = logits[0]
        if d_x:
            d_x.add_product(gradient, a.weight[span])
        if d_weight is not None:
            multiply(gradient.t(), a.x, d_weight[span])
        if d_bias is not None:
            torch.sum(gradient, 0, out=d_bias[span])


LOWERING = Lowering(op.OP, op.OUT_OP, op.check, plan, launch, serves_cpu=True)
BACKWARD_LOWERING = Lowering(
    op.BACKWARD_OP,
    op.BACKWARD_OUT_OP,
    op.backward_check,
    backward_plan,
    backward_launch,
    serves_cpu=True,
)
