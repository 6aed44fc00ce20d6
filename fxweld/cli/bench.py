"""`fxweld bench`: each target beside its measured figure."""

import argparse
import functools
import importlib.util
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console

from fxweld.bench import attention, decode, memory, ops, quant, results, timing, training, tune
from fxweld.cli import loading
from fxweld.errors import UsageError
from fxweld.kernels.gpu import targets, tiles

SUITES = {
    "head": ops.head,
    "mlp": ops.mlp,
    "attention-decode": attention.decode,
    "attention-static-cache": attention.static_cache,
    "attention-prefill": attention.prefill,
    "attention-memory": attention.peak_memory,
    "decode": decode.steps,
    "memory": memory.peaks,
    "train-mlp": training.mlp,
    "train-step": training.steps,
    "train-lora": training.lora_steps,
    "quant-matmul": quant.matmul,
    "quant-decode": quant.steps,
    "quant-memory": quant.footprint,
    "quant-quality": quant.quality,
}
_OF_MODELS = {
    *("decode", "memory", "train-step", "train-lora"),
    *("quant-decode", "quant-memory", "quant-quality"),
}


def _lack(name: str) -> str | None:
    """What a suite needs that a machine with transformers may still not have."""
    if name == "train-lora" and importlib.util.find_spec("peft") is None:
        return "peft, which is not installed"
    if name == "quant-quality":
        from transformers import AutoConfig

        try:
            AutoConfig.from_pretrained(quant.TRAINED_MODEL)
        except OSError:
            return f"{quant.TRAINED_MODEL}, which cannot be downloaded"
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
    names = ["tune", *(args.only or [])] if args.tune else args.only or list(SUITES)
    if _OF_MODELS & set(names):
        loading.require_transformers()
    for name in list(names):
        if lack := _lack(name):
            if args.only:
                raise UsageError(f"{name} needs {lack}.")
            print(f"{name} is left out: it needs {lack}.")
            names.remove(name)
    if args.json and (Path(args.json).is_dir() or not Path(args.json).parent.is_dir()):
        raise UsageError(f"cannot write a file at {args.json!r}.")

    console = Console(markup=False, highlight=False)
    machine = results.machine(device)
    console.print(machine)
    measured = {}
    for name in names:
        torch.compiler.reset()
        with torch.no_grad(), console.status(f"Measuring: {name}"):
            rows = list((SUITES | {"tune": _tune})[name](device))
        console.print(results.table(name, rows) if rows else f"{name}: nothing is left to do.")
        measured[name] = [asdict(row) for row in rows]
        if args.json:  # after each suite, so that a run that is cut short keeps what it measured
            Path(args.json).write_text(json.dumps({"machine": machine, **measured}, indent=2))
    return 0
