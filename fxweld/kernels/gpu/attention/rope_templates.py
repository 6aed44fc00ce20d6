"""The rotary embedding, with the norms before it and the cache's update. Arithmetic is in fp32.

A strided tensor arrives as (tensor, a stride for each axis), and an absent one as None.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.pointwise_templates import load_vector
from fxweld.kernels.gpu.runtime.recording import Kernel


@triton.jit
def _rows(shape: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """Returns the (batch, head, token) of this program's rows, and which of them exist."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    batch = row // shape[1] // shape[2]
    return batch, row % shape[1], row // shape[1] % shape[2], batch < shape[0]


@triton.jit
def _at(array: tl.tuple, rows: tl.tuple, column: tl.tensor) -> tl.tensor:
    start = rows[0] * array[1] + rows[1] * array[2] + rows[2] * array[3]
    return array[0] + start + column * array[4]


@triton.jit
def _load(array: tl.tuple, rows: tl.tuple, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    inside = rows[3] & (column < width)
    return tl.load(_at(array, rows, column), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(
    array: tl.tuple, rows: tl.tuple, column: tl.tensor, width: tl.tensor, values: tl.tensor
) -> None:
    inside = rows[3] & (column < width)
    tl.store(_at(array, rows, column), values.to(array[0].dtype.element_ty), mask=inside)


@triton.jit
def _slots(rows: tl.tuple, places: tl.tuple, APPENDS: tl.constexpr) -> tl.tuple:
    """Maps the rows to their cache slots. `places` is (positions or length, stride, capacity)."""
    slot = tl.load(places[0] + rows[2] * places[1], mask=rows[3], other=0)
    if APPENDS:
        slot += rows[2]
    fits = (slot >= 0) & (slot < places[2])
    tl.device_assert(fits | (rows[3] == 0), "a position is out of bounds for its cache")
    return rows[0], rows[1], slot, rows[3] & fits


@triton.jit
def _rotated(
    x: tl.tuple,
    norm: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    rows: tl.tuple,
    d: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    HEAD_DIM: tl.constexpr = FORM[0]
    WIDTH: tl.constexpr = FORM[1]
    if FORM[2]:
        leads, partner = d % 2 == 0, d ^ 1
    else:
        leads = d < WIDTH // 2
        partner = tl.where(leads, d + WIDTH // 2, d - WIDTH // 2)
    own, other = _load(x, rows, d, HEAD_DIM), _load(x, rows, partner, HEAD_DIM)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD_DIM + eps)
        own *= factor * (load_vector(norm, d, d < HEAD_DIM) + offset)
        other *= factor * (load_vector(norm, partner, partner < HEAD_DIM) + offset)
    rotated = own * _load(cos, rows, d, WIDTH)
    rotated += tl.where(leads, -other, other) * _load(sin, rows, d, WIDTH)
    return tl.where(d < WIDTH, rotated, own)


@Kernel
@triton.jit(debug=True)  # keeps the assertion
def rotate(
    query: tl.tuple,
    key: tl.tuple,
    query_shape: tl.tuple,
    key_shape: tl.tuple,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    query_out: tl.tuple,
    key_out: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    value: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    places: tl.tuple,
    eps: tl.tensor,
    offset: tl.tensor,
    FORM: tl.constexpr,
    APPENDS: tl.constexpr,
    ADVANCES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (blocks of rows, query or key). FORM is (head_dim, width of cos, interleaved)."""
    d = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    if tl.program_id(1) == 0:
        rows = _rows(query_shape, ROWS)
        result = _rotated(query, query_norm, cos, sin, rows, d, eps, offset, FORM)
        _store(query_out, rows, d, FORM[0], result)
    else:
        rows = _rows(key_shape, ROWS)
        result = _rotated(key, key_norm, cos, sin, rows, d, eps, offset, FORM)
        _store(key_out, rows, d, FORM[0], result)
        if keys is not None:
            slots = _slots(rows, places, APPENDS)
            _store(keys, slots, d, FORM[0], result)
            for first in tl.static_range(0, VALUE_DIM, BLOCK):
                part = _load(value, rows, first + d, VALUE_DIM)
                _store(values, slots, first + d, VALUE_DIM, part)
            if ADVANCES:
                length = tl.load(places[0], mask=tl.program_id(0) == 0)
                # All of this program's threads have then read the old length.
                tl.debug_barrier()
                tl.store(places[0], length + key_shape[2], mask=tl.program_id(0) == 0)
