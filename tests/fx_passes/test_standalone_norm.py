import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.proof.accuracy import expect_like_reference
from tests.support import DTYPES, profiled

pytestmark = pytest.mark.usefixtures("without_gradients")


def normed(x, w, gain):
    return F.rms_norm(F.linear(x, w), (16,), gain, 0.01)


def gated_by_head(x, w, gain):
    heads = F.rms_norm(F.linear(x, w).view(-1, 8), (8,), gain[:8], 0.01)
    wide = x.view(-1, 8).to(torch.promote_types(x.dtype, torch.float32))
    return (heads * F.silu(wide)).to(x.dtype)


def of_transposed_heads(x, w, gain):
    heads = F.linear(x, w).view(3, 2, 8).transpose(0, 1)
    return heads * torch.rsqrt(heads.pow(2).mean(-1, keepdim=True) + 0.01) * gain[:8]


def read_twice(x, w, gain):
    y = F.layer_norm(x, (16,), gain, gain)
    return F.linear(y, w) * y


# Each has the torch calls that the op leaves behind.
FORMS = {
    "a residual": (lambda x, w, gain: x + normed(x, w, gain), set()),
    "a gate": (gated_by_head, set()),
    "both": (lambda x, w, gain: F.silu(x) * normed(x, w, gain) + x, set()),
    "transposed heads": (of_transposed_heads, set()),
    "two readers": (read_twice, {"mul"}),
    "a residual that broadcasts": (lambda x, w, gain: gain + normed(x, w, gain), {"add"}),
    "another activation": (lambda x, w, gain: F.relu(x) * normed(x, w, gain), {"mul"}),
    "a difference": (lambda x, w, gain: x - normed(x, w, gain), {"sub"}),
}


def run(function, dtype=torch.float32, **settings):
    args = [torch.randn(shape).to(dtype) for shape in ((3, 16), (16, 16), (16,))]
    compiled = torch.compile(function, backend=(backend := fxweld.Backend(**settings)))
    compiled(*args)
    actual, ran = profiled(compiled, *args)
    expect_like_reference(actual, function, *args)
    assert backend.reports[0].count("standalone_norm") == ran["fxweld::norm_out"]
    return ran


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMS)
def test_forms(name, dtype):
    function, left = FORMS[name]
    ran = run(function, dtype, inner="eager", disable=["epilogue"])
    assert ran["fxweld::norm_out"] == 1
    assert {op for op in ("add", "sub", "mul") if ran[f"aten::{op}"]} == left


def test_under_inductor():
    assert run(FORMS["both"][0])["fxweld::norm_out"] == 1


def test_one_that_is_beside_no_op_stays():
    ran = run(lambda x, w, gain: F.rms_norm(x, (16,), gain, 0.01), inner="eager")
    assert not ran["fxweld::norm_out"]


def test_disabling_norms_disables_it():
    assert not run(normed, inner="eager", disable=["norm"])["fxweld::norm_out"]
