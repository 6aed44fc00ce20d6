"""Each pass's graph, before and after. `EXPECTTEST_ACCEPT=1 pytest` rewrites them."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.support import before_and_after, forward_and_backward, weight


def test_linear():
    def head(x, w, b):
        return F.linear(x[:, -1], w, b)

    graphs = before_and_after(head, torch.randn(2, 40, 8), weight(5, 8), torch.randn(5))
    assert_expected_inline(
        graphs,
        """\
t0 = getitem(x, (slice(None, None, None), -1))
t1 = linear(t0, w, b)
--
t0 = getitem(x, (slice(None, None, None), -1))
t1 = fxweld::linear(t0, w, b)""",
    )


def test_linear_stored_k_by_n():
    def conv1d(x, w, b):
        return torch.addmm(b, x, w)

    graphs = before_and_after(conv1d, torch.randn(2, 8), weight(8, 5), torch.randn(5))
    assert_expected_inline(
        graphs,
        """\
t0 = addmm(b, x, w)
--
t0 = t(w)
t1 = fxweld::linear(x, t0, b)""",
    )


def test_linear_of_33_rows_must_not_match():
    def project(x, w):
        return F.linear(x, w)

    assert_expected_inline(
        before_and_after(project, torch.randn(33, 8), weight(5, 8)),
        """\
t0 = linear(x, w)
--
t0 = linear(x, w)""",
    )


def test_gated_mlp():
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    graphs = before_and_after(mlp, torch.randn(2, 8), weight(6, 8), weight(6, 8), weight(8, 6))
    assert_expected_inline(
        graphs,
        """\
t0 = linear(x, gate)
t1 = silu(t0)
t2 = linear(x, up)
t3 = mul(t1, t2)
t4 = linear(t3, down)
--
t0 = fxweld::gated_mlp(x, gate, up, down, None, None, None, 'silu', None, None)""",
    )


def test_gated_mlp_merged_and_clamped():
    def mlp(x, both, down):
        up, gate = F.linear(x, both).chunk(2, -1)
        return F.linear(up * F.gelu(gate.clamp(None, 7.0)), down)

    graphs = before_and_after(mlp, torch.randn(2, 8), weight(12, 8), weight(8, 6))
    assert_expected_inline(
        graphs,
        """\
t0 = linear(x, both)
t1 = chunk(t0, 2, -1)
t2 = getitem(t1, 0)
t3 = getitem(t1, 1)
t4 = clamp(t3, None, 7.0)
t5 = gelu(t4)
t6 = mul(t2, t5)
t7 = linear(t6, down)
--
t0 = chunk(both, 2)
t1 = getitem(t0, 1)
t2 = chunk(both, 2)
t3 = getitem(t2, 0)
t4 = fxweld::gated_mlp(x, t1, t3, down, None, None, None, 'gelu', [1.0, 0.0, -inf, 7.0], None)""",
    )


def test_gated_mlp_across_a_write_must_not_match():
    def mlp(x, gate, up, down):
        x = x.clone()
        gated = F.silu(F.linear(x, gate))
        x[0].add_(1)
        return F.linear(gated * F.linear(x, up), down)

    graphs = before_and_after(mlp, torch.randn(2, 8), weight(6, 8), weight(6, 8), weight(8, 6))
    assert_expected_inline(
        graphs,
        """\
t0 = clone(x)
t1 = linear(t0, gate)
t2 = silu(t1)
t3 = getitem(t0, 0)
t4 = add(t3, 1)
t5 = linear(t0, up)
t6 = mul(t2, t5)
t7 = linear(t6, down)
--
t0 = clone(x)
t1 = fxweld::linear(t0, gate, None)
t2 = silu(t1)
t3 = getitem(t0, 0)
t4 = add(t3, 1)
t5 = fxweld::linear(t0, up, None)
t6 = mul(t2, t5)
t7 = fxweld::linear(t6, down, None)""",
    )


def grouped_heads():
    return torch.randn(1, 4, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)


def test_sdpa_with_repeated_heads():
    def attend(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert_expected_inline(
        before_and_after(attend, *grouped_heads()),
        """\
t0 = repeat_interleave(k, 2, 1)
t1 = repeat_interleave(v, 2, 1)
t2 = scaled_dot_product_attention(q, t0, t1)
--
t0 = fxweld::attention(q, k, v, None, None, None, None, None, True, False, False)""",
    )


def test_attention_by_hand():
    def attend(q, k, v, mask):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = torch.tanh(q @ k.transpose(2, 3) * 0.25) * 30 + mask
        return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()

    graphs = before_and_after(attend, *grouped_heads(), torch.randn(1, 1, 3, 5))
    assert_expected_inline(
        graphs,
        """\
t0 = repeat_interleave(k, 2, 1)
t1 = repeat_interleave(v, 2, 1)
t2 = transpose(t0, 2, 3)
t3 = matmul(q, t2)
t4 = mul(t3, 0.25)
t5 = tanh(t4)
t6 = mul(t5, 30)
t7 = add(t6, mask)
t8 = softmax(t7, -1)
t9 = matmul(t8, t1)
t10 = transpose(t9, 1, 2)
t11 = contiguous(t10)
--
t0 = fxweld::attention(q, k, v, mask, None, 0.25, 30.0, None, False, True, True)
t1 = permute(t0, 0, 2, 1, 3)
t2 = transpose(t1, 1, 2)
t3 = contiguous(t2)""",
    )


def test_softmax_over_the_queries_must_not_match():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-2) @ v

    assert_expected_inline(
        before_and_after(attend, *torch.randn(3, 1, 2, 4, 4)),
        """\
t0 = mT(k)
t1 = matmul(q, t0)
t2 = softmax(t1, -2)
t3 = matmul(t2, v)
--
t0 = mT(k)
t1 = matmul(q, t0)
t2 = softmax(t1, -2)
t3 = matmul(t2, v)""",
    )


def test_lora_on_gate_and_down():
    def mlp(x, gate, up, down, a, b, c, d):
        hidden = F.silu(F.linear(x, gate) + F.linear(F.linear(x, a), b) * 2) * F.linear(x, up)
        return F.linear(hidden, down) + F.linear(F.linear(hidden, c), d)

    shapes = (6, 8), (6, 8), (8, 6), (2, 8), (6, 2), (2, 6), (8, 2)
    graphs = before_and_after(mlp, torch.randn(40, 8), *(weight(*shape) for shape in shapes))
    assert_expected_inline(
        graphs.replace("None, ", "_, "),
        """\
t0 = linear(x, gate)
t1 = linear(x, a)
t2 = linear(t1, b)
t3 = mul(t2, 2)
t4 = add(t0, t3)
t5 = silu(t4)
t6 = linear(x, up)
t7 = mul(t5, t6)
t8 = linear(t7, down)
t9 = linear(t7, c)
t10 = linear(t9, d)
t11 = add(t8, t10)
--
t0 = linear(x, a)
t1 = mul(t0, 2)
t2 = fxweld::gated_mlp_forward(x, gate, up, down, _, _, _, t1, b, _, _, c, _, 'silu', _, _, False)
t3 = getitem(t2, 0)
t4 = getitem(t2, 1)
t5 = linear(t4, d)
t6 = add(t3, t5)""",
    )


def test_forward_and_backward_graphs():
    def loss(x, gate, up, down, head, labels):
        hidden = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
        return F.cross_entropy(F.linear(hidden, head), labels, reduction="sum")

    gate, up, head = (weight(6, 8).requires_grad_() for _ in range(3))
    args = torch.randn(40, 8), gate, up, weight(8, 6), head, torch.randint(6, (40,))
    assert_expected_inline(
        forward_and_backward(loss, *args),
        """\
fxweld::gated_mlp_forward
fxweld::linear_cross_entropy
aten::sum
--
fxweld::linear_cross_entropy_backward
fxweld::gated_mlp_backward""",
    )
