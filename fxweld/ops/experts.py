"""experts: a gated MLP for each group of x's rows, with the weights of that group's expert.

Expert e has the rows from offsets[e - 1] to offsets[e], as in `torch._grouped_mm`. Rows past the
last offset give zeros. It is for inference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.operands import Dense, Gating, Matmul, Projection
from fxweld.ops import library, matmul

OP, OUT_OP = library.define(
    "experts",
    "Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, Tensor offsets, "
    + matmul.GATING,
    ("scratch", "hidden", "spare"),
)
# On a GPU, a grouped matmul is the better kernel for more rows than this.
MOST_GPU_ROWS = 256


class Arguments(NamedTuple):
    """The op's arguments, in its order."""

    x: Tensor  # [rows, hidden]
    gate_weight: Tensor  # [experts, intermediate, hidden], like up's
    up_weight: Tensor
    down_weight: Tensor  # [experts, hidden, intermediate]
    offsets: Tensor  # [experts], int32
    activation: str
    gate_ramp: Sequence[float] | None
    up_ramp: Sequence[float] | None

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.gate_ramp, self.up_ramp)

    @property
    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate_weight, self.up_weight, self.down_weight


def reference(*args: object) -> Tensor:
    a = Arguments._make(args)
    out, first = a.x.new_zeros(len(a.x), a.down_weight.shape[1]), 0
    for *weights, end in zip(*a.weights, a.offsets.tolist(), strict=True):
        projections = [Projection(Dense(weight)) for weight in weights]
        out[first:end] = matmul.reference(Matmul(a.x[first:end], projections, a.gating))[0]
        first = end
    return out


def check(a: Arguments) -> None:
    check_activation(a.x)
    check_operand("x", a.x, a.x, "rows", "hidden")
    check_operand("offsets", a.offsets, a.x, "experts", dtype=torch.int32)
    count, k = a.offsets.shape[0], a.x.shape[1]
    check_operand("gate_weight", a.gate_weight, a.x, count, "intermediate", k)
    check_operand("up_weight", a.up_weight, a.x, *a.gate_weight.shape)
    check_operand("down_weight", a.down_weight, a.x, count, "N", a.up_weight.shape[1])
    matmul.check_gating(a.gating)


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty((a.x.shape[0], a.down_weight.shape[1]))


library.register_fake(OP, Arguments, _fake)
library.forbid_gradient(OP)
