"""Makes a transformers config from a GGUF file's metadata. Each key is used, or refused by name.

transformers' table renames most keys. It skips RoPE's scaling, some sizes and some caps, for which
it would take the defaults of another model.
"""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

from fxweld.weights.checkpoints.gguf import rope
from fxweld.weights.checkpoints.gguf.files import END_TOKENS, Stored
from fxweld.weights.checkpoints.settings import Settings


class Architecture(NamedTuple):
    """What llama.cpp knows of an architecture, and its files do not say."""

    model_type: str
    rotates_pairs: bool = False  # queries and keys have their rows in the order of RoPE's pairs
    norm_offset: float = 0.0  # was added to the weights of the norms
    # At this depth, scores are scaled by the model's width over its heads, not by a head's width.
    wide_scale_layers: int | None = None


ARCHITECTURES = {
    "llama": Architecture("llama", rotates_pairs=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3moe": Architecture("qwen3_moe"),
    "phi3": Architecture("phi3"),
    "gemma2": Architecture("gemma2", norm_offset=1.0, wide_scale_layers=46),
    "gemma3": Architecture("gemma3_text", norm_offset=1.0, wide_scale_layers=62),
    "gpt-oss": Architecture("gpt_oss"),
}
# These apply where the model's config has the field.
_FURTHER = {
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# Models have a field for these only where they can differ from this value.
_NEUTRAL = {"attention.causal": True, "expert_count": 0, "expert_used_count": 0}
_REQUIRED = "block_count", "embedding_length", "attention.head_count", "context_length"


def architecture_of(metadata: Settings) -> tuple[str, Architecture]:
    name = metadata.get("general.architecture", ARCHITECTURES)
    metadata.get("general.type", ("model",), None)
    return name, ARCHITECTURES[name]


def read(metadata: Settings, tensors: MutableMapping[str, Stored]) -> Settings:
    """Returns what config.json would hold. It takes RoPE's tensors out of `tensors`."""
    from transformers import CONFIG_MAPPING
    from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

    name, architecture = architecture_of(metadata)
    prefix, kind = f"{name}.", architecture.model_type
    pairs = metadata.values.items()
    own = {key.removeprefix(prefix): value for key, value in pairs if key.startswith(prefix)}
    keys = Settings(own, metadata.file, prefix)
    layers, width, heads, _ = (keys.get(key, int) for key in _REQUIRED)
    if min(layers, width, heads) < 1 or layers > len(tensors):
        keys.fail(
            "block_count", f"is {layers}, of width {width} and {heads} heads, which no file holds"
        )
    renames = GGUF_CONFIG_MAPPING[kind.removesuffix("_text")]
    if kind == "llama" and keys.get("expert_count", int, 0):
        kind = "mixtral"
    defaults = CONFIG_MAPPING[kind]()

    head_dim = keys.get("attention.key_length", int, width // heads)
    config: dict[str, Any] = GGUF_CONFIG_DEFAULTS_MAPPING.get(kind, {}) | {
        "model_type": kind,
        "head_dim": head_dim,
        "num_key_value_heads": heads,
        "tie_word_embeddings": "output.weight" not in tensors,
        **rope.settings(keys, tensors, head_dim, kind),
        **_from_tensors(tensors, defaults),
        **_token_ids(metadata),
    }
    if architecture.wide_scale_layers:
        is_wide = layers == architecture.wide_scale_layers
        config["query_pre_attn_scalar"] = width // heads if is_wide else head_dim
        keys.get("attention.sliding_window", int)
    neutral = _NEUTRAL | {"attention.key_length": head_dim, "attention.value_length": head_dim}
    neutral["expert_feed_forward_length"] = own.get("feed_forward_length", 0)
    for key, value in own.items():
        field = renames.get(key) or _FURTHER.get(key)
        if key.startswith("rope.") or (key == "vocab_size" and "vocab_size" in config):
            continue
        if field and hasattr(defaults, field):
            config[field] = value or None
        elif value != neutral.get(key):
            keys.fail(key, f"is {value!r}, and fxweld has no place for that in a {kind} model")
    return Settings(config, metadata.file)


def _from_tensors(tensors: MutableMapping[str, Stored], defaults: object) -> dict[str, object]:
    """Returns the settings that only the tensors show."""
    sizes = {
        "vocab_size": ("token_embd.weight", 0),
        "moe_intermediate_size": ("blk.0.ffn_down_exps.weight", -1),
        "shared_expert_intermediate_size": ("blk.0.ffn_down_shexp.weight", -1),
    }
    found: dict[str, object] = {
        field: tensors[name].shape[axis] for field, (name, axis) in sizes.items() if name in tensors
    }
    found["attention_bias"] = "blk.0.attn_q.bias" in tensors
    found["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    return {field: value for field, value in found.items() if hasattr(defaults, field)}


def _token_ids(metadata: Settings) -> dict[str, object]:
    def token(name: str) -> int | None:
        return metadata.get(f"tokenizer.ggml.{name}_token_id", int, None)

    spelled = dict(zip(END_TOKENS, metadata.get("tokenizer.ggml.tokens", list, []), strict=False))
    if spelled.get(b"<|return|>", -1) >= 0:
        # Beside that token, this one ends only a message within the answer.
        del spelled[b"<|end|>"]
    found = *map(token, ("eos", "eot", "eom")), *spelled.values()
    ends = list(dict.fromkeys(each for each in found if each is not None and each >= 0))
    return {
        "bos_token_id": token("bos"),
        "pad_token_id": token("padding"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }
