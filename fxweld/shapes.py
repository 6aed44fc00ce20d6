"""Facts about shapes and strides. They hold for symbolic sizes too, and add no guard."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fxweld import torch_private

# The small-M threshold. Up to this many rows, a matmul is bound by reading its weight.
SMALL_M = 32

# torch annotates a size as an int, though it may be symbolic. These casts follow that convention.
sym_min = cast(Callable[[int, int], int], torch.sym_min)
sym_max = cast(Callable[[int, int], int], torch.sym_max)


class Buffer(NamedTuple):
    """The shape and the dtype of a contiguous tensor that is yet to be allocated."""

    shape: Sequence[int]
    dtype: torch.dtype


def row_count(x: Tensor) -> int:
    """Returns M, which is a SymInt in a graph with dynamic shapes."""
    return math.prod(x.shape[:-1])


def has_contiguous_axis(weight: Tensor) -> bool:
    axes = zip(weight.stride(), weight.shape, strict=True)
    return any(torch_private.known(step == 1) or torch_private.known(n <= 1) for step, n in axes)


def has_even_rows(x: Tensor) -> bool:
    """Whether the leading axes of x can be merged into one without a copy."""
    axes = zip(x.shape[:-1], x.stride(), strict=False)
    long = [(size, stride) for size, stride in axes if not torch_private.known(size == 1)]
    return all(torch_private.known(a[1] == b[0] * b[1]) for a, b in itertools.pairwise(long))
