"""Launches pointwise, add_lora and the routing ops. The last arguments are those of the op."""

from collections.abc import Sequence

from torch import Tensor
from triton import cdiv, next_power_of_2

from fxweld.kernels.gpu.glue import templates
from fxweld.kernels.gpu.runtime.launching import strided

_BLOCK = 1024
# Each choice of an expert is compared with all the others, in one block. With more, torch sorts.
MOST_CHOICES = _BLOCK
_TILE = 2048  # elements of an adapter's b


def pointwise(
    out: Tensor,
    operands: Sequence[Tensor | None],
    steps: Sequence[tuple[str, tuple[int, ...]]],
    constants: Sequence[float],
) -> None:
    if count := out.numel():
        # The compiler drops the load of a stand-in for an absent operand.
        whole = ((out if each is None else each).expand(out.shape) for each in operands)
        templates.pointwise[(cdiv(count, _BLOCK),)](
            *map(strided, whole),
            *(out, tuple(out.shape), count, (*map(float, constants), 0.0)),
            NAMES=tuple(name for name, _ in steps),
            FIRSTS=tuple(places[0] for _, places in steps),
            SECONDS=tuple(places[-1] for _, places in steps),
            BLOCK=_BLOCK,
        )


def route(outs: Sequence[Tensor], logits: Tensor, count: int, normalize: bool, wide: bool) -> None:
    tokens, experts = logits.shape
    if tokens:
        templates.route[(tokens,)](
            strided(logits), *outs, experts, count, normalize, next_power_of_2(experts)
        )


def dispatch(outs: Sequence[Tensor], x: Tensor, ids: Tensor, count: int, experts: int) -> None:
    templates.dispatch[(len(ids) + experts,)](
        strided(x), strided(ids), *outs, len(ids), x.shape[1], count, _BLOCK
    )


def combine(outs: Sequence[Tensor], x: Tensor, order: Tensor, weights: Tensor) -> None:
    (tokens, count), width = weights.shape[:2], x.shape[1]
    if tokens and width:
        templates.combine[tokens, cdiv(width, _BLOCK)](
            *map(strided, (x, order, weights)), *outs, len(x), width, count, _BLOCK
        )


def add_lora(
    outs: Sequence[Tensor],
    low: Tensor,
    x: Tensor,
    scales: Sequence[float],
    adapters: Sequence[tuple[Tensor, Tensor, Tensor]],
) -> None:
    ys, a, b = (tuple(map(strided, each)) for each in zip(*adapters, strict=True))
    widths, ranks = zip(*(each[2].shape for each in adapters), strict=True)
    firsts = tuple(sum(ranks[:place]) for place in range(len(ranks) + 1))
    if len(x) and max(widths):
        templates.shrink[firsts[-1], len(x)](
            strided(x), a, low, tuple(map(float, scales)), x.shape[1], firsts, _BLOCK
        )
        rank = next_power_of_2(max(ranks))
        columns = min(128, _TILE // rank)
        templates.expand[cdiv(max(widths), columns), len(x), len(ranks)](
            low, ys, b, tuple(outs), widths, firsts, rank, columns
        )
