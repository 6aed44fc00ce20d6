"""The ops around routed experts. They are for inference.

    weights, ids = route(logits, count)                          [tokens, count] each
    rows, offsets, sorted_ids, order = dispatch(x, ids.flatten(), count, experts)
    y = combine(experts(rows, ..., offsets), order, weights[..., None])

`route` takes the `count` largest logits. Their weights are a softmax over all the experts, or with
`normalize`, over the chosen ones. `dispatch` sorts the choices by expert, and gives each its
token's row. `offsets` count only the ids from 0 to experts - 1. `combine` takes row i as choice
order[i], and adds up each token's choices.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library
from fxweld.shapes import Buffer

ROUTE, ROUTE_OUT = library.define(
    "route", "Tensor logits, int count, bool normalize, bool wide", (), (), several=True
)
DISPATCH, DISPATCH_OUT = library.define(
    "dispatch", "Tensor x, Tensor ids, int count, int experts", (), (), several=True
)
COMBINE, COMBINE_OUT = library.define("combine", "Tensor x, Tensor order, Tensor weights", (), ())
# A row of logits is one tile of the GPU's kernel.
MOST_EXPERTS = 4096


class Route(NamedTuple):
    logits: Tensor  # [tokens, experts]
    chosen: int
    normalize: bool
    wide: bool  # the weights are float32

    def check(self) -> None:
        check_activation(self.logits, "logits")
        check_operand("logits", self.logits, self.logits, "tokens", "experts")
        if not 0 < self.chosen <= self.logits.shape[1] <= MOST_EXPERTS:
            raise ValueError(f"count must be from 1 to the experts, who are at most {MOST_EXPERTS}")

    @property
    def results(self) -> list[Buffer]:
        dtypes = torch.float32 if self.wide else self.logits.dtype, torch.int64
        return [Buffer((self.logits.shape[0], self.chosen), dtype) for dtype in dtypes]


class Dispatch(NamedTuple):
    x: Tensor  # [tokens, hidden]
    ids: Tensor  # [tokens * count]
    chosen: int
    experts: int

    def check(self) -> None:
        check_activation(self.x)
        check_operand("x", self.x, self.x, "tokens", "hidden")
        check_operand("ids", self.ids, self.x, self.x.shape[0] * self.chosen, dtype=torch.int64)
        if min(self.chosen, self.experts) < 1:
            raise ValueError("count and experts must be positive")

    @property
    def results(self) -> list[Buffer]:
        rows = Buffer((self.ids.shape[0], self.x.shape[1]), self.x.dtype)
        choices = Buffer(self.ids.shape, torch.int64)
        return [rows, Buffer((self.experts,), torch.int32), choices, choices]


class Combine(NamedTuple):
    x: Tensor  # [tokens * count, hidden]
    order: Tensor  # [tokens * count]
    weights: Tensor  # [tokens, count, 1]; it may be float32

    def check(self) -> None:
        check_activation(self.x)
        wide = torch.float32 if self.weights.dtype == torch.float32 else None
        check_operand("weights", self.weights, self.x, "tokens", "count", 1, dtype=wide)
        check_operand("x", self.x, self.x, self.weights.numel(), "hidden")
        check_operand("order", self.order, self.x, self.x.shape[0], dtype=torch.int64)

    @property
    def results(self) -> list[Buffer]:
        return [Buffer((self.weights.shape[0], self.x.shape[1]), self.x.dtype)]


def route(logits: Tensor, count: int, normalize: bool, wide: bool) -> list[Tensor]:
    """This and the next two are the ops in plain torch, and have gradients."""
    values = logits.to(torch.promote_types(logits.dtype, torch.float32))
    best, ids = values.topk(count)
    weights = best.softmax(1) if normalize else values.softmax(1).gather(1, ids)
    return [weights if wide else weights.to(logits.dtype), ids]


def dispatch(x: Tensor, ids: Tensor, count: int, experts: int) -> list[Tensor]:
    ids, order = ids.sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device), out_int32=True)
    return [x[order // count], ends[1:] - ends[0], ids, order]


def combine(x: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    choices = torch.zeros_like(x).index_copy(0, order, x).unflatten(0, weights.shape[:2])
    return (choices * weights).sum(1).to(x.dtype)


def _fake(a: Route | Dispatch | Combine) -> list[Tensor]:
    a.check()
    return [a[0].new_empty(shape, dtype=dtype) for shape, dtype in a.results]


library.register_fake(ROUTE, Route, _fake)
library.register_fake(DISPATCH, Dispatch, _fake)
library.register_fake(COMBINE, Combine, lambda a: _fake(a)[0])
for _op in (ROUTE, DISPATCH, COMBINE):
    library.forbid_gradient(_op)
