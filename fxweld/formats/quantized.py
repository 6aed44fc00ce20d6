"""The one layout of quantized weights, which every checkpoint and every device shares.

    weight[n, order[k]] = (codes[n, k] - zeros[n, k // group]) * scales[n, k // group]

Rows of codes are contiguous. Two 4-bit codes share a byte, the even column in its low half.
Kernels shuffle the activation to suit, so a weight is never repacked when it moves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUPS = (32, 64, 128)
# As a group's size: one scale for each output channel.
BY_CHANNEL = 0


class Encoding(NamedTuple):
    bits: int
    dtype: torch.dtype  # what a code's bits mean
    zero: int  # where there are no zero points


ENCODINGS = {
    "uint4": Encoding(4, torch.uint8, 8),
    "uint8": Encoding(8, torch.uint8, 128),
    "int8": Encoding(8, torch.int8, 0),
    "fp8": Encoding(8, torch.float8_e4m3fn, 0),
}


class Quantized(NamedTuple):
    codes: Tensor  # [N, bytes], of any one-byte dtype
    scales: Tensor  # [N, groups]
    zeros: Tensor | None  # [N, groups], a code in each byte
    order: Tensor | None  # [K], int32
    encoding: str
    group: int

    def rows(self, select: Callable[[Tensor], Tensor]) -> "Quantized":
        zeros = None if self.zeros is None else select(self.zeros)
        return self._replace(codes=select(self.codes), scales=select(self.scales), zeros=zeros)

    def dequantize(self, depth: Any, dtype: torch.dtype) -> Tensor:
        """In plain torch, with one rounding."""
        bits, meaning, zero = ENCODINGS[self.encoding]
        wide = torch.promote_types(dtype, torch.float32)
        codes = self.codes.view(meaning)
        values = (unpack(codes) if bits == 4 else codes)[..., :depth].to(wide)

        def by_column(table: Tensor) -> Tensor:
            table = table.to(wide)
            return table.repeat_interleave(self.group, -1)[..., :depth] if self.group else table

        values = values - (zero if self.zeros is None else by_column(self.zeros.view(meaning)))
        weight = (values * by_column(self.scales)).to(dtype)
        return weight if self.order is None else weight[..., self.order.argsort()]


def group_count(depth: Any, group: int) -> Any:
    return (depth + group - 1) // group if group else 1


def row_bytes(depth: Any, encoding: str) -> Any:
    return (depth + 1) // 2 if ENCODINGS[encoding].bits == 4 else depth


def pack(nibbles: Tensor) -> Tensor:
    """uint8 [..., K] -> [..., ceil(K / 2)]"""
    nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def describe(encoding: str, group: int, activations: str | None = None) -> str:
    scales = f"groups of {group}" if group else "by channel"
    rounding = f", {activations} activations" if activations else ""
    return f"{encoding.removeprefix('u')}, {scales}{rounding}"
