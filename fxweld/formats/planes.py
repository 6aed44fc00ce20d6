"""A row of codes is up to four planes, one after another. Only the first is always there.

    low bits      a byte for each code, or for two: the even column in its low half
    high bits     for 5 and 6 bits: a word of four bytes for each 32 or 16 codes
    scales        a byte for each block
    minimums      a byte for each block

A word of high bits serves several words of nibbles. Its byte j has the high bits of their bytes j,
the first word's lowest, so that one shift brings the bits of a whole word into place.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.formats.encodings import Encoding


class Planes(NamedTuple):
    """Unpacked rows: a byte for each column, and for each block."""

    codes: Tensor
    scales: Tensor | None = None
    minimums: Tensor | None = None


def pack(nibbles: Tensor) -> Tensor:
    """uint8 [..., K] -> [..., ceil(K / 2)]"""
    nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def widths(e: Encoding, k: int) -> tuple[int, int, int, int]:
    """Returns the bytes of each plane."""
    blocks = (k + e.block - 1) // e.block if e.block else 0
    low = k if e.bits == 8 else (k + 1) // 2
    return low, (k + 31) // 32 * 4 * (e.bits % 4), blocks, e.has_minimums * blocks


def _shifts(extra: int, device: torch.device) -> Tensor:
    """Where each code's high bits lie in their byte, by [word of nibbles, byte, half]."""
    return torch.arange(0, 8, extra, dtype=torch.uint8, device=device).view(-1, 1, 2)


def join(e: Encoding, planes: Planes) -> Tensor:
    codes, extra = planes.codes.view(torch.uint8), e.bits % 4
    parts = [codes if e.bits == 8 else pack(codes & 15)]
    if extra:
        high = F.pad(codes >> 4, (0, -codes.shape[-1] % 32)).unflatten(-1, (-1, 4 // extra, 4, 2))
        parts.append(
            (high << _shifts(extra, codes.device)).sum((-3, -1), dtype=torch.uint8).flatten(-2)
        )
    return torch.cat([*parts, *(t.view(torch.uint8) for t in planes[1:] if t is not None)], -1)


def split(e: Encoding, rows: Tensor, k: int) -> Planes:
    """Undoes `join`. Each plane has the dtype that its bytes are read as."""
    low, high, scales, minimums = rows.view(torch.uint8).split(widths(e, k), -1)
    codes = low.view(e.dtype) if e.bits == 8 else unpack(low)[..., :k]
    if extra := e.bits % 4:
        words = high.unflatten(-1, (high.shape[-1] // 4, 1, 4, 1))
        bits = words >> _shifts(extra, rows.device) & 2**extra - 1
        codes = codes | bits.flatten(-4)[..., :k] << 4
    if not e.block:
        return Planes(codes)
    return Planes(
        codes, scales.view(e.block_dtype), minimums.view(e.block_dtype) if e.has_minimums else None
    )
