"""One check or measurement that fails costs its own row, and no other."""

import contextlib
import json
import multiprocessing
import os
import re
import signal
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fxweld.bench import tune
from fxweld.bench.results import Failure, Row
from fxweld.bench.suites import SUITES
from fxweld.cli import check, main
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime.targets import TARGETS
from fxweld.measuring import tile_search
from fxweld.proof import levels, outcomes, simulation
from fxweld.proof.accuracy import naming
from fxweld.proof.op_db import OP_DB
from fxweld.proof.outcomes import Check


@pytest.fixture
def run_check(monkeypatch):
    """Checks two ops, with this function as their reference level."""

    def run(reference):
        monkeypatch.setattr(check, "OP_DB", list(OP_DB)[:2])
        monkeypatch.setattr(levels, "reference", reference)
        monkeypatch.setattr(levels, "replayed_on_cpu", lambda name: "replayed")
        return main(["check", "--device", "cpu"])

    return run


def test_an_error_is_a_row_that_names_it(run_check, capsys):
    def reference(name, device):
        if name == "linear":
            with naming("3 rows"):
                raise RuntimeError("it does not compile") from AttributeError("no type")
        return "fine"

    assert run_check(reference) == 1
    table, errors = capsys.readouterr()
    assert re.search(r"^linear +reference, cpu +FAILED: AttributeError: no type$", table, re.M)
    assert table.count("ok: ") == 3
    assert "1 failed." in table
    assert all(part in errors for part in ("Traceback", "it does not compile", "3 rows"))


def test_rows_appear_as_they_finish_and_outlast_ctrl_c(run_check, capsys):
    def reference(name, device):
        if name == "linear":
            return "fine"
        assert capsys.readouterr().out.count("ok: ") == 2
        raise KeyboardInterrupt

    assert run_check(reference) == 130
    assert "Interrupted after 2 of 4 checks, of which 0 failed." in capsys.readouterr().out


@pytest.mark.slow
def test_a_dead_worker_fails_its_own_check_and_ctrl_c_ends_the_others():
    proofs = {
        "dies": partial(signal.raise_signal, signal.SIGKILL),
        "sleeps": partial(time.sleep, 600),
        "passes": os.getpid,
        "raises": partial(int, "x"),
    }
    before = set(multiprocessing.active_children())
    checks = [Check(name, "level", prove) for name, prove in proofs.items()]
    with contextlib.closing(outcomes.in_workers(checks, 2, interpret=False)) as finished:
        (first, died), (second, passed), (third, raised) = (next(finished) for _ in range(3))
    assert [first.op, second.op, third.op] == ["dies", "passes", "raises"]
    assert (died.passed, passed.passed, raised.passed) == (False, True, False)
    assert "its process died (Killed" in died.summary
    assert "ValueError: invalid literal" in raised.summary
    assert set(multiprocessing.active_children()) == before


@pytest.mark.parametrize(
    ("error", "status"), [(torch.OutOfMemoryError("no room"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_suite_that_ends_early_keeps_its_rows(monkeypatch, tmp_path, capsys, error, status):
    def ends_early(device):
        yield Row("before", {"fxweld": 1.0})
        raise error

    monkeypatch.setitem(SUITES, "head", SimpleNamespace(needs=(), run=ends_early))
    later = SimpleNamespace(needs=(), run=lambda device: [Row("after", {"fxweld": 2.0})])
    monkeypatch.setitem(SUITES, "mlp", later)
    path = tmp_path / "figures.json"
    options = "--only", "head", "--only", "mlp", "--device", "cpu", "--json", str(path)
    assert main(["bench", *options]) == status
    figures, printed = json.loads(path.read_text()), capsys.readouterr().out
    assert figures["head"][0]["work"] == "before"
    assert "before" in printed
    if status == 1:
        assert "head: FAILED: OutOfMemoryError: no room" in printed
        assert "no room" in figures["failures"]["head"]
        assert figures["mlp"][0]["work"] == "after"
    else:
        assert "mlp" not in figures


def test_tuning_goes_on_after_a_tile_or_a_shape_fails(monkeypatch):
    target = TARGETS["sm_90"]
    shapes = [tiles.Shape("plain", torch.bfloat16, 16, features, 32) for features in (16, 32)]
    broken, sound = map(str, tiles.candidates(target, shapes[1])[:2])

    def peers(target, m, choices):
        if tile_search.shape_of(target, m) == shapes[0]:
            raise torch.OutOfMemoryError("no room")
        works = dict.fromkeys(["library", *map(str, choices)], lambda: None)
        return works | {broken: mock.Mock(side_effect=RuntimeError("out of resources"))}

    def measure(works):
        assert broken not in works
        return dict.fromkeys(works, 2.0) | {sound: 1.0}

    monkeypatch.setattr(tile_search, "peers", peers)
    monkeypatch.setattr(tiles, "table", lambda target: {})
    monkeypatch.setattr(tiles, "record", record := mock.Mock())
    results = list(tune.tune(target, shapes, simulation.CPU, measure))
    assert [(type(each), each.work) for each in results] == [
        (Failure, shapes[0].key),
        (Failure, f"{shapes[1].key}, {broken}"),
        (Row, shapes[1].key),
    ]
    assert "out of resources" in results[1].outcome.summary
    ((_, shape, entry),) = (call.args for call in record.call_args_list)
    assert (shape, str(entry.tile)) == (shapes[1], sound)
