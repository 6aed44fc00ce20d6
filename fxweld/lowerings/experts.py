"""experts: gated_mlp's two passes, over the weights of those experts that have rows.

On a CPU, an expert with more rows than the band goes to the library's matmul. On a GPU the offsets
are read by the kernel, so that a replay follows the routing.
"""

from typing import Any

import torch

from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import routing
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import experts
from fxweld.ops.experts import Arguments
from fxweld.shapes import Buffer


def plan(*args: Any) -> Plan:
    a = Arguments(*args)
    hidden, out = (Buffer((a.x.shape[0], w.shape[1]), a.x.dtype) for w in a[2:4])
    if target := targets.target_of(a.x.device):
        buffers = [Buffer((0,), torch.float32), hidden, hidden, out]
        return Plan(buffers, f"untuned on {target.name}", band=0)
    routes = [routing.route(a.x, w.as_strided(w.shape[1:], w.stride()[1:])) for w in a[1:4]]
    band = min(route.band for route in routes)
    note = (
        None
        if band and not routing.may_pass(a.x, band)
        else f"the library's matmul for an expert with more than {band} rows"
    )
    return Plan([routing.scratch_for(*routes), hidden, hidden, out], note, band)


def launch_on_gpu(target: targets.Target, *args: Any) -> None:
    from fxweld.kernels.gpu.matmul import gemv

    *inputs, _, hidden, _, out, _ = args
    a = Arguments(*inputs)
    gemv.stream_experts(target, a.x, a[1:3], a.offsets, gemv.Gating(*a[5:]), hidden)
    gemv.stream_experts(target, hidden, [a.down_weight], a.offsets, None, out)


LOWERING = Lowering(experts.OP, experts.OUT_OP, experts.check, plan, launch_on_gpu)
