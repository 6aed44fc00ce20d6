"""The test cases of a norm that stands alone."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.ops import norm
from fxweld.proof.matmul_cases import SPLITTING, across_dtypes
from fxweld.proof.op_info import Case, OpInfo, TensorFactory


class Rows(NamedTuple):
    rows: int
    width: int
    centered: bool = False
    has_gate: bool = False
    has_residual: bool = False
    layout: str = "plain"


_ROWS = (
    Rows(1, 64, has_residual=True),
    Rows(3, 40, has_gate=True, layout="sliced"),
    Rows(5, 19, True, True, True, "transposed"),
    Rows(2, 4200, centered=True, has_residual=True, layout="sliced"),
    Rows(40, 16, has_gate=True),
    Rows(2, 130, centered=True),
    Rows(4, 33, has_residual=True, layout="transposed"),
    Rows(3, 1025, has_gate=True),
    Rows(1, 1),
    Rows(0, 8, has_gate=True, has_residual=True),
)


def _norm(size: Rows, make: TensorFactory) -> tuple[object, ...]:
    x, gate, residual = (make.matrix(size.rows, size.width) for _ in range(3))
    weight, bias = make.bias(size.width), make.bias(size.width) if size.centered else None
    offset = float(size.has_residual and weight is not None)
    others = gate.contiguous() if size.has_gate else None, residual if size.has_residual else None
    return x, 0.01, size.centered, offset, weight, bias, *others


class _Normed(nn.Module):
    """In fp64 it calls the reference."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        run = norm.reference if x.dtype == torch.float64 else norm.OP
        return run(x, 1e-6, False, 0.0, self.weight, None, x, x)


NORM = OpInfo(
    norm.OP,
    norm.reference,
    _norm,
    functools.partial(across_dtypes, _ROWS),
    lambda target: (Case(size, torch.bfloat16) for size in _ROWS[2:4]),
    SPLITTING,
    _Normed,
)


def _norm_backward(size: Rows, make: TensorFactory) -> tuple[object, ...]:
    return *_norm(size, make)[:5], make.matrix(size.rows, size.width)


class _Gradient(_Normed):
    def forward(self, x: Tensor) -> Tensor:
        run = norm.backward_reference if x.dtype == torch.float64 else norm.BACKWARD_OP
        return run(x, 1e-6, False, 0.0, self.weight, x)


NORM_BACKWARD = replace(
    NORM,
    op=norm.BACKWARD_OP,
    reference=norm.backward_reference,
    arguments=_norm_backward,
    layer=_Gradient,
)
