"""The encodings of formats/encodings.py. A name that is missing here fails to build.

An integer code becomes a float in registers: OR-ed into the mantissa of a power of two, it counts
in ones.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.runtime.mma import from_fp8

BITS = {"uint4": 4, "uint8": 8, "int8": 8, "fp8": 8}
# These take about twice the registers of an integer code to decode.
COSTLY = ("fp8",)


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
def decode(
    codes: tl.tensor, zeros: tl.tensor, ENCODING: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Each code's value less its zero point, in TYPE."""
    if ENCODING == "uint4" or (ENCODING == "uint8" or ENCODING == "int8"):
        raised_zeros = _raised(tl.zeros_like(zeros), TYPE) + zeros.to(tl.float32).to(TYPE)
        values = _raised(codes, TYPE) - raised_zeros
    elif ENCODING == "fp8":
        values = from_fp8(codes).to(TYPE)
    else:
        tl.static_assert(False, "there is no kernel for this encoding")
    return values
