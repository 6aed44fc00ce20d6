import copy
import pickle

import pytest
import torch
from torch import nn

import fxweld
from fxweld.proof.matmul_cases import Mlp
from fxweld.weights.packed_copies import packed_copy_of
from tests import zoo
from tests.support import launches, profiled

pytestmark = pytest.mark.usefixtures("_inference")


@pytest.fixture
def _inference():
    with torch.no_grad():
        yield


def small_model():
    return nn.Sequential(nn.Linear(40, 72), nn.Tanh(), nn.Linear(72, 211))


def assert_packed_and_right(compiled, model, rows=3, packed=1):
    x = torch.randn(rows, 40, dtype=model[0].weight.dtype)
    compiled(x)
    actual, ran = profiled(compiled, x)
    assert launches(ran, "packed_linear") == packed
    torch.testing.assert_close(actual, model(x), atol=2e-2 if x.itemsize == 2 else 1e-5, rtol=0)


def prepacked(inner="eager", **settings):
    model = small_model()
    fxweld.prepack(model)
    return torch.compile(model, backend=fxweld.Backend(inner), fullgraph=True, **settings), model


def test_the_head_alone_is_prepacked_unless_more_is_asked_for():
    model = small_model()
    keys = list(model.state_dict())
    head = fxweld.prepack(model)
    assert head.layers == ("2",)
    assert 211 * 72 * 4 <= head.added_bytes <= 224 * 96 * 4
    assert str(head) == "prepacked 2: 0.1 MiB added"
    assert fxweld.prepack(model, layers=["0"]).layers == ("2", "0")
    assert list(model.state_dict()) == keys
    assert_packed_and_right(torch.compile(model, backend="fxweld"), model, packed=2)


@pytest.mark.parametrize("inner", ["inductor", "aot_eager", "eager"])
def test_one_graph_serves_both_sides_of_the_small_m_threshold(inner):
    compiled, model = prepacked(inner, dynamic=True)
    assert_packed_and_right(compiled, model, rows=2)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (32, 33, 100):
            assert_packed_and_right(compiled, model, rows)


def replace_the_parameter(model):
    model[2].weight = nn.Parameter(torch.randn(211, 72) / 8)


def replace_the_data(model):
    model[2].weight.data = torch.randn(211, 72) / 8


def step_an_optimizer(model):
    model[2].weight.grad = torch.randn(211, 72)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


VISIBLE_CHANGES = {
    "in place": lambda model: model[2].weight.mul_(2),
    "through a view": lambda model: model[2].weight[5].zero_(),
    "load": lambda model: model.load_state_dict(small_model().state_dict()),
    "assign": lambda model: model.load_state_dict(small_model().state_dict(), assign=True),
    "to": lambda model: model.to(torch.bfloat16),
    "there and back": lambda model: model.bfloat16().float(),
    "new parameter": replace_the_parameter,
    "new data": replace_the_data,
    "optimizer": step_an_optimizer,
}


@pytest.mark.parametrize("change", VISIBLE_CHANGES)
def test_the_packed_copy_is_never_stale(change):
    compiled, model = prepacked()
    assert_packed_and_right(compiled, model)
    VISIBLE_CHANGES[change](model)
    assert_packed_and_right(compiled, model)


@pytest.mark.parametrize("is_prepacked", [True, False])
def test_a_lora_that_is_merged_through_data(is_prepacked):
    model = small_model()
    compiled = torch.compile(model, backend="fxweld")
    assert_packed_and_right(compiled, model, packed=0)
    if is_prepacked:  # in a model that is compiled already
        fxweld.prepack(compiled)
    assert_packed_and_right(compiled, model, packed=is_prepacked)
    model[2].weight.data += torch.randn(211, 4) @ torch.randn(4, 72) / 20
    if is_prepacked:
        fxweld.refresh(compiled)
    assert_packed_and_right(compiled, model, packed=is_prepacked)


def test_inference_tensors():
    with torch.inference_mode():
        compiled, model = prepacked()
        assert_packed_and_right(compiled, model)
        model.load_state_dict(small_model().state_dict())
        assert_packed_and_right(compiled, model)
        model[2].weight.mul_(2)
    fxweld.refresh(model)
    assert_packed_and_right(compiled, model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_a_packed_copy_of_its_own(duplicate):
    compiled, model = prepacked()
    other = duplicate(model)
    other[2].weight.neg_()
    for each, own in ((compiled, model), (torch.compile(other, backend="fxweld"), other)):
        assert_packed_and_right(each, own)


def test_a_graph_that_writes_to_the_weight_reads_it_row_major():
    _, model = prepacked()

    def update_and_run(x):
        model[2].weight.mul_(1.5)
        return model(x)

    backend, x = fxweld.Backend(), torch.randn(3, 40)
    torch.testing.assert_close(torch.compile(update_and_run, backend=backend)(x), model(x))
    assert "not prepacked here: the graph may write to its weight" in str(backend.reports[0])


def test_a_write_by_another_compiled_graph_is_seen():
    compiled, model = prepacked()
    assert_packed_and_right(compiled, model)
    torch.compile(lambda w: w.mul_(2))(model[2].weight)
    assert_packed_and_right(compiled, model)


def test_gradients_are_eagers():
    compiled, model = prepacked()
    x, head = torch.randn(3, 40), model[2].weight
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(x).square().sum(), head) for f in (compiled, model)]
    torch.testing.assert_close(*gradients)


def test_smollms_tied_head_runs_packed():
    shape = {"hidden_size": 576, "vocab_size": 49152, "tie_word_embeddings": True}
    model = zoo.build(zoo.Family("llama", "SmolLM2's head", shape))
    ids, table = torch.tensor([[5, 7]]), model.lm_head.weight.clone()
    assert fxweld.prepack(model).layers == ("lm_head",)
    assert torch.equal(model.get_input_embeddings().weight, table)
    compiled = torch.compile(model, backend=fxweld.Backend("aot_eager", strict=True))
    compiled(ids)
    actual, ran = profiled(compiled, ids)
    assert launches(ran, "packed_linear") == 1
    torch.testing.assert_close(actual.logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "layers", "message"),
    [
        (nn.Sequential(nn.ReLU()), (), "no nn.Linear head"),
        (small_model(), ["q_proj"], "matches 'q_proj'"),
        (small_model().double(), (), "no kernels for torch.float64"),
        (small_model().to("meta"), (), "on the device meta"),
    ],
)
def test_refusals(model, layers, message):
    with pytest.raises(ValueError, match=message):
        fxweld.prepack(model, layers=layers)
    assert not any("Prepacked" in type(layer).__name__ for layer in model)


def test_parameters_that_torch_swaps():
    model, other = (nn.Sequential(nn.Linear(8, 8)) for _ in range(2))
    fxweld.prepack(model)
    address = packed_copy_of(model[0].weight).data_ptr()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(other.state_dict())
        assert packed_copy_of(model[0].weight).data_ptr() == address
        assert model.half()[0].weight.equal(other[0].weight.half())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_a_saved_parameter_leaves_its_packed_copy_behind(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256))
    fxweld.prepack(model)
    torch.save(model[0].weight, tmp_path / "weight.pt")
    assert (tmp_path / "weight.pt").stat().st_size < 1.1 * model[0].weight.nbytes
    assert torch.load(tmp_path / "weight.pt", weights_only=True).equal(model[0].weight)


@pytest.mark.parametrize("inner", ["inductor", "eager"])
@pytest.mark.parametrize("rows", [1, 20, 40])
def test_a_prepacked_mlp_is_one_op_with_its_norm(inner, rows):
    model = nn.Sequential(nn.RMSNorm(40, eps=1e-6), Mlp(40, 72))
    fxweld.prepack(model, layers="*")
    compiled, x = torch.compile(model, backend=fxweld.Backend(inner)), torch.randn(rows, 40)
    compiled(x)
    actual, ran = profiled(compiled, x)
    assert ran["fxweld::packed_gated_mlp_fused_out"] == 1
    torch.testing.assert_close(actual, model(x))
    model[1].up.weight.mul_(2)
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize(("inner", "fused"), [(64, 1), (34, 0)])
def test_a_merged_gate_and_up_fuse_if_their_packed_copy_has_halves(inner, fused):
    model = nn.ModuleList([nn.Linear(40, 2 * inner), nn.Linear(inner, 40)])
    fxweld.prepack(model, layers="*")

    def mlp(x):
        gate, up = model[0](x).chunk(2, -1)
        return model[1](nn.functional.silu(gate) * up)

    x = torch.randn(3, 40)
    actual, ran = profiled(torch.compile(mlp, backend=fxweld.Backend("eager")), x)
    assert launches(ran, "packed_gated_mlp") == fused
    assert launches(ran, "packed_linear") == 2 - 2 * fused
    torch.testing.assert_close(actual, mlp(x))
