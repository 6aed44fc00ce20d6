"""Adds LoRA to one to three projections of one input. It is for inference.

    for each (y, a, b) and its scale:       y + scale * (x @ a.T) @ b.T

`a` and `b` have x's dtype, or are all float32. Nothing is rounded before the result, and a row's
result does not depend on the other rows, on a GPU up to 32 of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library

OP, OUT_OP = library.define(
    "add_lora",
    "Tensor x, float[] scales, Tensor y, Tensor a, Tensor b, "
    "Tensor? y2, Tensor? a2, Tensor? b2, Tensor? y3, Tensor? a3, Tensor? b3",
    ("low",),
    (),
    several=True,
)
# A tile of the kernels holds whole rows of b.
MOST_RANK = 256


class Adapter(NamedTuple):
    y: Tensor  # [..., N]
    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]


class Arguments(NamedTuple):
    x: Tensor  # [..., K]
    scales: Sequence[float]
    adapters: list[Adapter]

    @classmethod
    def of(cls, x: Tensor, scales: Sequence[float], *tensors: Tensor) -> "Arguments":
        slots = [Adapter(*tensors[first : first + 3]) for first in range(0, len(tensors), 3)]
        pairs = ((each, place < len(scales)) for place, slot in enumerate(slots) for each in slot)
        if len(scales) > len(slots) or any((each is None) == is_due for each, is_due in pairs):
            raise ValueError("each scale must have a y, an a and a b, and the rest must be None")
        return cls(x, scales, slots[: len(scales)])

    def check(self) -> None:
        check_activation(x := self.x)
        wide = torch.float32 if self.adapters[0].a.dtype == torch.float32 else None
        for y, a, b in self.adapters:
            check_operand("a", a, x, "rank", x.shape[-1], dtype=wide)
            check_operand("b", b, x, "N", a.shape[0], dtype=wide)
            check_operand("y", y, x, *x.shape[:-1], b.shape[0])
            if not 0 < a.shape[0] <= MOST_RANK:
                raise ValueError(f"a's rank must be from 1 to {MOST_RANK}, not {a.shape[0]}")


def reference(x: Tensor, scales: Sequence[float], *tensors: Tensor) -> list[Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return [
        (y + F.linear(scale * F.linear(wide, a.to(wide.dtype)), b.to(wide.dtype))).to(x.dtype)
        for scale, (y, a, b) in zip(scales, Arguments.of(x, scales, *tensors).adapters, strict=True)
    ]


def _fake(a: Arguments) -> list[Tensor]:
    a.check()
    return [a.x.new_empty(each.y.shape) for each in a.adapters]


library.register_fake(OP, Arguments.of, _fake)
library.forbid_gradient(OP)
