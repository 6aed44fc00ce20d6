"""Models with recurrent layers run as programs, and leave their states as eager does."""

import copy
import sys

import pytest
import torch
from transformers import DynamicCache

import fxweld
from fxweld.bench.decode import cache_keyword
from tests.engine import architectures
from tests.engine.support import IDS, MASK, cache_of, close, generate_alike

IDS = IDS % architectures.VOCABULARY


def pair(name, **settings):
    model = architectures.build(name, is_causal=True)
    return model, fxweld.compile(copy.deepcopy(model), inner="eager", **settings)


def assert_same_states(found, expected):
    for own, theirs in zip(found.layers, expected.layers, strict=True):
        assert vars(own).keys() == vars(theirs).keys()
        for name, held in vars(theirs).items():
            if name in ("dtype", "device"):
                assert vars(own)[name] == held
            else:
                close(vars(own)[name], held)


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("lfm2", {"causal_conv"}),
        pytest.param(
            "qwen3_5_text",
            {"causal_conv", "gated_delta", "gated_delta_scan"},
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen3_next", {"gated_delta", "experts"}, marks=pytest.mark.slow),
        pytest.param("falcon_h1", {"selective_update", "attention"}, marks=pytest.mark.slow),
        pytest.param("nemotron_h", {"causal_conv", "selective_update"}, marks=pytest.mark.slow),
    ],
)
def test_generate(name, ops, traces):
    eager, compiled = pair(name)
    found, ran = generate_alike(eager, compiled, IDS, attention_mask=MASK)
    assert all(ran[f"fxweld::{op}_out"] for op in ops)
    expected = eager.generate(
        IDS, attention_mask=MASK, max_new_tokens=6, min_new_tokens=6, return_dict_in_generate=True
    )
    assert_same_states(cache_of(found), cache_of(expected))
    count = len(traces)
    # This is several chunks of a scan.
    generate_alike(eager, compiled, IDS.repeat(1, 15), tokens=3)
    assert len(traces) == count


def test_a_cache_passes_between_eager_and_compiled_models():
    eager, compiled = pair("lfm2")
    cache, expected = DynamicCache(config=eager.config), eager(IDS).logits
    turns = (compiled, 0, 1), (compiled, 1, 2), (eager, 2, 3), (compiled, 3, 7), (eager, 7, 9)
    for model, start, end in turns:
        logits = model(IDS[:, start:end], **{cache_keyword(model): cache}).logits
        close(logits, expected[:, start:end])


def test_beam_search():
    generate_alike(*pair("lfm2"), IDS, num_beams=2)


def test_speculation_says_why_it_is_off():
    with pytest.warns(UserWarning, match="recurrent states could not take a wrong guess back"):
        generate_alike(*pair("lfm2", speculate=True), IDS[:1])


def test_a_state_that_is_set_directly_is_a_reason():
    _, compiled = pair("lfm2")
    layer, keyword = compiled.model.layers[0].conv, cache_keyword(compiled)
    forward = layer.forward

    def replacing(*args, **kwargs):
        result = forward(*args, **kwargs)
        states = kwargs[keyword].layers[0].conv_states
        states[0] = torch.zeros_like(states[0])
        return result

    layer.forward = replacing
    with pytest.raises(UserWarning, match="sets a recurrent layer's state"):
        compiled(IDS)


@pytest.mark.slow
def test_a_patched_scan_runs_itself(monkeypatch):
    eager, compiled = pair("qwen3_5_text")
    module = sys.modules[type(eager).__module__]
    scan = module.torch_chunk_gated_delta_rule
    assert generate_alike(eager, compiled, IDS)[1]["fxweld::gated_delta_scan_out"] >= 3

    def patched(*args, g, **kwargs):
        return scan(*args, g=g * 2, **kwargs)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", patched)
    compiled.generate(IDS, max_new_tokens=1)
    assert not generate_alike(eager, compiled, IDS)[1]["fxweld::gated_delta_scan_out"]
