"""`fxweld bench`: each target beside its measured figure."""

import argparse
import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch
from rich.console import Console

from fxweld.bench import chart, quality, results, tune
from fxweld.bench.suites import SUITES
from fxweld.bench.survey import running
from fxweld.bench.survey.stages import Survey
from fxweld.cli import loading
from fxweld.errors import UsageError
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.measuring import timing

_SURVEY_MINUTES = 30
_Suite = Callable[[], Iterator[results.Row | results.Failure]]


def _missing(name: str, device: torch.device) -> str | None:
    """Names what the suite needs and this machine lacks, apart from transformers."""
    needs = SUITES[name].needs
    if "cpu" in needs and device.type != "cpu":
        return "--device cpu"
    if "peft" in needs and importlib.util.find_spec("peft") is None:
        return "peft, which is not installed"
    if "download" in needs:
        from transformers import AutoConfig

        try:
            for model in quality.MODELS:
                AutoConfig.from_pretrained(model)
        except OSError:
            return f"{model}, which cannot be downloaded"
    return None


def _tuning(device: torch.device) -> _Suite:
    target = targets.target_of(device)
    if target is None:
        raise UsageError("--tune searches a GPU's tiles, and the CPU kernels have none.")
    folder = tiles.measured_table(target).parent
    with loading.writing(str(folder)):
        folder.mkdir(parents=True, exist_ok=True)
    loading.require_writable(str(tiles.measured_table(target)))
    measure = functools.partial(timing.interleaved, rounds=20, device=device)
    return functools.partial(tune.tune, target, tune.model_shapes(target), device, measure)


def _survey(args: argparse.Namespace, device: torch.device) -> int:
    if args.only or args.tune or args.json or args.chart:
        raise UsageError("--survey chooses its own work, and writes its own files.")
    loading.require_transformers()
    with loading.writing(args.survey) as folder:
        return running.run(Survey.of(device), folder, args.minutes or _SURVEY_MINUTES)


def run(args: argparse.Namespace) -> int:
    device = loading.device(args)
    if args.survey is not None:
        return _survey(args, device)
    if args.minutes:
        raise UsageError("--minutes goes with --survey.")
    names = list(args.only or ([] if args.tune else SUITES))
    if any("transformers" in SUITES[name].needs for name in names):
        loading.require_transformers()
    for name in list(names):
        if missing := _missing(name, device):
            if args.only:
                raise UsageError(f"{name} needs {missing}.")
            print(f"{name} is left out: it needs {missing}.")
            names.remove(name)
    for output in filter(None, (args.json, args.chart)):
        loading.require_writable(output)
    if args.chart and not args.chart.endswith(".png"):
        raise UsageError("--chart writes a PNG, whose name must end in .png.")
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--chart needs matplotlib, which is not installed.")

    suites = {"tune": _tuning(device)} if args.tune else {}
    suites |= {name: functools.partial(SUITES[name].run, device) for name in names}
    return _run_suites(suites, results.machine(device), args)


def _run_suites(suites: dict[str, _Suite], machine: str, args: argparse.Namespace) -> int:
    console = Console(markup=False, highlight=False)
    console.print(machine)
    measured: dict[str, list[results.Row]] = {}
    failures: dict[str, str] = {}  # each one's traceback
    for name, suite in suites.items():
        rows, known, interrupted = measured.setdefault(name, []), len(failures), False
        try:
            with torch.no_grad(), console.status(f"Measuring: {name}"):
                for result in _results(name, suite):
                    if isinstance(result, results.Row):
                        rows.append(result)
                        continue
                    outcome = result.outcome
                    console.print(f"{result.work}: {outcome.summary}", soft_wrap=True)
                    print(outcome.traceback, end="", file=sys.stderr, flush=True)
                    failures[result.work] = outcome.traceback or outcome.summary
        except KeyboardInterrupt:
            interrupted = True
        if rows:
            console.print(results.table(name, rows))
        elif len(failures) == known and not interrupted:
            console.print(f"{name}: nothing is left to do.")
        # Files are written after each suite, so that an interrupted run keeps its figures.
        _write(args, machine, measured, failures)
        if interrupted:
            console.print(f"Interrupted in {name}.")
            return results.INTERRUPTED
    if args.chart and not _with_a_floor(measured):
        console.print("No chart is drawn: these suites have no floor.")
    if failures:
        console.print(f"{len(failures)} failed.")
    return 1 if failures else 0


def _results(name: str, suite: _Suite) -> Iterator[results.Row | results.Failure]:
    try:
        torch.compiler.reset()
        yield from suite()
    except Exception as error:  # noqa: BLE001 (it is reported in full, as a failure)
        yield results.Failure.of(name, error)


def _with_a_floor(measured: dict[str, list[results.Row]]) -> list[results.Row]:
    every = (row for rows in measured.values() for row in rows)
    return [row for row in every if "floor" in row.figures and len(row.figures) > 1]


def _write(
    args: argparse.Namespace,
    machine: str,
    measured: dict[str, list[results.Row]],
    failures: dict[str, str],
) -> None:
    if args.json:
        figures = {name: [asdict(row) for row in rows] for name, rows in measured.items()}
        failed = {"failures": failures} if failures else {}
        with loading.writing(args.json) as path:
            path.write_text(json.dumps({"machine": machine, **figures, **failed}, indent=2))
    if args.chart and (floored := _with_a_floor(measured)):
        with loading.writing(args.chart):
            chart.draw(floored, machine, args.chart)
