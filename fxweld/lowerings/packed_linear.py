"""packed_linear: x is shuffled into scratch and meets the twin; above the band, the weight."""

import torch
from torch import Tensor

from fxweld.kernels.gpu import targets
from fxweld.lowerings import routing
from fxweld.lowerings.lowering import Buffer, Lowering, Plan
from fxweld.ops import packed_linear
from fxweld.ops.library import BAND, row_count
from fxweld.weights.layouts import layout_for


def plan(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None) -> Plan:
    layout, route = layout_for(weight), routing.route(x, weight, "packed")
    on_cpu = targets.target_of(x.device) is None
    # The CPU widens x as it shuffles it, and never splits K.
    shuffled = Buffer((BAND, layout.padded(*weight.shape)[1]), torch.float32 if on_cpu else x.dtype)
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
    from fxweld.kernels.gpu import launch

    if len(x) > band:
        launch.by_library(x, launch.Layer(weight, bias), out)
    else:
        twin = launch.Layer(packed.view(x.dtype), bias)
        fragments = launch.Fragments(layout_for(weight).name, shuffled)
        launch.stream(target, x, [twin], None, partials, out, fragments=fragments)


LOWERING = Lowering(
    packed_linear.OP, packed_linear.OUT_OP, packed_linear.check, plan, launch_on_gpu
)
