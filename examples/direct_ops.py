"""Call the ops without torch.compile. They have gradients."""

import torch
import torch.nn.functional as F

import fxweld

x = torch.randn(4, 64, requires_grad=True)
gate, up, down = torch.randn(176, 64) / 8, torch.randn(176, 64) / 8, torch.randn(64, 176) / 13
head = torch.randn(1000, 64) / 8

logits = fxweld.linear(fxweld.gated_mlp(x, gate, up, down, activation="silu"), head)
expected = (F.silu(x @ gate.T) * (x @ up.T)) @ down.T @ head.T
torch.testing.assert_close(logits, expected)

logits.logsumexp(-1).sum().backward()
print(f"logits {tuple(logits.shape)}, gradient norm {x.grad.norm():.3f}")
