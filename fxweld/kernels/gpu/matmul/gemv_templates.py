"""The GEMV: a matmul with a small M, which reads each weight once.

                 K, in steps of BLOCK_K           M, padded to BLOCK_M
               +----+----+----+----+              +--+
    BLOCK_N    | w  |    |    |    |     x^T      |  |     =   sums [BLOCK_N, BLOCK_M], in fp32
    rows       +----+----+----+----+              +--+

The weight is the left operand, so that N fills the MMA's rows and the few rows of x take its
narrow side. A gated pass walks the gate and the up weight together, and loads x once for both.
A narrow tile with long steps gives each warp a slice of K, since its 16 rows are one warp's MMA.
Where N still cannot fill the GPU, K is split: each split stores its sums in scratch, and a second
launch adds them in order.
There are no atomics, and nothing outlives a call.

A layer arrives as (weight, row stride, column stride) and its bias as (bias, stride) or None.
Projections that share an input, as in QKV fusion, share a launch: the grid's third axis picks the
layer. With FRAGMENTS, x and the weight are in that layout of formats/layouts.py, and K is padded.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.pointwise_templates import gated, with_epilogue
from fxweld.kernels.gpu.runtime.mma import mma_transposed
from fxweld.kernels.gpu.runtime.recording import Kernel


@triton.jit
def _biased(sums: tl.tensor, bias: tl.tuple, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias[0] + n * bias[1], mask=n < N, other=0.0).to(tl.float32)
    return sums


@triton.jit
def for_layer(first: tl.tensor, others: tl.tuple) -> tl.tensor:
    """Selects the value that belongs to this program's layer."""
    for i in tl.static_range(len(others)):
        first = tl.where(tl.program_id(2) == i + 1, others[i], first)
    return first


@triton.jit
def finish(
    sums: tl.tensor,
    up_sums: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    bias: tl.tuple,
    up_bias: tl.tuple,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    epilogue: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> None:
    result = _biased(sums, bias, n, N)
    if ACTIVATION is not None:
        result = gated(result, _biased(up_sums, up_bias, n, N), gate_clamp, up_clamp, ACTIVATION)
    result = with_epilogue(result, epilogue, n, m, M, N)
    tl.store(out + m * N + n, result.to(out.dtype.element_ty), mask=(n < N) & (m < M))


@triton.jit
def store_sums(
    sums: tl.tensor,
    up_sums: tl.tensor,
    first: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    bias: tl.tuple,
    up_bias: tl.tuple,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    epilogue: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> None:
    """Finishes the sums into `out`, or with split-K stores `partials` [splits, layers, M, N]."""
    split = tl.program_id(1).to(tl.int64)
    n = (first + tl.arange(0, sums.shape[0]))[:, None]
    m = tl.arange(0, sums.shape[1]).to(tl.int64)[None, :]
    if tl.num_programs(1) == 1:
        finish(
            sums,
            up_sums,
            n,
            m,
            out,
            M,
            N,
            bias,
            up_bias,
            gate_clamp,
            up_clamp,
            epilogue,
            ACTIVATION,
        )
    elif ACTIVATION is None:
        tl.store(partials + (split * M + m) * N + n, sums, mask=(n < N) & (m < M))
    else:
        tl.store(partials + (2 * split * M + m) * N + n, sums, mask=(n < N) & (m < M))
        tl.store(partials + ((2 * split + 1) * M + m) * N + n, up_sums, mask=(n < N) & (m < M))


@triton.jit
def _from_fragments(
    flat: tl.tensor, ROWS: tl.constexpr, TILE_K: tl.constexpr, FRAGMENTS: tl.constexpr
) -> tl.tensor:
    if FRAGMENTS == "mma":
        digits = tl.reshape(flat, (ROWS // 16, TILE_K // 16, 8, 4, 2, 2, 2))
        digits = tl.permute(digits, (0, 5, 2, 1, 4, 3, 6))
    else:
        digits = tl.permute(tl.reshape(flat, (ROWS // 16, TILE_K // 8, 16, 8)), (0, 2, 1, 3))
    return tl.reshape(digits, (ROWS, TILE_K))


@triton.jit
def _to_fragments(tile: tl.tensor, TILE_K: tl.constexpr, FRAGMENTS: tl.constexpr) -> tl.tensor:
    """Undoes `_from_fragments`, for 16 rows."""
    if FRAGMENTS == "mma":
        digits = tl.permute(tl.reshape(tile, (2, 8, TILE_K // 16, 2, 4, 2)), (2, 1, 4, 3, 0, 5))
    else:
        digits = tl.permute(tl.reshape(tile, (16, TILE_K // 8, 8)), (1, 0, 2))
    return tl.reshape(digits, (16 * TILE_K,))


@triton.jit
def load_tile(
    matrix: tl.tuple,
    row: tl.tensor,
    k: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    FRAGMENTS: tl.constexpr,
) -> tl.tensor:
    """Loads [ROWS, TILE_K] from (row, k) on, with zeros outside the matrix."""
    if FRAGMENTS is None:
        r = (row + tl.arange(0, ROWS))[:, None]
        c = (k + tl.arange(0, TILE_K))[None, :]
        pointers = matrix[0] + r * matrix[1] + c * matrix[2]
        tile = tl.load(pointers, mask=(r < rows) & (c < K), other=0)
    else:
        # Each strip of 16 rows is contiguous along K.
        r = (row + 16 * tl.arange(0, ROWS // 16))[:, None]
        pointers = matrix[0] + r * K + 16 * k + tl.arange(0, 16 * TILE_K)[None, :]
        flat = tl.load(pointers, mask=(r < rows) & (k < K), other=0.0)
        tile = _from_fragments(flat, ROWS, TILE_K, FRAGMENTS)
    return tile


@Kernel
@triton.jit(do_not_specialize=["M"])
def shuffle(
    x: tl.tuple,
    shuffled: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    FRAGMENTS: tl.constexpr,
) -> None:
    """Grid: (blocks of the padded K, strips of 16 rows). It writes the padding too."""
    k = tl.program_id(0).to(tl.int64) * BLOCK_K
    row = tl.program_id(1).to(tl.int64) * 16
    flat = _to_fragments(load_tile(x, row, k, M, K, 16, BLOCK_K, None), BLOCK_K, FRAGMENTS)
    start = row * tl.num_programs(0) * BLOCK_K + 16 * k
    tl.store(shuffled + start + tl.arange(0, 16 * BLOCK_K), flat)


@triton.jit
def _load_slices(
    matrix: tl.tuple, r: tl.tensor, c: tl.tensor, rows: tl.tensor, K: tl.tensor
) -> tl.tensor:
    return tl.load(matrix[0] + r * matrix[1] + c * matrix[2], mask=(r < rows) & (c < K), other=0)


@triton.jit
def _multiply_in_slices(
    x: tl.tuple,
    layer: tl.tuple,
    up_layer: tl.tuple,
    first: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Works as `_multiply` does, with a batched dot in which each warp has a slice of the step."""
    WIDTH: tl.constexpr = BLOCK_K // SLICES
    steps = tl.cdiv(tl.cdiv(K, BLOCK_K), tl.num_programs(1))
    starts, lanes = WIDTH * tl.arange(0, SLICES)[:, None, None], tl.arange(0, WIDTH)
    n, m = (first + tl.arange(0, BLOCK_N))[None, :, None], tl.arange(0, BLOCK_M).to(tl.int64)
    sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    up_sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps):
        k = (tl.program_id(1).to(tl.int64) * steps + step) * BLOCK_K + starts
        rows = _load_slices(x, m[None, None, :], k + lanes[None, :, None], M, K)
        sums = tl.dot(_load_slices(layer, n, k + lanes, N, K), rows, sums)
        if up_layer is not None:
            up_sums = tl.dot(_load_slices(up_layer, n, k + lanes, N, K), rows, up_sums)
    return tl.sum(sums, 0), tl.sum(up_sums, 0)


@triton.jit
def _multiply(
    x: tl.tuple,
    layer: tl.tuple,
    up_layer: tl.tuple,
    first: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FRAGMENTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns this split's sums, [BLOCK_N, BLOCK_M], for each layer."""
    split = tl.program_id(1).to(tl.int64)
    steps = tl.cdiv(tl.cdiv(K, BLOCK_K), tl.num_programs(1))
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up_sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps):
        k = (split * steps + step) * BLOCK_K
        rows = load_tile(x, tl.zeros((), tl.int64), k, M, K, BLOCK_M, BLOCK_K, FRAGMENTS)
        weights = load_tile(layer, first, k, N, K, BLOCK_N, BLOCK_K, FRAGMENTS)
        sums = mma_transposed(rows, weights, sums, MMA)
        if up_layer is not None:
            weights = load_tile(up_layer, first, k, N, K, BLOCK_N, BLOCK_K, FRAGMENTS)
            up_sums = mma_transposed(rows, weights, up_sums, MMA)
    return sums, up_sums


@Kernel
@triton.jit(do_not_specialize=["M"])
def gemv(
    x: tl.tuple,
    layer: tl.tuple,
    up_layer: tl.tuple,
    partials: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    bias: tl.tuple,
    up_bias: tl.tuple,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    epilogue: tl.tuple,
    others: tl.tuple,
    ACTIVATION: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MMA: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """Grid: (blocks of N, splits of K, layers). `others` is (outs, Ns, weights, any biases)."""
    first = tl.program_id(0).to(tl.int64) * BLOCK_N
    if others is not None:
        out, N = for_layer(out, others[0]), for_layer(N, others[1])
        if bias is not None:
            bias = for_layer(bias[0], others[3]), bias[1]
        layer = for_layer(layer[0], others[2]), layer[1], layer[2]
        if first >= N:
            return
    if SLICES > 1:
        sums, up_sums = _multiply_in_slices(
            x, layer, up_layer, first, M, N, K, BLOCK_M, BLOCK_N, BLOCK_K, SLICES
        )
    else:
        sums, up_sums = _multiply(
            x, layer, up_layer, first, M, N, K, FRAGMENTS, BLOCK_M, BLOCK_N, BLOCK_K, MMA
        )
    store_sums(
        sums,
        up_sums,
        first,
        partials,
        out,
        M,
        N,
        bias,
        up_bias,
        gate_clamp,
        up_clamp,
        epilogue,
        ACTIVATION,
    )


@Kernel
@triton.jit(do_not_specialize=["rows"])
def grouped_gemv(
    x: tl.tuple,
    weights: tl.tuple,
    up_weights: tl.tuple,
    bias: tl.tuple,
    offsets: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    E: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    ACTIVATION: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MMA: tl.constexpr,
) -> None:
    """Grid: (blocks of N, 1, rows). The program of every BLOCK_M-th row of an expert does the work.

    Rows past the last offset count as one more expert's, whose weights are not read.
    """
    first, row = tl.program_id(0).to(tl.int64) * BLOCK_N, tl.program_id(2).to(tl.int64)
    e = tl.arange(0, BLOCK_E)
    ends = tl.load(offsets[0] + e * offsets[1], mask=e < E, other=0)
    passed = (e < E) & (ends <= row)
    expert = tl.sum(passed.to(tl.int64))
    if (row - tl.max(tl.where(passed, ends, 0))) % BLOCK_M != 0:
        return
    M = tl.minimum(tl.min(tl.where(ends > row, ends, rows)), rows) - row
    layer = weights[0] + expert * weights[1], weights[2], weights[3]
    up_layer = None
    if up_weights is not None:
        up_layer = up_weights[0] + expert * up_weights[1], up_weights[2], up_weights[3]
    own, present = (x[0] + row * x[1], x[1], x[2]), tl.where(expert < E, N, 0)
    sums, up_sums = _multiply(
        own, layer, up_layer, first, M, present, K, None, BLOCK_M, BLOCK_N, BLOCK_K, MMA
    )
    if ACTIVATION is not None:
        sums = gated(sums, up_sums, gate_clamp, up_clamp, ACTIVATION)
    n, m = (first + tl.arange(0, BLOCK_N))[:, None], tl.arange(0, BLOCK_M)[None, :]
    if bias is not None:
        sums = _biased(sums, (bias[0] + expert * bias[1], bias[2]), n, present)
    result = tl.where(expert < E, sums, 0.0).to(out.dtype.element_ty)
    tl.store(out + (row + m) * N + n, result, mask=(n < N) & (m < M))


@Kernel
@triton.jit(do_not_specialize=["M", "splits"])
def add_partials(
    partials: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    bias: tl.tuple,
    up_bias: tl.tuple,
    gate_clamp: tl.tuple,
    up_clamp: tl.tuple,
    epilogue: tl.tuple,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (blocks of N, M)."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    m = tl.program_id(1).to(tl.int64)
    sums = tl.zeros((BLOCK,), tl.float32)
    up_sums = tl.zeros((BLOCK,), tl.float32)
    for each in range(splits):
        split = tl.cast(each, tl.int64)
        if ACTIVATION is None:
            sums += tl.load(partials + (split * M + m) * N + n, mask=n < N, other=0.0)
        else:
            sums += tl.load(partials + (2 * split * M + m) * N + n, mask=n < N, other=0.0)
            up_sums += tl.load(partials + ((2 * split + 1) * M + m) * N + n, mask=n < N, other=0.0)
    finish(
        sums, up_sums, n, m, out, M, N, bias, up_bias, gate_clamp, up_clamp, epilogue, ACTIVATION
    )
