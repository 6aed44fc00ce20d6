"""Launches of neighbour_templates.py. ops/fused.py and ops/rotary.py give the meaning."""

import math
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.attention import rope_templates
from fxweld.kernels.gpu.matmul.gemv import strided, tail_argument

_BLOCK = 1024
# Elements of a tile of rows to rotate.
_ROTATED = 512


def normalize(x: Tensor, norm: Any, out: Tensor) -> None:
    if x.numel():
        rope_templates.normalize[(len(x),)](
            *map(strided, (x, norm.weight, norm.bias)),
            *(out, x.shape[1], float(norm.eps), float(norm.offset), norm.centered),
            BLOCK=min(next_power_of_2(x.shape[1]), 4 * _BLOCK),
            num_warps=8,
        )


def apply_tail(out: Tensor, tail: Any) -> None:
    if tail is not None and out.numel():
        grid = len(out), cdiv(out.shape[1], _BLOCK)
        rope_templates.apply_tail[grid](out, *out.shape, tail_argument(tail), _BLOCK)


def _broadcast(table: Tensor) -> tuple[Any, ...]:
    return table, *(step * (n != 1) for n, step in zip(table.shape, table.stride(), strict=True))


def rotate(a: Any, query_out: Tensor, key_out: Tensor) -> None:
    shapes = [tuple(x.shape[:3]) for x in (a.query, a.key)]
    rows, depth = max(map(math.prod, shapes)), a.query.shape[3]
    places = None
    if a.keys is not None:
        source = strided(a.positions) or (a.length, 0)
        places = *source, a.keys.shape[2]
    block = next_power_of_2(max(depth, 1))
    height = max(_ROTATED // block, 1)
    if rows:
        rope_templates.rotate[cdiv(rows, height), 2](
            *map(strided, (a.query, a.key)),
            *(shape if all(shape) else (0, 1, 1) for shape in shapes),
            *map(strided, (a.query_norm, a.key_norm, query_out, key_out)),
            *map(_broadcast, (a.cos, a.sin)),
            *map(strided, (a.value, a.keys, a.values)),
            *(places, float(a.eps), float(a.offset)),
            FORM=(depth, a.cos.shape[3], a.interleaved),
            FOLLOWS=a.positions is None,
            VALUE_DEPTH=0 if a.keys is None else a.value.shape[3],
            ROWS=height,
            BLOCK=block,
        )
    if a.keys is not None and a.positions is None:
        # Apart, because every program reads it.
        a.length.add_(a.key.shape[2])
