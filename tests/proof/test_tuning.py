"""The tuner, with its launches under the interpreter and a clock that the test sets."""

import itertools
from unittest import mock

import torch

import fxweld
from fxweld.bench import tune
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.ops.matmul import LINEAR
from fxweld.proof import simulation
from fxweld.proof.accuracy import expect_like_reference

WINNER = tiles.Tile(64, 128, 4, 3, splits=2)
SHAPES = [
    tiles.Shape(form, torch.bfloat16, block, 48, 96)
    for form, block in (("plain", 16), ("plain", 32), ("gated", 16), ("packed", 16))
]


def _tune_in_two_runs(folder):
    target, measured = TARGETS["sm_90"], []

    def measure(peers):
        peers["library"]()  # the tuner has run each tile
        measured.append(len(peers))
        fallback = 0.5 if len(measured) == 2 else 2.0
        return dict.fromkeys(peers, 3.0) | {str(WINNER): 1.0, "library": fallback}

    def note(rows):
        args = torch.randn(rows, 96).bfloat16(), torch.randn(48, 96).bfloat16(), None
        expect_like_reference(LINEAR.op(*args), LINEAR.reference, *args)
        return fxweld.explain(lambda x, w, _: x @ w.T, *args).sites[0].note

    try:
        with simulation.simulating("sm_90"), mock.patch.object(tiles, "TABLES", folder):
            tiles.table.cache_clear()
            assert note(4) == "untuned on sm_90"
            interrupted = itertools.islice(tune.tune(target, SHAPES, simulation.CPU, measure), 2)
            assert [row.work for row in interrupted] == [shape.key for shape in SHAPES[:2]]
            resumed = tune.tune(target, SHAPES, simulation.CPU, measure)
            assert [row.work for row in resumed] == [shape.key for shape in SHAPES[2:]]
            assert (note(4), note(20)) == (None, "ATen fallback")
            return [tiles.choose(target, shape) for shape in SHAPES]
    finally:
        tiles.table.cache_clear()
        tiles.choose.cache_clear()


def test_tuning_resumes_and_its_table_routes_each_shape(interpreter, tmp_path):
    entries = interpreter(_tune_in_two_runs, tmp_path)
    assert entries == [(WINNER, fallback_wins) for fallback_wins in (False, True, False, False)]
    assert [path.name for path in tmp_path.iterdir()] == ["sm_90.json"]
