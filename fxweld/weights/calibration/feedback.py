"""Rounds a matrix so that its products with some inputs change least.

With H = XᵀX = LLᵀ, the error in the products is |(W - Q) L|². L is triangular, so each column can
be rounded to cancel what the columns before it have left. This is GPTQ (Frantar et al., 2022), in
the form that needs no inverse. Columns go in order of their input's energy, but scales are fixed
beforehand, so no activation order has to be stored.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxweld.formats import planes
from fxweld.formats.encodings import ENCODINGS, as_stored
from fxweld.formats.quantized import concatenate
from fxweld.operands import Quantized

# This share of the inputs' mean energy is added to each, since the text is only a sample.
_DAMPING = 0.1
# The code that a group's largest weight would need. Clipping it refines the rest.
_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0, 9.75)
# These bound the temporary tensors: elements of the weight, tokens, and columns of one product.
_ELEMENTS, _SEARCHED, _TOKENS, _COLUMNS = 1 << 23, 1 << 18, 512, 64


class Inputs(NamedTuple):
    """What a layer's inputs say of its columns."""

    order: Tensor  # the columns, from the least energy to the most
    factor: Tensor  # the Cholesky factor of the damped XᵀX, in that order
    x: Tensor  # [tokens, K]
    original: Tensor | None  # the same in the unquantized model

    @staticmethod
    def of(x: Tensor, original: Tensor | None = None) -> "Inputs | None":
        """Returns None if x has nothing to learn from."""
        parts, k = x.split(_TOKENS), x.shape[1]
        energy = torch.stack([part.float().square().sum(0) for part in parts]).sum(0)
        if not energy.isfinite().all():
            raise ValueError("Cannot calibrate: the model's activations are not finite.")
        if not energy.any():
            return None
        order, hessian = energy.argsort(stable=True), energy.new_zeros(k, k)
        for part in parts:
            own = part[:, order].float()
            hessian.addmm_(own.t(), own)
        hessian.diagonal().add_(_DAMPING * max(1, k / len(x)) * energy.mean())
        # LAPACK factors a column-major matrix where it lies.
        return Inputs(order, torch.linalg.cholesky(hessian.t(), out=hessian.t()), x, original)

    def corrected(self, weights: Tensor) -> Tensor:
        """Moves the weights toward those that give the unquantized model's outputs from x."""
        if self.original is None:
            return weights
        pull = torch.zeros_like(weights)
        for part, original in zip(self.x.split(_TOKENS), self.original.split(_TOKENS), strict=True):
            own = part.float()
            pull.addmm_(weights @ (original.float() - own).t(), own)
        step = torch.linalg.solve_triangular(
            self.factor.t(), pull[:, self.order], upper=True, left=False
        )
        step = torch.linalg.solve_triangular(self.factor, step, upper=False, left=False)
        return weights.index_add(1, self.order, step)


def quantize(matrix: Tensor, encoding: str, group: int, inputs: Inputs | None = None) -> Quantized:
    """Rounds to integers with no zero points. Without inputs, each takes its nearest code."""
    e, k = ENCODINGS[encoding], matrix.shape[1]
    middle, size, parts = 2 ** (e.bits - 1), group or k, []
    importance = matrix.new_ones(k, dtype=torch.float32)
    if inputs:
        # An error costs only as much as the later columns cannot cancel.
        importance[inputs.order] = inputs.factor.diagonal().square()
    for rows in matrix.split(max((_ELEMENTS if inputs else _SEARCHED) // k, 1)):
        weights = inputs.corrected(rows.float()) if inputs else rows.float()
        some = weights.split(max(_SEARCHED // k, 1))
        scales = torch.cat([_scales(each, importance, size, middle, matrix.dtype) for each in some])
        if inputs:
            codes = _with_feedback(weights, scales, size, middle, inputs)
        else:
            codes = (weights / scales.repeat_interleave(size, 1)[:, :k]).round_()
        codes = codes.clamp_(-middle, middle - 1).add_(middle).byte()
        packed = planes.join(e, planes.Planes(codes))
        parts.append(Quantized(packed, scales.to(matrix.dtype), None, None, encoding, group))
    return concatenate(parts)


def _scales(
    weights: Tensor, importance: Tensor, size: int, middle: int, dtype: torch.dtype
) -> Tensor:
    """Chooses each group's scale. Its sign gives the largest weight the side with one more code."""
    padding = 0, -len(importance) % size
    values, costs = (F.pad(t, padding).unflatten(-1, (-1, size)) for t in (weights, importance))
    low, high = values.aminmax(dim=-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    best = -peak / middle
    if middle == 8:
        weighted, most = values * costs, torch.zeros_like(peak)
        unit = values / -peak.where(peak != 0, 1)
        for reach in _REACHES:
            codes = (unit * reach).round_().clamp_(-middle, middle - 1)
            overlap = (weighted * codes).sum(-1, keepdim=True)
            # This is the best scale for these codes, and it removes this much of the error.
            fitted = overlap / codes.square_().mul_(costs).sum(-1, keepdim=True)
            gain = overlap * fitted
            best, most = fitted.where(gain > most, best), gain.where(gain > most, most)
    return as_stored(best.abs(), dtype).copysign(best).squeeze(-1)


def _with_feedback(
    weights: Tensor, scales: Tensor, size: int, middle: int, inputs: Inputs
) -> Tensor:
    order, factor = inputs.order, inputs.factor
    # Transposed, a column is contiguous. Once it is rounded, it holds its error instead.
    columns, by_group = weights.t()[order], scales.t().contiguous()
    codes, places = torch.empty_like(columns), order.tolist()
    for end in range(len(order), 0, -_COLUMNS):
        first = max(end - _COLUMNS, 0)
        shares = (factor[first:, first:end] / factor.diagonal()[first:end]).t()
        targets = torch.addmm(columns[first:end], shares[:, end - first :], columns[end:])
        for j in reversed(range(first, end)):
            own, scale = j - first, by_group[places[j] // size]
            target = torch.addmv(
                targets[own], columns[j + 1 : end].t(), shares[own, own + 1 : end - first]
            )
            code = (
                torch.div(target, scale, out=codes[places[j]]).round_().clamp_(-middle, middle - 1)
            )
            columns[j].addcmul_(code, scale, value=-1)
    return codes.t()
