"""Chooses a GEMV's tile: from a measured table where there is one, and otherwise by a rule."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from fxweld.kernels.gpu.runtime.targets import Target

TABLES = Path(__file__).parents[1] / "tables"

# M is padded to one of these heights.
ROW_BLOCKS = (16, 32)
SPLITS = (1, 2, 4, 8)

Form = Literal["plain", "gated", "packed", "4-bit", "8-bit", "gated 4-bit", "gated 8-bit"]


@dataclass(frozen=True)
class Tile:
    block_n: int  # weight rows per program
    step_bytes: int  # bytes of each row of x per step
    warps: int
    stages: int
    splits: int = 1  # programs along K, whose partial sums go to scratch


# The first is the untuned choice for narrow layers, the second for wide ones. 64 rows reach wgmma.
TILES = (
    Tile(16, 256, 4, 3),
    Tile(64, 128, 4, 3),
    Tile(32, 256, 4, 4),
    Tile(64, 256, 8, 4),
    Tile(128, 256, 8, 3),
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

    @property
    def key(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.form} {dtype} M<={self.block_m} N={self.out_features} K={self.in_features}"

    @property
    def weight_count(self) -> int:
        return 2 if self.form.startswith("gated") else 1

    @property
    def is_quantized(self) -> bool:
        return self.form.endswith("-bit")


def quantized_form(bits: int, gated: bool) -> Form:
    if bits < 8:
        return "gated 4-bit" if gated else "4-bit"
    return "gated 8-bit" if gated else "8-bit"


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
        if shape.is_quantized:  # codes at each stage, and the dequantized tile once
            codes = tile.block_n * tile.step_bytes // shape.dtype.itemsize
            rows = shape.block_m * tile.step_bytes
            return (codes + rows) * (tile.stages - 1) + tile.block_n * tile.step_bytes
        return (shape.weight_count * tile.block_n + shape.block_m) * tile.step_bytes * tile.stages

    choices: Sequence[Tile] = QUANTIZED_TILES if shape.is_quantized else TILES
    if target.is_rdna:
        choices = RDNA_TILES
    elif shape.is_quantized and shape.weight_count == 2 and target.is_cdna:
        # A longer step spills, and so do eight waves, which have half the registers each.
        choices = [Tile(16, 256, 4, 3), Tile(64, 256, 4, 3)]
    return [tile for tile in choices if staged_bytes(tile) <= target.shared_memory]


class Entry(NamedTuple):
    tile: Tile
    fallback_wins: bool  # cuBLAS was measured to be faster; the tables call it "library_wins"


@functools.cache
def table(target: Target) -> dict[str, Entry]:
    path = TABLES / f"{target.name}.json"
    if not path.exists():
        return {}
    shapes = json.loads(path.read_text())["shapes"]
    return {key: Entry(Tile(**row["tile"]), row["library_wins"]) for key, row in shapes.items()}


def _untuned(target: Target, shape: Shape) -> Tile:
    """Aims at two programs a processor, each with at least 2 KiB of every row to read."""
    narrow, wide = candidates(target, shape)[:2]
    wanted = 2 * target.processors
    tile = wide if shape.out_features >= wanted * wide.block_n else narrow
    programs = -(-shape.out_features // tile.block_n)
    useful = [
        splits
        for splits in SPLITS[1:]
        if programs * splits <= wanted and shape.in_features * shape.dtype.itemsize >= splits * 2048
    ]
    return replace(tile, splits=max(useful, default=1))


@functools.lru_cache(maxsize=1024)
def choose(target: Target, shape: Shape) -> Entry:
    entry = table(target).get(shape.key) or Entry(_untuned(target, shape), fallback_wins=False)
    return entry._replace(fallback_wins=False) if target.invariant or target.forces_gemv else entry


def record(target: Target, shape: Shape, entry: Entry) -> None:
    """Adds a measured entry to the target's table, which is never seen half written."""
    entries = sorted((table(target) | {shape.key: entry}).items())
    shapes = {key: {"tile": asdict(tile), "library_wins": wins} for key, (tile, wins) in entries}
    TABLES.mkdir(exist_ok=True)
    draft = TABLES / f"{target.name}.draft"
    draft.write_text(json.dumps({"format": 1, "shapes": shapes}, indent=1) + "\n")
    draft.replace(draft.with_suffix(".json"))
    table.cache_clear()
    choose.cache_clear()


def partials_size(tile: Tile, shape: Shape) -> int:
    """Returns the floats of scratch that a tile needs for its partial sums."""
    per_split = shape.weight_count * shape.block_m * shape.out_features
    return tile.splits * per_split if tile.splits > 1 else 0
