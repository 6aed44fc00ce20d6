"""causal_conv, gated_delta and selective_update: one launch each, with no scratch."""

from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import causal_conv, gated_delta, selective_update
from fxweld.shapes import Buffer


def _convolve(a: causal_conv.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.recurrent import steps

    steps.causal_conv(call.results[0], *a)


def _update(a: gated_delta.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.recurrent import steps

    steps.gated_delta(call.results[0], *a)


def _select(a: selective_update.Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.recurrent import steps

    steps.selective_update(call.results[0], *a)


CONV_LOWERING = Lowering(
    causal_conv.OP,
    causal_conv.OUT_OP,
    causal_conv.Arguments,
    causal_conv.check,
    lambda target, a: Plan({}, [Buffer(a.x.shape, a.x.dtype)]),
    _convolve,
)
DELTA_LOWERING = Lowering(
    gated_delta.OP,
    gated_delta.OUT_OP,
    gated_delta.Arguments,
    gated_delta.check,
    lambda target, a: Plan({}, [Buffer(a.value.shape, a.value.dtype)]),
    _update,
    keeps_strides=True,
)
SELECTIVE_LOWERING = Lowering(
    selective_update.OP,
    selective_update.OUT_OP,
    selective_update.Arguments,
    selective_update.check,
    lambda target, a: Plan({}, [Buffer(a.x.shape, a.x.dtype)]),
    _select,
    keeps_strides=True,
)
