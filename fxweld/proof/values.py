"""Compares an op with its reference, on a real device or under the interpreter."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import LOWERINGS
from fxweld.ops import library
from fxweld.proof.accuracy import expect, expect_like_reference, naming
from fxweld.proof.op_info import OpInfo, Sample
from fxweld.proof.torch_private import POISON
from fxweld.torch_private import OpOverload

_FENCE = 64


def run_poisoned(
    op: OpOverload, args: Sequence[Any], max_rows: int | None = None
) -> Tensor | list[Tensor]:
    """Runs the out variant in buffers that start as NaN, between fences that must survive."""
    lowering = LOWERINGS[library.overload_for(op, args)]
    plan = lowering.plan(targets.target_of(args[0].device), *args)
    plan = plan if max_rows is None else plan._replace(max_rows=max_rows)
    wholes = []

    def poisoned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = (math.prod(shape) + 2 * _FENCE) * dtype.itemsize
        wholes.append(args[0].new_full((size,), POISON, dtype=torch.uint8).view(dtype))
        return wholes[-1][_FENCE:-_FENCE].view(shape)

    scratch, results = (
        [poisoned(*b) for b in each] for each in (plan.scratch.values(), plan.results)
    )
    lowering.out_op(*lowering.out_arguments(plan, args, scratch, results))
    fences = torch.cat([f.view(torch.uint8) for w in wholes for f in (w[:_FENCE], w[-_FENCE:])])
    expect(fences.eq(POISON).all(), "a kernel wrote outside its buffer")
    return results if lowering.returns_several else results[0]


def _with_writes(
    op: OpOverload, function: Callable[..., Tensor | Sequence[Tensor]], *args: Any
) -> Tensor | Sequence[Tensor]:
    """Returns the results, followed by copies of the arguments that the op has mutated."""
    formals = torch_private.schema_arguments(op)
    places = [i for i, formal in enumerate(formals) if formal.is_write and args[i] is not None]
    own = [arg.clone() if i in places else arg for i, arg in enumerate(args)]
    result = function(*own)
    results = [result] if isinstance(result, Tensor) else result
    return [*results, *(own[i] for i in places)] if places else result


def check(info: OpInfo, device: torch.device, sample: Sample = list) -> str:
    torch.manual_seed(0)
    cases = sample(info.cases(device))
    for size, dtype, choice, _ in cases:
        args = info.sample(size, dtype, device)
        with choice(), naming(f"{dtype}, {size}"):
            actual = _with_writes(info.op, lambda *own: run_poisoned(info.op, own), *args)
            reference = functools.partial(_with_writes, info.op, info.reference)
            expect_like_reference(actual, reference, *args)
    return f"{len(cases)} cases"
