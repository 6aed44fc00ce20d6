"""Whole decode steps of transformers' Llama, with random bf16 weights and a static cache."""

import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from fxweld.backend import Backend
from fxweld.bench.results import Ratio, Row
from fxweld.measuring import timing
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutputWithPast

    Forward = Callable[..., CausalLMOutputWithPast]

PROMPT_TOKENS, NEW_TOKENS = 32, 128
_WARM_UP = 4
TIMED_STEPS = NEW_TOKENS - _WARM_UP - 1
_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SHAPES = {
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, True),
    "SmolLM2-360M": (49152, 960, 2560, 32, 15, 5, True),
    "SmolLM2-1.7B": (49152, 2048, 8192, 24, 32, 32, True),
    "Llama-3 1B": (128256, 2048, 8192, 16, 32, 8, True),
    "Llama-3 8B": (128256, 4096, 14336, 32, 32, 8, False),
}
MODELS = {"cpu": ("SmolLM2-135M",), "cuda": ("Llama-3 1B", "Llama-3 8B")}
_CPU_TARGETS: dict[int, float | None] = {1: 1.25, 8: 1.5}
H100_SHARES = {"Llama-3 1B": 0.65, "Llama-3 8B": 0.8}


def build(name: str, device: torch.device, **changes: int) -> "PreTrainedModel":
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**dict(zip(_FIELDS, SHAPES[name], strict=True)) | changes)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def compiled(
    model: "PreTrainedModel", backend: Backend | str, gpu_mode: str = "reduce-overhead"
) -> "Forward":
    mode = gpu_mode if model.device.type == "cuda" else None
    return torch.compile(model, backend=backend, mode=mode, dynamic=False, fullgraph=True)


def cache_keyword(model: "PreTrainedModel") -> str:
    """Names the forward's cache argument, which transformers 5.27 renamed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def stepper(
    model: "PreTrainedModel",
    forward: "Forward",
    batch: int,
    slots: int = PROMPT_TOKENS + NEW_TOKENS,
    grows: bool = False,
) -> timing.Work:
    """Fills a cache of its own with a prompt, and returns a call that decodes one more token."""
    from transformers import DynamicCache, StaticCache

    own = (
        DynamicCache(config=model.config)
        if grows
        else StaticCache(model.config, max_cache_len=slots)
    )
    cache = {cache_keyword(model): own}
    ids = torch.randint(model.config.vocab_size, (batch, slots - NEW_TOKENS), device=model.device)
    model(ids, **cache, logits_to_keep=1)
    token = ids[:, -1:].clone()

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        token.copy_(forward(token, **cache).logits.argmax(-1))

    for _ in range(_WARM_UP):
        step()
    return step


def steps(device: torch.device) -> Iterator[Row]:
    for name in MODELS[device.type]:
        model = build(name, device)
        for batch in (1, 8):
            torch.compiler.reset()
            yield _row(name, model, batch, device)


def _row(name: str, model: "PreTrainedModel", batch: int, device: torch.device) -> Row:
    forwards = {
        "eager": model,
        "inductor": compiled(model, "inductor"),
        "fxweld": compiled(model, Backend(strict=True)),
    }
    if device.type == "cuda":
        forwards["max-autotune"] = compiled(model, "inductor", "max-autotune")
    peers = {peer: stepper(model, forward, batch) for peer, forward in forwards.items()}
    if device.type == "cpu":
        peers["floor"] = timing.reading([torch.ones(bytes_a_token(model) // 8, dtype=torch.int64)])
    ms = timing.wall_clock(peers, TIMED_STEPS, device)
    if device.type == "cuda":
        ms["floor"] = bytes_a_token(model) / timing.copy_bandwidth(device)
    share, target = None, _CPU_TARGETS[batch]
    if device.type == "cuda":
        share, target = (H100_SHARES[name], 1.2) if batch == 1 else (None, None)
    best = min(ms[peer] for peer in forwards if peer != "fxweld")
    ratios = [
        Ratio("share of bandwidth", ms["floor"] / ms["fxweld"], at_least=share),
        Ratio("x best peer", best / ms["fxweld"], at_least=target),
    ]
    return Row(f"{name}, batch {batch}", ms, ratios)


def _with_experts(device: torch.device) -> "PreTrainedModel":
    """Builds four layers of Qwen1.5-MoE-A2.7B's width, with a quarter of its experts."""
    from transformers import AutoModelForCausalLM, MixtralConfig

    sizes = (32000, 2048, 1408, 4, 16, 16, False)
    config = MixtralConfig(
        **dict(zip(_FIELDS, sizes, strict=True)), num_local_experts=15, num_experts_per_tok=4
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def rewrites(device: torch.device) -> Iterator[Row]:
    """Times what each rewrite gains: a step with it, and a step with it alone disabled."""
    fusions = "siblings", "norm", "epilogue", "rotary", *["sequence"] * (device.type == "cpu")
    for model, kinds in (
        (build(MODELS[device.type][0], device), fusions),
        (_with_experts(device), ("experts",)),
    ):
        torch.compiler.reset()
        backends = {kind: Backend(disable=(kind,), measure=False) for kind in kinds}
        backends["fxweld"] = Backend(measure=False)
        peers = {name: stepper(model, compiled(model, each), 1) for name, each in backends.items()}
        ms = timing.wall_clock(peers, TIMED_STEPS, device)
        for kind in kinds:
            figures = {"without": ms[kind], "fxweld": ms["fxweld"]}
            yield Row(kind, figures, [Ratio("gain", ms[kind] / ms["fxweld"], at_least=1.0)])
