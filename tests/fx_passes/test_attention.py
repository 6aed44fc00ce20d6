import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxweld
from fxweld import pipeline
from fxweld.kernels import cpu
from tests.support import DTYPES, assert_fuses, assert_trains, reasons

sdpa = F.scaled_dot_product_attention


def qkv(heads=4, kv_heads=4, tokens=3, keys=9, head_dim=16, value_dim=16, dtype=torch.float32):
    shapes = (heads, tokens, head_dim), (kv_heads, keys, head_dim), (kv_heads, keys, value_dim)
    return [torch.randn(2, *shape).to(dtype) for shape in shapes]


def visible(tokens=3, keys=9):
    """Bottom-right causal, with the second sequence padded on the left."""
    mask = torch.ones(2, 1, tokens, keys, dtype=torch.bool).tril(keys - tokens)
    mask[1, ..., :2] = False
    return mask


def additive(mask, dtype, hidden=-math.inf):
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, hidden)


def repeat_kv(t, times):
    batch, heads, keys, head_dim = t.shape
    repeated = t[:, :, None].expand(batch, heads, times, keys, head_dim)
    return repeated.reshape(batch, heads * times, keys, head_dim)


def op_arguments(function, *args):
    """What the one fused op receives, as fake tensors."""
    found = []

    def backend(module, inputs):
        (outcome,) = pipeline.rewrite(module)[1]
        found.extend(outcome.fusion.examples)
        return module.forward

    torch.compile(function, backend=backend, dynamic=False)(*args)
    return found


def in_place(q, k, v, m):
    scores = q @ k.mT
    scores *= 0.25
    scores.masked_fill_(~m, -math.inf)
    return scores.softmax(-1) @ v


def three_axes(q, k, v, m):
    mask = additive(m, q.dtype).expand(-1, 4, -1, -1).flatten(0, 1)
    scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.25)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def with_sinks(q, k, v, m):
    sinks = q[:1, :, :1, :1].expand(2, -1, 3, -1)
    scores = torch.cat([q @ k.mT * 0.25 + additive(m, q.dtype), sinks], dim=-1)
    scores = scores - scores.max(dim=-1, keepdim=True).values
    return scores.softmax(-1)[..., :-1] @ v


def tokens_before_heads(q, k, v, m):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4
    return torch.einsum("bhqk,bkhd->bqhd", scores.where(m, -math.inf).softmax(-1), v)


def wide_softmax(q, k, v, m):
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.25 + additive(m, q.dtype)
    weights = F.softmax(scores, dim=-1, dtype=torch.promote_types(q.dtype, torch.float32))
    return torch.matmul(F.dropout(weights.to(q.dtype), 0.1, training=False), v)


SPELLINGS = {
    "sdpa": lambda q, k, v, m: sdpa(q, k, v),
    "sdpa, boolean": lambda q, k, v, m: sdpa(q, k, v, attn_mask=m, scale=0.3),
    "sdpa, additive": lambda q, k, v, m: sdpa(q, k, v, additive(m, q.dtype)),
    "sdpa, three axes": lambda q, k, v, m: sdpa(q[0], k[0], v[0], m[0, 0]),
    "scale before": lambda q, k, v, m: ((q * 0.5) @ (k * 0.5).mT).softmax(-1) @ v,
    "multiplied": lambda q, k, v, m: (q @ k.mT * 0.3).softmax(3) @ v,
    "divided": lambda q, k, v, m: (q @ k.mT / 0.3).softmax(-1) @ v,
    "tensor scale": lambda q, k, v, m: (q @ k.mT * q.abs().mean()).softmax(-1) @ v,
    "soft cap": lambda q, k, v, m: (torch.tanh(q @ k.mT / 8) * 2).softmax(-1) @ v,
    "position bias": lambda q, k, v, m: (q @ k.mT + k[:1, :, :3, :9]).softmax(-1) @ v,
    "masked_fill": lambda q, k, v, m: (q @ k.mT).masked_fill(m == 0, -1e4).softmax(-1) @ v,
    "in place": in_place,
    "baddbmm": three_axes,
    "sinks": with_sinks,
    "einsum": tokens_before_heads,
    "fp32 softmax, inactive dropout": wide_softmax,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, dtype):
    assert_fuses(SPELLINGS[name], *qkv(dtype=dtype), visible(), attention=1)


@pytest.mark.parametrize("name", ["sdpa, boolean", "einsum", "sinks", "soft cap"])
@pytest.mark.sampled(count=2)
def test_symbolic_sizes_through_inductor(name):
    assert_fuses(SPELLINGS[name], *qkv(), visible(), inner="inductor", dynamic=True, attention=1)


def test_one_graph_serves_decode_and_prefill():
    backend = fxweld.Backend(strict=True)
    compiled = torch.compile(SPELLINGS["sdpa, boolean"], backend=backend, dynamic=True)
    for tokens, keys in ((3, 11), (8, 700), (50, 51)):
        args = *qkv(tokens=tokens, keys=keys), visible(tokens, keys)
        torch.testing.assert_close(compiled(*args), SPELLINGS["sdpa, boolean"](*args))
    assert [report.count("attention") for report in backend.reports] == [1]


def test_numbers_that_change_between_calls():
    def attend(q, k, v, scale, cap, fill, m):
        return (torch.tanh(q @ k.mT * scale) * cap).masked_fill(~m, fill).softmax(-1) @ v

    backend, args = fxweld.Backend("aot_eager", strict=True), qkv()
    compiled = torch.compile(attend, backend=backend, dynamic=True)
    for numbers in ((0.3, 5.0, -9.0), (0.1, 5.0, -9.0), (0.1, 2.0, -9.0), (0.1, 2.0, -1.5)):
        torch.testing.assert_close(*(f(*args, *numbers, visible()) for f in (compiled, attend)))


def test_the_default_scale_comes_from_the_head_dim_of_q_and_k():
    assert_fuses(lambda *a: sdpa(*a), *qkv(head_dim=192, value_dim=128), attention=1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_only_the_true_transpose_fuses(order):
    def attend(q, k, v):
        return (q @ k.permute(order)).softmax(-1) @ v

    assert_fuses(attend, *torch.randn(3, 4, 4, 4, 4), attention=order == (0, 1, 3, 2))


@pytest.mark.parametrize("tokens", [1, 3])
def test_the_causal_flag_is_top_left(tokens):
    args = qkv(tokens=tokens)
    assert_fuses(lambda *a: sdpa(*a, is_causal=True), *args, attention=1)
    assert_fuses(lambda *a: sdpa(*a), *args, visible(tokens), attention=1)


@pytest.mark.parametrize("attend", [sdpa, lambda q, k, v: (q @ k.mT).softmax(-1) @ v])
@pytest.mark.parametrize(
    ("repeat", "heads_read"),
    [
        (lambda t: repeat_kv(t, 24), 2),
        (lambda t: t.repeat_interleave(24, dim=1), 2),
        (lambda t: t.repeat(1, 24, 1, 1), 48),
        (lambda t: t[:, None].expand(-1, 24, -1, -1, -1).flatten(1, 2), 48),
    ],
)
def test_only_interleaved_heads_are_read_in_place(attend, repeat, heads_read):
    def grouped(q, k, v):
        return attend(q, repeat(k), repeat(v))

    args = qkv(heads=48, kv_heads=2)
    assert_fuses(grouped, *args, attention=1)
    assert [t.shape[1] for t in op_arguments(grouped, *args)[1:3]] == [heads_read] * 2


def test_a_cache_that_is_written_after_its_heads_are_repeated():
    def attend(q, k, v):
        keys, values = repeat_kv(k, 2), repeat_kv(v, 2)
        k.add_(1)
        return sdpa(q, keys, values)

    assert_fuses(attend, *qkv(kv_heads=2), attention=1)


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_a_static_cache_is_read_after_its_update(inner):
    def attend(q, k, v, position):
        k.index_copy_(2, position, q[:, :2])
        v.index_copy_(2, position, -q[:, 2:])
        mask = torch.arange(300) <= position
        return sdpa(q, repeat_kv(k, 2), repeat_kv(v, 2), mask[None])

    args = *qkv(kv_heads=2, tokens=1, keys=300), torch.tensor([70])
    assert_fuses(attend, *args, inner=inner, attention=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [2, 40])
def test_wholly_masked_rows_keep_each_spellings_result(dtype, tokens):
    def attend(q, k, v, m, lowest):
        return (
            sdpa(q, k, v, m),
            (q @ k.mT).masked_fill(~m, -math.inf).softmax(-1) @ v,
            (q @ k.mT).masked_fill(~m, lowest).softmax(-1) @ v,
        )

    mask = torch.arange(600).expand(2, 1, tokens, -1) < 20
    mask[0, 0, 1] = False
    args = *qkv(tokens=tokens, keys=600, dtype=dtype), mask, torch.finfo(dtype).min
    assert_fuses(attend, *args, attention=3)
    compiled = torch.compile(attend, backend=fxweld.Backend("eager"))
    zeros, nans, means = (result[0, :, 1] for result in compiled(*args))
    assert not zeros.any()
    assert nans.isnan().all()
    torch.testing.assert_close(means, args[2][0].mean(1), atol=2e-3, rtol=1e-2)


def test_absorbed_latent_attention_reads_one_head():
    def attend(q, latent):
        weights = (torch.einsum("bshc,btc->bsht", q, latent) * 0.07).softmax(-1)
        return torch.einsum("bsht,btc->bshc", weights, latent[..., :512])

    args = torch.randn(2, 1, 16, 576), torch.randn(2, 40, 576)
    assert_fuses(attend, *args, attention=1)
    _, key, values, *_ = op_arguments(attend, *args)
    assert (key.shape, values.stride()[2:]) == ((2, 1, 40, 576), (576, 1))


def returns_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def writes_to_its_keys(q, k, v):
    scores = q @ k.mT
    k.mul_(2)
    return scores.softmax(-1) @ v


def centred(q, k):
    scores = q @ k.mT
    return scores - scores.amax(-1, keepdim=True)


def adds_into(q, k, v):
    return k[..., :3, :9].add_(q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (adds_into, "into another tensor"),
        (lambda q, k, v: q[0].baddbmm((q[0] @ k[0].mT).softmax(-1), v[0]), "adds to its result"),
        (lambda q, k, v: centred(q, k).tanh().softmax(-1) @ v, "after their maximum"),
        (
            lambda q, k, v: centred(q, k).masked_fill(k[..., :3, :9] > 0, -5).softmax(-1) @ v,
            "after their maximum",
        ),
        (returns_its_weights, "also used by the graph's output"),
        (writes_to_its_keys, "may write to an input"),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).relu().softmax(-1) @ v, "pass through `relu`"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v, "pass through `square`"),
        (lambda q, k, v: (q @ k.mT + k[..., :3, :9]).tanh().softmax(-1) @ v, "after masking"),
        (lambda q, k, v: sdpa(q, k, v, dropout_p=1.0), "active dropout"),
        (lambda q, k, v: sdpa(q.double(), k.double(), v.double()), "no kernels for torch.float64"),
        (lambda q, k, v: sdpa(q, k, v.repeat(1, 1, 1, 40)), "wider than 512"),
    ],
)
def test_declined(function, reason):
    (found,) = reasons(assert_fuses(function, *qkv()), "attention")
    assert reason in found


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_narrows_a_mask_as_eager_does(inside):
    mask = additive(visible().logical_and(torch.arange(3)[:, None] != 1), torch.float32, -3.4e38)
    args, cast = (*qkv(dtype=torch.bfloat16), mask), torch.autocast("cpu", torch.bfloat16)

    def attend(*args):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside):
            return sdpa(*args)

    backend = fxweld.Backend("eager", strict=True)
    compiled = torch.compile(attend if inside else lambda *a: sdpa(*a), backend=backend)
    assert not (compiled if inside else cast(compiled))(*args)[:, :, 1].any()
    assert backend.reports[0].count("attention") == 1
    if not inside:
        assert compiled(*args)[:, :, 1].any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_widened_query_is_not_rounded_again(dynamic):
    def attend(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        before = (q.to(wide) * 0.09) @ k.to(wide).mT
        after = q.to(wide) @ k.to(wide).mT / math.sqrt(q.size(-1))
        return tuple(scores.softmax(-1).to(v.dtype) @ v for scores in (before, after))

    q, k, v = qkv(keys=64, head_dim=120, dtype=torch.bfloat16)
    assert_fuses(attend, 10 * q, 10 * k, v, dynamic=dynamic, attention=2)


@pytest.mark.parametrize(
    ("step", "dtype", "hidden"),
    [
        (lambda scores: scores * 0.3, torch.float16, -65504),
        (lambda scores: scores.float() * 2, torch.float16, -65504),
        (lambda scores: scores.half(), torch.float32, -1e9),
    ],
)
def test_a_wholly_masked_row_that_is_scaled_or_rounded(step, dtype, hidden):
    def attend(q, k, v, mask):
        return step((q @ k.mT) / 8 + mask).softmax(-1).half() @ v

    mask = additive(visible().logical_and(torch.arange(3)[:, None] != 1), dtype, hidden)
    args, backend = (*qkv(dtype=torch.float16), mask), fxweld.Backend("eager", strict=True)
    actual = torch.compile(attend, backend=backend)(*args)
    torch.testing.assert_close(actual, attend(*args), atol=5e-3, rtol=0, equal_nan=True)
    assert backend.reports[0].count("attention") == 1


def test_axes_that_are_symbolic():
    def attend(q, k, v, axis):
        return sdpa(q, k.transpose(axis, 2).transpose(2, axis), v).transpose(axis, 2)

    assert_fuses(attend, *qkv(), 1, dynamic=True, attention=1)


@pytest.mark.parametrize(("first", "fused"), [(0, 0), (slice(None), 1)])
def test_a_leading_size_that_depends_on_data(first, fused):
    def attend(q, k, v):
        chosen = (q[first].flatten(1)[:, 0] > -9).nonzero()[:, 0]
        q, k, v = (t[first][chosen] for t in (q, k, v))
        return (q @ k.mT).softmax(-1) @ v

    assert_fuses(attend, *qkv(), inner="aot_eager", attention=fused)


def test_a_reshape_that_is_a_view_keeps_eagers_strides():
    def attend(q, k, v):
        result = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(2, 3, 4, 16)
        return result.transpose(1, 2).view(8, 3, 16)

    assert_fuses(attend, *qkv(), inner="aot_eager", attention=1)


def trained(tensors):
    return [tensor.requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "sdpa, three axes"])
def test_gradients_of_each_spelling(name):
    assert_trains(SPELLINGS[name], *trained(qkv()), visible(), attention=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.sampled
def test_torchs_backward_follows_our_forward(dtype, tokens, causal):
    def attend(q, k, v, mask):
        k, v = repeat_kv(k.mT.contiguous().mT, 2).contiguous(), repeat_kv(v, 2)
        return sdpa(q, k, v, None if causal else mask, is_causal=causal).transpose(1, 2) * 2

    mask = visible(tokens, 600)
    mask[0, 0, 1] = False
    args = trained(qkv(kv_heads=2, tokens=tokens, keys=600, dtype=dtype))
    inner = "inductor" if dtype == torch.float32 else "eager"
    fused = not cpu.has_matrix_unit(dtype)
    assert_trains(attend, *args, mask, inner=inner, dynamic=causal, attention=fused)


def hides_a_row(dtype):
    shown = visible().logical_and(torch.arange(3)[:, None] != 1)
    return additive(shown, dtype, torch.finfo(dtype).min)


def gradients(function, *args, then=lambda: None):
    result = function(*args)
    then()
    return torch.autograd.grad(result.square().sum(), args[:3])


def in_math_kernel(q, k, v, m):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v, m)


@pytest.mark.parametrize(
    ("attend", "dtype", "fused"),
    [
        (lambda q, k, v, m: (q @ k.mT / 4 + m).softmax(-1) @ v, torch.bfloat16, 1),
        (lambda q, k, v, m: (q @ k.mT).masked_fill(m < 0, -1e9).softmax(-1) @ v, torch.float32, 1),
        (
            lambda q, k, v, m: ((q @ k.mT).where(m == 0, -1e9) + k[..., :3, :9]).softmax(-1) @ v,
            torch.float32,
            0,
        ),
        (lambda q, k, v, m: sdpa(q, k, v, m), torch.float32, 1),
        (lambda q, k, v, m: sdpa(q, k, v, m[0]).add_(q), torch.float32, 0),
        (lambda q, k, v, m: sdpa(q, k[:1], v[:1], m), torch.float32, 0),
        (lambda q, k, v, m: sdpa(q, k[:, :1], v[:, :1], m), torch.float32, 0),
        (in_math_kernel, torch.float32, 0),
    ],
)
def test_gradients_of_a_row_that_a_finite_mask_hides(attend, dtype, fused):
    args, backend = (*trained(qkv(dtype=dtype)), hides_a_row(dtype)), fxweld.Backend("aot_eager")
    actual = gradients(torch.compile(attend, backend=backend), *args)
    for found, expected in zip(actual, gradients(attend, *args), strict=True):
        assert (found - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()
    assert backend.reports[0].count("attention") == fused


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_caller_may_overwrite_a_mask_before_backward(by_hand):
    def attend(q, k, v, m):
        return (q @ k.mT + m).softmax(-1) @ v if by_hand else sdpa(q, k, v, m)

    mask, backend = visible()[1, 0], fxweld.Backend()
    args = *trained(qkv()), additive(mask, torch.float32) if by_hand else mask
    expected = gradients(attend, *args)
    actual = gradients(torch.compile(attend, backend=backend), *args, then=lambda: args[3].fill_(1))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert backend.reports[0].count("attention") == 1
