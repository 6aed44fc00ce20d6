import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass

import fxweld
from fxweld.kernels import cpu
from fxweld.proof.accuracy import expect_like_reference
from tests.support import ROOT, launches, profiled, python


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 40), nn.Linear(16, 40), nn.Linear(40, 16)
        self.head = nn.Linear(16, 21)

    def forward(self, x):
        return self.head(x + self.down(F.silu(self.gate(x)) * self.up(x)))


def assert_runs_fused(compiled, model, x):
    with torch.no_grad():
        compiled(x)
        actual, ran = profiled(compiled, x)
        torch.testing.assert_close(actual, model(x))
    assert launches(ran, "gated_mlp") == launches(ran, "linear") == 1
    return ran


def test_entry_point_needs_no_import(tmp_path):
    program = """if True:
        import torch
        x, w = torch.randn(2, 8), torch.randn(5, 8)
        compiled = torch.compile(lambda x, w: x @ w.T, backend="fxweld")
        compiled(x, w)
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(compiled(x, w), x @ w.T)
        assert "fxweld::linear_out" in [event.name for event in profile.events()]
    """
    python("-c", program, cwd=tmp_path)


@pytest.mark.parametrize("inner", ["inductor", "aot_eager", "eager"])
def test_inner_compilers(inner):
    model = Block()
    compiled = torch.compile(model, backend=fxweld.Backend(inner, strict=True), fullgraph=True)
    assert_runs_fused(compiled, model, torch.randn(3, 16))


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"freezing": True}},
        {"options": {"cpp_wrapper": True}},
        {"options": {"memory_planning": True}},
    ],
    ids=str,
)
@pytest.mark.sampled(count=2)
@pytest.mark.slow
def test_inductor_settings(settings):
    model, config = Block(), torch._inductor.config.get_config_copy()
    compiled = torch.compile(model, backend=fxweld.Backend(), **settings)
    assert_runs_fused(compiled, model, torch.randn(3, 16))
    assert torch._inductor.config.get_config_copy() == config


def test_options_reach_inductor():
    seen = []

    class Spy(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(node.target) for node in graph.nodes)

        def uuid(self):
            return None

    model = Block()
    options = {"post_grad_custom_post_pass": Spy()}
    compiled = torch.compile(model, backend=fxweld.Backend(), options=options)
    assert_runs_fused(compiled, model, torch.randn(3, 16))
    assert "fxweld.gated_mlp_fused.default" in seen
    with pytest.raises(RuntimeError, match="Unexpected optimization option nonsense"):
        torch.compile(model, backend=fxweld.Backend(), options={"nonsense": 1})(torch.randn(3, 16))


@pytest.mark.parametrize("first", [2, 50])
def test_one_graph_serves_both_sides_of_the_small_m_threshold(first):
    model, backend = Block(), fxweld.Backend(strict=True)
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for rows in (first, 32, 33, 7, 512):
        ran = assert_runs_fused(compiled, model, torch.randn(rows, 16))
        assert ran["aten::addmm"] == (4 if rows > 32 else 0)
    assert len(backend.reports) == 1
    notes = {site.note for site in backend.reports[0].sites if site.kind != "epilogue"}
    assert notes == {"ATen fallback above 32 rows"}


def test_weights_are_read_where_they_are():
    model, x = Block(), torch.randn(3, 16)
    compiled = torch.compile(model, backend=fxweld.Backend())
    assert_runs_fused(compiled, model, x)
    model.head.weight.data.mul_(2)
    model.gate.weight.data = torch.randn(40, 16)
    assert_runs_fused(compiled, model, x)


@pytest.mark.parametrize("mlp_trains", [True, False])
def test_a_graph_that_needs_gradients(mlp_trains):
    model, backend = Block().requires_grad_(mlp_trains), fxweld.Backend(strict=True)
    model.head.requires_grad_()
    x, trained = torch.randn(3, 16), [p for p in model.parameters() if p.requires_grad]
    actual = torch.autograd.grad(torch.compile(model, backend=backend)(x).square().sum(), trained)
    torch.testing.assert_close(actual, torch.autograd.grad(model(x).square().sum(), trained))
    assert backend.reports[0].count("gated_mlp") == backend.reports[0].count("linear") == 1


def test_strict_raises_with_the_reason():
    compiled = torch.compile(Block().double(), backend=fxweld.Backend("eager", strict=True))
    with pytest.raises(RuntimeError, match=r"head: declined: there are no kern.*test_backend.py"):
        compiled(torch.randn(3, 16).double())


@torch.no_grad()
def test_strict_accepts_large_projections():
    model, backend, x = Block(), fxweld.Backend("eager", strict=True), torch.randn(33, 16)
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert [site.kind for site in backend.reports[0].sites] == ["gated_mlp", "epilogue", "matmul"]


@torch.no_grad()
@pytest.mark.parametrize(("kind", "counts"), [("gated_mlp", (0, 4)), ("linear", (1, 0))])
def test_disable(kind, counts):
    model, backend, x = Block(), fxweld.Backend("eager", True, (kind,)), torch.randn(3, 16)
    actual, ran = profiled(torch.compile(model, backend=backend), x)
    expect_like_reference(actual, lambda x: copy.deepcopy(model).to(x.dtype)(x), x)
    assert (launches(ran, "gated_mlp") > 0, launches(ran, "linear") > 0) == tuple(map(bool, counts))
    (report,) = backend.reports
    assert (report.count("gated_mlp"), report.count("linear")) == counts
    assert f"{kind}: disabled" in str(report)


def test_bad_settings_get_one_sentence():
    with pytest.raises(
        ValueError, match=r"^Unknown kind 'mlp' in disable: the kinds are .*attention"
    ):
        fxweld.Backend(disable=("mlp",))
    with pytest.raises(ValueError, match=r"^inner must be one of inductor"):
        fxweld.Backend(inner="tvm")


def test_a_copied_backend_reports_to_its_owner():
    backend = fxweld.Backend("eager")
    torch.compile(Block(), backend=copy.deepcopy(backend))(torch.randn(3, 16))
    assert len(backend.reports) == 1


CACHE_PROGRAM = """if True:
    import torch, fxweld
    from torch._dynamo.utils import counters

    x, w = torch.ones(2, 8), torch.ones(5, 8)
    for backend in (fxweld.Backend(), fxweld.Backend(disable=("linear",)), "inductor"):
        counters.clear()
        compiled = torch.compile(lambda x, w: torch.nn.functional.linear(x, w), backend=backend)
        compiled(x, w)
        with torch.profiler.profile() as profile:
            assert compiled(x, w).eq(8).all()
        ours = any("fxweld" in event.name for event in profile.events())
        hit = counters["inductor"]["fxgraph_cache_hit"]
        print("hit" if hit else "miss", "ours" if ours else "stock", end=", ")
"""


@pytest.mark.slow
def test_processes_that_share_a_compile_cache(tmp_path):
    package = shutil.copytree(ROOT / "fxweld", tmp_path / "fxweld")
    (tmp_path / "cache/fxweld").mkdir(parents=True)
    shutil.copy(cpu.build(cpu.instruction_set()), tmp_path / "cache/fxweld")

    def run():
        cache = str(tmp_path / "cache")
        return python("-c", CACHE_PROGRAM, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=cache).stdout

    def edit(name, old, new):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))

    assert run() == "miss ours, miss stock, miss stock, "
    edit("cli/__init__.py", "MODEL", "NAME")
    assert run() == "hit ours, hit stock, hit stock, "
    edit("kernels/gpu/matmul/gemv_templates.py", "other=0.0", "other=0")
    assert run() == "miss ours, miss stock, hit stock, "
    edit("ops/matmul.py", "float offset", "float shift")
    assert run() == "miss ours, miss stock, hit stock, "


def test_a_break_inside_a_checkpoint_is_a_declined_site():
    def layer(x, weight):
        torch._dynamo.graph_break()
        return x @ weight

    def model(x, weight):
        return torch.utils.checkpoint.checkpoint(layer, x, weight, use_reentrant=False) * 2

    args = torch.randn(2, 8), torch.randn(8, 8, requires_grad=True)
    backend = fxweld.Backend("eager", strict=True)
    with torch.enable_grad():
        (site,) = fxweld.explain(model, *args).sites
        with pytest.warns(UserWarning, match="cannot trace a checkpointed layer"):
            torch.testing.assert_close(torch.compile(model, backend=backend)(*args), model(*args))
    assert (site.kind, site.fused) == ("checkpoint", False)
    assert [each for report in backend.reports for each in report.sites] == [site]
