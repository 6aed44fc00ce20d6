"""Attention that is written by hand fuses, and the op can be called directly."""

import torch
import torch.nn.functional as F

import fxweld


def capped(query, key, value, visible):
    key, value = key.repeat_interleave(4, dim=1), value.repeat_interleave(4, dim=1)
    scores = 30 * torch.tanh(query @ key.mT / 8 / 30)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value


def absorbed_latent(query, latent):
    """DeepSeek's decode: one KV head, whose values are the first columns of its keys."""
    weights = torch.einsum("bshc,btc->bsht", query, latent).mul(192**-0.5).softmax(-1)
    return torch.einsum("bsht,btc->bshc", weights, latent[..., :512])


def both(query, key, value, visible, wide_query, latent):
    return capped(query, key, value, visible), absorbed_latent(wide_query, latent)


query, (key, value) = torch.randn(1, 8, 1, 64), torch.randn(2, 1, 2, 1024, 64)
inputs = query, key, value, torch.arange(1024) < 100
inputs += torch.randn(1, 1, 16, 576), torch.randn(1, 300, 576)

backend = fxweld.Backend()
torch.testing.assert_close(torch.compile(both, backend=backend)(*inputs), both(*inputs))
print(f"{backend.reports[0].count('attention')} of 2 attentions fused.")

expected = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
torch.testing.assert_close(fxweld.attention(query, key, value), expected)
