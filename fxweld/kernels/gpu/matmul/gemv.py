"""Launches the GEMV over dense or prepacked weights. quant_gemv.py shares its helpers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.matmul import gemv_templates, tiles
from fxweld.kernels.gpu.matmul.pointwise import epilogue_argument, gating_arguments
from fxweld.kernels.gpu.runtime import mma
from fxweld.kernels.gpu.runtime.launching import compiler_options, strided
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Gating, Matmul

_ELEMENTWISE_BLOCK = 1024
_SHUFFLE_BLOCK_K = 128


class Fragments(NamedTuple):
    order: str  # the name of the weight's layout, into which x is shuffled too
    shuffled: Tensor  # [32, padded K]


def launch(
    target: Target,
    form: tiles.Form,
    m: Matmul,
    weights: Sequence[Tensor],
    partials: Tensor,
    outs: Sequence[Tensor],
    tile: tiles.Tile | None = None,
    fragments: Fragments | None = None,
) -> None:
    """outs[i] = projections[i](x), or with a gating, outs[0] = gating(gate(x), up(x))."""
    rows, k = m.x.shape
    if not outs[0].numel():
        return
    shape = tiles.shape_of(target, form, m)
    tile, grid = tiling(target, shape, tile, partials.numel(), outs)
    operands = strided(m.x), strided(weights[0])
    if fragments:
        padded = fragments.shuffled.shape[1]
        gemv_templates.shuffle[padded // _SHUFFLE_BLOCK_K, cdiv(rows, 16)](
            operands[0], fragments.shuffled, rows, k, _SHUFFLE_BLOCK_K, fragments.order
        )
        operands, k = ((fragments.shuffled,), (weights[0],)), padded
    gemv_templates.gemv[grid](
        *operands,
        up_layer=m.gating and strided(weights[1]),
        partials=partials,
        K=k,
        FRAGMENTS=fragments and fragments.order,
        others=others_argument(m, outs, weights[1:]),
        SLICES=tile.slices,
        **result_arguments(m, outs[0]),
        **_tile_arguments(target, shape, tile),
    )
    add_partials(target, m, partials, grid[1], outs[0])


def launch_grouped(
    target: Target,
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    gating: Gating | None,
    out: Tensor,
    bias: Tensor | None = None,
) -> None:
    """Multiplies each row by the weights of its own expert. The weights are [experts, N, K]."""
    (rows, k), n = x.shape, out.shape[1]
    if not out.numel():
        return
    shape = tiles.Shape("gated experts" if gating else "experts", x.dtype, 16, n, k)
    tile = tiles.choose(target, shape).tile
    gemv_templates.grouped_gemv[cdiv(n, tile.block_n), 1, rows](
        *map(strided, (x, weights[0], weights[1] if gating else None, bias, offsets)),
        *(out, rows, len(offsets), n, k),
        **gating_arguments(gating),
        BLOCK_E=next_power_of_2(max(len(offsets), 1)),
        **_tile_arguments(target, shape, tile),
    )


def tiling(
    target: Target, shape: tiles.Shape, tile: tiles.Tile | None, floats: int, outs: Sequence[Tensor]
) -> tuple[tiles.Tile, tuple[int, int, int]]:
    """Chooses the tile and the grid of a launch, given the floats of scratch for partial sums."""
    widths = [out.shape[1] for out in outs]
    tile = tile or tiles.choose(target, shape).tile
    # K is not split for fused QKV, nor where symbolic weight sizes left no room for partial sums.
    splits = tile.splits if floats >= tiles.partials_size(tile, shape) and len(outs) == 1 else 1
    return tile, (cdiv(max(widths), tile.block_n), splits, len(widths))


def _tile_arguments(target: Target, shape: tiles.Shape, tile: tiles.Tile) -> dict[str, object]:
    return {
        "BLOCK_M": shape.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.step_bytes // shape.dtype.itemsize,
        "MMA": mma.form(target, shape.dtype),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **compiler_options(target),
    }


def others_argument(
    m: Matmul, outs: Sequence[Tensor], *tables: Sequence[Tensor]
) -> tuple[tuple[object, ...], ...] | None:
    """Lists the results, Ns, `tables` and any biases of the projections after the first."""
    if len(outs) == 1:
        return None
    biases = [p.bias for p in m.projections[1:] if p.bias is not None]
    present = (*tables, biases) if biases else tables
    return tuple(outs[1:]), tuple(out.shape[1] for out in outs[1:]), *map(tuple, present)


def result_arguments(m: Matmul, out: Tensor) -> dict[str, object]:
    """Returns the kernel's arguments for the bias, the gating, the epilogue and the output."""
    return {
        "out": out,
        "M": len(out),
        "N": out.shape[1],
        "bias": strided(m.projections[0].bias),
        "up_bias": m.gating and strided(m.projections[1].bias),
        "epilogue": epilogue_argument(m.epilogue),
        **gating_arguments(m.gating),
    }


def add_partials(target: Target, m: Matmul, partials: Tensor, splits: int, out: Tensor) -> None:
    if splits > 1:
        gemv_templates.add_partials[cdiv(out.shape[1], _ELEMENTWISE_BLOCK), len(out)](
            partials=partials,
            splits=splits,
            **result_arguments(m, out),
            BLOCK=_ELEMENTWISE_BLOCK,
            **compiler_options(target),
        )
