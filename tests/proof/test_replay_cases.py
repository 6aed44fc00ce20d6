import pytest

from fxweld.proof.simulated_graphs import SimulatedGraphs
from fxweld.proof.simulation import CPU
from tests import replay_cases


@pytest.mark.parametrize("case", replay_cases.CASES)
def test_replay_case(case):
    case(SimulatedGraphs(), CPU)
