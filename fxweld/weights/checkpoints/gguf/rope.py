"""RoPE's settings and tensors in a GGUF file, as transformers' `rope_parameters`."""

import math
from collections.abc import MutableMapping

import torch
from torch import Tensor

from fxweld.weights.checkpoints.gguf.files import Stored
from fxweld.weights.checkpoints.settings import Settings

_DEFAULT_BASE = 10000.0
_YARN = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
# Llama 3.1 to 3.3 differ only in their factor.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def settings(
    keys: Settings, tensors: MutableMapping[str, Stored], head_dim: int, model_type: str
) -> dict[str, object]:
    unread = {key for key in keys.values if key.startswith("rope.")} - {"rope.scaling.finetuned"}

    def take(key: str, allowed: type | tuple[object, ...], default: object) -> float:
        unread.discard(key)
        return keys.get(key, allowed, default)

    base, longest = take("rope.freq_base", float, _DEFAULT_BASE), keys.get("context_length", int)
    dims = int(take("rope.dimension_count", int if model_type == "phi3" else (head_dim,), head_dim))
    kind = take("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = take("rope.scaling.factor", float, take("rope.scale_linear", float, 1.0)) or 1.0
    original = take("rope.scaling.original_context_length", int, longest)

    def factors(name: str) -> Tensor:
        if name not in tensors:
            keys.fail("rope.scaling.type", f"needs the tensor {name}, which is missing")
        stored = tensors.pop(name)
        if stored.shape != (dims // 2,) or not (values := stored.dense(torch.float32)).gt(0).all():
            stored.fail(f"must hold {dims // 2} positive factors")
        return values

    own: dict[str, object] = {"rope_type": "default"}
    if kind == "yarn":
        own = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        own |= {field: take(key, object, None) for key, field in _YARN.items() if key in unread}
    elif kind == "linear" and factor != 1:
        own = {"rope_type": kind, "factor": factor}
    elif "rope_freqs.weight" in tensors:
        own = _divided_by(factors("rope_freqs.weight"), base, longest)
    elif kind == "longrope" or "rope_factors_long.weight" in tensors:
        short, long = (factors(f"rope_factors_{each}.weight") for each in ("short", "long"))
        own = _long_rope(
            short, long, take("rope.scaling.attn_factor", float, 1.0), original, longest
        )
    own["rope_theta"] = base
    if dims != head_dim:
        own["partial_rotary_factor"] = dims / head_dim
    if model_type == "gemma3_text":
        local = {
            "rope_type": "default",
            "rope_theta": take("rope.freq_base_swa", float, _DEFAULT_BASE),
        }
        own = {"full_attention": own, "sliding_attention": local}
    for key in sorted(unread):
        keys.fail(
            key, f"is {keys.values[key]!r}, and fxweld has no place for that in this model's RoPE"
        )
    # Phi-3 keeps this beside its RoPE's parameters too.
    beside = {"original_max_position_embeddings": original} if model_type == "phi3" else {}
    return {"rope_parameters": own, **beside}


def _long_rope(
    short: Tensor, long: Tensor, scale: float, original: float, longest: int
) -> dict[str, object]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "attention_factor": scale,
        "factor": longest / max(original, 1),
        "original_max_position_embeddings": original,
    }


def _divided_by(factors: Tensor, base: float, longest: int) -> dict[str, object]:
    """Describes frequencies that are each divided by a factor. Llama 3's have a name."""
    factor = float(factors.max())
    low, high, original = _LLAMA3.values()
    frequencies = base ** -(torch.arange(len(factors), dtype=torch.float64) / len(factors))
    kept = ((original * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    if torch.allclose(1 / ((1 - kept) / factor + kept), factors.double(), rtol=1e-4):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA3}
    return _long_rope(factors, factors, 1.0, longest, longest)
