"""What only a real GPU can show. These need no network, and no test package but pytest."""

import pytest
import torch
from torch import nn

import fxweld
from fxweld.proof import levels
from fxweld.proof.accuracy import Mismatch, expect_like_reference
from fxweld.proof.device_graphs import UserGraphs
from fxweld.proof.op_db import OP_DB
from tests import capture_cases, planted, replay_cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


@pytest.mark.parametrize("name", OP_DB)
def test_reference(name):
    assert levels.reference(name, CUDA).endswith("cases")


@pytest.mark.parametrize("name", OP_DB)
@pytest.mark.parametrize("by_inductor", [False, True])
def test_replay(name, by_inductor):
    assert levels.replayed_on_gpu(name, by_inductor) == "10,000 replays"


@pytest.mark.parametrize("fault", planted.FAULTS)
def test_the_replay_stress_catches(fault):
    planted.stress(planted.Sound, UserGraphs(), CUDA)
    with pytest.raises(Mismatch):
        planted.stress(fault, UserGraphs(), CUDA)


@pytest.mark.parametrize("case", replay_cases.CASES)
def test_replay_case(case):
    case(UserGraphs(), CUDA)


def test_offsets_past_32_bits():
    weight = torch.randn(2**19 + 16, 4096, dtype=torch.bfloat16, device=CUDA)
    x = torch.randn(2, 4096, dtype=torch.bfloat16, device=CUDA)
    last = fxweld.linear(x, weight)[:, -16:]
    expect_like_reference(last, nn.functional.linear, x, weight[-16:])


@pytest.mark.parametrize("case", capture_cases.CASES)
def test_a_captured_decode_step(case):
    # It is long enough for the cache to grow.
    assert capture_cases.generate_like_eager(case, 300, CUDA).endswith("; captured")
