import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.ops import experts
from fxweld.proof.accuracy import expect_close
from tests.support import profiled, reasons

pytestmark = pytest.mark.usefixtures("without_gradients")


def operands(counts=(2, 0, 1, 0)):
    shapes = (sum(counts), 16), (4, 48, 16), (4, 16, 24)
    offsets = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    return *((torch.randn(shape) / 3).bfloat16() for shape in shapes), offsets


def by_loop(x, weight, offs):
    counts = offs.diff(prepend=offs.new_zeros(1)).tolist()
    return torch.cat([rows @ own for rows, own in zip(x.split(counts), weight, strict=True)])


def merged(x, gate_up, down, offsets, multiply=F.grouped_mm, activation=F.silu):
    gate, up = multiply(x, gate_up.transpose(-2, -1), offs=offsets).chunk(2, dim=-1)
    return multiply(activation(gate) * up, down.transpose(-2, -1), offs=offsets)


def apart(x, gate_up, down, offsets, multiply=F.grouped_mm):
    up, gate = (multiply(x, half.mT, offs=offsets) for half in gate_up.chunk(2, 1))
    return multiply(up * F.gelu(gate.clamp(max=0.5)), down.mT, offs=offsets)


def interleaved(x, gate_up, down, offsets, multiply=F.grouped_mm):
    both = multiply(x, gate_up.mT, offs=offsets)
    return multiply(F.silu(both[:, 1::2]) * (both[:, ::2] + 1), down.mT, offs=offsets)


def run(function, *args, inner="eager"):
    backend = fxweld.Backend(inner)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    compiled(*args)
    actual, ran = profiled(compiled, *args)
    launches = ran["fxweld::experts_out"] + ran["fxweld::grouped_linear_out"]
    assert backend.reports[0].count("experts") == launches
    return actual, backend.reports[0]


@pytest.mark.parametrize("counts", [(2, 0, 1, 0), (0, 40, 3, 1)])
@pytest.mark.parametrize(
    ("function", "inner"), [(merged, "inductor"), (apart, "aot_eager"), (interleaved, "eager")]
)
def test_spellings(function, inner, counts):
    *floats, offsets = args = operands(counts)
    actual, report = run(function, *args, inner=inner)
    oracle = function(*(each.double() for each in floats), offsets, by_loop)
    expect_close(actual, function(*args), oracle)
    assert report.count("experts") == 1


def with_biases(x, gate_up, down, offsets, multiply=F.grouped_mm):
    gate, up = (
        multiply(x, gate_up.mT.contiguous(), offs=offsets).add_(gate_up[0, :, 0]).chunk(2, -1)
    )
    return multiply(F.silu(gate) * up, down.mT, offs=offsets) + x


def without_a_gate(x, gate_up, down, offsets, multiply=F.grouped_mm):
    return multiply(multiply(x, gate_up[:, :24].mT, offs=offsets).relu(), down.mT, offs=offsets)


@pytest.mark.parametrize(
    ("function", "inner"), [(with_biases, "inductor"), (without_a_gate, "eager")]
)
def test_other_experts_take_an_op_for_each_projection(function, inner):
    *floats, offsets = args = operands()
    actual, report = run(function, *args, inner=inner)
    oracle = function(*(each.double() for each in floats), offsets, by_loop)
    expect_close(actual, function(*args), oracle)
    assert report.count("experts") == 2


def other_offsets(x, gate_up, down, offsets):
    gate, up = F.grouped_mm(x, gate_up.mT, offs=offsets).chunk(2, -1)
    return F.grouped_mm(F.silu(gate) * up, down.mT, offs=offsets.clamp(min=3))


def returned_gate(x, gate_up, down, offsets):
    gate, up = F.grouped_mm(x, gate_up.mT, offs=offsets).chunk(2, -1)
    return F.grouped_mm(F.silu(gate) * up, down.mT, offs=offsets) + gate[:, :16]


def overlapping(start):
    def function(x, gate_up, down, offsets):
        both = F.grouped_mm(x, gate_up.mT, offs=offsets)
        gate, up = both[:, :24], both[:, start : start + 24]
        return F.grouped_mm(F.silu(gate, inplace=True) * up, down.mT, offs=offsets)

    return function


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (overlapping(0), "its gate and up overlap"),
        (overlapping(23), "its gate and up overlap"),
        (other_offsets, "offsets differ"),
        (returned_gate, "an intermediate is also used"),
        (lambda *args: merged(*args, activation=F.relu), "not SiLU, GELU or squared ReLU"),
    ],
)
def test_declined(function, reason):
    args = operands()
    actual, report = run(function, *args)
    assert torch.equal(actual, function(*args))
    assert reason in reasons(report, "experts")[0]


@pytest.mark.parametrize("ends", [[2, 1, 3, 3], [1, 2, 3, 4], [-1, 1, 2, 3]])
def test_offsets_that_leave_x_are_an_error(ends):
    x, gate_up, down, _ = operands()
    offsets = torch.tensor(ends, dtype=torch.int32)
    with pytest.raises(ValueError, match="offsets must rise"):
        experts.OP(x, *gate_up.chunk(2, 1), down, offsets, "silu", None, None)
