"""Faults that a replay stress must catch, planted in an op. For simulated and real graphs."""

import torch
from torch import nn

from fxweld.proof import replay


class Sound(nn.Module):
    """Stages x in a workspace, as our ops do."""

    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64, device=device), requires_grad=False)

    def workspace(self, x):
        return torch.empty_like(x)

    def forward(self, x):
        return self.workspace(x).copy_(x) @ self.weight


class CachedWorkspace(Sound):
    cached = None

    def workspace(self, x):
        if self.cached is None or len(self.cached) < len(x):
            self.cached = torch.empty_like(x)
        return self.cached[: len(x)]


class BakedHostValue(Sound):
    """Keeps a statistic of the weight on the host, up to date for every call that runs Python."""

    version = None

    def forward(self, x):
        if self.version != self.weight._version:
            self.version, self.corner = self.weight._version, float(self.weight[0, 0])
        return super().forward(x) * self.corner


class ReadBeforeWrite(Sound):
    def forward(self, x):
        return self.workspace(x).mul_(0).add_(x) @ self.weight


FAULTS = (CachedWorkspace, BakedHostValue, ReadBeforeWrite)


def stress(kind, graphs, device):
    model = kind(device)
    replay.stress(model, model, 64, graphs, replays=100)
