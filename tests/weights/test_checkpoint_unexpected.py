"""Tensors and files beside a model's own. None that changes the weights is dropped in silence."""

import json
import re
import shutil

import pytest
import torch
import transformers

import fxweld
from tests import zoo
from tests.weights.test_architectures import SIZES
from tests.weights.test_checkpoints import LAYER, assert_same_logits
from tests.weights.writers import (
    FAMILY,
    IDS,
    add_tensors,
    edit_config,
    edit_tensors,
    write,
    write_dense,
)

pytestmark = pytest.mark.usefixtures("without_gradients")
either_kind = pytest.mark.parametrize("writer", [write, write_dense])
ATTENTION = "model.layers.0.self_attn"


@either_kind
def test_an_unexpected_tensor_that_would_change_a_layer_is_refused(tmp_path, writer):
    writer(tmp_path)
    for name in (
        *(f"{LAYER}.{part}" for part in ("weight_scale_inv", "SCB", "lora_A.weight")),
        f"base_model.model.{LAYER}.lora_B.weight",
        f"{ATTENTION}.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "norm.weight",  # a second name for model.norm.weight
    ):
        add_tensors(tmp_path, {name: torch.ones(128)})
        with pytest.raises(ValueError, match=re.escape(f"the tensor {name} ")):
            fxweld.load(tmp_path)
        edit_tensors(tmp_path, lambda tensors, name=name: tensors.pop(name))


def test_a_layer_with_both_codes_and_a_dense_weight_is_refused(tmp_path):
    write(tmp_path)
    add_tensors(tmp_path, {f"{LAYER}.weight": torch.ones(144, 128)})
    with pytest.raises(ValueError, match=f"{LAYER}.weight is dense, and its layer has codes"):
        fxweld.load(tmp_path)


@either_kind
def test_unexpected_tensors_that_change_nothing_are_ignored(tmp_path, writer):
    dense = writer(tmp_path)
    parts = ("k_scale", "v_zero_point", "attn.kv_scale", "q_proj.input_scale", "masked_bias")
    added = {f"{ATTENTION}.{part}": torch.ones(1) for part in (*parts, "rotary_emb.inv_freq")}
    added |= {f"{ATTENTION}.bias": torch.ones(1, 1, 4, 4), "lm_head.bias": torch.zeros(211)}
    add_tensors(tmp_path, added)
    assert_same_logits(fxweld.load(tmp_path), dense)


@either_kind
def test_a_stored_head_outweighs_a_config_that_ties_it(tmp_path, writer):
    dense = writer(tmp_path)
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    assert_same_logits(fxweld.load(tmp_path), dense)


def test_a_dense_checkpoint_may_hold_another_head(tmp_path):
    dense = write_dense(tmp_path)
    add_tensors(tmp_path, {"v_head.summary.weight": torch.ones(1, 128)})
    assert_same_logits(fxweld.load(tmp_path), dense)


@either_kind
@pytest.mark.parametrize("prefix", ["mtp.layers.0", "model.mtp_layers.0", "model.layers.2"])
def test_layers_that_predict_further_tokens_are_left_out(tmp_path, writer, prefix):
    dense = writer(tmp_path)
    edit_config(tmp_path, lambda config: config.update(num_nextn_predict_layers=1))

    def copy_a_layer(tensors):
        own = {name: each for name, each in tensors.items() if name.startswith("model.layers.1")}
        tensors |= {n.replace("model.layers.1", prefix): each.clone() for n, each in own.items()}

    edit_tensors(tmp_path, copy_a_layer)
    assert_same_logits(fxweld.load(tmp_path), dense)


@either_kind
def test_the_caller_may_ask_for_fewer_layers(tmp_path, writer):
    dense = writer(tmp_path)
    del dense.model.layers[1]
    assert_same_logits(fxweld.load(tmp_path, num_hidden_layers=1), dense)


@pytest.mark.parametrize(
    ("model_type", "activation", "following", "width"),
    [
        ("starcoder2", "model.layers.0.mlp.act", "c_proj", 64),
        ("bloom", "transformer.h.0.mlp.gelu_impl", "dense_4h_to_h", 256),
    ],
)
def test_awq_scales_divide_the_activation(tmp_path, model_type, activation, following, width):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, num_key_value_heads=2)
    dense = write(
        tmp_path, "awq", model=transformers.AutoModelForCausalLM.from_config(config).eval()
    )
    scales = (torch.rand(width) + 0.2).half()
    dense.get_submodule(f"{activation.rpartition('.')[0]}.{following}").weight.div_(scales)
    add_tensors(tmp_path, {f"{activation}.scales": scales})
    assert_same_logits(fxweld.load(tmp_path), dense)
    for bad, message in ((scales[1:], "has shape"), (scales * 0, "divides the activation by 0")):
        add_tensors(tmp_path, {f"{activation}.scales": bad})
        with pytest.raises(ValueError, match=f"{activation}.scales {message}"):
            fxweld.load(tmp_path)


def add_adapter(folder, dense):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(dense, config).eval()
    adapted.save_pretrained(folder)
    return adapted


@either_kind
def test_the_caller_says_whether_an_adapter_beside_the_weights_applies(tmp_path, writer):
    folder = tmp_path / "inner"
    folder.mkdir()
    dense = writer(folder)
    base, adapted = dense(IDS).logits, add_adapter(folder, dense)
    with pytest.raises(ValueError, match=r"adapter_config\.json: .* Pass adapter=True"):
        fxweld.load(tmp_path, subfolder="inner")
    file = folder / "adapter_config.json"
    file.write_text(file.read_text(), "utf-8-sig")
    assert_same_logits(fxweld.load(tmp_path, subfolder="inner", adapter=True), adapted)
    alone = fxweld.load(folder, adapter=False)
    torch.testing.assert_close(alone(IDS).logits, base, atol=2e-4, rtol=1e-4)

    settings = json.loads(file.read_bytes())
    for change in ({"target_modules": ["q_proj"]}, {"r": 2}):
        file.write_text(json.dumps(settings | change))
        with pytest.raises(ValueError, match=r"adapter_model\.safetensors: the tensor .*lora_A"):
            fxweld.load(folder, adapter=True)


def test_a_model_merged_into_its_adapters_folder_never_gets_it_twice(tmp_path):
    merged = add_adapter(tmp_path, zoo.build(FAMILY)).merge_and_unload()
    with pytest.raises(ValueError, match="this adapter has no model beside it"):
        fxweld.load(tmp_path)
    merged.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="whether it is merged into them already"):
        fxweld.load(tmp_path)
    assert_same_logits(fxweld.load(tmp_path, adapter=False, device_map="auto"), merged)

    # Only the folder that was asked for counts.
    (tmp_path / "other").mkdir()
    shutil.move(tmp_path / "adapter_config.json", tmp_path / "other")
    with pytest.warns(UserWarning, match=r"adapter_model\.safetensors is not applied"):
        assert_same_logits(fxweld.load(tmp_path), merged)
