"""experts and grouped_linear: the GEMVs of gated_mlp and linear, over the experts that have rows.

On a CPU, an expert with more than `max_rows` rows falls back to ATen's matmul. On a GPU the kernel
reads the offsets, so that the replay of a CUDA graph follows the routing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxweld.formats.format import may_fall_back
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import matmul
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.operands import Dense, Gating, Matmul, Projection
from fxweld.ops import experts, grouped_linear
from fxweld.ops.experts import Arguments
from fxweld.shapes import Buffer


def _grouped_plan(
    target: Target | None, x: Tensor, weights: Sequence[Tensor], gating: Gating | None
) -> Plan:
    out = Buffer((x.shape[0], weights[-1].shape[1]), x.dtype)
    if target:
        return Plan({}, [out], f"untuned on {target.name}", max_rows=0)
    first = [Projection(Dense(w.as_strided(w.shape[1:], w.stride()[1:]))) for w in weights]
    route, note = matmul.route(None, Matmul(x, first, gating)), None
    if not route.max_rows or may_fall_back(x, route.max_rows):
        note = f"ATen fallback for an expert with more than {route.max_rows} rows"
    return Plan({"scratch": Buffer((route.floats,), torch.float32)}, [out], note, route.max_rows)


def _plan(target: Target | None, a: Arguments) -> Plan:
    plan = _grouped_plan(target, a.x, a.weights, a.gating)
    hidden = Buffer((a.x.shape[0], a.up_weight.shape[1]), a.x.dtype)
    return plan._replace(scratch={**plan.scratch, "hidden": hidden, "spare": hidden})


def _launch(a: Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.matmul import gemv

    assert call.target
    hidden, out = call.scratch["hidden"], call.results[0]
    gemv.launch_grouped(call.target, a.x, a.weights[:2], a.offsets, a.gating, hidden)
    gemv.launch_grouped(call.target, hidden, a.weights[2:], a.offsets, None, out)


def _launch_one(a: grouped_linear.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.matmul import gemv

    assert call.target
    gemv.launch_grouped(call.target, a.x, [a.weight], a.offsets, None, call.results[0], a.bias)


LOWERING = Lowering(experts.OP, experts.OUT_OP, Arguments, experts.check, _plan, _launch)
LINEAR_LOWERING = Lowering(
    grouped_linear.OP,
    grouped_linear.OUT_OP,
    grouped_linear.Arguments,
    grouped_linear.check,
    lambda target, a: _grouped_plan(target, a.x, [a.weight], None),
    _launch_one,
)
