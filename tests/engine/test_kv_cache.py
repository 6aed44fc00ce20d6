"""A cache grows in place, and still acts as transformers' own, whose tensors never change."""

import copy
import functools

import pytest
import torch
from transformers import DynamicCache, DynamicLayer

from fxweld.bench.decode import cache_keyword
from tests.engine.support import IDS, MASK, RECORDED, cache_of, close, generate_alike, pair
from tests.support import profiled


def step(model, cache, ids):
    return model(ids, **{cache_keyword(model): cache}).logits


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_it_grows_past_its_buffers_with_no_new_trace(name, traces):
    eager, compiled = pair(name)
    generate_alike(eager, compiled, attention_mask=MASK)
    count = len(traces)
    found, ran = generate_alike(eager, compiled, tokens=150, attention_mask=MASK)
    assert len(traces) == count
    assert ran["fxweld::run_plan"] >= 149
    expected = eager(found.sequences[:, :-1], attention_mask=torch.ones(3, 158).long())
    for own, theirs in zip(cache_of(found).layers, cache_of(expected).layers, strict=True):
        assert type(own) is type(theirs)
        assert (own.keys.shape, own.get_seq_length()) == (theirs.keys.shape, 158)


def test_a_step_does_not_copy_it():
    _, compiled = pair()
    cache = cache_of(compiled(IDS))
    address = cache.layers[0].keys.data_ptr()
    step(compiled, cache, IDS[:, :1])
    assert cache.layers[0].keys.data_ptr() == address


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_it_passes_between_eager_and_compiled_models(name):
    eager, compiled = pair(name)
    cache, expected = DynamicCache(config=eager.config), eager(IDS).logits
    turns = (compiled, 0, 3), (eager, 3, 4), (compiled, 4, 5), (compiled, 5, 8), (eager, 8, 9)
    for model, start, end in turns:
        close(step(model, cache, IDS[:, start:end]), expected[:, start:end])


def test_no_tensor_that_a_user_holds_is_overwritten():
    eager, compiled = pair()
    cache = DynamicCache()
    step(compiled, cache, IDS[:, :6])
    held, values = cache.layers[0].keys, cache.layers[0].keys.clone()
    deep, shallow = copy.deepcopy(cache), copy.copy(cache)
    shallow.layers = list(map(copy.copy, cache.layers))
    for token, own in enumerate((cache, deep, shallow)):
        step(compiled, own, IDS[:, token : token + 1])
    for token, own in enumerate((cache, deep, shallow)):
        ids = torch.cat([IDS[:, :6], IDS[:, token : token + 1], IDS[:, 8:]], 1)
        close(step(compiled, own, IDS[:, 8:]), eager(ids).logits[:, -1:])
    cache.crop(-5)
    close(step(compiled, cache, IDS[:, 7:8]), eager(IDS[:, [0, 1, 2, 7]]).logits[:, -1:])
    assert torch.equal(held, values)


def test_a_later_turn_of_generate():
    eager, compiled = pair()
    first, _ = generate_alike(eager, compiled, IDS[:1])
    ids = torch.cat([first.sequences, IDS[1:2]], 1)
    found = compiled.generate(ids, max_new_tokens=5, **{cache_keyword(eager): cache_of(first)})
    assert torch.equal(found, eager.generate(ids, max_new_tokens=5))


def test_a_failed_call_leaves_it_as_it_was():
    eager, compiled = pair()
    cache = cache_of(compiled(IDS[:, :8]))
    with pytest.raises(IndexError):
        step(compiled, cache, torch.full((3, 100), 999))
    close(step(compiled, cache, IDS[:, 8:]), eager(IDS).logits[:, 8:])


def test_another_kind_of_cache_takes_the_ordinary_backend():
    eager, compiled = pair()
    with pytest.warns(UserWarning, match="its cache is a StaticCache") as caught:
        _, ran = generate_alike(eager, compiled, is_native=False, cache_implementation="static")
    assert sum("fxweld" in str(each.message) for each in caught) == 1
    assert ran["fxweld::attention_out"]


def test_a_callback_sees_and_edits_the_cache_that_was_passed():
    def run(model):
        cache, lengths = DynamicCache(), []

        def edit(ids, scores):
            lengths.append(cache.get_seq_length())
            cache.layers[0].values = cache.layers[0].values * 0.5
            return scores

        settings = {"min_new_tokens": 4, "max_new_tokens": 4, "logits_processor": [edit]}
        found = model.generate(IDS, past_key_values=cache, **settings, **RECORDED)
        assert lengths == [9, 10, 11, 12]
        return found.logits

    eager, compiled = pair()
    found, ran = profiled(run, compiled)
    close(found, run(eager))
    assert ran["fxweld::run_plan"]


@pytest.mark.parametrize("is_on_the_class", [True, False])
def test_a_patched_update_takes_the_ordinary_backend(monkeypatch, is_on_the_class):
    (eager, compiled), update = pair(), DynamicLayer.update

    @functools.wraps(update)
    def halved(self, keys, values, *args, **kwargs):
        return update(self, keys, values / 2, *args, **kwargs)

    caches = [DynamicCache(config=eager.config) for _ in range(2)]
    if is_on_the_class:
        monkeypatch.setattr(DynamicLayer, "update", halved)
    else:
        for cache in caches:
            cache.layers[0].update = functools.partial(halved, cache.layers[0])
    with pytest.warns(UserWarning, match="a method of its cache is patched"):
        found = step(compiled, caches[0], IDS)
    close(found, step(eager, caches[1], IDS))
