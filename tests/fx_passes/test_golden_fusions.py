"""The graphs that the later fusions leave. `EXPECTTEST_ACCEPT=1 pytest` rewrites them."""
# ruff: noqa: E501

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.fx_passes import test_experts, test_rotary
from tests.support import before_and_after, weight


def after(function, *args):
    return before_and_after(function, *args).split("\n--\n")[1]


def test_siblings():
    def project(x, q, k):
        return F.linear(x, q), F.linear(x, k)

    graph = after(project, torch.randn(2, 8), weight(8, 8), weight(4, 8))
    assert_expected_inline(
        graph,
        """\
t0 = fxweld::linear_fused(x, q, None, k, None, None, None, False, None, False, 0.0, None, None, 1.0, None, None)
t1 = getitem(t0, 0)
t2 = getitem(t0, 1)""",
    )


def test_norm():
    def head(x, g, w):
        return F.linear((x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.5) * (1 + g))[:, -1], w)

    graph = after(head, torch.randn(2, 40, 8), torch.randn(8), weight(5, 8))
    assert_expected_inline(
        graph,
        """\
t0 = getitem(x, (slice(None, None, None), -1))
t1 = fxweld::linear_fused(t0, w, None, None, None, None, None, False, 0.5, False, 1.0, g, None, 1.0, None, None)
t2 = getitem(t1, 0)""",
    )


def test_epilogue():
    def capped(x, w):
        return x + 4 * torch.tanh(F.linear(x, w) / 4)

    assert_expected_inline(
        after(capped, torch.randn(2, 8), weight(8, 8)),
        """\
t0 = fxweld::linear_fused(x, w, None, None, None, None, None, False, None, False, 0.0, None, None, 0.25, 4.0, x)
t1 = getitem(t0, 0)""",
    )


def test_rotation():
    graph = after(test_rotary.both(test_rotary.halves), *test_rotary.operands())
    assert_expected_inline(
        graph,
        """\
t0 = fxweld::rotary(q, k, cos, sin, False, True, None, None, 0.0, 0.0, None, None, None, None, None)
t1 = getitem(t0, 0)
t2 = getitem(t0, 1)
t3 = transpose(t1, 1, 2)
t4 = transpose(t2, 1, 2)""",
    )


def test_routed_experts():
    def routed(x, gate_up, down, offsets):
        gate, up = F.grouped_mm(x, gate_up, offs=offsets).chunk(2, -1)
        return F.grouped_mm(F.silu(gate) * up, down, offs=offsets)

    x, gate_up, down, offsets = test_experts.operands()
    graph = after(routed, 0 * x, gate_up.mT, down.mT, offsets)
    assert_expected_inline(
        graph,
        """\
t0 = transpose(gate_up, 1, 2)
t1 = getitem(t0, (slice(None, None, None), slice(0, 24, 1)))
t2 = transpose(gate_up, 1, 2)
t3 = getitem(t2, (slice(None, None, None), slice(24, 48, 1)))
t4 = transpose(down, 1, 2)
t5 = fxweld::experts(x, t1, t3, t4, offsets, 'silu', None, None)""",
    )


def test_sequence():
    def layers(x, w):
        for _ in range(3):
            x = x + F.linear(x, w)
        return x

    graph = after(layers, torch.randn(2, 8), weight(8, 8))
    assert_expected_inline(
        graph.split(", '")[0],
        """\
t0 = empty((0,))
t1 = empty((64,))
t2 = empty((0,))
t3 = empty((2, 8))
t4 = empty((2, 8))
t5 = empty((2, 8))
t6 = fxweld::sequence_out([x, w], [t0, t1, t2, t3, t4, t5]""",
    )
