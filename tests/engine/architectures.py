"""Every causal and encoder-decoder architecture of transformers, shrunk from its default config."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedConfig
from transformers.models.auto import modeling_auto

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
ENCODER_DECODERS = sorted(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LAYERS = 200, 4
_MOST_PARAMETERS = 40_000_000

_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim lru_width "
    "attention_hidden_size embedding_dim input_embedding_size output_embedding_size",
    96: "intermediate_size ffn_dim n_inner d_ff dff d_inner encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank moe_shared_expert_intermediate_size",
    16: "head_dim d_kv d_head v_head_dim kv_channels global_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size swa_head_dim swa_v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    6: "sliding_window attention_chunk_size window_size attention_window_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_encoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_BY_NAME = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configs leave these to a checkpoint.
_REQUIRED = "head_dim", "num_experts_per_tok", "n_routed_experts", "num_key_value_heads"


def _shrunk(config):
    old = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    new = {}
    for name, setting in old.items():
        if isinstance(vars(config).get(name), PreTrainedConfig):
            new[name] = _shrunk(vars(config)[name])
        elif name == "per_layer_config":
            continue
        elif name in _BY_NAME and (type(setting) is int or name.endswith("token_id")):
            new[name] = setting and _BY_NAME[name] if type(setting) is int else _BY_NAME[name]
        elif name in _REQUIRED and setting is None:
            new[name] = _BY_NAME[name]
        elif isinstance(setting, list) and len(setting) == layers:
            # The first and the last layers have each of the kinds, in most models.
            new[name] = setting[: LAYERS - 1] + setting[-1:]
        elif name not in ("qk_head_dim", "model_type", "transformers_version"):
            new[name] = copy.deepcopy(setting)
    if "kv_lora_rank" in new:
        new |= {"num_key_value_heads": LAYERS, "head_dim": 8}
    if "attn_layer_period" in new:
        new |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "attention_types" in new:
        new["attention_types"] = [[["global", "local"], LAYERS // 2]]
    if "conv_L_cache" in new:
        new["layer_types"] = ["conv", "conv", "full_attention", "conv"]
    if {"n_groups", "expand", "num_heads"} <= new.keys():
        new |= {"num_heads": 8, "n_groups": 2}
    if "mamba_d_ssm" in new:
        new["mamba_d_ssm"] = 128
    if "attn_layer_indices" in new:
        new["attn_layer_indices"] = [1]
    if "mamba_n_heads" in new:
        new |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 1}
    return type(config)(**new)


def build(model_type, is_causal):
    """Returns the model in fp32, or None if its config cannot be shrunk to one that runs."""
    kind = AutoModelForCausalLM if is_causal else AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    try:
        config = _shrunk(AutoConfig.for_model(model_type))
        if is_causal and hasattr(config, "is_decoder"):
            config.is_decoder = True
        with torch.device("meta"):
            if kind.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
                return None
        model = kind.from_config(config, dtype=torch.float32).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
        return model if all(each.isfinite().all() for each in logits(model)) else None
    except Exception:  # noqa: BLE001 (no code of ours has run)
        return None


def logits(model):
    """The logits of each token that `generate` makes, for a padded batch and for one sequence."""
    ids = torch.randint(3, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, slice(-2, None) if model.config.is_encoder_decoder else slice(2)] = 0
    settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    settings |= {"num_beams": 1, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}
    if model.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 1
    calls = {"input_ids": ids, "attention_mask": mask}, {"input_ids": ids[:1, :3]}
    return [torch.stack(model.generate(**call, **settings).logits) for call in calls]
