"""SDPA's gradients on the CPU, against eager's in the same dtype and in fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxweld.ops import attention_backward, attention_forward
from fxweld.proof.accuracy import expect_close
from tests.support import DTYPES, profiled


def blocks(tokens, keys):
    """Packed sequences, so that whole blocks of keys are hidden."""
    return (torch.arange(tokens)[:, None] // 70 == torch.arange(keys) // 70)[None, None]


def additive(kept, fill, dtype):
    return torch.randn(kept.shape).to(dtype).masked_fill(~kept, fill)


MASKS = {
    "none": lambda tokens, keys, dtype: None,
    "causal": lambda tokens, keys, dtype: None,
    "packed": lambda tokens, keys, dtype: blocks(tokens, keys),
    "by head": lambda tokens, keys, dtype: (torch.rand(2, 4, keys, tokens) < 0.7).mT,
    "padding": lambda tokens, keys, dtype: torch.rand(2, 1, 1, keys) < 0.7,
    "-inf": lambda tokens, keys, dtype: additive(blocks(tokens, keys), -math.inf, dtype),
    "finite": lambda tokens, keys, dtype: additive(
        blocks(tokens, keys) | (torch.arange(keys) == 0), torch.finfo(dtype).min, dtype
    ),
}
# These are the tokens, the keys, the KV heads and the head's width.
SIZES = (1, 1, 4, 1), (7, 7, 2, 24), (150, 150, 1, 64), (65, 130, 2, 33), (145, 40, 4, 80)


def gradients(attend, operands, seed):
    operands = [each.detach().requires_grad_() for each in operands]
    return torch.autograd.grad(attend(*operands), operands, seed.to(operands[0].dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sampled(count=35)
def test_the_gradients_are_eagers(name, size, dtype):
    tokens, keys, kv_heads, width = size
    shapes = (tokens, 4), (keys, kv_heads), (keys, kv_heads), (tokens, 4)
    *operands, seed = (torch.randn(2, *s, width).to(dtype).transpose(1, 2) for s in shapes)
    mask, causal = MASKS[name](tokens, keys, dtype), name == "causal"

    def ours(*operands):
        settings = None, 0.3, None, None, causal, False, False
        return attention_forward.OP(*operands, mask, *settings)[0]

    def eager(query, key, value):
        own = mask.to(query.dtype) if mask is not None and mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(
            query, key, value, own, is_causal=causal, scale=0.3, enable_gqa=True
        )

    found, ran = profiled(gradients, ours, operands, seed)
    assert ran["fxweld::attention_backward_out"] == 1
    exact = gradients(eager, [each.double() for each in operands], seed)
    for each in zip(found, gradients(eager, operands, seed), exact, strict=True):
        expect_close(*each)


def test_a_nan_reaches_the_gradients():
    operands = [torch.randn(1, 2, 5, 8).bfloat16() for _ in range(3)]
    operands[0][0, 1, 2, 3] = math.nan
    settings = *[None] * 5, False, False, False
    found = gradients(lambda *o: attention_forward.OP(*o, *settings)[0], operands, operands[1])
    for each in found:
        assert each[0, 1, 2].isnan().all()
        assert each[0, 0].isfinite().all()


def test_a_small_workspace_is_refused():
    x, rows = torch.randn(1, 2, 5, 8), torch.zeros(1, 2, 5, 1)
    args = *[x] * 5, rows, None, 1.0, False
    with pytest.raises(ValueError, match="workspace is too small"):
        attention_backward.OUT_OP(*args, torch.empty(100), attention_backward.OP(*args))
