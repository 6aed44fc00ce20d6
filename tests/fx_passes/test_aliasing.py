"""A rewrite leaves the same results sharing memory."""

import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.graph import editing
from tests.fx_passes.test_attention import qkv
from tests.support import assert_fuses, profiled, reasons, weight

ATTENTIONS = {
    "sdpa": F.scaled_dot_product_attention,
    "by hand": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
}
COPIES = {"contiguous": lambda y: y.contiguous(), "reshape": lambda y: y.reshape(2, 3, 64)}


@pytest.mark.parametrize("second", COPIES)
@pytest.mark.parametrize(
    ("attention", "inner"), [("sdpa", "inductor"), ("sdpa", "eager"), ("by hand", "aot_eager")]
)
def test_two_copies_of_attentions_result_stay_apart(attention, inner, second):
    def function(q, k, v):
        y = ATTENTIONS[attention](q, k, v).transpose(1, 2)
        heads, out = y.contiguous(), COPIES[second](y)
        out += 1
        return heads, out

    assert_fuses(function, *qkv(), inner=inner, attention=1)


@pytest.mark.parametrize("copy", COPIES)
def test_one_copy_costs_nothing(copy):
    def function(q, k, v):
        return COPIES[copy](ATTENTIONS["by hand"](q, k, v).transpose(1, 2)).add_(1)

    args, compiled = qkv(), torch.compile(function, backend=fxweld.Backend("eager", strict=True))
    compiled(*args)
    actual, ran = profiled(compiled, *args)
    torch.testing.assert_close(actual, function(*args))
    assert (ran["fxweld::attention_out"], ran["aten::clone"]) == (1, 0)


def test_a_copy_whose_strides_are_spelled_otherwise():
    def function(x, k, v):
        q = x.unflatten(1, (-1, 16))[None].transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)

    _, k, v = qkv()
    assert_fuses(function, torch.randn(5, 64), k[:1], v[:1], dynamic=True, attention=1)


def test_a_copy_that_is_made_without_gradients_has_none():
    def function(q, k, v):
        y = ATTENTIONS["by hand"](q, k, v).transpose(1, 2)
        with torch.no_grad():
            return y.contiguous()

    backend, args = fxweld.Backend("eager"), [t.requires_grad_() for t in qkv()]
    assert not torch.compile(function, backend=backend)(*args).requires_grad
    assert backend.reports[0].count("attention") == 1


def test_a_result_that_was_no_view_can_be_written_with_gradients():
    backend, scale = fxweld.Backend("eager"), torch.tensor(2.0, requires_grad=True)
    args = [t[0] for t in qkv()]
    with torch.no_grad():
        result = torch.compile(ATTENTIONS["by hand"], backend=backend)(*args)
    result.mul_(scale).sum().backward()
    torch.testing.assert_close(scale.grad, ATTENTIONS["by hand"](*args).sum())
    assert backend.reports[0].count("attention") == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda op, x: editing.add_call("t", op), "other strides"),
        (lambda op, x: editing.add_call("view_as", x, op), "is a view of an operand"),
    ],
)
def test_a_faulty_pass_of_our_own_is_declined(fault, reason, monkeypatch):
    add_op = editing.add_op
    monkeypatch.setattr(editing, "add_op", lambda op, a, *rest: fault(add_op(op, a, *rest), a[0]))
    backend, args = fxweld.Backend("eager"), (torch.randn(8, 8), weight(8, 8))
    actual, ran = profiled(torch.compile(lambda x, w: F.linear(x, w), backend=backend), *args)
    torch.testing.assert_close(actual, F.linear(*args))
    assert reason in reasons(backend.reports[0], "linear")[0]
    assert not ran["fxweld::linear_out"]
