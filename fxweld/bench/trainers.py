"""LoRA through the real trainers, with their defaults, after `fxweld.compile`."""

import copy
import importlib.util
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fxweld.bench import decode, generate, memory
from fxweld.bench.results import Ratio, Row
from fxweld.bench.training import BATCH, LENGTH
from fxweld.engine import api
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_held

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

_MODELS = {"cpu": "SmolLM2-360M", "cuda": "Llama-3 1B"}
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


def _trainer(work: str, model: "PreTrainedModel", folder: str) -> "Trainer":
    """Each call of its `train` is one step."""
    import transformers

    ids = torch.randint(model.config.vocab_size, (BATCH, LENGTH)).tolist()
    settings = {"max_steps": 1, "per_device_train_batch_size": BATCH, "save_strategy": "no"}
    settings |= {"use_cpu": model.device.type == "cpu", "disable_tqdm": True}
    if work == "SFTTrainer":
        import datasets
        import trl

        words = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct")
        rows = datasets.Dataset.from_dict({"input_ids": ids})
        config = trl.SFTConfig(folder, **settings)
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=words)
    else:
        settings["gradient_checkpointing"] = "checkpointing" in work
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": each, "labels": each} for each in ids]
        )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _seconds(trainer: "Trainer") -> float:
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def _best(figures: Mapping[str, float]) -> float:
    return min(figure for peer, figure in figures.items() if not peer.startswith(_OURS))


def steps(
    device: torch.device,
    works: Sequence[str] = tuple(_WORK),
    stock: Sequence[str] = ("eager", "inductor"),
    rounds: int = 3,
) -> Iterator[Row]:
    base = decode.build(_MODELS[device.type], device)
    has_liger = device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None
    for work in works:
        torch.compiler.reset()
        peers = [*stock, _OURS, *[_PACKED] * (work == "Trainer")]
        with tempfile.TemporaryDirectory() as folder:
            trainers = {peer: _trainer(work, _adapted(base, peer), folder) for peer in peers}
            yield from _rows(work, trainers, device, rounds)
    if has_liger:
        # It patches transformers' classes for good, so it comes after every other peer.
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer("Trainer", _adapted(base, "liger"), folder)
            yield Row(
                "Trainer: step", {"liger": min(_seconds(trainer) for _ in range(4))}, unit="s"
            )
            peak = memory.allocated_by(trainer.train, device) / 2**20
            yield Row("Trainer: peak", {"liger": peak}, unit="MiB")


def _rows(
    work: str, trainers: Mapping[str, "Trainer"], device: torch.device, rounds: int
) -> Iterator[Row]:
    first = {peer: _seconds(trainer) for peer, trainer in trainers.items()}
    wait = Ratio("over eager's", first[_OURS] - first["eager"], at_most=30)
    yield Row(f"{work}: first step", first, [wait], unit="s")
    times = [[_seconds(trainer) for trainer in trainers.values()] for _ in range(rounds)]
    step = dict(zip(trainers, torch.tensor(times).quantile(0.5, 0).tolist(), strict=True))
    ratios = [Ratio("x the fastest peer", _best(step) / step[_OURS], at_least=1.15)]
    if _PACKED in step:
        dense, packed = (bytes_held(trainers[peer].model) for peer in (_OURS, _PACKED))
        ratios += [
            Ratio("int4 / bf16, time", step[_PACKED] / step[_OURS], at_most=1.15),
            Ratio("int4 / bf16, bytes", packed / dense, at_most=0.4),
        ]
    yield Row(f"{work}: step", step, ratios, unit="s")
    peak = {peer: memory.allocated_by(t.train, device) / 2**20 for peer, t in trainers.items()}
    share = Ratio("/ the smallest peer", peak[_OURS] / _best(peak), at_most=_WORK[work])
    yield Row(f"{work}: peak", peak, [share], unit="MiB")


def decoding(device: torch.device) -> Iterator[Row]:
    base = decode.build(name := _MODELS[device.type], device)
    models = {"with LoRA": _adapted(base, _OURS).eval(), "without": api.compile(base)}
    ids = torch.randint(base.config.vocab_size, (1, 32), device=device)
    clocks = {peer: generate.clock(model, ids, 24) for peer, model in models.items()}
    times = torch.tensor([[clock() for clock in clocks.values()] for _ in range(6)])
    ms = dict(zip(clocks, times[1:].median(0).values.tolist(), strict=True))
    yield Row(name, ms, [Ratio("x without", ms["without"] / ms["with LoRA"], at_least=0.85)])
