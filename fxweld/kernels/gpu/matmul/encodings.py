"""The encodings of formats/encodings.py. A name that is missing here fails to build.

An integer code becomes a float in registers: OR-ed into the mantissa of a power of two, it counts
in ones.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.runtime.mma import from_fp8

BITS = {"uint4": 4, "uint8": 8, "int8": 8, "fp8": 8, "nf4": 4}
# These take about twice the registers of an integer code to decode.
COSTLY = ("fp8", "nf4")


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
def _one_of(codes: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """The number that the code's last two bits name."""
    odd = (codes & 1) != 0
    return tl.where((codes & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))


@triton.jit
def _from_nf4(codes: tl.tensor) -> tl.tensor:
    """Selects by each bit in turn, since a table in memory would cost a load for every code."""
    first = _one_of(codes, -1.0, -0.6961928, -0.52507305, -0.3949175)
    second = _one_of(codes, -0.28444138, -0.18477343, -0.091050036, 0.0)
    third = _one_of(codes, 0.0795803, 0.1609302, 0.2461123, 0.33791524)
    fourth = _one_of(codes, 0.44070983, 0.562617, 0.72295684, 1.0)
    return _one_of(codes >> 2, first, second, third, fourth)


@triton.jit
def decode(
    codes: tl.tensor, zeros: tl.tensor, ENCODING: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Each code's value less its zero point, in TYPE."""
    if ENCODING == "uint4" or (ENCODING == "uint8" or ENCODING == "int8"):
        raised_zeros = _raised(tl.zeros_like(zeros), TYPE) + zeros.to(tl.float32).to(TYPE)
        values = _raised(codes, TYPE) - raised_zeros
    elif ENCODING == "fp8":
        values = from_fp8(codes).to(TYPE)
    elif ENCODING == "nf4":
        values = _from_nf4(codes).to(TYPE)
    else:
        tl.static_assert(False, "there is no kernel for this encoding")
    return values
