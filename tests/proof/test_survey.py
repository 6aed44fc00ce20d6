"""A rehearsal of the survey over the stub driver, and its bookkeeping over made-up stages."""

import contextlib
import functools
import multiprocessing
import os
import time
from unittest import mock

import pytest
import torch

from fxweld.bench import attention, decode, training
from fxweld.bench.results import Row
from fxweld.bench.survey import journal, running, steps
from fxweld.bench.survey.stages import Stage, Survey
from fxweld.cli import main
from fxweld.errors import UsageError
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import graphs
from fxweld.proof import outcomes, simulation
from fxweld.proof.simulated_graphs import SimulatedCapturer
from tests.proof import stub_driver


def _in_this_process(checks, count, interpret):
    """A worker would know neither the small model nor the stub."""
    return ((check, outcomes.attempt(check.prove)) for check in checks)


@contextlib.contextmanager
def _a_small_h100():
    every = tiles.every
    with (
        stub_driver.running(),
        mock.patch.object(graphs, "Capturer", SimulatedCapturer),
        mock.patch.object(tiles, "every", lambda *args: every(*args)[:1]),
        mock.patch.dict(decode.SHAPES, small=(256, 128, 256, 1, 2, 1, True)),
        mock.patch.object(outcomes, "in_workers", _in_this_process),
        mock.patch.object(attention, "_MOST_LAYERS", 1),
        mock.patch.multiple(training, BATCH=1, LENGTH=40),
        # Nothing is computed, so a result is what its memory held before.
        mock.patch.multiple(steps, expect=mock.Mock(), expect_close=mock.Mock()),
    ):
        yield


def _rehearse(folder):
    survey = Survey(simulation.CPU, ("small",), (1,), (300,), 256, _a_small_h100)
    return running.run(survey, folder, 20)


@pytest.mark.slow
@pytest.mark.oldest
def test_rehearsal(compiler, tmp_path, pytestconfig):
    if not (torch.__version__.startswith("2.11") or pytestconfig.option.full):
        pytest.skip("it takes minutes, so it runs on the oldest torch alone")
    status = compiler(_rehearse, tmp_path)
    found, page = journal.Journal(tmp_path), (tmp_path / journal.PAGE).read_text()
    assert status == 0, (tmp_path / journal.JOURNAL).read_text()
    assert list(found.states.values()) == [journal.DONE] * 8
    assert all(found.rows[stage] for stage in found.states)
    assert "inductor: " in page


def _rows(folder):
    (folder / "ran").write_text(f"{os.getpid()}")
    yield Row("work", {"floor": 1.0, "fxweld": 2.0})


def _dies(folder):
    yield Row("before", {"fxweld": 1.0})
    if not (folder / "mended").exists():
        os.abort()


def _hangs(folder):
    yield Row("early", {"fxweld": 1.0})
    time.sleep(0 if (folder / "mended").exists() else 600)


@contextlib.contextmanager
def _made_up_stages(folder):
    own = {f.__name__: Stage(functools.partial(f, folder), 1 / 2) for f in (_rows, _dies, _hangs)}
    with mock.patch.object(running, "stages", return_value=own):
        yield


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_stage_and_a_second_run_resumes(tmp_path):
    survey = Survey(simulation.CPU, (), setting=functools.partial(_made_up_stages, tmp_path))
    real = running._in_a_process

    def impatient(survey, folder, name, seconds):
        """Ends the stage that hangs once it has given its row."""

        def join(process, timeout=None):
            while process.is_alive() and "early" not in journal.Journal(folder).rows[name]:
                time.sleep(0.1)

        with mock.patch.object(multiprocessing.process.BaseProcess, "join", join):
            return real(survey, folder, name, seconds)

    with mock.patch.object(running, "_in_a_process", impatient):
        assert running.run(survey, tmp_path, 10) == 1
    found, first = journal.Journal(tmp_path), (tmp_path / "ran").read_text()
    assert list(found.states.values()) == [journal.DONE, journal.FAILED, journal.CUT_SHORT]
    assert [list(rows) for rows in found.rows.values()] == [["work"], ["before"], ["early"]]
    assert "its process died (Aborted)" in (tmp_path / journal.PAGE).read_text()
    assert (tmp_path / journal.CHART).exists()

    (tmp_path / "mended").touch()
    with (tmp_path / journal.JOURNAL).open("a") as file:
        file.write('\n{"stage": "cut off in the mid')
    assert running.run(survey, tmp_path, 10) == 0
    assert set(journal.Journal(tmp_path).states.values()) == {journal.DONE}
    assert (tmp_path / "ran").read_text() == first
    assert "died" not in (tmp_path / journal.PAGE).read_text()


def test_another_machines_folder_is_refused(tmp_path):
    journal.begin(tmp_path, "an H100")
    with pytest.raises(UsageError, match="holds a survey of an H100"):
        journal.begin(tmp_path, "an L4")


@pytest.mark.parametrize(
    "options", [["--minutes", "3"], ["--survey", "x", "--tune"], ["--survey", __file__]]
)
def test_bad_options_are_refused(options):
    assert main(["bench", *options]) == 2
