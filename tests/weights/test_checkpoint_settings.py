"""Where writers keep their settings, how they spell them, and what wins when they disagree."""

import json

import pytest
import torch
import transformers

import fxweld
from tests.weights.test_architectures import SIZES
from tests.weights.test_checkpoints import LAYER, assert_same_logits, shard
from tests.weights.writers import edit_config, edit_settings, edit_tensors, write, write_dense

pytestmark = pytest.mark.usefixtures("without_gradients")
OTHER = {"gptq": "gptq_v2", "gptq_v2": "gptq"}


def write_beside(folder, name="quantize_config.json", **settings):
    (folder / name).write_text(json.dumps(settings))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", OTHER)
def test_symmetric_zero_points_outweigh_the_label(tmp_path, bits, version):
    dense = write(tmp_path, bits=bits, version=version, symmetric="_proj")
    edit_settings(tmp_path, checkpoint_format=OTHER[version])
    assert_same_logits(fxweld.load(tmp_path), dense)


@pytest.mark.parametrize("version", OTHER)
def test_a_label_that_one_layer_contradicts_is_not_trusted_for_another(tmp_path, version):
    dense = write(tmp_path, version=version, symmetric="up_proj")
    edit_settings(tmp_path, sym=False, dynamic={"+:.*up_proj": {"sym": True}})
    assert_same_logits(fxweld.load(tmp_path), dense)
    edit_settings(tmp_path, checkpoint_format=OTHER[version])
    with pytest.raises(ValueError, match=r"is asymmetric.*up_proj\.qzeros contradicts the label"):
        fxweld.load(tmp_path)


@pytest.mark.parametrize(
    "edit", [torch.Tensor.zero_, lambda words: words.add_(0x11111111)[0, :1].zero_()]
)
def test_zero_points_that_fit_no_symmetric_layer_are_refused(tmp_path, edit):
    write(tmp_path, symmetric="_proj")
    edit_tensors(tmp_path, lambda tensors: edit(tensors[f"{LAYER}.qzeros"]))
    with pytest.raises(ValueError, match=f"{LAYER}.qzeros holds zero points that contradict sym"):
        fxweld.load(tmp_path)


def test_either_file_may_say_that_the_weights_are_symmetric(tmp_path):
    dense = write(tmp_path, version="gptq_v2", symmetric="_proj")
    edit_settings(tmp_path, sym=False, checkpoint_format="gptq")
    write_beside(tmp_path, sym=True, checkpoint_format="gptq_v2")
    assert_same_logits(fxweld.load(tmp_path), dense)


def test_asymmetric_zero_points_outweigh_sym(tmp_path):
    dense = write(tmp_path)
    edit_settings(tmp_path, sym=True)
    assert_same_logits(fxweld.load(tmp_path), dense)


@pytest.mark.parametrize(
    ("name", "key", "written"),
    [
        ("quantize_config.json", "checkpoint_format", {"version": "gptq_v2"}),
        ("quantization_config.json", "checkpoint_format", {"version": "gptq_v2"}),
        ("quantize_config.json", "meta", {"writer": "gptqmodel:2.2.0"}),
    ],
)
def test_a_setting_that_only_the_writers_file_has(tmp_path, name, key, written):
    dense = write(tmp_path, **written)
    edit_config(
        tmp_path,
        lambda config: write_beside(
            tmp_path, name, **{key: config["quantization_config"].pop(key)}
        ),
    )
    assert_same_logits(fxweld.load(tmp_path), dense)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"format": "gptq_v2"}, r"format is 'gptq', but \S*quantize_config.json: format is"),
        ({"is_marlin_format": True}, r"quantize_config\.json: is_marlin_format is set"),
        ({"checkpoint_format": "marlin"}, r"quantize_config\.json: checkpoint_format is 'marlin'"),
        ({"rotation": "hadamard"}, r"quantize_config\.json: rotation is set"),
    ],
)
def test_what_the_tensors_cannot_settle_is_refused(tmp_path, beside, message):
    write(tmp_path)
    write_beside(tmp_path, **beside)
    with pytest.raises(ValueError, match=message):
        fxweld.load(tmp_path)


def test_the_tensors_settle_a_dispute_over_sizes(tmp_path):
    dense = write(tmp_path)
    write_beside(tmp_path, bits=4, group_size=128)
    write_beside(tmp_path, "quant_config.json", w_bit=4, version="GEMM")
    assert_same_logits(fxweld.load(tmp_path), dense)
    edit_settings(tmp_path, bits=8)
    with pytest.raises(ValueError, match=r"has shape.*disagree.*quantize_config\.json: bits is 4"):
        fxweld.load(tmp_path)


@pytest.mark.parametrize(
    ("written", "settings"),
    [
        (
            {"version": "gptq_v2"},
            {"method": "GPTQ", "wbits": 4, "q_group_size": 32, "Format": "GPTQ_V2"},
        ),
        ({"group": 128}, {"quant_method": "gptq", "bits": 4}),
        ({"group": -1}, {"quant_method": "gptq", "bits": 4}),
        ({"method": "awq", "group": 128}, {"quant_method": "awq", "version": "Gemm"}),
        ({"method": "awq"}, {"quant_method": "awq", "dynamic": {".*": {"group_size": 32}}}),
    ],
    ids=str,
)
def test_spellings_that_the_formats_readers_accept(tmp_path, written, settings):
    dense = write(tmp_path, **written)
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    assert_same_logits(fxweld.load(tmp_path), dense)


def test_the_default_name_of_autogptqs_weights(tmp_path):
    dense = write(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_same_logits(fxweld.load(tmp_path), dense)


def llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SIZES),
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=32, patch_size=16),
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def move_to_text_config(config):
    config["text_config"]["quantization_config"] = config.pop("quantization_config")


def test_settings_inside_text_config(tmp_path):
    dense = write(tmp_path, model=llava())
    edit_config(tmp_path, move_to_text_config)
    assert_same_logits(fxweld.load(tmp_path), dense)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert_same_logits(fxweld.load(tmp_path, config=config), dense)


@pytest.mark.parametrize("writer", [write, write_dense])
def test_every_json_file_may_have_a_byte_order_mark(tmp_path, writer):
    dense = writer(tmp_path)
    shard(tmp_path)
    write_beside(tmp_path, "generation_config.json", eos_token_id=[5, 6])
    if writer is write:
        write_beside(tmp_path, bits=4)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig")
    model = fxweld.load(tmp_path)
    assert_same_logits(model, dense)
    assert model.generation_config.eos_token_id == [5, 6]
    assert model.name_or_path == model.config.name_or_path == str(tmp_path)


@pytest.mark.parametrize("writer", [write, write_dense])
def test_a_damaged_json_file_is_named(tmp_path, writer):
    writer(tmp_path)
    shard(tmp_path)
    for stem in (
        "adapter_config",
        "generation_config",
        "model.safetensors.index",
        "quantize_config",
        "config",
    ):
        file = tmp_path / f"{stem}.json"
        whole = file.read_bytes() if file.exists() else None
        for content in (b'{"eos_token_id": [5,', b"", b"[]", b"null", b"\xff", b"[" * 10**5):
            file.write_bytes(content)
            with pytest.raises(ValueError, match=f"/{file.name}: it"):
                fxweld.load(tmp_path)
        file.write_bytes(whole) if whole else file.unlink()


@pytest.mark.parametrize("writer", [write, write_dense])
def test_older_checkpoints_keep_generation_settings_in_the_config(tmp_path, writer):
    writer(tmp_path)
    (tmp_path / "generation_config.json").unlink(missing_ok=True)
    edit_config(tmp_path, lambda config: config.update(num_beams=3, eos_token_id=7))
    generation = fxweld.load(tmp_path).generation_config
    assert (generation.num_beams, generation.eos_token_id) == (3, 7)
