"""The tuner, with its launches under the interpreter and a clock that the test sets."""

import itertools
import math
import os
from unittest import mock

import pytest
import torch

import fxweld
from fxweld.bench import tune
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.measuring import judge, tile_search, timing
from fxweld.ops.matmul import LINEAR
from fxweld.proof import simulation
from fxweld.proof.accuracy import expect_like_reference
from tests.engine.support import build
from tests.test_measuring import decode_step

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
        with (
            simulation.simulating("sm_90"),
            mock.patch.dict(os.environ, FXWELD_CACHE_DIR=str(folder)),
        ):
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
    assert [path.name for path in tmp_path.glob("*/*.json")] == ["sm_90.json"]


def _measure_a_step(folder, in_int4):
    searched = []

    def interleaved(peers, rounds, device, captured=True):
        if "stock" in peers:
            return {"stock": 1.0, "ours": 0.5}
        searched.append(list(peers)[-1])
        return dict.fromkeys(peers, 2.0) | {searched[-1]: 1.0}

    model = build(num_hidden_layers=1, intermediate_size=160).bfloat16()
    if in_int4:
        fxweld.quantize(model, "int4", activations=None)
    with (
        torch.no_grad(),
        simulation.simulating("sm_90"),
        mock.patch.dict(os.environ, FXWELD_CACHE_DIR=str(folder)),
        mock.patch.object(judge, "applies_to", return_value=True),
        mock.patch.object(timing, "interleaved", interleaved),
        # The interpreter would spend a GPU's whole budget on the first shapes.
        mock.patch.object(judge, "_SECONDS_FOR_TILES", math.inf),
    ):
        decode_step(model, fxweld.Backend("eager", strict=True))
        table = tiles.table(TARGETS["sm_90"])
    tiles.forget_tables()
    return sorted(searched), {key: str(entry.tile) for key, entry in table.items()}


@pytest.mark.slow
@pytest.mark.parametrize("in_int4", [False, True])
def test_measuring_a_step_keeps_the_best_tile_of_each_fused_shape(interpreter, tmp_path, in_int4):
    winners, table = interpreter(_measure_a_step, tmp_path, in_int4)
    assert sorted(table.values()) == winners
    shapes = tune.model_shapes(TARGETS["sm_90"], ["SmolLM2-135M"])
    assert {key.partition(" N=")[0] for key in table} < {s.key.partition(" N=")[0] for s in shapes}
    # QKV, the output projection, gate and up, down, and the head.
    assert len(table) == 5
    assert sum(key.endswith(" in 3") for key in table) == 1


def test_each_tuned_shape_is_one_that_its_example_launches():
    for target in (TARGETS["sm_90"], TARGETS["gfx950"]):
        for shape in tune.model_shapes(target, ["SmolLM2-135M"]):
            assert tile_search.shape_of(target, tune.example(shape, torch.device("meta"))) == shape
