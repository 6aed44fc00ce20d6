"""Turns rows of ggml's blocks into our layout. No value changes.

A block holds 32 weights, or 256 in the K-quants and IQ4_XS. Its fields are listed in their order.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.formats import planes
from fxweld.formats.encodings import ENCODINGS
from fxweld.formats.planes import Planes
from fxweld.formats.quantized import BY_CHANNEL, SUPER_BLOCK
from fxweld.operands import Quantized


class _Blocks(NamedTuple):
    """Each is [rows, blocks, ...]."""

    planes: Planes
    scales: Tensor | None  # two bytes of an fp16
    minimums: Tensor | None = None  # the same


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks bytes of which each `run` give all their lowest fields first, then their next."""
    runs = packed.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _negated(half: Tensor) -> Tensor:
    return half ^ half.new_tensor([0, 128])


def _q4_0(d: Tensor, low: Tensor) -> _Blocks:
    return _Blocks(Planes(_fields(low, 4, 16)), d)


def _q4_1(d: Tensor, m: Tensor, low: Tensor) -> _Blocks:
    return _Blocks(Planes(_fields(low, 4, 16)), d, _negated(m))


def _q5_0(d: Tensor, high: Tensor, low: Tensor) -> _Blocks:
    return _Blocks(Planes(_fields(low, 4, 16) | _fields(high, 1, 1) << 4), d)


def _q5_1(d: Tensor, m: Tensor, high: Tensor, low: Tensor) -> _Blocks:
    return _q5_0(d, high, low)._replace(minimums=_negated(m))


def _q8_0(d: Tensor, codes: Tensor) -> _Blocks:
    return _Blocks(Planes(codes), d)


def _six_bits(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Unpacks eight scales and eight minimums. The last four of each lie in spare bits."""
    scales, minimums, rest = packed.split(4, -1)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1),
    )


def _q4_k(d: Tensor, m: Tensor, factors: Tensor, low: Tensor) -> _Blocks:
    return _Blocks(Planes(_fields(low, 4, 32), *_six_bits(factors)), d, m)


def _q5_k(d: Tensor, m: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> _Blocks:
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return _Blocks(Planes(codes, *_six_bits(factors)), d, m)


def _q6_k(low: Tensor, high: Tensor, factors: Tensor, d: Tensor) -> _Blocks:
    return _Blocks(Planes(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, factors), d)


def _iq4_xs(d: Tensor, factors_high: Tensor, factors_low: Tensor, low: Tensor) -> _Blocks:
    factors = _fields(factors_low, 4, 1) | _fields(factors_high, 2, 1) << 4
    return _Blocks(Planes(_fields(low, 4, 16), factors - 32), d)


def _mxfp4(exponent: Tensor, low: Tensor) -> _Blocks:
    return _Blocks(Planes(_fields(low, 4, 16), exponent), None)


class _Type(NamedTuple):
    encoding: str
    group: int
    widths: tuple[int, ...]  # the bytes of each field
    unpack: Callable[..., _Blocks]


TYPES = {
    "Q4_0": _Type("uint4", 32, (2, 16), _q4_0),
    "Q4_1": _Type("q4_1", 32, (2, 2, 16), _q4_1),
    "Q5_0": _Type("q5_0", 32, (2, 4, 16), _q5_0),
    "Q5_1": _Type("q5_1", 32, (2, 2, 4, 16), _q5_1),
    "Q8_0": _Type("int8", 32, (2, 32), _q8_0),
    "Q4_K": _Type("q4_k", SUPER_BLOCK, (2, 2, 12, 128), _q4_k),
    "Q5_K": _Type("q5_k", SUPER_BLOCK, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": _Type("q6_k", SUPER_BLOCK, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": _Type("iq4_nl", 32, (2, 16), _q4_0),
    "IQ4_XS": _Type("iq4_xs", SUPER_BLOCK, (2, 2, 4, 128), _iq4_xs),
    "MXFP4": _Type("mxfp4", BY_CHANNEL, (1, 16), _mxfp4),
}


def converted(name: str, rows: Tensor) -> Quantized:
    """Takes uint8 [N, bytes] of the type of this name."""
    encoding, group, widths, unpack = TYPES[name]
    own, scales, minimums = unpack(*rows.unflatten(1, (-1, sum(widths))).split(widths, -1))

    def halves(pairs: Tensor) -> Tensor:
        return pairs.clone(memory_format=torch.contiguous_format).flatten(1).view(torch.float16)

    flat = Planes._make(plane if plane is None else plane.flatten(1) for plane in own)
    return Quantized(
        planes.join(ENCODINGS[encoding], flat),
        rows.new_ones((len(rows), 1), dtype=torch.float32) if scales is None else halves(scales),
        None if minimums is None else halves(minimums),
        *(None, encoding, group),
    )
