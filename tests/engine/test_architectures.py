"""Each architecture gives eager's logits and runs our ops, by a program or else by the backend."""

import copy
import warnings

import pytest
import torch

import fxweld
from tests import support
from tests.engine import architectures
from tests.engine.support import IDS, MASK, generate_alike
from tests.support import profiled

pytestmark = pytest.mark.slow


def check(model_type, is_causal):
    """Returns the reasons for which calls left the new path."""
    model = architectures.build(model_type, is_causal)
    if model is None:
        pytest.skip("its default config does not shrink to a model that runs")
    expected = architectures.logits(model)
    fxweld.compile(model, inner="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, ran = profiled(architectures.logits, model)
    for own, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(own, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())
    assert any(name.startswith("fxweld::") and name.endswith("_out") for name in ran)
    reasons = [str(each.message) for each in caught if str(each.message).startswith("fxweld")]
    assert reasons or ran["fxweld::run_plan"]
    return reasons


@pytest.mark.parametrize("model_type", architectures.CAUSAL)
@pytest.mark.sampled(count=8)
def test_causal(model_type):
    assert all("because" in reason for reason in check(model_type, is_causal=True))


@pytest.mark.parametrize("model_type", architectures.ENCODER_DECODERS)
@pytest.mark.sampled(count=2)
def test_encoder_decoder(model_type):
    assert all("because" in reason for reason in check(model_type, is_causal=False))


def test_most_causal_architectures_take_the_new_path(request):
    if not request.config.option.full:
        pytest.skip("only --full builds them all")
    taken = []
    for model_type in architectures.CAUSAL:
        if (model := architectures.build(model_type, is_causal=True)) is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message="fxweld")
                try:
                    taken.append(bool(architectures.logits(fxweld.compile(model))))
                except UserWarning:
                    taken.append(False)
    assert sum(taken) >= 0.8 * len(taken) > 100


@pytest.mark.parametrize(
    "model_type",
    ["lfm2", "qwen3_5_text", "mamba2", "gemma4_text", "gpt_oss", "qwen3_moe", "qwen2_moe", "gpt2"],
)
def test_a_step_is_one_call(model_type):
    model = architectures.build(model_type, is_causal=True)
    compiled = fxweld.compile(copy.deepcopy(model))
    _, ran = generate_alike(model, compiled, IDS % architectures.VOCABULARY, tokens=5)
    # The first token is the prompt's, and the second binds the step.
    assert ran["fxweld::run_plan"] == 3


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("xglm", "it reshapes its scores around a mask"),
        ("gpt_neox_japanese", "it reshapes its scores around a mask"),
        ("granite_swa", "is also used by `logsumexp`"),
        ("openai-gpt", "scales its scores by a tensor"),
    ],
)
def test_attention_that_does_not_fuse_has_a_reason(model_type, reason):
    model = fxweld.compile(architectures.build(model_type, is_causal=True))
    ids = IDS % architectures.VOCABULARY
    found = support.reasons(fxweld.explain(model, ids, attention_mask=MASK), "attention")
    assert len(found) == architectures.LAYERS
    assert all(reason in each for each in found)
