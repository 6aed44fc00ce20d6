"""norm: an RMSNorm or a LayerNorm that is no matmul's prologue.

    y = residual + norm(x) * silu(gate)

The gate and the residual may be absent. It is for inference.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fxweld.checks import check_activation, check_operand
from fxweld.operands import Norm
from fxweld.ops import library, matmul

OP, OUT_OP = library.define(
    "norm",
    "Tensor x, float eps, bool centered, float offset, Tensor? weight, Tensor? bias, "
    "Tensor? gate, Tensor? residual",
    scratch=(),
    settings=(),
)


class Arguments(NamedTuple):
    x: Tensor  # [..., K], like the residual
    norm: Norm
    gate: Tensor | None  # the same, and contiguous
    residual: Tensor | None


def read(x: object, *rest: object) -> Arguments:
    return Arguments._make((x, Norm._make(rest[:5]), *rest[5:]))


def reference(*args: object) -> Tensor:
    a = read(*args)
    y = matmul.normalized(a.x, a.norm)
    y = y if a.gate is None else y * F.silu(a.gate)
    return y if a.residual is None else y + a.residual


def check(a: Arguments) -> None:
    check_activation(a.x)
    check_operand("weight", a.norm.weight, a.x, a.x.shape[-1])
    check_operand("bias", a.norm.bias, a.x, a.x.shape[-1])
    check_operand("gate", a.gate, a.x, *a.x.shape)
    check_operand("residual", a.residual, a.x, *a.x.shape)
    if a.gate is not None and not a.gate.is_contiguous():
        raise ValueError("gate must be contiguous")


def _fake(a: Arguments) -> Tensor:
    check(a)
    return a.x.new_empty(a.x.shape)


library.register_fake(OP, read, _fake)
library.forbid_gradient(OP)
