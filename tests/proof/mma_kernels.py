import triton
import triton.language as tl

from fxweld.kernels.gpu.runtime.mma import from_fp8, mma, mma_transposed, to_fp8


@triton.jit
def both_ways(a, b, out, K: tl.constexpr, MMA: tl.constexpr):
    rows = tl.arange(0, 64)
    operand, result = rows[:, None] * K + tl.arange(0, K), rows[:, None] * 64 + rows
    left, right = tl.load(a + operand), tl.load(b + operand)
    zeros = tl.zeros((64, 64), out.dtype.element_ty)
    tl.store(out + result, mma(left, tl.trans(right), zeros, MMA))
    tl.store(out + 64 * 64 + result, mma_transposed(left, right, zeros, MMA))


@triton.jit
def conversions(values, encoded, decoded):
    tl.store(encoded + tl.arange(0, 1024), to_fp8(tl.load(values + tl.arange(0, 1024))))
    tl.store(decoded + tl.arange(0, 256), from_fp8(tl.arange(0, 256).to(tl.uint8)))
