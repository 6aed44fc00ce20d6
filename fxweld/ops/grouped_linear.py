"""grouped_linear: a projection of each group of x's rows, by that group's expert.

The offsets are as in `experts`. It serves where that op does not: with biases, or with no
gate. It is for inference.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.ops import library

OP, OUT_OP = library.define(
    "grouped_linear", "Tensor x, Tensor weight, Tensor offsets, Tensor? bias", ("scratch",)
)


class Arguments(NamedTuple):
    x: Tensor  # [rows, K]
    weight: Tensor  # [experts, N, K]
    offsets: Tensor  # [experts], int32
    bias: Tensor | None  # [experts, N]


def reference(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    out, ends = x.new_zeros(len(x), weight.shape[1]), offsets.tolist()
    for e, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        out[first:end] = F.linear(x[first:end], weight[e], None if bias is None else bias[e])
    return out


def check(a: Arguments) -> None:
    check_activation(a.x)
    check_operand("x", a.x, a.x, "rows", "K")
    check_operand("offsets", a.offsets, a.x, "experts", dtype=torch.int32)
    check_operand("weight", a.weight, a.x, a.offsets.shape[0], "N", a.x.shape[1])
    check_operand("bias", a.bias, a.x, *a.weight.shape[:2])


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty((a.x.shape[0], a.weight.shape[1]))


library.register_fake(OP, Arguments, _fake)
library.forbid_gradient(OP)
