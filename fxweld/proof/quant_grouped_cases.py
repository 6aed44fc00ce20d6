"""The test cases of the projection by quantized experts."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxweld.formats import FORMATS
from fxweld.kernels.gpu.matmul import tiles
from fxweld.kernels.gpu.runtime import targets
from fxweld.operands import Quantized
from fxweld.ops import quant_grouped_linear as op
from fxweld.proof.matmul_cases import SPLITTING, across_dtypes, forcing
from fxweld.proof.op_info import Case, OpInfo, TensorFactory
from fxweld.proof.quant_cases import Size, random_projection, random_x
from fxweld.weights.layers import QuantWeight


class Routing(NamedTuple):
    counts: tuple[int, ...]  # each expert's rows
    out_features: int
    in_features: int
    encoding: str = "uint4"
    group: int = 32
    activations: str | None = None
    layout: str = "plain"
    unrouted: int = 0


_ROUTINGS = (
    Routing((1, 0, 1, 0, 0), 35, 72, layout="sliced"),
    Routing((0, 3, 17), 20, 64, "mxfp4", 0, "int8", "sliced"),
    Routing((2, 2), 16, 270, "q4_k", 256, unrouted=3),
    Routing((1, 34), 17, 24, "fp8", 128, layout="sliced"),
    Routing((0, 0, 1), 19, 130, "uint8", 0, "int8"),
    Routing((5,), 17, 8, "nvfp4", 0, layout="sliced", unrouted=18),
    Routing((0, 0), 8, 8, unrouted=1),
    Routing((0, 0), 8, 8),
    Routing((1, 1), 0, 8),
    Routing((1,) * 9, 8, 48, "q6_k", 256),
)


def _arguments(size: Routing, make: TensorFactory) -> tuple[object, ...]:
    rows, count = sum(size.counts) + size.unrouted, len(size.counts)
    whole = Size(rows, count * size.out_features, *size[2:-1])
    p = random_projection(whole, make)
    assert isinstance(p.weight, Quantized)
    by_expert = p.weight.scales.unflatten(0, (count, size.out_features))
    by_expert[[own == 0 for own in size.counts]] = torch.nan  # never read
    offsets = torch.tensor(size.counts, device=make.device).cumsum(0, dtype=torch.int32)
    return random_x(whole, make, p), *p.weight, p.bias, p.activations, offsets


def _compile_cases(target: targets.Target) -> Iterator[Case]:
    choices = [functools.partial(forcing, index, 1) for index in range(len(tiles.QUANTIZED_TILES))]
    forms = ("uint4", 32), ("mxfp4", 0), ("q4_k", 256), ("fp8", 128)
    for form, choice in itertools.product(forms, choices):
        yield Case(Routing((1,) * 16, 256, 512, *form), torch.bfloat16, choice)


class _Routed(nn.Module):
    """Routes the first row to the second of three experts. In fp64 it calls the reference."""

    offsets: Tensor

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        weight = FORMATS["uint4"].pack(torch.randn(3 * width, width) / width**0.5, 32)
        assert isinstance(weight, Quantized)
        self.stack = QuantWeight(weight, width, torch.float32)
        self.bias = nn.Parameter(torch.randn(3 * width))
        self.register_buffer("offsets", torch.tensor([[0], [1], [1]], dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        run = op.reference if x.dtype == torch.float64 else op.OP
        return run(x, *self.stack.parts, self.bias, None, self.offsets[:, 0])


QUANT_GROUPED_LINEAR = OpInfo(
    op.OP,
    op.reference,
    _arguments,
    functools.partial(across_dtypes, _ROUTINGS),
    _compile_cases,
    SPLITTING,
    _Routed,
)
