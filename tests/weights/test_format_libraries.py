"""Each format against its own library."""

import copy

import pytest
import torch
import transformers

import fxweld
from fxweld.weights.layers import QuantLinear
from tests.weights.test_checkpoints import assert_same_logits, divisible

pytestmark = pytest.mark.usefixtures("without_gradients")


def by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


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
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model, weights = divisible("qwen2"), dict(weights)
    layout = weights.pop("format", None)
    groups = {"all": {"targets": ["Linear"], "weights": weights, "format": layout}}
    groups["finer"] = {"targets": ["re:.*o_proj"], "weights": {"num_bits": 8, "group_size": 64}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            layer.weight_scale.uniform_(0.3, 0.6).div_(2 ** (scheme.weights.num_bits - 1))
            if not scheme.weights.symmetric:
                layer.weight_zero_point.random_(-3, 4)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    compressor.update_config(tmp_path)

    ours = fxweld.load(tmp_path)
    assert sum(isinstance(layer, QuantLinear) for layer in ours.modules()) == 14
    assert_same_logits(ours, model)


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
