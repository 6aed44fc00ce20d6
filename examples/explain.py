"""Ask what would fuse, then see what did in a real run."""

import torch
import torch.nn.functional as F
from torch import nn

import fxweld


class Mlp(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.gate_up, self.down = nn.Linear(64, 2 * 176), nn.Linear(176, 64)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return x + self.down(self.activation(gate) * up)


model = nn.Sequential(Mlp(F.silu), Mlp(F.silu), Mlp(F.gelu), Mlp(F.relu))
x = torch.randn(4, 64)

with torch.no_grad():
    print(fxweld.explain(model, x))

    backend = fxweld.Backend()
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    print(f"\nThe compiled graph has {backend.reports[0].count('gated_mlp')} fused MLPs.")
