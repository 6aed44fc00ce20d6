"""attention_backward: the gradients of attention_forward's query, key and value, on the CPU.

`grad` and `result` are shaped as the query, and `logsumexp` has one column. Each gradient is
[batch, length, the query's heads, head_dim], so that threads share out those heads and add to
nothing in common. Those of the key and the value are float32, and are yet to be summed by group.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_activation
from fxweld.ops import library
from fxweld.shapes import Buffer

OP, OUT_OP = library.define(
    "attention_backward",
    "Tensor grad, Tensor query, Tensor key, Tensor value, Tensor result, Tensor logsumexp, "
    "Tensor? mask, float scale, bool causal",
    ("workspace",),
    (),
    several=True,
)


class Arguments(NamedTuple):
    grad: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    result: Tensor
    logsumexp: Tensor
    mask: Tensor | None
    scale: float
    causal: bool

    def check(self) -> None:
        """The kernel's bindings check the rest."""
        check_activation(self.query, "query")
        if self.query.is_cuda or self.query.dim() != 4 or self.key.dim() != 4:
            raise ValueError("query and key must be on the CPU, and have four dimensions")

    @property
    def results(self) -> list[Buffer]:
        batch, heads, tokens, head_dim = self.query.shape
        wide = Buffer((batch, self.key.shape[2], heads, head_dim), torch.float32)
        return [Buffer((batch, tokens, heads, head_dim), self.query.dtype), wide, wide]


def gradients(a: Arguments) -> list[Tensor]:
    """Shaped as the query, the key and the value."""
    d_query, *by_head = OP(*a)
    summed = (each.unflatten(2, (a.key.shape[1], -1)).sum(3).to(a.key.dtype) for each in by_head)
    return [each.transpose(1, 2) for each in (d_query, *summed)]


def _fake(a: Arguments) -> list[Tensor]:
    a.check()
    return [a.query.new_empty(shape, dtype=dtype) for shape, dtype in a.results]


library.register_fake(OP, Arguments, _fake)
library.forbid_gradient(OP)
