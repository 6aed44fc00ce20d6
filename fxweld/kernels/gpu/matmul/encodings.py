"""The encodings of formats/encodings.py. A name that is missing here fails to build.

An integer code becomes a float in registers: OR-ed into the mantissa of a power of two, it counts
in ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fxweld.kernels.gpu.runtime.mma import from_fp8

_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))
_FP4 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


class Row(NamedTuple):
    bits: int
    block: int = 0  # the columns that share a one-byte scale, if it has such scales
    levels: tuple[float, ...] | None = None


ROWS = {
    **dict.fromkeys(("uint4", "q4_1"), Row(4)),
    **dict.fromkeys(("uint8", "int8", "fp8"), Row(8)),
    **dict.fromkeys(("q5_0", "q5_1"), Row(5)),
    "nf4": Row(4, levels=_NF4),
    "q4_k": Row(4, 32),
    "q5_k": Row(5, 32),
    "q6_k": Row(6, 16),
    "iq4_nl": Row(4, levels=_IQ4),
    "iq4_xs": Row(4, 32, _IQ4),
    "mxfp4": Row(4, 32, _FP4),
    "nvfp4": Row(4, 16, _FP4),
}
# The others take about twice their registers to decode.
CHEAP = ("uint4", "uint8", "int8")


@triton.jit
def unsigned(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """int8 is read as uint8, with the top bit of each code and of each zero point flipped."""
    if ENCODING == "int8":
        codes = (codes ^ 0x80).to(tl.uint8)
    return codes


@triton.jit
def _raised(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The code, plus a power of two that depends on TYPE alone."""
    if tl.float32 == TYPE:
        bits = codes.to(tl.int32) | 0x4B000000
    else:
        bits = (codes.to(tl.int16) | (0x6400 if tl.float16 == TYPE else 0x4300)).to(tl.int16)
    return bits.to(TYPE, bitcast=True)


@triton.jit
def _one_of(codes: tl.tensor, LEVELS: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    """The one of four levels that the code's last two bits name."""
    odd = (codes & 1) != 0
    low = tl.where(odd, LEVELS[FIRST + 1], LEVELS[FIRST])
    return tl.where((codes & 2) != 0, tl.where(odd, LEVELS[FIRST + 3], LEVELS[FIRST + 2]), low)


@triton.jit
def _look_up(codes: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Selects by each bit in turn, since a table in memory would cost a load for every code."""
    odd = (codes & 4) != 0
    low = tl.where(odd, _one_of(codes, LEVELS, 4), _one_of(codes, LEVELS, 0))
    high = tl.where(odd, _one_of(codes, LEVELS, 12), _one_of(codes, LEVELS, 8))
    return tl.where((codes & 8) != 0, high, low)


@triton.jit
def decode(
    codes: tl.tensor,
    zeros: tl.tensor,
    ENCODING: tl.constexpr,
    LEVELS: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """Each code's value less its zero point, in TYPE."""
    if LEVELS is not None:
        values = _look_up(codes, LEVELS).to(TYPE)
    elif ENCODING == "fp8":
        values = from_fp8(codes).to(TYPE)
    else:
        raised_zeros = _raised(tl.zeros_like(zeros), TYPE) + zeros.to(tl.float32).to(TYPE)
        values = _raised(codes, TYPE) - raised_zeros
    return values


@triton.jit
def block_factor(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The number that a block's byte stands for."""
    if ENCODING == "nvfp4":
        factor = from_fp8(codes).to(tl.float32)
    elif ENCODING == "mxfp4":
        # The first code is a subnormal, and the last is NaN.
        bits = codes.to(tl.int32) << 23 | tl.where((codes == 0) | (codes == 255), 0x400000, 0)
        factor = bits.to(tl.float32, bitcast=True)
    else:
        factor = codes.to(tl.int8, bitcast=True).to(tl.float32)
    return factor
