import math

import pytest
import torch
import torch.nn.functional as F

from fxweld.ops import pointwise
from tests.support import DTYPES, Joining, copies, profiled, weight

pytestmark = pytest.mark.usefixtures("without_gradients")


def run(between, dtype=torch.float32):
    """Returns the launches of the op, after checking that results and arguments are eager's."""

    def function(x, w, other):
        return between(F.linear(x, w), other)

    # The matmul is exact, so that the results can be compared closely.
    args = torch.randn(2, 3, 40).to(dtype), torch.eye(40, dtype=dtype), weight(3, 40, dtype)
    backend = Joining("eager", disable=("epilogue", "sequence"))
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    compiled(*copies(args))
    ours, theirs = copies(args), copies(args)
    (found, ran), expected = profiled(compiled, *ours), function(*theirs)
    torch.testing.assert_close((found, ours), (expected, theirs), check_stride=True, equal_nan=True)
    assert backend.reports[0].count("pointwise") == ran["fxweld::pointwise_out"]
    return ran["fxweld::pointwise_out"]


def gelu_new(y, other):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0))))


def clamped(y, other):
    gate, up = y[..., ::2].clamp(min=None, max=0.7), y[..., 1::2].clamp(-0.7, 0.7)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


SPELLINGS = {
    "GPT-2": gelu_new,
    "GELU": lambda y, other: F.gelu(y) - F.gelu(y, approximate="tanh") * 2,
    "squared ReLU": lambda y, other: F.relu(y).square(),
    "gpt-oss": clamped,
    "a shared expert": lambda y, other: other + torch.sigmoid(y[..., :1]) * y,
    "a number first": lambda y, other: 1 - 2 / F.softplus(y),
    "widened": lambda y, other: (y.float() * F.silu(other.float())).to(y.dtype),
    "rounded on the way": lambda y, other: y.bfloat16().float() - y,
    "in place": lambda y, other: y.mul_(other).add_(2).relu_(),
    "transposed": lambda y, other: y.transpose(0, 1).neg().exp() / other[:, None],
    "a copy": lambda y, other: y.unflatten(2, (-1, 2)).mT.contiguous(),
    "a reshape that copies": lambda y, other: y[..., :7].reshape(2, -1),
    "a signed zero": lambda y, other: y / -0.0,
    "NaN": lambda y, other: ((y - y) / 0).clamp(-1, 1).relu(),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sampled
def test_spellings(name, dtype):
    assert run(SPELLINGS[name], dtype) == 1


def test_a_wider_tensor_of_no_axes_stays_with_eager():
    large = torch.tensor(7e4)
    assert run(lambda y, other: large * y, torch.float16) == 0


def read_before_a_write(y, other):
    product = y * other
    other.add_(1)
    return product + other


def written_through_a_view(y, other):
    y[0].mul_(2)
    return y


@pytest.mark.parametrize(
    ("between", "launches"),
    [
        (lambda y, other: other.add_(y[0]), 0),
        (written_through_a_view, 0),
        (lambda y, other: torch.add(y, other, alpha=2), 0),
        (lambda y, other: y.div(other, rounding_mode="floor"), 0),
        (lambda y, other: F.softplus(y, 2), 0),
        (lambda y, other: y.double() * 2, 0),
        (lambda y, other: y * (other > 0), 0),
        (lambda y, other: (y, other.sigmoid()), 0),
        (read_before_a_write, 2),
        (lambda y, other: ((z := y.tanh()), z * 2), 2),
        (lambda y, other: sum(y * row for row in (*other, *other.flip(1))), 3),
    ],
)
def test_what_stays_apart(between, launches):
    assert run(between) == launches


@pytest.mark.parametrize(
    "program",
    ["", "mul:0:1,float32:4", "neg:4,float32:4", "cos:0,float32:4", "constant:0,float32:4"],
)
def test_a_wrong_program_is_refused(program):
    x = torch.ones(3)
    with pytest.raises(ValueError, match="program"):
        pointwise.OP(x, None, None, None, program, [])
    with pytest.raises(ValueError, match="program"):
        pointwise.OUT_OP(x, None, None, None, program, [], torch.empty(3))
