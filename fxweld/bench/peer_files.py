"""Writes a transformers model as a GGUF file, for llama.cpp to be timed on.

A Llama gives its own logits there. The other architectures have their weights' shapes and types,
and so do the same work, but their norms' offsets and their RoPE's scaling are not carried over.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Metadata = dict[str, int | float | list[int] | list[bool]]


def _experts(model: "PreTrainedModel") -> _Metadata:
    config = model.config
    return {
        "expert_count": len(model.model.layers[0].mlp.experts.down_proj),
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": getattr(
            config, "moe_intermediate_size", config.intermediate_size
        ),
        **({"attention.sliding_window": config.sliding_window} if config.sliding_window else {}),
    }


def _lfm2(model: "PreTrainedModel") -> _Metadata:
    config = model.config
    heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
    return {
        "attention.head_count_kv": heads,
        "feed_forward_length": model.model.layers[0].feed_forward.w1.out_features,
        "shortconv.l_cache": config.conv_L_cache,
    }


def _qwen35(model: "PreTrainedModel") -> _Metadata:
    config = model.config
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_count": 2 * len(model.model.rotary_emb.inv_freq),
        "rope.dimension_sections": [*model.model.rotary_emb.mrope_section, 0],
    }


def _gemma4(model: "PreTrainedModel") -> _Metadata:
    config, layers = model.config, model.model.layers
    metadata: _Metadata = {
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [layer.self_attn.is_sliding for layer in layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
    }
    for attention in (layer.self_attn for layer in layers):
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            metadata[name + "_swa" * attention.is_sliding] = attention.head_dim
    return metadata


# For each model type, llama.cpp's name and its own metadata.
_ARCHITECTURES: dict[str, tuple[str, Callable[["PreTrainedModel"], _Metadata]]] = {
    "llama": ("llama", lambda model: {}),
    "qwen3_moe": ("qwen3moe", _experts),
    "gpt_oss": ("gpt-oss", _experts),
    "lfm2": ("lfm2", _lfm2),
    "qwen3_5_text": ("qwen35", _qwen35),
    "gemma4_text": ("gemma4", _gemma4),
}


def _metadata(model: "PreTrainedModel") -> _Metadata:
    config = model.config
    attention = next(each for each in model.modules() if hasattr(each, "q_proj"))
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": attention.k_proj.out_features // attention.head_dim,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", 1e-5),
        "rope.freq_base": float(config.rope_parameters.get("rope_theta", 1e4)),
        **_ARCHITECTURES[config.model_type][1](model),
    }


def _tensors(model: "PreTrainedModel") -> Iterator[tuple[str, Tensor]]:
    """Yields each weight as llama.cpp lays it out, under a name that gguf's table knows."""
    config, state = model.config, model.state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in state.items():
        *_, layer, last = name.split(".")
        if config.model_type == "llama" and layer in heads:
            # llama.cpp rotates adjacent pairs, where transformers rotates halves.
            yield name, weight.unflatten(0, (heads[layer], 2, -1)).transpose(1, 2).flatten(0, 2)
        elif layer == "experts":
            is_transposed = weight.dim() == 3 and model.model.layers[0].mlp.experts.is_transposed
            kinds = last.partition("_proj")[0].split("_")
            suffix = "bias" if last.endswith("bias") else "weight"
            parts = (weight.mT if is_transposed else weight).chunk(len(kinds), 1)
            for kind, part in zip(kinds, parts, strict=True):
                yield f"{name.removesuffix(last)}{kind}_proj.{suffix}", part
        elif last == "A_log":
            yield name, -weight.exp()
        else:
            name = re.sub(r"(sinks|layer_scalar)$", r"\1.weight", name)
            yield (
                name.replace("dt_bias", "dt_proj.bias"),
                weight.squeeze(1) if "conv" in layer else weight,
            )
    if config.model_type == "gemma4_text":
        yield "rope_freqs.weight", torch.ones(model.model.layers[-1].self_attn.head_dim // 2)


def write(model: "PreTrainedModel", path: Path) -> Path:
    import gguf

    kind = _ARCHITECTURES[model.config.model_type][0]
    writer = gguf.GGUFWriter(path, kind)
    writer.add_tokenizer_model("none")
    for key, setting in _metadata(model).items():
        adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        adders[type(setting)](f"{kind}.{key}", setting)
    architecture = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, weight in _tensors(model):
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        # llama.cpp's converter keeps these in fp32 too.
        if weight.dim() == 1 or re.search(r"bias|conv(1d)?\.weight|gate_inp", own):
            writer.add_tensor(own, weight.float().cpu().numpy())
        else:
            bits = weight.bfloat16().contiguous().view(torch.uint8).cpu().numpy()
            writer.add_tensor(own, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
