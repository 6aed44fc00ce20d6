"""ops/pointwise.py, routing.py and add_lora.py define these results. Arithmetic is in fp32.

A strided tensor arrives as (tensor, a stride for each axis). Results are contiguous.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.activations import activate, softplus
from fxweld.kernels.gpu.matmul.pointwise_templates import hyperbolic_tangent, load_vector
from fxweld.kernels.gpu.runtime.recording import Kernel


@triton.jit
def _elements(x: tl.tuple, shape: tl.tuple, i: tl.tensor, inside: tl.tensor) -> tl.tensor:
    offsets = i * 0
    for back in tl.static_range(len(shape)):
        offsets += i % shape[len(shape) - 1 - back] * x[len(shape) - back]
        i //= shape[len(shape) - 1 - back]
    return tl.load(x[0] + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _step(a: tl.tensor, b: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "add":
        result = a + b
    elif NAME == "sub":
        result = a - b
    elif NAME == "mul":
        result = a * b
    elif NAME == "div":
        result = tl.div_rn(a, b)
    elif NAME == "maximum":  # These two keep a NaN, as torch's do.
        result = tl.where((a > b) | (a != a), a, b)
    elif NAME == "minimum":
        result = tl.where((a < b) | (a != a), a, b)
    elif NAME == "neg":
        result = a * -1.0
    elif NAME == "exp":
        result = tl.exp(a)
    elif NAME == "erf":
        result = tl.erf(a)
    elif NAME == "tanh":
        result = hyperbolic_tangent(a)
    elif NAME == "sigmoid":
        result = tl.sigmoid(a)
    elif NAME == "softplus":
        result = softplus(a)
    elif NAME == "float32":
        result = a
    elif NAME == "float16":
        result = a.to(tl.float16).to(tl.float32)
    elif NAME == "bfloat16":
        result = a.to(tl.bfloat16).to(tl.float32)
    else:
        result = activate(a, NAME)[0]
    return result


@Kernel
@triton.jit
def pointwise(
    x: tl.tuple,
    second: tl.tuple,
    third: tl.tuple,
    fourth: tl.tuple,
    out: tl.tensor,
    shape: tl.tuple,
    count: tl.tensor,
    constants: tl.tuple,
    NAMES: tl.constexpr,
    FIRSTS: tl.constexpr,
    SECONDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The loop over the steps is unrolled, so each program becomes a kernel of its own."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values: tl.tuple = (
        _elements(x, shape, i, i < count),
        _elements(second, shape, i, i < count),
        _elements(third, shape, i, i < count),
        _elements(fourth, shape, i, i < count),
    )
    for step in tl.static_range(len(NAMES)):
        if NAMES[step] == "constant":
            result = tl.full((BLOCK,), constants[FIRSTS[step]], tl.float32)
        else:
            result = _step(values[FIRSTS[step]], values[SECONDS[step]], NAMES[step])
        values += (result,)
    tl.store(out + i, result.to(out.dtype.element_ty), mask=i < count)


@Kernel
@triton.jit
def route(
    logits: tl.tuple,
    weights: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens). Of equal logits the first wins, and a NaN beats any number."""
    token, e = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = load_vector((logits[0] + token * logits[1], logits[2]), e, e < EXPERTS)
    keys = tl.where(e < EXPERTS, tl.where(values == values, values, float("inf")), float("-inf"))
    ranks = tl.full((BLOCK,), COUNT, tl.int32)
    for rank in range(COUNT):
        best = tl.max(tl.where(ranks == COUNT, keys, float("-inf")))
        first = tl.min(tl.where((ranks == COUNT) & (keys == best), e, BLOCK))
        ranks = tl.where(e == first, rank, ranks)
    shares = tl.exp(values - tl.max(keys))
    total = tl.sum(tl.where(ranks < COUNT if NORMALIZE else e < EXPERTS, shares, 0.0))
    places = token * COUNT + ranks
    tl.store(weights + places, (shares / total).to(weights.dtype.element_ty), mask=ranks < COUNT)
    tl.store(ids + places, e.to(tl.int64), mask=ranks < COUNT)


@Kernel
@triton.jit(do_not_specialize=["choices"])
def dispatch(
    x: tl.tuple,
    ids: tl.tuple,
    rows: tl.tensor,
    offsets: tl.tensor,
    sorted_ids: tl.tensor,
    order: tl.tensor,
    choices: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (choices, and then experts). Each counts the choices that come before it."""
    own, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    others = tl.load(ids[0] + i * ids[1], mask=i < choices, other=-1)
    if own >= choices:
        expert = own - choices
        tl.store(offsets + expert, tl.sum(((others >= 0) & (others <= expert)).to(tl.int32)))
    else:
        chosen = tl.load(ids[0] + own * ids[1])
        earlier = (i < choices) & ((others < chosen) | ((others == chosen) & (i < own)))
        row = tl.sum(earlier.to(tl.int64))
        tl.store(sorted_ids + row, chosen)
        tl.store(order + row, own)
        for first in range(0, width, BLOCK):
            values = tl.load(x[0] + own // COUNT * x[1] + (first + i) * x[2], first + i < width)
            tl.store(rows + row * width + first + i, values, mask=first + i < width)


@Kernel
@triton.jit(do_not_specialize=["choices"])
def combine(
    x: tl.tuple,
    order: tl.tuple,
    weights: tl.tuple,
    out: tl.tensor,
    choices: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of the width)."""
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    column = tl.program_id(1) * BLOCK + i
    others = tl.load(order[0] + i * order[1], mask=i < choices, other=-1)
    sums = tl.zeros((BLOCK,), tl.float32)
    for choice in range(COUNT):
        row = tl.max(tl.where(others == token * COUNT + choice, i, -1))
        values = load_vector((x[0] + row * x[1], x[2]), column, (column < width) & (row >= 0))
        weight = tl.load(weights[0] + token * weights[1] + choice * weights[2])
        sums += values * weight.to(tl.float32)
    tl.store(out + token * width + column, sums.to(out.dtype.element_ty), mask=column < width)


@Kernel
@triton.jit
def shrink(
    x: tl.tuple,
    a: tl.tuple,
    low: tl.tensor,
    scales: tl.tuple,
    K: tl.tensor,
    FIRSTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (all the adapters' ranks, rows). Adapter i has the columns of `low` from FIRSTS[i]."""
    column, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    for i in tl.static_range(len(a)):
        if (column >= FIRSTS[i]) & (column < FIRSTS[i + 1]):
            sums = tl.zeros((BLOCK,), tl.float32)
            for first in range(0, K, BLOCK):
                k = first + tl.arange(0, BLOCK).to(tl.int64)
                weights = load_vector((a[i][0] + (column - FIRSTS[i]) * a[i][1], a[i][2]), k, k < K)
                sums += weights * load_vector((x[0] + row * x[1], x[2]), k, k < K)
            tl.store(low + row * FIRSTS[len(a)] + column, tl.sum(sums) * scales[i])


@Kernel
@triton.jit
def expand(
    low: tl.tensor,
    y: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    WIDTHS: tl.constexpr,
    FIRSTS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (blocks of the widest result, rows, adapters)."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, r = tl.program_id(1).to(tl.int64), tl.arange(0, RANK).to(tl.int64)
    for i in tl.static_range(len(b)):
        if tl.program_id(2) == i:
            has_n, has_r = n < WIDTHS[i], r < FIRSTS[i + 1] - FIRSTS[i]
            own = tl.load(low + row * FIRSTS[len(b)] + FIRSTS[i] + r, mask=has_r, other=0.0)
            places = b[i][0] + n[:, None] * b[i][1] + r[None, :] * b[i][2]
            weights = tl.load(places, mask=has_n[:, None] & has_r[None, :], other=0.0)
            sums = tl.sum(weights.to(tl.float32) * own[None, :], 1)
            sums += load_vector((y[i][0] + row * y[i][1], y[i][2]), n, has_n)
            tl.store(out[i] + row * WIDTHS[i] + n, sums.to(out[i].dtype.element_ty), mask=has_n)
