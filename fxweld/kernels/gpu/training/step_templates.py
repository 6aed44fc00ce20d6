"""The kernels between the matmuls of the chunked ops. All arithmetic is in fp32.

The gating's gradient is elementwise. The loss has a program for each row, which walks one chunk of
the row's logits with an online softmax, and leaves {largest score, sum} for the next chunk.
With IN_MEMORY, its scale and cap are pointers.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.activations import activate
from fxweld.kernels.gpu.matmul.pointwise_templates import (
    affine_clamp,
    hyperbolic_tangent,
    load_vector,
    moments,
)
from fxweld.kernels.gpu.runtime.recording import Kernel

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _clamp_backward(
    clamp: tl.tuple, values: tl.tensor, gradient: tl.tensor, FLAT_CORNERS: tl.constexpr
) -> tl.tensor:
    if clamp is not None:
        values = values * clamp[0] + clamp[1]
        flat = (values < clamp[2]) | (values > clamp[3])
        if FLAT_CORNERS:
            flat |= (values == clamp[2]) | (values == clamp[3])
        gradient = tl.where(flat, 0.0, gradient * clamp[0])
    return gradient


@Kernel
@triton.jit
def gate_backward(
    gate: tl.tensor,
    up: tl.tensor,
    d_gate: tl.tensor,
    d_up: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    ACTIVATION: tl.constexpr,
    FLAT_CORNERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`hidden` holds its own gradient on entry. d_gate and d_up may alias gate and up."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + i, mask=i < count, other=0.0).to(tl.float32)
    ups = tl.load(up + i, mask=i < count, other=0.0).to(tl.float32)
    d_hidden = tl.load(hidden + i, mask=i < count, other=0.0).to(tl.float32)
    v, factor = affine_clamp(gates, gate_clamp), affine_clamp(ups, up_clamp)
    activated, derivative = activate(v, ACTIVATION)
    d_gates = _clamp_backward(gate_clamp, gates, d_hidden * factor * derivative, FLAT_CORNERS)
    d_ups = _clamp_backward(up_clamp, ups, d_hidden * activated, FLAT_CORNERS)
    tl.store(d_gate + i, d_gates.to(gate.dtype.element_ty), mask=i < count)
    tl.store(d_up + i, d_ups.to(gate.dtype.element_ty), mask=i < count)
    tl.store(hidden + i, (activated * factor).to(gate.dtype.element_ty), mask=i < count)


@triton.jit
def _scores(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """Returns the scaled and capped logits, and their derivatives."""
    scores = logits.to(tl.float32) * scale
    slopes = tl.full(scores.shape, 1.0, tl.float32) * scale
    if cap is not None:
        squashed = hyperbolic_tangent(scores)
        scores, slopes = squashed * cap, (1.0 - squashed * squashed) * cap * slopes
    return scores, slopes


@Kernel
@triton.jit(do_not_specialize=["first", "ignore_index", "vocabulary"])
def loss(
    chunk: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    targets: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    vocabulary: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    IN_MEMORY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`losses` holds the target's score until the last chunk. An out-of-range target gives NaN."""
    if IN_MEMORY:
        scale = tl.load(scale)
        if cap is not None:
            cap = tl.load(cap)
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    largest = tl.load(statistics + 2 * row, mask=first > 0, other=_LOWEST)
    total = tl.load(statistics + 2 * row + 1, mask=first > 0, other=0.0)
    chosen = tl.load(losses + row, mask=first > 0, other=float("nan"))
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, BLOCK)
        logits = tl.load(chunk + row * columns + c, mask=c < columns, other=0.0)
        scores = tl.where(c < columns, _scores(logits, scale, cap)[0], float("-inf"))
        top = tl.maximum(largest, tl.max(scores))
        total = total * tl.exp(largest - top) + tl.sum(tl.exp(scores - top))
        largest = top
        place = target - first
        is_here = (place >= start) & (place < start + BLOCK) & (place < columns)
        chosen = tl.where(is_here, tl.sum(tl.where(c == place, scores, 0.0)), chosen)
    finished = tl.where(target == ignore_index, 0.0, largest - chosen + tl.log(total))
    # Every thread has read the row's earlier values before one overwrites them.
    tl.debug_barrier()
    tl.store(statistics + 2 * row, largest)
    tl.store(statistics + 2 * row + 1, total)
    tl.store(losses + row, tl.where(first + columns == vocabulary, finished, chosen))


@Kernel
@triton.jit(do_not_specialize=["first", "ignore_index"])
def loss_backward(
    chunk: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    targets: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    IN_MEMORY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of the columns). Overwrites the chunk with its gradient."""
    if IN_MEMORY:
        scale = tl.load(scale)
        if cap is not None:
            cap = tl.load(cap)
    row = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = tl.load(targets + row)
    factor = tl.where(target == ignore_index, 0.0, tl.load(grad + row * grad_stride))
    logits = tl.load(chunk + row * columns + c, mask=c < columns, other=0.0)
    scores, slopes = _scores(logits, scale, cap)
    weights = tl.exp(scores - tl.load(statistics + 2 * row)) / tl.load(statistics + 2 * row + 1)
    gradient = (weights - tl.where(first + c == target, 1.0, 0.0)) * slopes * factor
    tl.store(chunk + row * columns + c, gradient.to(chunk.dtype.element_ty), mask=c < columns)


@triton.jit
def _weighted(
    grad: tl.tuple, weight: tl.tuple, offset: tl.tensor, k: tl.tensor, K: tl.tensor
) -> tl.tensor:
    values = load_vector(grad, k, k < K)
    if weight is not None:
        values *= load_vector(weight, k, k < K) + offset
    return values


@Kernel
@triton.jit
def norm_backward(
    x: tl.tuple,
    weight: tl.tuple,
    grad: tl.tuple,
    out: tl.tensor,
    K: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows)."""
    m, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    row, own = (x[0] + m * x[1], x[2]), (grad[0] + m * grad[1], grad[2])
    mean, factor = moments(row, lanes, K, eps, CENTERED, BLOCK)
    sums, products = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for k in range(0, K, BLOCK):
        g = _weighted(own, weight, offset, k + lanes, K)
        sums += g
        products += g * (load_vector(row, k + lanes, k + lanes < K) - mean)
    along, shift = tl.sum(products) / K * factor * factor, tl.sum(sums) / K if CENTERED else 0.0
    for k in range(0, K, BLOCK):
        v = load_vector(row, k + lanes, k + lanes < K) - mean
        result = (_weighted(own, weight, offset, k + lanes, K) - shift - v * along) * factor
        tl.store(out + m * K + k + lanes, result.to(out.dtype.element_ty), mask=k + lanes < K)
