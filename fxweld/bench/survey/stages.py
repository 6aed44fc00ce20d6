"""What a survey measures, in order of worth."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fxweld.bench import attention, decode, quant, training, tune
from fxweld.bench.results import Failure, Row
from fxweld.bench.survey import building, steps
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.measuring import timing


class Survey(NamedTuple):
    device: torch.device
    models: tuple[str, ...]
    batches: tuple[int, ...] = (1, 17)  # one for each height of a GEMV's tile
    slots: tuple[int, ...] = (1000, 160, 8000)
    matmul_size: int = 8192
    # Each process enters this first. A rehearsal puts a stand-in for the GPU here.
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    @classmethod
    def of(cls, device: torch.device) -> "Survey":
        own = cls(device, decode.MODELS[device.type])
        return own if device.type == "cuda" else own._replace(batches=(1,), matmul_size=4096)


class Stage(NamedTuple):
    run: Callable[[], Iterable[Row | Failure]]
    share: float = 1 / 3  # the most of a survey's time that it may take, while others wait


def _tuning(device: torch.device, shapes: Sequence[tiles.Shape]) -> Iterator[Row | Failure]:
    target = targets.target_of(device)
    assert target
    return tune.tune(
        target, shapes, device, functools.partial(timing.interleaved, rounds=20, device=device)
    )


def stages(survey: Survey) -> dict[str, Stage]:
    device, models = survey.device, survey.models
    target = targets.target_of(device)
    every = tune.model_shapes(target, models, survey.matmul_size) if target else []
    # `--tune` has the others.
    shapes = [
        s
        for s in every
        if (s.dtype, s.block_m) == (torch.bfloat16, 16)
        and s.form != "packed"
        and "8-bit" not in s.form
    ]

    def stage(
        function: Callable[..., Iterable[Row | Failure]], *args: object, share: float = 1 / 3
    ) -> Stage:
        return Stage(functools.partial(function, device, *args), share)

    found = {
        "building": stage(building.build, models, survey.batches, survey.slots, shapes, share=1 / 5)
    }
    for name in models:
        found[f"results: {name}"] = stage(steps.results, name, survey.batches)
    for slots in survey.slots:
        for name in models:
            is_thorough = slots == survey.slots[0]
            found[f"decode: {name}, {slots:,} slots"] = stage(steps.times, name, slots, is_thorough)
    if target:
        found["tuning beside cuBLAS"] = stage(_tuning, shapes, share=1 / 5)
    found["attention beside SDPA"] = stage(
        attention.decode_at, ["Llama-3 8B"], 1, sorted(survey.slots)
    )
    found["int4 beside torch's kernel"] = stage(quant.int4_beside_torch, survey.matmul_size)
    found["training: an MLP"] = stage(training.mlp, models[-1:])
    found["training: a step"] = stage(training.steps, models[0])
    return found
