"""What quantizing costs a trained model's predictions, beside llama.cpp's formats."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxweld.bench import generate, llama_cpp
from fxweld.bench.results import Ratio, Row
from fxweld.weights.calibration import blocks, divergence
from fxweld.weights.checkpoints.loading import load
from fxweld.weights.rounding import quantize
from fxweld.weights.traffic import bytes_held

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
_MIXTURES = "Q4_0", "Q4_K_M", "IQ4_XS"
_PASSAGES, _PASSAGE_TOKENS = 8, 256


class _Judge:
    """Compares with the bf16 model on Python's language reference, which every installation has."""

    def __init__(self, model_id: str, device: torch.device) -> None:
        from pydoc_data.topics import topics

        from transformers import AutoTokenizer

        self.name = model_id.split("/")[1]
        self.model = load(model_id, dtype=torch.bfloat16).to(device)
        tokenizer = AutoTokenizer.from_pretrained(model_id)
        texts = (" ".join(topics[topic].split()) for topic in sorted(topics))
        encoded = (
            tokenizer(text, truncation=True, max_length=_PASSAGE_TOKENS).input_ids for text in texts
        )
        whole = [ids for ids in encoded if len(ids) == _PASSAGE_TOKENS]
        self.passages: Tensor = torch.tensor(
            whole[:: len(whole) // _PASSAGES][:_PASSAGES], device=device
        )
        self.logits = list(divergence.logits_of(self.model, self.passages))

    def copy(self) -> "PreTrainedModel":
        return blocks.sharing_copy(self.model)[0]

    def row(self, work: str, model: "PreTrainedModel") -> Row:
        mean, kept = divergence.between(self.logits, divergence.logits_of(model, self.passages))
        figures = {
            "KL divergence": mean,
            "% of top tokens": 100 * kept,
            "MB": bytes_held(model) / 1e6,
        }
        return Row(f"{self.name}, {work}", figures, unit="")


def schemes(device: torch.device) -> Iterator[Row]:
    """Each scheme with no calibration, with exact and with rounded activations."""
    judge = _Judge(MODELS[0], device)
    for scheme, group in (("int8", 128), ("fp8", 128), ("nf4", 64), ("int4", 32), ("int4", 128)):
        for activations in (None, "int8") if "int" in scheme else (None,):
            quantize(model := judge.copy(), scheme, group_size=group, activations=activations)
            yield judge.row(f"{scheme}, groups of {group}" + ", rounded" * bool(activations), model)


def calibrated(device: torch.device) -> Iterator[Row]:
    for model_id in MODELS:
        judge, theirs = _Judge(model_id, device), []
        with generate.as_gguf(judge.model) as path:
            for mixture in _MIXTURES if path else ():
                assert path
                # The file's weights meet exact activations, which favours it a little.
                file = llama_cpp.quantized(path, mixture)
                theirs.append(judge.row(mixture, load(file).to(device)))
                theirs[-1].figures["MB"] = file.stat().st_size / 1e6
                yield theirs[-1]
        model, start = judge.copy(), time.perf_counter()
        quantize(model, "int4", calibrate=True)
        note = f"{time.perf_counter() - start:.0f} s"
        own = judge.row("calibrated", model)
        ratios = [
            Ratio(f"of Q4_0's {name}", own.figures[name] / theirs[0].figures[name], at_most=most)
            for name, most in (("KL divergence", 0.55), ("MB", 1.05))
            if theirs
        ]
        yield Row(own.work, own.figures, ratios, "", note)
