"""Programs on disk serve a later model, unless anything that they depend on differs."""

import os

import pytest
import torch
from transformers.models.llama import modeling_llama

import fxweld
from fxweld import pipeline
from tests.engine.support import IDS, logits_alike, pair
from tests.support import python

pytestmark = pytest.mark.usefixtures("empty_store")
FACTOR = 1.0


@pytest.mark.slow
def test_what_the_key_covers(traces, monkeypatch):
    def traced(**config):
        traces.clear()
        logits_alike(*pair(**config))
        return bool(traces)

    assert [traced(), traced()] == [True, False]
    assert traced(rms_norm_eps=0.5)
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "rotate_half", lambda x: x * FACTOR)
        assert [traced(), traced()] == [True, False]
        patch.setitem(globals(), "FACTOR", 2.0)
        assert traced()
    assert not traced()
    monkeypatch.setattr(pipeline, "_FIRST", dict(pipeline._FIRST))
    fxweld.register_pass("nothing")(lambda node: None)
    assert traced()


def test_it_covers_environment_variables(traces, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x * float(os.getenv("ROTATION")))
    first, counts = pair(), []
    for value, models in (("1", first), ("3", first), ("3", pair()), ("5", pair())):
        monkeypatch.setenv("ROTATION", value)
        logits_alike(*models)
        counts.append(len(traces))
    assert counts == [1, 2, 2, 3]


def test_a_damaged_file_is_traced_again(traces, empty_store):
    logits_alike(*pair())
    (file,) = empty_store.rglob("*.pickle")
    file.write_bytes(file.read_bytes()[:-50])
    file.with_suffix(".partial").write_bytes(b"left by a process that was killed")
    logits_alike(*pair())
    logits_alike(*pair())
    assert len(traces) == 2


@pytest.mark.slow
def test_a_second_process_traces_nothing(folder, tmp_path):
    script = f"""if True:
        import sys, torch, transformers, fxweld
        model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})
        model.config.note = {str(tmp_path)!r}  # so that no other test has stored its programs
        ids = torch.tensor({IDS.tolist()})[:, : int(sys.argv[1])]
        expected = model.generate(ids, max_new_tokens=5)
        assert torch.equal(fxweld.compile(model).generate(ids, max_new_tokens=5), expected)
        print("fxweld.engine.tracing.trace" in sys.modules, len(model.forward.backend.reports))
    """
    assert [python("-c", script, n).stdout.split() for n in (4, 7)] == [
        ["True", "2"],
        ["False", "2"],
    ]


def test_weights_are_not_stored(empty_store):
    eager, compiled = pair()
    logits_alike(eager, compiled)
    eager, compiled = pair()
    for model in (eager, compiled):
        model.model.rotary_emb.inv_freq.copy_(torch.linspace(1, 0, 8))
    logits_alike(eager, compiled)
    assert len(list(empty_store.rglob("*.pickle"))) == 1
