import functools

import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.ops.matmul import GATED_MLP, LINEAR
from fxweld.proof.accuracy import expect_close, expect_like_reference, in_fp64
from tests.support import DTYPES, profiled, weight


def our_mlp(x, wg, wu, wd, bg, bu, bd):
    return fxweld.gated_mlp(
        x, wg, wu, wd, activation="gelu", gate_bias=bg, up_bias=bu, down_bias=bd
    )


def plain_mlp(x, wg, wu, wd, bg, bu, bd):
    return F.linear(F.gelu(F.linear(x, wg, bg)) * F.linear(x, wu, bu), wd, bd)


def mlp_inputs(dtype=torch.float32, leading=(2, 3)):
    tensors = torch.randn(*leading, 16), weight(24, 16), weight(24, 16), weight(10, 24)
    return [t.to(dtype) for t in (*tensors, torch.randn(24), torch.randn(24), torch.randn(10))]


def linear_inputs(dtype=torch.float32, leading=(2, 3)):
    return [t.to(dtype) for t in (torch.randn(*leading, 16), weight(24, 16), torch.randn(24))]


each_op = pytest.mark.parametrize(
    ("kind", "ours", "plain", "inputs"),
    [
        ("linear", fxweld.linear, F.linear, linear_inputs),
        ("gated_mlp", our_mlp, plain_mlp, mlp_inputs),
    ],
    ids=["linear", "gated_mlp"],
)


def gradients(function, args, frozen=()):
    args = [a.detach().requires_grad_(i not in frozen) for i, a in enumerate(args)]
    out = function(*args)
    seed = torch.linspace(-1, 1, out.numel()).bfloat16().to(out.dtype).view(out.shape)
    return torch.autograd.grad(out, [a for a in args if a.requires_grad], seed)


def assert_gradients_match(ours, plain, args, frozen=(), computed_in=None):
    runs = gradients(ours, args, frozen), gradients(plain, args, frozen)
    for found in zip(*runs, gradients(plain, in_fp64(args), frozen), strict=True):
        expect_close(*found, computed_in)


@each_op
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (40,)])
def test_values_and_gradients(kind, ours, plain, inputs, dtype, leading):
    args = inputs(dtype, leading)
    actual, ran = profiled(ours, *args)
    assert ran[f"fxweld::{kind}"] == 1
    expect_like_reference(actual, plain, *args)
    assert_gradients_match(ours, plain, args)


@each_op
def test_frozen_weights(kind, ours, plain, inputs):
    assert_gradients_match(ours, plain, inputs(), frozen=(1, 2))
    assert_gradients_match(ours, plain, inputs(), frozen=(0, 1))


@each_op
@pytest.mark.parametrize("backend", ["inductor", fxweld.Backend()], ids=["inductor", "fxweld"])
def test_inside_a_compiled_graph(kind, ours, plain, inputs, backend):
    assert_gradients_match(torch.compile(ours, backend=backend, fullgraph=True), plain, inputs())


@each_op
def test_second_derivatives(kind, ours, plain, inputs):
    def penalty(function):
        def call(*args):
            (slope,) = torch.autograd.grad(
                function(*args).square().sum(), args[0], create_graph=True
            )
            return slope

        return call

    assert_gradients_match(penalty(ours), penalty(plain), inputs())


@each_op
def test_transforms(kind, ours, plain, inputs):
    x, *rest = inputs()
    for transform in (torch.func.jacfwd, torch.func.jacrev, torch.vmap):
        results = [transform(lambda x, f=f: f(x, *rest))(x) for f in (ours, plain)]
        torch.testing.assert_close(*results)


@each_op
def test_autocast(kind, ours, plain, inputs):
    args, cast = inputs(), torch.autocast("cpu", torch.bfloat16)
    expect_like_reference(cast(ours)(*args), cast(plain), *args)
    assert_gradients_match(cast(ours), cast(plain), args, computed_in=torch.bfloat16)


def test_keeping_the_pre_activations():
    x, *weights = mlp_inputs(leading=(40,))[:4]
    keeping = functools.partial(fxweld.gated_mlp, activation="gelu", recompute=False)
    assert_gradients_match(keeping, lambda *a: plain_mlp(*a, None, None, None), [x, *weights])


@pytest.mark.parametrize("rows", [3, 40])
def test_squared_relu_and_its_gradients(rows):
    def plain(x, gate, up, down):
        return F.linear(F.relu(F.linear(x, gate)).square() * F.linear(x, up), down)

    ours = functools.partial(fxweld.gated_mlp, activation="relu2")
    assert_gradients_match(ours, plain, mlp_inputs(leading=(rows,))[:4])


@each_op
def test_batched_gradients(kind, ours, plain, inputs):
    args, jacobian = tuple(inputs()), torch.autograd.functional.jacobian
    torch.testing.assert_close(*(jacobian(f, args, vectorize=True) for f in (ours, plain)))


SPOILERS = {
    "shape": lambda t: t[..., 1:],
    "rank": lambda t: t[None],
    "dtype": lambda t: t.half(),
    "device": lambda t: t.to("meta"),
    "type": lambda t: t.tolist(),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize(
    ("function", "inputs", "names"),
    [
        (fxweld.linear, linear_inputs, ["weight", "bias"]),
        (our_mlp, mlp_inputs, GATED_MLP.names[1:7]),
    ],
    ids=["linear", "gated_mlp"],
)
def test_bad_argument_is_named(function, inputs, names, spoiler):
    for position, name in enumerate(names, start=1):
        args = inputs()
        args[position] = SPOILERS[spoiler](args[position])
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            function(*args)


def test_bad_x_and_activation_are_named():
    x, wg, wu, wd, *_ = mlp_inputs()
    with pytest.raises(ValueError, match=r"^x must be float32"):
        fxweld.linear(x.double(), wg.double())
    with pytest.raises(ValueError, match=r"^x must have at least"):
        fxweld.linear(x.sum(), wg)
    with pytest.raises(ValueError, match=r"^weight must be dense"):
        fxweld.linear(x, wg.to_sparse())
    with pytest.raises(ValueError, match=r"^activation must be one of"):
        fxweld.gated_mlp(x, wg, wu, wd, activation="relu")


@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("weight", torch.ones(5, 7)),
        ("bias", torch.ones(4)),
        ("scratch", torch.ones(63)),
        ("scratch", torch.ones(64).half()),
        ("out", torch.ones(2, 4)),
        ("out", torch.ones(5, 2).t()),
    ],
)
def test_out_variant_checks_its_own_arguments(name, spoiled):
    shapes = {"x": (2, 8), "weight": (5, 8), "bias": (5,), "scratch": (64,), "out": (2, 5)}
    args = {key: torch.ones(shape) for key, shape in shapes.items()} | {name: spoiled}
    with pytest.raises(ValueError, match=f"fxweld: {name} "):
        LINEAR.out_op(*args.values(), 32)
