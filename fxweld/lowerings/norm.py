"""norm: the kernels of a matmul's prologue, gating and epilogue, with no matmul between them."""

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.operands import Epilogue, Gating
from fxweld.ops import norm
from fxweld.shapes import Buffer


def _plan(target: Target | None, a: norm.Arguments) -> Plan:
    return Plan({}, [Buffer(a.x.shape, a.x.dtype)])


def _launch(a: norm.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.matmul import pointwise

    out = call.results[0]
    pointwise.normalize(a.x, a.norm, out)
    if a.gate is not None:
        pointwise.gate(Gating(), a.gate, out, out)
    pointwise.apply_epilogue(out, Epilogue(residual=a.residual))


def _launch_backward(a: norm.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.training import steps

    assert a.residual is not None
    steps.norm_backward(a.x, a.norm, a.residual, call.results[0])


LOWERING = Lowering(
    norm.OP,
    norm.OUT_OP,
    norm.read,
    norm.check,
    _plan,
    _launch,
    keeps_strides=True,
    matrices=("x", "gate", "residual", "out"),
)
BACKWARD_LOWERING = Lowering(
    norm.BACKWARD_OP,
    norm.BACKWARD_OUT_OP,
    norm.read_backward,
    norm.check,
    _plan,
    _launch_backward,
    matrices=("x", "grad", "out"),
)
