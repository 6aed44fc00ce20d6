"""quant_grouped_linear: a quantized GEMV for each expert that has rows.

On a GPU the kernel reads the offsets, so that the replay of a CUDA graph follows the routing. It
takes x as it is, and any number of rows.
"""

from fxweld.formats import format_of
from fxweld.formats.quantized import describe
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import matmul
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.operands import Matmul
from fxweld.ops import quant_grouped_linear as op
from fxweld.shapes import Buffer


def _plan(target: Target | None, a: op.Arguments) -> Plan:
    out = Buffer((a.x.shape[0], a.out_features), a.x.dtype)
    if target:
        description = describe(a.weight.encoding, a.weight.group)
        return Plan({}, [out], f"{description}; untuned on {target.name}", max_rows=0)
    route = matmul.route(None, m := Matmul(a.x, [a.projection]))
    return Plan(
        format_of(a.weight).scratch(None, m, route), [out], route.description, route.max_rows
    )


def _launch(a: op.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.matmul import quant_gemv

    assert call.target
    quant_gemv.launch_grouped(call.target, a.x, a.projection, a.offsets, call.results[0])


LOWERING = Lowering(op.OP, op.OUT_OP, op.read, op.check, _plan, _launch, keeps_strides=True)
