"""An op against its reference, on a real device or under the interpreter."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fxweld.kernels.gpu import targets, tiles
from fxweld.lowerings import LOWERINGS
from fxweld.ops.library import DTYPES
from fxweld.proof.accuracy import expect, expect_like_reference, naming
from fxweld.proof.subjects import AWKWARD, Size, Subject
from fxweld.torch_private import OpOverload

_FENCE = 64


def run_poisoned(op: OpOverload, args: Sequence[Any], band: int | None = None) -> Tensor:
    """Runs the out variant in buffers that start as NaN, between fences that must survive."""
    lowering = LOWERINGS[op]
    plan = lowering.plan(*args)
    wholes, buffers = [], []
    for shape, dtype in plan.buffers:
        wholes.append(args[0].new_full((math.prod(shape) + 2 * _FENCE,), math.nan, dtype=dtype))
        buffers.append(wholes[-1][_FENCE:-_FENCE].view(shape))
    lowering.out_op(*args, *buffers, plan.band if band is None else band)
    fences = (fence for whole in wholes for fence in (whole[:_FENCE], whole[-_FENCE:]))
    expect(all(fence.isnan().all() for fence in fences), "a kernel wrote outside its buffer")
    return buffers[-1]


def forcing(index: int, splits: int) -> contextlib.AbstractContextManager[Any]:
    """Every launch takes its candidate tile of this index, whatever the table says."""

    def choose(target: targets.Target, shape: tiles.Shape) -> tiles.Entry:
        candidates = tiles.candidates(target, shape)
        tile = replace(candidates[min(index, len(candidates) - 1)], splits=splits)
        return tiles.Entry(tile, library_wins=False)

    return mock.patch.object(tiles, "choose", choose)


def _trials(
    device: torch.device, dtype: torch.dtype, thorough: bool
) -> Iterator[tuple[Size, Callable[[], contextlib.AbstractContextManager[Any]]]]:
    for size in AWKWARD:
        yield size, contextlib.nullcontext
    if targets.simulated is None:
        yield Size(3, 1000, 4096), contextlib.nullcontext
    if targets.target_of(device) is not None and (thorough or dtype == torch.bfloat16):
        for index in range(len(tiles.TILES)):
            size = Size(3 if index % 2 else 20, 80, 528)
            yield size, functools.partial(forcing, index, tiles.SPLITS[index % len(tiles.SPLITS)])


def check(subject: Subject, device: torch.device, thorough: bool = True) -> str:
    torch.manual_seed(0)
    count = 0
    for dtype in DTYPES:
        for size, choice in _trials(device, dtype, thorough):
            args = subject.sample(size, dtype, device)
            with choice(), naming(f"{dtype}, {size}"):
                expect_like_reference(run_poisoned(subject.op, args), subject.reference, *args)
            count += 1
    return f"{count} cases"
