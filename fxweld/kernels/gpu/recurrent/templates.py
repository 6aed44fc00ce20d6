"""One token of a short convolution, Gated DeltaNet or Mamba-2. ops/ defines the results.

A strided tensor arrives as (tensor, a stride for each axis), and an absent one as None.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.activations import activate, softplus
from fxweld.kernels.gpu.runtime.recording import Kernel


@triton.jit
def _channels(x: tl.tuple, batch: tl.tensor, c: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x[0] + batch * x[1] + c * x[2], mask=inside, other=0.0).to(tl.float32)


@Kernel
@triton.jit
def causal_conv(
    x: tl.tuple,
    x_gate: tl.tuple,
    state: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    gate: tl.tuple,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = c < CHANNELS
    newest = _channels(x, batch, c, inside)
    if x_gate is not None:
        newest *= _channels(x_gate, batch, c, inside)
    carried = newest.to(out.dtype.element_ty)
    slots, taps = state[0] + batch * state[1] + c * state[2], weight[0] + c * weight[1]
    total = tl.zeros((BLOCK,), tl.float32)
    for age in tl.static_range(SLOTS + 1):
        if age < TAPS:
            tap = tl.load(taps + (TAPS - 1 - age) * weight[3], mask=inside, other=0.0)
            total += carried.to(tl.float32) * tap.to(tl.float32)
        if age < SLOTS:
            older = tl.load(slots + (SLOTS - 1 - age) * state[3], mask=inside, other=0.0)
            # The compiler may give a slot's load and its store to different threads.
            tl.debug_barrier()
            tl.store(slots + (SLOTS - 1 - age) * state[3], carried, mask=inside)
            carried = older
    if bias is not None:
        total += tl.load(bias[0] + c * bias[1], mask=inside, other=0.0).to(tl.float32)
    if SILU:
        total = activate(total, "silu")[0]
    if gate is not None:
        total *= _channels(gate, batch, c, inside)
    tl.store(out + batch * CHANNELS + c, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _head(
    x: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    i: tl.tensor,
    WIDTH: tl.constexpr,
    eps: tl.tensor,
) -> tl.tensor:
    place = x[0] + batch * x[1] + head * x[2] + i * x[3]
    values = tl.load(place, mask=i < WIDTH, other=0.0).to(tl.float32)
    if eps is not None:
        values /= tl.sqrt(tl.sum(values * values) + eps)
    return values


@Kernel
@triton.jit
def gated_delta(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    g: tl.tuple,
    beta: tl.tuple,
    log_rate: tl.tuple,
    g_bias: tl.tuple,
    state: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    SIGMOID: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program has some columns of one head's state, which depend on no others."""
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // HEADS, row % HEADS
    k, v = tl.arange(0, BLOCK_K), tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    log_decay = tl.load(g[0] + batch * g[1] + head * g[2]).to(tl.float32)
    if log_rate is not None:
        log_decay += tl.load(g_bias[0] + head * g_bias[1]).to(tl.float32)
        rate = tl.exp(tl.load(log_rate[0] + head * log_rate[1]).to(tl.float32))
        log_decay = -rate * softplus(log_decay)
    step = tl.load(beta[0] + batch * beta[1] + head * beta[2]).to(tl.float32)
    if SIGMOID:
        step = tl.sigmoid(step)
    keys = _head(key, batch, head // GROUP, k, K, eps)[:, None]
    places, inside = state + (row * K + k[:, None]) * V + v, (k[:, None] < K) & (v < V)
    tile = tl.load(places, mask=inside, other=0.0) * tl.exp(log_decay)
    delta = (_head(value, batch, head, v, V, None) - tl.sum(tile * keys, 0)) * step
    tile = tl.where(inside, tile + keys * delta, 0.0)
    tl.store(places, tile, mask=inside)
    result = scale * tl.sum(tile * _head(query, batch, head // GROUP, k, K, eps)[:, None], 0)
    tl.store(out + row * V + v, result.to(out.dtype.element_ty), mask=v < V)


@Kernel
@triton.jit
def selective_update(
    x: tl.tuple,
    dt: tl.tuple,
    rate: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    state: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """A program has some rows of one head's state, which depend on no others."""
    own = tl.program_id(0).to(tl.int64)
    batch, head = own // HEADS, own % HEADS
    r, n = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_WIDTH)
    steps = _head(dt, batch, head, r, ROWS, None)
    decays = tl.exp(steps * tl.load(rate[0] + head * rate[1]).to(tl.float32))
    inputs = steps * _head(x, batch, head, r, ROWS, None)
    places = state + (own * ROWS + r[:, None]) * WIDTH + n
    inside = (r[:, None] < ROWS) & (n < WIDTH)
    tile = tl.load(places, mask=inside, other=0.0) * decays[:, None]
    tile += inputs[:, None] * _head(b, batch, head // GROUP, n, WIDTH, None)
    tl.store(places, tile, mask=inside)
    products = tl.where(inside, tile * _head(c, batch, head // GROUP, n, WIDTH, None), 0.0)
    tl.store(out + own * ROWS + r, tl.sum(products, 1).to(out.dtype.element_ty), mask=r < ROWS)
