"""Checks of an op's arguments. Each error names the argument at fault."""

from collections.abc import Mapping

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DEVICE_TYPES = ("cpu", "cuda")


def check_types(required: Mapping[str, object], optional: Mapping[str, object]) -> None:
    for name, value in {**required, **optional}.items():
        if not isinstance(value, Tensor) and (value is not None or name in required):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if value is not None and (value.layout != torch.strided or value.is_nested):
            raise ValueError(f"{name} must be dense, not sparse or nested")


def check_activation(x: Tensor, name: str = "x") -> None:
    if x.dtype not in DTYPES:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, not {x.dtype}")
    if x.device.type not in (*DEVICE_TYPES, "meta"):
        raise ValueError(f"{name} must be on a CPU, CUDA or HIP device, not on {x.device}")
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")


def check_operand(
    name: str,
    operand: Tensor | None,
    x: Tensor,
    *shape: int | str,
    beside: str = "x",
    dtype: torch.dtype | None = None,
) -> None:
    """Raises unless it has this shape, and x's device and dtype. A string stands for any size."""
    if operand is None:
        return
    if dtype and operand.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {operand.dtype}")
    if not dtype and operand.dtype != x.dtype:
        raise ValueError(f"{name} is {operand.dtype}, but {beside} is {x.dtype}")
    if operand.device != x.device:
        raise ValueError(f"{name} is on {operand.device}, but {beside} is on {x.device}")
    if operand.dim() != len(shape) or any(
        not isinstance(expected, str) and size != expected
        for size, expected in zip(operand.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(operand.shape)}")


def check_numbers(like: Tensor, beside: str, **numbers: float | Tensor | None) -> None:
    """A `Tensor` overload takes each of its numbers as a 0-d fp32 tensor on the device."""
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            check_operand(name, number, like, beside=beside, dtype=torch.float32)
