"""Builds a survey's kernels on all cores, into Triton's cache. It leaves the GPU alone."""

import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence

import torch

from fxweld.bench import tune
from fxweld.bench.results import Failure, Row
from fxweld.bench.survey import steps
from fxweld.kernels import cpu
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.measuring import tile_search
from fxweld.proof import outcomes, simulation, triton_private
from fxweld.proof.outcomes import Check

# Each worker holds torch and transformers.
_MOST_WORKERS = 16


def _step(target: Target, name: str, batch: int, in_int4: bool, slots: int) -> str:
    with simulation.simulating(target), triton_private.compiling_for(target) as kernels:
        steps.hollow(name, batch, in_int4, slots)()
    return f"{len(kernels)} kernels"


def _tiles(target: Target, shape: tiles.Shape) -> str:
    m, choices = tune.example(shape, torch.device("meta")), tiles.every(target, shape)
    with simulation.simulating(target), triton_private.compiling_for(target) as kernels:
        for work in tile_search.peers(target, m, choices).values():
            work()
    return f"{len(kernels)} kernels"


def build(
    device: torch.device,
    models: Sequence[str],
    batches: Sequence[int],
    slots: Sequence[int],
    shapes: Sequence[tiles.Shape],
) -> Iterator[Row | Failure]:
    target, start = targets.target_of(device), time.monotonic()
    if target is None:
        cpu.load(cpu.QUANT)
    else:
        cases = [*itertools.product(models, batches, (False, True), [steps.CHECKED_SLOTS])]
        cases += itertools.product(models, [1], [False], slots)
        checks = [
            Check(str(c), "", functools.partial(_step, target, *c)) for c in dict.fromkeys(cases)
        ]
        checks += [Check(s.key, "", functools.partial(_tiles, target, s)) for s in shapes]
        workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        for check, outcome in outcomes.in_workers(checks, workers, interpret=False):
            if not outcome.passed:
                yield Failure(check.op, outcome)
    yield Row("building the kernels", {"fxweld": time.monotonic() - start}, unit="s")
