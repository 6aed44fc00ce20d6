"""Launches of the templates. None allocates, synchronises, tunes or keeps state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.matmul import gemv_templates, tiles
from fxweld.kernels.gpu.runtime import mma
from fxweld.kernels.gpu.runtime.targets import Target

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


# Further layers of one x, each with its result.
Siblings = Sequence[tuple[Any, Tensor]]


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())


def gating_arguments(gating: Gating | None) -> dict[str, Any]:
    activation, *ramps = gating or (None, None, None)
    gate_ramp, up_ramp = (ramp and tuple(map(float, ramp)) for ramp in ramps)
    return {"ACTIVATION": activation, "gate_ramp": gate_ramp, "up_ramp": up_ramp}


def tail_argument(tail: Any) -> tuple[Any, ...]:
    if tail is None:
        return None, None, None
    cap = None if tail.cap is None else float(tail.cap)
    return float(tail.scale), cap, *(strided(tail.residual) or (None,))


def are_alike(layers: Sequence[Any]) -> bool:
    """Whether the layers differ only in their addresses and rows, and can share a launch."""

    def traits(field: Any) -> Any:
        return (field.dtype, field.stride()) if isinstance(field, Tensor) else field

    has_rows = all(len(layer[0]) for layer in layers)
    return has_rows and len({tuple(map(traits, layer)) for layer in layers}) == 1


def siblings_argument(siblings: Siblings, *tables: Sequence[Any]) -> tuple[Any, ...] | None:
    if not siblings:
        return None
    outs, biases = tuple(out for _, out in siblings), tuple(each.bias for each, _ in siblings)
    present = tables if biases[0] is None else (*tables, biases)
    return outs, tuple(out.shape[1] for out in outs), *map(tuple, present)


def tiling(
    target: Target, shape: tiles.Shape, tile: tiles.Tile | None, floats: int, siblings: Siblings
) -> tuple[tiles.Tile, tuple[int, int, int]]:
    """The tile and the grid of a pass that has so many floats for its partial sums."""
    widths = [shape.features, *(out.shape[1] for _, out in siblings)]
    tile = tile or tiles.choose(target, shape._replace(features=sum(widths))).tile
    # A graph whose weights have symbolic sizes plans no partial sums. Siblings need none.
    splits = tile.splits if floats >= tiles.partials_size(tile, shape) and not siblings else 1
    return tile, (cdiv(max(widths), tile.block_n), splits, len(widths))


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
    tail: Any = None,
    siblings: Siblings = (),
) -> None:
    """out = layer(x), or gating(gate(x), up(x)), for at most 32 rows."""
    (rows, depth), features = x.shape, out.shape[1]
    if not out.numel():
        return
    form: tiles.Form = "gated" if gating else "packed" if fragments else "plain"
    shape = tiles.Shape(form, x.dtype, tiles.row_block(target, rows), features, depth)
    tile, grid = tiling(target, shape, tile, scratch.numel(), siblings)
    up = layers[1] if gating else None
    epilogue = epilogue_of(layers, gating, tail, out)
    operands = strided(x), strided(layers[0].weight)
    if fragments:
        padded = fragments.shuffled.shape[1]
        gemv_templates.shuffle[padded // _SHUFFLE_DEPTH, cdiv(rows, 16)](
            operands[0], fragments.shuffled, rows, depth, _SHUFFLE_DEPTH, fragments.order
        )
        operands, depth = ((fragments.shuffled,), (layers[0].weight,)), padded
    gemv_templates.stream[grid](
        *operands,
        up_layer=up and strided(up.weight),
        partials=scratch,
        K=depth,
        FRAGMENTS=fragments and fragments.order,
        siblings=siblings_argument(siblings, [layer.weight for layer, _ in siblings]),
        **epilogue,
        **_tile_arguments(target, shape, tile),
    )
    add_partials(target, scratch, grid[1], epilogue)


def _tile_arguments(target: Target, shape: tiles.Shape, tile: tiles.Tile) -> dict[str, Any]:
    return {
        "BLOCK_M": shape.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.step_bytes // shape.dtype.itemsize,
        "MMA": mma.form(target, shape.dtype),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        **compiler_options(target),
    }


def stream_experts(
    target: Target,
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    gating: Gating | None,
    out: Tensor,
) -> None:
    """As `stream`, with the weights [experts, N, K] of the expert that each row belongs to."""
    (rows, depth), features = x.shape, out.shape[1]
    if not out.numel():
        return
    shape = tiles.Shape("gated" if gating else "plain", x.dtype, 16, features, depth)
    tile = tiles.choose(target, shape).tile
    gemv_templates.stream_experts[cdiv(features, tile.block_n), 1, rows](
        *map(strided, (x, weights[0], weights[1] if gating else None, offsets)),
        *(out, rows, len(offsets), features, depth),
        **gating_arguments(gating),
        BLOCK_E=next_power_of_2(max(len(offsets), 1)),
        **_tile_arguments(target, shape, tile),
    )


def epilogue_of(
    layers: Sequence[Any], gating: Gating | None, tail: Any, out: Tensor
) -> dict[str, Any]:
    biases = {"bias": strided(layers[0].bias), "up_bias": gating and strided(layers[1].bias)}
    result = {"out": out, "M": len(out), "N": out.shape[1], "tail": tail_argument(tail)}
    return result | biases | gating_arguments(gating)


def add_partials(target: Target, partials: Tensor, splits: int, epilogue: dict[str, Any]) -> None:
    if splits > 1:
        gemv_templates.add_partials[cdiv(epilogue["N"], _ELEMENTWISE_BLOCK), epilogue["M"]](
            partials=partials,
            splits=splits,
            **epilogue,
            BLOCK=_ELEMENTWISE_BLOCK,
            **compiler_options(target),
        )


def by_library(x: Tensor, layer: Layer, out: Tensor) -> None:
    if layer.bias is None:
        torch.mm(x, layer.weight.t(), out=out)
    else:
        torch.addmm(layer.bias, x, layer.weight.t(), out=out)
