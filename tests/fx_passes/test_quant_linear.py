import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import fxweld
from fxweld.proof.matmul_cases import Mlp
from tests.support import assert_fuses, before_and_after, profiled, reasons

N, K = 24, 128


def codes(dtype=torch.int8, shape=(N, K)):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 500


def nibbles(q):
    return torch.stack([q & 15, q >> 4], -1).flatten(1)


def nibbles_of_words(q):
    return ((q.unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15).reshape(len(q), -1)


def grouped(values, s, z=0):
    return ((values.view(N, -1, 32) - z) * s.view(N, -1, 1)).view(N, K)


# Each weight, from x's dtype and its own tensors.
SPELLINGS = {
    "by channel": (lambda t, q, s: q.to(t) * s[:, None], lambda: (codes(), scales(N))),
    "scale first, by promotion": (lambda t, q, s: s * q, lambda: (codes(), scales(N, 1))),
    "by tensor": (lambda t, q, s: q.to(t) * s, lambda: (codes(), scales())),
    "by a number": (lambda t, q: q.to(t) * 0.004, lambda: (codes(),)),
    "fp8": (lambda t, q, s: q.to(t) * s, lambda: (codes(torch.float8_e4m3fn), scales(N, 1))),
    "unsigned": (lambda t, q, s: q.to(t) * s, lambda: (codes(torch.uint8), scales(N, 1))),
    "offset": (lambda t, q, s: (q.to(t) - 128) * s, lambda: (codes(torch.uint8), scales(N, 1))),
    "groups by a view": (lambda t, q, s: grouped(q.to(t), s), lambda: (codes(), scales(N, 4))),
    "groups by a flat view": (
        lambda t, q, s: (q.reshape(-1, 64).to(t) * s).reshape(N, K),
        lambda: (codes(), scales(2 * N, 1)),
    ),
    "groups repeated": (
        lambda t, q, s: q.to(t) * s.repeat_interleave(64, dim=1),
        lambda: (codes(), scales(N, 2)),
    ),
    "scales stored [G, N]": (
        lambda t, q, s: q.to(t) * s.repeat_interleave(32, 0).t(),
        lambda: (codes(), scales(4, N)),
    ),
    "zero points": (
        lambda t, q, s, z: grouped(q.to(t), s, z[..., None].to(t)),
        lambda: (codes(torch.uint8), scales(N, 4), codes(torch.uint8, (N, 4))),
    ),
    "zero points by channel": (
        lambda t, q, s, z: grouped(q.int(), s, z.view(N, 1, 1)),
        lambda: (codes(), scales(N, 4), codes(shape=(N, 1))),
    ),
    "nibbles": (
        lambda t, q, s: grouped(nibbles(q).to(torch.int8), s, 8),
        lambda: (codes(torch.uint8, (N, K // 2)), scales(N, 4)),
    ),
    "nibbles of words": (
        lambda t, q, s: grouped(nibbles_of_words(q), s, 8),
        lambda: (codes(torch.int32, (N, K // 8)), scales(N, 4)),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    weight, make = SPELLINGS[name]

    def project(x, b, *parts):
        return F.linear(x, weight(x.dtype, *parts), b)

    assert_fuses(project, torch.randn(3, K), torch.randn(N), *make(), quant_linear=1)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("name", ["fp8", "nibbles of words", "scales stored [G, N]"])
def test_through_inductor(name, rows):
    weight, make = SPELLINGS[name]
    args = torch.randn(rows, K), *make()
    assert_fuses(lambda x, *w: x @ weight(x.dtype, *w).T, *args, inner="inductor", quant_linear=1)


def scaled_after(x, q, s):
    return F.linear(x, q.to(x.dtype)) * s


def test_golden():
    assert_expected_inline(
        before_and_after(scaled_after, torch.randn(2, K), codes(), scales(N)),
        """\
t0 = to(q, torch.float32)
t1 = linear(x, t0)
t2 = mul(t1, s)
--
t0 = view(q, (24, -1))
t1 = reshape(s, [24, 1])
t2 = expand(t1, (24, 1))
t3 = contiguous(t2)
t4 = fxweld::quant_linear(x, t0, t3, None, None, 'int8', 0, None, None)""",
    )


def test_an_mlp_fuses_its_quantized_projections():
    def mlp(x, merged, s, down, t):
        gate, up = scaled_after(x, merged, s).chunk(2, -1)
        return scaled_after(F.silu(gate) * up, down, t)

    args = torch.randn(2, K), codes(), scales(N), codes(shape=(K, N // 2)), scales(K)
    report = assert_fuses(mlp, *args, gated_mlp=1)
    assert [site.note for site in report.sites] == ["int8, by channel"]


def overwritten(t, q, s):
    weight = q.to(t) * s
    s.mul_(2)
    return weight


DECLINED = {
    "groups are of 16": (
        lambda t, q, s: q.to(t) * s.repeat_interleave(16, 1),
        lambda: (codes(), scales(N, 8)),
    ),
    "groups are of 1,": (lambda t, q, s: q.to(t) * s, lambda: (codes(), scales(K))),
    "do not lie by channel": (
        lambda t, q, s: (q.to(t).view(N, 32, 4) * s[:, None]).view(N, K),
        lambda: (codes(), scales(N, 4)),
    ),
    "not stored row by row": (
        lambda t, q, s: (q.to(t) * s).t(),
        lambda: (codes(shape=(K, N)), scales(N)),
    ),
    "pass through `stack`": (
        lambda t, q, s: torch.stack([q >> 4, q & 15], -1).flatten(1) * s,
        lambda: (codes(torch.uint8, (N, K // 2)), scales(N, 1)),
    ),
    "row by row": (
        lambda t, q, s: torch.stack([q & 15, q >> 4], 1).flatten(1) * s,
        lambda: (codes(torch.uint8, (N, K // 2)), scales(N, 1)),
    ),
    "may wrap around": (lambda t, q, s: (q - 128) * s, lambda: (codes(torch.uint8), scales(N, 1))),
    "may change its codes": (
        lambda t, q, s: q.char() * s,
        lambda: (codes(torch.uint8), scales(N, 1)),
    ),
    "rounds its weight": (
        lambda t, q, s: (q * s).bfloat16().to(t),
        lambda: (codes(), scales(N, 1)),
    ),
    "is not a code": (lambda t, q, s: (q.to(t) - 0.5) * s, lambda: (codes(), scales(N, 1))),
    "zero points are torch.float32": (
        lambda t, q, s, z: (q.to(t) - z) * s,
        lambda: (codes(), scales(N, 1), scales(N, 1)),
    ),
    "may write": (overwritten, lambda: (codes(), scales(N, 1))),
    "codes are torch.float8_e5m2": (
        lambda t, q, s: q.to(t) * s,
        lambda: (codes(torch.float8_e5m2), scales(N, 1)),
    ),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(reason):
    weight, make = DECLINED[reason]

    def project(x, *parts):
        return F.linear(x, weight(x.dtype, *parts))

    report = assert_fuses(project, torch.randn(3, K), *make(), linear=1)
    (found,) = reasons(report, "quant_linear")
    assert reason in found


def test_a_pruned_weight_is_no_candidate():
    args = torch.randn(3, K), torch.randn(N, K), codes(torch.uint8) % 2
    report = assert_fuses(lambda x, w, mask: F.linear(x, w * mask), *args, linear=1)
    assert len(report.sites) == 1


def test_gradients_reach_x_and_trained_scales_are_declined():
    x, q, s = torch.randn(3, K, requires_grad=True), codes(), scales(N)
    for trained, fused in (([x], 1), ([x, s], 0)):
        backend = fxweld.Backend("aot_eager")
        trained[-1].requires_grad_()
        compiled = torch.compile(scaled_after, backend=backend)
        found = [
            torch.autograd.grad(f(x, q, s).square().sum(), trained)
            for f in (compiled, scaled_after)
        ]
        torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)
        assert backend.reports[0].count("quant_linear") == fused
    assert reasons(backend.reports[0], "quant_linear") == ["its scales need gradients"]


def torchao_config(name):
    from torchao import quantization as ao

    return {
        "int8": ao.Int8WeightOnlyConfig(),
        "int8 groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        "fp8": ao.Float8WeightOnlyConfig(),
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig(),
    }[name]


def by_torchao(name):
    quantize_ = pytest.importorskip("torchao.quantization").quantize_

    model = nn.Sequential(Mlp(64, 96), nn.Linear(64, 40)).requires_grad_(False)
    config = torchao_config(name)
    config.set_inductor_config = False
    quantize_(model, config)
    return model


@pytest.mark.parametrize("inner", ["eager", "inductor"])
@pytest.mark.parametrize("name", ["int8", "int8 groups", "fp8"])
def test_torchao(name, inner):
    model, x, backend = by_torchao(name), torch.randn(3, 64), fxweld.Backend(inner, strict=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(x)
    found, ran = profiled(compiled, x)
    torch.testing.assert_close(found, model(x))
    assert ran["fxweld::quant_gated_mlp_out"] == ran["fxweld::quant_linear_out"] == 1
    assert len(backend.reports[0].sites) == 2


def test_torchao_with_rounded_activations_is_declined():
    report = fxweld.explain(by_torchao("int8 activations"), torch.randn(3, 64))
    assert set(reasons(report, "quant_linear")) == {"torchao rounds its activations"}
