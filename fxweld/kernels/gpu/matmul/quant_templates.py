"""The GEMV of gemv_templates.py, over quantized weights.

    bytes [BLOCK_N, BLOCK_K * bits / 8]  ->  codes  ->  (code - zero) * scale  ->  MMA with x

With quantized activations the codes go to an 8-bit MMA as they are. A step then lies in one group,
and its sums are corrected for the zero point and scaled afterwards.

A weight arrives as (codes, stride, scales, stride, bytes a row), then any (zeros, stride).
Its FORM is (encoding, group, step, MMA, bits, block, levels), and formats/planes.py has its layout.
int4_templates.py has a FORM and a main loop of its own.
Its x is (x, row stride, column stride, blocks or None), where `prepare` has written `blocks`.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul import int4_templates
from fxweld.kernels.gpu.matmul.encodings import block_factor, decode, unsigned
from fxweld.kernels.gpu.matmul.gemv_templates import finish, for_layer, load_tile, store_sums
from fxweld.kernels.gpu.runtime.mma import from_fp8, mma_transposed, to_fp8
from fxweld.kernels.gpu.runtime.recording import Kernel


@triton.jit
def _high_bits(
    weight: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    EXTRA: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """For each byte of nibbles, a value whose lowest bits are the high bits of its two codes."""
    ROWS: tl.constexpr = n.shape[0]
    WORDS: tl.constexpr = TILE_K // 32 * EXTRA
    at = (K + 1) // 2 + k // 8 * EXTRA + tl.arange(0, 4 * WORDS)[None, :]
    words = tl.load(weight[0] + n * weight[1] + at, mask=(n < N) & (at < weight[4]), other=0)
    shifts = (2 * EXTRA * tl.arange(0, 4 // EXTRA))[None, None, :, None]
    return tl.reshape(
        tl.reshape(words, (ROWS, WORDS, 1, 4)).to(tl.int32) >> shifts, (ROWS, TILE_K // 2)
    )


@triton.jit
def _codes(
    weight: tl.tuple,
    first: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Loads [ROWS, TILE_K] codes, unpacked to a byte each."""
    n = (first + tl.arange(0, ROWS))[:, None]
    if BITS < 8:
        at = tl.multiple_of(k // 2, TILE_K // 2) + tl.arange(0, TILE_K // 2)[None, :]
        pairs = tl.load(weight[0] + n * weight[1] + at, mask=(n < N) & (at < weight[4]), other=0)
        even, odd = pairs & 15, pairs >> 4
        if BITS > 4:
            high = _high_bits(weight, n, k, N, K, BITS - 4, TILE_K)
            even |= (high << 4 & (1 << BITS) - 16).to(tl.uint8)
            odd |= (high << 8 - BITS & (1 << BITS) - 16).to(tl.uint8)
        codes = tl.interleave(even, odd).to(tl.uint8)
    else:
        at = k + tl.arange(0, TILE_K)[None, :]
        codes = tl.load(weight[0] + n * weight[1] + at, mask=(n < N) & (at < K), other=0)
    return unsigned(codes, ENCODING)


@triton.jit
def _scales_and_zeros(
    weight: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    group = k // GROUP if GROUP else 0 * k
    inside = (n < N) & (k < K)
    scales = tl.load(weight[2] + n * weight[3] + group, mask=inside, other=0.0)
    if len(weight) > 5:
        zeros = tl.load(weight[5] + n * weight[6] + group, mask=inside, other=0)
        zeros = unsigned(zeros, ENCODING)
    else:
        zeros = tl.full(scales.shape, 1 << (BITS - 1), tl.uint8)
    return scales, zeros


@triton.jit
def _dequantized(
    weight: tl.tuple,
    first: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    ENCODING: tl.constexpr = FORM[0]
    GROUP: tl.constexpr = FORM[1]
    TILE_K: tl.constexpr = FORM[2]
    BITS: tl.constexpr = FORM[4]
    BLOCK: tl.constexpr = FORM[5]
    SPAN: tl.constexpr = BLOCK if BLOCK else GROUP if GROUP and GROUP < TILE_K else TILE_K
    codes = _codes(weight, first, k, N, K, ENCODING, BITS, ROWS, TILE_K)
    codes = tl.reshape(codes, (ROWS, TILE_K // SPAN, SPAN))
    n = (first + tl.arange(0, ROWS))[:, None, None]
    starts = (k + SPAN * tl.arange(0, TILE_K // SPAN))[None, :, None]
    scales, zeros = _scales_and_zeros(weight, n, starts, N, K, ENCODING, BITS, GROUP)
    HAS_MINIMUMS: tl.constexpr = zeros.dtype != tl.uint8
    if BLOCK:
        blocks, inside = tl.cdiv(K, BLOCK), (n < N) & (starts < K)
        last = weight[0] + n * weight[1] + (weight[4] - blocks + starts // BLOCK)
        factors = block_factor(tl.load(last, mask=inside, other=0), ENCODING)
        if HAS_MINIMUMS:
            zeros = zeros.to(tl.float32) * factors
            factors = block_factor(tl.load(last - blocks, mask=inside, other=0), ENCODING)
        scales = scales.to(tl.float32) * factors
    if HAS_MINIMUMS:
        values = codes.to(tl.float32) * scales.to(tl.float32) - zeros.to(tl.float32)
    else:
        # TYPE itself serves where it holds the scale and the raised code exactly.
        narrow: tl.constexpr = scales.dtype == TYPE and (tl.float16 == TYPE or ENCODING == "uint4")
        WORK: tl.constexpr = TYPE if narrow else tl.float32
        # Triton 3.6 passes a nested tuple to a function only once it is declared a constant.
        LEVELS: tl.constexpr = FORM[6]
        values = decode(codes, zeros, ENCODING, LEVELS, WORK) * scales.to(WORK)
    return tl.reshape(values.to(TYPE), (ROWS, TILE_K))


@triton.jit
def _quantized_step(
    rows: tl.tensor,
    blocks: tl.tensor,
    weight: tl.tuple,
    first: tl.tensor,
    k: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    MMA: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    BLOCK_M: tl.constexpr = rows.shape[0]
    TILE_K: tl.constexpr = rows.shape[1]
    codes = _codes(weight, first, k, N, K, ENCODING, BITS, BLOCK_N, TILE_K)
    n, m = (first + tl.arange(0, BLOCK_N))[:, None], tl.arange(0, BLOCK_M)[None, :]
    scales, zeros = _scales_and_zeros(weight, n, k, N, K, ENCODING, BITS, GROUP)
    block = blocks + 2 * (k // TILE_K * M + m)
    x_scales = tl.load(block, mask=(m < M) & (k < K), other=0.0)
    x_sums = tl.load(block + 1, mask=(m < M) & (k < K), other=0.0)
    if rows.dtype == tl.int8:
        MIDDLE: tl.constexpr = 0 if BITS == 4 else 128
        signed = (codes ^ MIDDLE).to(tl.int8)
        whole = mma_transposed(rows, signed, tl.zeros((BLOCK_N, BLOCK_M), tl.int32), MMA)
        sums = whole.to(tl.float32) - (zeros.to(tl.float32) - MIDDLE) * x_sums
    else:
        sums = mma_transposed(rows, codes, tl.zeros((BLOCK_N, BLOCK_M), tl.float32), MMA)
        if ENCODING == "uint4":  # read as E4M3, a nibble is itself over 512
            sums = 512.0 * sums - zeros.to(tl.float32) * x_sums
    return sums * x_scales * scales.to(tl.float32)


@triton.jit
def _project(
    x: tl.tuple,
    weight: tl.tuple,
    first: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns this split's sums, [BLOCK_N, BLOCK_M]."""
    ENCODING: tl.constexpr = FORM[0]
    GROUP: tl.constexpr = FORM[1]
    TILE_K: tl.constexpr = FORM[2]
    MMA: tl.constexpr = FORM[3]
    BITS: tl.constexpr = FORM[4]
    steps = tl.cdiv(tl.cdiv(K, TILE_K), tl.num_programs(1))
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(steps):
        k = (tl.program_id(1).to(tl.int64) * steps + step) * TILE_K
        rows = load_tile(x, tl.zeros((), tl.int64), k, M, K, BLOCK_M, TILE_K, None)
        if x[3] is None:
            tile = _dequantized(weight, first, k, N, K, FORM, BLOCK_N, rows.dtype)
            sums = mma_transposed(rows, tile, sums, MMA)
        else:
            sums += _quantized_step(
                rows, x[3], weight, first, k, M, N, K, ENCODING, BITS, GROUP, MMA, BLOCK_N
            )
    return sums


@triton.jit
def _project_in_any_form(
    x: tl.tuple,
    weight: tl.tuple,
    first: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    if FORM[0] == "int4":
        sums = int4_templates.project(x, weight, first, M, N, FORM, BLOCK_M, BLOCK_N)
    else:
        sums = _project(x, weight, first, M, N, K, FORM, BLOCK_M, BLOCK_N)
    return sums


@Kernel
@triton.jit(do_not_specialize=["M"])
def quant_gemv(
    x: tl.tuple,
    weight: tl.tuple,
    up_x: tl.tuple,
    up_weight: tl.tuple,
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
    FORM: tl.constexpr,
    UP_FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (blocks of N, splits of K, layers).

    `others` is (outs, Ns, codes, scales, any zeros, any biases).
    """
    first = tl.program_id(0).to(tl.int64) * BLOCK_N
    if others is not None:
        out, N = for_layer(out, others[0]), for_layer(N, others[1])
        if bias is not None:
            bias = for_layer(bias[0], others[len(others) - 1]), bias[1]
        codes, scales = for_layer(weight[0], others[2]), for_layer(weight[2], others[3])
        if len(weight) > 5:
            zeros = for_layer(weight[5], others[4])
            weight = codes, weight[1], scales, weight[3], weight[4], zeros, weight[6]
        else:
            weight = codes, weight[1], scales, weight[3], weight[4]
        if first >= N:
            return
    sums = _project_in_any_form(x, weight, first, M, N, K, FORM, BLOCK_M, BLOCK_N)
    up_sums = sums
    if ACTIVATION is not None:
        up_sums = _project_in_any_form(up_x, up_weight, first, M, N, K, UP_FORM, BLOCK_M, BLOCK_N)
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
@triton.jit(do_not_specialize=["M"])
def quant_gemm(
    x: tl.tuple,
    weight: tl.tuple,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    bias: tl.tuple,
    epilogue: tl.tuple,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (blocks of M x blocks of N). Neighbouring programs read the same codes."""
    place, down = tl.program_id(0).to(tl.int64), tl.cdiv(M, BLOCK_M)
    row, first = place % down * BLOCK_M, place // down * BLOCK_N
    own = x[0] + row * x[1], x[1], x[2], None
    sums = _project(own, weight, first, M - row, N, K, FORM, BLOCK_M, BLOCK_N)
    n, m = (first + tl.arange(0, BLOCK_N))[:, None], (row + tl.arange(0, BLOCK_M))[None, :]
    finish(sums, sums, n, m, out, M, N, bias, None, None, None, epilogue, None)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def grouped_quant_gemv(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    offsets: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    E: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (the most blocks of rows that the experts can have, 1, blocks of N).

    Rows past the last offset count as one more expert's, whose weights are not read.
    """
    e = tl.arange(0, BLOCK_E)
    ends = tl.load(offsets[0] + e * offsets[1], mask=e < E, other=rows)
    starts = tl.load(offsets[0] + (e - 1) * offsets[1], mask=(e > 0) & (e <= E), other=0)
    starts, ends = tl.maximum(starts, 0), tl.where(e <= E, tl.minimum(ends, rows), 0)
    blocks = tl.cdiv(tl.maximum(ends - starts, 0), BLOCK_M)
    place = tl.program_id(0) - (tl.cumsum(blocks) - blocks)
    chosen = (place >= 0) & (place < blocks)
    if tl.sum(chosen.to(tl.int32)) == 0:
        return
    expert = tl.sum(tl.where(chosen, e, 0)).to(tl.int64)
    row = tl.sum(tl.where(chosen, starts + place * BLOCK_M, 0)).to(tl.int64)
    M = tl.sum(tl.where(chosen, ends, 0)) - row
    first, base = tl.program_id(2).to(tl.int64) * BLOCK_N, expert * N
    own, end = (x[0] + row * x[1], x[1], x[2], None), tl.where(expert < E, base + N, 0)
    sums = _project(own, weight, base + first, M, end, K, FORM, BLOCK_M, BLOCK_N)
    n, m = (first + tl.arange(0, BLOCK_N))[:, None], tl.arange(0, BLOCK_M)[None, :]
    if bias is not None:
        sums += tl.load(bias[0] + (base + n) * bias[1], mask=base + n < end, other=0.0).to(
            tl.float32
        )
    result = tl.where(expert < E, sums, 0.0).to(out.dtype.element_ty)
    tl.store(out + (row + m) * N + n, result, mask=(n < N) & (m < M))


@triton.jit
def _columns(order: tl.tuple, k: tl.tensor, K: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the column of x that each code multiplies, and whether that lies in x."""
    columns = k
    if order is not None:
        columns = tl.load(order[0] + k * order[1], mask=k < K, other=-1).to(tl.int64)
    return columns, (columns >= 0) & (columns < K)


@Kernel
@triton.jit
def prepare(
    x: tl.tuple,
    order: tl.tuple,
    values: tl.tensor,
    blocks: tl.tensor,
    K: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (blocks of K, M). Gathers x into `values`, and quantizes it if they are bytes.

    `blocks` is then [blocks of K, M, 2]: each block's scale, and the sum of its quantized values.
    """
    block, m = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    k = block * BLOCK + tl.arange(0, BLOCK)
    columns, inside = _columns(order, k, K)
    row = tl.load(x[0] + m * x[1] + columns * x[2], mask=inside, other=0.0)
    if blocks is not None:
        is_fp8: tl.constexpr = values.dtype.element_ty == tl.uint8
        wide = row.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(wide)), 1e-25) / (448.0 if is_fp8 else 127.0)
        if is_fp8:
            row = to_fp8(wide / scale)
            total = tl.sum(from_fp8(row).to(tl.float32))
        else:
            row = tl.floor(wide / scale + 0.5).to(tl.int8)
            total = tl.sum(row.to(tl.float32))
        at = blocks + 2 * (block * tl.num_programs(1) + m)
        tl.store(at, scale + tl.sum(wide * 0.0))  # NaN, if a value is not finite
        tl.store(at + 1, total)
    tl.store(values + m * K + k, row, mask=k < K)


@Kernel
@triton.jit
def dequantize(
    weight: tl.tuple,
    order: tl.tuple,
    dense: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Grid: (blocks of N x blocks of K)."""
    TILE_K: tl.constexpr = FORM[2]
    place, across = tl.program_id(0).to(tl.int64), tl.cdiv(K, TILE_K)
    first, k = place // across * ROWS, place % across * TILE_K
    tile = _dequantized(weight, first, k, N, K, FORM, ROWS, dense.dtype.element_ty)
    n = (first + tl.arange(0, ROWS))[:, None]
    columns, inside = _columns(order, (k + tl.arange(0, TILE_K))[None, :], K)
    tl.store(dense + n * K + columns, tile, mask=(n < N) & inside)
