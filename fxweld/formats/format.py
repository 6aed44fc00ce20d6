"""What a row of the table of formats provides.

A format multiplies in two ways. Its GEMV reads each weight once, and serves a small M. With more
rows, its GEMM falls back to ATen's matmul. On a GPU both are methods here. On a CPU the bindings in
kernels/cpu/matmul make the same choice, and a row only plans their scratch.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxweld.kernels import cpu
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Matmul, Projection, Weight
from fxweld.shapes import SMALL_M, Buffer, row_count, sym_max
from fxweld.torch_private import known

ANY_ROW_COUNT = 2**62


class Route(NamedTuple):
    """How one projection runs."""

    floats: int  # the scratch's size: the staged x on a CPU, and split-K partial sums on a GPU
    max_rows: int  # with more rows, the fallback multiplies
    untuned: str | None = None  # the GPU's name, if its tile table lacks the shape
    description: str | None = None  # how the report describes the weight
    gemm_rows: int = 0  # up to so many rows, the fallback is a kernel of ours and not ATen's


class Format(abc.ABC):
    has_gated_gemv = True  # whether one launch computes gate, up and their gating

    @abc.abstractmethod
    def pack(self, matrix: Tensor, group: int = 0) -> Weight:
        """Stores an [N, K] matrix in this format."""

    @abc.abstractmethod
    def dequantize(self, weight: Weight, in_features: int, dtype: torch.dtype) -> Tensor:
        """Undoes `pack`, in plain torch."""

    def matrix(self, target: Target | None, weight: Weight, k: int, space: Tensor) -> Tensor:
        """Works as `dequantize` does, but on a kernel, and allocates nothing beyond `space`."""
        return self.dequantize(weight, k, space.dtype)

    @abc.abstractmethod
    def check(self, p: Projection, x: Tensor, shape: tuple[int | str, int], prefix: str) -> None:
        """Raises unless the weight stands for a matrix of this shape that goes with x."""

    @abc.abstractmethod
    def route(self, target: Target | None, x: Tensor, p: Projection, k: int, gated: bool) -> Route:
        """Chooses the kernel and its scratch, with no guard. A target of None is the CPU."""

    @abc.abstractmethod
    def form(self, target: Target, m: Matmul) -> tiles.Form:
        """Names the GEMV that computes m's projections, or its gate and up, in the tile table."""

    def scratch(self, target: Target | None, m: Matmul, route: Route) -> dict[str, Buffer]:
        """The buffers that all of a matmul's projections share, by their names in the schema."""
        return {"scratch": Buffer((route.floats,), torch.float32)}

    def share_a_launch(self, projections: Sequence[Projection]) -> bool:
        """Whether they differ only in their addresses and rows, so that one GEMV serves all."""

        def traits(p: Projection) -> tuple[object, ...]:
            fields = (*p.weight, p.bias, p.activations)
            return tuple((f.dtype, f.stride()) if isinstance(f, Tensor) else f for f in fields)

        has_rows = all(p.out_features for p in projections)
        return has_rows and len(set(map(traits, projections))) == 1

    @abc.abstractmethod
    def gemv(
        self,
        target: Target,
        m: Matmul,
        scratch: Mapping[str, Tensor],
        outs: Sequence[Tensor],
        tile: tiles.Tile | None = None,
    ) -> None:
        """Computes m's projections, or with a gating its gate and up, in one launch."""

    @abc.abstractmethod
    def gemm(self, target: Target, m: Matmul, scratch: Mapping[str, Tensor], out: Tensor) -> None:
        """Computes m's one projection and its epilogue on a GPU, for any number of rows."""


def max_rows_on_cpu(dtype: torch.dtype) -> int:
    """Where ATen's matmul is scalar or emulated, our own kernels take any number of rows."""
    return SMALL_M if cpu.aten_is_faster(dtype) else ANY_ROW_COUNT


def route_on_gpu(
    target: Target, x: Tensor, form: tiles.Form, n: int, k: int, projections: int = 1
) -> Route:
    rows = row_count(x)
    if known(rows > SMALL_M):
        return Route(0, SMALL_M)
    if not (isinstance(n, int) and isinstance(k, int)):
        return Route(0, SMALL_M, target.name)
    floats, max_rows, untuned = 0, 0, None
    for block in [tiles.row_block(target, rows)] if isinstance(rows, int) else tiles.ROW_BLOCKS:
        shape = tiles.Shape(form, x.dtype, block, n, k, projections)
        tile, fallback_wins = tiles.choose(target, shape)
        if fallback_wins:
            break
        floats, max_rows = max(floats, tiles.partials_size(tile, shape)), block
        untuned = untuned if shape.key in tiles.table(target) else target.name
    return Route(floats, max_rows, untuned)


def joined(routes: Sequence[Route]) -> Route:
    """The route of projections that run in one op, share its scratch, and fall back together."""
    floats = routes[0].floats
    for route in routes[1:]:
        floats = sym_max(floats, route.floats)
    untuned = next(filter(None, (route.untuned for route in routes)), None)
    descriptions = dict.fromkeys(filter(None, (route.description for route in routes)))
    max_rows, gemm_rows = min(r.max_rows for r in routes), min(r.gemm_rows for r in routes)
    return Route(floats, max_rows, untuned, "; ".join(descriptions), gemm_rows)


def may_fall_back(x: Tensor, max_rows: int) -> bool:
    return max_rows < ANY_ROW_COUNT and not known(row_count(x) <= max_rows)
