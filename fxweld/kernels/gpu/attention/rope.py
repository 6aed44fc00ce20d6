"""Launches the rotary embedding. ops/rotary.py defines its result."""

import math
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.attention import rope_templates
from fxweld.kernels.gpu.runtime.launching import strided

# One program rotates about so many elements, or up to the most if that gives it all of the key.
_TILE_ELEMENTS, _MOST_ELEMENTS = 512, 2048


def _broadcast(table: Tensor) -> tuple[Tensor | int, ...]:
    return table, *(step * (n != 1) for n, step in zip(table.shape, table.stride(), strict=True))


def rotate(a: Any, query_out: Tensor, key_out: Tensor) -> None:
    """`a` is the `Arguments` of ops/rotary.py, which the kernels may not import."""
    shapes = [tuple(x.shape[:3]) for x in (a.query, a.key)]
    rows, head_dim = max(map(math.prod, shapes)), a.query.shape[3]
    places = None
    if a.keys is not None:
        source = strided(a.positions) or (a.length, 0)
        places = *source, a.keys.shape[2]
    block = next_power_of_2(max(head_dim, 1))
    height = max(_TILE_ELEMENTS // block, 1)
    appends, key_rows = a.keys is not None and a.positions is None, math.prod(shapes[1])
    # The length may advance only where no other program is still to read it.
    advances = appends and 0 < key_rows <= _MOST_ELEMENTS // block
    height = max(height, next_power_of_2(key_rows)) if advances else height
    if rows:
        rope_templates.rotate[cdiv(rows, height), 2](
            *map(strided, (a.query, a.key)),
            *(shape if all(shape) else (0, 1, 1) for shape in shapes),
            *map(strided, (a.query_norm, a.key_norm, query_out, key_out)),
            *map(_broadcast, (a.cos, a.sin)),
            *map(strided, (a.value, a.keys, a.values)),
            *(places, float(a.eps), float(a.offset)),
            FORM=(head_dim, a.cos.shape[3], a.interleaved),
            APPENDS=a.positions is None,
            ADVANCES=advances,
            VALUE_DIM=0 if a.keys is None else a.value.shape[3],
            ROWS=height,
            BLOCK=block,
        )
    if appends and not advances:
        a.length.add_(a.key.shape[2])
