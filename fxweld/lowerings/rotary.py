"""rotary: one launch for the query, the key and both caches. It needs no scratch."""

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import rotary
from fxweld.ops.rotary import Arguments
from fxweld.shapes import Buffer


def _plan(target: Target | None, a: Arguments) -> Plan:
    return Plan({}, [Buffer(shape, a.query.dtype) for shape in a.result_shapes])


def _launch(a: Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.attention import rope

    rope.rotate(a, *(out.transpose(1, 2) if a.tokens_first else out for out in call.results))


LOWERING = Lowering(rotary.OP, rotary.OUT_OP, Arguments, rotary.check, _plan, _launch)
