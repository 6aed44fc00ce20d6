"""Checkpoints in block fp8, MXFP4 and NVFP4, written from their definitions."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fxweld
from tests.engine.support import IDS, build, close
from tests.support import profiled
from tests.weights.writers import edit_settings, edit_tensors

pytestmark = pytest.mark.usefixtures("without_gradients")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nibbles(shape):
    """Returns random bytes, and the values that they hold, the low nibble's first."""
    codes = torch.randint(16, shape)
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte(), E2M1[codes]


def block_fp8(shape, dtype=torch.float32):
    codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    scales = (torch.rand([-(-size // 128) for size in shape]) / 500 + 1e-3).to(dtype)
    wide = (
        scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    )
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * wide


def tensor_fp8(shape):
    codes, scale = (torch.randn(shape) * 50).to(torch.float8_e4m3fn), torch.tensor(0.002)
    return {
        "weight": codes,
        "weight_scale": scale,
        "input_scale": scale.clone(),
    }, codes.float() * scale


def modelopt_fp4(shape):
    (packed, values), scale = nibbles(shape), torch.rand(()) / 9000 + 1e-4
    factors = (torch.rand(shape[0], shape[1] // 16) * 400).to(torch.float8_e4m3fn)
    tensors = {"weight": packed, "weight_scale": factors, "weight_scale_2": scale}
    return tensors, values * factors.float().repeat_interleave(16, 1) * scale


def finish(folder, model, state, settings):
    config = model.config.to_dict() | {"dtype": "float32", "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file(state, folder / "model.safetensors")
    return model


def write(folder, make, settings):
    """Writes a mixture of experts, each expert's layers apart. Returns the dense model."""
    model = build(
        "qwen2_moe", hidden_size=192, moe_intermediate_size=160, shared_expert_intermediate_size=32
    )
    state = {}
    for name, weight in model.state_dict().items():
        path = name.rpartition(".")[0]
        if ".experts." in name:
            leaves = ["down_proj"] if "down" in name else ["gate_proj", "up_proj"]
            layers = {
                f"{path}.{expert}.{leaf}": rows
                for expert, matrix in enumerate(weight)
                for leaf, rows in zip(leaves, matrix.chunk(len(leaves)), strict=True)
            }
        elif name.endswith("_proj.weight"):
            layers = {path: weight}
        else:
            layers, state[name] = {}, weight.clone()
        for layer, rows in layers.items():
            tensors, values = make(rows.shape)
            rows.copy_(values)
            state |= {f"{layer}.{part}": each for part, each in tensors.items()}
    return finish(folder, model, state, settings)


def assert_opens_as(folder, dense):
    found, ran = profiled(model := fxweld.load(folder), IDS)
    assert ran["fxweld::quant_grouped_linear_out"] == 4
    close(found.logits, dense(IDS).logits)
    return model


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
FORMS = {
    "block fp8": (block_fp8, BLOCKS),
    "with powers of two": (lambda shape: block_fp8(shape, torch.float8_e8m0fnu), BLOCKS),
    "fp8 by tensor": (tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "ModelOpt's fp8": (tensor_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "ModelOpt's NVFP4": (modelopt_fp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_is_its_own_dequantization(tmp_path, form):
    assert_opens_as(tmp_path, write(tmp_path, *FORMS[form]))


def test_nvfp4_with_its_settings_in_modelopts_file_saves(tmp_path):
    dense = write(tmp_path, modelopt_fp4, None)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    fxweld.save(assert_opens_as(tmp_path, dense), tmp_path)
    assert_opens_as(tmp_path, dense)


def write_gpt_oss(folder):
    model, state = build("gpt_oss", intermediate_size=96), {}
    for name, weight in model.state_dict().items():
        if weight.dim() < 3:
            state[name] = weight.clone()
            continue
        packed, values = nibbles((*weight.mT.shape[:2], weight.shape[1] // 32, 32))
        scales = torch.randint(119, 123, packed.shape[:-1], dtype=torch.uint8)
        weight.mT.copy_((values * 2.0 ** (scales[..., None] - 127.0)).flatten(2))
        state |= {f"{name}_blocks": packed, f"{name}_scales": scales}
    return finish(folder, model, state, {"quant_method": "mxfp4"})


def test_mxfp4_as_gpt_oss_ships_it(tmp_path):
    dense = write_gpt_oss(tmp_path)
    settings = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings
    )
    weights = (each.model.layers[1].mlp.experts.gate_up_proj.float() for each in (theirs, dense))
    assert torch.equal(*weights)
    fxweld.save(assert_opens_as(tmp_path, dense), tmp_path)
    assert_opens_as(tmp_path, dense)


def test_faults_are_named(tmp_path):
    write(tmp_path, block_fp8, BLOCKS)
    for block, message in (([64, 128], "weight_scale_inv has shape"), ([128], "must be two sizes")):
        edit_settings(tmp_path, weight_block_size=block)
        with pytest.raises(ValueError, match=message):
            fxweld.load(tmp_path)
    write_gpt_oss(tmp_path)
    edit_tensors(
        tmp_path, lambda all: all["model.layers.0.mlp.experts.down_proj_scales"].fill_(255)
    )
    with pytest.raises(ValueError, match="down_proj_scales is not finite"):
        fxweld.load(tmp_path)
