"""`fxweld check`: a table of what was proven of each op, and at which level."""

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fxweld.bench import results
from fxweld.cli import loading
from fxweld.errors import UsageError
from fxweld.kernels.gpu.targets import TARGETS
from fxweld.proof import levels, simulation
from fxweld.proof.accuracy import Mismatch
from fxweld.proof.subjects import SUBJECTS

# A level's name, and a call that waits for its outcome.
_Proof = tuple[str, Callable[[], str]]
_REPLAYS_IN_A_CHECK = 2_000


def run(args: argparse.Namespace) -> int:
    device = loading.device(args)
    has_triton = importlib.util.find_spec("triton") is not None
    if not has_triton and (args.all_targets or device.type == "cuda"):
        raise UsageError("this check needs Triton, which is not installed.")
    console = Console(markup=False, highlight=False)
    console.print(results.machine(device))
    table = Table("op", "level", "result", box=box.SIMPLE_HEAD, pad_edge=False)
    failures = 0
    with ExitStack() as stack:
        workers = min(os.cpu_count() or 1, 8)
        interpreter, compiler = (
            stack.enter_context(simulation.processes(workers, interpret=interpret))
            for interpret in (True, False)
        )
        proofs = {name: list(_on_this_device(name, device)) for name in SUBJECTS}
        if args.all_targets:
            for name, own in proofs.items():
                own += _for_all_targets(name, interpreter, compiler)
        for name, own in proofs.items():
            for level, prove in own:
                with console.status(f"{name}: {level}"), torch.no_grad():
                    try:
                        table.add_row(name, level, f"ok: {prove()}")
                    except Mismatch as mismatch:
                        table.add_row(name, level, f"MISMATCH: {mismatch}")
                        failures += 1
    console.print(table)
    console.print(f"{failures} failed." if failures else "All passed.", end=" ")
    console.print("They ran on a GPU." if device.type == "cuda" else "Nothing ran on a GPU.")
    return 1 if failures else 0


def _on_this_device(name: str, device: torch.device) -> Iterator[_Proof]:
    yield f"reference, {device.type}", functools.partial(levels.reference, name, device)
    if device.type == "cpu":
        yield "simulated replay, cpu", functools.partial(levels.replayed_on_cpu, name)
        return
    for level, by_inductor in (("torch.cuda.graph", False), ("reduce-overhead", True)):
        replay = functools.partial(levels.replayed_on_gpu, name, by_inductor, _REPLAYS_IN_A_CHECK)
        yield f"replay, {level}", replay


def _for_all_targets(name: str, interpreter: Executor, compiler: Executor) -> Iterator[_Proof]:
    for target in levels.INTERPRETED_TARGETS:
        yield f"interpreter, {target}", interpreter.submit(levels.interpreted, name, target).result
    yield "generated code, sm_90", interpreter.submit(levels.wrapper_inspected, name).result
    for target in levels.INTERPRETED_TARGETS:
        outcome = interpreter.submit(levels.replayed_in_simulation, name, target)
        yield f"simulated replay, {target}", outcome.result
    for target in TARGETS:
        outcome = compiler.submit(levels.cross_compiled, name, target)
        yield f"cross-compile, {target}", outcome.result
