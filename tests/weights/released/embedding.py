"""The pickles name this class by its path, so it must not move."""

from torch import nn


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return 3 * super().forward(ids)
