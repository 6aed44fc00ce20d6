"""How each op runs: which kernel serves it, and with what scratch."""

import functools

from fxweld import torch_private
from fxweld.lowerings import attention, gated_mlp, linear, packed_linear

LOWERINGS = {
    each.LOWERING.op: each.LOWERING for each in (linear, packed_linear, gated_mlp, attention)
}

for _lowering in LOWERINGS.values():
    _lowering.register()


@functools.cache
def register_with_inductor() -> None:
    for lowering in LOWERINGS.values():
        torch_private.register_inductor_lowering(lowering.op, lowering.out_op, lowering.plan)
