"""`quantize(calibrate=...)`."""

import copy

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import fxweld
from fxweld.formats import dequantize
from fxweld.weights.calibration import divergence, feedback, text
from fxweld.weights.experts import QuantExperts
from fxweld.weights.layers import QuantWeight, dequantized
from tests.engine import architectures
from tests.engine.support import IDS, build, close

TEXT = torch.randint(3, 23, (8, 64), generator=torch.Generator().manual_seed(0))


def same_state(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return all(x.equal(y) if torch.is_tensor(x) else x == y for x, y in pairs)


@pytest.mark.parametrize("columns", [96, 200])
def test_feedback_lessens_the_error_in_the_products(columns):
    x = torch.randn(2000, 20) @ torch.randn(20, columns) + torch.randn(2000, columns)
    matrix, shifted = torch.randn(50, columns), x * (1 + 0.1 * torch.randn(columns))

    def error(inputs, own):
        rounded = dequantize(feedback.quantize(matrix, "uint4", 32, inputs), columns, torch.float32)
        return (own[1000:] @ rounded.t() - x[1000:] @ matrix.t()).norm()

    assert error(feedback.Inputs.of(x[:1000]), x) < 0.7 * error(None, x)
    plain, corrected = (feedback.Inputs.of(shifted[:1000], each) for each in (None, x[:1000]))
    assert error(corrected, shifted) < 0.7 * error(plain, shifted)


def test_groups_of_zeros_and_inputs_of_zeros():
    matrix, x = torch.randn(4, 64), torch.randn(10, 64)
    matrix[1], x[:, :40] = 0, 0
    rounded = dequantize(
        feedback.quantize(matrix, "uint4", 32, feedback.Inputs.of(x)), 64, torch.float32
    )
    assert not rounded[1].any()
    assert (rounded - matrix).norm() < 0.2 * matrix.norm()
    assert feedback.Inputs.of(0 * x) is feedback.Inputs.of(x[:0]) is None


@pytest.mark.parametrize("name", ["llama_bias", "gemma2", "gpt2", "qwen2_moe", "gpt_oss"])
def test_it_is_nearer_to_the_model_than_rounding_is(name):
    model = build(name)
    calibrated, rounded = copy.deepcopy(model), copy.deepcopy(model)
    fxweld.quantize(calibrated, "int4", calibrate=TEXT.split(3))
    fxweld.quantize(rounded, "int4", group_size=32, experts=True)
    unseen, logits = TEXT.flip(1)[:4], divergence.logits_of
    own, plain = (
        divergence.between(logits(model, unseen), logits(each, unseen))[0]
        for each in (calibrated, rounded)
    )
    assert 0 < own < 0.8 * plain
    assert calibrated.lm_head.weight.encoding == "uint8"
    has_experts = any(isinstance(each, QuantExperts) for each in calibrated.modules())
    assert has_experts == (name in ("qwen2_moe", "gpt_oss"))


@pytest.mark.usefixtures("without_gradients")
def test_the_models_own_text_is_repeatable_and_its_result_saves(tmp_path):
    model = build("llama_bias", intermediate_size=320).train()
    first, second, third = (copy.deepcopy(model) for _ in range(3))
    state = torch.get_rng_state()
    groups = fxweld.quantize(first, "int4", calibrate=True, activations=None)
    assert torch.get_rng_state().equal(state)
    fxweld.quantize(fxweld.compile(second), "int4", calibrate=True)
    fxweld.quantize(third, "int4", calibrate=True, seed=1)
    assert same_state(first, second)
    assert not same_state(first, third)
    assert all(module.training for module in first.modules())
    attention = first.model.layers[0].self_attn
    assert (attention.q_proj.weight.encoding, attention.v_proj.weight.encoding) == (
        "uint4",
        "uint8",
    )
    assert first.lm_head.weight is first.model.embed_tokens.weight
    assert set(groups.values()) == {32}

    fxweld.save(first.eval(), tmp_path)
    assert torch.equal(fxweld.load(tmp_path)(IDS).logits, first(IDS).logits)
    close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, first(IDS).logits
    )


@pytest.mark.usefixtures("without_gradients")
def test_an_encoder_decoder_takes_token_ids():
    model = architectures.build("t5", is_causal=False)
    with pytest.raises(ValueError, match="give calibrate token ids"):
        fxweld.quantize(model, "int4", calibrate=True)
    fxweld.quantize(model, "int4", calibrate=[TEXT], activations=None)
    assert isinstance(model.decoder.block[3].layer[1].EncDecAttention.k.weight, QuantWeight)
    ids = {"input_ids": TEXT[:2], "decoder_input_ids": TEXT[:2]}
    close(model(**ids).logits, dequantized(model)(**ids).logits)


def test_a_layer_with_massive_inputs_gets_eight_bits():
    def enlarge_the_first_token(module, args):
        return args[0] * (1 + 99 * (torch.arange(args[0].shape[1]) == 0))[:, None]

    layers = (model := build()).model.layers
    layers[1].mlp.down_proj.register_forward_pre_hook(enlarge_the_first_token)
    fxweld.quantize(model, "int4", calibrate=[TEXT])
    assert [layer.mlp.down_proj.weight.encoding for layer in layers] == ["uint4", "uint8"]


def test_batches_are_joined_without_their_padding():
    padded = {
        "input_ids": torch.tensor([[0, 1, 2], [3, 4, 5]]),
        "attention_mask": [[0, 1, 1], [1, 1, 1]],
    }
    assert text.joined([padded, [6, 7]], 8).tolist() == [[1, 2, 3], [4, 5, 6], [7, 1, 2]]
    assert text.joined(TEXT, 30).equal(TEXT)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    model = build("gpt2", n_positions=48)
    other, loader = copy.deepcopy(model), DataLoader(TensorDataset(TEXT), batch_size=3)
    fxweld.quantize(model, "int4", calibrate=[TEXT])
    with mode():
        fxweld.quantize(other, "int4", calibrate=loader)
    assert same_state(model, other)
    assert not any(each.is_inference() for each in other.buffers())


def fail_in_the_last_block(model):
    def interrupt(*args):
        raise KeyboardInterrupt

    model.model.layers[1].mlp.register_forward_hook(interrupt)


@pytest.mark.parametrize(
    ("settings", "change", "error", "message"),
    [
        ({"calibrate": ["some text"]}, None, TypeError, "batches of token ids"),
        ({"calibrate": 512}, None, TypeError, "batches of token ids"),
        ({"calibrate": []}, None, ValueError, "no tokens"),
        ({"calibrate": [TEXT + 200]}, None, ValueError, "outside the model's vocabulary"),
        ({"calibrate": iter(lambda: TEXT, None)}, None, ValueError, "at most 262144 tokens"),
        ({"group_size": 64}, None, ValueError, "chooses the group sizes"),
        (
            {},
            lambda model: model.model.layers[1].input_layernorm.weight.data.fill_(3e38),
            ValueError,
            "not finite",
        ),
        ({}, fail_in_the_last_block, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(settings, change, error, message):
    model = build()
    if change:
        change(model)
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        fxweld.quantize(model, "int4", **{"calibrate": [TEXT]} | settings)
    assert same_state(model, before)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert not torch.overrides.has_torch_function((TEXT,))
