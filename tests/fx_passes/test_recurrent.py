import pytest
import torch
import torch.nn.functional as F

import fxweld
from tests.support import DTYPES, assert_joins, profiled, reasons

pytestmark = pytest.mark.usefixtures("without_gradients")


def convolve(x, state, weight, bias, kept=slice(1, None), newest=slice(-1, None), **settings):
    window = torch.cat((state, x), -1)
    state.copy_(window[..., kept])
    return F.conv1d(window, weight, bias, groups=20, **settings)[..., newest]


def window_operands(dtype=torch.float32):
    shapes = (2, 20, 1), (2, 20, 3), (20, 1, 3), (20,)
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function",
    [lambda *args: F.silu(convolve(*args)), lambda x, *rest: x * convolve(x * x.cos(), *rest)],
)
def test_a_convolution(function, dtype):
    assert_joins(function, *window_operands(dtype), causal_conv=1)


@pytest.mark.parametrize(
    "change", [{"kept": slice(3)}, {"newest": slice(1)}, {"padding": 1}, {"stride": 2}], ids=str
)
def test_what_is_no_causal_convolution(change):
    assert_joins(lambda *args: F.silu(convolve(*args, **change)), *window_operands())


def test_a_read_of_the_new_state_within_the_match_is_a_reason():
    def function(x, state, weight, bias):
        y = convolve(x, state, weight, bias)
        return state * 2, F.silu(y)

    report = assert_joins(function, *window_operands())
    assert reasons(report, "causal_conv") == ["something else reads its state while that changes"]
    fxweld.Backend(strict=True).require_fused(report)


def recur(q, k, v, a, b, rate, state, is_raw=True, axis=-2, recalls_decayed=True):
    dtype, (q, k) = q.dtype, (x.repeat_interleave(2, 1) for x in (q, k))
    q, k, v, a, b, rate = (x.to(state.dtype) for x in (q, k, v, a, b, rate))
    if is_raw:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        a, b = -rate.exp() * F.softplus(a + rate), b.sigmoid()
    decayed = state * a.exp()[..., None, None]
    recalled = ((decayed if recalls_decayed else state) * k[..., None]).sum(axis)
    new = decayed + k[..., None] * ((v - recalled) * b[..., None])[:, :, None]
    y = (new * (q * 0.25)[..., None]).sum(-2).to(dtype)
    state.copy_(new)
    return y


def head_operands(dtype=torch.float32):
    shapes = (3, 2, 8), (3, 2, 8), (3, 4, 8), (3, 4), (3, 4), (4,)
    return *(torch.randn(shape).to(dtype) for shape in shapes), torch.randn(3, 4, 8, 8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_raw", [True, False])
def test_a_delta_rule(is_raw, dtype):
    assert_joins(lambda *args: recur(*args, is_raw), *head_operands(dtype), gated_delta=1)


@pytest.mark.parametrize("change", [{"axis": -1}, {"recalls_decayed": False}], ids=str)
def test_what_is_no_delta_rule(change):
    assert_joins(lambda *args: recur(*args, **change), *head_operands())


def test_states_change_in_place_under_inductor():
    def function(*args):
        return F.silu(convolve(*args[:4])), recur(*args[4:]) + 1

    args = *window_operands(), *head_operands()
    assert_joins(function, *args, inner="inductor", causal_conv=1, gated_delta=1, sequence=1)
    assert_joins(lambda *args: recur(*args), *head_operands(), inner="inductor", gated_delta=1)


def select(x, dt, rate, b, c, state, is_cloned=False, is_tiled=False, reads=False):
    own = state.clone() if is_cloned else state
    dt = dt[..., None].expand(x.shape)[..., None]
    b, c = (v.unsqueeze(2 - is_tiled).expand(3, 2, 2, 8).contiguous() for v in (b, c))
    decay = torch.exp(dt.to(state.dtype) * rate[:, None, None].expand(-1, 5, 8))
    new = own * decay + dt * b.reshape(3, 4, 1, 8) * x[..., None]
    own.copy_(new)
    y = torch.bmm(new.to(x.dtype).view(12, 5, 8), c.reshape(12, 8, 1)).view(x.shape) + x
    y = y + state[..., 0].to(x.dtype) if reads else y
    if is_cloned:
        state.copy_(own)
    return y


def select_operands(dtype=torch.float32):
    x, dt, b, c = (torch.randn(s).to(dtype) for s in ((3, 4, 5), (3, 4), (3, 2, 8), (3, 2, 8)))
    return x, dt.abs(), -torch.rand(4), b, c, torch.randn(3, 4, 5, 8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "change",
    [{}, {"is_cloned": True}, {"is_cloned": True, "reads": True}, {"is_tiled": True}],
    ids=str,
)
@pytest.mark.sampled
def test_a_selective_update(change, dtype):
    args = select_operands(dtype)
    assert_joins(lambda *args: select(*args, **change), *args, selective_update=1)


def test_groups_that_a_new_axis_tiles():
    def function(x, dt, rate, b, c, state):
        b, c = (v.expand(2, -1, -1, -1, -1).reshape(1, 4, 1, 8) for v in (b, c))
        dt = dt[..., None]
        new = state * torch.exp(dt * rate[:, None, None].expand(4, 5, 8)) + dt * b * x[..., None]
        state.copy_(new)
        return torch.bmm(new.view(4, 5, 8), c.reshape(4, 8, 1))

    x, dt, b, c = map(torch.randn, ((1, 4, 5), (1, 4, 5), (1, 2, 1, 8), (1, 2, 1, 8)))
    args = x, dt.abs(), -torch.rand(4), b, c, torch.randn(1, 4, 5, 8)
    assert_joins(function, *args, selective_update=1)


def test_the_clone_of_a_state_is_skipped():
    compiled = torch.compile(select, backend=fxweld.Backend("eager"))
    compiled(*select_operands(), True)
    _, ran = profiled(compiled, *select_operands(), True)
    assert (ran["fxweld::selective_update_out"], ran["aten::clone"]) == (1, 0)
