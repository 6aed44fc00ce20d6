"""Each pass's graph, before and after. `EXPECTTEST_ACCEPT=1 pytest` rewrites them."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from tests.support import before_and_after, weight


def test_linear():
    def head(x, w, b):
        return F.linear(x[:, -1], w, b)

    graphs = before_and_after(head, torch.randn(2, 40, 8), weight(5, 8), torch.randn(5))
    assert_expected_inline(graphs, """""")


def test_linear_stored_k_by_n():
    def conv1d(x, w, b):
        return torch.addmm(b, x, w)

    graphs = before_and_after(conv1d, torch.randn(2, 8), weight(8, 5), torch.randn(5))
    assert_expected_inline(graphs, """""")


def test_linear_of_33_rows_must_not_match():
    def project(x, w):
        return F.linear(x, w)

    assert_expected_inline(before_and_after(project, torch.randn(33, 8), weight(5, 8)), """""")


def test_gated_mlp():
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    graphs = before_and_after(mlp, torch.randn(2, 8), weight(6, 8), weight(6, 8), weight(8, 6))
    assert_expected_inline(graphs, """""")


def test_gated_mlp_merged_and_clamped():
    def mlp(x, both, down):
        up, gate = F.linear(x, both).chunk(2, -1)
        return F.linear(up * F.gelu(gate.clamp(None, 7.0)), down)

    graphs = before_and_after(mlp, torch.randn(2, 8), weight(12, 8), weight(8, 6))
    assert_expected_inline(graphs, """""")


def test_gated_mlp_across_a_write_must_not_match():
    def mlp(x, gate, up, down):
        x = x.clone()
        gated = F.silu(F.linear(x, gate))
        x[0].add_(1)
        return F.linear(gated * F.linear(x, up), down)

    graphs = before_and_after(mlp, torch.randn(2, 8), weight(6, 8), weight(6, 8), weight(8, 6))
    assert_expected_inline(graphs, """""")
