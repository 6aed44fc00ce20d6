"""The test cases of the matmuls over dense and prepacked weights."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxweld.activations import ACTIVATIONS
from fxweld.checks import DTYPES
from fxweld.formats import FORMATS
from fxweld.formats.layouts import layout_for
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Gating
from fxweld.ops import matmul
from fxweld.proof import simulation
from fxweld.proof.op_info import Case, Context, OpInfo, Sizes, TensorFactory, replanning
from fxweld.weights.prepack import prepack


class Size(NamedTuple):
    rows: int
    out_features: int
    in_features: int
    # "plain" is contiguous and has no bias. The others have biases and strided operands.
    layout: str = "plain"


# No tile divides most of these. They lie on both sides of the small-M threshold, and two are empty.
EDGE_SIZES = (
    Size(1, 67, 72, "sliced"),
    Size(5, 20, 300, "transposed"),
    Size(17, 33, 130, "sliced"),
    Size(32, 16, 64),
    Size(33, 19, 24, "transposed"),
    Size(0, 16, 8),
    Size(2, 5, 0, "sliced"),
)
TILE_COUNT = len(tiles.TILES + tiles.SLICED_TILES)


def forcing(index: int, splits: int) -> Context:
    """Makes every launch take its candidate tile of this index, whatever the table says."""

    def choose(target: targets.Target, shape: tiles.Shape) -> tiles.Entry:
        candidates = tiles.candidates(target, shape)
        tile = replace(candidates[min(index, len(candidates) - 1)], splits=splits)
        return tiles.Entry(tile, fallback_wins=False)

    return replanning(mock.patch.object(tiles, "choose", choose))


SPLITTING = functools.partial(forcing, 1, splits=2)


def across_dtypes(sizes: Iterable[Sizes], device: torch.device) -> Iterator[Case]:
    """Pairs each size with every dtype, or under the slow interpreter with one dtype in turn."""
    if simulation.is_active():
        return map(Case, sizes, itertools.cycle(DTYPES))
    return itertools.starmap(Case, itertools.product(sizes, DTYPES))


def _cases(device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        yield from (Case(size, dtype) for size in EDGE_SIZES)
        if not simulation.is_active():
            yield Case(Size(3, 1000, 4096), dtype)
        if targets.target_of(device) is not None:
            for index, splits in zip(range(TILE_COUNT), itertools.cycle(tiles.SPLITS)):
                size = Size(3 if index % 2 else 20, 80, 528)
                yield Case(size, dtype, functools.partial(forcing, index, splits))


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    precisions = [(dtype, False) for dtype in DTYPES] + [(torch.float32, True)]
    choices = [functools.partial(forcing, index, 2) for index in range(TILE_COUNT)]
    for (dtype, tf32), rows, choice in itertools.product(precisions, tiles.ROW_BLOCKS, choices):
        yield Case(Size(rows, 256, 512), dtype, choice, tf32)
    # Strides and alignment specialise a kernel too.
    yield from (Case(size, torch.bfloat16, choices[0]) for size in EDGE_SIZES)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, **settings: Any) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, inner, **settings) for _ in range(2))
        self.down = nn.Linear(inner, width, **settings)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def two_linears(width: int, inner: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), nn.Linear(inner, width, bias=False))


def _linear(size: Size, make: TensorFactory) -> tuple[Tensor, Tensor, Tensor | None]:
    x = make.matrix(size.rows, size.in_features)
    return x, make.weight(size.out_features, size.in_features), make.bias(size.out_features)


def _packed_linear(size: Size, make: TensorFactory) -> tuple[object, ...]:
    x, weight, bias = _linear(size, make)
    return x, layout_for(weight).pack(weight), weight, bias


_CLAMPS = {
    "plain": (None, None),
    "sliced": ([1.5, 0.0, -math.inf, 1.0], None),
    "transposed": (None, [-1.0, 0.5, -0.5, 2.0]),
}


def gating_for(layout: str, rows: int) -> Gating:
    """Picks the activation by the row count, so that the test cases cover every activation."""
    return Gating(list(ACTIVATIONS)[rows % 7 % len(ACTIVATIONS)], *_CLAMPS[layout])


def _gated_mlp(size: Size, make: TensorFactory) -> tuple[object, ...]:
    rows, out_features, in_features, layout = size
    shapes = (out_features, in_features), (out_features, in_features), (in_features, out_features)
    weights, biases = [make.weight(*s) for s in shapes], [make.bias(s[0]) for s in shapes]
    return make.matrix(rows, in_features), *weights, *biases, *gating_for(layout, rows)


def _packed_gated_mlp(size: Size, make: TensorFactory) -> tuple[object, ...]:
    m = matmul.GATED_MLP.read(*_gated_mlp(size, make))
    packed = [p._replace(weight=FORMATS["prepacked"].pack(p.weight[0])) for p in m.projections]
    return matmul.PACKED_GATED_MLP.flatten(m._replace(projections=packed))


_SHARED = _cases, _compile_cases, SPLITTING
LINEAR = OpInfo(matmul.LINEAR.op, matmul.LINEAR.reference, _linear, *_SHARED, two_linears)
PACKED_LINEAR = OpInfo(
    matmul.PACKED_LINEAR.op,
    matmul.PACKED_LINEAR.reference,
    _packed_linear,
    *_SHARED,
    two_linears,
    prepare=lambda model: prepack(model, layers="*"),
)
GATED_MLP = OpInfo(matmul.GATED_MLP.op, matmul.GATED_MLP.reference, _gated_mlp, *_SHARED, Mlp)
PACKED_GATED_MLP = replace(
    PACKED_LINEAR,
    op=matmul.PACKED_GATED_MLP.op,
    reference=matmul.PACKED_GATED_MLP.reference,
    arguments=_packed_gated_mlp,
    layer=Mlp,
)
