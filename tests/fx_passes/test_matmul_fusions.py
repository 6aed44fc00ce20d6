"""QKV fusion, prologues and epilogues: what is fused into a matmul, and what must stay apart."""

import pytest
import torch
import torch.nn.functional as F

import fxweld
from tests.support import DTYPES, assert_joins, profiled, reasons, weight

pytestmark = pytest.mark.usefixtures("without_gradients")


def operands(dtype=torch.float32, leading=(2, 3)):
    """Returns x, a residual, a norm's weight and bias, and a square weight."""
    rest = torch.randn(*leading, 24), 1 + torch.randn(24) / 4, torch.randn(24), weight(24, 24)
    return [each.to(dtype) for each in (3 * torch.randn(*leading, 24) + 1, *rest)]


def llama(x, g, b):
    v = x.to(torch.promote_types(x.dtype, torch.float32))
    return g * (v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma(x, g, b):
    v = x.float()
    return (v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + g.float())).type_as(x)


def cohere(x, g, b):
    mean = x.mean(-1, keepdim=True)
    return g * ((x - mean) * torch.rsqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5)) + b


NORMS = {
    "llama": llama,
    "gemma": gemma,
    "cohere": cohere,
    "division": lambda x, g, b: x / (0.5 + (x * x).mean(dim=[2], keepdim=True)).sqrt() * g,
    "power": lambda x, g, b: (x.square().mean(-1, True) + 1e-3) ** -0.5 * x,
    "rms_norm": lambda x, g, b: F.rms_norm(x, (24,), g, 1e-5),
    "layer_norm": lambda x, g, b: F.layer_norm(x, (24,), g, b),
    "bare layer_norm": lambda x, g, b: F.layer_norm(x, [24], eps=0.3),
    "last token": lambda x, g, b: llama(x, g, b)[:, -1:, :],
    "flattened": lambda x, g, b: llama(x, g, b).view(-1, 24),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_norm(name, dtype):
    def function(x, r, g, b, w):
        return F.linear(NORMS[name](x, g, b), w)

    assert_joins(function, *operands(dtype), norm=1)


def _mean_square(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True)


NOT_NORMS = {
    "another axis": lambda x, r, g: x * torch.rsqrt(_mean_square(x, 1) + 1e-6),
    "another tensor's size": lambda x, r, g: x * torch.rsqrt(_mean_square(r) + 1e-6),
    "a sum": lambda x, r, g: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "eps outside the root": lambda x, r, g: x / (_mean_square(x).sqrt() + 0.5),
    "a root that multiplies": lambda x, r, g: x * (_mean_square(x) + 1e-6).sqrt(),
    "a fourth power": lambda x, r, g: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
    "half centered": lambda x, r, g: (x - x.mean(-1, True)) * torch.rsqrt(_mean_square(x) + 1e-6),
    "a tensor eps": lambda x, r, g: x * torch.rsqrt(_mean_square(x) + g[0].abs()),
    "a weight for each row": lambda x, r, g: llama(x, r, None),
    "two axes": lambda x, r, g: F.layer_norm(x, (3, 24)),
    "a narrowing cast": lambda x, r, g: x * torch.rsqrt(_mean_square(x).half().float() + 1e-6),
    "rows that are cut anew": lambda x, r, g: llama(x, g, None).view(-1)[12:-12].view(5, 24),
    "a scaled addition": lambda x, r, g: torch.add(llama(x, g, None), g, alpha=2),
}


@pytest.mark.parametrize("name", NOT_NORMS)
def test_what_is_no_norm(name):
    assert_joins(lambda x, r, g, b, w: F.linear(NOT_NORMS[name](x, r, g), w), *operands())


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_a_symbolic_eps_is_guarded(inner):
    def function(x, w, eps):
        return F.linear(x * torch.rsqrt(_mean_square(x) + eps), w), F.rms_norm(x, (24,), eps=eps)

    (x, *_, w), backend = operands(), fxweld.Backend(inner)
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for eps in (0.1, 7.0):
        torch.testing.assert_close(compiled(x, w, eps), function(x, w, eps))
    assert [report.count("norm") for report in backend.reports] == [1, 1]


def test_a_norm_that_is_read_twice_stays():
    def function(x, r, g, b, w):
        normed = llama(x, g, b)
        return F.linear(normed, w), normed

    assert_joins(function, *operands())


def test_a_write_after_the_norm_is_a_reason():
    def function(x, r, g, b, w):
        normed = llama(x, g, b)
        x.mul_(r)
        return F.linear(normed, w)

    (reason,) = reasons(assert_joins(function, *operands()), "norm")
    assert "`mul_` may write" in reason


EPILOGUES = {
    "residual": lambda y, r: r + y,
    "scaled residual": lambda y, r: y * 0.22 + r,
    "soft cap": lambda y, r: torch.tanh(y / 3.0) * 3.0,
    "all three": lambda y, r: r + 2 * (-4 * y).tanh(),
    "in place": lambda y, r: y.mul_(0.5).add_(r),
    "through views": lambda y, r: r.view(6, 24) + F.dropout(y.view(-1, 24), 0.1, False),
    "a strided residual": lambda y, r: y + r.mT.contiguous().mT,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogue(name, dtype):
    def function(x, r, g, b, w):
        return EPILOGUES[name](F.linear(x, w, b), r)

    assert_joins(function, *operands(dtype), epilogue=1)


NOT_EPILOGUES = {
    "a broadcast": lambda y, r: y + r[:, :1],
    "alpha": lambda y, r: torch.add(r, y, alpha=2),
    "a wider residual": lambda y, r: y + r.double(),
    "a write to the residual": lambda y, r: r.add_(y),
    "a reciprocal": lambda y, r: 2 / y.exp(),
    "itself": lambda y, r: y + y,
    "two readers": lambda y, r: (y + r, y),
    "a floor": lambda y, r: torch.div(y.round(), 2, rounding_mode="floor"),
    "another order in memory": lambda y, r: r.mT.contiguous().mT + y,
    "a factor of zero": lambda y, r: y * 0,
}


@pytest.mark.parametrize("name", NOT_EPILOGUES)
def test_what_is_no_epilogue(name):
    assert_joins(lambda x, r, g, b, w: NOT_EPILOGUES[name](F.linear(x, w), r), *operands())


def test_a_soft_cap_keeps_a_nan():
    x, _, _, _, w = operands()
    x[0, 1, 2] = torch.nan
    assert_joins(lambda x, w: F.linear(x, w).tanh(), x, w, epilogue=1)


@pytest.mark.parametrize(("count", "launches"), [(2, 1), (3, 1), (5, 2)])
def test_qkv_fusion(count, launches):
    def function(x, b, *weights):
        first, transposed, *others = weights
        return F.linear(x, first, b), x @ transposed, *(x @ w.T for w in others)

    x, _, _, b, w = operands()
    others = [weight(n, 24) for n in (7, 40, 1)[: count - 2]]
    assert_joins(
        function, x, b, w, weight(24, 9), *others, siblings=launches, sequence=launches - 1
    )


def test_a_write_prevents_qkv_fusion():
    def function(x, r, g, b, w):
        first = F.linear(x, w)
        x += r
        return first, F.linear(x, w)

    assert_joins(function, *operands())


def test_a_projection_whose_weight_is_made_later_stays():
    def function(x, r, g, b, w):
        first = F.linear(x, w)
        return first, F.linear(x, first[0])

    assert_joins(function, *operands())


def block(x, r, g, b, w):
    normed = llama(x, g, b)
    x = x + F.linear(F.linear(normed, w) - F.linear(normed, w.t()), w)
    normed = F.layer_norm(x, (24,), g, b)
    return x + F.linear(F.silu(F.linear(normed, w)) * F.linear(normed, w.t()), w, b)


@pytest.mark.parametrize("inner", ["eager", "aot_eager", "inductor"])
def test_one_graph_serves_both_sides_of_the_small_m_threshold(inner):
    backend = fxweld.Backend(inner, strict=True)
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    for leading in ((2, 3), (4, 25), (3, 2)):
        args = operands(leading=leading)
        args[0] = args[0].transpose(0, 1).contiguous().transpose(0, 1)
        for axis in (0, 1):
            torch._dynamo.mark_dynamic(args[0], axis)
        compiled(*args)
        actual, ran = profiled(compiled, *args)
        torch.testing.assert_close(actual, block(*args), atol=1e-4, rtol=1e-5)
        assert ran["fxweld::linear_fused_out"] >= 1
    (report,) = backend.reports
    assert (report.count("siblings"), report.count("norm")) == (1, 2)


def test_quantized_layers_fuse_too():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.RMSNorm(64)
            self.q, self.k, self.o = (torch.nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            normed = self.norm(x)
            return x + self.o(self.q(normed) - self.k(normed))

    model, x, backend = Layer(), torch.randn(3, 64), fxweld.Backend("eager", strict=True)
    fxweld.quantize(model, "int4", activations=None)
    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close(compiled(x), model(x))
    assert profiled(compiled, x)[1]["fxweld::quant_linear_fused_out"] == 2
    kinds = "quant_linear", "siblings", "norm", "epilogue"
    assert list(map(backend.reports[0].count, kinds)) == [3, 1, 1, 1]


def test_what_needs_gradients_stays():
    args, backend = operands(), fxweld.Backend("eager", strict=True)
    with torch.enable_grad():
        g = args[2].requires_grad_()
        results = torch.compile(block, backend=backend)(*args), block(*args)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), g) for each in results))
    assert {site.kind for site in backend.reports[0].sites} == {"linear", "gated_mlp"}


@pytest.mark.parametrize("is_vectorized", [False, True])
def test_a_large_projection_fuses_where_aten_is_scalar(is_vectorized, monkeypatch):
    monkeypatch.setattr("fxweld.kernels.cpu.aten_is_faster", lambda dtype: is_vectorized)
    x, _, _, _, w = operands(torch.bfloat16, (70,))
    report = assert_joins(lambda x, w: F.linear(x, w), x, w)
    assert (report.count("large_linear"), report.count("linear")) == (not is_vectorized, 0)
    compiled = torch.compile(lambda x, w: F.linear(x, w), backend=fxweld.Backend("eager"))
    compiled(x, w)
    assert profiled(compiled, x, w)[1]["aten::linear"] == is_vectorized
