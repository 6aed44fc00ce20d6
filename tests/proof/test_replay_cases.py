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


def test_the_templates_in_a_captured_training_step(interpreter):
    interpreter(_on_the_templates, replay_cases.a_captured_training_step)


def test_the_templates_follow_a_mask_that_widens(interpreter):
    interpreter(_on_the_templates, replay_cases.a_mask_that_widens_in_place)
