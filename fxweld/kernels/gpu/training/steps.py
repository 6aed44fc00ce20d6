"""Launches of the steps of the chunked ops. cpu/training/steps.py has their schemas."""

from collections.abc import Sequence

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.matmul import pointwise
from fxweld.kernels.gpu.runtime.launching import strided
from fxweld.kernels.gpu.training import step_templates
from fxweld.operands import Gating, Norm

_BLOCK = 1024
_Clamp = Sequence[float] | None


def gate(activation: str, gate_clamp: _Clamp, up_clamp: _Clamp, *tensors: Tensor) -> None:
    pointwise.gate(Gating(activation, gate_clamp, up_clamp), *tensors)


def gate_backward(
    activation: str, gate_clamp: _Clamp, up_clamp: _Clamp, *tensors: Tensor, flat_corners: bool
) -> None:
    gating = pointwise.gating_arguments(Gating(activation, gate_clamp, up_clamp))
    if count := tensors[0].numel():
        step_templates.gate_backward[(cdiv(count, _BLOCK),)](
            *tensors, count, **gating, FLAT_CORNERS=flat_corners, BLOCK=_BLOCK
        )


def loss(
    chunk: Tensor, first: int, target: Tensor, ignored: int, scale: float | Tensor, *rest: object
) -> None:
    if chunk.numel():
        step_templates.loss[(len(chunk),)](
            *(chunk, chunk.shape[1], first, target, ignored, scale, *rest),
            IN_MEMORY=isinstance(scale, Tensor),
            BLOCK=_BLOCK,
        )


def loss_backward(
    chunk: Tensor,
    first: int,
    target: Tensor,
    ignored: int,
    scale: float | Tensor,
    cap: float | Tensor | None,
    statistics: Tensor,
    grad: Tensor,
) -> None:
    rows, columns = chunk.shape
    if chunk.numel():
        step_templates.loss_backward[rows, cdiv(columns, _BLOCK)](
            *(chunk, columns, first, target, ignored, scale, cap, statistics, grad, grad.stride(0)),
            IN_MEMORY=isinstance(scale, Tensor),
            BLOCK=_BLOCK,
        )


def norm_backward(x: Tensor, norm: Norm, grad: Tensor, out: Tensor) -> None:
    if x.numel():
        step_templates.norm_backward[(len(x),)](
            *map(strided, (x, norm.weight, grad)),
            *(out, x.shape[1], float(norm.eps), float(norm.offset), norm.centered),
            BLOCK=min(next_power_of_2(x.shape[1]), 4 * _BLOCK),
            num_warps=8,
        )
