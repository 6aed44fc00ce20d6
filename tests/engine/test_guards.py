"""Whatever changes between calls, or differs between layers, the result is eager's."""

import contextlib
import copy
import functools
import gc
import random
import warnings

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import fxweld
from tests.engine.support import IDS, build, close, generate_alike, logits_alike, pair

FACTOR, SEEN, COUNT = 1.0, [], 0


def new_weight(model):
    layer = model.model.layers[1].mlp.up_proj
    layer.weight = nn.Parameter(layer.weight * 2)


def new_data(model):
    weight = model.model.layers[1].self_attn.v_proj.weight
    weight.data = weight.data.flip(0)


CHANGES = {
    "values": lambda model: model.lm_head.weight.mul_(2),
    "weight": new_weight,
    "data": new_data,
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.GELU()),
    "order": lambda model: model.model.layers[0].add_module("mlp", model.model.layers[1].mlp),
    "quantize": lambda model: fxweld.quantize(model, "int8", activations=None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_between_calls(change):
    eager, compiled = pair()
    before, _ = generate_alike(eager, compiled)
    CHANGES[change](eager), CHANGES[change](compiled)
    after, _ = generate_alike(eager, compiled)
    assert not torch.equal(before.logits[0], after.logits[0])


def test_new_weights_need_no_trace_and_a_new_dtype_gets_one(traces):
    eager, compiled = pair()
    logits_alike(eager, compiled)
    count = len(traces)
    new_weight(eager), new_weight(compiled)
    compiled.generation_config.temperature = 0.5
    expected = logits_alike(eager, compiled)
    assert len(traces) == count
    found = compiled.to(torch.bfloat16)(IDS).logits
    assert found.dtype == torch.bfloat16
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_dropout_in_train_mode():
    eager, compiled = pair("gpt2", attn_pdrop=0.0)
    expected = logits_alike(eager, compiled)
    found = []
    for model in (eager.train(), compiled.train()):
        torch.manual_seed(0)
        found.append(model(IDS).logits)
    close(*found)
    assert not torch.allclose(found[1], expected)


def test_hooks_that_come_and_go():
    eager, compiled = pair()
    plain, handles = logits_alike(eager, compiled), []

    def add_hooks(layer):
        for model in (eager, compiled):
            mlp = model.model.layers[layer].mlp
            handles.append(mlp.register_forward_hook(lambda module, args, result: result * 3))

    add_hooks(0)
    with pytest.warns(UserWarning, match=r"`model\.layers\.0\.mlp` has a hook"):
        logits_alike(eager, compiled)
    add_hooks(1)
    logits_alike(eager, compiled)
    for handle in handles:
        handle.remove()
    assert torch.equal(logits_alike(eager, compiled), plain)


def test_a_hook_on_the_model_sees_every_token():
    eager, compiled = pair()
    calls = []
    compiled.register_forward_hook(lambda *args: calls.append(1))
    generate_alike(eager, compiled)
    assert len(calls) == 6


def test_patched_code_and_globals(monkeypatch):
    eager, compiled = pair()
    found = [logits_alike(eager, compiled)]
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x * FACTOR)
    found.append(logits_alike(eager, compiled))
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    found.append(logits_alike(eager, compiled))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    found.append(logits_alike(eager, compiled))
    assert len({each.sum().item() for each in found}) == 4


def count(*args):
    global COUNT
    COUNT += 1


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_collection_does_not_hide_what_a_trace_reads(monkeypatch, request):
    gc.callbacks.append(count)
    request.addfinalizer(lambda: gc.callbacks.remove(count))

    def rotate_half(x):
        # So many new containers start a collection.
        assert [[] for _ in range(2 * gc.get_threshold()[0])]
        return (lambda: x * FACTOR)()

    monkeypatch.setattr(modeling_llama, "rotate_half", rotate_half)
    eager, compiled = pair()
    before = logits_alike(eager, compiled)
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    assert not torch.equal(logits_alike(eager, compiled), before)
    assert gc.isenabled()


def test_a_swallowed_refusal_still_declines(monkeypatch):
    def rotate_half(x):
        with contextlib.suppress(Exception):
            count()
        return x

    monkeypatch.setattr(modeling_llama, "rotate_half", rotate_half)
    eager, compiled = pair()
    with pytest.warns(UserWarning, match="writes to the global `COUNT`"):
        found = compiled(IDS).logits
    close(found, eager(IDS).logits)


@pytest.mark.parametrize(
    ("name", "config", "graphs"),
    [
        ("qwen3", {}, "4 layers run 1 graph"),
        ("smollm3", {"no_rope_layer_interval": 2}, "4 layers run 2 graphs"),
        ("diffllama", {}, "4 layers run 4 graphs"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, None),
    ],
)
@pytest.mark.slow
def test_layers_share_a_graph_only_if_they_are_alike(name, config, graphs):
    eager, compiled = pair(name, num_hidden_layers=4, **config)
    logits_alike(eager, compiled)
    assert graphs is None or fxweld.explain(compiled, IDS).sites[-1].note.endswith(graphs)


class Wrapped(nn.Module):
    def __init__(self, inner, index, after):
        super().__init__()
        self.inner, self.index, self.after, self.calls = inner, index, after, 0

    def forward(self, x):
        return self.after(self, self.inner(x))


def wrapped_pair(after):
    eager = build()
    for index, layer in enumerate(eager.model.layers):
        layer.mlp = Wrapped(layer.mlp, index, after)
    return eager, fxweld.compile(copy.deepcopy(eager), inner="eager")


@pytest.mark.parametrize(
    "after",
    [
        lambda self, y: y * (1 + self.index),
        lambda self, y: y * [2, 3][self.index],
        lambda self, y: y * {0: 2, 1: 3}[self.index],
        lambda self, y: -y if self.index else y,
        lambda self, y: y + self.index,
        lambda self, y: y * 2 if y.shape[0] == 1 else y,
        lambda self, y: y * 2 if y.shape[1] > 4 else y,
        lambda self, y: y * y[:, :2].shape[1],
        lambda self, y: y * y.squeeze().dim(),
        lambda self, y: y / y.shape[1] ** 0.5,
    ],
)
@pytest.mark.slow
def test_code_that_reads_its_index_or_a_size(after):
    eager, compiled = wrapped_pair(after)
    for ids in (IDS, IDS[:1], IDS[:, :3], IDS[:, :1]):
        logits_alike(eager, compiled, ids, use_cache=False)


def counts(self, y):
    self.calls += 1
    return y * self.calls


@functools.cache
def table(width):
    return torch.arange(width) / width


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (counts, r"its forward changes `model\.layers\.0\.mlp\.calls`"),
        (lambda self, y: y if y.sum() > 0 else -y, "depends on a tensor's values"),
        (lambda self, y: y * (random.random() < 2), "it calls `random`"),
        (lambda self, y: SEEN.append(y) or y, "its forward changes `SEEN`"),
    ],
)
@pytest.mark.slow
def test_code_that_cannot_be_traced_says_why(after, reason):
    eager, compiled = wrapped_pair(after)
    with pytest.warns(UserWarning, match=reason):
        close([compiled(IDS).logits for _ in range(2)], [eager(IDS).logits for _ in range(2)])
    logits_alike(eager, compiled)
    assert all(type(each) is torch.Tensor for each in SEEN)
    SEEN.clear()


def test_no_fake_tensor_stays_in_a_users_cache():
    eager, compiled = wrapped_pair(lambda self, y: y * table(y.shape[-1]))
    table.cache_clear()
    close(compiled(IDS).logits, eager(IDS).logits)


@pytest.mark.slow
def test_dynamic_rope_replaces_its_frequencies_within_a_call(traces):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    eager, compiled = pair(rope_parameters=rope, max_position_embeddings=12)
    with pytest.warns(UserWarning, match="depends on a tensor's values"):
        generate_alike(eager, compiled, tokens=8, is_native=False)
    assert len(traces) == 2


@pytest.mark.slow
def test_longrope_switches_its_frequencies_and_drops_its_cache_within_a_call():
    rope = {"rope_type": "longrope", "factor": 4.0, "rope_theta": 100.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    lengths = {"max_position_embeddings": 48, "original_max_position_embeddings": 12}
    eager, compiled = pair("phi3", rope_parameters=rope, **lengths)
    # Older versions of transformers choose the frequencies by a branch on the positions.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = [generate_alike(eager, compiled, tokens=8, is_native=None)[1] for _ in range(2)]
    assert runs[1]["fxweld::run_plan"] or any("tensor's values" in str(w.message) for w in caught)
