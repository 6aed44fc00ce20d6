"""A number that changes at each call costs one more graph, as it does with a stock backend."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxweld
from tests.fx_passes.test_attention import qkv, visible
from tests.fx_passes.test_linear_cross_entropy import flat, inputs
from tests.support import assert_trains, launches, profiled, reasons, weight

FLOATS = 0.5, 0.7, 1.3, 2.9, -1.5


def assert_graphs(function, args, kind, count, numbers=FLOATS, inner="aot_eager", dynamic=None):
    backend = fxweld.Backend(inner)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    trained = [arg for arg in args if arg.requires_grad]
    for number in numbers:
        results = compiled(*args, number), function(*args, number)
        gradients = [trained and torch.autograd.grad(r.square().sum(), trained) for r in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True), atol=1e-4, rtol=1e-4)
    assert len(backend.reports) == count
    assert launches(profiled(compiled, *args, numbers[-1])[1], kind)
    return backend.reports[-1]


LOSSES = {
    "divided": lambda x, w, b, y, t: flat(F.linear(x, w, b) / t, y),
    "times its inverse": lambda x, w, b, y, t: flat((1 / t) * F.linear(x, w, b), y),
    "capped": lambda x, w, b, y, t: flat(torch.tanh(F.linear(x, w, b) / t) * t * 2, y),
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("divided", {"inner": "inductor"}),
        ("divided", {"numbers": (2, 3, 4, 5)}),
        ("times its inverse", {"inner": "eager"}),
        ("capped", {}),
    ],
)
def test_a_loss(name, settings):
    assert_graphs(LOSSES[name], inputs(), "linear_cross_entropy", 2, **settings)


def test_a_loss_with_dynamic_shapes_or_a_tensor():
    assert_graphs(LOSSES["capped"], inputs(), "linear_cross_entropy", 1, dynamic=True)
    torch.compiler.reset()
    assert_graphs(LOSSES["divided"], inputs(), "linear_cross_entropy", 1, torch.tensor(FLOATS))


def test_a_loss_whose_temperature_is_learned_is_declined():
    report = assert_trains(LOSSES["divided"], *inputs(), torch.tensor(0.5, requires_grad=True))
    assert reasons(report, "linear_cross_entropy") == ["the scale of its logits needs gradients"]


ATTENTIONS = {
    "scaled": lambda q, k, v, m, t: (q @ k.mT / t).where(m, -torch.inf).softmax(-1) @ v,
    "capped": lambda q, k, v, m, t: (torch.tanh(q @ k.mT / t) * t).softmax(-1) @ v,
}


@pytest.mark.parametrize(
    ("name", "inner", "trains"), [("scaled", "aot_eager", True), ("capped", "inductor", False)]
)
def test_attention(name, inner, trains):
    args = *(t.requires_grad_(trains) for t in qkv()), visible()
    assert_graphs(ATTENTIONS[name], args, "attention", 2, inner=inner)


def test_attention_whose_temperature_is_learned():
    args = *qkv(), visible(), torch.tensor(3.0, requires_grad=True)
    assert_trains(ATTENTIONS["capped"], *args, attention=1)


def test_a_mask_that_is_scaled_is_declined():
    def function(q, k, v, w, t):
        return F.linear(((q @ k.mT + k[..., :3, :9]) * t).softmax(-1) @ v, w)

    report = assert_graphs(function, (*qkv(), weight(8, 16)), "linear", 2)
    assert "scales its mask by a run-time number" in reasons(report, "attention")[0]


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.weight = 0.1, weight(8, 16)

    def forward(self, x):
        return F.linear(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps), self.weight)


@pytest.mark.parametrize(("dynamic", "inner"), [(None, "aot_eager"), (True, "eager")])
def test_a_norm_fuses_until_its_eps_changes(dynamic, inner):
    model, backend, x = Normed(), fxweld.Backend(inner, strict=True), torch.randn(2, 16)
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    for model.eps in FLOATS[:-1]:
        torch.testing.assert_close(compiled(x), model(x))
    assert [(r.count("norm"), r.count("linear")) for r in backend.reports] == [(1, 1), (0, 1)]
