"""selective_update: one token of Mamba-2's recurrence, which updates its state in place.

    state = state * exp(dt * rate) + outer(dt * x, b)
    y = state @ c

Head h reads the b and c of group h // (heads / groups). All arithmetic is in fp32. It is for
inference.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library

OP, OUT_OP = library.define(
    "selective_update",
    "Tensor x, Tensor dt, Tensor rate, Tensor b, Tensor c, Tensor(s!) state",
    scratch=(),
    settings=(),
)
# The GPU's tile holds whole rows of a state.
MAX_WIDTH = 256


class Arguments(NamedTuple):
    x: Tensor  # [batch, heads, head_dim], like the result
    dt: Tensor  # the same; it may be float32, like the rate
    rate: Tensor  # [heads]
    b: Tensor  # [batch, groups, width], like c
    c: Tensor
    state: Tensor  # [batch, heads, head_dim, width], float32 and contiguous


def reference(*args: Tensor) -> Tensor:
    a = Arguments(*args)
    x, dt, rate, b, c = (each.to(a.state.dtype) for each in a[:5])
    b, c = (v.repeat_interleave(x.shape[1] // v.shape[1], 1)[:, :, None] for v in (b, c))
    a.state.copy_(a.state * (dt * rate[:, None]).exp()[..., None] + (dt * x)[..., None] * b)
    return (a.state * c).sum(3).to(a.x.dtype)


def check(a: Arguments) -> None:
    check_activation(a.x)
    check_operand("x", a.x, a.x, "batch", "heads", "head_dim")
    batch, heads, _ = a.x.shape
    for name, given, shape in (("dt", a.dt, a.x.shape), ("rate", a.rate, [heads])):
        wide = torch.float32 if given.dtype == torch.float32 else None
        check_operand(name, given, a.x, *shape, dtype=wide)
    check_operand("b", a.b, a.x, batch, "groups", "width")
    check_operand("c", a.c, a.x, *a.b.shape)
    _, groups, width = a.b.shape
    check_operand("state", a.state, a.x, *a.x.shape, width, dtype=torch.float32)
    if not groups or heads % groups or not 0 < width <= MAX_WIDTH:
        raise ValueError(f"b's groups must divide x's heads, and be at most {MAX_WIDTH} wide")
    if not a.state.is_contiguous():
        raise ValueError("state must be contiguous")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty(a.x.shape)


library.register_fake(OP, Arguments, _fake)
