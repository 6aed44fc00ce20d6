"""add_lora: one launch fills `low` with each scale * x @ a.T, and a second reads it."""

import itertools

import torch

from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import add_lora
from fxweld.ops.add_lora import Arguments
from fxweld.shapes import SMALL_M, Buffer, row_count


def _plan(target: Target | None, a: Arguments) -> Plan:
    low = Buffer((row_count(a.x), sum(each.a.shape[0] for each in a.adapters)), torch.float32)
    return Plan({"low": low}, [Buffer(each.y.shape, a.x.dtype) for each in a.adapters])


def _launch(a: Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.glue import launches

    if len(a.x) <= SMALL_M:
        launches.add_lora(call.results, call.scratch["low"], *a)
        return
    # The kernels would read the adapters again for each row, and cuBLAS does not.
    results = add_lora.reference(a.x, a.scales, *itertools.chain(*a.adapters))
    for out, result in zip(call.results, results, strict=True):
        out.view_as(result).copy_(result)


LOWERING = Lowering(
    add_lora.OP,
    add_lora.OUT_OP,
    Arguments.of,
    Arguments.check,
    _plan,
    _launch,
    matrices=("x", "y", "y2", "y3"),
)
