"""The test cases of the mixture-of-experts MLP, and of one of its projections."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Gating
from fxweld.ops import experts, grouped_linear
from fxweld.proof.matmul_cases import SPLITTING, across_dtypes, forcing, gating_for
from fxweld.proof.op_info import Case, OpInfo, TensorFactory


class Routing(NamedTuple):
    counts: tuple[int, ...]  # each expert's rows
    out_features: int
    in_features: int
    layout: str = "plain"
    unrouted: int = 0


_ROUTINGS = (
    Routing((1, 0, 1, 0, 0), 35, 72, "sliced"),
    Routing((0, 3, 17), 20, 40, "transposed"),
    Routing((2, 2), 16, 64, unrouted=3),
    Routing((34, 1), 16, 24),
    Routing((0, 0, 1), 19, 130),
    Routing((5,), 17, 8, "sliced", unrouted=18),
    Routing((0, 0), 8, 8, unrouted=1),
    Routing((0, 0), 8, 8),
    Routing((1, 1), 0, 8),
    Routing((1,) * 9, 8, 16, "transposed"),
)


def _experts(size: Routing, make: TensorFactory) -> tuple[object, ...]:
    def stacked(out_features: int, in_features: int) -> Tensor:
        count = len(size.counts)
        weights = make.weight(count * out_features, in_features).unflatten(0, (count, out_features))
        weights[[rows == 0 for rows in size.counts]] = torch.nan  # never read
        return weights

    x = make.matrix(sum(size.counts) + size.unrouted, size.in_features)
    offsets = torch.tensor(size.counts, device=make.device).cumsum(0, dtype=torch.int32)
    shapes = size[1:3], size[1:3], size[2:0:-1]
    return x, *(stacked(*shape) for shape in shapes), offsets, *gating_for(size.layout, len(x))


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    choices = [functools.partial(forcing, index, 1) for index in range(len(tiles.TILES))]
    for dtype, choice in itertools.product((torch.bfloat16, torch.float32), choices):
        yield Case(Routing((1,) * 16, 256, 512), dtype, choice)


class _Routed(nn.Module):
    """Routes the first row to the second of three experts. In fp64 it calls the reference."""

    offsets: Tensor

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        shapes = (inner, width), (inner, width), (width, inner)
        self.weights = nn.ParameterList(
            torch.randn(3, *shape) / shape[1] ** 0.5 for shape in shapes
        )
        self.register_buffer("offsets", torch.tensor([[0], [1], [1]], dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        run = experts.reference if x.dtype == torch.float64 else experts.OP
        return run(x, *self.weights, self.offsets[:, 0], *Gating())


def _grouped_linear(size: Routing, make: TensorFactory) -> tuple[object, ...]:
    x, weight, _, _, offsets, *_ = _experts(size, make)
    return (
        x,
        weight,
        offsets,
        None if size.layout == "plain" else make.matrix(len(size.counts), size.out_features),
    )


class _Projected(_Routed):
    def forward(self, x: Tensor) -> Tensor:
        run = grouped_linear.reference if x.dtype == torch.float64 else grouped_linear.OP
        offsets = self.offsets[:, 0]
        return run(run(x, self.weights[0], offsets, None), self.weights[2], offsets, None)


EXPERTS = OpInfo(
    experts.OP,
    experts.reference,
    _experts,
    functools.partial(across_dtypes, _ROUTINGS),
    _compile_cases,
    SPLITTING,
    _Routed,
)
GROUPED_LINEAR = dataclasses.replace(
    EXPERTS,
    op=grouped_linear.OP,
    reference=grouped_linear.reference,
    arguments=_grouped_linear,
    layer=_Projected,
)
