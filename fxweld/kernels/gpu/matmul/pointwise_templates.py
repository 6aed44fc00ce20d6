"""A matmul's norm, gating and epilogue. The GEMVs inline the last two. All arithmetic is in fp32.

A strided tensor arrives as (tensor, a stride for each axis), and an absent one as None.

An epilogue is (scale, cap, residual, its two strides), where any of the first three may be None.
Triton 3.6 cannot compare a tuple that holds a None, so the tuple itself is always there. It is flat
because 3.6 also loses the constants of an inner tuple, such as a stride of 1, if the outer one has
a None.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.activations import activate
from fxweld.kernels.gpu.runtime.recording import Kernel


@triton.jit
def affine_clamp(values: tl.tensor, clamp: tl.tuple) -> tl.tensor:
    if clamp is not None:
        values = values * clamp[0] + clamp[1]
        # Comparisons with a NaN are false, so it passes through, as in torch.clamp.
        values = tl.where(values < clamp[2], clamp[2], values)
        values = tl.where(values > clamp[3], clamp[3], values)
    return values


@triton.jit
def hyperbolic_tangent(x: tl.tensor) -> tl.tensor:
    """Uses a series near zero, where a large cap would magnify what the quotient loses."""
    s, decay = x * x, tl.exp(-2.0 * tl.abs(x))
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    quotient = (1.0 - decay) / (1.0 + decay)
    return tl.where(s < 0.09, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    return activate(affine_clamp(gate, gate_clamp), ACTIVATION)[0] * affine_clamp(up, up_clamp)


@triton.jit
def with_epilogue(
    values: tl.tensor, epilogue: tl.tuple, n: tl.tensor, m: tl.tensor, M: tl.tensor, N: tl.tensor
) -> tl.tensor:
    if epilogue[0] is not None:
        values *= epilogue[0]
    if epilogue[1] is not None:
        values = epilogue[1] * hyperbolic_tangent(values)
    if epilogue[2] is not None:
        residual = epilogue[2] + m * epilogue[3] + n * epilogue[4]
        values += tl.load(residual, mask=(n < N) & (m < M), other=0.0).to(tl.float32)
    return values


@triton.jit
def load_vector(vector: tl.tuple, k: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(vector[0] + k * vector[1], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def moments(
    row: tl.tuple,
    lanes: tl.tensor,
    K: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Returns what a norm subtracts from the row, and what it then multiplies by."""
    mean = 0.0
    if CENTERED:
        sums = tl.zeros((BLOCK,), tl.float32)
        for k in range(0, K, BLOCK):
            sums += load_vector(row, k + lanes, k + lanes < K)
        mean = tl.sum(sums) / K
    squares = tl.zeros((BLOCK,), tl.float32)
    for k in range(0, K, BLOCK):
        v = tl.where(k + lanes < K, load_vector(row, k + lanes, k + lanes < K) - mean, 0.0)
        squares += v * v
    return mean, tl.rsqrt(tl.sum(squares) / K + eps)


@Kernel
@triton.jit
def normalize(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    out: tl.tensor,
    K: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows)."""
    m, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    row = x[0] + m * x[1], x[2]
    mean, factor = moments(row, lanes, K, eps, CENTERED, BLOCK)
    for k in range(0, K, BLOCK):
        inside = k + lanes < K
        result = (load_vector(row, k + lanes, inside) - mean) * factor
        if weight is not None:
            result *= load_vector(weight, k + lanes, inside) + offset
        if bias is not None:
            result += load_vector(bias, k + lanes, inside)
        tl.store(out + m * K + k + lanes, result.to(out.dtype.element_ty), mask=inside)


@Kernel
@triton.jit(do_not_specialize=["M"])
def apply_epilogue(
    out: tl.tensor, M: tl.tensor, N: tl.tensor, epilogue: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """Grid: (M, blocks of N). It works in place."""
    m = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(out + m * N + n, mask=n < N, other=0.0).to(tl.float32)
    result = with_epilogue(values, epilogue, n, m, M, N)
    tl.store(out + m * N + n, result.to(out.dtype.element_ty), mask=n < N)


@Kernel
@triton.jit
def apply_gating(
    gate: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + i, mask=i < count, other=0.0).to(tl.float32)
    ups = tl.load(up + i, mask=i < count, other=0.0).to(tl.float32)
    result = gated(gates, ups, gate_clamp, up_clamp, ACTIVATION)
    tl.store(hidden + i, result.to(gate.dtype.element_ty), mask=i < count)
