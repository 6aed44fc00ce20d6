"""How each op runs: which kernel serves it, and with what scratch."""

import functools
import math

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.kernels import cpu
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import (
    add_lora,
    attention,
    experts,
    gated_mlp_backward,
    gated_mlp_forward,
    glue,
    linear_cross_entropy,
    matmul,
    norm,
    quant_grouped_linear,
    recurrent,
    rotary,
)
from fxweld.lowerings.lowering import Lowering
from fxweld.ops import library, plans  # noqa: F401 (the kernels implement the plans' ops)
from fxweld.ops.sequence import OUT_OP as _SEQUENCE
from fxweld.shapes import Buffer
from fxweld.torch_private import InductorGraph

_ALL: list[Lowering] = [
    *matmul.LOWERINGS,
    gated_mlp_forward.LOWERING,
    gated_mlp_forward.QUANT_LOWERING,
    gated_mlp_backward.LOWERING,
    gated_mlp_backward.QUANT_LOWERING,
    experts.LOWERING,
    experts.LINEAR_LOWERING,
    quant_grouped_linear.LOWERING,
    rotary.LOWERING,
    norm.LOWERING,
    norm.BACKWARD_LOWERING,
    recurrent.CONV_LOWERING,
    recurrent.DELTA_LOWERING,
    recurrent.SELECTIVE_LOWERING,
    *glue.LOWERINGS,
    add_lora.LOWERING,
    attention.LOWERING,
    attention.LOWERING.for_tensors(),
    attention.FORWARD_LOWERING,
    attention.BACKWARD_LOWERING,
    linear_cross_entropy.LOWERING,
    linear_cross_entropy.LOWERING.for_tensors(),
    linear_cross_entropy.BACKWARD_LOWERING,
    linear_cross_entropy.BACKWARD_LOWERING.for_tensors(),
    linear_cross_entropy.QUANT_LOWERING,
    linear_cross_entropy.QUANT_BACKWARD_LOWERING,
]
LOWERINGS: dict[object, Lowering] = {lowering.op: lowering for lowering in _ALL}

for _lowering in LOWERINGS.values():
    _lowering.register()


@torch.library.impl(_SEQUENCE.name(), "CompositeExplicitAutograd", lib=library.LIBRARY)
def _load_and_run_sequence(read: list[Tensor], written: list[Tensor], program: str) -> None:
    """Loads the CPU kernels on the first call. From then on the dispatcher prefers them."""
    if not (read or written) or not all(tensor.is_cpu for tensor in (*read, *written)):
        raise ValueError("a sequence takes tensors on the CPU")
    cpu.load(*map(cpu.part_of, program.split()))
    _SEQUENCE(read, written, program)


@functools.cache
def register_with_inductor() -> None:
    for lowering in LOWERINGS.values():
        lower = functools.partial(_lower, lowering)
        torch_private.register_inductor_lowering(lowering.op, lower, lowering.keeps_strides)


def _lower(lowering: Lowering, graph: InductorGraph, *args: object) -> object:
    """Makes the plan's buffers the graph's, and calls the out variant on them."""
    plan = lowering.plan(targets.target_of(graph.device), *graph.examples)
    # Another backend may meet a direct call. Its cache key would not notice a new plan.
    if plan.fallback or not graph.is_ours:
        return graph.call(lowering.op, *args)
    buffers = plan.results
    if "out" in lowering.matrices:
        # The launch then writes to a buffer, and not to a view of one.
        buffers = [Buffer((math.prod(shape[:-1]), shape[-1]), dtype) for shape, dtype in buffers]
    scratch = [graph.empty(*buffer) for buffer in plan.scratch.values()]
    results = [graph.empty(*buffer) for buffer in buffers]
    flat = lowering.out_arguments(plan, args, scratch, results, graph.as_matrix)
    graph.call(lowering.out_op, *flat)
    return results if lowering.returns_several else graph.view(results[0], plan.results[0].shape)
