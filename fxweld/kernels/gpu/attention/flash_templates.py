"""Attention with an online softmax, in up to three launches. flash_tiles.py has the tile.

    schedule    reads a prompt's mask, and lists the key blocks that each tile can see
    attend      a program: one tile of rows, over its share of those blocks

                          keys, in blocks of BLOCK_N
        BLOCK_M rows    [ ...... ###### ###### ...... ###### ###### ]
                                 \\--- split 0 /        \\--- split 1 /

    merge       where the keys were split: adds the partial results in order

A decode step's mask is a few rows. So each program scans them itself for the first and the last
visible block, which saves a launch and leaves a loop whose addresses are known ahead.

Which keys count is decided on the device, so a replayed graph follows a mask that has changed.
A tensor arrives as (pointer, four strides); along an axis that it broadcasts, the stride is 0.
"""

import triton
import triton.language as tl

from fxweld.kernels.gpu.matmul.pointwise_templates import hyperbolic_tangent
from fxweld.kernels.gpu.runtime.mma import mma
from fxweld.kernels.gpu.runtime.recording import Kernel

_LOWEST = tl.constexpr(-3.4028234663852886e38)
# A program of a decode step reads this many entries of the mask at a time.
_DECODE_SCAN = tl.constexpr(1024)


@triton.jit
def _locate(
    program: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Returns the program's batch, KV head and two tiles, and each row's head, token and mask."""
    query_tiles, head_tiles = tl.cdiv(tokens, SLOTS), tl.cdiv(group, HEADS)
    query_tile = query_tiles - 1 - program % query_tiles
    head_tile = program // query_tiles % head_tiles
    kv_head = program // query_tiles // head_tiles % kv_heads
    batch = program // query_tiles // head_tiles // kv_heads
    row = tl.arange(0, BLOCK_M)
    member, token = head_tile * HEADS + row % HEADS, query_tile * SLOTS + row // HEADS
    valid = (member < group) & (token < tokens) & (row < HEADS * SLOTS)
    return batch, kv_head, head_tile, query_tile, kv_head * group + member, token, valid


@triton.jit
def _rows(tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, position: tl.tensor) -> tl.tensor:
    return (
        tensor[0]
        + tl.cast(batch, tl.int64) * tensor[1]
        + tl.cast(head, tl.int64) * tensor[2]
        + tl.cast(position, tl.int64) * tensor[3]
    )


@triton.jit
def _columns(
    rows: tl.tensor,
    valid: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    end: tl.tensor,
) -> tl.tensor:
    """Loads [rows, COUNT] from column `first` on, with zeros in the padding."""
    column = (first + tl.arange(0, COUNT))[None, :]
    return tl.load(rows[:, None] + column.to(tl.int64) * stride, valid[:, None] & (column < end), 0)


@triton.jit
def _additive(entries: tl.tensor, fill: tl.tensor) -> tl.tensor:
    if entries.dtype == tl.int8:
        entries = tl.where(entries != 0, 0.0, fill)
    return entries.to(tl.float32)


@triton.jit
def _scanned(
    rows: tl.tensor,
    valid: tl.tensor,
    token: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    fill: tl.tensor,
    CAUSAL: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Loads the mask as additive, with -inf where no key counts. A NaN is visible."""
    key = (first + tl.arange(0, COUNT))[None, :]
    entries = _additive(_columns(rows, valid, stride, first, COUNT, keys), fill)
    counts = valid[:, None] & (key < keys)
    if CAUSAL:
        counts &= key <= token[:, None]
    return tl.where(counts, tl.where(entries != entries, 0.0, entries), -float("inf"))


@triton.jit
def _needs_all(highest: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """In a row that is masked throughout with a finite value, hidden keys have all the weight."""
    return tl.max(((highest <= HIDDEN / 2) & (highest > -float("inf"))).to(tl.int32)) != 0


@Kernel
@triton.jit(do_not_specialize=["kv_heads", "group", "tokens"])
def schedule(
    mask: tl.tuple,
    lists: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    fill: tl.tensor,
    HIDDEN: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A list is its length, then the blocks. A length of -1 stands for every block."""
    batch, _, _, _, head, token, valid = _locate(
        tl.program_id(0), kv_heads, group, tokens, HEADS, SLOTS, ROWS
    )
    rows, blocks = _rows(mask, batch, head, token), tl.cdiv(keys, BLOCK_N)
    own = lists + tl.program_id(0).to(tl.int64) * (1 + blocks)
    count = tl.zeros((), tl.int32)
    highest = tl.full((ROWS,), -float("inf"), tl.float32)
    for first in range(0, blocks, BLOCKS):
        entries = _scanned(
            rows, valid, token, mask[4], first * BLOCK_N, keys, fill, CAUSAL, BLOCKS * BLOCK_N
        )
        highest = tl.maximum(highest, tl.max(entries, 1))
        seen = (tl.max(tl.reshape(tl.max(entries, 0), (BLOCKS, BLOCK_N)), 1) > HIDDEN).to(tl.int32)
        tl.store(own + count + tl.cumsum(seen, 0), first + tl.arange(0, BLOCKS), seen != 0)
        count += tl.sum(seen)
    tl.store(own, tl.where(_needs_all(highest, HIDDEN), -1, count))


@triton.jit
def _visible_blocks(
    rows: tl.tensor,
    valid: tl.tensor,
    token: tl.tensor,
    stride: tl.tensor,
    keys: tl.tensor,
    fill: tl.tensor,
    HIDDEN: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first block that any of these rows of the mask can see, and the end of them."""
    COUNT: tl.constexpr = _DECODE_SCAN // rows.shape[0]
    highest = tl.full((rows.shape[0], COUNT), -float("inf"), tl.float32)
    begin = tl.full(highest.shape, keys, tl.int32)
    end = tl.zeros(highest.shape, tl.int32)
    for first in range(0, keys, COUNT):
        entries = _scanned(rows, valid, token, stride, first, keys, fill, CAUSAL, COUNT)
        key, highest = (first + tl.arange(0, COUNT))[None, :], tl.maximum(highest, entries)
        begin = tl.where(entries > HIDDEN, tl.minimum(begin, key), begin)
        end = tl.where(entries > HIDDEN, key + 1, end)
    needs_all = _needs_all(tl.max(highest, 1), HIDDEN)
    first_block = tl.where(needs_all, 0, tl.min(begin) // BLOCK_N)
    return first_block, tl.cdiv(tl.where(needs_all, keys, tl.max(end)), BLOCK_N)


@triton.jit
def _keys_of_step(
    own_list: tl.tensor, listed: tl.tensor, step: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Returns the first key of the step's block."""
    if own_list is not None:
        step = tl.where(listed, tl.load(own_list + 1 + step, listed & (step < end), 0), step)
    return tl.multiple_of(step * BLOCK_N, BLOCK_N)


@triton.jit
def _parts(
    rows: tl.tensor,
    valid: tl.tensor,
    stride: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PART: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tuple:
    """Loads whole rows as two tiles, whose widths are powers of two, as Triton requires."""
    part = _columns(rows, valid, stride, 0, PART, HEAD_DIM)
    rest = part
    if REST > 0:
        rest = _columns(rows, valid, stride, PART, REST, HEAD_DIM)
    return part, rest


@triton.jit
def _normalised(
    totals: tl.tensor,
    weight: tl.tensor,
    row_max: tl.tensor,
    sink: tl.tensor,
    EMPTY_IS_NAN: tl.constexpr,
) -> tl.tensor:
    share = 1.0
    if sink is not None:
        highest = tl.maximum(row_max, sink)
        share = tl.exp(row_max - highest)
        weight = weight * share + tl.exp(sink - highest)
    if not EMPTY_IS_NAN:
        weight = tl.where(weight == 0, 1.0, weight)
    return totals * (share / weight)[:, None]


@Kernel
@triton.jit(do_not_specialize=["kv_heads", "group", "tokens"])
def attend(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    mask: tl.tuple,
    sinks: tl.tuple,
    out: tl.tuple,
    lists: tl.tuple,
    partials: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    fill: tl.tensor,
    IN_MEMORY: tl.constexpr,
    CAUSAL: tl.constexpr,
    HIDDEN: tl.constexpr,
    SCANNED_HEADS: tl.constexpr,
    SCANNED_ROWS: tl.constexpr,
    EMPTY_IS_NAN: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PART: tl.constexpr,
    REST: tl.constexpr,
    SLICE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    FULL_KV: tl.constexpr,
    SHARED_KV: tl.constexpr,
    K_AHEAD: tl.constexpr,
    V_IS_K: tl.constexpr,
    MMA: tl.constexpr,
) -> None:
    """Grid: (tiles, splits). `partials` is [rows of out, splits, VALUE_DIM + 2], or None.

    `lists` is the schedule, with its strides by batch, KV head, head tile and query tile.
    Without one, the program scans the mask, which differs among SCANNED_HEADS of its heads.
    With IN_MEMORY, `scale` and `cap` are pointers.
    """
    if IN_MEMORY:
        scale = tl.load(scale)
        if cap is not None:
            cap = tl.load(cap)
    batch, kv_head, head_tile, query_tile, head, token, valid = _locate(
        tl.program_id(0), kv_heads, group, tokens, HEADS, SLOTS, BLOCK_M
    )
    limit = keys
    if CAUSAL:
        limit = tl.minimum(keys, (query_tile + 1) * SLOTS)
    start, count, own_list, listed = 0, tl.cdiv(limit, BLOCK_N), None, None
    if mask is not None:
        mask_rows = _rows(mask, batch, head, token)
    if SCANNED_HEADS:
        row = tl.arange(0, SCANNED_ROWS)
        member, slot = head_tile * HEADS + row % SCANNED_HEADS, row // SCANNED_HEADS
        scanned = _rows(mask, batch, kv_head * group + member, slot)
        exists = (member < group) & (slot < tokens)
        start, stop = _visible_blocks(
            scanned, exists, slot, mask[4], keys, fill, HIDDEN, CAUSAL, BLOCK_N
        )
        count = tl.maximum(stop - start, 0)
    elif mask is not None:
        from_last = tl.program_id(0).to(tl.int64) % tl.cdiv(tokens, SLOTS)
        own_list = _rows(lists, batch, kv_head, head_tile) + from_last * lists[4]
        length = tl.load(own_list)
        listed = length >= 0
        count = tl.where(listed, length, count)
    steps = tl.cdiv(count, tl.num_programs(1))
    begin = start + tl.program_id(1) * steps
    end = tl.minimum(begin + steps, start + count)

    query_rows, lane = _rows(query, batch, head, token), tl.arange(0, BLOCK_N)
    if FULL_KV:
        q, q_rest = _parts(query_rows, valid, query[4], HEAD_DIM, PART, REST)
    if K_AHEAD:
        n = _keys_of_step(own_list, listed, begin, end, BLOCK_N) + lane
        next_k, next_rest = _parts(
            _rows(key, batch, kv_head, n), (n < keys) & (begin < end), key[4], HEAD_DIM, PART, REST
        )

    # The maximum is kept finite, because -inf - -inf is NaN.
    row_max = tl.full((BLOCK_M,), _LOWEST, tl.float32)
    weight = tl.zeros((BLOCK_M,), tl.float32)
    totals = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    # Counting from `begin` instead, Triton 3.8 loses the rows' alignment after a scan of the mask.
    for done in range(end - begin):
        step = begin + done
        first = _keys_of_step(own_list, listed, step, end, BLOCK_N)
        n = first + lane
        key_rows, value_rows = _rows(key, batch, kv_head, n), _rows(value, batch, kv_head, n)
        if not (SHARED_KV or V_IS_K):
            v = _columns(value_rows, n < keys, value[4], 0, BLOCK_V, VALUE_DIM)
        scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if FULL_KV:
            if K_AHEAD:
                k, k_rest = next_k, next_rest
                ahead = _keys_of_step(own_list, listed, step + 1, end, BLOCK_N) + lane
                next_k, next_rest = _parts(
                    _rows(key, batch, kv_head, ahead),
                    (ahead < keys) & (step + 1 < end),
                    key[4],
                    HEAD_DIM,
                    PART,
                    REST,
                )
            else:
                k, k_rest = _parts(key_rows, n < keys, key[4], HEAD_DIM, PART, REST)
            scores = mma(q, tl.trans(k), scores, MMA)
            if REST > 0:
                scores = mma(q_rest, tl.trans(k_rest), scores, MMA)
        else:
            for d in tl.range(0, HEAD_DIM, SLICE, num_stages=1):
                q_slice = _columns(query_rows, valid, query[4], d, SLICE, HEAD_DIM)
                k_slice = _columns(key_rows, n < keys, key[4], d, SLICE, HEAD_DIM)
                scores = mma(q_slice, tl.trans(k_slice), scores, MMA)
        if V_IS_K:
            v = k
        elif SHARED_KV:
            v = _columns(value_rows, n < keys, value[4], 0, BLOCK_V, VALUE_DIM)

        scores *= scale
        if cap is not None:
            scores = cap * hyperbolic_tangent(scores)
        if mask is not None:
            entries = _additive(_columns(mask_rows, valid, mask[4], first, BLOCK_N, keys), fill)
            scores = tl.where(entries <= fill, entries, scores + entries)
        counts = (n < keys)[None, :]
        if CAUSAL:
            counts &= n[None, :] <= token[:, None]
        scores = tl.where(counts, scores, -float("inf"))

        highest = tl.maximum(row_max, tl.max(scores, 1))
        kept, weights = tl.exp(row_max - highest), tl.exp(scores - highest[:, None])
        row_max, weight = highest, weight * kept + tl.sum(weights, 1)
        totals = mma(weights.to(v.dtype), v, totals * kept[:, None], MMA)

    column = tl.arange(0, BLOCK_V)[None, :]
    inside = valid[:, None] & (column < VALUE_DIM)
    if partials is None:
        sink = None
        if sinks is not None:
            sink = tl.load(_rows(sinks, batch, head, token), valid, 0).to(tl.float32)
        result = _normalised(totals, weight, row_max, sink, EMPTY_IS_NAN)
        out_rows = _rows(out, batch, head, token)[:, None]
        tl.store(out_rows + column, result.to(out[0].dtype.element_ty), inside)
    else:
        row = (batch.to(tl.int64) * kv_heads * group + head) * tokens + token
        own = partials + (row * tl.num_programs(1) + tl.program_id(1)) * (VALUE_DIM + 2)
        tl.store(own[:, None] + column, totals, inside)
        tl.store(own + VALUE_DIM, weight, valid)
        tl.store(own + VALUE_DIM + 1, row_max, valid)


@Kernel
@triton.jit(do_not_specialize=["heads", "tokens", "splits"])
def merge(
    partials: tl.tensor,
    sinks: tl.tuple,
    out: tl.tuple,
    heads: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    EMPTY_IS_NAN: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Grid: (rows of out, blocks of their columns)."""
    row, split = tl.program_id(0), tl.arange(0, SPLITS)
    batch, head, token = row // tokens // heads, row // tokens % heads, row % tokens
    own, valid = partials + (row.to(tl.int64) * splits + split) * (VALUE_DIM + 2), split < splits
    maxima = tl.load(own + VALUE_DIM + 1, valid, _LOWEST)
    row_max = tl.max(maxima, 0, keep_dims=True)
    shares = tl.exp(maxima - row_max)
    weight = tl.sum(shares * tl.load(own + VALUE_DIM, valid, 0), 0, keep_dims=True)
    first = tl.program_id(1) * BLOCK_V
    parts = _columns(own, valid, 1, first, BLOCK_V, VALUE_DIM)
    sink = None
    if sinks is not None:
        sink = tl.load(_rows(sinks, batch, head, token)).to(tl.float32)
    totals = tl.sum(shares[:, None] * parts, 0, keep_dims=True)
    result = _normalised(totals, weight, row_max, sink, EMPTY_IS_NAN)
    column = (first + tl.arange(0, BLOCK_V))[None, :]
    pointers = _rows(out, batch, head, token) + column
    tl.store(pointers, result.to(out[0].dtype.element_ty), column < VALUE_DIM)
