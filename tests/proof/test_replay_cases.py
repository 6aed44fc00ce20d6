import pytest

from fxweld.proof import simulation
from fxweld.proof.simulated_graphs import SimulatedGraphs
from tests import replay_cases


@pytest.mark.parametrize("case", replay_cases.CASES)
def test_replay_case(case):
    case(SimulatedGraphs(), simulation.CPU)


def _on_the_templates(case):
    with simulation.simulating("sm_90"):
        case(SimulatedGraphs(), simulation.CPU)


@pytest.mark.parametrize(
    "case",
    [
        replay_cases.a_captured_training_step,
        replay_cases.a_mask_that_widens_in_place,
        replay_cases.a_cache_that_fills_under_replay,
        replay_cases.a_routing_that_changes_under_replay,
    ],
)
@pytest.mark.slow
@pytest.mark.sampled(count=2)
def test_the_templates(interpreter, case):
    interpreter(_on_the_templates, case)
