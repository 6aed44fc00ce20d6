"""PEFT over quantized layers, against PEFT over the dense weights that the codes stand for."""

import copy

import pytest
import torch
import transformers

import fxweld
from fxweld.weights.layers import QuantLinear, dequantized
from tests.weights.test_saving import IDS, llama
from tests.weights.writers import write

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def gpt2(scheme="int8"):
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    if scheme:
        fxweld.quantize(model, scheme, activations=None)
    return model


def tied():
    return llama(scheme="int4", tie_word_embeddings=True)


def adapted(model, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 2, "init_lora_weights": False} | settings)
    return peft.get_peft_model(model, config).eval()


def gradients(model):
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    found = torch.autograd.grad(model(IDS).logits.square().sum(), list(trained.values()))
    return dict(zip(trained, found, strict=True))


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (tied, {"target_modules": "all-linear"}),
        (tied, {"target_modules": r".*\.(up|o)_proj"}),
        (tied, {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}),
        (tied, {"modules_to_save": ["lm_head", "mlp"]}),
        (gpt2, {}),
        (gpt2, {"target_modules": "all-linear"}),
    ],
)
def test_lora_trains_saves_and_loads(tmp_path, build, settings):
    base = build()
    model, dense = adapted(copy.deepcopy(base), **settings), adapted(dequantized(base), **settings)
    found = gradients(model)
    torch.testing.assert_close(found, gradients(dense), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        for name, gradient in found.items():
            model.get_parameter(name).sub_(0.1 * gradient.sign())
    with model.disable_adapter():
        assert_same_logits(model, base)

    model.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(dequantized(base), tmp_path), model)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same_logits(loaded, model)
    loaded.load_adapter(tmp_path, "second")
    loaded.set_adapter("second")
    assert_same_logits(loaded.eval(), model)


def test_lora_attaches_to_a_gptq_checkpoint_and_compiles(tmp_path):
    dense = adapted(write(tmp_path), target_modules="all-linear")
    model = adapted(fxweld.load(tmp_path), target_modules="all-linear")
    assert sum(isinstance(getattr(m, "base_layer", 0), QuantLinear) for m in model.modules()) == 14
    assert_same_logits(model, dense)
    mlps, x = [each.model.model.layers[0].mlp for each in (model, dense)], torch.randn(3, 128)
    compiled = torch.compile(mlps[0], backend=fxweld.Backend("eager"), fullgraph=True)
    torch.testing.assert_close(compiled(x), mlps[1](x), atol=1e-3, rtol=1e-3)


def test_an_adapter_that_brings_its_own_dense_head(tmp_path):
    base = llama(scheme="int8")
    trained = adapted(dequantized(base), target_modules=["lm_head"])
    trained.model.lm_head.base_layer.weight.mul_(2)
    trained.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), trained)


def test_transformers_own_adapter_methods(tmp_path):
    base = tied()
    model = copy.deepcopy(base)
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path)
    base.load_adapter(str(tmp_path))
    assert_same_logits(base, model)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_merging_is_refused(method, safe_merge):
    model = adapted(tied(), target_modules="all-linear")
    before = copy.deepcopy(model)
    with pytest.raises(AttributeError, match=r"read-only.*Merge an adapter"):
        getattr(model, method)(safe_merge=safe_merge)
    assert repr(model) == repr(before)
    assert_same_logits(model, before)


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}]
)
def test_variants_that_need_a_dense_weight_are_refused(settings):
    model = tied()
    before = copy.deepcopy(model)
    with pytest.raises((TypeError, AttributeError), match="QuantWeight"):
        adapted(model, **settings)
    assert repr(model) == repr(before)
    assert_same_logits(model, before)


@pytest.mark.parametrize("use_dora", [True, False])
def test_quantize_leaves_the_layers_under_dora_or_a_merged_adapter(use_dora):
    model = adapted(llama(), target_modules=["q_proj"], use_dora=use_dora)
    if not use_dora:
        model.merge_adapter()
    with pytest.warns(UserWarning, match=r"q_proj\.base_layer\.weight: (DoRA|its merged)"):
        assert len(fxweld.quantize(model, "int8", activations=None)) == 7
    if not use_dora:
        model.unmerge_adapter()
    torch.testing.assert_close(gradients(model), gradients(dequantized(model)))
