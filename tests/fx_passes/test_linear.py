import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fxweld
from tests.support import DTYPES, assert_fuses, reasons, weight

SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(bias=b, weight=w, input=x),
    "operator": lambda x, w, b: x @ w.T + b,
    "matmul": lambda x, w, b: torch.matmul(x, w.t()),
    "method": lambda x, w, b: x.mm(w.transpose(0, 1)).add_(b),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
    "addmm by keywords": lambda x, w, b: b.addmm(mat2=w.mT, mat1=x, beta=1),
    "stored [K, N]": lambda x, w, b: x @ w,
    "einsum": lambda x, w, b: torch.einsum("...k,nk->...n", x, w),
    "einsum [K, N]": lambda x, w, b: torch.einsum("mk, kn -> mn", x, w),
    "bias added in place to": lambda x, w, b: b.add_(x[0] @ w),
    "scaled bias": lambda x, w, b: torch.add(x @ w, b, alpha=2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, dynamic):
    # Square, so that a lost transpose changes the values and not the shape.
    args = torch.randn(4, 24), weight(24, 24), torch.randn(24)
    assert_fuses(SPELLINGS[spelling], *args, dynamic=dynamic, linear=1)


LAYOUTS = {
    "columns 3 to 66": lambda dtype: torch.randn(4, 200).to(dtype)[:, 3:67],
    "transposed": lambda dtype: torch.randn(64, 4).to(dtype).t(),
    "broadcast": lambda dtype: torch.randn(1, 64).to(dtype).expand(4, 64),
    "leading axes that do not merge": lambda dtype: torch.randn(2, 5, 64).to(dtype)[:, 1:4],
    "a vector": lambda dtype: torch.randn(64).to(dtype),
    "no rows": lambda dtype: torch.randn(0, 64).to(dtype),
}


def project(x, w, b=None):
    return F.linear(x, w, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_layouts(layout, inner):
    x = LAYOUTS[layout](torch.bfloat16)
    assert_fuses(project, x, weight(37, 64, x.dtype), inner=inner, linear=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ragged_head(dtype):
    assert_fuses(project, torch.randn(4, 72).to(dtype), weight(50257, 72, dtype), linear=1)


def test_computed_operands_through_inductor():
    def function(x, w):
        return F.linear((x + 1).transpose(0, 1), (w * 2).t()).relu_().transpose(0, 1)

    assert_fuses(function, torch.randn(3, 2, 16), weight(16, 9), inner="inductor", linear=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x.repeat(9, 1), w),
        lambda x, w: x.sin() @ w.cos().T,
        lambda x, w: torch.einsum("mk,nk->nm", x, w),
        lambda x, w: torch.einsum("mk,mk->mk", x, w),
        lambda x, w: torch.einsum("mk,nk->mn", x[:, :1], w),
        lambda x, w: torch.mm(x, w.t(), out=torch.empty(4, 4, dtype=x.dtype)),
    ],
    ids=["36 rows", "two activations", "transposed result", "no sum", "broadcast K", "out"],
)
def test_not_candidates(function):
    report = assert_fuses(function, torch.randn(4, 8), weight(4, 8))
    assert all(site.kind == "matmul" for site in report.sites)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: F.linear(x.double(), w.double()), "no kernels for torch.float64"),
        (lambda x, w: torch.addmm(x[0, :4], x, w.t(), alpha=2), "alpha or beta"),
        (lambda x, w: torch.addmm(x[:, :4], x, w.t()), "bias is not [N]"),
        (lambda x, w: F.linear(x, w[0]), "not a matrix"),
        (lambda x, w: F.linear(x, w).unsqueeze_(0), "reshaped in place"),
        (lambda x, w: torch.vmap(lambda row: F.linear(row, w))(x), "torch.func"),
    ],
)
def test_declined(function, reason):
    (given,) = reasons(assert_fuses(function, torch.randn(4, 8), weight(4, 8)), "linear")
    assert reason in given


def test_tensor_subclass_is_declined():
    x, w = TwoTensor(torch.randn(2, 8), torch.randn(2, 8)), weight(4, 8)
    backend = fxweld.Backend(inner="aot_eager")
    result = torch.compile(project, backend=backend)(x, w)
    torch.testing.assert_close(result.b, F.linear(x.b, w))
    assert reasons(backend.reports[0], "linear") == ["it uses the tensor subclass TwoTensor"]


def test_forward_ad_keeps_its_tangent():
    def tangent(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x + 1), w)).tangent

    report = assert_fuses(tangent, torch.randn(2, 8), weight(4, 8))
    assert reasons(report, "linear") == ["it runs under forward-mode AD"]


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_child_graphs_are_rewritten(inner):
    def function(x, w):
        return checkpoint(project, x, w, use_reentrant=False)

    assert_fuses(function, torch.randn(2, 8), weight(4, 8), inner=inner, linear=1)


def test_row_count_that_depends_on_data():
    def function(x, w):
        return F.linear(x[x[:, 0] > 0], w)

    for rows in (9, 200):
        torch.compiler.reset()
        assert_fuses(function, torch.randn(rows, 8), weight(4, 8), inner="inductor", linear=1)


def test_a_transpose_outlives_its_weights_data():
    def function(x, w):
        transposed = w.T
        w.data = w.data * 2
        return x @ transposed

    assert_fuses(function, torch.randn(3, 8), weight(12, 8), linear=1)


def test_a_wider_bias_that_eager_happens_to_accept_is_declined():
    x, w, b = torch.randn(3, 2, 8).half().transpose(0, 1), weight(5, 8, torch.half), torch.randn(5)
    backend = fxweld.Backend("eager")
    actual = torch.compile(lambda *args: F.linear(*args), backend=backend)(x, w, b)
    torch.testing.assert_close(actual, F.linear(x, w, b))
    assert reasons(backend.reports[0], "linear") == ["its operands' dtypes differ"]
