"""Writes this folder's files: tiny random models through llama.cpp's converter and quantizer.

    python -m tests.weights.gguf_files.write PATH_OF_LLAMA_CPP

It needs llama-cpp-python, which gives the logits that are stored beside them.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import fxweld
from fxweld.bench import llama_cpp

FOLDER = Path(__file__).parent
# They are many, so that RoPE's slow frequencies and the sliding windows matter.
IDS = torch.arange(600).square()[None] // 7 % 32
SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE = {"hidden_size": 256, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2], "long_factor": [1.0, 2, 4, 9]}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 16, "hidden_size": 32}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 1e4, **parameters}}


# Each file's name has its model's type and settings, and llama.cpp's mixture of types.
FILES = {
    **{
        each: ("llama", WIDE, each)
        for each in ("Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "IQ4_XS", "Q3_K_M")
    },
    "llama3": (
        "llama",
        rope(**LLAMA3) | {"tie_word_embeddings": True, "max_position_embeddings": 16384},
        "Q8_0",
    ),
    "llama-other-factors": (
        "llama",
        rope(**LLAMA3 | {"original_max_position_embeddings": 64}),
        "Q8_0",
    ),
    "llama-linear": (
        "llama",
        rope(rope_type="linear", factor=4.0) | {"attention_bias": True},
        "Q8_0",
    ),
    "mixtral": ("mixtral", {"num_local_experts": 3, "head_dim": 16}, "Q4_0"),
    "qwen2": ("qwen2", rope(**YARN), "Q8_0"),
    "qwen3": ("qwen3", {"head_dim": 8}, "Q8_0"),
    "qwen2moe": (
        "qwen2_moe",
        EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 96},
        "Q4_0",
    ),
    "qwen3moe": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 3, "head_dim": 8, "norm_topk_prob": True},
        "Q4_0",
    ),
    "phi3": (
        "phi3",
        rope(**LONG, partial_rotary_factor=0.5) | {"original_max_position_embeddings": 256},
        "Q8_0",
    ),
    "gemma2": (
        "gemma2",
        GEMMA
        | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "Q8_0",
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "Q8_0",
    ),
    "gpt-oss": (
        "gpt_oss",
        rope(**YARN)
        | {
            "num_local_experts": 3,
            "num_experts_per_tok": 2,
            "head_dim": 8,
            "sliding_window": 16,
            "num_hidden_layers": 2,
        },
        "MXFP4_MOE",
    ),
}


def build(model_type, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    for name, parameter in model.named_parameters():
        is_matrix = parameter.dim() > 1 and "bias" not in name
        noise = torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if is_matrix else 0.2)
        parameter.copy_(noise * (2 if "q_proj" in name else 1) + (not is_matrix) * parameter)
    return model.eval()


def convert(model, folder):
    import conversion
    import gguf

    model.save_pretrained(folder)
    # Gemma's converter counts the tokenizer's words.
    words = {"model": {"vocab": list(range(model.config.vocab_size))}, "added_tokens": []}
    Path(folder, "tokenizer.json").write_text(json.dumps(words))
    path = Path(folder, "model.gguf")
    converter = conversion.get_model_class(type(model).__name__)(
        Path(folder), gguf.LlamaFileType.ALL_F32, path
    )

    def no_vocabulary():
        converter.gguf_writer.add_tokenizer_model("none")
        if not any(key.endswith(".vocab_size") for key in converter.gguf_writer.kv_data[0]):
            converter.gguf_writer.add_vocab_size(model.config.vocab_size)

    converter.set_vocab = no_vocabulary
    converter.write()
    return path


@torch.no_grad()
def main(checkout):
    sys.path[:0] = checkout, f"{checkout}/gguf-py"
    logits = {}
    for name, (model_type, settings, mixture) in FILES.items():
        model = build(model_type, settings)
        with tempfile.TemporaryDirectory() as folder:
            dense = convert(model, folder)
            found, expected = (each(IDS).logits for each in (fxweld.load(dense), model))
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
            path = FOLDER / f"{name}.gguf"
            path.write_bytes(llama_cpp.quantized(dense, mixture).read_bytes())
        engine = llama_cpp.Engine(path, 1024)
        logits[name] = torch.stack(
            [engine.logits(part.tolist()).clone() for part in IDS[0].split(50)]
        )
        engine.close()
    save_file(logits, FOLDER / "logits.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
