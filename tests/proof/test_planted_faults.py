"""Each level can fail."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from fxweld.cli import main
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.proof import (
    cross_compile,
    generated_code,
    levels,
    simulation,
    triton_private,
)
from fxweld.proof.accuracy import Mismatch
from fxweld.proof.matmul_cases import Size, forcing
from fxweld.proof.op_db import OP_DB
from fxweld.proof.simulated_graphs import SimulatedGraphs
from tests import planted


@pytest.mark.parametrize(
    ("fault", "symptom"),
    list(zip(planted.FAULTS, ["memory that it does not own", "differs", "differs"], strict=True)),
)
def test_the_replay_stress_catches(fault, symptom):
    planted.stress(planted.Sound, SimulatedGraphs(), "cpu")
    with pytest.raises(Mismatch, match=symptom):
        planted.stress(fault, SimulatedGraphs(), "cpu")


def test_a_host_sync_is_caught():
    with pytest.raises(Mismatch, match="waits for the device"):
        SimulatedGraphs().capture(lambda x: x * x.sum().item(), torch.ones(2))


def _replay_with_faulty_launch(fault):
    from fxweld.kernels.gpu.matmul import gemv

    launch, kept = gemv.launch, {}

    def faulty(target, form, m, weights, scratch, outs, tile):
        x = m.x
        if fault == "cached":
            if kept.get("rows", 0) < len(x):
                kept.update(rows=len(x), scratch=torch.empty(8192))
            scratch = kept["scratch"]
        else:
            x = x + (0 * scratch[0]).to(x.dtype)
        launch(target, form, m._replace(x=x), weights, scratch, outs)

    with mock.patch.object(gemv, "launch", faulty):
        levels.replayed_in_simulation("linear", "gfx950")


@pytest.mark.parametrize(("fault", "symptom"), [("cached", "does not own"), ("read", "differs")])
def test_a_fault_in_our_own_launch_is_caught(interpreter, fault, symptom):
    with pytest.raises(Mismatch, match=symptom):
        interpreter(_replay_with_faulty_launch, fault)


def _inspect_tampered_wrapper(fault):
    inspect = generated_code.inspect
    edits = {
        "static": lambda w: w._replace(static_inputs=[]),
        "clone": lambda w: w._replace(source=w.source.replace(", buf0,", ", buf0.clone(),")),
        "global": lambda w: w._replace(source=w.source.replace("buf0 = empty", "unused = empty")),
    }
    with mock.patch.object(generated_code, "inspect", lambda w, *r: inspect(edits[fault](w), *r)):
        levels.wrapper_inspected("linear")


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [("static", "not static inputs"), ("clone", "copies"), ("global", "does not allocate")],
)
def test_a_fault_in_the_wrapper_is_caught(interpreter, fault, symptom):
    with pytest.raises(Mismatch, match=symptom):
        interpreter(_inspect_tampered_wrapper, fault)


def _inspect_tile(target_name, tile, dtype):
    target, info = TARGETS[target_name], OP_DB["linear"]
    with (
        simulation.simulating(target_name),
        triton_private.compiling_for(target) as kernels,
        mock.patch.object(tiles, "candidates", return_value=[tile]),
        forcing(0, splits=1),
    ):
        info.op(*info.sample(Size(32, 1024, 1024), dtype, simulation.CPU))
    cross_compile.inspect(kernels[0], target, needs_tensor_cores=True)


@pytest.mark.parametrize(
    ("target", "tile", "dtype", "symptom"),
    [
        ("sm_89", tiles.Tile(128, 512, 8, 4), torch.bfloat16, "shared memory"),
        ("sm_80", tiles.Tile(256, 32, 1, 1), torch.bfloat16, "spills"),
        ("sm_90", tiles.Tile(16, 64, 4, 2), torch.float32, "no tensor-core instruction"),
    ],
)
def test_a_bad_tile_is_caught(compiler, target, tile, dtype, symptom):
    with pytest.raises(Mismatch, match=symptom):
        compiler(_inspect_tile, target, tile, dtype)


def test_check_exits_non_zero_on_a_mismatch(capsys):
    linear = OP_DB["linear"]
    wrong = replace(linear, reference=lambda *args: linear.reference(*args) + 1)
    with mock.patch.dict(OP_DB, {"linear": wrong}, clear=True):
        assert main(["check", "--device", "cpu"]) == 1
    assert "MISMATCH" in capsys.readouterr().out
