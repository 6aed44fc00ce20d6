"""Tests each format against the package that defines it."""

import copy

import pytest
import torch
import transformers

import fxweld
from fxweld.weights.layers import QuantLinear
from tests import zoo
from tests.weights.test_architectures import SIZES
from tests.weights.test_checkpoint_settings import llava, move_to_text_config
from tests.weights.test_checkpoints import LAYER, assert_same_logits, divisible
from tests.weights.writers import (
    FAMILY,
    IDS,
    add_tensors,
    edit_config,
    edit_settings,
    edit_tensors,
    write_dense,
)

pytestmark = pytest.mark.usefixtures("without_gradients")


def by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def compress(folder, model, groups):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            layer.weight_scale.uniform_(0.3, 0.6).div_(2 ** (scheme.weights.num_bits - 1))
            if not scheme.weights.symmetric:
                layer.weight_zero_point.random_(-3, 4)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="200KB")
    compressor.update_config(folder)


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 32},
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 4, "strategy": "tensor", "symmetric": False},
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "strategy": "channel", "symmetric": False, "format": "naive-quantized"},
        {"num_bits": 8, "strategy": "channel", "format": "int-quantized"},
        {"num_bits": 8, "strategy": "tensor", "type": "float"},
        {"num_bits": 8, "strategy": "block", "block_structure": [32, 32], "type": "float"},
    ],
    ids=str,
)
def test_we_read_what_compressed_tensors_writes(tmp_path, weights):
    model, weights = divisible("qwen2"), dict(weights)
    layout = weights.pop("format", None)
    groups = {"all": {"targets": ["Linear"], "weights": weights, "format": layout}}
    groups["finer"] = {"targets": ["re:.*o_proj"], "weights": {"num_bits": 8, "group_size": 64}}
    compress(tmp_path, model, groups)
    ours = fxweld.load(tmp_path)
    assert sum(isinstance(layer, QuantLinear) for layer in ours.modules()) == 14
    assert_same_logits(ours, model)


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16"])
def test_fp4_goes_both_ways(tmp_path, preset):
    from compressed_tensors import ModelCompressor, quantization

    model = divisible("qwen2").bfloat16()
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            is_nv = hasattr(layer, "weight_global_scale")
            layer.weight_scale.copy_(
                2.0 ** torch.randint_like(layer.weight_scale, -5, -3) * 64**is_nv
            )
            getattr(layer, "weight_global_scale", torch.ones(1)).fill_(64)
    original = model.model.layers[1].mlp.up_proj.weight.clone()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours = fxweld.load(tmp_path)
    found = ours.model.layers[1].mlp.up_proj.weight.dequantize()
    assert (found - original).norm() < 0.25 * original.norm()
    fxweld.save(ours, tmp_path / "saved")
    (theirs := by_transformers(tmp_path / "saved"))(IDS)
    assert torch.equal(theirs.model.layers[1].mlp.up_proj.weight, found)


def test_a_target_may_name_a_module_or_its_tensors_on_disk(tmp_path):
    model, weights = llava(), {"num_bits": 4, "group_size": 32}
    in_model, on_disk = r"re:model\.language_model\..*_proj$", r"re:language_model\.model\.layers"
    compress(tmp_path, model, {"text": {"targets": [in_model], "weights": weights}})
    for target in (in_model, on_disk):
        # The class comes last, so this scheme must never be chosen.
        groups = {"rest": {"targets": ["Linear"], "weights": {"num_bits": 8}}}
        groups["text"] = {"targets": [target], "weights": weights}
        edit_settings(tmp_path, config_groups=groups)
        assert_same_logits(fxweld.load(tmp_path), model)
    edit_config(tmp_path, move_to_text_config)
    assert_same_logits(fxweld.load(tmp_path), model)


@pytest.mark.parametrize(
    ("weights", "respelled"),
    [
        ({"num_bits": 4, "group_size": 32}, {"num_bits": 4, "group_size": 32, "type": "INT"}),
        ({"strategy": "channel"}, {"group_size": -1}),
        ({"strategy": "tensor"}, {}),
        (
            {"type": "float", "strategy": "block", "block_structure": [32, 32]},
            {"type": "Float", "strategy": "BLOCK", "block_structure": "32x32"},
        ),
        ({"strategy": "channel"}, "W8A16"),
    ],
    ids=str,
)
def test_spellings_that_compressed_tensors_accepts(tmp_path, weights, respelled):
    model = llava().model.language_model
    model.config.architectures = ["LlamaModel"]
    compress(tmp_path, model, {"all": {"targets": ["Linear"], "weights": weights}})
    groups = {"all": {"targets": ["Linear"], "weights": respelled}}
    groups = {respelled: ["Linear"]} if isinstance(respelled, str) else groups
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    expected = model(IDS).last_hidden_state
    torch.testing.assert_close(fxweld.load(tmp_path)(IDS).last_hidden_state, expected)


def test_the_files_of_older_compressed_tensors(tmp_path):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    model = divisible("llama")
    fxweld.quantize(model, "int4", group_size=32, activations=None)
    fxweld.save(model, tmp_path)

    def as_of_old(tensors):
        name, shape = f"{LAYER}.weight_zero_point", tensors[f"{LAYER}.weight_scale"].shape
        tensors[name] = unpack_from_int32(tensors[name], 4, shape, packed_dim=0).contiguous()
        tensors[f"{LAYER}.weight_g_idx"] = torch.full((192,), -1, dtype=torch.int32)

    edit_tensors(tmp_path, as_of_old)
    edit_config(tmp_path, lambda c: c.update(compression_config=c.pop("quantization_config")))
    assert_same_logits(fxweld.load(tmp_path), model)


def test_a_checkpoint_that_rounds_only_its_kv_cache_is_dense(tmp_path):
    dense = write_dense(tmp_path)
    settings = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": None}
    settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    add_tensors(tmp_path, {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    assert_same_logits(fxweld.load(tmp_path), dense)


@pytest.mark.parametrize("name", ["llama", "llama_bias"])
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("group_size", [128, None])
def test_compressed_tensors_reads_what_we_save(tmp_path, name, scheme, group_size):
    model = divisible(name)
    fxweld.quantize(model, scheme, group_size=group_size, activations=None)
    fxweld.save(model, tmp_path)
    assert_same_logits(by_transformers(tmp_path), model)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_we_read_what_gptqmodel_writes(folder, tmp_path, monkeypatch, version):
    monkeypatch.setattr("os.cpu_count", lambda: 4)  # with fewer, it cannot be imported
    monkeypatch.chdir(tmp_path)  # for its logs
    library = pytest.importorskip("gptqmodel")
    model = divisible("llama").half()
    # Groups without a negative weight have the zero point 0.
    model.model.layers[0].mlp.up_proj.weight[::3].abs_()
    model.save_pretrained("dense")
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="w0").save_pretrained("dense")
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "format": version}
    config = library.QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    theirs = library.GPTQModel.load("dense", config)
    texts = torch.randint(3, 211, (8, 64)).tolist()
    theirs.quantize([{"input_ids": ids, "attention_mask": [1] * 64} for ids in texts])
    theirs.save("packed")

    theirs = library.GPTQModel.load("packed", backend=library.BACKEND.TORCH, device="cpu").model
    ours = fxweld.load("packed")
    assert not ours.model.layers[0].mlp.up_proj.weight.zeros.all()
    assert ours.model.layers[0].mlp.up_proj.weight.order is not None
    for name, layer in ours.named_modules():
        if isinstance(layer, QuantLinear):
            expected = theirs.get_submodule(name).dequantize_weight().t().float()
            torch.testing.assert_close(
                layer.weight.dequantize().float(), expected, atol=2e-3, rtol=0.01
            )


def test_we_read_what_autoawq_writes(tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    model = divisible("qwen2")
    theirs = copy.deepcopy(model)
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            fxweld.quantize(rounded := copy.deepcopy(layer).half(), "int4", group_size=32)
            layer.half().float().weight.copy_(rounded.weight.dequantize(torch.float32))
            tables = (each.t().float() for each in (rounded.weight.scales, rounded.weight.zeros))
            theirs.set_submodule(name, gemm.WQLinear_GEMM.from_linear(layer, 4, 32, False, *tables))
    config = transformers.AwqConfig(bits=4, group_size=32).to_dict()
    theirs.config.quantization_config = config
    theirs.save_pretrained(tmp_path)
    assert_same_logits(fxweld.load(tmp_path), model)


def test_we_read_the_activation_scales_of_autoawq(folder, tmp_path, monkeypatch):
    # AutoAWQ imports a name that transformers has dropped, and takes Triton for a sign of a GPU.
    monkeypatch.setattr("transformers.activations.PytorchGELUTanh", torch.nn.GELU, raising=False)
    library = pytest.importorskip("awq")
    monkeypatch.setattr("awq.modules.linear.gemm.TRITON_AVAILABLE", False)
    sizes = SIZES | {"vocab_size": 211, "hidden_size": 128, "intermediate_size": 256}
    transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes)).save_pretrained(tmp_path)
    theirs = library.AutoAWQForCausalLM.from_pretrained(str(tmp_path), device_map="cpu")
    theirs.quantize(
        transformers.AutoTokenizer.from_pretrained(folder),
        {"q_group_size": 32},
        calib_data=torch.randint(3, 211, (4, 64)).tolist(),
        max_calib_seq_len=64,
    )
    theirs.save_quantized(str(tmp_path / "packed"))
    ours = fxweld.load(tmp_path / "packed")
    assert ours.gpt_neox.layers[0].mlp.act.scales.ne(1).any()
    torch.testing.assert_close(ours(IDS).logits, theirs.model(IDS).logits, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    "layout", ["auto_gptq", "auto_awq", "llm_compressor", "auto_round", "auto_round:auto_awq"]
)
def test_we_read_what_auto_round_writes(folder, tmp_path, layout):
    library = pytest.importorskip("auto_round")
    model = zoo.build(
        zoo.Family("llama", "", FAMILY.config | {"intermediate_size": 256, "head_dim": 32})
    )
    for parameter in model.parameters():
        parameter.copy_(parameter.half())  # as two of the exports store it
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = library.AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu")
    expected = theirs.quantize()[0].float()(IDS).logits
    theirs.save_quantized(str(tmp_path), format=layout)
    ours = fxweld.load(next(tmp_path.rglob("config.json")).parent, dtype=torch.float32)
    torch.testing.assert_close(ours(IDS).logits, expected, atol=2e-4, rtol=1e-4)


def test_we_read_what_llm_compressor_writes(tmp_path):
    library = pytest.importorskip("llmcompressor")
    from llmcompressor.modifiers.quantization import QuantizationModifier

    write_dense(tmp_path / "dense", llava())
    model = transformers.LlavaForConditionalGeneration.from_pretrained(tmp_path / "dense")
    weights = {"num_bits": 4, "group_size": 32, "symmetric": False}
    groups = {"text": {"targets": [r"re:model\.language_model\..*_proj$"], "weights": weights}}
    library.oneshot(model=model, recipe=QuantizationModifier(config_groups=groups))
    expected = model(IDS).logits
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(fxweld.load(tmp_path)(IDS).logits, expected, atol=2e-4, rtol=1e-4)
