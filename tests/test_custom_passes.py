import pytest
import torch
import torch.nn.functional as F
from torch._inductor.compile_fx import compile_fx

import fxweld
from fxweld import pipeline
from tests.support import profiled, reasons


@pytest.fixture
def register():
    yield fxweld.register_pass("mine")
    pipeline.PASSES.maps[-1].pop("mine", None)


def as_expm1(node):
    """exp(x) - 1"""
    if node.target == "sub" and node.args[0].target == "exp" and node.args[1] == 1:
        return node.graph.call_function(torch.expm1, node.args[0].args)
    return None


def run(function, *args, **settings):
    backend = fxweld.Backend("eager", **settings)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    compiled(*map(torch.clone, args))
    actual, ran = profiled(compiled, *map(torch.clone, args))
    torch.testing.assert_close(actual, function(*args))
    return backend.reports[0], ran


def test_a_pass_runs_before_ours_and_can_be_disabled(register):
    register(as_expm1)
    args = torch.randn(2, 8), torch.randn(5, 8)
    for disable, count in (((), 1), (("mine",), 0)):
        report, ran = run(lambda x, w: F.linear(x.exp().sub(1), w), *args, disable=disable)
        assert report.count("mine") == ran["aten::expm1"] == 1 - ran["aten::exp"] == count
        assert report.count("linear") == ran["fxweld::linear_out"] == 1


def test_a_write_amid_the_match_is_a_reason(register):
    def function(x):
        raised = x.exp()
        x += 1
        return raised.sub(1)

    register(as_expm1)
    report, ran = run(function, torch.randn(4))
    assert "may write" in reasons(report, "mine")[0]
    assert not ran["aten::expm1"]


def test_a_write_is_a_reason_where_the_match_is_read_elsewhere_too(register):
    def function(x):
        raised = x.exp()
        x += 1
        return raised.sub(1), raised

    register(as_expm1)
    assert "may write" in reasons(run(function, torch.randn(4))[0], "mine")[0]


def test_a_replacement_of_another_dtype_is_declined(register):
    register(lambda n: n.graph.call_method("double", n.args) if n.target == "clone" else None)
    report, _ = run(lambda x: x.clone(), torch.randn(4))
    assert "another dtype" in reasons(report, "mine")[0]


@pytest.mark.parametrize(
    ("function", "method", "reason"),
    [
        (lambda x: x.clone().add_(1) + x, "contiguous", "is a view of an operand"),
        (lambda x: x.contiguous().add_(1) + x, "clone", "is a view of an operand"),
        (lambda x: x.relu() + x, "relu_", "writes to an operand"),
    ],
)
def test_a_replacement_that_shares_other_memory_is_declined(function, method, reason, register):
    replaced = "clone", "contiguous", "relu"
    register(lambda n: n.graph.call_method(method, n.args) if n.target in replaced else None)
    assert reason in reasons(run(function, torch.randn(4))[0], "mine")[0]


def test_a_pass_may_add_a_constant(register):
    @register
    def against_zero(node):
        if node.target == "relu":
            node.graph.owning_module.register_buffer("zero", torch.zeros(1))
            zero = node.graph.get_attr("zero")
            return node.graph.call_function(torch.maximum, (*node.args, zero))

    report, ran = run(lambda x: x.relu(), torch.randn(4))
    assert report.count("mine") == ran["aten::maximum"] == 1


def test_its_own_reason_reaches_a_strict_backend(register):
    @register
    def refuse(node):
        raise fxweld.DeclinedError("it is Sunday")

    with pytest.raises(RuntimeError, match="declined: it is Sunday"):
        run(lambda x: x + 1, torch.randn(4), strict=True)


def test_a_kind_is_taken_once():
    with pytest.raises(ValueError, match="already a pass of the kind 'linear'"):
        fxweld.register_pass("linear")(as_expm1)
    with pytest.raises(TypeError, match="the name of a kind"):
        fxweld.register_pass(as_expm1)


@torch.no_grad()
def test_the_passes_go_before_another_backend():
    seen = []

    def theirs(module, inputs):
        seen.extend(str(node.target) for node in module.graph.nodes)
        return compile_fx(module, inputs)

    x, w = torch.randn(2, 8), torch.randn(8, 8)
    compiled = torch.compile(lambda x, w: x + F.linear(x, w), backend=fxweld.Backend(theirs))
    torch.testing.assert_close(compiled(x, w), x + F.linear(x, w))
    assert "fxweld.linear_fused.default" in seen
