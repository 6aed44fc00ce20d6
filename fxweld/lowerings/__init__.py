"""How each op runs: which kernel serves it, and with what scratch."""

import functools

from fxweld import torch_private
from fxweld.lowerings import (
    attention,
    gated_mlp,
    gated_mlp_backward,
    gated_mlp_forward,
    linear,
    linear_cross_entropy,
    packed_linear,
    quant_gated_mlp,
    quant_linear,
)

LOWERINGS = {
    lowering.op: lowering
    for lowering in (
        linear.LOWERING,
        packed_linear.LOWERING,
        quant_linear.LOWERING,
        gated_mlp.LOWERING,
        quant_gated_mlp.LOWERING,
        gated_mlp_forward.LOWERING,
        gated_mlp_backward.LOWERING,
        attention.LOWERING,
        attention.FORWARD_LOWERING,
        linear_cross_entropy.LOWERING,
        linear_cross_entropy.BACKWARD_LOWERING,
    )
}

for _lowering in LOWERINGS.values():
    _lowering.register()


@functools.cache
def register_with_inductor() -> None:
    for lowering in LOWERINGS.values():
        torch_private.register_inductor_lowering(
            lowering.op, lowering.out_op, lowering.plan, lowering.keeps_strides
        )
