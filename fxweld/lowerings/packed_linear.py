"""packed_linear: x is shuffled into scratch and meets the twin; above the band, the weight."""

import torch
from torch import Tensor

from fxweld.formats.layouts import layout_for
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import routing
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import packed_linear
from fxweld.shapes import SMALL_M, Buffer, row_count


def plan(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None) -> Plan:
    layout, route = layout_for(weight), routing.route(x, weight, "packed")
    on_cpu = targets.target_of(x.device) is None
    # The CPU widens x as it shuffles it, and never splits K.
    shuffled = Buffer(
        (SMALL_M, layout.padded(*weight.shape)[1]), torch.float32 if on_cpu else x.dtype
    )
    partials = Buffer((0,), torch.float32) if on_cpu else routing.scratch_for(route)
    out = Buffer((row_count(x), weight.shape[0]), x.dtype)
    note = "; ".join(filter(None, ["prepacked", routing.note(x, route.band, route)]))
    return Plan([shuffled, partials, out], note, route.band)


def launch_on_gpu(
    target: targets.Target,
    x: Tensor,
    packed: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shuffled: Tensor,
    partials: Tensor,
    out: Tensor,
    band: int,
) -> None:
    from fxweld.kernels.gpu.matmul import gemv

    if len(x) > band:
        gemv.by_library(x, gemv.Layer(weight, bias), out)
    else:
        twin = gemv.Layer(packed.view(x.dtype), bias)
        fragments = gemv.Fragments(layout_for(weight).name, shuffled)
        gemv.stream(target, x, [twin], None, partials, out, fragments=fragments)


LOWERING = Lowering(
    packed_linear.OP, packed_linear.OUT_OP, packed_linear.check, plan, launch_on_gpu
)
