"""Models that transformers treats specially as it ties, casts or renames their weights."""

import contextlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fxweld
from fxweld.weights.layers import dequantized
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


READERS = {
    "mamba": {"time_step_rank": 32},
    "jamba": {"mamba_dt_rank": 32, "num_key_value_heads": 2, "num_experts": 1}
    | {"num_hidden_layers": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "rwkv": {"num_hidden_layers": 2, "rescale_every": 1},
}


@pytest.mark.filterwarnings("ignore:quantize leaves")
@pytest.mark.parametrize("model_type", READERS)
def test_a_model_whose_own_code_reads_its_weights(tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | READERS[model_type])
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), IDS[:, :3]
    fxweld.quantize(model, "int8", activations=None)
    fxweld.save(model, tmp_path)
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = dequantized(model).generate(ids, **settings).logits
    for each in (model, fxweld.load(tmp_path)):
        each.tie_weights()
        found = each.generate(ids, **settings).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    if model_type == "rwkv":
        with pytest.raises(ValueError, match=r"rwkv\.layers_are_rescaled: it is True"):
            fxweld.save(model, tmp_path)


@pytest.mark.parametrize("skip", [(), "*.word_embeddings", "*.decoder"])
def test_tie_weights_changes_nothing(tmp_path, skip):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).eval()
    fxweld.quantize(model, "int8", activations=None, skip=skip)
    expected = logits(model)
    fxweld.save(model, tmp_path)
    for each in (model, fxweld.load(tmp_path)):
        each.tie_weights()
        assert torch.equal(logits(each), expected)


@pytest.mark.parametrize("is_tied", [False, True])
def test_resizing_the_vocabulary_works_unless_its_table_is_quantized(is_tied):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=is_tied)
    model = transformers.LlamaForCausalLM(config).eval()
    fxweld.quantize(model, "int8", activations=None)
    expected = logits(model)
    refusal = pytest.raises(AttributeError, match="Resize the vocabulary")
    with refusal if is_tied else contextlib.nullcontext():
        model.resize_token_embeddings(100)
    assert logits(model).shape[-1] == model.config.vocab_size == (96 if is_tied else 100)
    torch.testing.assert_close(logits(model)[..., :96], expected)
