"""Times some tiles of one GEMV beside its fallback, and records the fastest."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fxweld.formats import format_of
from fxweld.formats.format import Route
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import matmul
from fxweld.lowerings.lowering import Call, forget_plans
from fxweld.measuring.timing import Work
from fxweld.operands import Matmul

Measure = Callable[[dict[str, Work]], dict[str, float]]
_FALLBACK = "library"


class Found(NamedTuple):
    entry: tiles.Entry
    ms: float  # of the entry's tile
    fallback_ms: float


def shape_of(target: Target, m: Matmul) -> tiles.Shape:
    return tiles.shape_of(target, format_of(m.projections[0].weight).form(target, m), m)


def search(
    target: Target,
    m: Matmul,
    choices: Sequence[tiles.Tile],
    measure: Measure,
    on_failure: Callable[[tiles.Tile, Exception], object],
) -> Found | None:
    """Returns None if no tile builds."""
    named, works = {str(tile): tile for tile in choices}, peers(target, m, choices)
    # Each tile first runs alone, so that one which does not build leaves the others to compete.
    for name in list(named):
        try:
            works[name]()
        except Exception as error:  # noqa: BLE001 (it is reported, as a failure)
            del works[name]
            on_failure(named.pop(name), error)
    if not named:
        return None
    ms = measure(works)
    best = min(named, key=ms.__getitem__)
    entry = tiles.Entry(named[best], fallback_wins=ms[_FALLBACK] < ms[best])
    tiles.record(target, shape_of(target, m), entry)
    forget_plans()
    return Found(entry, ms[best], ms[_FALLBACK])


def peers(target: Target, m: Matmul, choices: Sequence[tiles.Tile]) -> dict[str, Work]:
    own, shape, (rows, k) = format_of(m.projections[0].weight), shape_of(target, m), m.x.shape
    outs = [m.x.new_empty(rows, p.out_features) for p in m.projections[: shape.projections]]
    floats = max(tiles.partials_size(tile, shape) for tile in choices)
    # The scratch serves every tile, and the fallback too.
    route = Route(floats + 2 * tiles.prepared_size(rows, k), max_rows=0)
    buffers = own.scratch(target, m._replace(gating=None), route)
    scratch = {name: m.x.new_empty(each.shape, dtype=each.dtype) for name, each in buffers.items()}
    call = Call(target, scratch | {"spare": torch.empty_like(outs[0])}, outs, max_rows=0)
    return {_FALLBACK: functools.partial(matmul.multiply, m, call, outs)} | {
        str(tile): functools.partial(own.gemv, target, m, scratch, outs, tile) for tile in choices
    }
