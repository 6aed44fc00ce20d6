"""No reordering makes a value overflow or vanish where eager's does not."""

import pytest
import torch
import torch.nn.functional as F

import fxweld
from tests.fx_passes.test_attention import qkv
from tests.support import assert_fuses, assert_trains, launches, profiled, weight


def tempered(q, k, v, t):
    return (q @ k.mT / t).softmax(-1) @ v


@pytest.mark.parametrize(("q_size", "k_size", "t"), [(400, 1e-3, 0.01), (1e-4, 5e3, 1e3)])
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_run_time_scale_is_not_folded_into_the_query(q_size, k_size, t, kind):
    (q, k, v), backend = qkv(dtype=torch.float16), fxweld.Backend("aot_eager", strict=True)
    q, k = q_size * (1 + q / 10), k_size * (k / 8 if t < 1 else k)
    compiled = torch.compile(tempered, backend=backend)
    for each in (t, 1.0, t):
        actual, ran = profiled(compiled, q, k, v, kind(each))
        exact = tempered(q.double(), k.double(), v.double(), each)
        torch.testing.assert_close(actual.double(), exact, atol=3e-3, rtol=0)
        assert ran["fxweld::attention_out"]


@pytest.mark.parametrize(("a_size", "b_size", "scaling"), [(500, 1e-5, 256), (1e-3, 1e4, 1e-4)])
def test_the_scaling_of_an_fp16_lora(a_size, b_size, scaling):
    def mlp(x, gate, up, down, a, b, down_a, down_b):
        gates = F.linear(x, gate) + F.linear(F.linear(x, a), b) * scaling
        hidden = F.silu(gates) * F.linear(x, up)
        return F.linear(hidden, down) + F.linear(F.linear(hidden, down_a), down_b)

    layers = weight(24, 16) * min(scaling, 1), weight(24, 16), weight(16, 24) / min(scaling, 1)
    adapters = weight(4, 16) * a_size, weight(24, 4) * b_size, weight(4, 24), weight(16, 4)
    args = [t.half() for t in (torch.randn(5, 16), *layers, *adapters)]
    args[2].requires_grad_()
    assert_trains(mlp, *args, computed_in=torch.float16, gated_mlp=1)


@pytest.mark.parametrize("rows", [3, 40])
def test_a_scale_after_the_matmul_does_not_enlarge_fp16_weights(rows):
    codes = torch.randint(-128, 128, (24, 16), dtype=torch.int8)
    args = (torch.randn(rows, 16) / 1e3).half(), codes, torch.full((24,), 2e3).half()
    assert_fuses(lambda x, q, s: F.linear(x, q.to(x.dtype)) * s, *args, quant_linear=1)


def test_a_norm_in_fp64_keeps_its_range():
    def function(x, w):
        wide = x.double()
        return F.linear((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1)).float(), w)

    args = 1e25 * torch.randn(2, 16), weight(8, 16)
    actual, ran = profiled(torch.compile(function, backend=fxweld.Backend("eager")), *args)
    torch.testing.assert_close(actual, function(*args))
    assert launches(ran, "linear") == 1
