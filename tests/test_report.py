import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxweld
from tests.support import profiled, weight
from tests.test_backend import Block


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(count))

    def forward(self, x):
        return sum(layer(x) for layer in self.layers)


def test_like_sites_are_grouped_and_declined_ones_explained():
    model = Stack(5).requires_grad_(False)
    model.layers[3].head.bias.data = torch.zeros(1)
    report = fxweld.explain(model, torch.randn(2, 16))
    (declined,) = (site for site in report.sites if not site.fused)
    code = Block.forward.__code__
    assert declined.source == f"{code.co_filename}:{code.co_firstlineno + 1}"
    assert str(report).splitlines()[:5] == [
        "gated_mlp: 5 fused, 0 declined",
        "  layers.0-4: fused",
        "linear: 4 fused, 1 declined",
        "  layers.0-2,4.head: fused",
        f"  layers.3.head: declined: {declined.reason} ({declined.source})",
    ]
    assert json.loads(report.to_json())["sites"] == [vars(site) for site in report.sites]


@torch.no_grad()
def test_module_paths_are_the_models_own_however_it_is_compiled():
    backend, x = fxweld.Backend("eager"), torch.randn(2, 16)
    model = Stack(1)
    torch.compile(model, backend=backend)(x)
    torch.compile(lambda x: model(x), backend=backend)(x)
    model.compile(backend=backend, dynamic=False)
    model(x)
    for report in (*backend.reports, fxweld.explain(model, x)):
        assert [site.module for site in report.sites] == ["layers.0", "layers.0.head", "layers.0"]


def broken(x, w):
    y = F.linear(x, w)
    print(end="")
    return F.linear(y, w)


def test_graph_breaks_are_shown():
    report = fxweld.explain(broken, torch.randn(2, 8), w=weight(8, 8))
    assert report.count("linear") == 2
    (graph_break,) = report.graph_breaks
    assert graph_break.source == f"{__file__}:{broken.__code__.co_firstlineno + 2}"
    assert "graph break" in str(report)


def test_explain_runs_no_kernel_of_ours(monkeypatch):
    monkeypatch.setattr("fxweld.kernels.cpu.load", None)
    report, ran = profiled(fxweld.explain, torch.no_grad()(Block()), torch.randn(2, 16))
    assert report.count("gated_mlp") == 1
    assert not ran["fxweld::gated_mlp_out"]


def test_explain_leaves_later_compiles_as_they_would_be():
    w = weight(8, 8)
    for rows in range(2, 14):
        assert fxweld.explain(broken, torch.randn(rows, 8), w).count("linear") == 2
    backend = fxweld.Backend("eager")
    compiled = torch.compile(broken, backend=backend)
    compiled(torch.randn(20, 8), w)
    # A note would mean that the row count had become symbolic.
    assert [site.note for report in backend.reports for site in report.sites] == [None, None]
    assert {site.kind for site in fxweld.explain(compiled, torch.randn(40, 8), w).sites} == {
        "matmul"
    }
    compiled(torch.randn(20, 8), w)
    assert len(backend.reports) == 2


@pytest.mark.parametrize("name", ["0-1", "a'b", 'c"d', "é 1", "x]y"])
@torch.no_grad()
def test_a_module_keeps_its_name(name):
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8)})
    (site,) = fxweld.explain(lambda all, x: all[name](x), layers, torch.randn(2, 8)).sites
    assert site.module == name
