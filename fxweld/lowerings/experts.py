"""experts: gated_mlp's two passes, over the weights of those experts that have rows.

On a CPU, an expert with more than `max_rows` rows falls back to ATen's matmul. On a GPU the kernel
reads the offsets, so that the replay of a CUDA graph follows the routing.
"""

import torch

from fxweld.formats.format import may_fall_back
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import matmul
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.operands import Dense, Matmul, Projection
from fxweld.ops import experts
from fxweld.ops.experts import Arguments
from fxweld.shapes import Buffer


def _plan(target: Target | None, a: Arguments) -> Plan:
    hidden, out = (Buffer((a.x.shape[0], w.shape[1]), a.x.dtype) for w in a.weights[1:])
    scratch = {"hidden": hidden, "spare": hidden}
    if target:
        return Plan(scratch, [out], f"untuned on {target.name}", max_rows=0)
    first = [Projection(Dense(w.as_strided(w.shape[1:], w.stride()[1:]))) for w in a.weights]
    route = matmul.route(None, Matmul(a.x, first, a.gating))
    scratch["scratch"], note = Buffer((route.floats,), torch.float32), None
    if not route.max_rows or may_fall_back(a.x, route.max_rows):
        note = f"ATen fallback for an expert with more than {route.max_rows} rows"
    return Plan(scratch, [out], note, route.max_rows)


def _launch(a: Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.matmul import gemv

    assert call.target
    hidden, out = call.scratch["hidden"], call.results[0]
    gemv.launch_grouped(call.target, a.x, a.weights[:2], a.offsets, a.gating, hidden)
    gemv.launch_grouped(call.target, hidden, a.weights[2:], a.offsets, None, out)


LOWERING = Lowering(experts.OP, experts.OUT_OP, Arguments, experts.check, _plan, _launch)
