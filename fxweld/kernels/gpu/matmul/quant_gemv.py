"""Launches of the quantized templates. None allocates, synchronises, tunes or keeps state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from fxweld.kernels.gpu.matmul import gemv, quant_templates, tiles
from fxweld.kernels.gpu.runtime import mma
from fxweld.kernels.gpu.runtime.targets import Target

_ROUNDED_DTYPES = {"int8": torch.int8, "fp8": torch.uint8}
_WIDEST_BLOCK = 128
_DEQUANTIZED_TILE = 8, 256


def _weight(layer: Any, rows: slice = slice(None)) -> tuple[Any, ...]:
    codes, scales = layer.codes[rows].view(torch.uint8), layer.scales[rows]
    weight = codes, codes.stride(0), scales, scales.stride(0), codes.shape[1]
    if layer.zeros is None:
        return weight
    return *weight, layer.zeros[rows].view(torch.uint8), layer.zeros.stride(0)


def are_alike(layers: Sequence[Any]) -> bool:
    return gemv.are_alike(layers) and layers[0].order is None


def _prepared(x: Tensor, layer: Any, block: int, space: Tensor) -> tuple[Any, ...]:
    """x in the layer's order and type."""
    if (layer.order is None and layer.activations is None) or not x.numel():
        return x, *x.stride(), None
    rows, depth = x.shape
    values = space.view(_ROUNDED_DTYPES.get(layer.activations, x.dtype))[: x.numel()].view(x.shape)
    blocks = None
    if layer.activations:
        blocks = space[x.numel() :][: 2 * rows * cdiv(depth, block)].view(-1, rows, 2)
    quant_templates.prepare[cdiv(depth, block), rows](
        gemv.strided(x), gemv.strided(layer.order), values, blocks, depth, block, num_warps=1
    )
    return values, *values.stride(), blocks


def _step(target: Target, longest: int, layer: Any, rounding: str | None) -> int:
    """Of K. E4M3 that is widened by hand takes about twice the registers of an integer code."""
    step = min(longest, layer.group or _WIDEST_BLOCK) if rounding else longest
    if rounding == "fp8":
        return step if mma.is_native(target, "fp8") else min(step, _WIDEST_BLOCK // 4)
    return max(step // 2, 32) if layer.encoding == "fp8" else step


def stream(
    target: Target,
    x: Tensor,
    layers: Sequence[Any],
    gating: gemv.Gating | None,
    scratch: Tensor,
    out: Tensor,
    *,
    tile: tiles.Tile | None = None,
    tail: Any = None,
    siblings: gemv.Siblings = (),
) -> None:
    """As `gemv.stream`, for layers of ops/quant_linear.py. Each has a share of the scratch for
    its view of x, and the partial sums follow."""
    (rows, depth), features = x.shape, out.shape[1]
    if not out.numel():
        return
    form = tiles.quantized_form(layers[0].encoding, gated=bool(gating))
    shape = tiles.Shape(form, x.dtype, tiles.row_block(target, rows), features, depth)
    *spaces, partials = scratch.tensor_split(
        [(i + 1) * tiles.prepared_size(rows, depth) for i in range(len(layers))]
    )
    tile, grid = gemv.tiling(target, shape, tile, partials.numel(), siblings)
    operands, forms = [], []
    for layer, space in zip(layers, spaces, strict=True):
        rounding = layer.activations if depth else None
        step = _step(target, tile.step_bytes // x.dtype.itemsize, layer, rounding)
        operands += [_prepared(x, layer, step, space), _weight(layer)]
        forms.append((layer.encoding, layer.group, step, mma.form(target, rounding or x.dtype)))
    epilogue = gemv.epilogue_of(layers, gating, tail, out)
    addresses = (filter(torch.is_tensor, _weight(layer)) for layer, _ in siblings)
    tables = zip(*addresses, strict=True)
    quant_templates.quant_stream[grid](
        *(*operands, None, None)[:4],
        partials=partials,
        K=depth,
        siblings=gemv.siblings_argument(siblings, *tables),
        **epilogue,
        FORM=forms[0],
        UP_FORM=forms[-1],
        BLOCK_M=shape.block_m,
        BLOCK_N=tile.block_n,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **gemv.compiler_options(target),
    )
    gemv.add_partials(target, partials, grid[1], epilogue)


def by_library(x: Tensor, layer: Any, dense: Tensor, out: Tensor) -> None:
    depth, features = x.shape[1], out.shape[1]
    if len(dense) < depth:
        raise ValueError("dense is too small")
    most = len(dense) // depth if depth else features
    # Whole multiples keep each chunk's columns of `out` aligned.
    chunk = most // 64 * 64 if 64 < most < features else max(most, 1)
    for first in range(0, features, chunk):
        rows, count = slice(first, first + chunk), min(chunk, features - first)
        weight = dense[: count * depth].view(count, depth)
        blocks = cdiv(count, _DEQUANTIZED_TILE[0]) * cdiv(depth, _DEQUANTIZED_TILE[1])
        if blocks:
            quant_templates.dequantize[(blocks,)](
                *(_weight(layer, rows), gemv.strided(layer.order), weight, count, depth),
                *(layer.encoding, layer.group, *_DEQUANTIZED_TILE),
            )
        bias = None if layer.bias is None else layer.bias[rows]
        gemv.by_library(x, gemv.Layer(weight, bias), out[:, rows])
