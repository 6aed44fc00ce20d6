"""`fxweld bench`: each target beside its measured figure."""

import argparse
import functools
import importlib.util
import json
import os
from collections.abc import Iterator
from dataclasses import asdict

import torch
from rich.console import Console

from fxweld.bench import chart, quant, results, timing, tune
from fxweld.bench.suites import SUITES
from fxweld.cli import loading
from fxweld.errors import UsageError
from fxweld.kernels.gpu import targets, tiles


def _lack(name: str, device: torch.device) -> str | None:
    """What a suite needs that a machine with transformers may still not have."""
    needs = SUITES[name].needs
    if "cpu" in needs and device.type != "cpu":
        return "--device cpu"
    if "peft" in needs and importlib.util.find_spec("peft") is None:
        return "peft, which is not installed"
    if "download" in needs:
        from transformers import AutoConfig

        try:
            for model in quant.TRAINED_MODELS:
                AutoConfig.from_pretrained(model)
        except OSError:
            return f"{model}, which cannot be downloaded"
    return None


def _tune(device: torch.device) -> Iterator[results.Row]:
    target = targets.target_of(device)
    if target is None:
        raise UsageError("--tune searches a GPU's tiles, and the CPU kernels have none.")
    if not os.access(tiles.TABLES.parent, os.W_OK):
        raise UsageError(f"--tune cannot write its table into {str(tiles.TABLES)!r}.")
    measure = functools.partial(timing.interleaved, rounds=20, device=device)
    return tune.tune(target, tune.model_shapes(), device, measure)


def run(args: argparse.Namespace) -> int:
    device = loading.device(args)
    names = list(args.only or ([] if args.tune else SUITES))
    if any("transformers" in SUITES[name].needs for name in names):
        loading.require_transformers()
    for name in list(names):
        if lack := _lack(name, device):
            if args.only:
                raise UsageError(f"{name} needs {lack}.")
            print(f"{name} is left out: it needs {lack}.")
            names.remove(name)
    for output in filter(None, (args.json, args.chart)):
        loading.require_writable(output)
    if args.chart and not args.chart.endswith(".png"):
        raise UsageError("--chart writes a PNG, whose name must end in .png.")
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--chart needs matplotlib, which is not installed.")

    console = Console(markup=False, highlight=False)
    machine = results.machine(device)
    console.print(machine)
    measured = {}
    floored: list[results.Row] = []
    for name in ["tune", *names] if args.tune else names:
        torch.compiler.reset()
        with torch.no_grad(), console.status(f"Measuring: {name}"):
            rows = list(_tune(device) if name == "tune" else SUITES[name].run(device))
        console.print(results.table(name, rows) if rows else f"{name}: nothing is left to do.")
        measured[name] = [asdict(row) for row in rows]
        floored += (row for row in rows if "floor" in row.figures and len(row.figures) > 1)
        # After each suite, so that a run that is cut short keeps what it measured.
        if args.json:
            with loading.writing(args.json) as path:
                path.write_text(json.dumps({"machine": machine, **measured}, indent=2))
        if args.chart and floored:
            with loading.writing(args.chart):
                chart.draw(floored, machine, args.chart)
    if args.chart and not floored:
        console.print("No chart is drawn: these suites have no floor.")
    return 0
