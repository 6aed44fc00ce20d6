"""The multiply-accumulate that every template goes through.

    operands      sums                  K a step
    fp16, bf16    fp32; fp16 for fp16   16, 32, ...
    fp8 (E4M3)    fp32                  the same: a step of 16 is padded with zeros,
    int8          int32                 since NVIDIA's 8-bit instructions take 32

The dtype of the sums that are passed in chooses the accumulation. fp8 operands arrive as bytes,
because not every target has their type. Where a target lacks an 8-bit instruction, the operands
are widened to fp16, which holds each exactly.
"""

import torch
import triton
import triton.language as tl

from fxweld.kernels.gpu.runtime.targets import Target

# The operands for which Triton emits a tensor-core instruction. gfx942's fp8 is E4M3FNUZ.
NATIVE = {
    "sm_75": (),
    "sm_80": ("fp16", "bf16", "tf32", "int8"),
    "sm_86": ("fp16", "bf16", "tf32", "int8"),
    "sm_89": ("fp16", "bf16", "tf32", "int8", "fp8"),
    "sm_90": ("fp16", "bf16", "tf32", "int8", "fp8"),
    "sm_100": ("fp16", "bf16", "tf32", "int8", "fp8"),
    "sm_120": ("fp16", "bf16", "tf32", "int8", "fp8"),
    "gfx942": ("fp16", "bf16", "tf32", "fp32", "int8"),
    "gfx950": ("fp16", "bf16", "fp32", "int8", "fp8"),
    "gfx1100": ("fp16", "bf16", "int8"),
    "gfx1201": ("fp16", "bf16", "int8", "fp8"),
}
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def is_native(target: Target, operands: str) -> bool:
    """An unlisted GPU is taken to have only what all of its vendor's recent ones have."""
    common = ("fp16", "bf16") if target.is_amd else NATIVE["sm_80"]
    return operands in NATIVE.get(target.architecture, common)


def form(target: Target, operands: torch.dtype | str) -> str:
    """Returns the MMA argument for operands of a float dtype, "int8" or "fp8"."""
    if isinstance(operands, str):
        return operands if is_native(target, operands) else f"widened {operands}"
    allows_tf32 = operands == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and is_native(target, "tf32") else _NAMES[operands]


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Converts bytes of E4M3 to fp16: a shift, then a factor for the exponents' different bias."""
    bits = codes.to(tl.uint16)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
    half = tl.where((bits & 0x7F) == 0x7F, 0x7E00, half).to(tl.uint16)
    return (half.to(tl.float16, bitcast=True) * 256.0).to(tl.float16)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Converts fp32 of magnitude at most 448 to bytes of E4M3. Ties round to even."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (tl.abs(values) * 512.0 + 8388608.0).to(tl.int32, bitcast=True) & 15
    code = tl.where(tl.abs(values) < 0.015625, subnormal, normal)
    return (code | (bits >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def _padded(rows: tl.tensor) -> tl.tensor:
    return tl.interleave(rows, tl.zeros_like(rows))


@triton.jit
def mma(a: tl.tensor, b: tl.tensor, sums: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    """sums + a [R, K] @ b [K, C]"""
    if MMA == "int8" or MMA == "fp8":
        if a.shape[1] == 16:
            a, b = _padded(a), tl.trans(_padded(tl.trans(b)))
        if MMA == "fp8":
            a, b = a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True)
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    elif MMA == "widened int8":  # exact for steps of up to 1,024
        sums += tl.dot(a.to(tl.float16), b.to(tl.float16)).to(tl.int32)
    elif MMA == "widened fp8":
        sums = tl.dot(from_fp8(a), from_fp8(b), sums)
    elif MMA == "tf32":
        sums = tl.dot(a, b, sums, input_precision="tf32")
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)
    return sums


@triton.jit
def mma_transposed(
    x: tl.tensor, weight: tl.tensor, sums: tl.tensor, MMA: tl.constexpr
) -> tl.tensor:
    """sums [N, M] + (x [M, K] @ weight [N, K]^T)^T: the few rows of x take the narrow side."""
    return mma(weight, tl.trans(x), sums, MMA)
