"""PEFT over quantized layers, against PEFT over the dense weights that the codes stand for."""

import copy

import pytest
import torch
import transformers

import fxweld
from fxweld.weights.layers import QuantLinear, dequantized
from tests.support import profiled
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
        (tied, {"trainable_token_indices": [4, 6]}),
        (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (tied, {"target_modules": ["q_proj"], "target_parameters": ["up_proj.weight"]}),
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


@pytest.mark.parametrize("source", ["quantize", "load"])
def test_trained_tokens_reach_the_tied_head(tmp_path, source):
    model = tied()
    if source == "load":
        fxweld.save(model, tmp_path)
        model = fxweld.load(tmp_path)
    model.tie_weights()
    model = adapted(model, trainable_token_indices=[20])
    before = model(IDS).logits
    model.model.model.embed_tokens.token_adapter.trainable_tokens_delta["default"].data.add_(1)
    assert (model(IDS).logits != before).any(1).nonzero()[:, 1].tolist() == [20]


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("target", ["lm_head", "q_proj"])
def test_an_adapter_that_brings_its_own_dense_head(tmp_path, target, is_tied):
    base = llama(scheme="int8", tie_word_embeddings=is_tied)
    trained = adapted(dequantized(base), target_modules=[target])
    trained.model.lm_head.weight.mul_(2)
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    if not is_tied:
        (other := copy.deepcopy(base)).load_adapter(str(tmp_path))
        assert_same_logits(other, trained)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), trained)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_quantized_head_is_saved_with_the_adapter_for_any_base(tmp_path, is_tied):
    base = llama(scheme="int8", tie_word_embeddings=is_tied)
    model, dense = adapted(copy.deepcopy(base)), dequantized(base)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    dense.lm_head.weight.zero_()
    for each in (base, dense):
        assert_same_logits(peft.PeftModel.from_pretrained(each, tmp_path), model)
    assert isinstance(base.lm_head, QuantLinear)
    model.load_state_dict(model.state_dict())
    fxweld.save(model.unload(), tmp_path / "base")


def test_prompt_tuning_finds_a_quantized_embedding():
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB"
    )
    models, base = [], tied()
    for each in (dequantized(base), base):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(each, config))
    assert_same_logits(*models)


def test_quantize_leaves_the_layers_of_target_parameters():
    model = adapted(llama(), target_modules=[], target_parameters=["up_proj.weight"])
    with pytest.warns(UserWarning, match=r"up_proj\.base_layer\.weight: target_parameters"):
        fxweld.quantize(model, "int8", activations=None)
    assert_same_logits(model, dequantized(model))


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "lm_head"]])
def test_transformers_own_adapter_methods(tmp_path, targets):
    base = tied()
    model = copy.deepcopy(base)
    model.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    model.save_pretrained(tmp_path)
    base.load_adapter(str(tmp_path))
    assert_same_logits(base, model)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_merging_rounds_again_and_says_so(method, safe_merge):
    model = adapted(llama(scheme="int8"), target_modules="all-linear")
    before, expected = copy.deepcopy(model), dequantized(model)
    layer = model.base_model.model.model.layers[0].mlp.up_proj.base_layer
    with pytest.warns(UserWarning, match="rounding again"):
        getattr(model, method)(safe_merge=safe_merge)
    expected = expected.merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert isinstance(layer, QuantLinear)
    assert (layer.weight.dense() - expected).norm() < 0.01 * expected.norm()
    if method == "merge_adapter":
        model.unmerge_adapter()
        assert torch.equal(model(IDS).logits, before(IDS).logits)


@pytest.mark.filterwarnings("ignore:fxweld merges")
def test_unmerging_keeps_weights_that_were_loaded_since():
    model, other = (adapted(llama(scheme="int8"), target_modules="all-linear") for _ in range(2))
    weights = [m.base_model.model.model.layers[0].mlp.up_proj.weight for m in (model, other)]
    expected = weights[1].mul_(2).dense()
    model.merge_adapter(), other.merge_adapter()
    model.load_state_dict(other.state_dict())
    model.unmerge_adapter()
    assert (weights[0].dense() - expected).norm() < 0.05 * expected.norm()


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


@pytest.mark.sampled
@pytest.mark.parametrize("scheme", ["int4", "nf4", "fp8"])
@pytest.mark.parametrize("targets", ["all-linear", ["up_proj"], ["down_proj"]])
@pytest.mark.parametrize("tokens", [3, 50])
@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_an_mlp_with_lora_fuses_and_saves_no_dense_weight(scheme, targets, tokens, inner):
    base, backend = llama(scheme=scheme), fxweld.Backend(inner)
    mlp, dense = (
        adapted(each, target_modules=targets).model.model.layers[0].mlp
        for each in (copy.deepcopy(base), dequantized(base))
    )
    x, saved = torch.randn(tokens, base.config.hidden_size, requires_grad=True), []

    def run(forward, module):
        y = forward(x)
        trained = [each for each in module.parameters() if each.requires_grad]
        return y, *torch.autograd.grad(y.square().sum(), [x, *trained])

    compiled = torch.compile(mlp, backend=backend, fullgraph=True)
    run(compiled, mlp)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found, ran = profiled(run, compiled, mlp)
    torch.testing.assert_close(found, run(dense, dense), atol=1e-3, rtol=1e-3)
    assert ran["fxweld::quant_gated_mlp_forward_out"] == 1
    assert ran["fxweld::quant_gated_mlp_backward_out"] == 1
    shape = sorted(dense.gate_proj.weight.shape)
    assert saved
    assert not any(sorted(t.shape) == shape and t.itemsize > 1 for t in saved)


def test_a_fused_mlp_with_lora_rounds_activations_as_its_layers_do():
    model = llama()
    fxweld.quantize(model, "int4", activations="int8")
    mlp = adapted(model, target_modules="all-linear").model.model.layers[0].mlp
    x = torch.randn(50, model.config.hidden_size)
    with torch.no_grad():
        found, ran = profiled(torch.compile(mlp, backend=fxweld.Backend("eager")), x)
        expected = mlp(x)
    assert ran["fxweld::quant_gated_mlp_forward_out"] == 1
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_an_mlp_with_lora_fuses_under_autocast():
    mlp = adapted(llama(scheme="int4"), target_modules="all-linear").model.model.layers[0].mlp
    x = torch.randn(50, mlp.gate_proj.in_features)
    with torch.autocast("cpu"):
        found, ran = profiled(torch.compile(mlp, backend=fxweld.Backend("eager")), x)
        expected = mlp(x)
    assert ran["fxweld::quant_gated_mlp_forward_out"] == 1
    assert (found - expected).float().norm() < 0.02 * expected.float().norm()
