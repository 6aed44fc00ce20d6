"""Searches tiles on the GPU at hand, and writes its architecture's table."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from fxweld.bench import decode, timing
from fxweld.bench.results import Failure, Ratio, Row
from fxweld.formats import FORMATS, format_of
from fxweld.formats.format import Route
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings import matmul
from fxweld.lowerings.lowering import Call, forget_plans
from fxweld.operands import Gating, Matmul, Projection
from fxweld.proof import quant_cases
from fxweld.proof.op_info import TensorFactory

Measure = Callable[[dict[str, timing.Work]], dict[str, float]]


def model_shapes() -> list[tiles.Shape]:
    """Lists the shape of each GEMV in a decode step of the benchmark's models."""
    passes: list[tuple[tiles.Form, int, int]] = []
    for vocabulary, hidden, intermediate, _, heads, kv_heads, _ in decode.SHAPES.values():
        passes += [
            ("plain", vocabulary, hidden),
            ("packed", vocabulary, hidden),
            ("gated", intermediate, hidden),
            ("plain", hidden, intermediate),
            ("plain", hidden, hidden),
            ("plain", hidden // heads * kv_heads, hidden),
        ]
    passes += [
        (tiles.quantized_form(bits, gated=form == "gated"), n, k)
        for bits in (4, 8)
        for form, n, k in [("plain", 8192, 8192), *passes]
        if form != "packed"
    ]
    combinations = itertools.product((torch.bfloat16, torch.float16), passes, tiles.ROW_BLOCKS)
    return [tiles.Shape(form, dtype, rows, n, k) for dtype, (form, n, k), rows in combinations]


def tune(
    target: Target, shapes: Iterable[tiles.Shape], device: torch.device, measure: Measure
) -> Iterator[Row | Failure]:
    """Stores each result at once, and skips the shapes that the table has: so a run resumes."""
    for shape in shapes:
        if shape.key not in tiles.table(target):
            try:
                yield from _search(target, shape, device, measure)
            except Exception as error:  # noqa: BLE001 (it is reported in full, as a failure)
                yield Failure.of(shape.key, error)


def _search(
    target: Target, shape: tiles.Shape, device: torch.device, measure: Measure
) -> Iterator[Row | Failure]:
    choices = {
        str(tile): tile
        for candidate in tiles.candidates(target, shape)
        for tile in (replace(candidate, splits=splits) for splits in tiles.SPLITS)
        if (tile.splits - 1) * tile.step_bytes < shape.in_features * shape.dtype.itemsize
    }
    peers = _peers(target, shape, choices, device)
    # Each tile first runs alone, so that one which does not build leaves the others to compete.
    for name in list(choices):
        try:
            peers[name]()
        except Exception as error:  # noqa: BLE001 (it is reported in full, as a failure)
            del choices[name], peers[name]
            yield Failure.of(f"{shape.key}, {name}", error)
    if not choices:
        return
    ms = measure(peers)
    best = min(choices, key=ms.__getitem__)
    entry = tiles.Entry(choices[best], fallback_wins=ms["library"] < ms[best])
    tiles.record(target, shape, entry)
    forget_plans()
    figures = {"library": ms["library"], "our kernel": ms[best]}
    note = f"{best}; ATen fallback" if entry.fallback_wins else best
    yield Row(shape.key, figures, [Ratio("x library", ms["library"] / ms[best])], note=note)


def _peers(
    target: Target, shape: tiles.Shape, choices: dict[str, tiles.Tile], device: torch.device
) -> dict[str, timing.Work]:
    make, rows = TensorFactory(shape.dtype, device, "plain"), shape.block_m // 2 + 1
    size = quant_cases.Size(rows, shape.out_features, shape.in_features)

    def projection() -> Projection:
        if shape.is_quantized:
            encoding = "uint4" if shape.form.endswith("4-bit") else "uint8"
            return quant_cases.random_projection(size._replace(encoding=encoding), make)
        own = FORMATS["prepacked" if shape.form == "packed" else "dense"]
        return Projection(own.pack(make.weight(shape.out_features, shape.in_features)))

    projections = [projection() for _ in range(shape.weight_count)]
    m = Matmul(
        make.matrix(rows, shape.in_features), projections, Gating() if projections[1:] else None
    )
    own, outs = format_of(projections[0].weight), [make.matrix(rows, shape.out_features)]
    floats = max(tiles.partials_size(tile, shape) for tile in choices.values())
    # The scratch serves every tile, and the fallback too.
    route = Route(floats + 2 * tiles.prepared_size(rows, shape.in_features), max_rows=0)
    buffers = own.scratch(target, m._replace(gating=None), route)
    scratch = {name: m.x.new_empty(each.shape, dtype=each.dtype) for name, each in buffers.items()}
    call = Call(target, scratch | {"spare": torch.empty_like(outs[0])}, outs, max_rows=0)
    return {"library": functools.partial(matmul.multiply, m, call, outs)} | {
        name: functools.partial(own.gemv, target, m, scratch, outs, tile)
        for name, tile in choices.items()
    }
