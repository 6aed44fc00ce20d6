"""Opens what a command was pointed at, or says in one sentence why it cannot."""

import argparse
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from rich.console import Console

from fxweld.errors import UsageError
from fxweld.weights.calibration.text import context_length
from fxweld.weights.checkpoints.loading import gguf_location, load
from fxweld.weights.rounding import quantize

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def device(args: argparse.Namespace) -> torch.device:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch finds no GPU on this machine.")
    return torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("this needs transformers: install fxweld with its [transformers] extra.")


@contextmanager
def _opening(name: str, what: str) -> Iterator[None]:
    require_transformers()
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(f"cannot open the {what} {name!r}: {cause}.") from error


def _require_known(name: str) -> None:
    from transformers.utils import cached_file

    try:
        if not Path(name).exists():
            cached_file(name, "config.json")
    except OSError as error:
        raise UsageError(
            f"{name!r} is neither a folder nor a model that the hub serves to you."
        ) from error


def _activations(args: argparse.Namespace) -> str | None:
    is_off = args.activations == "none" or (
        args.activations == "auto" and device(args).type != "cpu"
    )
    return None if is_off else args.activations


def opened(args: argparse.Namespace, takes_encoders: bool = False) -> "PreTrainedModel":
    """Returns the model as its files have it."""
    activations = _activations(args)
    with _opening(args.model, "model"):
        if not gguf_location(args.model, args.gguf_file):
            _require_known(args.model)
        settings = {"adapter": args.adapter, "gguf_file": args.gguf_file}
        loaded = load(args.model, dtype=args.dtype or "auto", activations=activations, **settings)
    if not loaded.can_generate() or (loaded.config.is_encoder_decoder and not takes_encoders):
        raise UsageError(
            f"{args.model!r} is a {type(loaded).__name__}, not a causal language model."
        )
    if loaded.main_input_name != "input_ids":
        raise UsageError(f"{args.model!r} is a {type(loaded).__name__}, which does not read text.")
    return loaded


def model(args: argparse.Namespace, takes_encoders: bool = False) -> "PreTrainedModel":
    target, loaded = device(args), opened(args, takes_encoders)
    if args.quantize:
        with Console(stderr=True).status("Quantizing"):
            quantized(loaded, args)
    return loaded.to(target).eval()


def quantized(
    dense: "PreTrainedModel", args: argparse.Namespace, calibrate: bool = False, seed: int = 0
) -> None:
    settings = {"group_size": args.group_size, "activations": _activations(args), "skip": args.skip}
    try:
        quantize(
            dense, args.quantize or "int4", **settings, calibrate=calibrate, experts=True, seed=seed
        )
    except ValueError as error:
        raise UsageError(f"cannot quantize {args.model!r}: {str(error).rstrip('.')}.") from error


def tokenizer(args: argparse.Namespace, config: "PreTrainedConfig") -> "PreTrainedTokenizerBase":
    with _opening(args.model, "tokenizer of"):
        from transformers import AutoTokenizer

        if located := gguf_location(args.model, args.gguf_file):
            from fxweld.weights.checkpoints.gguf import tokenizers

            return tokenizers.load(*located)
        if os.path.isdir(args.model) and not any(map(_is_of_a_tokenizer, os.listdir(args.model))):
            raise FileNotFoundError("the folder has no tokenizer's files")
        return AutoTokenizer.from_pretrained(args.model, config=config, trust_remote_code=False)


def _is_of_a_tokenizer(file: str) -> bool:
    return file.startswith(("tokenizer", "vocab", "tekken")) or file.endswith(".model")


def require_room(model: "PreTrainedModel", tokens: int) -> None:
    limit = context_length(model)
    if limit is not None and tokens > limit:
        raise UsageError(
            f"the prompt and new tokens come to {tokens}, and the model takes {limit}."
        )


def require_writable(name: str) -> None:
    """Refuses an unwritable path now, and not after the long work whose result goes there."""
    path = Path(name)
    writable = os.access(path if os.path.exists(path) else path.parent, os.W_OK)
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not writable:
        raise UsageError(f"cannot write a file at {name!r}.")


@contextmanager
def writing(name: str) -> Iterator[Path]:
    try:
        yield Path(name)
    except OSError as error:
        raise UsageError(f"cannot write a file at {name!r}: {error.strerror}.") from error
