"""`fxweld generate`: streams text to standard output, and the figures to standard error."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fxweld.backend import Backend
from fxweld.cli import compiling, loading
from fxweld.errors import UsageError
from fxweld.kernels import cpu
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase, TextStreamer


class _TimedStreamer:
    """Notes when each token arrives. `generate` hands over the prompt first."""

    def __init__(self, text_streamer: "TextStreamer") -> None:
        self.text_streamer = text_streamer
        self.arrivals: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.arrivals.append(time.perf_counter())
        self.text_streamer.put(tokens)

    def end(self) -> None:
        self.text_streamer.end()


def run(args: argparse.Namespace) -> int:
    model = loading.model(args)
    tokenizer = loading.tokenizer(args, model.config)
    from transformers import TextStreamer

    inputs = _encode(tokenizer, args.prompt).to(model.device)
    total = inputs.input_ids.shape[1] + args.max_new_tokens
    loading.require_room(model, total)
    backend = Backend()
    settings = {**inputs, "do_sample": False, "num_beams": 1}
    settings["pad_token_id"] = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    compiled = compiling.compiled_generate(model, backend, inputs.input_ids.shape[1], total)
    generate = functools.partial(compiled, **settings)

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    _warm_up(console, model.device, generate, backend, min(args.max_new_tokens, 4))
    streamer = _TimedStreamer(TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    generate(max_new_tokens=args.max_new_tokens, streamer=streamer)
    console.print(_summary(streamer.arrivals, bytes_a_token(model)))
    return 0


def _encode(tokenizer: "PreTrainedTokenizerBase", prompt: str) -> "BatchEncoding":
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs.input_ids.numel() == 0:
        raise UsageError("the prompt has no tokens: it is empty, or the model has no tokenizer.")
    return inputs


def _warm_up(
    console: Console,
    device: torch.device,
    generate: Callable[..., object],
    backend: Backend,
    tokens: int,
) -> None:
    """Compiles on a few tokens first, so that the text streams evenly and its timing is true."""
    columns = (SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("")

        def announce(stage: str) -> None:
            progress.update(task, description=stage)
            if not console.is_terminal:
                console.print(f"{stage}...")

        if device.type == "cpu":
            announce("Loading the C++ kernels")
            cpu.load()
        steps = itertools.count()

        def after_each_token(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if next(steps) == 0 and tokens > 1:
                announce("Compiling the decode step")
            return scores

        announce("Compiling the prompt")
        generate(min_new_tokens=tokens, max_new_tokens=tokens, logits_processor=[after_each_token])
    if backend.reports:
        last = backend.reports[-1]
        kinds = dict.fromkeys(site.kind for site in last.sites if site.fused)
        counts = ", ".join(f"{last.count(kind)} {kind}" for kind in kinds)
        console.print(f"Fused in the last graph: {counts or 'nothing'}.")


def _summary(arrivals: list[float], weight_bytes: int) -> str:
    started, first, *rest = arrivals
    summary = f"{1 + len(rest)} tokens; the first after {first - started:.2f} s"
    if not rest:
        return summary
    rate = len(rest) / (rest[-1] - first)
    return f"{summary}, then {rate:.1f} tokens/s, {rate * weight_bytes / 1e9:.1f} GB/s"
