import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.ops import routing
from tests.support import profiled, reasons

pytestmark = pytest.mark.usefixtures("without_gradients")
EXPERTS, COUNT = 6, 2


def softmax_first(logits):
    return logits.softmax(-1, dtype=torch.float32).topk(COUNT)


def normalized(logits):
    weights, ids = torch.topk(F.softmax(logits.float(), dim=1), COUNT, dim=-1)
    weights /= weights.sum(dim=-1, keepdim=True)
    return weights.to(logits.dtype), ids


def softmax_last(logits):
    best, ids = logits.topk(COUNT, dim=-1)
    return best.softmax(1), ids


def layer(x, logits, weight, bias, choose=normalized, high=EXPERTS - 1, axis=1, shift=0):
    weights, ids = choose(logits)
    ids, order = torch.sort(ids.reshape(-1))
    rows = x[order // COUNT]
    offsets = torch.histc(ids.float(), bins=EXPERTS, min=0, max=high).cumsum(0, dtype=torch.int32)
    rows = F.grouped_mm(rows, weight, offs=offsets) + bias[ids - shift if shift else ids]
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(len(x), COUNT, -1) * weights.unsqueeze(-1)).sum(axis).to(x.dtype)


def run(function, inner="eager", dynamic=False):
    """Returns the routing ops that ran, and the report."""
    shapes = (5, 16), (5, EXPERTS), (EXPERTS, 16, 8), (EXPERTS, 8)
    args, backend = [(torch.randn(shape) / 3).bfloat16() for shape in shapes], fxweld.Backend(inner)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    compiled(*args)
    found, ran = profiled(compiled, *args)
    torch.testing.assert_close(found, function(*args), atol=0.02, rtol=0.02)
    ops = {name for name in ("route", "dispatch", "combine") if ran[f"fxweld::{name}_out"]}
    assert backend.reports[0].count("routing") == len(ops)
    return ops | ({"bias"} if not ran["aten::index"] else set()), backend.reports[0]


ALL = {"route", "dispatch", "combine", "bias"}


@pytest.mark.parametrize(
    ("choose", "inner"),
    [(softmax_first, "eager"), (normalized, "inductor"), (softmax_last, "aot_eager")],
)
def test_spellings(choose, inner):
    ops, report = run(lambda *args: layer(*args, choose), inner)
    assert ops == ALL
    assert report.count("sequence") == 1


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({"choose": lambda logits: logits.softmax(0, torch.float32).topk(COUNT)}, {"route"}),
        ({"choose": lambda logits: logits.sigmoid().topk(COUNT)}, {"route"}),
        ({"choose": lambda v: v.float().softmax(1).topk(COUNT, largest=False)}, {"route"}),
        ({"choose": lambda v: v.float().softmax(1).topk(COUNT, sorted=False)}, {"route"}),
        ({"high": EXPERTS}, {"dispatch", "bias"}),
        ({"axis": 0}, {"combine"}),
        ({"shift": 1}, {"bias"}),
    ],
)
def test_near_misses(change, lost):
    assert run(lambda *args: layer(*args, **change))[0] == ALL - lost


def test_returned_shares_are_a_reason():
    def function(x, logits, *rest):
        shares = logits.softmax(-1, dtype=torch.float32)
        return layer(x, shares, *rest, choose=lambda shares: shares.topk(COUNT)), shares

    ops, report = run(function)
    assert ops == ALL - {"route"}
    assert reasons(report, "routing") == ["an intermediate is also used by the graph's output"]


@pytest.mark.parametrize(("experts", "count"), [(8, 2), (32, 4), (128, 8), (128, 2), (512, 8)])
def test_ties_are_broken_as_in_eager(experts, count):
    logits = torch.randint(6, (200, experts)).bfloat16()
    logits[0, 3] = torch.nan
    weights, ids = routing.ROUTE(logits, count, True, False)
    assert torch.equal(ids, logits.topk(count).indices)
    torch.testing.assert_close(weights, logits.topk(count).values.softmax(1), equal_nan=True)


def test_an_order_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        routing.COMBINE(torch.ones(2, 4), torch.tensor([0, 2]), torch.ones(1, 2, 1))
