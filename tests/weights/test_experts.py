"""Quantized experts: made by `quantize`, saved, and read from checkpoints."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import fxweld
from fxweld.ops import quant_grouped_linear
from fxweld.weights.experts import QuantExperts
from fxweld.weights.layers import dequantized
from fxweld.weights.traffic import bytes_a_token
from tests import zoo
from tests.engine.support import IDS, build, close, generate_alike
from tests.support import profiled
from tests.weights import writers

SIZES = {
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
every_family = pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "gpt_oss"])
GROUPED = "fxweld::quant_grouped_linear_out"


def quantized(name, scheme="int4"):
    fxweld.quantize(model := build(name, **SIZES), scheme, activations=None, experts=True)
    return model.requires_grad_(False)


@every_family
@pytest.mark.parametrize(("scheme", "error"), [("int4", 0.1), ("int8", 0.01), ("fp8", 0.04)])
def test_experts_compute_their_own_dequantization(name, scheme, error):
    original, model = build(name, **SIZES), quantized(name, scheme)
    dense, (found, ran) = dequantized(model), profiled(model, IDS)
    assert ran[GROUPED] == 4
    close(found.logits, dense(IDS).logits)
    own, theirs = (each.model.layers[1].mlp.experts for each in (dense, original))
    assert type(own) is type(theirs)
    assert 0 < (own.down_proj - theirs.down_proj).norm() < error * theirs.down_proj.norm()
    assert 0.1 < bytes_a_token(model) / bytes_a_token(original) < 0.35


def test_experts_stay_dense_unless_asked():
    with pytest.warns(UserWarning, match="which experts=True quantizes") as caught:
        fxweld.quantize(model := build("mixtral"), "int4")
    assert caught[-1].filename == __file__
    assert not any(isinstance(each, QuantExperts) for each in model.modules())
    groups = fxweld.quantize(model, "int8", experts=True, skip="*.0.mlp")
    assert groups == {f"model.layers.1.mlp.experts.{name}_proj": 32 for name in ("gate_up", "down")}


@pytest.mark.usefixtures("without_gradients")
@every_family
def test_both_compilers(name):
    model = quantized(name)
    dense, backend = dequantized(model), fxweld.Backend("eager")
    close(torch.compile(model, backend=backend, fullgraph=True)(IDS).logits, dense(IDS).logits)
    assert backend.reports[0].count("experts") == 4
    assert generate_alike(dense, fxweld.compile(model))[1][GROUPED] == 4 * 6


def test_gradients_reach_the_input_and_the_biases():
    model = quantized("gpt_oss")
    found = []
    for each in (model, dequantized(model)):
        parameters = (
            each.model.layers[0].input_layernorm.weight,
            each.model.layers[0].mlp.experts.gate_up_proj_bias,
        )
        leaves = [parameter.requires_grad_() for parameter in parameters]
        found.append(torch.autograd.grad(each(IDS, labels=IDS).loss, leaves))
    close(*found)


def test_copies_casts_and_state_dicts():
    model = quantized("gpt_oss")
    expected, other = model(IDS).logits, quantized("gpt_oss")
    other.model.layers[0].mlp.experts.down_proj.codes.zero_()
    other.load_state_dict(model.state_dict())
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other):
        assert torch.equal(each(IDS).logits, expected)
    assert model.bfloat16()(IDS).logits.dtype == torch.bfloat16
    with pytest.raises(TypeError, match=r"fxweld\.save"):
        model.save_pretrained("never written")


def test_a_dense_weight_makes_the_experts_dense():
    model = quantized("mixtral")
    expected, experts = model(IDS).logits, model.model.layers[0].mlp.experts
    experts.down_proj = nn.Parameter(experts.down_proj.dense())
    assert not isinstance(experts, QuantExperts)
    close(model(IDS).logits, expected)


def test_a_dense_state_dict_loads():
    original, model = build("gpt_oss", **SIZES), quantized("gpt_oss")
    model.load_state_dict(dequantized(model).state_dict())
    assert isinstance(model.model.layers[0].mlp.experts, QuantExperts)
    model.load_state_dict(original.state_dict())
    close(model(IDS).logits, original(IDS).logits)


def test_save_warns_of_what_transformers_would_misread(tmp_path):
    with pytest.warns(UserWarning, match="takes these quantized experts for missing"):
        fxweld.save(quantized("gpt_oss"), tmp_path)
    fxweld.quantize(model := build("mixtral", **SIZES), "int4", experts=True, skip="*.0.mlp")
    fxweld.quantize(model, "int8", experts=True)
    with pytest.warns(UserWarning, match="reads all experts by one scheme"):
        fxweld.save(model, tmp_path)
    for stack in (model := quantized("mixtral")).modules():
        if hasattr(stack, "zeros"):
            stack.zeros = torch.full_like(stack.scales, 7, dtype=torch.uint8)
    with pytest.warns(UserWarning, match="ignores the zero points of experts"):
        fxweld.save(model, tmp_path)
    fxweld.quantize(model := build("gpt2"), "int8")
    with pytest.warns(UserWarning, match="takes a quantized Conv1D for missing"):
        fxweld.save(model, tmp_path)


@every_family
@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_they_save(tmp_path, name, scheme):
    fxweld.save(model := quantized(name, scheme), tmp_path)
    found, ran = profiled(fxweld.load(tmp_path), IDS)
    assert ran[GROUPED] == 4
    assert torch.equal(found.logits, model(IDS).logits)


@pytest.mark.usefixtures("without_gradients")
@pytest.mark.filterwarnings("error:Open this model only")
@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe"])
def test_transformers_opens_them(tmp_path, name):
    fxweld.save(model := quantized(name), tmp_path)
    close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits
    )


def write_by_expert(folder, **settings):
    """Writes each expert's layers apart, as GPTQ and AWQ do. Returns the dense model."""
    model = zoo.build(zoo.Family("mixtral", "", zoo.FAMILIES["mixtral"].config | SIZES))
    apart = copy.deepcopy(model)
    for layer in apart.model.layers:
        layer.mlp.experts = nn.ModuleList(
            nn.ModuleDict({f"w{i}": nn.Linear(64, 64, bias=False) for i in (1, 2, 3)})
            for _ in range(model.config.num_local_experts)
        )
    state = writers.write(folder, model=apart, **settings).state_dict()
    for i, layer in enumerate(apart.model.layers):
        own = f"model.layers.{i}.mlp.experts"
        state[f"{own}.gate_up_proj"] = torch.stack(
            [torch.cat([e.w1.weight, e.w3.weight]) for e in layer.mlp.experts]
        )
        state[f"{own}.down_proj"] = torch.stack([e.w2.weight for e in layer.mlp.experts])
    assert not model.load_state_dict(state, strict=False).missing_keys
    return model


@pytest.mark.parametrize("settings", [{"symmetric": "0.w1"}, {"method": "awq"}], ids=str)
def test_experts_of_gptq_and_awq(tmp_path, settings):
    dense = write_by_expert(tmp_path, **settings)
    found, ran = profiled(model := fxweld.load(tmp_path), IDS)
    assert ran[GROUPED] == 4
    close(found.logits, dense(IDS).logits)
    fxweld.save(model, tmp_path / "saved")
    assert torch.equal(fxweld.load(tmp_path / "saved")(IDS).logits, found.logits)


def test_experts_that_cannot_be_stacked_are_refused(tmp_path):
    write_by_expert(tmp_path, shuffled=True)
    with pytest.raises(ValueError, match="activation orders"):
        fxweld.load(tmp_path)
    write_by_expert(tmp_path)
    writers.edit_tensors(tmp_path, lambda all: [all.pop(n) for n in list(all) if ".1.w3." in n])
    with pytest.raises(ValueError, match="each layer of those experts must be"):
        fxweld.load(tmp_path)


def test_offsets_are_checked():
    stack = quantized("mixtral").model.layers[0].mlp.experts.down_proj
    for offsets, message in (([1, 1, 5, 5], "must rise"), ([1, 1, 1], "as many rows")):
        with pytest.raises((ValueError, RuntimeError), match=message):
            quant_grouped_linear.OP(
                torch.ones(2, 64), *stack.parts, None, None, torch.tensor(offsets).int()
            )
