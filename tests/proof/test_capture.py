"""`fxweld.compile` on a GPU's route: the templates are interpreted, and the graphs simulated."""

import copy
import warnings
from unittest import mock

import pytest
import torch

import fxweld
from fxweld.engine import kv_cache
from fxweld.kernels.gpu.runtime import graphs
from fxweld.proof import simulation
from fxweld.proof.simulated_graphs import SimulatedCapturer, SimulatedGraph
from tests.capture_cases import CASES, SMALL, generate_like_eager
from tests.engine.support import build

pytestmark = pytest.mark.slow


def _spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _simulated(work, *args):
    with (
        simulation.simulating("sm_90"),
        mock.patch.object(graphs, "Capturer", SimulatedCapturer),
        _spy(SimulatedCapturer, "capture") as capture,
        _spy(SimulatedGraph, "replay") as replay,
    ):
        return work(*args, simulation.CPU), capture.call_count, replay.call_count


@pytest.mark.oldest
@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("case", CASES)
def test_replays_give_eagers_logits(interpreter, case):
    note, captures, replays = interpreter(_simulated, generate_like_eager, case, 6)
    assert note.endswith("; captured")
    # The prompt gives one token, and the first step warms up.
    assert (captures, replays) == (1, 4)


@torch.inference_mode()
def _growing(device):
    with mock.patch.object(kv_cache, "_LEAST_SPARE_ON_A_GPU", 16):
        return generate_like_eager("llama", 16, device)


def test_a_cache_that_grows_is_captured_again(interpreter):
    _, captures, replays = interpreter(_simulated, _growing)
    assert (captures, replays) == (2, 13)


def _with_changing_weights(device):
    model = build(**SMALL, num_hidden_layers=1)
    compiled, caches = fxweld.compile(copy.deepcopy(model), measure=False), [None, None]
    for step in range(7):
        ids = torch.randint(27, (1, 1 if step else 3))
        with torch.no_grad():
            for place, each in enumerate((model, compiled)):
                weight = each.model.layers[0].mlp.down_proj.weight
                if step == 3:
                    weight.mul_(2)
                elif step == 4:
                    weight.data = -weight.data
                result = each(ids, None, None, caches[place] and caches[place][1])
                caches[place] = result.logits, result.to_tuple()[1]
        torch.testing.assert_close(caches[1][0], caches[0][0], atol=2e-4, rtol=2e-4)


def test_a_replay_follows_weights_that_change_or_move(interpreter):
    _, captures, replays = interpreter(_simulated, _with_changing_weights)
    assert (captures, replays) == (2, 4)


def _unfused_attention(device):
    return generate_like_eager("llama", 4, device, disable=["attention"])


def test_the_report_says_why_a_step_is_not_captured(interpreter):
    note, captures, _ = interpreter(_simulated, _unfused_attention)
    assert "not captured: `" in note
    assert not captures


def _with_a_literal(device):
    model = build(**SMALL, num_hidden_layers=1)
    norm = model.model.norm.forward
    model.model.norm.forward = lambda x: norm(x) * torch.tensor([2.0], device=x.device)
    with warnings.catch_warnings(record=True) as caught:
        fxweld.compile(model, measure=False).generate(
            torch.tensor([[4, 5]]), min_new_tokens=4, max_new_tokens=4
        )
    return [str(each.message) for each in caught]


def test_a_step_that_needs_the_host_is_not_captured(interpreter):
    messages, captures, _ = interpreter(_simulated, _with_a_literal)
    assert any("needs the host" in each for each in messages), messages
    assert not captures
