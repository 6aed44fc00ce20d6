"""`fxweld bench`: each target beside its measured figure."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console

from fxweld.bench import decode, memory, ops, results
from fxweld.cli import loading
from fxweld.errors import UsageError

SUITES = {"head": ops.head, "mlp": ops.mlp, "decode": decode.steps, "memory": memory.peaks}


def run(args: argparse.Namespace) -> int:
    device = loading.device(args)
    names = args.only or list(SUITES)
    if {"decode", "memory"} & set(names):
        loading.require_transformers()
    if args.json and (Path(args.json).is_dir() or not Path(args.json).parent.is_dir()):
        raise UsageError(f"cannot write a file at {args.json!r}.")

    console = Console(markup=False, highlight=False)
    machine = results.machine(device)
    console.print(machine)
    measured = {}
    for name in names:
        torch.compiler.reset()
        with torch.no_grad(), console.status(f"Measuring: {name}"):
            rows = list(SUITES[name](device))
        console.print(results.table(name, rows))
        measured[name] = [asdict(row) for row in rows]
        if args.json:  # after each suite, so that a run that is cut short keeps what it measured
            Path(args.json).write_text(json.dumps({"machine": machine, **measured}, indent=2))
    return 0
