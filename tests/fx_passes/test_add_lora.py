import pytest
import torch
import torch.nn.functional as F

from fxweld.ops import add_lora
from fxweld.proof.op_db import OP_DB
from tests.support import DTYPES, Joining, run_like_eager, weight

pytestmark = pytest.mark.usefixtures("without_gradients")


def layer(x, w, a, b, scaling=2.0):
    y = F.linear(x, w)
    low = F.linear(F.dropout(x.to(a.dtype), 0.1, training=False), a)
    return (y + F.linear(low, b) * scaling).to(y.dtype)


def launches(function, dtype=torch.bfloat16, adapters=torch.float32, rows=3):
    """How often the op ran, after checking that results and arguments are eager's."""
    x, w = torch.randn(2, rows, 40).to(dtype), weight(40, 40, dtype)
    args = x, w, weight(5, 40, adapters), weight(40, 5, adapters)
    report, ran = run_like_eager(function, args, Joining("eager"), False)
    assert report.count("add_lora") == ran["fxweld::add_lora_out"]
    return ran["fxweld::add_lora_out"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(("count", "expected"), [(1, 1), (3, 1), (4, 2)])
@pytest.mark.sampled
def test_siblings_share_a_launch(dtype, is_wide, count, expected):
    def function(x, w, a, b):
        return tuple(layer(x, w[i:], a, b[i:], i - 0.5).cos() for i in range(count))

    assert launches(function, dtype, torch.float32 if is_wide else dtype) == expected


def test_a_prompt():
    assert launches(layer, rows=45) == 1


def chained(x, w, a, b):
    return layer(layer(x, w, a, b), w, a, b)


def with_a_base_that_reads_its_sibling(x, w, a, b):
    first = layer(x, w, a, b)
    second = F.linear(first.view(x.shape), w) + F.linear(F.linear(x.to(a.dtype), a), b)
    return first, second.to(x.dtype)


def with_a_write_between(x, w, a, b):
    first = layer(x, w, a, b)
    x.mul_(-2)
    return first, layer(x, w, a, b)


@pytest.mark.parametrize("adapters", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "function", [chained, with_a_base_that_reads_its_sibling, with_a_write_between]
)
def test_what_depends_on_the_first_launch_has_its_own(function, adapters):
    assert launches(function, adapters=adapters) == 2


def test_a_write_after_the_cast_of_x_is_declined():
    def function(x, w, a, b):
        wide = x.to(a.dtype)
        x.add_(1)
        return (F.linear(x, w) + F.linear(F.linear(wide, a), b)).to(x.dtype)

    assert launches(function) == 0


def test_a_row_does_not_depend_on_the_others():
    info, cpu = OP_DB["add_lora"], torch.device("cpu")
    for case in info.cases(cpu):
        x, scales, *tensors = info.sample(case.size, case.dtype, cpu)
        last = [t[-1:] if t is not None and i % 3 == 0 else t for i, t in enumerate(tensors)]
        pairs = zip(
            add_lora.OP(x, scales, *tensors), add_lora.OP(x[-1:], scales, *last), strict=True
        )
        assert all(torch.equal(whole[-1:], alone) for whole, alone in pairs)
