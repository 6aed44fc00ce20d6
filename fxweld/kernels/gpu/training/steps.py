"""Launches of the steps of the chunked ops. cpu/steps.py has their schemas."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton import cdiv

from fxweld.kernels.gpu.matmul import gemv, gemv_templates
from fxweld.kernels.gpu.training import step_templates

_BLOCK = 1024
_Ramp = Sequence[float] | None


def _elementwise(template: Any, gating: gemv.Gating, *tensors: Tensor, **constants: Any) -> None:
    if count := tensors[0].numel():
        constants |= gemv.gating_arguments(gating)
        template[(cdiv(count, _BLOCK),)](*tensors, count, **constants, BLOCK=_BLOCK)


def gate(activation: str, gate_ramp: _Ramp, up_ramp: _Ramp, *tensors: Tensor) -> None:
    _elementwise(gemv_templates.apply_gating, gemv.Gating(activation, gate_ramp, up_ramp), *tensors)


def gate_backward(
    activation: str, gate_ramp: _Ramp, up_ramp: _Ramp, *tensors: Tensor, flat_corners: bool
) -> None:
    gating = gemv.Gating(activation, gate_ramp, up_ramp)
    _elementwise(step_templates.gate_backward, gating, *tensors, FLAT_CORNERS=flat_corners)


def _loss_constants(
    first: int, target: Tensor, ignored: int, scale: float | Tensor, *rest: object
) -> dict[str, int]:
    return {"IN_MEMORY": isinstance(scale, Tensor), "BLOCK": _BLOCK}


def loss(chunk: Tensor, *rest: Any) -> None:
    if chunk.numel():
        step_templates.loss[(len(chunk),)](chunk, chunk.shape[1], *rest, **_loss_constants(*rest))


def loss_backward(chunk: Tensor, *rest: Any) -> None:
    rows, columns = chunk.shape
    if chunk.numel():
        step_templates.loss_backward[rows, cdiv(columns, _BLOCK)](
            chunk, columns, *rest, rest[-1].stride(0), **_loss_constants(*rest)
        )
