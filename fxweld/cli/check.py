"""`fxweld check`: a table of what was proven of each op, and at which level."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

import torch

from fxweld.bench import results
from fxweld.cli import loading
from fxweld.errors import UsageError
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import levels, outcomes
from fxweld.proof.op_db import OP_DB
from fxweld.proof.outcomes import Check, Outcome

_REPLAYS_IN_A_CHECK = 2_000
_MOST_WORKERS, _BYTES_A_WORKER = 8, 6 << 30


def run(args: argparse.Namespace) -> int:
    device = loading.device(args)
    has_triton = importlib.util.find_spec("triton") is not None
    if not has_triton and (args.all_targets or device.type == "cuda"):
        raise UsageError("this check needs Triton, which is not installed.")
    here = list(_on_this_device(device))
    interpreted, compiled = (
        list(checks) if args.all_targets else [] for checks in (_interpreted(), _cross_compiled())
    )
    checks = here + interpreted + compiled
    widths = max(len(each.op) for each in checks), max(len(each.level) for each in checks)

    def show(op: str, level: str, result: str) -> None:
        print(op.ljust(widths[0]), level.ljust(widths[1]), result, sep="   ", flush=True)

    print(results.machine(device), end="\n\n")
    show("op", "level", "result")
    done = failures = 0
    try:
        with closing(_outcomes(device, here, interpreted, compiled)) as finished:
            for check, outcome in finished:
                show(check.op, check.level, outcome.summary)
                print(outcome.traceback, end="", file=sys.stderr, flush=True)
                done, failures = done + 1, failures + (not outcome.passed)
    except KeyboardInterrupt:
        print(f"\nInterrupted after {done} of {len(checks)} checks, of which {failures} failed.")
        return results.INTERRUPTED
    print(f"\n{failures} failed." if failures else "\nAll passed.", end=" ")
    print("They ran on a GPU." if device.type == "cuda" else "Nothing ran on a GPU.")
    return 1 if failures else 0


def _outcomes(
    device: torch.device, here: list[Check], interpreted: list[Check], compiled: list[Check]
) -> Generator[tuple[Check, Outcome], None, None]:
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    if device.type == "cuda":
        # A kernel that faults spoils its whole process, which must therefore not be this one.
        # Most of a check's time goes to building kernels, so several share the GPU.
        memory = torch.cuda.mem_get_info(device)[0] // _BYTES_A_WORKER
        yield from outcomes.in_workers(here, max(min(workers, memory), 1), interpret=False)
    else:
        yield from ((check, outcomes.attempt(check.prove)) for check in here)
    yield from outcomes.in_workers(interpreted, workers, interpret=True)
    yield from outcomes.in_workers(compiled, workers, interpret=False)


def _on_this_device(device: torch.device) -> Iterator[Check]:
    for op in OP_DB:
        yield Check(op, f"reference, {device.type}", partial(levels.reference, op, device))
        if device.type == "cpu":
            yield Check(op, "simulated replay, cpu", partial(levels.replayed_on_cpu, op))
            continue
        for level, by_inductor in (("torch.cuda.graph", False), ("reduce-overhead", True)):
            replay = partial(levels.replayed_on_gpu, op, by_inductor, _REPLAYS_IN_A_CHECK)
            yield Check(op, f"replay, {level}", replay)


def _interpreted() -> Iterator[Check]:
    for op in OP_DB:
        for target in levels.INTERPRETED_TARGETS:
            yield Check(op, f"interpreter, {target}", partial(levels.interpreted, op, target))
        yield Check(op, "generated code, sm_90", partial(levels.wrapper_inspected, op))
        for target in levels.INTERPRETED_TARGETS:
            replay = partial(levels.replayed_in_simulation, op, target)
            yield Check(op, f"simulated replay, {target}", replay)


def _cross_compiled() -> Iterator[Check]:
    for op in OP_DB:
        for target in TARGETS:
            yield Check(op, f"cross-compile, {target}", partial(levels.cross_compiled, op, target))
