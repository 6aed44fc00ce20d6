"""gated_mlp: a gated pass over gate and up into `hidden`, then a plain pass over down.

Above the band, the library's matmuls fill `hidden` and `spare`, and one launch gates them.
"""

from typing import Any

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import linear, routing
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import gated_mlp
from fxweld.ops.gated_mlp import Arguments
from fxweld.shapes import Buffer, row_count


def plan(*args: Any, invariant: bool = False) -> Plan:
    a = Arguments(*args)
    routes = (
        routing.route(a.x, a.gate_weight, "gated", invariant),
        routing.route(a.x, a.up_weight, "gated", invariant),
        routing.route(a.x, a.down_weight, invariant=invariant),
    )
    band = min(route.band for route in routes)
    hidden = Buffer((row_count(a.x), a.gate_weight.shape[0]), a.x.dtype)
    out = Buffer((row_count(a.x), a.down_weight.shape[0]), a.x.dtype)
    buffers = [routing.scratch_for(*routes), hidden, hidden, out]
    return Plan(buffers, routing.note(a.x, band, *routes), band)


def launch_on_gpu(target: Target, *args: Any, tail: Any = None) -> None:
    from fxweld.kernels.gpu.matmul import gemv
    from fxweld.kernels.gpu.training import steps

    *inputs, scratch, hidden, spare, out, band = args
    a = Arguments(*inputs)
    gate, up = gemv.Layer(a.gate_weight, a.gate_bias), gemv.Layer(a.up_weight, a.up_bias)
    gating = gemv.Gating(a.activation, a.gate_ramp, a.up_ramp)
    if len(a.x) > band:
        gemv.by_library(a.x, gate, hidden)
        gemv.by_library(a.x, up, spare)
        steps.gate(*gating, hidden, spare, hidden)
    else:
        gemv.stream(target, a.x, [gate, up], gating, scratch, hidden)
    linear.launch_on_gpu(target, hidden, a.down_weight, a.down_bias, scratch, out, band, tail=tail)


LOWERING = Lowering(gated_mlp.OP, gated_mlp.OUT_OP, gated_mlp.check, plan, launch_on_gpu)
