"""Follows what is done to a head's logits, up to a loss that `linear_cross_entropy` can compute.

    scores = cap * tanh(scale * logits[rows])      or, with a factor, factor * log_softmax(that)

The losses are `cross_entropy`, and the `gather` and `sum` of a log-softmax, of which transformers
makes its label smoothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from fxweld.engine.program import leaves
from fxweld.graph.conditions import Declined, require
from fxweld.operands import Matmul
from fxweld.ops import library, linear_cross_entropy

_CASTS = "float", "to", "type", "contiguous", "clone"
_RESHAPES = "view", "reshape", "flatten", "squeeze", "unsqueeze"
_POWERS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}
_BASIC = int, slice, NoneType, EllipsisType
# No target has this value, so that `gather` ignores none.
_NEVER = -(2**31)


@dataclass
class Scores:
    rows: Tensor  # for each row of the scores, that of the head's input
    is_selected: bool = False
    scale: float = 1.0
    cap: float | None = None
    factor: float | None = None
    # The targets and the losses of a `gather`, which a `sum` then needs too.
    gathered: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    @classmethod
    def of(cls, x: Tensor) -> "Scores":
        return cls(torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1]))

    def after(
        self,
        name: str,
        like: Tensor,
        step: Callable[[Tensor], Tensor],
        rest: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[Tensor, "Scores"]:
        """Returns the step's result on the meta device, and its scores. Raises Declined."""
        reason, given = f"`{name}` reads them", list(leaves((rest, kwargs)))
        require(not any(isinstance(each, Tensor | torch.device | str) for each in given), reason)
        own = self._scaled(name, rest, kwargs, like.dim())
        is_indexed = name == "__getitem__" and all(type(e) in _BASIC for e in _parts(rest[0]))
        is_moved = name == "to" and any(type(each) is int for each in given)
        require(own or is_indexed or (name in (*_CASTS, *_RESHAPES) and not is_moved), reason)
        result = step(like)
        require(isinstance(result, Tensor) and result.dtype in (like.dtype, torch.float32), reason)
        require(result.shape[-1:] == like.shape[-1:] and result.stride(-1) == 1, reason)
        require(result.dtype == like.dtype or name != "view", reason)
        if is_indexed:
            rows = step(self.rows[..., None].expand(like.shape))[..., 0]
            return result, replace(self, rows=rows, is_selected=True)
        return result, own or replace(self, rows=self.rows.reshape(result.shape[:-1]))

    def _scaled(
        self, name: str, rest: Sequence[Any], kwargs: Mapping[str, Any], rank: int
    ) -> "Scores | None":
        number = -1.0 if name in ("neg", "__neg__") else None
        if name in _POWERS and len(rest) == 1 and not kwargs and type(rest[0]) in (int, float):
            number = float(rest[0]) ** _POWERS[name] if 1e-30 < abs(rest[0]) < 1e30 else None
        last = "factor" if self.factor else "cap" if self.cap else "scale"
        if number:
            return replace(self, **{last: getattr(self, last) * number})
        if name == "tanh" and last == "scale" and not kwargs:
            return replace(self, cap=1.0)
        is_over_classes = next(iter(rest), kwargs.get("dim")) in (-1, rank - 1)
        if name == "log_softmax" and is_over_classes and last != "factor":
            return replace(self, factor=1.0)
        return None

    def _inputs(self, m: Matmul) -> Tensor:
        x = m.x.flatten(0, -2)
        return x.index_select(0, self.rows.flatten()) if self.is_selected else x

    def losses(self, m: Matmul, target: Tensor, ignored: int) -> Tensor:
        require(
            type(target) is Tensor and (target.dtype, target.device) == (torch.int64, m.x.device),
            "its targets are not class indices in int64, on the head's device",
        )
        given = self._inputs(m), m.projections[0], target.flatten(), ignored, self.scale, self.cap
        a = linear_cross_entropy.Arguments.of(*given)
        return a.op(*a.flat)[0]

    def margins(self, m: Matmul, target: Tensor) -> Tensor:
        require(self.cap is None, "its loss is smoothed over logits that have a soft cap")
        with library.without_autocast(m.x):
            found = linear_cross_entropy.margins(
                self._inputs(m), m.projections[0], target.flatten()
            )
        return self.scale * found


def _parts(index: object) -> Sequence[object]:
    return index if isinstance(index, tuple) else [index]


def _cross_entropy(
    scores: Scores,
    m: Matmul,
    like: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    require(weight is None, "its classes are weighted")
    is_plain = (
        scores.factor is None
        and (like.dim(), target.shape) == (2, like.shape[:1])
        and (size_average, reduce) == (None, None)
        and reduction in ("none", "sum", "mean")
        and 0 <= label_smoothing <= 1
    )
    require(is_plain, "`cross_entropy` takes them in an unusual form")
    losses, counts = scores.losses(m, target, ignore_index), target != ignore_index
    if label_smoothing:
        losses = losses + label_smoothing * counts * scores.margins(m, target * counts)
    if reduction != "none":
        losses = losses.sum() / counts.sum() if reduction == "mean" else losses.sum()
    return losses if torch.is_autocast_enabled(m.x.device.type) else losses.to(like.dtype)


def _gather(
    scores: Scores, m: Matmul, like: Tensor, dim: int, index: Tensor, **others: object
) -> Tensor:
    is_one_a_row = dim in (-1, like.dim() - 1) and index.shape == (*like.shape[:-1], 1)
    if scores.factor is None or others or not is_one_a_row:
        raise Declined("`gather` reads them")
    scores.gathered = index.clone(), scores.losses(m, index, _NEVER)
    return (-scores.factor * scores.gathered[1]).view(index.shape).to(like.dtype, copy=True)


def _sum(
    scores: Scores,
    m: Matmul,
    like: Tensor,
    dim: object = None,
    keepdim: bool = False,
    **others: torch.dtype,
) -> Tensor:
    if not (scores.factor and scores.gathered and dim in (-1, like.dim() - 1)) or others.keys() - {
        "dtype"
    }:
        raise Declined("`sum` reads them")
    target, losses = scores.gathered
    means = (losses + scores.margins(m, target)).view(target.shape)
    sums = (-scores.factor * like.shape[-1] * means).to(others.get("dtype") or like.dtype)
    return sums if keepdim else sums.squeeze(-1)


LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": _cross_entropy,
    "gather": _gather,
    "sum": _sum,
}
