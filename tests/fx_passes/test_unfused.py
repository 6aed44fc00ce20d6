"""Each matmul with a weight is fused, declined, or a site of the kind `matmul` with its reason."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxweld
from tests import zoo
from tests.support import reasons

pytestmark = pytest.mark.usefixtures("without_gradients")


class Weights(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.attention = step, nn.MultiheadAttention(8, 2)
        self.w, self.stack = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x, ids):
        return self.step(self, x, ids)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda m, x, ids: F.linear(x.repeat(9, 1), m.w), "more than 32 rows"),
        (lambda m, x, ids: x @ (m.w * m.w[0]).tanh(), "the graph computes its weight"),
        (lambda m, x, ids: x @ (m.w + m.w @ m.w.T).T, "the graph computes its weight"),
        (lambda m, x, ids: m.w @ x.tanh().T, "this spelling of `matmul`"),
        (lambda m, x, ids: torch.tensordot(x, m.w, 1), "this spelling of `tensordot`"),
        (lambda m, x, ids: torch.bmm(x[:, None], m.stack[ids]), "a stack of weights"),
        (lambda m, x, ids: torch.einsum("tk,ekn->etn", x, m.stack), "a stack of weights"),
        (lambda m, x, ids: m.attention(x, x, x), "no pass reads `multi_head_attention_forward`"),
    ],
)
def test_reasons(step, reason):
    model, args = Weights(step), (torch.randn(4, 8), torch.tensor([3, 0, 0, 1]))
    backend = fxweld.Backend("eager", strict=True)
    torch.testing.assert_close(torch.compile(model, backend=backend)(*args), model(*args))
    (given,) = reasons(backend.reports[0], "matmul")
    assert reason in given
    assert "matmul: 0 fused, 1 declined" in str(backend.reports[0])


def test_products_of_activations_are_no_sites():
    model = Weights(lambda m, x, ids: (m.w[ids] @ F.embedding(ids, m.w).T) @ x.tanh())
    assert fxweld.explain(model, torch.randn(4, 8), torch.tensor([3, 0, 0, 1])).sites == []


def test_a_declined_projection_has_one_line():
    (site,) = fxweld.explain(nn.Linear(8, 8).double(), torch.randn(2, 8).double()).sites
    assert (site.kind, site.fused) == ("linear", False)


def test_a_disabled_kind_is_the_reason():
    backend = fxweld.Backend("eager", disable="linear")
    torch.compile(nn.Linear(8, 8), backend=backend)(torch.randn(2, 8))
    assert reasons(backend.reports[0], "matmul") == ["the kind `linear` is disabled"]


def test_experts_in_a_batched_matmul():
    model = zoo.build(zoo.FAMILIES["gpt_oss"])
    model.set_experts_implementation("batched_mm")
    sites = [site for site in fxweld.explain(model, torch.tensor([[5]])).sites if not site.fused]
    assert [site.module[-7:] for site in sites] == ["experts"] * 4
    assert all("a stack of" in site.reason for site in sites)
