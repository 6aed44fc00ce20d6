"""The typed description of a matmul, which the passes, the ops and the kernels all share.

    x = norm(x)                                         the prologue, if there is a norm
    y = x @ weight.T + bias                             for each of one to three projections
    y = down(activation(gate(x)) * up(x))               or, with a gating, for all three
    y = residual + scale * y                            the epilogue
    y = residual + cap * tanh(scale * y)                or, with a cap

A pass fills it with the graph's nodes, and an op with tensors. ops/matmul.py flattens it to the
arguments of a schema, and formats/ says what each kind of weight means.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeAlias

from torch import Tensor
from typing_extensions import TypeVar

T = TypeVar("T", default=Tensor)

MOST_PROJECTIONS = 3


def _shape(operand: object) -> Sequence[int]:
    assert isinstance(operand, Tensor), "only a matmul of tensors has sizes"
    return operand.shape


class Dense(NamedTuple, Generic[T]):
    weight: T  # [N, K], with any strides


class Prepacked(NamedTuple, Generic[T]):
    packed: T  # the same values, in the order in which the device's kernel reads them
    weight: T


class Quantized(NamedTuple, Generic[T]):
    codes: T  # [N, bytes], of any one-byte dtype
    scales: T  # [N, groups]
    zeros: T | None  # [N, groups], a code in each byte
    order: T | None  # [K], int32: the column of x that each code multiplies
    encoding: str  # the name of its row in formats/encodings.py
    group: int  # columns that share a scale, or 0 for whole rows


Weight: TypeAlias = Dense[T] | Prepacked[T] | Quantized[T]


class Projection(NamedTuple, Generic[T]):
    weight: Weight[T]
    bias: T | None = None
    activations: str | None = None  # the type that x may be rounded to, beside a quantized weight

    @property
    def out_features(self) -> int:
        weight = self.weight
        return _shape(weight.codes if isinstance(weight, Quantized) else weight.weight)[0]


class Norm(NamedTuple, Generic[T]):
    """v -> (v - mean, if centered) / sqrt(mean square + eps) * (offset + weight) + bias"""

    eps: float
    centered: bool = False
    offset: float = 0.0
    weight: T | None = None
    bias: T | None = None


class AffineClamp(NamedTuple):
    """v -> clamp(scale * v + shift, low, high). Any chain of such steps is one of them."""

    scale: float = 1.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def affine(self, scale: float, shift: float = 0.0) -> "AffineClamp":
        low, high = sorted((self.low * scale + shift, self.high * scale + shift))
        return AffineClamp(self.scale * scale, self.shift * scale + shift, low, high)

    def clamped(self, low: float, high: float) -> "AffineClamp":
        low, high = (min(max(bound, low), high) for bound in (self.low, self.high))
        return self._replace(low=low, high=high)


class Gating(NamedTuple):
    """hidden = activation(gate) * up, where each may first pass through an `AffineClamp`."""

    activation: str = "silu"
    gate_clamp: Sequence[float] | None = None
    up_clamp: Sequence[float] | None = None


class Epilogue(NamedTuple, Generic[T]):
    scale: float = 1.0
    cap: float | None = None
    residual: T | None = None  # it has the result's rows and columns, and gives it its shape

    @property
    def is_empty(self) -> bool:
        return self.scale == 1 and self.cap is None and self.residual is None


class Matmul(NamedTuple, Generic[T]):
    x: T
    projections: Sequence[Projection[T]]  # with a gating: gate, up and down
    gating: Gating | None = None
    norm: Norm[T] | None = None
    epilogue: Epilogue[T] = Epilogue()
    batch_invariant: bool = False  # with a small M, a row's result does not depend on other rows

    @property
    def in_features(self) -> list[int]:
        """K, for each projection."""
        sizes = [_shape(self.x)[-1]] * len(self.projections)
        return [*sizes[:2], self.projections[0].out_features] if self.gating else sizes

    @property
    def result_shapes(self) -> list[tuple[int, ...]]:
        residual = self.epilogue.residual
        leading = _shape(self.x if residual is None else residual)[:-1]
        last = self.projections[-1:] if self.gating else self.projections
        return [(*leading, projection.out_features) for projection in last]
