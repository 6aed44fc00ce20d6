"""Launches of the attention templates. None allocates, synchronises, tunes or keeps state."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.attention import flash_templates as templates
from fxweld.kernels.gpu.attention import flash_tiles
from fxweld.kernels.gpu.attention.flash_tiles import AttentionTile
from fxweld.kernels.gpu.runtime import mma
from fxweld.kernels.gpu.runtime.launching import compiler_options

# `schedule` reads this many mask entries a step, and a program of `merge` adds this many columns.
_SCAN_ENTRIES, _MERGE_COLUMNS = 4096, 64


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    sinks: Tensor | None
    out: Tensor  # [batch, heads, tokens, value_dim], contiguous along the last


class Settings(NamedTuple):
    """The op's scalar arguments, which ops/attention.py defines."""

    scale: float | Tensor
    cap: float | Tensor | None
    fill: float | None
    causal: bool
    empty_is_nan: bool


def _strided(tensor: Tensor | None) -> tuple[Tensor | int, ...] | None:
    if tensor is None:
        return None
    strides = (
        stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.view(torch.int8) if tensor.dtype == torch.bool else tensor, *strides


def _is_ragged(mask: Tensor, keys: int) -> bool:
    """Triton loads whole vectors only where the address and the sizes are multiples of 16."""
    *outer, last = (stride * (n > 1) for n, stride in zip(mask.shape, mask.stride(), strict=True))
    return last != 1 or any(each % 16 for each in (mask.data_ptr(), keys, *outer))


def _hidden(dtype: torch.dtype) -> float:
    """These are the values of kHidden in cpu/attention/masks.h."""
    return -65504.0 if dtype == torch.float16 else -(2.0**29)


def attend(
    tile: AttentionTile, operands: Operands, settings: Settings, schedule: Tensor, partials: Tensor
) -> None:
    batch, heads, tokens, _ = operands.query.shape
    kv_heads, keys = operands.key.shape[1:3]
    if not operands.out.numel():
        return
    if operands.mask is not None:
        tile = replace(tile, ragged_mask=_is_ragged(operands.mask, keys))
    programs, rows = tile.programs(batch, kv_heads, tokens), batch * heads * tokens
    room = partials.numel() // (rows * (tile.value_dim + 2))
    splits = max(min(flash_tiles.key_splits(tile, programs, keys), room), 1)
    fill = -math.inf if settings.fill is None else float(settings.fill)
    lists, scanned_heads = None, 0
    if operands.mask is not None and tile.token_gen:
        scanned_heads = tile.heads_per_tile if operands.mask.shape[1] > 1 else 1
    elif operands.mask is not None:
        lists = _schedule(tile, operands, settings.causal, fill, schedule)
    shared_with_merge = {
        "sinks": _strided(operands.sinks),
        "out": _strided(operands.out),
        # Without keys there is no softmax to be NaN.
        "EMPTY_IS_NAN": settings.empty_is_nan and keys > 0,
        "VALUE_DIM": tile.value_dim,
    }
    options = compiler_options(tile.target)
    if tile.target.is_cdna and tile.mma_shape:  # WMMA has only one shape
        options["matrix_instr_nonkdim"] = tile.mma_shape[0]
    in_memory = isinstance(settings.scale, Tensor)
    templates.attend[programs, splits](
        *map(_strided, operands[:4]),
        lists=lists,
        partials=partials if splits > 1 else None,
        kv_heads=kv_heads,
        group=tile.group,
        tokens=tokens,
        keys=keys,
        scale=settings.scale if in_memory else float(settings.scale),
        cap=settings.cap,
        fill=fill,
        IN_MEMORY=in_memory,
        CAUSAL=settings.causal,
        HIDDEN=_hidden(tile.dtype),
        SCANNED_HEADS=scanned_heads,
        SCANNED_ROWS=next_power_of_2(max(scanned_heads * tile.tokens_per_tile, 1)),
        **shared_with_merge,
        HEAD_DIM=tile.head_dim,
        PART=tile.head_dim_parts[0],
        REST=tile.head_dim_parts[1],
        SLICE=tile.slice_width,
        HEADS=tile.heads_per_tile,
        SLOTS=tile.tokens_per_tile,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_V=tile.block_v,
        FULL_KV=tile.full_kv,
        SHARED_KV=tile.shared_kv,
        K_AHEAD=tile.double_buffer_k_only,
        V_IS_K=tile.mla_mode and tile.full_kv,
        MMA=mma.form(tile.target, tile.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **options,
    )
    if splits > 1:
        templates.merge[rows, cdiv(tile.value_dim, _MERGE_COLUMNS)](
            partials,
            heads=heads,
            tokens=tokens,
            splits=splits,
            **shared_with_merge,
            SPLITS=flash_tiles.MAX_SPLITS,
            BLOCK_V=_MERGE_COLUMNS,
        )


def _schedule(
    tile: AttentionTile, operands: Operands, causal: bool, fill: float, schedule: Tensor
) -> tuple[Tensor | int, ...]:
    """Lists the visible blocks once for all the tiles that share their rows of the mask."""
    assert operands.mask is not None
    tokens, (kv_heads, keys) = operands.query.shape[2], operands.key.shape[1:3]
    batch, by_head = operands.mask.shape[0], operands.mask.shape[1] > 1
    kv_heads, group, heads = (kv_heads, tile.group, tile.heads_per_tile) if by_head else (1, 1, 1)
    shape = batch, kv_heads, cdiv(group, heads), tile.query_tiles(tokens)
    size = 1 + cdiv(keys, tile.block_n)
    if schedule.numel() < math.prod(shape) * size:
        raise ValueError("workspace is too small")
    rows = next_power_of_2(heads * tile.tokens_per_tile)
    templates.schedule[(math.prod(shape),)](
        _strided(operands.mask),
        schedule,
        kv_heads,
        group,
        tokens,
        keys,
        fill,
        HIDDEN=_hidden(tile.dtype),
        CAUSAL=causal,
        HEADS=heads,
        SLOTS=tile.tokens_per_tile,
        ROWS=rows,
        BLOCK_N=tile.block_n,
        BLOCKS=max(_SCAN_ENTRIES // (rows * tile.block_n), 1),
        num_warps=8,
        **compiler_options(tile.target),
    )
    return schedule, *(size * math.prod(shape[i + 1 :]) * (shape[i] > 1) for i in range(4))
