import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.kernels import cpu
from fxweld.ops import sequence
from tests.fx_passes import test_rotary
from tests.support import assert_joins, profiled, weight

pytestmark = pytest.mark.usefixtures("without_gradients")
every_inner = pytest.mark.parametrize("inner", ["eager", "aot_eager", "inductor"])


def layer(x, w):
    return x + F.linear(x, w)


def operands():
    return torch.randn(2, 3, 16), weight(16, 16)


def lengths(report):
    return [int(site.note.split()[0]) for site in report.sites if site.kind == "sequence"]


@every_inner
def test_results_that_leave_are_never_overwritten(inner):
    def function(x, w):
        first = layer(x, w)
        second = layer(layer(first, w).view(6, 16), w)
        kept = second[1:].t()
        return first, kept, layer(layer(layer(second, w), w), w)

    report = assert_joins(function, *operands(), inner=inner, epilogue=6, sequence=1)
    assert lengths(report) == [6]


@every_inner
def test_a_result_is_not_the_next_calls_buffer(inner):
    compiled = torch.compile(lambda x, w: layer(layer(x, w), w), backend=fxweld.Backend(inner))
    x, w = operands()
    first = compiled(x, w)
    compiled(-x, w)
    torch.testing.assert_close(first, layer(layer(x, w), w))


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda y, x, w: (y, w.exp()), [4]),
        (lambda y, x, w: (y.exp(), w), [2, 2]),
        (lambda y, x, w: (y, w.mul_(2)), [2, 2]),
        (lambda y, x, w: (y.relu_(), w), [2, 2]),
        (lambda y, x, w: (y.mT.reshape(2, 3, 16), w), [2, 2]),
    ],
)
def test_what_ends_a_run(between, expected):
    def function(x, w):
        y, w = between(layer(layer(x, w), w), x, w)
        return layer(layer(y, w), w)

    report = assert_joins(function, *operands(), epilogue=4, sequence=len(expected))
    assert lengths(report) == expected


@every_inner
@pytest.mark.parametrize("early", [False, True])
def test_attention_reads_what_the_cache_was_just_given(inner, early):
    """An alias that was made before the write is not the written argument, and ends the run."""

    def function(q, k, cos, sin, v, keys, values, length):
        seen = keys[:, :, 2:], values[:, :, 2:]
        q = test_rotary.updating()(q, k, cos, sin, v, keys, values, length)[0]
        return F.scaled_dot_product_attention(q, *seen, enable_gqa=True)

    def late(q, k, cos, sin, v, keys, values, length):
        q, k = test_rotary.both(test_rotary.halves)(q, k, cos, sin)
        slots = torch.arange(3) + length
        keys.index_copy_(2, slots, k)
        values.index_copy_(2, slots, v)
        return F.scaled_dot_product_attention(q, keys[:, :, 2:], values[:, :, 2:], enable_gqa=True)

    args = *test_rotary.operands(), *test_rotary.caches()
    assert_joins(function if early else late, *args, inner=inner, rotary=1, sequence=not early)


def test_a_cache_that_is_a_second_spelling_of_an_input_is_written():
    def function(q, k, cos, sin, v, keys, values, slots):
        earlier = keys.contiguous().sum()
        keys = keys.contiguous()
        q, k = test_rotary.both(test_rotary.halves)(q, k, cos, sin)
        keys.index_copy_(2, slots, k)
        values.index_copy_(2, slots, v)
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True), earlier

    args = *test_rotary.operands(), *test_rotary.caches()[:3], torch.tensor([1, 2, 5])
    assert_joins(function, *args, inner="aot_eager", rotary=1, sequence=1)


@every_inner
def test_symbolic_sizes(inner):
    def function(x, w):
        y = layer(x, w)
        y = layer(y.view(y.shape[0] * y.size(1), 16), w)
        return layer(y.view(*x.shape), w).view(x.shape[1] * x.shape[0], -1), y.shape[0]

    backend, w = fxweld.Backend(inner), weight(16, 16)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for sizes in ((2, 3), (4, 5), (3, 40)):
        x = torch.randn(*sizes, 16)
        torch._dynamo.mark_dynamic(x, [0, 1])
        found, ran = profiled(compiled, x, w)
        torch.testing.assert_close(found, function(x, w), atol=1e-4, rtol=1e-4)
        assert ran["fxweld::sequence_out"]
    assert list(map(lengths, backend.reports)) == [[3]]


def test_views_that_only_look_equal_stay_apart():
    def function(x, w):
        return F.linear(x[True], w) * 2, F.linear(x[1], w) * 2

    assert_joins(function, *operands(), epilogue=2, sequence=1)


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        ("fxweld::nonsense ", "names an op"),
        ("view 1 0 1 4 1 1 ", "names a tensor"),
        ("view 0 1 1 4 1 1 ", "leaves its buffer"),
        ("view 0 0 1 4 1 -1 ", "malformed view"),
        ("view 0 x ", "lacks a number"),
        ("view 0 1*0 ", "lacks a number"),
        ("view 0 1*0.1 ", "names a size"),
        ("fxweld::linear_fused_out 0 0", "cut short"),
    ],
)
def test_a_wrong_program_is_an_error(program, problem):
    cpu.load()
    with pytest.raises(ValueError, match=problem):
        sequence.OUT_OP([], [torch.zeros(4)], program)
