"""How each op runs: which kernel serves it, and with what scratch."""

import functools
from typing import Any

import torch

from fxweld import torch_private
from fxweld.kernels import cpu
from fxweld.lowerings import (
    attention,
    experts,
    fused,
    gated_mlp,
    gated_mlp_backward,
    gated_mlp_forward,
    linear,
    linear_cross_entropy,
    packed_linear,
    quant_gated_mlp,
    quant_linear,
    rotary,
)
from fxweld.ops import library, sequence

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
        *fused.LOWERINGS,
        experts.LOWERING,
        rotary.LOWERING,
        attention.LOWERING,
        attention.LOWERING.for_tensors(),
        attention.FORWARD_LOWERING,
        linear_cross_entropy.LOWERING,
        linear_cross_entropy.LOWERING.for_tensors(),
        linear_cross_entropy.BACKWARD_LOWERING,
        linear_cross_entropy.BACKWARD_LOWERING.for_tensors(),
    )
}

for _lowering in LOWERINGS.values():
    _lowering.register()


@torch.library.impl(sequence.OUT_OP.name(), "CompositeExplicitAutograd", lib=library.LIBRARY)
def _load_and_run_sequence(*args: Any) -> None:
    """Reached at most once, like `Lowering._run_out` on a CPU."""
    tensors = [*args[0], *args[1]]
    if not tensors or not all(tensor.is_cpu for tensor in tensors):
        raise ValueError("a sequence takes tensors on the CPU")
    cpu.load()
    sequence.OUT_OP(*args)


@functools.cache
def register_with_inductor() -> None:
    for lowering in LOWERINGS.values():
        torch_private.register_inductor_lowering(
            lowering.op, lowering.out_op, lowering.plan, lowering.keeps_strides
        )
