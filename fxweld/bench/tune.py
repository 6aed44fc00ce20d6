"""Searches every tile on the shapes of the benchmark's models, for the GPU at hand."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from fxweld.bench import decode
from fxweld.bench.results import Failure, Ratio, Row
from fxweld.formats import FORMATS
from fxweld.formats.quantized import group_for
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.measuring import tile_search
from fxweld.measuring.tile_search import Measure
from fxweld.operands import Gating, Matmul, Projection
from fxweld.proof import quant_cases
from fxweld.proof.op_info import TensorFactory


def model_shapes(
    target: Target, models: Iterable[str] = decode.SHAPES, square: int = 8192
) -> list[tiles.Shape]:
    """Lists the shape of each GEMV in a decode step. The commonest types and heights come first."""
    passes = []  # whether each is gated, its N and K, and its projections
    for name in models:
        vocabulary, hidden, intermediate, _, heads, kv_heads, _ = decode.SHAPES[name]
        keys = hidden // heads * kv_heads
        passes += [(False, hidden + 2 * keys, hidden, 3), (False, hidden, hidden, 1)]
        passes += [(True, intermediate, hidden, 1), (False, hidden, intermediate, 1)]
        passes += [(False, vocabulary, hidden, 1)]
    # AMD's int4 takes the loop that all other 4-bit formats take.
    int4: tiles.Form = "int4" if tiles.has_batched_mma(target, torch.bfloat16) else "4-bit"
    kinds: list[tuple[tiles.Form, tiles.Form]] = [("plain", "gated")]
    kinds += [(int4, "gated int4" if int4 == "int4" else "gated 4-bit"), ("8-bit", "gated 8-bit")]
    shapes = []
    for dtype, rows in itertools.product((torch.bfloat16, torch.float16), tiles.ROW_BLOCKS):
        for forms, (gated, *sizes) in itertools.product(kinds, passes):
            shapes.append(tiles.Shape(forms[gated], dtype, rows, *sizes))
        shapes += [tiles.Shape("packed", dtype, rows, *head[1:]) for head in passes[4::5]]
        shapes.append(tiles.Shape(int4, dtype, rows, square, square))
    return list(dict.fromkeys(shapes))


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
    failures = []

    def note(tile: tiles.Tile, error: Exception) -> None:
        failures.append(Failure.of(f"{shape.key}, {tile}", error))

    choices = tiles.every(target, shape)
    found = tile_search.search(target, example(shape, device), choices, measure, note)
    yield from failures
    if found:
        figures = {"library": found.fallback_ms, "our kernel": found.ms}
        remark = str(found.entry.tile) + "; ATen fallback" * found.entry.fallback_wins
        yield Row(
            shape.key, figures, [Ratio("x library", found.fallback_ms / found.ms)], note=remark
        )


def example(shape: tiles.Shape, device: torch.device) -> Matmul:
    make, k = TensorFactory(shape.dtype, device, "plain"), shape.in_features
    rows = 1 if shape.block_m == tiles.ROW_BLOCKS[0] else shape.block_m

    def projection(n: int) -> Projection:
        if shape.is_quantized:
            encoding = "uint8" if shape.form.endswith("8-bit") else "uint4"
            size = quant_cases.Size(rows, n, k, encoding, group_for(k, 128))
            return quant_cases.random_projection(size, make)
        own = FORMATS["prepacked" if shape.form == "packed" else "dense"]
        return Projection(own.pack(make.weight(n, k)))

    # How N is shared among fused projections changes only the number of programs that end at once.
    part = shape.out_features // shape.projections // 16 * 16
    widths = [part] * (shape.projections - 1)
    widths = [shape.out_features - sum(widths), *widths] * shape.weight_count
    gating = Gating() if shape.weight_count == 2 else None
    return Matmul(make.matrix(rows, k), list(map(projection, widths)), gating)
