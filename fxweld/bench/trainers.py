"""LoRA through the real trainers, with their defaults, after `fxweld.compile`."""

import copy
import functools
import importlib.util
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING
from unittest import mock

import torch
from torch import Tensor, nn

from fxweld.bench import decode, generate, memory
from fxweld.bench.results import Ratio, Row
from fxweld.bench.training import BATCH, LENGTH
from fxweld.engine import api
from fxweld.kernels import cpu
from fxweld.measuring import timing
from fxweld.weights.checkpoints.loading import load
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_held

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

_MODELS = {"cpu": "SmolLM2-360M", "cuda": "Llama-3 1B"}
_REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ROUNDS, _LOSSES = 3, 20
_OURS, _PACKED = "fxweld", "fxweld, int4"
# Each has the most memory that we may take, as a share of the smallest peer's.
_WORK = {"Trainer": 0.6, "Trainer, checkpointing": 0.6, "SFTTrainer": 1.0}


def _adapted(base: "PreTrainedModel", peer: str) -> nn.Module:
    import peft

    base = copy.deepcopy(base)
    if peer == _PACKED:
        quantize(base, "int4")
    elif peer == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=base)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    if peer == "inductor":
        model.compile()
    return api.compile(model) if peer.startswith(_OURS) else model


def _trainer(work: str, model: "PreTrainedModel", ids: Tensor, **settings: object) -> "Trainer":
    """Each call of its `train` is one pass over `ids`. It writes nothing to its folder."""
    import transformers

    settings |= {"num_train_epochs": 1, "per_device_train_batch_size": BATCH, "save_strategy": "no"}
    settings |= {"use_cpu": model.device.type == "cpu", "disable_tqdm": True}
    settings |= {"output_dir": tempfile.gettempdir()}
    if work == "SFTTrainer":
        import datasets
        import tokenizers
        import trl

        # The rows are already tokens, so the tokenizer only names the padding.
        words = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end")),
            eos_token="end",
        )
        table = datasets.Dataset.from_dict({"input_ids": ids.tolist()})
        config = trl.SFTConfig(**settings)
        trainer = trl.SFTTrainer(model, config, train_dataset=table, processing_class=words)
    else:
        settings["gradient_checkpointing"] = "checkpointing" in work
        rows = [{"input_ids": each, "labels": each} for each in ids.tolist()]
        arguments = transformers.TrainingArguments(**settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _seconds(trainer: "Trainer") -> float:
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def _first_seconds(trainer: "Trainer") -> float:
    """With the kernels built, and nothing else cached."""
    if trainer.args.use_cpu:
        cpu.load(cpu.QUANT, cpu.GLUE, cpu.BACKWARD)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder),
    ):
        return _seconds(trainer)


def _best(figures: Mapping[str, float]) -> float:
    return min(figure for peer, figure in figures.items() if not peer.startswith(_OURS))


@torch.enable_grad()
def steps(device: torch.device) -> Iterator[Row]:
    base = decode.build(_MODELS[device.type], device)
    ids = torch.randint(1, base.config.vocab_size, (BATCH, LENGTH))
    for work in _WORK:
        torch.compiler.reset()
        # Ours comes first, so its first step also pays for whatever a trainer imports.
        peers = [_OURS, *[_PACKED] * (work == "Trainer"), "eager", "inductor"]
        yield from _rows(work, {p: _trainer(work, _adapted(base, p), ids) for p in peers}, device)
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        # It patches transformers' classes for good, so it comes after every other peer.
        trainers = {"liger": _trainer("Trainer", _adapted(base, "liger"), ids)}
        yield Row("Trainer: step", _steps(trainers), unit="s")
        yield Row("Trainer: peak", _peaks(trainers, device), unit="MiB")


def _steps(trainers: Mapping[str, "Trainer"]) -> dict[str, float]:
    return timing.medians({p: functools.partial(_seconds, t) for p, t in trainers.items()}, _ROUNDS)


def _peaks(trainers: Mapping[str, "Trainer"], device: torch.device) -> dict[str, float]:
    return {peer: memory.allocated_by(t.train, device) / 2**20 for peer, t in trainers.items()}


def _rows(work: str, trainers: Mapping[str, "Trainer"], device: torch.device) -> Iterator[Row]:
    first = {peer: _first_seconds(trainers[peer]) for peer in (_OURS, "eager")}
    wait = Ratio("over eager's", first[_OURS] - first["eager"], at_most=30)
    yield Row(f"{work}: first step", first, [wait], unit="s")
    step = _steps(trainers)
    ratios = [Ratio("x the fastest peer", _best(step) / step[_OURS], at_least=1.15)]
    if _PACKED in step:
        dense, packed = (bytes_held(trainers[peer].model) for peer in (_OURS, _PACKED))
        ratios += [
            Ratio("int4 / bf16, time", step[_PACKED] / step[_OURS], at_most=1.15),
            Ratio("int4 / bf16, bytes", packed / dense, at_most=0.4),
        ]
    yield Row(f"{work}: step", step, ratios, unit="s")
    peak = _peaks(trainers, device)
    share = Ratio("/ the smallest peer", peak[_OURS] / _best(peak), at_most=_WORK[work])
    yield Row(f"{work}: peak", peak, [share], unit="MiB")


@torch.enable_grad()
def losses(device: torch.device) -> Iterator[Row]:
    """The real model learns Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    base = load(_REAL_MODEL, dtype=torch.bfloat16).to(device)
    texts = AutoTokenizer.from_pretrained(_REAL_MODEL)(sorted(topics.values())).input_ids
    ids = torch.tensor([*itertools.chain(*texts)][: _LOSSES * BATCH * LENGTH]).view(-1, LENGTH)
    found = {}
    for peer in ("eager", _OURS):
        model = _adapted(base, peer)
        trainer = _trainer("Trainer", model, ids, learning_rate=1e-3, logging_steps=1)
        trainer.train()
        found[peer] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    for place, (expected, own) in enumerate(zip(*found.values(), strict=True), 1):
        # bf16 values lie up to 0.8% apart.
        gap = Ratio("% apart", 100 * abs(own / expected - 1), at_most=0.8)
        yield Row(f"step {place}", {"eager": expected, _OURS: own}, [gap], unit="loss")


def decoding(device: torch.device) -> Iterator[Row]:
    base = decode.build(name := _MODELS[device.type], device)
    models = {"with LoRA": _adapted(base, _OURS).eval(), "without": api.compile(base)}
    ids = generate.prompt(base).to(device)
    clocks = {peer: generate.clock(model, ids, decode.NEW_TOKENS) for peer, model in models.items()}
    ms = timing.medians(clocks, 5)
    yield Row(name, ms, [Ratio("x without", ms["without"] / ms["with LoRA"], at_least=0.85)])
