"""Today's architectures through `generate`, at the widths of their smallest published sizes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from fxweld.bench import decode, generate
from fxweld.bench.results import Row
from fxweld.engine import api
from fxweld.engine.program import leaves
from fxweld.measuring import timing
from fxweld.weights.traffic import bytes_a_token

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
# The mixtures of experts have as many layers as fit in some 6 GB.
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        (248320, 1024, 3584, 24, 8, 2, 256, True),
        {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "LFM2-350M": (
        "lfm2",
        (65536, 1024, 6656, 16, 16, 8, 64, True),
        {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    "Gemma 4 E2B": (
        "gemma4_text",
        (262144, 1536, 6144, 15, 8, 1, 256, True),
        {
            "num_kv_shared_layers": 5,
            "use_double_wide_mlp": True,
            "sliding_window": 512,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 3,
        },
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        (201088, 2880, 2880, 2, 64, 8, 64, False),
        {"num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (151936, 2048, 6144, 4, 32, 4, 128, False),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}
# A shared machine's bandwidth changes within seconds, so the rounds are many and short.
_TOKENS, _ROUNDS = 6, 21
_PROMPT, _CONTEXT = 4, 8000


def build(name: str) -> "PreTrainedModel":
    """Initialising billions of weights would take minutes, so they repeat one random block."""
    from transformers import AutoConfig, AutoModelForCausalLM, initialization

    kind, sizes, others = MODELS[name]
    config = AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)), **others)
    with initialization.no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.tie_weights()
    block = 0.02 * torch.randn(1_000_003, dtype=torch.bfloat16)
    for parameter in model.parameters():
        for part in parameter.detach().view(-1).split(len(block)):
            part.copy_(block[: len(part)] + (parameter.dim() == 1))
    return model


def steps(device: torch.device) -> Iterator[Row]:
    for name in MODELS:
        model = build(name)
        ids, ours = (
            generate.prompt(model, tokens=_PROMPT),
            generate.with_programs(model, strict=False),
        )
        clocks = {"fxweld": generate.clock(ours, ids, _TOKENS)}
        with generate.as_gguf(model) as path, generate.in_llama_cpp(path, ids, _TOKENS) as theirs:
            ms = timing.medians(
                clocks | {"floor": generate.floor(model, reads=_TOKENS)} | theirs, _ROUNDS
            )
        yield Row(
            f"{name}, {model.config.num_hidden_layers} layers",
            ms,
            [generate.share_of_floor(ms, 0.85), *generate.against_llama_cpp(ms, None)],
            note=f"{bytes_a_token(model) / 1e9:.2f} GB a token",
        )


def long_contexts(device: torch.device) -> Iterator[Row]:
    return (_long_context(name, api.compile(build(name))) for name in MODELS)


def _long_context(name: str, model: "PreTrainedModel") -> Row:
    """The prompt is read once. Each round then goes on from where the last one ended."""
    from transformers import DynamicCache

    ids, cache = generate.prompt(model, tokens=_CONTEXT), DynamicCache(config=model.config)
    settings = {decode.cache_keyword(model): cache, "eos_token_id": None, "pad_token_id": 0}
    seconds = []

    def clock() -> float:
        nonlocal ids
        stamps = generate.Stamps()
        ids = model.generate(ids, max_new_tokens=_TOKENS, streamer=stamps, **settings)
        seconds.append(stamps[1] - stamps[0])
        return stamps.milliseconds()

    clock()
    held = [each for layer in cache.layers for each in leaves(vars(layer))]
    cached = sum(each.nbytes for each in held if isinstance(each, torch.Tensor))
    ms = timing.medians({"fxweld": clock, "floor": generate.floor(model, cached, _TOKENS)}, _ROUNDS)
    note = f"{cached / 1e6:.0f} MB of cache; the prompt took {seconds[0]:.0f} s"
    return Row(f"{name}, {_CONTEXT:,} tokens", ms, [generate.share_of_floor(ms, 0.75)], note=note)
