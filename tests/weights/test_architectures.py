"""Models that transformers treats specially as it ties, casts or renames their weights."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fxweld
from tests.weights.writers import IDS

pytestmark = pytest.mark.usefixtures("without_gradients")
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def encoder_decoder(model_type):
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_heads": 2}
    layers = {"num_layers": 1, "num_decoder_layers": 1}
    if model_type != "t5":
        layers |= {"num_sparse_encoder_layers": 0, "num_sparse_decoder_layers": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **layers)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def multimodal():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=32, patch_size=16),
        tie_word_embeddings=True,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def logits(model):
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, **inputs).logits


@pytest.mark.parametrize("model_type", ["t5", "switch_transformers"])
def test_saving_keeps_the_scale_of_tied_logits(tmp_path, model_type):
    model = encoder_decoder(model_type)
    fxweld.quantize(model, "int8", activations=None)
    fxweld.save(model, tmp_path)
    assert torch.equal(logits(fxweld.load(tmp_path)), logits(model))


def test_a_layer_that_would_overflow_in_fp16_stays_in_fp32(tmp_path):
    dense = encoder_decoder("t5")
    dense.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(3e5)
    dense.save_pretrained(tmp_path)
    model, expected = fxweld.load(tmp_path, dtype=torch.float16), logits(dense)
    fxweld.quantize(model, "int8", activations=None)
    fxweld.save(model, tmp_path)
    for each in (model, fxweld.load(tmp_path)):
        assert (logits(each) - expected).norm() < 0.03 * expected.norm()


def test_a_checkpoint_whose_names_transformers_translates(tmp_path):
    model = multimodal()
    fxweld.quantize(model, "int4", activations=None, skip=["*.vision_tower", "lm_head"])
    fxweld.save(model, tmp_path)

    def as_on_the_hub(name):
        return name.replace("model.language_model.", "language_model.model.")

    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {as_on_the_hub(name): tensor.clone() for name, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(as_on_the_hub((tmp_path / "config.json").read_text()))
    assert torch.equal(logits(fxweld.load(tmp_path)), logits(model))


@pytest.mark.parametrize(
    "build", [multimodal, lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))]
)
def test_transformers_opens_a_saved_tied_head(tmp_path, build):
    pytest.importorskip("compressed_tensors")
    model = build().eval()
    fxweld.quantize(model, "int4", activations=None)
    fxweld.save(model, tmp_path)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    theirs = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(logits(theirs), logits(model), atol=1e-4, rtol=1e-4)
