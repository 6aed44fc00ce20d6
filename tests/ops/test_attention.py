import functools

import pytest
import torch
import torch.nn.functional as F

import fxweld
from fxweld.ops import attention
from fxweld.proof.accuracy import expect_like_reference
from tests.ops.test_direct_calls import assert_gradients_match
from tests.support import DTYPES, profiled

sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


def inputs(dtype=torch.float32, batch=(2,)):
    shapes = (6, 3, 16), (2, 9, 16), (2, 9, 8), (1, 3, 9)
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (0,)])
def test_values_and_gradients(dtype, batch):
    args = inputs(dtype, batch)
    actual, ran = profiled(fxweld.attention, *args)
    assert ran["fxweld::attention"] == 1
    expect_like_reference(actual, sdpa, *args)
    if actual.numel():
        assert_gradients_match(fxweld.attention, sdpa, args)


def test_keywords_and_two_axes():
    q, k, v = torch.randn(3, 5, 8)
    ours, plain = (
        functools.partial(f, is_causal=True, scale=0.3)
        for f in (fxweld.attention, F.scaled_dot_product_attention)
    )
    expect_like_reference(ours(q, k, v), plain, q, k, v)


def test_values_that_are_a_view_of_the_keys():
    def latent(function):
        return lambda query, key: function(query, key, key[..., :512])

    args = torch.randn(1, 16, 1, 576), torch.randn(1, 1, 70, 576)
    expect_like_reference(latent(fxweld.attention)(*args), latent(sdpa), *args)
    assert_gradients_match(latent(fxweld.attention), latent(sdpa), args)


def test_a_batch_past_a_grid_axis():
    args = torch.randn(3, 65536, 1, 1, 16)
    expect_like_reference(fxweld.attention(*args), sdpa, *args)


def test_opcheck():
    args = attention.Arguments(*(t.requires_grad_() for t in inputs()), cap=3.0, tokens_first=True)
    torch.library.opcheck(attention.OP, tuple(args))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("key", {"key": (2, 4, 9, 16), "value": (2, 4, 9, 8)}),
        ("key", {"key": (2, 2, 9, 15)}),
        ("key", {"key": (3, 2, 9, 16)}),
        ("value", {"value": (2, 2, 8, 8)}),
        ("value", {"value": (2, 2, 9, 513)}),
        ("query", {"query": (2, 6, 3, 577), "key": (2, 2, 9, 577)}),
        ("query", {"query": (16,)}),
        ("attn_mask", {"attn_mask": (2, 2, 3, 9)}),
        ("attn_mask", {"attn_mask": (3, 8)}),
        ("attn_mask", {"attn_mask": (1, 1, 1, 3, 9)}),
    ],
)
def test_bad_shape_is_named(name, shapes):
    args = dict(zip(("query", "key", "value", "attn_mask"), inputs(), strict=True))
    with pytest.raises(ValueError, match=f"^{name} "):
        fxweld.attention(**args | {key: torch.ones(shape) for key, shape in shapes.items()})


def test_bad_type_is_named():
    query, key, value, mask = inputs()
    with pytest.raises(ValueError, match=r"^value is torch.float16"):
        fxweld.attention(query, key, value.half())
    with pytest.raises(ValueError, match=r"^attn_mask must be torch.bool"):
        fxweld.attention(query, key, value, mask.long())
    with pytest.raises(TypeError, match=r"^scale must be a number"):
        fxweld.attention(query, key, value, scale="0.3")
