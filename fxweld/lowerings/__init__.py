"""How each op runs: which kernel serves it, and with what scratch."""

import functools

from fxweld import torch_private
from fxweld.lowerings import gated_mlp, linear

LOWERINGS = {lowering.op: lowering for lowering in (linear.LOWERING, gated_mlp.LOWERING)}

for _lowering in LOWERINGS.values():
    _lowering.register()


@functools.cache
def register_with_inductor() -> None:
    for lowering in LOWERINGS.values():
        torch_private.register_inductor_lowering(lowering.op, lowering.out_op, lowering.plan)
