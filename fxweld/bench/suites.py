"""The suites of `fxweld bench`. Each is imported only when it runs."""

import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

    from fxweld.bench.results import Row


class Suite(NamedTuple):
    function: str
    needs: tuple[str, ...] = ()

    def run(self, device: "torch.device") -> Iterator["Row"]:
        return pkgutil.resolve_name(f"fxweld.bench.{self.function}")(device)


_MODEL = ("transformers",)
_MODEL_ON_CPU = (*_MODEL, "cpu")
SUITES = {
    "generate": Suite("generate:single", _MODEL_ON_CPU),
    "generate-int4": Suite("generate:in_int4", _MODEL_ON_CPU),
    "generate-batch": Suite("generate:batched", _MODEL_ON_CPU),
    "speculation": Suite("speculation:speeds", (*_MODEL_ON_CPU, "download")),
    "architectures": Suite("architectures:steps", _MODEL_ON_CPU),
    "long-context": Suite("architectures:long_contexts", _MODEL_ON_CPU),
    "prompt": Suite("generate:prompts", _MODEL_ON_CPU),
    "process": Suite("first_use:processes", _MODEL_ON_CPU),
    "stalls": Suite("first_use:stalls", _MODEL_ON_CPU),
    "host": Suite("generate:host", _MODEL_ON_CPU),
    "generate-backend": Suite("generate:one_word", _MODEL_ON_CPU),
    "first-tokens": Suite("startup:first_tokens", _MODEL_ON_CPU),
    "recompiles": Suite("startup:recompiles", _MODEL_ON_CPU),
    "decode": Suite("decode:steps", _MODEL),
    "rewrites": Suite("decode:rewrites", _MODEL),
    "memory": Suite("memory:peaks", _MODEL),
    "head": Suite("ops:head"),
    "mlp": Suite("ops:mlp"),
    "attention-decode": Suite("attention:decode"),
    "attention-static-cache": Suite("attention:static_cache"),
    "attention-prefill": Suite("attention:prefill"),
    "attention-memory": Suite("attention:peak_memory"),
    "train-mlp": Suite("training:mlp"),
    "train-step": Suite("training:steps", _MODEL),
    "trainers": Suite("trainers:steps", (*_MODEL, "peft", "trl")),
    "trainer-losses": Suite("trainers:losses", (*_MODEL, "peft", "download")),
    "generate-lora": Suite("trainers:decoding", (*_MODEL, "peft")),
    "train-lora": Suite("training:lora_steps", (*_MODEL, "peft")),
    "quant-matmul": Suite("quant:matmul"),
    "quant-decode": Suite("quant:steps", _MODEL),
    "quant-memory": Suite("quant:footprint", _MODEL),
    "quant-quality": Suite("quality:schemes", (*_MODEL, "download")),
    "quant-calibration": Suite("quality:calibrated", (*_MODEL, "download")),
}
