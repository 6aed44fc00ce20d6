"""How far quantizing moves a model's predictions."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fxweld.weights.calibration.kernels import OurKernels


@torch.no_grad()
def logits_of(model: nn.Module, passages: Tensor) -> Iterator[Tensor]:
    for ids in passages:
        with OurKernels():
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
        yield logits


def between(originals: Iterable[Tensor], others: Iterable[Tensor]) -> tuple[float, float]:
    """Returns the mean KL divergence of the others, and the share of top tokens that are kept."""
    divergences, kept = [], []
    for original, other in zip(originals, others, strict=True):
        p, q = original.float().log_softmax(-1), other.float().log_softmax(-1)
        divergences.append((p.exp() * (p - q)).where(p.isfinite(), 0).sum(-1))
        kept.append(p.argmax(-1) == q.argmax(-1))
    return float(torch.cat(divergences).mean()), float(torch.cat(kept).float().mean())
