"""Maps each element of a reshaped, permuted or broadcast tensor to the stored element behind it.

The row-major index is a number in mixed radix. Each of its digits has a size, and a stride in the
stored tensor. A reshape changes no digit, a broadcast adds one of stride 0, and a permutation
reorders them. So every spelling of "a scale for each 32 columns" ends as the same digits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from fxweld.graph.calls import value
from fxweld.graph.conditions import require

Digits = tuple[tuple[int, int], ...]  # (size, stride), from the outermost


def merged(digits: Sequence[tuple[int, int]]) -> Digits:
    result: list[tuple[int, int]] = []
    for size, stride in digits:
        if result and result[-1][1] == size * stride:
            size *= result.pop()[0]
        if size != 1:
            result.append((size, stride))
    return tuple(result)


def static_shape(node: Node) -> tuple[int, ...]:
    shape = tuple(value(node).shape)
    require(all(isinstance(size, int) for size in shape), "its weight's size is symbolic")
    require(0 not in shape, "its weight is empty")
    return shape


@dataclass(frozen=True)
class Source:
    stored: Node
    shape: tuple[int, ...]
    digits: Digits
    # If set, an element is a nibble, and this is the first one's place in its word.
    nibble: int | None = None

    @classmethod
    def of(cls, node: Node) -> "Source":
        shape = static_shape(node)
        return cls(node, shape, merged([(math.prod(shape), 1)]))

    def axes(self) -> list[Digits]:
        """The digits of each axis."""
        left, axes = list(self.digits), []
        for length in self.shape:
            own = []
            while length > 1:
                size, stride = left.pop(0)
                taken = min(size, length)
                require(max(size, length) % taken == 0, "a reshape cuts across its groups")
                if size > taken:
                    left.insert(0, (size // taken, stride))
                own.append((taken, size // taken * stride))
                length //= taken
            axes.append(tuple(own))
        return axes

    def _from_axes(self, axes: Sequence[Digits]) -> "Source":
        shape = tuple(math.prod(size for size, _ in axis) for axis in axes)
        return replace(self, shape=shape, digits=merged([d for axis in axes for d in axis]))

    def reshaped(self, shape: tuple[int, ...]) -> "Source":
        return replace(self, shape=shape)

    def permuted(self, order: Sequence[int]) -> "Source":
        axes = self.axes()
        return self._from_axes([axes[axis] for axis in order])

    def broadcast(self, shape: tuple[int, ...]) -> "Source":
        axes = [*[()] * (len(shape) - len(self.shape)), *self.axes()]
        return self._from_axes([own or ((n, 0),) for own, n in zip(axes, shape, strict=True)])

    def with_axis(self, axis: int, size: int, stride: int) -> "Source":
        axes = self.axes()
        axes.insert(axis % (len(axes) + 1), ((size, stride),))
        return self._from_axes(axes)

    def as_nibbles(self, first: int) -> "Source":
        count = 2 * value(self.stored).dtype.itemsize
        return replace(self, digits=tuple((n, s * count) for n, s in self.digits), nibble=first)
