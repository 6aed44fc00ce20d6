"""A recorded launch against Triton's own, by the bits that reach the driver."""

from unittest import mock

import pytest
import torch

from fxweld.bench.survey import steps
from fxweld.kernels.gpu.runtime import targets
from fxweld.lowerings import LOWERINGS
from fxweld.lowerings.lowering import forget_plans
from fxweld.ops import attention, library
from fxweld.proof import simulation
from fxweld.proof.op_db import OP_DB
from tests.proof import stub_driver
from tests.support import copies

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
RECORDED = [name for name, info in OP_DB.items() if not LOWERINGS[info.op].serves_cpu]


def _counting_tritons_launches():
    from triton import JITFunction

    return mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run)


def _with_buffers(op, args):
    lowering = LOWERINGS[library.overload_for(op, args)]
    plan = lowering.plan(targets.target_of(simulation.CPU), *args)
    buffers = plan.scratch.values(), plan.results
    scratch, results = ([torch.empty(s, dtype=d) for s, d in each] for each in buffers)
    return lowering.out_op, lowering.out_arguments(plan, args, scratch, results)


def _launched(op, args):
    with stub_driver.launches() as launches, _counting_tritons_launches() as run:
        op(*args)
    return [each[:3] for each in launches], run.call_count


def _compare(name, sample):
    info, replayed = OP_DB[name], 0
    with stub_driver.running():
        cases = list(info.cases(simulation.CPU))
        for size, dtype, choice, _ in [cases[0], *sample(cases[1:])]:
            with choice():
                forget_plans()
                op, first = _with_buffers(info.op, info.sample(size, dtype, simulation.CPU))
                op(*first)
                second = copies(first)
                found, through_triton = _launched(op, second)
                forget_plans()
                assert found == _launched(op, second)[0], size
                replayed += bool(found) and not through_triton
    return replayed


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("name", RECORDED)
def test_a_replay_at_other_addresses_launches_what_triton_would(compiler, sample, name):
    assert compiler(_compare, name, sample(2)) > 0


def _after_a_change():
    query, key = torch.randn(1, 4, 1, 48).bfloat16(), torch.randn(2, 1, 1, 20, 48).bfloat16()
    shifted = torch.randn(query.numel() + 1).bfloat16()[1:].view(query.shape)
    calls = [(query, key[0], key[0, ..., :32])] * 2
    calls += [(query, key[0], key[1, ..., :32]), (shifted, key[0], key[0, ..., :32])]
    with stub_driver.running():
        forget_plans()
        return [_launched(attention.OP, attention.Arguments(*each))[1] for each in calls]


def test_other_aliasing_or_alignment_is_not_replayed(compiler):
    assert compiler(_after_a_change) == [1, 0, 1, 1]


def _second_step():
    with torch.no_grad(), stub_driver.running():
        step = steps.hollow("Llama-3 1B", 1, False, slots=1000)
        step()
        launches, through_triton = _launched(step, ())
    return len(launches), through_triton


def test_a_later_decode_step_never_binds_or_specialises_a_kernel(compiler):
    assert compiler(_second_step) == (11, 0)
