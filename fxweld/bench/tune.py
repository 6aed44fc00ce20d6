"""Searches tiles on the GPU at hand, and writes its architecture's table."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from fxweld.bench import decode, timing
from fxweld.bench.results import Failure, Ratio, Row
from fxweld.formats.layouts import layout_for
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.proof import quant_subjects
from fxweld.proof.subject import Maker
from fxweld.shapes import SMALL_M

Measure = Callable[[dict[str, timing.Work]], dict[str, float]]


def model_shapes() -> list[tiles.Shape]:
    """Each pass over the weights in a decode step of the benchmark's models."""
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
        (tiles.quantized_form(encoding, gated=form == "gated"), n, k)
        for encoding in ("uint4", "uint8")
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
        if (tile.splits - 1) * tile.step_bytes < shape.depth * shape.dtype.itemsize
    }
    peers = (_quantized_peers if shape.is_quantized else _peers)(target, shape, choices, device)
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
    entry = tiles.Entry(choices[best], library_wins=ms["library"] < ms[best])
    tiles.record(target, shape, entry)
    figures = {"library": ms["library"], "our kernel": ms[best]}
    note = f"{best}; sent to the library" if entry.library_wins else best
    yield Row(shape.key, figures, [Ratio("x library", ms["library"] / ms[best])], note=note)


def _peers(
    target: Target, shape: tiles.Shape, choices: dict[str, tiles.Tile], device: torch.device
) -> dict[str, timing.Work]:
    from fxweld.kernels.gpu.matmul import gemv
    from fxweld.kernels.gpu.training import steps

    random = functools.partial(torch.randn, dtype=shape.dtype, device=device)
    rows = shape.block_m // 2 + 1
    x, out, spare = random(rows, shape.depth), *random(2, rows, shape.features)
    weights = [random(shape.features, shape.depth) for _ in range(shape.weight_count)]
    streamed = layers = [gemv.Layer(weight, None) for weight in weights]
    gating = gemv.Gating("silu", None, None) if shape.form == "gated" else None
    fragments = None
    if shape.form == "packed":
        layout = layout_for(weights[0])
        streamed = [gemv.Layer(layout.pack(weights[0]).view(shape.dtype), None)]
        fragments = gemv.Fragments(
            layout.name, random(SMALL_M, layout.padded(*weights[0].shape)[1])
        )
    floats = max(tiles.partials_size(tile, shape) for tile in choices.values())
    scratch = torch.empty(floats, device=device)

    def library() -> None:
        for layer, result in zip(layers, (out, spare), strict=False):
            gemv.by_library(x, layer, result)
        if gating:
            steps.gate(*gating, out, spare, out)

    ours = functools.partial(gemv.stream, target, x, streamed, gating, scratch, out)
    return {"library": library} | {
        name: functools.partial(ours, fragments=fragments, tile=tile)
        for name, tile in choices.items()
    }


def _quantized_peers(
    target: Target, shape: tiles.Shape, choices: dict[str, tiles.Tile], device: torch.device
) -> dict[str, timing.Work]:
    from fxweld.kernels.gpu.matmul import gemv, quant_gemv
    from fxweld.kernels.gpu.training import steps

    make, rows = Maker(shape.dtype, device, "plain"), shape.block_m // 2 + 1
    encoding = "uint4" if shape.form.endswith("4-bit") else "uint8"
    size = quant_subjects.Size(rows, shape.features, shape.depth, encoding)
    layers = [quant_subjects.random_layer(size, make) for _ in range(shape.weight_count)]
    x, outs = make.matrix(rows, shape.depth), [make.matrix(rows, shape.features) for _ in layers]
    gating = gemv.Gating("silu", None, None) if len(layers) == 2 else None
    floats = max(tiles.partials_size(tile, shape) for tile in choices.values())
    scratch = torch.empty(floats + 2 * tiles.prepared_size(rows, shape.depth), device=device)
    dense = x.new_empty(shape.features * shape.depth)

    def library() -> None:
        for layer, out in zip(layers, outs, strict=True):
            quant_gemv.by_library(x, layer, dense, out)
        if gating:
            steps.gate(*gating, outs[0], outs[1], outs[0])

    ours = functools.partial(quant_gemv.stream, target, x, layers, gating, scratch, outs[0])
    return {"library": library} | {n: functools.partial(ours, tile=t) for n, t in choices.items()}
