"""Give the vocabulary head a pre-shuffled twin, and keep it fresh."""

import torch
from torch import nn

import fxweld

model = nn.Sequential(nn.Linear(576, 576), nn.GELU(), nn.Linear(576, 49152)).requires_grad_(False)
x = torch.randn(4, 576)

print(fxweld.prepack(model))
print(fxweld.explain(model, x))
compiled = torch.compile(model, backend="fxweld")
torch.testing.assert_close(compiled(x), model(x))

model[2].weight.mul_(2)  # an ordinary update: the next call sees it
torch.testing.assert_close(compiled(x), model(x))

model[2].weight.data.mul_(0.5)  # a write through .data leaves no trace
fxweld.refresh(model)
torch.testing.assert_close(compiled(x), model(x))
print("The twin follows the new weights.")
