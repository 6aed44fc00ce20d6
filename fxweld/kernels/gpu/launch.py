"""Launches of the templates. None allocates, synchronises, tunes or keeps state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from fxweld.kernels.gpu import mma, templates, tiles
from fxweld.kernels.gpu.targets import Target

_ELEMENTWISE_BLOCK = 1024
_SHUFFLE_DEPTH = 128


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Gating(NamedTuple):
    activation: str
    gate_ramp: Sequence[float] | None
    up_ramp: Sequence[float] | None


class Fragments(NamedTuple):
    order: str  # the weight's; x is shuffled into the same
    shuffled: Tensor  # [32, padded K]


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def gating_arguments(gating: Gating | None) -> dict[str, Any]:
    activation, *ramps = gating or (None, None, None)
    gate_ramp, up_ramp = (ramp and tuple(map(float, ramp)) for ramp in ramps)
    return {"ACTIVATION": activation, "gate_ramp": gate_ramp, "up_ramp": up_ramp}


def compiler_options(target: Target) -> dict[str, int]:
    """Left to itself, ptxas spills to reach an occupancy that shared memory rules out anyway."""
    return {} if target.is_amd else {"maxnreg": 255}


def stream(
    target: Target,
    x: Tensor,
    layers: Sequence[Layer],
    gating: Gating | None,
    scratch: Tensor,
    out: Tensor,
    *,
    fragments: Fragments | None = None,
    tile: tiles.Tile | None = None,
) -> None:
    """out = layer(x), or gating(gate(x), up(x)), for at most 32 rows."""
    (rows, depth), features = x.shape, out.shape[1]
    if not out.numel():
        return
    form: tiles.Form = "gated" if gating else "packed" if fragments else "plain"
    shape = tiles.Shape(form, x.dtype, tiles.row_block(rows), features, depth)
    tile = tile or tiles.choose(target, shape).tile
    # A graph whose weights have symbolic sizes plans no partial sums.
    splits = tile.splits if scratch.numel() >= tiles.partials_size(tile, shape) else 1
    up = layers[1] if gating else None
    epilogue = epilogue_of(layers, gating, out)
    operands = strided(x), strided(layers[0].weight)
    if fragments:
        padded = fragments.shuffled.shape[1]
        templates.shuffle[padded // _SHUFFLE_DEPTH, cdiv(rows, 16)](
            operands[0], fragments.shuffled, rows, depth, _SHUFFLE_DEPTH, fragments.order
        )
        operands, depth = ((fragments.shuffled,), (layers[0].weight,)), padded
    templates.stream[cdiv(features, tile.block_n), splits](
        *operands,
        up_layer=up and strided(up.weight),
        partials=scratch,
        K=depth,
        FRAGMENTS=fragments and fragments.order,
        **epilogue,
        BLOCK_M=shape.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.step_bytes // x.dtype.itemsize,
        MMA=mma.form(target, x.dtype),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **compiler_options(target),
    )
    add_partials(scratch, splits, epilogue)


def epilogue_of(layers: Sequence[Any], gating: Gating | None, out: Tensor) -> dict[str, Any]:
    biases = {"bias": strided(layers[0].bias), "up_bias": gating and strided(layers[1].bias)}
    return {"out": out, "M": len(out), "N": out.shape[1], **biases, **gating_arguments(gating)}


def add_partials(partials: Tensor, splits: int, epilogue: dict[str, Any]) -> None:
    if splits > 1:
        templates.add_partials[cdiv(epilogue["N"], _ELEMENTWISE_BLOCK), epilogue["M"]](
            partials=partials, splits=splits, **epilogue, BLOCK=_ELEMENTWISE_BLOCK
        )


def by_library(x: Tensor, layer: Layer, out: Tensor) -> None:
    if layer.bias is None:
        torch.mm(x, layer.weight.t(), out=out)
    else:
        torch.addmm(layer.bias, x, layer.weight.t(), out=out)
