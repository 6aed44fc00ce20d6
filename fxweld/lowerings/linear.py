"""linear: one pass over the weight inside the band, and the library's matmul above it."""

from typing import Any

from torch import Tensor

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import routing
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import linear
from fxweld.shapes import Buffer, row_count


def plan(x: Tensor, weight: Tensor, bias: Tensor | None, invariant: bool = False) -> Plan:
    route = routing.route(x, weight, invariant=invariant)
    out = Buffer((row_count(x), weight.shape[0]), x.dtype)
    return Plan([routing.scratch_for(route), out], routing.note(x, route.band, route), route.band)


def launch_on_gpu(
    target: Target,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scratch: Tensor,
    out: Tensor,
    band: int,
    tail: Any = None,
) -> None:
    from fxweld.kernels.gpu.attention import rope
    from fxweld.kernels.gpu.matmul import gemv

    layer = gemv.Layer(weight, bias)
    if len(x) > band:
        gemv.by_library(x, layer, out)
        rope.apply_tail(out, tail)
    else:
        gemv.stream(target, x, [layer], None, scratch, out, tail=tail)


LOWERING = Lowering(linear.OP, linear.OUT_OP, linear.check, plan, launch_on_gpu)
