import pytest
import torch
import torch.nn.functional as F

import fxweld
from tests.support import DTYPES, assert_joins, reasons

pytestmark = pytest.mark.usefixtures("without_gradients")


def operands(dtype=torch.float32, width=16):
    q, k = (torch.randn(2, 3, heads, 16).to(dtype).transpose(1, 2) for heads in (4, 2))
    angles = 3 * torch.randn(2, 1, 3, width)
    return q, k, angles.cos().to(dtype), angles.sin().to(dtype)


def halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def chunked(x, cos, sin):
    first, second = x.chunk(2, -1)
    return sin * torch.cat([second.neg(), first], 3) + cos * x


def interleaved(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def half_by_half(x, cos, sin, sign=1):
    first, second = x.chunk(2, -1)
    return torch.cat(
        (first * cos - second * sin, (second, first)[::sign][0] * cos + first * sin), -1
    )


def deepseek(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], dim=-1)


def as_complex(x, turns):
    wide = x.to(turns.real.dtype)
    numbers = torch.view_as_complex(wide.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * turns).flatten(3).type_as(x)


def partial(rotate):
    def rotated(x, cos, sin):
        width = cos.shape[-1]
        return torch.cat((rotate(x[..., :width], cos, sin), x[..., width:]), -1)

    return rotated


ROTATIONS = {
    "halves": (halves, 16),
    "chunked": (chunked, 16),
    "interleaved": (interleaved, 16),
    "half by half": (half_by_half, 8),
    "DeepSeek": (deepseek, 8),
    "widened": (lambda x, cos, sin: interleaved(x.float(), cos, sin).to(x.dtype), 16),
    "partial": (partial(halves), 8),
    "partial interleaved": (partial(interleaved), 4),
    "partial with no rest": (partial(halves), 16),
}


def both(rotate):
    return lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ROTATIONS)
def test_spellings(name, dtype):
    rotate, width = ROTATIONS[name]
    assert_joins(both(rotate), *operands(dtype, width), rotary=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("conjugates", [False, True])
def test_complex_numbers(conjugates, dtype):
    def function(q, k, cos, sin):
        turns = torch.complex(cos, sin)
        turns = turns.conj() if conjugates else turns
        return as_complex(q, turns), as_complex(k, turns)

    assert_joins(function, *operands(dtype)[:2], *operands(width=8)[2:], rotary=int(not conjugates))


def test_an_update_that_follows_no_rotation():
    def function(x, w, keys, values, slots):
        key, value = F.linear(x, w).view(2, 3, 4, 16).transpose(1, 2).chunk(2, 1)
        return keys.index_copy_(2, slots, key), values.index_copy_(2, slots, value)

    shapes = (2, 3, 8), (64, 8), (2, 2, 6, 16), (2, 2, 6, 16)
    assert_joins(function, *map(torch.randn, shapes), torch.tensor([4, 0, 2]), rotary=1)


def test_two_spellings_that_read_the_same_tables_stay_apart():
    def function(q, k, cos, sin):
        return partial(halves)(q, cos, sin), half_by_half(k, cos, sin)

    assert_joins(function, *operands(width=8), rotary=2, sequence=1)


def test_tables_of_two_axes():
    q, k, cos, sin = operands()
    assert_joins(both(halves), q.contiguous(), k.contiguous(), cos[0, 0], sin[0, 0], rotary=1)


NOT_ROTATIONS = {
    "the other sign": lambda x, c, s: x * c + torch.cat((x[..., 8:], -x[..., :8]), -1) * s,
    "unswapped": lambda x, c, s: x * c + torch.cat((-x[..., :8], x[..., 8:]), -1) * s,
    "uneven": lambda x, c, s: x * c + torch.cat((-x[..., 6:], x[..., :6]), -1) * s,
    "mixed": lambda x, c, s: x * c + torch.cat((-x[..., 1::2], x[..., ::2]), -1) * s,
    "stacked first": lambda x, c, s: (
        x * c + torch.stack((-x[..., 1::2], x[..., ::2]), -2).flatten(-2) * s
    ),
    "a difference": lambda x, c, s: x * c - torch.cat((-x[..., 8:], x[..., :8]), -1) * s,
    "another's partners": lambda x, c, s: x.exp() * c + torch.cat((-x[..., 8:], x[..., :8]), 3) * s,
    "half by half, of one half": lambda x, c, s: half_by_half(x, c[..., :8], s[..., :8], -1),
    "one angle": lambda x, c, s: halves(x, c[..., :1], s[..., :1]),
}


@pytest.mark.parametrize("name", NOT_ROTATIONS)
def test_what_is_no_rotation(name):
    assert_joins(both(NOT_ROTATIONS[name]), *operands())


def test_a_key_that_is_made_from_the_query_is_rotated_after_it():
    assert_joins(lambda q, k, c, s: halves(halves(q, c, s), c, s), *operands(), rotary=2)


@pytest.mark.parametrize("name", ["halves", "half by half", "partial interleaved"])
def test_a_query_alone(name):
    rotate, width = ROTATIONS[name]
    q, _, cos, sin = operands(width=width)
    assert_joins(rotate, q, cos, sin, rotary=1)
    assert_joins(rotate, *(each.transpose(1, 2) for each in (q, cos, sin)), rotary=1)


def test_a_write_between_the_two_is_a_reason():
    def function(q, k, cos, sin):
        q = halves(q, cos, sin)
        cos.mul_(2)
        return q, halves(k, cos, sin)

    assert "`mul_` may write" in reasons(assert_joins(function, *operands()), "rotary")[0]


def test_a_rotation_that_trains_stays_though_an_earlier_pass_casts_its_result():
    def function(q, k, cos, sin):
        with torch.autocast("cpu", torch.bfloat16):
            q, k = both(halves)(q.bfloat16(), k.bfloat16(), cos, sin)
            return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)

    q, *rest = operands()
    with torch.enable_grad():
        report = fxweld.explain(function, q.requires_grad_(), *rest)
    assert [site.kind for site in report.sites if site.kind != "attention"] == []


def note(report):
    return next(site.note for site in report.sites if site.kind == "rotary")


@pytest.mark.parametrize(("key_eps", "expected"), [(0.1, "with the norms"), (0.2, None)])
def test_norms(key_eps, expected):
    def function(q, k, cos, sin, g, h):
        q = F.rms_norm(q.transpose(1, 2), (16,), g, 0.1).transpose(1, 2)
        k = F.rms_norm(k.transpose(1, 2), (16,), h, key_eps).transpose(1, 2)
        return both(halves)(q, k, cos, sin)

    assert note(assert_joins(function, *operands(), *torch.randn(2, 16), rotary=1)) == expected


def caches():
    """Returns a value, the keys, the values, and their length."""
    return (
        torch.randn(2, 2, 3, 8),
        torch.randn(2, 2, 9, 16),
        torch.randn(2, 2, 9, 8),
        torch.tensor(4),
    )


def updating(between=lambda keys, length: 0, step=3):
    def function(q, k, cos, sin, v, keys, values, length):
        q, k = both(halves)(q, k, cos, sin)
        slots = torch.arange(3) + length
        length.add_(step)
        keys.index_copy_(2, slots, k)
        seen = between(keys, length)
        values.index_copy_(2, slots, v)
        return q, keys * 2, length + seen

    return function


@pytest.mark.parametrize("inner", ["eager", "aot_eager", "inductor"])
def test_cache_update(inner):
    report = assert_joins(updating(), *operands(), *caches(), inner=inner, rotary=1)
    assert note(report) == "with the cache's update"


def test_an_update_that_cannot_wait_stays():
    function = updating(between=lambda keys, length: keys.sum())
    assert note(assert_joins(function, *operands(), *caches(), rotary=1)) is None


@pytest.mark.parametrize("change", [{"between": lambda keys, length: length * 2}, {"step": 2}])
def test_an_update_after_a_write_is_an_op_of_its_own(change):
    report = assert_joins(updating(**change), *operands(), *caches(), rotary=2)
    assert [site.note for site in report.sites] == [None, "only the cache's update"]


def test_given_positions():
    def function(q, k, cos, sin, v, keys, values, slots):
        k, q = both(halves)(k, q, cos, sin)
        return q, keys.index_copy_(2, slots, k), values.index_copy_(2, slots, v)

    report = assert_joins(function, *operands(), *caches()[:3], torch.tensor([8, 0, 3]), rotary=1)
    assert note(report) == "with the cache's update"


def test_a_full_cache_is_an_error_and_keeps_its_contents():
    v, keys, values, _ = caches()
    before, compiled = keys.clone(), torch.compile(updating(), backend=fxweld.Backend("eager"))
    with pytest.raises(IndexError, match="position 9 is out of bounds for a cache of 9 slots"):
        compiled(*operands(), v, keys, values, torch.tensor(7))
    assert torch.equal(keys, before)
