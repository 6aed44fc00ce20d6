"""quant_gated_mlp: the launches of gated_mlp, on quant_linear's kernels."""

from typing import Any

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import quant_linear, routing
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import quant_gated_mlp
from fxweld.ops.quant_gated_mlp import Arguments
from fxweld.shapes import Buffer, row_count


def plan(*args: Any, invariant: bool = False) -> Plan:
    a = Arguments.of(*args)
    depth, width, features = a.x.shape[-1], a.gate.codes.shape[0], a.down.codes.shape[0]
    routes = [
        routing.quantized_route(a.x, layer, depth, True, invariant) for layer in (a.gate, a.up)
    ]
    routes.append(routing.quantized_route(a.x, a.down, width, invariant=invariant))
    band = min(route.band for route in routes)
    dense = quant_linear.dense_for(a.x, band, (width, depth), (features, width))
    hidden, out = (Buffer((row_count(a.x), size), a.x.dtype) for size in (width, features))
    note = quant_linear.note(a.x, band, [a.gate, a.up, a.down], routes)
    return Plan([routing.scratch_for(*routes), dense, hidden, hidden, out], note, band)


def launch_on_gpu(target: Target, *args: Any, tail: Any = None) -> None:
    from fxweld.kernels.gpu.matmul import gemv, quant_gemv
    from fxweld.kernels.gpu.training import steps

    *inputs, scratch, dense, hidden, spare, out, band = args
    a = Arguments.of(*inputs)
    gating = gemv.Gating(a.activation, a.gate_ramp, a.up_ramp)
    if len(a.x) > band:
        quant_gemv.by_library(a.x, a.gate, dense, hidden)
        quant_gemv.by_library(a.x, a.up, dense, spare)
        steps.gate(*gating, hidden, spare, hidden)
    else:
        quant_gemv.stream(target, a.x, [a.gate, a.up], gating, scratch, hidden)
    quant_linear.launch_on_gpu(target, hidden, *a.down, scratch, dense, out, band, tail=tail)


LOWERING = Lowering(
    quant_gated_mlp.OP,
    quant_gated_mlp.OUT_OP,
    quant_gated_mlp.check,
    plan,
    launch_on_gpu,
    keeps_strides=True,
)
