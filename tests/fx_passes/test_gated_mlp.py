import math

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from tests.support import DTYPES, assert_fuses, reasons, weight


def inputs(dtype=torch.float32, shape=(2, 64)):
    x = (2 * torch.randn(shape)).to(dtype)
    return x, weight(48, 64, dtype), weight(48, 64, dtype), weight(64, 48, dtype)


def mlp_with(gating):
    return lambda x, wg, wu, wd: F.linear(gating(F.linear(x, wg), F.linear(x, wu)), wd)


def tanh_gelu(g, cubic):
    return 0.5 * g * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (g + cubic * torch.pow(g, 3.0))))


MUST_MATCH = {
    "silu": lambda g, u: F.silu(g) * u,
    "operands swapped": lambda g, u: u * F.silu(g),
    "up written first": lambda u, g: F.silu(g) * u,
    "keywords": lambda g, u: torch.mul(input=F.silu(input=g), other=u),
    "aten ops": lambda g, u: torch.ops.aten.mul.Tensor(torch.ops.aten.silu(g), u),
    "times sigmoid": lambda g, u: g * torch.sigmoid(g) * u,
    "sigmoid times": lambda g, u: u * (g.sigmoid() * g),
    "other bracketing": lambda g, u: (g * u) * F.sigmoid(g),
    "quotient": lambda g, u: g / (1 + torch.exp(-g)) * u,
    "quotient swapped": lambda g, u: u.mul(g.div(g.neg().exp() + 1)),
    "reciprocal": lambda g, u: g * (1 / (1 + torch.exp(-g))) * u,
    "in place": lambda g, u: F.silu(g, inplace=True).mul_(u),
    "in fp32": lambda g, u: F.silu(g.double()).type_as(u) * u,
    "inactive dropout": lambda g, u: F.dropout(F.silu(g) * u, 0.5, training=False),
    "dropout of nothing": lambda g, u: F.dropout(F.silu(g), 0.0) * u,
    "erf gelu": lambda g, u: F.gelu(g) * u,
    "erf gelu by hand": lambda g, u: g * 0.5 * (1.0 + torch.erf(g / math.sqrt(2.0))) * u,
    "tanh gelu": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "tanh gelu by hand": lambda g, u: tanh_gelu(g, 0.044715) * u,
    "squared relu": lambda g, u: F.relu(g) ** 2 * u,
    "squared relu of the negation": lambda g, u: u * (-2 * g).relu_().square(),
    "squared clamp": lambda g, u: g.clamp(min=0) ** 2 * u,
    "squared relu6": lambda g, u: u * (-g).clamp(-6, 0).neg().square(),
    "times relu": lambda g, u: g * u * torch.relu(g),
    "multipliers": lambda g, u: (u * -0.3) * F.silu(g * 1.7) / 4,
    "clamps": lambda g, u: F.silu(g.clamp(max=0.7)) * u.clamp(min=-0.5, max=1.0),
    "clamp, then negated": lambda g, u: F.silu(1 - g.clamp_min(0.2)) * -u.clamp_max(0.1),
    "scaled sigmoid, shifted up": lambda g, u: (u + 1) * (g * torch.sigmoid(g * 1.702)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", MUST_MATCH)
def test_gating_spellings(spelling, dynamic):
    assert_fuses(mlp_with(MUST_MATCH[spelling]), *inputs(), dynamic=dynamic, gated_mlp=1)


@pytest.mark.parametrize(
    "name",
    ["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "relu2"],
)
def test_transformers_activations(name):
    activation = ACT2FN[name]
    assert_fuses(mlp_with(lambda g, u: activation(g) * u), *inputs(), gated_mlp=1)


def _overwrites_shared(g, u):
    alias = g.contiguous()
    return torch.sigmoid(alias.mul_(2)) * g * u


MUST_NOT_MATCH = {
    "relu": (lambda g, u: F.relu(g) * u, "uses `relu`"),
    "cubed relu": (lambda g, u: F.relu(g) ** 3 * u, "not SiLU, GELU"),
    "squared clamp below zero": (lambda g, u: g.clamp(min=-1) ** 2 * u, "not SiLU, GELU"),
    "huge constant": (lambda g, u: F.relu(g * 1e-20) * (g / 1e-20) * u, "fp32's range"),
    "squared gate": (lambda g, u: g * g * u, "not SiLU, GELU"),
    "plain sigmoid": (lambda g, u: torch.sigmoid(g) * u, "not SiLU, GELU"),
    "no activation": (lambda g, u: g * u, "not SiLU, GELU"),
    "both activated": (lambda g, u: F.silu(g) * F.silu(u), "not SiLU, GELU"),
    "wrong sign": (lambda g, u: g / (1 - torch.exp(-g.clamp_min(1))) * u, "gating"),
    "wrong cubic": (lambda g, u: tanh_gelu(g, 0.0447) * u, "not SiLU, GELU"),
    "offset after": (lambda g, u: F.silu(g) * u + 1, "not SiLU, GELU"),
    "clamp after": (lambda g, u: F.silu(g).clamp(max=1) * u, "uses `clamp`"),
    "floor division": (lambda g, u: F.silu(g) * u.div(2, rounding_mode="floor"), "uses `div`"),
    "softmax": (lambda g, u: g.softmax(-1) * u, "uses `softmax`"),
    "norm inside": (lambda g, u: F.rms_norm(F.silu(g) * u, (48,)), "uses `rms_norm`"),
    "rolled": (lambda g, u: F.silu(g) * u.roll(1, 0), "uses `roll`"),
    "mask": (lambda g, u: F.silu(g) * u * torch.arange(48), "another tensor"),
    "rounded": (lambda g, u: F.silu(g).bfloat16().to(u.dtype) * u, "torch.bfloat16"),
    "overwritten alias": (_overwrites_shared, "overwrites a value that is used again"),
}


@pytest.mark.parametrize("case", MUST_NOT_MATCH)
def test_look_alikes_are_declined_and_their_projections_fuse_alone(case):
    gating, reason = MUST_NOT_MATCH[case]
    report = assert_fuses(mlp_with(gating), *inputs(), linear=3)
    (given,) = reasons(report, "gated_mlp")
    assert reason in given


def test_active_dropout_is_declined():
    mlp = mlp_with(lambda g, u: F.dropout(F.silu(g) * u, 1.0))
    assert reasons(assert_fuses(mlp, *inputs(), linear=3), "gated_mlp") == [
        "it has an active dropout"
    ]


def _add_in_place(x, w):
    x += 1


WRITES = {
    "operator": _add_in_place,
    "through a view": lambda x, w: x.view(-1)[3:].add_(1),
    "item assignment": lambda x, w: x.__setitem__(0, 5.0),
    "positional inplace": lambda x, w: F.relu(x, True),
    "out": lambda x, w: torch.neg(x, out=x),
    "foreach": lambda x, w: torch._foreach_mul_([x], 2),
    "aten": lambda x, w: torch.ops.aten.relu_.default(x),
    "the gate's weight": lambda x, w: w.mul_(2),
    "renormed rows": lambda x, w: F.embedding(torch.arange(3), w, max_norm=0.1),
    "running statistics": lambda x, w: F.batch_norm(w[:4].clone(), x[0], x[1].abs(), training=True),
}


@pytest.mark.parametrize("write", WRITES)
def test_no_fusion_across_a_write(write):
    def mlp(x, wg, wu, wd):
        gate = F.linear(x, wg)
        WRITES[write](x, wg)
        return F.linear(F.silu(gate) * F.linear(x, wu), wd)

    (reason,) = reasons(assert_fuses(mlp, *inputs(), linear=3), "gated_mlp")
    assert "may write" in reason


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
def test_writes_around_the_match_keep_their_order(inner):
    def mlp(x, wg, wu, wd):
        x += 1
        y = F.linear(F.silu(F.linear(x, wg)) * F.linear(x, wu), wd)
        x.mul_(3)
        wd.zero_()
        return y.add_(x)

    assert_fuses(mlp, *inputs(), inner=inner, gated_mlp=1)


@pytest.mark.parametrize("kept", range(4))
def test_intermediate_with_another_user_is_declined(kept):
    def mlp(x, wg, wu, wd):
        gate, up = F.linear(x, wg), F.linear(x, wu)
        activated = F.silu(gate)
        hidden = activated * up
        return F.linear(hidden, wd), (gate, up, activated, hidden)[kept]

    (reason,) = reasons(assert_fuses(mlp, *inputs(), linear=3), "gated_mlp")
    assert "also used by" in reason


def test_different_inputs_are_declined():
    def mlp(x, wg, wu, wd):
        return F.linear(F.silu(F.linear(x, wg)) * F.linear(x.flip(0), wu), wd)

    (reason,) = reasons(assert_fuses(mlp, *inputs(), linear=3), "gated_mlp")
    assert "different inputs" in reason


def test_broadcast_gate_does_not_fuse():
    x, _, wu, wd = inputs()
    assert_fuses(mlp_with(lambda g, u: F.silu(g) * u), x, weight(1, 64), wu, wd, linear=3)


HALVES = {
    "chunk": lambda y: y.chunk(2, dim=-1),
    "second chunk first": lambda y: y.chunk(2, -1)[::-1],
    "split": lambda y: torch.split(y, 48, dim=2),
    "split by sizes": lambda y: y.split([48, 48], -1),
    "slices": lambda y: (y[..., :48], y[:, :, 48:]),
    "narrow": lambda y: (y.narrow(-1, 48, 48), y.narrow(-1, 0, 48)),
    "interleaved": lambda y: (y[..., ::2], y[..., 1::2]),
    "interleaved, odd first": lambda y: (y[..., 1::2], y[..., ::2]),
    "unbind": lambda y: y.unflatten(-1, (2, 48)).unbind(-2),
}


def merged_mlp(halves):
    def mlp(x, w, b, wd, bd):
        gate, up = halves(F.linear(x, w, b))
        return F.linear(up * F.silu(gate), wd, bd)

    return mlp


def merged_inputs():
    return torch.randn(2, 3, 64), weight(96, 64), torch.randn(96), weight(64, 48), torch.randn(64)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", HALVES)
def test_merged_projection(spelling, dynamic):
    assert_fuses(merged_mlp(HALVES[spelling]), *merged_inputs(), dynamic=dynamic, gated_mlp=1)


@pytest.mark.parametrize(
    "halves",
    [
        lambda y: (y[..., :48], y[..., :48]),
        lambda y: (y[..., :48], y[..., 47:95]),
        lambda y: (y[..., :48], y[..., 1::2]),
        lambda y: y.view(2, 2, 3, 48).unbind(0),
        lambda y: y.view(2, 2, 3, 48).unbind(1),
    ],
    ids=["same half", "overlap", "mixed", "split by rows", "split within rows"],
)
def test_other_slices_are_not_halves(halves):
    report = assert_fuses(merged_mlp(halves), *merged_inputs(), linear=2)
    assert "not the two halves" in reasons(report, "gated_mlp")[0]


def test_matmuls_with_their_biases_written_apart():
    def mlp(x, wg, wu, wd, bg, bu, bd):
        return (F.silu(x @ wg.t() + bg) * (bu + torch.matmul(x, wu.T))) @ wd.T + bd

    assert_fuses(mlp, *inputs(), torch.randn(48), torch.randn(48), torch.randn(64), gated_mlp=1)


def test_conv1d_layers():
    def conv1d(x, w, b):
        return torch.addmm(b, x.view(-1, x.size(-1)), w).view(*x.shape[:-1], w.shape[1])

    def mlp(x, wg, wu, wd, bg, bu, bd):
        return conv1d(F.gelu(conv1d(x, wg, bg)) * conv1d(x, wu, bu), wd, bd)

    x, *weights = inputs(shape=(2, 3, 64))
    biases = torch.randn(48), torch.randn(48), torch.randn(64)
    assert_fuses(mlp, x, *(w.t().contiguous() for w in weights), *biases, gated_mlp=1)


def test_stacked_mlps_fuse_each():
    layer = mlp_with(lambda g, u: F.silu(g) * u)
    assert_fuses(lambda x, *w: layer(layer(layer(x, *w), *w), *w), *inputs(), gated_mlp=3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(64,), (0, 64), (33, 64), (3, 50, 64)])
def test_any_row_count_through_inductor(shape, dtype):
    mlp = mlp_with(lambda g, u: F.silu(g.clamp(max=3)) * u)
    assert_fuses(mlp, *inputs(dtype, shape), inner="inductor", gated_mlp=1)


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_autocast_casts_as_eager_does(inner):
    def mlp(x, wg, wu, wd, b):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(F.silu(F.linear(x, wg, b)) * F.linear(x, wu), wd)

    assert_fuses(mlp, *inputs(), torch.randn(48), inner=inner, gated_mlp=1)
