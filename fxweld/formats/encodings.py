"""What the codes of a quantized weight mean, as a table.

    weight[n, order[k]] = (decode(codes[n, k]) - zeros[n, k // group]) * scales[n, k // group]

With minimums, `zeros` holds floats that are subtracted after the scaling instead. With blocks, each
16 or 32 columns multiply their group's scale, and its minimum, by a byte of their own.

The kernels have a row of the same name in cpu/matmul/encodings.h and in gpu/matmul/encodings.py.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# From fp32 values [N, groups, group] and the scales' dtype: a byte for each value, then each
# group's scale and any zero point, as [N, groups, 1].
_Rounded = tuple[Tensor, Tensor, Tensor | None]
_Encode = Callable[[Tensor, torch.dtype], _Rounded]

# Shares of a group's range that are tried with 4 bits: clipping a few weights refines the rest.
_RANGES = (1.0, 0.95, 0.9, 0.85)
# NormalFloat4, of QLoRA (Dettmers et al., 2023): quantiles of a normal distribution, and zero.
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
# The levels of llama.cpp's IQ4 types.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# E2M1, of the OCP's microscaling formats.
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


class Encoding(NamedTuple):
    scheme: str  # as `quantize` and the reports name it
    bits: int
    dtype: torch.dtype  # what a code's bits are read as
    zero: int | None  # the default zero point; None if it has no zero points
    activations: tuple[str, ...]  # the types of x that its codes can meet in one instruction
    encode: _Encode | None = None  # None if `quantize` never makes it
    levels: tuple[float, ...] | None = None  # each code's value, if that is not the code itself
    stored_as: str | None = None  # its type in compressed-tensors, if `save` can write it
    has_minimums: bool = False
    block: int = 0  # the columns that share a one-byte scale, if it has such scales
    block_dtype: torch.dtype = torch.int8

    @property
    def is_plain(self) -> bool:
        """Whether a matrix instruction can take its codes as they are."""
        return self.bits % 4 == 0 and not (self.levels or self.has_minimums or self.block)


def _read_only(scheme: str, bits: int, zero: int | None = None) -> Encoding:
    return Encoding(scheme, bits, torch.uint8, zero, ("int8",))


def as_stored(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds the scales first, so that the codes suit the ones that are kept. None is zero."""
    smallest = 2.0**-24 if dtype == torch.float16 else 2.0**-100
    return scales.clamp(min=smallest).to(dtype).float()


def _nibbles(values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (values / scales).round_().add_(zeros).clamp_(0, 15)


def _to_uint4(values: Tensor, dtype: torch.dtype) -> _Rounded:
    """Chooses each group's scale and zero point for the least squared error."""
    low, high = (
        values.amin(-1, keepdim=True).clamp(max=0),
        values.amax(-1, keepdim=True).clamp(min=0),
    )
    tried = []
    for share in _RANGES:
        scales = as_stored(share * (high / 15 - low / 15), dtype)
        zeros = (-share * low / scales).round().clamp(0, 15)
        error = _nibbles(values, scales, zeros).sub_(zeros).mul_(scales).sub_(values)
        tried.append((scales, zeros, error.square_().sum(-1, keepdim=True)))
    scales, zeros, errors = (torch.cat(each, -1) for each in zip(*tried, strict=True))
    best = errors.argmin(-1, keepdim=True)
    scales, zeros = scales.gather(-1, best), zeros.gather(-1, best)
    return _nibbles(values, scales, zeros).byte(), scales, zeros.byte()


def _symmetric(values: Tensor, dtype: torch.dtype, largest: float) -> tuple[Tensor, Tensor]:
    """The values over their groups' scales, which bring them within ±largest; and those scales."""
    scales = as_stored(values.abs().amax(-1, keepdim=True) / largest, dtype)
    return (values / scales).clamp(-largest, largest), scales


def _to_uint8(values: Tensor, dtype: torch.dtype) -> _Rounded:
    scaled, scales = _symmetric(values, dtype, 127)
    return (scaled.round() + 128).byte(), scales, None


def _to_fp8(values: Tensor, dtype: torch.dtype) -> _Rounded:
    scaled, scales = _symmetric(values, dtype, 448)
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales, None


def _to_nf4(values: Tensor, dtype: torch.dtype) -> _Rounded:
    scaled, scales = _symmetric(values, dtype, 1)
    levels = scaled.new_tensor(_NF4)
    return torch.bucketize(scaled.contiguous(), (levels[1:] + levels[:-1]) / 2).byte(), scales, None


# State dicts store a row's name or its position, so a new row goes last.
ENCODINGS = {
    "uint4": Encoding("int4", 4, torch.uint8, 8, ("int8", "fp8"), _to_uint4, stored_as="int"),
    "uint8": Encoding("int8", 8, torch.uint8, 128, ("int8",), _to_uint8, stored_as="int"),
    "int8": Encoding("int8", 8, torch.int8, 0, ("int8",), stored_as="int"),
    "fp8": Encoding("fp8", 8, torch.float8_e4m3fn, None, ("fp8",), _to_fp8, stored_as="float"),
    "nf4": Encoding("nf4", 4, torch.uint8, None, (), _to_nf4, levels=_NF4),
    "q4_1": _read_only("Q4_1", 4)._replace(has_minimums=True),
    "q5_0": _read_only("Q5_0", 5, zero=16),
    "q5_1": _read_only("Q5_1", 5)._replace(has_minimums=True),
    "q4_k": _read_only("Q4_K", 4)._replace(has_minimums=True, block=32),
    "q5_k": _read_only("Q5_K", 5)._replace(has_minimums=True, block=32),
    "q6_k": _read_only("Q6_K", 6, zero=32)._replace(block=16),
    "iq4_nl": _read_only("IQ4_NL", 4)._replace(levels=_IQ4),
    "iq4_xs": _read_only("IQ4_XS", 4)._replace(levels=_IQ4, block=32),
    "mxfp4": _read_only("MXFP4", 4)._replace(
        levels=_FP4, block=32, block_dtype=torch.float8_e8m0fnu
    ),
    "nvfp4": _read_only("NVFP4", 4)._replace(
        levels=_FP4, block=16, block_dtype=torch.float8_e4m3fn
    ),
}
# The schemes that `quantize` takes, with the encoding that each makes.
SCHEMES = {each.scheme: name for name, each in ENCODINGS.items() if each.encode}
