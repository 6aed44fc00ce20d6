"""rotary: one launch for the query, the key and both caches. It needs no scratch."""

from typing import Any

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Lowering, Plan
from fxweld.ops import rotary
from fxweld.ops.rotary import Arguments
from fxweld.shapes import Buffer


def plan(*args: Any) -> Plan:
    a = Arguments(*args)
    return Plan([Buffer(shape, a.query.dtype) for shape in a.result_shapes], None, results=2)


def launch_on_gpu(target: Target, *args: Any) -> None:
    from fxweld.kernels.gpu.attention import rope

    *inputs, results = args
    a = Arguments(*inputs)
    rope.rotate(a, *(out.transpose(1, 2) if a.tokens_first else out for out in results))


LOWERING = Lowering(rotary.OP, rotary.OUT_OP, rotary.check, plan, launch_on_gpu)
