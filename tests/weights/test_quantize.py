import copy
import math
import pickle

import pytest
import torch
from torch import nn

import fxweld
from fxweld.proof.accuracy import expect_close
from fxweld.proof.matmul_cases import Mlp
from fxweld.weights.layers import dequantized
from tests import zoo
from tests.support import DTYPES, launches, profiled

IDS = torch.arange(3, 10)[None]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("scheme", "error"), [("int4", 0.1), ("nf4", 0.11), ("int8", 0.01), ("fp8", 0.03)]
)
@pytest.mark.parametrize("group_size", [32, None])
def test_weights_are_near_the_originals(scheme, error, dtype, group_size):
    layer = nn.Linear(73, 50, dtype=dtype)
    layer.weight.data[3], layer.weight.data[4] = 0, layer.weight.data[4].abs()
    original = layer.weight.detach().float()
    assert fxweld.quantize(layer, scheme, group_size=group_size) == {"": group_size}
    rounded = layer.weight.dequantize(torch.float32)
    assert (rounded - original).norm() < error * original.norm()
    assert not rounded[3].any()


def test_each_layer_takes_its_largest_dividing_group():
    model = nn.Sequential(*(nn.Linear(k, 8) for k in (256, 576, 96, 72, 256)))
    groups = fxweld.quantize(model, "int4", skip="4")
    assert groups == {"0": 128, "1": 64, "2": 32, "3": 32}
    assert type(model[4]) is nn.Linear
    assert "int4, groups of 64" in repr(model[1])


@pytest.mark.parametrize("name", ["llama_bias", "phi3", "gemma2", "gpt2", "qwen2_moe"])
@torch.no_grad()
@pytest.mark.sampled(count=2)
def test_family(name):
    family = zoo.FAMILIES[name]
    model, backend = zoo.build(family), fxweld.Backend("aot_eager", strict=True)
    fxweld.quantize(model, "int4", activations=None)
    expected = [dequantized(model, dtype)(IDS).logits for dtype in (None, torch.float32)]
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(IDS)
    found, ran = profiled(compiled, IDS)
    for logits in (found.logits, model(IDS).logits):
        torch.testing.assert_close(logits, expected[0], atol=1e-4, rtol=1e-4)
    assert (
        launches(ran, "quant_gated_mlp")
        == backend.reports[0].count("gated_mlp")
        == family.gated_mlps
    )
    assert launches(ran, "quant_linear") + family.saved == backend.reports[0].count("quant_linear")


@torch.no_grad()
def test_one_graph_serves_every_batch_size():
    model, backend = (
        nn.Sequential(Mlp(64, 96), nn.Linear(64, 40)).bfloat16(),
        fxweld.Backend(strict=True),
    )
    fxweld.quantize(model, "int4", activations=None)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for rows in (2, 32, 33, 100):
        x = torch.randn(rows, 64).bfloat16()
        expect_close(
            compiled(x), dequantized(model)(x), dequantized(model, torch.float64)(x.double())
        )
    assert len(backend.reports) == 1


@torch.no_grad()
def test_nf4_fuses_and_round_trips_but_is_not_saved(tmp_path):
    model, backend = zoo.build(zoo.FAMILIES["llama_bias"]), fxweld.Backend("aot_eager", strict=True)
    other = copy.deepcopy(model)
    fxweld.quantize(model, "nf4")
    found, ran = profiled(torch.compile(model, backend=backend), IDS)
    torch.testing.assert_close(found.logits, dequantized(model)(IDS).logits, atol=1e-4, rtol=1e-4)
    assert launches(ran, "quant_gated_mlp") == zoo.FAMILIES["llama_bias"].gated_mlps

    fxweld.quantize(other, "int4")
    with pytest.raises(RuntimeError, match="nf4"):
        other.load_state_dict(model.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="compressed-tensors has no nf4"):
        fxweld.save(model, tmp_path / "saved")
    assert not any(tmp_path.iterdir())


@torch.no_grad()
def test_a_tied_head_serves_the_lookup_and_stays_tied():
    model = zoo.build(zoo.FAMILIES["llama_bias"])
    fxweld.quantize(model, "int8")
    model = copy.deepcopy(model).bfloat16()
    table = model.get_input_embeddings()
    assert table.weight is model.lm_head.weight
    assert torch.equal(table(IDS), model.lm_head.weight.dequantize()[IDS])
    assert all(parameter.dim() == 1 for parameter in model.parameters())
    for outside in (-1, 211):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            table(torch.tensor([outside]))


@torch.no_grad()
def test_it_takes_effect_in_a_compiled_model():
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(2, 64)
    compiled = torch.compile(model, backend=fxweld.Backend("eager"))
    before = compiled(x)
    fxweld.quantize(compiled, "int4")
    assert torch.equal(compiled(x), model(x))
    assert not torch.equal(compiled(x), before)


def test_gradients_and_autocast():
    model, backend = Mlp(64, 96), fxweld.Backend("aot_eager")
    fxweld.quantize(model, "int8", activations=None)
    dense, x = dequantized(model), torch.randn(5, 64, requires_grad=True)
    expected = torch.autograd.grad(
        dense(x).square().sum(), [x, *(p for p in dense.parameters() if p.dim() == 1)]
    )
    for forward in (model, torch.compile(model, backend=backend)):
        found = torch.autograd.grad(forward(x).square().sum(), [x, *model.parameters()])
        torch.testing.assert_close(found, expected)
    assert backend.reports[0].count("gated_mlp") == 1
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), dense(x), atol=0.01, rtol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheme": "int3"}, "scheme must be"),
        ({"group_size": 48}, "group_size must be"),
        ({"scheme": "fp8", "activations": "int8"}, "does not go with fp8"),
        ({"scheme": "nf4", "activations": "int8"}, "does not go with nf4"),
        ({"skip": ["nothing"]}, "matches 'nothing'"),
        ({}, "Cannot quantize 1: its weight is not finite"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(settings, message):
    model = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8))
    if not settings:
        model[1].weight.data[2, 3] = math.nan
    before = list(model.parameters())
    with pytest.raises(ValueError, match=message):
        fxweld.quantize(model, **{"scheme": "int4"} | settings)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert all(type(layer) is nn.Linear for layer in model)


def test_a_quantized_weight_cannot_be_written_or_saved_as_a_tensor(tmp_path):
    model = zoo.build(zoo.FAMILIES["llama"])
    fxweld.quantize(model, "int4")
    with pytest.raises(AttributeError):
        model.lm_head.weight.data += 1
    with pytest.raises(TypeError, match=r"fxweld\.save"):
        model.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=r"fxweld\.save"):
        model.model.save_pretrained(tmp_path)
    for name, value in (("data", torch.zeros(1)), ("requires_grad", True)):
        with pytest.raises(AttributeError, match=f"its {name} cannot be set"):
            setattr(model.lm_head.weight, name, value)


def test_a_quantized_part_stops_its_owner_from_overwriting_a_checkpoint(tmp_path):
    model = zoo.build(zoo.FAMILIES["llama"])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    fxweld.quantize(model.model, "int8")
    with pytest.raises((AttributeError, TypeError)):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_state_dict_loads_into_its_own_scheme_alone():
    layers, x = [nn.Linear(64, 8) for _ in range(3)], torch.randn(2, 64)
    for layer, scheme in zip(layers, ("int8", "int8", "fp8"), strict=True):
        fxweld.quantize(layer, scheme)
    layers[1].load_state_dict(layers[0].state_dict())
    assert torch.equal(layers[1](x), layers[0](x))
    codes = layers[2].weight.codes.clone()
    with pytest.raises(RuntimeError, match="weight is fp8, groups of 64, and cannot load int8"):
        layers[2].load_state_dict(layers[0].state_dict())
    assert torch.equal(layers[2].weight.codes, codes)


@pytest.mark.parametrize("name", ["llama_bias", "gemma2", "gpt2"])
def test_pickling(name):
    model = zoo.build(zoo.FAMILIES[name])
    fxweld.quantize(model, "int4")
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)


def test_a_replaced_forward_is_refused():
    layer = nn.Linear(64, 8)
    layer.forward = layer.forward
    with pytest.raises(ValueError, match="its forward was replaced"):
        fxweld.quantize(layer, "int8")


def test_it_names_what_it_leaves_dense():
    model = zoo.build(zoo.FAMILIES["mixtral"])
    sizes = {name: each.nbytes for name, each in model.named_parameters()}
    share = sum(size for name, size in sizes.items() if ".mlp." in name) / sum(sizes.values())
    with pytest.warns(UserWarning, match=rf"(?s){share:.1%}.*layers\.1\.mlp\.experts\.down_proj"):
        fxweld.quantize(model, "int8")


@pytest.mark.filterwarnings("error")
def test_it_is_silent_about_tables_norms_and_skipped_layers():
    model = zoo.build(zoo.FAMILIES["llama"])
    fxweld.quantize(model, "int8", skip="*.mlp")
    assert len(fxweld.quantize(model, "int4")) == 6


def test_lora_trains_and_saves_over_quantized_weights(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(zoo.build(zoo.FAMILIES["llama"]), config)
    fxweld.quantize(model, "int4", activations=None)
    found, expected = (
        torch.autograd.grad(m(IDS, labels=IDS).loss, [p for p in m.parameters() if p.requires_grad])
        for m in (model, dequantized(model))
    )
    assert len(found) == 4
    torch.testing.assert_close(found, expected)
    model.save_pretrained(tmp_path)
    assert len(peft.load_peft_weights(str(tmp_path))) == 4
