"""Where one pass over a weight runs, on our kernel or the library's, and its scratch there."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxweld import torch_private
from fxweld.kernels import cpu
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.ops.quant_linear import Layer
from fxweld.shapes import SMALL_M, Buffer, has_contiguous_axis, row_count
from fxweld.torch_private import known

EVERY_ROW_COUNT = 2**62


class Route(NamedTuple):
    scratch: Any  # floats: the shuffled activation on a CPU, split-K partial sums on a GPU
    band: int
    untuned: str | None = None  # the GPU's name, if its table lacks the shape
    activations: str | None = None  # what x is rounded to


def _target(x: Tensor, invariant: bool) -> targets.Target | None:
    target = targets.target_of(x.device)
    return target and replace(target, invariant=invariant)


def route(x: Tensor, weight: Tensor, form: tiles.Form = "plain", invariant: bool = False) -> Route:
    target = _target(x, invariant)
    rows = row_count(x)
    if target is not None:
        return _on_gpu(target, rows, form, weight.dtype, *weight.shape)
    scratch = cpu.staging_size(rows, weight.shape[1])
    if form != "packed" and not has_contiguous_axis(weight):
        return Route(scratch, band=0)
    return Route(scratch, _band_on_cpu(x.dtype))


def quantized_route(
    x: Tensor, layer: Layer, depth: Any, gated: bool = False, invariant: bool = False
) -> Route:
    target, rows = _target(x, invariant), row_count(x)
    if target is None:
        scratch = cpu.staging_size(rows, depth, cpu.QUANT_PADDING)
        route = Route(scratch, _band_on_cpu(x.dtype))
    else:
        form = tiles.quantized_form(layer.encoding, gated)
        route = _on_gpu(target, rows, form, x.dtype, layer.codes.shape[0], depth)
        prepared = tiles.prepared_size(
            min(rows, SMALL_M) if isinstance(rows, int) else SMALL_M, depth
        )
        # Gate and up may each need a view of x of their own.
        route = route._replace(scratch=route.scratch + (1 + gated) * prepared)
    # No CPU multiplies fp8, and the library's matmul takes x as it is.
    rounds = (target or layer.activations == "int8") and not known(rows > route.band)
    return route._replace(activations=layer.activations if rounds else None)


def _band_on_cpu(dtype: torch.dtype) -> int:
    """Where torch has only a scalar matmul, band after band of ours is several times faster."""
    return SMALL_M if torch_private.library_is_native(dtype) else EVERY_ROW_COUNT


def _on_gpu(
    target: targets.Target, rows: Any, form: tiles.Form, dtype: torch.dtype, *sizes: Any
) -> Route:
    if known(rows > SMALL_M):
        return Route(0, SMALL_M)
    if not all(isinstance(size, int) for size in sizes):
        return Route(0, SMALL_M, target.name)
    scratch, band, untuned = 0, 0, None
    for block in [tiles.row_block(target, rows)] if isinstance(rows, int) else tiles.ROW_BLOCKS:
        shape = tiles.Shape(form, dtype, block, *sizes)
        tile, library_wins = tiles.choose(target, shape)
        if library_wins:
            return Route(scratch, band, untuned)
        scratch, band = max(scratch, tiles.partials_size(tile, shape)), block
        untuned = untuned if shape.key in tiles.table(target) else target.name
    return Route(scratch, band, untuned)


def scratch_for(*routes: Route) -> Buffer:
    return Buffer((functools.reduce(torch.sym_max, (r.scratch for r in routes)),), torch.float32)


def may_pass(x: Tensor, band: int) -> bool:
    return band < EVERY_ROW_COUNT and not known(row_count(x) <= band)


def note(x: Tensor, band: int, *routes: Route) -> str | None:
    rows = row_count(x)
    if band == 0 or known(rows > band):
        return "the library's matmul"
    remarks = [f"untuned on {name}" for name in {r.untuned for r in routes} if name]
    if may_pass(x, band):
        remarks.append(f"the library's matmul above {band} rows")
    return "; ".join(remarks) or None
