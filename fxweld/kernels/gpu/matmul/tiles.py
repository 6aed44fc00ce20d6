"""Chooses a GEMV's tile: from a measured table where there is one, and otherwise by a rule."""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from filelock import FileLock

from fxweld import cache
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.operands import Matmul, Projection, Quantized

# The tables that ship with the package. What a user measures lies over them.
TABLES = Path(__file__).parents[1] / "tables"

# M is padded to one of these heights.
ROW_BLOCKS = (16, 32)
SPLITS = (1, 2, 4, 8)

# A narrow layer's tile is the first that keeps this many bytes of weights in flight on an SM.
_BYTES_IN_FLIGHT = 48 << 10

Form = Literal[
    "plain", "gated", "packed", "experts", "gated experts",
    "4-bit", "8-bit", "int4", "gated 4-bit", "gated 8-bit", "gated int4",
]  # fmt: skip


@dataclass(frozen=True)
class Tile:
    block_n: int  # weight rows per program
    step_bytes: int  # bytes of each row of x per step
    warps: int
    stages: int
    splits: int = 1  # programs along K, whose partial sums go to scratch
    slices: int = 1  # warps along K, within a program


# The first is the untuned choice for narrow layers, the second for wide ones. 64 rows reach wgmma.
TILES = (
    Tile(16, 256, 4, 3),
    Tile(64, 128, 4, 3),
    Tile(32, 256, 4, 4),
    Tile(64, 256, 8, 4),
    Tile(128, 256, 8, 3),
)
# These are for narrow layers on NVIDIA, where they replace a split of K.
SLICED_TILES = Tile(16, 512, 4, 4, slices=4), Tile(16, 1024, 4, 4, slices=4)
# These are for int4_templates.py. The first two need the shared memory of a data centre's card.
INT4_TILES = (
    Tile(16, 2048, 4, 4),
    Tile(32, 2048, 8, 4),
    Tile(16, 1024, 4, 3),
    Tile(64, 1024, 4, 3),
    Tile(32, 1024, 4, 2),
)
# These have longer steps, so that each step still reads whole memory sectors of 4-bit codes.
QUANTIZED_TILES = (
    Tile(16, 512, 4, 3),
    Tile(64, 256, 4, 3),
    Tile(64, 512, 8, 3),
    Tile(128, 256, 8, 3),
)
# These serve every format. A wave holds a whole step of both WMMA operands, so a longer one spills.
RDNA_TILES = (
    Tile(32, 128, 4, 3),
    Tile(64, 128, 4, 3),
    Tile(128, 128, 8, 3),
)


class Shape(NamedTuple):
    """The shape of one GEMV, by which the tile table is keyed."""

    form: Form
    dtype: torch.dtype
    block_m: int
    out_features: int
    in_features: int
    projections: int = 1  # so many share the launch, and their Ns add up to `out_features`

    @property
    def key(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        sizes = f"M<={self.block_m} N={self.out_features} K={self.in_features}"
        return f"{self.form} {dtype} {sizes}" + f" in {self.projections}" * (self.projections > 1)

    @property
    def weight_count(self) -> int:
        return 2 if self.form.startswith("gated") else 1

    @property
    def is_quantized(self) -> bool:
        return self.form.endswith(("-bit", "int4"))


def quantized_form(bits: int, gated: bool) -> Form:
    if bits < 8:
        return "gated 4-bit" if gated else "4-bit"
    return "gated 8-bit" if gated else "8-bit"


def form_for(
    target: Target, p: Projection, bits: int, dtype: torch.dtype, k: int, gated: bool
) -> Form:
    """Names the main loop that multiplies by a quantized weight."""
    assert isinstance(p.weight, Quantized)
    is_int4 = p.weight.encoding == "uint4" and p.weight.group and k and k % p.weight.group == 0
    if is_int4 and not p.activations and has_batched_mma(target, dtype):
        return "gated int4" if gated else "int4"
    return quantized_form(bits, gated)


def has_batched_mma(target: Target, dtype: torch.dtype) -> bool:
    return not target.is_amd and target.has_matrix_cores(dtype)


def shape_of(target: Target, form: Form, m: Matmul) -> Shape:
    """The shape of the one launch that computes m's projections, or its gate and up."""
    own = m.projections[:1] if m.gating else m.projections
    n, (rows, k) = sum(p.out_features for p in own), m.x.shape
    return Shape(form, m.x.dtype, row_block(target, rows), n, k, len(own))


def prepared_size(rows: int, in_features: int) -> int:
    """Returns the floats of scratch for a permuted or quantized x, with its blocks' scales."""
    return rows * ((in_features + 31) // 32) * 48


def row_block(target: Target, rows: int) -> int:
    fitting = (block for block in ROW_BLOCKS if rows <= block and not target.invariant)
    return next(fitting, ROW_BLOCKS[-1])


def candidates(target: Target, shape: Shape) -> list[Tile]:
    """Lists every tile that may be selected for a shape of this form, type and height."""
    if not target.has_matrix_cores(shape.dtype):
        # Without tensor cores, a step's operands all pass through registers.
        step = 32 * shape.dtype.itemsize if shape.is_quantized else 64
        return [Tile(16, step, 4, 2), Tile(64, step, 8, 2)]

    def staged_bytes(tile: Tile) -> int:
        if shape.form.endswith("int4"):
            return (tile.block_n // 4 + shape.block_m) * tile.step_bytes * (tile.stages - 1) + 8192
        if shape.is_quantized:  # codes at each stage, and the dequantized tile once
            codes = tile.block_n * tile.step_bytes // shape.dtype.itemsize
            rows = shape.block_m * tile.step_bytes
            return (codes + rows) * (tile.stages - 1) + tile.block_n * tile.step_bytes
        return (shape.weight_count * tile.block_n + shape.block_m) * tile.step_bytes * tile.stages

    choices: Sequence[Tile] = QUANTIZED_TILES if shape.is_quantized else TILES
    if shape.form.endswith("int4"):
        choices = [tile for tile in INT4_TILES if tile.block_n >= shape.block_m]
    elif shape.form in ("plain", "gated") and has_batched_mma(target, shape.dtype):
        choices = TILES + SLICED_TILES
    elif target.is_rdna:
        choices = RDNA_TILES
    elif shape.is_quantized and shape.weight_count == 2 and target.is_cdna:
        # A longer step spills, and so do eight waves, which have half the registers each.
        choices = [Tile(16, 256, 4, 3), Tile(64, 256, 4, 3)]
    return [tile for tile in choices if staged_bytes(tile) <= target.shared_memory]


def for_gemm(target: Target, rows: int, out_features: int) -> tuple[int, Tile]:
    """The rows of x and the tile for the GEMM on codes. It is large if that fills the GPU."""
    large = -(-rows // 128) * -(-out_features // 128) >= target.processors
    if large and rows > 64 and not target.is_amd:
        # Only a warpgroup's MMA reads x from shared memory, and so has the registers for more.
        return 128, Tile(128 if target.architecture in ("sm_90", "sm_100") else 64, 128, 8, 3)
    return 64, Tile(64, 128, 4, 3)


class Entry(NamedTuple):
    tile: Tile
    fallback_wins: bool  # cuBLAS was measured to be faster; the tables call it "library_wins"


def measured_table(target: Target) -> Path:
    return cache.folder_for(target.card or target.name) / f"{target.name}.json"


def _read(path: Path) -> dict[str, Entry]:
    shapes = json.loads(path.read_text())["shapes"] if path.exists() else {}
    return {key: Entry(Tile(**row["tile"]), row["library_wins"]) for key, row in shapes.items()}


@functools.cache
def table(target: Target) -> dict[str, Entry]:
    return _read(TABLES / f"{target.name}.json") | _read(measured_table(target))


def forget_tables() -> None:
    table.cache_clear()
    choose.cache_clear()


def bytes_in_flight(target: Target, shape: Shape, tile: Tile) -> int:
    """The bytes of dense weights that the programs of a typical SM have asked for, and not used."""
    programs = -(-shape.out_features // tile.block_n) * tile.splits
    ahead = tile.step_bytes * (tile.stages - 1)
    fitting = target.shared_memory // ((shape.weight_count * tile.block_n + shape.block_m) * ahead)
    resident = min(max(round(programs / target.processors), 1), fitting)
    return resident * shape.weight_count * tile.block_n * ahead


def _untuned(target: Target, shape: Shape) -> Tile:
    """Aims at two programs a processor, each with at least 2 KiB of every row to read."""
    choices, wanted = candidates(target, shape), 2 * target.processors
    narrow, wide = choices[0], choices[:2][-1]
    row_bytes = shape.in_features * shape.dtype.itemsize
    is_int4 = shape.form.endswith("int4")
    # One program of int4's wide tile is enough for a processor.
    enough = 0.9 * target.processors if is_int4 else wanted
    tile = wide if shape.out_features >= enough * wide.block_n else narrow
    if tile is narrow and row_bytes >= 2048:
        for each in (each for each in choices if each.slices > 1):
            tile = each if bytes_in_flight(target, shape, tile) < _BYTES_IN_FLIGHT else tile
    return _with_splits(target, shape, tile)


def _with_splits(target: Target, shape: Shape, tile: Tile) -> Tile:
    # Where one program keeps an SM busy, a split pays for its launch only if many are idle.
    wanted = target.processors * (1 if tile.slices > 1 or shape.form.endswith("int4") else 2)
    programs, row_bytes = (
        -(-shape.out_features // tile.block_n),
        shape.in_features * shape.dtype.itemsize,
    )
    useful = [s for s in SPLITS[1:] if programs * s <= wanted and row_bytes >= s * 2048]
    return replace(tile, splits=max(useful, default=1) if shape.projections == 1 else 1)


def likely(target: Target, shape: Shape) -> list[Tile]:
    """The untuned tile, and the two others whose grids are nearest to two programs a processor."""

    def distance(tile: Tile) -> tuple[float, int]:
        programs = max(shape.out_features / tile.block_n, 1) * tile.splits
        return abs(math.log(programs / (2 * target.processors))), -tile.step_bytes

    others = sorted(
        (_with_splits(target, shape, t) for t in candidates(target, shape)), key=distance
    )
    return list(dict.fromkeys((_untuned(target, shape), *others)))[:3]


def every(target: Target, shape: Shape) -> list[Tile]:
    """Each candidate, with each split that leaves every program some of K."""
    row_bytes, splits = (
        shape.in_features * shape.dtype.itemsize,
        SPLITS if shape.projections == 1 else [1],
    )
    choices = (replace(tile, splits=s) for tile in candidates(target, shape) for s in splits)
    return [tile for tile in choices if (tile.splits - 1) * tile.step_bytes < row_bytes]


@functools.lru_cache(maxsize=1024)
def choose(target: Target, shape: Shape) -> Entry:
    entry = table(target).get(shape.key) or Entry(_untuned(target, shape), fallback_wins=False)
    return entry._replace(fallback_wins=False) if target.invariant or target.forces_gemv else entry


def record(target: Target, shape: Shape, entry: Entry) -> None:
    """Adds a measured entry to the user's table."""
    path = measured_table(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        entries = sorted((_read(path) | {shape.key: entry}).items())
        shapes = {
            key: {"tile": asdict(tile), "library_wins": wins} for key, (tile, wins) in entries
        }
        # Format 1 had no `slices`.
        cache.write(path, f"{json.dumps({'format': 2, 'shapes': shapes}, indent=1)}\n".encode())
    forget_tables()


def partials_size(tile: Tile, shape: Shape) -> int:
    """Returns the floats of scratch that a tile needs for its partial sums."""
    per_split = shape.weight_count * shape.block_m * shape.out_features
    return tile.splits * per_split if tile.splits > 1 else 0
