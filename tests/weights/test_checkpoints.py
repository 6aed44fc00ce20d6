import json
import re
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fxweld
from fxweld.bench import memory
from fxweld.weights.layers import QuantLinear
from tests import zoo
from tests.support import profiled
from tests.weights.writers import FAMILY, IDS, edit_config, edit_tensors, write

pytestmark = pytest.mark.usefixtures("without_gradients")
LAYER = "model.layers.1.mlp.up_proj"


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"version": "gptq"},
        {"version": "gptq_v2"},
        {"version": "gptq", "writer": "gptqmodel:2.2.0"},
        {"shuffled": True},
        {"bits": 8, "group": 64, "shuffled": True},
        {"group": -1},
        {"method": "awq"},
        {"method": "awq", "group": 128},
    ],
    ids=str,
)
@pytest.mark.sampled(count=3)
def test_a_checkpoint_is_its_own_dequantization(tmp_path, settings):
    dense, model = write(tmp_path, **settings), fxweld.load(tmp_path)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            assert torch.equal(layer.weight.dequantize(), dense.get_submodule(name).weight)
            assert layer.activations is layer.bias is None
    assert profiled(model, IDS)[1]["fxweld::quant_linear_out"] == 14
    assert_same_logits(model, dense)
    backend = fxweld.Backend("eager", strict=True)
    assert_same_logits(torch.compile(model, backend=backend, fullgraph=True), dense)
    assert [backend.reports[0].count(kind) for kind in ("gated_mlp", "quant_linear")] == [2, 8]


def test_zero_points_that_could_be_read_in_two_ways_are_refused(tmp_path):
    write(tmp_path, writer="gptqmodel:99.0.0")
    with pytest.raises(ValueError, match=r"qzeros has a 0"):
        fxweld.load(tmp_path)


def shard(folder):
    tensors, homes = load_file(folder / "model.safetensors"), {}
    for index in range(3):  # each layer's tensors lie in several files
        own = dict(list(tensors.items())[index::3])
        save_file(own, folder / f"model-{index}-of-3.safetensors")
        homes |= dict.fromkeys(own, f"model-{index}-of-3.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_shards(tmp_path):
    dense = write(tmp_path)
    shard(tmp_path)
    assert_same_logits(fxweld.load(tmp_path), dense)
    (tmp_path / "model-1-of-3.safetensors").unlink()
    with pytest.raises(
        FileNotFoundError, match=r"index\.json: the shard model-1-of-3\S* is missing"
    ):
        fxweld.load(tmp_path)


def test_the_files_of_older_writers(tmp_path):
    dense, own = write(tmp_path), {"bits": 4, "group_size": 32, "model_file_base_name": "gptq-4bit"}
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq-4bit.safetensors")
    assert_same_logits(fxweld.load(tmp_path), dense)


def test_settings_for_some_layers(tmp_path):
    dense = write(tmp_path)
    overrides = {"group_size": 64, "dynamic": {r"-:.*head": {}, r"+:.*_proj": {"group_size": 32}}}
    edit_config(tmp_path, lambda config: config["quantization_config"].update(overrides))
    assert_same_logits(fxweld.load(tmp_path), dense)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_keywords_reach_transformers(tmp_path, is_quantized):
    pytest.importorskip("accelerate")  # for device_map
    write(tmp_path) if is_quantized else zoo.build(FAMILY).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    model = fxweld.load(
        tmp_path,
        dtype=torch.bfloat16,
        attn_implementation="eager",
        device_map="cpu",
        use_cache=False,
    )
    assert model(IDS).logits.dtype == model.dtype == torch.bfloat16
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.eos_token_id == [5, 6]
    assert not model.training
    assert fxweld.load(tmp_path, dtype="auto").dtype == torch.float32
    config = transformers.LlamaConfig.from_json_file(tmp_path / "config.json")
    generation = transformers.GenerationConfig(eos_token_id=7)
    model = fxweld.load(tmp_path, config=config, generation_config=generation)
    assert model.generation_config.eos_token_id == 7


def test_load_never_holds_a_dense_weight(tmp_path):
    model = zoo.build(
        zoo.Family(
            "llama", "", {"hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 8}
        ),
        torch.bfloat16,
    )
    dense_bytes = sum(parameter.nbytes for parameter in model.parameters())
    fxweld.quantize(model, "int4", group_size=32)
    fxweld.save(model, tmp_path)
    for dtype in (torch.bfloat16, torch.float32):
        peak = memory.allocated_by(
            lambda d=dtype: fxweld.load(tmp_path, dtype=d), torch.device("cpu")
        )
        assert peak < 0.4 * dense_bytes
    assert sum(each.nbytes for each in fxweld.load(tmp_path).buffers()) < 0.33 * dense_bytes


def changed(part, change):
    return lambda tensors: tensors.update(
        {f"{LAYER}.{part}": change(tensors[f"{LAYER}.{part}"]).contiguous()}
    )


BAD_TENSORS = {
    f"{LAYER}.scales is missing": lambda tensors: tensors.pop(f"{LAYER}.scales"),
    f"{LAYER}.qweight is missing": lambda tensors: tensors.pop(f"{LAYER}.qweight"),
    f"{LAYER}.g_idx is missing": lambda tensors: tensors.pop(f"{LAYER}.g_idx"),
    "model.norm.weight is missing": lambda tensors: tensors.pop("model.norm.weight"),
    "model.norm.weight has shape [3]": lambda t: t.update({"model.norm.weight": torch.ones(3)}),
    f"{LAYER}.qweight has shape [15, 144]": changed("qweight", lambda t: t[1:]),
    f"{LAYER}.qzeros is torch.int64": changed("qzeros", torch.Tensor.long),
    f"{LAYER}.scales is not finite": changed("scales", lambda t: t / 0),
    f"{LAYER}.g_idx holds 4, which is out of range": changed("g_idx", lambda t: t + 1),
    f"{LAYER}.g_idx holds -1": changed("g_idx", lambda t: t - 1),
    f"{LAYER}.g_idx does not put 32 columns": changed("g_idx", lambda t: t // 2),
    f"{LAYER}.bias has no place": changed("bias", lambda t: t + 1),
    "experts.0.qweight belongs to nothing": lambda t: t.update(
        {"experts.0.qweight": torch.ones(1)}
    ),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_tensor_is_named(tmp_path, message):
    write(tmp_path, shuffled=True)
    edit_tensors(tmp_path, BAD_TENSORS[message])
    with pytest.raises(ValueError, match=re.escape(f"model.safetensors: the tensor {message}")):
        fxweld.load(tmp_path)


@pytest.mark.parametrize(
    ("method", "key", "setting"),
    [
        ("gptq", "bits", 3),
        ("gptq", "bits", None),
        ("gptq", "group_size", 16),
        ("gptq", "group_size", "32"),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "quant_method", "bitsandbytes"),
        ("gptq", "dynamic", {"(": {}}),
        ("awq", "version", "gemv"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, method, key, setting):
    write(tmp_path, method)
    edit_config(tmp_path, lambda config: config["quantization_config"].update({key: setting}))
    with pytest.raises(ValueError, match=rf"config\.json: quantization_config\.{key} "):
        fxweld.load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_file_is_named(tmp_path, name):
    write(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{name}: it is "):
        fxweld.load(tmp_path)


def test_nothing_is_made_up_or_unpickled(tmp_path):
    zoo.build(FAMILY).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{LAYER}.weight"))
    with pytest.raises(ValueError, match=f"{LAYER}.weight is missing"):
        fxweld.load(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="no pickled weights"):
        fxweld.load(tmp_path)


def divisible(name, **changes):
    family = zoo.FAMILIES[name]
    sizes = {"hidden_size": 192, "intermediate_size": 160, "head_dim": 32}
    return zoo.build(zoo.Family(family.model_type, "", family.config | sizes | changes))


@pytest.mark.parametrize("name", ["llama", "llama_bias", "gemma2", "gpt2"])
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8", None])
def test_what_is_saved_loads_bit_for_bit(tmp_path, name, scheme):
    model = divisible(name)
    if scheme:
        fxweld.quantize(model, scheme, activations=None)
    fxweld.save(model, tmp_path / "new")
    loaded = fxweld.load(tmp_path / "new")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    is_tied = [m.get_input_embeddings().weight is m.lm_head.weight for m in (model, loaded)]
    assert is_tied[0] == is_tied[1]
    fxweld.save(loaded, tmp_path / "new")
    assert torch.equal(fxweld.load(tmp_path / "new")(IDS).logits, loaded(IDS).logits)


def test_codes_are_not_taken_for_dense_weights(tmp_path):
    model = divisible("llama")
    fxweld.quantize(model, "fp8")
    fxweld.save(model, tmp_path)
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match="is F8_E4M3, and no quantization_config"):
        fxweld.load(tmp_path)


def test_saving_replaces_a_sharded_checkpoint(tmp_path):
    dense = write(tmp_path, group=-1)
    shard(tmp_path)
    fxweld.save(fxweld.load(tmp_path), tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert_same_logits(fxweld.load(tmp_path), dense)


def test_a_failed_save_leaves_the_old_files_whole(tmp_path):
    write(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj: groups of 32 do not divide"):
        fxweld.save(fxweld.load(tmp_path), tmp_path)
    model = divisible("llama")
    full = mock.patch.object(type(model.config), "save_pretrained", side_effect=OSError("full"))
    with full, pytest.raises(OSError, match="full"):
        fxweld.save(model, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("packing", "written"),
    [
        ("auto_round:auto_gptq", {}),
        ("auto_round", {"version": "gptq_v2"}),
        ("auto_round:auto_awq", {"method": "awq"}),
    ],
)
def test_the_packings_of_auto_round(tmp_path, packing, written):
    dense = write(tmp_path, **written)
    settings = {"quant_method": "auto-round", "packing_format": packing, "sym": False, "bits": 4}
    own = {LAYER: {"group_size": 32}, "_proj$": {"group_size": 32}}
    settings |= {"group_size": 128, "data_type": "int", "extra_config": own}
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    assert_same_logits(fxweld.load(tmp_path), dense)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(data_type="mx_fp"))
    with pytest.raises(ValueError, match="data_type is 'mx_fp'"):
        fxweld.load(tmp_path)
