"""Each format against its own library."""

import pytest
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
