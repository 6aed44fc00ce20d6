"""Gated MLPs in graphs that need gradients, and with LoRA."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxweld
from fxweld.proof.accuracy import expect_close, in_fp64
from fxweld.proof.matmul_cases import Mlp
from fxweld.proof.training_cases import chunking
from tests.fx_passes.test_gated_mlp import HALVES, MUST_MATCH, merged_inputs, merged_mlp, mlp_with
from tests.support import DTYPES, assert_trains, profiled, reasons, weight

silu_mlp = mlp_with(MUST_MATCH["silu"])


def inputs(dtype=torch.float32, leading=(2, 45)):
    tensors = torch.randn(*leading, 16), weight(56, 16), weight(56, 16), weight(16, 56)
    return [t.to(dtype).requires_grad_() for t in tensors]


@pytest.fixture(autouse=True)
def _short_chunks():
    # The chunks' length is no part of a cached graph's key.
    with chunking(), torch._inductor.config.patch(fx_graph_cache=False):
        yield


@pytest.mark.parametrize("spelling", MUST_MATCH)
def test_gating_spellings(spelling):
    assert_trains(mlp_with(MUST_MATCH[spelling]), *inputs(), gated_mlp=1)


@pytest.mark.parametrize("spelling", ["chunk", "interleaved, odd first"])
def test_merged_projection(spelling):
    args = [t.requires_grad_() for t in merged_inputs()]
    assert_trains(merged_mlp(HALVES[spelling]), *args, gated_mlp=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("leading", [(), (0,), (2, 45)])
@pytest.mark.sampled
def test_dtypes_and_shapes(dtype, recompute, leading):
    assert_trains(silu_mlp, *inputs(dtype, leading), recompute=recompute, gated_mlp=1)


@pytest.mark.parametrize("recompute", [True, False])
def test_one_graph_serves_any_number_of_chunks(recompute):
    backend = fxweld.Backend(recompute=recompute)
    compiled = torch.compile(silu_mlp, backend=backend, dynamic=True)
    for tokens in (50, 7, 200):
        args = inputs(leading=(tokens,))
        runs = (torch.autograd.grad(f(*args).square().mean(), args) for f in (compiled, silu_mlp))
        torch.testing.assert_close(*runs)
    assert [report.count("gated_mlp") for report in backend.reports] == [1]


@pytest.mark.parametrize("inner", ["eager", "inductor"])
@pytest.mark.parametrize(("recompute", "count"), [(True, 0), (False, 2)])
def test_what_is_saved(inner, recompute, count):
    args, sizes = inputs(), []
    compiled = torch.compile(silu_mlp, backend=fxweld.Backend(inner, recompute=recompute))
    compiled(*args)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        compiled(*args)
    assert sizes.count(90 * 56) == count
    assert 90 * 16 in sizes


@pytest.mark.parametrize(("trained", "matmuls"), [({0}, 5), ({3}, 4), ({0, 1, 2, 3}, 8)])
def test_frozen_gradients_are_not_computed(trained, matmuls):
    args = [t.requires_grad_(i in trained) for i, t in enumerate(inputs(leading=(40,)))]
    assert_trains(silu_mlp, *args, gated_mlp=1)
    _, ran = profiled(fxweld.gated_mlp(*args).sum().backward)
    assert ran["aten::mm"] + ran["aten::addmm"] <= matmuls


@pytest.mark.parametrize("inner", ["eager", "inductor"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.sampled
def test_autocast_with_backward_outside_it(inner, bias):
    def mlp(x, wg, wu, wd, *b):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(F.silu(F.linear(x, wg, *b)) * F.linear(x, wu), wd)

    biases = [torch.randn(56, requires_grad=True)] * bias
    assert_trains(mlp, *inputs(), *biases, inner=inner, computed_in=torch.bfloat16, gated_mlp=1)


@pytest.mark.parametrize("inner", ["aot_eager", "inductor"])
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.sampled
def test_activation_checkpointing(inner, recompute):
    def layers(x, *weights):
        for _ in range(2):
            x = checkpoint(lambda x: x + silu_mlp(x.tanh(), *weights), x, use_reentrant=False)
        return x

    assert_trains(layers, *inputs(), inner=inner, recompute=recompute, gated_mlp=2)


@pytest.mark.parametrize("inner", ["eager", "inductor"])
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.sampled
def test_accumulation_and_a_second_backward(inner, recompute):
    args, seed = inputs(), torch.randn(2, 45, 16)
    before = [t.detach().clone() for t in (*args, seed)]
    backend = fxweld.Backend(inner, recompute=recompute)
    result = torch.compile(silu_mlp, backend=backend)(*args)
    for _ in range(3):
        result.backward(seed, retain_graph=True)
    expected = torch.autograd.grad(silu_mlp(*args), args, 3 * seed)
    torch.testing.assert_close([t.grad for t in args], expected, atol=1e-4, rtol=1e-5)
    assert all(map(torch.equal, (*args, seed), before))
    assert backend.reports[0].count("gated_mlp") == 1


def test_an_input_that_eager_does_not_save_may_be_overwritten():
    def residual(x, *weights):
        x = x * 2
        x += silu_mlp(x, *weights)
        return x

    x, *weights = inputs()
    assert_trains(residual, x, *(w.detach() for w in weights), gated_mlp=1)


def test_a_transpose_that_was_taken_without_gradients():
    def function(x, w):
        with torch.no_grad():
            frozen = w.T
        return x @ frozen + w.sum()

    assert_trains(
        function, *(t.requires_grad_() for t in (torch.randn(3, 8), weight(5, 8))), linear=1
    )


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_double_backward_is_right_or_refused(inner):
    def penalty(function):
        (slope,) = torch.autograd.grad(function(*args).square().sum(), args[0], create_graph=True)
        return torch.autograd.grad(slope.square().mean(), args)

    args, compiled = inputs(), torch.compile(silu_mlp, backend=fxweld.Backend(inner))
    if inner == "eager":
        torch.testing.assert_close(penalty(compiled), penalty(silu_mlp))
    else:
        with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
            penalty(compiled)


def with_lora(dtype, **settings):
    settings = {"target_modules": ["gate", "up", "down"], "init_lora_weights": False} | settings
    config = peft.LoraConfig(r=4, lora_alpha=6, **settings)
    return peft.get_peft_model(Mlp(16, 56, dtype=dtype), config)


def assert_lora_fuses(model, dtype, tokens, backend):
    """With the same random numbers, its result and gradients are eager's."""
    x, compiled = inputs(dtype, (tokens,))[0], torch.compile(model, backend=backend, fullgraph=True)
    trained = [x, *(p for p in model.parameters() if p.requires_grad)]

    def run(forward):
        torch.manual_seed(1)
        result = forward(x)
        if not result.requires_grad:
            return [result]
        return result, *torch.autograd.grad(result, trained, x.detach())

    run(compiled)
    actual, ran = profiled(run, compiled)
    for found, expected in zip(actual, run(model), strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()
    assert backend.reports[-1].count("gated_mlp") == ran["fxweld::gated_mlp_forward_out"] == 1


@pytest.mark.parametrize("targets", [["gate"], ["up"], ["down"], ["gate", "up", "down"]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.sampled
def test_lora_in_training(targets, dtype, dropout):
    model = with_lora(dtype, target_modules=targets, lora_dropout=dropout)
    assert_lora_fuses(model, dtype, 90, fxweld.Backend("eager", strict=True))


def test_lora_through_inductor():
    assert_lora_fuses(with_lora(torch.bfloat16), torch.bfloat16, 90, fxweld.Backend(strict=True))


@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 90])
def test_lora_in_inference_swaps_weights_without_a_recompile(tokens):
    model, other = (with_lora(torch.bfloat16, lora_dropout=0.1).eval() for _ in range(2))
    backend = fxweld.Backend(strict=True)
    assert_lora_fuses(model, torch.bfloat16, tokens, backend)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(other))
    assert_lora_fuses(model, torch.bfloat16, tokens, backend)
    assert len(backend.reports) == 1


def adapted(change):
    def mlp(x, wg, wu, wd, a, b):
        gate = change(F.linear(x, wg), F.linear(F.linear(x, a), b))
        return F.linear(F.silu(gate) * F.linear(x, wu), wd)

    return mlp, *inputs(), weight(4, 16).requires_grad_(), weight(56, 4).requires_grad_()


@pytest.mark.parametrize(
    "change",
    [lambda y, z: y + z, lambda y, z: 0.5 * z + y, lambda y, z: y.add_(z / 3 * 2)],
    ids=["plain", "swapped", "in place"],
)
def test_lora_by_hand(change):
    assert_trains(*adapted(change), gated_mlp=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda y, z: y - z,
        lambda y, z: y + z + z,
        lambda y, z: y + z * torch.arange(56),
        lambda y, z: y.add(z, alpha=2),
        lambda y, z: y + z.div(2, rounding_mode="floor"),
    ],
    ids=["subtracted", "twice", "scaled by column", "alpha", "floored"],
)
def test_what_only_looks_like_lora(change):
    assert reasons(assert_trains(*adapted(change)), "gated_mlp")


def test_lora_on_down_that_is_written_first():
    def mlp(x, wg, wu, wd, a, b):
        hidden = F.silu(F.linear(x, wg)) * F.linear(x, wu)
        return F.linear(F.linear(hidden, a), b) * 2 + F.linear(hidden, wd)

    assert_trains(mlp, *inputs(), weight(4, 56).requires_grad_(), weight(16, 4), gated_mlp=1)


def test_a_value_just_at_a_clamps_bound():
    x, *weights = (t.detach().mul(4).round().requires_grad_() for t in inputs(leading=(40,)))
    mlp = mlp_with(lambda g, u: F.silu(g.clamp(max=3)) * u.clamp(-2, 2))
    assert F.linear(x, weights[0]).eq(3).any()
    assert_trains(mlp, x, *weights, gated_mlp=1)


def _head_loss(x, w, *unused):
    return F.cross_entropy(F.linear(x, w), torch.arange(40), reduction="none")[:, None]


@pytest.mark.parametrize(
    "function", [silu_mlp, _head_loss, lambda x, w, *_: x[:4] @ w[:16].T[:, :1]]
)
def test_the_caller_may_overwrite_the_input_of_frozen_layers(function):
    def gradient(forward, x, *weights):
        hidden = x * 2
        hidden += forward(hidden, *(w.detach() for w in weights)).mean(0)
        return torch.autograd.grad(hidden.square().sum(), x)[0]

    args, backend = inputs(leading=(40,)), fxweld.Backend(strict=True)
    actual = gradient(torch.compile(function, backend=backend), *args)
    expect_close(actual, gradient(function, *args), gradient(function, *in_fp64(args)))
    assert backend.reports[0].sites
